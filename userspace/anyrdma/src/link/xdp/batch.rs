//! Takes buffers from a ring or a queue, and gives them on in whole frames.

#![allow(unsafe_code, reason = "buffers that are shared with the kernel")]

use anyrdma_protocol::wire::Chunks;
use xsk_rs::{FrameDesc, Umem};

use crate::link::RECEIVE_BATCH;

pub(super) struct Batch {
    buffers: Box<[FrameDesc; RECEIVE_BATCH]>,
    /// The buffers at the start that belong to a frame whose end is still to come.
    carried: usize,
}

impl Batch {
    pub(super) fn new() -> Self {
        Self { buffers: Box::new([FrameDesc::default(); _]), carried: 0 }
    }

    /// `fetch` writes buffers and says how many, and `handle` gets those of whole frames. Returns the
    /// count with what was carried over, so that a full batch always counts as one.
    #[inline]
    pub(super) fn pass(
        &mut self,
        fetch: impl FnOnce(&mut [FrameDesc]) -> usize,
        handle: impl FnOnce(&mut [FrameDesc]),
    ) -> usize {
        let arrived @ 1.. = fetch(&mut self.buffers[self.carried..]) else { return 0 };
        let filled = self.carried + arrived;
        // The kernel limits a frame to 18 buffers, so a full batch always holds an end.
        let whole = self.buffers[..filled].iter().rposition(ends_frame).map_or(0, |last| last + 1);
        match whole {
            // Straight code for the lone frame that someone waits for.
            1 => handle(&mut self.buffers[..1]),
            _ => handle(&mut self.buffers[..whole]),
        }
        self.carried = filled - whole;
        if self.carried > 0 {
            self.buffers.copy_within(whole..filled, 0);
        }
        filled
    }
}

#[inline]
pub(super) fn ends_frame(buffer: &FrameDesc) -> bool {
    !buffer.has_more_frames()
}

/// A frame with more buffers than any packet of ours needs comes out as truncated.
///
/// # Safety
/// The buffers must be those of `umem`, and nothing may write them while the result lives.
#[inline]
pub(super) unsafe fn contents<'a>(umem: &'a Umem, buffers: &'a [FrameDesc]) -> Chunks<'a> {
    // SAFETY: the caller's promise.
    let read = |buffer| unsafe { umem.data(buffer) }.contents();
    Chunks::new(std::array::from_fn(|nth| buffers.get(nth).map_or(&[][..], read)))
}
