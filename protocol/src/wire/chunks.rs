//! Frames that span several buffers, as a 4096-byte payload does in AF_XDP.

use std::ops::Range;

/// The most buffers that one frame may span.
pub const MAX_CHUNKS: usize = 3;

/// The part of `range` that lies in each of a row of buffers with the given lengths.
#[inline]
fn split(lens: [usize; MAX_CHUNKS], range: Range<usize>) -> [Range<usize>; MAX_CHUNKS] {
    let (mut start, mut end) = (range.start, range.end.max(range.start));
    lens.map(|len| {
        let part = start.min(len)..end.min(len);
        (start, end) = (start.saturating_sub(len), end.saturating_sub(len));
        part
    })
}

/// A run of bytes in up to [`MAX_CHUNKS`] buffers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chunks<'a>([&'a [u8]; MAX_CHUNKS]);

impl<'a> Chunks<'a> {
    /// Joins buffers, any of which may be empty.
    #[inline]
    pub fn new(parts: [&'a [u8]; MAX_CHUNKS]) -> Self {
        Self(parts)
    }

    /// The number of bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.iter().map(|part| part.len()).sum()
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The first buffer, which must hold all of a frame's headers.
    #[inline(always)]
    pub fn head(&self) -> &'a [u8] {
        self.0[0]
    }

    /// The bytes in `range`, cut short where they end.
    #[inline(always)]
    pub fn slice(&self, range: Range<usize>) -> Self {
        if let Some(bytes) = self.head().get(range.clone()) {
            return bytes.into();
        }
        match self.0 {
            [head, [], []] => {
                head.get(range.start..range.end.min(head.len())).unwrap_or_default().into()
            }
            _ => self.slice_across(range),
        }
    }

    #[cold]
    fn slice_across(self, range: Range<usize>) -> Self {
        let ([a, b, c], [in_a, in_b, in_c]) = (self.0, split(self.0.map(<[u8]>::len), range));
        Self([&a[in_a], &b[in_b], &c[in_c]])
    }

    /// The buffers that are not empty, in order.
    #[inline]
    pub fn parts(&self) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().copied().filter(|part| !part.is_empty())
    }

    /// Those after the first.
    #[inline(always)]
    pub(super) fn later_parts(&self) -> impl Iterator<Item = &'a [u8]> {
        self.0[1..].iter().copied().filter(|part| !part.is_empty())
    }

    /// Fills `out`, which must be equally long.
    #[inline(always)]
    pub(crate) fn copy_to(&self, out: &mut [u8]) {
        let (head, mut rest) = out.split_at_mut(self.head().len());
        head.copy_from_slice(self.head());
        if !rest.is_empty() {
            self.later_parts().for_each(|part| super::fields::Writer::bytes(&mut rest, part));
        }
    }

    /// The bytes, copied into one buffer.
    pub fn to_vec(&self) -> Vec<u8> {
        self.0.concat()
    }
}

impl<'a> From<&'a [u8]> for Chunks<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        Self([bytes, &[], &[]])
    }
}

/// Room for a frame in up to [`MAX_CHUNKS`] buffers.
#[derive(Debug)]
pub struct ChunksMut<'a>([&'a mut [u8]; MAX_CHUNKS]);

impl<'a> ChunksMut<'a> {
    /// Joins buffers. The first must have room for all headers.
    #[inline]
    pub fn new(parts: [&'a mut [u8]; MAX_CHUNKS]) -> Self {
        Self(parts)
    }

    /// The bytes as they stand.
    #[inline]
    pub fn as_chunks(&self) -> Chunks<'_> {
        Chunks(self.0.each_ref().map(|part| &**part))
    }

    /// The first buffer.
    #[inline(always)]
    pub fn head(&mut self) -> &mut [u8] {
        self.0[0]
    }

    /// All but the first `len` bytes, which lie in the first buffer.
    #[inline(always)]
    pub(super) fn skip(&mut self, len: usize) -> ChunksMut<'_> {
        let [a, b, c] = &mut self.0;
        ChunksMut([&mut a[len..], b, c])
    }

    /// Has `fill` write each contiguous part of `range`, in order.
    #[inline(always)]
    pub(super) fn fill<E>(
        &mut self,
        range: Range<usize>,
        mut fill: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        if let Some(part) = self.head().get_mut(range.clone()) {
            return fill(part);
        }
        std::hint::cold_path();
        let ranges = split(self.0.each_ref().map(|part| part.len()), range);
        let parts = self.0.iter_mut().zip(ranges);
        parts
            .filter(|(_, range)| !range.is_empty())
            .try_for_each(|(part, range)| fill(&mut part[range]))
    }

    /// Copies `bytes` to `offset`.
    #[inline(always)]
    pub fn write(&mut self, offset: usize, mut bytes: &[u8]) {
        let Ok(()) = self.fill(offset..offset + bytes.len(), |part| {
            let (now, later) = bytes.split_at(part.len());
            part.copy_from_slice(now);
            bytes = later;
            Ok::<_, std::convert::Infallible>(())
        });
    }
}

impl<'a> From<&'a mut [u8]> for ChunksMut<'a> {
    #[inline(always)]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self([bytes, &mut [], &mut []])
    }
}
