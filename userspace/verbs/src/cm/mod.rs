//! librdmacm: identifiers, which are to RDMA what sockets are to TCP.

mod addrinfo;
mod channel;
mod connect;
mod endpoint;
mod queues;
mod resolve;
mod sockaddr;
mod terms;

/// The functions that are exported by name.
pub(crate) mod entry {
    pub(crate) use super::addrinfo::*;
    pub(crate) use super::channel::*;
    pub(crate) use super::connect::*;
    pub(crate) use super::endpoint::*;
    pub(crate) use super::queues::*;
    pub(crate) use super::resolve::*;
    pub(crate) use super::terms::*;
    pub(crate) use super::{
        rdma_create_id, rdma_destroy_id, rdma_free_devices, rdma_get_devices, rdma_set_option,
    };
}

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::net::IpAddr;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard};

use anyrdma::raw::Origin;
use anyrdma::raw::cm::{Connection, Listening, Port};
use anyrdma_protocol::roce::cm::{Addresses, PortSpace};

use crate::abi::*;
use crate::call::{
    Failure, Result, array, at_most, get, give, invalid, lock, pointer, put, sign, unsupported,
};
use crate::device::{self, Context};
use crate::events::Unacknowledged;
use crate::memory::ibv_alloc_pd;
use crate::nic::{Nic, Process};
use channel::{Channel, Inbox};
use terms::Terms;

/// What all of a process's identifiers share. As upstream, it stays for good.
#[derive(Default)]
pub(crate) struct Shared {
    /// The context and its default domain.
    device: Option<(*mut ibv_context, *mut ibv_pd)>,
    retired_channels: channel::Retired,
}

// SAFETY: a context and a domain may be used from any thread.
unsafe impl Send for Shared {}

#[repr(C)]
struct Id {
    c: UnsafeCell<rdma_cm_id>,
    path: UnsafeCell<ibv_sa_path_rec>,
    origin: Origin,
    inbox: Arc<Inbox>,
    unacknowledged: Unacknowledged,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Its calls wait for their events, on a channel of its own.
    is_synchronous: bool,
    reuses_address: bool,
    /// Otherwise a listener on `::` takes IPv4 too.
    is_ipv6_only: bool,
    traffic_class: u8,
    ack_timeout: Option<u8>,
    /// What `rdma_bind_addr` was given.
    bound: Option<std::net::SocketAddr>,
    /// Both ends as the program knows them, and as packets carry them.
    resolved: Option<(Addresses, (IpAddr, IpAddr))>,
    terms: Option<Terms>,
    /// It is connected as far as the program knows, so a disconnection will be an event.
    awaits_end: bool,
    /// It stands for a request that has not been accepted.
    is_undecided: bool,
    // In the order in which they must go.
    connection: Option<Connection>,
    listening: Option<Listening>,
    port: Option<Port>,
    /// How a listener from `rdma_create_ep` makes each client's queue pair.
    template: Option<ibv_qp_init_attr>,
}

/// The process's context for connection management, which is opened on first use.
fn device() -> Result<(*mut ibv_context, *mut ibv_pd)> {
    let mut shared = lock(&Process::get().cm);
    if let Some(device) = shared.device {
        return Ok(device);
    }
    let context = device::open()?;
    // SAFETY: the context has just been opened.
    Ok(*shared.device.insert((context, unsafe { ibv_alloc_pd(context) })))
}

fn nic() -> Result<&'static Nic> {
    // SAFETY: that context is never closed.
    Ok(&unsafe { Context::from_c(device()?.0) }?.nic)
}

impl Id {
    unsafe fn from_c<'a>(id: *mut rdma_cm_id) -> Result<&'a Self> {
        match unsafe { get(id.cast::<Self>(), "the identifier") }? {
            id if id.origin.is_ancestor() => {
                Err(Failure::new(libc::EIO, "the identifier is the parent process's"))
            }
            id => Ok(id),
        }
    }

