//! With 64 bytes in a vector, and any length.

use std::arch::x86_64::*;
use std::ops::Range;

use super::{MAX_LEN, SHIFTS, remainder, sum_of_halves, times};

const VECTOR: usize = 64;

/// For the words of each vector, from the last vector back: the shift past all later bytes and a CRC.
static FACTORS: [[u64; 8]; MAX_LEN / VECTOR] = {
    let (mut factors, mut later) = ([[0; _]; _], 0);
    while later < MAX_LEN / 8 {
        factors[later / 8][7 - later % 8] = SHIFTS[8 * later + 4];
        later += 1;
    }
    factors
};

/// 0, 1, 2 and so on.
static PLACES: [u8; VECTOR] = {
    let (mut places, mut nth) = ([0; _], 0);
    while nth < VECTOR {
        (places[nth], nth) = (nth as u8, nth + 1);
    }
    places
};

#[target_feature(enable = "vpclmulqdq,avx512vbmi")]
pub(super) fn append_each(crc: u32, records: &mut [u8], stride: usize, input: Range<usize>) {
    crate::append_by(records, stride, input, |bytes| crc32(crc, bytes));
}

#[inline]
#[target_feature(enable = "vpclmulqdq,avx512vbmi")]
pub(super) fn crc32(crc: u32, bytes: &[u8]) -> u32 {
    let weigh = |words: __m512i, factors: &[u64; 8]| {
        // SAFETY: those are the bytes of one vector.
        let factors = unsafe { _mm512_loadu_si512(factors.as_ptr().cast()) };
        let even = _mm512_clmulepi64_epi128::<0x00>(words, factors);
        _mm512_xor_si512(even, _mm512_clmulepi64_epi128::<0x11>(words, factors))
    };
    let (odd, vectors) = bytes.as_rchunks::<VECTOR>();
    let mut sum = _mm512_setzero_si512();
    if !odd.is_empty() {
        // Leading zeros change nothing. A masked load that starts early would give them at once, but
        // wait for the cache line before `bytes`, which is mostly cold.
        let zeros = VECTOR - odd.len();
        // SAFETY: the mask leaves out all but `odd`, and what it leaves out cannot fault.
        // `PLACES` has the bytes of one vector.
        let (start, places) = unsafe {
            let start = _mm512_maskz_loadu_epi8(u64::MAX >> zeros, odd.as_ptr().cast());
            (start, _mm512_loadu_si512(PLACES.as_ptr().cast()))
        };
        // This turns the zeros behind `odd` to its front.
        let origins = _mm512_sub_epi8(places, _mm512_set1_epi8(zeros as i8));
        sum = weigh(_mm512_permutexvar_epi8(origins, start), &FACTORS[vectors.len()]);
    }
    for (vector, factors) in vectors.iter().rev().zip(&FACTORS) {
        // SAFETY: it has the bytes of one vector.
        let words = unsafe { _mm512_loadu_si512(vector.as_ptr().cast()) };
        sum = _mm512_xor_si512(sum, weigh(words, factors));
    }
    let half = _mm256_xor_si256(_mm512_castsi512_si256(sum), _mm512_extracti64x4_epi64::<1>(sum));
    let initial = _mm_cvtsi64_si128((u64::from(!crc) << 32) as i64);
    remainder(_mm_xor_si128(sum_of_halves(half), times(initial, SHIFTS[bytes.len()])))
}
