//! Networks to run anyrdma on, and verdicts on what they show.
//!
//! A [`Scenario`] describes a `fabric`, a `workload` and the variants to compare. `sim` runs each on
//! virtual time, with the very devices that a real endpoint has. `real` runs it on real endpoints:
//! on hosts of their own, or in the namespaces that `live` joins by the same fabric in real time.
//! All three give [`Results`], which `compare` judges and `report` writes out.
//!
//! [`probe`] measures a fabric that it knows nothing of, and weighs what may be wrong with it.

#![deny(unsafe_code)]

mod compare;
mod fabric;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod live;
mod namespace;
mod pair;
pub mod pattern;
pub mod probe;
mod real;
mod report;
mod results;
mod scenario;
mod sim;
mod workload;

pub use compare::{Comparison, Metric, Verdict};
pub use live::{Lab, LiveOptions, Standing, Tally};
pub use namespace::{Error, Namespace, enter_user_namespace, may_make_namespaces};
pub use pair::{Host, Pair, Wiring};
pub use real::{Failure, Hosts};
pub use results::{
    Build, Figures, FlowResult, FlowTrace, Mode, PathLoad, Real, Results, Row, Run, Series, Trace,
    VariantResult,
};
pub use scenario::{Choices, Mistake, Plugins, Scenario};
