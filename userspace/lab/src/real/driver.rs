//! Posts one host's messages when they are due, and times their ends.

use std::time::{Duration, Instant};

use super::station::{Done, Station};
use super::{Clock, Failure, Job, MAX_RUN};
use crate::fabric::{self, Time};
use crate::workload::DEPTH;

/// The messages of one end that may be posted, that have been, and that have finished.
#[derive(Clone, Copy, Default)]
struct Progress {
    released: u32,
    posted: u32,
    finished: u32,
    /// The peer's that have landed.
    arrived: u32,
}

pub(super) struct Driver<'a> {
    job: &'a Job<'a>,
    station: &'a Station,
    /// The places of the ends that post, in the order of their starts.
    posters: Vec<usize>,
    progress: Vec<Progress>,
    /// The flows that have finished, and when.
    pub(super) ends: Vec<(usize, Time)>,
}

impl<'a> Driver<'a> {
    pub(super) fn new(job: &'a Job<'a>, station: &'a Station) -> Self {
        let posts = |&place: &usize| {
            station.ends[place].flow.ends(job.setup.workload.is_read)[0] == job.host
        };
        let posters = (0..station.ends.len()).filter(posts).collect();
        Self {
            job,
            station,
            posters,
            progress: vec![Progress::default(); station.ends.len()],
            ends: Vec::new(),
        }
    }

    /// Sends an empty message through every connection, so that no flow's time includes its set-up.
    pub(super) fn warm_up(&self) -> Result<(), Failure> {
        let (station, deadline) = (self.station, Instant::now() + MAX_RUN);
        for (place, end) in station.ends.iter().enumerate() {
            if end.flow.feeds.is_some() && end.flow.destination == self.job.host {
                (0..end.flow.messages.min(DEPTH)).try_for_each(|_| station.expect(place))?;
            }
        }
        for batch in self.posters.chunks(DEPTH as usize) {
            batch.iter().try_for_each(|&place| station.post(place, 0..0, false))?;
            let mut left = batch.len();
            while left > 0 {
                match station.poll()? {
                    Some(Done::Request(_, outcome)) => outcome.map(|()| left -= 1)?,
                    _ if Instant::now() > deadline => {
                        return Err(Failure::new("a peer does not answer"));
                    }
                    _ => station.sleep(Duration::from_secs(1)),
                }
            }
        }
        Ok(())
    }

    /// Returns when all flows that this host posts have finished, one has failed, or time is up.
    pub(super) fn run(&mut self, clock: Clock) -> Result<(), Failure> {
        let longest = fabric::time(MAX_RUN / clock.scale);
        let (limit, ends) = (fabric::time(self.job.setup.limit).min(longest), &self.station.ends);
        // By then the flow that feeds ours has used up its retries, or else is still arriving.
        let (patience, mut last_news) =
            (64 * self.job.config.ub_timeout + Duration::from_secs(10), Instant::now());
        let mut started = 0;
        std::thread::sleep(clock.until(0));
        while self.ends.len() < self.posters.len() {
            let next = self.posters.get(started).map(|&place| (place, ends[place].flow.start));
            let now = clock.now();
            if now > limit && limit == longest {
                return Err(Failure::new(format!(
                    "a run may take {MAX_RUN:?}; lower workload.flow_bytes"
                )));
            } else if now > limit {
                break;
            } else if let Some((place, _)) = next.filter(|next| next.1 <= now) {
                started += 1;
                self.release(place, 1)?;
            } else if let Some(done) = self.station.poll()? {
                self.on_done(done, clock)?;
                last_news = Instant::now();
            } else if next.is_none() && last_news.elapsed() > patience && self.is_starved() {
                return Err(Failure::new("the flow before this one in the ring has stopped"));
            } else {
                let wake = next.map_or(limit, |next| next.1.min(limit));
                self.station.sleep(clock.until(wake).min(Duration::from_secs(1)));
            }
        }
        Ok(())
    }

    fn is_starved(&self) -> bool {
        self.progress.iter().all(|progress| progress.finished == progress.posted)
    }

    fn on_done(&mut self, done: Done, clock: Clock) -> Result<(), Failure> {
        let ends = &self.station.ends;
        match done {
            Done::Arrival(place) => {
                self.progress[place].arrived += 1;
                self.station.expect(place)?;
                let fed = ends.iter().position(|end| Some(end.index) == ends[place].flow.feeds);
                fed.map_or(Ok(()), |fed| self.release(fed, self.progress[place].arrived + 1))
            }
            Done::Request(place, outcome) => {
                outcome?;
                self.progress[place].finished += 1;
                if self.progress[place].finished == ends[place].flow.messages {
                    self.ends.push((ends[place].index, clock.now()));
                }
                self.release(place, 0)
            }
        }
    }

    /// Lets an end post its first `messages`, as its queue has room.
    fn release(&mut self, place: usize, messages: u32) -> Result<(), Failure> {
        let (flow, progress) = (&self.station.ends[place].flow, &mut self.progress[place]);
        progress.released = progress.released.max(messages).min(flow.messages);
        while progress.posted < progress.released.min(progress.finished + DEPTH) {
            let start = progress.posted as usize * flow.bytes as usize;
            self.station.post(
                place,
                start..start + flow.bytes as usize,
                self.job.setup.workload.is_read,
            )?;
            progress.posted += 1;
        }
        Ok(())
    }
}
