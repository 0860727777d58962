//! The only code that touches registered or shared memory by address.

#![allow(unsafe_code, reason = "memory by address, here and in the modules below")]

#[cfg_attr(not(target_arch = "x86_64"), path = "unguarded.rs")]
mod guarded;
pub(crate) mod mappings;
mod shared;

use std::cell::Cell;
use std::ops::{Range, RangeInclusive};
use std::ptr;
use std::thread::LocalKey;

use anyrdma_protocol::memory::{Atomic, Fault, Memory, Source};
use anyrdma_protocol::wire::crc32;

pub(crate) use guarded::{catch_faults, should_copy_with_crc};
pub(crate) use shared::SharedMemory;

/// A copy that takes a CRC on its way moves a multiple of this, within that range.
pub(crate) const CRC_BLOCK: usize = 128;
pub(crate) const CRC_COPIES: RangeInclusive<usize> = 768..=4352;

/// Whether one such copy should move all of `len` bytes.
#[inline(always)]
pub(crate) fn is_made_of_crc_blocks(len: usize) -> bool {
    CRC_COPIES.contains(&len) && len.is_multiple_of(CRC_BLOCK) && should_copy_with_crc(len)
}

/// This process's memory.
///
/// The device passes only ranges inside live registrations. Those of a [`Region`](crate::Region)
/// stay mapped until the device releases them, and are touched only under the engine's lock, unless
/// nothing else can reach them. For the others, [`Raw`](crate::raw::Raw)'s user answers.
pub(crate) struct HostMemory;

impl HostMemory {
    /// Reads whole [blocks](CRC_BLOCK), and returns `crc` continued over them.
    #[inline]
    pub(crate) fn read_with_crc(
        &self,
        mut source: Source<'_>,
        out: &mut [u8],
        crc: u32,
    ) -> Result<u32, Fault> {
        let len = out.len();
        if let Some(address) = source.host_address().filter(|_| source.len() == len) {
            // SAFETY: as for `read`.
            return unsafe {
                guarded::copy_with_crc(out.as_mut_ptr(), pointer(address), len, crc, false)
            };
        }
        source.read(self, out).map(|()| crc32(crc, out))
    }
}

impl Memory for HostMemory {
    #[inline(always)]
    fn read(&self, address: u64, out: &mut [u8]) -> Result<(), Fault> {
        prefetch_next(&LAST_READ, address, out.len());
        // SAFETY: see the type. `out` is exclusive, so it cannot overlap.
        unsafe { guarded::copy(out.as_mut_ptr(), pointer(address), out.len()) }
    }

    #[inline(always)]
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        let Some((&last, body)) = bytes.split_last() else {
            return Ok(());
        };
        prefetch_next(&LAST_WRITE, address, bytes.len());
        // SAFETY: see the type. Nothing holds a reference into a region that can be written.
        unsafe {
            guarded::copy(pointer(address), body.as_ptr(), body.len())?;
            // RDMA programs watch the last byte of a WRITE to learn that all of it has landed.
            guarded::store_last(pointer(address).add(body.len()), last)
        }
    }

    fn atomic(&mut self, address: u64, atomic: Atomic) -> Result<u64, Fault> {
        let word = pointer(address).cast();
        // SAFETY: see the type. The device has checked the alignment.
        unsafe {
            match atomic {
                Atomic::FetchAdd(addend) => guarded::fetch_add(word, addend),
                Atomic::CompareSwap { expected, new } => guarded::compare_swap(word, expected, new),
                _ => Err(Fault),
            }
        }
    }

    fn store(&mut self, address: u64, bytes: [u8; 8]) -> Result<(), Fault> {
        // SAFETY: as for an atomic.
        unsafe { guarded::store(pointer(address).cast(), u64::from_ne_bytes(bytes)) }
    }
}

thread_local! {
    /// Where the last full packet of each kind has ended.
    static LAST_READ: Cell<u64> = const { Cell::new(0) };
    static LAST_WRITE: Cell<u64> = const { Cell::new(0) };
}

/// A full packet that continues another is mostly followed by a third, too much later for the CPU to
/// see a stream in them. After a lone one, fetching in vain would hold up what comes next. So would
/// fetching for a string copy, which streams by itself.
#[inline(always)]
fn prefetch_next(last: &'static LocalKey<Cell<u64>>, address: u64, len: usize) {
    /// Apart, since in a shared library even the address of a thread's variable takes a call.
    #[inline(never)]
    fn after_full(last: &'static LocalKey<Cell<u64>>, address: u64, len: usize) {
        let next = address.wrapping_add(len as u64);
        if !guarded::is_string_copy(len) && last.replace(next) == address {
            prefetch_all(next, len);
        }
    }
    if (1024..=4096).contains(&len) && len.is_power_of_two() {
        after_full(last, address, len);
    }
}

/// A hint, which any address will do for.
#[inline]
pub(crate) fn prefetch(address: u64) {
    guarded::prefetch(pointer(address));
}

/// The same for `len` bytes, and up to three cache lines beyond.
#[inline]
pub(crate) fn prefetch_all(address: u64, len: usize) {
    for block in 0..len.div_ceil(256) as u64 {
        let start = address.wrapping_add(256 * block);
        [0, 64, 128, 192].into_iter().for_each(|line| prefetch(start.wrapping_add(line)));
    }
}

/// The same for the start of a receive buffer that is about to be filled, and for what lies just
/// before it, where programs tend to keep their own header.
#[inline]
pub(crate) fn prepare_landing(buffer: Range<u64>) {
    const BEFORE: u64 = 128;
    const MOST_LINES: usize = 32;
    let lines = (buffer.start.saturating_sub(BEFORE) & !63..buffer.end).step_by(64);
    lines.take(MOST_LINES).for_each(|line| guarded::claim(pointer(line)));
}

pub(crate) fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_any_length_moves_its_bytes_and_no_others() {
        let source: Vec<u8> = (0..2200).map(|nth| (nth % 251 + 1) as u8).collect();
        for len in 0..=2100 {
            let (from, to) = (len % 67, 1 + len % 61);
            let mut expected = vec![0; source.len()];
            expected[to..][..len].copy_from_slice(&source[from..][..len]);
            let [mut read, mut written] = [(); 2].map(|()| vec![0; source.len()]);
            let address = source[from..].as_ptr().expose_provenance() as u64;
            HostMemory.read(address, &mut read[to..][..len]).unwrap();
            let address = written[to..].as_mut_ptr().expose_provenance() as u64;
            HostMemory.write(address, &source[from..][..len]).unwrap();
            assert!(read == expected && written == expected, "{len} bytes");
        }
    }
}
