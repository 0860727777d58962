//! C-AQM, Unified Bus's own: each packet asks for more window, and any switch may refuse.
//!
//! The specification fixes the signals (sections 5.3.5 and 6.6), and leaves the amounts and the
//! switch's rule open. Here a port grants, each period, a share of the room that it had in the last.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{
    Ack, Algorithm, Arrival, Departure, Feedback, Flight, FlowId, LinkInfo, Loss, Needs, Receiver,
    Sender, Switch,
};
use crate::Instant;
use crate::plugin::{Error, Parameters};

/// The bits of the CCI, above its eight of Hint.
const ENABLE: u16 = 1 << 10;
const CONGESTED: u16 = 1 << 9;
const INCREASE: u16 = 1 << 8;
/// The units of Hint in one packet of window.
const UNITS: f64 = 128.0;

/// Amounts are in packets. `None` is a default that depends on the link.
#[derive(Clone, Copy, Debug)]
struct Caqm {
    /// Asked for per round trip, after slow start.
    alpha: Option<f64>,
    /// Taken per veto.
    beta: f64,
    /// Round trips without a refusal, after which slow start resumes.
    theta: u32,
    initial_window: Option<f64>,
    /// The share of its room that a port grants per period.
    lambda: f64,
    /// The queue that a port aims for.
    queue: Option<f64>,
    period: Option<Duration>,
    /// How often a full port takes from one sender to give to others.
    shuffle: f64,
}

pub(super) fn build(parameters: &mut Parameters<'_>) -> Result<Arc<dyn Algorithm>, Error> {
    Ok(Arc::new(Caqm {
        alpha: parameters.optional_number("alpha", 0.001..=1024.0)?,
        beta: parameters.number("beta", 0.5, 0.001..=1.0)?,
        theta: parameters.number("theta", 10.0, 1.0..=10_000.0)? as u32,
        initial_window: parameters.optional_number("initial_window", 1.0..=65536.0)?,
        lambda: parameters.number("lambda", 0.5, 0.001..=1.0)?,
        queue: parameters.optional_number("queue", 0.0..=65536.0)?,
        period: parameters.optional_duration("period")?,
        shuffle: parameters.number("shuffle", 0.1, 0.0..=1.0)?,
    }))
}

impl Algorithm for Caqm {
    fn name(&self) -> &'static str {
        "caqm"
    }

    fn needs(&self) -> Needs {
        Needs::FEEDBACK | Needs::TAG
    }

    fn sender(&self, link: &LinkInfo) -> Box<dyn Sender> {
        let max_window = f64::from(link.max_window);
        Box::new(Asker {
            alpha: self.alpha.unwrap_or((link.bdp() / 64.0).max(1.0)),
            beta: self.beta,
            calm: link.rtt * self.theta,
            max_window,
            window: self.initial_window.unwrap_or(link.bdp() / 4.0).clamp(1.0, max_window),
            cautious_until: Instant::ZERO,
            unasked: 0.0,
        })
    }

    fn receiver(&self, _: &LinkInfo) -> Option<Box<dyn Receiver>> {
        Some(Box::new(Tally::default()))
    }

    fn switch(&self, link: &LinkInfo) -> Option<Box<dyn Switch>> {
        let period = self.period.unwrap_or(link.rtt).max(Duration::from_nanos(1));
        Some(Box::new(Port {
            settings: *self,
            period,
            packet_bytes: link.packet_bytes(),
            capacity: link.bytes_per_second() * period.as_secs_f64() / link.packet_bytes(),
            target: self.queue.unwrap_or(link.bdp() / 4.0),
            period_end: Instant::ZERO,
            credit: 0.0,
            sent: 0.0,
            granted: 0.0,
            taken: 0.0,
            random: fastrand::Rng::with_seed(0),
        }))
    }
}

#[derive(Debug)]
struct Asker {
    alpha: f64,
    beta: f64,
    calm: Duration,
    max_window: f64,
    window: f64,
    /// From then on it is in slow start.
    cautious_until: Instant,
    /// The fraction of a unit that is carried over to the next packet.
    unasked: f64,
}

impl Asker {
    fn change(&mut self, packets: f64) {
        self.window = (self.window + packets).clamp(1.0, self.max_window);
    }
}

impl Sender for Asker {
    fn window(&self) -> u32 {
        self.window.round() as u32
    }

    fn on_send(&mut self, now: Instant, packet: &Departure) -> Feedback {
        let wanted = match now < self.cautious_until {
            _ if packet.backlog == 0 || self.window >= self.max_window => 0.0,
            true => (self.alpha / self.window).min(1.0),
            false => 1.0,
        };
        let units = wanted * UNITS + self.unasked;
        self.unasked = units.fract();
        Feedback::from_tag(ENABLE | INCREASE | units as u16)
    }

