//! An engine's links, and the route to each peer.

use std::net::IpAddr;
use std::os::fd::RawFd;

use anyrdma_protocol::Instant;
use anyrdma_protocol::memory::Fault;
use anyrdma_protocol::roce::{self, Device, Outlet, RouteId, Transmit};
use anyrdma_protocol::wire::ip::Envelope;
use rustc_hash::FxHashMap;

use super::{Inlet, Link, LinkCounters, LinkKind};
use crate::Result;
use crate::capture::Capture;

/// Routes are kept for good, since posted datagrams may outlive their destination's handle.
const MAX_ROUTES: u32 = 1 << 20;

struct Route {
    link: usize,
    envelope: Envelope,
}

pub(crate) struct Links {
    /// In order of preference.
    links: Vec<Box<dyn Link>>,
    routes: Vec<Route>,
    /// By source and peer address.
    route_ids: FxHashMap<(IpAddr, IpAddr), RouteId>,
    counters: LinkCounters,
    pub(crate) capture: Capture,
}

impl Links {
    pub(crate) fn new(links: Vec<Box<dyn Link>>, capture: Capture) -> Self {
        Self {
            links,
            routes: Vec::new(),
            route_ids: FxHashMap::default(),
            counters: LinkCounters::default(),
            capture,
        }
    }

    /// Adds the route between two addresses, or renews it for all who use it.
    pub(crate) fn set_route(
        &mut self,
        source: IpAddr,
        peer: IpAddr,
        envelope: Envelope,
    ) -> Result<RouteId> {
        // Every link reaches every peer that the kernel has a route to, so the first one serves.
        let route = Route { link: 0, envelope };
        if let Some(&id) = self.route_ids.get(&(source, peer)) {
            self.routes[id.0 as usize] = route;
            return Ok(id);
        }
        let id = RouteId(self.routes.len() as u32);
        if id.0 == MAX_ROUTES {
            return Err(roce::Error::Limit {
                what: "peer addresses",
                asked: u64::from(MAX_ROUTES) + 1,
                limit: MAX_ROUTES,
            }
            .into());
        }
        self.routes.push(route);
        self.route_ids.insert((source, peer), id);
        Ok(id)
    }

    pub(crate) fn kind_of(&self, route: RouteId) -> LinkKind {
        self.links[self.routes[route.0 as usize].link].kind()
    }

    pub(crate) fn kinds(&self) -> Vec<LinkKind> {
        self.links.iter().map(|link| link.kind()).collect()
    }

    pub(crate) fn max_window(&self) -> u32 {
        self.links.iter().map(|link| link.max_window()).min().unwrap_or(1)
    }

    pub(crate) fn descriptors(&self) -> Vec<RawFd> {
        self.links.iter().flat_map(|link| link.descriptors()).collect()
    }

    pub(crate) fn counters(&self) -> LinkCounters {
        let mut counters = self.counters;
        self.links.iter().for_each(|link| link.count(&mut counters));
        counters
    }

    #[inline]
    pub(crate) fn receive(&mut self, now: Instant, device: &mut Device) -> usize {
        let mut inlet =
            Inlet { now, device, capture: &mut self.capture, counters: &mut self.counters };
        self.links.iter_mut().map(|link| link.receive(&mut inlet)).sum()
    }

    #[inline]
    pub(crate) fn flush(&mut self, now: Instant) {
        self.links.iter_mut().for_each(|link| link.flush(now));
    }

    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.links.iter().any(|link| link.has_backlog())
    }
}

impl Outlet for Links {
    #[inline]
    fn has_room(&mut self, route: RouteId) -> bool {
        self.links[self.routes[route.0 as usize].link].has_room()
    }

    #[inline]
    fn send(&mut self, packet: &Transmit<'_>) -> Result<(), Fault> {
        let route = &self.routes[packet.route.0 as usize];
        self.links[route.link].stage(&route.envelope, packet, &mut self.capture)
    }
}
