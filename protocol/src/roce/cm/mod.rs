//! Connection management: how two ends find each other by IP address and port.
//!
//! A [`Manager`] only swaps what queue pairs need to know. Its caller takes them through their
//! states, at these moments:
//!
//! | Client | Server |
//! |---|---|
//! | [`connect`](Manager::connect) | [`Event::Request`]: get ready, then [`accept`](Manager::accept) |
//! | [`Event::Reply`]: get ready, then [`establish`](Manager::establish) | [`Event::Established`] |
//! | [`disconnect`](Manager::disconnect), from either end | [`Event::Disconnected`], at both |
//!
//! For UD there is no connection, only a lookup: `connect` without a path, `accept`, and
//! [`Event::Resolved`].

mod connection;
mod event;
mod inbound;
mod outbox;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, SocketAddr};

use rustc_hash::FxHashMap;

use super::Error;
use crate::Instant;
use crate::wire::cm::{Body, Subject};
use crate::wire::roce::Mtu;
use connection::{Connection, Phase};
use outbox::Outbox;

pub use crate::wire::cm::{Addresses, Message, Offer, Path, PortSpace, PrivateData, Reason};
pub use event::{Cause, Event, Request};
pub use outbox::Datagram;

/// The most connections and listeners on one manager, those that have just ended included.
pub const MAX_CONNECTIONS: u32 = 1 << 17;
/// The most requests that wait for one listener's decision. Further ones must come again.
pub const MAX_BACKLOG: usize = 4096;

const UNKNOWN: Error = Error::Unknown("connection");

/// Names a connection or a listener. The top byte is the manager's slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u32);

impl Id {
    /// The slot of the process that it belongs to.
    pub fn slot(self) -> u8 {
        (self.0 >> 24) as u8
    }
}

#[derive(Debug)]
struct Listener {
    space: PortSpace,
    address: SocketAddr,
    undecided: usize,
}

/// All connections and listeners of one endpoint.
///
/// To drive it, feed it with [`handle_message`](Self::handle_message) and
/// [`handle_timeout`](Self::handle_timeout), and after any call drain
/// [`poll_transmit`](Self::poll_transmit) and [`poll_event`](Self::poll_event).
#[derive(Debug)]
pub struct Manager {
    slot: u8,
    max_mtu: Mtu,
    seed: u64,
    draws: u64,
    listeners: FxHashMap<Id, Listener>,
    connections: FxHashMap<Id, Connection>,
    /// The server's connections, by their client's address and ID. Strangers choose these keys.
    by_client: BTreeMap<(IpAddr, u32), Id>,
    timers: BTreeSet<(Instant, Id)>,
    outbox: Outbox,
    events: VecDeque<(Id, Event)>,
}

impl Manager {
    /// From now on, refuses paths over `max_mtu`.
    pub fn set_max_mtu(&mut self, max_mtu: Mtu) {
        self.max_mtu = max_mtu;
    }

    /// A manager whose IDs carry `slot`, and that refuses paths over `max_mtu`. Peers must not be
    /// able to predict `seed`.
    pub fn new(slot: u8, max_mtu: Mtu, seed: u64) -> Self {
        let mut manager = Self {
            slot,
            max_mtu,
            seed,
            draws: 0,
            listeners: FxHashMap::default(),
            connections: FxHashMap::default(),
            by_client: BTreeMap::new(),
            timers: BTreeSet::new(),
            outbox: Outbox::default(),
            events: VecDeque::new(),
        };
        // Linux refuses a GUID and queue pair number that it has lately seen, and a process that
        // is started again has the same numbers. So each manager has a GUID of its own.
        manager.outbox.guid = manager.draw();
        manager
    }

    fn draw(&mut self) -> u64 {
        self.draws += 1;
        BuildHasherDefault::<DefaultHasher>::default().hash_one((self.seed, self.draws))
    }

    fn new_id(&mut self) -> Result<Id, Error> {
        let count = self.connections.len() + self.listeners.len() + 1;
        Error::check_limit("connections and listeners", count, MAX_CONNECTIONS)?;
        loop {
            let id = Id(u32::from(self.slot) << 24 | self.draw() as u32 >> 8);
            if !self.connections.contains_key(&id) && !self.listeners.contains_key(&id) {
                return Ok(id);
            }
        }
    }

    /// Takes requests for `address`. With `0.0.0.0` that is every IPv4 address, and with `::`
    /// every address. Keeping two listeners off one port is up to the caller.
    pub fn listen(&mut self, space: PortSpace, address: SocketAddr) -> Result<Id, Error> {
        let id = self.new_id()?;
        self.listeners.insert(id, Listener { space, address, undecided: 0 });
        Ok(id)
    }

    /// Whether it takes requests for `port`, at any address.
    pub fn listens_on(&self, space: PortSpace, port: u16) -> bool {
        self.listeners
            .values()
            .any(|listener| (listener.space, listener.address.port()) == (space, port))
    }

