//! Congestion control: one trait, and one file per algorithm.
//!
//! An [`Algorithm`] makes up to three halves. Every connection has a [`Sender`]. An endpoint may
//! have one [`Receiver`] for all of its connections, and a modelled switch port a [`Switch`].
//! The halves talk through [`Feedback`] bytes on ACKs and in a tag, and through [`Control`] packets.

mod caqm;
mod dcqcn;
mod eqds;
mod fixed;
mod ldcp;
mod link;
mod nscc;
mod receivers;
mod swift;

use std::fmt::Debug;
use std::time::Duration;

use crate::Instant;
use crate::multipath::PathId;
use crate::plugin;

pub use link::LinkInfo;
pub(crate) use receivers::Receivers;

/// The algorithms that can be chosen by name.
pub type Registry = plugin::Registry<dyn Algorithm>;

/// The algorithm that is used unless another is chosen. It needs neither ECN nor PFC.
pub const DEFAULT: &str = "swift";

impl Default for Registry {
    fn default() -> Self {
        let mut registry = Self::new("congestion algorithm");
        registry.register("caqm", caqm::build);
        registry.register("dcqcn", dcqcn::build);
        registry.register("eqds", eqds::build);
        registry.register("ldcp", ldcp::build);
        registry.register("none", fixed::build);
        registry.register("nscc", nscc::build);
        registry.register("swift", swift::build);
        registry
    }
}

/// What governs a connection until its peer has agreed to carry the chosen algorithm's feedback.
pub(crate) fn stand_in(link: &LinkInfo) -> Box<dyn Sender> {
    swift::Swift::default().sender(link)
}

/// A congestion algorithm with its parameters.
pub trait Algorithm: Debug + Send + Sync {
    /// The name that it is registered by, of up to 32 bytes. A peer finds the [`Receiver`] by it.
    fn name(&self) -> &'static str;

    /// What the algorithm asks of the network and the peer.
    fn needs(&self) -> Needs {
        Needs::empty()
    }

    /// The sender half for a new connection.
    fn sender(&self, link: &LinkInfo) -> Box<dyn Sender>;

    /// The receiver half for an endpoint.
    fn receiver(&self, _link: &LinkInfo) -> Option<Box<dyn Receiver>> {
        None
    }

    /// The switch half for one egress port of a modelled fabric.
    fn switch(&self, _link: &LinkInfo) -> Option<Box<dyn Switch>> {
        None
    }
}

bitflags::bitflags! {
    /// What an algorithm asks of the network and the peer.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Needs: u8 {
        /// Data packets are sent as ECN-capable.
        const ECN = 1;
        /// [`Ack::marked`], [`Feedback`] on ACKs and the algorithm's own control packets must arrive.
        /// Standard RoCE has no room for them, so a connection to a standard peer fails.
        const FEEDBACK = 2;
        /// Data packets carry two bytes of [`Feedback`] in a tag before the IP header, where a
        /// [`Switch`] may rewrite them. That takes Unified Bus, on a link that builds whole frames.
        const TAG = 4;
    }
}

/// Decides how much one connection may have in flight, and when its packets leave.
pub trait Sender: Debug + Send {
    /// How many packets may be in flight. Zero counts as one.
    fn window(&self) -> u32;

    /// Whether a packet that fits the window may leave now, by pacing or credit. It may be asked
    /// several times for one packet, and only once for a [chunk](LinkInfo::chunk), so spend credit in [`on_send`](Self::on_send).
    fn permit(&mut self, _now: Instant, _flight: Flight) -> Permit {
        Permit::Now
    }

    /// A packet has left. Returns the bytes for its [tag](Needs::TAG).
    fn on_send(&mut self, _now: Instant, _packet: &Departure) -> Feedback {
        Feedback::default()
    }

    /// Packets have been acknowledged.
    fn on_ack(&mut self, _now: Instant, _ack: &Ack) {}

    /// Packets have been given up as lost, and will be sent again.
    fn on_loss(&mut self, _now: Instant, _loss: Loss) {}

    /// The same under selective repeat, which knows how much is `lost`.
    fn on_holes(&mut self, now: Instant, loss: Loss, _lost: Flight) {
        self.on_loss(now, loss);
    }

    /// The receiver half has sent a control packet.
    fn on_control(&mut self, _now: Instant, _control: Control) {}

    /// Bytes to send to the receiver half in a packet of their own, such as a request for credit.
    /// With the extension, this is asked after each departure, ACK, hole and control packet, and after
    /// a `permit` that says to wait. The packet may be lost, or replaced by the next.
    fn poll_control(&mut self, _now: Instant) -> Option<Feedback> {
        None
    }
}

