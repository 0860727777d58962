//! The thread that keeps an endpoint in step with its host's links, addresses, routes and neighbours.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyrdma_protocol::ub;
use anyrdma_protocol::wire::roce::Mtu;
use arrayvec::ArrayVec;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::{PollFd, PollFlags};

use super::{Engine, Shared};
use crate::helper::{self, Flag, Helper};
use crate::host::{self, Change, Changes, Interface, Neighbour, Netlink};
use crate::link::{Detours, Hop, MAX_RAILS};
use crate::{Error, LinkKind, Result};

/// While there is traffic, how often it looks for timeouts, and with rails for new peers.
const TICK: Duration = Duration::from_secs(1);
const TICK_WITH_RAILS: Duration = Duration::from_millis(50);
/// After a sweep it rests so many times as long, however busy the host's routing is.
const REST: u32 = 20;

pub(super) struct Follower {
    engine: Shared,
    netlink: Netlink,
    changes: Changes,
    /// The engine raises it for the first traffic after a quiet time.
    traffic: Arc<Flag>,
    rails: Vec<Interface>,
    /// The first of them, for the API.
    present: Arc<Mutex<Interface>>,
    /// The path MTU that the endpoint was opened with.
    mtu: Mtu,
    /// Otherwise the kernel finds the next hop.
    builds_frames: bool,
    detours: Detours,
}

/// A peer on the link to other hosts.
struct Peer {
    source: IpAddr,
    /// Those in its envelopes.
    macs: Vec<[[u8; 6]; 2]>,
    /// Routes are kept for good, and the network should not be asked for every peer there ever was.
    is_connected: bool,
}

/// When it differs, a sweep may help.
#[derive(Default, PartialEq)]
struct Pulse {
    timeouts: u64,
    peers: [usize; 3],
}

impl Follower {
    /// `changes` must be older than `rails`, so that none is missed.
    pub(super) fn spawn(
        engine: &Shared,
        (changes, rails): (Changes, Vec<Interface>),
        present: &Arc<Mutex<Interface>>,
        (link, mtu): (LinkKind, Mtu),
    ) -> Result<Helper> {
        let follower = Self {
            engine: engine.clone(),
            netlink: Netlink::open()?,
            changes,
            traffic: Arc::new(Flag::new().map_err(Error::system("open an eventfd"))?),
            rails,
            present: Arc::clone(present),
            mtu,
            builds_frames: matches!(link, LinkKind::Xdp(_)),
            detours: Detours::default(),
        };
        Helper::spawn("anyrdma-host", |stop| follower.run(stop))
            .map_err(Error::system("start a thread"))
    }

    fn run(mut self, stop: &Flag) {
        let has_rails = self.rails.len() > 1;
        let (tick, mut before) = (if has_rails { TICK_WITH_RAILS } else { TICK }, Pulse::default());
        let (mut last_traffic, mut is_quiet) = (None, false);
        loop {
            let changes = PollFd::new(&self.changes, PollFlags::IN);
            let sources = &mut [stop.source(), self.traffic.source(), changes];
            helper::wait(sources, (!is_quiet).then_some(tick));
            if stop.is_raised() {
                return;
            }
            self.traffic.lower();
            let change = self.changes.take(|index| self.rails.iter().any(|it| it.index == index));
            let pulse = self.engine.with(|engine| {
                is_quiet = last_traffic.replace(engine.last_traffic) == last_traffic;
                engine.on_traffic = is_quiet.then(|| Arc::clone(&self.traffic));
                engine.pulse(has_rails)
            });
            let has_quickened = std::mem::replace(&mut before, pulse) != before;
            if let Some(change) = change.max(has_quickened.then_some(Change::Anything)) {
                let start = Instant::now();
                self.sweep(change, stop);
                stop.unless_raised(None, Some((start.elapsed() * REST).min(5 * TICK)));
            }
        }
    }

    fn sweep(&mut self, change: Change, stop: &Flag) {
        if change == Change::Anything {
            self.refresh_rails();
        }
        let mut peers = FxHashMap::default();
        if self.builds_frames || self.rails.len() > 1 {
            peers = self.engine.with(|engine| engine.peers());
        }
        let (mut detours, mut known) = (Detours::default(), FxHashMap::default());
        for (&ip, peer) in peers.iter().take_while(|_| !stop.is_raised()) {
            let hops = self.hops(ip, peer, change, &mut known);
            let is_plain =
                self.rails.len() == 1 && peer.macs.iter().all(|macs| *macs == hops[0].macs);
            detours.0.extend((!is_plain).then_some((ip, hops)));
        }
        self.detours = detours.clone();
        let mtu = super::present_mtu(&self.rails[0], self.mtu);
        self.engine.with(|engine| {
            engine.links.follow(&self.rails, detours);
            engine.switchboard.iter_mut().for_each(|it| it.connections.manager.set_max_mtu(mtu));
        });
        self.present.lock().unwrap_or_else(PoisonError::into_inner).clone_from(&self.rails[0]);
    }

