//! Imported endpoints and jetties.

use std::sync::Arc;

use anyrdma_protocol::ub::{PeerId, Recipient};

use super::address::Home;
use super::{Context, Eid};
use crate::api::Handle;
use crate::engine::now;
use crate::{LinkKind, Mtu, Result};

/// One import of an endpoint.
#[derive(Debug)]
pub(super) struct Peer {
    pub(super) handle: Handle,
    pub(super) id: PeerId,
    pub(super) eid: Eid,
}

/// What carries the traffic to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The link.
    pub link: LinkKind,
    /// The largest payload of a packet.
    pub mtu: Mtu,
    /// The channels that new requests can take without a set-up.
    pub channels: usize,
    /// The sum of their congestion windows, in packets.
    pub window: u32,
}

impl Peer {
    pub(super) fn import(context: &Context, theirs: &Home) -> Result<Arc<Self>> {
        let (handle, ours) = (context.handle(), &context.home);
        let source = Some(ours.ip).filter(|ip| ip.is_ipv4() == theirs.ip.is_ipv4());
        let route = handle.ub_route(source, (theirs.ip, theirs.eid), ours.mtu.min(theirs.mtu))?;
        let id = handle.with_ub(|ub, _| ub.import(theirs.eid, route, theirs.mtu))?;
        Ok(Arc::new(Self { handle: handle.clone(), id, eid: theirs.eid }))
    }

    pub(super) fn path(&self) -> Result<Path> {
        let status = self.handle.with_ub(|ub, _| ub.peer_status(now(), self.id))?;
        let link = self.handle.with(|engine| engine.links.kinds()[usize::from(status.link)]);
        Ok(Path { link, mtu: status.mtu, channels: status.channels, window: status.window })
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.handle.release(|engine| engine.ub_parts().0.unimport(self.id));
    }
}

/// A peer's jetty or jetty group, from [`Context::import_jetty`].
#[derive(Clone, Debug)]
pub struct RemoteJetty {
    pub(super) peer: Arc<Peer>,
    pub(super) recipient: Recipient,
}

impl RemoteJetty {
    /// What carries the traffic to it.
    pub fn path(&self) -> Result<Path> {
        self.peer.path()
    }
}
