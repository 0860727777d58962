//! A ring of the `shm` link, in memory that a third party scribbles on between any two accesses.
//!
//! Left alone, it gives out what went in. Whatever happens, neither end reaches outside the ring,
//! and once the scribbling stops the ring works again.

#![no_main]

#[allow(dead_code)]
#[path = "../../../userspace/anyrdma/src/link/shm/layout.rs"]
mod layout;
#[path = "../../../userspace/anyrdma/src/link/shm/ring.rs"]
mod ring;
#[path = "../../../userspace/anyrdma/src/link/shm/stores.rs"]
mod stores;
#[path = "../../../userspace/anyrdma/src/link/shm/tray.rs"]
mod tray;

use std::collections::VecDeque;

use anyrdma_fuzz::Input;
use layout::{FRONT, Layout, Ring, Seat, TRAY};
use link::MAX_FRAME;
use memory::SharedMemory;
use ring::{BULK, Damage, Hole, Reader, Record, Writer};

const RING: Ring = Ring { head: 0, tray: 64, tail: 256, bytes: 384, size: 1 << 14 };
/// The headers and the ICRC that every frame of ours has beside its payload.
const LEAST_OVERHEAD: usize = 58;

/// The ring's code finds these three modules here, in place of the library's.
mod link {
    pub(crate) const MAX_FRAME: usize = 4096 + 200;
}

mod engine {
    use std::cell::Cell;
    use std::time::Duration;

    thread_local!(static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) });

    /// Every store seems slow, so that a writer soon streams.
    pub(crate) fn now() -> Duration {
        NOW.replace(NOW.get() + Duration::from_micros(10))
    }
}

mod memory {
    use std::cell::RefCell;
    use std::collections::VecDeque;
    use std::ops::RangeInclusive;

    use crate::{RING, TRAY};

    pub(crate) const CRC_BLOCK: usize = 128;
    pub(crate) const CRC_COPIES: RangeInclusive<usize> = 768..=4352;

    pub(crate) fn should_copy_with_crc(_: usize) -> bool {
        true
    }

    pub(crate) struct SharedMemory {
        bytes: RefCell<Vec<u8>>,
        /// What the third party does before each of the next accesses.
        pub(crate) scribbles: RefCell<VecDeque<Option<(usize, u64)>>>,
    }

    impl SharedMemory {
        pub(crate) fn new() -> Self {
            Self { bytes: vec![0; RING.bytes + RING.size].into(), scribbles: RefCell::default() }
        }

        fn access(&self, offset: usize, len: usize, access: impl FnOnce(&mut [u8])) {
            let is_word = len == 8 && [RING.head, RING.tail].contains(&offset);
            assert!(offset >= RING.bytes || is_word || (offset == RING.tray && len <= TRAY));
            let mut bytes = self.bytes.borrow_mut();
            if let Some(Some((word, value))) = self.scribbles.borrow_mut().pop_front() {
                bytes[word..][..8].copy_from_slice(&value.to_le_bytes());
            }
            access(&mut bytes[offset..][..len]);
        }

        pub(crate) fn read(&self, offset: usize, out: &mut [u8]) {
            self.access(offset, out.len(), |bytes| out.copy_from_slice(bytes));
        }

        pub(crate) fn read_with_crc(&self, offset: usize, out: &mut [u8], crc: u32) -> u32 {
            assert!(CRC_COPIES.contains(&out.len()) && out.len().is_multiple_of(CRC_BLOCK));
            self.read(offset, out);
            crc
        }

        pub(crate) fn write(&self, offset: usize, new: &[u8]) {
            self.access(offset, new.len(), |bytes| bytes.copy_from_slice(new));
        }

        pub(crate) fn load(&self, offset: usize) -> u64 {
            assert!(offset.is_multiple_of(8));
            let mut word = [0; 8];
            self.read(offset, &mut word);
            u64::from_le_bytes(word)
        }

