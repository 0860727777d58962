//! An engine's links, and the route to each peer.

use std::net::IpAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::delivery::Spread;
use anyrdma_protocol::memory::{Fault, Source};
use anyrdma_protocol::multipath::PathId;
use anyrdma_protocol::roce::{self, Device, Outlet, ReceiveSettings, Remote, RouteId, Transmit};
use anyrdma_protocol::ub;
use anyrdma_protocol::wire::ip::Envelope;
use anyrdma_protocol::wire::roce::Qpn;
use rustc_hash::FxHashMap;

use super::shm::{Member, ShmLink};
use super::{
    AnyLink, Detours, Inlet, Intake, Link, LinkCounters, LinkKind, Pacer, Packet, XdpMode,
};
use crate::Result;
use crate::capture::Capture;
use crate::host::Interface;

/// Routes are kept for good, since posted datagrams may outlive their destination's handle.
const MAX_ROUTES: u32 = 1 << 20;
/// `shm` counts as busy for this long after a packet.
const SHM_BUSY: Duration = Duration::from_millis(100);

/// The way to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// Its name, for the device.
    pub id: RouteId,
    /// The most packets to keep in flight on it.
    pub max_window: u32,
    /// How finely its link spreads packets.
    pub spread: Spread,
    packs_short: bool,
}

impl Route {
    /// Tells a connection what its link is like.
    pub fn describe_to(&self, settings: &mut ReceiveSettings) {
        settings.max_window = Some(self.max_window);
        (settings.spread, settings.packs_short) = (self.spread, self.packs_short);
    }
}

/// What a route is made of.
pub(crate) struct Way {
    pub(crate) link: LinkKind,
    pub(crate) envelope: Envelope,
    /// For datagrams to this host: each takes `shm` instead, if its recipient does.
    pub(crate) prefers_shm: bool,
}

struct Entry {
    link: usize,
    envelope: Envelope,
    prefers_shm: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    addresses: (IpAddr, IpAddr),
    /// On `shm`, each endpoint at an address has a route of its own.
    endpoint: Option<[u8; 6]>,
    prefers_shm: bool,
}

pub(crate) struct Links {
    /// The one to other hosts is the first, and `shm` the last.
    links: Vec<AnyLink>,
    routes: Vec<Entry>,
    route_ids: FxHashMap<Key, RouteId>,
    /// How often a route has been asked for again.
    pub(crate) renewals: usize,
    /// The link that last delivered anything.
    latest: usize,
    shm_busy_until: Instant,
    arrivals: u64,
    /// A bit for each link that a flush has work for.
    unflushed: u8,
    pub(crate) counters: LinkCounters,
    pub(crate) intake: Intake,
    pub(crate) capture: Capture,
    pub(crate) pacer: Option<Pacer>,
}

impl Links {
    pub(crate) fn new(links: Vec<AnyLink>, intake: Intake, capture: Capture) -> Self {
        Self {
            unflushed: (1 << links.len()) - 1,
            links,
            routes: Vec::new(),
            route_ids: FxHashMap::default(),
            renewals: 0,
            latest: 0,
            shm_busy_until: Instant::ZERO,
            arrivals: 0,
            counters: LinkCounters::default(),
            intake,
            capture,
            pacer: None,
        }
    }

    fn index_of(&self, kind: LinkKind) -> usize {
        self.links.iter().position(|link| link.kind() == kind).unwrap_or(0)
    }

    #[inline]
    pub(crate) fn shm(&mut self) -> Option<&mut ShmLink> {
        // The caller may send on it.
        self.unflushed |= 1 << (self.links.len() - 1);
        self.links.last_mut()?.as_shm()
    }

    /// Our place in the named memory, if that is the only link.
    pub(crate) fn named_memory(&mut self) -> Option<&mut Member> {
        Some(&mut self.links[0].as_shm()?.member)
    }

    /// `None` if the link cannot carry Unified Bus.
    pub(crate) fn ub_route(&self, Way { link, envelope, .. }: Way) -> Option<ub::Route> {
        self.carries_ub(link)
            .then_some(ub::Route { link: self.intake.links[self.index_of(link)], envelope })
    }

    pub(crate) fn carries_ub(&self, kind: LinkKind) -> bool {
        match kind {
            // That mode leaves a socket sender's packets to our socket.
            LinkKind::Xdp(XdpMode::Generic) => self.links.iter().all(|link| link.carries_ub()),
            _ => self.links[self.index_of(kind)].carries_ub(),
        }
    }

