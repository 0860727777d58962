//! The time between the stages of reflected writes.

use std::fmt;

use anyrdma::reflect::Timeline;
use hdrhistogram::Histogram;
use serde::ser::{Serialize, Serializer};
use serde_json::json;

const STEPS: [&str; 3] = ["posted_to_delivered", "delivered_to_visible", "visible_to_committed"];
const BAR: u64 = 12;

/// Of nanoseconds.
#[derive(Debug)]
pub(super) struct Histograms([Histogram<u64>; 3]);

/// Up to a minute, in nanoseconds, to three digits.
pub(super) fn of_times() -> anyhow::Result<Histogram<u64>> {
    Ok(Histogram::new_with_max(60_000_000_000, 3)?)
}

pub(super) fn micros(times: &Histogram<u64>, quantile: f64) -> f64 {
    times.value_at_quantile(quantile) as f64 / 1e3
}

/// Bucket `n` has the times over the last one's, up to 2^n us.
fn buckets(times: &Histogram<u64>) -> Vec<u64> {
    let bucket = |nanos: u64| nanos.div_ceil(1000).next_power_of_two().ilog2() as usize;
    let mut counts = vec![0; bucket(times.max()) + 1];
    for value in times.iter_recorded() {
        counts[bucket(value.value_iterated_to())] += value.count_at_value();
    }
    counts
}

impl Histograms {
    pub(super) fn new() -> anyhow::Result<Self> {
        Ok(Self([of_times()?, of_times()?, of_times()?]))
    }

    pub(super) fn record(&mut self, Timeline { delivery, check, decision, .. }: Timeline) {
        for (times, time) in self.0.iter_mut().zip([delivery, check, decision]) {
            times.saturating_record(time.as_nanos() as u64);
        }
    }
}

impl Serialize for Histograms {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(STEPS.iter().zip(&self.0).map(|(step, times)| {
            let [p50, p99, max] = [0.5, 0.99, 1.0].map(|quantile| micros(times, quantile));
            (step, json!({ "p50": p50, "p99": p99, "max": max, "buckets": buckets(times) }))
        }))
    }
}

impl fmt::Display for Histograms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |name: &str, cells: [String; 3]| {
            let [a, b, c] = cells;
            format!("{name:>8}  {a:<24}{b:<24}{c}").trim_end().to_owned()
        };
        let (counts, total) = (self.0.each_ref().map(buckets), self.0[0].len().max(1));
        let mut rows = vec![row("us up to", STEPS.map(|step| step.replace('_', " ")))];
        for bucket in 0..counts.iter().map(Vec::len).max().unwrap_or(0) {
            let cells = counts.each_ref().map(|counts| match counts.get(bucket) {
                None | Some(0) => String::new(),
                Some(count) => format!("{count:>9} {}", "#".repeat((count * BAR / total) as usize)),
            });
            rows.push(row(&(1_u64 << bucket).to_string(), cells));
        }
        for (name, quantile) in [("p50", 0.5), ("p99", 0.99)] {
            rows.push(row(
                name,
                self.0.each_ref().map(|times| format!("{:>9.1} us", micros(times, quantile))),
            ));
        }
        f.write_str(&rows.join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_double_from_one_microsecond() {
        let mut times = of_times().unwrap();
        [0, 1000, 1001, 2000, 7900].iter().for_each(|&nanos| times.record(nanos).unwrap());
        assert_eq!(buckets(&times), [2, 2, 0, 1]);
    }
}
