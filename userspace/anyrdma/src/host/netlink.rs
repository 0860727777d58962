//! Blocking requests to the kernel's routing socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};

/// It stays in the network namespace of the thread that opened it.
pub(crate) struct Netlink {
    socket: Socket,
    sequence: u32,
    /// Whether the loopback interface has been seen up.
    pub(super) has_loopback: bool,
}

impl Netlink {
    pub(crate) fn open() -> crate::Result<Self> {
        let socket = Socket::new(NETLINK_ROUTE)
            .and_then(|socket| socket.connect(&SocketAddr::new(0, 0)).map(|()| socket))
            .map_err(crate::Error::system("open a netlink socket"))?;
        Ok(Self { socket, sequence: 0, has_loopback: false })
    }

    /// Lists all objects of a kind.
    pub(super) fn dump(&mut self, request: Message) -> io::Result<Vec<Message>> {
        self.exchange(request, NLM_F_DUMP)
    }

    /// Asks for one object or one change.
    pub(super) fn request(&mut self, request: Message, flags: u16) -> io::Result<Option<Message>> {
        Ok(self.exchange(request, NLM_F_ACK | flags)?.pop())
    }

    fn exchange(&mut self, request: Message, flags: u16) -> io::Result<Vec<Message>> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut header = NetlinkHeader::default();
        (header.flags, header.sequence_number) = (NLM_F_REQUEST | flags, self.sequence);
        let mut request = NetlinkMessage::new(header, NetlinkPayload::from(request));
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;

        let mut replies = Vec::new();
        loop {
            let (datagram, _) = self.socket.recv_from_full()?;
            let mut rest = &datagram[..];
            while let Some(&length) = rest.first_chunk() {
                let length = (u32::from_ne_bytes(length) as usize).next_multiple_of(4);
                let reply = NetlinkMessage::<Message>::deserialize(rest);
                rest = rest.get(length.max(4)..).unwrap_or_default();
                let (header, payload) = match reply {
                    Ok(reply) => reply.into_parts(),
                    // One exotic interface must not hide all the others.
                    Err(error) => {
                        tracing::debug!("skipping a netlink message: {error}");
                        continue;
                    }
                };
                match payload {
                    _ if header.sequence_number != self.sequence => {}
                    NetlinkPayload::InnerMessage(message) => replies.push(message),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(replies),
                    _ => {}
                }
            }
        }
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