        pub(crate) fn store(&self, offset: usize, value: u64) {
            self.write(offset, &value.to_le_bytes());
        }

        pub(crate) fn stream(&self, offset: usize, lines: &[u8]) {
            assert!(!lines.is_empty() && (offset | lines.len()).is_multiple_of(64));
            self.write(offset, lines);
        }

        pub(crate) fn end_streams(&self) {}

        pub(crate) fn prefetch(&self, offset: usize) {
            assert!(offset < RING.bytes + RING.size);
        }

        pub(crate) fn claim(&self, offset: usize) {
            self.prefetch(offset);
        }
    }
}

struct Rig {
    memory: SharedMemory,
    writer: Writer,
    reader: Reader,
    record: Box<Record>,
    /// Each frame's length and filling, unless there has been a scribble.
    expected: Option<VecDeque<(usize, u8)>>,
    unpublished: Vec<(usize, u8)>,
}

/// Some look enough like IPv4 datagrams to have their ICRC checked on the way out.
fn frame(len: usize, filling: u8) -> Vec<u8> {
    let mut frame = vec![filling; len];
    if len >= 40 && filling & 2 == 2 {
        frame[12..14].copy_from_slice(&[8, 0]);
        frame[38..40].copy_from_slice(&(len as u16 - 34).to_be_bytes());
    }
    frame
}

impl Rig {
    fn push(&mut self, len: usize, filling: u8) {
        if !self.writer.has_room() {
            self.writer.look_for_room(&self.memory);
        }
        if self.writer.fits(len) {
            self.writer.expect(&self.memory, len);
            let frame = frame(len, filling);
            self.record.frame(len).copy_from_slice(&frame);
            let build = |place: &mut [u8], Hole { range, offset, streams }| {
                let write = if streams { SharedMemory::stream } else { SharedMemory::write };
                write(&self.memory, offset, &frame[range.clone()]);
                place[range].fill(!filling);
                true
            };
            let room = len.saturating_sub(LEAST_OVERHEAD);
            let is_bulk = room >= BULK && filling & 1 == 1;
            let lens = (len, room.saturating_sub(usize::from(filling / 2)).max(BULK));
            if !(is_bulk && self.writer.push_around(&self.memory, &mut self.record, lens, build)) {
                self.writer.push(&self.memory, &mut self.record, len);
            }
            self.unpublished.push((len, filling));
        }
    }

    /// Adds up to `count` short frames at once, as a train does.
    fn push_all(&mut self, (len, count): (usize, usize), filling: u8) {
        if self.writer.look_for_room(&self.memory) {
            let count = count.min(Record::capacity(len));
            let places = self.record.frames(len).take(count);
            places.for_each(|place| place.copy_from_slice(&frame(len, filling)));
            self.writer.push_all(&self.memory, &mut self.record, (len, count));
            self.unpublished.extend(std::iter::repeat_n((len, filling), count));
        }
    }

    fn publish(&mut self) {
        self.writer.publish(&self.memory);
        assert_eq!(self.writer.unpublished(), 0);
        let frames = std::mem::take(&mut self.unpublished);
        self.expected.iter_mut().for_each(|expected| expected.extend(&frames));
    }

    /// Returns whether it took anything.
    fn receive(&mut self) -> bool {
        self.reader.look(&self.memory);
        let outcome = self.reader.pop(&self.memory, &mut self.record);
        self.writer.hear(&self.reader);
        let outcome = outcome.map(|frame| frame.map(|frame| frame.bytes));
        if let Some(expected) = &mut self.expected {
            let frame = expected.pop_front().map(|(len, filling)| frame(len, filling));
            assert!(outcome == Ok::<_, Damage>(frame.as_deref()));
        }
        self.reader.release(&self.memory);
        outcome != Ok(None)
    }

