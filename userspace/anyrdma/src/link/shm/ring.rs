//! A ring of frames with one writer and one reader, neither of which trusts the other.
//!
//! Each keeps its own position in private, and only announces it. A record shows once the head has
//! moved past it, so a writer that dies halfway leaves nothing behind. Every offset is taken modulo
//! the ring's size, so no value in the memory can lead outside the ring.

use std::ops::Range;

use anyrdma_protocol::wire::{check_icrc_while, crc32};

use super::layout::{Ring, TRAY};
use super::stores::{LONG, Stores, Way, Work};
use super::tray::{self, Emptier, Filler};
use crate::engine::now;
use crate::link::MAX_FRAME;
use crate::memory::{CRC_BLOCK, CRC_COPIES, SharedMemory, should_copy_with_crc};

/// A record starts with its frame's length in one word.
const PREFIX: usize = 8;
/// Each starts a cache line, so that the writer of one does not disturb the reader of another.
const ALIGNMENT: usize = 64;
const MAX_RECORD: usize = record_len(MAX_FRAME);
/// A ring with less free space is full. Messages of connection management still fit then.
pub(super) const HEADROOM: usize = MAX_RECORD + 2048;
/// From this length on, bytes can get their CRC while they are copied.
pub(super) const BULK: usize = 1024;
/// The bytes of the first and the last part of a frame.
pub(super) const ETHERNET: usize = 14;
pub(super) const ICRC: usize = 4;
const _: () = assert!(*CRC_COPIES.start() <= BULK - ALIGNMENT - CRC_BLOCK);
const _: () = assert!(MAX_FRAME <= *CRC_COPIES.end());

/// Where a frame lies in its record. The ICRC of a long one starts a cache line, and so does the
/// payload of a full packet.
#[inline(always)]
const fn frame_start(len: usize) -> usize {
    if len < BULK { PREFIX } else { PREFIX + (PREFIX + len - ICRC).wrapping_neg() % ALIGNMENT }
}

#[inline(always)]
pub(super) const fn record_len(frame_len: usize) -> usize {
    (frame_start(frame_len) + frame_len + ALIGNMENT - 1) & !(ALIGNMENT - 1)
}

/// Room for one record, in private memory.
#[repr(align(64))]
pub(super) struct Record([u8; MAX_RECORD]);

impl Record {
    pub(super) fn new() -> Box<Self> {
        Box::new(Self([0; _]))
    }

    #[inline]
    pub(super) fn frame(&mut self, len: usize) -> &mut [u8] {
        &mut self.0[frame_start(len)..][..len]
    }

    /// How many [`frames`](Self::frames) it has room for.
    #[inline]
    pub(super) fn capacity(len: usize) -> usize {
        MAX_RECORD / record_len(len)
    }

    /// Room for as many short frames as fit, each in a record of its own.
    #[inline]
    pub(super) fn frames(&mut self, len: usize) -> impl Iterator<Item = &mut [u8]> {
        self.0.chunks_exact_mut(record_len(len)).map(move |record| &mut record[PREFIX..][..len])
    }

    /// The first `count` of those records, the length of each, and where its frame starts.
    #[inline]
    pub(super) fn filled(&mut self, len: usize, count: usize) -> (&mut [u8], usize, usize) {
        (&mut self.0[..count * record_len(len)], record_len(len), PREFIX)
    }
}

impl Ring {
    /// Where `position` is, and how many of `len` bytes fit between there and the end.
    #[inline]
    fn locate(&self, position: u64, len: usize) -> (usize, usize) {
        let offset = position as usize & (self.size - 1);
        (self.bytes + offset, len.min(self.size - offset))
    }
}

fn aligned(position: u64) -> u64 {
    position & !(ALIGNMENT as u64 - 1)
}

/// Whole blocks of a frame's payload. That is all of it, if it is made of such.
pub(super) struct Hole {
    /// In the frame.
    pub(super) range: Range<usize>,
    /// In the memory.
    pub(super) offset: usize,
    /// Whether they should go past the caches.
    pub(super) streams: bool,
}

