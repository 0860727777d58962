//! Congestion control: one trait, and one file per algorithm.
//!
//! An [`Algorithm`] makes up to three halves. Every connection has a [`Sender`]. An endpoint may
//! have one [`Receiver`] for all of its connections, and a modelled switch port a [`Switch`].
//! The halves talk through [`Feedback`] bytes on data and ACKs, and through [`Control`] packets.

mod fixed;
mod receivers;
mod swift;

use std::fmt::Debug;
use std::time::Duration;

use crate::Instant;
use crate::multipath::PathId;
use crate::plugin;

pub(crate) use receivers::Receivers;

/// The algorithms that can be chosen by name.
pub type Registry = plugin::Registry<dyn Algorithm>;

/// The algorithm that is used unless another is chosen. It needs neither ECN nor PFC.
pub const DEFAULT: &str = "swift";

impl Default for Registry {
    fn default() -> Self {
        let mut registry = Self::new("congestion algorithm");
        registry.register("none", fixed::build);
        registry.register("swift", swift::build);
        registry
    }
}

/// A congestion algorithm with its parameters.
pub trait Algorithm: Debug + Send + Sync {
    /// The name. Connections whose algorithms share a name share a [`Receiver`].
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
        /// [`Feedback`] and [`Control::Custom`] must reach the other half. Standard RoCE has no
        /// room for them, so connecting such an algorithm to a standard peer fails.
        const FEEDBACK = 2;
    }
}

/// What is known of the link that a half works on.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LinkInfo {
    /// The payload of a full packet, in bytes.
    pub mtu: u32,
    /// The most packets that a connection keeps in flight, whatever its window says.
    pub max_window: u32,
    /// The link's speed in bits per second, where known.
    pub rate: Option<u64>,
}

impl LinkInfo {
    /// A link of unknown speed. `max_window` is brought into the range from 1 to 65,536.
    pub fn new(mtu: u32, max_window: u32) -> Self {
        Self { mtu, max_window: max_window.clamp(1, 1 << 16), rate: None }
    }
}

/// Decides how much one connection may have in flight, and when its packets leave.
pub trait Sender: Debug + Send {
    /// How many packets may be in flight. Zero counts as one.
    fn window(&self) -> u32;

    /// Whether a packet that fits the window may leave now, by pacing or credit. It may be asked
    /// several times for one packet, so spend credit in [`on_send`](Self::on_send).
    fn permit(&mut self, _now: Instant, _flight: Flight) -> Permit {
        Permit::Now
    }

    /// A packet has left. Returns the bytes that it carries to the switch and receiver halves.
    fn on_send(&mut self, _now: Instant, _packet: &Departure) -> Feedback {
        Feedback::default()
    }

    /// Packets have been acknowledged.
    fn on_ack(&mut self, _now: Instant, _ack: &Ack) {}

    /// Packets have been given up as lost, and will be sent again.
    fn on_loss(&mut self, _now: Instant, _loss: Loss) {}

    /// The receiver half has sent a control packet.
    fn on_control(&mut self, _now: Instant, _control: Control) {}

    /// Bytes to send to the receiver half in a packet of their own, such as a request for credit.
    fn poll_control(&mut self, _now: Instant) -> Option<Feedback> {
        None
    }
}

/// Watches all that arrives at an endpoint, and tells senders what to do.
pub trait Receiver: Debug + Send {
    /// A data packet has arrived.
    fn on_data(&mut self, now: Instant, flow: FlowId, packet: &Arrival);

    /// The sender half has sent a control packet.
    fn on_control(&mut self, _now: Instant, _flow: FlowId, _bytes: Feedback) {}

    /// The bytes for the ACK that is about to leave.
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

/// Tells apart the connections of one endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlowId(pub u32);

/// Bytes whose meaning belongs to the algorithm. All zeros where the wire carried none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feedback(pub [u8; 16]);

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
    /// Packets. Those that a READ asks for count as the requester's.
    pub packets: u32,
    /// Their payload.
    pub bytes: u64,
}

/// A packet that has left, or the packets that a READ request has asked for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Departure {
    /// One, except for a READ request.
    pub packets: u32,
    /// Their payload.
    pub bytes: u32,
    /// Payload that is posted and still waits to leave.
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
    /// The round trip of the newest packet, if it can be trusted. It includes the peer's own delay.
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
}

/// A data packet, as a switch or the receiver sees it.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Arrival {
    /// Its payload.
    pub bytes: u32,
    /// Whether it bears an ECN congestion mark.
    pub marked: bool,
    /// What the sender half, and any switch half, put in it.
    pub feedback: Feedback,
}
