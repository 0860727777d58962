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
    executed: Frontier,
    /// A transaction has failed, so nothing that relies on it may execute.
    is_broken: bool,
}

impl Sequence {
    pub(in crate::ub) fn new(mode: Mode, partner: Eid) -> Self {
        let (cleared, executed) = Default::default();
        Self { mode, partner, cleared, executed, is_broken: false }
    }

    #[inline]
    pub(super) fn admit(&mut self, request: &Request) -> Result<(), Verdict> {
        let tassn = request.tassn;
        if self.is_broken || tassn.wrapping_sub(self.executed.next) >= SPAN {
            return Err(Verdict::Abort);
        }
        if request.order == Order::None {
            self.cleared.mark(tassn);
        }
        let is_early = (request.order == Order::Strong && self.cleared.next != tassn)
            || (request.completes_in_order && self.executed.next != tassn);
        if is_early { Err(Verdict::Early) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn conclude(&mut self, tassn: u16, verdict: Verdict) {
        match verdict {
            Verdict::Success { .. } => {
                self.cleared.mark(tassn);
                self.executed.mark(tassn);
            }
            Verdict::NotReady(_) | Verdict::Early => {}
            _ => self.is_broken = true,
        }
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
    fn mark(&mut self, tassn: u16) {
        let bit = |tassn: u16| (usize::from(tassn % SPAN / 64), 1 << (tassn % 64));
        if tassn.wrapping_sub(self.next) < SPAN {
            self.ring[bit(tassn).0] |= bit(tassn).1;
        }
        while let (word, mask) = bit(self.next)
            && self.ring[word] & mask != 0
        {
            self.ring[word] &= !mask;
            self.next = self.next.wrapping_add(1);
        }
    }
}
