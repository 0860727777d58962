//! Network namespaces with no name, which therefore vanish with their last user, even on SIGKILL.

#![allow(unsafe_code, reason = "system calls")]

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Output};
use std::sync::Arc;
use std::thread;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{getegid, geteuid};
use rustix::thread::{
    CapabilitySet, LinkNameSpaceType, UnshareFlags, capabilities, move_into_link_name_space,
    unshare_unsafe,
};

/// Why a namespace could not be made or set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The kernel refused.
    #[error("network namespaces need CAP_SYS_ADMIN ({0}); run this as root, with sudo")]
    Namespace(io::Error),
    /// The kernel refused a user namespace.
    #[error("this process may not have a user namespace ({0})")]
    UserNamespace(io::Error),
    /// `ip` could not be started.
    #[error("could not run ip ({0}); install iproute2")]
    NoIproute(io::Error),
    /// `ip` failed.
    #[error("ip {arguments}: {message}")]
    #[allow(missing_docs)]
    Ip { arguments: String, message: String },
}

/// Whether this process has the capabilities to make and wire namespaces.
pub fn may_make_namespaces() -> bool {
    capabilities(None).is_ok_and(|held| {
        held.effective.contains(CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN)
    })
}

/// Makes this process root of a new user namespace, where it may make network namespaces but not
/// use XDP. It must have only one thread.
pub fn enter_user_namespace() -> Result<(), Error> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    let enter = || {
        // SAFETY: the hazard is unsharing the file table, and this unshares only the user's identity.
        unsafe { unshare_unsafe(UnshareFlags::NEWUSER) }?;
        // Only as root there does `ip` keep the capabilities.
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
        std::fs::write("/proc/self/uid_map", format!("0 {user} 1"))
    };
    enter().map_err(Error::UserNamespace)
}

/// A network namespace, with its loopback interface up.
#[derive(Clone, Debug)]
pub struct Namespace(Arc<File>);

impl Namespace {
    /// Creates one. This needs CAP_SYS_ADMIN.
    pub fn new() -> Result<Self, Error> {
        let file = on_own_thread(|| {
            // SAFETY: the hazard is unsharing the file table, and this unshares only the network.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            File::open("/proc/thread-self/ns/net")
        });
        let namespace = Self(Arc::new(file.map_err(Error::Namespace)?));
        namespace.ip(["link", "set", "lo", "up"])?;
        Ok(namespace)
    }

    /// A path by which other programs can name it, for as long as this process lives.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Runs `action` inside. The sockets and threads that it creates stay there.
    pub fn run<T: Send>(&self, action: impl FnOnce() -> T + Send) -> Result<T, Error> {
        on_own_thread(|| self.enter().map(|()| action())).map_err(Error::Namespace)
    }

    /// A command that will run inside.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let (mut command, namespace) = (Command::new(program), self.clone());
        // SAFETY: the hook makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(move || namespace.enter()) };
        command
    }

    /// Runs `ip` inside, and returns what it printed.
    pub fn ip<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Result<String, Error> {
        let arguments: Vec<_> = arguments.into_iter().collect();
        printed(self.command("ip").args(&arguments).output(), &arguments.join(" "))
    }

    /// Has one `ip` run a command for each line, which is far faster than one each.
    pub(crate) fn ip_script(&self, script: &str) -> Result<(), Error> {
        let output = || {
            let mut file = File::from(memfd_create("script", MemfdFlags::CLOEXEC)?);
            file.write_all(script.as_bytes()).and_then(|()| file.rewind())?;
            self.command("ip").args(["-batch", "-"]).stdin(file).output()
        };
        printed(output(), "-batch").map(drop)
    }

    fn enter(&self) -> io::Result<()> {
        Ok(move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?)
    }
}

fn printed(output: io::Result<Output>, arguments: &str) -> Result<String, Error> {
    let output = output.map_err(Error::NoIproute)?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        return Err(Error::Ip { arguments: arguments.to_owned(), message });
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// A namespace belongs to a thread, so the caller's own is left as it was.
fn on_own_thread<T: Send>(action: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(action).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
