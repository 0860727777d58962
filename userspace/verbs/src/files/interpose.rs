//! The C library's file functions, with our paths put in.
//!
//! Each passes its call on, to a real path that is of the same kind as ours. These run in every
//! program under `anyrdma run`, at any moment, so for other paths they only compare a prefix.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_uint, c_void};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::{mem, ptr};

use libc::{DIR, FILE, dirent64};
use rustix::fs::{MemfdFlags, memfd_create};

use super::{CLASS, DEVICES, Entry, look_up, ours};
use crate::call::{Failure, Result, guard, lock, set_errno};

/// Defines a function in the C library's place. In its body, `next` is the one that it displaces.
macro_rules! interpose {
    ($next:ident: $([$($name:ident),+] $parameters:tt -> $output:ty $body:block)*) => {
        $($(interpose!(@one $next $name $parameters -> $output $body);)+)*
    };
    (@one $next:ident $name:ident ($($parameter:ident: $type:ty),*) -> $output:ty $body:block) => {
        #[unsafe(no_mangle)]
        #[inline(never)]
        unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> $output {
            static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
            // Looking it up later would clear `dlerror`, and take the loader's lock at any moment.
            #[used]
            #[unsafe(link_section = ".init_array")]
            static ON_LOAD: extern "C" fn() = {
                extern "C" fn look_up() {
                    // SAFETY: the name ends with a NUL, and `dlerror` only clears this thread's message.
                    unsafe { (displaced(&NEXT, concat!(stringify!($name), "\0")), libc::dlerror()) };
                }
                look_up
            };
            type Function = unsafe extern "C-unwind" fn($($type),*) -> $output;
            #[allow(unused_variables)]
            let $next = |$($parameter: $type),*| unsafe {
                let function = displaced(&NEXT, concat!(stringify!($name), "\0"));
                mem::transmute::<*mut c_void, Function>(function)($($parameter),*)
            };
            #[allow(unused_unsafe)]
            unsafe { $body }
        }
    };
}

unsafe fn displaced(cache: &AtomicPtr<c_void>, name: &str) -> *mut c_void {
    extern "C" fn absent() -> isize {
        set_errno(libc::ENOSYS);
        -1
    }
    if cache.load(Ordering::Relaxed).is_null() {
        // Some C libraries would give us their oldest `realpath`, which cannot allocate.
        let newest = (name == "realpath\0").then(|| unsafe {
            libc::dlvsym(libc::RTLD_NEXT, name.as_ptr().cast(), c"GLIBC_2.3".as_ptr())
        });
        let found = newest
            .filter(|found| !found.is_null())
            .unwrap_or_else(|| unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) });
        cache.store(if found.is_null() { absent as *mut c_void } else { found }, Ordering::Relaxed);
    }
    cache.load(Ordering::Relaxed)
}

/// If `path` is ours, what `action` makes of it. On failure, errno is set.
unsafe fn with_entry<T>(
    path: *const c_char,
    action: impl FnOnce(PathBuf, Entry) -> Result<T>,
) -> Option<Result<T, c_int>> {
    let starts_with =
        |root: &str| unsafe { libc::strncmp(path, root.as_ptr().cast(), root.len()) == 0 };
    if path.is_null() || !(starts_with(CLASS) || starts_with(DEVICES)) {
        return None;
    }
    let answer = || {
        let path = ours(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()).as_ref());
        path.map(|path| (look_up(&path), path)).map(|(entry, path)| action(path, entry)).transpose()
    };
    guard("reading a device file", answer).transpose()
}

/// A path that `stat` and its kin may be asked about in place of `path`.
unsafe fn stand_in(path: *const c_char) -> *const c_char {
    let choose = |_, entry| {
        Ok(match entry {
            Entry::File(_) => c"/proc/version",
            Entry::Node => c"/dev/null",
            Entry::Directory(_) => c"/sys",
            Entry::Missing => c"/dev/null.missing",
        })
    };
    unsafe { with_entry(path, choose) }.and_then(Result::ok).map_or(path, CStr::as_ptr)
}

