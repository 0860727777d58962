//! A lock that one C call takes and another gives back, as `ibv_wr_start` and `ibv_wr_complete` do.

use std::sync::atomic::{AtomicBool, Ordering};

#[derive(Default)]
pub(crate) struct Section(AtomicBool);

impl Section {
    #[inline]
    pub(crate) fn enter(&self) {
        while self.0.swap(true, Ordering::Acquire) {
            std::thread::yield_now();
        }
    }

    #[inline]
    pub(crate) fn leave(&self) {
        self.0.store(false, Ordering::Release);
    }
}
