//! The sending half of the link: a ring to each peer, and which of them are full or unannounced.

use std::convert::Infallible;
use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::memory::{Fault, Memory, Source};
use anyrdma_protocol::roce::{Remote, Transmit};
use anyrdma_protocol::wire::ip::{Envelope, Marking};
use anyrdma_protocol::wire::{ChunksMut, restamp};

use super::attention::Attention;
use super::layout::{Ring, SEATS, Seat};
use super::ring::{BULK, Hole, ICRC, Record, Writer};
use super::{Member, SOURCE_PORT, train};
use crate::capture::Capture;
use crate::link::{Egress, Outline, Packet};
use crate::memory::{HostMemory, SharedMemory, is_made_of_crc_blocks, should_copy_with_crc};

/// A reader that frees nothing for this long is stopped or dead. What is sent to it is then lost.
const STALL_TIMEOUT: Duration = Duration::from_millis(100);
/// A long batch is published in parts of this size, so that its reader works on it meanwhile.
const PUBLISH_EVERY: usize = 32 << 10;

pub(super) struct Writers {
    /// Made on first use, since that takes a page of the memory.
    rings: Box<[Option<Outbound>; SEATS]>,
    record: Box<Record>,
    /// Sets of seats: with records to publish, and with no room.
    unpublished: u64,
    full: u64,
    pub(super) stalled: u64,
    pub(super) no_peer: u64,
}

struct Outbound {
    writer: Writer,
    full_since: Option<Instant>,
    is_stalled: bool,
}

impl Outbound {
    #[cold]
    fn open(memory: &SharedMemory, ring: Ring) -> Option<Self> {
        memory.open(ring.bytes, ring.size).ok()?;
        Some(Self { writer: Writer::resume(memory, ring), full_since: None, is_stalled: false })
    }
}

impl Writers {
    pub(super) fn new() -> Self {
        Self {
            rings: Box::new([const { None }; _]),
            record: Record::new(),
            unpublished: 0,
            full: 0,
            stalled: 0,
            no_peer: 0,
        }
    }

    #[inline(always)]
    pub(super) fn to(&mut self, seat: Seat) -> Option<&mut Writer> {
        self.rings[seat.index()].as_mut().map(|outbound| &mut outbound.writer)
    }

    /// One slow reader holds up no packet to another.
    #[inline]
    pub(super) fn has_room_for(&self, slot: u8) -> bool {
        self.full == 0 || Seat::of_slot(slot).is_none_or(|seat| self.full & seat.bit() == 0)
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        self.unpublished != 0
    }
}

/// The writers, with what they share with the readers.
pub(in crate::link) struct Writing<'a> {
    pub(super) writers: &'a mut Writers,
    pub(super) member: &'a Member,
    pub(super) attention: &'a Attention,
}

