//! A Unified Bus NIC without its wire. This file has its objects, and `traffic` has its packets.

mod traffic;

use std::fmt;

use super::channel::{Channels, Transactions};
use super::initiator::SendQueue;
use super::shared::{Jfc, Random, Shared};
use super::target::{Group, Inbox, Jfr, Sequence};
use super::{
    Counters, Eid, Error, Export, GroupPolicy, JettyId, JettySpec, JettyState, JfcId, JfrId,
    PeerId, PeerStatus, Recipient, Route, Settings, limits,
};
use crate::Instant;
use crate::congestion::Needs;
use crate::memory::{DomainId, Key, Regions};
use crate::meter::{Extent, Metered};
use crate::wire::roce::Mtu;

const UNKNOWN_JETTY: Error = Error::Unknown("jetty");
/// Those below are well known.
const JETTY_IDS: std::ops::Range<u32> = 1024..1 << 20;

/// All jetties, queues, segments and channels of one endpoint.
///
/// It is driven like a [`roce::Device`](crate::roce::Device), with which it may share its
/// [`Regions`]. Every call must get the same ones.
pub struct Device {
    channels: Channels,
    above: Transactions,
    shared: Shared,
    /// IDs go round, so that late packets do not reach a newer jetty.
    last_jetty: u32,
    last_queue: u64,
}

impl Device {
    /// A device whose numbers carry `slot`. Its EID, tokens and PSNs derive from `secret`, which
    /// must be random.
    pub fn new(slot: u8, secret: [u8; 16], settings: Settings) -> Result<Self, Error> {
        Error::check_limit("channels per peer", settings.channels, limits::GROUP_CHANNELS)?;
        Error::check_limit("retries", settings.retries, 16)?;
        if settings.channels == 0 || settings.mtu.bytes() < 1024 || settings.timeout.is_zero() {
            return Err(Error::Argument(
                "Unified Bus needs a channel per peer, a timeout, and an MTU from 1024",
            ));
        }
        if settings.congestion.needs().contains(Needs::FEEDBACK) && !settings.tuning.extension {
            return Err(Error::Argument(
                "the congestion algorithm needs the extension between anyrdma ends, which is off here; turn it on, or choose another",
            ));
        }
        let mut random = Random { secret, drawn: 0 };
        let mut eid = Eid(std::array::from_fn(|_| random.draw() as u8));
        eid.0[15] = slot;
        Ok(Self {
            last_jetty: JETTY_IDS.start,
            channels: Channels::new(eid, settings, random),
            above: Transactions::default(),
            shared: Shared::default(),
            last_queue: 0,
        })
    }

    /// Its name, which no later device has.
    pub fn eid(&self) -> Eid {
        self.channels.eid
    }

    /// The largest payload that it takes.
    pub fn mtu(&self) -> Mtu {
        self.channels.settings.mtu
    }

    /// The totals so far.
    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// From now on, keeps counters for each channel and each of its paths.
    pub fn start_metering(&mut self) {
        self.channels.start_metering();
    }

    /// The established channels that have had the most packets, and how many there are in all.
    pub fn metered(&mut self, extent: Extent) -> (Vec<Metered<Counters>>, usize) {
        self.channels.metered(&self.shared.counters, extent)
    }

    /// The routes of its peers and of its established channels. One may come several times.
    pub fn routes(&self) -> impl Iterator<Item = &Route> {
        self.shared.peers.routes().chain(self.channels.routes())
    }

    /// How many channels are established, and how many a peer has asked for and not used yet.
    pub fn channels(&self) -> (usize, usize) {
        self.channels.count()
    }

    /// Creates a completion queue. Posted work counts against `capacity` until it has been polled.
    pub fn create_jfc(&mut self, capacity: u32) -> Result<JfcId, Error> {
        Error::check_limit("completion queue entries", capacity, limits::COMPLETIONS)?;
        Error::check_limit("completion queues", self.shared.jfcs.len() + 1, limits::OBJECTS)?;
        self.last_queue += 1;
        let jfc = Jfc {
            entries: std::collections::VecDeque::with_capacity(capacity as usize),
            room: capacity,
        };
        self.shared.jfcs.insert(JfcId(self.last_queue), jfc);
        Ok(JfcId(self.last_queue))
    }

    /// Destroys a completion queue. Its users take no more work.
    pub fn destroy_jfc(&mut self, jfc: JfcId) {
        self.shared.jfcs.remove(&jfc);
        self.shared.empty_jfc = None;
    }

    /// Creates a receive queue, which any number of jetties may share.
    pub fn create_jfr(&mut self, domain: DomainId, jfc: JfcId, depth: u32) -> Result<JfrId, Error> {
        let jfrs = &mut self.above.targets.receives.jfrs;
        Error::check_limit("queue depth", depth, limits::QUEUE_DEPTH)?;
        Error::check_limit("receive queues", jfrs.len() + 1, limits::OBJECTS)?;
        self.last_queue += 1;
        jfrs.insert(JfrId(self.last_queue), Jfr::new(domain, jfc, depth));
        Ok(JfrId(self.last_queue))
    }

    /// Destroys a receive queue, without completions for its receives.
    pub fn destroy_jfr(&mut self, regions: &mut Regions, jfr: JfrId) {
        if let Some(jfr) = self.above.targets.receives.jfrs.remove(&jfr) {
            jfr.abandon(regions, &mut self.shared);
        }
    }

