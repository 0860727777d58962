//! Swift (Kumar et al., SIGCOMM 2020): a window steered by delay against a target.
//!
//! Three things differ from the paper. The target stands on the lowest round trip seen, in place
//! of a configured base and hop count. The window's floor grows with the link, so that a peer that
//! is merely slow to acknowledge does not get us paced. And where selective repeat finds holes but
//! no queue, the window loses only half a packet for each, since congestion is not their cause.

use std::sync::Arc;
use std::time::Duration;

use super::{Ack, Algorithm, Departure, Feedback, Flight, LinkInfo, Loss, Permit, Sender};
use crate::Instant;
use crate::plugin::{Error, Parameters};

/// Flow scaling spans its whole range between these two windows, in packets.
const SCALED_WINDOWS: (f32, f32) = (0.1, 100.0);
/// This many timeouts in a row drop the window to its floor.
const TIMEOUTS_TO_RESET: u32 = 5;

/// `None` is a default that depends on the link.
#[derive(Clone, Copy, Debug)]
pub(super) struct Swift {
    delay: Option<Duration>,
    range: Option<Duration>,
    ai: Option<f64>,
    beta: f64,
    max_mdf: f64,
    initial_window: Option<f64>,
    min_window: Option<f64>,
}

impl Default for Swift {
    fn default() -> Self {
        Self {
            delay: None,
            range: None,
            ai: None,
            beta: 0.8,
            max_mdf: 0.5,
            initial_window: None,
            min_window: None,
        }
    }
}

pub(super) fn build(parameters: &mut Parameters<'_>) -> Result<Arc<dyn Algorithm>, Error> {
    let usual = Swift::default();
    Ok(Arc::new(Swift {
        delay: parameters.optional_duration("delay")?,
        range: parameters.optional_duration("range")?,
        ai: parameters.optional_number("ai", 0.001..=1024.0)?,
        beta: parameters.number("beta", usual.beta, 0.0..=1.0)?,
        max_mdf: parameters.number("max_mdf", usual.max_mdf, 0.0..=0.99)?,
        initial_window: parameters.optional_number("initial_window", 0.001..=65536.0)?,
        min_window: parameters.optional_number("min_window", 0.001..=65536.0)?,
    }))
}

impl Algorithm for Swift {
    fn name(&self) -> &'static str {
        "swift"
    }

    fn sender(&self, link: &LinkInfo) -> Box<dyn Sender> {
        let mut sender = SwiftSender {
            delay: self.delay.unwrap_or(2 * link.rtt).as_secs_f32(),
            range: self.range.unwrap_or(5 * link.rtt).as_secs_f32(),
            ai: self.ai.unwrap_or((link.bdp() / 64.0).max(1.0)) as f32,
            beta: self.beta as f32,
            max_mdf: self.max_mdf as f32,
            initial_window: self.initial_window.unwrap_or(link.bdp()) as f32,
            min_window: self.min_window.unwrap_or((link.bdp() / 48.0).min(4.0)) as f32,
            max_window: link.max_window as f32,
            window: 0.0,
            packets: 0,
            rtt: 0.0,
            queueing: 0.0,
            calm_until: Instant::ZERO,
            last_send: Instant::ZERO,
            timeouts: 0,
        };
        sender.set_window(sender.initial_window);
        Box::new(sender)
    }
}

/// Times are in seconds, and windows in packets.
#[derive(Debug)]
struct SwiftSender {
    /// Queueing delay to tolerate. More buys throughput, at the cost of latency.
    delay: f32,
    /// The extra delay that the smallest windows tolerate, so that they catch up.
    range: f32,
    /// Packets added per round trip below the target.
    ai: f32,
    /// How strongly the window follows the excess delay.
    beta: f32,
    /// The largest share of the window that one round trip may take away.
    max_mdf: f32,
    initial_window: f32,
    /// Below one packet, a window turns into pacing.
    min_window: f32,
    max_window: f32,
    window: f32,
    /// The same in whole packets, since it is read several times for each.
    packets: u32,
    rtt: f32,
    /// The part of `rtt` that is above the lowest.
    queueing: f32,
    /// One decrease shows its effect only after a round trip.
    calm_until: Instant,
    last_send: Instant,
    timeouts: u32,
}

impl SwiftSender {
    fn set_window(&mut self, window: f32) {
        self.window = window.max(self.min_window).min(self.max_window);
        self.packets = self.window as u32;
    }

    /// The queueing to aim for. It is higher for small windows, as 1 / sqrt(window).
    fn target(&self) -> f32 {
        let scale = |window: f32| window.sqrt().recip();
        let (most, least) = (scale(SCALED_WINDOWS.0), scale(SCALED_WINDOWS.1));
        self.delay + self.range * ((scale(self.window) - least) / (most - least)).clamp(0.0, 1.0)
    }

    /// Takes away `share` of the window, at most once per round trip.
    fn decrease(&mut self, now: Instant, share: f32) {
        if now >= self.calm_until {
            self.calm_until = now + Duration::from_secs_f32(self.rtt);
            self.set_window(self.window * (1.0 - share.min(self.max_mdf)));
        }
    }
}

