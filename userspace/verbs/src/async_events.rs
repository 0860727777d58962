//! From the device's events to completion channels and to `ibv_get_async_event`.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyrdma::{Event, Failure, Qpn, limits};
use anyrdma_protocol::roce::{CqId, SrqId};
use rustc_hash::FxHashMap;

use crate::abi::*;
use crate::call::put;
use crate::cq::Cq;
use crate::device::Context;
use crate::events::{Poll, Unacknowledged, wait};
use crate::qp::Qp;
use crate::srq::Srq;

/// An object that the program has not destroyed. Before it is, its entry in [`Targets`] and its
/// events are removed, and the program acknowledges those that it has got.
pub(crate) struct Live<T>(*const T);

// SAFETY: other threads use only the parts of these objects that are made to be shared.
unsafe impl<T> Send for Live<T> {}

pub(crate) struct AsyncEvent {
    kind: u32,
    object: Live<()>,
}

/// The C object behind each of the device's IDs. Change it under the engine's lock, as IDs recur.
#[derive(Default)]
pub(crate) struct Targets {
    pub(crate) cqs: FxHashMap<CqId, Live<Cq>>,
    pub(crate) qps: FxHashMap<Qpn, Live<Qp>>,
    pub(crate) srqs: FxHashMap<SrqId, Live<Srq>>,
}

impl<T> Live<T> {
    /// # Safety
    /// The destruction of `object` must first remove this and all its copies, as the type says.
    pub(crate) unsafe fn new(object: *const T) -> Self {
        Self(object)
    }

    pub(crate) fn as_ptr(&self) -> *const T {
        self.0
    }

    pub(crate) fn copy(&self) -> Self {
        Self(self.0)
    }

    pub(crate) fn get(&self) -> &T {
        // SAFETY: the promise of `new`.
        unsafe { &*self.0 }
    }
}

impl Targets {
    pub(crate) fn notify(&self, event: Event) {
        let on_qp = |qpn, kind| {
            let qp = self.qps.get(&qpn)?;
            let is_unwanted =
                kind == IBV_EVENT_SQ_DRAINED && !qp.get().reports_drain.load(Ordering::Relaxed);
            (!is_unwanted).then_some((&qp.get().domain.context, qp.0.cast(), kind))
        };
        let raised = match event {
            Event::Completed(cq) => return self.cqs.get(&cq).map_or((), Cq::notify),
            Event::Overrun(cq) => {
                self.cqs.get(&cq).map(|cq| (&cq.get().context, cq.0.cast(), IBV_EVENT_CQ_ERR))
            }
            Event::LowOnReceives(srq) => self
                .srqs
                .get(&srq)
                .map(|srq| (&srq.get().domain.context, srq.0.cast(), IBV_EVENT_SRQ_LIMIT_REACHED)),
            Event::Failed(qpn, Failure::Denied(_)) => on_qp(qpn, IBV_EVENT_QP_ACCESS_ERR),
            Event::Failed(qpn, Failure::InvalidRequest(_) | Failure::MtuMismatch { .. }) => {
                on_qp(qpn, IBV_EVENT_QP_REQ_ERR)
            }
            Event::Failed(qpn, Failure::Overrun | Failure::LocalBufferGone) => {
                on_qp(qpn, IBV_EVENT_QP_FATAL)
            }
            Event::LastReceiveTaken(qpn) => on_qp(qpn, IBV_EVENT_QP_LAST_WQE_REACHED),
            Event::Drained(qpn) => on_qp(qpn, IBV_EVENT_SQ_DRAINED),
            Event::Established(qpn) => on_qp(qpn, IBV_EVENT_COMM_EST),
            // The other failures are a request's, whose completion reports them.
            _ => None,
        };
        if let Some((context, object, kind)) = raised
            && context.events.len() < limits::EVENTS as usize
        {
            context.events.push(AsyncEvent { kind, object: Live(object) });
        }
    }

    pub(crate) fn queue_pairs_of(&self, context: &Arc<Context>) -> Vec<Qpn> {
        let ours = self.qps.iter().filter(|(_, qp)| Arc::ptr_eq(&qp.get().domain.context, context));
        ours.map(|(&qpn, _)| qpn).collect()
    }
}

impl Context {
    /// Drops the events of an object that is no target any more, and waits for the program's.
    pub(crate) fn forget<T>(&self, object: &T, unacknowledged: &Unacknowledged) {
        self.events.extract(|event| std::ptr::addr_eq(event.object.0, object));
        unacknowledged.wait_for_none();
    }
}

unsafe fn unacknowledged<'a>(kind: u32, object: *const ()) -> &'a Unacknowledged {
    unsafe {
        match kind {
            IBV_EVENT_CQ_ERR => &(*object.cast::<Cq>()).unacknowledged,
            IBV_EVENT_SRQ_LIMIT_REACHED => &(*object.cast::<Srq>()).unacknowledged,
            _ => &(*object.cast::<Qp>()).unacknowledged,
        }
    }
}

pub(crate) unsafe extern "C-unwind" fn ibv_get_async_event(
    context: *mut ibv_context,
    out: *mut ibv_async_event,
) -> c_int {
    wait("ibv_get_async_event", || unsafe {
        let context = Context::from_c(context)?;
        context.nic.raw()?;
        Ok(match context.events.pop(|event| unacknowledged(event.kind, event.object.0).add()) {
            Poll::Ready(AsyncEvent { kind, object }) => Poll::Ready(put(
                out,
                ibv_async_event { element: object.0.cast_mut().cast(), event_type: kind },
            )?),
            Poll::Pending(bell) => Poll::Pending(bell),
        })
    })
}

pub(crate) unsafe extern "C" fn ibv_ack_async_event(event: *const ibv_async_event) {
    if let Some(event) = unsafe { event.as_ref() }.filter(|event| !event.element.is_null()) {
        unsafe { unacknowledged(event.event_type, event.element.cast()) }.acknowledge(1);
    }
}
