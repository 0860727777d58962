//! Stream sockets on which the other end can hold up neither a thread for long, nor an endpoint's closing.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::fork::Private;
use crate::helper::Flag;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) struct Listener(Private);

pub(super) struct Stream<'a> {
    socket: Private,
    stop: &'a Flag,
    pub(super) deadline: Instant,
}

impl Listener {
    pub(super) fn open(family: AddressFamily, address: &impl SocketAddrArg) -> io::Result<Self> {
        let socket = Private::new(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?;
        net::sockopt::set_socket_reuseaddr(&socket, true)?;
        net::bind(&socket, address)?;
        net::listen(&socket, 64)?;
        Ok(Self(socket))
    }

    /// The next client, who gets `patience` in all. `None` once `stop` is raised.
    pub(super) fn accept<'a>(&self, stop: &'a Flag, patience: Duration) -> Option<Stream<'a>> {
        while stop.unless_raised(Some(PollFd::new(&self.0, PollFlags::IN)), None) {
            match Private::new(|| net::accept_with(&self.0, FLAGS)) {
                Ok(socket) => {
                    return Some(Stream { socket, stop, deadline: Instant::now() + patience });
                }
                // Without a spare descriptor, the client would signal at once again.
                Err(_) => _ = stop.unless_raised(None, Some(Duration::from_millis(100))),
            }
        }
        None
    }
}

impl<'a> Stream<'a> {
    pub(super) fn connect(name: &str, stop: &'a Flag, patience: Duration) -> io::Result<Self> {
        let socket = Private::new(|| {
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
        })?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(Self { socket, stop, deadline: Instant::now() + patience })
    }

    /// The user at the other end of a Unix socket, and its process if our PID namespace has that.
    pub(super) fn peer(&self) -> Option<(u32, Option<u32>)> {
        let peer = getsockopt(&self.socket, PeerCredentials).ok()?;
        Some((peer.uid(), (peer.pid() > 0).then_some(peer.pid() as u32)))
    }

    fn when(
        &self,
        ready: PollFlags,
        mut call: impl FnMut() -> Result<usize, Errno>,
    ) -> io::Result<usize> {
        loop {
            match call() {
                Err(Errno::AGAIN | Errno::INTR) => {}
                outcome => return Ok(outcome?),
            }
            let left = self.deadline.checked_duration_since(Instant::now());
            if left.is_none() || !self.stop.unless_raised(Some(PollFd::new(self, ready)), left) {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

impl AsFd for Stream<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.when(PollFlags::IN, || rustix::io::read(&*self, &mut *bytes))
    }
}

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when(PollFlags::OUT, || net::send(&*self, bytes, SendFlags::NOSIGNAL))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
