//! The end that offers memory, takes SENDs, and checks what it was given.

use std::net::{IpAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use anyrdma::{Access, Counters, Endpoint};
use anyrdma_lab::pattern;

use super::connection::{Connection, Finished, Roce};
use super::control::{Control, Message};
use super::plan::RECEIVES;
use super::report::{Summary, counted, retransmits};
use super::unified_bus::UnifiedBus;
use super::{Operation, Plan, staged};

/// A client says hello as soon as it has connected.
const HELLO_TIMEOUT: Duration = Duration::from_secs(2);
/// How often to make sure that the client is still there.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// A client that has said what it wants.
pub(crate) struct Session {
    control: Control,
    plan: Plan,
    address: String,
}

impl Session {
    pub(crate) fn greet(stream: TcpStream) -> Result<Self> {
        let control = Control::new(stream, "client");
        let hello = control.receive(HELLO_TIMEOUT).and_then(|message| match message {
            Message::Hello { plan, address } => Ok((plan.check().map(|()| plan)?, address)),
            _ => Err(control.confused()),
        });
        let (plan, address) = control.report(hello)?;
        Ok(Self { control, plan, address })
    }

    /// The address that the client dialled.
    pub(crate) fn local_ip(&self, endpoint: &Endpoint) -> IpAddr {
        self.control.local_ip(endpoint)
    }

    /// Tells the client of a failure too.
    pub(crate) fn report<T>(&self, result: anyrdma::Result<T>) -> Result<T> {
        self.control.report(result.map_err(Into::into))
    }

    pub(crate) fn serve(self, endpoint: &Endpoint) -> Result<Summary> {
        if self.plan.stage.is_some() {
            return self.control.report(staged::serve(endpoint, &self.control, &self.plan));
        }
        self.control.listen()?;
        self.control.report(match self.plan.ub {
            Some(_) => Server::<UnifiedBus>::connect(endpoint, &self).and_then(Server::run),
            None => Server::<Roce>::connect(endpoint, &self).and_then(Server::run),
        })
    }
}

struct Server<'a, C: Connection> {
    endpoint: &'a Endpoint,
    control: &'a Control,
    plan: Plan,
    before: Counters,
    connection: C,
    memory: C::Exposed,
    finished: Vec<Finished>,
    /// For each message of this round that took another's buffer: where it is, and where it belongs.
    displaced: Vec<(usize, usize)>,
    received: u64,
    verified_bytes: u64,
}

impl<'a, C: Connection> Server<'a, C> {
    fn connect(endpoint: &'a Endpoint, session: &'a Session) -> Result<Self> {
        let Session { control, plan, address } = session;
        let domain = endpoint.domain();
        let access = match plan.operation {
            Operation::Write | Operation::Store => Access::REMOTE_WRITE,
            Operation::Read | Operation::Load => Access::REMOTE_READ,
            Operation::Atomic => Access::REMOTE_ATOMIC,
            Operation::Send => Access::LOCAL_WRITE,
        };
        let mut connection = C::open(endpoint, &domain, plan, control.local_ip(endpoint))?;
        let (memory, region) =
            connection.expose(domain.region(plan.bytes(plan.slots()), access)?)?;
        connection.connect(address, None)?;
        if plan.operation == Operation::Send {
            (0..RECEIVES.into())
                .try_for_each(|nth| connection.receive(nth, memory.slice(plan.slot(nth))))?;
        }
        let before = endpoint.counters();
        control.send(&Message::Ready { address: connection.address(), region })?;
        Ok(Self {
            endpoint,
            control,
            plan: *plan,
            before,
            connection,
            memory,
            finished: Vec::new(),
            displaced: Vec::new(),
            received: 0,
            verified_bytes: 0,
        })
    }

