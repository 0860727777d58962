//! A jetty's send queue, and posting to it.
//!
//! From here a request passes the `gates`, is cut into `transactions`, and makes `progress`.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::gates::Class;
use super::transactions::Transaction;
use crate::Instant;
use crate::memory::{Access, Regions};
use crate::ub::shared::{Buffer, Shared};
use crate::ub::{
    Data, Eid, Error, Flags, JettyId, JettySpec, Mode, Order, PeerId, Request, Status, Verb, limits,
};

/// Whether a jetty takes requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JettyState {
    /// Its mode needs a partner first.
    Unbound,
    /// It does.
    Ready,
    /// A request has failed like this. What had left finishes, and the rest is flushed.
    Suspended(Status),
}

#[derive(Debug)]
pub(in crate::ub) struct SendQueue {
    pub(super) id: JettyId,
    pub(in crate::ub) spec: JettySpec,
    pub(in crate::ub) state: JettyState,
    /// The jetty that it is bound to, whose ID is also that of the sequence context there.
    pub(in crate::ub) partner: Option<(Eid, JettyId)>,
    /// From the oldest unfinished request on. Indices count all that were ever posted.
    pub(super) works: VecDeque<Work>,
    pub(super) first_index: u64,
    /// No request before this has anything to release.
    pub(super) first_pending: u64,
    /// For each class, no request before this is an unfinished one of it.
    pub(super) oldest: [u64; Class::COUNT],
    /// From the oldest unanswered one to the newest that was released. TASSNs are counted in 64 bits.
    pub(super) transactions: VecDeque<Transaction>,
    pub(super) first_tassn: u64,
    next_tassn: u64,
    /// By channel, the first and last of the transactions that wait for their turn there.
    pub(super) lanes: FxHashMap<u32, (u16, u16)>,
    /// The channel that ordered transactions keep to, and how many are on it.
    pub(super) pin: Option<(u32, u32)>,
    /// Ordered requests that have failed, and whose completions the caller has yet to see.
    pub(in crate::ub) unseen_failures: u32,
    /// Requests among which every strong one has been flushed.
    pub(super) swept: std::ops::Range<u64>,
    pub(super) is_stirred: bool,
}

/// A posted request.
#[derive(Debug)]
pub(super) struct Work {
    pub(super) id: u64,
    pub(super) peer: PeerId,
    pub(super) verb: Verb,
    pub(super) local: Local,
    pub(super) len: u32,
    pub(super) order: Order,
    pub(super) flags: Flags,
    pub(super) first_tassn: u64,
    /// Its transactions: all, those released so far, those that a channel has, and those to send again.
    pub(super) count: u32,
    pub(super) released: u32,
    pub(super) open: u32,
    pub(super) refused: u32,
    pub(super) not_before: Instant,
    pub(super) rnr_tries: u32,
    /// How often in a row the target has found it early. If at all, it now waits here.
    pub(super) early_tries: u8,
    /// How often in a row it did so although nothing was left before it.
    pub(super) futile_tries: u8,
    /// What was found wrong when it was posted, to be reported when its turn comes.
    pub(super) flaw: Option<Status>,
    pub(super) failure: Option<Status>,
    /// Whether its failure counts in `unseen_failures`.
    pub(super) poisons: bool,
    pub(super) is_finished: bool,
}

#[derive(Debug)]
pub(super) enum Local {
    Memory(Buffer),
    Inline([u8; limits::INLINE as usize]),
}

impl Work {
    /// Whether it has a transaction to release.
    #[inline]
    pub(super) fn is_pending(&self) -> bool {
        self.failure.is_none() && (self.released < self.count || self.refused > 0)
    }

    #[inline]
    pub(super) fn let_go(&self, regions: &mut Regions, shared: &mut Shared) {
        if let Local::Memory(buffer) = &self.local {
            regions.unpin(buffer.spans());
        }
        shared.peers.let_go(self.peer);
        shared.requests -= 1;
    }
}

impl SendQueue {
    pub(in crate::ub) fn new(id: JettyId, mut spec: JettySpec) -> Result<Self, Error> {
        Error::check_limit("queue depth", spec.depth, limits::QUEUE_DEPTH)?;
        spec.suspends |= spec.mode.is_bound();
        Ok(Self {
            id,
            spec,
            state: if spec.mode.is_bound() { JettyState::Unbound } else { JettyState::Ready },
            partner: None,
            works: VecDeque::with_capacity(spec.depth as usize),
            first_index: 0,
            first_pending: 0,
            oldest: [0; _],
            transactions: VecDeque::with_capacity(spec.depth.min(limits::TRANSACTIONS) as usize),
            first_tassn: 0,
            next_tassn: 0,
            lanes: FxHashMap::default(),
            pin: None,
            unseen_failures: 0,
            swept: 0..0,
            is_stirred: false,
        })
    }

