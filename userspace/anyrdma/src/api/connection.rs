//! Connecting by IP address and port, as RDMA-CM does.

use std::net::SocketAddr;

use std::time::{Duration, Instant};

use anyrdma_protocol::roce;
use anyrdma_protocol::roce::cm::{Addresses, Event, Path, PortSpace};
use crossbeam_channel::{Receiver, RecvTimeoutError};

use crate::raw::cm::{self, Sink};
use crate::{Cause, Destination, Endpoint, Error, QpOptions, QueuePair, Result, Service, State};

/// The tie between two queue pairs that met through a [`Listener`](crate::Listener).
///
/// Dropping it tells the peer. Neither that nor the peer's goodbye changes the queue pair, which
/// is yours to [shut down](QueuePair::shut_down) or drop.
#[derive(Debug)]
pub struct Connection {
    id: cm::Connection,
    events: Receiver<Event>,
    peer: SocketAddr,
    data: Vec<u8>,
    destination: Option<Destination>,
}

impl Endpoint {
    /// Connects a new RC or UC queue pair to whatever listens on `server`, which may be any RDMA-CM
    /// program. For a UD queue pair it finds the server's [`destination`](Connection::destination).
    ///
    /// Post receives first. The server sees `data`: up to 56 bytes, or 180 for UD. A silent host is
    /// given up after 8 seconds, and a server that does not decide after 70.
    pub fn connect(
        &self,
        qp: &mut QueuePair,
        server: SocketAddr,
        data: &[u8],
    ) -> Result<Connection> {
        self.check_fresh(qp)?;
        let server = SocketAddr::new(server.ip().to_canonical(), server.port());
        let source = Some(qp.address().ip).filter(|ours| *ours != self.0.present().addresses[0]);
        let hosts = self.0.hosts_toward(source, server.ip())?;
        let client = SocketAddr::new(
            if hosts.1 == server.ip() { hosts.0 } else { server.ip() },
            cm::any_port()?,
        );
        let addresses = Addresses { space: space_of(qp.options.service), client, server };
        let ((sink, events), mtu) = (channel(), self.mtu());
        let path = path_of(&qp.options, mtu);
        let id = cm::Connection::request(self, hosts, addresses, (path, qp.offer()), data, sink)?;
        let (data, destination) = match events.recv() {
            Ok(Event::Reply(offer, data)) => {
                qp.take_offer(hosts, mtu, &offer)?;
                id.establish()?;
                (data, None)
            }
            Ok(Event::Resolved(offer, data)) => {
                qp.bind(hosts.0)?;
                (data, Some(qp.destination(hosts.1, offer.qpn, offer.q_key)?))
            }
            other => return Err(failure(server, other.ok())),
        };
        Ok(Connection { destination, ..Connection::new(id, events, server, data.0) })
    }

    pub(super) fn check_fresh(&self, qp: &QueuePair) -> Result<()> {
        self.0.check_same(&qp.handle)?;
        match qp.status()?.state {
            State::Init => Ok(()),
            _ if qp.options.service == Service::Ud => Ok(()),
            state => Err(roce::Error::State(state).into()),
        }
    }
}

impl Connection {
    pub(super) fn new(
        id: cm::Connection,
        events: Receiver<Event>,
        peer: SocketAddr,
        data: Vec<u8>,
    ) -> Self {
        Self { id, events, peer, data, destination: None }
    }

    /// The other end's address and port.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// What the other end sent along, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.data
    }

    /// For a UD client, the server's queue pair.
    pub fn destination(&self) -> Option<&Destination> {
        self.destination.as_ref()
    }

    /// Tells the peer that the connection has ended. All that it has sent is acknowledged first.
    pub fn disconnect(&self) -> Result<()> {
        self.id.disconnect()
    }

    /// Waits until either end has disconnected, or the peer's process has gone, and returns whether
    /// that happened in time. For UD it never does.
    pub fn wait_for_end(&self, timeout: Duration) -> bool {
        let start = Instant::now();
        loop {
            if let Err(end) = self.events.recv_timeout(timeout.saturating_sub(start.elapsed())) {
                return end == RecvTimeoutError::Disconnected;
            }
        }
    }
}

/// The channel closes with the connection, which wakes every thread that waits.
pub(super) fn channel() -> (Sink, Receiver<Event>) {
    let (sender, events) = crossbeam_channel::unbounded();
    let mut sender = Some(sender);
    let sink = move |event: Event| {
        sender.take_if(|_| event == Event::Disconnected);
        sender.iter().for_each(|sender| drop(sender.send(event.clone())));
    };
    (Box::new(sink), events)
}

pub(super) fn space_of(service: Service) -> PortSpace {
    match service {
        Service::Rc => PortSpace::TCP,
        Service::Uc => PortSpace::IB,
        Service::Ud => PortSpace::UDP,
    }
}

fn path_of(options: &QpOptions, mtu: crate::Mtu) -> Option<Path> {
    // The wire has 4.096 us x 2^code, and 0 for no limit.
    let code = |timeout: Duration| {
        (timeout.as_nanos() / 4096).max(2).next_power_of_two().ilog2().min(31) as u8
    };
    (options.service != Service::Ud).then(|| Path {
        service: options.service,
        mtu,
        traffic_class: options.traffic_class,
        ack_timeout: options.timeout.map_or(0, code),
        retries: options.retries.min(7),
    })
}

/// Explains the event that came in place of a connection.
pub(super) fn failure(peer: SocketAddr, event: Option<Event>) -> Error {
    match event {
        Some(Event::Rejected(reason, data)) => Error::Rejected { peer, reason, data: data.0 },
        Some(Event::Unreachable(cause)) => Error::Connect { peer, cause },
        _ => Error::Connect { peer, cause: Cause::Silence },
    }
}
