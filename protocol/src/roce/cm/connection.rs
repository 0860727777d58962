//! One connection: its phase, its timer, and the message that it may have to repeat.

use std::net::IpAddr;
use std::time::Duration;

use super::outbox::Outbox;
use super::{Addresses, Id, Message, PrivateData, Reason};
use crate::Instant;
use crate::wire::cm::{Body, Subject};
use crate::wire::roce::Qpn;

/// The wait before a question is repeated. It doubles from the first to the second.
const REPEAT: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(1));
/// How long a silent peer is asked for a connection, and for its end.
const PATIENCE: Duration = Duration::from_secs(8);
const PATIENCE_TO_DISCONNECT: Duration = Duration::from_secs(3);
/// For how long "nothing listens" is taken to mean "not yet", and the first pause before asking again.
/// Scripts start a client right after its server, and perftest connects as its server starts to listen.
const HEAD_START: (Duration, Duration) = (Duration::from_secs(1), Duration::from_millis(10));
/// How long a connection that has ended still answers repeated questions.
const LINGER: Duration = Duration::from_secs(5);
/// A killed process says no goodbye, so this often each end repeats the confirmation. A standard
/// peer ignores it, and a host that no longer knows the connection says so.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The client waits for the reply.
    Requesting,
    /// The server waits for its application.
    Deciding,
    /// The server waits for the confirmation.
    Accepting,
    /// The client waits for its application.
    Confirming,
    Established,
    Disconnecting,
    Lingering,
    /// Only the ID is left, until its owner closes it.
    Over,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) id: Id,
    pub(super) peer_id: u32,
    pub(super) peer_qpn: Qpn,
    /// Ours first.
    pub(super) hosts: (IpAddr, IpAddr),
    pub(super) transaction: u64,
    pub(super) service_id: u64,
    pub(super) is_lookup: bool,
    /// Whose backlog it counts toward.
    pub(super) listener: Option<Id>,
    pub(super) phase: Phase,
    pub(super) was_established: bool,
    /// Its owner has let go of it.
    pub(super) is_closed: bool,
    pub(super) timer: Option<Instant>,
    pub(super) gives_up_at: Instant,
    /// The peer has asked for more time, which it gets once.
    pub(super) is_extended: bool,
    interval: Duration,
    /// When the server was first found missing.
    missed_at: Option<Instant>,
    /// Our open question, or our last word.
    last: Option<Body>,
}

impl Connection {
    pub(super) fn new(
        id: Id,
        hosts: (IpAddr, IpAddr),
        transaction: u64,
        addresses: &Addresses,
        is_lookup: bool,
    ) -> Self {
        Self {
            id,
            peer_id: 0,
            peer_qpn: Qpn::default(),
            hosts,
            transaction,
            service_id: addresses.service_id(),
            is_lookup,
            listener: None,
            phase: Phase::Deciding,
            was_established: false,
            is_closed: false,
            timer: None,
            gives_up_at: Instant::ZERO,
            is_extended: false,
            interval: REPEAT.0,
            missed_at: None,
            last: None,
        }
    }

    pub(super) fn send(&self, body: Body, outbox: &mut Outbox) {
        let Self { transaction, id, peer_id, .. } = *self;
        outbox.push(self.hosts, Message { transaction, from: id.0, to: peer_id, body });
    }

    pub(super) fn enter(&mut self, now: Instant, phase: Phase) {
        (self.phase, self.last) = (phase, None);
        self.was_established |= phase == Phase::Established;
        self.timer = match phase {
            Phase::Established => Some(now + PROBE_INTERVAL),
            Phase::Lingering => Some(now + LINGER),
            _ => None,
        };
    }

    /// Sends a message that is repeated until it is answered.
    pub(super) fn ask(&mut self, now: Instant, phase: Phase, body: Body, outbox: &mut Outbox) {
        self.enter(now, phase);
        (self.interval, self.gives_up_at) = (REPEAT.0, now + PATIENCE);
        (self.last, self.timer) = (Some(body), Some(now + self.interval));
        self.repeat(outbox);
    }

    pub(super) fn hang_up(&mut self, now: Instant, outbox: &mut Outbox) {
        self.transaction = self.transaction.wrapping_add(1);
        self.ask(now, Phase::Disconnecting, Body::Disconnect(self.peer_qpn), outbox);
        self.gives_up_at = now + PATIENCE_TO_DISCONNECT;
    }

    pub(super) fn ask_again(&mut self, now: Instant, outbox: &mut Outbox) {
        self.interval = (self.interval * 2).min(REPEAT.1);
        self.timer = Some(now + self.interval);
        if !outbox.is_crowded() {
            self.repeat(outbox);
        }
    }

    /// The server is not there. Returns whether it is worth asking again, which is then planned.
    pub(super) fn waits_for_server(&mut self, now: Instant) -> bool {
        let waited = now - *self.missed_at.get_or_insert(now);
        let waits = self.phase == Phase::Requesting && waited < HEAD_START.0;
        if waits {
            self.timer = Instant::earliest(self.timer, Some(now + waited.max(HEAD_START.1)));
        }
        waits
    }

    /// Sends a last word, which is repeated only if the question is.
    pub(super) fn conclude(&mut self, now: Instant, body: Body, outbox: &mut Outbox) {
        self.enter(now, Phase::Lingering);
        self.last = Some(body);
        self.repeat(outbox);
    }

    pub(super) fn has_refused_reply(&self) -> bool {
        matches!(self.last, Some(Body::Reject { subject: Subject::Reply, .. }))
    }

    pub(super) fn repeat(&self, outbox: &mut Outbox) {
        self.last.iter().for_each(|body| self.send(body.clone(), outbox));
    }

    pub(super) fn probe(&mut self, now: Instant, outbox: &mut Outbox) {
        self.timer = Some(now + PROBE_INTERVAL);
        if !outbox.is_crowded() {
            self.send(Body::Ready, outbox);
        }
    }

    /// The way to say no in this phase.
    pub(super) fn refusal(&self, reason: Reason, data: PrivateData) -> Body {
        if self.is_lookup {
            return Body::refuse_lookup(self.service_id, reason, data);
        }
        let subject = match self.phase {
            Phase::Deciding => Subject::Request,
            Phase::Confirming => Subject::Reply,
            _ => Subject::Other,
        };
        Body::Reject { subject, reason, data }
    }
}
