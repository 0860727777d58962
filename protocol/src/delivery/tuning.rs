//! What a device takes its network to be.

use std::time::Duration;

use crate::congestion::{self, LinkInfo};

/// How finely a link can spread packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spread {
    /// See [`LinkInfo::chunk`].
    pub chunk: u16,
    /// See [`LinkInfo::paths`].
    pub paths: u16,
}

/// Each packet by itself, over every path.
impl Default for Spread {
    fn default() -> Self {
        Self { chunk: 1, paths: 256 }
    }
}

/// What all connections of a device have in common.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuning {
    /// Whether to offer and to take the extension between anyrdma ends. It is off by default.
    pub extension: bool,
    /// See [`LinkInfo::rate`].
    pub rate: Option<u64>,
    /// See [`LinkInfo::rtt`].
    pub rtt: Duration,
    /// See [`LinkInfo::host_delay`].
    pub host_delay: Duration,
    /// For a simulator whose payloads are all zeros: early packets are then kept without them.
    pub skips_payloads: bool,
    /// Whether connections keep [meters](crate::meter). A device's `start_metering` sets it.
    pub(crate) meters: bool,
    /// Where the receiver halves that peers ask for are found.
    pub algorithms: congestion::Registry,
}

impl Default for Tuning {
    fn default() -> Self {
        let LinkInfo { rate, rtt, host_delay, .. } = LinkInfo::new(0, 0);
        Self {
            extension: false,
            meters: false,
            skips_payloads: false,
            rate,
            rtt,
            host_delay,
            algorithms: congestion::Registry::default(),
        }
    }
}

impl Tuning {
    /// What a connection with these sizes knows of its link.
    pub fn link(&self, mtu: u32, max_window: u32, Spread { chunk, paths }: Spread) -> LinkInfo {
        let Self { rate, rtt, host_delay, .. } = *self;
        LinkInfo {
            rate,
            rtt,
            host_delay,
            chunk: chunk.max(1).into(),
            paths: paths.clamp(1, 256),
            ..LinkInfo::new(mtu, max_window)
        }
    }
}
