//! `libibverbs.so.1` on top of anyrdma, with the code behind `librdmacm.so.1`.
//!
//! There is no protocol logic here, only translation. Each C object is the first field of a boxed
//! struct of ours. `build/exports.txt` lists the exports.
//!
//! # Safety
//! Every unsafe function has one contract, which is that of its man page: each pointer is null or
//! names a live object of its type, and no object is destroyed while another call uses it. The
//! unsafe blocks in such a function rely on that alone, unless they say otherwise. One in a safe
//! function has no contract to lean on, and so gives its own reason.
//!
//! # Locks
//! The engine hands out events under its own lock. So never call it while holding the lock of an
//! event queue or of the table of targets.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the contract above covers them")]

mod abi;
mod address;
mod async_events;
mod call;
mod cm;
mod cq;
mod device;
mod events;
mod files;
#[forbid(unsafe_code)]
mod log;
mod memory;
#[forbid(unsafe_code)]
mod names;
mod nic;
mod qp;
mod query;
mod recent;
#[forbid(unsafe_code)]
mod section;
mod srq;
mod unsupported;

/// The functions that are exported by name.
mod entry {
    pub(crate) use crate::address::*;
    pub(crate) use crate::async_events::*;
    pub(crate) use crate::cm::entry::*;
    pub(crate) use crate::cq::*;
    pub(crate) use crate::device::*;
    pub(crate) use crate::memory::*;
    pub(crate) use crate::names::*;
    pub(crate) use crate::qp::*;
    pub(crate) use crate::query::*;
    pub(crate) use crate::recent::*;
    pub(crate) use crate::srq::*;
}

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