pub(super) struct Writer {
    ring: Ring,
    head: u64,
    published: u64,
    /// As last seen.
    tail: u64,
    tray: Filler,
    stores: Stores,
    has_streamed: bool,
}

impl Writer {
    /// Goes on where the seat's last member stopped.
    pub(super) fn resume(memory: &SharedMemory, ring: Ring) -> Self {
        let word = memory.load(ring.head);
        let (head, tray, stores) = (aligned(word), Filler::resume(word), Stores::default());
        let mut writer =
            Self { ring, head, published: head, tail: head, tray, stores, has_streamed: false };
        writer.look_for_room(memory);
        writer
    }

    /// Whether it is not full, going by the last look.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.head.wrapping_sub(self.tail) <= (self.ring.size - HEADROOM) as u64
    }

    #[inline]
    pub(super) fn fits(&self, frame_len: usize) -> bool {
        self.head.wrapping_sub(self.tail) <= (self.ring.size - record_len(frame_len)) as u64
    }

    #[inline]
    pub(super) fn look_for_room(&mut self, memory: &SharedMemory) -> bool {
        let tail = memory.load(self.ring.tail);
        // Only a damaged tail is out of reach, and its reader will start over at our head.
        let is_plausible = self.head.wrapping_sub(tail) <= self.ring.size as u64;
        self.tail = if is_plausible { tail } else { self.published };
        self.has_room()
    }

    /// If a frame of `len` bytes will go into the tray, its lines can cross while that is being built.
    #[inline(always)]
    pub(super) fn expect(&self, memory: &SharedMemory, len: usize) {
        if self.takes_tray(len) {
            (0..record_len(len))
                .step_by(ALIGNMENT)
                .for_each(|at| memory.claim(self.ring.tray + at));
            memory.claim(self.ring.head);
        }
    }

    #[inline(always)]
    fn takes_tray(&self, frame_len: usize) -> bool {
        record_len(frame_len) <= TRAY && self.tray.is_empty()
    }

    /// Follows each frame that our reader of the opposite ring takes.
    #[inline(always)]
    pub(super) fn hear(&mut self, opposite: &Reader) {
        self.tray.hear(&opposite.tray);
    }

    /// Adds the first `len` bytes of `record`'s frame. They must fit.
    #[inline(always)]
    pub(super) fn push(&mut self, memory: &SharedMemory, record: &mut Record, len: usize) {
        let is_in_tray = self.takes_tray(len);
        let tag = if is_in_tray { self.tray.fill(self.head) } else { 0 };
        record.0[..PREFIX].copy_from_slice(&(len as u64 ^ tag).to_le_bytes());
        let bytes = &record.0[..record_len(len)];
        match self.ring.locate(self.head, bytes.len()) {
            _ if is_in_tray => memory.write(self.ring.tray, bytes),
            (offset, room) if room == bytes.len() && room < LONG => memory.write(offset, bytes),
            _ => self.write_long(memory, bytes),
        }
        self.head = self.head.wrapping_add(bytes.len() as u64);
    }

    /// Adds the first `count` of `record`'s [frames](Record::frames). The ring must not be full.
    #[inline]
    pub(super) fn push_all(
        &mut self,
        memory: &SharedMemory,
        record: &mut Record,
        (len, count): (usize, usize),
    ) {
        let (bytes, stride, prefix) = record.filled(len, count);
        for record in bytes.chunks_exact_mut(stride) {
            record[..prefix].copy_from_slice(&(len as u64).to_le_bytes());
        }
        self.write_long(memory, bytes);
        self.head = self.head.wrapping_add(bytes.len() as u64);
    }

    /// Writes a record that is long, or that the end of the ring cuts in two.
    #[inline(never)]
    fn write_long(&mut self, memory: &SharedMemory, bytes: &[u8]) {
        let (offset, first) = self.ring.locate(self.head, bytes.len());
        let copy_with = |write: fn(&SharedMemory, usize, &[u8])| {
            // A longer piece would take a string copy, which holds up the stores that follow.
            for (nth, piece) in bytes[..first].chunks(LONG).enumerate() {
                write(memory, offset + nth * LONG, piece);
            }
            if first < bytes.len() {
                write(memory, self.ring.bytes, &bytes[first..]);
            }
        };
        let (way, is_timed) = self.stores.choose(bytes.len());
        let started = is_timed.then(now);
        match way {
            Way::Short => copy_with(SharedMemory::write),
            Way::Cached => {
                copy_with(SharedMemory::write);
                self.claim_next(memory, bytes.len());
            }
            Way::Streamed => {
                copy_with(SharedMemory::stream);
                self.has_streamed = true;
            }
        }
        if let Some(started) = started {
            self.stores.note(way, Work::Copy, bytes.len(), now() - started);
        }
    }

    /// Like [`push`](Self::push), for a frame with at least [`BULK`] bytes of payload. `build` writes
    /// it, but for a hole that it fills in the memory itself.
    ///
    /// Returns whether that has worked. It cannot at the end of the ring.
    #[inline(always)]
    pub(super) fn push_around(
        &mut self,
        memory: &SharedMemory,
        record: &mut Record,
        (len, payload_len): (usize, usize),
        build: impl FnOnce(&mut [u8], Hole) -> bool,
    ) -> bool {
        let (offset, room) = self.ring.locate(self.head, record_len(len));
        if room < record_len(len) {
            return false;
        }
        let (way, is_timed) = self.stores.choose(room);
        let (streams, started) = (way == Way::Streamed, is_timed.then(now));
        let (frame, padded) = (frame_start(len), payload_len.next_multiple_of(4));
        let payload = frame + len - ICRC - padded;
        let end = (payload + payload_len) & !(ALIGNMENT - 1);
        let start = end - (end - payload) / CRC_BLOCK * CRC_BLOCK;
        let hole = Hole { range: start - frame..end - frame, offset: offset + start, streams };
        self.has_streamed |= streams;
        if !build(record.frame(len), hole) {
            memory.end_streams();
            return false;
        }
        record.0[..PREFIX].copy_from_slice(&(len as u64).to_le_bytes());
        let write = if streams { SharedMemory::stream } else { SharedMemory::write };
        write(memory, offset, &record.0[..start]);
        write(memory, offset + end, &record.0[end..room]);
        if let Some(started) = started {
            self.stores.note(way, Work::CopyWithCrc, room, now() - started);
        }
        self.head = self.head.wrapping_add(room as u64);
        true
    }

    /// A long record is mostly followed by its like, whose cache lines can come back from the reader
    /// while that is being built.
    fn claim_next(&self, memory: &SharedMemory, len: usize) {
        let room = self.ring.size.saturating_sub(self.head.wrapping_sub(self.tail) as usize);
        for offset in (len..room.min(2 * len)).step_by(ALIGNMENT) {
            memory.claim(self.ring.locate(self.head.wrapping_add(offset as u64), 1).0);
        }
    }

    #[inline]
    pub(super) fn unpublished(&self) -> usize {
        self.head.wrapping_sub(self.published) as usize
    }

    #[inline(always)]
    pub(super) fn publish(&mut self, memory: &SharedMemory) {
        if std::mem::take(&mut self.has_streamed) {
            memory.end_streams();
        }
        memory.store(self.ring.head, self.head | self.tray.flags());
        self.published = self.head;
    }
}

