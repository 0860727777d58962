//! From a path or a descriptor to memory with our header.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::process::{Resource, geteuid, getrlimit};

use super::layout::{FRONT, Field, Foreign, HEADER, Layout, Seat, VERSION};
use crate::fork::Private;
use crate::memory::{self, SharedMemory};

/// What is wrong with a memory, and the fix. It reads on from the memory's name.
pub(super) type Problem = String;

/// What `--link shm` uses unless told otherwise.
pub(crate) fn usual_path() -> PathBuf {
    format!("/dev/shm/anyrdma-{}", geteuid().as_raw()).into()
}

/// An empty memory with no name, for the endpoints of one network namespace to pass around.
pub(crate) fn unnamed() -> io::Result<Private> {
    Private::new(|| fs::memfd_create("anyrdma", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))
}

pub(super) struct Mapped {
    pub(super) memory: SharedMemory,
    pub(super) layout: Layout,
}

/// Opens or creates the file, and says whether it is a device.
pub(super) fn open(path: &Path) -> Result<(Private, Mapped, bool), Problem> {
    // A plain file in its place would seem to work, but no other host would see it.
    if path.to_string_lossy().starts_with("/dev/dax") && !path.exists() {
        return Err("does not exist; set shm_path to a device that `daxctl list` shows".to_owned());
    }
    // Anybody can make files beside the usual one, so that must prove to be ours.
    let is_usual = path == usual_path();
    let mut flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    flags.set(OFlags::NOFOLLOW, is_usual);
    // Sticky directories refuse `CREATE` on the file of another user, who may mean to share it.
    let file = Private::new(|| match fs::open(path, flags, Mode::empty()) {
        Err(Errno::NOENT) => fs::open(path, flags | OFlags::CREATE, Mode::RUSR | Mode::WUSR),
        opened => opened,
    });
    let unusable = |error: io::Error| {
        format!("cannot be opened: {error}; set shm_path to a file that this user can write")
    };
    let file = file.map_err(unusable)?;
    let status = fs::fstat(&file).map_err(|errno| unusable(errno.into()))?;
    if is_usual && status.st_uid != geteuid().as_raw() {
        return Err(format!("belongs to user {}; choose another with shm_path", status.st_uid));
    }
    let kind = FileType::from_raw_mode(status.st_mode);
    let len = match kind {
        FileType::RegularFile => Some(len_or_grow(file.as_fd())?),
        FileType::CharacterDevice => device_len(status.st_rdev),
        _ => None,
    };
    let len =
        len.ok_or("is neither a regular file nor a DAX device; choose another with shm_path")?;
    memory::catch_faults();
    let mapped = map(len, |len| SharedMemory::map(file.as_fd(), len))?;
    Ok((file, mapped, kind == FileType::CharacterDevice))
}

/// Maps a memory from [`unnamed`], which from then on nobody can cut short.
pub(super) fn adopt(file: BorrowedFd<'_>) -> Result<Mapped, Problem> {
    let len = len_or_grow(file)?;
    fs::fcntl_add_seals(file, SealFlags::SHRINK)
        .map_err(|errno| format!("cannot be sealed: {errno}"))?;
    map(len, |len| SharedMemory::reserve(file, len).and_then(|it| it.open(0, FRONT).map(|()| it)))
}

/// Says that the holder of `slot` does not use the unnamed memory, even if its last holder did.
pub(crate) fn stay_out(file: BorrowedFd<'_>, slot: u8) {
    if let Some(token) = Seat::of_slot(slot).map(|seat| seat.at(Field::Token))
        && fs::fstat(file).is_ok_and(|status| status.st_size > 0)
        && let Ok(memory) = SharedMemory::map(file, token + 8)
    {
        memory.store(token, 0);
    }
}

/// An empty file gets the usual size. It takes memory only for the rings that are used.
fn len_or_grow(file: BorrowedFd<'_>) -> Result<u64, Problem> {
    let (present, usual) =
        (fs::fstat(file).map(|it| it.st_size as u64), Layout::USUAL.len() as u64);
    let grown = match present {
        // Passing that limit would raise a signal.
        Ok(0) if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < usual) => {
            Err(Errno::FBIG)
        }
        Ok(0) => fs::ftruncate(file, usual).map(|()| usual),
        other => other,
    };
    grown.map_err(|errno| format!("cannot grow to {} MiB: {errno}; {}", usual >> 20, go_smaller()))
}

fn go_smaller() -> String {
    format!("make a smaller one first, with: truncate -s {}M FILE", Layout::SMALLEST.len() >> 20)
}

fn device_len(device: fs::Dev) -> Option<u64> {
    let size = format!("/sys/dev/char/{}:{}/size", fs::major(device), fs::minor(device));
    std::fs::read_to_string(size).ok()?.trim().parse().ok()
}

fn map(len: u64, map: impl FnOnce(usize) -> io::Result<SharedMemory>) -> Result<Mapped, Problem> {
    let too_small = |needed: Layout| {
        let mib = needed.len() >> 20;
        format!("has {len} bytes, and needs {mib} MiB; remove it, or choose another with shm_path")
    };
    let largest = Layout::fitting(len).ok_or_else(|| too_small(Layout::SMALLEST))?;
    let memory = map(largest.len()).map_err(|error| {
        format!(
            "cannot be mapped: {error}; allow {} MiB of address space (ulimit -v), and on hugetlbfs as much in huge pages, or {}",
            largest.len() >> 20,
            go_smaller()
        )
    })?;
    // Somebody's data may start with zeros too. If another endpoint is first, it sets the header.
    if (0..FRONT).step_by(8).all(|offset| memory.load(offset) == 0 && !memory.has_faulted()) {
        memory.replace(HEADER, 0, largest.header());
    }
    let layout = check(&memory)?;
    if layout.len() > largest.len() {
        Err(too_small(layout))
    } else {
        Ok(Mapped { memory, layout })
    }
}

/// Reads the header.
pub(super) fn check(memory: &SharedMemory) -> Result<Layout, Problem> {
    match Layout::parse(memory.load(HEADER)) {
        _ if memory.has_faulted() => Err(
            "has been cut short, or its file system is full; make room there, and start all its endpoints again".to_owned(),
        ),
        Ok(layout) => Ok(layout),
        Err(Foreign::Version(theirs)) => Err(format!(
            "has layout version {theirs}, and this anyrdma has version {VERSION}; run one release at every end and remove the file, or choose another with shm_path"
        )),
        Err(Foreign::Garbage) => Err(
            "holds other data, or has been overwritten; if nothing else needs it, remove it (on a device, zero its first 2 MiB), or else choose another with shm_path".to_owned(),
        ),
    }
}
