//! Queue pairs: creating, querying and destroying them.

mod builder;
mod modify;
mod post;
#[forbid(unsafe_code)]
mod rules;

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyrdma::{Error, Qpn, Service, State, limits};
use anyrdma_protocol::roce::{Capacity, CqId, Device, QpSpec, Receives};

use crate::abi::*;
use crate::async_events::Live;
use crate::call::{
    Failure, Result, at_most, get, invalid, lock, pointer, put, status, unsupported,
};
use crate::cq::Cq;
use crate::events::Unacknowledged;
use crate::memory::Domain;
use crate::srq::Srq;

pub(crate) use modify::{ibv_modify_qp, modify};
pub(crate) use post::{bind_mw, for_each_receive, post_recv, post_send};

/// Drivers grant about this much unasked, and programs have come to rely on it.
const MIN_INLINE: u32 = 64;

#[repr(C)]
pub(crate) struct Qp {
    c: UnsafeCell<ibv_qp_ex>,
    qpn: Qpn,
    pub(crate) domain: Arc<Domain>,
    pub(crate) unacknowledged: Unacknowledged,
    pub(crate) reports_drain: AtomicBool,
    service: Service,
    cqs: [CqId; 2],
    cap: ibv_qp_cap,
    signals_all: bool,
    /// As they were last set.
    attributes: Mutex<ibv_qp_attr>,
    /// For a queue pair that was created for the `ibv_wr_*` calls.
    builder: Option<builder::Builder>,
}

impl Qp {
    #[inline]
    unsafe fn from_c<'a>(qp: *mut ibv_qp) -> Result<&'a Self> {
        unsafe { get(qp.cast(), "the queue pair") }
    }

    /// As drivers do on a reset, so that nothing of a queue pair's past turns up later.
    fn discard_completions(&self, device: &mut Device) {
        self.cqs.iter().for_each(|&cq| device.discard_completions(cq, self.qpn));
    }
}

pub(crate) fn service_of(qp_type: u32) -> Result<Service> {
    match qp_type {
        IBV_QPT_RC => Ok(Service::Rc),
        IBV_QPT_UC => Ok(Service::Uc),
        IBV_QPT_UD => Ok(Service::Ud),
        8..=10 | 0xFF => Err(unsupported("a raw-packet, XRC or vendor queue pair")),
        _ => Err(invalid(format_args!("qp_type is {qp_type}, but must be IBV_QPT_RC, _UC or _UD"))),
    }
}

fn state_code(state: State) -> u32 {
    match state {
        State::Reset => IBV_QPS_RESET,
        State::Init => IBV_QPS_INIT,
        State::ReadyToReceive => IBV_QPS_RTR,
        State::ReadyToSend => IBV_QPS_RTS,
        State::SendDrain => IBV_QPS_SQD,
        State::SendError => IBV_QPS_SQE,
        State::Error => IBV_QPS_ERR,
    }
}

/// No query tells this limit, so programs find it by asking for more and more. One that has come
/// near it needs no warning.
fn check_inline(asked: u32) -> Result {
    static IS_PROBING: AtomicBool = AtomicBool::new(false);
    let is_probing = IS_PROBING
        .fetch_or((limits::INLINE / 2..=limits::INLINE).contains(&asked), Ordering::Relaxed);
    at_most("cap.max_inline_data", asked, limits::INLINE)
        .map_err(|failure| if is_probing { Failure::quiet(failure.errno) } else { failure })
}

fn granted(asked: ibv_qp_cap, has_srq: bool) -> Result<ibv_qp_cap> {
    let (max_recv_wr, max_recv_sge) =
        if has_srq { (0, 0) } else { (asked.max_recv_wr, asked.max_recv_sge.max(1)) };
    at_most("cap.max_send_wr", asked.max_send_wr, limits::QUEUE_DEPTH)?;
    at_most("cap.max_recv_wr", max_recv_wr, limits::QUEUE_DEPTH)?;
    at_most("cap.max_send_sge", asked.max_send_sge, limits::SEGMENTS)?;
    at_most("cap.max_recv_sge", max_recv_sge, limits::SEGMENTS)?;
    check_inline(asked.max_inline_data)?;
    Ok(ibv_qp_cap {
        max_send_wr: asked.max_send_wr,
        max_recv_wr,
        max_send_sge: asked.max_send_sge.max(1),
        max_recv_sge,
        max_inline_data: asked.max_inline_data.max(MIN_INLINE),
    })
}

