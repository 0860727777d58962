//! The networks that peers may be in.

use std::net::{IpAddr, Ipv6Addr};

use anyrdma_protocol::wire::cm::gid;
use ipnet::IpNet;

/// As a setting it is `any`, or a list of networks and addresses: `10.0.0.0/8, 2001:db8::7`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AllowList(
    /// In order, and disjoint. Empty for `any`.
    Vec<IpNet>,
);

impl AllowList {
    const MAX_LEN: usize = 16_384;

    pub(super) fn parse<'a>(words: impl Iterator<Item = &'a str>) -> Result<Self, String> {
        let words: Vec<_> = words.collect();
        match words[..] {
            ["any"] => Ok(Self::default()),
            [] => Err("allow is empty, which could mean everyone or no one; write \"any\", or list networks".to_owned()),
            _ if words.len() > Self::MAX_LEN => {
                Err(format!("allow lists {} networks, but takes {}; merge some", words.len(), Self::MAX_LEN))
            }
            _ => {
                let networks = words.into_iter().map(network).collect::<Result<_, _>>()?;
                Ok(Self(IpNet::aggregate(&networks)))
            }
        }
    }

    /// Whether packets from `ip` are taken.
    #[inline(always)]
    pub fn admits(&self, ip: IpAddr) -> bool {
        self.0.is_empty() || self.has(ip)
    }

    #[inline(never)]
    fn has(&self, ip: IpAddr) -> bool {
        let before = &self.0[..self.0.partition_point(|network| network.network() <= ip)];
        before.last().is_some_and(|network| network.contains(&ip))
    }

    /// The same for a longest match among 128-bit addresses, where IPv4's are mapped: each prefix,
    /// its length, and whether it admits. A later one replaces its equal.
    pub(crate) fn prefixes(&self) -> Vec<(Ipv6Addr, u8, bool)> {
        let widened = self.0.iter().map(|network| {
            (gid(network.network()), network.prefix_len() + (128 - network.max_prefix_len()), true)
        });
        // Else `::/0` would stand for all of IPv4 too.
        let no_ipv4 = self.0.first().map(|_| (gid([0; 4].into()), 96, false));
        no_ipv4.into_iter().chain(widened).collect()
    }
}

fn network(word: &str) -> Result<IpNet, String> {
    let parsed = word.parse().or_else(|_| word.parse::<IpAddr>().map(IpNet::from));
    match parsed {
        Ok(network @ IpNet::V6(_)) if network.network().to_canonical().is_ipv4() => {
            Err(format!("allow has {word}, which is IPv4 in IPv6's form; write it as IPv4"))
        }
        Ok(network) if network != network.trunc() => Err(format!(
            "allow has {word}, which could mean one host or its network; write {} or {}",
            network.addr(),
            network.trunc()
        )),
        _ => parsed.map_err(|_| {
            format!("allow must be \"any\", or list networks such as 10.0.0.0/8, not {word:?}")
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_admits_what_a_search_of_its_entries_finds_and_so_does_a_longest_match() {
        let mut random = fastrand::Rng::with_seed(9);
        let any_ip = |random: &mut fastrand::Rng| match random.bool() {
            true => IpAddr::from((random.u32(..) & 0xC100_0003).to_be_bytes()),
            false => IpAddr::from((random.u128(..) & (0xC1 << 120 | 3)).to_be_bytes()),
        };
        for _ in 0..300 {
            let entries = Vec::from_iter((0..random.usize(1..6)).map(|_| {
                let ip = any_ip(&mut random);
                let host = IpNet::from(ip).max_prefix_len();
                IpNet::new(ip, [0, 1, 2, 8, host - 1, host][random.usize(..6)]).unwrap().trunc()
            }));
            let words = Vec::from_iter(entries.iter().map(IpNet::to_string));
            let list = AllowList::parse(words.iter().map(String::as_str)).unwrap();
            for _ in 0..50 {
                let ip = any_ip(&mut random);
                let expected = entries.iter().any(|entry| entry.contains(&ip));
                let matches = |&(prefix, len, _): &(Ipv6Addr, u8, bool)| {
                    (prefix.to_bits() ^ gid(ip).to_bits()).leading_zeros() >= len.into()
                };
                let longest = list.prefixes().into_iter().filter(matches).max_by_key(|it| it.1);
                assert_eq!(list.admits(ip), expected, "{ip} in {words:?}");
                assert_eq!(longest.is_some_and(|it| it.2), expected, "{ip} in {words:?}");
            }
        }
    }
}
