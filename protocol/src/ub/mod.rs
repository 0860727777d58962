//! Unified Bus: jetties, and the transport channels that they share.
//!
//! [`Device`] owns them all. A jetty keeps nothing per peer, and a channel nothing per jetty, once
//! the work between them has finished.
//!
//! | Layer | Out | In |
//! |---|---|---|
//! | Transaction | `initiator`: a send queue's gates release each request's transactions | `target`: checks, places and answers |
//! | Transport | `channel`: takes turns, numbers packets and resends | `channel`: has early payload placed, and hands packets up in order |

mod channel;
mod completion;
mod counters;
mod device;
mod error;
mod initiator;
mod peers;
mod port;
mod request;
mod settings;
mod shared;
mod target;

pub use crate::roce::Data;
pub use crate::wire::ub::{Eid, Order};
pub use completion::{Completion, CompletionKind, JettyId, JfcId, JfrId, Status};
pub use counters::Counters;
pub use device::Device;
pub use error::Error;
pub use initiator::{AccessId, JettyState};
pub use peers::{PeerId, PeerStatus};
pub use port::{Incoming, IncomingRun, Link, Outlet, Route, Transmit, WayBack};
pub use request::{Atomic, Flags, Place, Recipient, Request, Then, Verb};
pub use settings::{GroupPolicy, JettySpec, Mode, Retransmission, Settings, limits};
pub use target::Export;
