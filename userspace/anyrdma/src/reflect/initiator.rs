//! The end that posts operations, and waits for their stages.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use super::carrier::{Carrier, Work};
use super::flights::{Attempt, Flights};
use super::greeting::Greeting;
use super::limits::{self, HEADER};
use super::queues::Remote;
use super::records::Layout;
use super::target::Reach;
use super::wire::{Header, Ring};
use super::{
    Doubt, Operation, OperationId, Outcome, Record, Schema, Stage, Timeline, Transport, check_limit,
};
use crate::{Access, Data, Domain, Error, LinkKind, Mtu, Refusal, Region, Result};

/// An operation behind this many bytes is in no hurry.
const LONG_QUEUE: u64 = 1 << 20;

/// How to [connect](Initiator::connect). Start from the default, and change what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InitiatorOptions {
    /// RC by default. The target follows.
    pub transport: Transport,
    /// Whether reflection is [mandatory](Initiator::is_mandatory) whatever the target says.
    pub mandatory: bool,
    /// How long a post waits for room, and a read or a plain write for its end: 10 s by default.
    pub patience: Duration,
}

impl Default for InitiatorOptions {
    fn default() -> Self {
        Self { transport: Transport::Rc, mandatory: false, patience: Duration::from_secs(10) }
    }
}

/// One end of a reflected connection. The target takes its operations in the order of posting.
///
/// Dropping it tells the target, which still gets all that has been delivered.
#[derive(Debug)]
pub struct Initiator {
    carrier: Carrier,
    flights: Flights,
    next_id: OperationId,
    ring: Ring,
    /// Operations leave from the place here that they have there.
    staging: (Region, Remote),
    memory: Option<Remote>,
    /// With a buffer for one of them.
    records: Option<(Region, Remote)>,
    reach: Reach,
    is_mandatory: bool,
    patience: Duration,
}

impl Initiator {
    /// Connects to the [`Target`](super::Target) that accepts at the other end of `stream`, which
    /// is then free for other use.
    pub fn connect(domain: &Domain, stream: &TcpStream, options: InitiatorOptions) -> Result<Self> {
        let InitiatorOptions { transport, mandatory, patience } = options;
        Greeting::run(stream, |greeting| {
            super::target::check_reliable(transport)?;
            let ours = format!("transport={} mandatory={mandatory}", transport.name());
            let theirs = greeting.hello(("initiator", "target"), &ours)?;
            let (staging, memory) = (theirs.get("staging")?, theirs.get("memory")?);
            let records = Layout { count: theirs.get("records")?, capacity: theirs.get("record")? };
            super::target::check_staging(staging)?;
            check_limit("bytes in a record", records.capacity as usize, limits::RECORD)?;
            let mut carrier = Carrier::open(domain, greeting, transport)?;
            let mut take = || carrier.queues.swap_regions(greeting, None);
            let (ring, plain, table) = (take()?, take()?, take()?);
            let slot = domain.region(records.stride(), Access::LOCAL_WRITE)?;
            Ok(Self {
                carrier,
                flights: Flights::default(),
                next_id: OperationId { session: theirs.get("session")?, sequence: 0 },
                ring: Ring::new(staging),
                staging: (
                    domain.region(staging, Access::empty())?,
                    ring.ok_or_else(|| greeting.lacks("staging memory"))?,
                ),
                memory: plain,
                records: table.map(|table| (slot, table)),
                reach: Reach { memory, records },
                is_mandatory: mandatory || theirs.get("mandatory")?,
                patience,
            })
        })
    }

    /// Whether either end has made reflection mandatory. Then plain writes are refused, and every
    /// wait is for [`Stage::Committed`].
    pub fn is_mandatory(&self) -> bool {
        self.is_mandatory
    }

    /// The most bytes in one operation, which the target's staging memory decides.
    pub fn max_len(&self) -> usize {
        self.ring.capacity as usize - HEADER
    }

    /// The link and the path MTU that carry the connection.
    pub fn path(&self) -> Result<(LinkKind, Mtu)> {
        self.carrier.queues.path()
    }

    /// The ID of the next post that is no repeat, even if that fails. Store it first, to ask after a crash.
    pub fn next_id(&self) -> OperationId {
        self.next_id
    }

    /// Copies an operation's bytes, and sends them. After an error nothing has been sent.
    ///
    /// It waits only while the target's staging memory is full, or [`DEPTH`](limits::DEPTH)
    /// operations are undecided.
    pub fn post(&mut self, operation: Operation<'_>) -> Result<OperationId> {
        let Operation { bytes, effect, schema, repeats } = operation;
        let (id, attempt) =
            repeats.map_or((self.next_id, Attempt::First), |id| (id, Attempt::Repeat));
        self.next_id.sequence += u64::from(attempt == Attempt::First);
        check_limit("bytes in an operation", bytes.len(), self.max_len() as u32)?;
        self.reach.check(effect, bytes.len())?;
        let is_unhurried = self
            .flights
            .tail()
            .is_some_and(|tail| self.ring.end - tail >= LONG_QUEUE.max(8 * bytes.len() as u64));
        self.launch(
            Header { id, schema, effect: Some(effect), is_unhurried },
            (attempt, bytes),
            self.patience,
        )
        .map(|()| id)
    }

