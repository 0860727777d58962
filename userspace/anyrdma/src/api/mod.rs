//! The safe API: handles that own the engine's objects, and keep alive what those depend on.

mod address;
mod completion_queue;
mod connection;
mod endpoint;
mod handshake;
mod listener;
mod queue_pair;
mod receive_queue;
mod region;
mod request;

pub use address::{Destination, QpAddress, RemoteRegion};
pub(crate) use address::{field, not_a};
pub use completion_queue::CompletionQueue;
pub use connection::Connection;
pub use endpoint::{Counters, Domain, Endpoint};
pub(crate) use handshake::{patiently, swap_lines};
pub use listener::{ConnectRequest, Listener};
pub use queue_pair::{QpOptions, QueuePair};
pub use receive_queue::SharedReceiveQueue;
pub use region::{Region, Slice};
pub use request::{Data, Request};

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use anyrdma_protocol::roce;

use crate::Result;
use crate::engine::Runtime;

/// Keeps an endpoint open.
#[derive(Clone)]
pub(crate) struct Handle(Arc<Runtime>);

impl Handle {
    /// The IDs of one endpoint's objects mean something else on another.
    pub(crate) fn check_same(&self, other: &Self) -> Result<()> {
        if Arc::ptr_eq(&self.0, &other.0) {
            return Ok(());
        }
        Err(roce::Error::Argument("the objects belong to different endpoints").into())
    }
}

impl Deref for Handle {
    type Target = Runtime;

    #[inline]
    fn deref(&self) -> &Runtime {
        &self.0
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.interface.name.fmt(f)
    }
}
