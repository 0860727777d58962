//! One endpoint at one moment.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// An endpoint's counters, and those of its busiest connections.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    /// Tells it from every other, earlier ones included.
    pub id: String,
    /// Its process.
    pub pid: u32,
    /// That process's name.
    pub program: String,
    /// Its number among the endpoints that share a UDP port or a memory.
    pub slot: u8,
    /// The first, if it has rails.
    pub interface: String,
    /// Its first address.
    pub address: Option<IpAddr>,
    /// The link to other hosts: `xdp`, `udp` or `shm`.
    pub link: String,
    /// Since it was opened.
    pub seconds: f64,
    /// All of [`Counters`](crate::Counters), by name.
    pub counters: BTreeMap<String, u64>,
    /// How many queue pairs and channels it has.
    pub connection_count: usize,
    /// Those with the most packets, first: up to 1,024 for each protocol, 16 of them with their paths.
    pub connections: Vec<Connection>,
}

/// A queue pair or a Unified Bus channel.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Connection {
    /// `roce` or `ub`.
    pub protocol: String,
    /// Its number here.
    pub number: u32,
    /// UD has none.
    pub peer: Option<IpAddr>,
    /// Its number there.
    pub peer_number: Option<u32>,
    /// The link that really carries it.
    pub link: Option<String>,
    /// The congestion window, in packets.
    pub window: Option<u32>,
    /// The smoothed round trip.
    pub rtt_us: Option<f64>,
    /// Its share of the endpoint's counters, without those at zero.
    pub counters: BTreeMap<String, u64>,
    /// The paths that it has sent data on.
    pub paths: Vec<Path>,
}

/// What a connection has sent from one source port. A READ counts with the responses that it asks for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Path {
    /// What switches choose the route by.
    pub source_port: u16,
    /// Data packets, resent ones included.
    pub packets: u64,
    /// Their payload.
    pub bytes: u64,
    /// Packets that were given up as lost here, and so resent on any path.
    pub lost: u64,
    /// Packets that the peer has reported as ECN-marked.
    pub marked: u64,
    /// The latest round trip that was timed.
    pub rtt_us: Option<f64>,
}
