//! What a channel sends next. Its users take turns, an operation at a time.

use std::collections::VecDeque;

use crate::ub::initiator::{Attempt, Cut, Initiators, Outcome, Started, Ticket};
use crate::ub::port::cost;
use crate::ub::shared::Context;
use crate::ub::target::Reply;
use crate::ub::{AccessId, JettyId, limits};
use crate::wire::ub::{Answer, Opcode, Verdict};

/// The bytes after which a turn ends with its operation.
const QUANTUM: u32 = 16 << 10;
/// A response of up to this many bytes does not wait behind longer ones.
const SHORT: u32 = limits::ACCESS;
/// TPMSNs have 24 bits.
pub(super) const MSN_MASK: u32 = 0xFF_FFFF;

/// What an operation carries.
#[derive(Clone, Copy, Debug)]
pub(super) enum Load {
    Request {
        ticket: Ticket,
        is_fused: bool,
    },
    Reply(Reply),
    /// Nothing, or no longer anything.
    Dummy,
}

/// One packet of an operation. Enough to build it again.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub(super) load: Load,
    pub(super) cut: Cut,
    pub(super) msn: u32,
    pub(super) wants_ack: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Turn {
    Jetty(JettyId),
    /// The short or the long ones.
    Responses(usize),
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    /// Most channels are quiet most of the time, and then have none.
    queues: Option<Box<Queues>>,
    /// That of the newest operation.
    msn: u32,
    /// Our transactions that it has been given, and those of them that have started.
    pub(super) claims: u32,
    awaiting: u32,
    /// The TAACKs so far that report no success.
    pub(super) refusals: u32,
}

#[derive(Debug, Default)]
struct Queues {
    /// The operation in progress, with the bytes that have left and its length.
    current: Option<(Load, u32, u32)>,
    /// These and `accesses` go first. They are few, and someone waits for each.
    taacks: VecDeque<Answer>,
    /// How many of them may leave. The others wait, to merge and to stay behind a reply.
    due_taacks: usize,
    accesses: VecDeque<AccessId>,
    responses: [VecDeque<Reply>; 2],
    has_turn: [bool; 2],
    turns: VecDeque<Turn>,
    /// What the current turn has cost.
    spent: u32,
}

impl Outbox {
    #[inline]
    fn queues(&mut self) -> &mut Queues {
        self.queues.get_or_insert_default()
    }

    #[inline(always)]
    fn any(&self, holds: impl FnOnce(&Queues) -> bool) -> bool {
        self.queues.as_deref().is_some_and(holds)
    }

    /// Takes a transaction. If that is the first in a jetty's lane, the jetty gets a turn.
    #[inline]
    pub(super) fn enlist(&mut self, jetty: Option<JettyId>) {
        self.claims += 1;
        self.queues().turns.extend(jetty.map(Turn::Jetty));
    }

    #[inline(always)]
    pub(super) fn enlist_access(&mut self, access: AccessId) {
        self.claims += 1;
        self.queues().accesses.push_back(access);
    }

    #[inline]
    pub(super) fn withdraw(&mut self, has_started: bool) {
        (self.claims, self.awaiting) = (self.claims - 1, self.awaiting - u32::from(has_started));
    }

    #[inline(always)]
    pub(super) fn conclude(
        &mut self,
        cx: &mut Context<'_>,
        initiators: &mut Initiators,
        attempt: Attempt,
        outcome: Outcome,
    ) {
        if initiators.conclude(cx, attempt, outcome) {
            self.withdraw(true);
        }
    }

    #[inline(always)]
    pub(super) fn reply(&mut self, reply: Reply) {
        if reply.answer.opcode == Opcode::TAACK {
            return self.taack(reply.answer);
        }
        let (queues, kind) = (self.queues(), usize::from(reply.len > SHORT));
        queues.responses[kind].push_back(reply);
        if !std::mem::replace(&mut queues.has_turn[kind], true) {
            queues.turns.push_back(Turn::Responses(kind));
        }
    }

    #[inline]
    pub(super) fn taack(&mut self, answer: Answer) {
        let is_success = matches!(answer.verdict, Verdict::Success { .. });
        self.refusals = (self.refusals + u32::from(!is_success)) & MSN_MASK;
        let taacks = &mut self.queues().taacks;
        match taacks.back_mut() {
            Some(Answer { initiator, tassn, verdict: Verdict::Success { more }, .. })
                if is_success
                    && *more + 1 < Verdict::MAX_MERGED
                    && (*initiator, tassn.wrapping_add(u16::from(*more) + 1))
                        == (answer.initiator, answer.tassn) =>
            {
                *more += 1
            }
            _ => taacks.push_back(answer),
        }
    }

    /// Starts an empty operation, unless there is another to send.
    pub(super) fn say_anything(&mut self) {
        if self.claims == 0 {
            self.queues().current = Some((Load::Dummy, 0, 0));
        }
    }

    #[inline]
    pub(super) fn holds_taacks(&self) -> bool {
        self.any(|queues| queues.taacks.len() > queues.due_taacks)
    }

    #[inline]
    pub(super) fn release_taacks(&mut self) {
        self.queues.iter_mut().for_each(|queues| queues.due_taacks = queues.taacks.len());
    }

    #[inline]
    pub(super) fn is_taack_next(&self) -> bool {
        self.any(|queues| queues.current.is_none() && queues.due_taacks > 0)
    }

    /// Whether the peer waits for something that has not left.
    #[inline(always)]
    pub(super) fn has_replies(&self) -> bool {
        self.any(|Queues { current, due_taacks, responses: [short, long], .. }| {
            matches!(current, Some((Load::Reply(_), ..)))
                || due_taacks + short.len() + long.len() > 0
        })
    }

