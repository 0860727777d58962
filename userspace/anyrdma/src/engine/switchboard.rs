//! Gets each packet that no socket filter can steer to the process that it is for.
//!
//! Every process reads the port's common socket, where queue pair 1 is. A request belongs to
//! whoever has claimed its port, and any other message to the slot in its connection's ID. If no
//! such process exists, the reader answers. Only the background thread runs this.
//!
//! In a named memory the sender finds the recipient by the same rules, and if none exists, answers itself.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::roce::cm::{Id, Manager, Message, Reason};
use anyrdma_protocol::roce::{Device, Incoming};
use anyrdma_protocol::wire::cm::{Body, Q_KEY};
use anyrdma_protocol::wire::ip::Datagram;
use anyrdma_protocol::wire::roce::{Operation, Packet, Qpn};
use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;
use rustix::net::RecvFlags;

use super::connections::Connections;
use crate::link::udp::{Courier, Receiver};
use crate::link::{Links, MAX_FRAME, RECEIVE_BATCH};
use crate::share::Port;
use crate::share::name::{self, Mailbox, Name};

/// A mailbox may hold as few as ten letters, so those for a busy process wait here.
const MAX_WAITING: usize = 4096;
const RETRY_AFTER: Duration = Duration::from_millis(1);
const GIVE_UP_AFTER: Duration = Duration::from_secs(1);
/// How long a request waits for someone to listen on its port, and how many may. perftest's client
/// connects at the moment that its server starts to listen, and Linux takes a refusal as final.
/// A busy host can keep that server from running for hundreds of milliseconds.
const LISTENER_GRACE: (Duration, usize) = (Duration::from_secs(1), 64);

pub(crate) struct Switchboard {
    /// With the readers of its common sockets. An endpoint on a named memory has no share in it.
    port: Option<(Port, Vec<Receiver>)>,
    /// The ports of connection management that this endpoint has.
    pub(crate) claims: FxHashMap<Name, Mailbox>,
    pub(crate) connections: Connections,
    /// Frames for other processes or for a listener yet to come, with when they came.
    waiting: VecDeque<(Instant, Vec<u8>)>,
}

impl Switchboard {
    pub(super) fn new(port: Option<(Port, Vec<Receiver>)>, connections: Connections) -> Self {
        Self { port, claims: FxHashMap::default(), connections, waiting: VecDeque::new() }
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let common = self.port.iter().flat_map(|(_, commons)| commons).map(Receiver::descriptor);
        common.chain(self.connections.courier.as_ref().map(Courier::descriptor))
    }

    /// Does a batch of work, and returns when to do the next.
    pub(super) fn run(
        &mut self,
        now: Instant,
        mailbox: Option<&Mailbox>,
        links: &mut Links,
        device: &mut Device,
        mut ub: Option<&mut anyrdma_protocol::ub::Device>,
    ) -> Option<Instant> {
        let (mut has_more, mut ours) = (false, Vec::new());
        if let Some((port, commons)) = &mut self.port {
            for common in commons {
                has_more |= common.receive(&mut links.inlet(now, device)) >= RECEIVE_BATCH;
            }
            for mailbox in self.claims.values().chain(mailbox) {
                has_more |= Self::read(port, mailbox, &mut ours);
            }
        }
        // A port has its mailbox before it has its listener.
        let manager = &self.connections.manager;
        let early = ours.extract_if(.., |frame| is_early(&owners(frame), manager));
        self.waiting.extend(early.map(|frame| (now, frame)));
        for sounding in links.intake.soundings.drain(..) {
            if let (Some((_, commons)), Some(courier), Some(mailbox)) =
                (&self.port, &self.connections.courier, mailbox)
            {
                super::soundings::handle(sounding, commons, courier, mailbox);
            }
        }
        self.waiting.extend(links.intake.strays.drain(..).map(|frame| (now, frame)));
        self.forward(now, mailbox, links, &mut ours);

        // A goodbye must not overtake the last data or ACK, which came by another way.
        if !ours.is_empty() {
            (0..MAX_WAITING / RECEIVE_BATCH)
                .take_while(|_| {
                    links.receive(now, (device, ub.as_deref_mut()), false, 1) >= RECEIVE_BATCH
                })
                .for_each(drop);
            links.flush(now);
        }
        ours.iter().for_each(|frame| self.deliver(now, frame, links, device));
        let connections = &mut self.connections;
        while let Some((id, peer, cause)) =
            connections.courier.as_ref().and_then(Courier::poll_refusal)
        {
            connections.manager.handle_refusal(now, id, peer, cause);
        }
        connections.run(now, links);
        let retry = self.waiting.front().map(|_| now + RETRY_AFTER);
        has_more.then_some(now).or(Instant::earliest(retry, connections.manager.poll_timeout()))
    }

    /// Answers newcomers, and collects forwarded frames. Returns whether more may wait.
    fn read(port: &Port, mailbox: &Mailbox, frames: &mut Vec<Vec<u8>>) -> bool {
        let mut bytes = [0; MAX_FRAME];
        for _ in 0..RECEIVE_BATCH {
            let Ok(letter) = name::receive(mailbox, &mut bytes, RecvFlags::empty()) else {
                return false;
            };
            match &bytes[..letter.len] {
                Port::REQUEST => port.offer(mailbox, &letter),
                frame if letter.is_from_our_user() => frames.push(frame.to_vec()),
                _ => {}
            }
        }
        true
    }

