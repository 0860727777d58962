//! Synchronous identifiers in one call each.

use std::ffi::c_int;
use std::ptr;

use super::channel::{Delivered, rdma_ack_cm_event, rdma_get_cm_event};
use super::queues::{self, rdma_destroy_qp, rdma_destroy_srq};
use super::resolve::{rdma_resolve_addr, rdma_resolve_route};
use super::{Id, rdma_destroy_id, sockaddr};
use crate::abi::*;
use crate::call::{Failure, Result, get, guard, invalid, put, sign};

pub(crate) unsafe extern "C" fn rdma_create_ep(
    out: *mut *mut rdma_cm_id,
    info: *const rdma_addrinfo,
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    sign("rdma_create_ep", || unsafe {
        let info = get(info, "res")?;
        let id = Id::create(ptr::null_mut(), ptr::null_mut(), info.ai_port_space)?;
        set_up(id, info, pd, init).and_then(|()| put(out, id)).inspect_err(|_| rdma_destroy_ep(id))
    })
}

unsafe fn set_up(
    c: *mut rdma_cm_id,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> Result {
    unsafe {
        let id = Id::from_c(c)?;
        if info.ai_qp_type != 0 {
            (*c).qp_type = info.ai_qp_type;
        }
        if let Some(init) = init.as_mut() {
            init.qp_type = (*c).qp_type;
        }
        if info.ai_flags & RAI_PASSIVE != 0 {
            let mut state = id.state();
            ((*c).pd, state.template) = (pd, init.as_ref().copied());
            return id.bind(&mut state, sockaddr::read(info.ai_src_addr)?);
        }
        // Neither has to wait, and each has logged its failure.
        if rdma_resolve_addr(c, info.ai_src_addr, info.ai_dst_addr, 0) != 0
            || rdma_resolve_route(c, 0) != 0
        {
            return Err(Failure::quiet(*libc::__errno_location()));
        }
        if init.is_null() { Ok(()) } else { queues::create(c, pd, init, None) }
    }
}

pub(crate) unsafe extern "C" fn rdma_destroy_ep(id: *mut rdma_cm_id) {
    unsafe {
        rdma_destroy_qp(id);
        rdma_destroy_srq(id);
        rdma_destroy_id(id);
    }
}

pub(crate) unsafe extern "C-unwind" fn rdma_get_request(
    listener: *mut rdma_cm_id,
    out: *mut *mut rdma_cm_id,
) -> c_int {
    const NAME: &str = "rdma_get_request";
    let template = guard(NAME, || match &*unsafe { Id::from_c(listener) }?.state() {
        state if state.is_synchronous && state.listening.is_some() => Ok(state.template),
        _ => Err(invalid("the identifier must be listening, and have no event channel")),
    });
    let mut event = ptr::null_mut();
    let Ok(template) = template else { return -1 };
    if unsafe { rdma_get_cm_event((*listener).channel, &mut event) } != 0 {
        return -1;
    }
    sign(NAME, || unsafe {
        let child = (*event).id;
        if (*event).event != RDMA_CM_EVENT_CONNECT_REQUEST {
            rdma_ack_cm_event(event);
            return Err(invalid("the listener's next event is not a request"));
        }
        // The child keeps the event for as long as it likes, so the listener must not wait for it.
        (*event.cast::<Delivered>()).disown();
        (*child).event = event;
        let with_qp = template
            .map_or(Ok(()), |mut init| queues::create(child, (*listener).pd, &mut init, None));
        with_qp.and_then(|()| put(out, child)).inspect_err(|_| rdma_destroy_ep(child))
    })
}
