//! The `xdp` link: our XDP program, and an AF_XDP socket on every receive queue.

mod batch;
mod greeter;
mod lookout;
mod moderation;
mod program;
mod rail;
mod receiver;
mod rings;
mod setup;
mod shard;
mod socket;
mod transmitter;
mod transmitters;

use std::os::fd::RawFd;

use anyrdma_protocol::Instant;
use anyrdma_protocol::delivery::Spread;
use anyrdma_protocol::memory::Fault;
use anyrdma_protocol::multipath::PathId;
use anyrdma_protocol::wire::ip::Envelope;

use super::{Detours, Egress, Inlet, Link, LinkCounters, LinkKind, Packet};
use crate::capture::Capture;
use crate::host::Interface;
use moderation::Moderation;
use program::Program;
use rail::{Claims, Rail};
use receiver::Receiver;
use shard::Shards;
use transmitter::Transmitter;
use transmitters::Transmitters;

pub(crate) use setup::{SINGLE_BUFFER_MTU, check_capabilities, locked_kib};

/// How frames get between the driver and our rings, from fastest to slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum XdpMode {
    /// The NIC reads and writes our buffers directly.
    ZeroCopy,
    /// The driver runs the program, and the kernel copies each frame once.
    Native,
    /// The network stack runs the program. This works on any interface.
    Generic,
}

impl XdpMode {
    pub(crate) const ALL: [Self; 3] = [Self::ZeroCopy, Self::Native, Self::Generic];

    /// The name by which the `xdp_mode` setting knows it.
    pub fn name(self) -> &'static str {
        match self {
            Self::ZeroCopy => "zero-copy",
            Self::Native => "native",
            Self::Generic => "generic",
        }
    }
}

/// An endpoint's place among those of its host.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub(crate) slot: u8,
    /// Whether it has a share in the UDP port.
    pub(crate) has_socket: bool,
}

pub(crate) struct XdpLink {
    rails: Vec<Rail>,
    transmitters: Transmitters,
    /// After those two, whose sockets they keep open.
    shards: Option<Shards>,
    moderation: Moderation,
    max_window: u32,
    chunk: u16,
    tag_type: u16,
    /// Last, so that they outlast what they stand for.
    _claims: Claims,
}

impl Link for XdpLink {
    fn kind(&self) -> LinkKind {
        LinkKind::Xdp(self.rails[0].mode)
    }

    fn max_window(&self) -> u32 {
        self.max_window
    }

    fn spread(&self) -> Spread {
        Spread { chunk: self.chunk, paths: 256 }
    }

    fn tag_type(&self) -> u16 {
        self.tag_type
    }

    fn source_port(&self, path: PathId) -> u16 {
        self.transmitters.source_port(path)
    }

    fn follow(&mut self, rails: &[Interface], detours: Detours) {
        self.rails.iter_mut().zip(rails).for_each(|(rail, interface)| rail.follow(interface));
        self.transmitters.follow(rails, detours);
    }

    /// What one system call takes.
    fn batch(&self) -> usize {
        32
    }

    fn descriptors(&self) -> Vec<RawFd> {
        let logs = self.rails.iter().filter_map(|rail| rail.program.log_descriptor());
        match &self.shards {
            Some(shards) => logs.chain([shards.descriptor()]).collect(),
            None => logs
                .chain(self.rails.iter().flat_map(|it| &it.receivers).map(|it| it.socket))
                .collect(),
        }
    }

    fn receive(&mut self, inlet: &mut Inlet<'_>) -> usize {
        if inlet.will_return && self.moderation.is_resting(inlet.now) {
            return 0;
        }
        let mut count = 0;
        for rail in &mut self.rails {
            count += rail.receive(inlet, &mut self.transmitters);
        }
        if count > 0 {
            self.moderation.on_departures(std::mem::take(&mut self.transmitters.departures));
            self.moderation.on_arrivals(inlet.now, count);
        }
        count
    }

    fn before_sleep(&mut self) -> Option<Instant> {
        self.shards.as_ref()?.arrivals.lower();
        let mut receivers = self.rails.iter().flat_map(|rail| &rail.receivers);
        receivers.any(Receiver::has_arrivals).then_some(Instant::ZERO)
    }

    fn has_room(&self, toward: &Envelope) -> bool {
        self.transmitters.has_room(toward)
    }

    fn stage(
        &mut self,
        envelope: &Envelope,
        packet: &impl Packet,
        capture: &mut Capture,
    ) -> Result<(), Fault> {
        self.transmitters.stage(envelope, packet, capture)
    }

    fn flush(&mut self, now: Instant) -> bool {
        let is_busy = self.transmitters.flush(now);
        self.rails.iter_mut().flat_map(|rail| &mut rail.receivers).for_each(Receiver::on_departure);
        is_busy
    }

    fn has_backlog(&self) -> bool {
        self.transmitters.has_backlog()
    }

    fn count(&self, counters: &mut LinkCounters) {
        self.rails.iter().for_each(|rail| rail.count(counters));
        counters.dropped_link_stalled += self.transmitters.discarded();
    }
}
