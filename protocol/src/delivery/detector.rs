//! Loss detection by time, after RACK (RFC 8985).
//!
//! A packet is lost once one that left more than a *tolerance* later has arrived. That compares
//! only times of sending, so a stall of either host makes nothing look lost. Where no later packet
//! comes, a probe takes its place. A probe has no payload, so one sent in vain costs little.

use std::time::Duration;

use crate::Instant;
use crate::congestion::{LinkInfo, Loss};

/// After this many probes in a row without an answer, it waits to be prodded.
const MAX_PROBES: u8 = 8;

/// Up to four seconds. A quiet connection should be small.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Nanos(u32);

impl From<Duration> for Nanos {
    #[inline]
    fn from(time: Duration) -> Self {
        Self(time.as_nanos().try_into().unwrap_or(u32::MAX))
    }
}

impl Nanos {
    #[inline]
    fn times(self, factor: u64) -> Duration {
        Duration::from_nanos(u64::from(self.0) * factor)
    }
}

#[derive(Debug)]
pub(super) struct Detector {
    /// Zero before the first sample.
    min_rtt: Nanos,
    mean_rtt: Nanos,
    rtt_deviation: Nanos,
    host_delay: Nanos,
    /// The tolerance before any reordering has been seen.
    floor: Nanos,
    /// By how much packets have lately been overtaken.
    lateness: Nanos,
    /// The latest departure among the packets that have arrived.
    frontier: Instant,
    /// The latest departure, probe or progress.
    last_activity: Instant,
    probed_at: Instant,
    probe: u8,
    unanswered_probes: u8,
    /// Whether the latest loss was our own finding, and no timeout.
    is_answerable: bool,
    /// As the receiver last counted them.
    duplicates: u8,
}

impl Detector {
    pub(super) fn new(link: &LinkInfo) -> Self {
        Self {
            min_rtt: Nanos(0),
            mean_rtt: link.rtt.into(),
            rtt_deviation: (link.rtt / 4).into(),
            host_delay: link.host_delay.into(),
            floor: Nanos(0),
            lateness: Nanos(0),
            frontier: Instant::ZERO,
            last_activity: Instant::ZERO,
            probed_at: Instant::ZERO,
            probe: 0,
            unanswered_probes: 0,
            is_answerable: false,
            duplicates: 0,
        }
    }

    pub(super) fn tolerate(&mut self, lateness: Duration) {
        self.floor = lateness.into();
    }

    #[inline]
    pub(super) fn min_rtt(&self) -> Duration {
        self.min_rtt.times(1)
    }

    #[inline]
    pub(super) fn mean_rtt(&self) -> Duration {
        self.mean_rtt.times(1)
    }

    /// Where there are several paths, one may have all the queue that they have on average, and another none.
    #[inline]
    pub(super) fn tolerance(&self) -> Duration {
        Duration::from_nanos(self.tolerance_nanos())
    }

    #[inline]
    fn tolerance_nanos(&self) -> u64 {
        let queueing =
            if self.floor.0 > 0 { self.mean_rtt.0.saturating_sub(self.min_rtt.0) } else { 0 };
        u64::from(self.floor.0.max(queueing)).max(2 * u64::from(self.lateness.0))
    }

    /// With TCP's gains (RFC 6298).
    #[inline]
    pub(super) fn on_rtt(&mut self, rtt: Duration) {
        let sample = Nanos::from(rtt).0.max(1);
        let blend = |mean: Nanos, sample: u32, weight: u32| {
            Nanos(mean.0 - mean.0 / weight + sample / weight)
        };
        self.min_rtt = Nanos(if self.min_rtt.0 == 0 { sample } else { self.min_rtt.0.min(sample) });
        // A host that was stopped says nothing about the next round trip.
        let sample = sample.min(Nanos::from(4 * self.mean_rtt() + self.host_delay.times(1)).0);
        self.rtt_deviation = blend(self.rtt_deviation, self.mean_rtt.0.abs_diff(sample), 4);
        self.mean_rtt = blend(self.mean_rtt, sample, 8);
    }

    /// A report has news of packets that left from `earliest` to `latest`.
    #[inline]
    pub(super) fn on_arrivals(&mut self, earliest: Instant, latest: Instant) {
        self.lateness = self.lateness.max((self.frontier - earliest).into());
        self.frontier = self.frontier.max(latest);
    }

    /// A packet that comes twice was resent too soon.
    #[inline]
    pub(super) fn on_duplicates(&mut self, count: u8) {
        if count.wrapping_sub(self.duplicates).cast_signed() > 0 {
            let wider = self.tolerance().clamp(self.mean_rtt() / 4, 4 * self.mean_rtt());
            self.duplicates = count;
            if self.is_answerable {
                self.lateness = self.lateness.max(wider.into());
            }
        }
    }

    /// Patience is costly while there is real loss, so it must be earned again.
    pub(super) fn on_loss(&mut self, loss: Loss) {
        self.is_answerable = loss == Loss::Gap;
        self.lateness.0 -= self.lateness.0.div_ceil(16);
    }

    /// A packet has left, or there is progress.
    #[inline]
    pub(super) fn on_activity(&mut self, now: Instant) {
        self.last_activity = now;
    }

    /// The peer is there. Returns when our latest probe left, if this is the first answer to that.
    #[inline]
    pub(super) fn on_answer(&mut self, probe: Option<u8>) -> Option<Instant> {
        self.unanswered_probes = 0;
        let is_first = probe == Some(self.probe) && self.probed_at != Instant::ZERO;
        is_first.then(|| std::mem::take(&mut self.probed_at))
    }

    #[inline]
    pub(super) fn next_probe(&self) -> Option<Instant> {
        let wait = u64::from(self.mean_rtt.0)
            + 4 * u64::from(self.rtt_deviation.0)
            + self.tolerance_nanos()
            + u64::from(self.host_delay.0);
        (self.unanswered_probes < MAX_PROBES)
            .then(|| self.last_activity.after_nanos(wait << self.unanswered_probes))
    }

    /// Returns the probe's number, and whether the one before it went unanswered.
    pub(super) fn on_probe(&mut self, now: Instant) -> (u8, bool) {
        (self.probe, self.probed_at, self.last_activity) = (self.probe.wrapping_add(1), now, now);
        self.unanswered_probes = (self.unanswered_probes + 1).min(MAX_PROBES);
        (self.probe, self.unanswered_probes > 1)
    }
}
