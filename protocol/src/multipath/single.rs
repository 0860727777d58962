//! One path, as standard RoCE expects. Between two of our own ends, a dead one is left for the next.

use std::sync::Arc;

use super::{Chooser, PathId, Policy};
use crate::Instant;
use crate::plugin::{Error, Parameters};

/// Probes also go unanswered behind a long queue, and moving then would reorder packets for nothing.
const SILENCES_TO_MOVE: u8 = 4;

#[derive(Debug)]
pub(crate) struct Single;

#[derive(Debug)]
struct Home {
    path: PathId,
    silences: u8,
}

/// With the parameter `path`. It stays there whatever happens, so as to test that path.
#[derive(Clone, Copy, Debug)]
struct Pinned(PathId);

pub(super) fn build(parameters: &mut Parameters<'_>) -> Result<Arc<dyn Policy>, Error> {
    Ok(match parameters.optional_number("path", 0.0..=255.0)? {
        Some(path) => Arc::new(Pinned(PathId(path as u8))),
        None => Arc::new(Single),
    })
}

impl Policy for Pinned {
    fn reorders(&self) -> bool {
        false
    }

    fn chooser(&self, _: PathId) -> Box<dyn Chooser> {
        Box::new(*self)
    }
}

impl Chooser for Pinned {
    fn choose(&mut self, _: Instant) -> PathId {
        self.0
    }
}

impl Policy for Single {
    fn reorders(&self) -> bool {
        false
    }

    fn chooser(&self, home: PathId) -> Box<dyn Chooser> {
        Box::new(Home { path: home, silences: 0 })
    }
}

impl Chooser for Home {
    fn choose(&mut self, _: Instant) -> PathId {
        self.path
    }

    fn on_arrival(&mut self, _: Instant, _: PathId, _: bool) {
        self.silences = 0;
    }

    fn on_silence(&mut self, _: Instant, _: PathId) {
        self.silences += 1;
        if self.silences == SILENCES_TO_MOVE {
            *self = Self { path: PathId(self.path.0.wrapping_add(1)), silences: 0 };
        }
    }
}