/// Writes what was granted to `init.cap`. With `operations`, the `ibv_wr_*` calls work too.
pub(crate) unsafe fn create_qp(
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
    operations: Option<u64>,
) -> Result<*mut ibv_qp> {
    let &ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } =
        unsafe { get(init, "qp_init_attr") }?;
    let (service, domain) = (service_of(qp_type)?, unsafe { Domain::from_c(pd) }?);
    let (nic, cap) = (&domain.context.nic, granted(cap, !srq.is_null())?);
    let (cqs, shared) =
        unsafe { ([Cq::from_c(send_cq)?, Cq::from_c(recv_cq)?], srq.cast::<Srq>().as_ref()) };
    let mut contexts =
        cqs.iter().map(|cq| &cq.context).chain(shared.map(|srq| &srq.domain.context));
    if !contexts.all(|context| Arc::ptr_eq(context, &domain.context)) {
        return Err(invalid("the queues and the protection domain belong to different contexts"));
    }
    let builder =
        operations.map(|operations| builder::Builder::new(service, operations)).transpose()?;
    let (config, cqs) = (&nic.description.config, cqs.map(|cq| cq.id));
    let spec = QpSpec {
        service,
        domain: domain.id,
        send_cq: cqs[0],
        receive_cq: cqs[1],
        sends: Capacity { depth: cap.max_send_wr, segments: cap.max_send_sge },
        max_inline: cap.max_inline_data,
        receives: shared.map_or(
            Receives::Own(Capacity { depth: cap.max_recv_wr, segments: cap.max_recv_sge }),
            |srq| Receives::Shared(srq.id),
        ),
        congestion: config.algorithms.build(&config.cc).map_err(Error::from)?,
        paths: config.path_policies.build(&config.paths).map_err(Error::from)?,
    };
    nic.raw()?.with(|device| {
        let qpn = device.create_qp(spec)?;
        let (context, qp_num) = (unsafe { (*pd).context }, qpn.get());
        let base = ibv_qp {
            context,
            qp_context,
            pd,
            send_cq,
            recv_cq,
            srq,
            handle: qp_num,
            qp_num,
            qp_type,
            ..ibv_qp::default()
        };
        let qp = Box::into_raw(Box::new(Qp {
            c: builder::with_operations(base).into(),
            qpn,
            domain: Arc::clone(domain),
            unacknowledged: Unacknowledged::default(),
            reports_drain: AtomicBool::new(false),
            service,
            cqs,
            cap,
            signals_all: sq_sig_all != 0,
            attributes: Mutex::default(),
            builder,
        }));
        // SAFETY: `ibv_destroy_qp` removes it, and its events.
        lock(&nic.targets).qps.insert(qpn, unsafe { Live::new(qp) });
        unsafe { (*init).cap = cap };
        Ok(qp.cast())
    })
}

/// Checks the part that extends `ibv_qp_init_attr`. Returns its domain or null, and the `ibv_wr_*`
/// calls that it asks for.
pub(crate) unsafe fn extended_part(
    init: *const ibv_qp_init_attr_ex,
) -> Result<(*mut ibv_pd, Option<u64>)> {
    // An older program's struct ends after the last field that its mask names.
    let mask =
        unsafe { get(init.cast::<ibv_qp_init_attr>(), "qp_init_attr").map(|_| (*init).comp_mask) }?;
    let unknown = mask
        & !(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
    if unknown != 0 {
        return Err(unsupported(format_args!("comp_mask {unknown:#x}")));
    }
    if mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 && unsafe { (*init).create_flags } != 0 {
        return Err(unsupported("any of create_flags"));
    }
    let pd =
        if mask & IBV_QP_INIT_ATTR_PD == 0 { std::ptr::null_mut() } else { unsafe { (*init).pd } };
    let operations =
        (mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0).then(|| unsafe { (*init).send_ops_flags });
    Ok((pd, operations))
}

pub(crate) unsafe extern "C" fn ibv_create_qp(
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    pointer("ibv_create_qp", || unsafe { create_qp(pd, init, None) })
}

pub(crate) unsafe extern "C" fn create_qp_ex(
    _: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    pointer("ibv_create_qp_ex", || unsafe {
        let (pd, operations) = extended_part(init)?;
        create_qp(pd, init.cast(), operations)
    })
}

pub(crate) unsafe extern "C" fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
    pointer("ibv_qp_to_qp_ex", || match unsafe { Qp::from_c(qp) }?.builder {
        Some(_) => Ok(qp.cast()),
        None => Err(invalid("the queue pair was created without IBV_QP_INIT_ATTR_SEND_OPS_FLAGS")),
    })
}

/// Fills in every attribute, whatever the mask.
pub(crate) unsafe extern "C" fn ibv_query_qp(
    c: *mut ibv_qp,
    out: *mut ibv_qp_attr,
    _mask: u32,
    out_init: *mut ibv_qp_init_attr,
) -> c_int {
    status("ibv_query_qp", || unsafe {
        let qp = Qp::from_c(c)?;
        let (now, set) =
            (qp.domain.raw()?.with(|device| device.query_qp(qp.qpn))?, *lock(&qp.attributes));
        (*c).state = state_code(now.state);
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, state, .. } = *c;
        let attributes = ibv_qp_attr {
            qp_state: state,
            cur_qp_state: state,
            path_mtu: now.mtu.map_or(set.path_mtu, |mtu| mtu.code().into()),
            sq_psn: now.send_psn.map_or(set.sq_psn, |psn| psn.get()),
            rq_psn: now.receive_psn.map_or(set.rq_psn, |psn| psn.get()),
            sq_draining: now.is_draining.into(),
            cap: qp.cap,
            ..set
        };
        put(out, attributes)?;
        put(
            out_init,
            ibv_qp_init_attr {
                qp_context,
                send_cq,
                recv_cq,
                srq,
                cap: qp.cap,
                qp_type,
                sq_sig_all: qp.signals_all.into(),
            },
        )
    })
}

pub(crate) unsafe extern "C" fn ibv_destroy_qp(c: *mut ibv_qp) -> c_int {
    status("ibv_destroy_qp", || {
        let qp = unsafe { Qp::from_c(c) }?;
        let context = &qp.domain.context;
        let Ok(raw) = context.nic.raw() else { return Ok(()) };
        raw.once_settled(qp.qpn, |device| {
            qp.discard_completions(device);
            lock(&context.nic.targets).qps.remove(&qp.qpn);
            device.destroy_qp(qp.qpn)
        })?;
        context.forget(qp, &qp.unacknowledged);
        drop(unsafe { Box::from_raw(c.cast::<Qp>()) });
        Ok(())
    })
}