    fn forward(
        &mut self,
        now: Instant,
        mailbox: Option<&Mailbox>,
        links: &mut Links,
        ours: &mut Vec<Vec<u8>>,
    ) {
        let mut busy = Vec::new();
        'frames: for (since, frame) in std::mem::take(&mut self.waiting) {
            let names = owners(&frame);
            if mailbox.is_none() && pass_in_memory(&frame, &names, links) {
                continue;
            }
            let own_slot = Name::Slot(links.intake.slot);
            let is_ours = |name: &Name| *name == own_slot || self.claims.contains_key(name);
            let mailbox = mailbox.filter(|_| !names.iter().any(is_ours));
            for &name in &names {
                let Some(mailbox) = mailbox else { break };
                let sent = if busy.contains(&name) {
                    Err(ErrorKind::WouldBlock)
                } else {
                    mailbox.send_to(name, &frame).map_err(|error| error.kind())
                };
                match sent {
                    Ok(()) => links.counters.forwarded += 1,
                    Err(ErrorKind::ConnectionRefused) => continue,
                    Err(_) if now - since > GIVE_UP_AFTER || self.waiting.len() == MAX_WAITING => {
                        links.counters.dropped_forwarding += 1
                    }
                    Err(_) => {
                        busy.extend(Some(name).filter(|name| !busy.contains(name)));
                        self.waiting.push_back((since, frame));
                    }
                }
                continue 'frames;
            }
            let is_early = is_early(&names, &self.connections.manager);
            if is_early && now - since < LISTENER_GRACE.0 && self.waiting.len() < LISTENER_GRACE.1 {
                self.waiting.push_back((since, frame));
            } else {
                ours.push(frame);
            }
        }
    }

    fn deliver(&mut self, now: Instant, frame: &[u8], links: &mut Links, device: &mut Device) {
        let Ok(datagram) = Datagram::parse_ethernet(frame.into()) else { return };
        let (packet, mut inlet) = (Packet::parse(&datagram), links.inlet(now, device));
        // Not even a refusal goes to it.
        if !inlet.allows(&datagram) {
            return;
        }
        let (hosts, manager) =
            ((datagram.destination, datagram.source), &mut self.connections.manager);
        match (inlet.admits(frame, &datagram), packet.as_ref().ok().and_then(message)) {
            (true, Some(message)) => manager.handle_message(now, hosts, message),
            (true, None) => {
                inlet.deliver(&datagram, &packet.map(|it| Incoming::new(&datagram, it)), true)
            }
            // It is our own, for an endpoint that has left the named memory.
            (false, Some(message)) if self.port.is_none() && message.to != 0 => {
                manager.handle_message(now, hosts, message)
            }
            (false, Some(message)) => manager.refuse(hosts, &message, Reason::NO_LISTENER),
            (false, None) => {}
        }
    }
}

/// Sends one of our own messages through the named memory.
pub(super) fn send_in_memory(frame: &[u8], peer: IpAddr, links: &mut Links) {
    let names = owners(frame);
    // A client that gives up before the reply does not know which endpoint has its request.
    if let (Some(Name::Slot(0)), Some(shm)) = (names.first(), links.shm()) {
        shm.member.slots_at(peer).into_iter().for_each(|slot| shm.pass(slot, frame));
    } else if !pass_in_memory(frame, &names, links) {
        // The switchboard waits for a listener, or answers in place of the dead.
        links.intake.set_aside(frame, &mut links.counters);
    }
}

/// Sends a frame to the member of the named memory that it is for, if that is alive and is not us.
fn pass_in_memory(frame: &[u8], names: &[Name], links: &mut Links) -> bool {
    let (Some(shm), Ok(datagram)) = (links.shm(), Datagram::parse_ethernet(frame.into())) else {
        return false;
    };
    let recipient = match names.first() {
        Some(&Name::Port(space, server)) => {
            shm.member.listener(datagram.destination, space, server)
        }
        Some(&Name::Slot(slot)) => Some(slot).filter(|&slot| shm.member.has_live(slot)),
        _ => None,
    };
    let recipient = recipient.filter(|&slot| slot != shm.member.slot());
    recipient.map(|slot| shm.pass(slot, frame)).is_some()
}

fn message(packet: &Packet<'_>) -> Option<Message> {
    match (packet.header.bth.dest_qp, packet.header.operation) {
        (Qpn::MANAGEMENT, Operation::Datagram { deth, .. }) if deth.q_key == Q_KEY => {
            Message::parse(packet.payload.head()).ok()
        }
        _ => None,
    }
}

/// Whether a frame with these [`owners`] is a request for a port on which we do not listen.
fn is_early(names: &[Name], manager: &Manager) -> bool {
    matches!(names.first(), Some(&Name::Port(space, address)) if !manager.listens_on(space, address.port()))
}

/// The names under which a frame's recipient may be found, best first.
fn owners(frame: &[u8]) -> ArrayVec<Name, 2> {
    let packet =
        Datagram::parse_ethernet(frame.into()).and_then(|datagram| Packet::parse(&datagram));
    let Ok(packet) = packet else { return ArrayVec::new() };
    match message(&packet) {
        Some(Message {
            body: Body::Request { addresses, .. } | Body::Lookup { addresses, .. },
            ..
        }) => {
            let (space, server) = (addresses.space, addresses.server);
            [server, name::wildcard_like(server)].map(|address| Name::Port(space, address)).into()
        }
        Some(message) => [Name::Slot(Id(message.to).slot())].into_iter().collect(),
        None => [Name::Slot(packet.header.bth.dest_qp.slot())].into_iter().collect(),
    }
}
