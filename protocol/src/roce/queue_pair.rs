//! One queue pair: its states, and which half handles what.

use std::net::Ipv4Addr;

use super::inbox::Inbox;
use super::port::{Flow, Step};
use super::requester::Requester;
use super::resources::{Context, Resources};
use super::responder::Responder;
use super::send_queue::{Abort, SendQueue};
use super::unreliable::{self, Streamer};
use super::{
    Adjustment, Error, Event, Failure, Incoming, Outlet, Peer, QpSpec, QpStatus, ReceiveSettings,
    Receives, RouteId, SendRequest, SendSettings, State, Transition, limits,
};
use crate::Instant;
use crate::congestion::{LinkInfo, Needs};
use crate::delivery::Ledger;
use crate::memory::{Access, Memory, Segment, Source};
use crate::multipath::PathId;
use crate::wire::ip::{ECN_CAPABLE, ECN_MARKED};
use crate::wire::roce::{Bth, Mtu, Opcode, Operation, Psn, Qpn, Service};

/// Stands in until there is a connection, and for good on UD, where each request names its own.
const NO_PEER: Peer =
    Peer { route: RouteId(0), ip: std::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), qpn: Qpn::new(0) };

#[derive(Debug)]
enum Outbound {
    Closed,
    Reliable(Box<Requester>),
    Unreliable(Streamer),
}

#[derive(Debug)]
enum Inbound {
    Closed,
    Reliable(Responder),
    Connected { expected: Psn },
    Datagram,
}

#[derive(Debug)]
pub(super) struct QueuePair {
    pub(super) qpn: Qpn,
    pub(super) spec: QpSpec,
    state: State,
    failure: Option<Failure>,
    access: Access,
    q_key: u32,
    flow: Flow,
    sends: SendQueue,
    inbox: Inbox,
    outbound: Outbound,
    inbound: Inbound,
    /// Responses and requests take turns, so that neither starves the other.
    responses_first: bool,
    has_received: bool,
}

impl QueuePair {
    pub(super) fn new(qpn: Qpn, spec: QpSpec, shared: &Resources) -> Result<Self, Error> {
        Ok(Self {
            qpn,
            state: State::Reset,
            failure: None,
            access: Access::empty(),
            q_key: 0,
            flow: Flow {
                service: spec.service,
                peer: NO_PEER,
                mtu: Mtu::MIN,
                traffic_class: 0,
                path: PathId(qpn.index() as u8),
            },
            sends: SendQueue::new(&spec)?,
            inbox: Inbox::new(&spec, shared)?,
            outbound: Outbound::Closed,
            inbound: Inbound::Closed,
            responses_first: false,
            has_received: false,
            spec,
        })
    }

