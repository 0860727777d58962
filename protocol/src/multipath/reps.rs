//! REPS (Bonato et al., 2024): a path that has just delivered without a mark is used again.
//!
//! Only when there is none does it draw a new one. The paper freezes that drawing after a timeout.
//! Here the paths that have lost packets sit out instead.

use std::collections::VecDeque;
use std::sync::Arc;

use super::roster::{Roster, path_count};
use super::{Chooser, PathId, Policy};
use crate::Instant;
use crate::plugin::{Error, Parameters};

#[derive(Debug)]
struct Reps {
    count: u16,
    ring: u16,
}

#[derive(Debug)]
struct Recycler {
    roster: Roster,
    /// Oldest first. Each is used once.
    good: VecDeque<PathId>,
    ring: u16,
}

pub(super) fn build(parameters: &mut Parameters<'_>) -> Result<Arc<dyn Policy>, Error> {
    let count = path_count(parameters)?;
    // One acknowledgement may return 32 paths.
    Ok(Arc::new(Reps { count, ring: parameters.number("ring", 32.0, 1.0..=1024.0)? as u16 }))
}

impl Policy for Reps {
    fn reorders(&self) -> bool {
        true
    }

    fn chooser(&self, home: PathId) -> Box<dyn Chooser> {
        self.chooser_among(home, 256)
    }

    fn chooser_among(&self, home: PathId, count: u16) -> Box<dyn Chooser> {
        Box::new(Recycler {
            roster: Roster::new(home, self.count.min(count)),
            good: VecDeque::new(),
            ring: self.ring,
        })
    }
}

impl Chooser for Recycler {
    fn choose(&mut self, _: Instant) -> PathId {
        self.good.pop_front().unwrap_or_else(|| self.roster.draw())
    }

    fn on_arrival(&mut self, _: Instant, path: PathId, has_met_queue: bool) {
        self.roster.on_arrival(path, has_met_queue);
        if !has_met_queue {
            if self.good.len() == self.ring.into() {
                self.good.pop_front();
            }
            self.good.push_back(path);
        }
    }

    fn on_loss(&mut self, _: Instant, path: PathId) {
        self.roster.on_loss(path);
        self.good.retain(|&good| good != path);
    }

    fn on_idle(&mut self) {
        self.roster.forget();
        self.good = VecDeque::new();
    }
}
