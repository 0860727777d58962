//! One run: connects the hosts, starts the flows, and follows them to their end.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use anyrdma_protocol::Instant;

use super::nic::{Cargo, Fallible, Frame, Nic};
use super::progress::Progress;
use crate::fabric::{self, Fabric, News, Time};
use crate::results::{self, Figures, FlowResult, Run, micros, quantile};
use crate::scenario::Setup;
use crate::workload::Flow;

/// The most messages of one flow that are unfinished at once.
const DEPTH: u32 = 16;
/// The most connections that are being made at once, so that they are no incast themselves.
const CONNECTING: usize = 16;

struct State<C> {
    connection: C,
    /// The host that posts.
    host: u32,
    /// Messages that may be posted, that have been, and that have finished.
    released: u32,
    posted: u32,
    finished: u32,
    end: Option<Time>,
    has_failed: bool,
}

struct World<'a, N: Nic> {
    setup: &'a Setup,
    flows: &'a [Flow],
    states: Vec<State<N::Connection>>,
    fabric: Fabric<Cargo<N::Header>>,
    /// Each with the time for which it is among the `alarms`.
    hosts: Vec<(N, Time)>,
    alarms: BinaryHeap<Reverse<(Time, u32)>>,
    outbox: Vec<Frame<N::Header>>,
    progress: Progress,
    now: Time,
    /// When the workload started.
    origin: Time,
    /// The flows that have neither finished nor failed.
    running: usize,
    problem: Option<String>,
    figures: Figures,
}

pub(super) fn run<N: Nic>(setup: &Setup, seed: u64) -> Run {
    let flows = setup.workload.flows(&setup.fabric, seed);
    let mut world = World::<N> {
        setup,
        flows: &flows,
        states: Vec::new(),
        fabric: Fabric::new(&setup.fabric, &setup.switch_link(), &setup.endpoint.cc, seed),
        hosts: Vec::new(),
        alarms: BinaryHeap::new(),
        outbox: Vec::new(),
        progress: Progress::new(flows.len(), fabric::time(setup.link().rtt)),
        now: 0,
        origin: 0,
        running: 0,
        problem: None,
        figures: Figures { seed, flows: flows.len(), ..Figures::default() },
    };
    if let Err(error) = world.connect(seed).and_then(|()| world.work()) {
        world.problem = Some(error.to_string());
    }
    world.conclude()
}

