//! The bytes of operations and reflections. Numbers are little-endian.
//!
//! An operation is one WRITE to the target's staging ring, with its length as the immediate. Both
//! ends work out its place from the lengths before it.
//!
//! | Bytes | Its header |
//! |---|---|
//! | 0-7 | XXH3-64 of the payload, seeded with that of bytes 8-47, seeded with the operation's ordinal |
//! | 8-23 | The ID: session and sequence |
//! | 24-31 | The offset or the record's index |
//! | 32-39 | The schema: tag and version |
//! | 40 | 0 for a question, 1 for a send, 2 for a write, 3 for an update |
//! | 41-47 | Flags, of which unknown ones are ignored. Bit 0: its reflections may wait for others |
//!
//! Reflections go back in SENDs, several to each. They name no operation, since every operation gets
//! one check and then one verdict, in order.

use std::ops::Range;
use std::time::Duration;

use twox_hash::XxHash3_64;

use super::carrier::Message;
use super::limits::{HEADER, REASON};
use super::{Doubt, Effect, OperationId, Outcome, Schema, Stage};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) id: OperationId,
    pub(super) schema: Schema,
    /// `None` only asks for the outcome.
    pub(super) effect: Option<Effect>,
    /// It has queued behind so much that a moment more makes no difference.
    pub(super) is_unhurried: bool,
}

impl Header {
    pub(super) fn emit(&self, ordinal: u64, payload: &[u8]) -> [u8; HEADER] {
        let (kind, place) = match self.effect {
            None => (0, 0),
            Some(Effect::None) => (1, 0),
            Some(Effect::Write(offset)) => (2, offset),
            Some(Effect::Update(index)) => (3, index),
        };
        let kind = kind | u64::from(self.is_unhurried) << 8;
        let (OperationId { session, sequence }, mut bytes) = (self.id, [0; HEADER]);
        let words = [session, sequence, place, self.schema.to_word(), kind].map(u64::to_le_bytes);
        bytes[8..].copy_from_slice(words.as_flattened());
        let digest = digest(ordinal, &bytes[8..], payload);
        bytes[..8].copy_from_slice(&digest.to_le_bytes());
        bytes
    }

    /// `None` unless `staged` is, whole and undamaged, what was posted as the `ordinal`th.
    pub(super) fn parse(ordinal: u64, staged: &[u8]) -> Option<Self> {
        let (header, payload) = staged.split_at_checked(HEADER)?;
        let [claimed, session, sequence, place, schema, kind] = words(header)?;
        let effect = match kind as u8 {
            0 => None,
            1 => Some(Effect::None),
            2 => Some(Effect::Write(place)),
            3 => Some(Effect::Update(place)),
            _ => return None,
        };
        let (id, schema) = (OperationId { session, sequence }, Schema::from_word(schema));
        (claimed == digest(ordinal, &header[8..], payload)).then_some(Self {
            id,
            schema,
            effect,
            is_unhurried: kind >> 8 & 1 == 1,
        })
    }
}

/// The ordinal keeps an earlier operation that is still in the ring from passing for this one.
pub(super) fn digest(ordinal: u64, fields: &[u8], payload: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot_with_seed(ordinal, fields), payload)
}

/// The first `N` words of `bytes`.
pub(super) fn words<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    Some(bytes.as_chunks().0.first_chunk()?.map(u64::from_le_bytes))
}

impl Schema {
    pub(super) fn to_word(self) -> u64 {
        u64::from(self.tag) | u64::from(self.version) << 32
    }

    pub(super) fn from_word(word: u64) -> Self {
        Self { tag: word as u32, version: (word >> 32) as u32 }
    }
}

/// Places operations in the staging memory. Positions never wrap; offsets do.
#[derive(Debug)]
pub(super) struct Ring {
    pub(super) capacity: u64,
    pub(super) end: u64,
}

