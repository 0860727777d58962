//! The two rings of an AF_XDP socket whose use takes the kernel's time. The engine has them, or a shard.

#![allow(unsafe_code, reason = "buffers that are shared with the kernel")]

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::net::{RecvFlags, SendFlags, recv, send};
use xsk_rs::{FrameDesc, RxQueue, TxQueue};

use super::lookout::Lookout;
use super::transmitter::FRAMES;

pub(super) struct ReceiveRing {
    queue: RxQueue,
    busy_polls: bool,
    /// There is none without `/proc`.
    lookout: Option<Lookout>,
}

impl ReceiveRing {
    /// # Safety
    /// The queue's ring must have so many `entries`.
    pub(super) unsafe fn new(queue: RxQueue, entries: u32, busy_polls: bool) -> Self {
        // SAFETY: the caller's promise. The queue keeps its socket open and its ring mapped.
        let lookout =
            unsafe { Lookout::find(BorrowedFd::borrow_raw(queue.fd().as_raw_fd()), entries) };
        Self { queue, busy_polls, lookout }
    }

    #[inline]
    pub(super) fn prefetch(&self) {
        self.lookout.iter().for_each(Lookout::prefetch);
    }

    /// See [`Lookout::look`]. The frame's buffers still come with the next fetch that has any.
    #[inline(always)]
    pub(super) fn look_ahead(&mut self) -> Option<(usize, usize)> {
        self.lookout.as_mut()?.look()
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.queue.fd().as_raw_fd()
    }

    #[inline]
    pub(super) fn fetch(&mut self, buffers: &mut [FrameDesc]) -> usize {
        // SAFETY: the descriptors are only written, with buffers that the kernel hands over.
        let count = unsafe { self.queue.consume(buffers) };
        if count > 0 {
            self.lookout.iter_mut().for_each(|lookout| lookout.on_taken(count));
        } else if self.busy_polls {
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
