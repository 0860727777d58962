//! Which of an interface's addresses has which GID index.

use std::net::IpAddr;

use anyrdma_protocol::plugin::unknown;

use crate::host::is_link_local;

/// The kinds of address that the first GID indices have. The remaining addresses follow.
///
/// As a setting it is a list such as `link-local,ipv4`, or the name of a driver to imitate.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GidLayout(Vec<Kind>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Ipv4,
    Ipv6,
    LinkLocal,
    Empty,
}

const KINDS: [(&str, Kind); 4] = [
    ("ipv4", Kind::Ipv4),
    ("ipv6", Kind::Ipv6),
    ("link-local", Kind::LinkLocal),
    ("none", Kind::Empty),
];

/// Mellanox lists each address for RoCEv1 and then for RoCEv2. Here both entries are RoCEv2.
const PRESETS: [(&str, &str); 3] =
    [("auto", ""), ("rxe", "link-local,ipv4"), ("mlx5", "link-local,link-local,ipv4,ipv4")];

impl GidLayout {
    /// The entries in a GID table.
    pub const TABLE_LEN: usize = 32;

    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let list = PRESETS.iter().find(|preset| preset.0 == text).map_or(text, |preset| preset.1);
        let words = list.split([',', ' ']).filter(|word| !word.is_empty());
        let kind = |word: &str| {
            let names = KINDS.iter().map(|kind| kind.0).chain(PRESETS.map(|preset| preset.0));
            let found = KINDS.iter().find(|kind| kind.0 == word);
            found.map(|kind| kind.1).ok_or_else(|| unknown("GID kind or layout", word, names))
        };
        let kinds: Vec<_> = words.map(kind).collect::<Result<_, _>>()?;
        if kinds.len() > Self::TABLE_LEN {
            return Err(format!(
                "gids lists {} entries, but the table has {}",
                kinds.len(),
                Self::TABLE_LEN
            ));
        }
        Ok(Self(kinds))
    }

    /// The table for an interface with these addresses. A kind that it lacks leaves a gap, so that
    /// indices mean the same on every host.
    pub fn table(&self, addresses: &[IpAddr]) -> [Option<IpAddr>; Self::TABLE_LEN] {
        let kind_of = |ip: IpAddr| match ip {
            IpAddr::V4(_) => Kind::Ipv4,
            _ if is_link_local(ip) => Kind::LinkLocal,
            _ => Kind::Ipv6,
        };
        let first = |kind: &Kind| addresses.iter().copied().find(|&ip| kind_of(ip) == *kind);
        let named: Vec<_> = self.0.iter().map(first).collect();
        let rest = addresses.iter().map(|&ip| Some(ip)).filter(|entry| !named.contains(entry));
        let mut entries = named.iter().copied().chain(rest);
        std::array::from_fn(|_| entries.next().flatten())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_keeps_its_meaning_whatever_else_the_interface_has() {
        let [v4, v6, local] = ["192.0.2.1", "2001:db8::1", "fe80::1"].map(|ip| ip.parse().unwrap());
        let start = |layout, addresses: &[IpAddr]| {
            GidLayout::parse(layout).unwrap().table(addresses)[..4].to_vec()
        };
        assert_eq!(start("auto", &[v4, v6, local]), [Some(v4), Some(v6), Some(local), None]);
        assert_eq!(start("rxe", &[v4, v6, local]), [Some(local), Some(v4), Some(v6), None]);
        assert_eq!(start("rxe", &[v4]), [None, Some(v4), None, None]);
        assert_eq!(start("mlx5", &[v4, local])[3], Some(v4));
        assert_eq!(start("none, ipv6", &[v4, v6]), [None, Some(v6), Some(v4), None]);
        assert!(GidLayout::parse("ivp4").unwrap_err().contains("did you mean `ipv4`"));
    }
}
