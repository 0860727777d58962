//! Segments: ours, and a peer's with their loads, stores and atomics.

use std::convert::Infallible;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use anyrdma_protocol::ub::{self, Then, Verb};

use super::remote::Peer;
use super::{Atomic, Context, Path, Refusal, SegmentAddress, Status, limits};
use crate::api::Handle;
use crate::engine::Awaited;
use crate::{Data, Error, Region, Result};

/// For a peer that acknowledges and never answers. A silent one fails its channel after 255 times
/// `ub_timeout`, which by default is much sooner.
const ACCESS_TIMEOUT: Duration = Duration::from_secs(30);

/// A [`Region`] that peers can reach through Unified Bus. RoCE can go on using it too.
#[derive(Debug)]
pub struct Segment {
    export: Export,
    region: Region,
}

/// The token to a region, for as long as this lives.
#[derive(Debug)]
pub(crate) struct Export {
    handle: Handle,
    pub(crate) address: SegmentAddress,
}

impl Export {
    pub(crate) fn new(context: &Context, region: &Region) -> Result<Self> {
        let (handle, remote) = (context.handle().clone(), region.remote_in(&context.domain)?);
        let ub::Export { token_id, token } =
            handle.with_ub(|ub, _| ub.export(context.domain.id, remote.key))?;
        let start = ub::Place { address: remote.address, room: remote.len, token_id, token };
        Ok(Self { handle, address: SegmentAddress { home: context.home, start } })
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let ub::Place { token_id, token, .. } = self.address.start;
        self.handle.release(|engine| engine.ub_parts().0.unexport(ub::Export { token_id, token }));
    }
}

impl Segment {
    pub(super) fn new(context: &Context, region: Region) -> Result<Self> {
        Ok(Self { export: Export::new(context, &region)?, region })
    }

    /// What a peer needs in order to reach it.
    pub fn address(&self) -> SegmentAddress {
        self.export.address
    }

    /// See [`Region::bytes_mut`].
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        self.region.bytes_mut()
    }
}

impl Deref for Segment {
    type Target = Region;

    #[inline]
    fn deref(&self) -> &Region {
        &self.region
    }
}

impl<'a> From<&'a Segment> for Data<'a> {
    fn from(segment: &'a Segment) -> Self {
        segment.slice(..).into()
    }
}

/// A peer's segment, from [`Context::import_segment`].
///
/// Its loads, stores and atomics each take one packet and no queue, and return once the peer has
/// executed them. So those of one thread keep their order, and none is ever seen in part. They are
/// not ordered with any jetty's requests. Offsets count bytes, and values are in this host's order.
#[derive(Clone, Debug)]
pub struct RemoteSegment {
    pub(super) peer: Arc<Peer>,
    pub(super) start: ub::Place,
}

/// A place in a [`RemoteSegment`], for a request.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub(super) peer: &'a Peer,
    pub(super) inner: ub::Place,
}

/// Its start.
impl<'a> From<&'a RemoteSegment> for Place<'a> {
    #[inline]
    fn from(segment: &'a RemoteSegment) -> Self {
        segment.at(0)
    }
}

macro_rules! fetch_operations {
    ($($(#[$doc:meta])* $name:ident $kind:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name<T: Word>(&self, offset: u64, operand: T) -> Result<T> {
            self.atomic(offset, Atomic::$kind(operand.into()))
        }
    )*};
}

impl RemoteSegment {
    /// The size in bytes.
    pub fn len(&self) -> u64 {
        self.start.room
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What carries the traffic to it.
    pub fn path(&self) -> Result<Path> {
        self.peer.path()
    }

    /// The part from `offset` on.
    #[inline]
    pub fn at(&self, offset: u64) -> Place<'_> {
        let ub::Place { address, room, .. } = self.start;
        let (address, room) = (address.saturating_add(offset), room.saturating_sub(offset));
        Place { peer: &self.peer, inner: ub::Place { address, room, ..self.start } }
    }

    /// The value at `offset`.
    #[inline]
    pub fn load<T: Plain>(&self, offset: u64) -> Result<T> {
        T::filled_by(|bytes| self.load_bytes(offset, bytes))
    }

    /// Puts `value` at `offset`.
    #[inline]
    pub fn store<T: Plain>(&self, offset: u64, value: T) -> Result<()> {
        self.store_bytes(offset, value.bytes().as_ref())
    }

