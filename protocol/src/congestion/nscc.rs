//! NSCC, Ultra Ethernet's sender-side control: one window for all paths, led by marks and delay.
//!
//! | | Delay under the target | Over it |
//! |---|---|---|
//! | No mark | Grow in proportion to the room | Grow by a fixed, fair step |
//! | Mark | Stay: another path will do | Shrink in proportion to the excess |
//!
//! Its published constants are for 100 Gbit/s and 12 us. Here they are shares of the link's own
//! bandwidth-delay product (BDP) and round trip.

use std::sync::Arc;
use std::time::Duration;

use super::{Ack, Algorithm, Flight, LinkInfo, Loss, Needs, Sender};
use crate::Instant;
use crate::plugin::{Error, Parameters};

/// The weight of a sample in the mean delay.
const GAIN: f64 = 0.0125;
/// A delay under this share of the round trip counts as none.
const EMPTY: f64 = 1.0 / 12.0;
/// What each acknowledged packet adds, once a whole window has met no queue.
const FAST_INCREASE: f64 = 0.25;
/// Added each round trip whatever happens, in BDPs, so that small windows catch up.
const ETA: f64 = 0.004;
/// Quick adapt starts at this many times the target delay, if under this share of the largest
/// window is getting through.
const QUICK_ADAPT: (f64, f64) = (4.0, 0.125);

/// `None` is a default that depends on the link.
#[derive(Clone, Copy, Debug)]
struct Nscc {
    target: Option<Duration>,
    max_window: Option<f64>,
    alpha: f64,
    fair: f64,
    gamma: f64,
}

pub(super) fn build(parameters: &mut Parameters<'_>) -> Result<Arc<dyn Algorithm>, Error> {
    Ok(Arc::new(Nscc {
        target: parameters.optional_duration("target")?,
        max_window: parameters.optional_number("max_window", 1.0..=65536.0)?,
        alpha: parameters.number("alpha", 0.11, 0.0..=10.0)?,
        fair: parameters.number("fair", 0.14, 0.0..=10.0)?,
        gamma: parameters.number("gamma", 0.8, 0.0..=1.0)?,
    }))
}

impl Algorithm for Nscc {
    fn name(&self) -> &'static str {
        "nscc"
    }

    fn needs(&self) -> Needs {
        Needs::ECN | Needs::FEEDBACK
    }

    fn sender(&self, link: &LinkInfo) -> Box<dyn Sender> {
        let max_window = self.max_window.unwrap_or(1.5 * link.bdp()).min(link.max_window.into());
        let rtt = link.rtt.max(Duration::from_nanos(1));
        Box::new(NsccSender {
            settings: *self,
            bdp: link.bdp(),
            rtt,
            target: self.target.map_or(0.75, |target| target.div_duration_f64(rtt)),
            max_window,
            window: max_window,
            mean_delay: 0.0,
            unqueued: 0.0,
            next_decrease: Instant::ZERO,
            period_end: None,
            delivered: 0.0,
            is_alarmed: false,
            ignored: 0,
            flight: 0,
        })
    }
}

/// Windows are in packets, and delays in round trips.
#[derive(Debug)]
struct NsccSender {
    settings: Nscc,
    bdp: f64,
    rtt: Duration,
    target: f64,
    max_window: f64,
    window: f64,
    mean_delay: f64,
    /// Packets in a row that have met no queue.
    unqueued: f64,
    next_decrease: Instant,
    /// Quick adapt looks at what a period has delivered, if something has alarmed it.
    period_end: Option<Instant>,
    delivered: f64,
    is_alarmed: bool,
    /// Packets that left before the last quick adapt, whose signals it has answered already.
    ignored: u32,
    flight: u32,
}

impl NsccSender {
    fn set_window(&mut self, window: f64) {
        self.window = window.min(self.max_window).max(1.0);
    }

    /// Returns whether the signals of these `packets` are to be ignored.
    fn quick_adapt(&mut self, now: Instant, packets: u32) -> bool {
        self.flight = self.flight.saturating_sub(packets);
        let is_ignored = self.ignored > 0;
        self.ignored = self.ignored.saturating_sub(packets);
        let next_end = now + self.rtt.mul_f64(1.0 + self.target);
        if now < *self.period_end.get_or_insert(next_end) {
            return is_ignored;
        }
        let adapts =
            self.is_alarmed && !is_ignored && self.delivered < QUICK_ADAPT.1 * self.max_window;
        if adapts {
            self.set_window(self.delivered);
            self.ignored = self.flight;
        } else {
            self.set_window(self.window + ETA * self.bdp);
        }
        (self.period_end, self.delivered, self.is_alarmed) = (Some(next_end), 0.0, false);
        is_ignored || adapts
    }
}

impl Sender for NsccSender {
    fn window(&self) -> u32 {
        self.window as u32
    }

    fn on_ack(&mut self, now: Instant, ack: &Ack) {
        let (Nscc { alpha, fair, gamma, .. }, packets) = (self.settings, f64::from(ack.packets));
        let sample = ack.rtt.map(|rtt| rtt.saturating_sub(ack.min_rtt).div_duration_f64(self.rtt));
        let delay = sample.unwrap_or(self.mean_delay);
        self.mean_delay += (GAIN * packets).min(1.0) * (delay - self.mean_delay);
        (self.delivered, self.flight) = (self.delivered + packets, ack.flight.packets);
        self.is_alarmed |= delay > QUICK_ADAPT.0 * self.target;
        if self.quick_adapt(now, ack.packets) {
            return;
        }
        let unmarked = f64::from(ack.packets.saturating_sub(ack.marked));
        self.unqueued =
            if ack.marked == 0 && delay < EMPTY { self.unqueued + packets } else { 0.0 };
        let per_round_trip =
            self.bdp * if delay < self.target { alpha * (self.target - delay) } else { fair };
        let fast = if self.unqueued > self.window { FAST_INCREASE } else { 0.0 };
        self.set_window(self.window + unmarked * fast.max(per_round_trip / self.window));
        let is_congested = ack.marked > 0 && delay >= self.target && self.mean_delay > self.target;
        if is_congested && now >= self.next_decrease {
            let excess = (self.mean_delay - self.target) / self.mean_delay;
            self.set_window(self.window * (1.0 - gamma * excess).max(0.5));
            self.next_decrease = now + self.rtt;
        }
    }

    fn on_holes(&mut self, now: Instant, loss: Loss, lost: Flight) {
        if loss == Loss::Trimmed {
            // The queue was full, which is about a round trip long.
            self.mean_delay += GAIN * (1.0 - self.mean_delay).max(0.0);
        }
        (self.is_alarmed, self.flight) = (true, self.flight.max(self.window()));
        if !self.quick_adapt(now, lost.packets) {
            self.set_window(self.window - f64::from(lost.packets));
        }
    }

    fn on_loss(&mut self, _: Instant, _: Loss) {
        self.set_window(self.window / 2.0);
    }
}
