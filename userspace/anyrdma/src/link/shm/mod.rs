//! The `shm` link: the same frames, through a ring in shared memory for each pair of endpoints.
//!
//! A *named* memory is a file or a device, and is its members' only link. The *unnamed* one belongs
//! to a network namespace, whose endpoints use it for each other and the network for the rest.

mod attention;
mod bell;
mod file;
mod layout;
mod member;
mod ring;
mod roster;
mod stores;

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::delivery::Spread;
use anyrdma_protocol::memory::Fault;
use anyrdma_protocol::multipath::PathId;
use anyrdma_protocol::wire::ChunksMut;
use anyrdma_protocol::wire::ip::{Envelope, Marking};
use anyrdma_protocol::wire::roce::Mtu;

use super::{Inlet, Link, LinkCounters, LinkKind, MAX_FRAME, Outline, Packet, RECEIVE_BATCH};
use crate::Config;
use crate::capture::Capture;
use crate::memory::SharedMemory;
use attention::{Attention, change_senders};
use layout::{Field, Ring, SEATS, Seat};
use ring::{Reader, Record, Writer};

pub(crate) use file::{stay_out, unnamed, usual_path};
pub(crate) use member::Member;

/// How often a member beats, checks for damage, and stops looking at idle rings.
const TICK: Duration = Duration::from_millis(20);
/// How long a member of the unnamed memory sleeps at most. A writer may die on its way to the bell.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// Without a bell, the time to the next look: a quarter of the silence so far, within these bounds.
const POLL_INTERVAL: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(1));
/// A reader that frees nothing for this long is stopped or dead. What is sent to it is then lost.
const STALL_TIMEOUT: Duration = Duration::from_millis(100);
/// A long batch is published in parts of this size, so that its reader works on it meanwhile.
const PUBLISH_EVERY: usize = 32 << 10;
/// Nothing reads it, but captures show it.
pub(crate) const SOURCE_PORT: u16 = 49152;

/// The MAC address that stands for the endpoint in `slot`, or with 0, for any.
pub(crate) fn mac_of(slot: u8) -> [u8; 6] {
    [2, 0, 0, 0, 0, slot]
}

pub(crate) struct ShmLink {
    pub(crate) member: Member,
    attention: Attention,
    readers: Vec<Reader>,
    /// Made on first use, since that takes a page of the memory.
    writers: Vec<Option<Outbound>>,
    record: Box<Record>,
    /// Sets of seats: with records to publish, with no room, and heard from since the last tick.
    unpublished: u64,
    full: u64,
    heard: u64,
    last_tick: Instant,
    last_look: Instant,
    last_traffic: Instant,
    max_window: u32,
    spread: Spread,
    tag_type: u16,
    damaged: u64,
    stalled: u64,
    no_peer: u64,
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

impl ShmLink {
    pub(crate) fn open(member: Member, config: &Config, mtu: Mtu) -> io::Result<Self> {
        let first = member.layout.ring(Seat::FIRST, member.seat);
        member.memory.open(first.bytes, SEATS * first.size)?;
        let attention = Attention::new(&member, config.shm_poll && member.path().is_some())?;
        let reader = |from| Reader::start(&member.memory, member.layout.ring(from, member.seat));
        let record = ring::record_len(MAX_FRAME - (Mtu::MAX.bytes() - mtu.bytes()) as usize);
        Ok(Self {
            readers: Seat::all().map(reader).collect(),
            writers: (0..SEATS).map(|_| None).collect(),
            record: Record::new(),
            unpublished: 0,
            full: 0,
            heard: 0,
            last_tick: Instant::ZERO,
            last_look: Instant::ZERO,
            last_traffic: Instant::ZERO,
            max_window: ((member.layout.ring_size() - ring::HEADROOM) / record) as u32,
            spread: Spread { chunk: config.chunk.unwrap_or(16), paths: 1 },
            tag_type: config.tag_type,
            damaged: 0,
            stalled: 0,
            no_peer: 0,
            attention,
            member,
        })
    }

