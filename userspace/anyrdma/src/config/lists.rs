//! The settings that are lists, whose items commas or spaces separate.

use std::net::IpAddr;

use crate::host::is_link_local;
use crate::link::MAX_RAILS;

/// The settings that a file may write as arrays.
pub(super) const KEYS: [&str; 5] = ["allow", "rails", "cpus", "address", "gids"];
const MAX_CPU: u16 = 1023;

pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty())
}

pub(super) fn rails(text: &str) -> Result<Vec<String>, String> {
    let names = words(text).filter(|_| !text.trim().eq_ignore_ascii_case("none"));
    let names = Vec::from_iter(names.map(str::to_owned));
    check_rails(&names).map(|()| names)
}

pub(super) fn check_rails(names: &[String]) -> Result<(), String> {
    if names.len() < MAX_RAILS {
        return Ok(());
    }
    Err(format!("rails lists {} interfaces, but takes {} beside iface", names.len(), MAX_RAILS - 1))
}

/// As `taskset -c` takes them.
pub(super) fn cpus(text: &str) -> Result<Vec<u16>, String> {
    let mut cpus = Vec::new();
    for word in words(text).filter(|_| text != "any") {
        let (first, last) = word.split_once('-').unwrap_or((word, word));
        match (first.parse::<u16>(), last.parse()) {
            (Ok(first), Ok(last @ ..=MAX_CPU)) if first <= last && cpus.len() <= MAX_CPU.into() => {
                cpus.extend(first..=last)
            }
            _ => {
                return Err(format!(
                    "cpus must be \"any\", or list CPUs up to {MAX_CPU} as in 2,4-7, not {word:?}"
                ));
            }
        }
    }
    Ok(cpus)
}

pub(super) fn addresses(text: &str) -> Result<Vec<IpAddr>, String> {
    let parse = |word: &str| match word.split_once('/') {
        Some((ip, _)) => Err(format!(
            "address takes no prefix length, since the host's routes apply; write {ip}"
        )),
        None => word.parse().map(|ip: IpAddr| ip.to_canonical()).map_err(|_| {
            format!(
                "address must be \"auto\", or an IPv4 address, an IPv6 one or both, not {word:?}"
            )
        }),
    };
    let all = words(text).filter(|_| text != "auto").map(parse).collect::<Result<Vec<_>, _>>()?;
    check_addresses(&all).map(|()| all)
}

pub(super) fn check_addresses(all: &[IpAddr]) -> Result<(), String> {
    let is_special = |ip: &&IpAddr| {
        let is_broadcast = **ip == IpAddr::from([255; 4]);
        ip.is_unspecified()
            || ip.is_loopback()
            || ip.is_multicast()
            || is_broadcast
            || is_link_local(**ip)
    };
    match (all, all.iter().find(is_special)) {
        (_, Some(ip)) => {
            Err(format!("address cannot be {ip}; choose a free one that peers have a route to"))
        }
        ([] | [_], _) => Ok(()),
        ([one, other], _) if one.is_ipv4() != other.is_ipv4() => Ok(()),
        _ => Err("address takes at most one address of each IP version".to_owned()),
    }
}
