//! Sends the messages of connection management, and learns why they do not arrive.
//!
//! On a network they always take a socket. So answering a stranger needs no neighbour lookup, and ICMP errors
//! come back to us.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

use anyrdma_protocol::roce::cm::{Cause, Datagram, Id, Message};
use rustix::io::Errno;

use super::socket::{Headers, Socket};
use crate::capture::Capture;
use crate::host::Interface;
use crate::link::management::{self, HEADERS_LEN, PACKET_LEN};

pub(crate) struct Courier {
    socket: Socket,
    port: u16,
    scope: u32,
}

impl Courier {
    pub(super) fn open(interface: &Interface) -> io::Result<Self> {
        let (socket, port) = Socket::for_sending()?;
        socket.keep_errors()?;
        if interface.owns_addresses {
            socket.allow_any_source()?;
        }
        Ok(Self { socket, port, scope: interface.index })
    }

    /// Sends one datagram, from `socket` or else from our own. It may be lost like any other.
    pub(crate) fn drop_off(
        &self,
        socket: Option<&Socket>,
        bytes: &[u8],
        from: IpAddr,
        to: SocketAddr,
    ) {
        let headers = Headers::between(from, to.ip());
        let send = || socket.unwrap_or(&self.socket).send(bytes, &headers, (to.port(), self.scope));
        let _ = send().or_else(|_| send());
    }

    /// It signals when there is something for [`poll_refusal`](Self::poll_refusal).
    pub(crate) fn descriptor(&self) -> RawFd {
        self.socket.descriptor()
    }

    /// Fails only if sending again would be in vain.
    pub(crate) fn send(&self, datagram: &Datagram, capture: &mut Capture) -> Result<(), Cause> {
        let (source, destination) = datagram.hosts;
        let frame = management::frame(datagram, self.port, capture)?;
        let headers = Headers::between(source, destination);
        let send = || {
            self.socket.send(
                &frame[frame.len() - PACKET_LEN..],
                &headers,
                (anyrdma_protocol::wire::roce::PORT, self.scope),
            )
        };
        // The first failure may be the report of an earlier message's.
        match send().or_else(|_| send()).map_err(|error| Errno::from_io_error(&error)) {
            Err(Some(Errno::PERM)) => Err(Cause::Prohibited),
            Err(Some(Errno::NETUNREACH)) => Err(Cause::NoRoute),
            _ => Ok(()),
        }
    }

    /// A connection whose message has been refused, and its peer. Only a refusal that quotes its ID counts,
    /// which a stranger cannot guess.
    pub(crate) fn poll_refusal(&self) -> Option<(Id, IpAddr, Cause)> {
        loop {
            let mut quote = [0; PACKET_LEN];
            let (peer, errno, code) = self.socket.take_error(&mut quote)?;
            let cause = match (errno, code) {
                (Errno::CONNREFUSED, _) => Cause::PortClosed,
                // These ICMP codes say "administratively prohibited".
                (Errno::ACCESS, _) | (_, 9 | 10 | 13) => Cause::Prohibited,
                (Errno::HOSTUNREACH | Errno::NETUNREACH, _) => Cause::NoRoute,
                _ => continue,
            };
            if let Ok(message) = Message::parse(&quote[HEADERS_LEN..]) {
                return Some((Id(message.from), peer, cause));
            }
        }
    }
}
