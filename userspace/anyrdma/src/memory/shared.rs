//! Memory that others write at any moment, and whose file they can cut short.
//!
//! No reference into it is ever made: values are copied in and out, and checked afterwards.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyrdma_protocol::memory::Fault;
use memmap2::{Advice, MmapOptions, MmapRaw};

use super::guarded;

/// An access that faults reads as 0 or changes nothing, and is [remembered](Self::has_faulted).
pub(crate) struct SharedMemory {
    mapping: MmapRaw,
    has_faulted: Cell<bool>,
}

impl SharedMemory {
    pub(crate) fn map(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        // A child with the mapping would keep the file's locks alive.
        let _no_forks = crate::fork::hold_off();
        let mapping = MmapOptions::new().len(len).map_raw(file.as_raw_fd())?;
        mapping.advise(Advice::DontFork)?;
        // A core dump would fill in every hole.
        let _ = mapping.advise(Advice::DontDump);
        Ok(Self { mapping, has_faulted: Cell::new(false) })
    }

    #[inline]
    pub(crate) fn has_faulted(&self) -> bool {
        self.has_faulted.get()
    }

    /// Whatever was written before this value was stored shows afterwards.
    #[inline]
    pub(crate) fn load(&self, offset: usize) -> u64 {
        // SAFETY: `at` and `word` check that the range is in the mapping, here and below.
        self.note(unsafe { guarded::load(self.word(offset)) })
    }

    #[inline]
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

    #[inline]
    pub(crate) fn read(&self, offset: usize, out: &mut [u8]) {
        // SAFETY: see `load`. No slice points into the mapping, so the two cannot overlap.
        self.note(unsafe { guarded::copy(out.as_mut_ptr(), self.at(offset, out.len()), out.len()) })
    }

    #[inline]
    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: see `read`.
        self.note(unsafe {
            guarded::copy(self.at(offset, bytes.len()), bytes.as_ptr(), bytes.len())
        })
    }

    /// Starts to fetch the cache line at `offset`.
    #[inline]
    pub(crate) fn prefetch(&self, offset: usize) {
        guarded::prefetch(self.at(offset, 1));
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.mapping.len() && len <= self.mapping.len() - offset);
        self.mapping.as_mut_ptr().wrapping_add(offset)
    }

    #[inline]
    fn word(&self, offset: usize) -> *mut u64 {
        assert!(offset.is_multiple_of(8));
        self.at(offset, 8).cast()
    }

    #[inline]
    fn note<T: Default>(&self, outcome: Result<T, Fault>) -> T {
        outcome.inspect_err(|_| self.has_faulted.set(true)).unwrap_or_default()
    }
}
