//! Path choice: one trait, and one file per policy.
//!
//! A path is a source port, which switches hash to pick a route. The link maps one to the other.

mod reps;
mod roster;
mod single;
mod spray;
mod two_choice;

use std::fmt::Debug;
use std::time::Duration;

use crate::Instant;
use crate::plugin;

pub(crate) use single::Single;

/// The policies that can be chosen by name.
pub type Registry = plugin::Registry<dyn Policy>;

/// The policy that is used unless another is chosen.
pub const DEFAULT: &str = "two-choice";

impl Default for Registry {
    fn default() -> Self {
        let mut registry = Self::new("path policy");
        registry.register("reps", reps::build);
        registry.register("single", single::build);
        registry.register("spray", spray::build);
        registry.register("two-choice", two_choice::build);
        registry
    }
}

/// One of the 256 paths toward a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PathId(pub u8);

/// A path policy with its parameters.
pub trait Policy: Debug + Send + Sync {
    /// Whether packets may overtake each other. A standard RoCE peer takes that for loss, so toward one
    /// such a policy gives way to `single`.
    fn reorders(&self) -> bool;

    /// The state for a new connection. `home` differs between connections, to spread them.
    fn chooser(&self, home: PathId) -> Box<dyn Chooser>;

    /// The same on a link where only `count` paths in a row differ.
    fn chooser_among(&self, home: PathId, _count: u16) -> Box<dyn Chooser> {
        self.chooser(home)
    }
}

/// Picks the paths of one connection.
pub trait Chooser: Debug + Send {
    /// The path for the next packet, or for the next chunk of them.
    fn choose(&mut self, now: Instant) -> PathId;

    /// The path for a packet that others wait for: one that is resent, or asks for credit.
    fn choose_proven(&mut self, now: Instant) -> PathId {
        self.choose(now)
    }

    /// A packet on `path` was acknowledged after `rtt`. Only some are timed.
    fn on_ack(&mut self, _now: Instant, _path: PathId, _rtt: Duration) {}

    /// A packet on `path` has arrived. It has met a queue if it was marked or trimmed.
    fn on_arrival(&mut self, _now: Instant, _path: PathId, _has_met_queue: bool) {}

    /// A packet on `path` was lost.
    fn on_loss(&mut self, _now: Instant, _path: PathId) {}

    /// A peer that answers probes has left one on `path` unanswered.
    fn on_silence(&mut self, now: Instant, path: PathId) {
        self.on_loss(now, path);
    }

    /// The connection has gone quiet, so what was learnt is stale, and its memory can go.
    fn on_idle(&mut self) {}
}
