//! What a fabric is made of.

use std::time::Duration;

use anyrdma_protocol::congestion::LinkInfo;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    LeafSpine,
    FatTree,
}

/// An amount of queue.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Depth {
    Bytes(u64),
    /// In bandwidth-delay products.
    Bdps(f64),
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
#[derive(Clone, Debug)]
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
    pub(crate) slow_links: u32,
    pub(crate) slow_rate: Option<u64>,
    pub(crate) failed_links: u32,
    pub(crate) fail_at: Duration,
    pub(crate) repair_at: Option<Duration>,
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            topology: Shape::FatTree,
            hosts: 16,
            hosts_per_leaf: 8,
            spines: None,
            oversubscription: 1,
            rate: 100_000_000_000,
            delay: Duration::from_micros(1),
            buffer: Depth::Bdps(5.0),
            ecn: true,
            ecn_min: Depth::Bdps(0.2),
            ecn_max: Depth::Bdps(0.8),
            ecn_probability: 1.0,
            trimming: false,
            pfc: false,
            priority: None,
            flow_rate: None,
            loss: 0.0,
            slow_links: 0,
            slow_rate: None,
            failed_links: 0,
            fail_at: Duration::ZERO,
            repair_at: None,
        }
    }
}

impl Spec {
    /// The round trip of a full packet and its acknowledgement over `hops` idle links.
    pub(crate) fn rtt(&self, hops: u32, mtu: u32) -> Duration {
        let bits = f64::from(8 * (mtu + 2 * LinkInfo::OVERHEAD));
        hops * (2 * self.delay + Duration::from_secs_f64(bits / self.rate as f64))
    }
}
