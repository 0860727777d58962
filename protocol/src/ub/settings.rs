//! What is chosen for a device and for a jetty, and the limits of both.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{JfcId, JfrId};
use crate::congestion::Algorithm;
use crate::delivery::Tuning;
use crate::memory::DomainId;
use crate::multipath::Policy;
use crate::wire::roce::Mtu;

/// The limits of one device.
pub mod limits {
    /// Jetties and groups together. Also completion queues, receive queues, and segments.
    pub const OBJECTS: u32 = 1 << 19;
    /// Peers with an import or a channel.
    pub const PEERS: u32 = 1 << 16;
    /// Channels.
    pub const CHANNELS: u32 = 1 << 15;
    /// Channels that a peer has asked for, and not used yet.
    pub const HALF_OPEN: u32 = 1024;
    /// Channels in a group.
    pub const GROUP_CHANNELS: u32 = 16;
    /// Jetties in a group.
    pub const GROUP_JETTIES: u32 = 32;
    /// Requests in one send or receive queue.
    pub const QUEUE_DEPTH: u32 = 1 << 16;
    /// Entries in one completion queue.
    pub const COMPLETIONS: u32 = 1 << 22;
    /// Slices in one request.
    pub const SLICES: u32 = 4;
    /// Bytes in one inline request.
    pub const INLINE: u32 = 64;
    /// Bytes in one request.
    pub const MESSAGE: u32 = 1 << 31;
    /// Bytes in one load or store.
    pub const ACCESS: u32 = 1024;
    /// Loads and stores at once.
    pub const ACCESSES: u32 = 1 << 14;
    /// Bytes in one transaction of a Write or Read.
    pub const TRANSACTION: u32 = 64 << 10;
    /// Transactions under way on one channel in one direction, and from a jetty's oldest on.
    pub const TRANSACTIONS: u32 = 1024;
    /// Packets that a channel takes from its first missing one on.
    pub const WINDOW: u32 = 1024;
    /// Packets that all channels together keep track of beyond their holes, past 32 each.
    pub const EARLY_PACKETS: u32 = 8192;
}

/// How a channel's sender recovers from loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Retransmission {
    /// It resends the holes that TPSACKs show.
    #[default]
    Selective,
    /// It resends everything from the first hole on.
    GoBackN,
}

/// How a device's channels behave.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The largest payload of a packet, from 1024. A channel uses the smaller of its two ends'.
    pub mtu: Mtu,
    /// The congestion algorithm of each channel.
    pub congestion: Arc<dyn Algorithm>,
    /// The path policy of each channel.
    pub paths: Arc<dyn Policy>,
    /// Channels per peer: 1 by default. Each has its own source port and window.
    pub channels: u8,
    /// For what this end sends.
    pub retransmission: Retransmission,
    /// The first wait for an acknowledgement: 16 ms by default. It doubles with each retry.
    pub timeout: Duration,
    /// Retries without progress before a channel is given up: 7 by default, and at most 16.
    pub retries: u8,
    /// A channel that has been silent for this long takes no new work: 30 s by default. It is
    /// released once no retry of the peer's can still be on its way.
    pub idle: Duration,
    /// What it takes its network to be.
    pub tuning: Tuning,
}

impl Settings {
    /// The default [`timeout`](Self::timeout).
    pub const USUAL_TIMEOUT: Duration = Duration::from_millis(16);

    /// The defaults.
    pub fn new(mtu: Mtu, congestion: Arc<dyn Algorithm>, paths: Arc<dyn Policy>) -> Self {
        Self {
            mtu,
            congestion,
            paths,
            channels: 1,
            retransmission: Retransmission::default(),
            timeout: Self::USUAL_TIMEOUT,
            retries: 7,
            idle: Duration::from_secs(30),
            tuning: Tuning::default(),
        }
    }

    /// How long all retries take.
    pub fn patience(&self) -> Duration {
        self.timeout.saturating_mul((2 << self.retries.min(16)) - 1)
    }
}

/// A jetty's service mode: who enforces execution order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mode {
    /// Reliable, ordered by the initiator, which holds a strong request back for a round trip. The
    /// jetty reaches any peer.
    #[default]
    Roi,
    /// Reliable, ordered by the target, so a strong request leaves at once. The jetty is bound to
    /// one other.
    Rot,
    /// Like `Rot`, but on one channel, whose own acknowledgements report success.
    Rol,
    /// Unreliable and unordered: Sends of up to one packet, to any peer.
    Uno,
}

impl Mode {
    /// All four.
    pub const ALL: [Self; 4] = [Self::Roi, Self::Rot, Self::Rol, Self::Uno];

    /// Whether its jetties come in bound pairs.
    pub fn is_bound(self) -> bool {
        matches!(self, Self::Rot | Self::Rol)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// What is fixed when a jetty is created.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct JettySpec {
    /// Its service mode.
    pub mode: Mode,
    /// Whose regions its requests may name.
    pub domain: DomainId,
    /// Where its requests complete.
    pub jfc: JfcId,
    /// Where it finds receive buffers, if it takes messages.
    pub jfr: Option<JfrId>,
    /// Requests that may be posted, counted from the oldest unfinished one.
    pub depth: u32,
    /// Retries of a request that finds no receive posted. `None` is no limit.
    pub rnr_retries: Option<u8>,
    /// Whether a failure suspends it. A bound jetty always does so.
    pub suspends: bool,
}

impl JettySpec {
    /// An ROI jetty that takes no messages, retries for ever, and carries on after a failure.
    pub fn new(domain: DomainId, jfc: JfcId, depth: u32) -> Self {
        Self { mode: Mode::Roi, domain, jfc, jfr: None, depth, rnr_retries: None, suspends: false }
    }
}

/// How a jetty group chooses the member that takes a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupPolicy {
    /// By the sender's hint, so that equal hints reach the same member.
    Hint,
    /// In turn, skipping those with no receive posted.
    RoundRobin,
    /// The one with the most receives posted.
    Depth,
}
