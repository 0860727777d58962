//! All paths in turn. One that has met a queue sits out a turn.

use std::sync::Arc;

use super::roster::{Roster, path_count};
use super::{Chooser, PathId, Policy};
use crate::Instant;
use crate::plugin::{Error, Parameters};

#[derive(Debug)]
struct Spray {
    count: u16,
}

#[derive(Debug)]
struct InTurn(Roster);

pub(super) fn build(parameters: &mut Parameters<'_>) -> Result<Arc<dyn Policy>, Error> {
    Ok(Arc::new(Spray { count: path_count(parameters)? }))
}

impl Policy for Spray {
    fn reorders(&self) -> bool {
        true
    }

    fn chooser(&self, home: PathId) -> Box<dyn Chooser> {
        self.chooser_among(home, 256)
    }

    fn chooser_among(&self, home: PathId, count: u16) -> Box<dyn Chooser> {
        Box::new(InTurn(Roster::new(home, self.count.min(count))))
    }
}

impl Chooser for InTurn {
    fn choose(&mut self, _: Instant) -> PathId {
        self.0.next()
    }

    fn choose_proven(&mut self, now: Instant) -> PathId {
        self.0.proven().unwrap_or_else(|| self.choose(now))
    }

    fn on_arrival(&mut self, _: Instant, path: PathId, has_met_queue: bool) {
        self.0.on_arrival(path, has_met_queue);
    }

    fn on_loss(&mut self, _: Instant, path: PathId) {
        self.0.on_loss(path);
    }

    fn on_idle(&mut self) {
        self.0.forget();
    }
}