impl Writing<'_> {
    /// Sends a finished frame at once. Like any other, it may be lost.
    pub(super) fn pass(&mut self, slot: u8, frame: &[u8]) {
        self.writers.record.frame(frame.len()).copy_from_slice(frame);
        self.push(slot, frame.len());
        Seat::among(self.writers.unpublished).for_each(|seat| self.publish(seat));
    }

    /// Moves the frame that has been built into the ring, or counts why not.
    #[inline(always)]
    fn push(&mut self, slot: u8, len: usize) {
        self.push_by(
            slot,
            len,
            #[inline(always)]
            |writer, memory, record| {
                writer.push(memory, record, len);
                true
            },
        );
    }

    /// Like [`stage`](Egress::stage), but quicker for a long payload.
    #[inline(always)]
    pub(super) fn stage_any(
        &mut self,
        envelope: &Envelope,
        packet: &impl Packet,
        capture: &mut Capture,
    ) -> Result<(), Fault> {
        let len = packet.payload().len();
        // A capture needs whole frames.
        let is_bulk = len >= BULK && should_copy_with_crc(len) && !capture.is_on();
        if is_bulk && self.push_bulk(envelope, packet) {
            return Ok(());
        }
        self.stage(envelope, packet, capture)
    }

    /// Takes a long payload from its memory straight into the ring. Returns whether the packet is
    /// dealt with. If not, the usual way will also find whose fault that was.
    #[inline(never)]
    fn push_bulk(&mut self, envelope: &Envelope, packet: &impl Packet) -> bool {
        let Some(address) = packet.payload().host_address() else { return false };
        let Outline { slot, traffic_class, .. } = packet.outline(envelope);
        let outgoing = packet.outgoing(envelope);
        let frame_len = outgoing.frame_len();
        let marking = Marking { source_port: SOURCE_PORT, traffic_class };
        let read = |offset, part: &mut [u8]| HostMemory.read(address + offset as u64, part);
        self.push_by(slot, frame_len, |writer, memory, record| {
            writer.push_around(
                memory,
                record,
                (frame_len, packet.payload().len()),
                |frame, Hole { range, offset, streams }| {
                    let len = range.len();
                    let carry = |skipped, crc| {
                        memory.write_with_crc(offset, (address + skipped as u64, len), crc, streams)
                    };
                    outgoing.emit_around((frame, range), marking, read, carry).is_ok()
                },
            )
        })
    }

    /// See [`Link::extend`](crate::link::Link::extend). The packets share their outer headers.
    #[inline(never)]
    pub(super) fn extend(
        &mut self,
        envelope: &Envelope,
        packet: &mut impl Packet,
        count: u32,
    ) -> u32 {
        let Outline { slot, traffic_class, frame_len, .. } = packet.outline(envelope);
        let (len, marking) =
            (packet.payload().len(), Marking { source_port: SOURCE_PORT, traffic_class });
        if count == 0 || len < BULK || !is_made_of_crc_blocks(len) {
            return 0;
        }
        let frame = self.writers.record.frame(frame_len);
        let Ok(()) = packet
            .outgoing(envelope)
            .emit_with_crc(frame, marking, |_, crc| Ok::<_, Infallible>(crc));
        for sent in 0..count {
            let Some(address) = packet.payload().host_address() else { return sent };
            let build =
                |memory: &SharedMemory, frame: &mut [u8], Hole { range, offset, streams }| {
                    let crc = restamp(&mut frame[..range.start], packet.header());
                    let icrc = memory.write_with_crc(offset, (address, len), crc, streams);
                    icrc.map(|icrc| frame[range.end..][..ICRC].copy_from_slice(&icrc.to_le_bytes()))
                        .is_ok()
                };
            let is_sent = self.writers.has_room_for(slot)
                && self.push_by(slot, frame_len, |writer, memory, record| {
                    writer.push_around(memory, record, (frame_len, len), |frame, hole| {
                        build(memory, frame, hole)
                    })
                });
            if !is_sent {
                return sent;
            }
            packet.advance();
        }
        count
    }

    /// Takes a train for as long as the ring has room, unless it would be lost.
    #[inline(always)]
    pub(in crate::link) fn send_train<'a>(
        &mut self,
        envelope: &Envelope,
        first: &Transmit<'_>,
        mut writes: impl Iterator<Item = (Remote, Source<'a>)>,
    ) -> u32 {
        let Outline { slot, frame_len: len, .. } = first.outline(envelope);
        let seat = self.member.occupied(slot).filter(|_| len < BULK);
        let Some(seat) = seat else { return 0 };
        let Some(mut train) = train::like(&mut self.writers.record, len, (envelope, first)) else {
            return 0;
        };
        let mut sent = 0;
        while self.writers.to(seat).is_some_and(|writer| writer.has_room()) {
            let count = train::build(&mut self.writers.record, (&mut train, len), &mut writes);
            if count > 0 {
                self.push_by(slot, len, |writer, memory, record| {
                    writer.push_all(memory, record, (len, count));
                    true
                });
            }
            sent += count as u32;
            if count < Record::capacity(len) {
                break;
            }
        }
        sent
    }

    /// Has `push` add a frame of `len` bytes, or counts why not. Returns false if that does.
    #[inline(always)]
    fn push_by(
        &mut self,
        slot: u8,
        len: usize,
        push: impl FnOnce(&mut Writer, &SharedMemory, &mut Record) -> bool,
    ) -> bool {
        let Writers { rings, record, unpublished, full, stalled, no_peer } = self.writers;
        let Member { memory, layout, seat: ours, .. } = self.member;
        let Some(seat) = self.member.occupied(slot) else {
            *no_peer += 1;
            return true;
        };
        let outbound = &mut rings[seat.index()];
        if outbound.is_none() {
            *outbound = Outbound::open(memory, layout.ring(*ours, seat));
        }
        let Some(Outbound { writer, full_since, is_stalled }) = outbound else {
            *stalled += 1;
            return true;
        };
        if writer.has_room() || writer.look_for_room(memory) {
            (*full_since, *is_stalled) = (None, false);
        }
        if writer.fits(len) {
            if !push(writer, memory, record) {
                return false;
            }
            // The first of a batch may be alone, and then need not wait for the sender's bookkeeping.
            if *unpublished & seat.bit() == 0 {
                writer.publish(memory);
            }
            *unpublished |= seat.bit();
        } else {
            *stalled += 1;
        }
        if !(*is_stalled || writer.has_room() || writer.look_for_room(memory)) {
            *full |= seat.bit();
        }
        if writer.unpublished() >= PUBLISH_EVERY {
            self.publish(seat);
        }
        true
    }

    #[inline]
    fn publish(&mut self, seat: Seat) {
        if let Some(writer) = self.writers.to(seat) {
            // Storing the same head again would take its cache line from the reader.
            if writer.unpublished() > 0 {
                writer.publish(&self.member.memory);
            }
            self.attention.call(self.member, seat);
        }
        self.writers.unpublished &= !seat.bit();
    }

    /// Publishes all. Returns whether any ring is still full.
    #[inline]
    pub(super) fn flush(&mut self, now: Instant) -> bool {
        Seat::among(self.writers.unpublished).for_each(|seat| self.publish(seat));
        let Writers { rings, full, .. } = self.writers;
        for seat in Seat::among(*full) {
            let Some(outbound) = &mut rings[seat.index()] else { continue };
            let has_room = outbound.writer.look_for_room(&self.member.memory);
            let since = *outbound.full_since.get_or_insert(now);
            outbound.is_stalled = !has_room && now - since > STALL_TIMEOUT;
            if has_room || outbound.is_stalled {
                *full &= !seat.bit();
            }
        }
        *full != 0
    }
}

impl Egress for Writing<'_> {
    #[inline]
    fn has_room(&self, toward: &Envelope) -> bool {
        self.writers.has_room_for(toward.destination_mac()[5])
    }

    #[inline(always)]
    fn stage(
        &mut self,
        envelope: &Envelope,
        packet: &impl Packet,
        capture: &mut Capture,
    ) -> Result<(), Fault> {
        let Outline { slot, traffic_class, .. } = packet.outline(envelope);
        let outgoing = packet.outgoing(envelope);
        let frame_len = outgoing.frame_len();
        if let Some(writer) = Seat::of_slot(slot).and_then(|seat| self.writers.to(seat)) {
            writer.expect(&self.member.memory, frame_len);
        }
        let frame = self.writers.record.frame(frame_len);
        let marking = Marking { source_port: SOURCE_PORT, traffic_class };
        packet.emit_as(&outgoing, marking, &mut ChunksMut::from(&mut *frame))?;
        capture.record_whole(frame);
        self.push(slot, frame_len);
        Ok(())
    }
}
