//! What two anyrdma ends say to each other beyond the standard, in either protocol.
//!
//! A message is the payload of a packet with a vendor's opcode, which other peers drop. On Unified
//! Bus a report follows the headers of the acknowledgement that it adds to. Each starts with a word
//! of `kind:8 stream:1 more:23`. Readers ignore bytes after those that they know.

use std::time::Duration;

use super::Malformed;
use super::fields::{Reader, Writer, flag, get, put};
use super::roce::Psn;
use crate::congestion::Feedback;

const MAGIC: [u8; 4] = *b"anyR";

/// The packets that a message is about. Unified Bus has only the first kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// A requester's.
    Requests,
    /// The answers to READs and atomics, which use the requester's PSNs.
    Responses,
}

/// One message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// Offers the extension to a RoCE peer.
    Hello(Hello),
    /// Says what has arrived.
    Report(Stream, Report<'a>),
    /// Asks for a report, which will repeat this number.
    Probe(Stream, u8),
    /// From a congestion algorithm's sender half.
    ToReceiver(Stream, Feedback),
    /// From its receiver half.
    ToSender(Stream, Feedback),
}

/// How an end sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// Whether its packets may overtake each other.
    pub sprays: bool,
    name: [u8; 32],
}

impl Offer {
    /// `receiver` is the congestion algorithm, if that has a receiver half. It is cut at 32 bytes.
    pub fn new(receiver: Option<&str>, sprays: bool) -> Self {
        let mut name = [0; _];
        name.iter_mut().zip(receiver.unwrap_or_default().bytes()).for_each(|(to, from)| *to = from);
        Self { sprays, name }
    }

    /// The algorithm whose receiver half the other end must run.
    pub fn receiver(&self) -> Option<&str> {
        let name = self.name.split(|&byte| byte == 0).next().filter(|name| !name.is_empty())?;
        Some(str::from_utf8(name).unwrap_or("?"))
    }

    pub(super) fn parse(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self { sprays: flag(reader.u32()?, 0), name: reader.bytes()? })
    }

    pub(super) fn emit(&self, out: &mut impl Writer) {
        out.u32(self.sprays.into());
        out.bytes(&self.name);
    }
}

/// One step of a RoCE connection's agreement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The sender's queue pair.
    pub source: u32,
    /// How far beyond its first missing packet it keeps early ones.
    pub span: u16,
    /// How it sends.
    pub offer: Offer,
    /// Whether it takes the recipient's offer, once it has heard that.
    pub accepts: Option<bool>,
    /// Whether it still waits to hear the same of its own.
    pub is_asking: bool,
}

/// What happened to one packet on its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Mishap {
    /// It has arrived with an ECN mark.
    Marked = 1,
    /// Only its headers have arrived.
    Trimmed = 2,
}

/// A receiver's account of one stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report<'a> {
    /// The first packet that is missing.
    pub expected: Psn,
    /// The packet that came last, if one has since the last report, and how long ago that was.
    pub newest: Option<(Psn, Duration)>,
    /// How far from the expected packet on it now has room, or 0 if that is as far as was agreed.
    pub room: u16,
    /// The marked packets so far. It wraps.
    pub marks: u16,
    /// The packets so far that had come before. It wraps.
    pub duplicates: u8,
    /// The number of the latest probe.
    pub probe: u8,
    /// A [`note`](Self::note) for each mishap since the last report, as far as there is room.
    pub notes: &'a [[u8; 4]],
    /// What the congestion algorithm's receiver half adds.
    pub feedback: Feedback,
    /// Bit `i % 8` of byte `i / 8` is set if the packet `i` after the expected one has come.
    pub bitmap: &'a [u8],
}

impl<'a> Report<'a> {
    /// The most notes in one report.
    pub const MAX_NOTES: usize = 20;
    /// The most packets that its bitmap covers.
    pub const MAX_SPAN: usize = 4096;

    /// The most packets that the bitmap can cover in a packet of `mtu` bytes.
    pub fn span(mtu: u32) -> u32 {
        (8 * mtu.saturating_sub(128)).min(Self::MAX_SPAN as u32)
    }

    /// An entry of [`notes`](Self::notes).
    pub fn note(psn: Psn, mishap: Mishap) -> [u8; 4] {
        (put(mishap as u8, 24, 8) | psn.get()).to_be_bytes()
    }

