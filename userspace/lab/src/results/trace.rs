//! What went on during a run.

use serde::{Deserialize, Serialize};

use super::figures::{self, micros};
use crate::fabric::{self, Time};
use crate::scenario::Setup;
use crate::workload::Flow;

/// The flows that are followed one by one.
const TRACED_FLOWS: usize = 16;
/// The samples of a run that takes its ideal time. After as many more, each step is twice as long.
const SAMPLES: u64 = 400;

/// Microseconds from the start, each with a value. Between two, the value is linear.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Series(pub Vec<(f64, u64)>);

impl Series {
    pub(crate) fn push(&mut self, at: Time, value: u64) {
        match &mut self.0[..] {
            [.., (_, before), last] if *before == value && last.1 == value => last.0 = micros(at),
            _ => self.0.push((micros(at), value)),
        }
    }

    /// Ends it at `us`, if it goes on beyond that.
    pub(crate) fn cut(&mut self, us: f64) {
        let (last, kept) = ((us, self.at(us) as u64), self.0.partition_point(|point| point.0 < us));
        if kept < self.0.len() {
            self.0.splice(kept.., [last]);
        }
    }

    /// The value at `us`. It is 0 at the start, and stays at its last.
    pub fn at(&self, us: f64) -> f64 {
        let next = self.0.partition_point(|point| point.0 <= us);
        let (from, low) = next.checked_sub(1).map_or((0.0, 0), |before| self.0[before]);
        let rise =
            |&(to, high): &(f64, u64)| (high as f64 - low as f64) * (us - from) / (to - from);
        low as f64 + self.0.get(next).map_or(0.0, rise)
    }

    /// The last value.
    pub fn total(&self) -> u64 {
        self.0.last().map_or(0, |point| point.1)
    }
}

/// One flow over time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FlowTrace {
    /// Its place among all flows.
    pub flow: usize,
    /// The bytes that have reached memory so far.
    pub delivered: Series,
    /// Its sender's congestion window in packets, while it runs. A READ has none here.
    pub window: Series,
}

/// What one link up from a leaf has carried.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct PathLoad {
    pub leaf: u32,
    pub spine: u32,
    /// Of data packets, with their headers.
    pub bytes: u64,
}

/// A run over time. Counts are totals so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Trace {
    /// The bytes of all flows that have reached memory.
    pub delivered: Series,
    /// The deepest switch queue since the sample before.
    pub queue_bytes: Series,
    pub marks: Series,
    pub trims: Series,
    pub drops: Series,
    pub retransmits: Series,
    /// Up to 16, spread evenly over all.
    pub flows: Vec<FlowTrace>,
    /// About 64 links, of the first leaves that have sent over 2% of what the busiest has.
    pub paths: Vec<PathLoad>,
}

impl Trace {
    pub(crate) fn new(flows: usize) -> Self {
        let traced = (0..flows).step_by(flows.div_ceil(TRACED_FLOWS).max(1));
        let flows = traced.map(|flow| FlowTrace { flow, ..FlowTrace::default() });
        Self { flows: flows.collect(), ..Self::default() }
    }
}

/// When to take samples.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cadence {
    pub(crate) next: Time,
    step: Time,
    taken: u64,
}

impl Cadence {
    /// No step is under a round trip, or under `least`.
    pub(crate) fn new(setup: &Setup, flows: &[Flow], least: Time) -> Self {
        let step =
            (figures::horizon(setup, flows) / SAMPLES).max(fabric::time(setup.longest_rtt()));
        Self { next: 0, step: step.max(least).max(1), taken: 0 }
    }

    /// Moves on, and returns the time that was next.
    pub(crate) fn advance(&mut self) -> Time {
        self.taken += 1;
        let next =
            self.next.saturating_add(self.step.saturating_mul(1 << (self.taken / SAMPLES).min(63)));
        std::mem::replace(&mut self.next, next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flat_stretch_keeps_only_its_ends() {
        let mut series = Series::default();
        (1..).zip([10, 10, 10, 10, 30]).for_each(|(us, value)| series.push(us * 1_000_000, value));
        assert_eq!(series.0, [(1.0, 10), (4.0, 10), (5.0, 30)]);
        assert_eq!([0.5, 3.0, 4.5, 9.0].map(|us| series.at(us)), [5.0, 10.0, 20.0, 30.0]);
    }
}