    fn on_ack(&mut self, now: Instant, ack: &Ack) {
        let [cetph, _] = ack.feedback.words();
        let (is_granted, vetoes, hint) = (cetph >> 24 & 1 == 1, (cetph >> 16) as u8, cetph as u16);
        if vetoes > 0 || !is_granted {
            self.cautious_until = now + self.calm;
        }
        // A window that goes mostly unused has not been shown to be safe.
        let grows = is_granted && 2.0 * f64::from(ack.flight.packets) >= self.window;
        self.change(
            if grows { f64::from(hint) / UNITS } else { 0.0 } - self.beta * f64::from(vetoes),
        );
    }

    fn on_holes(&mut self, now: Instant, _: Loss, lost: Flight) {
        self.cautious_until = now + self.calm;
        self.change(-self.beta * f64::from(lost.packets));
    }

    fn on_loss(&mut self, now: Instant, _: Loss) {
        self.cautious_until = now + self.calm;
        self.change(-self.window / 2.0);
    }
}

/// What has come since the last acknowledgement, but for `ack_seq`, which runs on.
#[derive(Clone, Copy, Debug, Default)]
struct Verdicts {
    ack_seq: u32,
    is_granted: bool,
    vetoes: u8,
    hint: u16,
}

#[derive(Debug, Default)]
struct Tally(FxHashMap<FlowId, Verdicts>);

impl Receiver for Tally {
    fn on_data(&mut self, _: Instant, flow: FlowId, packet: &Arrival) {
        let (sum, cci) = (self.0.entry(flow).or_default(), packet.feedback.tag());
        sum.ack_seq = sum.ack_seq.wrapping_add(packet.bytes.div_ceil(2));
        if cci & CONGESTED != 0 {
            sum.vetoes = sum.vetoes.saturating_add(1);
        } else if cci & INCREASE != 0 {
            (sum.is_granted, sum.hint) = (true, sum.hint.saturating_add(cci & 0xFF));
        }
    }

    fn feedback(&mut self, flow: FlowId) -> Feedback {
        let sum = self.0.entry(flow).or_default();
        let Verdicts { ack_seq, is_granted, vetoes, hint } =
            std::mem::replace(sum, Verdicts { ack_seq: sum.ack_seq, ..Verdicts::default() });
        let word = u32::from(is_granted) << 24 | u32::from(vetoes) << 16 | u32::from(hint);
        Feedback::from_words([u64::from(ack_seq) << 32 | u64::from(word), 0])
    }

    fn on_close(&mut self, flow: FlowId) {
        self.0.remove(&flow);
    }
}

/// An egress port. Amounts are in full packets.
#[derive(Debug)]
struct Port {
    settings: Caqm,
    period: Duration,
    packet_bytes: f64,
    /// What it can send per period.
    capacity: f64,
    target: f64,
    period_end: Instant,
    /// What it may still grant in this period, or if negative, must take back.
    credit: f64,
    sent: f64,
    granted: f64,
    /// What shuffling has taken, and not yet given to others.
    taken: f64,
    random: fastrand::Rng,
}

impl Port {
    fn start_period(&mut self, now: Instant, queue: f64) {
        if now - self.period_end > self.period {
            (self.sent, self.granted) = (0.0, 0.0);
        }
        self.credit =
            self.settings.lambda * (self.capacity - self.sent + self.target - queue - self.granted);
        (self.period_end, self.sent, self.granted, self.taken) = (now + self.period, 0.0, 0.0, 0.0);
    }

    /// The CCI as it leaves. Small windows ask for the most per packet, so the size of a request
    /// must not count against it.
    fn judge(&mut self, cci: u16) -> u16 {
        let Caqm { beta, shuffle, .. } = self.settings;
        let wanted = if cci & INCREASE == 0 { 0.0 } else { f64::from(cci & 0xFF) / UNITS };
        let (held, vetoed) = (cci & !INCREASE, cci & !INCREASE | CONGESTED);
        if cci & CONGESTED != 0 || self.credit < 0.0 {
            let repaid =
                if self.credit < 0.0 { (self.credit + beta).min(0.0) } else { self.credit + beta };
            (self.credit, self.granted) = (repaid, self.granted - beta);
            vetoed
        } else if self.credit > 0.0 {
            (self.credit, self.granted) = ((self.credit - wanted).max(0.0), self.granted + wanted);
            cci
        } else if self.random.f64() < shuffle {
            self.taken += beta;
            vetoed
        } else if self.taken > 0.0 {
            self.taken -= wanted;
            cci
        } else {
            held
        }
    }
}

impl Switch for Port {
    fn on_dequeue(&mut self, now: Instant, queued_bytes: u64, packet: &mut Arrival) {
        if now >= self.period_end {
            self.start_period(now, queued_bytes as f64 / self.packet_bytes);
        }
        self.sent += f64::from(packet.bytes + LinkInfo::OVERHEAD) / self.packet_bytes;
        if packet.feedback.tag() & ENABLE != 0 {
            packet.feedback = Feedback::from_tag(self.judge(packet.feedback.tag()));
        }
    }
}
