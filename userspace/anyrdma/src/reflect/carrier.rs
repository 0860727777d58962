//! One connection, with the little that this layer needs of it: short messages, WRITEs that announce
//! themselves, READs, and word of the peer's goodbye or death.

use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::Transport;
use super::greeting::Greeting;
use super::limits::DEPTH;
use super::queues::{Finished, Queues, Remote};
use crate::{Access, Data, Domain, Error, Region, Result};

/// One packet at any MTU.
const MESSAGE: usize = 256;
/// Unfinished requests, and posted receives.
const SLOTS: usize = 2 * DEPTH;
/// A wait polls for this long after the last sign of life, and then sleeps.
const SPIN: Duration = Duration::from_micros(500);
/// After this much silence, a wait finds out whether the peer is still there.
const PROBE_AFTER: Duration = Duration::from_secs(1);
/// The longest that closing waits for the last messages to be acknowledged.
const LINGER: Duration = Duration::from_millis(200);

pub(super) type Message = ArrayVec<u8, MESSAGE>;

/// The kinds of request, as their IDs.
#[derive(Clone, Copy)]
pub(super) enum Work {
    /// A message or a probe.
    Own,
    /// A WRITE that the peer hears of.
    Announced,
    /// A READ or a plain WRITE.
    Plain,
}

pub(super) enum Event<'a> {
    /// An announced WRITE has been acknowledged.
    Delivered,
    /// One of the peer's has landed, with this value.
    Landed(u32),
    Message(&'a [u8]),
}

/// Why a connection is over.
#[derive(Debug)]
pub(super) enum End {
    Goodbye,
    Failure(String),
}

#[derive(Debug)]
pub(super) struct Carrier {
    pub(super) queues: Queues,
    is_reliable: bool,
    /// A slot for each receive, and then one for each request.
    mail: Region,
    /// Probes are written here and there, since a SEND would need the application's help.
    _doormat: Region,
    their_doormat: Remote,
    posted: usize,
    unfinished: [usize; 3],
    last_activity: Instant,
    pub(super) end: Option<End>,
}

impl Carrier {
    pub(super) fn open(
        domain: &Domain,
        greeting: &Greeting<'_>,
        transport: Transport,
    ) -> Result<Self> {
        let mut queues = Queues::open(domain, greeting, transport, SLOTS as u32)?;
        let mail = domain.region(2 * SLOTS * MESSAGE, Access::LOCAL_WRITE)?;
        (0..SLOTS).try_for_each(|slot| queues.receive(slot, mail.slice(place_of(slot))))?;
        let doormat = domain.region(1, Access::REMOTE_WRITE)?;
        let their_doormat = queues.swap_regions(greeting, Some(&doormat))?;
        Ok(Self {
            queues,
            is_reliable: transport != Transport::Uc,
            mail,
            _doormat: doormat,
            their_doormat: their_doormat.ok_or_else(|| greeting.lacks("region for probes"))?,
            posted: 0,
            unfinished: [0; 3],
            last_activity: Instant::now(),
            end: None,
        })
    }

    pub(super) fn has_room(&self) -> bool {
        self.unfinished.iter().sum::<usize>() < SLOTS
    }

    pub(super) fn is_done_with(&self, work: Work) -> bool {
        self.unfinished[work as usize] == 0
    }

    /// Fails once the connection has ended.
    pub(super) fn check(&self) -> Result<()> {
        match &self.end {
            None => Ok(()),
            Some(End::Goodbye) => Err(Error::Ended("the peer has closed the connection".into())),
            Some(End::Failure(cause)) => Err(Error::Ended(cause.clone())),
        }
    }

    /// Ends the connection over something that no honest peer does.
    pub(super) fn give_up(&mut self, deed: &str) {
        let cause = format!("the peer {deed}; check that it is the right program");
        self.end.get_or_insert(End::Failure(cause));
    }

    /// There must be room. An empty message is a goodbye.
    pub(super) fn send(&mut self, message: &[u8]) {
        let start = place_of(SLOTS + self.posted % SLOTS).start;
        self.mail.write(start, message);
        let data = self.mail.slice(start..start + message.len());
        let posted = self.count(Work::Own, self.queues.send(Work::Own as u64, data));
        self.note(posted);
    }

