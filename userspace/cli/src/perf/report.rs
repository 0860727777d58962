//! The results of a run, as a table row or as JSON.

use std::collections::BTreeMap;
use std::fmt;

use anyrdma::{Counters, LinkKind, Mtu};
use serde::Serialize;

use super::Plan;
use super::histograms::Histograms;

/// What carried the run.
#[derive(Debug, Serialize)]
pub(crate) struct Transport {
    protocol: &'static str,
    link: &'static str,
    xdp_mode: Option<&'static str>,
    mtu: u32,
    #[serde(skip)]
    kind: LinkKind,
}

impl Transport {
    pub(super) fn new(protocol: &'static str, kind: LinkKind, mtu: Mtu) -> Self {
        let xdp_mode = if let LinkKind::Xdp(mode) = kind { Some(mode.name()) } else { None };
        Self { protocol, link: kind.name(), xdp_mode, mtu: mtu.bytes(), kind }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, path MTU {}", self.kind, self.mtu)
    }
}

/// What an endpoint has counted since `before`.
pub(super) fn counted(before: &Counters, after: &Counters) -> BTreeMap<&'static str, u64> {
    after
        .iter()
        .zip(before.iter())
        .map(|((name, after), (_, before))| (name, after - before))
        .collect()
}

/// The packets that either protocol has sent again.
pub(super) fn retransmits(counters: &BTreeMap<&'static str, u64>) -> u64 {
    counters["retransmits"] + counters["ub_retransmits"]
}

/// The client's results.
#[derive(Debug, Serialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    pub(super) plan: Plan,
    #[serde(flatten)]
    pub(super) transport: Transport,
    pub(super) messages: u64,
    pub(super) seconds: f64,
    pub(super) gbit_per_s: f64,
    pub(super) msg_per_s: f64,
    pub(super) rtt_us_p50: f64,
    pub(super) rtt_us_p99: f64,
    pub(super) retransmits: u64,
    pub(super) verified_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) stage_us: Option<Histograms>,
    pub(super) counters: BTreeMap<&'static str, u64>,
}

impl Report {
    pub(crate) const HEADING: &str = "operation       bytes   Gbit/s  messages/s  RTT p50 us  RTT p99 us  resent  verified bytes";
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            plan: Plan { operation, size, latency, ub, .. },
            gbit_per_s,
            msg_per_s,
            rtt_us_p50,
            rtt_us_p99,
            retransmits,
            verified_bytes,
            ..
        } = self;
        let protocol = if ub.is_some() { "ub " } else { "" };
        let name = format!(
            "{protocol}{operation}{}",
            if *latency && !operation.is_access() { " --lat" } else { "" }
        );
        // A long size may run into the space that a short name leaves.
        let size = format!("{size:>width$}", width = 21 - name.len());
        write!(
            f,
            "{name}{size}{gbit_per_s:>9.3}{msg_per_s:>12.0}{rtt_us_p50:>12.1}{rtt_us_p99:>12.1}{retransmits:>8}{verified_bytes:>16}"
        )
    }
}

/// The server's results.
#[derive(Debug, Serialize)]
pub(crate) struct Summary {
    #[serde(flatten)]
    pub(super) plan: Plan,
    #[serde(flatten)]
    pub(super) transport: Transport,
    pub(super) messages: u64,
    pub(super) retransmits: u64,
    pub(super) verified_bytes: u64,
    pub(super) counters: BTreeMap<&'static str, u64>,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { plan: Plan { operation, size, .. }, messages, transport, .. } = self;
        write!(f, "served {messages} x {operation} of {size} bytes: {transport}")
    }
}
