//! A file on its way to its name, which it gets once it is verified and synced.

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{self, AtFlags, FileType, Mode};
use rustix::io::Errno;
use twox_hash::XxHash3_128;

use super::partial::{CAUTIOUS, Partial, is_named};
use super::steps::{BLOCK, LACKING, Offer, STRETCH, Step, block_len};

const EXISTS: &str = "a different file has that name; choose another, or replace it with --force";
const DISTURBED: &str = "the file was changed or deleted on the server meanwhile; copy again";

pub(super) struct Arrival {
    partial: Partial,
    name: OsString,
    /// The partial file, or else the one that is in place already, and is only compared.
    file: File,
    is_new: bool,
    size: u64,
    mode: u32,
    force: bool,
    unsynced: u64,
    /// How far it has been read back, and the digest of that.
    verified: (u64, XxHash3_128),
    buffer: Vec<u8>,
    pub(super) is_committed: bool,
}

impl Arrival {
    pub(super) fn begin(
        partial: Partial,
        name: OsString,
        offer: &Offer,
        umask: u32,
    ) -> Result<Self> {
        let &Offer { size, force, mode, .. } = offer;
        let existing = match fs::statat(&partial.directory, &name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) => Some((FileType::from_raw_mode(stat.st_mode), stat.st_size as u64)),
            Err(Errno::NOENT) => None,
            Err(errno) => bail!("the name cannot be used: {errno}"),
        };
        let (file, is_new) = match existing {
            Some((FileType::Directory, _)) => {
                bail!("that is a directory; end the name with / to copy into it")
            }
            // A copy whose outcome was unknown may have succeeded.
            Some(found) if !force && found == (FileType::RegularFile, size) => (
                fs::openat(&partial.directory, &name, CAUTIOUS, Mode::empty())
                    .context(EXISTS)?
                    .into(),
                false,
            ),
            Some(_) if !force => bail!(EXISTS),
            _ => (
                make_room(&partial.file, size).and_then(|()| Ok(partial.file.try_clone()?))?,
                true,
            ),
        };
        Ok(Self {
            partial,
            name,
            file,
            is_new,
            size,
            mode: mode & 0o777 & !umask | 0o600,
            force,
            unsynced: 0,
            verified: (0, XxHash3_128::new()),
            buffer: vec![0; BLOCK],
            is_committed: false,
        })
    }

    pub(super) fn kept(&self) -> Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// An error is the reason for a rejection.
    pub(super) fn take(&mut self, step: Step<'_>) -> Result<()> {
        ensure!(!self.is_committed, "the copy is over");
        match step {
            Step::Have(offset, digest) => {
                let block = &mut self.buffer[..block_len(self.size, offset)];
                let is_there = self.file.read_exact_at(block, offset).is_ok()
                    && XxHash3_128::oneshot(block) == digest;
                ensure!(is_there, if self.is_new { LACKING } else { EXISTS });
                Ok(())
            }
            Step::Block(offset, bytes) => {
                ensure!(self.is_new, EXISTS);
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
            self.partial.sync()?;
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
        let Self { partial, file, name, .. } = &*self;
        ensure!(self.kept()? == self.size, DISTURBED);
        if self.is_new {
            // Some file systems have no permissions.
            let _ = file.set_permissions(Permissions::from_mode(self.mode));
            partial.sync().context("could not sync the file")?;
            ensure!(partial.is_intact(), DISTURBED);
            match partial.rename(name, self.force) {
                Err(Errno::EXIST) => bail!(EXISTS),
                renamed => renamed.context("could not rename the file into place")?,
            }
        } else {
            file.sync_all().context("could not sync the file")?;
            partial.remove();
        }
        let synced = partial.directory.sync_all();
        synced.context(
            "the file is in place, but may not survive a crash: could not sync the directory",
        )?;
        ensure!(is_named(file, &partial.directory, name), DISTURBED);
        self.is_committed = true;
        Ok(())
    }
}

fn make_room(file: &File, size: u64) -> Result<()> {
    let (kept, disk) = (file.metadata()?.len(), fs::fstatvfs(file)?);
    if kept > size {
        file.set_len(size)?;
    }
    let (needed, free) = (size.saturating_sub(kept), disk.f_bavail.saturating_mul(disk.f_frsize));
    // A file system that tells no size may have any.
    ensure!(
        disk.f_blocks == 0 || needed <= free,
        "the disk is too full: {needed} more bytes are needed, and {free} are free"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::cp::store::Store;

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

    #[test]
    fn a_copy_whose_part_was_deleted_neither_commits_nor_removes_the_next_one_s() {
        let directory = tempfile::tempdir().unwrap();
        let mut first = begin(directory.path());
        first.take(Step::Block(0, CONTENT)).unwrap();
        std::fs::remove_file(directory.path().read_dir().unwrap().next().unwrap().unwrap().path())
            .unwrap();
        let mut second = begin(directory.path());
        assert_eq!(finish(&mut first).unwrap_err().to_string(), DISTURBED);
        drop(first);
        assert!(!directory.path().join("file").exists());
        second.take(Step::Block(0, CONTENT)).unwrap();
        finish(&mut second).unwrap();
    }

    #[test]
    fn a_file_that_is_replaced_while_it_is_compared_is_no_success() {
        let directory = tempfile::tempdir().unwrap();
        let [file, other] = ["file", "other"].map(|name| directory.path().join(name));
        std::fs::write(&file, CONTENT).unwrap();
        let mut arrival = begin(directory.path());
        std::fs::write(&other, "another").and_then(|()| std::fs::rename(other, file)).unwrap();
        assert_eq!(finish(&mut arrival).unwrap_err().to_string(), DISTURBED);
    }

    #[test]
    fn a_copy_that_has_waited_for_its_twin_only_compares() {
        let directory = tempfile::tempdir().unwrap();
        let mut first = begin(directory.path());
        std::thread::scope(|scope| {
            let twin = scope.spawn(|| finish(&mut begin(directory.path())));
            first.take(Step::Block(0, CONTENT)).and_then(|()| finish(&mut first)).unwrap();
            twin.join().unwrap().unwrap();
        });
        assert_eq!(directory.path().read_dir().unwrap().count(), 1);
    }
}
