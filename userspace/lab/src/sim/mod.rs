//! The simulator: real devices on a modelled fabric, on a clock that jumps from event to event.
//!
//! Nothing here knows how a transport works. A run depends only on its setup and its seed.

mod alarms;
mod field;
mod nic;
mod progress;
mod roce;
mod ub;
mod world;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use crate::scenario::{Protocol, Scenario, Setup};
use crate::{Mode, Results, Run};

pub(crate) use field::Simulated;

pub(crate) fn run(setup: &Setup, seed: u64) -> Run {
    match setup.endpoint.protocol {
        Protocol::Roce => world::run::<roce::Roce>(setup, seed),
        Protocol::Ub => world::run::<ub::UnifiedBus>(setup, seed),
    }
}

impl Scenario {
    /// Runs every variant with every seed, up to `jobs` at once. `on_progress` is told how many
    /// [`runs`](Self::runs) are done.
    pub fn simulate(&self, jobs: usize, mut on_progress: impl FnMut(usize)) -> Results {
        let (schedule, next) = (self.schedule(), AtomicUsize::new(0));
        let ((sender, runs), mut results) =
            (mpsc::sync_channel(0), Results::new(self, Mode::Simulated));
        let work = |sender: mpsc::SyncSender<_>| {
            while let Some(&(nth, seed)) = schedule.get(next.fetch_add(1, Ordering::Relaxed)) {
                let _ = sender.send((nth, run(&self.variants[nth], seed)));
            }
        };
        thread::scope(|scope| {
            for sender in std::iter::repeat_n(sender, jobs.clamp(1, schedule.len())) {
                scope.spawn(|| work(sender));
            }
            for (done, (nth, run)) in (1..).zip(runs) {
                results.add(self, nth, run);
                on_progress(done);
            }
        });
        results
    }
}
