//! RDMA on an ordinary Linux network interface.
//!
//! An [`Endpoint`] speaks RoCEv2 through AF_XDP, UDP sockets or shared memory, from inside your process. Posting and
//! polling drive it on the calling thread, and a sleeping thread takes over whenever they stop.
//! The same endpoint speaks Unified Bus through [`ub`], and [`reflect`] has completions that mean
//! "committed" over either.
//!
//! ```no_run
//! use std::net::TcpStream;
//! use std::time::Duration;
//! use anyrdma::{Config, Endpoint, QpOptions, Request};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let endpoint = Endpoint::open(&Config::load(None)?)?;
//! let completions = endpoint.completion_queue(256)?;
//! let mut qp = endpoint.domain().queue_pair(&completions, QpOptions::default())?;
//! qp.handshake(&TcpStream::connect("192.0.2.1:7471")?)?;
//! qp.post(Request::send(b"hello"))?;
//! completions.wait(Duration::from_secs(5))?;
//! # Ok(())
//! # }
//! ```
//!
//! Handles may be shared between threads, and dropped in any order. A forked child may drop those
//! that it inherits and open an endpoint of its own, but using them there panics.

#![deny(unsafe_code)]

mod api;
mod capture;
mod config;
pub mod doctor;
mod engine;
mod error;
mod fork;
mod gids;
mod helper;
mod host;
mod link;
mod lock;
mod memory;
pub mod raw;
pub mod reflect;
mod share;
pub mod telemetry;
pub mod ub;

pub use anyrdma_protocol::memory::{Access, Key};
pub use anyrdma_protocol::roce::cm::{Cause, Reason};
pub use anyrdma_protocol::roce::{
    Completion, CompletionKind, Error as Refusal, Event, Failure, GRH_LEN, State, Status, limits,
};
pub use anyrdma_protocol::wire::roce::{Mtu, Psn, Qpn, RnrDelay, Service};
pub use anyrdma_protocol::{congestion, multipath, plugin};
pub use api::{
    CompletionQueue, ConnectRequest, Connection, Counters, Data, Destination, Domain, Endpoint,
    Listener, QpAddress, QpOptions, QueuePair, Region, RemoteRegion, Request, SharedReceiveQueue,
    Slice,
};
pub use config::{AllowList, Config, LinkChoice};
pub use error::{Error, QpFailure, Result};
pub use gids::GidLayout;
pub use link::{LinkCounters, LinkKind, XdpMode};