/// Watches all that arrives at an endpoint, and tells senders what to do.
pub trait Receiver: Debug + Send {
    /// A data packet has arrived.
    fn on_data(&mut self, now: Instant, flow: FlowId, packet: &Arrival);

    /// A data packet has arrived without its payload, which a full switch has cut off.
    fn on_trim(&mut self, _now: Instant, _flow: FlowId) {}

    /// The sender half has sent a control packet.
    fn on_control(&mut self, _now: Instant, _flow: FlowId, _bytes: Feedback) {}

    /// The bytes for the ACK that is about to leave. On Unified Bus the first eight are its CETPH.
    fn feedback(&mut self, _flow: FlowId) -> Feedback {
        Feedback::default()
    }

    /// The next control packet that is due.
    fn poll_control(&mut self, _now: Instant) -> Option<(FlowId, Control)> {
        None
    }

    /// When a control packet will next be due, if that is not now.
    fn poll_timeout(&self) -> Option<Instant> {
        None
    }

    /// The connection is gone, and its number may be used again.
    fn on_close(&mut self, _flow: FlowId) {}
}

/// Acts on packets at one egress port of a modelled switch.
pub trait Switch: Debug + Send {
    /// A packet leaves the queue, with `queued_bytes` behind it. The switch may mark it, and may
    /// rewrite its feedback.
    fn on_dequeue(&mut self, now: Instant, queued_bytes: u64, packet: &mut Arrival);
}

/// Tells apart the senders that one endpoint hears: a connection, or its READ responses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowId(pub u32);

/// Bytes whose meaning belongs to the algorithm. All zeros where the wire carried none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feedback(pub [u8; 16]);

impl Feedback {
    /// Two numbers, most significant byte first.
    pub fn from_words([first, second]: [u64; 2]) -> Self {
        Self((u128::from(first) << 64 | u128::from(second)).to_be_bytes())
    }

    /// The reverse of [`from_words`](Self::from_words).
    pub fn words(self) -> [u64; 2] {
        let both = u128::from_be_bytes(self.0);
        [(both >> 64) as u64, both as u64]
    }

    /// What a [tag](Needs::TAG) carries: the first two bytes.
    pub fn tag(self) -> u16 {
        u16::from_be_bytes([self.0[0], self.0[1]])
    }

    /// The reverse of [`tag`](Self::tag).
    pub fn from_tag(tag: u16) -> Self {
        Self::from_words([u64::from(tag) << 48, 0])
    }
}

/// A packet from the receiver half to a sender half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Control {
    /// The protocol's own congestion notification (CNP), which standard peers send and understand.
    Notification,
    /// The algorithm's own. See [`Needs::FEEDBACK`].
    Custom(Feedback),
}

/// When the next packet may leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permit {
    /// At once.
    Now,
    /// Not before this time, when the sender is asked again.
    At(Instant),
    /// Not before an ACK or a control packet arrives.
    OnFeedback,
}

/// What has been sent, and neither acknowledged nor given up as lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flight {
    /// Packets. Toward a standard peer, those that a READ asks for count as the requester's.
    pub packets: u32,
    /// Their payload.
    pub bytes: u64,
}

/// Packets that have left, or that a READ request has asked for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Departure {
    /// One, except within a [chunk](LinkInfo::chunk), and for a READ request to a standard peer.
    pub packets: u32,
    /// Their payload.
    pub bytes: u32,
    /// Payload that is posted or lost, and still waits to leave.
    pub backlog: u64,
    /// The path taken.
    pub path: PathId,
    /// Whether this is a retransmission.
    pub resent: bool,
}

/// What an acknowledgement tells.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Ack {
    /// Packets newly acknowledged.
    pub packets: u32,
    /// Their payload.
    pub bytes: u64,
    /// The flight before this acknowledgement.
    pub flight: Flight,
    /// Packets that have come with an ECN mark since the last acknowledgement.
    pub marked: u32,
    /// The round trip of the newest packet, if it can be trusted. Only a standard peer's includes
    /// the time for which that held the acknowledgement.
    pub rtt: Option<Duration>,
    /// The lowest round trip so far, or zero before the first.
    pub min_rtt: Duration,
    /// The path that the newest packet took.
    pub path: PathId,
    /// What the receiver half added.
    pub feedback: Feedback,
}

/// How a loss came to light.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// Later packets arrived.
    Gap,
    /// Nothing was heard in time.
    Timeout,
    /// A full switch forwarded only the headers.
    Trimmed,
}

/// A data packet, as a switch or the receiver sees it.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Arrival {
    /// Its payload.
    pub bytes: u32,
    /// Whether it bears an ECN congestion mark.
    pub marked: bool,
    /// What the sender half, and any switch half, put in its tag.
    pub feedback: Feedback,
}