    #[inline]
    pub(super) fn end_index(&self) -> u64 {
        self.first_index + self.works.len() as u64
    }

    #[inline]
    pub(super) fn work(&self, index: u64) -> Option<&Work> {
        self.works.get(index.checked_sub(self.first_index)? as usize)
    }

    /// The request must be unfinished.
    #[inline]
    pub(super) fn work_mut(&mut self, index: u64) -> &mut Work {
        &mut self.works[(index - self.first_index) as usize]
    }

    /// Returns whether it is the only unfinished request.
    #[inline]
    pub(in crate::ub) fn post(
        &mut self,
        regions: &mut Regions,
        shared: &mut Shared,
        request: &Request<'_>,
    ) -> Result<bool, Error> {
        let Request { id, peer, verb, data, order, mut flags } = *request;
        let (local, len) = self.check_data(regions, &verb, data)?;
        let to = shared.peers.get(peer)?;
        self.check_axes(request, to.eid)?;
        if self.spec.mode == Mode::Uno {
            Error::check_limit("bytes per UNO Send", len, to.mtu.bytes())?;
        }
        if self.works.len() == self.spec.depth as usize {
            return Err(Error::Full("send queue"));
        }
        shared.reserve(self.spec.jfc)?;
        shared.peers.hold(peer)?;
        shared.requests += 1;
        if let Local::Memory(buffer) = &local {
            regions.pin(buffer.spans());
        }
        if verb.recipient().is_none() {
            flags -= Flags::IN_ORDER_THERE;
        }
        let is_poisoned = order == Order::Strong && self.unseen_failures > 0;
        let count = verb.transactions(len);
        self.works.push_back(Work {
            id,
            peer,
            verb,
            local,
            len,
            order,
            flags,
            first_tassn: self.next_tassn,
            count,
            released: 0,
            open: 0,
            refused: 0,
            not_before: Instant::ZERO,
            rnr_tries: 0,
            early_tries: 0,
            futile_tries: 0,
            flaw: is_poisoned.then_some(Status::Flushed).or(verb.flaw(len)),
            failure: None,
            poisons: false,
            is_finished: false,
        });
        self.next_tassn += u64::from(count);
        self.stir(shared);
        Ok(self.works.len() == 1)
    }

    #[inline]
    fn check_data(
        &self,
        regions: &Regions,
        verb: &Verb,
        data: Data<'_>,
    ) -> Result<(Local, u32), Error> {
        let (local, len) = match data {
            Data::Inline(_) if verb.fetches() => {
                return Err(Error::Argument(
                    "a Read or an atomic needs a segment, not plain bytes",
                ));
            }
            Data::Inline(bytes) => {
                Error::check_limit("plain bytes per request", bytes.len(), limits::INLINE)?;
                let mut copy = [0; _];
                copy[..bytes.len()].copy_from_slice(bytes);
                (Local::Inline(copy), bytes.len() as u32)
            }
            Data::Segments(slices) => {
                let needs = if verb.fetches() { Access::LOCAL_WRITE } else { Access::empty() };
                let buffer = Buffer::resolve(regions, self.spec.domain, slices, needs)?;
                (Local::Memory(buffer), buffer.len)
            }
        };
        verb.check_len(len).map(|()| (local, len))
    }

    #[inline]
    fn check_axes(&self, request: &Request<'_>, peer: Eid) -> Result<(), Error> {
        let (Request { verb, order, flags, .. }, mode) = (request, self.spec.mode);
        let is_stranger =
            |(eid, jetty)| peer != eid || verb.recipient().is_some_and(|to| to.id != jetty);
        let problem = match self.state {
            JettyState::Suspended(status) => return Err(Error::Suspended(status)),
            JettyState::Unbound => "an ROT or ROL jetty must be bound before it takes requests",
            _ if mode == Mode::Uno && !matches!(verb, Verb::Send(..)) => {
                "a UNO jetty has only Send; use a reliable mode"
            }
            _ if mode == Mode::Uno
                && (*order != Order::None
                    || flags.intersects(Flags::FENCE | Flags::IN_ORDER_THERE)) =>
            {
                "a UNO jetty has no execution order, fence or order at the target; use a reliable mode"
            }
            _ if verb.recipient().is_some_and(|to| to.mode != mode) => {
                "the recipient has another service mode; give both jetties the same"
            }
            _ if self.partner.is_some_and(is_stranger) => {
                "an ROT or ROL jetty reaches only its partner and that one's endpoint; use ROI"
            }
            _ => return Ok(()),
        };
        Err(Error::Axes(problem))
    }

    /// Asks for another look at the gates, if anything waits there.
    #[inline]
    pub(in crate::ub) fn stir(&mut self, shared: &mut Shared) {
        if self.first_pending < self.end_index() && !std::mem::replace(&mut self.is_stirred, true) {
            shared.stirred.push_back(self.id);
        }
    }
}