/// The ring held something that no writer of ours leaves. The reader has skipped all of it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Damage;

/// Our copy of a frame.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Frame<'a> {
    pub(super) bytes: &'a [u8],
    /// Whether its ICRC has been checked on the way, and holds.
    pub(super) is_verified: bool,
}

pub(super) struct Reader {
    ring: Ring,
    tail: u64,
    /// As last seen.
    head: u64,
    tray: Emptier,
}

impl Reader {
    /// Skips what was meant for the seat's last member.
    pub(super) fn start(memory: &SharedMemory, ring: Ring) -> Self {
        let word = memory.load(ring.head);
        let head = aligned(word);
        if memory.load(ring.tail) != head {
            memory.store(ring.tail, head);
        }
        Self { ring, tail: head, head, tray: Emptier::start(word) }
    }

    /// Whether anything has been published that we have not taken.
    #[inline]
    pub(super) fn look(&mut self, memory: &SharedMemory) -> bool {
        // A short record then crosses between the cores together with the head, and not after it.
        for offset in (0..TRAY).step_by(ALIGNMENT) {
            memory.prefetch(self.ring.tray + offset);
            memory.prefetch(self.ring.locate(self.tail.wrapping_add(offset as u64), 1).0);
        }
        let word = memory.load(self.ring.head);
        self.head = aligned(word);
        self.tray.see(word);
        if self.head == self.tail {
            self.tray.on_empty();
        }
        self.has_more()
    }

