//! The simulator: real devices on a modelled fabric, on a clock that jumps from event to event.
//!
//! Nothing here knows how a transport works. A run depends only on its setup and its seed.

mod nic;
mod progress;
mod roce;
mod ub;
mod world;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use crate::scenario::{Protocol, Scenario};
use crate::{Mode, Results};

impl Scenario {
    /// Runs every variant with every seed, up to `jobs` at once. `on_progress` is told how many
    /// [`runs`](Self::runs) are done.
    pub fn simulate(&self, jobs: usize, mut on_progress: impl FnMut(usize)) -> Results {
        let (schedule, next) = (self.schedule(), AtomicUsize::new(0));
        let ((sender, runs), mut results) =
            (mpsc::sync_channel(0), Results::new(self, Mode::Simulated));
        let work = |sender: mpsc::SyncSender<_>| {
            while let Some(&(nth, seed)) = schedule.get(next.fetch_add(1, Ordering::Relaxed)) {
                let run = match self.variants[nth].endpoint.protocol {
                    Protocol::Roce => world::run::<roce::Roce>(&self.variants[nth], seed),
                    Protocol::Ub => world::run::<ub::UnifiedBus>(&self.variants[nth], seed),
                };
                let _ = sender.send((nth, run));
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
