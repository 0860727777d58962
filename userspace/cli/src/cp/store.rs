//! The server's directory, and a file on its way into it.
//!
//! A file grows under a hidden name beside its own, and is renamed once it is verified and synced.
//! Nothing records what that partial file holds: the next client compares it block by block.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Component, Path};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use twox_hash::XxHash3_128;

use super::steps::{BLOCK, LACKING, Offer, STRETCH, Step, block_len};

const PARTIAL: (&str, &str) = (".anyrdma-", ".part");
/// Time for the server to notice that an earlier client of the same name has died.
const LOCK_TIMEOUT: Duration = Duration::from_secs(8);
const EXISTS: &str = "a different file has that name; choose another, or replace it with --force";
/// Links are never followed, and a FIFO must not block.
const CAUTIOUS: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

pub(super) struct Store {
    root: File,
    umask: u32,
    never_replace: bool,
}

pub(super) struct Arrival {
    directory: File,
    name: OsString,
    /// `None` if the file is in place already, and is only compared.
    partial: Option<String>,
    file: File,
    size: u64,
    mode: u32,
    force: bool,
    unsynced: u64,
    /// How far it has been read back, and the digest of that.
    verified: (u64, XxHash3_128),
    buffer: Vec<u8>,
    pub(super) is_committed: bool,
}

impl Store {
    /// Call it before starting threads, since reading the umask changes it for a moment.
    pub(super) fn open(path: &Path, never_replace: bool) -> io::Result<Self> {
        let root = fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into();
        let umask = rustix::process::umask(Mode::all());
        rustix::process::umask(umask);
        Ok(Self { root, umask: umask.bits(), never_replace })
    }

    /// The directory that holds `path`, and its name there.
    fn locate(&self, path: &Path) -> Result<(File, OsString)> {
        let parts =
            path.components().filter(|part| *part != Component::CurDir).map(|part| match part {
                Component::Normal(name) => Ok(name),
                _ => Err(anyhow!(
                    "the name leaves the served directory; give a relative one without `..`"
                )),
            });
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let (name, parents) = parts.split_last().context("the name is empty")?;
        let is_ours = name.as_bytes().starts_with(PARTIAL.0.as_bytes())
            && name.as_bytes().ends_with(PARTIAL.1.as_bytes());
        ensure!(!is_ours, "such names are kept for unfinished copies; choose another");
        let directory =
            parents.iter().try_fold(
                self.root.try_clone()?,
                |directory, parent| match fs::openat(
                    &directory,
                    *parent,
                    OFlags::DIRECTORY | CAUTIOUS,
                    Mode::empty(),
                ) {
                    Ok(next) => Ok(next.into()),
                    Err(Errno::NOENT) => bail!("there is no directory {parent:?}; create it first"),
                    Err(Errno::NOTDIR | Errno::LOOP) => bail!(
                        "{parent:?} is no directory, or is a link, which may leave the served one"
                    ),
                    Err(errno) => bail!("could not open {parent:?}: {errno}"),
                },
            )?;
        Ok((directory, name.into()))
    }

