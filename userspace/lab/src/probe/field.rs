//! What the probe asks of its hosts.

use std::time::Duration;

use super::{Activity, Host, Sample, Transfer};
use crate::Failure;

/// The most messages of one transfer that are unfinished at once, and the most bytes in each.
pub(crate) const MAX_DEPTH: u32 = 32;
pub(crate) const MAX_MESSAGE: u32 = 1 << 20;
/// The most transfers toward one host in a window.
pub(crate) const MAX_SENDERS: u32 = 8;

pub(crate) trait Field {
    /// Any of them may get a gap at any time.
    fn hosts(&self) -> &[Host];

    /// Connects afresh, pings, and then runs all transfers at once. Each stage ends after `patience`.
    fn run(&mut self, transfers: &[Transfer], patience: Duration) -> Result<Outcome, Failure>;
}

pub(crate) struct Outcome {
    /// When the transfers ran, in seconds since the probe began.
    pub(crate) start: f64,
    pub(crate) end: f64,
    /// By transfer, unless a host has gone.
    pub(crate) samples: Vec<Option<Sample>>,
    /// By host.
    pub(crate) activities: Vec<Activity>,
}
