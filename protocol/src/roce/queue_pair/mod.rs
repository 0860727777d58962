//! One queue pair. This file has its states, and `traffic` has its packets.

mod extension;
mod metering;
mod runs;
mod shortcut;
mod traffic;

use std::net::Ipv4Addr;

use super::discovery::Discovery;
use super::inbox::Inbox;
use super::port::Flow;
use super::requester::Requester;
use super::resources::{Context, Resources};
use super::responder::Responder;
use super::send_queue::{Abort, SendQueue};
use super::unreliable::Streamer;
use super::{
    Adjustment, Error, Event, Failure, Peer, QpSpec, QpStatus, ReceiveSettings, Receives, RouteId,
    SendRequest, SendSettings, State, Transition, limits,
};
use crate::Instant;
use crate::congestion::{self, Needs};
use crate::delivery::{Ledger, Spread};
use crate::memory::{Access, Segment, Span};
use crate::multipath::{PathId, Policy, Single};
use crate::wire::ip::{ECN_CAPABLE, ECN_MARKED};
use crate::wire::roce::{Mtu, Psn, Qpn, Service};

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
    pub(super) max_window: u32,
    spread: Spread,
    packs_short: bool,
    /// The congestion algorithm's receiver half: the peer's if it has named one, and else our own.
    receiver: Option<usize>,
    /// On RC, unless the extension is off.
    discovery: Option<Discovery>,
    sends: SendQueue,
    inbox: Inbox,
    outbound: Outbound,
    inbound: Inbound,
    /// Whether its last packet was a response. Those and requests take turns, chunk by chunk.
    is_responding: bool,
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
            max_window: 1,
            spread: Spread::default(),
            packs_short: false,
            receiver: None,
            discovery: None,
            sends: SendQueue::new(&spec)?,
            inbox: Inbox::new(&spec, shared)?,
            outbound: Outbound::Closed,
            inbound: Inbound::Closed,
            is_responding: false,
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
            receiver: self.receiver,
            shared,
        }
    }

    #[inline]
    fn requester(&self) -> Option<&Requester> {
        if let Outbound::Reliable(requester) = &self.outbound { Some(requester) } else { None }
    }

    #[inline]
    fn responder(&self) -> Option<&Responder> {
        if let Inbound::Reliable(responder) = &self.inbound { Some(responder) } else { None }
    }

    #[inline]
    fn responder_mut(&mut self) -> Option<&mut Responder> {
        if let Inbound::Reliable(responder) = &mut self.inbound { Some(responder) } else { None }
    }

    pub(super) fn status(&self) -> QpStatus {
        let is_open = !matches!(self.inbound, Inbound::Closed);
        QpStatus {
            state: self.state,
            failure: self.failure,
            peer: (is_open && self.spec.service != Service::Ud).then_some(self.flow.peer),
            mtu: is_open.then_some(self.flow.mtu),
            window: self.requester().map(|requester| requester.ledger.window()),
            is_extended: self.is_extended(),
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
            (State::Init, Transition::ReadyToReceive(settings)) => {
                self.open_inbound(shared, &settings, max_window)?
            }
            (State::ReadyToReceive, Transition::ReadyToSend(settings)) => {
                self.open_outbound(shared, &settings)?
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
        self.end_extension(shared);
        self.discovery = None;
        self.sends.clear(shared);
        self.inbox.clear(shared);
        (self.outbound, self.inbound) = (Outbound::Closed, Inbound::Closed);
        (self.state, self.failure, self.has_received) = (State::Reset, None, false);
    }

    fn open_inbound(
        &mut self,
        shared: &mut Resources,
        settings: &ReceiveSettings,
        max_window: u32,
    ) -> Result<(), Error> {
        Error::check_limit("outstanding READs", settings.max_reads, limits::READS)?;
        let service = self.spec.service;
        let peer = match (service, settings.peer) {
            (Service::Ud, _) => NO_PEER,
            (_, peer) => peer.ok_or(Error::Argument("an RC or UC queue pair needs a peer"))?,
        };
        let mut traffic_class = settings.traffic_class & !ECN_MARKED;
        if service == Service::Rc {
            let needs = self.spec.congestion.needs();
            if needs.contains(Needs::TAG) {
                return Err(Error::Argument(
                    "the congestion algorithm needs a tag that only Unified Bus carries; for RoCE choose another, such as ldcp",
                ));
            }
            if needs.contains(Needs::FEEDBACK) && !shared.tuning.extension {
                return Err(Error::NeedsExtension("congestion algorithm"));
            }
            traffic_class |= if needs.contains(Needs::ECN) { ECN_CAPABLE } else { 0 };
        }
        self.flow = Flow { peer, mtu: settings.mtu, traffic_class, ..self.flow };
        self.max_window = settings.max_window.unwrap_or(max_window);
        (self.spread, self.packs_short) = (settings.spread, settings.packs_short);
        if service == Service::Rc {
            let link = self.link(shared);
            self.receiver = shared.receivers.join(&*self.spec.congestion, &link);
            self.discovery =
                shared.tuning.extension.then(|| Discovery::new(self.spec.paths.reorders()));
        }
        self.inbound = match service {
            Service::Rc => Inbound::Reliable(Responder::new(settings)),
            Service::Uc => Inbound::Connected { expected: settings.psn },
            Service::Ud => Inbound::Datagram,
        };
        self.state = State::ReadyToReceive;
        Ok(())
    }

    fn open_outbound(&mut self, shared: &Resources, settings: &SendSettings) -> Result<(), Error> {
        Error::check_limit("outstanding READs", settings.max_reads, limits::READS)?;
        let first = settings.psn.first_sequence();
        self.sends.start(first, self.flow.mtu);
        self.outbound = if self.spec.service == Service::Rc {
            let (link, QpSpec { congestion, paths, .. }) = (self.link(shared), &self.spec);
            // Until the peer has agreed, only what a standard one understands will do.
            let sender = match congestion.needs().contains(Needs::FEEDBACK) {
                true => congestion::stand_in(&link),
                false => congestion.sender(&link),
            };
            let paths = if paths.reorders() { &Single as &dyn Policy } else { &**paths };
            let mut ledger = Ledger::new(first, link, sender, paths.chooser(self.flow.path));
            ledger.meter_if(shared.tuning.meters);
            ledger.packs_short = self.packs_short;
            Outbound::Reliable(Box::new(Requester::new(settings, ledger)))
        } else {
            Outbound::Unreliable(Streamer::default())
        };
        self.state = State::ReadyToSend;
        self.extend(shared);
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
        self.end_extension(shared);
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
    pub(super) fn next_buffer(&self, shared: &Resources) -> Option<Span> {
        self.inbox.next_buffer(shared)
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
}
