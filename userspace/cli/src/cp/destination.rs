//! `PEER_IP:NAME`, where both halves may have colons.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::Usage;

#[derive(Debug, PartialEq)]
pub(super) struct Destination {
    pub(super) peer: IpAddr,
    pub(super) name: PathBuf,
}

impl Destination {
    pub(super) fn parse(text: &OsStr, source: &Path) -> Result<Self, Usage> {
        let bytes = text.as_bytes();
        let mut readings = (0..bytes.len()).filter(|&at| bytes[at] == b':').filter_map(|at| {
            let host = str::from_utf8(&bytes[..at]).ok()?;
            let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
            Some((bare.unwrap_or(host).parse::<IpAddr>().ok()?.to_canonical(), &bytes[at + 1..]))
        });
        let (peer, name) = match (readings.next(), readings.next()) {
            (Some(only), None) => Ok(only),
            (Some((one, _)), Some((other, _))) => Err(format!("{text:?} may be on {one} or on {other}; write [ADDRESS]:NAME")),
            _ => Err(format!("{text:?} does not start with an IP address and a colon; write it like 192.0.2.1:NAME")),
        }
        .map_err(Usage)?;
        let is_directory = matches!(name, [] | [b'.'] | [.., b'/'] | [.., b'/', b'.']);
        let mut name = PathBuf::from(OsStr::from_bytes(name));
        name.extend(source.file_name().filter(|_| is_directory));
        Ok(Self { peer, name })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<String, String> {
        let parsed = Destination::parse(text.as_ref(), "in/source".as_ref());
        parsed.map(|to| format!("{} {}", to.peer, to.name.display())).map_err(|usage| usage.0)
    }

    #[test]
    fn either_half_may_have_colons_unless_that_is_ambiguous() {
        for (text, meaning) in [
            ("192.0.2.1:at 12:30 é", "192.0.2.1 at 12:30 é"),
            ("192.0.2.1:", "192.0.2.1 source"),
            ("192.0.2.1:sub/", "192.0.2.1 sub/source"),
            ("2001:db8::1:cafe", "2001:db8::1 cafe"),
            ("[2001:db8::1]:2:x", "2001:db8::1 2:x"),
        ] {
            assert_eq!(parse(text).unwrap(), meaning);
        }
        assert!(parse("2001:db8::1:2:x").unwrap_err().contains("[ADDRESS]:NAME"));
        assert!(["name", "host:name", "192.0.2.1", ""].iter().all(|text| parse(text).is_err()));
    }
}
