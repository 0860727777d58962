//! What the kernel has mapped into this process.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsFd;

use rustix::mm::{Advice, MsyncFlags, madvise, msync};

use super::pointer;
use crate::{Error, Result};

struct Mapping {
    range: Range<u64>,
    is_readable: bool,
    is_writable: bool,
    /// Where it starts in its file.
    offset: u64,
    name: String,
}

fn page_size() -> usize {
    // SAFETY: it only reads a constant of the system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn page_of(address: u64) -> u64 {
    address - address % page_size() as u64
}

/// In the order of their addresses.
fn list() -> io::Result<impl Iterator<Item = Mapping>> {
    let lines =
        BufReader::with_capacity(page_size(), File::open("/proc/thread-self/maps")?).split(b'\n');
    Ok(lines.map_while(|line| {
        let line = String::from_utf8_lossy(&line.ok()?).into_owned();
        let mut fields = line.split_whitespace();
        let ((start, end), rights) = (fields.next()?.split_once('-')?, fields.next()?);
        Some(Mapping {
            range: u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?,
            is_readable: rights.contains('r'),
            is_writable: rights.contains('w'),
            offset: u64::from_str_radix(fields.next()?, 16).ok()?,
            name: fields.nth(2).unwrap_or_default().to_owned(),
        })
    }))
}

/// Fails unless the CPU can read all of `range`, and write it if that is asked for.
pub(crate) fn check(range: Range<u64>, needs_write: bool) -> Result<()> {
    let refuse = |address, problem| Err(Error::Memory { address, problem });
    const UNMAPPED: &str = "is not mapped; check the address and the length";
    if range.is_empty() {
        return Ok(());
    }
    let Ok(mappings) = list() else {
        // Without /proc, or a descriptor to spare, only holes can be found.
        let start = page_of(range.start);
        // SAFETY: an asynchronous sync does nothing but check the range.
        let synced = unsafe {
            msync(pointer(start).cast(), (range.end - start) as usize, MsyncFlags::ASYNC)
        };
        return if synced == Err(rustix::io::Errno::NOMEM) {
            refuse(range.start, UNMAPPED)
        } else {
            Ok(())
        };
    };
    let mut next = range.start;
    for mapping in mappings.skip_while(|mapping| mapping.range.end <= range.start) {
        if mapping.range.start > next {
            break;
        }
        // CUDA and ROCm reserve their device pointers' addresses in this way.
        if !mapping.is_readable {
            return refuse(
                next,
                "is closed to the CPU, as GPU memory is; copy through host memory",
            );
        }
        if needs_write && !mapping.is_writable {
            return refuse(next, "is read-only; register it without write access");
        }
        next = mapping.range.end;
        if next >= range.end {
            return Ok(());
        }
    }
    refuse(next, UNMAPPED)
}

/// Leaves `range` out of forked children, which must then never touch it.
pub(crate) fn keep_from_children(range: Range<u64>) {
    let start = page_of(range.start);
    // SAFETY: this process's view stays as it is. A failure only costs a child some memory.
    let _ = unsafe {
        madvise(pointer(start).cast(), (range.end - start) as usize, Advice::LinuxDontFork)
    };
}

/// Does that for the rings of a socket, each of which would keep it open.
pub(crate) fn keep_rings_from_children(socket: impl AsFd) {
    rings_of(socket).into_iter().for_each(|ring| keep_from_children(ring.range));
}

/// The address of a socket's ring that has been mapped from `offset`.
pub(crate) fn find_ring(socket: impl AsFd, offset: u64) -> Option<u64> {
    rings_of(socket).into_iter().find(|ring| ring.offset == offset).map(|ring| ring.range.start)
}

fn rings_of(socket: impl AsFd) -> Vec<Mapping> {
    let (Ok(status), Ok(mappings)) = (rustix::fs::fstat(socket), list()) else { return Vec::new() };
    let name = format!("socket:[{}]", status.st_ino);
    mappings.filter(|mapping| mapping.name == name).collect()
}
