//! A lock that goes to a waiting thread first.
//!
//! A thread that polls in a loop would win a plain lock back every time. The fair locks of other
//! crates queue their waiters in one table per process, which `fork` can leave corrupt.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering, fence};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};

/// Holders take microseconds, which is less than going to sleep and being woken.
const SPIN: Duration = Duration::from_micros(30);

pub(crate) struct FairLock<T> {
    value: Mutex<T>,
    /// Held by the thread whose turn is next.
    turnstile: Mutex<()>,
    waiting: AtomicU32,
    has_note: AtomicBool,
}

impl<T> FairLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            value: Mutex::new(value),
            turnstile: Mutex::new(()),
            waiting: AtomicU32::new(0),
            has_note: AtomicBool::new(false),
        }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        if !self.is_wanted()
            && let Some(guard) = self.try_lock()
        {
            return guard;
        }
        self.wait_for_lock()
    }

    #[cold]
    fn wait_for_lock(&self) -> MutexGuard<'_, T> {
        self.lock_by(Instant::now() + SPIN).unwrap_or_else(|| self.sleep_for_lock())
    }

    #[cold]
    fn sleep_for_lock(&self) -> MutexGuard<'_, T> {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _next = self.turnstile.lock();
        let guard = self.value.lock().unwrap_or_else(PoisonError::into_inner);
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        guard
    }

    /// Takes the lock if it is free. Otherwise its holder will find a note once it has let go.
    pub(crate) fn lock_or_leave_note(&self) -> Option<MutexGuard<'_, T>> {
        self.has_note.store(true, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        self.try_lock().inspect(|_| self.has_note.store(false, Ordering::Relaxed))
    }

    /// To be called after unlocking.
    #[inline]
    pub(crate) fn take_note(&self) -> bool {
        // On x86, unlocking has been a full fence already.
        if !cfg!(target_arch = "x86_64") {
            fence(Ordering::SeqCst);
        }
        self.has_note.load(Ordering::SeqCst) && self.has_note.swap(false, Ordering::SeqCst)
    }

    /// Gives up at `deadline`.
    pub(crate) fn lock_by(&self, deadline: Instant) -> Option<MutexGuard<'_, T>> {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let mut turn = None;
        let guard = loop {
            turn = turn.or_else(|| self.turnstile.try_lock().ok());
            let guard = turn.as_ref().and_then(|_| self.try_lock());
            if guard.is_some() || Instant::now() >= deadline {
                break guard;
            }
            // The holder may be waiting for this very CPU.
            std::thread::yield_now();
        };
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        guard
    }

    #[inline(always)]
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
