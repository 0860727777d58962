//! Networks to run anyrdma on: modelled ones, and throw-away namespaces.
//!
//! A [`Scenario`] describes a `fabric`, a `workload` and the variants to compare. `sim` runs each on
//! virtual time, with the very devices that a real endpoint has.

mod fabric;
mod namespace;
mod pair;
mod results;
mod scenario;
mod sim;
mod workload;

pub use namespace::{Error, Namespace, enter_user_namespace, may_make_namespaces};
pub use pair::{Host, Pair, Wiring};
pub use results::{Figures, FlowResult, Row, Run, Timeline, VariantResult};
pub use scenario::{Mistake, Plugins, Scenario};
