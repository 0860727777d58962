//! Completion queues and completion channels.

mod extended;

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use anyrdma::{Completion, CompletionKind, Status, limits};
use anyrdma_protocol::roce::{CqId, Trigger};

use crate::abi::*;
use crate::async_events::Live;
use crate::call::{
    Failure, Result, at_most, get, give, guard, invalid, lock, pointer, put, status,
};
use crate::device::Context;
use crate::events::{EventQueue, Poll, Unacknowledged, wait};

pub(crate) use extended::create_cq_ex;

pub(crate) const MAX_ENTRIES: u32 = limits::COMPLETIONS - 1;
/// They are all the same. Programs that want one per thread take the number modulo this.
pub(crate) const VECTORS: c_int = 64;

#[repr(C)]
struct Channel {
    c: UnsafeCell<ibv_comp_channel>,
    context: Arc<Context>,
    /// Each of its queues holds this too.
    events: Arc<EventQueue<Live<Cq>>>,
}

#[repr(C)]
pub(crate) struct Cq {
    c: UnsafeCell<ibv_cq_ex>,
    pub(crate) id: CqId,
    pub(crate) context: Arc<Context>,
    /// Events of both kinds.
    pub(crate) unacknowledged: Unacknowledged,
    channel: Option<Arc<EventQueue<Live<Cq>>>>,
    cursor: extended::Cursor,
}

impl Cq {
    #[inline]
    pub(crate) unsafe fn from_c<'a>(cq: *mut ibv_cq) -> Result<&'a Self> {
        unsafe { get(cq.cast(), "the completion queue") }
    }

    pub(crate) fn notify(cq: &Live<Self>) {
        cq.get().channel.iter().for_each(|channel| channel.push(cq.copy()));
    }
}

pub(crate) unsafe extern "C" fn ibv_create_comp_channel(
    context: *mut ibv_context,
) -> *mut ibv_comp_channel {
    pointer("ibv_create_comp_channel", || {
        let events = Arc::new(EventQueue::new()?);
        let c = ibv_comp_channel { context, fd: events.descriptor(), refcnt: 0 }.into();
        Ok(give(Box::new(Channel {
            c,
            context: Arc::clone(unsafe { Context::from_c(context) }?),
            events,
        })))
    })
}

pub(crate) unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    status("ibv_destroy_comp_channel", || {
        let Channel { context, events, .. } = unsafe { get(channel.cast(), "the channel") }?;
        match Arc::strong_count(events) {
            _ if context.nic.is_inherited() => {}
            1 => drop(unsafe { Box::from_raw(channel.cast::<Channel>()) }),
            _ => {
                return Err(Failure::new(
                    libc::EBUSY,
                    "a completion queue still uses the channel; destroy that first",
                ));
            }
        }
        Ok(())
    })
}

/// Drivers round up in this way, and programs have come to rely on the slack.
fn capacity(entries: u32) -> Result<u32> {
    at_most("cqe", entries, MAX_ENTRIES)?;
    if entries == 0 {
        Err(invalid("cqe is 0, but must be at least 1"))
    } else {
        Ok((entries + 1).next_power_of_two() - 1)
    }
}

unsafe fn create(c_context: *mut ibv_context, attr: &ibv_cq_init_attr_ex) -> Result<*mut Cq> {
    let (context, capacity) = (unsafe { Context::from_c(c_context) }?, capacity(attr.cqe)?);
    at_most("comp_vector", attr.comp_vector, VECTORS as u32 - 1)?;
    let channel = unsafe { attr.channel.cast::<Channel>().as_ref() }
        .map(|channel| Arc::clone(&channel.events));
    let base = ibv_cq {
        context: c_context,
        channel: attr.channel,
        cq_context: attr.cq_context,
        cqe: capacity as c_int,
        ..ibv_cq::default()
    };
    context.nic.raw()?.with(|device| {
        let id = device.create_cq(capacity)?;
        let cq = Box::into_raw(Box::new(Cq {
            c: extended::with_operations(base).into(),
            id,
            context: Arc::clone(context),
            unacknowledged: Unacknowledged::default(),
            channel,
            cursor: extended::Cursor::default(),
        }));
        // SAFETY: `ibv_destroy_cq` removes it, and its events.
        lock(&context.nic.targets).cqs.insert(id, unsafe { Live::new(cq) });
        Ok(cq)
    })
}

pub(crate) unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: u32,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: u32,
) -> *mut ibv_cq {
    let attr = ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
    pointer("ibv_create_cq", || unsafe { create(context, &attr) }).cast()
}

