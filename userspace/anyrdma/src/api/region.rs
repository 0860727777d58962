//! Registered memory that cannot be freed while it is in flight.

use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use anyrdma_protocol::memory::{DomainId, Memory, Registration, Segment};
use memmap2::{MmapOptions, MmapRaw};

use super::Handle;
use crate::memory::{HostMemory, pointer};
use crate::raw::random;
use crate::{Access, Domain, Error, Key, RemoteRegion, Result};

/// Long copies let go of the engine after this many bytes, so that traffic goes on.
const COPY_STEP: usize = 64 << 10;

/// Memory that requests and peers can use.
///
/// Dropping it shuts peers out at once. The memory itself stays until all work that was posted
/// with it has finished. Since a peer may write at any time, [`read`](Self::read) and
/// [`write`](Self::write) copy; [`bytes_mut`](Self::bytes_mut) borrows when that is safe.
#[derive(Debug)]
pub struct Region {
    pub(crate) handle: Handle,
    domain: DomainId,
    key: Key,
    host_address: u64,
    len: usize,
    access: Access,
}

impl Region {
    pub(super) fn new(domain: &Domain, len: usize, access: Access) -> Result<Self> {
        let mapping = MmapOptions::new().len(len.max(1)).map_anon();
        let mapping =
            MmapRaw::from(mapping.map_err(Error::system(format!("allocate {len} bytes")))?);
        let host_address = mapping.as_mut_ptr().expose_provenance() as u64;
        // Peers see offsets, which tell them nothing of this process's layout.
        let registration =
            Registration { domain: domain.id, address: 0, host_address, len: len as u64, access };
        let mut keys = random::<8>()?.into_iter();
        let key = domain.handle.with(|engine| {
            let key = engine.device.register(registration, || keys.next().unwrap_or(0))?;
            engine.mappings.insert(host_address, mapping);
            Ok::<_, Error>(key)
        })?;
        Ok(Self {
            handle: domain.handle.clone(),
            domain: domain.id,
            key,
            host_address,
            len,
            access,
        })
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What a peer needs in order to reach the region. Whoever has it has the region's rights.
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion { address: 0, len: self.len as u64, key: self.key }
    }

    /// Like [`remote`](Self::remote), if the region is in `domain`.
    pub(crate) fn remote_in(&self, domain: &Domain) -> Result<RemoteRegion> {
        let elsewhere = crate::Refusal::Argument("the region belongs to another protection domain");
        if self.domain == domain.id { Ok(self.remote()) } else { Err(elsewhere.into()) }
    }

    pub(crate) fn domain(&self) -> Domain {
        Domain { handle: self.handle.clone(), id: self.domain }
    }

    pub(crate) fn allows(&self, access: Access) -> bool {
        self.access.contains(access)
    }

    /// A part of the region, for a request.
    ///
    /// # Panics
    /// If `range` is not inside the region.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Slice<'_> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        self.assert_holds(start..end);
        // A longer slice is past every message limit too, and fails or is cut in the same way.
        let len = u32::try_from(end - start).unwrap_or(u32::MAX);
        Slice {
            segment: Segment { address: start as u64, len, key: self.key },
            region: PhantomData,
        }
    }

    /// Copies from `offset` to fill `out`. No packet lands during a copy of up to 64 KiB.
    ///
    /// # Panics
    /// If the range is not inside the region.
    pub fn read(&self, offset: usize, out: &mut [u8]) {
        for (address, step) in self.steps(offset, out.len()).zip(out.chunks_mut(COPY_STEP)) {
            let copied = self.handle.with(|_| HostMemory.read(address, step));
            debug_assert!(copied.is_ok());
        }
    }

    /// Copies `bytes` to `offset`. No packet lands or leaves during a copy of up to 64 KiB.
    ///
    /// # Panics
    /// If the range is not inside the region.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        for (address, step) in self.steps(offset, bytes.len()).zip(bytes.chunks(COPY_STEP)) {
            let copied = self.handle.with(|_| HostMemory.write(address, step));
            debug_assert!(copied.is_ok());
        }
    }

    /// A copy of the whole region.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.read(0, &mut bytes);
        bytes
    }

    /// The bytes themselves, unless peers have access or posted work still uses the region.
    #[allow(unsafe_code, reason = "it lends registered memory")]
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        if self.access.intersects(Access::REMOTE)
            || self.handle.with(|engine| engine.device.is_in_use(self.key))
        {
            return None;
        }
        // SAFETY: the mapping lives at least as long as `self`. No peer or posted work can reach
        // it, and posting needs a `Slice`, which cannot exist while `self` is borrowed mutably.
        Some(unsafe { std::slice::from_raw_parts_mut(pointer(self.host_address), self.len) })
    }

    fn steps(&self, offset: usize, len: usize) -> impl Iterator<Item = u64> {
        self.assert_holds(offset..offset.saturating_add(len));
        (self.host_address + offset as u64..).step_by(COPY_STEP)
    }

    #[inline]
    fn assert_holds(&self, range: Range<usize>) {
        assert!(
            range.start <= range.end && range.end <= self.len,
            "{range:?} is outside a region of {} bytes",
            self.len
        );
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.handle.release(|engine| engine.device.retire(self.key));
    }
}

/// A part of a [`Region`].
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a> {
    pub(super) segment: Segment,
    region: PhantomData<&'a Region>,
}
