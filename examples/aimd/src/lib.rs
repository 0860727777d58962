//! TCP's additive increase and multiplicative decrease, on ECN marks and on loss.
//!
//! After `make build PLUGIN=examples/aimd`, any command takes `--cc aimd:decrease=0.3`.

use std::sync::Arc;
use std::time::Duration;

use anyrdma_protocol::congestion::{self, Ack, Algorithm, LinkInfo, Loss, Needs, Sender};
use anyrdma_protocol::{Instant, multipath};

/// anyrdma calls this when it starts.
pub fn register(algorithms: &mut congestion::Registry, _: &mut multipath::Registry) {
    algorithms.register("aimd", |parameters| {
        Ok(Arc::new(Aimd { decrease: parameters.number("decrease", 0.5, 0.0..=0.9)? }))
    });
}

#[derive(Debug)]
struct Aimd {
    decrease: f64,
}

impl Algorithm for Aimd {
    fn name(&self) -> &'static str {
        "aimd"
    }

    fn needs(&self) -> Needs {
        Needs::ECN | Needs::FEEDBACK
    }

    fn sender(&self, link: &LinkInfo) -> Box<dyn Sender> {
        Box::new(Window {
            decrease: self.decrease,
            packets: link.bdp(),
            most: link.max_window.into(),
            rtt: link.rtt,
            calm_until: Instant::ZERO,
        })
    }
}

#[derive(Debug)]
struct Window {
    decrease: f64,
    packets: f64,
    most: f64,
    rtt: Duration,
    /// All signals of one round trip are about the same queue.
    calm_until: Instant,
}

impl Window {
    fn back_off(&mut self, now: Instant) {
        if now >= self.calm_until {
            self.packets = (self.packets * (1.0 - self.decrease)).max(1.0);
            self.calm_until = now + self.rtt;
        }
    }
}

impl Sender for Window {
    fn window(&self) -> u32 {
        self.packets as u32
    }

    fn on_ack(&mut self, now: Instant, ack: &Ack) {
        self.rtt = ack.rtt.unwrap_or(self.rtt);
        if ack.marked > 0 {
            self.back_off(now);
        } else {
            self.packets = (self.packets + f64::from(ack.packets) / self.packets).min(self.most);
        }
    }

    fn on_loss(&mut self, now: Instant, _: Loss) {
        self.back_off(now);
    }
}
