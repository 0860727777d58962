//! Connecting, accepting and disconnecting, and what the peer's answers mean.

use std::ffi::c_int;

use anyrdma::raw::cm::Connection;
use anyrdma::raw::random;
use anyrdma::{Cause, Error, Psn, Qpn, Reason, limits};
use anyrdma_protocol::roce::cm::{Event, Offer, Path, PrivateData, Request};

use super::channel::{Delivered, call_and_wait};
use super::terms::{ACK_TIMEOUT, Terms, matching, retries};
use super::{Id, State, nic, rdma_destroy_id};
use crate::abi::*;
use crate::address::vector;
use crate::call::{Failure, Result, array, at_most, invalid, sign};
use crate::log;
use crate::qp::service_of;

const READY: [u32; 3] = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS];

impl State {
    fn connection(&self) -> Result<&Connection> {
        self.connection.as_ref().ok_or_else(|| {
            invalid("the identifier has neither asked for a connection nor been asked")
        })
    }
}

impl Id {
    /// `usual` with what the program has chosen, and its private data, of at most `room` bytes.
    unsafe fn offer<'a>(
        &self,
        mut usual: Offer,
        chosen: Option<&rdma_conn_param>,
        room: usize,
    ) -> Result<(Offer, &'a [u8])> {
        let qp = unsafe { (*self.c()).qp.as_ref() };
        let own = qp.map(|qp| (qp.qp_num, !qp.srq.is_null()));
        let (qpn, has_srq) =
            own.or(chosen.map(|chosen| (chosen.qp_num, chosen.srq != 0))).unwrap_or_default();
        (usual.qpn, usual.has_srq) = (Qpn::new(qpn), has_srq);
        usual.q_key = if self.is_datagram() { RDMA_UDP_QKEY } else { 0 };
        let Some(chosen) = chosen else { return Ok((usual, &[])) };
        let reads = |name, asked, usual| match asked {
            RDMA_MAX_RESP_RES => Ok(usual),
            _ => at_most(name, asked, limits::READS).map(|()| asked),
        };
        usual.responder_resources =
            reads("responder_resources", chosen.responder_resources, usual.responder_resources)?;
        usual.initiator_depth =
            reads("initiator_depth", chosen.initiator_depth, usual.initiator_depth)?;
        (usual.rnr_retries, usual.flow_control) =
            (chosen.rnr_retry_count.min(7), chosen.flow_control != 0);
        let len = if chosen.private_data.is_null() { 0 } else { chosen.private_data_len };
        at_most("private_data_len", len, room as u64)?;
        Ok((usual, unsafe { array(chosen.private_data, len.into(), "private_data") }?))
    }

    unsafe fn connect(&self, chosen: Option<&rdma_conn_param>) -> Result {
        let (mut state, nic, c) = (self.state(), nic()?, self.c());
        let (paths, qp_type) = unsafe { ((*c).route.num_paths, (*c).qp_type) };
        let (addresses, hosts) =
            state.resolved.filter(|_| paths > 0 && state.connection.is_none()).ok_or_else(
                || invalid("connect once, after rdma_resolve_addr and rdma_resolve_route"),
            )?;
        let path = (!self.is_datagram()).then_some(Path {
            service: service_of(qp_type)?,
            mtu: nic.description.interface.mtu,
            traffic_class: state.traffic_class,
            ack_timeout: state.ack_timeout.unwrap_or(ACK_TIMEOUT),
            retries: retries(chosen.map_or(0, |chosen| chosen.retry_count)),
        });
        let most =
            Offer { responder_resources: u8::MAX, initiator_depth: u8::MAX, ..Offer::default() };
        let room = if path.is_some() { PrivateData::IN_REQUEST } else { PrivateData::IN_LOOKUP };
        let (ours, data) =
            unsafe { self.offer(matching(&most, Psn::new(random::<1>()?[0])), chosen, room) }?;
        state.connection = Some(Connection::request(
            nic.raw()?.endpoint(),
            hosts,
            addresses,
            (path, ours),
            data,
            self.sink(),
        )?);
        state.terms = Some(Terms { path, ours, theirs: None });
        Ok(())
    }

    unsafe fn accept(&self, chosen: Option<&rdma_conn_param>) -> Result {
        let mut state = self.state();
        let terms = state
            .terms
            .filter(|terms| terms.theirs.is_some())
            .ok_or_else(|| invalid("the identifier is not that of a request"))?;
        let room =
            if terms.path.is_some() { PrivateData::IN_REPLY } else { PrivateData::IN_LOOKUP_REPLY };
        let (mut ours, data) = unsafe { self.offer(terms.ours, chosen, room) }?;
        ours.initiator_depth =
            ours.initiator_depth.min(terms.theirs.unwrap_or_default().responder_resources);
        state.terms = Some(Terms { ours, ..terms });
        if terms.path.is_none() {
            return Ok(state.connection()?.accept(ours, data)?);
        }
        let accepted = self
            .advance(&state, &READY)
            .and_then(|()| Ok(state.connection()?.accept(ours, data)?));
        state.is_undecided &= accepted.is_err();
        accepted.inspect_err(|_| drop(self.advance(&state, &[IBV_QPS_ERR])))
    }

    /// Does what an event of the engine calls for, and returns what to tell the program.
    pub(super) fn translate(&self, event: Event) -> Option<Box<Delivered>> {
        let plain = |event, status| Some(Delivered::new(self, event, status));
        // Its context is still the listener's, which the program's handlers would misread.
        if self.state().is_undecided {
            return None;
        }
        let translated = match event {
            Event::Request(request) => return self.admit(*request).map_err(report).ok().flatten(),
            Event::Reply(offer, data) => self.take_reply(offer, data),
            Event::Resolved(offer, data) => self.take_address(offer, data),
            Event::Established => {
                self.state().awaits_end = true;
                return plain(RDMA_CM_EVENT_ESTABLISHED, 0);
            }
            Event::Disconnected => {
                self.state().awaits_end = false;
                return plain(RDMA_CM_EVENT_DISCONNECTED, 0);
            }
            Event::Quiet => return plain(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0),
            Event::Rejected(reason, data) => {
                // An application's refusal is its own to explain.
                if reason != Reason::APPLICATION {
                    self.explain(|peer| Error::Rejected { peer, reason, data: Vec::new() });
                }
                return Some(self.refused(reason).with_data(data.0));
            }
            Event::Unreachable(cause) => {
                self.explain(|peer| Error::Connect { peer, cause });
                return match cause {
                    // A host with an RDMA NIC would have said that nothing listens.
                    Cause::PortClosed => Some(self.refused(Reason::NO_LISTENER)),
                    Cause::Silence => plain(RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
                    _ => plain(RDMA_CM_EVENT_UNREACHABLE, -libc::EHOSTUNREACH),
                };
            }
            _ => return None,
        };
        translated.map_or_else(|failure| plain(RDMA_CM_EVENT_CONNECT_ERROR, -report(failure)), Some)
    }

    fn explain(&self, error: impl FnOnce(std::net::SocketAddr) -> Error) {
        // SAFETY: see `Id::c`. The field has room for an address of any family.
        if let Ok(peer) =
            unsafe { super::sockaddr::read((&raw const (*self.c()).route.destination).cast()) }
        {
            log::warn(error(peer));
        }
    }

    fn refused(&self, reason: Reason) -> Box<Delivered> {
        if self.is_datagram() {
            return Delivered::new(
                self,
                RDMA_CM_EVENT_UNREACHABLE,
                if reason == Reason::NO_LISTENER { 1 } else { 2 },
            );
        }
        let _ = self.advance(&self.state(), &[IBV_QPS_ERR]);
        Delivered::new(self, RDMA_CM_EVENT_REJECTED, reason.0.into())
    }

    /// Gives a request an identifier of its own. If that fails, the client is refused.
    fn admit(&self, request: Request) -> Result<Option<Box<Delivered>>> {
        let (endpoint, listener) = (nic()?.raw()?.endpoint(), self.c());
        // SAFETY: see `Id::c`.
        let (channel, context, ps) =
            unsafe { ((*listener).channel, (*listener).context, (*listener).ps) };
        let refuse = || Connection::adopt(endpoint, &request, Box::new(drop)).map(drop);
        let (is_synchronous, is_ipv6_only) = {
            let state = self.state();
            (
                state.is_synchronous,
                state.is_ipv6_only && state.bound.is_some_and(|bound| bound.is_ipv6()),
            )
        };
        if is_ipv6_only && request.addresses.server.is_ipv4() {
            return Ok(refuse().map(|()| None)?);
        }
        let channel = if is_synchronous { std::ptr::null_mut() } else { channel };
        // SAFETY: a listener's channel outlives it.
        let c = unsafe { Id::create(channel, context, ps) }.inspect_err(|_| drop(refuse()))?;
        // SAFETY: it is new, and nobody else knows it yet.
        let child = unsafe { Id::from_c(c) }?;
        // SAFETY: as above, and `child` is not used after this.
        child.take_request(&request).inspect_err(|_| unsafe {
            drop(refuse());
            rdma_destroy_id(c);
        })?;
        let mut event = Delivered::new(child, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
        (event.c.listen_id, event.owner) = (self.c(), self);
        if let Some(path) = request.path {
            event.c.param.conn =
                rdma_conn_param { retry_count: path.retries, ..parameters(&request.offer) };
        }
        Ok(Some(event.with_data(request.data.0)))
    }

    fn take_request(&self, request: &Request) -> Result {
        let (mut state, nic) = (self.state(), nic()?);
        let qp_type = match request.path.map(|path| path.service) {
            Some(anyrdma::Service::Rc) => IBV_QPT_RC,
            Some(_) => IBV_QPT_UC,
            None => IBV_QPT_UD,
        };
        // SAFETY: see `Id::c`.
        unsafe { (*self.c()).qp_type = qp_type };
        self.set_ends(&mut state, request.addresses, request.hosts, false)?;
        request.path.iter().for_each(|path| self.set_path(path.mtu, path.traffic_class));
        let ours = matching(&request.offer, Psn::new(random::<1>()?[0]));
        state.terms = Some(Terms { path: request.path, ours, theirs: Some(request.offer) });
        state.is_undecided = true;
        state.connection = Some(Connection::adopt(nic.raw()?.endpoint(), request, self.sink())?);
        Ok(())
    }

    /// A program that keeps its queue pair to itself confirms with `rdma_establish`.
    fn take_reply(&self, theirs: Offer, data: PrivateData) -> Result<Box<Delivered>> {
        let mut state = self.state();
        if let Some(terms) = &mut state.terms {
            (terms.ours, terms.theirs) = (
                Offer {
                    qpn: terms.ours.qpn,
                    rnr_retries: terms.ours.rnr_retries,
                    ..matching(&theirs, terms.ours.psn)
                },
                Some(theirs),
            );
        }
        // SAFETY: see `Id::c`.
        let (connection, has_qp) = (state.connection()?, !unsafe { (*self.c()).qp }.is_null());
        if has_qp {
            self.advance(&state, &READY).inspect_err(|_| {
                drop((connection.reject(&[]), self.advance(&state, &[IBV_QPS_ERR])))
            })?;
            // The server may have disconnected already, which the next event will say.
            let _ = connection.establish();
        }
        let mut event = Delivered::new(
            self,
            if has_qp { RDMA_CM_EVENT_ESTABLISHED } else { RDMA_CM_EVENT_CONNECT_RESPONSE },
            0,
        );
        (event.c.param.conn, state.awaits_end) = (parameters(&theirs), true);
        Ok(event.with_data(data.0))
    }

    fn take_address(&self, theirs: Offer, data: PrivateData) -> Result<Box<Delivered>> {
        let state = self.state();
        let (_, hosts) = state.resolved.ok_or(Failure::quiet(libc::EINVAL))?;
        let ah_attr = vector(&nic()?.description, hosts, state.traffic_class)?;
        let mut event = Delivered::new(self, RDMA_CM_EVENT_ESTABLISHED, 0);
        event.c.param.ud = rdma_ud_param {
            ah_attr,
            qp_num: theirs.qpn.get(),
            qkey: theirs.q_key,
            ..rdma_ud_param::default()
        };
        Ok(event.with_data(data.0))
    }
}

/// The peer's offer, as seen from our side: what it initiates, we respond to.
fn parameters(theirs: &Offer) -> rdma_conn_param {
    rdma_conn_param {
        responder_resources: theirs.initiator_depth,
        initiator_depth: theirs.responder_resources,
        flow_control: theirs.flow_control.into(),
        rnr_retry_count: theirs.rnr_retries,
        srq: theirs.has_srq.into(),
        qp_num: theirs.qpn.get(),
        ..rdma_conn_param::default()
    }
}

fn report(failure: Failure) -> c_int {
    failure
        .message
        .iter()
        .for_each(|message| log::warn(format_args!("cannot set up a connection: {message}")));
    failure.errno
}

pub(crate) unsafe extern "C-unwind" fn rdma_connect(
    id: *mut rdma_cm_id,
    chosen: *const rdma_conn_param,
) -> c_int {
    unsafe { call_and_wait("rdma_connect", id, |id| id.connect(chosen.as_ref()).map(|()| true)) }
}

pub(crate) unsafe extern "C-unwind" fn rdma_accept(
    id: *mut rdma_cm_id,
    chosen: *const rdma_conn_param,
) -> c_int {
    unsafe {
        call_and_wait("rdma_accept", id, |id| {
            // Once it is accepted, another thread may destroy the identifier.
            let has_event = !id.is_datagram();
            id.accept(chosen.as_ref()).map(|()| has_event)
        })
    }
}

pub(crate) unsafe extern "C" fn rdma_reject(
    id: *mut rdma_cm_id,
    data: *const u8,
    len: u8,
) -> c_int {
    sign("rdma_reject", || unsafe {
        let data = array(data, if data.is_null() { 0 } else { len.into() }, "private_data")?;
        Ok(Id::from_c(id)?.state().connection()?.reject(data)?)
    })
}

pub(crate) use rdma_reject as rdma_reject_ece;

pub(crate) unsafe extern "C" fn rdma_establish(c: *mut rdma_cm_id) -> c_int {
    sign("rdma_establish", || Ok(unsafe { Id::from_c(c) }?.state().connection()?.establish()?))
}

pub(crate) unsafe extern "C" fn rdma_notify(id: *mut rdma_cm_id, event: u32) -> c_int {
    sign("rdma_notify", || {
        if event != IBV_EVENT_COMM_EST {
            return Err(invalid(format_args!("event is {event}, but must be IBV_EVENT_COMM_EST")));
        }
        unsafe { Id::from_c(id) }?
            .state()
            .connection()?
            .handle_data()
            .map_err(|_| Failure::quiet(libc::EISCONN))
    })
}

pub(crate) unsafe extern "C-unwind" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    let disconnect = |id: &Id| {
        let mut state = id.state();
        id.advance(&state, &[IBV_QPS_ERR])?;
        // Programs call this on any identifier when they clean up.
        let connection = state.connection.as_ref().filter(|_| !id.is_datagram());
        connection.ok_or(Failure::quiet(libc::EINVAL))?.disconnect()?;
        Ok(std::mem::take(&mut state.awaits_end))
    };
    unsafe { call_and_wait("rdma_disconnect", id, disconnect) }
}
