//! The end that posts the work and keeps the time.

use std::collections::VecDeque;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use anyrdma::{Access, Endpoint, Region};
use anyrdma_lab::pattern;
use hdrhistogram::Histogram;

use super::connection::{Connection, Roce};
use super::control::{Control, Message};
use super::report::{counted, retransmits};
use super::unified_bus::UnifiedBus;
use super::{Operation, Plan, Report, histograms, staged};

/// The most messages per completion.
const SIGNAL_INTERVAL: u64 = 32;
/// Looking after the server would slow every poll, so that waits until nothing has finished for this long.
const CHECK_AFTER: Duration = Duration::from_millis(1);

/// Runs `plan` against the server at the other end of `stream`.
pub(crate) fn measure(
    endpoint: &Endpoint,
    stream: TcpStream,
    plan: &Plan,
    duration: Duration,
) -> Result<Report> {
    let control = Control::new(stream, "server");
    if let Some(stage) = plan.stage {
        return control.report(staged::measure(endpoint, &control, (plan, stage), duration));
    }
    control.listen()?;
    control.report(match plan.ub {
        Some(_) => Client::<UnifiedBus>::connect(endpoint, &control, *plan)
            .and_then(|client| client.run(endpoint, duration)),
        None => Client::<Roce>::connect(endpoint, &control, *plan)
            .and_then(|client| client.run(endpoint, duration)),
    })
}

struct Client<'a, C> {
    plan: Plan,
    control: &'a Control,
    connection: C,
    /// What we send or write.
    source: Region,
    /// What we read, fetch, or get back.
    sink: Region,

    /// Messages finished.
    messages: u64,
    /// Time with messages in flight, which leaves out the pauses for verification.
    busy: Duration,
    round_trips: Histogram<u64>,
}

impl<'a, C: Connection> Client<'a, C> {
    fn connect(endpoint: &Endpoint, control: &'a Control, plan: Plan) -> Result<Self> {
        let domain = endpoint.domain();
        let mut connection = C::open(endpoint, &domain, &plan, control.local_ip(endpoint))?;
        control.send(&Message::Hello { plan, address: connection.address() })?;
        let Message::Ready { address, region } = control.receive(plan.patience())? else {
            return Err(control.confused());
        };
        connection.connect(&address, Some(&region))?;
        let len = plan.bytes(plan.slots());
        let (source, sink) =
            (domain.region(len, Access::empty())?, domain.region(len, Access::LOCAL_WRITE)?);
        let round_trips = histograms::of_times()?;
        Ok(Self {
            plan,
            control,
            connection,
            source,
            sink,
            messages: 0,
            busy: Duration::ZERO,
            round_trips,
        })
    }

    fn run(mut self, endpoint: &Endpoint, duration: Duration) -> Result<Report> {
        let (plan, before) = (self.plan, endpoint.counters());
        if plan.verify {
            let end = Instant::now() + duration;
            for round in 0.. {
                self.verified_round(round, end)?;
                if Instant::now() >= end {
                    break;
                }
            }
        } else {
            // Pages that were never written all map to one page of zeros, which would flatter us.
            self.prepare(0)?;
            self.pump(u64::MAX, Instant::now() + duration)?;
        }
        let (server_retransmits, received) =
            self.ask(&Message::Finish { messages: self.messages })?;
        let counters = counted(&before, &endpoint.counters());
        let messages = if plan.may_lose() { received.min(self.messages) } else { self.messages };
        let seconds = self.busy.as_secs_f64();
        let bytes = messages * u64::from(plan.size);
        let micros = |quantile| histograms::micros(&self.round_trips, quantile);
        Ok(Report {
            plan,
            transport: self.connection.transport()?,
            messages,
            seconds,
            gbit_per_s: bytes as f64 * 8.0 / 1e9 / seconds,
            msg_per_s: messages as f64 / seconds,
            rtt_us_p50: micros(0.5),
            rtt_us_p99: micros(0.99),
            retransmits: retransmits(&counters).saturating_add(server_retransmits),
            verified_bytes: if plan.verify { bytes } else { 0 },
            stage_us: None,
            counters,
        })
    }

    /// Returns the server's retransmissions so far, and the SENDs that it has had.
    fn ask(&self, request: &Message) -> Result<(u64, u64)> {
        self.control.send(request)?;
        match self.control.receive(self.plan.patience())? {
            Message::Done { retransmits, received } => Ok((retransmits, received)),
            _ => Err(self.control.confused()),
        }
    }

    fn prepare(&self, round: u64) -> Result<()> {
        match self.plan.operation {
            Operation::Write | Operation::Send | Operation::Store => {
                pattern::fill(&self.source, self.source.len(), round)
            }
            Operation::Read | Operation::Load => drop(self.ask(&Message::Fill { round })?),
            Operation::Atomic => {}
        }
        Ok(())
    }

