//! Decides when posted requests leave. They mostly wait, because batches are several times cheaper.

/// This many leave without waiting for more, or between these bounds as many as make a chunk.
const BATCH: (u16, u16) = (32, 64);

#[derive(Debug)]
pub(super) struct Posts {
    batch: u64,
    waiting: u64,
    /// Whether the caller is likely to wait for one of those.
    is_urgent: bool,
    /// The posts since the last that asked for a completion, and since all had last finished.
    unsignalled: u64,
    unbroken: u64,
}

impl Posts {
    pub(super) fn new(chunk: u16) -> Self {
        let batch = chunk.clamp(BATCH.0, BATCH.1).into();
        Self { batch, waiting: 0, is_urgent: false, unsignalled: 0, unbroken: 0 }
    }

    #[inline]
    pub(super) fn add(&mut self, is_alone: bool, is_signalled: bool) {
        // A caller that asks for a completion so rarely cannot go on without this one.
        self.is_urgent |= is_alone || (is_signalled && self.unsignalled >= self.batch);
        self.unsignalled = if is_signalled { 0 } else { self.unsignalled + 1 };
        self.unbroken += 1;
        self.waiting += 1;
    }

    #[inline]
    pub(super) fn are_waiting(&self) -> bool {
        self.waiting > 0
    }

    #[inline]
    pub(super) fn are_due(&self) -> bool {
        self.is_urgent || self.waiting >= self.batch
    }

    #[inline]
    pub(super) fn on_transmission(&mut self) {
        (self.waiting, self.is_urgent) = (0, false);
    }

    /// All have finished. Returns whether they were a stream, of whose end no completion tells.
    #[inline]
    pub(super) fn on_all_finished(&mut self) -> bool {
        std::mem::take(&mut self.unbroken) >= self.batch && self.unsignalled > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes of the first batches, if one post in `period` asks for a completion.
    fn batches(period: usize) -> Vec<u64> {
        let (mut posts, mut sizes) = (Posts::new(64), Vec::new());
        for nth in 1..=200 {
            posts.add(nth == 1, nth % period == 0);
            if posts.are_due() {
                sizes.push(posts.waiting);
                posts.on_transmission();
            }
        }
        sizes
    }

    #[test]
    fn only_a_lone_post_or_a_rare_completion_cuts_a_batch_short() {
        assert_eq!([1, 32, 64].map(batches), [[1, 64, 64, 64]; 3]);
        assert_eq!(batches(100), [1, 64, 35, 64, 36]);
    }

    #[test]
    fn only_many_posts_with_an_unsignalled_end_are_a_stream_that_goes_on() {
        let mut posts = Posts::new(1);
        let mut goes_on = |count, is_signalled| {
            (0..count).for_each(|_| posts.add(false, is_signalled));
            posts.on_all_finished()
        };
        assert!(!(0..100).any(|_| goes_on(1, false)) && !goes_on(31, false) && !goes_on(99, true));
        assert!(goes_on(32, false) && !goes_on(0, false));
    }
}
