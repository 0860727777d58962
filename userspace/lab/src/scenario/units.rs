//! Numbers of bytes as people write them.

use anyrdma_protocol::text;

const UNITS: [(&str, f64); 8] = [
    ("KiB", 1024.0),
    ("MiB", 1_048_576.0),
    ("GiB", 1_073_741_824.0),
    ("kB", 1e3),
    ("MB", 1e6),
    ("GB", 1e9),
    ("B", 1.0),
    ("", 1.0),
];

/// `None` if it is no size at all, and an error if it could be either of two.
pub(crate) fn size(text: &str) -> Result<Option<f64>, String> {
    let text = text.trim();
    let groups = Vec::from_iter(text.split([',', '.', ' ', '_', '\'']));
    let is_grouped = groups.len() > 1
        && groups.iter().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()))
        && groups[1..].iter().all(|group| group.len() == 3);
    match (is_grouped, groups.len()) {
        (true, 2) if text.contains([',', '.']) => Err(format!(
            "{text:?} may mean {} or a fraction; write it with no separator",
            groups.concat()
        )),
        (true, _) => published_size(&groups.concat()),
        _ if text.contains('.') && !text.contains(char::is_alphabetic) => {
            Ok(text.parse().ok().filter(|bytes: &f64| bytes.fract() == 0.0))
        }
        _ => Ok(published_size(&text.replace('_', ""))?.map(f64::round)),
    }
}

/// The same where a point is always a decimal one.
pub(crate) fn published_size(text: &str) -> Result<Option<f64>, String> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let (unit, number) = (&text[number.len()..], number.trim());
    let (decimal, binary) = match unit.to_uppercase().as_str() {
        _ if number.parse::<f64>().is_err() => return Ok(None),
        "K" | "KB" if unit != "kB" => ("kB", "KiB"),
        "M" | "MB" if unit != "MB" => ("MB", "MiB"),
        "G" | "GB" if unit != "GB" => ("GB", "GiB"),
        _ => return Ok(text::scaled(text, &UNITS)),
    };
    Err(format!("{text:?} may mean {number}{decimal} or {number}{binary}; write one of those"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_has_one_meaning_or_is_refused_with_both() {
        for text in ["4096", "4KiB", "4 KiB", "4_096", "4 096", "4096 B", "4.096kB", "4096.0"] {
            assert_eq!(size(text), Ok(Some(4096.0)), "{text}");
        }
        assert_eq!(
            ["2,000,000", "2.000.000", "2e6", "2MB"].map(size),
            [const { Ok(Some(2e6)) }; 4]
        );
        for text in ["4K", "4KB", "4 kb", "2M", "1Gb", "2,000", "2.000"] {
            assert!(size(text).unwrap_err().starts_with(&format!("{text:?} may mean")), "{text}");
        }
        assert_eq!(["", "KiB", "1,5MB", "2.5"].map(size), [const { Ok(None) }; 4]);
    }
}