    /// Whether so many TAACKs and responses wait that the channel takes no more requests. That is
    /// more than a peer has under way, so two full ends never wait for each other.
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.any(|Queues { taacks, responses: [short, long], .. }| {
            taacks.len() + short.len() + long.len() >= 4 * limits::TRANSACTIONS as usize
        })
    }

    #[inline]
    pub(super) fn may_request(&self) -> bool {
        self.awaiting < limits::TRANSACTIONS
    }

    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        self.has_replies()
            || self.any(|Queues { current, turns, accesses, .. }| {
                current.is_some() || (turns.len() + accesses.len() > 0 && self.may_request())
            })
    }

    /// The bytes left of the operation in progress.
    #[inline]
    pub(super) fn backlog(&self) -> u64 {
        self.queues
            .as_ref()
            .and_then(|queues| queues.current.as_ref())
            .map_or(0, |(_, offset, len)| (len - offset).into())
    }

    /// The TPMSN of the next operation.
    #[inline]
    pub(super) fn next_msn(&self) -> u32 {
        (self.msn + 1) & MSN_MASK
    }

    /// An operation has left that never waited here.
    #[inline]
    pub(super) fn on_bypass(&mut self, load: &Load) {
        let requests = u32::from(matches!(load, Load::Request { .. }));
        (self.claims, self.awaiting) = (self.claims + requests, self.awaiting + requests);
        self.msn = self.next_msn();
    }

    /// The next new packet.
    #[inline(always)]
    pub(super) fn next(
        &mut self,
        initiators: &mut Initiators,
        channel: u32,
        mtu: u32,
    ) -> Option<Piece> {
        let (may_request, msn) = (self.may_request(), self.next_msn());
        let queues = self.queues.as_mut()?;
        if queues.current.is_none() {
            let (load, len) = queues.begin(initiators, (channel, msn), may_request)?;
            self.awaiting += u32::from(matches!(load, Load::Request { .. }));
            (self.msn, queues.current) = (msn, Some((load, 0, len)));
        }
        let (load, offset, end) = queues.current.as_mut()?;
        let len = (*end - *offset).min(mtu);
        let cut = Cut { offset: *offset, len, is_last: *offset + len == *end };
        let piece = Piece { load: *load, cut, msn: self.msn, wants_ack: false };
        *offset += len;
        if cut.is_last {
            queues.current = None;
        }
        Some(piece)
    }

    /// The next packet of the request in progress, and how many come before its last. They stay
    /// until they are [skipped](Self::skip).
    #[inline]
    pub(super) fn middle(&self, mtu: u32) -> Option<(Piece, u32)> {
        let &(load @ Load::Request { .. }, offset, end) = self.queues.as_ref()?.current.as_ref()?
        else {
            return None;
        };
        let cut = Cut { offset, len: mtu, is_last: false };
        Some((Piece { load, cut, msn: self.msn, wants_ack: false }, (end - offset - 1) / mtu))
    }

    /// Goes past so many bytes of the [`middle`](Self::middle).
    #[inline]
    pub(super) fn skip(&mut self, bytes: u32) {
        self.queues().current.iter_mut().for_each(|(_, offset, _)| *offset += bytes);
    }

    /// Has the operation with this TPMSN, if it is in progress, end with its next packet.
    pub(super) fn drop_load(&mut self, msn: u32) {
        if self.msn == msn
            && let Some((load, ..)) = &mut self.queues().current
        {
            *load = Load::Dummy;
        }
    }

    /// Drops the rest of the operation in progress.
    pub(super) fn cut_short(&mut self) {
        self.queues().current = None;
    }

    pub(super) fn trim(&mut self) {
        if !self.has_work() && !self.holds_taacks() && self.claims == 0 {
            self.queues = None;
        }
    }
}

impl Queues {
    /// The next operation, and the length of its payload.
    #[inline(always)]
    fn begin(
        &mut self,
        initiators: &mut Initiators,
        (channel, msn): (u32, u32),
        may_request: bool,
    ) -> Option<(Load, u32)> {
        let respond = |reply: Reply| (Load::Reply(reply), reply.len);
        let request =
            |Started { ticket, payload, is_fused }| (Load::Request { ticket, is_fused }, payload);
        if self.due_taacks > 0 {
            self.due_taacks -= 1;
            return self.taacks.pop_front().map(Reply::taack).map(respond);
        }
        if !may_request {
            return self.responses.iter_mut().find_map(VecDeque::pop_front).map(respond);
        }
        while let Some(access) = self.accesses.pop_front() {
            if let Some(started) = initiators.accesses.start(access, channel, msn) {
                return Some(request(started));
            }
        }
        if self.spent >= QUANTUM && !self.turns.is_empty() {
            self.turns.rotate_left(1);
            self.spent = 0;
        }
        loop {
            let (begun, has_more) = match *self.turns.front()? {
                Turn::Responses(kind) => {
                    let response = self.responses[kind].pop_front();
                    self.has_turn[kind] = !self.responses[kind].is_empty();
                    (response.map(respond), self.has_turn[kind])
                }
                Turn::Jetty(jetty) => {
                    let started = initiators
                        .queues
                        .get_mut(&jetty)
                        .and_then(|queue| queue.start(channel, msn));
                    started.map_or((None, false), |(started, has_more)| {
                        (Some(request(started)), has_more)
                    })
                }
            };
            let len = begun.map_or(0, |(_, len)| len);
            self.spent = if has_more { self.spent.saturating_add(cost(len)) } else { 0 };
            if !has_more {
                self.turns.pop_front();
            }
            if begun.is_some() {
                return begun;
            }
        }
    }
}
