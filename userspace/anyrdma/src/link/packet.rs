//! A packet of either protocol, as a link sees it.

use std::ops::Range;

use anyrdma_protocol::memory::{Fault, Source};
use anyrdma_protocol::multipath::PathId;
use anyrdma_protocol::wire::ip::{Envelope, Marking};
use anyrdma_protocol::wire::{self, ChunksMut};
use anyrdma_protocol::{roce, ub};

use crate::memory::HostMemory;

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
    fn outline(&self, envelope: &Envelope) -> Outline;

    /// Builds the frame, with its payload from this process's memory, and seals it for `ip_id`.
    fn emit(
        &self,
        envelope: &Envelope,
        ip_id: u16,
        marking: Marking,
        frame: &mut ChunksMut<'_>,
    ) -> Result<(), Fault>;

    fn payload(&self) -> &Source<'_>;

    /// See [`wire::Outgoing::emit_around`].
    fn emit_around(
        &self,
        envelope: &Envelope,
        place: (&mut [u8], Range<usize>),
        marking: Marking,
        read_payload: impl FnMut(usize, &mut [u8]) -> Result<(), Fault>,
        carry: impl FnOnce(usize, u32) -> Result<u32, Fault>,
    ) -> Result<(), Fault>;

    fn as_roce(&self) -> Option<&roce::Transmit<'_>> {
        None
    }
}

impl Packet for roce::Transmit<'_> {
    #[inline(always)]
    fn outline(&self, envelope: &Envelope) -> Outline {
        let Self { path, traffic_class, ref header, ref payload, .. } = *self;
        let frame_len = wire::roce::Outgoing::new(envelope, header, payload.len()).frame_len();
        let slot = header.bth.dest_qp.slot();
        Outline { port: wire::roce::PORT, slot, path, traffic_class, frame_len }
    }

    #[inline(always)]
    fn emit(
        &self,
        envelope: &Envelope,
        ip_id: u16,
        marking: Marking,
        frame: &mut ChunksMut<'_>,
    ) -> Result<(), Fault> {
        let mut payload = self.payload;
        wire::roce::Outgoing::new(envelope, &self.header, payload.len()).with_ip_id(ip_id).emit(
            frame,
            marking,
            |part| payload.read(&HostMemory, part),
        )
    }

    #[inline(always)]
    fn payload(&self) -> &Source<'_> {
        &self.payload
    }

    #[inline(always)]
    fn emit_around(
        &self,
        envelope: &Envelope,
        place: (&mut [u8], Range<usize>),
        marking: Marking,
        read_payload: impl FnMut(usize, &mut [u8]) -> Result<(), Fault>,
        carry: impl FnOnce(usize, u32) -> Result<u32, Fault>,
    ) -> Result<(), Fault> {
        wire::roce::Outgoing::new(envelope, &self.header, self.payload.len()).emit_around(
            place,
            marking,
            read_payload,
            carry,
        )
    }

    #[inline]
    fn as_roce(&self) -> Option<&roce::Transmit<'_>> {
        Some(self)
    }
}

impl Packet for ub::Transmit<'_> {
    #[inline(always)]
    fn outline(&self, envelope: &Envelope) -> Outline {
        let Self { path, traffic_class, tag, ref header, ref payload, .. } = *self;
        let frame_len =
            wire::ub::Outgoing::new(envelope, header, payload.len()).with_tag(tag).frame_len();
        Outline { port: wire::ub::PORT, slot: header.slot(), path, traffic_class, frame_len }
    }

    #[inline(always)]
    fn emit(
        &self,
        envelope: &Envelope,
        ip_id: u16,
        marking: Marking,
        frame: &mut ChunksMut<'_>,
    ) -> Result<(), Fault> {
        let mut payload = self.payload;
        wire::ub::Outgoing::new(envelope, &self.header, payload.len())
            .with_tag(self.tag)
            .with_ip_id(ip_id)
            .emit(frame, marking, |part| payload.read(&HostMemory, part))
    }

    #[inline(always)]
    fn payload(&self) -> &Source<'_> {
        &self.payload
    }

    #[inline(always)]
    fn emit_around(
        &self,
        envelope: &Envelope,
        place: (&mut [u8], Range<usize>),
        marking: Marking,
        read_payload: impl FnMut(usize, &mut [u8]) -> Result<(), Fault>,
        carry: impl FnOnce(usize, u32) -> Result<u32, Fault>,
    ) -> Result<(), Fault> {
        wire::ub::Outgoing::new(envelope, &self.header, self.payload.len())
            .with_tag(self.tag)
            .emit_around(place, marking, read_payload, carry)
    }
}
