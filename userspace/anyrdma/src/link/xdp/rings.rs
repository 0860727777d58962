//! The two rings of an AF_XDP socket whose use takes the kernel's time. The engine has them, or a shard.

#![allow(unsafe_code, reason = "buffers that are shared with the kernel")]

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::net::{RecvFlags, SendFlags, recv, send};
use xsk_rs::{FrameDesc, RxQueue, TxQueue};

use super::transmitter::FRAMES;
use crate::memory::mappings::find_ring;
use crate::memory::prefetch;

pub(super) struct ReceiveRing {
    queue: RxQueue,
    busy_polls: bool,
    /// The addresses of the kernel's count and of the first entry, which serve only as hints.
    places: Option<(u64, u64)>,
    entries: u32,
    taken: u32,
}

impl ReceiveRing {
    pub(super) fn new(queue: RxQueue, entries: u32, busy_polls: bool) -> Self {
        let socket = queue.fd().as_raw_fd();
        // SAFETY: the queue keeps it open. The struct is plain data, and the kernel writes at most
        // `len` bytes of it.
        let (start, ring) = unsafe {
            let mut offsets: libc::xdp_mmap_offsets = std::mem::zeroed();
            let (place, mut len) = ((&raw mut offsets).cast(), size_of_val(&offsets) as _);
            libc::getsockopt(socket, libc::SOL_XDP, libc::XDP_MMAP_OFFSETS, place, &mut len);
            (find_ring(BorrowedFd::borrow_raw(socket), libc::XDP_PGOFF_RX_RING as u64), offsets.rx)
        };
        let places = start.map(|start| (start + ring.producer, start + ring.desc));
        Self { queue, busy_polls, places, entries, taken: 0 }
    }

    /// Asks for the two cache lines that the next fetch would wait for in turn.
    #[inline]
    pub(super) fn prefetch(&self) {
        if let Some((count, first)) = self.places {
            let next = (self.taken & (self.entries - 1)) as usize;
            prefetch(count);
            prefetch(first + (next * size_of::<libc::xdp_desc>()) as u64);
        }
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.queue.fd().as_raw_fd()
    }

    #[inline]
    pub(super) fn fetch(&mut self, buffers: &mut [FrameDesc]) -> usize {
        // SAFETY: the descriptors are only written, with buffers that the kernel hands over.
        let count = unsafe { self.queue.consume(buffers) };
        self.taken = self.taken.wrapping_add(count as u32);
        if count == 0 && self.busy_polls {
            // SAFETY: the queue keeps it open.
            run_driver(unsafe { BorrowedFd::borrow_raw(self.descriptor()) });
        }
        count
    }
}

/// Wakes the driver, or with busy-polling runs it here. If that fails, the next call tries again.
pub(super) fn run_driver(socket: BorrowedFd<'_>) {
    let _ = recv(socket, &mut [0_u8; 0], RecvFlags::DONTWAIT);
}

pub(super) struct TransmitRing {
    queue: TxQueue,
    /// Buffers on it that the kernel has yet to take.
    pub(super) unsent: u32,
}

impl TransmitRing {
    pub(super) fn new(queue: TxQueue) -> Self {
        Self { queue, unsent: 0 }
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.queue.fd().as_raw_fd()
    }

    /// Adds `buffers`, and has the kernel take all that it will.
    ///
    /// # Safety
    /// They must be this socket's transmit buffers, which nothing touches until they complete.
    #[inline]
    pub(super) unsafe fn send(&mut self, buffers: &[FrameDesc]) {
        // SAFETY: the caller's promise. The ring has a place for every transmit buffer, so all fit.
        self.unsent += unsafe { self.queue.produce(buffers) } as u32;
        // In copy mode one call sends at most 32 buffers, and reports nothing of the rest.
        while self.unsent > 0 {
            if self.queue.needs_wakeup() {
                // SAFETY: the queue keeps it open.
                let socket = unsafe { BorrowedFd::borrow_raw(self.descriptor()) };
                // A failure shows as a lack of progress. libc's call would add two atomic operations.
                let _ = send(socket, &[], SendFlags::DONTWAIT);
            }
            let before = std::mem::replace(&mut self.unsent, FRAMES - self.queue.nb_free_exact());
            if self.unsent == before {
                break;
            }
        }
    }
}
