//! The end whose application examines operations, and decides.

use std::net::TcpStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::attendant::Attendant;
use super::carrier::{Carrier, End};
use super::greeting::Greeting;
use super::intake::Intake;
use super::limits::{self, HEADER};
use super::records::Layout;
use super::wire::{Header, cut};
use super::{
    Doubt, Effect, OperationId, Outcome, Outcomes, Records, Schema, Stage, Transport, check_limit,
    lock,
};
use crate::{Access, Domain, Error, LinkKind, Mtu, Refusal, Region, Result};

/// How to [accept](Target::accept). Start from the default, and change what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TargetOptions {
    /// Where accepted [writes](super::Operation::write) go. If it has [`Access::REMOTE_WRITE`], the
    /// initiator may make plain writes to it too.
    pub memory: Option<Arc<Region>>,
    /// What accepted [updates](super::Operation::update) change, and the initiator may read.
    pub records: Option<Records>,
    /// Whether reflection is [mandatory](super::Initiator::is_mandatory). The initiator then never
    /// gets a key to `memory`.
    pub mandatory: bool,
    /// The bytes in which undecided operations wait, at each end: 4 MiB by default.
    pub staging: usize,
    /// Whether a thread makes operations visible and answers questions while the application is
    /// outside [`Target::receive`]: true by default. Without it, reflections are not batched.
    pub attended: bool,
}

impl Default for TargetOptions {
    fn default() -> Self {
        Self { memory: None, records: None, mandatory: false, staging: 4 << 20, attended: true }
    }
}

/// What operations may change.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reach {
    pub(super) memory: u64,
    pub(super) records: Layout,
}

impl Reach {
    pub(super) fn check(self, effect: Effect, len: usize) -> Result<()> {
        match effect {
            Effect::Write(offset)
                if offset.checked_add(len as u64).is_none_or(|end| end > self.memory) =>
            {
                Err(Refusal::Argument("the write does not fit the target's memory").into())
            }
            Effect::Update(index) => self.records.offset(index, len).map(drop),
            _ => Ok(()),
        }
    }
}

pub(super) fn check_reliable(transport: Transport) -> Result<()> {
    let refusal = Refusal::Argument("reflected operations need a reliable transport; use RC or UB");
    if transport == Transport::Uc { Err(refusal.into()) } else { Ok(()) }
}

pub(super) fn check_staging(bytes: usize) -> Result<()> {
    if bytes < HEADER {
        return Err(Refusal::Argument("the staging memory cannot hold even a header").into());
    }
    check_limit("bytes of staging memory", bytes, limits::STAGING)
}

/// One end of a reflected connection.
///
/// Dropping it tells the initiator. What it has not yet received is never applied.
#[derive(Debug)]
pub struct Target {
    intake: Arc<Mutex<Intake>>,
    attendant: Option<Attendant>,
    staging: Arc<Region>,
    options: TargetOptions,
    reach: Reach,
    /// The operation that the application has, and its bytes, which no peer can reach.
    lent: Option<OperationId>,
    copy: Vec<u8>,
}

impl Target {
    /// Connects to the [`Initiator`](super::Initiator) at the other end of `stream`, which is then
    /// free for other use. Give all of a target's connections the same `outcomes`.
    pub fn accept(
        domain: &Domain,
        stream: &TcpStream,
        outcomes: &Outcomes,
        options: TargetOptions,
    ) -> Result<Self> {
        let TargetOptions { memory, records, mandatory, staging, attended } = &options;
        let reach = Reach {
            memory: memory.as_ref().map_or(0, |memory| memory.len() as u64),
            records: records.as_ref().map(Records::layout).unwrap_or_default(),
        };
        let (intake, staging) = Greeting::run(stream, |greeting| {
            check_staging(*staging)?;
            let (page, Layout { count, capacity }) = (outcomes.open()?, reach.records);
            let ours = format!(
                "session={} mandatory={mandatory} staging={staging} memory={} records={count} record={capacity}",
                page.session, reach.memory
            );
            let theirs = greeting.hello(("target", "initiator"), &ours)?;
            let (transport, is_mandatory) =
                (theirs.get("transport")?, *mandatory || theirs.get("mandatory")?);
            check_reliable(transport)?;
            let staging = Arc::new(domain.region(*staging, Access::REMOTE_WRITE)?);
            let plain = memory
                .as_deref()
                .filter(|memory| !is_mandatory && memory.allows(Access::REMOTE_WRITE));
            let mut carrier = Carrier::open(domain, greeting, transport)?;
            for region in [Some(&*staging), plain, records.as_ref().map(Records::region)] {
                carrier.queues.swap_regions(greeting, region)?;
            }
            Ok((Arc::new(Mutex::new(Intake::new(carrier, page, Arc::clone(&staging)))), staging))
        })?;
        let attendant = attended.then(|| Attendant::spawn(&intake)).transpose()?;
        Ok(Self { intake, attendant, staging, options, reach, lent: None, copy: Vec::new() })
    }

