//! Content that differs at every place and in every round, so that no misplaced byte goes unseen.

use anyrdma::Region;

const STEP: usize = 64 << 10;

/// A region does not hold what it should.
#[derive(Debug, thiserror::Error)]
#[error("verification failed: byte {offset} of round {round} is wrong")]
pub struct Mismatch {
    offset: usize,
    round: u64,
}

/// Fills the first `len` bytes of `region` with the content of `round`.
pub fn fill(region: &Region, len: usize, round: u64) {
    let mut content = vec![0; STEP];
    for offset in (0..len).step_by(STEP) {
        generate(&mut content, round, offset);
        region.write(offset, &content[..STEP.min(len - offset)]);
    }
}

/// Fails unless the first `len` bytes of `region` are the content of `round`.
pub fn check(region: &Region, len: usize, round: u64) -> Result<(), Mismatch> {
    let (mut expected, mut found) = (vec![0; STEP], vec![0; STEP]);
    for offset in (0..len).step_by(STEP) {
        let found = &mut found[..STEP.min(len - offset)];
        generate(&mut expected, round, offset);
        region.read(offset, found);
        if !expected.starts_with(found) {
            let wrong = offset
                + found
                    .iter()
                    .zip(&expected)
                    .take_while(|(found, expected)| found == expected)
                    .count();
            return Err(Mismatch { offset: wrong, round });
        }
    }
    Ok(())
}

/// Fills the whole words of `out` with the content of `round` from `offset` on.
///
/// Each word is a bijection of its round and place, so no two are alike and none is zero.
pub fn generate(out: &mut [u8], round: u64, offset: usize) {
    for (index, word) in (offset as u64 / 8 + 1..).zip(out.as_chunks_mut().0) {
        let mixed = (round << 32 ^ index).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        *word = (mixed ^ mixed >> 32).to_le_bytes();
    }
}
