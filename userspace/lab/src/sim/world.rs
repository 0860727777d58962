//! One run: connects the hosts, starts the flows, and follows them to their end.

use super::alarms::Alarms;
use super::nic::{Cargo, Fallible, Frame, Nic};
use super::progress::Progress;
use crate::fabric::{self, Fabric, News, Time};
use crate::results::figures::Seen;
use crate::results::trace::Cadence;
use crate::results::{Figures, Run, Trace};
use crate::scenario::Setup;
use crate::workload::{DEPTH, Flow};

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
    hosts: Vec<N>,
    alarms: Alarms,
    outbox: Vec<Frame<N::Header>>,
    progress: Progress,
    now: Time,
    /// When the workload started.
    origin: Time,
    /// The flows that have neither finished nor failed.
    running: usize,
    /// Once the workload has started.
    cadence: Option<Cadence>,
    /// Those while connecting.
    early_retransmits: u64,
    seen: Seen,
}

pub(super) fn run<N: Nic>(setup: &Setup, seed: u64) -> Run {
    let flows = setup.flows(seed);
    let mut world = World::<N> {
        setup,
        flows: &flows,
        states: Vec::new(),
        fabric: Fabric::new(&setup.fabric, &setup.switch_link(), &setup.endpoint.cc, seed),
        hosts: Vec::new(),
        alarms: Alarms::new(setup.fabric.hosts),
        outbox: Vec::new(),
        progress: Progress { delivered: vec![0; flows.len()], ..Progress::default() },
        now: 0,
        origin: 0,
        running: 0,
        cadence: None,
        early_retransmits: 0,
        seen: Seen {
            figures: Figures { seed, ..Figures::default() },
            trace: Trace::new(flows.len()),
            ..Seen::default()
        },
    };
    if let Err(error) = world.connect(seed).and_then(|()| world.work()) {
        world.seen.problem = Some(error.to_string());
    }
    world.conclude()
}

impl<N: Nic> World<'_, N> {
    /// Makes every connection, and sends an empty message through it, so that no flow's time
    /// includes its set-up.
    fn connect(&mut self, seed: u64) -> Fallible<()> {
        let (setup, mut requests) = (self.setup, vec![1; self.setup.fabric.hosts as usize]);
        let ends = |flow: &Flow| flow.ends(setup.workload.is_read);
        self.flows
            .iter()
            .for_each(|flow| requests[ends(flow)[0] as usize] += flow.messages.min(DEPTH));
        for (host, requests) in (0..).zip(requests) {
            self.hosts.push(N::new(setup, host, seed, requests)?);
        }
        for (index, flow) in self.flows.iter().enumerate() {
            let [ours, theirs] =
                self.hosts.get_disjoint_mut(ends(flow).map(|host| host as usize))?;
            let connection = N::connect(
                setup,
                [&mut *ours, theirs],
                index % setup.endpoint.cc.len(),
                flow.messages.min(DEPTH),
            )?;
            ours.post(connection, index, 0, false)?;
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
        (self.early_retransmits, self.seen.figures.control_packets) = (self.retransmits(), 0);
        self.cadence = Some(Cadence::new(setup, self.flows, 0));
        self.seen
            .problem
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
        let (alarm, event) = (self.alarms.next_time(), self.fabric.next_time());
        let Some(next) = event.into_iter().chain(alarm).min().filter(|&next| next <= limit) else {
            return Ok(false);
        };
        while let Some(cadence) =
            self.cadence.as_mut().filter(|cadence| cadence.next < next - self.origin)
        {
            let elapsed = cadence.advance();
            self.sample(elapsed);
        }
        self.now = next;
        if event != Some(next) {
            return self.alarms.pop().map_or(Ok(()), |host| self.serve(host)).map(|()| true);
        }
        match self.fabric.step() {
            Some(News::Packet(frame)) => self.deliver(&frame)?,
            Some(News::Room(host)) => self.serve(host)?,
            None => {}
        }
        Ok(true)
    }

    fn deliver(&mut self, frame: &Frame<N::Header>) -> Fallible<()> {
        self.hosts[frame.destination as usize].handle_packet(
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
            self.hosts[state.host as usize].post(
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
            self.hosts[index].poll(now, self.fabric.has_room(self.now, host), &mut self.outbox);
            for frame in self.outbox.drain(..) {
                self.seen.figures.control_packets +=
                    u64::from(frame.is_control || frame.payload == 0);
                self.fabric.send(self.now, frame);
            }
            let Some((flow, failure)) = self.hosts[index].poll_completion() else { break };
            self.on_completion(flow, failure)?;
        }
        self.alarms.ring_by(self.now, host, self.hosts[index].poll_timeout());
        Ok(())
    }

    fn on_completion(&mut self, index: usize, failure: Option<String>) -> Fallible<()> {
        let state = &mut self.states[index];
        if failure.is_some() || state.posted == 0 {
            self.running -= usize::from(!state.has_failed);
            state.has_failed = failure.is_some();
            self.seen.problem = self.seen.problem.take().or(failure);
            return Ok(());
        }
        state.finished += 1;
        if state.finished == self.flows[index].messages {
            state.end = Some(self.now - self.origin);
            if self.running == self.flows.len() {
                self.seen.shares =
                    self.progress.delivered.iter().map(|&bytes| bytes as f64).collect();
            }
            self.running -= 1;
        }
        self.release(index, 0)
    }

    fn sample(&mut self, elapsed: Time) {
        let (retransmits, trace) =
            (self.retransmits() - self.early_retransmits, &mut self.seen.trace);
        self.fabric.sample(elapsed, trace);
        trace.delivered.push(elapsed, self.progress.bytes);
        trace.retransmits.push(elapsed, retransmits);
        for traced in &mut trace.flows {
            let state = &self.states[traced.flow];
            traced.delivered.push(elapsed, self.progress.delivered[traced.flow]);
            let is_writing =
                state.posted > 0 && state.end.is_none() && !self.setup.workload.is_read;
            let window =
                self.hosts[state.host as usize].window(fabric::instant(self.now), state.connection);
            window
                .filter(|_| is_writing)
                .into_iter()
                .for_each(|window| traced.window.push(elapsed, window.into()));
        }
    }

    fn retransmits(&self) -> u64 {
        self.hosts.iter().map(N::retransmits).sum()
    }

    fn conclude(mut self) -> Run {
        let elapsed = self.now - self.origin;
        if self.cadence.is_some() {
            self.sample(elapsed);
        }
        let (retransmits, mut seen) = (self.retransmits() - self.early_retransmits, self.seen);
        (seen.figures.retransmits, seen.figures.data_packets) =
            (retransmits, self.progress.packets);
        self.fabric.conclude(elapsed, &mut seen.figures, &mut seen.trace);
        let ends = self.states.iter().map(|state| state.end).collect();
        Seen { ends, delivered: self.progress.delivered, elapsed, ..seen }
            .conclude(self.setup, self.flows)
    }
}
