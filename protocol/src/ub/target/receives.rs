//! Who takes a message, and into which buffer: jetties, their groups and their receive queues.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::{Arrival, Payload, Sequence, sender};
use crate::memory::{Access, DomainId, Memory, Regions, Segment, scatter};
use crate::ub::shared::{Buffer, Context, Shared};
use crate::ub::{
    Completion, CompletionKind, Eid, Error, GroupPolicy, JettyId, JfcId, JfrId, Mode, Status,
};
use crate::wire::Chunks;
use crate::wire::ub::{Initiator, Request, Verdict};

/// Asks the sender to wait for 512 us.
const NOT_READY: Verdict = Verdict::NotReady(8);

/// A jetty, as a target.
#[derive(Debug)]
pub(in crate::ub) struct Inbox {
    pub(in crate::ub) token: u32,
    pub(in crate::ub) mode: Mode,
    pub(in crate::ub) jfr: Option<JfrId>,
    pub(in crate::ub) sequence: Option<Box<Sequence>>,
}

#[derive(Debug)]
pub(in crate::ub) struct Group {
    pub(in crate::ub) token: u32,
    pub(in crate::ub) policy: GroupPolicy,
    /// Whoever is first is next in turn.
    pub(in crate::ub) members: VecDeque<JettyId>,
}

/// A receive queue.
#[derive(Debug)]
pub(in crate::ub) struct Jfr {
    domain: DomainId,
    jfc: JfcId,
    depth: usize,
    receives: VecDeque<Receive>,
}

#[derive(Debug)]
struct Receive {
    id: u64,
    buffer: Buffer,
    jfc: JfcId,
}

/// A receive that a message has taken. It must be delivered or given back.
#[derive(Debug)]
pub(in crate::ub) struct Claim {
    receive: Receive,
    jetty: JettyId,
    jfr: JfrId,
}

#[derive(Debug, Default)]
pub(in crate::ub) struct Receives {
    pub(in crate::ub) inboxes: FxHashMap<JettyId, Inbox>,
    pub(in crate::ub) groups: FxHashMap<JettyId, Group>,
    pub(in crate::ub) jfrs: FxHashMap<JfrId, Jfr>,
}

impl Jfr {
    pub(in crate::ub) fn new(domain: DomainId, jfc: JfcId, depth: u32) -> Self {
        Self {
            domain,
            jfc,
            depth: depth as usize,
            receives: VecDeque::with_capacity(depth as usize),
        }
    }

    #[inline]
    pub(in crate::ub) fn post(
        &mut self,
        regions: &mut Regions,
        shared: &mut Shared,
        id: u64,
        slices: &[Segment],
    ) -> Result<(), Error> {
        let buffer = Buffer::resolve(regions, self.domain, slices, Access::LOCAL_WRITE)?;
        if self.receives.len() >= self.depth {
            return Err(Error::Full("receive queue"));
        }
        shared.reserve(self.jfc)?;
        shared.receives += 1;
        regions.pin(buffer.spans());
        self.receives.push_back(Receive { id, buffer, jfc: self.jfc });
        Ok(())
    }

    /// Drops all receives without completions.
    pub(in crate::ub) fn abandon(self, regions: &mut Regions, shared: &mut Shared) {
        self.receives.into_iter().for_each(|receive| receive.end(regions, shared, None));
    }
}

impl Receive {
    #[inline]
    fn end(self, regions: &mut Regions, shared: &mut Shared, completion: Option<Completion>) {
        regions.unpin(self.buffer.spans());
        shared.receives -= 1;
        shared.complete(self.jfc, completion.map(|completion| (completion, false)));
    }
}

impl Claim {
    #[inline]
    pub(super) fn place(
        &self,
        regions: &Regions,
        memory: &mut impl Memory,
        offset: u64,
        bytes: Chunks<'_>,
    ) -> Result<(), Status> {
        let buffer = &self.receive.buffer;
        if offset + bytes.len() as u64 > buffer.len.into() {
            return Err(Status::LocalLength);
        }
        let is_stored = regions.are_usable(buffer.spans())
            && scatter(memory, buffer.spans(), offset as u32, bytes).is_ok();
        if is_stored { Ok(()) } else { Err(Status::LocalAccess) }
    }

    /// Completes the receive with the message's length, or with a failure.
    #[inline]
    pub(super) fn deliver(
        self,
        cx: &mut Context<'_>,
        (from, request): (Eid, &Request),
        kind: CompletionKind,
        outcome: Result<u32, Status>,
    ) {
        let completion = Completion {
            id: self.receive.id,
            jetty: self.jetty,
            kind,
            status: outcome.err().unwrap_or_default(),
            len: outcome.unwrap_or(0),
            immediate: request.immediate.map(|immediate| immediate.value),
            source: Some((from, sender(request))),
        };
        self.receive.end(cx.regions, cx.shared, Some(completion));
    }
}