fn open_entry(entry: Entry, flags: c_int) -> Result<OwnedFd> {
    let inherits = flags & libc::O_CLOEXEC == 0;
    match entry {
        Entry::Missing => Err(Failure::quiet(libc::ENOENT)),
        Entry::Directory(_) => Err(Failure::quiet(libc::EISDIR)),
        _ if flags & libc::O_DIRECTORY != 0 => Err(Failure::quiet(libc::ENOTDIR)),
        Entry::Node => Ok(rustix::fs::open(
            "/dev/null",
            rustix::fs::OFlags::from_bits_retain(flags as _),
            rustix::fs::Mode::empty(),
        )?),
        Entry::File(_) if flags & libc::O_ACCMODE != libc::O_RDONLY => {
            Err(Failure::quiet(libc::EACCES))
        }
        Entry::File(text) => {
            let file = memfd_create(
                "anyrdma",
                if inherits { MemfdFlags::empty() } else { MemfdFlags::CLOEXEC },
            )?;
            rustix::io::pwrite(&file, text.as_bytes(), 0)?;
            Ok(file)
        }
    }
}

unsafe fn open_ours(path: *const c_char, flags: c_int) -> Option<c_int> {
    unsafe { with_entry(path, |_, entry| open_entry(entry, flags).map(IntoRawFd::into_raw_fd)) }
        .map(|opened| opened.unwrap_or(-1))
}

unsafe fn fopen_ours(path: *const c_char, mode: *const c_char) -> Option<*mut FILE> {
    let open = |_, entry| unsafe {
        let file =
            open_entry(entry, if *mode as u8 == b'r' { libc::O_RDONLY } else { libc::O_RDWR })?;
        let stream = libc::fdopen(file.as_raw_fd(), mode);
        if stream.is_null() {
            Err(Failure::quiet(libc::EINVAL))
        } else {
            Ok((stream, file.into_raw_fd()).0)
        }
    };
    unsafe { with_entry(path, open) }.map(|opened| opened.unwrap_or(ptr::null_mut()))
}

unsafe fn realpath_ours(path: *const c_char, out: *mut c_char) -> Option<*mut c_char> {
    let resolve =
        |path: PathBuf, entry| match (entry, CString::new(path.into_os_string().into_vec())) {
            (Entry::Missing, _) | (_, Err(_)) => Err(Failure::quiet(libc::ENOENT)),
            (_, Ok(path)) => Ok(unsafe {
                if out.is_null() {
                    libc::strdup(path.as_ptr())
                } else {
                    libc::strcpy(out, path.as_ptr())
                }
            }),
        };
    unsafe { with_entry(path, resolve) }.map(|resolved| resolved.unwrap_or(ptr::null_mut()))
}

/// One of our directories, which the program knows by the stream of a real one.
struct Listing {
    stream: usize,
    entries: Box<[dirent64]>,
    position: usize,
}

static LISTINGS: Mutex<Vec<Listing>> = Mutex::new(Vec::new());
/// How many there are, so that other streams need no lock.
static OPEN_LISTINGS: AtomicUsize = AtomicUsize::new(0);

fn list(stream: *mut DIR, names: Vec<(CString, u8)>) {
    let dots = [c".", c".."].map(|name| (name.to_owned(), libc::DT_DIR));
    let entries = dots.into_iter().chain(names).zip(1..).map(|((name, d_type), d_ino)| {
        let d_name = std::array::from_fn(|index| {
            name.as_bytes().get(index).map_or(0, |&byte| byte as c_char)
        });
        dirent64 {
            d_ino,
            d_off: d_ino as _,
            d_reclen: size_of::<dirent64>() as u16,
            d_type,
            d_name,
        }
    });
    lock(&LISTINGS).push(Listing {
        stream: stream as usize,
        entries: entries.collect(),
        position: 0,
    });
    OPEN_LISTINGS.fetch_add(1, Ordering::Release);
}

/// Runs `action` on all listings and the index of the stream's, if it has one.
fn with_listing<T>(
    stream: *mut DIR,
    action: impl FnOnce(&mut Vec<Listing>, usize) -> T,
) -> Option<T> {
    let mut all = (OPEN_LISTINGS.load(Ordering::Acquire) > 0).then(|| lock(&LISTINGS))?;
    let index = all.iter().position(|listing| listing.stream == stream as usize)?;
    Some(action(&mut all, index))
}

