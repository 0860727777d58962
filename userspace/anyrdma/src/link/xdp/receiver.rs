//! Delivers what one AF_XDP socket receives, and gives the buffers back to the kernel.

#![allow(unsafe_code, reason = "buffers that are shared with the kernel")]

use std::os::fd::{BorrowedFd, RawFd};
use std::{mem, slice};

use anyrdma_protocol::wire::Chunks;
use arrayvec::ArrayVec;
use xsk_rs::{FillQueue, FrameDesc, Umem};

use super::batch::{Batch, contents, ends_frame};
use super::rings::{ReceiveRing, run_driver};
use super::shard::{Dealer, Held, VERIFIED};
use super::socket::BufferSize;
use crate::fork::ClosedInChild;
use crate::link::RECEIVE_BATCH;
use crate::link::udp::get_option;
use crate::memory::{pointer, prefetch, prefetch_all};

/// A batch of no more buffers is fetched all at once.
const FEW: usize = 2;

pub(super) struct Receiver {
    _closed_in_child: ClosedInChild,
    /// The fill ring keeps it open.
    pub(super) socket: RawFd,
    umem: Umem,
    /// The address of its first byte.
    umem_start: usize,
    buffer_size: BufferSize,
    ring: Held<ReceiveRing>,
    fill: FillQueue,
    batch: Batch,
    /// Buffers go back to the kernel in batches, since each return moves two cache lines between cores.
    spent: Vec<FrameDesc>,
    refill_at: usize,
    /// Where the next frame will most likely be, since buffers go round in order.
    next_frame: usize,
    /// The bytes in each buffer of the last batch, if that had few and nothing has been sent since.
    last_lens: ArrayVec<usize, FEW>,
    /// Whether the ring's next frame has been delivered already.
    is_ahead: bool,
}

impl Receiver {
    /// # Safety
    /// The rings and `frames` must belong to `umem`, and nothing else may use those frames.
    pub(super) unsafe fn new(
        (umem, buffer_size): (Umem, BufferSize),
        (ring, mut fill): (ReceiveRing, FillQueue),
        frames: &[FrameDesc],
        dealer: &mut Dealer,
    ) -> Self {
        // SAFETY: the caller's promise.
        let first = unsafe { umem.data(&frames[0]) }.contents().as_ptr().expose_provenance();
        // With one buffer fewer than the ring has entries, each entry changes in every lap.
        // SAFETY: the caller's promise.
        unsafe { fill.produce(&frames[1..]) };
        Self {
            _closed_in_child: ClosedInChild::new(ring.descriptor()),
            socket: ring.descriptor(),
            ring: dealer.deal(ring, &umem, frames.len() as u32),
            umem,
            umem_start: first - frames[0].addr(),
            buffer_size,
            fill,
            batch: Batch::new(),
            spent: Vec::with_capacity(2 * RECEIVE_BATCH),
            refill_at: (frames.len() / 16).min(RECEIVE_BATCH),
            next_frame: 0,
            last_lens: ArrayVec::new(),
            is_ahead: false,
        }
    }

    /// The frames that the kernel had no room for.
    pub(super) fn dropped(&self) -> u64 {
        // SAFETY: the fill ring keeps the socket open, and the struct is plain data.
        let kernel: Option<libc::xdp_statistics> = unsafe {
            get_option(BorrowedFd::borrow_raw(self.socket), libc::SOL_XDP, libc::XDP_STATISTICS)
        };
        kernel.map_or(0, |kernel| kernel.rx_dropped + kernel.rx_ring_full)
    }

    /// Whether a shard has passed on frames that have yet to be delivered.
    #[inline]
    pub(super) fn has_arrivals(&self) -> bool {
        matches!(&self.ring, Held::ByShard(crossing) if !crossing.is_empty())
    }