    /// Copies out the next frame that the last look has found.
    #[inline]
    pub(super) fn pop<'a>(
        &mut self,
        memory: &SharedMemory,
        record: &'a mut Record,
    ) -> Result<Option<Frame<'a>>, Damage> {
        let waiting = self.head.wrapping_sub(self.tail);
        if waiting == 0 {
            return Ok(None);
        }
        let start = self.tail;
        let in_tray = self.len_in_tray(memory);
        let len = in_tray.unwrap_or_else(|| load_prefix(memory, self.ring.locate(start, PREFIX).0));
        if waiting > self.ring.size as u64
            || !(1..=MAX_FRAME as u64).contains(&len)
            || record_len(len as usize) as u64 > waiting
        {
            self.tail = self.head;
            self.tray.on_empty();
            return Err(Damage);
        }
        let len = len as usize;
        let (mut offset, mut first) = self.ring.locate(start, record_len(len));
        if in_tray.is_some() {
            (offset, first) = (self.ring.tray, record_len(len));
            self.tray.on_empty();
        }
        self.tail = start.wrapping_add(record_len(len) as u64);
        if len >= BULK && first == record_len(len) && should_copy_with_crc(len) {
            return Ok(Some(read_and_verify(memory, offset, record, len)));
        }
        memory.read(offset, &mut record.0[..first]);
        if first < record_len(len) {
            memory.read(self.ring.bytes, &mut record.0[first..record_len(len)]);
        }
        Ok(Some(Frame { bytes: record.frame(len), is_verified: false }))
    }

    /// Where the next frames are, for as long as each has `len` bytes and lies in one piece. They stay
    /// until they are [skipped](Self::skip).
    #[inline]
    pub(super) fn alike(&self, memory: &SharedMemory, len: usize) -> impl Iterator<Item = usize> {
        let (start, room) = self.plain_stretch();
        let records = (0..room / record_len(len)).map(move |nth| start + nth * record_len(len));
        let alike = records.take_while(move |&at| load_prefix(memory, at) == len as u64);
        alike.map(move |at| at + frame_start(len))
    }

    /// The same for short frames, of which it copies out as many as `record` holds.
    #[inline]
    pub(super) fn peek<'a>(
        &self,
        memory: &SharedMemory,
        record: &'a mut Record,
        len: usize,
    ) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let (start, room) = self.plain_stretch();
        let bytes = &mut record.0[..room.min(MAX_RECORD)];
        memory.read(start, bytes);
        let records = bytes.chunks_exact(record_len(len));
        records.map_while(move |it| Some(&it.strip_prefix(&(len as u64).to_le_bytes())?[..len]))
    }

    /// Whether the last look has found more than has been taken.
    #[inline]
    pub(super) fn has_more(&self) -> bool {
        self.head != self.tail
    }

    /// Where the next records start, and how many of their bytes lie there in one piece.
    #[inline]
    fn plain_stretch(&self) -> (usize, usize) {
        let waiting = self.head.wrapping_sub(self.tail);
        // Where the tray stands in, the ring still has a record from its last lap.
        let is_plain = waiting <= self.ring.size as u64 && !self.tray.is_full();
        self.ring.locate(self.tail, if is_plain { waiting as usize } else { 0 })
    }

    /// Goes past so many of the frames that are [`alike`](Self::alike).
    #[inline]
    pub(super) fn skip(&mut self, count: usize, len: usize) {
        self.tail = self.tail.wrapping_add((count * record_len(len)) as u64);
    }

    /// The next frame's length, if the tray has it.
    #[inline(always)]
    fn len_in_tray(&self, memory: &SharedMemory) -> Option<u64> {
        if !self.tray.is_full() {
            return None;
        }
        let len = load_prefix(memory, self.ring.tray) ^ tray::tag(self.tail);
        (len <= (TRAY - PREFIX) as u64).then_some(len)
    }

    /// Gives the room of all that has been taken back to the writer.
    #[inline]
    pub(super) fn release(&self, memory: &SharedMemory) {
        memory.store(self.ring.tail, self.tail);
    }
}

