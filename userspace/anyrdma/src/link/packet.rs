//! A packet of either protocol, as a link sees it.

use anyrdma_protocol::memory::Fault;
use anyrdma_protocol::multipath::PathId;
use anyrdma_protocol::wire::ip::{Envelope, Marking};
use anyrdma_protocol::wire::{self, ChunksMut};
use anyrdma_protocol::{roce, ub};

use crate::memory::HostMemory;

#[derive(Clone, Copy)]
pub(crate) enum Packet<'a> {
    Roce(&'a roce::Transmit<'a>),
    Ub(&'a ub::Transmit<'a>),
}

/// What a link needs to know of a packet before it is built.
pub(super) struct Outline {
    pub(super) port: u16,
    /// That of the process that it is for.
    pub(super) slot: u8,
    pub(super) path: PathId,
    pub(super) traffic_class: u8,
    pub(super) frame_len: usize,
}

impl Packet<'_> {
    #[inline]
    pub(super) fn outline(self, envelope: &Envelope) -> Outline {
        match self {
            Self::Roce(&roce::Transmit {
                path, traffic_class, ref header, ref payload, ..
            }) => {
                let frame_len =
                    wire::roce::Outgoing::new(envelope, header, payload.len()).frame_len();
                Outline {
                    port: wire::roce::PORT,
                    slot: header.bth.dest_qp.slot(),
                    path,
                    traffic_class,
                    frame_len,
                }
            }
            Self::Ub(&ub::Transmit {
                path, traffic_class, tag, ref header, ref payload, ..
            }) => {
                let frame_len = wire::ub::Outgoing::new(envelope, header, payload.len())
                    .with_tag(tag)
                    .frame_len();
                Outline {
                    port: wire::ub::PORT,
                    slot: header.slot(),
                    path,
                    traffic_class,
                    frame_len,
                }
            }
        }
    }

    /// Builds the frame, with its payload from this process's memory, and seals it for `ip_id`.
    #[inline]
    pub(super) fn emit(
        self,
        envelope: &Envelope,
        ip_id: u16,
        marking: Marking,
        frame: &mut ChunksMut<'_>,
    ) -> Result<(), Fault> {
        let (Self::Roce(&roce::Transmit { mut payload, .. })
        | Self::Ub(&ub::Transmit { mut payload, .. })) = self;
        let len = payload.len();
        let read = |part: &mut [u8]| payload.read(&HostMemory, part);
        match self {
            Self::Roce(packet) => wire::roce::Outgoing::new(envelope, &packet.header, len)
                .with_ip_id(ip_id)
                .emit(frame, marking, read),
            Self::Ub(packet) => wire::ub::Outgoing::new(envelope, &packet.header, len)
                .with_tag(packet.tag)
                .with_ip_id(ip_id)
                .emit(frame, marking, read),
        }
    }
}
