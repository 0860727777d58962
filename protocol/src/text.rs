//! Files, times and rates as people write them.

use std::time::Duration;

/// What [`duration`] takes, for a message.
pub const DURATION: &str = "a time of up to 60s with a unit, such as 50us";
/// What [`rate`] takes, for a message.
pub const RATE: &str = "bits per second from 1k to 10T, such as 25G or 400M";

/// The most that [`decode`] takes.
pub const MAX_FILE_BYTES: u64 = 1 << 20;

/// A file as editors save it: UTF-8, or UTF-16 with a byte order mark, with any line ending.
pub fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("over 1 MiB, which is the limit; check that it is the right file");
    }
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok()
    };
    let text = match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => str::from_utf8(rest).ok().map(str::to_owned),
    };
    let text =
        text.filter(|text| !text.contains('\0')).ok_or("not UTF-8 text; save it as UTF-8")?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The line, from 1, that a byte of `text` is on.
pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// `true`, `yes`, `on` or `1`, or their opposites.
pub fn flag(text: &str) -> Option<bool> {
    match text.trim().to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// A number that ends in one of `units`, times that unit's factor.
pub fn scaled(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    units.iter().find_map(|(unit, factor)| {
        Some(text.trim().strip_suffix(unit)?.trim().parse::<f64>().ok()? * factor)
    })
}

/// A time in `ns`, `us`, `ms` or `s`, of up to a minute.
pub fn duration(text: &str) -> Option<Duration> {
    let units = [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("μs", 1e-6), ("ms", 1e-3), ("s", 1.0)];
    scaled(text, &units)
        .filter(|seconds| (0.0..=60.0).contains(seconds))
        .map(Duration::from_secs_f64)
}

/// Bits per second, with `k`, `M`, `G` or `T`, which `bps`, `b/s`, `bit` or `bit/s` may follow.
pub fn rate(text: &str) -> Option<u64> {
    let bare = ["bps", "b/s", "bit", "bit/s", ""]
        .iter()
        .find_map(|unit| text.trim().strip_suffix(unit))?;
    let units = [("K", 1e3), ("M", 1e6), ("G", 1e9), ("T", 1e12), ("", 1.0)];
    scaled(&bare.to_uppercase(), &units)
        .filter(|rate| (1e3..=1e13).contains(rate))
        .map(|rate| rate.round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_in_bits_and_bytes_are_not_taken_for_them() {
        for text in ["2.5G", "2.5 Gbps", "2500Mbit/s", "2.5g", "2500000000"] {
            assert_eq!(rate(text), Some(2_500_000_000), "{text}");
        }
        for text in ["100", "1GB/s", "1GBps", "-1G", "NaN", "", "11T"] {
            assert_eq!(rate(text), None, "{text}");
        }
    }
}
