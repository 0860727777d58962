//! Wakes a member that sleeps, with a datagram to its Unix socket.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::layout::Seat;
use crate::fork::Private;
use crate::share::name::Name;

/// No socket holds more datagrams, on any usual host.
const MAX_QUEUED: usize = 1024;

pub(super) struct Bell {
    socket: Private,
    /// Every seat's, made beforehand so that ringing allocates nothing.
    addresses: Vec<Option<SocketAddrUnix>>,
    /// Our socket's file, if it has one.
    file: Option<PathBuf>,
}

impl Bell {
    /// The bells of a named memory are files `beside` it, which every network namespace sees.
    pub(super) fn new(beside: Option<&Path>) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            Private::new(|| net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None))?;
        let address = |seat: Seat| match beside {
            Some(path) => SocketAddrUnix::new(file_of(path, seat)).ok(),
            None => Name::Bell(seat.slot()).address().ok(),
        };
        Ok(Self { socket, addresses: Seat::all().map(address).collect(), file: None })
    }

    /// Lets others ring us. The seat must be ours.
    pub(super) fn hang(&mut self, beside: Option<&Path>, seat: Seat) -> io::Result<()> {
        let file = beside.map(|path| file_of(path, seat));
        if let Some(file) = &file
            && file.symlink_metadata().is_ok_and(|stale| stale.file_type().is_socket())
        {
            std::fs::remove_file(file)?;
        }
        let address = self.addresses[seat.index()].as_ref();
        net::bind(&self.socket, address.ok_or(rustix::io::Errno::NAMETOOLONG)?)?;
        self.file = file;
        Ok(())
    }

    /// Does so before the seat is given up, or else the file might be the next member's.
    pub(super) fn take_down(&mut self) {
        self.file.take().map(std::fs::remove_file);
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Returns whether a socket has taken it.
    pub(super) fn ring(&self, seat: Seat) -> bool {
        let send = |to| net::sendto(&self.socket, &[], SendFlags::NOSIGNAL, to).is_ok();
        self.addresses[seat.index()].as_ref().is_some_and(send)
    }

    pub(super) fn silence(&self) {
        let take = || net::recv(&self.socket, &mut [0], RecvFlags::empty()).is_ok();
        (0..MAX_QUEUED).take_while(|_| take()).for_each(drop);
    }
}

fn file_of(memory: &Path, seat: Seat) -> PathBuf {
    memory.with_added_extension(format!("bell{}", seat.slot()))
}
