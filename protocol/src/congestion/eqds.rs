//! EQDS (Olteanu et al., NSDI 2022): the receiver hands out credit, as fast as its link drains.
//!
//! A sender starts with one round trip of speculative credit, and then sends only what has been
//! pulled. All counts are bytes on the wire since the connection began, so that the next request or
//! pull repairs a lost one. Data packets have no room for the demand, so it travels by itself.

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

/// The round trips that a sender without credit waits before it asks again: if the receiver may not
/// have heard, and if it is only busy with others.
const PATIENCE: (u32, u32) = (2, 16);
const MAX_DOUBLINGS: u32 = 4;
/// The BDPs that one request can ask for, so that no packet keeps a pacer busy for long.
const MAX_DEMAND: u64 = 64;

/// `None` is a default that depends on the link. All but `share` count packets.
#[derive(Clone, Copy, Debug)]
struct Eqds {
    speculative: Option<f64>,
    window: Option<f64>,
    quantum: Option<f64>,
    share: f64,
}

pub(super) fn build(parameters: &mut Parameters<'_>) -> Result<Arc<dyn Algorithm>, Error> {
    Ok(Arc::new(Eqds {
        speculative: parameters.optional_number("speculative", 0.0..=65536.0)?,
        window: parameters.optional_number("window", 1.0..=65536.0)?,
        quantum: parameters.optional_number("quantum", 1.0..=1024.0)?,
        share: parameters.number("share", 0.99, 0.001..=2.0)?,
    }))
}

impl Algorithm for Eqds {
    fn name(&self) -> &'static str {
        "eqds"
    }

    /// Marks only steer the choice of paths.
    fn needs(&self) -> Needs {
        Needs::ECN | Needs::FEEDBACK
    }

    fn sender(&self, link: &LinkInfo) -> Box<dyn Sender> {
        let bytes = |packets: f64| (packets * link.packet_bytes()) as u64;
        // The first packet always may leave, since on Unified Bus it completes the set-up.
        let speculative = bytes(self.speculative.unwrap_or(link.bdp())).max(1);
        Box::new(Spender {
            window: self.window.unwrap_or(2.0 * link.bdp()) as u32,
            lookahead: bytes(link.bdp()),
            mtu: link.mtu.into(),
            rtt: link.rtt,
            host_delay: link.host_delay,
            speculative,
            granted: speculative,
            spent: 0,
            backlog: 0,
            asked: 0,
            asked_at: Instant::ZERO,
            heard_asked: 0,
            pulled_at: Instant::ZERO,
            repeats: 0,
        })
    }

    fn receiver(&self, link: &LinkInfo) -> Option<Box<dyn Receiver>> {
        let quantum = self.quantum.unwrap_or((link.bdp() / 20.0).max(1.0)).floor();
        Some(Box::new(Pacer {
            rate: link.bytes_per_second() * self.share,
            quantum: (quantum * link.packet_bytes()) as u64,
            advance: (link.bdp() * link.packet_bytes()) as u64,
            slack: link.host_delay.min(link.rtt),
            next_pull: Instant::ZERO,
            flows: FxHashMap::default(),
            lines: Default::default(),
        }))
    }
}

#[derive(Debug)]
struct Spender {
    /// Credit guards only the last hop. This bounds the queues elsewhere.
    window: u32,
    /// The most to ask for ahead of sending.
    lookahead: u64,
    mtu: u64,
    rtt: Duration,
    host_delay: Duration,
    speculative: u64,
    granted: u64,
    spent: u64,
    backlog: u64,
    /// The latest demand that was sent, and the latest that the receiver has confirmed.
    asked: u64,
    asked_at: Instant,
    heard_asked: u64,
    pulled_at: Instant,
    repeats: u32,
}

impl Spender {
    fn demand(&self) -> u64 {
        self.spent + self.backlog.min(self.lookahead)
    }

    /// When to ask, if credit is short.
    fn next_request(&self) -> Instant {
        if self.demand() > self.asked
            && self.asked.saturating_sub(self.granted) <= self.lookahead / 4
        {
            return self.asked_at + self.rtt;
        }
        let round_trips = if self.heard_asked > self.granted { PATIENCE.1 } else { PATIENCE.0 };
        let wait = (self.rtt * round_trips + self.host_delay) * (1 << self.repeats);
        self.asked_at.max(self.pulled_at) + wait
    }
}

impl Sender for Spender {
    fn window(&self) -> u32 {
        self.window
    }

    /// Any credit at all allows a whole packet.
    fn permit(&mut self, now: Instant, _: Flight) -> Permit {
        if self.granted > self.spent {
            return Permit::Now;
        }
        self.backlog = self.backlog.max(1);
        Permit::At(Some(self.next_request()).filter(|&due| due > now).unwrap_or(now + self.rtt))
    }

    fn on_send(&mut self, _: Instant, packet: &Departure) -> Feedback {
        let overhead = u64::from(LinkInfo::OVERHEAD);
        self.spent += u64::from(packet.bytes) + u64::from(packet.packets) * overhead;
        self.backlog = packet.backlog + packet.backlog.div_ceil(self.mtu) * overhead;
        Feedback::default()
    }

    fn on_holes(&mut self, _: Instant, _: Loss, lost: Flight) {
        self.backlog += lost.bytes + u64::from(lost.packets * LinkInfo::OVERHEAD);
    }

    fn on_control(&mut self, now: Instant, control: Control) {
        if let Control::Custom(pull) = control {
            let [granted, heard_asked] = pull.words();
            self.granted = self.granted.max(granted);
            self.heard_asked = self.heard_asked.max(heard_asked);
            (self.pulled_at, self.repeats) = (now, 0);
        }
    }

