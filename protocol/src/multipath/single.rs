//! One path for the life of a connection, as standard RoCE expects.

use std::sync::Arc;

use super::{Chooser, PathId, Policy};
use crate::Instant;
use crate::plugin::{Error, Parameters};

#[derive(Debug)]
struct Single;

#[derive(Debug)]
struct Home(PathId);

pub(super) fn build(_: &mut Parameters<'_>) -> Result<Arc<dyn Policy>, Error> {
    Ok(Arc::new(Single))
}

impl Policy for Single {
    fn reorders(&self) -> bool {
        false
    }

    fn chooser(&self, home: PathId) -> Box<dyn Chooser> {
        Box::new(Home(home))
    }
}

impl Chooser for Home {
    fn choose(&mut self, _: Instant) -> PathId {
        self.0
    }
}
