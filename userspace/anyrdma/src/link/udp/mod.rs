//! The `udp` link: the same packets through ordinary UDP sockets, with no privilege.

mod courier;
mod quiet;
mod receiver;
mod socket;
mod transmitter;

use std::io;
use std::os::fd::RawFd;

use anyrdma_protocol::Instant;
use anyrdma_protocol::delivery::Spread;
use anyrdma_protocol::memory::Fault;
use anyrdma_protocol::multipath::PathId;
use anyrdma_protocol::wire::ip::Envelope;
use anyrdma_protocol::wire::roce::{self, Mtu};
use anyrdma_protocol::wire::ub;

use super::{Detours, Inlet, Link, LinkCounters, LinkKind, Packet};
use crate::capture::Capture;
use crate::host::Interface;
use crate::share::Sockets;
use quiet::Quiet;
use transmitter::Transmitter;

pub(crate) use courier::Courier;
pub(crate) use receiver::Receiver;
pub(crate) use socket::{BUFFER, Headers, Socket, get_option, set_option};

/// A larger window adds only delay, at the speeds that sockets reach.
const MAX_WINDOW_BYTES: u32 = 1 << 20;
/// What a datagram has beyond its payload in the middle of a message.
const ROCE_HEADERS: u32 = 12 + 4;
const UB_HEADERS: u32 = ub::OVERHEAD - 40 - 8;

pub(crate) struct UdpLink {
    roce: Inbound,
    /// It is read only once Unified Bus has been started.
    ub: Option<Inbound>,
    transmitter: Transmitter,
    max_window: u32,
    spread: Spread,
    ub_spread: Spread,
    /// Whether another link carries most traffic, whose polls should not pay for a system call.
    is_secondary: bool,
}

/// The socket of one protocol.
struct Inbound {
    receiver: Receiver,
    /// What the socket had dropped for its earlier owners.
    earlier_drops: u64,
    /// Whether we have sent something since the last read, to which an answer may come.
    has_sent: bool,
    quiet: Quiet,
}

impl Inbound {
    fn new(socket: Socket, port: u16, is_secondary: bool) -> Self {
        let mut receiver = Receiver::new(socket, port);
        receiver.discard_all();
        let earlier_drops = receiver.socket.drops();
        Self { receiver, earlier_drops, has_sent: false, quiet: Quiet::new(is_secondary) }
    }

    /// Its rival is `xdp`, a busy `shm` or another socket.
    #[inline]
    fn receive(&mut self, inlet: &mut Inlet<'_>, has_rival: bool) -> usize {
        let Inlet { now, arrivals, .. } = *inlet;
        if std::mem::take(&mut self.has_sent) {
            self.quiet.on_traffic(now, arrivals);
        }
        if has_rival && inlet.will_return && self.quiet.is_resting(now, arrivals) {
            return 0;
        }
        self.quiet.on_read(now);
        inlet.has_called_kernel = true;
        let count = self.receiver.receive(inlet);
        if count > 0 {
            self.quiet.on_traffic(now, arrivals);
        }
        count
    }
}

/// What a link needs to know of its endpoint.
pub(crate) struct Setup<'a> {
    pub(crate) rails: &'a [Interface],
    pub(crate) mtu: Mtu,
    pub(crate) buffer: Option<u32>,
    pub(crate) chunk: Option<u16>,
    pub(crate) source_ports: u16,
    pub(crate) is_secondary: bool,
}

