//! The CRC-32 of packets, and arithmetic on it. It is linear: a change to the input changes the CRC by
//! the same amount, whatever the other bytes are.

#![deny(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod short;

use std::ops::Range;

/// CRC-32's polynomial. As in all values here, the top bit stands for 1 and the lowest for x^31.
const POLYNOMIAL: u32 = 0xEDB8_8320;
const ONE: u32 = 1 << 31;
/// x^-1, since x times this is the polynomial without its constant term.
const INVERSE_X: u32 = POLYNOMIAL << 1 | 1;

/// Continues the CRC-32 `crc` over `bytes`. That of no bytes is 0.
#[inline(always)]
pub fn crc32(crc: u32, bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(crc) = short::crc32(crc, bytes) {
        return crc;
    }
    folded(crc, bytes)
}

/// In each record of `stride` bytes, continues `crc` over the `input`, and puts the result behind that,
/// low byte first. That is quicker than one by one.
///
/// # Panics
/// If a record has no room for that.
#[inline]
pub fn append_each(crc: u32, records: &mut [u8], stride: usize, input: Range<usize>) {
    #[cfg(target_arch = "x86_64")]
    if short::append_each(crc, records, stride, input.clone()) {
        return;
    }
    append_by(records, stride, input, |bytes| crc32(crc, bytes));
}

#[inline(always)]
fn append_by(records: &mut [u8], stride: usize, input: Range<usize>, crc: impl Fn(&[u8]) -> u32) {
    for record in records.chunks_exact_mut(stride) {
        let (bytes, place) = record[input.start..input.end + 4].split_at_mut(input.len());
        place.copy_from_slice(&crc(bytes).to_le_bytes());
    }
}

#[inline(never)]
fn folded(crc: u32, bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    short::detect();
    let mut hasher = crc32fast::Hasher::new_with_initial(crc);
    hasher.update(bytes);
    hasher.finalize()
}

/// What each value of one input byte changes in a CRC, against a zero there.
pub struct Effect([u32; 256]);

impl Effect {
    /// For the byte that this many others follow.
    pub const fn before(bytes: usize) -> Self {
        Self::shifted(8 * (bytes as isize + 1))
    }

    /// What to change in the initial value instead, for the byte that follows this many others. So
    /// it is the same for any length.
    pub const fn after(bytes: usize) -> Self {
        Self::shifted(-8 * bytes as isize)
    }

    /// Each value times x to this `power`.
    const fn shifted(power: isize) -> Self {
        let (mut effects, mut byte) = ([0; 256], 0);
        while byte < 256 {
            let (mut effect, mut steps) = (byte as u32, power.abs());
            while steps > 0 {
                (effect, steps) =
                    (if power > 0 { times_x(effect) } else { over_x(effect) }, steps - 1);
            }
            (effects[byte], byte) = (effect, byte + 1);
        }
        Self(effects)
    }

    /// That of this value.
    #[inline(always)]
    pub fn at(&self, byte: u8) -> u32 {
        self.0[usize::from(byte)]
    }

    /// That of a field with these `bytes`.
    #[inline]
    pub fn of<const N: usize>(places: &[Self; N], bytes: [u8; N]) -> u32 {
        places.iter().zip(bytes).fold(0, |sum, (place, byte)| sum ^ place.at(byte))
    }
}

const fn times_x(value: u32) -> u32 {
    (value >> 1) ^ (POLYNOMIAL * (value & 1))
}

const fn over_x(value: u32) -> u32 {
    (value << 1) ^ (INVERSE_X * (value >> 31))
}

/// The product of two polynomials, modulo CRC-32's.
pub fn multiply(a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    for power in 0..32 {
        product ^= b * (a >> (31 - power) & 1);
        b = times_x(b);
    }
    product
}

/// x^(-8 * bytes), the factor that runs a change backwards over that many bytes.
pub fn rewind(bytes: usize) -> u32 {
    let (mut factor, mut square, mut exponent) = (ONE, INVERSE_X, 8 * bytes);
    while exponent > 0 {
        if exponent & 1 == 1 {
            factor = multiply(factor, square);
        }
        (square, exponent) = (multiply(square, square), exponent >> 1);
    }
    factor
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_the_published_check_value() {
        assert_eq!(crc32(0, b"123456789"), 0xCBF4_3926);
    }

    #[test]
    fn it_agrees_with_crc32fast_at_every_short_length_and_alignment() {
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(1), [0; 400]);
        for len in 0..=300 {
            random.fill(&mut bytes);
            for start in 0..64 {
                let (crc, bytes) = (random.u32(..), &bytes[start..][..len]);
                assert_eq!(crc32(crc, bytes), folded(crc, bytes), "{len} bytes from {start}");
            }
        }
    }

    #[test]
    fn each_record_gets_its_own_crc_and_no_other_byte_changes() {
        let (mut random, mut records) = (fastrand::Rng::with_seed(2), [0; 3 * 320]);
        for len in 0..=300 {
            random.fill(&mut records);
            let (crc, input, mut expected) = (random.u32(..), 7..7 + len, records);
            for record in expected.chunks_mut(320) {
                let sum = folded(crc, &record[input.clone()]);
                record[input.end..][..4].copy_from_slice(&sum.to_le_bytes());
            }
            append_each(crc, &mut records, 320, input);
            assert_eq!(records, expected, "{len} bytes");
        }
    }
}