    /// The link and the path MTU that carry the connection.
    pub fn path(&self) -> Result<(LinkKind, Mtu)> {
        self.with_intake(|intake| intake.carrier.queues.path())
    }

    /// The memory in which operations land and wait. It is here for injecting faults.
    pub fn staging(&self) -> &Region {
        &self.staging
    }

    /// Waits for the next operation that is whole and new, polling at first and then asleep.
    /// Gives `None` once the initiator has said goodbye.
    ///
    /// After [`Error::Timeout`] it may be called again. A dead initiator gives [`Error::Ended`].
    pub fn receive(&mut self, timeout: Duration) -> Result<Option<Delivery<'_>>> {
        // Only a delivery that was leaked has no verdict by now.
        self.settle(Outcome::Unknown(Doubt::Abandoned));
        let start = Instant::now();
        loop {
            let taken = self.take(start, timeout);
            self.attendant.iter().for_each(Attendant::on_return);
            let Some(Header { id, schema, effect: Some(effect), .. }) = taken? else {
                return Ok(None);
            };
            self.lent = Some(id);
            match self.reach.check(effect, self.copy.len() - HEADER) {
                Ok(()) => return Ok(Some(Delivery { target: self, id, schema, effect })),
                Err(error) => self.settle(Outcome::Rejected(error.to_string())),
            }
        }
    }

    fn take(&mut self, start: Instant, timeout: Duration) -> Result<Option<Header>> {
        let mut intake = lock(&self.intake);
        loop {
            if intake.is_empty() || intake.is_behind() {
                intake.poll();
            }
            let taken = intake.take(&mut self.copy);
            if self.attendant.is_none() {
                intake.flush();
            } else if taken.is_none() {
                intake.flush_batch();
            }
            if taken.is_some() || matches!(intake.carrier.end, Some(End::Goodbye)) {
                return Ok(taken);
            }
            intake.carrier.check()?;
            let left = timeout.saturating_sub(start.elapsed());
            intake.rest(left);
            if left.is_zero() {
                return Err(Error::Timeout(timeout));
            }
        }
    }

    fn settle(&mut self, outcome: Outcome) {
        let Some(id) = self.lent.take() else { return };
        self.with_intake(|intake| {
            intake.settle(id, outcome);
            if self.attendant.is_some() { intake.flush_batch() } else { intake.flush() }
        });
    }

    fn with_intake<T>(&self, action: impl FnOnce(&mut Intake) -> T) -> T {
        let outcome = action(&mut lock(&self.intake));
        self.attendant.iter().for_each(Attendant::on_return);
        outcome
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        if self.staging.handle.origin.is_ancestor() {
            // A forked child has no attendant to wait for, and the locks may be held for ever.
            return std::mem::forget((self.attendant.take(), Arc::clone(&self.intake)));
        }
        self.settle(Outcome::Unknown(Doubt::Abandoned));
        self.attendant.take().into_iter().for_each(Attendant::dismiss);
        lock(&self.intake).flush();
    }
}

/// An operation for the application to examine. Its bytes have just been verified.
///
/// If it is dropped without a verdict, its outcome is [`Doubt::Abandoned`].
#[derive(Debug)]
#[must_use = "accept or reject it"]
pub struct Delivery<'a> {
    target: &'a mut Target,
    id: OperationId,
    schema: Schema,
    effect: Effect,
}

impl Delivery<'_> {
    /// Its ID, which is delivered at most once.
    pub fn id(&self) -> OperationId {
        self.id
    }

    /// What the initiator says that the bytes are.
    pub fn schema(&self) -> Schema {
        self.schema
    }

    /// What accepting it will do.
    pub fn effect(&self) -> Effect {
        self.effect
    }

    /// Its bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.target.copy[HEADER..]
    }

    /// Gives it its effect, and tells the initiator that it is committed. First make durable
    /// whatever must be.
    pub fn accept(self) {
        let TargetOptions { memory, records, .. } = &self.target.options;
        match (self.effect, memory, records) {
            (Effect::Write(offset), Some(memory), _) => memory.write(offset as usize, self.bytes()),
            (Effect::Update(index), _, Some(records)) => {
                let published = records.publish(index, self.schema, self.bytes());
                debug_assert!(published.is_ok(), "it was checked when it was received");
            }
            _ => {}
        }
        self.target.settle(Outcome::Reached(Stage::Committed));
    }

    /// Refuses it. The initiator gets the first [`REASON`](limits::REASON) bytes of `reason`.
    pub fn reject(self, reason: &str) {
        self.target.settle(Outcome::Rejected(cut(reason).to_owned()));
    }
}

impl Drop for Delivery<'_> {
    fn drop(&mut self) {
        if !self.target.staging.handle.origin.is_ancestor() {
            self.target.settle(Outcome::Unknown(Doubt::Abandoned));
        }
    }
}
