//! Keeps a forked child from holding on to its parent's endpoints.
//!
//! A child gets the descriptors but not the background thread. If it kept them, a slot, the UDP
//! port or the XDP program would outlive the process that serves it.

#![allow(unsafe_code, reason = "fork hooks")]

use std::cell::RefCell;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

static FORKS: AtomicU32 = AtomicU32::new(0);
static TO_CLOSE: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static HELD_FOR_FORK: RefCell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { RefCell::new(None) };
}

/// The process in which something was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    #[inline]
    pub fn here() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this process was forked from it, after it first used an endpoint.
    #[inline]
    pub fn is_ancestor(self) -> bool {
        self != Self::here()
    }
}

/// No thread forks while this is held. Drop no [`Private`] meanwhile.
pub(crate) struct NoForks(MutexGuard<'static, Vec<RawFd>>);

impl NoForks {
    pub(crate) fn adopt(&mut self, descriptor: OwnedFd) -> Private {
        self.0.push(descriptor.as_raw_fd());
        Private(Some(descriptor), Origin::here())
    }
}

pub(crate) fn hold_off() -> NoForks {
    static HOOKS: Once = Once::new();
    // SAFETY: the hooks are plain functions that live as long as this library.
    HOOKS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
    NoForks(lock())
}

fn lock() -> MutexGuard<'static, Vec<RawFd>> {
    TO_CLOSE.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _ = HELD_FOR_FORK.try_with(|held| held.replace(Some(lock())));
}

extern "C" fn in_parent() {
    let _ = HELD_FOR_FORK.try_with(RefCell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    if let Ok(Some(mut descriptors)) = HELD_FOR_FORK.try_with(RefCell::take) {
        // SAFETY: their owners see from their origin that they must not use or close them.
        descriptors.drain(..).for_each(|descriptor| _ = unsafe { libc::close(descriptor) });
    }
}

/// Has children close a descriptor that something else owns. Drop this before that owner, and in a
/// child never drop the owner at all.
#[derive(Debug)]
pub(crate) struct ClosedInChild(RawFd, Origin);

impl ClosedInChild {
    pub(crate) fn new(descriptor: RawFd) -> Self {
        hold_off().0.push(descriptor);
        Self(descriptor, Origin::here())
    }
}

impl Drop for ClosedInChild {
    fn drop(&mut self) {
        if !self.1.is_ancestor() {
            // Another of these may stand for the same descriptor.
            let mut to_close = lock();
            if let Some(index) = to_close.iter().position(|&other| other == self.0) {
                to_close.swap_remove(index);
            }
        }
    }
}

/// A descriptor that no forked child gets.
#[derive(Debug)]
pub(crate) struct Private(Option<OwnedFd>, Origin);

impl Private {
    /// Forks wait for `open`.
    pub(crate) fn new<E: Into<io::Error>>(
        open: impl FnOnce() -> Result<OwnedFd, E>,
    ) -> io::Result<Self> {
        let mut no_forks = hold_off();
        Ok(no_forks.adopt(open().map_err(Into::into)?))
    }
}

impl Deref for Private {
    type Target = OwnedFd;

    #[inline]
    fn deref(&self) -> &OwnedFd {
        self.0.as_ref().expect("only dropping takes it")
    }
}

impl AsFd for Private {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        let Some(descriptor) = self.0.take() else { return };
        if self.1.is_ancestor() {
            let _closed_already = descriptor.into_raw_fd();
        } else {
            let mut to_close = lock();
            to_close.retain(|&other| other != descriptor.as_raw_fd());
            drop(descriptor);
        }
    }
}