    pub(super) fn begin(&self, offer: &Offer) -> Result<Arrival> {
        let &Offer { size, force, .. } = offer;
        ensure!(
            !(force && self.never_replace),
            "the server runs with --never-replace; leave out --force"
        );
        let (directory, name) = self.locate(Path::new(OsStr::from_bytes(&offer.name)))?;
        let existing = match fs::statat(&directory, &name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) => Some((FileType::from_raw_mode(stat.st_mode), stat.st_size as u64)),
            Err(Errno::NOENT) => None,
            Err(errno) => bail!("the name cannot be used: {errno}"),
        };
        let (partial, file) = match existing {
            Some((FileType::Directory, _)) => {
                bail!("that is a directory; end the name with / to copy into it")
            }
            // A copy whose outcome was unknown may have succeeded.
            Some(found) if !force && found == (FileType::RegularFile, size) => (
                None,
                fs::openat(&directory, &name, CAUTIOUS, Mode::empty()).context(EXISTS)?.into(),
            ),
            Some(_) if !force => bail!(EXISTS),
            _ => {
                let partial = format!(
                    "{}{:032x}{}",
                    PARTIAL.0,
                    XxHash3_128::oneshot(name.as_bytes()),
                    PARTIAL.1
                );
                let file = claim(&directory, &partial)?;
                (Some(partial), file)
            }
        };
        let (mode, verified) = (offer.mode & 0o777 & !self.umask | 0o600, (0, XxHash3_128::new()));
        let (buffer, unsynced, is_committed) = (vec![0; BLOCK], 0, false);
        let arrival = Arrival {
            directory,
            name,
            partial,
            file,
            size,
            mode,
            force,
            unsynced,
            verified,
            buffer,
            is_committed,
        };
        arrival.make_room().map(|()| arrival)
    }
}

/// Opens the partial file, as its only writer.
fn claim(directory: &File, name: &str) -> Result<File> {
    let start = Instant::now();
    while start.elapsed() < LOCK_TIMEOUT {
        let opened = fs::openat(
            directory,
            name,
            OFlags::RDWR | OFlags::CREATE | CAUTIOUS,
            Mode::RUSR | Mode::WUSR,
        );
        let file = File::from(opened.with_context(|| format!("could not create {name}"))?);
        match file.try_lock() {
            Ok(()) => {
                // The last holder may have renamed it into place, just before letting go.
                let (held, named) =
                    (file.metadata()?, fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW));
                if named.is_ok_and(|named| named.st_ino == held.ino()) {
                    if held.is_file() && held.nlink() == 1 {
                        return Ok(file);
                    }
                    fs::unlinkat(directory, name, AtFlags::empty())?;
                }
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            Err(TryLockError::Error(error)) => bail!("could not lock {name}: {error}"),
        }
    }
    bail!("another copy to that name is under way; try again when it has ended")
}

impl Arrival {
    pub(super) fn kept(&self) -> Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn make_room(&self) -> Result<()> {
        if self.partial.is_none() {
            return Ok(());
        }
        let (kept, disk) = (self.kept()?, fs::fstatvfs(&self.file)?);
        if kept > self.size {
            self.file.set_len(self.size)?;
        }
        let (needed, free) =
            (self.size.saturating_sub(kept), disk.f_bavail.saturating_mul(disk.f_frsize));
        // A file system that tells no size may have any.
        ensure!(
            disk.f_blocks == 0 || needed <= free,
            "the disk is too full: {needed} more bytes are needed, and {free} are free"
        );
        Ok(())
    }

    /// An error is the reason for a rejection.
    pub(super) fn take(&mut self, step: Step<'_>) -> Result<()> {
        ensure!(!self.is_committed, "the copy is over");
        match step {
            Step::Have(offset, digest) => {
                let block = &mut self.buffer[..block_len(self.size, offset)];
                let is_there = self.file.read_exact_at(block, offset).is_ok()
                    && XxHash3_128::oneshot(block) == digest;
                ensure!(is_there, if self.partial.is_some() { LACKING } else { EXISTS });
                Ok(())
            }
            Step::Block(offset, bytes) => {
                ensure!(self.partial.is_some(), EXISTS);
                let fits = bytes.len() == block_len(self.size, offset) && offset >= self.verified.0;
                ensure!(fits, "the block does not fit the file");
                self.store(offset, bytes)
                    .context("could not write the file; mend that, and copy again to resume")
            }
            Step::Verify => self.verify().context("could not read the file back"),
            Step::Finish(digest) => {
                let is_right =
                    self.verified.0 == self.size && self.verified.1.finish_128() == digest;
                ensure!(is_right, "what was stored differs from the source; copy again");
                self.commit()
            }
        }
    }

