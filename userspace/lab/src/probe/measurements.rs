//! What was measured, with nothing concluded.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// Small round trips before each transfer. They also get the connection's set-up out of the way.
const PINGS: u32 = 4;

/// All windows of a probe, in their order.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Measurements {
    /// The time that windows count from, in UTC by rank 0's clock. A simulation has none.
    pub started: Option<String>,
    /// For the order of the pairs.
    pub seed: u32,
    /// By rank.
    pub hosts: Vec<Host>,
    /// No two overlap.
    pub windows: Vec<Window>,
}

/// One of those that were listed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Host {
    /// As in the list.
    pub address: IpAddr,
    /// Its endpoint's.
    pub link: String,
    /// Its path MTU.
    pub mtu: u32,
    /// How many interfaces it uses.
    pub rails: u8,
    /// Why some or all of its measurements are missing.
    pub gap: Option<String>,
}

/// What a window is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// Finds how many bytes fill a window.
    Calibration,
    /// A round of disjoint pairs, in both directions.
    Matrix,
    /// One direction of one of the worst pairs, alone.
    Retest,
    /// A round again, which had one of those.
    Replay,
    /// The worst pair, from one source port.
    Ports,
    /// The worst and the best of those ports again, for longer.
    PortsAgain,
    /// That pair, with one size of message.
    Sizes,
    /// A round on one rail.
    Rails,
    /// Several hosts to one, and a pair that has no part in that.
    Incast,
}

/// Transfers that ran at once.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Window {
    /// What it was for.
    pub phase: Phase,
    /// In seconds.
    pub start: f64,
    /// The same.
    pub end: f64,
    /// Without those of a host that had gone.
    pub transfers: Vec<Measured>,
    /// By rank, for the hosts that had a part in it.
    pub hosts: BTreeMap<u32, Activity>,
}

/// WRITEs on a new connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Transfer {
    /// The sender's rank.
    pub from: u32,
    /// The receiver's.
    pub to: u32,
    /// Of each message.
    pub bytes: u32,
    /// The messages.
    pub count: u32,
    /// How many are unfinished at once.
    pub depth: u32,
    /// The only path that it takes. Otherwise the endpoint's policy chooses.
    pub path: Option<u8>,
}

/// What its sender saw of a transfer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sample {
    /// The mean round trip of the small messages before it, if all came through.
    pub ping_us: Option<f64>,
    /// The messages that have finished.
    pub done: u32,
    /// Until the last of all, or until it was given up.
    pub seconds: f64,
    /// Data packets, resent ones included.
    pub packets: u64,
    /// Those given up as lost.
    pub lost: u64,
    /// Those reported as ECN-marked.
    pub marked: u64,
    /// The smoothed round trip at its end.
    pub rtt_us: Option<f64>,
    /// If it had only one.
    pub source_port: Option<u16>,
}

/// A transfer, and how it went.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Measured {
    #[serde(flatten)]
    pub transfer: Transfer,
    #[serde(flatten)]
    pub sample: Sample,
}

/// What a host did in one window.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Activity {
    /// By how much its counters have moved, if at all.
    pub counters: BTreeMap<String, u64>,
    /// The share of the time for which its busiest thread ran or waited for a core.
    pub busy: Option<f64>,
}

impl Host {
    pub(crate) fn absent(address: IpAddr, why: String) -> Self {
        Self { address, link: String::new(), mtu: 0, rails: 0, gap: Some(why) }
    }
}

impl Transfer {
    pub(crate) fn policy(&self) -> Option<String> {
        self.path.map(|path| format!("single:path={path}"))
    }

    pub(crate) fn pings(&self) -> Self {
        Self { bytes: 8, count: PINGS, depth: 1, ..*self }
    }

    /// What is left to do once so many `pings` have finished: nothing, unless all have.
    pub(crate) fn after(&self, pings: u32) -> Self {
        Self { count: if pings == PINGS { self.count } else { 0 }, ..*self }
    }

    pub(super) fn ends(&self) -> (u32, u32) {
        (self.from, self.to)
    }
}

impl Sample {
    /// From the messages finished and the seconds taken, by the pings and by the transfer.
    pub(crate) fn new(pings: (u32, f64), (done, seconds): (u32, f64)) -> Self {
        let ping_us = (pings.0 == PINGS).then(|| pings.1 * 1e6 / f64::from(PINGS));
        Self { ping_us, done, seconds, ..Self::default() }
    }

    pub(crate) fn add_path(&mut self, source_port: u16, [packets, lost, marked]: [u64; 3]) {
        self.source_port = (self.packets == 0).then_some(source_port);
        self.packets += packets;
        self.lost += lost;
        self.marked += marked;
    }
}

impl Measured {
    /// In bits of payload per second.
    pub fn rate(&self) -> f64 {
        let bits = 8.0 * f64::from(self.transfer.bytes) * f64::from(self.sample.done);
        if self.sample.seconds > 0.0 { bits / self.sample.seconds } else { 0.0 }
    }

    pub(super) fn loss(&self) -> f64 {
        self.sample.lost as f64 / self.sample.packets.max(1) as f64
    }

    /// Whether small messages got through, and none of its own.
    pub(super) fn is_blocked(&self) -> bool {
        self.sample.ping_us.is_some() && self.sample.done == 0
    }
}

impl Activity {
    pub(crate) fn between(
        before: impl Iterator<Item = (&'static str, u64)>,
        after: impl Iterator<Item = (&'static str, u64)>,
        busy: Option<f64>,
    ) -> Self {
        let moved = before.zip(after).filter(|(before, after)| after.1 > before.1);
        Self {
            counters: moved
                .map(|(before, after)| (after.0.to_owned(), after.1 - before.1))
                .collect(),
            busy,
        }
    }
}

impl Measurements {
    /// The transfers of one phase, each with its window.
    pub fn of(&self, phase: Phase) -> impl Iterator<Item = (&Window, &Measured)> + Clone {
        let windows = self.windows.iter().filter(move |window| window.phase == phase);
        windows.flat_map(|window| window.transfers.iter().map(move |measured| (window, measured)))
    }

    pub(super) fn only(&self, phase: Phase) -> impl Iterator<Item = &Measured> + Clone {
        self.of(phase).map(|(_, measured)| measured)
    }
}

/// The value below which `share` of them lie, or 0 if there is none.
pub(super) fn quantile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values
        .get((values.len().saturating_sub(1) as f64 * share).round() as usize)
        .copied()
        .unwrap_or(0.0)
}
