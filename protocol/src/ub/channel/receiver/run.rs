//! Packets from the middle of a Write, which are placed together as long as none needs a decision.

use super::{ACK_DELAY, Debt, Receiver};
use crate::memory::{Memory, Payloads};
use crate::ub::channel::Ends;
use crate::ub::shared::Context;
use crate::ub::target::Targets;
use crate::wire::roce::Psn;
use crate::wire::ub::{Request, Rtph};

impl Receiver {
    /// Returns how many it has taken. The first has these headers.
    #[inline]
    pub(in crate::ub::channel) fn handle_run(
        &mut self,
        cx: &Context<'_>,
        (targets, ends): (&Targets, &Ends),
        (rtph, request, payloads): (&Rtph, &Request, impl Payloads),
        memory: &mut impl Memory,
    ) -> u32 {
        let first = self.reorder.expected();
        let is_next = rtph.psn == Psn::of(first) && self.reorder.kept() == 0 && self.gap.is_none();
        let current = self.current.as_mut().filter(|it| it.msn == rtph.msn && !it.is_over);
        let (true, Some(current)) = (is_next, current) else { return 0 };
        let taken = targets.write_run(cx, memory, (request, current.bytes), (ends.mtu, payloads));
        if taken > 0 {
            let end = first + u64::from(taken);
            current.bytes += taken * ends.mtu;
            self.reorder.advance_to(end, drop);
            self.witness.iter_mut().for_each(|it| it.on_arrival(cx.now, Psn::of(end - 1), false));
            if self.debt == Debt::None {
                self.debt = Debt::By(cx.now + ACK_DELAY);
            }
        }
        taken
    }
}
