//! A lock that goes to a waiting thread first.
//!
//! A thread that polls in a loop would win a plain lock back every time. The fair locks of other
//! crates queue their waiters in one table per process, which `fork` can leave corrupt.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Instant;

pub(crate) struct FairLock<T> {
    value: Mutex<T>,
    /// Held by the thread whose turn is next.
    turnstile: Mutex<()>,
    waiting: AtomicU32,
}

impl<T> FairLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Mutex::new(value), turnstile: Mutex::new(()), waiting: AtomicU32::new(0) }
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        if !self.is_wanted()
            && let Some(guard) = self.try_lock()
        {
            return guard;
        }
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _next = self.turnstile.lock();
        let guard = self.value.lock().unwrap_or_else(PoisonError::into_inner);
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        guard
    }

    /// Gives up at `deadline`.
    pub(crate) fn lock_by(&self, deadline: Instant) -> Option<MutexGuard<'_, T>> {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let (mut turn, mut guard) = (None, None);
        while guard.is_none() && Instant::now() < deadline {
            turn = turn.or_else(|| self.turnstile.try_lock().ok());
            guard = self.try_lock();
            std::thread::yield_now();
        }
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        guard
    }

    #[inline]
    fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.value.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Whether a thread waits for it.
    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }
}