    /// Asks for a connection along `path`, or without one for a UD queue pair's address. Packets
    /// go between `hosts`, ours first, which differ from `addresses` only for loopback.
    pub fn connect(
        &mut self,
        now: Instant,
        hosts: (IpAddr, IpAddr),
        addresses: Addresses,
        (path, offer): (Option<Path>, Offer),
        data: &[u8],
    ) -> Result<Id, Error> {
        let body = match path {
            Some(path) => {
                let data = private_data(data, PrivateData::IN_REQUEST)?;
                Body::Request { addresses, hosts, path, offer, data }
            }
            None => Body::Lookup { addresses, data: private_data(data, PrivateData::IN_LOOKUP)? },
        };
        let id = self.new_id()?;
        let connection = Connection::new(id, hosts, self.draw(), &addresses, path.is_none());
        self.connections.insert(id, connection);
        self.change(id, |connection, outbox| connection.ask(now, Phase::Requesting, body, outbox));
        Ok(id)
    }

    /// Says yes to a request. The queue pair must be ready, since data may overtake the answer.
    pub fn accept(&mut self, now: Instant, id: Id, offer: Offer, data: &[u8]) -> Result<(), Error> {
        let &Connection { is_lookup, service_id, .. } = self.in_phase(id, &[Phase::Deciding])?;
        if is_lookup {
            let data = private_data(data, PrivateData::IN_LOOKUP_REPLY)?;
            let body = Body::LookupReply { status: 0, service_id, offer, data };
            self.change(id, |connection, outbox| connection.conclude(now, body, outbox));
        } else {
            let body = Body::Reply { offer, data: private_data(data, PrivateData::IN_REPLY)? };
            self.change(id, |connection, outbox| {
                connection.ask(now, Phase::Accepting, body, outbox)
            });
        }
        self.leave_backlog(id);
        Ok(())
    }

    /// Says no to a request, or to a reply.
    pub fn reject(&mut self, now: Instant, id: Id, data: &[u8]) -> Result<(), Error> {
        let connection = self.in_phase(id, &[Phase::Deciding, Phase::Confirming])?;
        let limit = if connection.is_lookup {
            PrivateData::IN_LOOKUP_REPLY
        } else {
            PrivateData::IN_REJECTION
        };
        let body = connection.refusal(Reason::APPLICATION, private_data(data, limit)?);
        self.leave_backlog(id);
        self.change(id, |connection, outbox| connection.conclude(now, body, outbox));
        Ok(())
    }

    /// Confirms a reply, once the client's queue pair is ready.
    pub fn establish(&mut self, now: Instant, id: Id) -> Result<(), Error> {
        self.in_phase(id, &[Phase::Confirming])?;
        self.change(id, |connection, outbox| {
            connection.send(Body::Ready, outbox);
            connection.enter(now, Phase::Established);
        });
        Ok(())
    }

    /// Data has come for a server whose client's confirmation has not, which is as good.
    pub fn handle_data(&mut self, now: Instant, id: Id) -> Result<(), Error> {
        self.in_phase(id, &[Phase::Accepting])?;
        self.report(now, id, Phase::Established, Event::Established);
        Ok(())
    }

    /// Ends a connection. If the peer has done so first, this does nothing.
    pub fn disconnect(&mut self, now: Instant, id: Id) -> Result<(), Error> {
        match self.connections.get(&id).ok_or(UNKNOWN)?.phase {
            Phase::Established | Phase::Accepting => {
                self.change(id, |connection, outbox| connection.hang_up(now, outbox))
            }
            Phase::Disconnecting | Phase::Lingering | Phase::Over => {}
            _ => return Err(Error::Argument("there is no connection yet")),
        }
        Ok(())
    }

    /// Gives up an ID. Its peer is told, and it has no more events.
    pub fn close(&mut self, now: Instant, id: Id) {
        self.listeners.remove(&id);
        self.leave_backlog(id);
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.is_closed = true;
        let farewell = match connection.phase {
            Phase::Requesting if connection.is_lookup => None,
            Phase::Requesting => Some(connection.refusal(Reason::TIMEOUT, PrivateData::default())),
            Phase::Deciding | Phase::Confirming | Phase::Accepting => {
                Some(connection.refusal(Reason::APPLICATION, PrivateData::default()))
            }
            Phase::Established => {
                return self.change(id, |connection, outbox| connection.hang_up(now, outbox));
            }
            Phase::Disconnecting | Phase::Lingering => return,
            Phase::Over => None,
        };
        self.change(id, |connection, outbox| match farewell {
            Some(body) => connection.conclude(now, body, outbox),
            None => connection.enter(now, Phase::Over),
        });
    }

    /// Closes everything, for an endpoint that is about to go.
    pub fn close_all(&mut self, now: Instant) {
        self.listeners.clear();
        for id in self.connections.keys().copied().collect::<Vec<_>>() {
            self.close(now, id);
        }
    }

    /// The oldest event not yet taken. A request comes under its listener's ID.
    pub fn poll_event(&mut self) -> Option<(Id, Event)> {
        self.events.pop_front()
    }

    /// The next message to send. They are paced, so more may follow after a timeout.
    pub fn poll_transmit(&mut self, now: Instant) -> Option<Datagram> {
        self.outbox.pop(now)
    }

