//! What anyrdma puts on the wire, and why.
//!
//! This crate has no I/O, clock, thread or global state. A [`roce::Device`] or a [`ub::Device`]
//! takes packets and the time, and yields packets, deadlines and completions, so the engine and the
//! tests drive the very same code. A received packet passes through [`wire`], then [`roce`] or
//! [`ub`], then [`memory`].

#![forbid(unsafe_code)]

pub mod congestion;
pub mod delivery;
mod index;
pub mod memory;
pub mod meter;
pub mod multipath;
pub mod plugin;
pub mod roce;
mod schedule;
pub mod text;
mod time;
pub mod ub;
pub mod wire;

pub use time::Instant;
