//! From a peer's IP address to the way there.

use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyrdma_protocol::wire::roce::Mtu;
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteMetric, RouteType, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::interface::is_link_local;
use super::{Interface, Neighbour, Netlink};
use crate::{Error, Result};

/// Long enough for the kernel's three solicitations, a second apart.
const NEIGHBOUR_TIMEOUT: Duration = Duration::from_millis(3200);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Route {
    pub(super) interface: u32,
    gateway: Option<IpAddr>,
    mtu: Option<u32>,
    source: Option<IpAddr>,
    is_local: bool,
}

impl Route {
    fn check_mtu(&self, peer: IpAddr, mtu: Mtu) -> Result<()> {
        match self.mtu.filter(|&limit| Mtu::fitting(limit) < Some(mtu)) {
            Some(limit) => Err(Error::unreachable(
                peer,
                format!(
                    "its route has MTU {limit}, too small for path MTU {mtu}; lower the mtu setting"
                ),
            )),
            None => Ok(()),
        }
    }
}

/// Checks that the kernel would take packets of `mtu` to `peer`, and says whether that is this host.
pub(crate) fn is_local(
    netlink: &Mutex<Netlink>,
    interface: &Interface,
    (source, peer): (IpAddr, IpAddr),
    mtu: Mtu,
) -> Result<bool> {
    let netlink = &mut lock(netlink);
    let route = preferred(netlink, interface, (source, peer))?;
    if interface.owns_addresses && (route.is_local || interface.addresses.contains(&peer)) {
        return Err(Error::unreachable(
            peer,
            "it is on this host, and an endpoint with an address of its own reaches only others; leave address at auto",
        ));
    }
    if route.is_local && !netlink.has_loopback {
        netlink.has_loopback =
            Interface::list(netlink)?.iter().any(|it| it.is_loopback && it.is_up);
        if !netlink.has_loopback {
            return Err(Error::unreachable(
                peer,
                "it is on this host, whose loopback interface is down; run: ip link set lo up",
            ));
        }
    }
    route.check_mtu(peer, mtu).map(|()| route.is_local)
}

/// The addresses that packets to `peer` carry, ours first. Loopback stands for the interface itself.
pub(crate) fn hosts_toward(
    netlink: &Mutex<Netlink>,
    interface: &Interface,
    source: Option<IpAddr>,
    peer: IpAddr,
) -> Result<(IpAddr, IpAddr)> {
    if let Some(hosts) = interface.own_hosts(peer) {
        return Ok(hosts);
    }
    let scope = Some(interface.index).filter(|_| is_link_local(peer));
    interface.hosts(source, lookup(&mut lock(netlink), peer, None, scope)?.source, peer)
}

pub(crate) fn lock(netlink: &Mutex<Netlink>) -> MutexGuard<'_, Netlink> {
    netlink.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The kernel's choice. It refuses a source that it does not have.
fn preferred(
    netlink: &mut Netlink,
    interface: &Interface,
    hosts: (IpAddr, IpAddr),
) -> Result<Route> {
    let source = Some(hosts.0).filter(|_| !interface.owns_addresses);
    lookup(netlink, hosts.1, source, Some(interface.index).filter(|_| is_link_local(hosts.1)))
}

/// Tied to an interface, a lookup takes any IPv4 address to be on its link. So a free one comes first.
fn by_interface(
    netlink: &mut Netlink,
    interface: &Interface,
    (source, peer): (IpAddr, IpAddr),
    preferred: Option<Route>,
) -> Option<Route> {
    let is_ours = |route: &Route| route.interface == interface.index;
    let mut tied =
        |source| lookup(netlink, peer, source, Some(interface.index)).ok().filter(is_ours);
    // With a source, IPv6 takes the interface for no more than a hint.
    preferred.filter(is_ours).or_else(|| tied(Some(source))).or_else(|| tied(None))
}

/// The address on the link of `interface` that packets to a peer go to.
pub(crate) fn hop_toward(
    netlink: &mut Netlink,
    interface: &Interface,
    hosts: (IpAddr, IpAddr),
) -> Option<IpAddr> {
    let preferred = preferred(netlink, interface, hosts).ok();
    Some(by_interface(netlink, interface, hosts, preferred)?.gateway.unwrap_or(hosts.1))
}