pub(crate) unsafe extern "C" fn ibv_resize_cq(c: *mut ibv_cq, entries: u32) -> c_int {
    status("ibv_resize_cq", || {
        let (cq, capacity) = (unsafe { Cq::from_c(c) }?, capacity(entries)?);
        cq.context.nic.raw()?.with(|device| device.resize_cq(cq.id, capacity))?;
        unsafe { (*c).cqe = capacity as c_int };
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn ibv_destroy_cq(c: *mut ibv_cq) -> c_int {
    status("ibv_destroy_cq", || {
        let cq = unsafe { Cq::from_c(c) }?;
        let Ok(raw) = cq.context.nic.raw() else { return Ok(()) };
        raw.with(|device| {
            device.destroy_cq(cq.id).map(|()| lock(&cq.context.nic.targets).cqs.remove(&cq.id))
        })?;
        cq.channel.iter().for_each(|channel| drop(channel.extract(|event| event.as_ptr() == cq)));
        cq.context.forget(cq, &cq.unacknowledged);
        drop(unsafe { Box::from_raw(c.cast::<Cq>()) });
        Ok(())
    })
}

pub(crate) unsafe extern "C-unwind" fn poll_cq(
    cq: *mut ibv_cq,
    wanted: c_int,
    out: *mut ibv_wc,
) -> c_int {
    let poll = || {
        let (cq, wanted) = (unsafe { Cq::from_c(cq) }?, usize::try_from(wanted).unwrap_or(0));
        let (raw, mut count) = (cq.context.nic.raw()?, 0);
        let mut hand_out = |batch: &[Completion]| -> Result<usize> {
            for completion in batch {
                unsafe { put(out.wrapping_add(count), work_completion(completion)) }?;
                count += 1;
            }
            Ok(wanted - count)
        };
        // Most polls find one or none, and clearing a large batch would slow them.
        let mut first = [Completion::default(); 2];
        let taken = raw.poll(cq.id, &mut first[..wanted.min(2)])?;
        let (mut left, mut is_full) = (hand_out(&first[..taken])?, taken == first.len());
        while is_full && left > 0 {
            let mut batch = [Completion::default(); 16];
            // Only an empty queue is a reason to drive the engine, and an error must lose nothing.
            let taken = raw.with(|device| device.poll_cq(cq.id, &mut batch[..left.min(16)]));
            let taken = taken.unwrap_or(0);
            (left, is_full) = (hand_out(&batch[..taken])?, taken == batch.len());
        }
        Ok((wanted - left) as c_int)
    };
    guard("ibv_poll_cq", poll).unwrap_or(-1)
}

#[inline]
fn work_completion(done: &Completion) -> ibv_wc {
    let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
    ibv_wc {
        wr_id: done.id,
        status: match done.status {
            Status::Success => IBV_WC_SUCCESS,
            Status::LocalLength => IBV_WC_LOC_LEN_ERR,
            Status::LocalOperation => IBV_WC_LOC_QP_OP_ERR,
            Status::LocalProtection => IBV_WC_LOC_PROT_ERR,
            Status::Flushed => IBV_WC_WR_FLUSH_ERR,
            Status::Window => IBV_WC_MW_BIND_ERR,
            Status::BadResponse => IBV_WC_BAD_RESP_ERR,
            Status::LocalAccess => IBV_WC_LOC_ACCESS_ERR,
            Status::RemoteInvalidRequest => IBV_WC_REM_INV_REQ_ERR,
            Status::RemoteAccess => IBV_WC_REM_ACCESS_ERR,
            Status::RemoteOperation => IBV_WC_REM_OP_ERR,
            Status::RetryExceeded => IBV_WC_RETRY_EXC_ERR,
            Status::RnrRetryExceeded => IBV_WC_RNR_RETRY_EXC_ERR,
            _ => IBV_WC_GENERAL_ERR,
        },
        opcode: match done.kind {
            CompletionKind::Write => IBV_WC_RDMA_WRITE,
            CompletionKind::Read => IBV_WC_RDMA_READ,
            CompletionKind::CompareSwap => IBV_WC_COMP_SWAP,
            CompletionKind::FetchAdd => IBV_WC_FETCH_ADD,
            CompletionKind::Bind => IBV_WC_BIND_MW,
            CompletionKind::Invalidate => IBV_WC_LOCAL_INV,
            CompletionKind::AtomicWrite => IBV_WC_ATOMIC_WRITE,
            CompletionKind::Receive => IBV_WC_RECV,
            CompletionKind::ReceiveWrite => IBV_WC_RECV_RDMA_WITH_IMM,
            _ => IBV_WC_SEND,
        },
        byte_len: done.len,
        imm_data: done.immediate.map(u32::to_be).or(done.invalidated.map(|key| key.0)).unwrap_or(0),
        qp_num: done.qpn.get(),
        src_qp: done.source_qp.unwrap_or_default().get(),
        // On RoCE, NICs put a datagram's network header type here, and programs find the GIDs by it.
        sl: done.source_qp.map_or(0, |_| if done.is_ipv4 { 2 } else { 1 }),
        wc_flags: flag(done.source_qp.is_some(), IBV_WC_GRH)
            | flag(done.immediate.is_some(), IBV_WC_WITH_IMM)
            | flag(done.invalidated.is_some(), IBV_WC_WITH_INV),
        ..ibv_wc::default()
    }
}

pub(crate) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    status("ibv_req_notify_cq", || {
        let cq = unsafe { Cq::from_c(cq) }?;
        let (raw, trigger) = (
            cq.context.nic.raw()?,
            if solicited_only == 0 { Trigger::Any } else { Trigger::Solicited },
        );
        // Without a channel there is nothing to wait for.
        if cq.channel.is_some() {
            raw.with(|device| device.arm_cq(cq.id, trigger))?;
            raw.hand_over();
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    out: *mut *mut ibv_cq,
    out_context: *mut *mut c_void,
) -> c_int {
    wait("ibv_get_cq_event", || unsafe {
        let Channel { context, events, .. } = get(channel.cast(), "the channel")?;
        let raw = context.nic.raw()?;
        match events.pop(|cq| cq.get().unacknowledged.add()) {
            Poll::Ready(cq) => {
                let cq = cq.as_ptr().cast::<ibv_cq>().cast_mut();
                put(out, cq).and(put(out_context, (*cq).cq_context)).map(Poll::Ready)
            }
            Poll::Pending(bell) => {
                raw.hand_over();
                Ok(Poll::Pending(bell))
            }
        }
    })
}

pub(crate) unsafe extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, events: u32) {
    if let Some(cq) =
        unsafe { cq.cast::<Cq>().as_ref() }.filter(|cq| !cq.context.nic.is_inherited())
    {
        cq.unacknowledged.acknowledge(events);
    }
}
