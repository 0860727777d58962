//! Connection management, step by step. See [`anyrdma_protocol::roce::cm`] for the steps.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyrdma_protocol::Instant;
use anyrdma_protocol::roce;
use anyrdma_protocol::roce::cm::{Addresses, Id, Manager, Offer, Path, PortSpace, Request};

use super::random;
use crate::api::Handle;
use crate::share::name::{Mailbox, Name, wildcard_like};
use crate::{Endpoint, Error, Result};

pub use crate::engine::Sink;

/// An address and port that no other endpoint in the network namespace can have meanwhile.
#[derive(Debug)]
pub struct Port {
    handle: Handle,
    space: PortSpace,
    address: SocketAddr,
    /// What it has claimed: `::` may stand for `0.0.0.0` too.
    names: Vec<Name>,
}

/// Keeps requests coming. Dropping it refuses those that have not been adopted.
#[derive(Debug)]
pub struct Listening(Handle, Id);

/// One connection or lookup. Dropping it tells the peer.
#[derive(Debug)]
pub struct Connection(Handle, Id);

/// A port number for a client. Nothing is steered by it, so it need not be unique.
pub fn any_port() -> Result<u16> {
    const EPHEMERAL: std::ops::Range<u32> = 32768..61000;
    random().map(|[number]| (EPHEMERAL.start + number % EPHEMERAL.len() as u32) as u16)
}

impl Port {
    /// The address is a wildcard, loopback, or one of the interface's. Port 0 asks for a free one.
    /// Unless `is_ipv6_only`, `::` covers IPv4 too.
    pub fn claim(
        endpoint: &Endpoint,
        space: PortSpace,
        address: SocketAddr,
        is_ipv6_only: bool,
    ) -> Result<Self> {
        let (handle, ip) = (endpoint.0.clone(), address.ip().to_canonical());
        if !(ip.is_unspecified() || ip.is_loopback()) {
            handle.present().check_has(ip)?;
        }
        let also =
            (ip == Ipv6Addr::UNSPECIFIED && !is_ipv6_only).then_some(Ipv4Addr::UNSPECIFIED.into());
        for _ in 0..if address.port() == 0 { 64 } else { 1 } {
            let port = if address.port() == 0 { any_port()? } else { address.port() };
            let (address, known) = (SocketAddr::new(ip, port), handle.present().addresses.clone());
            let claimed = handle.at_home(move || {
                let all = [ip]
                    .into_iter()
                    .chain(also)
                    .map(|ip| claim(space, SocketAddr::new(ip, port), &known));
                all.collect::<io::Result<Option<Vec<_>>>>()
            });
            let claimed = claimed.unwrap_or(Err(io::ErrorKind::BrokenPipe.into()));
            if let Some(claims) = claimed.map_err(Error::system(format!("claim {address}")))? {
                let names = claims.iter().map(|claim| claim.0).collect();
                let port = Self { handle, space, address, names };
                return port.handle.with(|engine| engine.open_ports(claims)).map(|()| port);
            }
        }
        Err(Error::AddressInUse(address))
    }

    /// The address, with the port that was chosen.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Has `sink` get a request for each client, which must then be [adopted](Connection::adopt).
    pub fn listen(&self, sink: Sink) -> Result<Listening> {
        let id = open(&self.handle, sink, |manager, _| manager.listen(self.space, self.address))?;
        Ok(Listening(self.handle.clone(), id))
    }
}

/// A wildcard excludes loopback and the `known` addresses of its IP version, and each of those it.
fn claim(
    space: PortSpace,
    address: SocketAddr,
    known: &[IpAddr],
) -> io::Result<Option<(Name, Mailbox)>> {
    let (name, wildcard) = (Name::Port(space, address), wildcard_like(address));
    let mailbox = name.claim()?;
    let specific =
        known.iter().copied().chain([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
    let specific = specific
        .map(|ip| SocketAddr::new(ip, address.port()))
        .filter(|&other| wildcard_like(other) == wildcard);
    for rival in if address == wildcard { specific.collect() } else { vec![wildcard] } {
        if Name::Port(space, rival).is_claimed()? {
            return Ok(None);
        }
    }
    Ok(mailbox.map(|mailbox| (name, mailbox)))
}

fn open(
    handle: &Handle,
    sink: Sink,
    create: impl FnOnce(&mut Manager, Instant) -> Result<Id, roce::Error>,
) -> Result<Id> {
    Ok(handle.with(|engine| {
        engine.manage(|board, now| {
            create(&mut board.connections.manager, now)
                .inspect(|&id| board.connections.set_sink(id, sink))
        })
    })??)
}

impl Connection {
    /// Starts a client. `hosts` come from [`hosts_toward`](super::Raw::hosts_toward).
    pub fn request(
        endpoint: &Endpoint,
        hosts: (IpAddr, IpAddr),
        addresses: Addresses,
        terms: (Option<Path>, Offer),
        data: &[u8],
        sink: Sink,
    ) -> Result<Self> {
        let id = open(&endpoint.0, sink, |manager, now| {
            manager.connect(now, hosts, addresses, terms, data)
        })?;
        Ok(Self(endpoint.0.clone(), id))
    }

    /// Takes over a request that a listener has got.
    pub fn adopt(endpoint: &Endpoint, request: &Request, sink: Sink) -> Result<Self> {
        Ok(Self(endpoint.0.clone(), open(&endpoint.0, sink, |_, _| Ok(request.id))?))
    }

    /// See [`Manager::accept`].
    pub fn accept(&self, offer: Offer, data: &[u8]) -> Result<()> {
        self.step(|manager, now| manager.accept(now, self.1, offer, data))
    }

    /// See [`Manager::reject`].
    pub fn reject(&self, data: &[u8]) -> Result<()> {
        self.step(|manager, now| manager.reject(now, self.1, data))
    }

    /// See [`Manager::establish`].
    pub fn establish(&self) -> Result<()> {
        self.step(|manager, now| manager.establish(now, self.1))
    }

    /// See [`Manager::handle_data`].
    pub fn handle_data(&self) -> Result<()> {
        self.step(|manager, now| manager.handle_data(now, self.1))
    }

    /// See [`Manager::disconnect`].
    pub fn disconnect(&self) -> Result<()> {
        self.step(|manager, now| manager.disconnect(now, self.1))
    }

    fn step(
        &self,
        step: impl FnOnce(&mut Manager, Instant) -> Result<(), roce::Error>,
    ) -> Result<()> {
        Ok(self.0.with(|engine| {
            engine.manage(|board, now| step(&mut board.connections.manager, now))
        })??)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.handle.release(|engine| engine.close_ports(&self.names));
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.0.release(|engine| {
            drop(engine.manage(|board, now| board.connections.close_listener(now, self.1)))
        });
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.0.release(|engine| {
            drop(engine.manage(|board, now| board.connections.close(now, self.1)))
        });
    }
}
