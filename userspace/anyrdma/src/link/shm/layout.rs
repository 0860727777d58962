//! Where everything is in the memory. `docs/shared-memory.md` shows the same as a table.
//!
//! Words that different endpoints write are 128 bytes apart, since CPUs fetch cache lines in pairs.

pub(super) const SEATS: usize = 64;
pub(super) const VERSION: u8 = 3;

/// Six bytes of magic, the version, and the binary logarithm of a ring's size.
pub(super) const HEADER: usize = 0;
const MAGIC: [u8; 6] = *b"anyshm";
/// How many endpoints have ever joined.
pub(super) const JOINS: usize = 128;
const PAGE: usize = 4096;
const POSITIONS: usize = 1 << 19;
/// The longest record that a ring's tray holds.
pub(super) const TRAY: usize = 192;
/// All that comes before the rings: one huge page.
pub(super) const FRONT: usize = 2 << 20;

/// One of the places for an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Seat(u8);

/// The fields of a seat's page.
#[derive(Clone, Copy)]
pub(super) enum Field {
    /// Its member's number in the order of joining, or 0 if it is free.
    Token = 0,
    /// Members with the same value see each other's file locks.
    Host = 8,
    /// Changes for as long as the member runs.
    Beat = 128,
    /// A bit for each seat whose ring the member should look at.
    Senders = 256,
    /// 1 if the member wants its bell rung. Whoever rings puts it back to 0.
    Asleep = 264,
    /// 1 once somebody has found that the bell does not reach the member.
    Deaf = 272,
    Addresses = 512,
    Ports = 1024,
}

/// Each has 16 bytes, and zeros mark an unused one.
pub(super) const ADDRESSES: usize = 32;
/// Each is a word, and 0 marks an unused one.
pub(super) const PORTS: usize = 256;

impl Seat {
    pub(super) const FIRST: Self = Self(0);

    pub(super) fn all() -> impl Iterator<Item = Self> {
        Self::among(u64::MAX)
    }

    #[inline]
    pub(super) fn among(mut bits: u64) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let lowest = (bits != 0).then(|| Self(bits.trailing_zeros() as u8));
            bits &= bits.wrapping_sub(1);
            lowest
        })
    }

    #[inline]
    pub(super) fn of_slot(slot: u8) -> Option<Self> {
        Some(Self(slot.wrapping_sub(1))).filter(|seat| seat.index() < SEATS)
    }

    /// The top byte of its member's queue pair numbers.
    pub(super) fn slot(self) -> u8 {
        self.0 + 1
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0.into()
    }

    #[inline]
    pub(super) fn bit(self) -> u64 {
        1 << self.0
    }

    #[inline]
    pub(super) fn at(self, field: Field) -> usize {
        PAGE * (1 + self.index()) + field as usize
    }
}

/// The offsets of the ring from one seat to another.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ring {
    /// The bytes ever written, with the tray's flags.
    pub(super) head: usize,
    pub(super) tray: usize,
    /// The bytes ever read.
    pub(super) tail: usize,
    pub(super) bytes: usize,
    pub(super) size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    ring_log: u8,
}

/// Why a header is not ours.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Foreign {
    Version(u8),
    Garbage,
}

impl Layout {
    pub(super) const SMALLEST: Self = Self { ring_log: 14 };
    /// Larger rings would leave the second-level cache.
    pub(super) const USUAL: Self = Self { ring_log: 18 };
    const LARGEST: Self = Self { ring_log: 20 };

    /// The one with the largest rings that fits into `len` bytes.
    pub(super) fn fitting(len: u64) -> Option<Self> {
        let all = (Self::SMALLEST.ring_log..=Self::LARGEST.ring_log).rev();
        all.map(|ring_log| Self { ring_log }).find(|layout| layout.len() as u64 <= len)
    }

    pub(super) fn parse(header: u64) -> Result<Self, Foreign> {
        let [magic @ .., version, ring_log] = header.to_le_bytes();
        let sizes = Self::SMALLEST.ring_log..=Self::LARGEST.ring_log;
        match version {
            _ if magic != MAGIC => Err(Foreign::Garbage),
            VERSION if sizes.contains(&ring_log) => Ok(Self { ring_log }),
            VERSION => Err(Foreign::Garbage),
            other => Err(Foreign::Version(other)),
        }
    }

    pub(super) fn header(self) -> u64 {
        let [a, b, c, d, e, f] = MAGIC;
        u64::from_le_bytes([a, b, c, d, e, f, VERSION, self.ring_log])
    }

    pub(super) fn len(self) -> usize {
        FRONT + SEATS * SEATS * self.ring_size()
    }

    pub(super) fn ring_size(self) -> usize {
        1 << self.ring_log
    }

    pub(super) fn ring(self, from: Seat, to: Seat) -> Ring {
        let (number, size) = (to.index() * SEATS + from.index(), self.ring_size());
        let head = POSITIONS + number * 384;
        Ring { head, tray: head + 64, tail: head + 64 + TRAY, bytes: FRONT + number * size, size }
    }
}
