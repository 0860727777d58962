//! A UDP socket for both IP versions, with the per-datagram details that RoCEv2 needs.

#![allow(unsafe_code, reason = "system calls with control messages")]

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::{io, mem, ptr};

use anyrdma_protocol::wire::cm::gid;

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_UDP};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketFlags, SocketType, sockopt};

use crate::fork::Private;

const UDP_NO_CHECK6_RX: c_int = 102;
/// The buffer size to ask for. The kernel grants twice the smaller of this and its own limit.
pub(crate) const BUFFER: usize = 4 << 20;

#[derive(Debug)]
pub(crate) struct Socket {
    descriptor: Private,
    /// Otherwise the host has no IPv6.
    is_dual_stack: bool,
}

/// The headers of a datagram, or of all the equal segments of a burst.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Headers {
    pub(crate) source: IpAddr,
    pub(crate) destination: IpAddr,
    pub(crate) traffic_class: u8,
    /// The index of the interface to leave by, or zero for the kernel's choice.
    pub(super) interface: u32,
    /// Zero for the host's default. It is not read from what comes.
    pub(super) hop_limit: u8,
    /// The length of each segment but the last, which may be shorter.
    pub(super) segment: usize,
}

impl Headers {
    /// For a datagram that goes alone.
    #[inline]
    pub(crate) fn between(source: IpAddr, destination: IpAddr) -> Self {
        Self {
            source,
            destination,
            traffic_class: 0,
            interface: 0,
            hop_limit: 0,
            segment: usize::MAX,
        }
    }
}

/// Room for the control messages of one datagram.
#[repr(C, align(8))]
struct Control([u8; 192]);

impl Socket {
    pub(crate) fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let open = |family| net::socket_with(family, SocketType::DGRAM, flags, None);
        let socket = Self::from_descriptor(Private::new(|| match open(AddressFamily::INET6) {
            Err(Errno::AFNOSUPPORT) => open(AddressFamily::INET),
            opened => opened,
        })?)?;
        if socket.is_dual_stack {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        Ok(socket)
    }

    pub(crate) fn from_descriptor(descriptor: Private) -> io::Result<Self> {
        let is_dual_stack = sockopt::socket_domain(&descriptor)? == AddressFamily::INET6;
        Ok(Self { descriptor, is_dual_stack })
    }

