//! A sequence context: the target's part in the ordering rules, for one bound jetty (section 7.3).

use crate::ub::{Eid, Mode, Order, limits};
use crate::wire::ub::{Request, Verdict};

const SPAN: u16 = limits::TRANSACTIONS as u16;

#[derive(Debug)]
pub(in crate::ub) struct Sequence {
    pub(super) mode: Mode,
    /// The only endpoint that may use it.
    pub(super) partner: Eid,
    /// The transactions that no strong one has to wait for. A missing one's order is unknown, so
    /// even an unordered one must have been seen.
    cleared: Frontier,
    /// One that has failed is never among these, so nothing that relies on it executes.
    executed: Frontier,
}

impl Sequence {
    /// Beside the sender's ID in the vendor word: the transaction executes only after the one before.
    pub(in crate::ub) const CHAINED: u32 = 1 << 31;

    pub(in crate::ub) fn new(mode: Mode, partner: Eid) -> Self {
        let (cleared, executed) = Default::default();
        Self { mode, partner, cleared, executed }
    }

    #[inline]
    pub(super) fn admit(&mut self, request: &Request) -> Result<(), Verdict> {
        let tassn = request.tassn;
        if tassn.wrapping_sub(self.executed.next) >= SPAN {
            return Err(Verdict::Abort);
        }
        if request.order == Order::None {
            self.cleared.mark(tassn);
        }
        let is_chained = request.vendor.is_some_and(|word| word & Self::CHAINED != 0);
        let is_early = (request.order == Order::Strong && self.cleared.next != tassn)
            || (request.completes_in_order && self.executed.next != tassn)
            || (is_chained && !self.executed.has(tassn.wrapping_sub(1)));
        if is_early { Err(Verdict::Early) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn on_executed(&mut self, tassn: u16) {
        self.cleared.mark(tassn);
        self.executed.mark(tassn);
    }
}

/// The first TASSN that is not marked, and the marks beyond it.
#[derive(Debug, Default)]
struct Frontier {
    next: u16,
    ring: [u64; SPAN as usize / 64],
}

impl Frontier {
    #[inline]
    fn bit(tassn: u16) -> (usize, u64) {
        ((tassn % SPAN / 64).into(), 1 << (tassn % 64))
    }

    /// Whatever lies outside the span lies behind it.
    #[inline]
    fn has(&self, tassn: u16) -> bool {
        let (word, mask) = Self::bit(tassn);
        tassn.wrapping_sub(self.next) >= SPAN || self.ring[word] & mask != 0
    }

    #[inline]
    fn mark(&mut self, tassn: u16) {
        if !self.has(tassn) {
            let (word, mask) = Self::bit(tassn);
            self.ring[word] |= mask;
        }
        while self.has(self.next) {
            let (word, mask) = Self::bit(self.next);
            self.ring[word] &= !mask;
            self.next = self.next.wrapping_add(1);
        }
    }
}
