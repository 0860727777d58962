//! Plain memory accesses, for the architectures that `guarded` is not written for. There, a peer's
//! access to memory that was unmapped while registered crashes the process.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use anyrdma_protocol::memory::Fault;

#[inline]
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> Result<(), Fault> {
    // SAFETY: the caller's promise, here and below, is that the memory is ours to touch.
    unsafe { to.copy_from_nonoverlapping(from, len) };
    Ok(())
}

#[inline]
pub(super) fn is_string_copy(_: usize) -> bool {
    false
}

#[inline]
pub(crate) fn should_copy_with_crc(_: usize) -> bool {
    false
}

/// Nobody calls it, after that answer.
pub(super) unsafe fn copy_with_crc(
    _: *mut u8,
    _: *const u8,
    _: usize,
    _: u32,
    _: bool,
) -> Result<u32, Fault> {
    Err(Fault)
}

pub(super) use self::copy as stream;

#[inline]
pub(super) fn end_streams() {}

#[inline]
pub(super) fn prefetch(_: *const u8) {}

#[inline]
pub(super) fn claim(_: *const u8) {}

#[inline]
pub(super) unsafe fn store_last(to: *mut u8, byte: u8) -> Result<(), Fault> {
    // SAFETY: see `copy`.
    unsafe { AtomicU8::from_ptr(to) }.store(byte, Ordering::Release);
    Ok(())
}

#[inline]
pub(super) unsafe fn load(from: *const u64) -> Result<u64, Fault> {
    // SAFETY: see `copy`.
    Ok(unsafe { AtomicU64::from_ptr(from.cast_mut()) }.load(Ordering::Acquire))
}

pub(super) unsafe fn store(to: *mut u64, value: u64) -> Result<(), Fault> {
    // SAFETY: see `copy`.
    unsafe { AtomicU64::from_ptr(to) }.store(value, Ordering::Release);
    Ok(())
}

pub(super) unsafe fn fetch_add(word: *mut u64, addend: u64) -> Result<u64, Fault> {
    // SAFETY: see `copy`.
    Ok(unsafe { AtomicU64::from_ptr(word) }.fetch_add(addend, Ordering::SeqCst))
}

pub(super) unsafe fn compare_swap(word: *mut u64, expected: u64, new: u64) -> Result<u64, Fault> {
    // SAFETY: see `copy`.
    let word = unsafe { AtomicU64::from_ptr(word) };
    let (Ok(original) | Err(original)) =
        word.compare_exchange(expected, new, Ordering::SeqCst, Ordering::SeqCst);
    Ok(original)
}

pub(crate) fn catch_faults() {}
