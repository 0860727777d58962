//! An engine as its threads hold it.

use std::sync::{Arc, MutexGuard};

use super::{Engine, now};
use crate::lock::FairLock;

#[derive(Clone)]
pub(crate) struct Shared(pub(super) Arc<FairLock<Engine>>);

impl Shared {
    /// Runs `action` under the engine's lock.
    #[inline]
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = self.0.lock();
        let outcome = action(&mut engine);
        if engine.has_chores() {
            Self::tidy_and_unlock(engine);
        } else {
            drop(engine);
        }
        if self.0.take_note() {
            self.stand_in();
        }
        outcome
    }

    #[cold]
    fn tidy_and_unlock(mut engine: MutexGuard<'_, Engine>) {
        let _unmapped_after_unlocking = engine.tidy();
        drop(engine);
    }

    /// The background thread woke while we had the engine, and has left its round to us.
    #[cold]
    fn stand_in(&self) {
        loop {
            let mut engine = self.0.lock();
            if engine.watch.on_wake(now()) && engine.catch_up() {
                engine.watch.summon();
            }
            let _unmapped_after_unlocking = engine.tidy();
            engine.hand_over_leftovers();
            drop(engine);
            if !self.0.take_note() {
                return;
            }
        }
    }
}
