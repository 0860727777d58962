//! Finding the interface to use, and checking that it can carry RDMA.

use std::io;
use std::net::IpAddr;

use anyrdma_protocol::plugin::unknown;
use anyrdma_protocol::wire::roce::Mtu;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp, XdpAttached,
};

use super::{Netlink, ethtool, route};
use crate::{Config, Error, Result};

/// An interface, as it was when it was looked up.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) index: u32,
    pub(crate) mac: [u8; 6],
    pub(crate) mtu: u32,
    /// IPv4 first, then IPv6, with link-local addresses last.
    pub(crate) addresses: Vec<IpAddr>,
    /// Whether those are an endpoint's own, which the kernel does not have.
    pub(crate) owns_addresses: bool,
    /// Those in use, or all that are allocated if the driver cannot say.
    pub(crate) receive_queues: u32,
    /// In bits per second.
    pub(crate) speed: Option<u64>,
    pub(crate) is_ethernet: bool,
    pub(crate) is_veth: bool,
    pub(crate) has_xdp_program: bool,
    pub(super) is_loopback: bool,
    pub(super) is_up: bool,
    /// Whether it is up, and so is the other end of its cable.
    pub(crate) has_carrier: bool,
}

impl Interface {
    /// The one that the settings choose. On a named memory it only lends the endpoint its addresses.
    pub(crate) fn for_endpoint(
        netlink: &mut Netlink,
        config: &Config,
        peer: Option<IpAddr>,
    ) -> Result<Self> {
        // A dual-stack socket gives IPv4 addresses in IPv6's form, which no route matches.
        let (name, peer) = (config.iface.as_deref(), peer.map(|ip| ip.to_canonical()));
        if config.named_memory().is_none() {
            return Self::select(netlink, name, peer, &config.address);
        }
        let mut lender = Self::select(netlink, name, None, &[])
            .or_else(|error| Self::select(netlink, name, peer, &[]).map_err(|_| error))?;
        lender.addresses.sort_by_key(|ip| (ip.is_ipv6(), is_link_local(*ip), ip.is_loopback()));
        Ok(Self { mtu: u32::from(u16::MAX), speed: None, ..lender })
    }

    /// That one first, with its rails and their path MTU.
    pub(crate) fn rails(
        netlink: &mut Netlink,
        config: &Config,
        peer: Option<IpAddr>,
    ) -> Result<(Vec<Self>, Mtu)> {
        let rails = Self::for_endpoint(netlink, config, peer)?.with_rails(netlink, config)?;
        Self::common_path_mtu(&rails, config.mtu).map(|mtu| (rails, mtu))
    }

    /// This one and the rails that the settings name, which all get its addresses.
    fn with_rails(self, netlink: &mut Netlink, config: &Config) -> Result<Vec<Self>> {
        let mut rails = vec![self];
        if config.rails.is_empty() || config.named_memory().is_some() {
            return Ok(rails);
        }
        let all = Self::list(netlink)?;
        for name in &config.rails {
            if !rails.iter().any(|rail| rail.name == *name) {
                let Self { addresses, owns_addresses, .. } = rails[0].clone();
                rails.push(
                    Self { addresses, owns_addresses, ..named(&all, name)?.clone() }
                        .ready(netlink)?,
                );
            }
        }
        Ok(rails)
    }

    /// The named interface, or else the one that leads to `peer`, or else the obvious one. Any `own`
    /// addresses take the place of its.
    fn select(
        netlink: &mut Netlink,
        name: Option<&str>,
        peer: Option<IpAddr>,
        own: &[IpAddr],
    ) -> Result<Self> {
        let all = Self::list(netlink)?;
        let chosen = match (name, peer) {
            (Some(name), _) => named(&all, name)?,
            (None, Some(peer)) => {
                let index = route::lookup(netlink, peer, None, None)?.interface;
                // The route to an address of this host is by loopback, but its GID is not there.
                let owner = all.iter().find(|interface| interface.addresses.contains(&peer));
                let found = owner.or(all.iter().find(|interface| interface.index == index));
                found.ok_or_else(|| {
                    Error::unreachable(peer, "its route has no interface; name one with --iface")
                })?
            }
            (None, None) => obvious(&all, route::default_interface(netlink))?,
        };
        let mut chosen = chosen.clone();
        for ip in own {
            if let Some(Self { name, .. }) = all.iter().find(|it| it.addresses.contains(ip)) {
                return Err(Error::Config(format!(
                    "{name} has the address {ip} already; choose a free one, or leave address at auto to share it"
                )));
            }
        }
        if !own.is_empty() {
            (chosen.addresses, chosen.owns_addresses) = (own.to_vec(), true);
            chosen.addresses.sort();
        }
        chosen.ready(netlink)
    }