fn next_entry(stream: *mut DIR) -> Option<*mut dirent64> {
    with_listing(stream, |all, index| {
        let Listing { entries, position, .. } = &mut all[index];
        *position += 1;
        entries.get_mut(*position - 1).map_or(ptr::null_mut(), ptr::from_mut)
    })
}

/// Programs from before glibc 2.33 call `stat` by other names, which `dlsym` no longer finds.
unsafe fn old_stat(directory: c_int, path: *const c_char, out: *mut c_void, flags: c_int) -> c_int {
    unsafe { libc::syscall(libc::SYS_newfstatat, directory, stand_in(path), out, flags) as c_int }
}

interpose! { next:
    [open, open64] (path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
        open_ours(path, flags).unwrap_or_else(|| next(path, flags, mode))
    }
    [openat, openat64] (directory: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
        open_ours(path, flags).unwrap_or_else(|| next(directory, path, flags, mode))
    }
    [__open_2, __open64_2] (path: *const c_char, flags: c_int) -> c_int {
        open_ours(path, flags).unwrap_or_else(|| next(path, flags))
    }
    [fopen, fopen64] (path: *const c_char, mode: *const c_char) -> *mut FILE {
        fopen_ours(path, mode).unwrap_or_else(|| next(path, mode))
    }
    [realpath] (path: *const c_char, out: *mut c_char) -> *mut c_char {
        realpath_ours(path, out).unwrap_or_else(|| next(path, out))
    }
    [__realpath_chk] (path: *const c_char, out: *mut c_char, size: usize) -> *mut c_char {
        realpath_ours(path, out).unwrap_or_else(|| next(path, out, size))
    }
    [stat, stat64, lstat, lstat64] (path: *const c_char, out: *mut c_void) -> c_int {
        next(stand_in(path), out)
    }
    [fstatat, fstatat64] (directory: c_int, path: *const c_char, out: *mut c_void, flags: c_int) -> c_int {
        next(directory, stand_in(path), out, flags)
    }
    [statx] (directory: c_int, path: *const c_char, flags: c_int, mask: c_uint, out: *mut c_void) -> c_int {
        next(directory, stand_in(path), flags, mask, out)
    }
    [__xstat, __xstat64] (_version: c_int, path: *const c_char, out: *mut c_void) -> c_int {
        old_stat(libc::AT_FDCWD, path, out, 0)
    }
    [__lxstat, __lxstat64] (_version: c_int, path: *const c_char, out: *mut c_void) -> c_int {
        old_stat(libc::AT_FDCWD, path, out, libc::AT_SYMLINK_NOFOLLOW)
    }
    [access, euidaccess, eaccess] (path: *const c_char, mode: c_int) -> c_int {
        next(stand_in(path), mode)
    }
    [faccessat] (directory: c_int, path: *const c_char, mode: c_int, flags: c_int) -> c_int {
        next(directory, stand_in(path), mode, flags)
    }
    [readlink] (path: *const c_char, out: *mut c_char, size: usize) -> isize {
        next(stand_in(path), out, size)
    }
    [getxattr, lgetxattr] (path: *const c_char, name: *const c_char, out: *mut c_void, size: usize) -> isize {
        next(stand_in(path), name, out, size)
    }
    [opendir] (path: *const c_char) -> *mut DIR {
        let stream = next(stand_in(path));
        if !stream.is_null()
            && let Some(Ok(Entry::Directory(names))) = with_entry(path, |_, entry| Ok(entry))
        {
            list(stream, names);
        }
        stream
    }
    [readdir, readdir64] (stream: *mut DIR) -> *mut dirent64 {
        next_entry(stream).unwrap_or_else(|| next(stream))
    }
    [rewinddir] (stream: *mut DIR) -> () {
        with_listing(stream, |all, index| all[index].position = 0);
        next(stream)
    }
    [closedir] (stream: *mut DIR) -> c_int {
        if with_listing(stream, |all, index| drop(all.swap_remove(index))).is_some() {
            OPEN_LISTINGS.fetch_sub(1, Ordering::Release);
        }
        next(stream)
    }
}
