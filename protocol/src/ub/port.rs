//! Where a device meets its links.

use std::net::IpAddr;

use crate::Instant;
use crate::delivery::Spread;
use crate::memory::{Fault, Source};
use crate::multipath::PathId;
use crate::wire::Sealed;
use crate::wire::ip::{Datagram, ECN_MARKED, Envelope, Tag};
use crate::wire::ub::{Header, Packet};

/// What a device knows of one of its links.
#[derive(Clone, Copy, Debug, Default)]
pub struct Link {
    /// Names it. Its meaning belongs to the [`Outlet`].
    pub id: u8,
    /// The most packets to keep in flight on it.
    pub max_window: u16,
    /// How finely it spreads packets.
    pub spread: Spread,
    /// The EtherType of the tags that it carries, or 0 if it carries none.
    pub tag_type: u16,
}

/// The way to a peer. A channel keeps its own, so strangers leave nothing behind in the links.
#[derive(Clone, Debug)]
pub struct Route {
    /// The link.
    pub link: Link,
    /// The outer headers.
    pub envelope: Envelope,
}

/// How to answer a frame, should its sender be a stranger.
#[derive(Clone, Copy, Debug, Default)]
pub struct WayBack {
    /// The link that it came by.
    pub link: Link,
    /// Our MAC address, and the one that the frame came from.
    pub macs: [[u8; 6]; 2],
}

/// A packet whose ICRC has been verified.
#[derive(Clone, Copy, Debug)]
pub struct Incoming<'a> {
    pub(super) packet: &'a Packet<'a>,
    pub(super) source: IpAddr,
    destination: IpAddr,
    traffic_class: u8,
    pub(super) tag: Option<Tag>,
    way_back: WayBack,
}

impl<'a> Incoming<'a> {
    /// The packet that `datagram` held.
    #[inline(always)]
    pub fn new(datagram: &Datagram<'_>, packet: &'a Packet<'a>, way_back: WayBack) -> Self {
        let Datagram { source, destination, traffic_class, tag, .. } = *datagram;
        Self::unframed(packet, (source, destination), (traffic_class, tag), way_back)
    }

    /// A packet that never was in a frame, as in a simulator.
    #[inline(always)]
    pub fn unframed(
        packet: &'a Packet<'a>,
        (source, destination): (IpAddr, IpAddr),
        (traffic_class, tag): (u8, Option<Tag>),
        way_back: WayBack,
    ) -> Self {
        Self { packet, source, destination, traffic_class, tag, way_back }
    }

    #[inline]
    pub(super) fn is_marked(&self) -> bool {
        self.traffic_class & ECN_MARKED == ECN_MARKED
    }

    pub(super) fn route_back(&self) -> Option<Route> {
        let WayBack { link, macs: [ours, theirs] } = self.way_back;
        Some(Route {
            link,
            envelope: Envelope::new((ours, self.destination), (theirs, self.source))?,
        })
    }
}

/// Packets from the middle of one Write, each the one before [advanced](Sealed::advance).
#[derive(Clone, Copy, Debug)]
pub struct IncomingRun<'a, P> {
    /// The first one's headers.
    pub header: &'a Header,
    /// Who sent them.
    pub source: IpAddr,
    /// DSCP and ECN. They have no tag.
    pub traffic_class: u8,
    /// Their [`Payloads`](crate::memory::Payloads), whose ICRCs have been verified.
    pub payloads: P,
}

/// A packet to send. The link adds the outer headers, copies the payload and seals the ICRC.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transmit<'a> {
    /// Where to.
    pub route: &'a Route,
    /// Which source port to use.
    pub path: PathId,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// What goes before the IP header.
    pub tag: Option<Tag>,
    /// The transport and transaction headers.
    pub header: Header,
    /// Where the payload is.
    pub payload: Source<'a>,
}

impl Transmit<'_> {
    /// Turns it into the next packet of its [run](Outlet::send_run).
    #[inline]
    pub fn advance(&mut self) {
        self.header.advance(self.payload.len());
        self.payload.advance();
    }
}

/// Takes a device's packets.
pub trait Outlet {
    /// Whether `route` can take a full packet now.
    fn has_room(&mut self, route: &Route) -> bool;

    /// Takes a packet that there is room for. Fails only if its payload cannot be read.
    fn send(&mut self, packet: &Transmit<'_>) -> Result<(), Fault>;

    /// Takes up to `count` packets, for as long as there is room and their payload can be read, and
    /// says how many. They are from the middle of one Write, so each is the one before,
    /// [advanced](Transmit::advance).
    fn send_run(&mut self, packet: &mut Transmit<'_>, count: u32) -> u32 {
        for sent in 0..count {
            if !self.has_room(packet.route) || self.send(packet).is_err() {
                return sent;
            }
            packet.advance();
        }
        count
    }

    /// When a packet has left that went at once, as a load does. A caller that has given only a
    /// rough `now`, so that the packet need not wait for the clock, reads that here.
    #[inline(always)]
    fn departure(&mut self, now: Instant) -> Instant {
        now
    }
}

/// An outlet with no room, for callers that send only when they poll.
pub(super) struct Shut;

impl Outlet for Shut {
    #[inline(always)]
    fn has_room(&mut self, _: &Route) -> bool {
        false
    }

    fn send(&mut self, _: &Transmit<'_>) -> Result<(), Fault> {
        Ok(())
    }
}

/// An outlet that has room only while it is open.
pub(super) struct Gated<'a, O> {
    pub(super) is_open: bool,
    pub(super) outlet: &'a mut O,
}

impl<O: Outlet> Outlet for Gated<'_, O> {
    #[inline(always)]
    fn has_room(&mut self, route: &Route) -> bool {
        self.is_open && self.outlet.has_room(route)
    }

    #[inline(always)]
    fn send(&mut self, packet: &Transmit<'_>) -> Result<(), Fault> {
        self.outlet.send(packet)
    }
}

/// What came of offering a channel the chance to send one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// It sent one, at this [`cost`].
    Sent(u32),
    /// It has nothing to send until a post, a packet or a timer.
    Idle,
    /// Its link is full.
    Blocked,
}

/// What a packet costs its sender's turn. A software link pays mostly per packet.
#[inline]
pub(super) fn cost(payload: u32) -> u32 {
    payload + 256
}
