//! LDCP: a window that every unmarked packet widens a little, and every marked one narrows.
//!
//! It is C-AQM with nothing but ECN, so no switch can refuse an increase. The receiver returns
//! running totals of all data and of marked data, in the form of Unified Bus's CETPH.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{
    Ack, Algorithm, Arrival, Departure, Feedback, Flight, FlowId, LinkInfo, Loss, Needs, Permit,
    Receiver, Sender,
};
use crate::Instant;
use crate::plugin::{Error, Parameters};

/// All count packets. `None` is a default that depends on the link.
#[derive(Clone, Copy, Debug)]
struct Ldcp {
    /// Added per round trip.
    alpha: Option<f64>,
    /// Taken per mark.
    beta: f64,
    /// The smallest window, and the step of one that is under a packet.
    gamma: f64,
    initial_window: Option<f64>,
}

pub(super) fn build(parameters: &mut Parameters<'_>) -> Result<Arc<dyn Algorithm>, Error> {
    Ok(Arc::new(Ldcp {
        alpha: parameters.optional_number("alpha", 0.001..=1024.0)?,
        beta: parameters.number("beta", 0.5, 0.0..=1.0)?,
        gamma: parameters.number("gamma", 0.125, 0.001..=1.0)?,
        initial_window: parameters.optional_number("initial_window", 1.0..=65536.0)?,
    }))
}

impl Algorithm for Ldcp {
    fn name(&self) -> &'static str {
        "ldcp"
    }

    fn needs(&self) -> Needs {
        Needs::ECN | Needs::FEEDBACK
    }

    fn sender(&self, link: &LinkInfo) -> Box<dyn Sender> {
        let max_window = f64::from(link.max_window);
        Box::new(LdcpSender {
            alpha: self.alpha.unwrap_or((link.bdp() / 64.0).max(1.0)),
            beta: self.beta,
            gamma: self.gamma,
            max_window,
            window: self.initial_window.unwrap_or(link.bdp()).min(max_window),
            rtt: link.rtt,
            last_send: Instant::ZERO,
            totals: Totals::default(),
        })
    }

    fn receiver(&self, _: &LinkInfo) -> Option<Box<dyn Receiver>> {
        Some(Box::new(Tally::default()))
    }
}

/// Ack_Seq and Ce_Seq, in units of two bytes.
#[derive(Clone, Copy, Debug, Default)]
struct Totals {
    all: u32,
    marked: u32,
}

#[derive(Debug)]
struct LdcpSender {
    alpha: f64,
    beta: f64,
    gamma: f64,
    max_window: f64,
    window: f64,
    rtt: Duration,
    last_send: Instant,
    totals: Totals,
}

impl LdcpSender {
    fn narrow(&mut self, packets: f64) {
        let step = if self.window > 1.0 { self.beta } else { self.window / 2.0 };
        self.window = (self.window - step * packets).max(self.window / 2.0).max(self.gamma);
    }
}

impl Sender for LdcpSender {
    fn window(&self) -> u32 {
        self.window as u32
    }

    fn permit(&mut self, now: Instant, _: Flight) -> Permit {
        let due = (self.window < 1.0).then(|| self.last_send + self.rtt.div_f64(self.window));
        due.filter(|&due| due > now).map_or(Permit::Now, Permit::At)
    }

    fn on_send(&mut self, now: Instant, _: &Departure) -> Feedback {
        self.last_send = now;
        Feedback::default()
    }

    fn on_ack(&mut self, _: Instant, ack: &Ack) {
        self.rtt = ack.rtt.unwrap_or(self.rtt);
        let [cetph, _] = ack.feedback.words();
        let totals = Totals { all: (cetph >> 32) as u32, marked: cetph as u32 };
        let all = totals.all.wrapping_sub(self.totals.all).cast_signed();
        if all <= 0 || cetph == 0 {
            return;
        }
        let share =
            (f64::from(totals.marked.wrapping_sub(self.totals.marked)) / f64::from(all)).min(1.0);
        self.totals = totals;
        self.narrow(share * f64::from(ack.packets));
        // A window that goes mostly unused has not been shown to be safe.
        if 2.0 * f64::from(ack.flight.packets) >= self.window {
            let step = if self.window < 1.0 { self.gamma } else { self.alpha / self.window };
            self.window =
                (self.window + step * (1.0 - share) * f64::from(ack.packets)).min(self.max_window);
        }
    }

    fn on_holes(&mut self, _: Instant, _: Loss, lost: Flight) {
        self.narrow(lost.packets.into());
    }

    fn on_loss(&mut self, _: Instant, _: Loss) {
        self.narrow(self.max_window);
    }
}

#[derive(Debug, Default)]
struct Tally(FxHashMap<FlowId, Totals>);

impl Receiver for Tally {
    fn on_data(&mut self, _: Instant, flow: FlowId, packet: &Arrival) {
        let (totals, units) = (self.0.entry(flow).or_default(), packet.bytes.div_ceil(2).max(1));
        totals.all = totals.all.wrapping_add(units);
        totals.marked = totals.marked.wrapping_add(if packet.marked { units } else { 0 });
    }

    fn feedback(&mut self, flow: FlowId) -> Feedback {
        let Totals { all, marked } = self.0.get(&flow).copied().unwrap_or_default();
        Feedback::from_words([u64::from(all) << 32 | u64::from(marked), 0])
    }

    fn on_close(&mut self, flow: FlowId) {
        self.0.remove(&flow);
    }
}
