//! Sends soundings to one peer, and waits for what comes of them.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyrdma_protocol::wire::sounding::{Purpose, Sounding};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::RecvFlags;

use crate::link::udp::{Headers, Socket, set_option};
use crate::share::name::{self, Name};
use crate::{helper, raw};

/// A query is sent so often before its silence counts.
const TRIES: u32 = 4;

pub(super) struct Sounder {
    socket: Socket,
    /// Where its queries come from.
    pub(super) ours: SocketAddr,
    peer: IpAddr,
    scope: u32,
    nonce: u64,
    /// The least wait for each try. It shrinks once the round trip is known.
    patience: Duration,
}

#[derive(Clone, Copy)]
pub(super) struct Query {
    pub(super) port: u16,
    /// Of the whole IP packet, or 0 for the least.
    pub(super) size: u32,
    pub(super) traffic_class: u8,
}

pub(super) enum Echo {
    Answer(Sounding, Duration),
    Silence,
    /// This host has not let it out.
    Kept(Errno),
    /// An ICMP error has come, with its errno and its code.
    Refused(Errno, u8),
}

impl Sounder {
    pub(super) fn open((source, peer): (IpAddr, IpAddr), scope: u32) -> io::Result<Self> {
        let (socket, port) = Socket::for_sending()?;
        socket.keep_errors()?;
        // An MTU that the kernel has learnt would keep us from measuring it.
        set_option(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
        if peer.is_ipv6() {
            set_option(
                &socket,
                libc::IPPROTO_IPV6,
                libc::IPV6_MTU_DISCOVER,
                libc::IPV6_PMTUDISC_PROBE,
            )?;
        }
        let [high, low] = raw::random().map_err(io::Error::other)?.map(u64::from);
        let (ours, patience) = (SocketAddr::new(source, port), Duration::from_millis(400));
        Ok(Self { socket, ours, peer, scope, nonce: high << 32 | low, patience })
    }

    pub(super) fn ask(&mut self, query: Query) -> Echo {
        self.nonce = self.nonce.wrapping_add(1);
        // Refusals of earlier queries.
        while self.socket.take_error(&mut []).is_some() {}
        for nth in 0..TRIES {
            // The search for the path MTU meets silence often, and one false step barely moves it.
            let wait = if query.size == 0 { self.long_wait(nth) } else { self.patience };
            let start = Instant::now();
            if let Err(error) = self.send(Purpose::Query, query) {
                return self
                    .refusal()
                    .unwrap_or(Echo::Kept(Errno::from_io_error(&error).unwrap_or(Errno::IO)));
            }
            while let Some(left) = wait.checked_sub(start.elapsed()) {
                helper::wait(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(left));
                if let Some(refusal) = self.refusal() {
                    return refusal;
                }
                let mut bytes = [0; Sounding::LEN];
                if let Ok((len, ..)) = self.socket.receive(&mut bytes)
                    && let Some(answer) = Sounding::parse(&bytes[..len])
                    && (answer.purpose, answer.nonce) == (Purpose::Answer, self.nonce)
                {
                    self.patience =
                        self.patience.min((start.elapsed() * 4).max(Duration::from_millis(100)));
                    return Echo::Answer(answer, start.elapsed());
                }
            }
        }
        Echo::Silence
    }

    /// Whether the peer gets through to `port` here, unasked as far as a firewall can tell. An
    /// endpoint must be open on this host, to pass that on.
    pub(super) fn is_knocked_at(&mut self, port: u16) -> io::Result<bool> {
        self.nonce = self.nonce.wrapping_add(1);
        let mailbox = Name::Sounding(self.nonce).claim()?.ok_or(Errno::ADDRINUSE)?;
        Ok((0..TRIES).any(|nth| {
            let _lost_like_any_other =
                self.send(Purpose::QueryAndKnock, Query { port, size: 0, traffic_class: 0 });
            helper::wait(&mut [PollFd::new(&mailbox, PollFlags::IN)], Some(self.long_wait(nth)));
            name::receive(&mailbox, &mut [], RecvFlags::empty()).is_ok()
        }))
    }

    /// Together these outlast a lost ARP request, or a busy host at either end.
    fn long_wait(&self, nth_try: u32) -> Duration {
        self.patience.max(Duration::from_millis(200 << nth_try))
    }

    fn refusal(&self) -> Option<Echo> {
        self.socket.take_error(&mut []).map(|(_, errno, code)| Echo::Refused(errno, code))
    }

    fn send(&self, purpose: Purpose, Query { port, size, traffic_class }: Query) -> io::Result<()> {
        let len = size.saturating_sub(if self.peer.is_ipv4() { 28 } else { 48 }) as usize;
        let bytes = Sounding::query(purpose, self.nonce).to_bytes(len.max(Sounding::MIN_QUERY_LEN));
        let mut headers = Headers::between(self.ours.ip(), self.peer);
        headers.traffic_class = traffic_class;
        self.socket.send(&bytes, &headers, (port, self.scope))
    }
}
