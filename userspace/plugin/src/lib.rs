//! The empty plug-in. `make build PLUGIN=DIR` puts the crate in `DIR` in its place.

#![forbid(unsafe_code)]

use anyrdma_protocol::{congestion, multipath};

/// Adds congestion algorithms and path policies to those that every setting can name.
pub fn register(_: &mut congestion::Registry, _: &mut multipath::Registry) {}
