//! When a request may leave: the initiator's part in the ordering rules (section 7.3).

use super::queue::{SendQueue, Work};
use crate::Instant;
use crate::ub::channel::Channels;
use crate::ub::shared::Context;
use crate::ub::{Flags, Mode, Order, Verb, limits};

/// Requests that others may have to wait for.
#[derive(Clone, Copy)]
pub(super) enum Class {
    Ordered,
    OrderedRead,
    Fetch,
    UsesReceive,
}

impl Class {
    pub(super) const COUNT: usize = 4;

    #[inline]
    fn has(self, work: &Work) -> bool {
        match self {
            Self::Ordered => work.order != Order::None,
            Self::OrderedRead => work.order != Order::None && matches!(work.verb, Verb::Read(_)),
            Self::Fetch => work.verb.fetches(),
            Self::UsesReceive => work.verb.recipient().is_some(),
        }
    }
}

/// What the requests before one still have to send, first or again.
#[derive(Clone, Copy, Default)]
struct Backlog {
    any: bool,
    /// Something that the target would make a strong request wait for.
    blocks_strong: bool,
}

impl SendQueue {
    /// Hands to channels every transaction whose gates are open.
    #[inline]
    pub(in crate::ub) fn release(&mut self, cx: &mut Context<'_>, channels: &mut Channels) {
        self.is_stirred = false;
        let (mut backlog, start) = (Backlog::default(), self.first_pending.max(self.first_index));
        self.first_pending = self.end_index();
        for index in start..self.end_index() {
            let Some(work) = self.work(index) else { continue };
            let has_fence = work.flags.contains(Flags::FENCE);
            // A fence holds all behind it, even if its own request has failed.
            if has_fence && self.follows(Class::Fetch, index) {
                self.first_pending = self.first_pending.min(index);
                break;
            }
            let Some(work) = self.work(index).filter(|work| work.is_pending()) else { continue };
            if let Some(flaw) = work.flaw {
                self.fail(cx, index, flaw);
            } else if !self.is_held(cx.now, index, backlog) {
                self.issue(cx, channels, index);
            }
            let Some(work) = self.work(index).filter(|work| work.is_pending()) else { continue };
            backlog.any = true;
            backlog.blocks_strong |= work.order != Order::None || work.released < work.count;
            let next_tassn = work.first_tassn + u64::from(work.released);
            // They also wait while the fenced request is held for its order.
            let stops_all = has_fence && work.released == 0;
            self.first_pending = self.first_pending.min(index);
            if stops_all || next_tassn >= self.first_tassn + u64::from(limits::TRANSACTIONS) {
                break;
            }
        }
    }

    #[inline]
    fn is_held(&mut self, now: Instant, index: u64, backlog: Backlog) -> bool {
        let Work { order, flags, not_before, early_tries, .. } = *self.work_mut(index);
        // A sequence context would refuse what overtakes, so there it is enough to leave in order.
        let waits_here = self.spec.mode == Mode::Roi || early_tries > 0;

        let for_execution = order == Order::Strong
            && match waits_here {
                true => self.follows(Class::Ordered, index),
                // A Read's bytes are taken as its response leaves, which the context does not see.
                false => backlog.blocks_strong || self.follows(Class::OrderedRead, index),
            };
        let for_completion = flags.contains(Flags::IN_ORDER_THERE)
            && if waits_here { self.follows(Class::UsesReceive, index) } else { backlog.any };
        now < not_before || for_execution || for_completion
    }

    /// Whether an unfinished request of `class` comes before `index`.
    #[inline]
    fn follows(&mut self, class: Class, index: u64) -> bool {
        let mut oldest = self.oldest[class as usize].max(self.first_index);
        while oldest < index
            && self.work(oldest).is_some_and(|work| work.is_finished || !class.has(work))
        {
            oldest += 1;
        }
        self.oldest[class as usize] = oldest;
        oldest < index
    }

    /// Whether the next transaction has an immediate or a notify, which data on other channels must
    /// precede. For a bound jetty, the sequence context sees to that.
    #[inline]
    pub(super) fn awaits_own_data(&self, work: &Work) -> bool {
        let is_sequel = work.verb.has_sequel() && work.released + 1 == work.count;
        is_sequel && self.spec.mode == Mode::Roi && work.open + work.refused > 0
    }

    /// Whether the request keeps to the jetty's one channel for ordered work.
    #[inline]
    pub(super) fn is_pinned(&self, work: &Work) -> bool {
        let has_order =
            work.order != Order::None || work.verb.recipient().is_some() || work.verb.has_sequel();
        self.spec.mode == Mode::Rol || (self.spec.mode == Mode::Rot && has_order)
    }
}