impl UdpLink {
    /// Also returns what connection management needs: readers of the common sockets, and a sender.
    pub(crate) fn open(
        Sockets { common, ub_common, own, ub }: Sockets,
        setup: &Setup<'_>,
    ) -> io::Result<(Self, Vec<Receiver>, Courier)> {
        common.size_receive_buffer(None)?;
        let granted = own.size_receive_buffer(setup.buffer)? as u32;
        // The kernel charges a packet that comes alone a power of two, and its own record of it.
        let charge = (setup.mtu.bytes() + 512).next_power_of_two() + 256;
        ub.iter().try_for_each(|socket| socket.size_receive_buffer(setup.buffer).map(drop))?;
        // A burst has one source port, and packets that leave one by one are ten times slower.
        let spread = |headers| Spread {
            chunk: setup.chunk.unwrap_or(transmitter::full_burst(setup.mtu.bytes() + headers)),
            paths: setup.source_ports,
        };
        let link = Self {
            roce: Inbound::new(own, roce::PORT, setup.is_secondary),
            ub: ub.map(|socket| Inbound::new(socket, ub::PORT, setup.is_secondary)),
            transmitter: Transmitter::open(setup.rails, setup.source_ports)?,
            spread: spread(ROCE_HEADERS),
            ub_spread: spread(UB_HEADERS),
            max_window: (granted / charge).clamp(2, MAX_WINDOW_BYTES / setup.mtu.bytes()),
            is_secondary: setup.is_secondary,
        };
        tracing::debug!(
            "the receive buffer has {granted} bytes, for a window of {} packets",
            link.max_window
        );
        let commons = [(common, roce::PORT)].into_iter().chain(ub_common.zip(Some(ub::PORT)));
        let commons = Vec::from_iter(commons.map(|(socket, port)| Receiver::new(socket, port)));
        if setup.rails[0].owns_addresses {
            commons.iter().try_for_each(|common| common.socket.allow_any_source())?;
        }
        Ok((link, commons, Courier::open(&setup.rails[0])?))
    }

    fn sockets(&self) -> impl Iterator<Item = &Inbound> {
        std::iter::once(&self.roce).chain(&self.ub)
    }
}

impl Link for UdpLink {
    fn kind(&self) -> LinkKind {
        LinkKind::Udp
    }

    fn max_window(&self) -> u32 {
        self.max_window
    }

    fn spread(&self) -> Spread {
        self.spread
    }

    fn ub_spread(&self) -> Spread {
        self.ub_spread
    }

    fn source_port(&self, path: PathId) -> u16 {
        self.transmitter.source_port(path.0.into())
    }

    fn follow(&mut self, _: &[Interface], detours: Detours) {
        self.transmitter.detours = detours;
    }

    /// Two full bursts. Full-sized packets end a batch earlier, where a burst ends.
    fn batch(&self) -> usize {
        128
    }

    fn descriptors(&self) -> Vec<RawFd> {
        self.sockets().map(|inbound| inbound.receiver.descriptor()).collect()
    }

    fn carries_ub(&self) -> bool {
        self.ub.is_some()
    }

    fn receive(&mut self, inlet: &mut Inlet<'_>) -> usize {
        let ub = self.ub.as_mut().filter(|_| inlet.ub.is_some());
        self.roce.receive(inlet, self.is_secondary || inlet.is_shm_busy || ub.is_some())
            + ub.map_or(0, |ub| ub.receive(inlet, true))
    }

    fn has_room(&self, _: &Envelope) -> bool {
        self.transmitter.has_room()
    }

    fn has_room_for_tail(&self, payload_len: u32) -> bool {
        self.transmitter.has_room_for_tail(payload_len)
    }

    fn stage(
        &mut self,
        envelope: &Envelope,
        packet: &impl Packet,
        capture: &mut Capture,
    ) -> Result<(), Fault> {
        match (packet.as_roce(), &mut self.ub) {
            (None, Some(ub)) => ub.has_sent = true,
            _ => self.roce.has_sent = true,
        }
        self.transmitter.stage(envelope, packet, capture)
    }

    fn extend(&mut self, envelope: &Envelope, packet: &mut impl Packet, count: u32) -> u32 {
        let Some(&packet) = packet.as_roce() else { return 0 };
        self.transmitter.extend(envelope, packet, count).unwrap_or(0)
    }

    fn flush(&mut self, now: Instant) -> bool {
        if self.transmitter.has_backlog() {
            self.transmitter.flush(now);
        }
        self.transmitter.has_backlog()
    }

    fn has_backlog(&self) -> bool {
        self.transmitter.has_backlog()
    }

    fn count(&self, counters: &mut LinkCounters) {
        for Inbound { receiver, earlier_drops, .. } in self.sockets() {
            counters.dropped_socket_full += receiver.socket.drops().saturating_sub(*earlier_drops);
        }
        counters.dropped_link_stalled += self.transmitter.stalled;
        counters.dropped_send_refused += self.transmitter.refused;
    }
}
