//! A distribution of flow sizes, from the files that congestion papers publish theirs in.

use std::fmt;

use anyrdma_protocol::roce::limits;

use crate::scenario::units;

/// Sizes in bytes, each with the share of flows that are no larger. Between them it is linear.
#[derive(Debug, PartialEq)]
pub(crate) struct Sizes(Vec<(f64, f64)>);

impl Sizes {
    /// A line starts with a size, and ends with a share: up to 1, or up to 100. Headings may come first.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let lines = (1..).zip(text.lines().map(|line| line.split('#').next().unwrap_or_default()));
        let mut points = Vec::<(f64, f64)>::new();
        for (number, line) in lines {
            let fields = fields(line);
            if fields.is_empty()
                || (points.is_empty() && !fields.iter().any(|field| is_number(field)))
            {
                continue;
            }
            let size = units::published_size(&fields[0])
                .map_err(|doubt| format!("line {number}: {doubt}"))?;
            let rest = fields[1..].iter().filter_map(|field| field.parse::<f64>().ok());
            let values = Vec::from_iter(size.into_iter().chain(rest));
            // A third column is the 1 that pFabric's files have. With commas it may be a decimal one.
            let (size, share) = match values[..] {
                [size, share] if fields.len() == 2 => (size, share),
                [size, 1.0, share] if fields.len() == 3 && !line.contains(',') => (size, share),
                _ => {
                    return Err(format!(
                        "line {number}: write a size in bytes and then the share of flows up to it, with a decimal point and no thousands separator"
                    ));
                }
            };
            let last = points.last().copied().unwrap_or_default();
            if !(last.0..=limits::MESSAGE.into()).contains(&size)
                || !(last.1..=100.0).contains(&share)
            {
                return Err(format!(
                    "line {number}: sizes and shares must both rise, up to 2147483648 bytes and 100%"
                ));
            }
            points.push((size, share));
        }
        match points.last().map(|last| last.1) {
            Some(whole @ (1.0 | 100.0)) => {
                Ok(Self(points.iter().map(|&(size, share)| (size, share / whole)).collect()))
            }
            _ => {
                Err("the last line's share must be 1 or 100; check that the file is whole"
                    .to_owned())
            }
        }
    }

    pub(crate) fn mean(&self) -> f64 {
        let steps =
            self.0.windows(2).map(|pair| (pair[0].0 + pair[1].0) / 2.0 * (pair[1].1 - pair[0].1));
        (self.0[0].0 * self.0[0].1 + steps.sum::<f64>()).max(1.0)
    }

    /// The size that a `share` of the flows, under 1, do not exceed.
    pub(crate) fn at(&self, share: f64) -> u32 {
        let above = self.0.partition_point(|point| point.1 <= share).min(self.0.len() - 1);
        let (high, low) =
            (self.0[above], above.checked_sub(1).map_or((self.0[0].0, 0.0), |below| self.0[below]));
        ((low.0 + (high.0 - low.0) * (share - low.1) / (high.1 - low.1)) as u32).max(1)
    }
}

/// A form that reads back the same.
impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(size, share)| writeln!(f, "{size} {share}"))
    }
}

fn is_number(field: &str) -> bool {
    field.starts_with(|c: char| c.is_ascii_digit() || c == '.') || field.parse::<f64>().is_ok()
}

/// A unit belongs to the size before it, even after a space.
fn fields(line: &str) -> Vec<String> {
    let words = line.split(|c: char| c.is_whitespace() || ",;".contains(c));
    let words = words.map(|word| word.trim_matches('"').trim_end_matches('%'));
    let mut fields = Vec::<String>::new();
    for word in words.filter(|word| !word.is_empty()) {
        match &mut fields[..] {
            [size] if is_number(size) && !is_number(word) => *size += word,
            _ => fields.push(word.to_owned()),
        }
    }
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_layouts_read_alike_and_interpolate() {
        let sizes = Sizes::parse("0 0\n1000 0.5\n5000 1\n").unwrap();
        assert_eq!((sizes.mean(), sizes.at(0.25), sizes.at(0.75)), (1750.0, 500, 3000));
        for text in [
            "bytes,cdf\n0,0\n1e3,50%\n\"5000\",100",
            "# sizes\n0\t1\t0\n\n1000 1 0.5 # half\n5000 1 1",
            "0 B, 0\n1kB, 0.5\n5 kB, 1",
            &sizes.to_string(),
        ] {
            assert_eq!(Sizes::parse(text).unwrap(), sizes);
        }
    }

    #[test]
    fn a_doubtful_file_is_refused_with_its_line() {
        for (text, advice) in [
            ("10 0\n1000;0,5", "line 2: write"),
            ("10 0.5\n5 1", "line 2: sizes"),
            ("nan 1", "line 1"),
            ("4K 1", "line 1: \"4K\" may mean 4kB or 4KiB"),
            ("10 0.9", "whole"),
            ("", "whole"),
        ] {
            assert!(Sizes::parse(text).unwrap_err().contains(advice), "{text}");
        }
    }
}