    /// A socket on a port of the kernel's choice, which is returned too.
    pub(crate) fn for_sending() -> io::Result<(Self, u16)> {
        let socket = Self::open()?;
        // Unconnected and with DF, a socket sends IPv4 ID 0, so the ICRC can be computed.
        set_option(&socket, IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
        socket.set_for_ipv6(IPPROTO_IPV6, libc::IPV6_DONTFRAG)?;
        sockopt::set_socket_send_buffer_size(&socket, BUFFER)?;
        let port = socket.bind(0)?;
        Ok((socket, port))
    }

    /// Binds to every address, and returns the port.
    pub(crate) fn bind(&self, port: u16) -> io::Result<u16> {
        let any: IpAddr = if self.is_dual_stack {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        };
        net::bind(self, &SocketAddr::new(any, port))?;
        Ok(SocketAddr::try_from(net::getsockname(self)?)?.port())
    }

    pub(crate) fn prepare_to_receive(&self) -> io::Result<()> {
        set_option(self, IPPROTO_IP, libc::IP_RECVTOS, 1)?;
        if !self.is_dual_stack {
            set_option(self, IPPROTO_IP, libc::IP_PKTINFO, 1)?;
        }
        self.set_for_ipv6(IPPROTO_IPV6, libc::IPV6_RECVPKTINFO)?;
        self.set_for_ipv6(IPPROTO_IPV6, libc::IPV6_RECVTCLASS)?;
        self.set_for_ipv6(SOL_UDP, UDP_NO_CHECK6_RX)?;
        // Without GRO, bursts only come packet by packet.
        let _ = set_option(self, SOL_UDP, libc::UDP_GRO, 1);
        Ok(())
    }

    /// Has the network's refusals wait for [`take_error`](Self::take_error).
    pub(crate) fn keep_errors(&self) -> io::Result<()> {
        set_option(self, IPPROTO_IP, libc::IP_RECVERR, 1)?;
        self.set_for_ipv6(IPPROTO_IPV6, libc::IPV6_RECVERR)
    }

    /// Lets it send from addresses that the kernel does not have. That needs CAP_NET_RAW.
    pub(crate) fn allow_any_source(&self) -> io::Result<()> {
        set_option(self, IPPROTO_IP, libc::IP_TRANSPARENT, 1)?;
        self.set_for_ipv6(IPPROTO_IPV6, libc::IPV6_TRANSPARENT)
    }

    fn set_for_ipv6(&self, level: c_int, name: c_int) -> io::Result<()> {
        if self.is_dual_stack { set_option(self, level, name, 1) } else { Ok(()) }
    }

    /// Asks for a receive buffer of `bytes`, or a large one, and returns what was granted.
    pub(crate) fn size_receive_buffer(&self, bytes: Option<u32>) -> io::Result<usize> {
        sockopt::set_socket_recv_buffer_size(
            self,
            bytes.map_or(BUFFER, |bytes| bytes as usize / 2),
        )?;
        Ok(sockopt::socket_recv_buffer_size(self)?)
    }

    pub(super) fn can_segment(&self) -> bool {
        set_option(self, SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }

    /// The datagrams that the kernel has dropped for want of room.
    pub(super) fn drops(&self) -> u64 {
        const SO_MEMINFO: c_int = 55;
        // SAFETY: any bytes make integers.
        let figures = unsafe { get_option::<[u32; 9]>(self, libc::SOL_SOCKET, SO_MEMINFO) };
        figures.map_or(0, |figures| figures[8].into())
    }

    /// Sends to `port`. A link-local destination is on the interface with index `scope`.
    #[inline]
    pub(crate) fn send(
        &self,
        bytes: &[u8],
        headers: &Headers,
        (port, scope): (u16, u32),
    ) -> io::Result<()> {
        let to = SocketAddrAny::from(match headers.destination {
            ip if self.is_dual_stack => SocketAddrV6::new(gid(ip), port, 0, scope).into(),
            ip => SocketAddr::new(ip, port),
        });
        let (mut control, mut used) = (Control([0; _]), 0);
        let (level, class, hops) = match headers.source {
            IpAddr::V4(source) => {
                let source = libc::in_addr { s_addr: source.to_bits().to_be() };
                let ipi_ifindex = headers.interface as _;
                let info = libc::in_pktinfo { ipi_ifindex, ipi_spec_dst: source, ipi_addr: source };
                control.put(&mut used, (IPPROTO_IP, libc::IP_PKTINFO), info);
                (IPPROTO_IP, libc::IP_TOS, libc::IP_TTL)
            }
            IpAddr::V6(source) => {
                let ipi6_ifindex =
                    if source.is_unicast_link_local() { scope } else { headers.interface };
                let info = libc::in6_pktinfo {
                    ipi6_addr: libc::in6_addr { s6_addr: source.octets() },
                    ipi6_ifindex,
                };
                control.put(&mut used, (IPPROTO_IPV6, libc::IPV6_PKTINFO), info);
                (IPPROTO_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT)
            }
        };
        for (name, value) in [(class, headers.traffic_class), (hops, headers.hop_limit)] {
            if value != 0 {
                control.put(&mut used, (level, name), c_int::from(value));
            }
        }
        if headers.segment < bytes.len() {
            control.put(&mut used, (SOL_UDP, libc::UDP_SEGMENT), headers.segment as u16);
        }
        let mut data =
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let mut message = control.message(used, &mut data);
        (message.msg_name, message.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.addr_len());
        // SAFETY: the message points to locals, which the kernel only reads.
        check(unsafe { libc::syscall(libc::SYS_sendmsg, self.descriptor(), &raw const message, 0) })
            .map(drop)
    }

    /// Takes one datagram or burst. Returns its length, its source port and its other headers.
    #[inline]
    pub(crate) fn receive(&self, bytes: &mut [u8]) -> io::Result<(usize, u16, Headers)> {
        let (mut destination, mut traffic_class, mut segment) =
            (Ipv4Addr::UNSPECIFIED.into(), 0, 0);
        let (len, source) = self.receive_with(bytes, 0, |kind, data| match kind {
            (IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                destination = Ipv6Addr::from(field::<16>(data, 0)).to_canonical()
            }
            (IPPROTO_IP, libc::IP_PKTINFO) => destination = field::<4>(data, 8).into(),
            (IPPROTO_IP, libc::IP_TOS) => [traffic_class] = field(data, 0),
            (IPPROTO_IPV6, libc::IPV6_TCLASS) => {
                traffic_class = c_int::from_ne_bytes(field(data, 0)) as u8
            }
            (SOL_UDP, libc::UDP_GRO) => segment = c_int::from_ne_bytes(field(data, 0)) as usize,
            _ => {}
        })?;
        let segment = if segment == 0 { len.max(1) } else { segment };
        let plain = Headers::between(source.ip().to_canonical(), destination);
        Ok((len, source.port(), Headers { traffic_class, segment, ..plain }))
    }

    /// Takes one refusal: the datagram's destination, an errno and an ICMP code. `quote` gets its start.
    pub(crate) fn take_error(&self, quote: &mut [u8]) -> Option<(IpAddr, Errno, u8)> {
        let mut error = (Errno::IO, 0);
        let taken = self.receive_with(quote, libc::MSG_ERRQUEUE, |kind, data| {
            if let (IPPROTO_IP, libc::IP_RECVERR) | (IPPROTO_IPV6, libc::IPV6_RECVERR) = kind {
                let errno = c_int::from_ne_bytes(field(data, 0)).clamp(1, 4095);
                error = (Errno::from_raw_os_error(errno), field::<1>(data, 6)[0]);
            }
        });
        taken.ok().map(|(_, peer)| (peer.ip().to_canonical(), error.0, error.1))
    }

    #[inline]
    fn receive_with(
        &self,
        bytes: &mut [u8],
        flags: c_int,
        mut on_control: impl FnMut((c_int, c_int), &[u8]),
    ) -> io::Result<(usize, SocketAddr)> {
        const HEADER: usize = size_of::<libc::cmsghdr>();
        let (mut control, mut name) = (Control([0; _]), [0_u8; size_of::<libc::sockaddr_in6>()]);
        let mut data = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let mut message = control.message(size_of::<Control>(), &mut data);
        (message.msg_name, message.msg_namelen) = (name.as_mut_ptr().cast(), name.len() as _);
        // SAFETY: the message points to locals and to `bytes`, with their lengths.
        let len = check(unsafe {
            libc::syscall(libc::SYS_recvmsg, self.descriptor(), &raw mut message, flags)
        })?;
        let mut rest = &control.0[..message.msg_controllen];
        while rest.len() >= HEADER {
            // SAFETY: that many bytes are there, and any bytes make a header.
            let header = unsafe { rest.as_ptr().cast::<libc::cmsghdr>().read_unaligned() };
            let end = header.cmsg_len.clamp(HEADER, rest.len());
            on_control((header.cmsg_level, header.cmsg_type), &rest[HEADER..end]);
            rest = rest.get(end.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
        }
        let ip = if self.is_dual_stack {
            field::<16>(&name, 8).into()
        } else {
            field::<4>(&name, 4).into()
        };
        Ok((len, SocketAddr::new(ip, u16::from_be_bytes(field(&name, 2)))))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Control {
    #[inline]
    fn put<T>(&mut self, used: &mut usize, (cmsg_level, cmsg_type): (c_int, c_int), value: T) {
        let cmsg_len = size_of::<libc::cmsghdr>() + size_of::<T>();
        let header = self.0[*used..][..cmsg_len].as_mut_ptr().cast::<libc::cmsghdr>();
        // SAFETY: the slice has room for both.
        unsafe {
            header.write_unaligned(libc::cmsghdr { cmsg_len, cmsg_level, cmsg_type });
            header.add(1).cast::<T>().write_unaligned(value);
        }
        *used += cmsg_len.next_multiple_of(size_of::<usize>());
    }

    #[inline]
    fn message(&mut self, len: usize, data: &mut libc::iovec) -> libc::msghdr {
        // SAFETY: `msghdr` is plain data, for which zeros are valid.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (data, 1);
        (message.msg_control, message.msg_controllen) = (self.0.as_mut_ptr().cast(), len);
        message
    }
}

/// `N` bytes from `offset`, or zeros if they are not all there.
#[inline]
fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

#[inline]
fn check(returned: libc::c_long) -> io::Result<usize> {
    usize::try_from(returned).map_err(|_| io::Error::last_os_error())
}

/// For the options that rustix lacks. What the kernel leaves out is zero.
///
/// # Safety
/// Any bytes must make a valid `T`.
pub(crate) unsafe fn get_option<T>(socket: impl AsFd, level: c_int, name: c_int) -> Option<T> {
    let (mut value, mut len) = (mem::MaybeUninit::<T>::zeroed(), size_of::<T>() as libc::socklen_t);
    let (socket, place) = (socket.as_fd().as_raw_fd(), value.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `len` bytes, and the caller takes any.
    unsafe {
        (libc::getsockopt(socket, level, name, place, &mut len) == 0).then(|| value.assume_init())
    }
}

/// For the options that rustix lacks.
pub(crate) fn set_option<T>(
    socket: impl AsFd,
    level: c_int,
    name: c_int,
    value: T,
) -> io::Result<()> {
    let (socket, len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel only reads, and checks what it reads.
    check(
        unsafe { libc::setsockopt(socket, level, name, ptr::from_ref(&value).cast(), len) }.into(),
    )
    .map(drop)
}