    fn poll_control(&mut self, now: Instant) -> Option<Feedback> {
        let demand = self.demand().max(self.asked);
        let is_short = self.backlog > 0 && self.demand() > self.granted;
        if demand - self.asked <= self.lookahead / 2 && !(is_short && now >= self.next_request()) {
            return None;
        }
        self.repeats = if demand > self.asked { 0 } else { (self.repeats + 1).min(MAX_DOUBLINGS) };
        (self.asked, self.asked_at) = (demand, now);
        Some(Feedback::from_words([demand, self.speculative]))
    }
}

/// The pacer's classes, of which it serves the first that has anyone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    /// A packet of theirs was trimmed, and all behind it wait.
    Trimmed,
    Asking,
    /// They get credit in advance, so that their next message need not ask first.
    Idle,
}

#[derive(Debug, Default)]
struct Account {
    demand: u64,
    granted: u64,
    is_trimmed: bool,
    /// It has asked for nothing new, so the last pull may have been lost.
    is_repeating: bool,
    /// By class.
    is_in_line: [bool; 3],
}

/// One for all senders to an endpoint.
#[derive(Debug)]
struct Pacer {
    /// In bytes per second.
    rate: f64,
    quantum: u64,
    advance: u64,
    /// How far a pacer that was woken late may catch up.
    slack: Duration,
    next_pull: Instant,
    flows: FxHashMap<FlowId, Account>,
    /// A flow that has changed class is still in its old line, and is passed over there.
    lines: [VecDeque<FlowId>; 3],
}

impl Account {
    fn class(&self) -> Class {
        match self.granted < self.demand {
            true if self.is_trimmed => Class::Trimmed,
            true => Class::Asking,
            false if self.is_repeating => Class::Asking,
            false => Class::Idle,
        }
    }

    fn line_up(&mut self, flow: FlowId, lines: &mut [VecDeque<FlowId>; 3]) {
        let class = self.class() as usize;
        if !std::mem::replace(&mut self.is_in_line[class], true) {
            lines[class].push_back(flow);
        }
    }
}

impl Receiver for Pacer {
    fn on_data(&mut self, _: Instant, _: FlowId, _: &Arrival) {}

    fn on_trim(&mut self, _: Instant, flow: FlowId) {
        if let Some(account) =
            self.flows.get_mut(&flow).filter(|account| account.granted < account.demand)
        {
            account.is_trimmed = true;
            account.line_up(flow, &mut self.lines);
        }
    }

    fn on_control(&mut self, now: Instant, flow: FlowId, request: Feedback) {
        if self.poll_timeout().is_none() {
            self.next_pull = self.next_pull.max(now);
        }
        let ([demand, speculative], account) =
            (request.words(), self.flows.entry(flow).or_default());
        account.is_repeating = demand <= account.demand;
        account.granted = account.granted.max(speculative);
        let most = account.granted.saturating_add(MAX_DEMAND * self.advance);
        account.demand = account.demand.max(demand.min(most));
        account.line_up(flow, &mut self.lines);
    }

    fn poll_control(&mut self, now: Instant) -> Option<(FlowId, Control)> {
        while now >= self.next_pull {
            let class = self.lines.iter().position(|line| !line.is_empty())?;
            let flow = self.lines[class].pop_front()?;
            let Some(account) = self.flows.get_mut(&flow) else { continue };
            account.is_in_line[class] = false;
            if account.class() as usize != class {
                continue;
            }
            let limit = account.demand.saturating_add(self.advance);
            let credit = limit.saturating_sub(account.granted).min(self.quantum);
            (account.granted, account.is_trimmed, account.is_repeating) =
                (account.granted + credit, false, false);
            if account.granted < limit {
                account.line_up(flow, &mut self.lines);
            }
            let drain_time = Duration::from_secs_f64(credit as f64 / self.rate);
            self.next_pull = self.next_pull.max(now - self.slack) + drain_time;
            return Some((
                flow,
                Control::Custom(Feedback::from_words([account.granted, account.demand])),
            ));
        }
        None
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.lines.iter().any(|line| !line.is_empty()).then_some(self.next_pull)
    }

    fn on_close(&mut self, flow: FlowId) {
        if self.flows.remove(&flow).is_some_and(|account| account.is_in_line.contains(&true)) {
            self.lines.iter_mut().for_each(|line| line.retain(|&waiting| waiting != flow));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::congestion::Registry;

    /// The flows that are pulled in the next `micros`.
    fn pulls(pacer: &mut dyn Receiver, now: &mut Instant, micros: u64) -> Vec<u32> {
        let (end, mut flows) = (*now + Duration::from_micros(micros), Vec::new());
        while let Some(due) = pacer.poll_timeout().filter(|&due| due < end) {
            *now = due.max(*now);
            flows.extend(pacer.poll_control(*now).map(|(flow, _)| flow.0));
        }
        flows
    }

    #[test]
    fn a_lost_pull_is_repeated_however_busy_the_pacer_is_and_no_demand_lasts_for_ever() {
        let mut pacer =
            Registry::default().build("eqds").unwrap().receiver(&LinkInfo::new(1024, 512)).unwrap();
        let mut now = Instant::ZERO;
        pacer.on_control(now, FlowId(1), Feedback::from_words([u64::MAX, 0]));
        for _ in 0..2 {
            pacer.on_control(now, FlowId(2), Feedback::from_words([100, 0]));
            assert_eq!(
                pulls(&mut *pacer, &mut now, 100).iter().filter(|&&flow| flow == 2).count(),
                1
            );
        }
        pulls(&mut *pacer, &mut now, 20_000);
        assert_eq!(pacer.poll_timeout(), None);
    }
}