    fn store(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)?;
        self.unsynced += bytes.len() as u64;
        if self.unsynced >= STRETCH {
            self.unsynced = 0;
            self.file.sync_data()?;
        }
        Ok(())
    }

    fn verify(&mut self) -> io::Result<()> {
        let (offset, digest) = &mut self.verified;
        let end = self.size.min(offset.saturating_add(STRETCH));
        while *offset < end {
            let block = &mut self.buffer[..block_len(end, *offset)];
            self.file.read_exact_at(block, *offset)?;
            digest.write(block);
            *offset += block.len() as u64;
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        ensure!(self.kept()? == self.size, "the file was changed on the server; copy again");
        if self.partial.is_some() {
            // Some file systems have no permissions.
            let _ = self.file.set_permissions(Permissions::from_mode(self.mode));
        }
        self.file.sync_all().context("could not sync the file")?;
        match self.partial.as_deref().map(|partial| self.rename(partial)) {
            Some(Err(Errno::EXIST)) => bail!(EXISTS),
            Some(Err(errno)) => bail!("could not rename the file into place: {errno}"),
            _ => self.is_committed = true,
        }
        self.directory.sync_all().context("could not sync the directory")
    }

    fn rename(&self, partial: &str) -> rustix::io::Result<()> {
        let (at, flags) = (
            &self.directory,
            if self.force { RenameFlags::empty() } else { RenameFlags::NOREPLACE },
        );
        match fs::renameat_with(at, partial, at, &self.name, flags) {
            // NFS lacks the flag, but a link never replaces either.
            Err(Errno::INVAL) if !self.force => {
                fs::linkat(at, partial, at, &self.name, AtFlags::empty())
                    .and_then(|()| fs::unlinkat(at, partial, AtFlags::empty()))
            }
            renamed => renamed,
        }
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        // There is nothing to resume from.
        if let Some(partial) = self
            .partial
            .as_ref()
            .filter(|_| !self.is_committed && self.kept().is_ok_and(|kept| kept == 0))
        {
            let _ = fs::unlinkat(&self.directory, partial, AtFlags::empty());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTENT: &[u8] = b"content";

    fn begin(directory: &Path) -> Arrival {
        let offer = Offer { name: b"file".into(), size: 7, mode: 0o644, force: false };
        Store::open(directory, false).unwrap().begin(&offer).unwrap()
    }

    fn finish(arrival: &mut Arrival) -> Result<()> {
        arrival.take(Step::Verify)?;
        arrival.take(Step::Finish(XxHash3_128::oneshot(CONTENT)))
    }

    #[test]
    fn a_file_that_was_damaged_on_the_server_never_gets_its_name() {
        let directory = tempfile::tempdir().unwrap();
        let mut arrival = begin(directory.path());
        arrival.take(Step::Block(0, CONTENT)).unwrap();
        arrival.file.write_all_at(b"X", 3).unwrap();
        assert!(finish(&mut arrival).unwrap_err().to_string().contains("differs"));
        assert!(!directory.path().join("file").exists());
    }

    #[test]
    fn steps_out_of_place_are_refused_and_a_file_that_appears_meanwhile_is_kept() {
        let directory = tempfile::tempdir().unwrap();
        let mut arrival = begin(directory.path());
        for step in [
            Step::Block(1, CONTENT),
            Step::Block(u64::MAX, b"x"),
            Step::Finish(XxHash3_128::oneshot(b"")),
        ] {
            assert!(arrival.take(step).is_err(), "{step:?}");
        }
        arrival.take(Step::Block(0, CONTENT)).unwrap();
        arrival.take(Step::Verify).unwrap();
        assert!(arrival.take(Step::Block(0, b"changed")).is_err());
        std::fs::write(directory.path().join("file"), "mine").unwrap();
        assert_eq!(finish(&mut arrival).unwrap_err().to_string(), EXISTS);
        assert_eq!(std::fs::read(directory.path().join("file")).unwrap(), b"mine");
    }
}
