//! The border with C: no panic crosses it, and each failure becomes an errno and a log line.

use std::ffi::c_int;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyrdma::{Error, Refusal};

use crate::log;

pub(crate) type Result<T = (), E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) errno: c_int,
    /// Missing where the failure is part of a program's normal course.
    pub(crate) message: Option<String>,
}

impl Failure {
    #[cold]
    pub(crate) fn new(errno: c_int, message: impl Display) -> Self {
        Self { errno, message: Some(message.to_string()) }
    }

    pub(crate) fn quiet(errno: c_int) -> Self {
        Self { errno, message: None }
    }
}

pub(crate) fn invalid(message: impl Display) -> Failure {
    Failure::new(libc::EINVAL, message)
}

pub(crate) fn unsupported(what: impl Display) -> Failure {
    Failure::new(libc::EOPNOTSUPP, format_args!("{what} is not supported"))
}

/// Fails, naming the attribute and its limit, if `value` is over that.
#[inline]
pub(crate) fn at_most(name: &str, value: impl Into<u64>, limit: impl Into<u64>) -> Result {
    match (value.into(), limit.into()) {
        (value, limit) if value > limit => {
            Err(invalid(format_args!("{name} is {value}, but the limit is {limit}")))
        }
        _ => Ok(()),
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::QueueFull => Self::quiet(libc::ENOMEM),
            Refusal::InUse | Refusal::Bound => Self::new(libc::EBUSY, refusal),
            Refusal::Overrun => Self::new(libc::EOVERFLOW, refusal),
            Refusal::NeedsExtension(_) => Self::new(libc::EOPNOTSUPP, refusal),
            // One more object than the device holds, as opposed to one that is too large.
            Refusal::Limit { what, .. } if is_count_of_objects(what) => {
                Self::new(libc::ENOMEM, refusal)
            }
            _ => invalid(refusal),
        }
    }
}

fn is_count_of_objects(what: &str) -> bool {
    const OBJECTS: [&str; 8] =
        ["queues", "pairs", "regions", "windows", "listeners", "addresses", "ports", "endpoints"];
    what.split(' ').any(|word| OBJECTS.contains(&word))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let errno = match &error {
            Error::Refused(refusal) => return (*refusal).into(),
            // A file capability would make the loader ignore our libraries.
            Error::Capability { missing, .. } => {
                return Self::new(
                    libc::EPERM,
                    format_args!(
                        "XDP needs {missing}, which this process lacks; run it as root, or use --link udp"
                    ),
                );
            }
            Error::Config(_) => libc::EINVAL,
            Error::Interface { .. } => libc::ENODEV,
            Error::Memlock { .. } => libc::ENOMEM,
            Error::Unreachable { .. } => libc::ENETUNREACH,
            Error::Port(_) | Error::AddressInUse(_) => libc::EADDRINUSE,
            Error::Memory { .. } => libc::EFAULT,
            Error::System { cause, .. } => cause.raw_os_error().unwrap_or(libc::EIO),
            _ => libc::EIO,
        };
        Self::new(errno, error)
    }
}

impl From<rustix::io::Errno> for Failure {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::new(errno.raw_os_error(), errno)
    }
}

// A thread that can be cancelled at any moment unwinds from here.
unsafe extern "C-unwind" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Runs the body of the C function `name`. On failure, errno is set and returned.
#[inline]
pub(crate) fn guard<T>(name: &str, body: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    let mut state = 0;
    // Cancelling a thread that holds the engine's lock would end the whole process.
    // SAFETY: `state` is a local.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let outcome = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(failure)) => Err(report(name, failure)),
        Err(_) => Err(report(name, Failure::new(libc::EIO, "a bug in anyrdma; please report it"))),
    };
    // SAFETY: as above. A cancellation may unwind from here, once the body has let go of its locks.
    unsafe { pthread_setcancelstate(state, &mut state) };
    outcome
}

#[cold]
fn report(name: &str, Failure { errno, message }: Failure) -> c_int {
    if let Some(message) = message {
        log::warn(format_args!("{name}: {message}"));
    }
    set_errno(errno);
    errno
}

pub(crate) fn set_errno(errno: c_int) {
    // SAFETY: each thread has an errno of its own.
    unsafe { *libc::__errno_location() = errno };
}

/// For a function that returns 0 or an errno.
#[inline]
pub(crate) fn status(name: &str, body: impl FnOnce() -> Result) -> c_int {
    guard(name, body).err().unwrap_or(0)
}

/// For a function that returns 0 or -1.
pub(crate) fn sign(name: &str, body: impl FnOnce() -> Result) -> c_int {
    guard(name, body).map_or(-1, |()| 0)
}

/// For a function that returns an object or null.
pub(crate) fn pointer<T>(name: &str, body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    guard(name, body).unwrap_or(std::ptr::null_mut())
}

/// What a pointer from C names.
#[inline]
pub(crate) unsafe fn get<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    unsafe { pointer.as_ref() }.ok_or_else(|| invalid(format_args!("{name} is null")))
}

/// A place for a result.
pub(crate) unsafe fn put<T>(pointer: *mut T, value: T) -> Result {
    if pointer.is_null() {
        return Err(invalid("the pointer for the result is null"));
    }
    unsafe { pointer.write(value) };
    Ok(())
}

/// An array from C, which may be null if it is empty.
#[inline]
pub(crate) unsafe fn array<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len == 0 {
        Ok(&[])
    } else {
        unsafe { get(start, name).map(|_| std::slice::from_raw_parts(start, len)) }
    }
}

/// Hands an object to C, which knows it by its first field.
pub(crate) fn give<T, C>(object: Box<T>) -> *mut C {
    Box::into_raw(object).cast()
}

/// A panic has been reported where it happened, and must not spread through a poisoned lock.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_comes_out_as_eio_in_each_convention() {
        assert_eq!(status("f", || panic!("on purpose")), libc::EIO);
        assert_eq!(sign("f", || panic!("on purpose")), -1);
        assert!(pointer::<u8>("f", || panic!("on purpose")).is_null());
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EIO));
    }

    #[test]
    fn one_object_too_many_is_enomem_and_one_that_is_too_large_is_einval() {
        let errno = |what| Failure::from(Refusal::Limit { what, asked: 2, limit: 1 }).errno;
        for what in [
            "queue pairs",
            "peer addresses",
            "ports of one endpoint on shm",
            "endpoints in one network namespace",
        ] {
            assert_eq!(errno(what), libc::ENOMEM, "{what}");
        }
        for what in ["queue depth", "completion queue entries", "segments per request"] {
            assert_eq!(errno(what), libc::EINVAL, "{what}");
        }
    }
}
