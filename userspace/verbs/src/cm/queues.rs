//! The queue pair and the queues that an identifier makes for its program.

use std::ffi::c_int;
use std::{mem, ptr};

use super::Id;
use crate::abi::*;
use crate::call::{Failure, Result, get, guard, invalid, sign, unsupported};
use crate::cq::{ibv_create_comp_channel, ibv_create_cq, ibv_destroy_comp_channel, ibv_destroy_cq};
use crate::qp::{create_qp, extended_part, ibv_destroy_qp};
use crate::srq::{create_srq, ibv_destroy_srq};

/// A completion queue that the identifier owns, with its channel.
struct Owned<'a>(&'a mut *mut ibv_cq, &'a mut *mut ibv_comp_channel);

impl Owned<'_> {
    unsafe fn get_or_create(self, id: *mut rdma_cm_id, entries: u32) -> Result<*mut ibv_cq> {
        unsafe {
            if self.1.is_null() {
                *self.1 = ibv_create_comp_channel((*id).verbs);
            }
            if self.0.is_null() && !self.1.is_null() {
                *self.0 = ibv_create_cq((*id).verbs, entries.max(1), id.cast(), *self.1, 0);
            }
            if self.0.is_null() {
                Err(Failure::quiet(*libc::__errno_location()))
            } else {
                Ok(*self.0)
            }
        }
    }
}

unsafe fn owned<'a>(id: *mut rdma_cm_id) -> [Owned<'a>; 2] {
    unsafe {
        [
            Owned(&mut (*id).send_cq, &mut (*id).send_cq_channel),
            Owned(&mut (*id).recv_cq, &mut (*id).recv_cq_channel),
        ]
    }
}

fn distinct<T>(first: *mut T, second: *mut T) -> impl Iterator<Item = *mut T> {
    [Some(first), (second != first).then_some(second)]
        .into_iter()
        .flatten()
        .filter(|it| !it.is_null())
}

/// `pd`, or else the identifier's own.
unsafe fn domain(id: *mut rdma_cm_id, pd: *mut ibv_pd) -> Result<*mut ibv_pd> {
    unsafe {
        match pd.as_ref() {
            _ if (*id).verbs.is_null() => Err(invalid(
                "the identifier has no device yet; bind it or resolve an address first",
            )),
            Some(pd) if pd.context != (*id).verbs => {
                Err(invalid("the protection domain is not of id->verbs"))
            }
            Some(_) => Ok(pd),
            None => Ok((*id).pd),
        }
    }
}

pub(super) unsafe fn create(
    c: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
    operations: Option<u64>,
) -> Result {
    unsafe {
        let (id, mut attr) = (Id::from_c(c)?, *get(init, "qp_init_attr")?);
        let pd = domain(c, pd)?;
        if !(*c).qp.is_null() {
            return Err(invalid("the identifier has a queue pair already"));
        }
        if (attr.qp_type == IBV_QPT_UD) != id.is_datagram() && (*c).ps != RDMA_PS_IB {
            return Err(invalid(
                "qp_type does not fit the port space: RDMA_PS_UDP is for UD, and RDMA_PS_TCP for the others",
            ));
        }
        let mut build = || {
            let [sends, receives] = owned(c);
            if attr.srq.is_null() {
                attr.srq = (*c).srq;
            }
            if attr.send_cq.is_null() {
                attr.send_cq = sends.get_or_create(c, attr.cap.max_send_wr)?;
            }
            if attr.recv_cq.is_null() {
                attr.recv_cq = receives.get_or_create(c, attr.cap.max_recv_wr)?;
            }
            ((*c).qp, (*c).qp_type, (*c).pd) =
                (create_qp(pd, &mut attr, operations)?, attr.qp_type, pd);
            let steps = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS];
            id.advance(&id.state(), &steps[..if id.is_datagram() { 3 } else { 1 }])
                .map(|()| *init = attr)
        };
        build().inspect_err(|_| rdma_destroy_qp(c))
    }
}

pub(crate) unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    sign("rdma_create_qp", || unsafe { create(id, pd, init, None) })
}

pub(crate) unsafe extern "C" fn rdma_create_qp_ex(
    id: *mut rdma_cm_id,
    init: *mut ibv_qp_init_attr_ex,
) -> c_int {
    sign("rdma_create_qp_ex", || unsafe {
        let (pd, operations) = extended_part(init)?;
        create(id, pd, init.cast(), operations)
    })
}

pub(crate) unsafe extern "C" fn rdma_destroy_qp(c: *mut rdma_cm_id) {
    let _ = guard("rdma_destroy_qp", || unsafe {
        let Ok(id) = Id::from_c(c) else { return Ok(()) };
        // Not while another thread moves the queue pair along for an event.
        let qp = {
            let _state = id.state();
            mem::take(&mut (*c).qp)
        };
        if !qp.is_null() {
            ibv_destroy_qp(qp);
        }
        // A program may have put one queue in both places.
        let [sends, receives] =
            owned(c).map(|Owned(cq, channel)| (mem::take(cq), mem::take(channel)));
        distinct(sends.0, receives.0).for_each(|cq| _ = ibv_destroy_cq(cq));
        distinct(sends.1, receives.1).for_each(|channel| _ = ibv_destroy_comp_channel(channel));
        Ok(())
    });
}

pub(crate) unsafe extern "C" fn rdma_create_srq(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
) -> c_int {
    sign("rdma_create_srq", || unsafe {
        Id::from_c(id)?;
        let pd = domain(id, pd)?;
        ((*id).srq, (*id).pd) = (create_srq(pd, init)?, pd);
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn rdma_create_srq_ex(
    id: *mut rdma_cm_id,
    init: *mut ibv_srq_init_attr_ex,
) -> c_int {
    let basic_domain = guard("rdma_create_srq_ex", || {
        let &ibv_srq_init_attr_ex { comp_mask, srq_type, pd, .. } = unsafe { get(init, "attr") }?;
        if comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0 && srq_type != IBV_SRQT_BASIC {
            return Err(unsupported("an XRC or tag-matching queue"));
        }
        Ok(if comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 { ptr::null_mut() } else { pd })
    });
    basic_domain.map_or(-1, |pd| unsafe { rdma_create_srq(id, pd, init.cast()) })
}

pub(crate) unsafe extern "C" fn rdma_destroy_srq(id: *mut rdma_cm_id) {
    unsafe {
        if !id.is_null() && !(*id).srq.is_null() {
            ibv_destroy_srq(mem::take(&mut (*id).srq));
        }
    }
}