impl Receives {
    /// The sequence context that a request names, if it names one.
    #[inline]
    pub(super) fn sequence(
        &mut self,
        from: Eid,
        initiator: Initiator,
    ) -> Result<Option<&mut Sequence>, Verdict> {
        let Initiator::Context(id) = initiator else { return Ok(None) };
        let inbox = self.inboxes.get_mut(&JettyId(id)).filter(|inbox| inbox.mode.is_bound());
        // The two ends of a pair do not bind at the same moment.
        let sequence = inbox.ok_or(Verdict::Abort)?.sequence.as_deref_mut().ok_or(NOT_READY)?;
        if sequence.partner == from { Ok(Some(sequence)) } else { Err(Verdict::Abort) }
    }

    /// Takes the next receive of the jetty or group that a request names.
    #[inline]
    pub(super) fn claim(&mut self, request: &Request, is_reliable: bool) -> Result<Claim, Verdict> {
        let target = request.target.ok_or(Verdict::Unsupported)?;
        let token = if request.opcode.is_send() {
            request.token
        } else {
            request.immediate.map(|it| it.token)
        };
        let jetty = match target.is_group {
            true => self.choose(JettyId(target.id), token, target.hint).ok_or(Verdict::Abort)?,
            false => JettyId(target.id),
        };
        let admits = |inbox: &&Inbox| {
            let has_mode = match (request.initiator, is_reliable) {
                (Initiator::Context(id), true) => id == jetty.0,
                (_, true) => inbox.mode == Mode::Roi,
                (_, false) => inbox.mode == Mode::Uno,
            };
            has_mode && (target.is_group || token == Some(inbox.token))
        };
        let jfr = self
            .inboxes
            .get(&jetty)
            .filter(admits)
            .and_then(|inbox| inbox.jfr)
            .ok_or(Verdict::Abort)?;
        let receive =
            self.jfrs.get_mut(&jfr).ok_or(Verdict::Abort)?.receives.pop_front().ok_or(NOT_READY)?;
        Ok(Claim { receive, jetty, jfr })
    }

    fn choose(&mut self, group: JettyId, token: Option<u32>, hint: u8) -> Option<JettyId> {
        let Group { policy, members, .. } =
            self.groups.get_mut(&group).filter(|group| token == Some(group.token))?;
        let posted =
            |member: &JettyId| Some(self.jfrs.get(&self.inboxes.get(member)?.jfr?)?.receives.len());
        // Of equals this takes the last, so the members go in backwards.
        let (place, &chosen) = match policy {
            GroupPolicy::Hint => return Some(members[usize::from(hint) % members.len()]),
            GroupPolicy::RoundRobin => members
                .iter()
                .enumerate()
                .rev()
                .max_by_key(|(_, member)| posted(member).map(|count| count > 0))?,
            GroupPolicy::Depth => {
                members.iter().enumerate().rev().max_by_key(|(_, member)| posted(member))?
            }
        };
        members.rotate_left(place + 1);
        Some(chosen)
    }

    /// Whether its jetty and its queue still exist.
    #[inline]
    pub(super) fn honours(&self, claim: &Claim) -> bool {
        self.inboxes.contains_key(&claim.jetty) && self.jfrs.contains_key(&claim.jfr)
    }

    /// Returns the receive of a message that will not be delivered.
    pub(in crate::ub) fn give_back(&mut self, cx: &mut Context<'_>, claim: Claim) {
        match self.jfrs.get_mut(&claim.jfr) {
            Some(jfr) => jfr.receives.push_front(claim.receive),
            None => claim.receive.end(cx.regions, cx.shared, None),
        }
    }

    /// Takes one packet of a Send.
    #[inline]
    pub(super) fn take_send(
        &mut self,
        cx: &mut Context<'_>,
        memory: &mut impl Memory,
        arrival: &Arrival<'_>,
        claim: &mut Option<Claim>,
    ) -> Result<(), Verdict> {
        let Arrival { from, request, payload, is_first, is_last, offset } = *arrival;
        if request.offset.map(|kib| u64::from(kib) << 10) != Some(offset.into()) {
            return Err(Verdict::Unsupported);
        }
        if is_first && claim.is_none() && matches!(payload, Payload::Here(_)) {
            *claim = Some(self.claim(request, true)?);
        }
        let held = claim.as_ref().filter(|claim| self.honours(claim)).ok_or(Verdict::Abort)?;
        let placed = match payload {
            Payload::Here(bytes) => held.place(cx.regions, memory, offset.into(), *bytes),
            Payload::Placed(_) => Ok(()),
        };

        if let Some(claim) = claim.take_if(|_| is_last || placed.is_err()) {
            let len = placed.map(|()| offset.saturating_add(payload.len()));
            claim.deliver(cx, (from, request), CompletionKind::Receive, len);
        }
        placed.map_err(|_| Verdict::Abort)
    }

    /// Takes an unreliable Send.
    pub(in crate::ub) fn take_datagram(
        &mut self,
        cx: &mut Context<'_>,
        memory: &mut impl Memory,
        (from, request): (Eid, &Request),
        bytes: Chunks<'_>,
    ) {
        let is_whole = request.opcode.is_send() && request.offset == Some(0);
        let Some(claim) = is_whole.then(|| self.claim(request, false).ok()).flatten() else {
            return cx.shared.counters.ub_dropped_datagrams += 1;
        };
        let len = claim.place(cx.regions, memory, 0, bytes).map(|()| bytes.len() as u32);
        claim.deliver(cx, (from, request), CompletionKind::Receive, len);
    }
}
