//! Binding, listening, and finding the way to a server.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyrdma::Error;
use anyrdma::raw::cm::{Port, any_port};
use anyrdma_protocol::roce::cm::Addresses;
use anyrdma_protocol::wire::cm::gid;

use super::channel::call_and_wait;
use super::{Id, State, nic, sockaddr, terms};
use crate::abi::*;
use crate::call::{Failure, Result, invalid, sign};
use crate::log;
use crate::query::DEFAULT_P_KEY;

impl Id {
    fn claim(&self, state: &mut State, address: SocketAddr) -> Result {
        let port = Port::claim(nic()?.raw()?.endpoint(), self.space(), address, state.is_ipv6_only);
        state.bound = Some(state.port.insert(port.map_err(not_available)?).address());
        Ok(())
    }

    pub(super) fn bind(&self, state: &mut State, address: SocketAddr) -> Result {
        if state.bound.is_some() || state.resolved.is_some() {
            return Err(invalid("the identifier is bound already"));
        }
        // Several may share the port then, until one of them listens.
        let shares = state.reuses_address && address.port() != 0;
        self.claim(state, SocketAddr::new(address.ip(), if shares { 0 } else { address.port() }))?;
        if shares {
            (state.port, state.bound) = (None, Some(address));
        }
        // SAFETY: see `Id::c`. The route is not read before this call has succeeded.
        let (description, route) = (&nic()?.description, unsafe { &mut (*self.c()).route });
        route.source =
            sockaddr::storage(state.bound.unwrap_or(address), description.interface.index);
        // As on Linux, that names no device. Programs then go by the interfaces' own addresses.
        let is_elsewhere =
            address.ip().is_loopback() && description.gid_index(address.ip()).is_none();
        if address.ip().is_unspecified() || is_elsewhere {
            return Ok(());
        }
        (route.sgid, route.pkey) = (Gid(gid(address.ip()).octets()), DEFAULT_P_KEY);
        self.attach_to_device()
    }

    /// Records both ends, here and for the program to read.
    pub(super) fn set_ends(
        &self,
        state: &mut State,
        addresses: Addresses,
        hosts: (IpAddr, IpAddr),
        is_client: bool,
    ) -> Result {
        let ends = if is_client {
            [addresses.client, addresses.server]
        } else {
            [addresses.server, addresses.client]
        };
        // SAFETY: see `Id::c`. The route is not read before this call has succeeded.
        let (scope, route) =
            (nic()?.description.interface.index, unsafe { &mut (*self.c()).route });
        [route.source, route.destination] = ends.map(|end| sockaddr::storage(end, scope));
        (route.sgid, route.dgid, route.pkey) =
            (Gid(gid(hosts.0).octets()), Gid(gid(hosts.1).octets()), DEFAULT_P_KEY);
        state.resolved = Some((addresses, hosts));
        self.attach_to_device()
    }

    /// Fills in the path record, which Ethernet has only for the sake of programs.
    pub(super) fn set_path(&self, mtu: anyrdma::Mtu, traffic_class: u8) {
        const EXACTLY: u8 = 2;
        // SAFETY: see `Id::c`. The route is not read before this call has succeeded.
        let route = unsafe { &mut (*self.c()).route };
        let record = ibv_sa_path_rec {
            dgid: route.dgid,
            sgid: route.sgid,
            hop_limit: 64,
            traffic_class,
            reversible: 1,
            numb_path: 1,
            pkey: DEFAULT_P_KEY,
            mtu_selector: EXACTLY,
            mtu: mtu.code(),
            packet_life_time_selector: EXACTLY,
            packet_life_time: terms::ACK_TIMEOUT - 1,
            ..ibv_sa_path_rec::default()
        };
        // SAFETY: the program learns of the record only below.
        unsafe { *self.path.get() = record };
        (route.path_rec, route.num_paths) = (self.path.get(), 1);
    }

