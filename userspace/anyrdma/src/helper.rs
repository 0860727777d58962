//! Threads that serve an endpoint beside its engine, and end with it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem, ptr};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::fork::{Origin, Private};

/// A flag whose descriptor is readable while it is raised. Raising it again costs no system call.
pub(crate) struct Flag {
    is_raised: AtomicBool,
    descriptor: Private,
}

impl Flag {
    pub(crate) fn new() -> io::Result<Self> {
        let descriptor =
            Private::new(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?;
        Ok(Self { is_raised: AtomicBool::new(false), descriptor })
    }

    #[inline]
    pub(crate) fn is_raised(&self) -> bool {
        self.is_raised.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn raise(&self) {
        if !self.is_raised.swap(true, Ordering::SeqCst) {
            // Only an overflow could fail it.
            let _ = rustix::io::write(self, &1_u64.to_ne_bytes());
        }
    }

    /// Look for work after this, and not before. Whoever is raising it meanwhile finds it lowered,
    /// or has yet to signal.
    pub(crate) fn lower(&self) {
        if self.is_raised() && rustix::io::read(self, &mut [0; 8]).is_ok() {
            self.is_raised.swap(false, Ordering::SeqCst);
        }
    }

    pub(crate) fn source(&self) -> PollFd<'_> {
        PollFd::new(self, PollFlags::IN)
    }

    /// Sleeps until `source` is ready, this is raised or the time is up. Returns whether it is still lowered.
    pub(crate) fn unless_raised(&self, source: Option<PollFd<'_>>, time: Option<Duration>) -> bool {
        wait(&mut [self.source(), source.unwrap_or(self.source())], time);
        !self.is_raised()
    }
}

impl AsFd for Flag {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// It may return early.
pub(crate) fn wait(sources: &mut [PollFd<'_>], time: Option<Duration>) {
    let _ = poll(sources, time.and_then(|time| Timespec::try_from(time).ok()).as_ref());
}

/// A thread in the network namespace of the one that starts it. Dropping this stops and joins it.
pub(crate) struct Helper {
    stop: Arc<Flag>,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

impl Helper {
    /// `run` must return soon after its flag is raised.
    pub(crate) fn spawn(name: &str, run: impl FnOnce(&Flag) + Send + 'static) -> io::Result<Self> {
        let (stop, builder) =
            (Arc::new(Flag::new()?), thread::Builder::new().name(name.to_owned()));
        let flag = Arc::clone(&stop);
        let thread = without_signals(|| builder.spawn(move || run(&flag)))?;
        Ok(Self { stop, thread: Some(thread), origin: Origin::here() })
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if !self.origin.is_ancestor() => {
                self.stop.raise();
                // A panic there has been reported already.
                let _ = thread.join();
            }
            left_in_the_parent => mem::forget(left_in_the_parent),
        }
    }
}

/// A thread inherits its signal mask. The program's signals are for the program's threads.
#[allow(unsafe_code, reason = "system calls")]
pub(crate) fn without_signals<T>(action: impl FnOnce() -> T) -> T {
    // SAFETY: signal sets are plain data, and the caller's mask is put back.
    unsafe {
        let (mut blocked, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut blocked);
        libc::sigdelset(&mut blocked, libc::SIGSEGV);
        libc::sigdelset(&mut blocked, libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, &blocked, &mut before);
        let outcome = action();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        outcome
    }
}

/// Keeps the calling thread on these CPUs, if there are any.
pub(crate) fn pin(cpus: &[u16]) {
    let mut set = CpuSet::new();
    cpus.iter()
        .map(|&cpu| cpu.into())
        .filter(|&cpu| cpu < CpuSet::MAX_CPU)
        .for_each(|cpu| set.set(cpu));
    if !cpus.is_empty()
        && let Err(error) = sched_setaffinity(None, &set)
    {
        tracing::warn!(
            "a thread stays unpinned, because it cannot have CPUs {cpus:?}: {error}; set cpus to some of Cpus_allowed_list in /proc/self/status"
        );
    }
}
