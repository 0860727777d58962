//! Claims, and letters between processes.
//!
//! A claim is an abstract Unix socket: its name is per network namespace, and dies with its process.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use anyrdma_protocol::roce::cm::PortSpace;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::fork::Private;

/// Something that only one process may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Name {
    Slot(u8),
    /// The right to change the UDP port's sockets.
    Joining,
    /// The AF_XDP queues of the interface with this index.
    Queues(u32),
    /// A port of connection management. Both wildcard addresses are `None`.
    Port(PortSpace, Option<IpAddr>, u16),
}

/// What came in one datagram, besides its bytes.
pub(crate) struct Letter {
    pub(crate) len: usize,
    /// The user who sent it.
    pub(crate) user: Option<u32>,
    pub(crate) sender: Option<SocketAddrAny>,
    pub(crate) descriptors: Vec<Private>,
}

/// A Unix datagram socket, which learns who sends to it.
#[derive(Debug)]
pub(crate) struct Mailbox(Private);

impl Name {
    pub(crate) fn port(space: PortSpace, address: SocketAddr) -> Self {
        Self::Port(space, Some(address.ip()).filter(|ip| !ip.is_unspecified()), address.port())
    }

    pub(crate) fn address(self) -> io::Result<SocketAddrUnix> {
        let text = match self {
            Self::Slot(slot) => format!("slot/{slot}"),
            Self::Joining => "joining".to_owned(),
            Self::Queues(interface) => format!("queues/{interface}"),
            Self::Port(PortSpace(space), None, port) => format!("port/{space:x}/{port}"),
            Self::Port(PortSpace(space), Some(ip), port) => format!("port/{space:x}/{port}/{ip}"),
        };
        Ok(SocketAddrUnix::new_abstract_name(format!("anyrdma/{text}").as_bytes())?)
    }

    /// `None` if another has it.
    pub(crate) fn claim(self) -> io::Result<Option<Mailbox>> {
        let mailbox = Mailbox::unnamed()?;
        match net::bind(&mailbox, &self.address()?) {
            Err(Errno::ADDRINUSE) => Ok(None),
            bound => Ok(bound.map(|()| Some(mailbox))?),
        }
    }

    pub(crate) fn is_claimed(self) -> io::Result<bool> {
        Ok(net::connect(Mailbox::unnamed()?, &self.address()?).is_ok())
    }

    /// Fails with `ConnectionRefused` if nobody has the name, and `WouldBlock` if its owner is behind.
    pub(crate) fn send(self, bytes: &[u8]) -> io::Result<()> {
        // Unread letters count against their sender, so one stopped process would block a lasting socket.
        send(Mailbox::unnamed()?, Some(&self.address()?.into()), bytes, &[])
    }
}

impl Mailbox {
    /// It gets a name of the kernel's choice when it first sends.
    pub(crate) fn unnamed() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            Private::new(|| net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None))?;
        net::sockopt::set_socket_passcred(&socket, true)?;
        Ok(Self(socket))
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Letter {
    pub(crate) fn is_from_our_user(&self) -> bool {
        self.user == Some(rustix::process::getuid().as_raw())
    }
}

/// Sends up to two descriptors along.
pub(crate) fn send(
    socket: impl AsFd,
    to: Option<&SocketAddrAny>,
    bytes: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let (bytes, flags) = ([IoSlice::new(bytes)], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    match to {
        Some(to) => net::sendmsg_addr(socket, to, &bytes, &mut control, flags)?,
        None => net::sendmsg(socket, &bytes, &mut control, flags)?,
    };
    Ok(())
}

/// Never waits.
pub(crate) fn receive(socket: impl AsFd, bytes: &mut [u8], flags: RecvFlags) -> io::Result<Letter> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2), ScmCredentials(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let message = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let mut letter =
        Letter { len: message.bytes, user: None, sender: message.address, descriptors: Vec::new() };
    for part in control.drain() {
        match part {
            RecvAncillaryMessage::ScmCredentials(sender) => letter.user = Some(sender.uid.as_raw()),
            RecvAncillaryMessage::ScmRights(all) => {
                letter.descriptors.extend(all.map(Private::adopt))
            }
            _ => {}
        }
    }
    Ok(letter)
}
