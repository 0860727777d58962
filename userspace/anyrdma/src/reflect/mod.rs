//! Completions that mean "committed", whole records, and partial progress, over RoCE and Unified Bus.
//!
//! A plain completion says only that bytes reached the far side. Here the [`Target`] *reflects* each
//! [`Operation`]: it tells the [`Initiator`] when the bytes in its memory match the source's, and
//! then what its application has decided. [`Records`] change only as a whole, and [`partial`] has
//! large writes that can be used and resumed chunk by chunk.
//!
//! ```no_run
//! use std::net::TcpStream;
//! use std::time::Duration;
//! use anyrdma::reflect::*;
//!
//! # fn both(domain: &anyrdma::Domain, stream: &TcpStream) -> anyrdma::Result<()> {
//! const ORDER: Schema = Schema { tag: 7, version: 1 };
//!
//! // At one end:
//! let mut target = Target::accept(domain, stream, &Outcomes::new(), TargetOptions::default())?;
//! while let Some(delivery) = target.receive(Duration::MAX)? {
//!     if delivery.schema() == ORDER { delivery.accept() } else { delivery.reject("not an order") }
//! }
//!
//! // At the other:
//! let mut initiator = Initiator::connect(domain, stream, InitiatorOptions::default())?;
//! let id = initiator.post(Operation::send(b"two apples").schema(ORDER))?;
//! initiator.wait(id, Stage::Committed, Duration::from_secs(5)).into_result()?;
//! # Ok(())
//! # }
//! ```

mod attendant;
mod carrier;
mod flights;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod greeting;
mod initiator;
mod intake;
mod operation;
mod outcome;
mod outcomes;
pub mod partial;
mod queues;
mod records;
mod target;
mod wire;

pub use flights::Timeline;
pub use initiator::{Initiator, InitiatorOptions};
pub use operation::{Effect, Operation, OperationId, Schema};
pub use outcome::{Doubt, Outcome, Stage};
pub use outcomes::{Outcomes, Recollection};
pub use queues::Transport;
pub use records::{Record, Records};
pub use target::{Delivery, Target, TargetOptions};

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Refusal, Result};

/// The layer's limits.
pub mod limits {
    /// Operations that may be undecided at once on a connection.
    pub const DEPTH: usize = 256;
    /// The bytes that an operation takes in staging memory beside its own.
    pub const HEADER: usize = 48;
    /// The most staging memory of a connection.
    pub const STAGING: u32 = 256 << 20;
    /// The bytes of one record.
    pub const RECORD: u32 = 16 << 20;
    /// The bytes of a rejection's reason. A longer one is cut.
    pub const REASON: usize = 240;
    /// The connections whose outcomes a target remembers, open ones included.
    pub const CONNECTIONS: u32 = 1024;
    /// The latest outcomes of each that it remembers.
    pub const OUTCOMES: usize = 8192;
    /// The chunks of a partial write.
    pub const CHUNKS: u32 = 1 << 24;
}

fn check_limit(what: &'static str, asked: usize, limit: u32) -> Result<()> {
    if asked <= limit as usize {
        return Ok(());
    }
    Err(Refusal::Limit { what, asked: asked as u64, limit }.into())
}

/// The application may panic while it holds a delivery, whose destructor must then still work.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