impl Ring {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity: capacity as u64, end: 0 }
    }

    /// The positions that the next `len` bytes take: on a cache line, and in one piece.
    pub(super) fn next(&self, len: usize) -> Range<u64> {
        let offset = self.end % self.capacity;
        let aligned = offset.next_multiple_of(64);
        let skipped = if aligned + len as u64 <= self.capacity { aligned } else { self.capacity };
        let start = self.end - offset + skipped;
        start..start + len as u64
    }

    pub(super) fn offset(&self, position: u64) -> usize {
        (position % self.capacity) as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Reflection {
    /// Whether the digest matches.
    Checked(bool),
    /// With the time since its check.
    Decided(Outcome, Duration),
}

/// The codes from 3 on. Code 2 is a rejection, whose reason follows after its length.
const VERDICTS: [Outcome; 6] = [
    Outcome::Reached(Stage::Committed),
    Outcome::Corrupt,
    Outcome::NotApplied,
    Outcome::Unknown(Doubt::Undecided),
    Outcome::Unknown(Doubt::Abandoned),
    Outcome::Unknown(Doubt::Forgotten),
];

impl Reflection {
    /// Appends it, and returns whether there was room.
    pub(super) fn emit(&self, message: &mut Message) -> bool {
        let (outcome, time) = match self {
            Self::Checked(is_whole) => return message.try_push(u8::from(*is_whole)).is_ok(),
            Self::Decided(outcome, time) => (outcome, time),
        };
        let mut entry = Message::new();
        entry.push(VERDICTS.iter().position(|known| known == outcome).map_or(2, |at| at as u8 + 3));
        entry.extend((time.as_nanos() as u64).to_le_bytes());
        if let Outcome::Rejected(reason) = outcome {
            let reason = cut(reason);
            entry.extend([reason.len() as u8].into_iter().chain(reason.bytes()));
        }
        message.try_extend_from_slice(&entry).is_ok()
    }

    /// Takes one from the front of `bytes`.
    pub(super) fn parse(bytes: &mut &[u8]) -> Option<Self> {
        let code = *bytes.split_off_first()?;
        if code < 2 {
            return Some(Self::Checked(code == 1));
        }
        let [nanos] = words(bytes.split_off(..8)?)?;
        let outcome = if code == 2 {
            let len = usize::from(*bytes.split_off_first()?);
            Outcome::Rejected(String::from_utf8_lossy(bytes.split_off(..len)?).into_owned())
        } else {
            VERDICTS.get(usize::from(code - 3))?.clone()
        };
        Some(Self::Decided(outcome, Duration::from_nanos(nanos)))
    }
}

pub(super) fn cut(reason: &str) -> &str {
    &reason[..reason.floor_char_boundary(REASON)]
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRITE: Header = Header {
        id: OperationId { session: 1, sequence: 2 },
        schema: Schema { tag: 4, version: 5 },
        effect: Some(Effect::Write(3)),
        is_unhurried: true,
    };

    #[test]
    fn a_header_has_its_layout_and_any_flipped_bit_or_stale_copy_is_caught() {
        let mut staged = [&WRITE.emit(9, b"payload")[..], b"payload"].concat();
        assert_eq!(words(&staged[8..]), Some([1, 2, 3, 5 << 32 | 4, 0x102]));
        assert_eq!(Header::parse(9, &staged), Some(WRITE));
        assert_eq!(Header::parse(10, &staged), None);
        assert!((0..staged.len()).all(|len| Header::parse(9, &staged[..len]).is_none()));
        for bit in 0..8 * staged.len() {
            staged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Header::parse(9, &staged), None, "bit {bit}");
            staged[bit / 8] ^= 1 << (bit % 8);
        }
    }

    #[test]
    fn reflections_have_their_codes_and_a_long_reason_is_cut_between_characters() {
        let decided = |outcome| Reflection::Decided(outcome, Duration::from_nanos(7));
        let all = [
            Reflection::Checked(true),
            decided(Outcome::Reached(Stage::Committed)),
            decided(Outcome::Rejected("no".to_owned())),
        ];
        let mut message = Message::new();
        assert!(all.iter().all(|reflection| reflection.emit(&mut message)));
        assert_eq!(message[..], *b"\x01\x03\x07\0\0\0\0\0\0\0\x02\x07\0\0\0\0\0\0\0\x02no");
        let mut rest = &message[..];
        assert!(std::iter::from_fn(|| Reflection::parse(&mut rest)).eq(all));

        let long = decided(Outcome::Rejected(format!("a{}", "é".repeat(200))));
        assert!(!long.emit(&mut message));
        message.clear();
        assert!(long.emit(&mut message));
        let expected = decided(Outcome::Rejected(format!("a{}", "é".repeat(119))));
        assert_eq!(Reflection::parse(&mut &message[..]), Some(expected));
        assert!((0..message.len()).all(|len| Reflection::parse(&mut &message[..len]).is_none()));
    }

    #[test]
    fn the_ring_never_splits_an_operation() {
        let mut ring = Ring::new(1000);
        let places = [100, 800, 72, 1000, 48].map(|len| {
            let place = ring.next(len);
            ring.end = place.end;
            place.start
        });
        assert_eq!(places, [0, 128, 1000, 2000, 3000]);
    }
}