    /// Whether messages wait for [`poll_transmit`](Self::poll_transmit).
    pub fn has_messages(&self) -> bool {
        self.outbox.resumes_at().is_some()
    }

    /// When to call [`handle_timeout`](Self::handle_timeout) next.
    pub fn poll_timeout(&self) -> Option<Instant> {
        Instant::earliest(self.timers.first().map(|timer| timer.0), self.outbox.resumes_at())
    }

    /// Runs the timers that are due.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.timers.first().filter(|timer| timer.0 <= now) {
            let Connection { phase, gives_up_at, .. } = self.connections[&id];
            match phase {
                Phase::Lingering => self.report(now, id, Phase::Over, Event::Quiet),
                Phase::Established => {
                    self.change(id, |connection, outbox| connection.probe(now, outbox))
                }
                _ if now < gives_up_at => {
                    self.change(id, |connection, outbox| connection.ask_again(now, outbox))
                }
                _ => self.give_up(now, id, Cause::Silence),
            }
        }
    }

    /// The network has refused a message from the connection `id` to `peer`.
    pub fn handle_refusal(&mut self, now: Instant, id: Id, peer: IpAddr, cause: Cause) {
        // Our answer to a stranger carries whatever ID that stranger has named.
        let connection = self.connections.get(&id).filter(|connection| connection.hosts.1 == peer);
        let Some(&Connection { phase, hosts, .. }) = connection else { return };
        if cause == Cause::PortClosed && self.waits_for_server(now, id) {
            return;
        }
        match phase {
            Phase::Requesting | Phase::Accepting | Phase::Disconnecting => {
                self.give_up(now, id, cause)
            }
            // Hosts send few such errors, so this one must do for all connections to it.
            Phase::Established if cause == Cause::PortClosed => {
                let all = self.connections.values();
                let lost = all.filter(|other| (other.phase, other.hosts) == (phase, hosts));
                for id in lost.map(|other| other.id).collect::<Vec<_>>() {
                    self.report(now, id, Phase::Lingering, Event::Disconnected);
                }
            }
            _ => {}
        }
    }

    fn waits_for_server(&mut self, now: Instant, id: Id) -> bool {
        let mut waits = false;
        self.change(id, |connection, _| waits = connection.waits_for_server(now));
        waits
    }

    fn give_up(&mut self, now: Instant, id: Id, cause: Cause) {
        let connection = &self.connections[&id];
        if connection.phase == Phase::Disconnecting {
            return self.report(now, id, Phase::Lingering, Event::Disconnected);
        }
        if cause == Cause::Silence && !connection.is_lookup {
            let data = PrivateData::default();
            let body = Body::Reject { subject: Subject::Other, reason: Reason::TIMEOUT, data };
            connection.send(body, &mut self.outbox);
        }
        self.report(now, id, Phase::Lingering, Event::Unreachable(cause));
    }

    fn in_phase(&self, id: Id, phases: &[Phase]) -> Result<&Connection, Error> {
        match self.connections.get(&id).ok_or(UNKNOWN)? {
            connection if phases.contains(&connection.phase) => Ok(connection),
            Connection { phase: Phase::Lingering | Phase::Over, .. } => {
                Err(Error::Argument("the connection has ended, perhaps because the peer gave up"))
            }
            _ => {
                Err(Error::Argument("the connection is not at the step that this call belongs to"))
            }
        }
    }

    /// Enters `phase`, and tells the owner if there still is one.
    fn report(&mut self, now: Instant, id: Id, phase: Phase, event: Event) {
        let connection = &self.connections[&id];
        // Only an established connection has had packets that could still be on their way.
        let is_news = event != Event::Quiet || connection.was_established;
        if is_news && !connection.is_closed {
            self.events.push_back((id, event));
        }
        self.change(id, |connection, _| connection.enter(now, phase));
    }

    /// The application has dealt with a request. That its client has given up frees no place.
    fn leave_backlog(&mut self, id: Id) {
        let listener =
            self.connections.get_mut(&id).and_then(|connection| connection.listener.take());
        if let Some(listener) = listener.and_then(|listener| self.listeners.get_mut(&listener)) {
            listener.undecided = listener.undecided.saturating_sub(1);
        }
    }

    /// Changes a connection, and keeps the timers and tables in step with it.
    fn change(&mut self, id: Id, change: impl FnOnce(&mut Connection, &mut Outbox)) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        if let Some(timer) = connection.timer {
            self.timers.remove(&(timer, id));
        }
        change(connection, &mut self.outbox);
        self.timers.extend(connection.timer.map(|timer| (timer, id)));
        if connection.phase == Phase::Over {
            let client = (connection.hosts.1, connection.peer_id);
            if self.by_client.get(&client) == Some(&id) {
                self.by_client.remove(&client);
            }
            if connection.is_closed {
                self.connections.remove(&id);
            }
        }
    }
}

fn private_data(bytes: &[u8], limit: usize) -> Result<PrivateData, Error> {
    Error::check_limit("bytes of private data", bytes.len(), limit as u32)?;
    Ok(PrivateData(bytes.to_vec()))
}