    /// Checks it, and adds what its driver says.
    fn ready(self, netlink: &Netlink) -> Result<Self> {
        if let Some(problem) = self.problem() {
            return Err(Error::interface(&self.name, problem));
        }
        let receive_queues =
            ethtool::receive_queues(netlink, &self.name).unwrap_or(self.receive_queues.max(1));
        Ok(Self { receive_queues, speed: ethtool::speed(netlink, &self.name), ..self })
    }

    /// Takes over what may change while an endpoint has it. `None` if it is gone.
    pub(crate) fn refresh(&mut self, now: Option<&Self>) {
        self.has_carrier = now.is_some_and(|now| now.has_carrier);
        let Some(now) = now else { return };
        (self.mac, self.mtu) = (now.mac, now.mtu);
        // One that goes down loses its IPv6 addresses, and mostly gets them back.
        if now.has_carrier && !now.addresses.is_empty() && !self.owns_addresses {
            self.addresses.clone_from(&now.addresses);
        }
    }

    /// The path MTU: `wanted` if the interfaces carry it, and by default the largest that all do.
    fn common_path_mtu(rails: &[Self], wanted: Option<Mtu>) -> Result<Mtu> {
        rails.iter().try_fold(Mtu::MAX, |least, rail| Ok(least.min(rail.path_mtu(wanted)?)))
    }

    fn path_mtu(&self, wanted: Option<Mtu>) -> Result<Mtu> {
        let Self { name, mtu, .. } = self;
        let fitting = Mtu::fitting(*mtu);
        let chosen = wanted.or(fitting).unwrap_or(Mtu::MIN);
        if Some(chosen) > fitting {
            let needed = chosen.bytes() + Mtu::OVERHEAD;
            return Err(Error::Config(format!(
                "{name} has MTU {mtu}, too small for path MTU {chosen}; lower the mtu setting, or run: ip link set {name} mtu {needed}"
            )));
        }
        Ok(chosen)
    }

    pub(crate) fn check_has(&self, ip: IpAddr) -> Result<()> {
        if self.addresses.contains(&ip) {
            return Ok(());
        }
        Err(Error::interface(
            &self.name,
            format!("does not have the address {ip}; use --iface to name the interface that does"),
        ))
    }

    /// The address to reach `peer` from, where the kernel has no preference among ours.
    fn address_like(&self, peer: IpAddr) -> Option<IpAddr> {
        let same_version =
            self.addresses.iter().copied().filter(|ours| ours.is_ipv4() == peer.is_ipv4());
        same_version.min_by_key(|&ours| is_link_local(ours) != is_link_local(peer))
    }

    /// The addresses that packets to `peer` carry, ours first: `source` if it is ours, else `preferred`.
    pub(crate) fn hosts(
        &self,
        source: Option<IpAddr>,
        preferred: Option<IpAddr>,
        peer: IpAddr,
    ) -> Result<(IpAddr, IpAddr)> {
        let ours = [source, preferred].into_iter().flatten().find(|ip| self.addresses.contains(ip));
        let ours = ours.or(self.address_like(peer)).filter(|ip| ip.is_ipv4() == peer.is_ipv4());
        let name = &self.name;
        let problem =
            || format!("{name} has no address of that IP version; choose another with --iface");
        Ok((ours.ok_or_else(|| Error::unreachable(peer, problem()))?, peer))
    }

    /// What `peer` stands for, if it is loopback or a wildcard: the interface itself.
    pub(crate) fn own_hosts(&self, peer: IpAddr) -> Option<(IpAddr, IpAddr)> {
        let own = self.address_like(peer).unwrap_or(self.addresses[0]);
        (peer.is_loopback() || peer.is_unspecified()).then_some((own, own))
    }