    fn resolve(&self, source: Option<SocketAddr>, server: SocketAddr) -> Result {
        let (mut state, nic) = (self.state(), nic()?);
        if state.resolved.is_some() || state.listening.is_some() {
            return Err(invalid("the identifier has a peer already, or is listening"));
        }
        if let (Some(source), None) = (source, state.bound) {
            self.bind(&mut state, source)?;
        }
        let bound = state.bound.map(|bound| bound.ip());
        match nic.raw()?.hosts_toward(bound, server.ip()) {
            Ok(hosts) => {
                let loopback = if server.is_ipv4() {
                    Ipv4Addr::LOCALHOST.into()
                } else {
                    std::net::Ipv6Addr::LOCALHOST.into()
                };
                let server = SocketAddr::new(
                    if server.ip().is_unspecified() { loopback } else { server.ip() },
                    server.port(),
                );
                let port = state.bound.map_or_else(any_port, |bound| Ok(bound.port()))?;
                let client = SocketAddr::new(
                    if hosts.1 == server.ip() { hosts.0 } else { server.ip() },
                    port,
                );
                // Nothing is steered by a client's port, and holding it would cost a descriptor.
                state.port = None;
                self.set_ends(
                    &mut state,
                    Addresses { space: self.space(), client, server },
                    hosts,
                    true,
                )?;
                self.announce(RDMA_CM_EVENT_ADDR_RESOLVED, 0);
            }
            Err(error) => {
                log::warn(format_args!("rdma_resolve_addr: {error}"));
                self.announce(RDMA_CM_EVENT_ADDR_ERROR, -Failure::from(error).errno);
            }
        }
        Ok(())
    }
}

fn not_available(error: Error) -> Failure {
    match error {
        Error::Interface { .. } => Failure::new(libc::EADDRNOTAVAIL, error),
        error => error.into(),
    }
}

pub(crate) unsafe extern "C" fn rdma_bind_addr(
    id: *mut rdma_cm_id,
    address: *const libc::sockaddr,
) -> c_int {
    sign("rdma_bind_addr", || unsafe {
        Id::from_c(id).and_then(|id| id.bind(&mut id.state(), sockaddr::read(address)?))
    })
}

/// The backlog is always 4096.
pub(crate) unsafe extern "C" fn rdma_listen(id: *mut rdma_cm_id, _backlog: c_int) -> c_int {
    sign("rdma_listen", || {
        let id = unsafe { Id::from_c(id) }?;
        let state = &mut *id.state();
        match (state.resolved, state.bound, &state.port) {
            (Some(_), ..) => return Err(invalid("the identifier has a peer, so it cannot listen")),
            (_, None, _) => id.bind(state, (Ipv4Addr::UNSPECIFIED, 0).into())?,
            (_, Some(address), None) => id.claim(state, address)?,
            _ => {}
        }
        if let (Some(port), None) = (&state.port, &state.listening) {
            state.listening = Some(port.listen(id.sink())?);
        }
        Ok(())
    })
}

/// The answer needs no network, so there is no timeout.
pub(crate) unsafe extern "C-unwind" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *const libc::sockaddr,
    server: *const libc::sockaddr,
    _timeout_ms: c_int,
) -> c_int {
    unsafe {
        call_and_wait("rdma_resolve_addr", id, |id| {
            let is_given =
                source.cast::<libc::sa_family_t>().as_ref().is_some_and(|family| *family != 0);
            id.resolve(
                is_given.then(|| sockaddr::read(source)).transpose()?,
                sockaddr::read(server)?,
            )
            .map(|()| true)
        })
    }
}

pub(crate) unsafe extern "C-unwind" fn rdma_resolve_route(
    id: *mut rdma_cm_id,
    _timeout_ms: c_int,
) -> c_int {
    let resolve = |id: &Id| {
        let state = id.state();
        state
            .resolved
            .ok_or_else(|| invalid("the address is not resolved; call rdma_resolve_addr first"))?;
        id.set_path(nic()?.description.interface.mtu, state.traffic_class);
        id.announce(RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
        Ok(true)
    };
    unsafe { call_and_wait("rdma_resolve_route", id, resolve) }
}

/// The port in network byte order, which both families have at the same place.
fn port_of(address: &libc::sockaddr_storage) -> u16 {
    // SAFETY: the storage is larger and as aligned, and both families keep the port there.
    unsafe { (*std::ptr::from_ref(address).cast::<libc::sockaddr_in>()).sin_port }
}

pub(crate) unsafe extern "C" fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16 {
    if id.is_null() { 0 } else { port_of(unsafe { &(*id).route.source }) }
}

pub(crate) unsafe extern "C" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> u16 {
    if id.is_null() { 0 } else { port_of(unsafe { &(*id).route.destination }) }
}