    /// Where two ends send at once, a message like the last has come while ours was leaving. Its lines
    /// can cross while the caller gets ready to poll.
    #[inline]
    pub(super) fn on_departure(&mut self) {
        if let (Held::Here(ring), false) = (&self.ring, self.last_lens.is_empty()) {
            ring.prefetch();
        }
        let starts = (self.next_frame..).step_by(self.buffer_size.0 as usize);
        for (start, len) in starts.zip(self.last_lens.drain(..)) {
            prefetch_all(start as u64, len);
        }
    }

    /// Offers a frame that has just come but is not announced yet, and returns whether that was taken.
    /// If not, it comes with the next batch.
    #[inline(always)]
    pub(super) fn receive_early(&mut self, take: impl FnOnce(&[u8]) -> bool) -> bool {
        let Held::Here(ring) = &mut self.ring else { return false };
        let Some((offset, len)) = ring.look_ahead() else { return false };
        let start = self.umem_start + offset;
        // SAFETY: the kernel has entered that offset, and any length that it enters fits a buffer. It
        // stores a frame before its entry (see `lookout`), and gets the buffer back only after `receive`.
        self.is_ahead = take(unsafe { slice::from_raw_parts(pointer(start as u64), len) });
        self.next_frame = start + if self.is_ahead { self.buffer_size.0 as usize } else { 0 };
        self.is_ahead
    }

    /// Delivers a batch of frames, each with whether its ICRC is known to be right. Returns how many
    /// buffers that took, less one that was taken early.
    #[inline]
    pub(super) fn receive(&mut self, mut deliver: impl FnMut(Chunks<'_>, bool)) -> usize {
        // Another core writes a frame, and then its descriptor. Asking for a small frame's cache lines
        // while waiting overlaps their misses, which otherwise come one after another.
        [0, 64, 128].into_iter().for_each(|line| prefetch(self.next_frame as u64 + line));
        let fetch = |buffers: &mut [FrameDesc]| match &mut self.ring {
            Held::Here(ring) => ring.fetch(buffers),
            Held::ByShard(crossing) => crossing.fetch(buffers),
        };
        let was_ahead = self.is_ahead;
        let count = self.batch.pass(
            fetch,
            #[inline(always)]
            |buffers| {
                // Likewise for the rest of a message that someone waits for. A stream has time to hide them.
                if buffers.len() <= FEW {
                    for buffer in &*buffers {
                        // SAFETY: see below.
                        let bytes = unsafe { self.umem.data(buffer) }.contents();
                        prefetch_all(bytes.as_ptr().addr() as u64, bytes.len());
                    }
                }
                for frame in buffers.split_inclusive(ends_frame) {
                    if mem::take(&mut self.is_ahead) {
                        continue;
                    }
                    // SAFETY: the buffers are ours until they go back on the fill ring below.
                    deliver(
                        unsafe { contents(&self.umem, frame) },
                        frame[0].options() & VERIFIED != 0,
                    );
                }
                if let Some(last) = buffers.last() {
                    // SAFETY: as above.
                    self.next_frame = unsafe { self.umem.data(last) }.contents().as_ptr().addr()
                        + self.buffer_size.0 as usize;
                    self.last_lens.clear();
                    if buffers.len() <= FEW {
                        self.last_lens.extend(buffers.iter().map(|it| it.lengths().data()));
                    }
                }
                self.spent.extend_from_slice(buffers);
                if self.spent.len() >= self.refill_at {
                    // SAFETY: these came from this socket, and nothing refers to them any more. The
                    // ring has a place for every receive buffer, so all of them fit.
                    unsafe { self.fill.produce(&self.spent) };
                    self.spent.clear();
                }
            },
        );
        // A zero-copy driver that ran out of buffers has gone to sleep.
        if self.fill.needs_wakeup() {
            // SAFETY: the fill ring keeps it open.
            run_driver(unsafe { BorrowedFd::borrow_raw(self.socket) });
        }
        // A full batch must still show as one.
        count - usize::from(was_ahead && (1..RECEIVE_BATCH).contains(&count))
    }
}
