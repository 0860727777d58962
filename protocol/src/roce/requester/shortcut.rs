//! A short SEND with nothing ahead of it or behind it, which leaves on one decision.

use super::Requester;
use crate::congestion::Permit;
use crate::memory::Source;
use crate::multipath::PathId;
use crate::roce::port::Flow;
use crate::roce::resources::Context;
use crate::roce::send_queue::{Detail, SendQueue};
use crate::roce::{Flags, Outlet, Transmit, Verb};
use crate::wire::roce::{Operation, Position};

/// A tail of up to this part of a full packet, such as a program's own header, needs no decision of its own.
const TAIL_SHARE: u32 = 4;

impl Requester {
    /// Sends the only request that waits, if that is a plain SEND of one packet, or of one and a tail.
    /// Returns how many packets have left, and their payload. All else, and any fault, is left to
    /// [`poll_transmit`](Self::poll_transmit).
    #[inline(always)]
    pub(in crate::roce) fn poll_shortcut(
        &mut self,
        cx: &Context<'_>,
        queue: &SendQueue,
        flow: &Flow,
        outlet: &mut impl Outlet,
    ) -> Option<(u32, u32)> {
        let request = queue.get(self.cursor).filter(|_| self.cursor + 1 == queue.len())?;
        let Detail { verb, flags, is_plain, first, .. } = request.detail;
        let (len, mtu) = (request.len, flow.mtu.bytes());
        let is_fit = is_plain
            && matches!(verb, Verb::Send { immediate: None })
            && len <= mtu + mtu / TAIL_SHARE;
        if !(is_fit && self.is_clear(cx, first, 1 + u32::from(len > mtu))) {
            return None;
        }
        let head = len.min(mtu);
        let mut payload = queue.source(cx, request, head)?;
        if !outlet.has_room(flow.peer.route) {
            return None;
        }
        self.ledger.on_message(cx.now, head);
        self.ledger.on_batch(cx.now, head, 1);
        let path = self.ledger.path_for(cx.now, head);
        let lead = Position::new(true, len == head);
        outlet.send(&packet(flow, (path, flags), (first, lead), payload)).ok()?;
        payload.advance_by((len - head) as usize);
        let has_tail = len > head
            && outlet.has_room(flow.peer.route)
            && outlet
                .send(&packet(flow, (path, flags), (first + 1, Position::Last), payload))
                .is_ok();

        self.ledger.on_send(cx.now, 1, head, (len - head).into());
        self.timer.start(cx.now);
        if has_tail {
            self.ledger.on_tail(cx.now, len - head);
        } else if len > head {
            self.unanswered_run += 1;
            return Some((1, head));
        }
        (self.cursor, self.unanswered_run) = (self.cursor + 1, 0);
        Some((1 + u32::from(has_tail), len))
    }

    /// Whether so many new `packets` from `first` on may leave now.
    #[inline(always)]
    fn is_clear(&mut self, cx: &Context<'_>, first: u64, packets: u32) -> bool {
        let ledger = &self.ledger;
        ledger.next() == first
            && !(self.recovering || self.paused_until.is_some())
            && !(ledger.has_resend() || ledger.is_cramped())
            && self.has_span(packets)
            && (packets == 1 || ledger.flight().packets + packets <= ledger.window())
            && self.ledger.permit(cx.now) == Permit::Now
    }
}

#[inline(always)]
fn packet<'a>(
    flow: &Flow,
    (path, flags): (PathId, Flags),
    (sequence, position): (u64, Position),
    payload: Source<'a>,
) -> Transmit<'a> {
    let operation = Operation::Send { position, immediate: None, invalidate: None };
    let mut packet = Transmit { path, ..flow.packet(sequence, operation, payload) };
    packet.header.bth.ack_request = position.is_last();
    packet.header.bth.solicited = position.is_last() && flags.contains(Flags::SOLICITED);
    packet
}
