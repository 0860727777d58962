//! The CRC of a short input with AVX-512. Folding would take it 16 bytes at a time, each step waiting for
//! the last. Here every word is multiplied at once, by the factor for its distance from the end.

#![allow(unsafe_code, reason = "SIMD loads")]

use std::arch::is_x86_feature_detected as has;
use std::arch::x86_64::*;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::{ONE, POLYNOMIAL, times_x};

pub(crate) const MAX_LEN: usize = 256;
const VECTOR: usize = 64;

/// x^(8 * bytes), one bit up: a product then ends in the lowest 96 bits with x^0.
static SHIFTS: [u64; MAX_LEN + 1] = {
    let (mut shifts, mut power, mut bits) = ([0; _], ONE, 0);
    while bits <= 8 * MAX_LEN {
        if bits % 8 == 0 {
            shifts[bits / 8] = (power as u64) << 1;
        }
        (power, bits) = (times_x(power), bits + 1);
    }
    shifts
};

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

/// For Barrett's reduction: x^95 over the polynomial, and that with its x^32.
const BARRETT: [u64; 2] = [0xB4E5_B025_F701_1641, (POLYNOMIAL as u64) << 1 | 1];

/// Inputs below this length are taken. It is 0 until [`detect`] has found the instructions.
static LIMIT: AtomicUsize = AtomicUsize::new(0);

/// Lets later calls take short inputs, if the CPU can.
#[inline]
pub(crate) fn detect() {
    if LIMIT.load(Relaxed) == 0 && has!("vpclmulqdq") && has!("avx512vbmi") {
        LIMIT.store(MAX_LEN + 1, Relaxed);
    }
}

#[inline(always)]
fn takes(len: usize) -> bool {
    len < LIMIT.load(Relaxed)
}

/// `None` if it does not take `bytes`.
#[inline(always)]
pub(crate) fn crc32(crc: u32, bytes: &[u8]) -> Option<u32> {
    // SAFETY: the CPU has both features.
    takes(bytes.len()).then(|| unsafe { multiply_all(crc, bytes) })
}

/// Does as [`crate::append_each`], or returns false.
#[inline(always)]
pub(crate) fn append_each(
    crc: u32,
    records: &mut [u8],
    stride: usize,
    input: Range<usize>,
) -> bool {
    #[target_feature(enable = "vpclmulqdq,avx512vbmi")]
    fn with_features(crc: u32, records: &mut [u8], stride: usize, input: Range<usize>) {
        crate::append_by(records, stride, input, |bytes| multiply_all(crc, bytes));
    }
    // SAFETY: as above.
    takes(input.len()).then(|| unsafe { with_features(crc, records, stride, input) }).is_some()
}

#[inline]
#[target_feature(enable = "vpclmulqdq,avx512vbmi")]
fn multiply_all(crc: u32, bytes: &[u8]) -> u32 {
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
    let sum = _mm_xor_si128(_mm256_castsi256_si128(half), _mm256_extracti128_si256::<1>(half));

    let word = |value: u64| _mm_cvtsi64_si128(value as i64);
    let times = |low: __m128i, factor: u64| _mm_clmulepi64_si128::<0x00>(low, word(factor));
    let sum = _mm_xor_si128(sum, times(word(u64::from(!crc) << 32), SHIFTS[bytes.len()]));
    let multiple = times(times(sum, BARRETT[0]), BARRETT[1]);
    !(_mm_extract_epi32::<2>(_mm_xor_si128(sum, multiple)) as u32)
}
