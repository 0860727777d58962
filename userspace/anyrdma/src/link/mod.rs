//! Links carry packets in batches. An engine has a set of them, and each peer's route names one.

mod choice;
mod detours;
mod inlet;
pub(crate) mod management;
mod pacer;
mod packet;
mod set;
pub(crate) mod shm;
pub(crate) mod udp;
pub(crate) mod xdp;

use std::fmt;
use std::os::fd::RawFd;

use anyrdma_protocol::Instant;
use anyrdma_protocol::delivery::Spread;
use anyrdma_protocol::memory::Fault;
use anyrdma_protocol::multipath::PathId;
use anyrdma_protocol::wire::ip::Envelope;
use anyrdma_protocol::wire::roce::Mtu;
use anyrdma_protocol::wire::ub;
use enum_dispatch::enum_dispatch;

use crate::capture::Capture;
use crate::host::Interface;

pub(crate) use choice::{open_xdp, reason_against};
pub(crate) use detours::{Detours, Hop, MAX_RAILS};
pub(crate) use inlet::{Inlet, Intake};
pub(crate) use pacer::Pacer;
use packet::{Outline, Packet};
pub use set::Route;
pub(crate) use set::{Links, Way};
pub(crate) use xdp::Seat;
pub use xdp::XdpMode;

/// The most buffers that a link takes from one queue at a time.
pub(crate) const RECEIVE_BATCH: usize = 64;

/// No packet makes a longer frame.
pub(crate) const MAX_FRAME: usize = Envelope::MAX_LEN + (Mtu::MAX.bytes() + ub::OVERHEAD) as usize;

/// Not a trait object, since a poll makes a dozen calls, and some CPUs predict no indirect one.
#[enum_dispatch(Link)]
#[expect(clippy::large_enum_variant, reason = "an engine has three at most")]
pub(crate) enum AnyLink {
    Xdp(xdp::XdpLink),
    Udp(udp::UdpLink),
    Shm(shm::ShmLink),
}

#[enum_dispatch]
pub(crate) trait Link {
    fn kind(&self) -> LinkKind;

    fn as_shm(&mut self) -> Option<&mut shm::ShmLink> {
        None
    }

    /// The most packets that a peer like us can be sent at once without loss.
    fn max_window(&self) -> u32;

    fn spread(&self) -> Spread;

    /// The same for Unified Bus, whose packets are longer.
    fn ub_spread(&self) -> Spread {
        self.spread()
    }

    /// The EtherType of the tags that it carries, or 0 if it does not build whole frames.
    fn tag_type(&self) -> u16 {
        0
    }

    /// Whether it can receive Unified Bus.
    fn carries_ub(&self) -> bool {
        true
    }

    fn source_port(&self, path: PathId) -> u16;

    /// The host has changed. `rails` are the interfaces that it was opened on.
    fn follow(&mut self, _rails: &[Interface], _: Detours) {}

    /// How many packets to stage between two flushes.
    fn batch(&self) -> usize;

    /// These become readable when there is something to receive.
    fn descriptors(&self) -> Vec<RawFd>;

    /// Passes a batch to `inlet`, and returns its size. From [`RECEIVE_BATCH`] up, more may wait.
    fn receive(&mut self, inlet: &mut Inlet<'_>) -> usize;

    /// Nobody may look again until a descriptor signals. Returns when to do so in any case.
    fn before_sleep(&mut self) -> Option<Instant> {
        None
    }

    /// Whether a full packet can be staged.
    fn has_room(&self, toward: &Envelope) -> bool;

    /// See [`has_room_for_tail`](anyrdma_protocol::roce::Outlet::has_room_for_tail).
    fn has_room_for_tail(&self, _payload_len: u32) -> bool {
        false
    }

    /// Builds a packet, choosing its source port and sealing its ICRC. It leaves by the next flush.
    fn stage(
        &mut self,
        envelope: &Envelope,
        packet: &impl Packet,
        capture: &mut Capture,
    ) -> Result<(), Fault>;

    /// Stages up to `count` packets of a [run](anyrdma_protocol::roce::Outlet::send_run) at once,
    /// if it can, and says how many. The packet before them has just been staged. Unless that is
    /// none, `packet` is spent.
    fn extend(&mut self, _: &Envelope, _packet: &mut impl Packet, _count: u32) -> u32 {
        0
    }

    /// Sends what is staged. Returns whether it needs another flush even if nothing more is.
    fn flush(&mut self, now: Instant) -> bool;

    /// Whether packets wait for another flush.
    fn has_backlog(&self) -> bool;

    /// Adds the link's own counts to `counters`.
    fn count(&self, counters: &mut LinkCounters);
}

/// The sending half of a link, which is free while the other half delivers.
trait Egress {
    /// See [`Link::has_room`].
    fn has_room(&self, toward: &Envelope) -> bool;

