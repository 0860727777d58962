//! Finds the verbs libraries, or unpacks those that the command carries.

use std::env;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::geteuid;
use twox_hash::XxHash3_64;

/// In the order of loading. Each has upstream's soname, so the loader looks for no other.
pub(super) const NAMES: [&str; 2] = ["libibverbs.so", "librdmacm.so"];

/// The bytes of each.
type Contents<'a> = [&'a [u8]; NAMES.len()];

#[cfg(embeds_libraries)]
static EMBEDDED: Option<Contents> = Some([
    include_bytes!(concat!(env!("ANYRDMA_EMBEDDED"), "/libibverbs.so")),
    include_bytes!(concat!(env!("ANYRDMA_EMBEDDED"), "/librdmacm.so")),
]);
#[cfg(not(embeds_libraries))]
static EMBEDDED: Option<Contents> = None;

/// The directory that has them.
pub(super) fn directory() -> Result<PathBuf> {
    EMBEDDED.map_or_else(installed, |contents| unpack(contents, &caches()))
}

/// The loader splits its lists at some characters, and expands `$`.
pub(super) fn can_preload_from(directory: &Path) -> bool {
    !directory.as_os_str().as_encoded_bytes().iter().any(|byte| b": ;$".contains(byte))
}

/// Where `cargo build` leaves them, or `make install` and the packages.
fn installed() -> Result<PathBuf> {
    let program = env::current_exe().context("could not find this program's own path")?;
    let beside = program.parent().unwrap_or(Path::new("/"));
    let places = [beside.to_owned(), beside.parent().unwrap_or(beside).join("lib/anyrdma")];
    let has_all = |place: &&PathBuf| NAMES.iter().all(|name| place.join(name).is_file());
    places.iter().find(has_all).cloned().with_context(|| {
        let [first, second] = places.each_ref().map(|place| place.display());
        format!("{} and {} are in neither {first} nor {second}; build them with `cargo build --release` and keep them beside this program, or give `cargo install` --features embed", NAMES[0], NAMES[1])
    })
}

/// The user's cache, and a place for users without a home.
fn caches() -> Vec<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    // Under `sudo -E` the home is another user's, who must not be left with root's directories.
    let is_ours = |path: &PathBuf| {
        let nearest = path.ancestors().find_map(|ancestor| fs::metadata(ancestor).ok());
        nearest.is_some_and(|found| found.uid() == geteuid().as_raw())
    };
    let temporary = absolute("TMPDIR").unwrap_or_else(|| "/tmp".into());
    let spare = temporary.join(format!("anyrdma-{}", geteuid().as_raw()));
    cache.map(|cache| cache.join("anyrdma")).filter(is_ours).into_iter().chain([spare]).collect()
}

/// Uses the first of `caches` that works. Each build has its own directory there.
fn unpack(contents: Contents, caches: &[PathBuf]) -> Result<PathBuf> {
    let digest = contents.iter().fold(0, |seed, bytes| XxHash3_64::oneshot_with_seed(seed, bytes));
    let mut reasons = Vec::new();
    for cache in caches {
        let directory = cache.join(format!("libraries-{digest:016x}"));
        match claim(cache).and_then(|()| fill(&directory, contents)) {
            Ok(()) => return Ok(directory),
            Err(error) => reasons.push(format!("{}: {error}", cache.display())),
        }
    }
    bail!(
        "could not unpack the verbs libraries ({}); set XDG_CACHE_HOME to a directory of your own",
        reasons.join("; ")
    )
}

/// Makes the directory, and checks that no other user can put code there.
fn claim(directory: &Path) -> io::Result<()> {
    if !can_preload_from(directory) {
        return Err(io::Error::other("its path has a space, a colon, a semicolon or a $"));
    }
    DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    let found = fs::symlink_metadata(directory)?;
    if !found.is_dir() || found.uid() != geteuid().as_raw() || found.mode() & 0o022 != 0 {
        return Err(io::Error::other("another user could change it"));
    }
    if statvfs(directory)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    Ok(())
}

fn fill(directory: &Path, contents: Contents) -> io::Result<()> {
    claim(directory)?;
    // The ranks of a job all start at once, maybe on hosts that share the directory.
    for (name, bytes) in NAMES.into_iter().zip(contents) {
        let path = directory.join(name);
        if !fs::read(&path).is_ok_and(|found| found == bytes) {
            let mut draft = tempfile::NamedTempFile::new_in(directory)?;
            draft.write_all(bytes)?;
            draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
            // Another's copy may be in use by now, and on NFS replacing it would make it stale.
            if let Err(late) = draft.persist_noclobber(&path)
                && !fs::read(&path).is_ok_and(|found| found == bytes)
            {
                late.file.persist(&path)?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTENTS: Contents = [b"verbs", b"cm"];

    fn read(directory: &Path) -> [Vec<u8>; 2] {
        NAMES.map(|name| fs::read(directory.join(name)).unwrap())
    }

    #[test]
    fn copies_are_kept_mended_and_apart_from_another_builds() {
        let home = tempfile::tempdir().unwrap();
        let caches = [home.path().join(".cache/anyrdma")];
        let directory = unpack(CONTENTS, &caches).unwrap();
        let inode = || fs::metadata(directory.join(NAMES[0])).unwrap().ino();
        let first = inode();
        fs::write(directory.join(NAMES[1]), "c").unwrap();
        assert_ne!(unpack([b"verbs", b"newer"], &caches).unwrap(), directory);
        assert_eq!(unpack(CONTENTS, &caches).unwrap(), directory);
        assert_eq!(read(&directory), CONTENTS);
        assert_eq!(inode(), first);
    }

    #[test]
    fn many_may_unpack_at_once() {
        let home = tempfile::tempdir().unwrap();
        let caches = [home.path().join("anyrdma")];
        std::thread::scope(|scope| {
            for _ in 0..16 {
                scope.spawn(|| assert_eq!(read(&unpack(CONTENTS, &caches).unwrap()), CONTENTS));
            }
        });
        assert_eq!(fs::read_dir(unpack(CONTENTS, &caches).unwrap()).unwrap().count(), NAMES.len());
    }

    #[test]
    fn unfit_places_are_passed_over_and_named() {
        let home = tempfile::tempdir().unwrap();
        let caches = ["open", "link", "a space", "good"].map(|name| home.path().join(name));
        fs::create_dir(&caches[0]).unwrap();
        fs::set_permissions(&caches[0], Permissions::from_mode(0o777)).unwrap();
        std::os::unix::fs::symlink(home.path(), &caches[1]).unwrap();
        assert!(unpack(CONTENTS, &caches).unwrap().starts_with(&caches[3]));
        let error = unpack(CONTENTS, &caches[..3]).unwrap_err().to_string();
        for phrase in ["open: another user", "link: another user", "a space", "XDG_CACHE_HOME"] {
            assert!(error.contains(phrase), "{error}");
        }
    }
}
