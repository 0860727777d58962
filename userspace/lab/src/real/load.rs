//! How much of a core this process's threads want.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::time::Instant;

/// By thread, the nanoseconds for which it has run or waited for a core, when a run started.
pub(crate) struct Load(BTreeMap<OsString, u64>, Instant);

impl Load {
    pub(crate) fn measure(origin: Instant) -> Self {
        let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        let demands = threads.filter_map(|thread| {
            let counts = fs::read_to_string(thread.path().join("schedstat")).ok()?;
            Some((
                thread.file_name(),
                counts.split(' ').take(2).filter_map(|count| count.parse::<u64>().ok()).sum(),
            ))
        });
        Self(demands.collect(), origin.min(Instant::now()))
    }

    /// The largest share of the time until `now` that any thread has wanted a core for.
    pub(crate) fn busiest(&self, now: Instant) -> Option<f64> {
        let rises = Self::measure(now)
            .0
            .into_iter()
            .filter_map(|(thread, demand)| demand.checked_sub(*self.0.get(&thread)?));
        Some(rises.max()? as f64 / (now - self.1).as_nanos() as f64)
    }
}
