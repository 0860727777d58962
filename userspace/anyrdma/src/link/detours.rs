//! Where packets go when that is not, or not only, where their envelope says.
//!
//! Envelopes lie in many connections. So a changed next hop, and any further rails, are kept here.

use std::net::IpAddr;

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

/// The most interfaces of one endpoint.
pub(crate) const MAX_RAILS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hop {
    /// The position of its interface among the endpoint's.
    pub(crate) rail: usize,
    /// Ours, and the neighbour's.
    pub(crate) macs: [[u8; 6]; 2],
}

/// By peer. None is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Detours(pub(crate) FxHashMap<IpAddr, ArrayVec<Hop, MAX_RAILS>>);

impl Detours {
    /// Paths take a peer's rails in turn.
    #[inline]
    pub(super) fn hop(&self, peer: IpAddr, path: usize) -> Option<&Hop> {
        let hops = Some(&self.0).filter(|all| !all.is_empty())?.get(&peer)?;
        hops.get(path.checked_rem(hops.len())?)
    }
}
