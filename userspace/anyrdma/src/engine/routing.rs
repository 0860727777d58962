//! Which link, and which headers, lead to a peer.

use std::net::IpAddr;

use anyrdma_protocol::ub::{self, Eid};
use anyrdma_protocol::wire::ip::Envelope;
use anyrdma_protocol::wire::roce::{Mtu, Qpn};

use super::{Engine, Runtime};
use crate::link::{Route, Way, shm};
use crate::{Error, LinkKind, Result, host};

/// Our address, and the peer's.
type Hosts = (IpAddr, IpAddr);

impl Runtime {
    /// The addresses that packets to `peer` carry. On a network, the kernel has a route for them.
    pub(crate) fn hosts_toward(&self, source: Option<IpAddr>, peer: IpAddr) -> Result<Hosts> {
        let interface = &self.present().clone();
        if self.link == LinkKind::Shm {
            // Where it is our own address, loopback may well be another namespace's too.
            let own = interface.own_hosts(peer).filter(|_| !interface.addresses.contains(&peer));
            return own.map_or_else(|| interface.hosts(source, None, peer), Ok);
        }
        let hosts = host::hosts_toward(&self.netlink, interface, source, peer)?;
        self.check_allowed(hosts.1)?;
        host::is_local(&self.netlink, interface, hosts, self.mtu()).map(|_| hosts)
    }

    fn check_allowed(&self, peer: IpAddr) -> Result<()> {
        if self.config.allow.admits(peer) {
            return Ok(());
        }
        Err(Error::unreachable(
            peer,
            "it is not on the allow-list, so its answers would be dropped; add it to the allow setting",
        ))
    }

    /// Finds the way to the queue pair, or with `None` to any, and records it for RoCE.
    pub(crate) fn route(&self, hosts: Hosts, qpn: Option<Qpn>, mtu: Mtu) -> Result<Route> {
        let way = self.way(hosts, qpn.map(Qpn::slot), mtu)?;
        self.with(|engine| engine.links.set_route(way))
    }

    pub(crate) fn ub_route(
        &self,
        source: Option<IpAddr>,
        (peer, eid): (IpAddr, Eid),
        mtu: Mtu,
    ) -> Result<ub::Route> {
        let hosts = match self.link {
            LinkKind::Shm => self.interface.hosts(source, None, peer)?,
            _ => self.hosts_toward(source, peer)?,
        };
        let way = self.way(hosts, Some(eid.slot()), mtu)?;
        self.check_tags(way.link)?;
        self.with(|engine| engine.links.ub_route(way)).ok_or(Error::UbPort)
    }

    pub(super) fn check_tags(&self, link: LinkKind) -> Result<()> {
        if link == LinkKind::Udp { self.config.check_for_udp() } else { Ok(()) }
    }

    fn way(&self, (source, peer): Hosts, slot: Option<u8>, mtu: Mtu) -> Result<Way> {
        self.check_allowed(peer)?;
        let interface = &self.present().clone();
        let way = |link, macs: ([u8; 6], [u8; 6])| {
            let problem =
                || format!("this end uses {source}; give both ends addresses of one IP version");
            let envelope = Envelope::new((macs.0, source), (macs.1, peer));
            let envelope = envelope.ok_or_else(|| Error::unreachable(peer, problem()))?;
            Ok(Way { link, envelope, prefers_shm: false })
        };
        let in_memory = |engine: &Engine| {
            let macs = (shm::mac_of(engine.links.intake.slot), shm::mac_of(slot.unwrap_or(0)));
            way(LinkKind::Shm, macs)
        };
        let by_socket = way(LinkKind::Udp, Default::default())?;
        if self.link == LinkKind::Shm {
            return self.with(|engine| engine.check_in_memory(peer).and(in_memory(engine)));
        }
        // XDP never sees what a host sends to itself.
        let is_local = host::is_local(&self.netlink, interface, (source, peer), mtu)?;
        if is_local || self.link == LinkKind::Udp {
            return self.with(|engine| {
                if let Err(problem) = &engine.switchboard {
                    return Err(Error::Port(problem.clone()));
                }
                match (engine.links.shm().filter(|_| is_local), slot) {
                    (Some(shm), Some(slot)) if shm.member.knows(slot) => in_memory(engine),
                    (Some(_), None) => Ok(Way { prefers_shm: true, ..by_socket }),
                    _ => Ok(by_socket),
                }
            });
        }
        let mac = host::next_hop(&self.netlink, interface, source, peer, mtu)?;
        way(self.link, (interface.mac, mac))
    }
}

impl Engine {
    fn check_in_memory(&mut self, peer: IpAddr) -> Result<()> {
        self.links.named_memory().map_or(Ok(()), |member| member.check_reaches(peer))
    }
}
