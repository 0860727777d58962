//! The receive and fill rings of one AF_XDP socket.

use std::os::fd::{AsRawFd, RawFd};

use anyrdma_protocol::wire::Chunks;
use xsk_rs::{FillQueue, FrameDesc, RxQueue, Umem};

use super::socket::FRAME_SIZE;
use crate::fork::ClosedInChild;
use crate::link::RECEIVE_BATCH;
use crate::memory::prefetch;

pub(super) struct Receiver {
    _closed_in_child: ClosedInChild,
    umem: Umem,
    rx: RxQueue,
    fill: FillQueue,
    batch: Box<[FrameDesc; RECEIVE_BATCH]>,
    /// The buffers at the start of `batch` that belong to a frame whose end is still to come.
    carried: usize,
    /// Buffers go back to the kernel in batches, since each return moves two cache lines between cores.
    spent: Vec<FrameDesc>,
    refill_at: usize,
    /// Where the next frame will most likely be, since buffers go round in order.
    next_frame: usize,
}

impl Receiver {
    /// # Safety
    /// The rings and `frames` must belong to `umem`, and nothing else may use those frames.
    pub(super) unsafe fn new(
        umem: Umem,
        rx: RxQueue,
        mut fill: FillQueue,
        frames: &[FrameDesc],
    ) -> Self {
        // SAFETY: the caller's promise.
        unsafe { fill.produce(frames) };
        let (batch, refill_at) = (
            Box::new([FrameDesc::default(); RECEIVE_BATCH]),
            (frames.len() / 16).min(RECEIVE_BATCH),
        );
        Self {
            _closed_in_child: ClosedInChild::new(rx.fd().as_raw_fd()),
            umem,
            rx,
            fill,
            batch,
            carried: 0,
            spent: Vec::with_capacity(2 * RECEIVE_BATCH),
            refill_at,
            next_frame: 0,
        }
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.rx.fd().as_raw_fd()
    }

    pub(super) fn dropped(&self) -> u64 {
        self.rx
            .fd()
            .xdp_statistics()
            .map_or(0, |kernel| kernel.rx_dropped() + kernel.rx_ring_full())
    }

    /// Delivers a batch of frames, and returns how many buffers that took.
    #[inline]
    pub(super) fn receive(&mut self, mut deliver: impl FnMut(Chunks<'_>)) -> usize {
        // Another core writes a frame, and then its descriptor. Asking for a small frame's cache lines
        // while waiting overlaps their misses, which otherwise come one after another.
        [0, 64, 128].into_iter().for_each(|line| prefetch(self.next_frame as u64 + line));
        // SAFETY: the descriptors are only written, with buffers that the kernel hands over.
        let arrived = unsafe { self.rx.consume(&mut self.batch[self.carried..]) };
        // With what was carried over, so that a full batch always counts as one.
        let filled = if arrived > 0 { self.carried + arrived } else { 0 };
        if filled > 0 {
            // The kernel limits a frame to 18 buffers, so a full batch always holds an end.
            let whole = self.batch[..filled]
                .iter()
                .rposition(|buffer| !buffer.has_more_frames())
                .map_or(0, |last| last + 1);
            for buffers in self.batch[..whole].split_inclusive(|buffer| !buffer.has_more_frames()) {
                // A frame with more buffers than any packet of ours needs comes out as truncated.
                deliver(Chunks::new(std::array::from_fn(|nth| {
                    // SAFETY: the buffer is ours until it goes back on the fill ring below.
                    buffers
                        .get(nth)
                        .map_or(&[][..], |buffer| unsafe { self.umem.data(buffer) }.contents())
                })));
            }
            if let Some(last) = self.batch[..whole].last() {
                // SAFETY: as above.
                self.next_frame = unsafe { self.umem.data(last) }.contents().as_ptr().addr()
                    + FRAME_SIZE as usize;
            }
            self.spent.extend_from_slice(&self.batch[..whole]);
            if self.spent.len() >= self.refill_at {
                // SAFETY: these came from this socket, and nothing refers to them any more. The
                // ring has a place for every receive buffer, so all of them fit.
                unsafe { self.fill.produce(&self.spent) };
                self.spent.clear();
            }
            self.batch.copy_within(whole..filled, 0);
            self.carried = filled - whole;
        }
        if self.fill.needs_wakeup() {
            // A zero-copy driver that ran out of buffers has gone to sleep. If waking it fails, the
            // flag stays set and the next call tries again.
            let _ = self.fill.wakeup(self.rx.fd_mut(), 0);
        }
        filled
    }
}
