//! Throw-away hosts and networks to run anyrdma on.

mod namespace;
mod pair;

pub use namespace::{Error, Namespace};
pub use pair::{Host, Pair, Wiring};
