//! The hidden file in which a copy grows, beside the name that it is to get.
//!
//! Nothing records what it holds: the next client compares it block by block. Its lock is also the
//! right to that name.

use std::ffi::OsStr;
use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::fs::{self, AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use twox_hash::XxHash3_128;

const PREFIX: &str = ".anyrdma-";
const SUFFIX: &str = ".part";
/// Time for the server to notice that an earlier client of the same name has died.
const LOCK_TIMEOUT: Duration = Duration::from_secs(8);
/// Links are never followed, and a FIFO must not block.
pub(super) const CAUTIOUS: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

pub(super) struct Partial {
    pub(super) directory: File,
    pub(super) file: File,
    name: String,
}

/// Whether `name` still leads to `file`. Anyone on the host may delete or replace it.
pub(super) fn is_named(file: &File, directory: &File, name: impl AsRef<OsStr>) -> bool {
    let named = fs::statat(directory, name.as_ref(), AtFlags::SYMLINK_NOFOLLOW);
    let identity = |stat: fs::Stat| (stat.st_dev, stat.st_ino);
    named.is_ok_and(|named| fs::fstat(file).map(identity) == Ok(identity(named)))
}

impl Partial {
    pub(super) fn is_name(name: &OsStr) -> bool {
        name.as_bytes().starts_with(PREFIX.as_bytes())
            && name.as_bytes().ends_with(SUFFIX.as_bytes())
    }

    /// Opens the one for `final_name`, as its only writer.
    pub(super) fn claim(directory: File, final_name: &OsStr) -> Result<Self> {
        let name = format!("{PREFIX}{:032x}{SUFFIX}", XxHash3_128::oneshot(final_name.as_bytes()));
        let (flags, start) = (OFlags::RDWR | OFlags::CREATE | CAUTIOUS, Instant::now());
        while start.elapsed() < LOCK_TIMEOUT {
            let opened = fs::openat(&directory, &name, flags, Mode::RUSR | Mode::WUSR);
            let file = File::from(opened.with_context(|| format!("could not create {name}"))?);
            match file.try_lock() {
                // The last holder has renamed it into place, just before letting go.
                Ok(()) if !is_named(&file, &directory, &name) => {}
                Ok(()) if file.metadata().is_ok_and(|held| held.is_file() && held.nlink() == 1) => {
                    return Ok(Self { directory, file, name });
                }
                Ok(()) => fs::unlinkat(&directory, &name, AtFlags::empty())?,
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
                Err(TryLockError::Error(error)) => bail!("could not lock {name}: {error}"),
            }
        }
        bail!("another copy to that name is under way; try again when it has ended")
    }

    pub(super) fn is_intact(&self) -> bool {
        is_named(&self.file, &self.directory, &self.name)
    }

    /// After a failed sync the page cache may hold what the disk does not, and the next sync would
    /// not say so. So nothing is kept to resume from.
    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync_all().inspect_err(|_| self.remove())
    }

    pub(super) fn remove(&self) {
        if self.is_intact() {
            let _ = fs::unlinkat(&self.directory, &self.name, AtFlags::empty());
        }
    }

    pub(super) fn rename(&self, to: &OsStr, replaces: bool) -> rustix::io::Result<()> {
        let (at, flags) =
            (&self.directory, if replaces { RenameFlags::empty() } else { RenameFlags::NOREPLACE });
        match fs::renameat_with(at, &self.name, at, to, flags) {
            // NFS lacks the flag, but a link never replaces either.
            Err(Errno::INVAL) if !replaces => {
                fs::linkat(at, &self.name, at, to, AtFlags::empty()).map(|()| self.remove())
            }
            renamed => renamed,
        }
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if self.file.metadata().is_ok_and(|held| held.len() == 0) {
            self.remove();
        }
    }
}