    /// Adds the route between two addresses, or renews it for all who use it.
    pub(crate) fn set_route(&mut self, Way { link, envelope, prefers_shm }: Way) -> Result<Route> {
        let endpoint = (link == LinkKind::Shm).then(|| envelope.destination_mac());
        let key = Key { addresses: envelope.addresses(), endpoint, prefers_shm };
        let (link, packs_short) = (self.index_of(link), link == LinkKind::Shm);
        let (max_window, spread) = (self.links[link].max_window(), self.links[link].spread());
        let route = Entry { link, envelope, prefers_shm };
        if let Some(&id) = self.route_ids.get(&key) {
            self.routes[id.0 as usize] = route;
            self.renewals += 1;
            return Ok(Route { id, max_window, spread, packs_short });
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
        self.route_ids.insert(key, id);
        Ok(Route { id, max_window, spread, packs_short })
    }

    #[inline(always)]
    fn link_to(&mut self, route: RouteId, qpn: Qpn) -> usize {
        let Entry { link, prefers_shm, .. } = self.routes[route.0 as usize];
        match self.links.last_mut().filter(|_| prefers_shm).and_then(Link::as_shm) {
            Some(shm) if shm.member.knows(qpn.slot()) => self.links.len() - 1,
            _ => link,
        }
    }

    pub(crate) fn link_of(&self, route: RouteId) -> usize {
        self.routes[route.0 as usize].link
    }

    pub(crate) fn kind_of(&self, route: RouteId) -> LinkKind {
        self.links[self.link_of(route)].kind()
    }

    pub(crate) fn source_port(&self, link: usize, path: PathId) -> u16 {
        self.links[link].source_port(path)
    }

    pub(crate) fn route_count(&self) -> usize {
        self.routes.len()
    }

    /// RoCE's routes on the link to other hosts.
    pub(crate) fn outward_routes(&self) -> impl Iterator<Item = (RouteId, &Envelope)> {
        let outward = (0..).map(RouteId).zip(&self.routes).filter(|(_, entry)| entry.link == 0);
        outward.map(|(id, entry)| (id, &entry.envelope))
    }

    pub(crate) fn follow(&mut self, rails: &[Interface], detours: Detours) {
        self.intake.addresses.clone_from(&rails[0].addresses);
        self.intake.interface_mtu = rails[0].mtu;
        self.links[0].follow(rails, detours);
    }

    pub(crate) fn kinds(&self) -> Vec<LinkKind> {
        self.links.iter().map(|link| link.kind()).collect()
    }

    pub(crate) fn max_window(&self) -> u32 {
        self.links[0].max_window()
    }

    pub(crate) fn chunk(&self) -> u16 {
        self.links[0].spread().chunk
    }

    /// How many data packets to send now.
    #[inline]
    pub(crate) fn budget(&mut self, now: Instant) -> usize {
        self.links[0].batch().min(self.pacer.as_mut().map_or(usize::MAX, |pacer| pacer.budget(now)))
    }

    /// When the pacer lets data go again, if it holds it back.
    #[inline]
    pub(crate) fn held_until(&self) -> Option<Instant> {
        self.pacer.as_ref()?.held_until()
    }

    pub(crate) fn descriptors(&self) -> Vec<RawFd> {
        self.links.iter().flat_map(|link| link.descriptors()).collect()
    }

    pub(crate) fn counters(&self) -> LinkCounters {
        let mut counters = self.counters;
        self.links.iter().for_each(|link| link.count(&mut counters));
        counters
    }

    /// Delivers a batch from each link. While none has any, it tries up to `looks` times, as long
    /// as that takes no system call.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        now: Instant,
        (device, ub): (&mut Device, Option<&mut ub::Device>),
        will_return: bool,
        looks: usize,
    ) -> usize {
        let Self { links, intake, capture, counters, shm_busy_until, unflushed, .. } = self;
        let mut inlet = Inlet {
            now,
            will_return,
            is_shm_busy: now < *shm_busy_until,
            arrivals: self.arrivals,
            device,
            ub,
            link: 0,
            has_called_kernel: false,
            may_respond: self.pacer.is_none(),
            unflushed,
            intake,
            capture,
            counters,
        };
        let mut count = 0;
        for _ in 0..looks {
            // The link that last had something goes last, so that its next packet waits for no other.
            let mut index = self.latest;
            for _ in 0..links.len() {
                index = if index + 1 == links.len() { 0 } else { index + 1 };
                inlet.link = index as u8;
                if let more @ 1.. = links[index].receive(&mut inlet) {
                    (count, self.latest) = (count + more, index);
                    if links[index].kind() == LinkKind::Shm {
                        *shm_busy_until = now + SHM_BUSY;
                    }
                }
            }
            if count > 0 || inlet.has_called_kernel {
                break;
            }
        }
        self.arrivals += count as u64;
        count
    }

    /// See [`Link::before_sleep`].
    #[inline]
    pub(crate) fn before_sleep(&mut self) -> Option<Instant> {
        self.links.iter_mut().filter_map(|link| link.before_sleep()).min()
    }

    /// For RoCE frames that do not come through a link.
    pub(crate) fn inlet<'a>(&'a mut self, now: Instant, device: &'a mut Device) -> Inlet<'a> {
        let Self { intake, capture, counters, unflushed, .. } = self;
        Inlet {
            now,
            will_return: false,
            is_shm_busy: false,
            arrivals: self.arrivals,
            device,
            ub: None,
            link: 0,
            has_called_kernel: false,
            may_respond: false,
            unflushed,
            intake,
            capture,
            counters,
        }
    }

