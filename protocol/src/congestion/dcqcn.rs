//! DCQCN (Zhu et al., SIGCOMM 2015): a rate that CNPs cut, and that time and bytes restore.
//!
//! It uses only ECN and standard CNPs, so the other end may be hardware. The paper assumes that
//! nothing is ever lost. Here a window bounds the flight, and a loss counts as a CNP.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{
    Algorithm, Arrival, Control, Departure, Feedback, Flight, FlowId, LinkInfo, Loss, Needs,
    Permit, Receiver, Sender,
};
use crate::Instant;
use crate::plugin::{Error, Parameters};

/// After this many periods without a CNP, the rate is back at the link's and the rest need no working out.
const MAX_CATCH_UP: u32 = 4096;

/// `None` is a default that depends on the link.
#[derive(Clone, Copy, Debug)]
struct Dcqcn {
    g: f64,
    interval: Option<Duration>,
    period: Option<Duration>,
    bytes: Option<f64>,
    stages: u32,
    ai: Option<u64>,
    hai: Option<u64>,
    min_rate: Option<u64>,
    window: Option<f64>,
}

pub(super) fn build(parameters: &mut Parameters<'_>) -> Result<Arc<dyn Algorithm>, Error> {
    Ok(Arc::new(Dcqcn {
        g: parameters.number("g", 1.0 / 16.0, 0.0..=1.0)?,
        interval: parameters.optional_duration("interval")?,
        period: parameters.optional_duration("period")?,
        bytes: parameters.optional_number("bytes", 1024.0..=1e12)?,
        stages: parameters.number("stages", 5.0, 0.0..=1000.0)? as u32,
        ai: parameters.optional_rate("ai")?,
        hai: parameters.optional_rate("hai")?,
        min_rate: parameters.optional_rate("min_rate")?,
        window: parameters.optional_number("window", 1.0..=65536.0)?,
    }))
}

impl Dcqcn {
    /// With less than a round trip, one queue would halve the rate many times over.
    fn interval(&self, link: &LinkInfo) -> Duration {
        self.interval.unwrap_or(3 * link.rtt)
    }
}

impl Algorithm for Dcqcn {
    fn name(&self) -> &'static str {
        "dcqcn"
    }

    fn needs(&self) -> Needs {
        Needs::ECN
    }

    fn sender(&self, link: &LinkInfo) -> Box<dyn Sender> {
        let line_rate = link.bytes_per_second();
        let share = |given: Option<u64>, usual: f64| {
            given.map_or(line_rate * usual, |bits| bits as f64 / 8.0)
        };
        let period = self.period.unwrap_or(self.interval(link).mul_f64(1.1));
        Box::new(Reaction {
            g: self.g,
            period: period.max(Duration::from_nanos(1)),
            stage_bytes: self.bytes.unwrap_or(32.0 * link.bdp() * link.packet_bytes()),
            stages: self.stages,
            ai: share(self.ai, 0.002),
            hai: share(self.hai, 0.01),
            min_rate: share(self.min_rate, 0.001).min(line_rate),
            line_rate,
            window: self.window.unwrap_or(2.0 * link.bdp()) as u32,
            slack: link.rtt / 4,
            rate: line_rate,
            target: line_rate,
            alpha: 1.0,
            period_end: None,
            timer_stage: 0,
            byte_stage: 0,
            bytes: 0.0,
            next_send: Instant::ZERO,
        })
    }

    fn receiver(&self, link: &LinkInfo) -> Option<Box<dyn Receiver>> {
        let (quiet_until, due) = Default::default();
        Some(Box::new(Notification { interval: self.interval(link), quiet_until, due }))
    }
}

