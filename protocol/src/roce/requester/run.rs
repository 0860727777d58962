//! Packets from the middle of a SEND or a WRITE, which leave together as long as none needs a decision.

use super::Requester;
use crate::roce::port::{Flow, cost};
use crate::roce::resources::Context;
use crate::roce::send_queue::{Abort, Detail, SendQueue};
use crate::roce::{Outlet, Transmit};

impl Requester {
    /// Follows a packet with up to `most` more, within `allowance`. Returns how many.
    #[inline]
    pub(in crate::roce) fn poll_run(
        &mut self,
        cx: &mut Context<'_>,
        queue: &SendQueue,
        flow: &Flow,
        (most, allowance): (u32, u32),
        outlet: &mut impl Outlet,
    ) -> Result<u32, Abort> {
        let (Some((count, path)), Some(request)) = (self.ledger.run(), queue.get(self.cursor))
        else {
            return Ok(0);
        };
        let (sequence, Detail { verb, first, end, .. }) = (self.ledger.next(), &request.detail);
        // A WRITE's third packet may start a chunk.
        if verb.fetches() || sequence <= first + 2 || self.recovering || self.paused_until.is_some()
        {
            return Ok(0);
        }
        let backlog = queue.backlog(request, queue.extent(request, sequence, 0).0);
        // The packet that reaches any of these limits must ask for an ACK, or ends the message.
        let limits = [
            end - sequence,
            self.span.saturating_sub(sequence - self.ledger.oldest()),
            self.ledger.ack_interval_before(backlog).saturating_sub(self.unanswered_run).into(),
            (allowance / cost(flow.mtu.bytes())).into(),
        ];
        let count = limits
            .into_iter()
            .fold(count.min(most), |count, limit| limit.saturating_sub(1).min(count.into()) as u32);
        if count == 0 {
            return Ok(0);
        }
        let blame = |fault| Abort::at(self.cursor, fault);
        let packet = queue.packet(cx, flow, request, sequence, 1).map_err(blame)?;
        let sent = outlet.send_run(Transmit { path, ..packet }, count).map_err(blame)?;
        if sent > 0 {
            self.ledger.on_run(cx.now, sent, backlog - u64::from(sent * flow.mtu.bytes()));
            self.unanswered_run += sent;
        }
        Ok(sent)
    }
}
