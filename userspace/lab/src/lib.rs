//! Throw-away hosts and networks to run anyrdma on.

mod namespace;
mod pair;

pub use namespace::{Error, Namespace, enter_user_namespace, may_make_namespaces};
pub use pair::{Host, Pair, Wiring};