    /// Without a channel it is synchronous.
    unsafe fn create(
        channel: *mut rdma_event_channel,
        context: *mut c_void,
        ps: u32,
    ) -> Result<*mut rdma_cm_id> {
        if !matches!(ps, RDMA_PS_TCP | RDMA_PS_UDP | RDMA_PS_IB) {
            return Err(unsupported(format_args!("port space {ps:#x}")));
        }
        device()?;
        let state = State { is_synchronous: channel.is_null(), ..State::default() };
        let channel = if channel.is_null() { Channel::create()? } else { channel };
        let qp_type = if ps == RDMA_PS_UDP { IBV_QPT_UD } else { IBV_QPT_RC };
        Ok(give(Box::new(Self {
            c: rdma_cm_id { channel, context, ps, qp_type, ..rdma_cm_id::default() }.into(),
            path: UnsafeCell::default(),
            origin: Origin::here(),
            inbox: Inbox::new(unsafe { Channel::from_c(channel) }?),
            unacknowledged: Unacknowledged::default(),
            state: Mutex::new(state),
        })))
    }

    /// The C struct, which lives as long as `self`. The program reads it at any time, may set its
    /// `context`, and keeps its own calls apart. So use single fields, and never borrow the whole.
    fn c(&self) -> *mut rdma_cm_id {
        self.c.get()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn space(&self) -> PortSpace {
        // SAFETY: see `Id::c`.
        PortSpace(unsafe { (*self.c()).ps } as u16)
    }

    fn is_datagram(&self) -> bool {
        // SAFETY: see `Id::c`.
        unsafe { (*self.c()).qp_type == IBV_QPT_UD }
    }

    fn attach_to_device(&self) -> Result {
        let ((verbs, pd), c) = (device()?, self.c());
        // SAFETY: see `Id::c`.
        unsafe {
            ((*c).verbs, (*c).port_num) = (verbs, 1);
            if (*c).pd.is_null() {
                (*c).pd = pd;
            }
        }
        Ok(())
    }
}

pub(crate) unsafe extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_id,
    context: *mut c_void,
    ps: u32,
) -> c_int {
    sign("rdma_create_id", || unsafe {
        put(out, ptr::null_mut()).and_then(|()| put(out, Id::create(channel, context, ps)?))
    })
}

pub(crate) unsafe extern "C" fn rdma_destroy_id(c: *mut rdma_cm_id) -> c_int {
    sign("rdma_destroy_id", || unsafe {
        let id = get(c.cast::<Id>(), "the identifier")?;
        if id.origin.is_ancestor() {
            return Ok(());
        }
        id.release_event();
        // Another thread may be turning one of its events into a call on the connection.
        id.inbox.close(id);
        id.unacknowledged.wait_for_none();
        let (is_synchronous, channel) = (id.state().is_synchronous, (*c).channel);
        drop(Box::from_raw(c.cast::<Id>()));
        if is_synchronous {
            channel::rdma_destroy_event_channel(channel);
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    name: c_int,
    value: *const u8,
    len: usize,
) -> c_int {
    sign("rdma_set_option", || {
        let (mut state, value) = unsafe { (Id::from_c(id)?.state(), array(value, len, "optval")?) };
        match (level, name, value) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[class]) => state.traffic_class = class,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[code]) => {
                at_most("the ACK timeout", code, 31_u8)?;
                state.ack_timeout = Some(code);
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, [_, _, _, _]) => {
                state.reuses_address = value != [0; 4]
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, [_, _, _, _]) => {
                state.is_ipv6_only = value != [0; 4]
            }
            (RDMA_OPTION_ID, 0..=3, _) => {
                return Err(invalid(format_args!(
                    "optlen is {len}, which is wrong for option {name}"
                )));
            }
            _ => return Err(unsupported(format_args!("option {name} of level {level}"))),
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context {
    let list: *mut *mut ibv_context =
        pointer("rdma_get_devices", || Ok(give(Box::new([device()?.0, ptr::null_mut()]))));
    if let Some(count) = unsafe { count.as_mut() } {
        *count = (!list.is_null()).into();
    }
    list
}

pub(crate) unsafe extern "C" fn rdma_free_devices(list: *mut [*mut ibv_context; 2]) {
    if !list.is_null() {
        drop(unsafe { Box::from_raw(list) });
    }
}
