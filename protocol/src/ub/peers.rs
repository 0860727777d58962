//! The endpoints that we have imported something from, or have a channel to.

use std::net::IpAddr;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::{Eid, Error, Route, limits};
use crate::wire::roce::Mtu;

/// Names a peer, for as long as it is imported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(u32);

/// A snapshot of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerStatus {
    /// The link of its route.
    pub link: u8,
    /// The largest payload of a packet to it.
    pub mtu: Mtu,
    /// The channels that new work for it can take without a set-up.
    pub channels: usize,
    /// The sum of its channels' congestion windows, in packets.
    pub window: u32,
}

#[derive(Debug)]
pub(super) struct Peer {
    pub(super) eid: Eid,
    pub(super) route: Route,
    pub(super) mtu: Mtu,
    /// The channel group.
    pub(super) members: Box<[Option<u32>]>,
    pub(super) next_member: u8,
    /// Imports, channels and unfinished requests.
    users: usize,
}

#[derive(Debug, Default)]
pub(super) struct Peers {
    table: Slab<Peer>,
    by_name: FxHashMap<(Eid, (IpAddr, IpAddr)), PeerId>,
}

impl Peers {
    /// Finds or adds a peer, and counts one more user of it.
    pub(super) fn join(
        &mut self,
        eid: Eid,
        route: &Route,
        mtu: Mtu,
        members: u8,
    ) -> Result<PeerId, Error> {
        let name = (eid, route.envelope.addresses());
        if let Some(&id) = self.by_name.get(&name) {
            self.hold(id)?;
            return Ok(id);
        }
        Error::check_limit("Unified Bus peers", self.table.len() + 1, limits::PEERS)?;
        let members = vec![None; members.into()].into();
        let peer = Peer { eid, route: route.clone(), mtu, members, next_member: 0, users: 1 };
        let id = PeerId(self.table.insert(peer) as u32);
        self.by_name.insert(name, id);
        Ok(id)
    }

    pub(super) fn routes(&self) -> impl Iterator<Item = &Route> {
        self.table.iter().map(|(_, peer)| &peer.route)
    }

    #[inline]
    pub(super) fn get(&mut self, id: PeerId) -> Result<&mut Peer, Error> {
        self.table.get_mut(id.0 as usize).ok_or(Error::Unknown("peer"))
    }

    #[inline]
    pub(super) fn hold(&mut self, id: PeerId) -> Result<(), Error> {
        self.get(id).map(|peer| peer.users += 1)
    }

    #[inline]
    pub(super) fn let_go(&mut self, id: PeerId) {
        let Ok(peer) = self.get(id) else { return };
        peer.users -= 1;
        if peer.users == 0 {
            let peer = self.table.remove(id.0 as usize);
            self.by_name.remove(&(peer.eid, peer.route.envelope.addresses()));
        }
    }
}
