//! Simulated hosts for the probe.

use std::time::Duration;

use anyrdma_protocol::meter::Extent;
use anyrdma_protocol::multipath;
use anyrdma_protocol::roce::Counters;
use anyrdma_protocol::wire::roce::{Header, Qpn};

use super::alarms::Alarms;
use super::nic::{Cargo, Fallible, Frame, Nic, ip};
use super::progress::Progress;
use super::roce::Roce;
use crate::Failure;
use crate::fabric::{self, Fabric, News, Time};
use crate::probe::{Activity, Field, Host, MAX_DEPTH, MAX_SENDERS, Outcome, Sample, Transfer};
use crate::scenario::Setup;

const ALL: Extent = Extent { connections: usize::MAX, with_paths: usize::MAX };

pub(crate) struct Simulated<'a> {
    setup: &'a Setup,
    hosts: Vec<Host>,
    nics: Vec<Roce>,
    fabric: Fabric<Cargo<Header>>,
    alarms: Alarms,
    outbox: Vec<Frame<Header>>,
    memory: Progress,
    now: Time,
    jobs: Vec<Job>,
    /// The jobs that have neither finished nor failed.
    running: usize,
}

struct Job {
    transfer: Transfer,
    connection: <Roce as Nic>::Connection,
    posted: u32,
    done: u32,
    end: Option<Time>,
}

impl<'a> Simulated<'a> {
    pub(crate) fn new(setup: &'a Setup) -> Result<Self, Failure> {
        let (count, seed) = (setup.fabric.hosts, u64::from(setup.seed));
        let nics = (0..count).map(|host| Roce::new(setup, host, seed, MAX_DEPTH * MAX_SENDERS));
        let mut nics = nics.collect::<Fallible<Vec<_>>>().map_err(Failure::new)?;
        nics.iter_mut().for_each(|nic| nic.device.start_metering());
        let mut fabric = Fabric::new(&setup.fabric, &setup.switch_link(), &setup.endpoint.cc, seed);
        fabric.start(0);
        let host = |host| Host {
            address: ip(host),
            link: "simulated".to_owned(),
            mtu: setup.endpoint.mtu.bytes(),
            rails: 1,
            gap: None,
        };
        Ok(Self {
            setup,
            hosts: (0..count).map(host).collect(),
            nics,
            fabric,
            alarms: Alarms::new(count),
            outbox: Vec::new(),
            memory: Progress {
                delivered: vec![0; (count + MAX_SENDERS) as usize],
                ..Progress::default()
            },
            now: 0,
            jobs: Vec::new(),
            running: 0,
        })
    }

    fn measure(&mut self, transfers: &[Transfer], patience: Time) -> Fallible<Outcome> {
        let before = Vec::from_iter(self.nics.iter().map(|nic| *nic.device.counters()));
        for &transfer in transfers {
            let mut setup = self.setup.clone();
            if let Some(policy) = transfer.policy() {
                setup.endpoint.paths = multipath::Registry::default().build(&policy)?;
            }
            let ends =
                self.nics.get_disjoint_mut([transfer.from, transfer.to].map(|it| it as usize))?;
            let connection = Roce::connect(&setup, ends, 0, MAX_DEPTH)?;
            self.jobs.push(Job { transfer, connection, posted: 0, done: 0, end: None });
        }
        let pings = self.perform(transfers.iter().map(Transfer::pings), patience)?;
        let start = self.now;
        let bulk = transfers.iter().zip(&pings).map(|(transfer, ping)| transfer.after(ping.0));
        let progress = self.perform(bulk, patience)?;
        let mut samples = Vec::new();
        for ((job, ping), progress) in self.jobs.drain(..).zip(pings).zip(progress) {
            let mut sample = Sample::new(ping, progress);
            let (all, _) = self.nics[job.transfer.from as usize].device.metered(ALL);
            let own = all.iter().find(|it| it.number == job.connection.0.get());
            for (path, meter) in own.iter().flat_map(|own| &own.paths) {
                sample.add_path(path.0.into(), [meter.packets, meter.lost, meter.marked]);
            }
            sample.rtt_us = own.and_then(|own| own.rtt).map(|rtt| rtt.as_secs_f64() * 1e6);
            samples.push(Some(sample));
        }
        let activity = |(nic, before): (&Roce, &Counters)| {
            Activity::between(before.iter(), nic.device.counters().iter(), None)
        };
        let activities = self.nics.iter().zip(&before).map(activity).collect();
        let outcome =
            Outcome { start: seconds(start), end: seconds(self.now), samples, activities };
        self.clear().map(|()| outcome)
    }