    fn note(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.end.get_or_insert(End::Failure(error.to_string()));
        }
    }

    /// With a `value`, the peer hears of it once it has landed.
    pub(super) fn write(
        &mut self,
        data: Data<'_>,
        to: (&Remote, u64),
        value: Option<u32>,
    ) -> Result<()> {
        let work = if value.is_some() { Work::Announced } else { Work::Plain };
        self.count(work, self.queues.write(work as u64, data, to, value))
    }

    pub(super) fn read(&mut self, buffer: Data<'_>, from: (&Remote, u64)) -> Result<()> {
        self.count(Work::Plain, self.queues.read(Work::Plain as u64, buffer, from))
    }

    fn count(&mut self, work: Work, posted: Result<()>) -> Result<()> {
        posted?;
        (self.posted, self.last_activity) = (self.posted + 1, Instant::now());
        self.unfinished[work as usize] += 1;
        Ok(())
    }

    /// Drives the endpoint, and passes on a batch of events. `take` names what the peer has done
    /// wrong, if anything. Returns whether there may be more at once.
    pub(super) fn poll(
        &mut self,
        mut take: impl FnMut(Event<'_>, Instant) -> Result<(), &'static str>,
    ) -> bool {
        let mut batch = ArrayVec::new();
        let polled = if self.end.is_none() { self.queues.poll(&mut batch) } else { Ok(()) };
        if !batch.is_empty() {
            self.last_activity = Instant::now();
        }
        let is_full = batch.is_full();
        for finished in batch {
            if let Err(deed) = self.handle(finished, &mut take) {
                self.give_up(deed);
                break;
            }
        }
        self.note(polled);
        is_full
    }

    fn handle(
        &mut self,
        finished: Finished,
        take: &mut impl FnMut(Event<'_>, Instant) -> Result<(), &'static str>,
    ) -> Result<(), &'static str> {
        let (now, mut bytes) = (self.last_activity, [0; MESSAGE]);
        let (slot, event) = match finished {
            Finished::Request(work) => {
                self.unfinished[work] -= 1;
                let is_announced = work == Work::Announced as usize;
                return if is_announced { take(Event::Delivered, now) } else { Ok(()) };
            }
            Finished::Write { slot, value } => (slot, Event::Landed(value)),
            Finished::Message { len: 0, .. } => {
                self.end.get_or_insert(End::Goodbye);
                return Ok(());
            }
            Finished::Message { slot, len } => {
                self.mail.read(place_of(slot).start, &mut bytes[..len]);
                (slot, Event::Message(&bytes[..len]))
            }
        };
        // If the connection has failed, a completion says why.
        let _ = self.queues.receive(slot, self.mail.slice(place_of(slot)));
        take(event, now)
    }

    /// For a wait that has found nothing: soon it sleeps, for at most `time`.
    pub(super) fn rest(&mut self, time: Duration) {
        let silence = self.last_activity.elapsed();
        if silence > PROBE_AFTER && self.is_reliable && self.unfinished == [0; 3] {
            let probe =
                self.queues.write(Work::Own as u64, b"?".into(), (&self.their_doormat, 0), None);
            let posted = self.count(Work::Own, probe);
            self.note(posted);
        } else if silence > SPIN && !time.is_zero() {
            self.queues.bell().sleep(time.min(PROBE_AFTER));
        }
    }

    /// Tells the peer, and gives the last requests a moment to be acknowledged.
    pub(super) fn say_goodbye(&mut self) {
        if self.end.is_none() && self.has_room() {
            self.send(&[]);
        }
        let start = Instant::now();
        while self.unfinished != [0; 3] && self.end.is_none() && start.elapsed() < LINGER {
            self.rest(LINGER / 10);
            self.poll(|_, _| Ok(()));
        }
        self.end.get_or_insert(End::Goodbye);
    }
}

impl Drop for Carrier {
    fn drop(&mut self) {
        if !self.mail.handle.origin.is_ancestor() {
            self.say_goodbye();
        }
    }
}

fn place_of(slot: usize) -> std::ops::Range<usize> {
    slot * MESSAGE..(slot + 1) * MESSAGE
}
