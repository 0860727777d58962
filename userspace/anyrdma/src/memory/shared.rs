//! Memory that others write at any moment, and whose file they can cut short.
//!
//! No reference into it is ever made: values are copied in and out, and checked afterwards.

use std::cell::Cell;
use std::io;
use std::os::fd::BorrowedFd;

use anyrdma_protocol::memory::Fault;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

use super::{guarded, pointer};

/// An access that faults reads as 0 or changes nothing, and is [remembered](Self::has_faulted).
pub(crate) struct SharedMemory {
    start: *mut u8,
    len: usize,
    is_all_open: bool,
    has_faulted: Cell<bool>,
}

// SAFETY: the mapping belongs to this value, and to no thread.
unsafe impl Send for SharedMemory {}

impl SharedMemory {
    pub(crate) fn map(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        Self::new(file, len, ProtFlags::READ | ProtFlags::WRITE)
    }

    /// Each part must be [opened](Self::open) before use. So `mlockall` does not fill the others.
    pub(crate) fn reserve(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        Self::new(file, len, ProtFlags::empty())
    }

    fn new(file: BorrowedFd<'_>, len: usize, rights: ProtFlags) -> io::Result<Self> {
        // A child with the mapping would keep the file's locks alive.
        let _no_forks = crate::fork::hold_off();
        // SAFETY: the kernel chooses the place, and the advice is about this mapping alone.
        unsafe {
            let start = mm::mmap(std::ptr::null_mut(), len, rights, MapFlags::SHARED, file, 0)?;
            let (is_all_open, has_faulted) = (!rights.is_empty(), Cell::new(false));
            let memory = Self { start: start.cast(), len, is_all_open, has_faulted };
            // A core dump would fill in every hole.
            let _ = mm::madvise(start, len, Advice::LinuxDontDump);
            Ok(mm::madvise(start, len, Advice::LinuxDontFork).map(|()| memory)?)
        }
    }

    pub(crate) fn open(&self, offset: usize, len: usize) -> io::Result<()> {
        if !self.is_all_open {
            let rights = MprotectFlags::READ | MprotectFlags::WRITE;
            // SAFETY: `at` checks that the range is in the mapping.
            unsafe { mm::mprotect(self.at(offset, len).cast(), len, rights) }?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn has_faulted(&self) -> bool {
        self.has_faulted.get()
    }

    /// Whatever was written before this value was stored shows afterwards.
    #[inline(always)]
    pub(crate) fn load(&self, offset: usize) -> u64 {
        // SAFETY: `at` and `word` check that the range is in the mapping, here and below.
        self.note(unsafe { guarded::load(self.word(offset)) })
    }

    #[inline(always)]
    pub(crate) fn store(&self, offset: usize, value: u64) {
        // SAFETY: see `load`.
        self.note(unsafe { guarded::store(self.word(offset), value) });
    }

    pub(crate) fn fetch_add(&self, offset: usize, addend: u64) -> u64 {
        // SAFETY: see `load`.
        self.note(unsafe { guarded::fetch_add(self.word(offset), addend) })
    }

    /// Returns whether the word was `expected`, and so is `new` now.
    #[inline]
    pub(crate) fn replace(&self, offset: usize, expected: u64, new: u64) -> bool {
        // SAFETY: see `load`.
        let found = unsafe { guarded::compare_swap(self.word(offset), expected, new) };
        self.note(found.map(|found| found == expected))
    }

    #[inline(always)]
    pub(crate) fn read(&self, offset: usize, out: &mut [u8]) {
        // SAFETY: see `load`. No slice points into the mapping, so the two cannot overlap.
        self.note(unsafe { guarded::copy(out.as_mut_ptr(), self.at(offset, out.len()), out.len()) })
    }

    #[inline(always)]
    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: see `read`.
        self.note(unsafe {
            guarded::copy(self.at(offset, bytes.len()), bytes.as_ptr(), bytes.len())
        })
    }

    /// Reads whole [blocks](super::CRC_BLOCK), and returns `crc` continued over them.
    #[inline]
    pub(crate) fn read_with_crc(&self, offset: usize, out: &mut [u8], crc: u32) -> u32 {
        let from = self.at(offset, out.len());
        // SAFETY: see `read`.
        self.note(unsafe { guarded::copy_with_crc(out.as_mut_ptr(), from, out.len(), crc, false) })
    }

    /// The same the other way, from registered memory, and perhaps as a [stream](Self::stream).
    /// A fault may be on either side, and so is not remembered.
    #[inline]
    pub(crate) fn write_with_crc(
        &self,
        offset: usize,
        (address, len): (u64, usize),
        crc: u32,
        streams: bool,
    ) -> Result<u32, Fault> {
        assert!(offset.is_multiple_of(64));
        // SAFETY: see `stream` and `HostMemory`.
        unsafe { guarded::copy_with_crc(self.at(offset, len), pointer(address), len, crc, streams) }
    }

    /// Writes whole cache lines past the caches. Later stores may show first, until
    /// [`end_streams`](Self::end_streams).
    #[inline]
    pub(crate) fn stream(&self, offset: usize, lines: &[u8]) {
        assert!(!lines.is_empty() && (offset | lines.len()).is_multiple_of(64));
        // SAFETY: see `read`. The mapping starts a page, so these are whole lines.
        self.note(unsafe {
            guarded::stream(self.at(offset, lines.len()), lines.as_ptr(), lines.len())
        })
    }

    #[inline]
    pub(crate) fn end_streams(&self) {
        guarded::end_streams();
    }

    /// Starts to fetch the cache line at `offset`.
    #[inline]
    pub(crate) fn prefetch(&self, offset: usize) {
        guarded::prefetch(self.start.wrapping_add(offset));
    }

    /// The same for a line that is about to be written.
    #[inline]
    pub(crate) fn claim(&self, offset: usize) {
        guarded::claim(self.start.wrapping_add(offset));
    }

    #[inline(always)]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset.checked_add(len).is_some_and(|end| end <= self.len));
        self.start.wrapping_add(offset)
    }

    #[inline(always)]
    fn word(&self, offset: usize) -> *mut u64 {
        assert!(offset.is_multiple_of(8));
        self.at(offset, 8).cast()
    }

    #[inline(always)]
    fn note<T: Default>(&self, outcome: Result<T, Fault>) -> T {
        outcome.inspect_err(|_| self.has_faulted.set(true)).unwrap_or_default()
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: nothing points into it.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}
