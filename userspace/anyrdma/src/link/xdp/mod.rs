//! The `xdp` link: our XDP program, and an AF_XDP socket on every receive queue.

mod batch;
mod moderation;
mod program;
mod rail;
mod receiver;
mod responder;
mod rings;
mod setup;
mod shard;
mod socket;
mod transmitter;

use std::os::fd::RawFd;

use anyrdma_protocol::Instant;
use anyrdma_protocol::delivery::Spread;
use anyrdma_protocol::memory::Fault;
use anyrdma_protocol::multipath::PathId;
use anyrdma_protocol::wire::ip::{Envelope, Marking};

use super::{Detours, Inlet, Link, LinkCounters, LinkKind, Outline, Packet};
use crate::capture::Capture;
use crate::host::Interface;
use moderation::Moderation;
use program::Program;
use rail::{Claims, Rail};
use receiver::Receiver;
use shard::Shards;
use transmitter::Transmitter;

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
    /// After the rails, whose sockets they keep open.
    shards: Option<Shards>,
    detours: Detours,
    moderation: Moderation,
    /// The first of this process's 256 source ports.
    first_port: u16,
    max_window: u32,
    chunk: u16,
    tag_type: u16,
    /// Last, so that they outlast what they stand for.
    _claims: Claims,
}

impl XdpLink {
    #[inline]
    fn transmitters(&self) -> impl Iterator<Item = &Transmitter> {
        self.rails.iter().flat_map(|rail| &rail.transmitters)
    }

    /// The transmitter for a path, and an envelope to take the place of its own.
    #[inline(never)]
    fn way_out(
        &mut self,
        envelope: &Envelope,
        path: usize,
    ) -> (&mut Transmitter, Option<Envelope>) {
        let hop = self.detours.hop(envelope.addresses().1, path);
        // An answer to a stranger goes back by the rail that it came on.
        let by_mac = || self.rails.iter().position(|rail| rail.mac == envelope.macs()[0]);
        let (rail, turn) = (hop.map(|hop| hop.rail).or_else(by_mac), path / self.rails.len());
        let transmitters = &mut self.rails[rail.unwrap_or(0)].transmitters;
        let nth = turn % transmitters.len();
        (&mut transmitters[nth], hop.map(|hop| envelope.with_macs(hop.macs)))
    }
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
        self.first_port + u16::from(path.0)
    }

    fn follow(&mut self, rails: &[Interface], detours: Detours) {
        self.rails.iter_mut().zip(rails).for_each(|(rail, interface)| rail.follow(interface));
        self.detours = detours;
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
        let count = self.rails.iter_mut().map(|rail| rail.receive(inlet)).sum();
        if count > 0 {
            self.moderation.on_arrivals(inlet.now, count);
        }
        count
    }

    fn before_sleep(&mut self) -> Option<Instant> {
        self.shards.as_ref()?.arrivals.lower();
        let mut receivers = self.rails.iter().flat_map(|rail| &rail.receivers);
        receivers.any(Receiver::has_arrivals).then_some(Instant::ZERO)
    }

    /// A packet's path is chosen only after this.
    fn has_room(&self, _: &Envelope) -> bool {
        match &self.rails[..] {
            [only] if let [transmitter] = &only.transmitters[..] => transmitter.has_room(),
            _ => self.transmitters().all(Transmitter::has_room),
        }
    }

    fn stage(
        &mut self,
        envelope: &Envelope,
        packet: &impl Packet,
        capture: &mut Capture,
    ) -> Result<(), Fault> {
        let Outline { path, traffic_class, frame_len, .. } = packet.outline(envelope);
        let marking = Marking { source_port: self.source_port(path), traffic_class };
        self.moderation.on_departure();
        let detour;
        let (transmitter, envelope) = match &mut self.rails[..] {
            [only] if only.transmitters.len() == 1 && self.detours.0.is_empty() => {
                (&mut only.transmitters[0], envelope)
            }
            _ => {
                let transmitter;
                (transmitter, detour) = self.way_out(envelope, path.0.into());
                (transmitter, detour.as_ref().unwrap_or(envelope))
            }
        };
        transmitter.stage(
            frame_len,
            #[inline(always)]
            |frame| {
                packet.emit(envelope, 0, marking, frame)?;
                capture.record(frame.as_chunks());
                Ok(())
            },
        )
    }

    fn flush(&mut self, now: Instant) -> bool {
        self.rails.iter_mut().fold(false, |is_busy, rail| rail.flush(now) | is_busy)
    }

    fn has_backlog(&self) -> bool {
        self.transmitters().any(Transmitter::has_backlog)
    }

    fn count(&self, counters: &mut LinkCounters) {
        self.rails.iter().for_each(|rail| rail.count(counters));
    }
}
