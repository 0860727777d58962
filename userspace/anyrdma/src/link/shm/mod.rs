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
mod run;
mod stores;
mod train;
mod tray;
mod writers;

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::delivery::Spread;
use anyrdma_protocol::memory::Fault;
use anyrdma_protocol::multipath::PathId;
use anyrdma_protocol::wire::ip::Envelope;
use anyrdma_protocol::wire::roce::Mtu;

use super::{Inlet, Link, LinkCounters, LinkKind, MAX_FRAME, Packet, RECEIVE_BATCH};
use crate::Config;
use crate::capture::Capture;
use attention::{Attention, change_senders};
use layout::{Field, SEATS, Seat};
use ring::{Frame, Reader, Record};
use writers::{Writers, Writing};

pub(crate) use file::{stay_out, unnamed, usual_path};
pub(crate) use member::Member;

/// How often a member beats, checks for damage, and stops looking at idle rings.
const TICK: Duration = Duration::from_millis(20);
/// How long a member of the unnamed memory sleeps at most. A writer may die on its way to the bell.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// Without a bell, the time to the next look: a quarter of the silence so far, within these bounds.
const POLL_INTERVAL: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(1));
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
    /// For the frame that is being delivered.
    record: Box<Record>,
    writers: Writers,
    /// The seats that we have heard from since the last tick.
    heard: u64,
    last_tick: Instant,
    last_look: Instant,
    last_traffic: Instant,
    max_window: u32,
    spread: Spread,
    tag_type: u16,
    damaged: u64,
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
            writers: Writers::new(),
            record: Record::new(),
            heard: 0,
            last_tick: Instant::ZERO,
            last_look: Instant::ZERO,
            last_traffic: Instant::ZERO,
            max_window: ((member.layout.ring_size() - ring::HEADROOM) / record) as u32,
            spread: Spread { chunk: config.chunk.unwrap_or(64), paths: 1 },
            tag_type: config.tag_type,
            damaged: 0,
            attention,
            member,
        })
    }

    /// The background thread must wake for this at all times.
    pub(crate) fn bell(&self) -> RawFd {
        self.attention.descriptor()
    }

    #[inline]
    pub(super) fn has_room_for(&self, slot: u8) -> bool {
        self.writers.has_room_for(slot)
    }

    /// Sends a finished frame at once. Like any other, it may be lost.
    pub(crate) fn pass(&mut self, slot: u8, frame: &[u8]) {
        self.writing().pass(slot, frame);
    }

    #[inline]
    pub(super) fn writing(&mut self) -> Writing<'_> {
        Writing { writers: &mut self.writers, member: &self.member, attention: &self.attention }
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
        let (member, attention) = (&self.member, &self.attention);
        let writing = &mut Writing { writers: &mut self.writers, member, attention };
        let (mut count, mut budget) = (0, member.layout.ring_size() / 4);
        while count < RECEIVE_BATCH {
            match reader.pop(memory, &mut self.record) {
                Ok(None) => break,
                Ok(Some(Frame { bytes: frame, is_verified })) => {
                    if let Some(writer) = writing.writers.to(seat) {
                        writer.hear(reader);
                    }
                    inlet.unsorted(frame, is_verified, writing);
                    let len = frame.len();
                    budget = budget.saturating_sub(len);
                    let may_lead_train = len < ring::BULK && reader.has_more();
                    let ring = (memory, &mut *reader, &mut *self.record);
                    if is_verified {
                        budget = budget.saturating_sub(run::follow(ring, len, budget, inlet));
                    } else if may_lead_train {
                        let taken = train::follow(ring, len, inlet);
                        (count, budget) = (count + taken, budget.saturating_sub(taken * len));
                    }
                    count = if budget == 0 { RECEIVE_BATCH } else { count + 1 };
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
        64
    }

    fn descriptors(&self) -> Vec<RawFd> {
        Vec::new()
    }

    fn receive(&mut self, inlet: &mut Inlet<'_>) -> usize {
        if inlet.now >= self.last_tick + TICK {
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

    #[inline(always)]
    fn stage(
        &mut self,
        envelope: &Envelope,
        packet: &impl Packet,
        capture: &mut Capture,
    ) -> Result<(), Fault> {
        self.writing().stage_any(envelope, packet, capture)
    }

    #[inline]
    fn extend(&mut self, envelope: &Envelope, packet: &mut impl Packet, count: u32) -> u32 {
        self.writing().extend(envelope, packet, count)
    }

    fn flush(&mut self, now: Instant) -> bool {
        if self.writers.has_backlog() {
            self.last_traffic = now;
        }
        self.writing().flush(now)
    }

    fn has_backlog(&self) -> bool {
        self.writers.has_backlog()
    }

    fn count(&self, counters: &mut LinkCounters) {
        counters.shm_damaged += self.damaged;
        counters.dropped_link_stalled += self.writers.stalled;
        counters.dropped_no_peer += self.writers.no_peer;
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        if !self.member.is_broken() {
            self.attention.leave();
        }
    }
}