    fn new_recipient(&mut self, mode: super::Mode, is_group: bool) -> Result<Recipient, Error> {
        let receives = &self.above.targets.receives;
        let count = receives.inboxes.len() + receives.groups.len();
        Error::check_limit("jetties and groups", count + 1, limits::OBJECTS)?;
        loop {
            self.last_jetty = Some(self.last_jetty + 1)
                .filter(|id| JETTY_IDS.contains(id))
                .unwrap_or(JETTY_IDS.start);
            let id = JettyId(self.last_jetty);
            if !receives.inboxes.contains_key(&id) && !receives.groups.contains_key(&id) {
                return Ok(Recipient {
                    id,
                    token: self.channels.random.draw(),
                    mode,
                    is_group,
                    hint: 0,
                });
            }
        }
    }

    /// Creates a jetty, and returns what peers need in order to reach it.
    pub fn create_jetty(&mut self, spec: JettySpec) -> Result<Recipient, Error> {
        let recipient @ Recipient { id, token, mode, .. } = self.new_recipient(spec.mode, false)?;
        self.above.initiators.queues.insert(id, Box::new(SendQueue::new(id, spec)?));
        self.above
            .targets
            .receives
            .inboxes
            .insert(id, Inbox { token, mode, jfr: spec.jfr, sequence: None });
        Ok(recipient)
    }

    /// Creates a group of ROI jetties, or of UNO ones. Each message to it goes to one of them.
    pub fn create_group(
        &mut self,
        members: &[JettyId],
        policy: GroupPolicy,
    ) -> Result<Recipient, Error> {
        Error::check_limit("jetties per group", members.len(), limits::GROUP_JETTIES)?;
        let inboxes = &self.above.targets.receives.inboxes;
        let mut modes = members
            .iter()
            .map(|member| inboxes.get(member).filter(|it| it.jfr.is_some()).map(|it| it.mode));
        let mode = modes
            .next()
            .flatten()
            .filter(|&mode| !mode.is_bound() && modes.all(|other| other == Some(mode)));
        let mode = mode.ok_or(Error::Axes(
            "a group takes jetties that have receive queues, and are all ROI or all UNO",
        ))?;
        let recipient = self.new_recipient(mode, true)?;
        let group =
            Group { token: recipient.token, policy, members: members.iter().copied().collect() };
        self.above.targets.receives.groups.insert(recipient.id, group);
        Ok(recipient)
    }

    /// Destroys a jetty or a group. Unfinished requests get no completions, and may still execute.
    pub fn destroy_jetty(&mut self, regions: &mut Regions, id: JettyId) {
        self.above.targets.receives.groups.remove(&id);
        self.above.targets.receives.inboxes.remove(&id);
        if let Some(queue) = self.above.initiators.queues.remove(&id) {
            queue.abandon(regions, &mut self.shared, &mut self.channels);
        }
    }

    /// Gives an ROT or ROL jetty its partner, for good. That one must be bound to it in turn.
    pub fn bind(&mut self, id: JettyId, peer: PeerId, partner: &Recipient) -> Result<(), Error> {
        let eid = self.shared.peers.get(peer)?.eid;
        let queue = self.above.initiators.queues.get_mut(&id).ok_or(UNKNOWN_JETTY)?;
        let inbox = self.above.targets.receives.inboxes.get_mut(&id).ok_or(UNKNOWN_JETTY)?;
        if queue.state != JettyState::Unbound || partner.mode != inbox.mode {
            return Err(Error::Axes(
                "only two ROT jetties or two ROL jetties can be bound, and only once",
            ));
        }
        (queue.state, queue.partner) = (JettyState::Ready, Some((eid, partner.id)));
        inbox.sequence = Some(Box::new(Sequence::new(inbox.mode, eid)));
        Ok(())
    }

    /// Whether the jetty takes requests.
    pub fn jetty_state(&self, id: JettyId) -> Result<JettyState, Error> {
        Ok(self.above.initiators.queues.get(&id).ok_or(UNKNOWN_JETTY)?.state)
    }

    /// Has a suspended ROI or UNO jetty take requests again.
    pub fn resume(&mut self, id: JettyId) -> Result<(), Error> {
        let queue = self.above.initiators.queues.get_mut(&id).ok_or(UNKNOWN_JETTY)?;
        if queue.spec.mode.is_bound() {
            return Err(Error::Axes("an ROT or ROL jetty cannot resume; bind a new pair"));
        }
        queue.state = JettyState::Ready;
        Ok(())
    }

    /// Lets peers that have the result reach a region, with the region's own addresses and rights.
    pub fn export(&mut self, domain: DomainId, key: Key) -> Result<Export, Error> {
        self.above.targets.segments.insert(&mut self.channels.random, domain, key)
    }

    /// Undoes that.
    pub fn unexport(&mut self, export: Export) {
        self.above.targets.segments.remove(export.token_id);
    }

    /// Makes an endpoint known, which takes packets of up to `mtu`. Nothing is sent yet.
    pub fn import(&mut self, eid: Eid, route: Route, mtu: Mtu) -> Result<PeerId, Error> {
        let mtu = mtu.min(self.mtu());
        let id = self.shared.peers.join(eid, &route, mtu, self.channels.settings.channels)?;
        self.shared.peers.get(id)?.route = route;
        Ok(id)
    }

    /// Undoes one import. Posted work goes on.
    pub fn unimport(&mut self, peer: PeerId) {
        self.shared.peers.let_go(peer);
    }

    /// A snapshot of a peer.
    pub fn peer_status(&mut self, now: Instant, peer: PeerId) -> Result<PeerStatus, Error> {
        let peer = self.shared.peers.get(peer)?;
        let channels =
            peer.members.iter().filter(|&&member| self.channels.takes_work(now, member)).count();
        let window = peer.members.iter().flatten().map(|&index| self.channels.window(index)).sum();
        Ok(PeerStatus { link: peer.route.link.id, mtu: peer.mtu, channels, window })
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("eid", &self.eid()).finish_non_exhaustive()
    }
}