    fn refresh_rails(&mut self) {
        let Ok(all) = Interface::list(&mut self.netlink) else { return };
        for nth in 0..self.rails.len() {
            let (before, addresses) = (self.rails[nth].clone(), self.rails[0].addresses.clone());
            let rail = &mut self.rails[nth];
            rail.refresh(all.iter().find(|now| now.index == rail.index));
            if nth > 0 {
                rail.addresses = addresses;
            }
            let Interface { name, mtu, has_carrier, addresses, .. } = &*rail;
            if *has_carrier != before.has_carrier {
                tracing::info!("{name}: the link is {}", if *has_carrier { "up" } else { "down" });
            }
            if nth == 0 && *addresses != before.addresses {
                tracing::info!("{name}: the addresses are now {addresses:?}");
            }
            if *mtu < before.mtu && Mtu::fitting(*mtu) < Some(self.mtu) {
                tracing::warn!(
                    "{name} now has MTU {mtu}, too small for connections with path MTU {}; make them anew, or run: ip link set {name} mtu {}",
                    self.mtu,
                    before.mtu
                );
            }
        }
    }

    /// The ways to a peer: at least one. `known` has the neighbours that this sweep has looked at.
    fn hops(
        &mut self,
        ip: IpAddr,
        peer: &Peer,
        change: Change,
        known: &mut FxHashMap<(usize, IpAddr), Neighbour>,
    ) -> ArrayVec<Hop, MAX_RAILS> {
        let first = || [Hop { rail: 0, macs: peer.macs[0] }].into_iter().collect();
        let before = self.detours.0.get(&ip).cloned().unwrap_or_else(first);
        let mut hops = ArrayVec::new();
        for (rail, interface) in self.rails.iter().enumerate() {
            let fits = self.rails.len() == 1 || Mtu::fitting(interface.mtu) >= Some(self.mtu);
            if !(interface.has_carrier && fits) {
                continue;
            }
            let Some(next) = host::hop_toward(&mut self.netlink, interface, (peer.source, ip))
            else {
                continue;
            };
            let neighbour = *known.entry((rail, next)).or_insert_with(|| {
                let neighbour = Neighbour::read(&mut self.netlink, interface.index, next);
                // Not after news of a neighbour, which asking in vain would bring again and again.
                if change == Change::Anything
                    && self.builds_frames
                    && (peer.is_connected || next != ip)
                {
                    let _ = Neighbour::solicit(&mut self.netlink, interface.index, next);
                }
                neighbour
            });
            let theirs = match neighbour {
                Neighbour::Silent => None,
                _ if !self.builds_frames => Some([0; 6]),
                Neighbour::At(mac) => Some(mac),
                // The kernel forgets those whom it does not talk to itself.
                Neighbour::Unknown => {
                    before.iter().find(|hop| hop.rail == rail).map(|hop| hop.macs[1])
                }
            };
            hops.extend(theirs.map(|theirs| Hop { rail, macs: [interface.mac, theirs] }));
        }
        if hops.is_empty() { before } else { hops }
    }
}

impl Engine {
    fn pulse(&self, counts_peers: bool) -> Pulse {
        let (roce, ub) = (self.device.counters(), self.ub.as_ref());
        let channels = ub.map_or(0, |ub| ub.channels().0);
        let peers = [self.links.route_count(), self.links.renewals, channels];
        Pulse {
            timeouts: roce.local_ack_timeout_err + ub.map_or(0, |ub| ub.counters().ub_timeouts),
            peers: if counts_peers { peers } else { Default::default() },
        }
    }

    fn peers(&self) -> FxHashMap<IpAddr, Peer> {
        let connected = FxHashSet::from_iter(self.device.routes().map(|route| route.0));
        let of_roce = self.links.outward_routes().map(|(id, it)| (it, connected.contains(&id.0)));
        let of_ub = self.ub.iter().flat_map(ub::Device::routes).filter(|route| route.link.id == 0);
        let mut peers = FxHashMap::default();
        for (envelope, is_connected) in of_roce.chain(of_ub.map(|route| (&route.envelope, true))) {
            let (source, ip) = envelope.addresses();
            let peer = peers.entry(ip).or_insert(Peer { source, macs: Vec::new(), is_connected });
            peer.is_connected |= is_connected;
            if !peer.macs.contains(&envelope.macs()) {
                peer.macs.push(envelope.macs());
            }
        }
        peers
    }
}
