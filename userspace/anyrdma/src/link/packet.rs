//! A packet of either protocol, as a link sees it.

use anyrdma_protocol::memory::{Fault, Source};
use anyrdma_protocol::multipath::PathId;
use anyrdma_protocol::wire::ip::{Envelope, Marking};
use anyrdma_protocol::wire::{self, ChunksMut, Outgoing, Sealed};
use anyrdma_protocol::{roce, ub};

use crate::memory::{HostMemory, is_made_of_crc_blocks};

/// What a link needs to know of a packet before it is built.
pub(crate) struct Outline {
    pub(super) port: u16,
    /// That of the process that it is for.
    pub(super) slot: u8,
    pub(super) path: PathId,
    pub(super) traffic_class: u8,
    pub(super) frame_len: usize,
}

/// Links are generic over it, so that each protocol gets straight-line code.
pub(crate) trait Packet {
    type Header: Sealed;

    fn outline(&self, envelope: &Envelope) -> Outline;

    fn outgoing<'a>(&'a self, envelope: &'a Envelope) -> Outgoing<'a, Self::Header>;

    fn header(&self) -> &Self::Header;

    fn payload(&self) -> Source<'_>;

    /// Becomes the next packet of its run.
    fn advance(&mut self);

    /// Builds the frame, with its payload from this process's memory, and seals it for `ip_id`.
    #[inline(always)]
    fn emit(
        &self,
        envelope: &Envelope,
        ip_id: u16,
        marking: Marking,
        frame: &mut ChunksMut<'_>,
    ) -> Result<(), Fault> {
        self.emit_as(&self.outgoing(envelope).with_ip_id(ip_id), marking, frame)
    }

    /// The same for a caller that has laid it out already.
    #[inline(always)]
    fn emit_as(
        &self,
        outgoing: &Outgoing<'_, Self::Header>,
        marking: Marking,
        frame: &mut ChunksMut<'_>,
    ) -> Result<(), Fault> {
        let mut payload = self.payload();
        if is_made_of_crc_blocks(payload.len()) && frame.head().len() >= outgoing.frame_len() {
            return emit_full(outgoing, payload, marking, frame.head());
        }
        outgoing.emit(
            frame,
            marking,
            #[inline(always)]
            |part| payload.read(&HostMemory, part),
        )
    }

    fn as_roce(&self) -> Option<&roce::Transmit<'_>> {
        None
    }
}

/// Takes the CRC within the copy.
#[inline(never)]
fn emit_full(
    outgoing: &Outgoing<'_, impl Sealed>,
    payload: Source<'_>,
    marking: Marking,
    frame: &mut [u8],
) -> Result<(), Fault> {
    outgoing.emit_with_crc(frame, marking, |part, crc| HostMemory.read_with_crc(payload, part, crc))
}

impl Packet for roce::Transmit<'_> {
    type Header = wire::roce::Header;

    #[inline(always)]
    fn outline(&self, envelope: &Envelope) -> Outline {
        let Self { path, traffic_class, ref header, .. } = *self;
        let (slot, frame_len) = (header.bth.dest_qp.slot(), self.outgoing(envelope).frame_len());
        Outline { port: wire::roce::PORT, slot, path, traffic_class, frame_len }
    }

    #[inline(always)]
    fn outgoing<'a>(&'a self, envelope: &'a Envelope) -> Outgoing<'a, Self::Header> {
        Outgoing::new(envelope, &self.header, self.payload.len())
    }

    #[inline(always)]
    fn header(&self) -> &Self::Header {
        &self.header
    }

    #[inline(always)]
    fn payload(&self) -> Source<'_> {
        self.payload
    }

    #[inline(always)]
    fn advance(&mut self) {
        Self::advance(self);
    }

    #[inline]
    fn as_roce(&self) -> Option<&roce::Transmit<'_>> {
        Some(self)
    }
}

impl Packet for ub::Transmit<'_> {
    type Header = wire::ub::Header;

    #[inline(always)]
    fn outline(&self, envelope: &Envelope) -> Outline {
        let Self { path, traffic_class, ref header, .. } = *self;
        let frame_len = self.outgoing(envelope).frame_len();
        Outline { port: wire::ub::PORT, slot: header.slot(), path, traffic_class, frame_len }
    }

    #[inline(always)]
    fn outgoing<'a>(&'a self, envelope: &'a Envelope) -> Outgoing<'a, Self::Header> {
        Outgoing::new(envelope, &self.header, self.payload.len()).with_tag(self.tag)
    }

    #[inline(always)]
    fn header(&self) -> &Self::Header {
        &self.header
    }

    #[inline(always)]
    fn payload(&self) -> Source<'_> {
        self.payload
    }

    #[inline(always)]
    fn advance(&mut self) {
        Self::advance(self);
    }
}
