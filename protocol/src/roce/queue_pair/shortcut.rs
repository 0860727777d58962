//! The short way out and in for plain RC SENDs, of which most round trips are made.

use super::{Inbound, Outbound, QueuePair};
use crate::Instant;
use crate::memory::Memory;
use crate::roce::resources::Resources;
use crate::roce::{Outlet, State};
use crate::wire::extension::Stream;
use crate::wire::roce::PlainSend;

impl QueuePair {
    /// Sends a short SEND, if nothing else waits. Returns how many packets, and their payload.
    #[inline(always)]
    pub(in crate::roce) fn poll_shortcut(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        outlet: &mut impl Outlet,
    ) -> Option<(u32, u32)> {
        let is_clear = self.state == State::ReadyToSend && !self.owes_response();
        let cx = &self.context(now, shared);
        let (true, Outbound::Reliable(requester)) = (is_clear, &mut self.outbound) else {
            return None;
        };
        self.is_responding = false;
        requester.poll_shortcut(cx, &self.sends, &self.flow, outlet)
    }

    /// Returns whether it has taken the packet. If not, nothing has changed that anyone could see.
    #[inline(always)]
    pub(in crate::roce) fn handle_plain_send(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        send: &PlainSend<'_>,
        memory: &mut impl Memory,
    ) -> bool {
        let is_usual = self.state == State::ReadyToSend
            && self.is_peer(send.source, &send.bth)
            && self.discovery.as_ref().is_none_or(|discovery| discovery.is_over())
            && self.is_only_receiving();
        let cx = &mut self.context(now, shared);
        let (true, Inbound::Reliable(responder)) = (is_usual, &mut self.inbound) else {
            return false;
        };
        let is_taken =
            responder.handle_plain_send(cx, &mut self.inbox, send, self.flow.mtu, memory);
        if is_taken {
            self.on_taken(now, shared, Stream::Requests, (1, send.payload.len() as u32));
        }
        is_taken
    }
}