    /// Takes the frames of `len` bytes that lead the ring, as a run does.
    fn receive_alike(&mut self, len: usize) {
        self.reader.look(&self.memory);
        let offsets: Vec<_> = self.reader.alike(&self.memory, len).collect();
        for &offset in &offsets {
            let bytes = self.record.frame(len);
            self.memory.read(offset, bytes);
            if let Some(expected) = &mut self.expected {
                assert!(expected.pop_front().is_some_and(|it| frame(it.0, it.1) == bytes));
            }
        }
        self.reader.skip(offsets.len(), len);
    }

    /// The same for up to `most` short ones, as a train does.
    fn receive_train(&mut self, (len, most): (usize, usize)) {
        self.reader.look(&self.memory);
        let frames = self.reader.peek(&self.memory, &mut self.record, len).take(most);
        let checked = frames.inspect(|&bytes| {
            if let Some(expected) = &mut self.expected {
                assert!(expected.pop_front().is_some_and(|it| frame(it.0, it.1) == bytes));
            }
        });
        self.reader.skip(checked.count(), len);
    }

    fn drain(&mut self) {
        assert!((0..=RING.size / 64 + 1).any(|_| !self.receive()), "the ring never empties");
    }

    fn scribble(&mut self, input: &mut Input<'_>) {
        let near = self.memory.load(input.pick(&[RING.head, RING.tail]));
        let record = RING.bytes + (near as usize & (RING.size - 64));
        let (word, number) =
            (input.pick(&[RING.head, RING.tray, RING.tail, record]), input.number());
        let value = input.pick(&[number, near.wrapping_add(number), near.wrapping_sub(number)]);
        let later = std::iter::repeat_n(None, input.below(6)).chain([Some((word, value))]);
        self.memory.scribbles.borrow_mut().extend(later);
        self.expected = None;
    }
}

fn check_header(header: u64) {
    let Ok(layout) = Layout::parse(header) else { return };
    assert_eq!((layout.header(), Layout::fitting(layout.len() as u64)), (header, Some(layout)));
    let last = Seat::all().last().unwrap();
    let Ring { tail, bytes, size, .. } = layout.ring(last, last);
    assert!(tail + 8 <= FRONT && bytes + size == layout.len());
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (input, memory) = (&mut Input::new(bytes), SharedMemory::new());
    check_header(Layout::SMALLEST.header() ^ input.number().swap_bytes());
    memory.store(RING.head, input.number() & !63);
    let (reader, writer) = (Reader::start(&memory, RING), Writer::resume(&memory, RING));
    let (record, expected) = (Record::new(), Some(VecDeque::new()));
    let mut rig = Rig { memory, writer, reader, record, expected, unpublished: Vec::new() };
    while !input.is_empty() {
        let train =
            |input: &mut Input<'_>| (input.pick(&[TRAY / 2, 138, BULK - 1]), 1 + input.below(40));
        match input.below(18) {
            0 | 1 => rig.push(1 + input.below(MAX_FRAME), input.any()),
            2 => rig.push(1 + input.below(TRAY), input.any()),
            3 | 4 => rig.push(MAX_FRAME, input.any()),
            5..8 => rig.publish(),
            8..10 => _ = rig.receive(),
            10 => rig.receive_alike(input.pick(&[MAX_FRAME, TRAY / 2])),
            11 => rig.drain(),
            12 => (rig.writer, rig.unpublished) = (Writer::resume(&rig.memory, RING), Vec::new()),
            13 => {
                rig.reader = Reader::start(&rig.memory, RING);
                rig.expected.iter_mut().for_each(VecDeque::clear);
            }
            14 => rig.push_all(train(input), input.any()),
            15 => rig.receive_train(train(input)),
            _ => rig.scribble(input),
        }
    }
    rig.memory.scribbles.take();
    rig.publish();
    rig.drain();
    rig.expected = Some(VecDeque::new());
    assert!(rig.writer.look_for_room(&rig.memory));
    rig.push(MAX_FRAME, 1);
    rig.publish();
    assert!(rig.receive());
});
