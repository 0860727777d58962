//! A copy that takes a CRC-32 on its way, so that the arithmetic is done while cache lines travel.

use std::mem::MaybeUninit;

use anyrdma_protocol::memory::Fault;
use anyrdma_protocol::wire::crc32;

use super::{anyrdma_divide, anyrdma_divide_streaming, anyrdma_fold, anyrdma_fold_wide};
use crate::memory::{CRC_BLOCK, CRC_COPIES};

/// How far ahead it asks for its cache lines, which may be in main memory.
pub(super) const PREFETCH: usize = 2048;
/// From this length on, division is quicker than multiplication without AVX-512.
const LONG: usize = 1536;
/// All reflected. The first four pairs are x^(n + 32) and x^(n - 32) modulo CRC-32's polynomial, which
/// move the halves of a sum n bits on, for 1024, 512, 256 and 128. The last is Barrett's factor, and
/// the polynomial.
static FOLD_FACTORS: [[u64; 2]; 5] = [
    [0x1_E88E_F372, 0x1_4A7F_E880],
    [0x1_5444_2BD4, 0x1_C6E4_1596],
    [0x0_F1DA_05AA, 0x1_5A54_6366],
    [0x1_7519_97D0, 0x0_CCAA_009E],
    [0xB4E5_B025_F701_1641, 0x1_DB71_0641],
];
/// How many bytes after its leading term the divisor has each of the others.
pub(super) const LAGS: [usize; 4] = [290, 366, 422, 600];
/// The whole blocks that hold the remainder, and how far the shortest lag reaches into them.
const REMAINDER: usize = LAGS[3].next_multiple_of(CRC_BLOCK);
const OVERLAP: usize = (REMAINDER - LAGS[0]).next_multiple_of(32);

#[repr(C, align(64))]
struct Sums([u8; REMAINDER + *CRC_COPIES.end()]);

/// Whether a copy of about `len` bytes can take its CRC, and is then quicker than one after the other.
#[inline]
pub(crate) fn should_copy_with_crc(len: usize) -> bool {
    has_instructions()
        && len >= *CRC_COPIES.start()
        && (len >= LONG || can_fold_wide() || !is_x86_feature_detected!("vpclmulqdq"))
}

#[inline]
fn has_instructions() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("pclmulqdq")
}

#[inline]
fn can_fold_wide() -> bool {
    is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("vpclmulqdq")
}

/// Copies whole blocks, and returns `crc` continued over the bytes that it has stored. If it
/// `streams`, `to` must start a cache line, and see [`stream`](super::stream).
#[inline]
pub(in crate::memory) unsafe fn copy_with_crc(
    to: *mut u8,
    from: *const u8,
    len: usize,
    crc: u32,
    streams: bool,
) -> Result<u32, Fault> {
    assert!(has_instructions() && CRC_COPIES.contains(&len) && len.is_multiple_of(CRC_BLOCK));
    // SAFETY: as for any guarded copy. The CPU has the instructions, and the length suits them.
    unsafe {
        if !streams && (len < LONG || can_fold_wide()) {
            fold(to, from, len, !crc, can_fold_wide())
        } else {
            divide(to, from, len, !crc, streams)
        }
    }
}

/// By carry-less multiplication.
#[inline]
unsafe fn fold(
    to: *mut u8,
    from: *const u8,
    len: usize,
    register: u32,
    is_wide: bool,
) -> Result<u32, Fault> {
    let fold = if is_wide { anyrdma_fold_wide } else { anyrdma_fold };
    // SAFETY: see `copy_with_crc`.
    let register = unsafe { fold(to, from, len, register, &FOLD_FACTORS) }.result()?;
    Ok(!(register as u32))
}

/// By long division. With y for the weight of two bytes, y^300 + y^155 + y^117 + y^89 + 1 is a multiple
/// of CRC-32's polynomial (Russell, "Chorba", 2024). So that takes four XORs a byte, 32 bytes at once,
/// and leaves a few hundred bytes with the same remainder for [`crc32`] to finish.
#[inline(never)]
unsafe fn divide(
    to: *mut u8,
    from: *const u8,
    len: usize,
    register: u32,
    streams: bool,
) -> Result<u32, Fault> {
    const { assert!(*CRC_COPIES.start() > REMAINDER) };
    let divide = if streams { anyrdma_divide_streaming } else { anyrdma_divide };
    let (mut sums, body) = (MaybeUninit::<Sums>::uninit(), len - REMAINDER);
    // SAFETY: see `copy_with_crc`. All else lies in `sums`, and is written before it is read.
    unsafe {
        let lead = sums.as_mut_ptr().cast::<u8>();
        let quotient = lead.add(REMAINDER);
        lead.write_bytes(0, REMAINDER);
        // Only the longest lag reaches this, and adds it to the first four bytes.
        quotient.sub(LAGS[3]).cast::<u32>().write(register);
        divide(to, from, body, quotient, quotient).result()?;
        // The remainder must not feed back, so it goes behind all that is still to be read.
        let (end, remainder) = (quotient.add(body), lead.add(body));
        end.write_bytes(0, OVERLAP);
        divide(to.add(body), from.add(body), REMAINDER, end, remainder).result()?;
        // The old register has gone into the remainder, so this starts from one of zeros.
        Ok(crc32(!0, std::slice::from_raw_parts(remainder, REMAINDER)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_copies_its_bytes_and_no_others_and_agrees_with_the_plain_crc() {
        assert!(has_instructions(), "this test needs a CPU with AVX2");
        // SAFETY: the buffers below are ours, and long enough. The last way is the CPU's best.
        let ways: [fn(*mut u8, *const u8, usize, u32) -> _; _] = unsafe {
            [
                |to, from, len, crc| divide(to, from, len, !crc, true),
                |to, from, len, crc| divide(to, from, len, !crc, false),
                |to, from, len, crc| fold(to, from, len, !crc, false),
                |to, from, len, crc| copy_with_crc(to, from, len, crc, false),
            ]
        };
        let (mut random, lens) = (fastrand::Rng::with_seed(1), CRC_COPIES.step_by(CRC_BLOCK));
        for (len, nth) in lens.flat_map(|len| (0..ways.len()).map(move |nth| (len, nth))) {
            let (mut source, mut target) = (vec![0; len + 64], Sums([0; _]));
            random.fill(&mut source);
            let (bytes, crc) = (&source[random.usize(..64)..][..len], random.u32(..));
            let start = if nth == 0 { 64 } else { random.usize(..64) };
            let to = target.0[start..].as_mut_ptr();
            let found = ways[nth](to, bytes.as_ptr(), len, crc);
            super::super::end_streams();
            let mut expected = [0; _];
            expected[start..][..len].copy_from_slice(bytes);
            assert!(
                found == Ok(crc32(crc, bytes)) && target.0 == expected,
                "{len} bytes, way {nth}"
            );
        }
    }
}