    /// Fills `out`, of up to [`limits::ACCESS`] bytes, from `offset`.
    #[inline]
    pub fn load_bytes(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.fetch(&Verb::Read(self.at(offset).inner), out)
    }

    /// Puts up to [`limits::ACCESS`] bytes at `offset`.
    #[inline]
    pub fn store_bytes(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let access = self.begin(&Verb::Write(self.at(offset).inner, Then::Nothing), bytes)?;
        self.finish(access, &mut [])
    }

    /// Sets the aligned integer at `offset` to `new` if it is `expected`, and returns its old value.
    pub fn compare_swap<T: Word>(&self, offset: u64, expected: T, new: T) -> Result<T> {
        self.atomic(offset, Atomic::CompareSwap { expected: expected.into(), new: new.into() })
    }

    fetch_operations! {
        /// Replaces the aligned integer at `offset`, and returns its old value.
        swap Swap,
        /// Adds to the aligned integer at `offset`, wrapping, and returns its old value.
        fetch_add Add,
        /// Subtracts from the aligned integer at `offset`, wrapping, and returns its old value.
        fetch_sub Sub,
        /// ANDs into the aligned integer at `offset`, and returns its old value.
        fetch_and And,
        /// ORs into the aligned integer at `offset`, and returns its old value.
        fetch_or Or,
        /// XORs into the aligned integer at `offset`, and returns its old value.
        fetch_xor Xor,
    }

    fn atomic<T: Word>(&self, offset: u64, atomic: Atomic) -> Result<T> {
        T::filled_by(|old| self.fetch(&Verb::Atomic(self.at(offset).inner, atomic), old))
    }

    #[inline]
    fn fetch(&self, verb: &Verb, out: &mut [u8]) -> Result<()> {
        self.finish(self.begin(verb, out)?, out)
    }

    #[inline(always)]
    fn begin(&self, verb: &Verb, bytes: &[u8]) -> Result<ub::AccessId, Refusal> {
        self.peer.handle.try_with(|engine| engine.begin_access(self.peer.id, verb, bytes))
    }

    #[inline]
    fn finish(&self, access: ub::AccessId, out: &mut [u8]) -> Result<()> {
        let (handle, awaited, mut outcome) = (&self.peer.handle, Awaited::Access(access), None);
        let waited = handle.wait_for(awaited, ACCESS_TIMEOUT, || {
            let Ok(count) = handle.poll_for::<Infallible>(awaited, |engine| {
                let (ub, _) = engine.ub_parts();
                outcome = ub.is_done(access).then(|| ub.end_access(access, out)).flatten();
                Ok(outcome.iter().count())
            });
            Ok(count)
        });
        if waited.is_err() {
            outcome = handle.with_ub(|ub, _| ub.end_access(access, out));
        }
        match outcome.unwrap_or(Status::AckTimeout) {
            Status::Success => Ok(()),
            status => Err(Error::UbFailed { status, id: None }),
        }
    }
}

/// What can be loaded and stored: numbers, and byte arrays of up to [`limits::ACCESS`] bytes.
pub trait Plain: sealed::Bytes {}

/// What atomics work on: `u8`, `u16`, `u32` and `u64`.
pub trait Word: Plain + Into<u64> {}

mod sealed {
    pub trait Bytes: Sized {
        fn bytes(self) -> impl AsRef<[u8]>;
        fn filled_by<E>(fill: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<Self, E>;
    }
}

impl<const N: usize> sealed::Bytes for [u8; N] {
    fn bytes(self) -> impl AsRef<[u8]> {
        self
    }

    #[inline]
    fn filled_by<E>(fill: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<Self, E> {
        const { assert!(N <= limits::ACCESS as usize) };
        let mut bytes = [0; N];
        fill(&mut bytes).map(|()| bytes)
    }
}

impl<const N: usize> Plain for [u8; N] {}

macro_rules! numbers {
    ($($number:ty)*) => {$(
        impl sealed::Bytes for $number {
            fn bytes(self) -> impl AsRef<[u8]> {
                self.to_ne_bytes()
            }

            #[inline]
            fn filled_by<E>(fill: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<Self, E> {
                sealed::Bytes::filled_by(fill).map(Self::from_ne_bytes)
            }
        }

        impl Plain for $number {}
    )*};
}

numbers!(u8 u16 u32 u64 u128 i8 i16 i32 i64 i128 f32 f64);

impl Word for u8 {}
impl Word for u16 {}
impl Word for u32 {}
impl Word for u64 {}