    /// Sends a message per slot, and has the end that got the bytes check them.
    fn verified_round(&mut self, round: u64, end: Instant) -> Result<()> {
        let first = self.messages;
        self.prepare(round)?;
        self.pump(first + u64::from(self.plan.slots()), end)?;
        let messages = (self.messages - first) as u32;
        match self.plan.operation {
            Operation::Atomic => {
                let results = self.sink.to_vec();
                let olds = results.as_chunks().0.iter().map(|old| u64::from_ne_bytes(*old));
                let mut olds: Vec<_> = olds.take(messages as usize).collect();
                if self.plan.ub.is_some() {
                    olds.sort_unstable();
                }
                ensure!(
                    olds.into_iter().eq(first..self.messages),
                    "verification failed: round {round} skipped or repeated an addition"
                );
                Ok(())
            }
            operation
                if matches!(operation, Operation::Read | Operation::Load)
                    || self.plan.is_ping_pong() =>
            {
                Ok(pattern::check(&self.sink, self.plan.bytes(messages), round)?)
            }
            _ => self.ask(&Message::Check { round, messages }).map(drop),
        }
    }

    /// Keeps the queue full until message `limit` or time `end`, and lets it drain. At least one
    /// message is sent.
    fn pump(&mut self, limit: u64, end: Instant) -> Result<()> {
        if self.plan.operation.is_access() {
            return self.access(limit, end);
        }
        let depth = u64::from(self.plan.depth());
        // The messages that will complete, and when each was posted.
        let mut signalled = VecDeque::with_capacity(depth as usize);
        let mut finished = Vec::new();
        let (start, first) = (Instant::now(), self.messages);
        let (mut now, mut last_progress, mut posted) = (start, start, first);
        loop {
            let due =
                if now < end { limit.min(self.messages + depth) } else { posted.max(first + 1) };
            for nth in posted..due {
                if self.plan.is_ping_pong() {
                    self.connection.receive(0, self.sink.slice(self.plan.slot(nth)))?;
                }
                // One completion tells of all the messages before it.
                let completes = nth + 1 == due || nth.is_multiple_of(SIGNAL_INTERVAL);
                if completes {
                    signalled.push_back((nth, Instant::now()));
                }
                self.post(nth, completes)?;
            }
            posted = due;
            if signalled.is_empty() {
                self.busy += now - start;
                return Ok(());
            }
            finished.clear();
            self.connection.poll(&mut finished)?;
            now = Instant::now();
            for _ in &finished {
                let (nth, posted_at) =
                    signalled.pop_front().ok_or_else(|| self.control.confused())?;
                self.round_trips.saturating_record((now - posted_at).as_nanos() as u64);
                (self.messages, last_progress) = (nth + 1, now);
            }
            if now - last_progress > CHECK_AFTER {
                self.check_server(now - last_progress)?;
            }
        }
    }

    #[inline]
    fn post(&mut self, nth: u64, completes: bool) -> Result<()> {
        let slot = self.plan.slot(nth);
        let is_fetch = matches!(self.plan.operation, Operation::Read | Operation::Atomic);
        let (offset, local) = (slot.start as u64, if is_fetch { &self.sink } else { &self.source });
        // A ping completes when its echo arrives.
        self.connection.post(local.slice(slot), offset, completes && !self.plan.is_ping_pong())
    }

    /// Like `pump`, for loads and stores.
    fn access(&mut self, limit: u64, end: Instant) -> Result<()> {
        let mut bytes = vec![0; self.plan.size as usize];
        loop {
            let offset = self.plan.slot(self.messages).start;
            if self.plan.verify {
                self.source.read(offset, &mut bytes);
            }
            let start = Instant::now();
            self.connection.access(&mut bytes, offset as u64)?;
            let now = Instant::now();
            if self.plan.verify {
                self.sink.write(offset, &bytes);
            }
            self.round_trips.saturating_record((now - start).as_nanos() as u64);
            (self.messages, self.busy) = (self.messages + 1, self.busy + (now - start));
            if self.messages == limit || now >= end {
                return Ok(());
            }
        }
    }

    /// The transport notices a peer that stops acknowledging. This notices one that stops serving.
    fn check_server(&self, stalled: Duration) -> Result<()> {
        let patience = self.plan.patience_in_flight();
        match self.control.try_receive()? {
            Some(_) => Err(self.control.confused()),
            None if stalled > patience => {
                bail!(self.control.silent(Duration::from_secs(patience.as_secs())))
            }
            None => Ok(()),
        }
    }
}
