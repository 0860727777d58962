//! Unified Bus, on the same endpoints and regions as RoCE.
//!
//! A [`Jetty`] reaches any peer without connecting: each request names an imported jetty or segment,
//! and all jetties between two endpoints share a channel that is set up on first use. Requests are
//! unordered unless they ask for order. A [`RemoteSegment`] also has blocking loads and stores.
//!
//! ```no_run
//! use std::time::Duration;
//! use anyrdma::ub::{JettyOptions, Request};
//! use anyrdma::{Config, Endpoint};
//!
//! # fn main() -> anyrdma::Result<()> {
//! # let address = String::new();
//! let ub = Endpoint::open(&Config::load(None)?)?.domain().ub()?;
//! let remote = ub.import_segment(&address.parse()?)?;
//! let ticket: u64 = remote.fetch_add(0, 1)?;
//!
//! let jfc = ub.jfc(256)?;
//! let jetty = ub.jetty(&jfc, JettyOptions::default())?;
//! jetty.post(Request::write(b"data", remote.at(64)).relaxed().unsignalled())?;
//! jetty.post(Request::write(&ticket.to_ne_bytes(), remote.at(8)).strong())?;
//! jfc.wait(Duration::from_secs(5))?;
//! # Ok(())
//! # }
//! ```

mod address;
mod context;
mod jetty;
mod queues;
mod remote;
mod request;
mod segment;

pub use address::{JettyAddress, SegmentAddress};
pub use anyrdma_protocol::ub::{
    Atomic, Completion, CompletionKind, Counters, Eid, Error as Refusal, GroupPolicy, JettyId,
    JettyState, Mode, Order, Retransmission, Status, limits,
};
pub use context::Context;
pub use jetty::{Jetty, JettyGroup, JettyOptions};
pub use queues::{Jfc, Jfr};
pub use remote::{Path, RemoteJetty};
pub use request::Request;
pub(crate) use segment::Export;
pub use segment::{Place, Plain, RemoteSegment, Segment, Word};