/// The MAC address that carries packets of `mtu` from `source` on `interface` toward `peer`.
pub(crate) fn next_hop(
    netlink: &Mutex<Netlink>,
    interface: &Interface,
    source: IpAddr,
    peer: IpAddr,
    mtu: Mtu,
) -> Result<[u8; 6]> {
    let preferred = preferred(&mut lock(netlink), interface, (source, peer))?;
    let is_elsewhere = preferred.interface != interface.index;
    let route = by_interface(&mut lock(netlink), interface, (source, peer), Some(preferred));
    route.iter().try_for_each(|route| route.check_mtu(peer, mtu))?;
    let hop = route.map(|route| route.gateway.unwrap_or(peer));
    if let Some(hop) = hop
        && let Some(mac) = resolve(netlink, interface.index, hop)?
    {
        return Ok(mac);
    }
    let name = &interface.name;
    let problem = if is_elsewhere {
        let all = Interface::list(&mut lock(netlink))?;
        let other = all
            .iter()
            .find(|other| other.index == preferred.interface)
            .map_or("another interface", |other| &other.name);
        format!("its route leaves by {other}, not {name}; use --iface {other}")
    } else {
        let (protocol, hop) =
            (if peer.is_ipv4() { "ARP" } else { "neighbour discovery" }, hop.unwrap_or(peer));
        format!(
            "{hop} does not answer {protocol} on {name}; check the address, and that the host and the link are up"
        )
    };
    Err(Error::unreachable(peer, problem))
}

pub(super) fn lookup(
    netlink: &mut Netlink,
    peer: IpAddr,
    source: Option<IpAddr>,
    interface: Option<u32>,
) -> Result<Route> {
    let mut request = RouteMessage::default();
    let bits = if peer.is_ipv4() { 32 } else { 128 };
    (request.header.address_family, request.header.destination_prefix_length) =
        (family(peer), bits);
    request.header.source_prefix_length = source.map_or(0, |_| bits);
    request.attributes.push(RouteAttribute::Destination(peer.into()));
    request.attributes.extend(source.map(|source| RouteAttribute::Source(source.into())));
    request.attributes.extend(interface.map(RouteAttribute::Oif));
    let Ok(Some(Message::NewRoute(route))) = netlink.request(Message::GetRoute(request), 0) else {
        return Err(Error::unreachable(
            peer,
            format!(
                "there is no route to it; check the address, or run: ip route add {peer} via GATEWAY"
            ),
        ));
    };
    match route.header.kind {
        RouteType::Unicast => Ok(parse(&route)),
        RouteType::Local => Ok(Route { is_local: true, ..parse(&route) }),
        _ => Err(Error::unreachable(peer, "it is not the address of a single host")),
    }
}

pub(super) fn default_interface(netlink: &mut Netlink) -> Option<u32> {
    let routes = netlink.dump(Message::GetRoute(RouteMessage::default())).ok()?;
    routes.iter().find_map(|message| {
        let Message::NewRoute(route) = message else { return None };
        let RouteHeader { destination_prefix_length, table, kind, .. } = route.header;
        let is_default = (destination_prefix_length, table, kind)
            == (0, RouteHeader::RT_TABLE_MAIN, RouteType::Unicast);
        is_default.then(|| parse(route).interface)
    })
}

fn parse(message: &RouteMessage) -> Route {
    let mut route = Route::default();
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Oif(index) => route.interface = *index,
            RouteAttribute::Gateway(RouteAddress::Inet(ip))
            | RouteAttribute::Via(RouteVia::Inet(ip)) => route.gateway = Some((*ip).into()),
            RouteAttribute::Gateway(RouteAddress::Inet6(ip))
            | RouteAttribute::Via(RouteVia::Inet6(ip)) => route.gateway = Some((*ip).into()),
            RouteAttribute::PrefSource(RouteAddress::Inet(ip)) => route.source = Some((*ip).into()),
            RouteAttribute::PrefSource(RouteAddress::Inet6(ip)) => {
                route.source = Some((*ip).into())
            }
            RouteAttribute::Metrics(metrics) => {
                route.mtu = metrics.iter().find_map(|metric| match metric {
                    RouteMetric::Mtu(mtu) => Some(*mtu),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    route
}

fn resolve(netlink: &Mutex<Netlink>, interface: u32, hop: IpAddr) -> Result<Option<[u8; 6]>> {
    let (deadline, mut pause) = (Instant::now() + NEIGHBOUR_TIMEOUT, Duration::from_micros(100));
    while Instant::now() < deadline {
        if let Neighbour::At(mac) = Neighbour::read(&mut lock(netlink), interface, hop) {
            return Ok(Some(mac));
        }
        let asked = Neighbour::solicit(&mut lock(netlink), interface, hop);
        asked.map_err(Error::system(format!("have the kernel resolve {hop}")))?;
        sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
    Ok(None)
}

pub(super) fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}
