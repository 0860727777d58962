//! Packets from the middle of a message, which are handled together as long as none needs a decision.

use super::Requester;
use crate::memory::{Memory, Payloads};
use crate::roce::port::Flow;
use crate::roce::resources::Context;
use crate::roce::send_queue::{Abort, Detail, SendQueue};
use crate::roce::{Outlet, Transmit, Verb};
use crate::wire::roce::{Bth, Psn};

impl Requester {
    /// Follows a packet of a SEND or a WRITE with up to `most` more. Returns how many.
    #[inline]
    pub(in crate::roce) fn poll_run(
        &mut self,
        cx: &mut Context<'_>,
        queue: &SendQueue,
        flow: &Flow,
        most: u32,
        outlet: &mut impl Outlet,
    ) -> Result<u32, Abort> {
        let Some(request) = queue.get(self.cursor) else { return Ok(0) };
        let (sequence, Detail { verb, first, end, .. }) = (self.ledger.next(), &request.detail);
        // A WRITE's third packet may start a chunk.
        if sequence <= first + 2 || verb.fetches() || self.recovering || self.paused_until.is_some()
        {
            return Ok(0);
        }
        let backlog = queue.backlog(request, queue.extent(request, sequence, 0).0);
        let Some((count, path)) = self.ledger.run(self.span, self.unanswered_run, backlog) else {
            return Ok(0);
        };
        let count = count.min(most).min((end - 1 - sequence) as u32);
        if count == 0 {
            return Ok(0);
        }
        let blame = |fault| Abort::at(self.cursor, fault);
        let packet = queue.packet(cx, flow, request, sequence, 1).map_err(blame)?;
        let sent = outlet.send_run(Transmit { path, ..packet }, count).map_err(blame)?;
        if sent > 0 {
            let mtu = flow.mtu.bytes();
            self.ledger.on_run(cx.now, (sent, mtu), backlog - u64::from(sent * mtu));
            self.unanswered_run += sent;
        }
        Ok(sent)
    }

    /// Stores the next packets of the oldest READ's response, short of its last. Returns how many.
    #[inline]
    pub(in crate::roce) fn handle_run(
        &mut self,
        cx: &mut Context<'_>,
        queue: &mut SendQueue,
        (bth, payloads): (&Bth, impl Payloads),
        memory: &mut impl Memory,
    ) -> u32 {
        let sequence = self.ledger.oldest();
        let is_next = bth.psn == Psn::of(sequence)
            && self.doom.is_none()
            && self.intake.as_ref().is_none_or(|intake| intake.is_in_order());
        let (true, Some(request), Some(&until)) = (is_next, queue.get(0), self.fetches.front())
        else {
            return 0;
        };
        if !matches!(request.detail.verb, Verb::Read(_)) || sequence == request.detail.first {
            return 0;
        }
        let taken =
            queue.store_run(&cx.shared.regions, memory, request, sequence..until - 1, payloads);
        if taken > 0 {
            let end = sequence + u64::from(taken);
            self.executed = self.executed.max(end - 1);
            self.advance(cx, queue, end, self.response_timing());
            if let Some(intake) = &mut self.intake {
                intake.on_run(cx, end);
                intake.is_report_due |= !self.is_asked_for_reports;
            }
        }
        taken
    }
}
