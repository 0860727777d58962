//! What a fabric is made of.

use std::time::Duration;

use anyrdma_protocol::congestion::LinkInfo;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Shape {
    LeafSpine,
    #[default]
    FatTree,
}

/// An amount of queue.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Depth {
    Bytes(u64),
    /// In bandwidth-delay products.
    Bdps(f64),
}

impl Default for Depth {
    fn default() -> Self {
        Self::Bytes(0)
    }
}

impl Depth {
    pub(crate) fn bytes(self, link: &LinkInfo) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Bdps(count) => (count * link.bdp() * link.packet_bytes()) as u64,
        }
    }
}

/// The fields are named like their keys, which docs/lab.md explains.
#[derive(Clone, Debug, Default)]
pub(crate) struct Spec {
    pub(crate) topology: Shape,
    pub(crate) hosts: u32,
    pub(crate) hosts_per_leaf: u32,
    pub(crate) spines: Option<u32>,
    pub(crate) oversubscription: u32,
    pub(crate) rate: u64,
    pub(crate) delay: Duration,
    pub(crate) buffer: Depth,
    pub(crate) ecn: bool,
    pub(crate) ecn_min: Depth,
    pub(crate) ecn_max: Depth,
    pub(crate) ecn_probability: f64,
    pub(crate) trimming: bool,
    pub(crate) pfc: bool,
    pub(crate) priority: Option<bool>,
    pub(crate) flow_rate: Option<u64>,
    pub(crate) loss: f64,
    pub(crate) corruption: f64,
    pub(crate) reordering: f64,
    pub(crate) reorder_delay: Duration,
    pub(crate) slow_links: u32,
    pub(crate) slow_rate: Option<u64>,
    pub(crate) slow_host: Option<u32>,
    pub(crate) lossy_links: u32,
    pub(crate) link_loss: f64,
    pub(crate) narrow_links: u32,
    pub(crate) link_mtu: u32,
    pub(crate) stalled_host: Option<u32>,
    pub(crate) stall_after: u32,
    pub(crate) stall_for: Duration,
    pub(crate) failed_links: u32,
    pub(crate) fail_at: Duration,
    pub(crate) repair_at: Option<Duration>,
    pub(crate) flap_every: Option<Duration>,
}

impl Spec {
    /// The round trip of a full packet and its acknowledgement over `hops` idle links.
    pub(crate) fn rtt(&self, hops: u32, mtu: u32) -> Duration {
        let bits = f64::from(8 * (mtu + 2 * LinkInfo::OVERHEAD));
        hops * (2 * self.delay + Duration::from_secs_f64(bits / self.rate as f64))
    }
}
