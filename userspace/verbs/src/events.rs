//! Queues of events behind real descriptors, which programs poll and switch to `O_NONBLOCK`.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Condvar, Mutex};

use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::call::{Result, guard, lock};

pub(crate) struct EventQueue<T>(Mutex<Inner<T>>);

struct Inner<T> {
    events: VecDeque<T>,
    /// Connected to itself, it holds one byte exactly while there are events. Unlike an eventfd, it
    /// can be waited for without being emptied, and emptied without the risk of waiting.
    bell: Option<OwnedFd>,
}

/// What came of looking for an event.
pub(crate) enum Poll<T> {
    Ready(T),
    /// Wait for this descriptor, or for ever if it is negative.
    Pending(c_int),
}

impl<T> EventQueue<T> {
    pub(crate) fn new() -> Result<Self> {
        let bell =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        net::bind(&bell, &SocketAddrUnix::new_unnamed())?;
        net::connect(&bell, &net::getsockname(&bell)?)?;
        Ok(Self(Mutex::new(Inner { events: VecDeque::new(), bell: Some(bell) })))
    }

    pub(crate) fn descriptor(&self) -> c_int {
        lock(&self.0).descriptor()
    }

    pub(crate) fn len(&self) -> usize {
        lock(&self.0).events.len()
    }

    pub(crate) fn push(&self, event: T) {
        let mut inner = lock(&self.0);
        inner.events.push_back(event);
        if inner.events.len() == 1 {
            inner.ring();
        }
    }

    /// `on_taken` runs before anyone can see that the event has left.
    pub(crate) fn pop(&self, on_taken: impl FnOnce(&T)) -> Poll<T> {
        let mut inner = lock(&self.0);
        let event = inner.events.pop_front().inspect(on_taken);
        // Ringing anew wakes the next waiter.
        inner.renew();
        event.map_or(Poll::Pending(inner.descriptor()), Poll::Ready)
    }

    pub(crate) fn extract(&self, mut is_wanted: impl FnMut(&T) -> bool) -> Vec<T> {
        let mut inner = lock(&self.0);
        if !inner.events.iter().any(&mut is_wanted) {
            return Vec::new();
        }
        let (wanted, rest): (Vec<_>, Vec<_>) = inner.events.drain(..).partition(is_wanted);
        inner.events = rest.into();
        inner.renew();
        wanted
    }

    /// Closes the descriptor. As with the kernel's, a thread that waits for it goes on waiting.
    pub(crate) fn close(&self) {
        lock(&self.0).bell = None;
    }
}

impl<T> Inner<T> {
    fn descriptor(&self) -> c_int {
        self.bell.as_ref().map_or(-1, AsRawFd::as_raw_fd)
    }

    fn ring(&self) {
        // Only a program that has closed our descriptor makes this fail.
        self.bell.iter().for_each(|bell| _ = net::send(bell, &[0], SendFlags::DONTWAIT));
    }

    fn renew(&self) {
        self.bell.iter().for_each(|bell| _ = net::recv(bell, &mut [0; 1], RecvFlags::DONTWAIT));
        if !self.events.is_empty() {
            self.ring();
        }
    }
}

// A thread may be cancelled in these, which unwinds its stack.
unsafe extern "C-unwind" {
    fn recv(socket: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
    fn pause() -> c_int;
}

/// Repeats `attempt` until it is ready, as the C function `name`, and returns 0 or -1.
///
/// The wait is that of a `read`: it obeys `O_NONBLOCK`, signals and cancellation. So it is outside
/// the guard, and neither this nor its callers may hold anything that has a destructor.
pub(crate) fn wait(name: &str, attempt: impl Fn() -> Result<Poll<()>> + Copy) -> c_int {
    let mut has_lost_bell = false;
    loop {
        match guard(name, attempt) {
            Ok(Poll::Ready(())) => return 0,
            // SAFETY: this frame has nothing to drop if the thread is cancelled.
            Ok(Poll::Pending(..0)) => _ = unsafe { pause() },
            Ok(Poll::Pending(bell)) => {
                // SAFETY: as above, and the buffer has the one byte.
                let has_failed =
                    unsafe { recv(bell, [0_u8].as_mut_ptr().cast(), 1, libc::MSG_PEEK) } < 0;
                // The queue may have been closed since the attempt, which the next one shows.
                // SAFETY: each thread has an errno of its own.
                let may_be_closed = unsafe { *libc::__errno_location() } == libc::EBADF;
                if has_failed && (!may_be_closed || std::mem::replace(&mut has_lost_bell, true)) {
                    return -1;
                }
            }
            Err(_) => return -1,
        }
    }
}

/// The events of one object that its program has got, and has yet to acknowledge.
#[derive(Default)]
pub(crate) struct Unacknowledged(Mutex<u32>, Condvar);

impl Unacknowledged {
    pub(crate) fn add(&self) {
        let mut count = lock(&self.0);
        *count = count.saturating_add(1);
    }

    pub(crate) fn acknowledge(&self, events: u32) {
        // Under the lock, since the waiter frees this as soon as it can go on.
        let mut count = lock(&self.0);
        *count = count.saturating_sub(events);
        self.1.notify_all();
    }

    pub(crate) fn wait_for_none(&self) {
        drop(self.1.wait_while(lock(&self.0), |count| *count > 0));
    }
}
