//! The only code that touches registered memory by address.

use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use anyrdma_protocol::memory::{Atomic, Fault, Memory};

/// This process's memory.
///
/// Every access is sound for the same two reasons. The device passes only ranges inside live
/// registrations, whose mappings the engine keeps until the device releases them. And it runs under
/// the engine's lock, which [`Region`](crate::Region) also takes, unless nothing else can reach it.
pub(crate) struct HostMemory;

impl Memory for HostMemory {
    #[inline]
    fn read(&self, address: u64, out: &mut [u8]) -> Result<(), Fault> {
        // SAFETY: see the type. `out` is exclusive, so it cannot overlap.
        unsafe { ptr::copy_nonoverlapping(pointer(address), out.as_mut_ptr(), out.len()) };
        Ok(())
    }

    #[inline]
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        let Some((&last, body)) = bytes.split_last() else {
            return Ok(());
        };
        // SAFETY: see the type. Nothing holds a reference into a region that can be written.
        unsafe {
            ptr::copy_nonoverlapping(body.as_ptr(), pointer(address), body.len());
            // RDMA programs watch the last byte of a WRITE to learn that all of it has landed.
            AtomicU8::from_ptr(pointer(address).add(body.len())).store(last, Ordering::Release);
        }
        Ok(())
    }

    fn atomic(&mut self, address: u64, atomic: Atomic) -> Result<u64, Fault> {
        // SAFETY: see the type. The device has checked the alignment.
        let target = unsafe { AtomicU64::from_ptr(pointer(address).cast()) };
        Ok(target.update(Ordering::SeqCst, Ordering::SeqCst, |value| atomic.apply(value)))
    }
}

pub(crate) fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}
