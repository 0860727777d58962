//! RoCEv2 queue pairs: RC, UC and UD.
//!
//! [`Device`] owns them all. Within one queue pair, work flows like this:
//!
//! | Direction | Path |
//! |---|---|
//! | Out | `send_queue`, then `requester` (RC) or `unreliable` (UC, UD), then the [`Outlet`] |
//! | In | `responder` (RC) or `unreliable`, then `inbox`, memory and a completion queue |
//!
//! Two anyrdma ends of an RC connection find each other through `discovery`. Each then puts an
//! `intake` before its responder and before its requester, which restores the order of packets.

mod attributes;
pub mod cm;
mod completion;
mod counters;
mod device;
mod discovery;
mod failure;
mod inbox;
mod intake;
mod port;
mod queue_pair;
mod request;
mod requester;
mod resources;
mod responder;
mod send_queue;
mod unreliable;
mod work_queue;

pub use attributes::{
    Adjustment, Capacity, Peer, QpSpec, QpStatus, ReceiveSettings, Receives, SendSettings, State,
    Transition, limits,
};
pub use completion::{Completion, CompletionKind, CqId, Event, Status, Trigger};
pub use counters::Counters;
pub use device::Device;
pub use failure::{Error, Failure, Invalid};
pub use port::{Incoming, IncomingRun, Outlet, RouteId, Transmit};
pub use request::{Data, Destination, Flags, Remote, SendRequest, Verb};
pub use resources::SrqId;
pub use unreliable::GRH_LEN;
