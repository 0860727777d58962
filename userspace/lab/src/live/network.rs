//! A namespace for each host, each with a cable to the one in the middle where the switch is.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyrdma::Mtu;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Namespace;
use crate::real::Failure;

/// Every host's.
pub(super) const INTERFACE: &str = "eth0";
const MAX_HOSTS: usize = 128;
/// All that a packet has besides its payload, in either protocol, with a tag.
const HEADROOM: u32 = 256;

pub(super) struct Network {
    pub(super) middle: Namespace,
    pub(super) hosts: BTreeMap<u32, Namespace>,
    pub(super) mtu: u32,
}

/// From the benchmarking range.
pub(super) fn address(host: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + host)
}

fn mac(host: u32) -> String {
    format!("02:00:00:00:{:02x}:{:02x}", host >> 8, host & 0xFF)
}

pub(super) fn host_of(mac: &[u8]) -> Option<u32> {
    let &[2, 0, 0, 0, high, low] = mac else { return None };
    Some(u16::from_be_bytes([high, low]).into())
}

/// That of the middle's end of a host's cable. Loopback has 1.
pub(super) fn interface_index(host: u32) -> u32 {
    host + 100
}

pub(super) fn check_size(hosts: usize) -> Result<(), Failure> {
    if hosts <= MAX_HOSTS {
        return Ok(());
    }
    Err(Failure::mistake(format!(
        "it has {hosts} hosts, but a live fabric takes {MAX_HOSTS}; lower fabric.hosts"
    )))
}

/// An endpoint on `udp` has over 80.
pub(super) fn allow_many_descriptors() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

impl Network {
    pub(super) fn new(numbers: &[u32], path_mtu: Mtu) -> Result<Self, crate::Error> {
        let (middle, mtu) = (Namespace::new()?, (path_mtu.bytes() + HEADROOM).max(1500));
        let hosts = numbers.iter().map(|&host| Ok((host, Namespace::new()?)));
        let hosts = hosts.collect::<Result<BTreeMap<_, _>, crate::Error>>()?;
        let cable = |(&host, namespace): (&u32, &Namespace)| {
            let (index, mac, place) = (interface_index(host), mac(host), namespace.path());
            format!(
                "link add port{host} index {index} mtu {mtu} type veth peer name {INTERFACE} address {mac} mtu {mtu} netns {place}\n\
                 link set port{host} up\n"
            )
        };
        middle.ip_script(&String::from_iter(hosts.iter().map(cable)))?;
        for (&host, namespace) in &hosts {
            // The model takes packets one by one, and carries no broadcasts.
            let own = format!(
                "link set {INTERFACE} gso_max_segs 1 up\naddress add {}/15 dev {INTERFACE}\n",
                address(host)
            );
            let neighbours = numbers.iter().filter(|&&other| other != host).map(|&other| {
                format!(
                    "neighbour add {} lladdr {} dev {INTERFACE} nud permanent\n",
                    address(other),
                    mac(other)
                )
            });
            namespace.ip_script(&String::from_iter(std::iter::once(own).chain(neighbours)))?;
        }
        Ok(Self { middle, hosts, mtu })
    }
}
