//! The short way in and out, for packets from the middle of a message and for trains of short ones.

use std::net::IpAddr;

use super::{Inbound, Outbound, QueuePair};
use crate::Instant;
use crate::congestion::{Arrival, Feedback};
use crate::memory::{Memory, Payloads};
use crate::roce::intake::flow_id;
use crate::roce::port::cost;
use crate::roce::resources::Resources;
use crate::roce::{IncomingRun, Outlet, State};
use crate::wire::extension::Stream;
use crate::wire::ip::ECN_MARKED;
use crate::wire::roce::{Bth, Reth};

impl QueuePair {
    /// Follows a packet with up to `most` cheap ones, within `allowance`. Returns how many, and their cost.
    #[inline]
    pub(in crate::roce) fn poll_run(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        (most, allowance): (u32, u32),
        outlet: &mut impl Outlet,
    ) -> (u32, u32) {
        let (cx, cost) = (&mut self.context(now, shared), cost(self.flow.mtu.bytes()));
        if let (false, Outbound::Reliable(requester)) = (self.is_responding, &mut self.outbound)
            && requester.may_have_train(now, &self.sends)
        {
            return requester.poll_train(cx, &self.sends, &self.flow, (most, allowance), outlet);
        }
        if self.spread.chunk < 2 {
            return (0, 0);
        }
        // The packet that spends the allowance must ask for an ACK.
        let most = most.min((allowance / cost).saturating_sub(1)).min(self.spread.chunk.into());
        let sent = match (self.is_responding, &mut self.outbound, &mut self.inbound) {
            (true, _, Inbound::Reliable(responder)) => {
                Ok(responder.poll_run(cx, &self.flow, most, outlet))
            }
            (false, Outbound::Reliable(requester), _) => {
                requester.poll_run(cx, &self.sends, &self.flow, most, outlet)
            }
            _ => Ok(0),
        };
        let sent = sent.inspect_err(|&abort| self.abort(shared, abort)).unwrap_or(0);
        (sent, sent * cost)
    }

    /// Returns how many of its packets it has taken.
    #[inline]
    pub(in crate::roce) fn handle_run(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        IncomingRun { bth, source, traffic_class, payloads }: IncomingRun<impl Payloads>,
        memory: &mut impl Memory,
    ) -> u32 {
        if !(bth.opcode.is_rc_middle() && self.needs_no_decision(source, traffic_class, &bth)) {
            return 0;
        }
        let (cx, mtu) = (&mut self.context(now, shared), self.flow.mtu);
        let stream = if bth.opcode.is_response() { Stream::Responses } else { Stream::Requests };
        let taken = match (stream, &mut self.outbound, &mut self.inbound) {
            (Stream::Requests, _, Inbound::Reliable(responder)) => {
                responder.handle_run(cx, &mut self.inbox, (&bth, payloads), mtu, memory)
            }
            (Stream::Responses, Outbound::Reliable(requester), _) => {
                requester.handle_run(cx, &mut self.sends, (&bth, payloads), memory)
            }
            _ => 0,
        };
        self.on_taken(now, shared, stream, (taken, mtu.bytes()));
        taken
    }

    /// Returns how many of its WRITEs it has taken.
    #[inline]
    pub(in crate::roce) fn handle_train<'a>(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        train: IncomingRun<impl Iterator<Item = (Reth, &'a [u8])>>,
        memory: &mut impl Memory,
    ) -> u32 {
        let IncomingRun { bth, source, traffic_class, payloads } = train;
        let is_plain = bth.opcode.is_write_only()
            && self.needs_no_decision(source, traffic_class, &bth)
            && (self.has_received || self.state != State::ReadyToReceive);
        let cx = &mut self.context(now, shared);
        let (true, Inbound::Reliable(responder)) = (is_plain, &mut self.inbound) else { return 0 };
        let mut each = None;
        let writes =
            payloads.take_while(|(target, _)| *each.get_or_insert(target.len) == target.len);
        let taken = responder.handle_train(cx, &self.inbox, (&bth, writes), self.flow.mtu, memory);
        self.on_taken(now, shared, Stream::Requests, (taken, each.unwrap_or(0)));
        taken
    }

    #[inline]
    fn needs_no_decision(&self, source: IpAddr, traffic_class: u8, bth: &Bth) -> bool {
        !bth.ack_request
            && traffic_class & ECN_MARKED != ECN_MARKED
            && self.serves(bth.opcode)
            && self.is_peer(source, bth)
    }

    /// Counts so many packets, each with `bytes` of payload.
    #[inline(always)]
    pub(super) fn on_taken(
        &self,
        now: Instant,
        shared: &mut Resources,
        stream: Stream,
        (packets, bytes): (u32, u32),
    ) {
        shared.counters.rx_bytes += u64::from(packets) * u64::from(bytes);
        if let Some(receiver) = self.receiver {
            let half = shared.receivers.get(receiver);
            let arrival = Arrival { bytes, marked: false, feedback: Feedback::default() };
            (0..packets).for_each(|_| half.on_data(now, flow_id(self.qpn, stream), &arrival));
        }
    }
}
