//! The simulator: real devices on a modelled fabric, on a clock that jumps from event to event.
//!
//! Nothing here knows how a transport works. A run depends only on its setup and its seed.

mod nic;
mod progress;
mod roce;
mod ub;
mod world;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::results::VariantResult;
use crate::scenario::{Protocol, Scenario};

impl Scenario {
    /// Runs every variant with every seed, up to `jobs` at once.
    pub fn simulate(&self, jobs: usize) -> Vec<VariantResult> {
        let seeds = |(nth, setup): (usize, &crate::scenario::Setup)| {
            let first = u64::from(setup.seed);
            (first..first + u64::from(setup.seeds)).map(move |seed| (nth, seed))
        };
        let (work, next) =
            (Vec::from_iter(self.variants.iter().enumerate().flat_map(seeds)), AtomicUsize::new(0));
        let worker = || {
            let share = std::iter::from_fn(|| work.get(next.fetch_add(1, Ordering::Relaxed)));
            Vec::from_iter(share.map(|&(nth, seed)| match self.variants[nth].endpoint.protocol {
                Protocol::Roce => (nth, world::run::<roce::Roce>(&self.variants[nth], seed)),
                Protocol::Ub => (nth, world::run::<ub::UnifiedBus>(&self.variants[nth], seed)),
            }))
        };
        let mut runs: Vec<_> = thread::scope(|scope| {
            let workers =
                Vec::from_iter((0..jobs.clamp(1, work.len().max(1))).map(|_| scope.spawn(worker)));
            workers
                .into_iter()
                .flat_map(|worker| {
                    worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .collect()
        });
        runs.sort_by_key(|(_, run)| run.figures.seed);
        let mut results = Vec::from_iter(
            self.variants
                .iter()
                .map(|setup| VariantResult { variant: setup.name.clone(), runs: Vec::new() }),
        );
        runs.into_iter().for_each(|(nth, run)| results[nth].runs.push(run));
        results
    }
}
