//! The `udp` link: the same packets through ordinary UDP sockets, with no privilege.

mod courier;
mod receiver;
mod socket;
mod transmitter;

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::memory::Fault;
use anyrdma_protocol::roce::Transmit;
use anyrdma_protocol::wire::ip::Envelope;
use anyrdma_protocol::wire::roce::Mtu;

use super::{Inlet, Link, LinkCounters, LinkKind};
use crate::capture::Capture;
use transmitter::Transmitter;

pub(crate) use courier::Courier;
pub(crate) use receiver::Receiver;
pub(crate) use socket::{Socket, set_option};

/// A larger window adds only delay, at the speeds that sockets reach.
const MAX_WINDOW_BYTES: u32 = 1 << 20;
/// Beside `xdp`, a socket that has had no traffic for the first time is read once per the second.
const QUIET: (Duration, Duration) = (Duration::from_millis(100), Duration::from_micros(100));

pub(crate) struct UdpLink {
    receiver: Receiver,
    transmitter: Transmitter,
    max_window: u32,
    /// What the socket had dropped for its earlier owners.
    earlier_drops: u64,
    /// Whether another link carries most traffic, whose polls should not pay for a system call.
    is_secondary: bool,
    last_traffic: Instant,
    last_read: Instant,
}

/// What a link needs to know of its endpoint.
pub(crate) struct Setup {
    pub(crate) interface: u32,
    pub(crate) mtu: Mtu,
    pub(crate) buffer: Option<u32>,
    pub(crate) is_secondary: bool,
}

impl UdpLink {
    /// Also returns what connection management needs: a reader of the common socket, and a sender.
    pub(crate) fn open(
        common: Socket,
        own: Socket,
        setup: &Setup,
    ) -> io::Result<(Self, Receiver, Courier)> {
        common.size_receive_buffer(None)?;
        let granted = own.size_receive_buffer(setup.buffer)? as u32;
        // The kernel charges a packet that comes alone a power of two, and its own record of it.
        let charge = (setup.mtu.bytes() + 512).next_power_of_two() + 256;
        let mut receiver = Receiver::new(own);
        receiver.discard_all();
        let link = Self {
            earlier_drops: receiver.socket.drops(),
            receiver,
            transmitter: Transmitter::open(setup.interface)?,
            max_window: (granted / charge).clamp(2, MAX_WINDOW_BYTES / setup.mtu.bytes()),
            is_secondary: setup.is_secondary,
            last_traffic: Instant::ZERO,
            last_read: Instant::ZERO,
        };
        tracing::debug!(
            "the receive buffer has {granted} bytes, for a window of {} packets",
            link.max_window
        );
        Ok((link, Receiver::new(common), Courier::open(setup.interface)?))
    }
}

impl Link for UdpLink {
    fn kind(&self) -> LinkKind {
        LinkKind::Udp
    }

    fn max_window(&self) -> u32 {
        self.max_window
    }

    /// Two full bursts.
    fn batch(&self) -> usize {
        128
    }

    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.receiver.descriptor()]
    }

    fn receive(&mut self, inlet: &mut Inlet<'_>) -> usize {
        let now = inlet.now;
        let is_quiet = now - self.last_traffic > QUIET.0 && now - self.last_read < QUIET.1;
        if self.is_secondary && is_quiet && inlet.will_return {
            return 0;
        }
        self.last_read = now;
        let count = self.receiver.receive(inlet);
        if count > 0 {
            self.last_traffic = now;
        }
        count
    }

    fn has_room(&self) -> bool {
        self.transmitter.has_room()
    }

    fn stage(
        &mut self,
        envelope: &Envelope,
        packet: &Transmit<'_>,
        capture: &mut Capture,
    ) -> Result<(), Fault> {
        self.transmitter.stage(envelope, packet, capture)
    }

    fn flush(&mut self, now: Instant) {
        if self.transmitter.has_backlog() {
            self.last_traffic = now;
            self.transmitter.flush(now);
        }
    }

    fn has_backlog(&self) -> bool {
        self.transmitter.has_backlog()
    }

    fn count(&self, counters: &mut LinkCounters) {
        counters.dropped_socket_full +=
            self.receiver.socket.drops().saturating_sub(self.earlier_drops);
        counters.dropped_link_stalled += self.transmitter.stalled;
        counters.dropped_send_refused += self.transmitter.refused;
    }
}