    fn problem(&self) -> Option<String> {
        let name = &self.name;
        if !self.is_up {
            Some(format!("is down; run: ip link set {name} up"))
        } else if self.addresses.is_empty() {
            Some(format!("has no IP address; run: ip address add ADDRESS/PREFIX dev {name}"))
        } else {
            None
        }
    }

    pub(crate) fn list(netlink: &mut Netlink) -> Result<Vec<Self>> {
        let mut list = || {
            let links = netlink.dump(Message::GetLink(LinkMessage::default()))?;
            let addresses = netlink.dump(Message::GetAddress(AddressMessage::default()))?;
            Ok::<_, io::Error>(
                links.iter().filter_map(|link| Self::parse(link, &addresses)).collect(),
            )
        };
        list().map_err(Error::system("list the network interfaces"))
    }

    fn parse(link: &Message, addresses: &[Message]) -> Option<Self> {
        let Message::NewLink(link) = link else { return None };
        let index = link.header.index;
        let mut interface = Self {
            index,
            is_up: link.header.flags.contains(LinkFlags::Up),
            has_carrier: link.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp),
            is_ethernet: link.header.link_layer_type == LinkLayerType::Ether,
            is_loopback: link.header.flags.contains(LinkFlags::Loopback),
            addresses: addresses
                .iter()
                .filter_map(|address| local_address(address, index))
                .collect(),
            ..Self::default()
        };
        interface.addresses.sort_by_key(|address| (address.is_ipv6(), is_link_local(*address)));
        for attribute in &link.attributes {
            match attribute {
                LinkAttribute::IfName(name) => interface.name.clone_from(name),
                LinkAttribute::Mtu(mtu) => interface.mtu = *mtu,
                LinkAttribute::NumRxQueues(queues) => interface.receive_queues = *queues,
                LinkAttribute::LinkInfo(info) => {
                    interface.is_veth = info.contains(&LinkInfo::Kind(InfoKind::Veth))
                }
                LinkAttribute::Xdp(xdp) => {
                    let is_program = |part: &LinkXdp| matches!(part, LinkXdp::Attached(how) if *how != XdpAttached::None);
                    interface.has_xdp_program = xdp.iter().any(is_program);
                }
                LinkAttribute::Address(mac) => {
                    interface.mac = mac[..].try_into().unwrap_or_default()
                }
                _ => {}
            }
        }
        Some(interface)
    }
}

pub(crate) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// Where a message has both a local address and a plain one, the plain one is the far end's.
fn local_address(message: &Message, index: u32) -> Option<IpAddr> {
    let Message::NewAddress(message) = message else { return None };
    let candidates = message.attributes.iter().filter_map(|attribute| match attribute {
        AddressAttribute::Local(address) => Some((0, *address)),
        AddressAttribute::Address(address) => Some((1, *address)),
        _ => None,
    });
    Some(candidates.min().filter(|_| message.header.index == index)?.1)
}

fn named<'a>(all: &'a [Interface], name: &str) -> Result<&'a Interface> {
    let names = all.iter().map(|interface| &*interface.name);
    let found = all.iter().find(|interface| interface.name == name);
    found.ok_or_else(|| Error::Config(unknown("interface", name, names)))
}

fn obvious(all: &[Interface], default_route: Option<u32>) -> Result<&Interface> {
    let mut usable: Vec<_> = all.iter().filter(|interface| interface.problem().is_none()).collect();
    // Every interface that is up gets a link-local address, so having only that says little.
    let rank = |interface: &&Interface| {
        (interface.is_loopback, is_link_local(interface.addresses[0]), !interface.is_ethernet)
    };
    let best = usable.iter().map(rank).min();
    usable.retain(|interface| Some(rank(interface)) == best);
    let by_route = usable.iter().find(|interface| Some(interface.index) == default_route);
    match (by_route, &usable[..]) {
        (Some(interface), _) | (None, [interface]) => Ok(interface),
        (None, []) => Err(Error::Config("no interface is up and has an IP address; set one up, for example with: ip link set lo up".to_owned())),
        (None, _) => {
            let names: Vec<_> = usable.iter().map(|interface| &*interface.name).collect();
            Err(Error::Config(format!("several interfaces would do ({}); choose one with --iface or ANYRDMA_IFACE", names.join(", "))))
        }
    }
}
