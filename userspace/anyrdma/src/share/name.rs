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

use crate::fork::{self, Private};

/// Something that only one process may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Name {
    Slot(u8),
    /// The right to change the UDP port's sockets.
    Joining,
    /// What wakes the holder of a slot for a frame in shared memory.
    Bell(u8),
    /// The AF_XDP queues of the interface with this index.
    Queues(u32),
    /// A port of connection management. Each wildcard stands for its own IP version only.
    Port(PortSpace, SocketAddr),
    /// Where the knocks with this nonce go.
    Sounding(u64),
    /// The TCP port of Prometheus.
    Metrics(SocketAddr),
}

/// What came in one datagram, besides its bytes.
pub(crate) struct Letter {
    pub(crate) len: usize,
    /// The user who sent it.
    pub(crate) user: Option<u32>,
    pub(crate) sender: Option<SocketAddrAny>,
    pub(crate) descriptors: Vec<Private>,
    /// The kernel leaves descriptors out when the process has too many.
    pub(crate) is_cut: bool,
}

/// A Unix datagram socket, which learns who sends to it.
#[derive(Debug)]
pub(crate) struct Mailbox(Private);

impl Name {
    pub(crate) fn address(self) -> io::Result<SocketAddrUnix> {
        let text = match self {
            Self::Slot(slot) => format!("slot/{slot}"),
            Self::Bell(slot) => format!("bell/{slot}"),
            Self::Sounding(nonce) => format!("sounding/{nonce:x}"),
            Self::Metrics(address) => format!("metrics/{address}"),
            Self::Joining => "joining".to_owned(),
            Self::Queues(interface) => format!("queues/{interface}"),
            Self::Port(PortSpace(space), address) => format!("port/{space:x}/{address}"),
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

    /// Fails with `ConnectionRefused` if nobody has the name, and `WouldBlock` if its owner is behind.
    pub(crate) fn send_to(&self, name: Name, bytes: &[u8]) -> io::Result<()> {
        self.send(Some(&name.address()?.into()), bytes, &[])
    }

    /// Unread letters count against their sender, so one stopped process could block this socket.
    /// It is used only when no descriptor is left for a new one.
    pub(crate) fn send(
        &self,
        to: Option<&SocketAddrAny>,
        bytes: &[u8],
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        send(Self::unnamed().as_ref().unwrap_or(self), to, bytes, descriptors)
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

/// The same port on every address of the same IP version.
pub(crate) fn wildcard_like(address: SocketAddr) -> SocketAddr {
    let any = if address.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0_u8; 16]) };
    SocketAddr::new(any, address.port())
}

/// Sends up to three descriptors along.
pub(crate) fn send(
    socket: impl AsFd,
    to: Option<&SocketAddrAny>,
    bytes: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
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
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3), ScmCredentials(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let mut no_forks = fork::hold_off();
    let message = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?;
    let mut letter = Letter {
        len: message.bytes,
        user: None,
        sender: message.address,
        descriptors: Vec::new(),
        is_cut: message.flags.contains(net::ReturnFlags::CTRUNC),
    };
    for part in control.drain() {
        match part {
            RecvAncillaryMessage::ScmCredentials(sender) => letter.user = Some(sender.uid.as_raw()),
            RecvAncillaryMessage::ScmRights(all) => {
                letter.descriptors.extend(all.map(|one| no_forks.adopt(one)))
            }
            _ => {}
        }
    }
    Ok(letter)
}