    #[inline]
    pub(crate) fn flush(&mut self, now: Instant) {
        if self.unflushed != 0 {
            self.flush_links(now);
        }
    }

    #[inline(never)]
    fn flush_links(&mut self, now: Instant) {
        for (index, link) in self.links.iter_mut().enumerate() {
            if self.unflushed & 1 << index != 0 && !link.flush(now) {
                self.unflushed &= !(1 << index);
            }
        }
    }

    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        self.links.iter().any(|link| link.has_backlog())
    }
}

impl Outlet for Links {
    #[inline(always)]
    fn has_room(&mut self, route: RouteId) -> bool {
        let Entry { link, envelope, .. } = &self.routes[route.0 as usize];
        self.links[*link].has_room(envelope)
    }

    #[inline]
    fn has_room_for(&mut self, route: RouteId, qpn: Qpn) -> bool {
        let link = self.link_to(route, qpn);
        match self.links[link].as_shm() {
            Some(shm) => shm.has_room_for(qpn.slot()),
            None => Outlet::has_room(self, route),
        }
    }

    #[inline]
    fn has_room_for_tail(&mut self, route: RouteId, payload_len: u32) -> bool {
        self.links[self.routes[route.0 as usize].link].has_room_for_tail(payload_len)
    }

    #[inline(always)]
    fn send(&mut self, packet: &Transmit<'_>) -> Result<(), Fault> {
        let link = self.link_to(packet.route, packet.header.bth.dest_qp);
        let envelope = &self.routes[packet.route.0 as usize].envelope;
        charge(&mut self.pacer, envelope, packet);
        self.unflushed |= 1 << link;
        self.links[link].stage(envelope, packet, &mut self.capture)
    }

    fn send_run(&mut self, mut packet: Transmit<'_>, count: u32) -> Result<u32, Fault> {
        let Entry { link, envelope, .. } = &self.routes[packet.route.0 as usize];
        self.unflushed |= 1 << link;
        let observers = (&mut self.pacer, &mut self.capture);
        Ok(stage_run(&mut self.links[*link], envelope, (&mut packet, count), observers))
    }

    #[inline(always)]
    fn send_train<'a>(
        &mut self,
        first: &Transmit<'_>,
        writes: impl Iterator<Item = (Remote, Source<'a>)>,
    ) -> u32 {
        let Entry { link, envelope, .. } = &self.routes[first.route.0 as usize];
        match self.links[*link].as_shm() {
            Some(shm) if !goes_singly(&self.pacer, &self.capture) => {
                self.unflushed |= 1 << link;
                shm.writing().send_train(envelope, first, writes)
            }
            _ => 0,
        }
    }
}

impl ub::Outlet for Links {
    #[inline(always)]
    fn has_room(&mut self, route: &ub::Route) -> bool {
        self.links[usize::from(route.link.id)].has_room(&route.envelope)
    }

    #[inline(always)]
    fn send(&mut self, packet: &ub::Transmit<'_>) -> Result<(), Fault> {
        let ub::Route { link, envelope, .. } = packet.route;
        charge(&mut self.pacer, envelope, packet);
        self.unflushed |= 1 << link.id;
        self.links[usize::from(link.id)].stage(envelope, packet, &mut self.capture)
    }

    #[inline]
    fn send_run(&mut self, packet: &mut ub::Transmit<'_>, count: u32) -> u32 {
        let ub::Route { link, envelope, .. } = packet.route;
        self.unflushed |= 1 << link.id;
        let observers = (&mut self.pacer, &mut self.capture);
        stage_run(&mut self.links[usize::from(link.id)], envelope, (packet, count), observers)
    }

    #[inline]
    fn departure(&mut self, _: Instant) -> Instant {
        crate::engine::now()
    }
}

/// Returns how many. It stops before a packet whose payload is gone, which then fails on its own.
#[inline]
fn stage_run(
    link: &mut AnyLink,
    envelope: &Envelope,
    (packet, count): (&mut impl Packet, u32),
    (pacer, capture): (&mut Option<Pacer>, &mut Capture),
) -> u32 {
    let goes_singly = goes_singly(pacer, capture);
    let mut sent = 0;
    while sent < count && link.has_room(envelope) && link.stage(envelope, packet, capture).is_ok() {
        charge(pacer, envelope, packet);
        packet.advance();
        sent += 1;
        if !goes_singly && let more @ 1.. = link.extend(envelope, packet, count - sent) {
            return sent + more;
        }
    }
    sent
}

/// A capture needs whole frames, and a pacer counts each.
#[inline(always)]
fn goes_singly(pacer: &Option<Pacer>, capture: &Capture) -> bool {
    capture.is_on() || pacer.is_some()
}

#[inline(always)]
fn charge(pacer: &mut Option<Pacer>, envelope: &Envelope, packet: &impl Packet) {
    if let Some(pacer) = pacer {
        std::hint::cold_path();
        pacer.charge(packet.outline(envelope).frame_len);
    }
}