    /// The background thread must wake for this at all times.
    pub(crate) fn bell(&self) -> RawFd {
        self.attention.descriptor()
    }

    /// One slow reader holds up no packet to another.
    #[inline]
    pub(super) fn has_room_for(&self, slot: u8) -> bool {
        Seat::of_slot(slot).is_none_or(|seat| self.full & seat.bit() == 0)
    }

    /// Sends a finished frame at once. Like any other, it may be lost.
    pub(crate) fn pass(&mut self, slot: u8, frame: &[u8]) {
        let Some(seat) = self.member.occupied(slot) else { return self.no_peer += 1 };
        self.record.frame(frame.len()).copy_from_slice(frame);
        self.stalled += u64::from(!self.push(seat, frame.len()));
        self.publish(seat);
    }

    /// Moves the frame that has been built into the ring, if it fits.
    #[inline]
    fn push(&mut self, seat: Seat, len: usize) -> bool {
        let Member { memory, layout, seat: ours, .. } = &self.member;
        let outbound = &mut self.writers[seat.index()];
        if outbound.is_none() {
            *outbound = Outbound::open(memory, layout.ring(*ours, seat));
        }
        let Some(Outbound { writer, full_since, is_stalled }) = outbound else { return false };
        if writer.has_room() || writer.look_for_room(memory) {
            (*full_since, *is_stalled) = (None, false);
        }
        let fits = writer.fits(len);
        if fits {
            writer.push(memory, &mut self.record, len);
            // The first of a batch may be alone, and then need not wait for the sender's bookkeeping.
            if self.unpublished & seat.bit() == 0 {
                writer.publish(memory);
            }
            self.unpublished |= seat.bit();
        }
        if !(*is_stalled || writer.has_room() || writer.look_for_room(memory)) {
            self.full |= seat.bit();
        }
        if writer.unpublished() >= PUBLISH_EVERY {
            self.publish(seat);
        }
        fits
    }

    #[inline]
    fn publish(&mut self, seat: Seat) {
        if let Some(Outbound { writer, .. }) = &mut self.writers[seat.index()] {
            writer.publish(&self.member.memory);
            self.attention.call(&self.member, seat);
        }
        self.unpublished &= !seat.bit();
    }

    fn look_for_room(&mut self, now: Instant) {
        for seat in Seat::among(self.full) {
            let Some(outbound) = &mut self.writers[seat.index()] else { continue };
            let has_room = outbound.writer.look_for_room(&self.member.memory);
            let since = *outbound.full_since.get_or_insert(now);
            outbound.is_stalled = !has_room && now - since > STALL_TIMEOUT;
            if has_room || outbound.is_stalled {
                self.full &= !seat.bit();
            }
        }
    }

    #[inline]
    fn senders(&self) -> impl Iterator<Item = Seat> + use<> {
        Seat::among(self.member.memory.load(self.member.seat.at(Field::Senders)))
    }

    /// Delivers a batch from one ring. A part of the ring is enough, so that its writer can go on.
    #[inline]
    fn receive_from(&mut self, seat: Seat, inlet: &mut Inlet<'_>) -> usize {
        let (memory, reader) = (&self.member.memory, &mut self.readers[seat.index()]);
        if !reader.look(memory) {
            return 0;
        }
        let (mut count, mut bytes) = (0, 0);
        while count < RECEIVE_BATCH {
            match reader.pop(memory, &mut self.record) {
                Ok(None) => break,
                Ok(Some(frame)) => {
                    inlet.unchecked(frame);
                    bytes += frame.len();
                    let has_had_enough = bytes >= self.member.layout.ring_size() / 4;
                    count = if has_had_enough { RECEIVE_BATCH } else { count + 1 };
                }
                Err(ring::Damage) => {
                    self.damaged += 1;
                    self.member.beat();
                    if !self.member.is_broken() {
                        self.readers[seat.index()].release(&self.member.memory);
                    }
                    return count;
                }
            }
        }
        reader.release(memory);
        self.heard |= seat.bit();
        count
    }

