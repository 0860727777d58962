//! Registered memory: protection domains, keys and bounds.
//!
//! This module decides who may touch which host addresses. Touching them is left to a [`Memory`].

mod regions;
mod spans;
mod windows;

pub use regions::{Denied, MAX_REGIONS, Regions, Registration};
pub use spans::{Payloads, Source};
pub(crate) use spans::{Span, scatter, scatter_run};
pub use windows::{Binding, WindowKind};

/// Opens a region to whoever knows it. The same key serves local and remote access.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key(pub u32);

/// A protection domain. A queue pair reaches only the regions of its own domain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DomainId(pub u64);

bitflags::bitflags! {
    /// What may be done to a region, besides reading it locally.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Receives, READs and atomics posted here may store their results in it.
        const LOCAL_WRITE = 1;
        /// Peers may WRITE it.
        const REMOTE_WRITE = 2;
        /// Peers may READ it.
        const REMOTE_READ = 4;
        /// Peers may run atomics on it.
        const REMOTE_ATOMIC = 8;
        /// Windows may be bound to it.
        const BIND = 16;
    }
}

impl Access {
    /// Every right that a peer can have.
    pub const REMOTE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_READ).union(Self::REMOTE_ATOMIC);
}

/// A range of local registered memory, as a work request names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// The first byte, in the region's own addresses.
    pub address: u64,
    /// The number of bytes.
    pub len: u32,
    /// The region's key.
    pub key: Key,
}

/// An atomic operation on eight aligned bytes, in the host's byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic {
    /// Adds, wrapping.
    FetchAdd(u64),
    /// Replaces the value if it is the expected one.
    CompareSwap {
        /// The value that must be there.
        expected: u64,
        /// Its replacement.
        new: u64,
    },
}

impl Atomic {
    /// The value that the operation leaves where it found `original`.
    pub fn apply(self, original: u64) -> u64 {
        match self {
            Self::FetchAdd(addend) => original.wrapping_add(addend),
            Self::CompareSwap { expected, new } if expected == original => new,
            Self::CompareSwap { .. } => original,
        }
    }
}

/// Memory that was registered is no longer there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("registered memory is gone")]
pub struct Fault;

/// The host's memory. It is only ever given ranges that lie inside a live [`Registration`].
pub trait Memory {
    /// Copies from `address` to fill `out`.
    fn read(&self, address: u64, out: &mut [u8]) -> Result<(), Fault>;

    /// Copies `bytes` to `address`.
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault>;

    /// Applies `atomic` at `address`, a multiple of eight, and returns the value from before.
    fn atomic(&mut self, address: u64, atomic: Atomic) -> Result<u64, Fault>;

    /// Copies `bytes` to `address`, a multiple of eight, so that nobody sees only some of them.
    fn store(&mut self, address: u64, bytes: [u8; 8]) -> Result<(), Fault> {
        self.write(address, &bytes)
    }
}
