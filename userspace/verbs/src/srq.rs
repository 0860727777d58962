//! Shared receive queues.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::sync::Arc;

use anyrdma::limits;
use anyrdma_protocol::roce::{Capacity, SrqId};

use crate::abi::*;
use crate::async_events::Live;
use crate::call::{Result, at_most, get, invalid, lock, pointer, put, status, unsupported};
use crate::events::Unacknowledged;
use crate::memory::Domain;
use crate::qp::for_each_receive;

#[repr(C)]
pub(crate) struct Srq {
    c: UnsafeCell<ibv_srq>,
    pub(crate) id: SrqId,
    pub(crate) domain: Arc<Domain>,
    pub(crate) unacknowledged: Unacknowledged,
    capacity: Capacity,
}

impl Srq {
    #[inline]
    pub(crate) unsafe fn from_c<'a>(srq: *mut ibv_srq) -> Result<&'a Self> {
        unsafe { get(srq.cast(), "the shared receive queue") }
    }
}

pub(crate) unsafe fn create_srq(
    pd: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
) -> Result<*mut ibv_srq> {
    let (domain, &ibv_srq_init_attr { srq_context, attr }) =
        unsafe { (Domain::from_c(pd)?, get(init, "srq_init_attr")?) };
    at_most("max_wr", attr.max_wr, limits::QUEUE_DEPTH)?;
    at_most("max_sge", attr.max_sge, limits::SEGMENTS)?;
    if attr.max_wr == 0 {
        return Err(invalid("max_wr is 0, but must be at least 1"));
    }
    let capacity = Capacity { depth: attr.max_wr, segments: attr.max_sge.max(1) };
    let c =
        ibv_srq { context: unsafe { (*pd).context }, srq_context, pd, ..ibv_srq::default() }.into();
    unsafe { (*init).attr.max_sge = capacity.segments };
    domain.raw()?.with(|device| {
        let (id, unacknowledged) =
            (device.create_srq(domain.id, capacity)?, Unacknowledged::default());
        let srq = Box::into_raw(Box::new(Srq {
            c,
            id,
            domain: Arc::clone(domain),
            unacknowledged,
            capacity,
        }));
        // SAFETY: `ibv_destroy_srq` removes it, and its events.
        lock(&domain.context.nic.targets).srqs.insert(id, unsafe { Live::new(srq) });
        Ok(srq.cast())
    })
}

pub(crate) unsafe extern "C" fn ibv_create_srq(
    pd: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    pointer("ibv_create_srq", || unsafe { create_srq(pd, init) })
}

pub(crate) unsafe extern "C" fn ibv_modify_srq(
    srq: *mut ibv_srq,
    attr: *const ibv_srq_attr,
    mask: u32,
) -> c_int {
    status("ibv_modify_srq", || {
        let (srq, attr) = unsafe { (Srq::from_c(srq)?, get(attr, "srq_attr")?) };
        if mask & !IBV_SRQ_LIMIT != 0 {
            return Err(unsupported("resizing a shared receive queue"));
        }
        if mask != 0 {
            at_most("srq_limit", attr.srq_limit, srq.capacity.depth)?;
            srq.domain.raw()?.with(|device| device.set_low_water(srq.id, attr.srq_limit))?;
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn ibv_query_srq(srq: *mut ibv_srq, out: *mut ibv_srq_attr) -> c_int {
    status("ibv_query_srq", || {
        let Srq { id, domain, capacity, .. } = unsafe { Srq::from_c(srq) }?;
        let srq_limit = domain.raw()?.with(|device| device.low_water(*id))?;
        unsafe {
            put(out, ibv_srq_attr { max_wr: capacity.depth, max_sge: capacity.segments, srq_limit })
        }
    })
}

pub(crate) unsafe extern "C" fn ibv_destroy_srq(c: *mut ibv_srq) -> c_int {
    status("ibv_destroy_srq", || {
        let srq = unsafe { Srq::from_c(c) }?;
        let context = &srq.domain.context;
        let Ok(raw) = context.nic.raw() else { return Ok(()) };
        raw.with(|device| {
            device.destroy_srq(srq.id).map(|()| lock(&context.nic.targets).srqs.remove(&srq.id))
        })?;
        context.forget(srq, &srq.unacknowledged);
        drop(unsafe { Box::from_raw(c.cast::<Srq>()) });
        Ok(())
    })
}

pub(crate) unsafe extern "C-unwind" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    status("ibv_post_srq_recv", || unsafe {
        let srq = Srq::from_c(srq)?;
        for_each_receive(
            &srq.domain,
            (first, bad),
            srq.capacity.segments,
            |device, id, segments| device.post_shared_receive(srq.id, id, segments),
        )
    })
}