    fn launch(
        &mut self,
        header: Header,
        (attempt, payload): (Attempt, &[u8]),
        timeout: Duration,
    ) -> Result<()> {
        let (len, posted_at) = (HEADER + payload.len(), Instant::now());
        let place = self.ring.next(len);
        self.until(timeout, |this| {
            let has_room =
                this.flights.has_room(place.end, this.ring.capacity) && this.carrier.has_room();
            has_room.then_some(())
        })?;
        self.carrier.check()?;
        let (offset, (local, remote)) = (self.ring.offset(place.start), &self.staging);
        local.write(offset, &header.emit(self.flights.posted, payload));
        local.write(offset + HEADER, payload);
        self.carrier.write(
            local.slice(offset..offset + len).into(),
            (remote, offset as u64),
            Some(len as u32),
        )?;
        self.flights.push(header.id, place.start, attempt, posted_at);
        self.ring.end = place.end;
        Ok(())
    }

    /// Waits until an operation has reached `stage`, or has failed. With a zero timeout it never blocks.
    ///
    /// It may be called again, also with an ID from an earlier connection to the same target, which
    /// it then asks. That never applies anything, and discards a copy that has yet to be examined.
    pub fn wait(&mut self, id: OperationId, stage: Stage, timeout: Duration) -> Outcome {
        let (stage, start) =
            (if self.is_mandatory { Stage::Committed } else { stage }, Instant::now());
        let question = Header { id, schema: Schema::default(), effect: None, is_unhurried: false };
        let asked = if self.flights.must_ask(id) {
            self.launch(question, (Attempt::Question, &[]), timeout)
        } else {
            Ok(())
        };
        let left = timeout.saturating_sub(start.elapsed());
        match asked.and_then(|()| self.until(left, |this| this.flights.outcome(id, stage))) {
            Ok(outcome) => outcome,
            Err(Error::Timeout(_)) => Outcome::Unknown(Doubt::Deadline),
            Err(error) => Outcome::Unknown(Doubt::Disconnected(error.to_string())),
        }
    }

    /// The time between the stages of a recent operation whose verdict has been seen.
    pub fn timeline(&self, id: OperationId) -> Option<Timeline> {
        self.flights.timeline(id)
    }

    /// Reads one whole version of one of the target's [records](super::Records), without its application's help.
    pub fn read(&mut self, index: u64) -> Result<Record> {
        let (offset, start) = (self.reach.records.offset(index, 0)?, Instant::now());
        loop {
            self.finish_plain()?;
            let (slot, table) = self.records.as_ref().ok_or(Refusal::Unknown("record"))?;
            self.carrier.read(slot.into(), (table, offset as u64))?;
            self.finish_plain()?;
            if let Some(record) =
                self.records.as_ref().and_then(|(slot, _)| Record::parse(index, &slot.to_vec()))
            {
                return Ok(record);
            }
            if start.elapsed() > self.patience {
                let problem =
                    "holds a record that is damaged, or changes faster than it can be read";
                return Err(Error::Memory { address: offset as u64, problem });
            }
        }
    }

    /// An ordinary WRITE to the target's memory, which returns once it is acknowledged. Nothing
    /// checks it, and it may overtake operations that are not yet committed.
    pub fn write_plain<'a>(&mut self, data: impl Into<Data<'a>>, offset: u64) -> Result<()> {
        self.finish_plain()?;
        let data = data.into();
        let memory = self.memory.as_ref().filter(|_| !self.is_mandatory).ok_or(Refusal::Argument(
            "reflection is mandatory here, or the target's memory is closed to plain writes; post an operation",
        ))?;
        self.reach.check(super::Effect::Write(offset), data.len())?;
        self.carrier.write(data, (memory, offset), None)?;
        self.finish_plain()
    }

    /// Also leaves room for another.
    fn finish_plain(&mut self) -> Result<()> {
        self.until(self.patience, |this| {
            (this.carrier.is_done_with(Work::Plain) && this.carrier.has_room()).then_some(())
        })
    }

    /// Drives the connection until `found` has something.
    fn until<T>(
        &mut self,
        timeout: Duration,
        mut found: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T> {
        if let Some(value) = found(self) {
            return Ok(value);
        }
        let start = Instant::now();
        loop {
            let has_more = self.carrier.poll(|event, now| self.flights.on_event(event, now));
            if let Some(value) = found(self) {
                return Ok(value);
            }
            self.carrier.check()?;
            let left = timeout.saturating_sub(start.elapsed());
            if !has_more {
                self.carrier.rest(left);
                if left.is_zero() {
                    return Err(Error::Timeout(timeout));
                }
            }
        }
    }
}
