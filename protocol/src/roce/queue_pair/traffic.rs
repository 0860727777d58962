//! A queue pair's packets and timers, and which half handles what.

use std::net::IpAddr;

use super::{Inbound, Outbound, QueuePair};
use crate::Instant;
use crate::congestion::{Arrival, Control, Feedback};
use crate::memory::Memory;
use crate::roce::intake::flow_id;
use crate::roce::port::Step;
use crate::roce::resources::Resources;
use crate::roce::{Event, Incoming, Outlet, State, unreliable};
use crate::wire::extension::Stream;
use crate::wire::roce::{Bth, Opcode, Operation, Service};

impl QueuePair {
    /// Whether the packet is for this queue pair as it now is. If not, it is counted as dropped.
    #[inline]
    pub(in crate::roce) fn admits(
        &self,
        shared: &mut Resources,
        source: IpAddr,
        bth: &Bth,
    ) -> bool {
        if !self.serves(bth.opcode) {
            // The first hello of two finds the other end not ready, which is nothing wrong.
            shared.counters.dropped_wrong_state += u64::from(bth.opcode != Opcode::EXTENSION);
            return false;
        }
        let is_peer = self.is_peer(source, bth);
        shared.counters.dropped_wrong_sender += u64::from(!is_peer);
        is_peer
    }

    #[inline]
    pub(super) fn serves(&self, opcode: Opcode) -> bool {
        !matches!(self.state, State::Reset | State::Init | State::Error)
            && match opcode {
                Opcode::EXTENSION => self.discovery.is_some(),
                _ => opcode.service() == Some(self.spec.service) || opcode == Opcode::CNP,
            }
    }

    #[inline]
    pub(super) fn is_peer(&self, source: IpAddr, bth: &Bth) -> bool {
        // The top bit of a P_Key only tells full members from limited ones.
        (self.spec.service == Service::Ud || source == self.flow.peer.ip)
            && bth.p_key | 0x8000 == Bth::DEFAULT_P_KEY
    }

    #[inline]
    pub(in crate::roce) fn handle_packet(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        incoming: &Incoming<'_>,
        memory: &mut impl Memory,
    ) {
        let (packet, mtu, was_drained) = (&incoming.packet, self.flow.mtu, self.is_drained());
        let operation = &packet.header.operation;
        if matches!(operation, Operation::Extension) {
            self.handle_message(now, shared, packet.payload.head(), memory);
            return self.raise_if_drained(shared, was_drained);
        }
        if self.state == State::ReadyToReceive
            && self.spec.service != Service::Ud
            && !std::mem::replace(&mut self.has_received, true)
        {
            shared.raise(Event::Established(self.qpn));
        }
        shared.counters.rx_bytes += packet.payload.len() as u64;
        let stream = if operation.is_response() { Stream::Responses } else { Stream::Requests };
        if let Some(receiver) = self.receiver
            && !matches!(operation, Operation::Acknowledge(_) | Operation::CongestionNotification)
        {
            let (bytes, marked) = (packet.payload.len() as u32, incoming.is_marked());
            let arrival = Arrival { bytes, marked, feedback: Feedback::default() };
            shared.receivers.get(receiver).on_data(now, flow_id(self.qpn, stream), &arrival);
        }
        let cx = &mut self.context(now, shared);
        if matches!(operation, Operation::CongestionNotification) {
            cx.shared.counters.rp_cnp_handled += 1;
            let is_for_responses = packet.header.bth.psn.get() == 1 && self.is_extended();
            let stream = if is_for_responses { Stream::Responses } else { Stream::Requests };
            self.handle_control(now, stream, Control::Notification);
        } else if stream == Stream::Responses {
            if let Outbound::Reliable(requester) = &mut self.outbound
                && let Err(abort) = requester.handle_response(cx, &mut self.sends, incoming, memory)
            {
                self.abort(shared, abort);
            }
            self.raise_if_drained(shared, was_drained);
        } else {
            let inbox = &mut self.inbox;
            match &mut self.inbound {
                Inbound::Reliable(responder) => {
                    if let Err(failure) = responder.handle_request(cx, inbox, incoming, mtu, memory)
                    {
                        self.enter_error(shared, Some(failure));
                    }
                }
                Inbound::Connected { expected } => {
                    unreliable::handle_connected(cx, inbox, expected, packet, mtu, memory)
                }
                Inbound::Datagram => unreliable::handle_datagram(cx, inbox, incoming, memory),
                Inbound::Closed => {}
            }
            self.open_outflow(shared);
        }
        self.discover(now, shared);
    }

    /// Whether it is worth a turn. The window may still hold it back.
    #[inline]
    pub(in crate::roce) fn wants_turn(&self) -> bool {
        self.has_request() || self.owes_response()
    }

    #[inline]
    fn has_request(&self) -> bool {
        match &self.outbound {
            Outbound::Reliable(requester) => requester.has_unsent(&self.sends),
            Outbound::Unreliable(_) => self.sends.len() > 0,
            Outbound::Closed => false,
        }
    }