    /// The packets that have had this mishap.
    #[inline]
    pub fn noted(&self, mishap: Mishap) -> impl Iterator<Item = Psn> + use<'a> {
        let notes = self.notes.iter().filter(move |note| note[0] == mishap as u8);
        notes.map(|&note| Psn::new(u32::from_be_bytes(note)))
    }

    /// How far each early packet lies after the expected one, in rising order.
    #[inline]
    pub fn early(&self) -> impl Iterator<Item = u64> + use<'a> {
        let bytes = (0..).step_by(8).zip(self.bitmap).filter(|(_, byte)| **byte != 0);
        bytes.flat_map(|(first, byte)| {
            (0..8).filter(move |bit| byte >> bit & 1 == 1).map(move |bit| first + bit)
        })
    }

    /// `more` is `has_newest:1 has_feedback:1 notes:5 bitmap_bytes:16`.
    #[inline]
    fn parse(more: u32, reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let (first, second, third) = (reader.u32()?, reader.u32()?, reader.u32()?);
        let (fourth, delay) = (reader.u32()?, Duration::from_nanos(third.into()));
        Ok(Self {
            expected: Psn::new(first),
            newest: flag(more, 22).then_some((Psn::new(second), delay)),
            room: fourth as u16,
            marks: get(fourth, 16, 16) as u16,
            duplicates: get(second, 24, 8) as u8,
            probe: get(first, 24, 8) as u8,
            feedback: Feedback(reader.optional(flag(more, 21), Reader::bytes)?.unwrap_or_default()),
            notes: reader.slice(4 * get(more, 16, 5) as usize)?.as_chunks().0,
            bitmap: reader.slice(get(more, 0, 16) as usize)?,
        })
    }

    #[inline]
    fn emit(&self, head: u32, out: &mut impl Writer) {
        let (newest, delay) = self.newest.unwrap_or_default();
        let has_feedback = self.feedback != Feedback::default();
        let sizes = put(self.notes.len() as u32, 16, 5) | self.bitmap.len() as u32;
        out.u32(head | put(self.newest.is_some(), 22, 1) | put(has_feedback, 21, 1) | sizes);
        out.u32(put(self.probe, 24, 8) | self.expected.get());
        out.u32(put(self.duplicates, 24, 8) | newest.get());
        out.u32(delay.as_nanos().try_into().unwrap_or(u32::MAX));
        out.u32(put(self.marks, 16, 16) | u32::from(self.room));
        if has_feedback {
            out.bytes(&self.feedback.0);
        }
        out.bytes(self.notes.as_flattened());
        out.bytes(self.bitmap);
    }
}

impl<'a> Message<'a> {
    /// The most bytes that one takes.
    pub const MAX_LEN: usize = 36 + 4 * Report::MAX_NOTES + Report::MAX_SPAN / 8;

    /// Parses a payload.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let reader = &mut Reader(bytes);
        let head = reader.u32()?;
        let stream = if flag(head, 23) { Stream::Responses } else { Stream::Requests };
        Ok(match get(head, 24, 8) {
            1 if reader.bytes()? == MAGIC => Self::Hello(Hello {
                source: reader.u32()?,
                span: head as u16,
                offer: Offer::parse(reader)?,
                accepts: flag(head, 18).then_some(flag(head, 17)),
                is_asking: flag(head, 16),
            }),
            2 => Self::Report(stream, Report::parse(head, reader)?),
            3 => Self::Probe(stream, head as u8),
            4 => Self::ToReceiver(stream, Feedback(reader.bytes()?)),
            5 => Self::ToSender(stream, Feedback(reader.bytes()?)),
            _ => return Err(Malformed::Opcode),
        })
    }

    /// Writes it to `buffer`, and returns the part that it takes.
    ///
    /// # Panics
    /// If a report has more notes or a longer bitmap than it may.
    #[inline]
    pub fn emit<'b>(&self, buffer: &'b mut [u8; Message::MAX_LEN]) -> &'b [u8] {
        let head =
            |kind: u8, stream: Stream| put(kind, 24, 8) | put(stream == Stream::Responses, 23, 1);
        let out = &mut &mut buffer[..];
        match *self {
            Self::Hello(Hello { source, span, offer, accepts, is_asking }) => {
                let flags = put(accepts.is_some(), 18, 1)
                    | put(accepts == Some(true), 17, 1)
                    | put(is_asking, 16, 1);
                out.u32(head(1, Stream::Requests) | flags | u32::from(span));
                Writer::bytes(out, &MAGIC);
                out.u32(source);
                offer.emit(out);
            }
            Self::Report(stream, ref report) => report.emit(head(2, stream), out),
            Self::Probe(stream, number) => out.u32(head(3, stream) | u32::from(number)),
            Self::ToReceiver(stream, bytes) | Self::ToSender(stream, bytes) => {
                out.u32(head(if matches!(self, Self::ToReceiver(..)) { 4 } else { 5 }, stream));
                Writer::bytes(out, &bytes.0);
            }
        }
        let len = Self::MAX_LEN - out.len();
        &buffer[..len]
    }
}
