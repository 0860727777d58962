//! The `xdp` link: our XDP program, and an AF_XDP socket on every receive queue.

mod program;
mod receiver;
mod setup;
mod socket;
mod transmitter;

use std::os::fd::RawFd;

use anyrdma_protocol::Instant;
use anyrdma_protocol::delivery::Spread;
use anyrdma_protocol::memory::Fault;
use anyrdma_protocol::wire::ip::{Envelope, Marking};

use super::{Inlet, Link, LinkCounters, LinkKind, Outline, Packet};
use crate::capture::Capture;

use crate::share::name::Mailbox;
use program::Program;
use receiver::Receiver;
use transmitter::Transmitter;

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
    mode: XdpMode,
    program: Program,
    receivers: Vec<Receiver>,
    /// The first queue's. One engine thread has no use for more.
    transmitter: Transmitter,
    /// The first of this process's 256 source ports.
    first_port: u16,
    max_window: u32,
    chunk: u16,
    tag_type: u16,
    /// Last, so that it outlasts what it stands for.
    _claim: Mailbox,
}

impl Link for XdpLink {
    fn kind(&self) -> LinkKind {
        LinkKind::Xdp(self.mode)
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

    /// What one system call takes.
    fn batch(&self) -> usize {
        32
    }

    fn descriptors(&self) -> Vec<RawFd> {
        let sockets = self.receivers.iter().map(Receiver::descriptor);
        sockets.chain(self.program.log_descriptor()).collect()
    }

    fn receive(&mut self, inlet: &mut Inlet<'_>) -> usize {
        self.program.forward_log();
        self.receivers.iter_mut().map(|receiver| receiver.receive(|frame| inlet.frame(frame))).sum()
    }

    fn has_room(&self, _: &Envelope) -> bool {
        self.transmitter.has_room()
    }

    fn stage(
        &mut self,
        envelope: &Envelope,
        packet: Packet<'_>,
        capture: &mut Capture,
    ) -> Result<(), Fault> {
        let Outline { path, traffic_class, frame_len, .. } = packet.outline(envelope);
        let marking = Marking { source_port: self.first_port + u16::from(path.0), traffic_class };
        self.transmitter.stage(frame_len, |frame| {
            packet.emit(envelope, 0, marking, frame)?;
            capture.record(frame.as_chunks());
            Ok(())
        })
    }

    fn flush(&mut self, now: Instant) {
        self.transmitter.flush(now);
    }

    fn has_backlog(&self) -> bool {
        self.transmitter.has_backlog()
    }

    fn count(&self, counters: &mut LinkCounters) {
        self.program.count(counters);
        counters.dropped_ring_full += self.receivers.iter().map(Receiver::dropped).sum::<u64>();
        counters.dropped_link_stalled += self.transmitter.discarded();
    }
}