    /// Whether it has packets to send that count in its [`flight`](Self::flight).
    #[inline]
    pub(in crate::roce) fn has_windowed_data(&self) -> bool {
        self.has_request() || (self.outflow().is_some() && self.owes_response())
    }

    /// The packets that it may have waiting in the peer's receive buffer.
    #[inline]
    pub(in crate::roce) fn flight(&self) -> u32 {
        let responses = self.outflow().map_or(0, |ledger| ledger.flight().packets);
        responses + self.requester().map_or(0, |requester| requester.timed_flight())
    }

    #[inline]
    pub(in crate::roce) fn owes_response(&self) -> bool {
        matches!(&self.inbound, Inbound::Reliable(responder) if responder.owes_response())
    }

    /// Whether it is sound, and has no responses to send or to look after.
    #[inline]
    pub(in crate::roce) fn is_only_receiving(&self) -> bool {
        matches!(self.state, State::ReadyToReceive | State::ReadyToSend)
            && self.outflow().is_none()
            && !self.owes_response()
    }

    /// Sends one request or response packet.
    #[inline]
    pub(in crate::roce) fn poll_transmit(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        allowance: u32,
        outlet: &mut impl Outlet,
    ) -> Step {
        if !self.owes_response() {
            self.is_responding = false;
            return self.poll_request(now, shared, allowance, outlet);
        }
        let last = if self.is_responding { Stream::Responses } else { Stream::Requests };
        let is_amid_chunk = self.ledger(last).is_some_and(|ledger| ledger.is_amid_chunk());
        let (responses_first, mut outcome) = (self.is_responding == is_amid_chunk, Step::Idle);
        for is_response in [responses_first, !responses_first] {
            let step = match is_response {
                true => self.poll_response(now, shared, allowance, outlet),
                false => self.poll_request(now, shared, allowance, outlet),
            };
            match step {
                Step::Sent(_) => {
                    self.is_responding = is_response;
                    return step;
                }
                Step::Blocked => outcome = step,
                Step::Idle => {}
            }
        }
        outcome
    }

    #[inline]
    fn poll_request(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        allowance: u32,
        outlet: &mut impl Outlet,
    ) -> Step {
        let was_drained = self.is_drained();
        let cx = &mut self.context(now, shared);
        if self.state == State::ReadyToSend
            && let Err(abort) = self.sends.run_local(cx)
        {
            self.abort(shared, abort);
            return Step::Idle;
        }
        let step = match &mut self.outbound {
            Outbound::Reliable(requester) => {
                requester.poll_transmit(cx, &self.sends, &self.flow, allowance, outlet)
            }
            Outbound::Unreliable(streamer) => {
                streamer.poll_transmit(cx, &mut self.sends, &self.flow, outlet)
            }
            Outbound::Closed => Ok(Step::Idle),
        };
        self.raise_if_drained(shared, was_drained);
        step.unwrap_or_else(|abort| {
            self.abort(shared, abort);
            Step::Idle
        })
    }

    #[inline]
    fn poll_response(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        allowance: u32,
        outlet: &mut impl Outlet,
    ) -> Step {
        let cx = &mut self.context(now, shared);
        let Inbound::Reliable(responder) = &mut self.inbound else {
            return Step::Idle;
        };
        responder.poll_response(cx, &self.flow, allowance, outlet).unwrap_or_else(|failure| {
            self.enter_error(shared, Some(failure));
            Step::Idle
        })
    }

    #[inline(always)]
    pub(in crate::roce) fn owes_reply(&self) -> bool {
        self.responder().is_some_and(|responder| responder.owes_reply()) || self.has_message()
    }

    /// Sends the ACK or NAK that is owed, and the extension's messages. Returns how many packets.
    #[inline]
    pub(in crate::roce) fn poll_replies(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        outlet: &mut impl Outlet,
    ) -> usize {
        let mut sent = 0;
        while self.owes_reply() && outlet.has_room(self.flow.peer.route) {
            let step = match self.responder_mut().and_then(|responder| responder.take_reply()) {
                Some((sequence, operation)) => self.flow.send_bare(sequence, operation, outlet),
                None => self.send_message(now, shared, outlet),
            };
            if step == Step::Idle {
                break;
            }
            sent += 1;
        }
        sent
    }

    #[inline]
    pub(in crate::roce) fn poll_timeout(&self) -> Option<Instant> {
        let responses =
            self.responder().and_then(|responder| responder.outflow.as_ref()?.poll_timeout());
        Instant::earliest(
            self.requester().and_then(|requester| requester.poll_timeout()),
            responses,
        )
    }

    pub(in crate::roce) fn handle_timeout(&mut self, now: Instant, shared: &mut Resources) {
        if let Some(outflow) = self.responder_mut().and_then(|responder| responder.outflow.as_mut())
        {
            outflow.handle_timeout(now);
        }
        let cx = &mut self.context(now, shared);
        if let Outbound::Reliable(requester) = &mut self.outbound
            && let Err(abort) = requester.handle_timeout(cx, &self.sends)
        {
            self.abort(shared, abort);
        }
    }
}
