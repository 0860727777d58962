//! What an algorithm's defaults scale with.

use std::time::Duration;

/// What is known of the link that a half works on.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LinkInfo {
    /// The payload of a full packet, in bytes.
    pub mtu: u32,
    /// The most packets that a connection keeps in flight, whatever its window says. On `shm`, five
    /// short RC requests count as one.
    pub max_window: u32,
    /// The link's speed in bits per second, where known.
    pub rate: Option<u64>,
    /// The round trip that the network is taken to have, with no queue in it.
    pub rtt: Duration,
    /// How much later still a busy host may answer.
    pub host_delay: Duration,
    /// The packets for which one decision on pacing, credit and path holds. Where that is one, equal
    /// short messages still make a chunk of as many as would fill a packet.
    pub chunk: u32,
    /// How many source ports there are, up to 256. Paths beyond that share them.
    pub paths: u16,
}

impl LinkInfo {
    /// Stands in for an unknown [`rate`](Self::rate).
    pub const USUAL_RATE: u64 = 10_000_000_000;
    /// What a packet takes on the wire besides its payload: RoCEv2's headers over IPv4, with
    /// Ethernet's preamble, checksum and gap.
    pub const OVERHEAD: u32 = 82;

    /// A link of unknown speed between software endpoints, which work in batches and so take long
    /// over a round trip. `max_window` is brought into the range from 1 to 65,536.
    pub fn new(mtu: u32, max_window: u32) -> Self {
        Self {
            mtu,
            max_window: max_window.clamp(1, 1 << 16),
            rate: None,
            rtt: Duration::from_micros(200),
            host_delay: Duration::from_millis(2),
            chunk: 1,
            paths: 256,
        }
    }

    /// The speed in bytes per second.
    pub fn bytes_per_second(&self) -> f64 {
        self.rate.unwrap_or(Self::USUAL_RATE).max(1) as f64 / 8.0
    }

    /// What a full packet takes on the wire.
    pub fn packet_bytes(&self) -> f64 {
        f64::from(self.mtu + Self::OVERHEAD)
    }

    /// The bandwidth-delay product: the full packets that keep the link busy. At least one.
    pub fn bdp(&self) -> f64 {
        (self.bytes_per_second() * self.rtt.as_secs_f64() / self.packet_bytes()).max(1.0)
    }
}