    fn run(mut self) -> Result<Summary> {
        let (mut heard_at, mut checked_at, mut packets_then) = (Instant::now(), Instant::now(), 0);
        let mut idle_polls = 0u32;
        loop {
            if self.take_messages()? {
                continue;
            }
            // The rest would slow every poll: it has a fence, the clock and system calls.
            idle_polls = idle_polls.wrapping_add(1);
            if !idle_polls.is_multiple_of(16) {
                continue;
            }
            if let Some(request) = self.control.try_receive()? {
                if let Some(summary) = self.answer(request)? {
                    return Ok(summary);
                }
                heard_at = Instant::now();
            }
            if idle_polls.is_multiple_of(64) && checked_at.elapsed() > CHECK_INTERVAL {
                checked_at = Instant::now();
                self.connection.check()?;
                let Counters { transport, ub, .. } = self.endpoint.counters();
                let packets = transport.rx_packets + ub.ub_rx_packets;
                if std::mem::replace(&mut packets_then, packets) != packets {
                    heard_at = Instant::now();
                }
                ensure!(
                    heard_at.elapsed() < self.plan.patience(),
                    self.control.silent(self.plan.patience())
                );
            }
        }
    }

    /// Drives the endpoint, and returns whether any SEND came.
    #[inline]
    fn take_messages(&mut self) -> Result<bool> {
        self.finished.clear();
        self.connection.poll(&mut self.finished)?;
        for &Finished { id, len, origin } in &self.finished {
            let (slot, last_slot) =
                (self.plan.slot(id), self.plan.bytes(self.plan.slots() - 1) as u64);
            let is_next = len == self.plan.size
                && origin.map_or(id == self.received, |origin| origin <= last_slot);
            ensure!(
                is_next,
                "verification failed: message {} is out of order, or has the wrong length",
                self.received
            );
            if self.plan.latency {
                self.connection.post(self.memory.slice(slot.clone()), slot.start as u64, false)?;
            } else if self.plan.verify && self.displaced.len() < self.plan.slots() as usize {
                self.displaced.extend(
                    origin
                        .map(|origin| (slot.start, origin as usize))
                        .filter(|(at, home)| at != home),
                );
            }
            let later = self.received + u64::from(RECEIVES);
            self.connection.receive(later, self.memory.slice(self.plan.slot(later)))?;
            self.received += 1;
        }
        Ok(!self.finished.is_empty())
    }

    /// Moves each message of the round to the buffer that has its place in the sender's.
    fn put_in_order(&mut self) -> Result<()> {
        while self.take_messages()? {}
        if !self.displaced.is_empty() {
            let (bytes, size) = (self.memory.to_vec(), self.plan.size as usize);
            self.displaced
                .drain(..)
                .for_each(|(at, home)| self.memory.write(home, &bytes[at..][..size]));
        }
        Ok(())
    }

    /// Does what the client asks, and returns the summary if that was to finish.
    fn answer(&mut self, request: Message) -> Result<Option<Summary>> {
        let mut finished = None;
        match request {
            Message::Fill { round } => pattern::fill(&self.memory, self.memory.len(), round),
            Message::Check { round, messages } if messages <= self.plan.slots() => {
                self.put_in_order()?;
                pattern::check(&self.memory, self.plan.bytes(messages), round)?;
                self.verified_bytes += self.plan.bytes(messages) as u64;
            }
            Message::Finish { messages } => finished = Some(self.check_total(messages)?),
            _ => return Err(self.control.confused()),
        }
        let counters = counted(&self.before, &self.endpoint.counters());
        let retransmits = retransmits(&counters);
        self.control.send(&Message::Done { retransmits, received: self.received })?;
        let Some(messages) = finished else { return Ok(None) };
        let transport = self.connection.transport()?;
        Ok(Some(Summary {
            plan: self.plan,
            transport,
            messages,
            retransmits,
            verified_bytes: self.verified_bytes,
            counters,
        }))
    }

    /// SENDs and additions leave a count here, which must match the client's.
    fn check_total(&mut self, messages: u64) -> Result<u64> {
        while self.take_messages()? {}
        let counted = match self.plan.operation {
            Operation::Send => self.received,
            Operation::Atomic => {
                let mut sum = [0; 8];
                self.memory.read(0, &mut sum);
                u64::from_ne_bytes(sum)
            }
            _ => messages,
        };
        ensure!(
            counted == messages || self.plan.may_lose(),
            "verification failed: {messages} messages completed, but {counted} took effect"
        );
        Ok(counted)
    }
}
