//! Fills the transmit buffers of one AF_XDP socket, and takes them back once they are sent.

#![allow(unsafe_code, reason = "buffers that are shared with the kernel")]

use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::wire::{ChunksMut, MAX_CHUNKS};

use xsk_rs::{CompQueue, FrameDesc, Umem};

use super::rings::TransmitRing;
use super::shard::{Dealer, Held};
use super::socket::BufferSize;
use crate::fork::ClosedInChild;
use crate::memory::prefetch;

/// The transmit buffers, and the size of both rings.
pub(super) const FRAMES: u32 = 256;
/// `XDP_PKT_CONTD`: the frame goes on in the next buffer.
const CONTINUES: u32 = 1;
/// An interface that takes nothing for this long is down or gone.
const STALL_TIMEOUT: Duration = Duration::from_millis(200);

pub(super) struct Transmitter {
    _closed_in_child: ClosedInChild,
    umem: Umem,
    /// Of one buffer.
    capacity: usize,
    ring: Held<TransmitRing>,
    completions: CompQueue,
    /// A stack, so that the few buffers in use stay in the cache.
    free: Vec<FrameDesc>,
    staged: Vec<FrameDesc>,
    reaped: Box<[FrameDesc; FRAMES as usize]>,
    /// Buffers in the ring that the kernel has yet to take.
    unsent: u32,
    /// The frames since the last flush, and how many flushes in a row have had several.
    batch: u32,
    batches_in_a_row: u8,
    stuck_since: Option<Instant>,
    /// Packets that find no buffer are dropped, so that their senders time out instead of hanging.
    is_stalled: bool,
    discarded: u64,
}

impl Transmitter {
    /// # Safety
    /// The rings and `frames` must belong to `umem`, and nothing else may use those frames.
    pub(super) unsafe fn new(
        (umem, buffer_size): (Umem, BufferSize),
        (ring, completions): (TransmitRing, CompQueue),
        frames: Vec<FrameDesc>,
        dealer: &mut Dealer,
    ) -> Self {
        Self {
            _closed_in_child: ClosedInChild::new(ring.descriptor()),
            umem,
            capacity: buffer_size.capacity(),
            ring: dealer.deal_along(ring),
            completions,
            staged: Vec::with_capacity(frames.len()),
            free: frames,
            reaped: Box::new([FrameDesc::default(); FRAMES as usize]),
            unsent: 0,
            batch: 0,
            batches_in_a_row: 0,
            stuck_since: None,
            is_stalled: false,
            discarded: 0,
        }
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.free.len() >= MAX_CHUNKS || self.is_stalled
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        self.unsent > 0 && !self.is_stalled
    }

    /// The interface is down, so that other rails need not wait to find that out.
    pub(super) fn give_up(&mut self) {
        self.stuck_since = Some(Instant::ZERO);
    }

    pub(super) fn discarded(&self) -> u64 {
        self.discarded
    }

    /// Has `build` write a frame of `len` bytes, which leaves by the next flush if that succeeds.
    #[inline(always)]
    pub(super) fn stage<E>(
        &mut self,
        len: usize,
        build: impl FnOnce(&mut ChunksMut<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(buffer) = self.free.last_mut().filter(|_| len <= self.capacity) else {
            return self.stage_across(len, build);
        };
        buffer.set_options(0);
        // SAFETY: a free buffer is this UMEM's, and is on neither ring.
        let mut view = unsafe { self.umem.data_mut(buffer) };
        view.cursor().set_pos(len);
        build(&mut ChunksMut::from(&mut *view))?;
        self.staged.push(*buffer);
        self.free.pop();
        // This one is likely to be alone too, and then need not wait for its sender's bookkeeping.
        if self.batch == 0 && self.batches_in_a_row < 2 {
            self.send_staged();
        }
        self.batch += 1;
        // Buffers lie a power of two apart, so their first lines crowd each other out of the nearest cache.
        if let Some(next) = self.free.last() {
            // SAFETY: as above.
            let start = unsafe { self.umem.data(next) }.contents().as_ptr().addr() as u64;
            [0, 64, 128].into_iter().for_each(|line| prefetch(start + line));
        }
        Ok(())
    }

    /// The same for any number of buffers, which may not be there.
    #[inline(never)]
    fn stage_across<E>(
        &mut self,
        len: usize,
        build: impl FnOnce(&mut ChunksMut<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(first) = self.free.len().checked_sub(len.div_ceil(self.capacity)) else {
            self.discarded += 1;
            return Ok(());
        };
        let mut left = len;
        let mut buffers = self.free[first..].iter_mut();
        let mut views: [_; MAX_CHUNKS] = std::array::from_fn(|_| {
            let (buffer, taken) = (buffers.next()?, left.min(self.capacity));
            left -= taken;
            buffer.set_options(if left > 0 { CONTINUES } else { 0 });
            // SAFETY: a free buffer is this UMEM's, and is on neither ring.
            let mut view = unsafe { self.umem.data_mut(buffer) };
            view.cursor().set_pos(taken);
            Some(view)
        });
        build(&mut ChunksMut::new(
            views.each_mut().map(|view| view.as_deref_mut().unwrap_or_default()),
        ))?;
        self.free.drain(first..).for_each(|buffer| self.staged.push(buffer));
        self.batch += 1;
        Ok(())
    }

    fn send_staged(&mut self) {
        self.unsent = match &mut self.ring {
            Held::Here(ring) => {
                // SAFETY: staged buffers are not touched again until they complete.
                unsafe { ring.send(&self.staged) };
                ring.unsent
            }
            Held::ByShard(crossing) => crossing.send(&self.staged),
        };
        self.staged.clear();
    }

    /// Returns whether any buffer has yet to come back.
    #[inline]
    pub(super) fn flush(&mut self, now: Instant) -> bool {
        if self.free.len() == FRAMES as usize {
            return false;
        }
        let waiting = self.unsent + self.staged.len() as u32;
        if waiting > 0 {
            self.send_staged();
        }
        if let batch @ 1.. = std::mem::take(&mut self.batch) {
            self.batches_in_a_row =
                if batch > 1 { self.batches_in_a_row.saturating_add(1) } else { 0 };
        }
        // SAFETY: the descriptors are only written, with buffers that the kernel is done with.
        let reaped = unsafe { self.completions.consume(&mut self.reaped[..]) };
        self.free.extend_from_slice(&self.reaped[..reaped]);
        // A buffer may complete before its shard has counted it as sent.
        self.unsent = self.unsent.min(FRAMES - self.free.len() as u32);

        let is_stuck =
            reaped == 0 && self.unsent == waiting && (waiting > 0 || self.free.len() < MAX_CHUNKS);
        self.stuck_since = is_stuck.then(|| self.stuck_since.unwrap_or(now));
        self.is_stalled = self.stuck_since.is_some_and(|since| now - since > STALL_TIMEOUT);
        self.free.len() < FRAMES as usize
    }
}
