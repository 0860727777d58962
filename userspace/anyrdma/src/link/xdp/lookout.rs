//! Watches the next entry of a receive ring, as a driver watches a NIC's descriptor.
//!
//! The kernel stores a frame, then its entry, and only after further work the count that announces
//! it. On x86-64 other cores see stores in that order, so a changed entry tells of a whole frame early.
//! Linux does not promise this, so such a frame counts only if its length, ICRC and PSN are right.

#![allow(unsafe_code, reason = "a ring that is shared with the kernel")]

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicU32, AtomicU64};

use libc::xdp_desc;

use crate::link::udp::get_option;
use crate::memory::mappings::find_ring;
use crate::memory::{pointer, prefetch};

const SEES_STORES_IN_ORDER: bool = cfg!(target_arch = "x86_64");

pub(super) struct Lookout {
    /// The addresses of the kernel's count and of the first entry.
    count: u64,
    first: u64,
    entries: u32,
    taken: u32,
    /// The buffer that the next entry named at the last look.
    seen: Option<u64>,
}

impl Lookout {
    /// # Safety
    /// The socket's receive ring must have so many `entries`, and stay mapped while the result lives.
    pub(super) unsafe fn find(socket: BorrowedFd<'_>, entries: u32) -> Option<Self> {
        // SAFETY: the struct is plain data.
        let libc::xdp_mmap_offsets { rx: ring, .. } =
            unsafe { get_option(socket, libc::SOL_XDP, libc::XDP_MMAP_OFFSETS) }?;
        let start = find_ring(socket, libc::XDP_PGOFF_RX_RING as u64)?;
        let (count, first) = (start + ring.producer, start + ring.desc);
        Some(Self { count, first, entries, taken: 0, seen: None })
    }

    #[inline]
    fn next_entry(&self) -> u64 {
        self.first + u64::from(self.taken & (self.entries - 1)) * size_of::<xdp_desc>() as u64
    }

    #[inline]
    pub(super) fn on_taken(&mut self, count: usize) {
        (self.taken, self.seen) = (self.taken.wrapping_add(count as u32), None);
    }

    /// Asks for the two cache lines that the next fetch would wait for in turn.
    #[inline]
    pub(super) fn prefetch(&self) {
        prefetch(self.count);
        prefetch(self.next_entry());
    }

    /// The offset and length of a frame whose entry has come since the last call. The length may
    /// still be that of the lap before.
    #[inline(always)]
    pub(super) fn look(&mut self) -> Option<(usize, usize)> {
        if !SEES_STORES_IN_ORDER {
            return None;
        }
        let entry = pointer(self.next_entry()).cast::<xdp_desc>();
        // SAFETY: the entry is in the ring, which is mapped, and both fields are aligned.
        let (offset, len) = unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*entry).addr),
                AtomicU32::from_ptr(&raw mut (*entry).len),
            )
        };
        let offset = offset.load(Acquire);
        (self.seen.replace(offset)? != offset)
            .then(|| (offset as usize, len.load(Acquire) as usize))
    }
}

#[cfg(test)]
#[cfg(target_arch = "x86_64")]
mod tests {
    use super::*;

    #[test]
    fn only_an_entry_that_changes_while_it_is_next_is_reported_and_only_once() {
        let ring: [[AtomicU64; 2]; 4] = Default::default();
        let first = ring.as_ptr().expose_provenance() as u64;
        let mut lookout = Lookout { count: 0, first, entries: 4, taken: u32::MAX - 5, seen: None };
        let enter = |position: u32, offset, len| {
            let [at, size] = &ring[position as usize % 4];
            at.store(offset, std::sync::atomic::Ordering::Release);
            size.store(len, std::sync::atomic::Ordering::Release);
        };
        for nth in 0..20 {
            // Three buffers go round four entries.
            let (offset, len, is_watched) = (256 + nth % 3 * 2048, 100 + nth, nth % 5 != 0);
            if is_watched {
                assert_eq!([lookout.look(), lookout.look()], [None; 2], "an old entry");
            }
            enter(lookout.taken, offset, len);
            let frame = is_watched.then_some((offset as usize, len as usize));
            assert_eq!([lookout.look(), lookout.look()], [frame, None]);
            lookout.on_taken(1);
        }
    }
}
