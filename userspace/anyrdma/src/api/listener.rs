//! Waiting for clients on an IP address and port, as RDMA-CM does.

use std::net::SocketAddr;

use std::time::Duration;

use anyrdma_protocol::roce;
use anyrdma_protocol::roce::cm::{Event, Request};
use crossbeam_channel::Receiver;

use super::connection::{channel, failure, space_of};
use crate::raw::cm;
use crate::{Connection, Endpoint, Error, QueuePair, Result, Service};

/// Takes requests from [`Endpoint::connect`], or from any RDMA-CM program.
///
/// Dropping it refuses the requests that wait, and leaves its connections alone.
#[derive(Debug)]
pub struct Listener {
    _listening: cm::Listening,
    port: cm::Port,
    endpoint: Endpoint,
    events: Receiver<Event>,
}

/// A client that waits for an answer. Dropping it refuses.
#[derive(Debug)]
pub struct ConnectRequest {
    id: cm::Connection,
    endpoint: Endpoint,
    events: Receiver<Event>,
    request: Box<Request>,
}

impl Endpoint {
    /// Listens for queue pairs of one service. These ports are not TCP's, and each service has its
    /// own. The address may be a wildcard, and with port 0 a free one is chosen.
    pub fn listen(&self, address: SocketAddr, service: Service) -> Result<Listener> {
        let (port, (sink, events)) =
            (cm::Port::claim(self, space_of(service), address, false)?, channel());
        Ok(Listener { _listening: port.listen(sink)?, port, endpoint: self.clone(), events })
    }
}

impl Listener {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Waits for the next client, and gives `None` if none comes in time.
    pub fn next(&self, timeout: Duration) -> Result<Option<ConnectRequest>> {
        let next = self.events.recv_timeout(timeout);
        let Ok(Event::Request(request)) = next else { return Ok(None) };
        let (sink, events) = channel();
        let id = cm::Connection::adopt(&self.endpoint, &request, sink)?;
        Ok(Some(ConnectRequest { id, endpoint: self.endpoint.clone(), events, request }))
    }
}

impl ConnectRequest {
    /// The client's address and port.
    pub fn peer(&self) -> SocketAddr {
        self.request.addresses.client
    }

    /// What the client sent along, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.request.data.0
    }

    /// Connects a new queue pair to the client's, and waits until the client is ready too. Post
    /// receives first. A UD queue pair is only made known, and may serve any number of clients.
    ///
    /// The client sees `data`: up to 196 bytes, or 136 for UD.
    pub fn accept(self, qp: &mut QueuePair, data: &[u8]) -> Result<Connection> {
        let (peer, Request { hosts, path, offer, data: theirs, .. }) = (self.peer(), *self.request);
        self.endpoint.check_fresh(qp)?;
        if qp.options.service != path.map_or(Service::Ud, |path| path.service) {
            return Err(Error::Refused(roce::Error::Argument(
                "the client has another kind of queue pair",
            )));
        }
        let mut ours = qp.offer();
        if let Some(path) = path {
            qp.take_offer(hosts, path.mtu, &offer)?;
            ours.initiator_depth = ours.initiator_depth.min(offer.responder_resources);
        }
        self.id.accept(ours, data)?;
        match path.map(|_| self.events.recv().ok()) {
            None | Some(Some(Event::Established)) => {
                Ok(Connection::new(self.id, self.events, peer, theirs.0))
            }
            Some(other) => Err(failure(peer, other)),
        }
    }

    /// Refuses. The client sees `data`: up to 148 bytes, or 136 for UD.
    pub fn reject(self, data: &[u8]) -> Result<()> {
        self.id.reject(data)
    }
}
