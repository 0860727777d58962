//! Which chunks have landed.

/// A bit for each chunk of a partial write, set once all of the chunk has landed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bitmap {
    bytes: Vec<u8>,
    len: usize,
    count: usize,
}

impl Bitmap {
    pub(super) fn new(len: usize) -> Self {
        Self { bytes: vec![0; len.div_ceil(8)], len, count: 0 }
    }

    /// How many chunks there are.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the write has no bytes at all.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many have landed.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Whether all have.
    pub fn is_full(&self) -> bool {
        self.count == self.len
    }

    /// Whether this one has.
    pub fn contains(&self, chunk: usize) -> bool {
        self.bytes.get(chunk / 8).is_some_and(|byte| byte >> (chunk % 8) & 1 == 1)
    }

    /// Those that have not, in order.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        (0..self.len).filter(|&chunk| !self.contains(chunk))
    }

    /// Chunk `n` is bit `n % 8` of byte `n / 8`.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns whether the chunk exists, and is news.
    pub(super) fn insert(&mut self, chunk: usize) -> bool {
        let is_new = chunk < self.len && !self.contains(chunk);
        if is_new {
            self.bytes[chunk / 8] |= 1 << (chunk % 8);
            self.count += 1;
        }
        is_new
    }

    /// Adds the bits of `part`, which starts at byte `start`.
    pub(super) fn merge(&mut self, start: usize, part: &[u8]) {
        for (at, byte) in (start..self.bytes.len()).zip(part) {
            (0..8).filter(|bit| byte >> bit & 1 == 1).for_each(|bit| _ = self.insert(8 * at + bit));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_counts_each_chunk_once_and_none_past_the_end() {
        let mut bitmap = Bitmap::new(11);
        bitmap.merge(0, &[0b1111_1101]);
        bitmap.merge(0, &[1, 0b1111_1011, 0xff]);
        bitmap.merge(usize::MAX, &[0xff]);
        assert_eq!((bitmap.count(), bitmap.missing().collect()), (9, vec![1, 10]));
        assert!(bitmap.insert(1) && bitmap.insert(10) && !bitmap.insert(11) && bitmap.is_full());
    }
}
