//! The server's directory, which no name may leave.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use super::arrival::Arrival;
use super::partial::{CAUTIOUS, Partial};
use super::steps::Offer;

pub(super) struct Store {
    root: File,
    umask: u32,
    never_replace: bool,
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
        ensure!(
            !Partial::is_name(name),
            "such names are kept for unfinished copies; choose another"
        );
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
        ensure!(
            !(offer.force && self.never_replace),
            "the server runs with --never-replace; leave out --force"
        );
        let (directory, name) = self.locate(Path::new(OsStr::from_bytes(&offer.name)))?;
        Arrival::begin(Partial::claim(directory, &name)?, name, offer, self.umask)
    }
}
