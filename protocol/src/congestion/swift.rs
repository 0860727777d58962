//! Swift (Kumar et al., SIGCOMM 2020): a window steered by delay against a target.
//!
//! Two things differ from the paper, because our round trips come from ordinary ACKs. The target
//! stands on the lowest round trip seen, in place of a configured base and hop count. And the
//! window's floor is above one packet by default, so that a peer that is merely slow to
//! acknowledge does not get us paced.

use std::sync::Arc;
use std::time::Duration;

use super::{Ack, Algorithm, Departure, Feedback, Flight, LinkInfo, Loss, Permit, Sender};
use crate::Instant;
use crate::plugin::{Error, Parameters};

/// Flow scaling spans its whole range between these two windows, in packets.
const SCALED_WINDOWS: (f64, f64) = (0.1, 100.0);
/// This many timeouts in a row drop the window to its floor.
const TIMEOUTS_TO_RESET: u32 = 5;

#[derive(Clone, Copy, Debug)]
struct Swift {
    /// Queueing delay to tolerate, in seconds. More buys throughput, at the cost of latency.
    delay: f64,
    /// The extra delay that the smallest windows tolerate, in seconds, so that they catch up.
    range: f64,
    /// Packets added per round trip below the target.
    ai: f64,
    /// How strongly the window follows the excess delay.
    beta: f64,
    /// The largest share of the window that one round trip may take away.
    max_mdf: f64,
    initial_window: f64,
    /// Below one packet, a window turns into pacing.
    min_window: f64,
}

pub(super) fn build(parameters: &mut Parameters<'_>) -> Result<Arc<dyn Algorithm>, Error> {
    let micros = Duration::from_micros;
    Ok(Arc::new(Swift {
        delay: parameters.duration("delay", micros(400))?.as_secs_f64(),
        range: parameters.duration("range", micros(1000))?.as_secs_f64(),
        ai: parameters.number("ai", 1.0, 0.001..=1024.0)?,
        beta: parameters.number("beta", 0.8, 0.0..=1.0)?,
        max_mdf: parameters.number("max_mdf", 0.5, 0.0..=0.99)?,
        initial_window: parameters.number("initial_window", 64.0, 0.001..=65536.0)?,
        min_window: parameters.number("min_window", 4.0, 0.001..=65536.0)?,
    }))
}

impl Algorithm for Swift {
    fn name(&self) -> &'static str {
        "swift"
    }

    fn sender(&self, link: &LinkInfo) -> Box<dyn Sender> {
        let mut sender = SwiftSender {
            settings: *self,
            max_window: f64::from(link.max_window),
            window: 0.0,
            rtt: Duration::ZERO,
            last_decrease: None,
            last_send: Instant::ZERO,
            timeouts: 0,
        };
        sender.set_window(self.initial_window);
        Box::new(sender)
    }
}

#[derive(Debug)]
struct SwiftSender {
    settings: Swift,
    max_window: f64,
    window: f64,
    rtt: Duration,
    last_decrease: Option<Instant>,
    last_send: Instant,
    timeouts: u32,
}

impl SwiftSender {
    fn set_window(&mut self, window: f64) {
        self.window = window.max(self.settings.min_window).min(self.max_window);
    }

    /// The target delay in seconds. It is higher for small windows, as 1 / sqrt(window).
    fn target(&self, min_rtt: Duration) -> f64 {
        let scale = |window: f64| window.sqrt().recip();
        let (most, least) = (scale(SCALED_WINDOWS.0), scale(SCALED_WINDOWS.1));
        let share = ((scale(self.window) - least) / (most - least)).clamp(0.0, 1.0);
        min_rtt.as_secs_f64() + self.settings.delay + self.settings.range * share
    }

    /// Takes away `share` of the window, at most once per round trip.
    fn decrease(&mut self, now: Instant, share: f64) {
        if self.last_decrease.is_none_or(|last| now - last >= self.rtt) {
            self.last_decrease = Some(now);
            self.set_window(self.window * (1.0 - share.min(self.settings.max_mdf)));
        }
    }
}

impl Sender for SwiftSender {
    fn window(&self) -> u32 {
        self.window as u32
    }

    fn permit(&mut self, now: Instant, _: Flight) -> Permit {
        if self.window >= 1.0 {
            return Permit::Now;
        }
        match self.last_send + self.rtt.div_f64(self.window) {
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
        self.rtt = ack.rtt.unwrap_or(self.rtt);
        let (delay, target) = (self.rtt.as_secs_f64(), self.target(ack.min_rtt));
        if delay > target {
            // One sample justifies one decrease, however many ACKs follow without a new one.
            if ack.rtt.is_some() {
                self.decrease(now, self.settings.beta * (delay - target) / delay);
            }
        } else if 2.0 * f64::from(ack.flight.packets) >= self.window
            || self.window < self.settings.initial_window
        {
            // A window that goes mostly unused has not been shown to be safe. But it does get back
            // what a new connection has, or every stall of the peer would shrink it for good.
            let round_trips = (f64::from(ack.packets) / self.window).min(1.0);
            self.set_window(self.window + self.settings.ai * round_trips);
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
        assert_eq!(swift.permit(at(1), Flight::default()), Permit::At(at(4000)));
        assert_eq!(swift.permit(at(4000), Flight::default()), Permit::Now);
    }
}