/// The reaction point. Rates are in bytes per second.
#[derive(Debug)]
struct Reaction {
    g: f64,
    /// Both of the paper's timers: that of `alpha`, and that of the rate.
    period: Duration,
    stage_bytes: f64,
    /// Those of fast recovery.
    stages: u32,
    ai: f64,
    hai: f64,
    min_rate: f64,
    line_rate: f64,
    window: u32,
    /// How far a sender that was woken late may catch up.
    slack: Duration,
    rate: f64,
    target: f64,
    alpha: f64,
    /// No timer runs before the first cut.
    period_end: Option<Instant>,
    timer_stage: u32,
    byte_stage: u32,
    bytes: f64,
    next_send: Instant,
}

impl Reaction {
    /// Works out what the timers would have done until now.
    fn catch_up(&mut self, now: Instant) {
        for _ in 0..MAX_CATCH_UP {
            let Some(end) = self.period_end.filter(|&end| end <= now) else { return };
            self.period_end = Some(end + self.period);
            self.alpha *= 1.0 - self.g;
            self.timer_stage = self.timer_stage.saturating_add(1);
            self.increase();
        }
        (self.rate, self.target, self.alpha, self.period_end) =
            (self.line_rate, self.line_rate, 1.0, None);
    }

    fn increase(&mut self) {
        let (lower, higher) =
            (self.timer_stage.min(self.byte_stage), self.timer_stage.max(self.byte_stage));
        let step = match lower.checked_sub(self.stages) {
            Some(beyond) => self.hai * (f64::from(beyond) + 1.0),
            None if higher >= self.stages => self.ai,
            None => 0.0,
        };
        self.target = (self.target + step).min(self.line_rate);
        self.rate = (self.rate + self.target) / 2.0;
    }

    fn cut(&mut self, now: Instant) {
        self.catch_up(now);
        self.target = self.rate;
        self.rate = (self.rate * (1.0 - self.alpha / 2.0)).max(self.min_rate);
        self.alpha = (1.0 - self.g) * self.alpha + self.g;
        (self.timer_stage, self.byte_stage, self.bytes) = (0, 0, 0.0);
        self.period_end = Some(now + self.period);
    }
}

impl Sender for Reaction {
    fn window(&self) -> u32 {
        self.window
    }

    fn permit(&mut self, now: Instant, _: Flight) -> Permit {
        if now >= self.next_send { Permit::Now } else { Permit::At(self.next_send) }
    }

    fn on_send(&mut self, now: Instant, packet: &Departure) -> Feedback {
        self.catch_up(now);
        let bytes = f64::from(packet.bytes + packet.packets * LinkInfo::OVERHEAD);
        self.next_send =
            self.next_send.max(now - self.slack) + Duration::from_secs_f64(bytes / self.rate);
        self.bytes += bytes;
        if self.bytes >= self.stage_bytes {
            (self.byte_stage, self.bytes) = (self.byte_stage.saturating_add(1), 0.0);
            self.increase();
        }
        Feedback::default()
    }

    fn on_loss(&mut self, now: Instant, _: Loss) {
        self.catch_up(now);
        // Like CNPs, losses count once per period.
        if self.period_end.is_none() || self.timer_stage > 0 {
            self.cut(now);
        }
    }

    fn on_control(&mut self, now: Instant, control: Control) {
        if control == Control::Notification {
            self.cut(now);
        }
    }
}

/// The notification point: one CNP per flow and interval at most.
#[derive(Debug)]
struct Notification {
    interval: Duration,
    quiet_until: FxHashMap<FlowId, Instant>,
    due: VecDeque<FlowId>,
}

impl Receiver for Notification {
    fn on_data(&mut self, now: Instant, flow: FlowId, packet: &Arrival) {
        if packet.marked {
            let quiet_until = self.quiet_until.entry(flow).or_default();
            if now >= *quiet_until {
                *quiet_until = now + self.interval;
                self.due.push_back(flow);
            }
        }
    }

    fn poll_control(&mut self, _: Instant) -> Option<(FlowId, Control)> {
        Some((self.due.pop_front()?, Control::Notification))
    }

    fn on_close(&mut self, flow: FlowId) {
        if self.quiet_until.remove(&flow).is_some() {
            self.due.retain(|&due| due != flow);
        }
    }
}
