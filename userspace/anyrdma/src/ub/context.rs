//! Where every other Unified Bus object comes from.

use std::net::IpAddr;

use super::address::Home;
use super::remote::Peer;
use super::{
    Eid, GroupPolicy, Jetty, JettyAddress, JettyGroup, JettyOptions, Jfc, Jfr, RemoteJetty,
    RemoteSegment, Segment, SegmentAddress,
};
use crate::api::Handle;
use crate::{Access, Domain, Region, Result};

/// An endpoint's Unified Bus, as one protection domain sees it.
#[derive(Clone, Debug)]
pub struct Context {
    pub(super) domain: Domain,
    pub(super) home: Home,
}

impl Domain {
    /// Starts Unified Bus on the endpoint, unless it runs already. Its requests may use this
    /// domain's regions.
    pub fn ub(&self) -> Result<Context> {
        let (eid, mtu) = self.handle.start_ub()?;
        let ip = self.handle.present().addresses[0];
        Ok(Context { domain: self.clone(), home: Home { ip, eid, mtu } })
    }
}

impl Context {
    pub(super) fn handle(&self) -> &Handle {
        &self.domain.handle
    }

    /// The endpoint's name, which no later endpoint has.
    pub fn eid(&self) -> Eid {
        self.home.eid
    }

    /// Chooses which of the interface's addresses peers are told, in place of its first. It holds
    /// for the objects that are made from here on.
    pub fn bind(&mut self, ip: IpAddr) -> Result<()> {
        self.handle().present().check_has(ip)?;
        self.home.ip = ip;
        Ok(())
    }

    /// How many channels the endpoint has established.
    pub fn channels(&self) -> usize {
        self.handle().with_ub(|ub, _| ub.channels().0)
    }

    /// A completion queue. Work counts against `capacity` from its posting until it has been
    /// polled, so the queue cannot overflow.
    pub fn jfc(&self, capacity: u32) -> Result<Jfc> {
        Jfc::new(self.handle(), capacity)
    }

    /// A queue of `depth` receives, for jetties to share. They complete on `jfc`.
    pub fn jfr(&self, jfc: &Jfc, depth: u32) -> Result<Jfr> {
        Jfr::new(self, jfc, depth)
    }

    /// A jetty whose work completes on `jfc`.
    pub fn jetty(&self, jfc: &Jfc, options: JettyOptions) -> Result<Jetty> {
        Jetty::new(self, jfc, options)
    }

    /// One address for up to 32 jetties, all ROI or all UNO. Each message goes to one of them.
    pub fn jetty_group<'a>(
        &self,
        members: impl IntoIterator<Item = &'a Jetty>,
        policy: GroupPolicy,
    ) -> Result<JettyGroup> {
        JettyGroup::new(self, members, policy)
    }

    /// Allocates `len` zeroed bytes, and registers them.
    pub fn segment(&self, len: usize, access: Access) -> Result<Segment> {
        self.export(self.domain.region(len, access)?)
    }

    /// Opens a region of this domain to Unified Bus too, with the rights that it has.
    pub fn export(&self, region: Region) -> Result<Segment> {
        Segment::new(self, region)
    }

    /// Makes a peer's jetty or group usable in requests.
    ///
    /// Nothing is sent to the peer. This asks the kernel for the route and the next hop, which may
    /// take three seconds to fail.
    pub fn import_jetty(&self, address: &JettyAddress) -> Result<RemoteJetty> {
        Ok(RemoteJetty { peer: Peer::import(self, &address.home)?, recipient: address.recipient })
    }

    /// Makes a peer's segment usable in requests, and for loads and stores. It too sends nothing.
    pub fn import_segment(&self, address: &SegmentAddress) -> Result<RemoteSegment> {
        Ok(RemoteSegment { peer: Peer::import(self, &address.home)?, start: address.start })
    }
}
