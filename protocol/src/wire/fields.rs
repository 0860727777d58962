//! Big-endian fields, one after another.

use crate::wire::Malformed;

pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl<'a> Reader<'a> {
    #[inline(always)]
    pub(super) fn slice(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(Malformed::Truncated)
    }

    #[inline(always)]
    pub(super) fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (field, rest) = self.0.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(*field)
    }

    #[inline(always)]
    pub(super) fn u32(&mut self) -> Result<u32, Malformed> {
        self.bytes().map(u32::from_be_bytes)
    }

    /// Several at the price of one check.
    #[inline(always)]
    pub(super) fn words<const N: usize>(&mut self) -> Result<[u32; N], Malformed> {
        let (words, _) = self.slice(4 * N)?.as_chunks();
        Ok(std::array::from_fn(|nth| u32::from_be_bytes(words[nth])))
    }

    #[inline(always)]
    pub(super) fn u64(&mut self) -> Result<u64, Malformed> {
        self.bytes().map(u64::from_be_bytes)
    }

    /// An extension header that may be absent.
    #[inline(always)]
    pub(super) fn optional<T>(
        &mut self,
        is_present: bool,
        read: impl FnOnce(&mut Self) -> Result<T, Malformed>,
    ) -> Result<Option<T>, Malformed> {
        Ok(if is_present { Some(read(self)?) } else { None })
    }
}

/// Takes fields. Headers are measured by the code that writes them, so the two cannot disagree.
pub(super) trait Writer: Default {
    fn bytes(&mut self, field: &[u8]);

    #[inline(always)]
    fn u32(&mut self, field: u32) {
        self.bytes(&field.to_be_bytes());
    }

    /// Several at the price of one check.
    #[inline(always)]
    fn words<const N: usize>(&mut self, fields: [u32; N]) {
        self.bytes(fields.map(u32::to_be_bytes).as_flattened());
    }

    #[inline(always)]
    fn u64(&mut self, field: u64) {
        self.bytes(&field.to_be_bytes());
    }
}

impl Writer for &mut [u8] {
    #[inline(always)]
    fn bytes(&mut self, field: &[u8]) {
        let (place, rest) = std::mem::take(self).split_at_mut(field.len());
        place.copy_from_slice(field);
        *self = rest;
    }
}

#[derive(Default)]
pub(super) struct Length(pub(super) usize);

impl Writer for Length {
    #[inline(always)]
    fn bytes(&mut self, field: &[u8]) {
        self.0 += field.len();
    }
}

/// The `width` bits of `word` whose lowest is bit `shift`.
#[inline]
pub(super) fn get(word: u32, shift: u32, width: u32) -> u32 {
    word >> shift & ((1 << width) - 1)
}

#[inline]
pub(super) fn flag(word: u32, shift: u32) -> bool {
    get(word, shift, 1) == 1
}

/// The reverse of [`get`].
#[inline]
pub(super) fn put(field: impl Into<u32>, shift: u32, width: u32) -> u32 {
    get(field.into(), 0, width) << shift
}
