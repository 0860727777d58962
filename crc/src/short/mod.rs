//! The CRC of a short input. Folding would take it 16 bytes at a time, each step waiting for the last.
//! Here every word is multiplied at once, by the factor for its distance from the end.

#![allow(unsafe_code, reason = "SIMD loads")]

mod avx2;
mod avx512;

use std::arch::is_x86_feature_detected as has;
use std::arch::x86_64::*;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::{ONE, POLYNOMIAL, times_x};

const MAX_LEN: usize = 256;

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

/// For Barrett's reduction: x^95 over the polynomial, and that with its x^32.
const BARRETT: [u64; 2] = [0xB4E5_B025_F701_1641, (POLYNOMIAL as u64) << 1 | 1];

/// Each way takes inputs below its length, which is 0 until [`detect`] has found its instructions.
static AVX512_LIMIT: AtomicUsize = AtomicUsize::new(0);
static AVX2_LIMIT: AtomicUsize = AtomicUsize::new(0);

/// Lets later calls take short inputs, if the CPU can.
#[inline]
pub(crate) fn detect() {
    if AVX2_LIMIT.load(Relaxed) == 0 && has!("vpclmulqdq") && has!("avx2") {
        AVX512_LIMIT.store(if has!("avx512vbmi") { MAX_LEN + 1 } else { 0 }, Relaxed);
        AVX2_LIMIT.store(MAX_LEN + 1, Relaxed);
    }
}

#[inline(always)]
fn suits_avx512(len: usize) -> bool {
    len < AVX512_LIMIT.load(Relaxed)
}

#[inline(always)]
fn suits_avx2(len: usize) -> bool {
    (avx2::VECTOR..AVX2_LIMIT.load(Relaxed)).contains(&len)
}

/// `None` if it does not take `bytes`.
#[inline(always)]
pub(crate) fn crc32(crc: u32, bytes: &[u8]) -> Option<u32> {
    if suits_avx512(bytes.len()) {
        // SAFETY: a way suits no length unless the CPU has its features.
        return Some(unsafe { avx512::crc32(crc, bytes) });
    }
    // SAFETY: as above.
    suits_avx2(bytes.len()).then(|| unsafe { avx2::crc32(crc, bytes) })
}

/// Does as [`crate::append_each`], or returns false.
#[inline(always)]
pub(crate) fn append_each(
    crc: u32,
    records: &mut [u8],
    stride: usize,
    input: Range<usize>,
) -> bool {
    match input.len() {
        // SAFETY: see `crc32`.
        len if suits_avx512(len) => unsafe { avx512::append_each(crc, records, stride, input) },
        // SAFETY: see `crc32`.
        len if suits_avx2(len) => unsafe { avx2::append_each(crc, records, stride, input) },
        _ => return false,
    }
    true
}

#[inline]
#[target_feature(enable = "avx2")]
fn sum_of_halves(sum: __m256i) -> __m128i {
    _mm_xor_si128(_mm256_castsi256_si128(sum), _mm256_extracti128_si256::<1>(sum))
}

#[inline]
#[target_feature(enable = "pclmulqdq")]
fn times(low: __m128i, factor: u64) -> __m128i {
    _mm_clmulepi64_si128::<0x00>(low, _mm_cvtsi64_si128(factor as i64))
}

/// The CRC, from the sum of all products.
#[inline]
#[target_feature(enable = "pclmulqdq,sse4.1")]
fn remainder(sum: __m128i) -> u32 {
    let multiple = times(times(sum, BARRETT[0]), BARRETT[1]);
    !(_mm_extract_epi32::<2>(_mm_xor_si128(sum, multiple)) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A CPU with AVX-512 never takes this way by itself.
    #[test]
    fn avx2_agrees_with_crc32fast_and_serves_wherever_the_cpu_has_it() {
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(3), [0; MAX_LEN]);
        detect();
        for len in avx2::VECTOR..=MAX_LEN {
            random.fill(&mut bytes);
            let (crc, bytes) = (random.u32(..), &bytes[..len]);
            // SAFETY: see `crc32`.
            let ours = suits_avx2(len).then(|| unsafe { avx2::crc32(crc, bytes) });
            assert_eq!(ours, has!("vpclmulqdq").then(|| crate::folded(crc, bytes)), "{len} bytes");
        }
    }
}
