//! One egress port: its two queues, and what it has seen.

use std::collections::VecDeque;
use std::ops::Range;

use anyrdma_protocol::congestion::Switch;

use super::Time;

/// One data packet leaves after this many urgent ones, as in NDP (Handley et al., SIGCOMM 2017).
/// With strict priority, a flood of trimmed packets would let no data through at all.
const URGENT_PER_DATA: u32 = 10;

#[derive(Debug, Default)]
pub(super) struct Queue {
    /// Each packet's key and size.
    packets: VecDeque<(u32, u32)>,
    pub(super) bytes: u64,
}

#[derive(Debug, Default)]
pub(super) struct Port {
    /// In bits per second.
    pub(super) rate: u64,
    /// When it loses all that it sends.
    pub(super) outage: Range<Time>,
    /// The share that it loses at other times, and the most bytes that it lets through.
    pub(super) loss: f64,
    pub(super) longest: Option<u32>,
    /// Served first, and never paused.
    pub(super) urgent: Queue,
    urgent_in_a_row: u32,
    pub(super) data: Queue,
    pub(super) busy_until: Time,
    /// Whether an event will come at that time.
    pub(super) is_watched: bool,
    pub(super) is_paused: bool,
    /// The data that it has sent and the next switch still holds, and whether that has asked for a pause.
    pub(super) downstream: (u64, bool),
    pub(super) halves: Vec<Box<dyn Switch>>,
    /// The integral of the data queue over time, up to `measured_at`.
    byte_time: u128,
    measured_at: Time,
    pub(super) deepest: u64,
    /// The bytes of the data packets that have left it.
    pub(super) carried: u64,
}

impl Port {
    pub(super) fn new(rate: u64, halves: Vec<Box<dyn Switch>>) -> Self {
        Self { rate, halves, ..Self::default() }
    }

    pub(super) fn push(&mut self, now: Time, is_urgent: bool, key: u32, bytes: u32) {
        self.measure(now);
        let queue = if is_urgent { &mut self.urgent } else { &mut self.data };
        queue.packets.push_back((key, bytes));
        queue.bytes += u64::from(bytes);
        self.deepest = self.deepest.max(self.data.bytes);
    }

    pub(super) fn has_sendable(&self) -> bool {
        self.urgent.bytes > 0 || (self.data.bytes > 0 && !self.is_paused)
    }

    /// The next packet, and whether it was urgent.
    pub(super) fn pop(&mut self, now: Time) -> Option<(u32, bool)> {
        self.measure(now);
        let is_datas_turn = self.urgent_in_a_row >= URGENT_PER_DATA && self.data.bytes > 0;
        let is_urgent = (self.urgent.bytes > 0 && !is_datas_turn) || self.is_paused;
        self.urgent_in_a_row = if is_urgent { self.urgent_in_a_row.saturating_add(1) } else { 0 };
        let queue = if is_urgent { &mut self.urgent } else { &mut self.data };
        let (key, bytes) = queue.packets.pop_front()?;
        queue.bytes -= u64::from(bytes);
        Some((key, is_urgent))
    }

    fn measure(&mut self, now: Time) {
        self.byte_time += u128::from(self.data.bytes) * u128::from(now - self.measured_at);
        self.measured_at = now;
    }

    pub(super) fn start_measuring(&mut self, now: Time) {
        (self.byte_time, self.measured_at, self.deepest, self.carried) =
            (0, now, self.data.bytes, 0);
    }

    pub(super) fn mean_depth(&self, over: Time) -> f64 {
        self.byte_time as f64 / over.max(1) as f64
    }
}
