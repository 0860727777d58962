//! Equal short messages that wait together, and leave as a train on one decision.

use super::Requester;
use crate::Instant;
use crate::roce::Outlet;
use crate::roce::port::{Flow, cost};
use crate::roce::resources::Context;
use crate::roce::send_queue::{Request, SendQueue};

impl Requester {
    /// Whether the next request is short, and its like has just left.
    #[inline(always)]
    pub(in crate::roce) fn may_have_train(&self, now: Instant, queue: &SendQueue) -> bool {
        queue.get(self.cursor).is_some_and(|next| self.ledger.follows_its_like(now, next.len))
    }

    /// Follows such a message with up to `most` of its like, within `allowance`. Returns how many,
    /// and their cost. It leaves the last of them, and any fault, to
    /// [`poll_transmit`](Self::poll_transmit), which also asks for the ACKs.
    #[inline(never)]
    pub(in crate::roce) fn poll_train(
        &mut self,
        cx: &mut Context<'_>,
        queue: &SendQueue,
        flow: &Flow,
        (most, allowance): (u32, u32),
        outlet: &mut impl Outlet,
    ) -> (u32, u32) {
        let is_stopped = self.recovering || self.draining || self.paused_until.is_some();
        let Some(first @ &Request { len, .. }) = queue.get(self.cursor).filter(|_| !is_stopped)
        else {
            return (0, 0);
        };
        let longest = u32::from(self.ledger.longest_train(len)).min(most.saturating_add(1));
        let waiting = queue.iter_from(self.cursor).take(longest as usize);
        let alike = waiting.take_while(|it| it.len == len && it.detail.is_plain).count() as u16;
        let backlog = queue.backlog(first, 0);
        let Some((room, path)) =
            self.ledger.train(cx.now, alike, (self.span, self.unanswered_run, backlog))
        else {
            return (0, 0);
        };
        let count = room.min(most).min((allowance / cost(len)).saturating_sub(1));
        let mut sent = 0;
        let mut takes_trains = true;
        while sent < count && outlet.has_room(flow.peer.route) {
            let index = self.cursor + sent as usize;
            let Some(request) = queue.get(index) else { break };
            let Ok(mut packet) = queue.packet(cx, flow, request, request.detail.first, 1) else {
                break;
            };
            packet.path = path;
            if takes_trains {
                let rest = queue.iter_from(index).take((count - sent) as usize);
                let taken = outlet.send_train(&packet, rest.map_while(|it| queue.as_write(cx, it)));
                (sent, takes_trains) = (sent + taken, taken > 0);
            }
            if !takes_trains {
                let Ok(()) = outlet.send(&packet) else { break };
                sent += 1;
            }
        }
        if sent > 0 {
            self.ledger.on_run(cx.now, (sent, len), backlog - u64::from(sent * len));
            self.cursor += sent as usize;
            self.unanswered_run += sent;
        }
        (sent, sent * cost(len))
    }
}