impl Sender for SwiftSender {
    fn window(&self) -> u32 {
        self.packets
    }

    fn permit(&mut self, now: Instant, _: Flight) -> Permit {
        if self.window >= 1.0 {
            return Permit::Now;
        }
        match self.last_send + Duration::from_secs_f32(self.rtt / self.window) {
            due if due > now => Permit::At(due),
            _ => Permit::Now,
        }
    }

    fn on_send(&mut self, now: Instant, _: &Departure) -> Feedback {
        self.last_send = now;
        Feedback::default()
    }

    fn on_ack(&mut self, now: Instant, ack: &Ack) {
        self.timeouts = 0;
        if let Some(rtt) = ack.rtt {
            self.rtt = rtt.as_secs_f32();
            self.queueing = rtt.saturating_sub(ack.min_rtt).as_secs_f32();
        }
        let excess = self.queueing - self.target();
        if excess > 0.0 {
            // One sample justifies one decrease, however many ACKs follow without a new one.
            if ack.rtt.is_some() {
                self.decrease(now, self.beta * excess / self.rtt);
            }
        } else if 2.0 * ack.flight.packets as f32 >= self.window
            || self.window < self.initial_window
        {
            // A window that goes mostly unused has not been shown to be safe. But it does get back
            // what a new connection has, or every stall of the peer would shrink it for good.
            let round_trips = (ack.packets as f32 / self.window).min(1.0);
            self.set_window(self.window + self.ai * self.window.min(1.0) * round_trips);
        }
    }

    fn on_holes(&mut self, now: Instant, loss: Loss, lost: Flight) {
        if loss == Loss::Gap && 4.0 * self.queueing < self.delay {
            self.set_window(
                self.window - (lost.packets as f32).min(self.window * self.max_mdf) / 2.0,
            );
        } else {
            self.on_loss(now, loss);
        }
    }

    fn on_loss(&mut self, now: Instant, loss: Loss) {
        self.timeouts = if loss == Loss::Timeout { self.timeouts.saturating_add(1) } else { 0 };
        if self.timeouts >= TIMEOUTS_TO_RESET {
            self.set_window(0.0);
        } else {
            self.decrease(now, 1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::congestion::Registry;

    fn sender(parameters: &str) -> Box<dyn Sender> {
        let algorithm =
            Registry::default().build(&format!("swift:delay=90us,range=0us,{parameters}"));
        algorithm.unwrap().sender(&LinkInfo::new(1024, 512))
    }

    fn at(micros: u64) -> Instant {
        Instant::ZERO + Duration::from_micros(micros)
    }

    /// With the lowest round trip at 10 us, the target is 100 us.
    fn ack(packets: u32, rtt_micros: u64) -> Ack {
        Ack {
            packets,
            flight: Flight { packets, bytes: 0 },
            rtt: Some(Duration::from_micros(rtt_micros)),
            min_rtt: Duration::from_micros(10),
            ..Ack::default()
        }
    }

    #[test]
    fn a_used_window_grows_by_ai_per_round_trip_and_an_unused_one_stays() {
        let mut swift = sender("initial_window=100,ai=2");
        swift.on_ack(at(0), &ack(100, 99));
        assert_eq!(swift.window(), 102);
        (0..1000).for_each(|_| swift.on_ack(at(0), &ack(1, 10)));
        assert_eq!(swift.window(), 102);
    }

    #[test]
    fn an_unused_window_recovers_from_a_stall_up_to_the_initial_one() {
        let mut swift = sender("initial_window=64");
        swift.on_ack(at(0), &ack(1, 10_000));
        assert_eq!(swift.window(), 32);
        (0..1000).for_each(|_| swift.on_ack(at(20_000), &ack(8, 10)));
        assert_eq!(swift.window(), 64);
    }

    #[test]
    fn excess_delay_cuts_in_proportion_once_per_round_trip() {
        let mut swift = sender("initial_window=101");
        swift.on_ack(at(1000), &ack(1, 200));
        assert_eq!(swift.window(), 60, "1 - 0.8 x (200 - 100) / 200");
        swift.on_ack(at(1199), &ack(1, 200));
        assert_eq!(swift.window(), 60);
        swift.on_ack(at(20_000), &ack(1, 10_000));
        assert_eq!(swift.window(), 30, "never more than max_mdf");
    }

    #[test]
    fn loss_halves_the_window_and_repeated_timeouts_empty_it() {
        let mut swift = sender("initial_window=512");
        swift.on_loss(at(0), Loss::Gap);
        assert_eq!(swift.window(), 256);
        (1..=4).for_each(|second| swift.on_loss(at(second * 1_000_000), Loss::Timeout));
        assert_eq!(swift.window(), 16);
        swift.on_loss(at(5_000_000), Loss::Timeout);
        assert_eq!(swift.window(), 4);
    }

    #[test]
    fn a_window_under_one_packet_paces() {
        let mut swift = sender("initial_window=0.5,min_window=0.25");
        swift.on_ack(at(0), &ack(1, 1000));
        assert!(matches!(swift.permit(at(3999), Flight::default()), Permit::At(_)));
        assert_eq!(swift.permit(at(4001), Flight::default()), Permit::Now);
    }
}
