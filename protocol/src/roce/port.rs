//! Where a device meets its links.

use std::net::IpAddr;

use super::{Peer, Remote};
use crate::memory::{Fault, Source};
use crate::multipath::PathId;
use crate::wire::Sealed;
use crate::wire::extension::Message;
use crate::wire::ip::{Datagram, ECN_MARKED};
use crate::wire::roce::{Bth, Header, Mtu, Operation, Packet, Psn, Qpn, Service};

/// Names a link and a next hop. Its meaning belongs to the [`Outlet`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RouteId(pub u32);

/// A packet whose ICRC has been verified.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Incoming<'a> {
    /// Headers and payload.
    pub packet: Packet<'a>,
    /// Who sent it.
    pub source: IpAddr,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// What a UD receive buffer starts with.
    pub ip_header: &'a [u8],
}

impl<'a> Incoming<'a> {
    /// The packet that `datagram` held.
    #[inline(always)]
    pub fn new(datagram: &Datagram<'a>, packet: Packet<'a>) -> Self {
        Self {
            packet,
            source: datagram.source,
            traffic_class: datagram.traffic_class,
            ip_header: datagram.ip_header,
        }
    }

    /// A packet that never was in a frame, as in a simulator.
    pub fn unframed(packet: Packet<'a>, source: IpAddr, traffic_class: u8) -> Self {
        Self { packet, source, traffic_class, ip_header: &[] }
    }

    #[inline]
    pub(super) fn is_marked(&self) -> bool {
        self.traffic_class & ECN_MARKED == ECN_MARKED
    }
}

/// Packets with rising PSNs: from the middle of one RC message, or a [`Train`](crate::wire::roce::Train).
#[derive(Clone, Copy, Debug)]
pub struct IncomingRun<P> {
    /// The first one's header.
    pub bth: Bth,
    /// Who sent them.
    pub source: IpAddr,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// Their [`Payloads`](crate::memory::Payloads), in a train each with its target. Their ICRCs have
    /// been verified.
    pub payloads: P,
}

/// A packet to send. The link adds the outer headers, copies the payload and seals the ICRC.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transmit<'a> {
    /// Where to.
    pub route: RouteId,
    /// Which source port to use.
    pub path: PathId,
    /// Whether the link may use another, to send it together with the packet before.
    pub may_hitch: bool,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// The transport headers.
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

    #[inline]
    pub(super) fn cost(&self) -> u32 {
        cost(self.payload.len() as u32)
    }
}

/// What a packet costs its queue pair's turn. Headers count too, and a little more, because
/// a software link pays mostly per packet.
#[inline]
pub(super) fn cost(payload: u32) -> u32 {
    payload + 256
}

/// The payload of `packets` whose [`cost`] is `spent`.
#[inline]
pub(super) fn payload_in(spent: u32, packets: u64) -> u64 {
    u64::from(spent).saturating_sub(packets * u64::from(cost(0)))
}

/// Takes a device's packets.
pub trait Outlet {
    /// Whether `route` can take a full packet now.
    fn has_room(&mut self, route: RouteId) -> bool;

    /// The same for a datagram, whose route may lead to many queue pairs.
    fn has_room_for(&mut self, route: RouteId, _: Qpn) -> bool {
        self.has_room(route)
    }

    /// Whether `route`, which has no room for a full packet, can still take the end of a message
    /// with this much payload.
    fn has_room_for_tail(&mut self, _: RouteId, _payload_len: u32) -> bool {
        false
    }

    /// Takes a packet that there is room for. Fails only if its payload cannot be read.
    fn send(&mut self, packet: &Transmit<'_>) -> Result<(), Fault>;

    /// Takes as many of `count` packets as there is room for, and says how many. They are from the
    /// middle of one message, so each is the one before, [advanced](Transmit::advance).
    fn send_run(&mut self, mut packet: Transmit<'_>, count: u32) -> Result<u32, Fault> {
        for sent in 0..count {
            if !self.has_room(packet.route) {
                return Ok(sent);
            }
            self.send(&packet)?;
            packet.advance();
        }
        Ok(count)
    }

    /// Takes some from the start of `writes` at once, if it can, and says how many. Their packets are
    /// like `first`, which stands for the first of them, but for their rising PSNs, targets and payloads.
    fn send_train<'a>(
        &mut self,
        _first: &Transmit<'_>,
        _writes: impl Iterator<Item = (Remote, Source<'a>)>,
    ) -> u32
    where
        Self: Sized,
    {
        0
    }
}

/// What came of offering a queue pair the chance to send one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// It sent one, at this [`cost`].
    Sent(u32),
    /// It has nothing to send until a post, a packet or a timer.
    Idle,
    /// Its link is full.
    Blocked,
}

impl Step {
    #[inline]
    pub(super) fn send(outlet: &mut impl Outlet, packet: &Transmit<'_>) -> Result<Self, Fault> {
        outlet.send(packet).map(|()| Self::Sent(packet.cost()))
    }
}

/// What all packets from a queue pair to one peer have in common.
#[derive(Clone, Copy, Debug)]
pub(super) struct Flow {
    pub(super) service: Service,
    pub(super) peer: Peer,
    pub(super) mtu: Mtu,
    pub(super) traffic_class: u8,
    /// That of every packet for which no policy chooses one.
    pub(super) path: PathId,
}

impl Flow {
    /// Sends a packet with no payload. The link must have room.
    #[inline]
    pub(super) fn send_bare(
        &self,
        sequence: u64,
        operation: Operation,
        outlet: &mut impl Outlet,
    ) -> Step {
        // With no payload there is nothing to fail.
        Step::send(outlet, &self.packet(sequence, operation, Source::default()))
            .unwrap_or(Step::Idle)
    }

    /// Sends a message of the extension. The link must have room.
    #[inline]
    pub(super) fn send_message(
        &self,
        path: PathId,
        message: &Message<'_>,
        outlet: &mut impl Outlet,
    ) -> Step {
        let buffer = &mut [0; _];
        let packet = self.packet(0, Operation::Extension, message.emit(buffer).into());
        let may_hitch = matches!(message, Message::Report(..));
        Step::send(outlet, &Transmit { path, may_hitch, ..packet }).unwrap_or(Step::Idle)
    }

    #[inline]
    pub(super) fn packet<'a>(
        &self,
        sequence: u64,
        operation: Operation,
        payload: Source<'a>,
    ) -> Transmit<'a> {
        Transmit {
            route: self.peer.route,
            path: self.path,
            may_hitch: false,
            traffic_class: self.traffic_class,
            header: Header::new(self.service, self.peer.qpn, Psn::of(sequence), operation),
            payload,
        }
    }
}
