//! With 32 bytes in a vector. It cannot load fewer, so the input must fill one.

use std::arch::x86_64::*;
use std::ops::Range;

use super::{MAX_LEN, SHIFTS, remainder, sum_of_halves};

pub(super) const VECTOR: usize = 32;
const WORDS: usize = MAX_LEN / 8;

/// For each length modulo 8, and for the words from the furthest to the last: the shift past all later
/// bytes and a CRC. Those that are too far for any input are left at 0.
static FACTORS: [[u64; WORDS]; 8] = {
    let (mut factors, mut later) = ([[0; _]; _], 0);
    while later <= MAX_LEN - 8 {
        factors[later % 8][WORDS - 1 - later / 8] = SHIFTS[later + 4];
        later += 1;
    }
    factors
};

/// A vector's worth of set bytes, and then one of zeros.
static MASKS: [[u8; VECTOR]; 2] = [[0xFF; _], [0; _]];

#[target_feature(enable = "vpclmulqdq,avx2")]
pub(super) fn append_each(crc: u32, records: &mut [u8], stride: usize, input: Range<usize>) {
    crate::append_by(records, stride, input, |bytes| crc32(crc, bytes));
}

#[inline]
#[target_feature(enable = "vpclmulqdq,avx2")]
pub(super) fn crc32(crc: u32, bytes: &[u8]) -> u32 {
    // The vector at the start keeps only the bytes that the others, counted from the end, leave over.
    let (odd, vectors) = bytes[1..].as_rchunks::<VECTOR>();
    let mask = load(&MASKS.as_flattened()[VECTOR - 1 - odd.len()..]);
    let initial = _mm256_zextsi128_si256(_mm_cvtsi32_si128(!crc as i32));
    let start = _mm256_xor_si256(_mm256_and_si256(load(bytes), mask), initial);
    let mut sum = weigh(start, &FACTORS[bytes.len() % 8][WORDS - bytes.len() / 8..]);
    for (vector, factors) in vectors.iter().rev().zip(FACTORS[0].rchunks_exact(VECTOR / 8)) {
        sum = _mm256_xor_si256(sum, weigh(load(vector), factors));
    }
    remainder(sum_of_halves(sum))
}

#[inline]
#[target_feature(enable = "vpclmulqdq,avx2")]
fn weigh(words: __m256i, factors: &[u64]) -> __m256i {
    let factors = load(factors);
    let even = _mm256_clmulepi64_epi128::<0x00>(words, factors);
    _mm256_xor_si256(even, _mm256_clmulepi64_epi128::<0x11>(words, factors))
}

/// The first vector of `integers`.
#[inline]
#[target_feature(enable = "avx2")]
fn load<T: Into<u64>>(integers: &[T]) -> __m256i {
    // SAFETY: that slice has the bytes of one vector.
    unsafe { _mm256_loadu_si256(integers[..VECTOR / size_of::<T>()].as_ptr().cast()) }
}
