//! The layer below the safe API, for building other interfaces such as libibverbs.
//!
//! Here objects are plain IDs of the [`Device`], registered memory belongs to the caller, and
//! events are pushed and not polled.

pub mod cm;

use std::net::IpAddr;
use std::ops::Range;

use anyrdma_protocol::roce::{self, Completion, CqId, Device, Event, SendRequest};

use crate::engine::Engine;
use crate::fork;
use crate::host::{Interface, Netlink};
use crate::memory::{self, mappings};
use crate::{Config, Endpoint, Error, Mtu, Qpn, Result};

pub use crate::fork::Origin;
pub use crate::link::Route;

/// Unchecked access to an endpoint.
#[derive(Debug)]
pub struct Raw(Endpoint);

/// Posts to one queue pair, under one hold of the engine's lock.
pub struct Poster<'a> {
    engine: &'a mut Engine,
    qpn: Qpn,
}

impl Raw {
    /// Opens an endpoint. `observer` gets each event of its device under the engine's lock, on any
    /// thread, so it must not call the endpoint. Failures are also logged.
    ///
    /// # Safety
    /// Memory that is registered with the device may be read and written at any time until it is
    /// revoked, so it must be the caller's to give. It may be unmapped early if it has passed
    /// [`check_memory`](Self::check_memory). No safe object may be made from the endpoint.
    #[allow(unsafe_code, reason = "it only states a contract")]
    pub unsafe fn open(
        config: &Config,
        observer: impl FnMut(Event) + Send + 'static,
    ) -> Result<Self> {
        let endpoint = Endpoint::open(config)?;
        endpoint.0.with(|engine| engine.observer = Some(Box::new(observer)));
        Ok(Self(endpoint))
    }

    /// The endpoint, for what it tells of itself, and for [`cm`].
    #[inline]
    pub fn endpoint(&self) -> &Endpoint {
        &self.0
    }

    /// Whether it is the parent's, in a forked child. Then every call but dropping it panics.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.0.0.origin.is_ancestor()
    }

    /// Runs `action` on the device, under the engine's lock.
    #[inline]
    pub fn with<T>(&self, action: impl FnOnce(&mut Device) -> T) -> T {
        self.0.0.with(|engine| {
            let outcome = action(&mut engine.device);
            engine.hand_over_leftovers();
            outcome
        })
    }

    /// Like [`with`](Self::with), once all posts have left, and a queue pair that is to be stopped,
    /// reset or destroyed has sent what it owes.
    pub fn once_settled<T>(
        &self,
        closing: impl Into<Option<Qpn>>,
        action: impl FnOnce(&mut Device) -> T,
    ) -> T {
        self.0.0.with(|engine| {
            engine.settle_debts(closing.into());
            let outcome = action(&mut engine.device);
            engine.hand_over_leftovers();
            outcome
        })
    }

    /// Posts any number of requests, which then leave together.
    #[inline]
    pub fn post<T>(&self, qpn: Qpn, action: impl FnOnce(&mut Poster<'_>) -> T) -> T {
        self.0.0.with(|engine| {
            let outcome = action(&mut Poster { engine, qpn });
            engine.on_posted();
            outcome
        })
    }

    /// Takes completions, and drives the endpoint if there are none.
    #[inline]
    pub fn poll(&self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        self.0.0.poll(cq, out)
    }

    /// Says that the caller is about to sleep, so that the background thread takes over at once.
    pub fn hand_over(&self) {
        self.0.0.with(|engine| engine.hand_over());
    }

    /// The way from one of our addresses to any queue pair at `peer`, as datagrams need it. On `xdp`
    /// it may take three seconds to fail.
    pub fn route(&self, source: IpAddr, peer: IpAddr, mtu: Mtu) -> Result<Route> {
        self.0.0.route((source, peer), None, mtu)
    }

    /// Like [`route`](Self::route), to one queue pair. That tells which link reaches it, and so the window.
    pub fn route_to(&self, source: IpAddr, (peer, qpn): (IpAddr, Qpn), mtu: Mtu) -> Result<Route> {
        self.0.0.route((source, peer), Some(qpn), mtu)
    }

    /// The addresses that packets to `peer` carry, ours first. A `source` that is not the
    /// interface's is ignored, and a loopback `peer` stands for the interface itself.
    pub fn hosts_toward(&self, source: Option<IpAddr>, peer: IpAddr) -> Result<(IpAddr, IpAddr)> {
        self.0.0.hosts_toward(source, peer)
    }

    /// Checks that the CPU can reach `range`. On x86-64 this also installs a handler for SIGSEGV
    /// and SIGBUS, so that unmapping the range later fails requests and not the process.
    pub fn check_memory(range: Range<u64>, needs_write: bool) -> Result<()> {
        memory::catch_faults();
        mappings::check(range, needs_write)
    }
}

impl Poster<'_> {
    /// Adds a request to the send queue.
    #[inline]
    pub fn post(&mut self, request: &SendRequest<'_>) -> Result<(), roce::Error> {
        self.engine.enqueue(self.qpn, request)
    }

    /// How many more requests the send queue takes now.
    pub fn room(&self) -> Result<u32, roce::Error> {
        Ok(self.engine.device.query_qp(self.qpn)?.send_room)
    }
}

/// The interface that an endpoint with some settings would have.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Survey {
    pub name: String,
    pub index: u32,
    pub mac: [u8; 6],
    /// IPv4 first, then IPv6. There is at least one.
    pub addresses: Vec<IpAddr>,
    pub mtu: Mtu,
}

impl Survey {
    /// Looks, and opens nothing.
    pub fn of(config: &Config) -> Result<Self> {
        config.check()?;
        let mut netlink = Netlink::open()?;
        let (mut rails, mtu) = Interface::rails(&mut netlink, config, None)?;
        let Interface { name, index, mac, addresses, .. } = rails.swap_remove(0);
        Ok(Self { name, index, mac, addresses, mtu })
    }
}

/// Runs `action` while no thread can fork, so that a lock which it takes is never inherited locked.
/// It must not block, or use an endpoint.
pub fn without_forks<T>(action: impl FnOnce() -> T) -> T {
    let _held_off = fork::hold_off();
    action()
}

/// `N` numbers that a peer cannot predict.
pub fn random<const N: usize>() -> Result<[u32; N]> {
    let mut bytes = [[0; 4]; N];
    let drawn = getrandom::fill(bytes.as_flattened_mut());
    drawn.map_err(|error| {
        Error::system("draw a random number")(std::io::Error::other(error.to_string()))
    })?;
    Ok(bytes.map(u32::from_ne_bytes))
}
