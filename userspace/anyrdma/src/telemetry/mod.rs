//! What endpoints are doing, for `anyrdma top`, for Prometheus, and for your own `metrics` recorder.
//!
//! The datapath keeps plain counters, and nothing is published until somebody asks.
//!
//! ```no_run
//! # let endpoint = anyrdma::Endpoint::open(&anyrdma::Config::default())?;
//! // With a recorder installed, as often as you like:
//! endpoint.status().record();
//! # Ok::<(), anyrdma::Error>(())
//! ```

mod exposition;
mod prometheus;
mod record;
mod reporter;
mod status;
mod stream;
mod survey;

pub(crate) use reporter::Reporter;
pub use status::{Connection, Path, Status};
pub use survey::{Survey, survey_host};
