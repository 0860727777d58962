//! Two hosts and a cable.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::{Error, Namespace};

/// A namespace with one interface, and an address of each version from the benchmarking ranges.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Host {
    /// Where it lives.
    pub namespace: Namespace,
    /// 198.18.0.N/24.
    pub ipv4: IpAddr,
    /// 2001:2::N/64.
    pub ipv6: IpAddr,
}

impl Host {
    fn new(number: u8) -> Result<Self, Error> {
        Ok(Self {
            namespace: Namespace::new()?,
            ipv4: Ipv4Addr::new(198, 18, 0, number).into(),
            ipv6: Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, number.into()).into(),
        })
    }

    fn bring_up(&self, interface: &str) -> Result<(), Error> {
        self.namespace.ip(["address", "add", &format!("{}/24", self.ipv4), "dev", interface])?;
        // A host with IPv6 turned off still has IPv4.
        let _ = self.namespace.ip([
            "address",
            "add",
            &format!("{}/64", self.ipv6),
            "dev",
            interface,
            "nodad",
        ]);
        self.namespace.ip(["link", "set", "dev", interface, "up"]).map(drop)
    }
}

/// The veth pair between two hosts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Wiring {
    /// Its name at both ends: `eth0` by default.
    pub interface: String,
    /// 1500 by default.
    pub mtu: u32,
    /// Queues in each direction: one by default.
    pub queues: u32,
}

impl Default for Wiring {
    fn default() -> Self {
        Self { interface: "eth0".to_owned(), mtu: 1500, queues: 1 }
    }
}

/// Two hosts, numbered 1 and 2, joined by a veth pair.
#[derive(Clone, Debug)]
pub struct Pair {
    /// Host 1.
    pub a: Host,
    /// Host 2.
    pub b: Host,
}

impl Pair {
    /// Creates both hosts, with their interfaces up.
    pub fn new(wiring: &Wiring) -> Result<Self, Error> {
        let (a, b) = (Host::new(1)?, Host::new(2)?);
        let (mtu, queues, far_side) =
            (wiring.mtu.to_string(), wiring.queues.to_string(), b.namespace.path());
        let end = [
            "name",
            &wiring.interface,
            "mtu",
            &mtu,
            "numrxqueues",
            &queues,
            "numtxqueues",
            &queues,
        ];
        a.namespace.ip([
            &["link", "add"][..],
            &end,
            &["type", "veth", "peer"],
            &end,
            &["netns", &far_side],
        ]
        .concat())?;
        a.bring_up(&wiring.interface)?;
        b.bring_up(&wiring.interface)?;
        Ok(Self { a, b })
    }
}