    #[inline]
    fn context<'a>(&self, now: Instant, shared: &'a mut Resources) -> Context<'a> {
        Context {
            now,
            qpn: self.qpn,
            domain: self.spec.domain,
            access: self.access,
            q_key: self.q_key,
            shared,
        }
    }

    pub(super) fn status(&self) -> QpStatus {
        let is_open = !matches!(self.inbound, Inbound::Closed);
        QpStatus {
            state: self.state,
            failure: self.failure,
            peer: (is_open && self.spec.service != Service::Ud).then_some(self.flow.peer),
            mtu: is_open.then_some(self.flow.mtu),
            window: match &self.outbound {
                Outbound::Reliable(requester) => Some(requester.window()),
                _ => None,
            },
            send_psn: (!matches!(self.outbound, Outbound::Closed))
                .then(|| Psn::of(self.sends.next_sequence())),
            receive_psn: match &self.inbound {
                Inbound::Reliable(responder) => Some(Psn::of(responder.expected())),
                Inbound::Connected { expected } => Some(*expected),
                _ => None,
            },
            is_draining: self.state == State::SendDrain && !self.is_drained(),
            send_room: self.spec.sends.depth - self.sends.len() as u32,
        }
    }

    pub(super) fn modify(
        &mut self,
        shared: &mut Resources,
        transition: Transition,
        max_window: u32,
    ) -> Result<(), Error> {
        match (self.state, transition) {
            (_, Transition::Reset) => self.reset(shared),
            (State::Reset | State::Init, Transition::Init { access, q_key }) => {
                (self.state, self.access, self.q_key) = (State::Init, access, q_key);
            }
            (State::Init, Transition::ReadyToReceive(settings)) => self.open_inbound(&settings)?,
            (State::ReadyToReceive, Transition::ReadyToSend(settings)) => {
                self.open_outbound(&settings, max_window)?
            }
            (State::ReadyToSend, Transition::Drain) => {
                self.set_draining(true);
                self.raise_if_drained(shared, false);
            }
            (State::SendDrain | State::SendError, Transition::Resume) => self.set_draining(false),
            (_, Transition::Error) => self.fail(shared, None),
            (State::Reset | State::Init | State::Error, Transition::Adjust(_)) => {
                return Err(Error::State(self.state));
            }
            (_, Transition::Adjust(adjustment)) => self.adjust(&adjustment)?,
            (state, _) => return Err(Error::State(state)),
        }
        Ok(())
    }

    pub(super) fn reset(&mut self, shared: &mut Resources) {
        self.sends.clear(shared);
        self.inbox.clear(shared);
        (self.outbound, self.inbound) = (Outbound::Closed, Inbound::Closed);
        (self.state, self.failure, self.has_received) = (State::Reset, None, false);
    }

    fn open_inbound(&mut self, settings: &ReceiveSettings) -> Result<(), Error> {
        Error::check_limit("outstanding READs", settings.max_reads, limits::READS)?;
        let service = self.spec.service;
        let peer = match (service, settings.peer) {
            (Service::Ud, _) => NO_PEER,
            (_, peer) => peer.ok_or(Error::Argument("an RC or UC queue pair needs a peer"))?,
        };
        let mut traffic_class = settings.traffic_class & !ECN_MARKED;
        if service == Service::Rc {
            let needs = self.spec.congestion.needs();
            if needs.contains(Needs::FEEDBACK) {
                return Err(Error::NeedsExtension("congestion algorithm"));
            }
            if self.spec.paths.reorders() {
                return Err(Error::NeedsExtension("path policy"));
            }
            traffic_class |= if needs.contains(Needs::ECN) { ECN_CAPABLE } else { 0 };
        }
        self.flow = Flow { peer, mtu: settings.mtu, traffic_class, ..self.flow };
        self.inbound = match service {
            Service::Rc => Inbound::Reliable(Responder::new(settings)),
            Service::Uc => Inbound::Connected { expected: settings.psn },
            Service::Ud => Inbound::Datagram,
        };
        self.state = State::ReadyToReceive;
        Ok(())
    }

    fn open_outbound(&mut self, settings: &SendSettings, max_window: u32) -> Result<(), Error> {
        Error::check_limit("outstanding READs", settings.max_reads, limits::READS)?;
        let first = settings.psn.first_sequence();
        self.sends.start(first, self.flow.mtu);
        self.outbound = if self.spec.service == Service::Rc {
            let link = LinkInfo::new(self.flow.mtu.bytes(), max_window);
            let ledger = Ledger::new(
                first,
                link,
                self.spec.congestion.sender(&link),
                self.spec.paths.chooser(self.flow.path),
            );
            Outbound::Reliable(Box::new(Requester::new(settings, ledger)))
        } else {
            Outbound::Unreliable(Streamer::default())
        };
        self.state = State::ReadyToSend;
        Ok(())
    }

    fn adjust(&mut self, change: &Adjustment) -> Result<(), Error> {
        let reads = change.max_reads.max(change.send.map(|send| send.max_reads));
        Error::check_limit("outstanding READs", reads.unwrap_or(0), limits::READS)?;
        if let Some(settings) = &change.send {
            if !self.is_drained() {
                return Err(Error::Argument(
                    "timeouts, retries and READ limits change only once the send queue has drained",
                ));
            }
            if let Outbound::Reliable(requester) = &mut self.outbound {
                requester.adjust(settings);
            }
        }
        self.access = change.access.unwrap_or(self.access);
        self.q_key = change.q_key.unwrap_or(self.q_key);
        if let Inbound::Reliable(responder) = &mut self.inbound {
            responder.rnr_delay = change.rnr_delay.unwrap_or(responder.rnr_delay);
            responder.allow_fetches(change.max_reads.unwrap_or(0));
        }
        Ok(())
    }

    fn set_draining(&mut self, draining: bool) {
        self.state = if draining { State::SendDrain } else { State::ReadyToSend };
        self.failure = None;
        match &mut self.outbound {
            Outbound::Reliable(requester) => requester.set_draining(draining, &self.sends),
            Outbound::Unreliable(streamer) => streamer.draining = draining,
            Outbound::Closed => {}
        }
    }

    #[inline]
    fn is_drained(&self) -> bool {
        self.state == State::SendDrain
            && match &self.outbound {
                Outbound::Reliable(requester) => requester.is_drained(&self.sends),
                Outbound::Unreliable(streamer) => streamer.is_drained(),
                Outbound::Closed => true,
            }
    }

    #[inline]
    fn raise_if_drained(&self, shared: &mut Resources, was_drained: bool) {
        if self.is_drained() && !was_drained {
            shared.raise(Event::Drained(self.qpn));
        }
    }

    /// Goes to the error state for a reason that is neither a request's nor the peer's.
    pub(super) fn fail(&mut self, shared: &mut Resources, failure: Option<Failure>) {
        if let Inbound::Reliable(responder) = &mut self.inbound {
            responder.stop_responding();
        }
        self.enter_error(shared, failure);
    }

    fn enter_error(&mut self, shared: &mut Resources, failure: Option<Failure>) {
        if self.state == State::Error {
            return;
        }
        (self.state, self.outbound) = (State::Error, Outbound::Closed);
        self.record(shared, failure);
        self.sends.flush(shared, self.qpn, None);
        self.inbox.flush(shared, self.qpn);
        if matches!(self.spec.receives, Receives::Shared(_)) {
            shared.raise(Event::LastReceiveTaken(self.qpn));
        }
    }

    fn record(&mut self, shared: &mut Resources, failure: Option<Failure>) {
        if let Some(failure) = failure {
            self.failure = Some(failure);
            shared.raise(Event::Failed(self.qpn, failure));
        }
    }

    /// A request has failed. That ends an RC connection, but only the sending side of UC and UD.
    fn abort(&mut self, shared: &mut Resources, abort: Abort) {
        self.sends.flush(shared, self.qpn, Some(abort));
        if self.spec.service == Service::Rc {
            self.fail(shared, Some(abort.failure));
        } else {
            (self.state, self.outbound) =
                (State::SendError, Outbound::Unreliable(Streamer::default()));
            self.record(shared, Some(abort.failure));
        }
    }

    /// Returns whether this is the only unfinished request.
    #[inline]
    pub(super) fn post_send(
        &mut self,
        shared: &mut Resources,
        request: &SendRequest<'_>,
    ) -> Result<bool, Error> {
        if matches!(self.state, State::Reset | State::Init | State::ReadyToReceive) {
            return Err(Error::State(self.state));
        }
        self.sends.post(shared, request)?;
        if matches!(self.state, State::SendError | State::Error) {
            self.sends.flush(shared, self.qpn, None);
        }
        Ok(self.sends.len() == 1)
    }

    #[inline]
    pub(super) fn post_receive(
        &mut self,
        shared: &mut Resources,
        id: u64,
        segments: &[Segment],
    ) -> Result<(), Error> {
        if self.state == State::Reset {
            return Err(Error::State(self.state));
        }
        self.inbox.post(shared, id, segments)?;
        if self.state == State::Error {
            self.inbox.flush(shared, self.qpn);
        }
        Ok(())
    }

    /// Whether the packet is for this queue pair as it now is. If not, it is counted as dropped.
    #[inline]
    pub(super) fn admits(&self, shared: &mut Resources, incoming: &Incoming<'_>) -> bool {
        let Bth { opcode, p_key, .. } = incoming.packet.header.bth;
        let is_deaf = matches!(self.state, State::Reset | State::Init | State::Error);
        if is_deaf || (opcode.service() != Some(self.spec.service) && opcode != Opcode::CNP) {
            shared.counters.dropped_wrong_state += 1;
            return false;
        }
        // The top bit of a P_Key only tells full members from limited ones.
        let is_stranger = self.spec.service != Service::Ud && incoming.source != self.flow.peer.ip;
        if is_stranger || p_key | 0x8000 != Bth::DEFAULT_P_KEY {
            shared.counters.dropped_wrong_sender += 1;
            return false;
        }
        true
    }

    #[inline]
    pub(super) fn handle_packet(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        incoming: &Incoming<'_>,
        memory: &mut impl Memory,
    ) {
        if self.state == State::ReadyToReceive
            && self.spec.service != Service::Ud
            && !std::mem::replace(&mut self.has_received, true)
        {
            shared.raise(Event::Established(self.qpn));
        }
        let (packet, mtu, was_drained) = (&incoming.packet, self.flow.mtu, self.is_drained());
        let cx = &mut self.context(now, shared);
        let operation = &packet.header.operation;
        if matches!(operation, Operation::CongestionNotification) {
            cx.shared.counters.rp_cnp_handled += 1;
            if let Outbound::Reliable(requester) = &mut self.outbound {
                requester.handle_notification(now);
            }
        } else if operation.is_response() {
            if let Outbound::Reliable(requester) = &mut self.outbound
                && let Err(abort) = requester.handle_response(cx, &mut self.sends, packet, memory)
            {
                self.abort(shared, abort);
            }
            self.raise_if_drained(shared, was_drained);
        } else {
            let inbox = &mut self.inbox;
            match &mut self.inbound {
                Inbound::Reliable(responder) => {
                    if let Err(failure) = responder.handle_request(cx, inbox, packet, mtu, memory) {
                        self.enter_error(shared, Some(failure));
                    }
                }
                Inbound::Connected { expected } => {
                    unreliable::handle_connected(cx, inbox, expected, packet, mtu, memory)
                }
                Inbound::Datagram => unreliable::handle_datagram(cx, inbox, incoming, memory),
                Inbound::Closed => {}
            }
        }
    }

    /// Whether it is worth a turn. The window may still hold it back.
    #[inline]
    pub(super) fn wants_turn(&self) -> bool {
        self.has_request() || self.owes_response()
    }

    #[inline]
    pub(super) fn has_request(&self) -> bool {
        match &self.outbound {
            Outbound::Reliable(requester) => requester.has_unsent(&self.sends),
            Outbound::Unreliable(_) => self.sends.len() > 0,
            Outbound::Closed => false,
        }
    }

    /// The packets that it may have waiting in the peer's receive buffer.
    #[inline]
    pub(super) fn flight(&self) -> u32 {
        match &self.outbound {
            Outbound::Reliable(requester) => requester.timed_flight(),
            _ => 0,
        }
    }

    #[inline]
    pub(super) fn owes_response(&self) -> bool {
        matches!(&self.inbound, Inbound::Reliable(responder) if responder.owes_response())
    }

    /// Sends one request or response packet.
    #[inline]
    pub(super) fn poll_transmit(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        allowance: u32,
        outlet: &mut impl Outlet,
    ) -> Step {
        if !self.owes_response() {
            return self.poll_request(now, shared, allowance, outlet);
        }
        self.responses_first ^= true;
        if !self.responses_first
            && let step @ Step::Sent(_) = self.poll_request(now, shared, allowance, outlet)
        {
            return step;
        }
        self.poll_response(now, shared, outlet)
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
        outlet: &mut impl Outlet,
    ) -> Step {
        let cx = &mut self.context(now, shared);
        let Inbound::Reliable(responder) = &mut self.inbound else {
            return Step::Idle;
        };
        responder.poll_response(cx, &self.flow, outlet).unwrap_or_else(|failure| {
            self.enter_error(shared, Some(failure));
            Step::Idle
        })
    }

    #[inline]
    pub(super) fn owes_reply(&self) -> bool {
        matches!(&self.inbound, Inbound::Reliable(responder) if responder.owes_reply())
    }

    /// Sends the ACK or NAK that is owed.
    #[inline]
    pub(super) fn poll_reply(&mut self, outlet: &mut impl Outlet) -> Step {
        let Inbound::Reliable(responder) = &mut self.inbound else {
            return Step::Idle;
        };
        if !outlet.has_room(self.flow.peer.route) {
            return Step::Blocked;
        }
        let reply = responder.take_reply();
        reply
            .map_or(Step::Idle, |(sequence, operation)| self.send_bare(sequence, operation, outlet))
    }

    /// Sends a CNP, if the link has room. The next marked packet brings another.
    pub(super) fn notify(&self, outlet: &mut impl Outlet) -> Step {
        if !outlet.has_room(self.flow.peer.route) {
            return Step::Blocked;
        }
        self.send_bare(0, Operation::CongestionNotification, outlet)
    }

    #[inline]
    fn send_bare(&self, sequence: u64, operation: Operation, outlet: &mut impl Outlet) -> Step {
        let packet = self.flow.packet(sequence, operation, Source::default());
        // With no payload there is nothing to fail.
        Step::send(outlet, &packet).unwrap_or(Step::Idle)
    }

    #[inline]
    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        match &self.outbound {
            Outbound::Reliable(requester) => requester.poll_timeout(),
            _ => None,
        }
    }

    pub(super) fn handle_timeout(&mut self, now: Instant, shared: &mut Resources) {
        let cx = &mut self.context(now, shared);
        if let Outbound::Reliable(requester) = &mut self.outbound
            && let Err(abort) = requester.handle_timeout(cx)
        {
            self.abort(shared, abort);
        }
    }
}
