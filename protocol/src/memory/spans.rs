//! Scatter and gather over ranges that have passed their checks.

use std::ops::Range;

use super::{Fault, Memory};
use crate::wire::Chunks;

/// A checked range of host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) host_address: u64,
    pub(crate) len: u32,
    pub(crate) region: u32,
}

/// Visits the host ranges that hold `len` bytes from `offset` of a list of spans.
/// `visit` gets each range's address, and its place among those bytes.
#[inline(always)]
fn walk(
    spans: &[Span],
    mut offset: usize,
    len: usize,
    mut visit: impl FnMut(u64, Range<usize>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut done = 0;
    for span in spans {
        let take = (span.len as usize).saturating_sub(offset).min(len - done);
        if take > 0 {
            visit(span.host_address + offset as u64, done..done + take)?;
            done += take;
        }
        offset = offset.saturating_sub(span.len as usize);
    }
    if done == len { Ok(()) } else { Err(Fault) }
}

#[inline(never)]
fn gather(
    memory: &impl Memory,
    spans: &[Span],
    offset: usize,
    out: &mut [u8],
) -> Result<(), Fault> {
    walk(spans, offset, out.len(), |address, range| memory.read(address, &mut out[range]))
}

/// Copies `bytes` to `offset` of a list of spans.
#[inline(always)]
pub(crate) fn scatter(
    memory: &mut impl Memory,
    spans: &[Span],
    offset: u32,
    bytes: Chunks<'_>,
) -> Result<(), Fault> {
    match (spans, bytes.head()) {
        ([first, ..], whole @ [_, ..])
            if whole.len() == bytes.len()
                && offset as usize + whole.len() <= first.len as usize =>
        {
            memory.write(first.host_address + u64::from(offset), whole)
        }
        _ => scatter_across(memory, spans, offset as usize, bytes),
    }
}

#[inline(never)]
fn scatter_across(
    memory: &mut impl Memory,
    spans: &[Span],
    mut offset: usize,
    bytes: Chunks<'_>,
) -> Result<(), Fault> {
    for part in bytes.parts() {
        walk(spans, offset, part.len(), |address, range| memory.write(address, &part[range]))?;
        offset += part.len();
    }
    Ok(())
}

/// Those of a run of packets. Any iterator will do, but they may also take turns in one buffer.
pub trait Payloads {
    /// Shows `take` up to `most` of them with their indices, until it declines one. Returns how many
    /// it has taken.
    fn offer(self, most: u32, take: impl FnMut(u32, &[u8]) -> bool) -> u32;
}

impl<'a, I: Iterator<Item = &'a [u8]>> Payloads for I {
    #[inline]
    fn offer(self, most: u32, mut take: impl FnMut(u32, &[u8]) -> bool) -> u32 {
        (0..most).zip(self).take_while(|&(nth, payload)| take(nth, payload)).count() as u32
    }
}

/// Copies `payloads` one after another into `range` of a list of spans, and says how many. It stops
/// at one that does not have `len` bytes, does not fit or faults.
#[inline]
pub(crate) fn scatter_run(
    memory: &mut impl Memory,
    (spans, range): (&[Span], Range<u32>),
    len: u32,
    payloads: impl Payloads,
) -> u32 {
    payloads.offer(range.len() as u32 / len, |nth, payload| {
        let offset = range.start + nth * len;
        payload.len() == len as usize && scatter(memory, spans, offset, payload.into()).is_ok()
    })
}

/// A reference to the payload of an outgoing packet. Nothing is copied until a link reads it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Source<'a> {
    /// Holds the payload if `spans` is empty.
    inline: &'a [u8],
    spans: &'a [Span],
    offset: usize,
    len: usize,
}

impl<'a> From<&'a [u8]> for Source<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self::new(bytes, &[], 0, bytes.len() as u32)
    }
}

impl<'a> Source<'a> {
    #[inline]
    pub(crate) fn new(inline: &'a [u8], spans: &'a [Span], offset: u32, len: u32) -> Self {
        Self { inline, spans, offset: offset as usize, len: len as usize }
    }

    /// The bytes not yet read.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether every byte has been read.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where those bytes are, if that is one piece of registered memory.
    #[inline]
    pub fn host_address(&self) -> Option<u64> {
        let first = self.spans.first().filter(|it| self.offset + self.len <= it.len as usize)?;
        Some(first.host_address + self.offset as u64)
    }

    /// Moves on to the equally many bytes that follow, which must be there.
    #[inline]
    pub(crate) fn advance(&mut self) {
        self.advance_by(self.len);
    }

    /// The same for the `len` bytes that follow.
    #[inline]
    pub(crate) fn advance_by(&mut self, len: usize) {
        (self.offset, self.len) = (self.offset + self.len, len);
    }

    /// Fills `out` with the next bytes. Fails if fewer remain.
    #[inline(always)]
    pub fn read(&mut self, memory: &impl Memory, out: &mut [u8]) -> Result<(), Fault> {
        let (offset, len) = (self.offset, out.len());
        (self.offset, self.len) = (offset + len, self.len.checked_sub(len).ok_or(Fault)?);
        match self.spans {
            _ if len == 0 => {}
            [] => out.copy_from_slice(&self.inline[offset..][..len]),
            [first, ..] if offset + len <= first.len as usize => {
                memory.read(first.host_address + offset as u64, out)?
            }
            spans => gather(memory, spans, offset, out)?,
        }
        Ok(())
    }
}