impl<N: Nic> World<'_, N> {
    /// Makes every connection, and sends an empty message through it, so that no flow's time
    /// includes its set-up.
    fn connect(&mut self, seed: u64) -> Fallible<()> {
        let (setup, mut requests) = (self.setup, vec![1; self.setup.fabric.hosts as usize]);
        let ends = |flow: &Flow| {
            if setup.workload.is_read {
                [flow.destination, flow.source]
            } else {
                [flow.source, flow.destination]
            }
        };
        self.flows
            .iter()
            .for_each(|flow| requests[ends(flow)[0] as usize] += flow.messages.min(DEPTH));
        for (host, requests) in (0..).zip(requests) {
            self.hosts.push((N::new(setup, host, seed, requests)?, Time::MAX));
        }
        for (index, flow) in self.flows.iter().enumerate() {
            let [ours, theirs] =
                self.hosts.get_disjoint_mut(ends(flow).map(|host| host as usize))?;
            let connection = N::connect(
                setup,
                [&mut ours.0, &mut theirs.0],
                index % setup.endpoint.cc.len(),
                flow.messages.min(DEPTH),
            )?;
            ours.0.post(connection, index, 0, false)?;
            self.states.push(State {
                connection,
                host: ends(flow)[0],
                released: 0,
                posted: 0,
                finished: 0,
                end: None,
                has_failed: false,
            });
            self.running += 1;
            ends(flow).into_iter().try_for_each(|host| self.serve(host))?;
            while self.running >= CONNECTING && self.step(Time::MAX)? {}
        }
        while self.running > 0 && self.step(Time::MAX)? {}
        let settled = self.now + 64 * fabric::time(setup.link().rtt);
        while self.step(settled)? {}
        (self.now, self.origin, self.running) = (settled, settled, self.flows.len());
        self.fabric.start(settled);
        self.figures =
            Figures { retransmits: self.retransmits(), control_packets: 0, ..self.figures.clone() };
        self.problem
            .take()
            .map_or(Ok(()), |problem| Err(format!("while connecting: {problem}").into()))
    }

    fn work(&mut self) -> Fallible<()> {
        let limit = self.origin + fabric::time(self.setup.limit);
        for (index, flow) in self
            .flows
            .iter()
            .enumerate()
            .filter(|(_, flow)| flow.start <= fabric::time(self.setup.limit))
        {
            while self.step(self.origin + flow.start)? {}
            self.now = self.origin + flow.start;
            self.release(index, 1)?;
            self.serve(self.states[index].host)?;
        }
        while self.running > 0 && self.step(limit)? {}
        Ok(())
    }

    /// Handles the next event, unless that comes after `limit`.
    fn step(&mut self, limit: Time) -> Fallible<bool> {
        let (alarm, event) = (self.alarms.peek().map(|alarm| alarm.0), self.fabric.next_time());
        let Some(next) =
            event.into_iter().chain(alarm.map(|alarm| alarm.0)).min().filter(|&next| next <= limit)
        else {
            return Ok(false);
        };
        (self.now, self.progress.elapsed) = (next, next - self.origin);
        if let Some((at, host)) = alarm.filter(|_| event != Some(next)) {
            self.alarms.pop();
            if self.hosts[host as usize].1 == at {
                self.hosts[host as usize].1 = Time::MAX;
                self.serve(host)?;
            }
            return Ok(true);
        }
        match self.fabric.step() {
            Some(News::Packet(frame)) => self.deliver(&frame)?,
            Some(News::Room(host)) => self.serve(host)?,
            None => {}
        }
        Ok(true)
    }

    fn deliver(&mut self, frame: &Frame<N::Header>) -> Fallible<()> {
        self.hosts[frame.destination as usize].0.handle_packet(
            fabric::instant(self.now),
            frame,
            &mut self.progress,
        );
        if let Some(flow) = self.progress.touched.take()
            && let Some(next) = self.flows[flow].feeds
        {
            let whole = self.progress.delivered[flow] / u64::from(self.flows[flow].bytes);
            self.release(next, whole as u32 + 1)?;
            self.serve(self.states[next].host)?;
        }
        self.serve(frame.destination)
    }

    /// Lets a flow post its first `messages`, as its queue has room.
    fn release(&mut self, index: usize, messages: u32) -> Fallible<()> {
        let (flow, state) = (&self.flows[index], &mut self.states[index]);
        state.released = state.released.max(messages).min(flow.messages);
        while state.posted < state.released.min(state.finished + DEPTH) && !state.has_failed {
            self.hosts[state.host as usize].0.post(
                state.connection,
                index,
                flow.bytes,
                self.setup.workload.is_read,
            )?;
            state.posted += 1;
        }
        Ok(())
    }

    /// Does what an engine does in one round.
    fn serve(&mut self, host: u32) -> Fallible<()> {
        let (now, index) = (fabric::instant(self.now), host as usize);
        loop {
            self.hosts[index].0.poll(now, self.fabric.has_room(self.now, host), &mut self.outbox);
            for frame in self.outbox.drain(..) {
                self.figures.control_packets += u64::from(frame.is_control || frame.payload == 0);

                self.fabric.send(self.now, frame);
            }
            let Some((flow, failure)) = self.hosts[index].0.poll_completion() else { break };
            self.on_completion(flow, failure)?;
        }
        let (nic, alarm) = &mut self.hosts[index];
        let due = nic
            .poll_timeout()
            .map_or(Time::MAX, |due| fabric::time(due - Instant::ZERO).max(self.now + 1000));
        if due < *alarm {
            *alarm = due;
            self.alarms.push(Reverse((due, host)));
        }
        Ok(())
    }

    fn on_completion(&mut self, index: usize, failure: Option<String>) -> Fallible<()> {
        let state = &mut self.states[index];
        if failure.is_some() || state.posted == 0 {
            self.running -= usize::from(!state.has_failed);
            state.has_failed = failure.is_some();
            self.problem = self.problem.take().or(failure);
            return Ok(());
        }
        state.finished += 1;
        if state.finished == self.flows[index].messages {
            state.end = Some(self.now - self.origin);
            if self.running == self.flows.len() {
                self.figures.jain = self.fairness();
            }
            self.running -= 1;
        }
        self.release(index, 0)
    }

    /// Until now all flows have competed, if they started together and none waits for another.
    fn fairness(&self) -> Option<f64> {
        let are_alike = self
            .flows
            .iter()
            .all(|flow| flow.start == 0 && flow.feeds.is_none() && !flow.is_victim);
        results::jain(&Vec::from_iter(self.progress.delivered.iter().map(|&bytes| bytes as f64)))
            .filter(|_| are_alike)
    }

    fn retransmits(&self) -> u64 {
        self.hosts.iter().map(|(nic, _)| nic.retransmits()).sum()
    }

    fn conclude(self) -> Run {
        let (Self { setup, flows, .. }, elapsed) = (&self, (self.now - self.origin).max(1));
        let per_flow = Vec::from_iter(flows.iter().enumerate().map(|(index, flow)| {
            FlowResult {
                source: flow.source,
                destination: flow.destination,
                cc: setup.endpoint.cc[index % setup.endpoint.cc.len()].name(),
                bytes: flow.total_bytes(),
                start_us: micros(flow.start),
                fct_us: self
                    .states
                    .get(index)
                    .and_then(|state| state.end)
                    .map(|end| micros(end - flow.start)),
            }
        }));
        let times = || per_flow.iter().map(|flow| flow.fct_us);
        let victims = times().zip(*flows).filter(|(_, flow)| flow.is_victim).map(|both| both.0);
        let mut received = vec![0; setup.fabric.hosts as usize];
        flows
            .iter()
            .zip(&self.progress.delivered)
            .for_each(|(flow, bytes)| received[flow.destination as usize] += bytes);
        let (retransmits, counts) =
            (self.retransmits() - self.figures.retransmits, self.fabric.counts);
        let (queue_bytes_mean, queue_bytes_max) = self.fabric.queue_bytes(self.now);
        let unfinished = times().filter(Option::is_none).count();
        let figures = Figures {
            unfinished,
            ideal_us: micros(results::ideal(setup, flows)),
            fct_us_p50: quantile(times(), 0.5),
            fct_us_p99: quantile(times(), 0.99),
            fct_us_max: quantile(times(), 1.0),
            victim_fct_us_p99: quantile(victims, 0.99),
            gbit_per_s: received.iter().sum::<u64>() as f64 * 8e3 / elapsed as f64,
            utilisation: results::link_time(setup, received.iter().copied().max().unwrap_or(0))
                as f64
                / elapsed as f64,
            queue_bytes_mean,
            queue_bytes_max,
            data_packets: self.progress.packets,
            retransmits,
            marks: counts.marks,
            trims: counts.trims,
            drops: counts.drops,
            pauses: counts.pauses,
            ..self.figures.clone()
        };
        let late = || {
            format!(
                "the limit of {:?} on virtual time has passed; raise it with --set limit=TIME",
                setup.limit
            )
        };
        Run {
            figures,
            problem: self.problem.clone().or((unfinished > 0).then(late)),
            per_flow,
            timeline: self.progress.timeline(),
        }
    }
}