    /// See [`Link::stage`].
    fn stage(
        &mut self,
        envelope: &Envelope,
        packet: &impl Packet,
        capture: &mut Capture,
    ) -> Result<(), Fault>;
}

/// Where answering at once would gain nothing.
struct NoEgress;

impl Egress for NoEgress {
    fn has_room(&self, _: &Envelope) -> bool {
        false
    }

    fn stage(&mut self, _: &Envelope, _: &impl Packet, _: &mut Capture) -> Result<(), Fault> {
        Ok(())
    }
}

/// What Unified Bus knows of each of an engine's links.
pub(crate) fn describe(links: &[AnyLink]) -> Vec<anyrdma_protocol::ub::Link> {
    let described = links.iter().zip(0..).map(|(link, id)| anyrdma_protocol::ub::Link {
        id,
        max_window: link.max_window().try_into().unwrap_or(u16::MAX),
        spread: link.ub_spread(),
        tag_type: link.tag_type(),
    });
    described.collect()
}

/// The link that carries a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkKind {
    /// AF_XDP sockets, fed by our XDP program.
    Xdp(XdpMode),
    /// Ordinary UDP sockets.
    Udp,
    /// Rings in shared memory.
    Shm,
}

impl LinkKind {
    /// The name by which the `link` setting knows it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Xdp(_) => "xdp",
            Self::Udp => "udp",
            Self::Shm => "shm",
        }
    }
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Xdp(mode) => write!(f, "xdp in {} mode", mode.name()),
            _ => f.write_str(self.name()),
        }
    }
}

anyrdma_protocol::counters! {
    /// Totals over an endpoint's links, since it was opened.
    pub struct LinkCounters {
        /// Frames that the XDP program redirected to us.
        xdp_redirected,
        /// Frames that it left to the kernel as not ours.
        xdp_passed,
        /// Frames of ours that it left to the kernel, because their queue has no socket.
        xdp_no_socket,
        /// Frames that the kernel dropped because our receive ring was full.
        dropped_ring_full,
        /// Packets dropped, by XDP or after it, because their source is not on the allow-list.
        dropped_not_allowed,
        /// Packets dropped as truncated or malformed, or for an unknown opcode.
        dropped_malformed,
        /// Packets dropped for a wrong ICRC. NAT on the way causes this.
        dropped_bad_icrc,
        /// Unified Bus packets that came before anything here had started Unified Bus.
        dropped_unsupported,
        /// Packets that we did not send, because the interface, or a peer on `shm`, has stopped taking any.
        dropped_link_stalled,
        /// Datagrams, each of up to 64 packets, that the kernel dropped because our socket was full.
        dropped_socket_full,
        /// Packets that the kernel refused to send. A warning says why.
        dropped_send_refused,
        /// Packets dropped because they were for an address of another interface, or on Unified Bus
        /// for another process.
        dropped_wrong_address,
        /// Packets that we read, and passed to the process that they were for.
        forwarded,
        /// Packets dropped because too many waited to be passed on.
        dropped_forwarding,
        /// Packets that we did not send, because no endpoint in the shared memory has their slot.
        dropped_no_peer,
        /// Times that a ring in shared memory held nonsense, and all that waited in it was skipped.
        shm_damaged,
    }
}