    /// Has each job do its transfer. Gives the messages that each has finished, and the seconds taken.
    fn perform(
        &mut self,
        all: impl Iterator<Item = Transfer>,
        patience: Time,
    ) -> Fallible<Vec<(u32, f64)>> {
        let start = self.now;
        self.running = 0;
        for (index, transfer) in all.enumerate() {
            let job = &mut self.jobs[index];
            let end = (transfer.count == 0).then_some(start);
            *job = Job { transfer, posted: 0, done: 0, end, ..*job };
            self.running += usize::from(end.is_none());
            self.post(index)?;
            self.serve(transfer.from)?;
        }
        while self.running > 0 && self.step(start + patience)? {}
        if self.running > 0 {
            self.now = start + patience;
        }
        Ok(self
            .jobs
            .iter()
            .map(|job| (job.done, seconds(job.end.unwrap_or(self.now) - start)))
            .collect())
    }

    fn post(&mut self, index: usize) -> Fallible<()> {
        let job = &mut self.jobs[index];
        while job.posted < job.transfer.count.min(job.done + job.transfer.depth) {
            self.nics[job.transfer.from as usize].post(
                job.connection,
                index,
                job.transfer.bytes,
                false,
            )?;
            job.posted += 1;
        }
        Ok(())
    }

    fn step(&mut self, limit: Time) -> Fallible<bool> {
        let event = self.fabric.next_time();
        let next = event.into_iter().chain(self.alarms.next_time()).min();
        let Some(next) = next.filter(|&next| next <= limit) else { return Ok(false) };
        self.now = next;
        let host = match (event == Some(next)).then(|| self.fabric.step()) {
            None => self.alarms.pop(),
            Some(None) => None,
            Some(Some(News::Room(host))) => Some(host),
            Some(Some(News::Packet(frame))) => {
                let nic = &mut self.nics[frame.destination as usize];
                nic.handle_packet(fabric::instant(next), &frame, &mut self.memory);
                Some(frame.destination)
            }
        };
        host.map_or(Ok(()), |host| self.serve(host)).map(|()| true)
    }

    fn serve(&mut self, host: u32) -> Fallible<()> {
        loop {
            let nic = &mut self.nics[host as usize];
            nic.poll(
                fabric::instant(self.now),
                self.fabric.has_room(self.now, host),
                &mut self.outbox,
            );
            self.outbox.drain(..).for_each(|frame| self.fabric.send(self.now, frame));
            let Some((index, failure)) = nic.poll_completion() else { break };
            let Some(job) = self.jobs.get_mut(index).filter(|job| job.end.is_none()) else {
                continue;
            };
            job.done += u32::from(failure.is_none());
            if failure.is_some() || job.done == job.transfer.count {
                (job.end, self.running) = (Some(self.now), self.running - 1);
            } else {
                self.post(index)?;
            }
        }
        self.alarms.ring_by(self.now, host, self.nics[host as usize].poll_timeout());
        Ok(())
    }

    /// The next window's queue pairs may get the same numbers, so no packet must be left.
    fn clear(&mut self) -> Fallible<()> {
        for nic in &mut self.nics {
            for open in nic.device.metered(Extent { with_paths: 0, ..ALL }).0 {
                nic.device.destroy_qp(Qpn::new(open.number))?;
            }
        }
        while let Some(next) = self.fabric.next_time() {
            self.step(next)?;
        }
        Ok(())
    }
}

fn seconds(time: Time) -> f64 {
    time as f64 / 1e12
}

impl Field for Simulated<'_> {
    fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    fn run(&mut self, transfers: &[Transfer], patience: Duration) -> Result<Outcome, Failure> {
        self.measure(transfers, fabric::time(patience)).map_err(Failure::new)
    }
}