#[inline(always)]
fn load_prefix(memory: &SharedMemory, offset: usize) -> u64 {
    u64::from_le(memory.load(offset))
}

/// Copies out a long frame, and checks its ICRC on the way if it can.
#[inline(never)]
fn read_and_verify<'a>(
    memory: &SharedMemory,
    offset: usize,
    record: &'a mut Record,
    len: usize,
) -> Frame<'a> {
    let (offset, frame) = (offset + frame_start(len), record.frame(len));
    let start = ETHERNET + (len - ICRC - ETHERNET) % CRC_BLOCK;
    memory.read(offset, &mut frame[..ETHERNET + CRC_BLOCK]);
    let verdict = check_icrc_while(frame, start, |rest, crc| {
        let (blocks, icrc) = rest.split_at_mut(rest.len() - ICRC);
        memory.read(offset + len - ICRC, icrc);
        crc32(memory.read_with_crc(offset + start, blocks, crc), icrc)
    });
    if verdict.is_none() {
        memory.read(offset, frame);
    }
    Frame { bytes: frame, is_verified: verdict == Some(true) }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::net::IpAddr;
    use std::os::fd::AsFd;

    use anyrdma_protocol::wire::ip::{Envelope, Marking};
    use anyrdma_protocol::wire::roce::{Header, Operation, Outgoing, Position, Psn, Qpn, Service};

    use super::*;

    /// With a margin on either side, which nothing may touch.
    const RING: Ring = Ring { head: 4096, tray: 4160, tail: 4352, bytes: 8192, size: 16384 };
    const LEN: usize = 8192 + 16384 + 4096;

    struct Rig {
        memory: SharedMemory,
        writer: Writer,
        reader: Reader,
        random: fastrand::Rng,
        file: std::fs::File,
    }

    impl Rig {
        fn new(seed: u64, position: u64) -> Self {
            let file = tempfile::tempfile().unwrap();
            file.set_len(LEN as u64).unwrap();
            let memory = SharedMemory::map(file.as_fd(), LEN).unwrap();
            memory.store(RING.head, position);
            let (reader, writer) = (Reader::start(&memory, RING), Writer::resume(&memory, RING));
            Self { memory, writer, reader, random: fastrand::Rng::with_seed(seed), file }
        }

        fn push(&mut self) -> Option<Vec<u8>> {
            let longest = if self.random.bool() { 2 * TRAY } else { MAX_FRAME };
            let (mut record, len) = (Record::new(), self.random.usize(1..=longest));
            self.random.fill(record.frame(len));
            self.writer.look_for_room(&self.memory).then(|| {
                self.writer.push(&self.memory, &mut record, len);
                record.frame(len).to_vec()
            })
        }

        fn send(&mut self) -> Option<Vec<u8>> {
            self.push().inspect(|_| self.writer.publish(&self.memory))
        }

        fn receive(&mut self) -> Result<Option<Vec<u8>>, Damage> {
            self.reader.look(&self.memory);
            let mut record = Record::new();
            let frame = self.reader.pop(&self.memory, &mut record);
            // The ring is its own opposite, as that from a member to itself.
            self.writer.hear(&self.reader);
            self.reader.release(&self.memory);
            frame.map(|frame| frame.map(|frame| frame.bytes.to_vec()))
        }
    }

    #[test]
    fn frames_come_out_whole_and_in_order_as_the_ring_and_its_positions_wrap() {
        for streamed in [0, u32::MAX] {
            let (mut rig, mut sent) = (Rig::new(1, aligned(u64::MAX - 100_000)), VecDeque::new());
            rig.writer.stores = Stores::streaming_for(streamed);
            for _ in 0..4000 {
                if rig.random.bool() {
                    sent.extend(rig.send());
                } else {
                    assert_eq!(rig.receive(), Ok(sent.pop_front()));
                }
            }
            assert!(rig.reader.tail < 1 << 32);
        }
    }

    #[test]
    fn short_frames_that_take_turns_go_through_the_trays_and_a_second_one_waits_in_the_ring() {
        const BACK: Ring = Ring { head: 0, tray: 64, tail: 256, bytes: 16384, size: 8192 };
        let Rig { memory, .. } = &Rig::new(6, 0);
        let open = |ring| (Writer::resume(memory, ring), Reader::start(memory, ring), ring);
        let (mut there, mut back) = (open(Ring { size: 8192, ..RING }), open(BACK));
        let mut record = Record::new();
        for round in 1..=20 {
            let (writer, reader, ring) = &mut there;
            for filling in [round, !round] {
                record.frame(TRAY - PREFIX).fill(filling);
                writer.push(memory, &mut record, TRAY - PREFIX);
                writer.publish(memory);
            }
            let expected = if round == 1 { 0 } else { round };
            assert_eq!(memory.load(ring.tray + TRAY - 8), u64::from_ne_bytes([expected; 8]));
            for filling in [round, !round] {
                assert!(reader.look(memory));
                let frame = reader.pop(memory, &mut record).unwrap().unwrap();
                assert_eq!(frame.bytes, [filling; TRAY - PREFIX]);
                back.0.hear(reader);
            }
            std::mem::swap(&mut there, &mut back);
        }
    }

    /// Sends a WRITE through a hole where that works, and returns its frame as built without one.
    fn send_long(rig: &mut Rig, payload: &[u8]) -> Vec<u8> {
        let ip: IpAddr = if rig.random.bool() { [7; 4].into() } else { [7; 16].into() };
        let envelope = Envelope::new(([2; 6], ip), ([4; 6], ip)).unwrap();
        let write = Operation::Write { position: Position::Middle, target: None, immediate: None };
        let header = Header::new(Service::Rc, Qpn::new(7), Psn::new(rig.random.u32(..)), write);
        let outgoing = Outgoing::new(&envelope, &header, payload.len());
        let marking = Marking { source_port: 1, traffic_class: rig.random.u8(..) };
        let read = |offset: usize, part: &mut [u8]| {
            part.copy_from_slice(&payload[offset..][..part.len()]);
            Ok(())
        };
        let (Rig { memory, writer, .. }, mut record, len) =
            (rig, Record::new(), outgoing.frame_len());
        let build = |frame: &mut [u8], Hole { range, offset, streams }| {
            let len = range.len();
            let carry = |skipped: usize, crc| {
                let address = payload[skipped..].as_ptr().expose_provenance() as u64;
                memory.write_with_crc(offset, (address, len), crc, streams)
            };
            outgoing.emit_around((frame, range), marking, read, carry).is_ok()
        };
        writer.look_for_room(memory);
        let is_pushed = should_copy_with_crc(len)
            && writer.push_around(memory, &mut record, (len, payload.len()), build);
        outgoing.emit(&mut record.frame(len).into(), marking, |part| read(0, part)).unwrap();
        if !is_pushed {
            writer.push(memory, &mut record, len);
        }
        writer.publish(memory);
        record.frame(len).to_vec()
    }

    #[test]
    fn a_long_frame_is_the_same_through_a_hole_and_is_verified_only_while_it_is_intact() {
        for streamed in [0, u32::MAX] {
            let (mut rig, mut verified) = (Rig::new(5, 0), 0);
            rig.writer.stores = Stores::streaming_for(streamed);
            for len in BULK..=4096 {
                let payload: Vec<_> = (0..len).map(|_| rig.random.u8(..)).collect();
                let (start, mut frame) = (rig.writer.head, send_long(&mut rig, &payload));
                let is_damaged = rig.random.bool();
                if is_damaged {
                    let place = frame.len() - 1 - rig.random.usize(..len);
                    frame[place] ^= 1 << rig.random.u8(..8);
                    let offset =
                        RING.locate(start + (frame_start(frame.len()) + place) as u64, 1).0;
                    rig.memory.write(offset, &frame[place..][..1]);
                }
                rig.reader.look(&rig.memory);
                let mut record = Record::new();
                let Frame { bytes, is_verified } =
                    rig.reader.pop(&rig.memory, &mut record).unwrap().unwrap();
                assert!(bytes == frame && !(is_verified && is_damaged), "{len} bytes");
                verified += u32::from(is_verified);
                rig.reader.release(&rig.memory);
            }
            assert_eq!(verified > 1000, should_copy_with_crc(4096), "{verified}");
        }
    }

    #[test]
    fn a_writer_that_dies_in_the_middle_leaves_nothing_to_its_reader_or_its_heir() {
        let mut rig = Rig::new(2, 0);
        let whole = rig.send();
        rig.push().unwrap();
        rig.writer = Writer::resume(&rig.memory, RING);
        let heirs = rig.send();
        assert_eq!([(); 3].map(|()| rig.receive()), [Ok(whole), Ok(heirs), Ok(None)]);
    }

    #[test]
    fn scribbles_lead_nowhere_else_and_the_ring_recovers_from_them() {
        let (mut rig, mut damages) = (Rig::new(3, 0), 0);
        for _ in 0..2000 {
            rig.send();
            let near = rig.writer.head.wrapping_add(rig.random.u64(..40_000)).wrapping_sub(20_000);
            let value = rig.random.choice([near, rig.random.clone().u64(..), near % 5000]).unwrap();
            let next = RING.locate(aligned(rig.reader.tail), PREFIX).0;
            rig.memory
                .store(rig.random.choice([RING.head, RING.tray, RING.tail, next]).unwrap(), value);
            let mut drain = |rig: &mut Rig| {
                let outcomes = (0..=RING.size / ALIGNMENT).map(|_| rig.receive());
                damages += outcomes.take_while(|it| *it != Ok(None)).filter(Result::is_err).count();
            };
            drain(&mut rig);
            rig.writer.publish(&rig.memory);
            drain(&mut rig);
            rig.reader.release(&rig.memory);
            let frame = rig.send();
            assert!(frame.is_some() && rig.receive() == Ok(frame));
        }
        assert!(damages > 500, "{damages}");
        let mut all = vec![0; LEN];
        rig.memory.read(0, &mut all);
        [RING.head, RING.tail].into_iter().for_each(|word| all[word..][..8].fill(0));
        all[RING.tray..][..TRAY].fill(0);
        all[RING.bytes..][..RING.size].fill(0);
        assert!(all.iter().all(|&byte| byte == 0));
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_file_that_is_cut_short_is_noticed_and_crashes_nobody() {
        crate::memory::catch_faults();
        for streamed in [0, u32::MAX] {
            let mut rig = Rig::new(4, 0);
            rig.writer.stores = Stores::streaming_for(streamed);
            rig.send();
            rig.file.set_len(0).unwrap();
            send_long(&mut rig, &[1; 4096]);
            assert!(rig.memory.has_faulted());
            rig.send();
            assert_eq!(rig.receive(), Ok(None));
        }
    }
}
