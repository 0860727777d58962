//! Path choice: one trait, and one file per policy.
//!
//! A path is a source port, which switches hash to pick a route. The link maps one to the other.

mod single;

use std::fmt::Debug;
use std::time::Duration;

use crate::Instant;
use crate::plugin;

/// The policies that can be chosen by name.
pub type Registry = plugin::Registry<dyn Policy>;

/// The policy that is used unless another is chosen.
pub const DEFAULT: &str = "single";

impl Default for Registry {
    fn default() -> Self {
        let mut registry = Self::new("path policy");
        registry.register("single", single::build);
        registry
    }
}

/// One of the 256 paths toward a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PathId(pub u8);

/// A path policy with its parameters.
pub trait Policy: Debug + Send + Sync {
    /// Whether packets may overtake each other. A standard peer takes that for loss, so connecting
    /// such a policy to one fails.
    fn reorders(&self) -> bool;

    /// The state for a new connection. `home` differs between connections, to spread them.
    fn chooser(&self, home: PathId) -> Box<dyn Chooser>;
}

/// Picks the paths of one connection.
pub trait Chooser: Debug + Send {
    /// The path for the next packet.
    fn choose(&mut self, now: Instant) -> PathId;

    /// A packet on `path` was acknowledged after `rtt`.
    fn on_ack(&mut self, _now: Instant, _path: PathId, _rtt: Duration) {}

    /// A packet on `path` was lost.
    fn on_loss(&mut self, _now: Instant, _path: PathId) {}
}
