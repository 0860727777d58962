//! The kernel's neighbour table. Packets on `xdp` bypass the kernel, so it must be asked to fill a gap.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};

use super::Netlink;
use super::route::family;

/// What the kernel knows of an address on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Neighbour {
    At([u8; 6]),
    Unknown,
    /// It has been asked for in vain.
    Silent,
}

impl Neighbour {
    pub(crate) fn read(netlink: &mut Netlink, interface: u32, ip: IpAddr) -> Self {
        match netlink.request(Message::GetNeighbour(entry(interface, ip)), 0) {
            Ok(Some(Message::NewNeighbour(found)))
                if found.header.state == NeighbourState::Failed =>
            {
                Self::Silent
            }
            // The kernel reports a MAC address only while it trusts it.
            Ok(Some(Message::NewNeighbour(found))) => {
                found.attributes.iter().find_map(mac_address).map_or(Self::Unknown, Self::At)
            }
            _ => Self::Unknown,
        }
    }

    /// Has the kernel act as if it had a packet for `ip`: it asks, or checks an entry that is stale.
    pub(crate) fn solicit(netlink: &mut Netlink, interface: u32, ip: IpAddr) -> io::Result<()> {
        // The request would also make a permanent entry an ordinary one.
        if let Ok(Some(Message::NewNeighbour(found))) =
            netlink.request(Message::GetNeighbour(entry(interface, ip)), 0)
            && !matches!(
                found.header.state,
                NeighbourState::None | NeighbourState::Stale | NeighbourState::Failed
            )
        {
            return Ok(());
        }
        let mut request = entry(interface, ip);
        (request.header.flags, request.header.state) = (NeighbourFlags::Use, NeighbourState::None);
        netlink.request(Message::NewNeighbour(request), NLM_F_CREATE).map(drop)
    }
}

fn entry(interface: u32, ip: IpAddr) -> NeighbourMessage {
    let mut entry = NeighbourMessage::default();
    (entry.header.family, entry.header.ifindex) = (family(ip), interface);
    entry.attributes.push(NeighbourAttribute::Destination(match ip {
        IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
        IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
    }));
    entry
}

fn mac_address(attribute: &NeighbourAttribute) -> Option<[u8; 6]> {
    let NeighbourAttribute::LinkLayerAddress(mac) = attribute else { return None };
    mac[..].try_into().ok()
}