    #[cold]
    fn tick(&mut self, now: Instant) {
        self.last_tick = now;
        self.member.beat();
        let Self { member, readers, attention, .. } = self;
        if member.is_broken() {
            return;
        }
        attention.check_hearing(member);
        let senders = member.memory.load(member.seat.at(Field::Senders));
        let idle = senders & !std::mem::take(&mut self.heard);
        if idle != 0 {
            change_senders(member, member.seat, |senders| senders & !idle);
            // Their writers may have seen the bits still set.
            for seat in Seat::among(idle).filter(|it| readers[it.index()].look(&member.memory)) {
                change_senders(member, member.seat, |senders| senders | seat.bit());
            }
        }
    }
}

impl Link for ShmLink {
    fn kind(&self) -> LinkKind {
        LinkKind::Shm
    }

    fn as_shm(&mut self) -> Option<&mut ShmLink> {
        Some(self)
    }

    fn max_window(&self) -> u32 {
        self.max_window
    }

    fn spread(&self) -> Spread {
        self.spread
    }

    fn tag_type(&self) -> u16 {
        self.tag_type
    }

    fn source_port(&self, _: PathId) -> u16 {
        SOURCE_PORT
    }

    fn batch(&self) -> usize {
        32
    }

    fn descriptors(&self) -> Vec<RawFd> {
        Vec::new()
    }

    fn receive(&mut self, inlet: &mut Inlet<'_>) -> usize {
        if inlet.now - self.last_tick >= TICK {
            self.tick(inlet.now);
        }
        if self.member.is_broken() {
            return 0;
        }
        if inlet.will_return {
            self.attention.disarm(&self.member);
        }
        let mut count = 0;
        for seat in self.senders() {
            count += if self.member.is_broken() { 0 } else { self.receive_from(seat, inlet) };
        }
        self.last_look = inlet.now;
        if count > 0 {
            self.last_traffic = inlet.now;
        }
        count
    }

    fn before_sleep(&mut self) -> Option<Instant> {
        if self.member.is_broken() {
            return None;
        }
        self.attention.arm(&self.member);
        if self.senders().any(|seat| self.readers[seat.index()].look(&self.member.memory)) {
            Some(Instant::ZERO)
        } else if self.attention.polls() {
            let interval = (self.last_look - self.last_traffic) / 4;
            Some(self.last_look + interval.clamp(POLL_INTERVAL.0, POLL_INTERVAL.1))
        } else {
            Some(self.last_tick + if self.member.path().is_some() { TICK } else { LONGEST_SLEEP })
        }
    }

    fn has_room(&self, toward: &Envelope) -> bool {
        self.has_room_for(toward.destination_mac()[5])
    }

    fn stage(
        &mut self,
        envelope: &Envelope,
        packet: &impl Packet,
        capture: &mut Capture,
    ) -> Result<(), Fault> {
        let Outline { slot, traffic_class, frame_len, .. } = packet.outline(envelope);
        let mut frame = ChunksMut::from(self.record.frame(frame_len));
        packet.emit(
            envelope,
            0,
            Marking { source_port: SOURCE_PORT, traffic_class },
            &mut frame,
        )?;
        capture.record(frame.as_chunks());
        match self.member.occupied(slot) {
            Some(seat) => self.stalled += u64::from(!self.push(seat, frame_len)),
            None => self.no_peer += 1,
        }
        Ok(())
    }

    fn flush(&mut self, now: Instant) -> bool {
        for seat in Seat::among(self.unpublished) {
            self.publish(seat);
            self.last_traffic = now;
        }
        if self.full != 0 {
            self.look_for_room(now);
        }
        self.full != 0
    }

    fn has_backlog(&self) -> bool {
        self.unpublished != 0
    }

    fn count(&self, counters: &mut LinkCounters) {
        counters.shm_damaged += self.damaged;
        counters.dropped_link_stalled += self.stalled;
        counters.dropped_no_peer += self.no_peer;
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        if !self.member.is_broken() {
            self.attention.leave();
        }
    }
}
