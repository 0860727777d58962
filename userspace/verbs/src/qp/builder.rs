//! The `ibv_wr_*` calls, which build a batch of requests that is posted whole or not at all.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::ops::Range;

use anyrdma::{Key, Refusal, Service};
use anyrdma_protocol::memory::{Atomic, Segment};
use anyrdma_protocol::roce::{Data, Flags, SendRequest, Verb};

use super::Qp;
use super::post::{gather_list, remote, segment};
use crate::abi::*;
use crate::call::{Failure, Result, array, at_most, get, invalid, status, unsupported};
use crate::memory::binding;
use crate::section::Section;

pub(super) struct Builder {
    operations: u64,
    section: Section,
    /// Belongs to the thread that is in the section.
    batch: UnsafeCell<Batch>,
}

#[derive(Default)]
struct Batch {
    drafts: Vec<Draft>,
    segments: Vec<Segment>,
    bytes: Vec<u8>,
    /// These calls return nothing, so the first failure waits for `ibv_wr_complete`.
    failure: Option<Failure>,
}

struct Draft {
    id: u64,
    verb: Verb,
    flags: Flags,
    /// In the batch's bytes, or else in its segments.
    is_inline: bool,
    data: Range<usize>,
}

impl Builder {
    pub(super) fn new(service: Service, operations: u64) -> Result<Self> {
        let ud = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
        let uc = ud
            | IBV_QP_EX_WITH_RDMA_WRITE
            | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
            | IBV_QP_EX_WITH_LOCAL_INV
            | IBV_QP_EX_WITH_BIND_MW;
        let rc = uc
            | IBV_QP_EX_WITH_RDMA_READ
            | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
            | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
            | IBV_QP_EX_WITH_SEND_WITH_INV
            | IBV_QP_EX_WITH_ATOMIC_WRITE;
        let available = match service {
            Service::Rc => rc,
            Service::Uc => uc,
            Service::Ud => ud,
        };
        match operations & !available {
            0 => Ok(Self {
                operations: available,
                section: Section::default(),
                batch: UnsafeCell::default(),
            }),
            lacking => Err(unsupported(format_args!("send_ops_flags {lacking:#x} on {service}"))),
        }
    }
}

pub(super) fn with_operations(qp_base: ibv_qp) -> ibv_qp_ex {
    ibv_qp_ex {
        qp_base,
        wr_start: start as Slot,
        wr_complete: complete as Slot,
        wr_abort: abort as Slot,
        wr_send: send as Slot,
        wr_send_imm: send_imm as Slot,
        wr_send_inv: send_inv as Slot,
        wr_rdma_write: rdma_write as Slot,
        wr_rdma_write_imm: rdma_write_imm as Slot,
        wr_rdma_read: rdma_read as Slot,
        wr_atomic_cmp_swp: atomic_cmp_swp as Slot,
        wr_atomic_fetch_add: atomic_fetch_add as Slot,
        wr_atomic_write: atomic_write as Slot,
        wr_bind_mw: bind_mw as Slot,
        wr_local_inv: local_inv as Slot,
        wr_set_ud_addr: set_ud_addr as Slot,
        wr_set_sge: set_sge as Slot,
        wr_set_sge_list: set_sge_list as Slot,
        wr_set_inline_data: set_inline_data as Slot,
        wr_set_inline_data_list: set_inline_data_list as Slot,
        wr_send_tso: lacking as Slot,
        wr_set_xrc_srqn: lacking as Slot,
        ..ibv_qp_ex::default()
    }
}

/// Runs one step of building, unless an earlier one has failed. None of them can panic.
#[inline]
unsafe fn step(qp: *const Qp, step: impl FnOnce(&Qp, &mut Batch) -> Result) {
    let qp = unsafe { &*qp };
    // SAFETY: these calls come between `start` and its end, so this thread is in the section.
    if let Some(batch) = qp.builder.as_ref().map(|builder| unsafe { &mut *builder.batch.get() })
        && batch.failure.is_none()
    {
        batch.failure = step(qp, batch).err();
    }
}

#[inline]
unsafe fn begin(qp: *const Qp, operation: u64, verb: Verb) {
    let add = |qp: &Qp, batch: &mut Batch| {
        if qp.builder.as_ref().is_none_or(|builder| builder.operations & operation == 0) {
            return Err(Refusal::Unsupported(qp.service).into());
        }
        if batch.drafts.len() == qp.cap.max_send_wr as usize {
            return Err(Refusal::QueueFull.into());
        }
        let (id, flags) = unsafe { ((*qp.c.get()).wr_id, (*qp.c.get()).wr_flags) };
        batch.drafts.push(Draft { id, verb, flags: qp.flags(flags), is_inline: false, data: 0..0 });
        Ok(())
    };
    unsafe { step(qp, add) }
}

fn last(drafts: &mut [Draft]) -> Result<&mut Draft> {
    drafts.last_mut().ok_or_else(|| invalid("an ibv_wr_set_* call came before any request"))
}

unsafe extern "C" fn start(qp: *const Qp) {
    unsafe { &(*qp).builder }.iter().for_each(|builder| builder.section.enter());
}

unsafe extern "C" fn abort(qp: *const Qp) {
    if let Some(builder) = unsafe { &(*qp).builder } {
        let batch = unsafe { &mut *builder.batch.get() };
        batch.drafts.clear();
        batch.segments.clear();
        batch.bytes.clear();
        batch.failure = None;
        builder.section.leave();
    }
}

unsafe extern "C" fn complete(c: *const Qp) -> c_int {
    let outcome = status("ibv_wr_complete", || {
        let qp = unsafe { &*c };
        let batch =
            unsafe { &mut *qp.builder.as_ref().ok_or(Failure::quiet(libc::EINVAL))?.batch.get() };
        batch.failure.take().map_or(Ok(()), Err)?;
        if qp.service == Service::Ud
            && batch.drafts.iter().any(|draft| !matches!(draft.verb, Verb::SendTo { .. }))
        {
            return Err(invalid("a UD send needs ibv_wr_set_ud_addr"));
        }
        // Only a lack of room could stop the batch part of the way.
        Ok(qp.domain.raw()?.post(qp.qpn, |poster| {
            if batch.drafts.len() > 1 && batch.drafts.len() > poster.room()? as usize {
                return Err(Refusal::QueueFull);
            }
            batch.drafts.iter().try_for_each(|&Draft { id, verb, flags, is_inline, ref data }| {
                let data = if is_inline {
                    Data::Inline(&batch.bytes[data.clone()])
                } else {
                    Data::Segments(&batch.segments[data.clone()])
                };
                poster.post(&SendRequest { id, verb, data, flags })
            })
        })?)
    });
    unsafe { abort(c) };
    outcome
}

unsafe extern "C" fn lacking(qp: *const Qp) {
    unsafe { step(qp, |_, _| Err(unsupported("TSO or XRC"))) }
}

unsafe extern "C" fn send(qp: *const Qp) {
    unsafe { begin(qp, IBV_QP_EX_WITH_SEND, Verb::Send { immediate: None }) }
}

unsafe extern "C" fn send_imm(qp: *const Qp, immediate: u32) {
    unsafe {
        begin(
            qp,
            IBV_QP_EX_WITH_SEND_WITH_IMM,
            Verb::Send { immediate: Some(u32::from_be(immediate)) },
        )
    }
}

unsafe extern "C" fn send_inv(qp: *const Qp, rkey: u32) {
    unsafe { begin(qp, IBV_QP_EX_WITH_SEND_WITH_INV, Verb::SendInvalidate(Key(rkey))) }
}

unsafe extern "C" fn rdma_write(qp: *const Qp, rkey: u32, address: u64) {
    unsafe {
        begin(
            qp,
            IBV_QP_EX_WITH_RDMA_WRITE,
            Verb::Write { to: remote(rkey, address), immediate: None },
        )
    }
}

unsafe extern "C" fn rdma_write_imm(qp: *const Qp, rkey: u32, address: u64, immediate: u32) {
    let verb = Verb::Write { to: remote(rkey, address), immediate: Some(u32::from_be(immediate)) };
    unsafe { begin(qp, IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, verb) }
}

unsafe extern "C" fn rdma_read(qp: *const Qp, rkey: u32, address: u64) {
    unsafe { begin(qp, IBV_QP_EX_WITH_RDMA_READ, Verb::Read(remote(rkey, address))) }
}

unsafe extern "C" fn atomic_cmp_swp(
    qp: *const Qp,
    rkey: u32,
    address: u64,
    expected: u64,
    new: u64,
) {
    let verb = Verb::Atomic(remote(rkey, address), Atomic::CompareSwap { expected, new });
    unsafe { begin(qp, IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, verb) }
}

unsafe extern "C" fn atomic_fetch_add(qp: *const Qp, rkey: u32, address: u64, addend: u64) {
    let verb = Verb::Atomic(remote(rkey, address), Atomic::FetchAdd(addend));
    unsafe { begin(qp, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, verb) }
}

unsafe extern "C" fn atomic_write(qp: *const Qp, rkey: u32, address: u64, value: *const u8) {
    unsafe {
        begin(qp, IBV_QP_EX_WITH_ATOMIC_WRITE, Verb::AtomicWrite(remote(rkey, address)));
        set_inline_data(qp, value, 8);
    }
}

unsafe extern "C" fn bind_mw(
    qp: *const Qp,
    mw: *mut ibv_mw,
    rkey: u32,
    info: *const ibv_mw_bind_info,
) {
    unsafe {
        match get(info, "bind_info").and_then(|info| binding(mw, IBV_MW_TYPE_2, rkey, info)) {
            Ok(binding) => begin(qp, IBV_QP_EX_WITH_BIND_MW, Verb::Bind(binding)),
            Err(failure) => step(qp, |_, _| Err(failure)),
        }
    }
}

unsafe extern "C" fn local_inv(qp: *const Qp, rkey: u32) {
    unsafe { begin(qp, IBV_QP_EX_WITH_LOCAL_INV, Verb::Invalidate(Key(rkey))) }
}

unsafe extern "C" fn set_ud_addr(qp: *const Qp, ah: *mut ibv_ah, qpn: u32, q_key: u32) {
    let set = |qp: &Qp, batch: &mut Batch| {
        let draft = last(&mut batch.drafts)?;
        let (Service::Ud, Verb::Send { immediate } | Verb::SendTo { immediate, .. }) =
            (qp.service, draft.verb)
        else {
            return Err(invalid("only a UD send takes an address"));
        };
        draft.verb = Verb::SendTo { to: unsafe { qp.destination(ah, qpn, q_key) }?, immediate };
        Ok(())
    };
    unsafe { step(qp, set) }
}

unsafe extern "C" fn set_sge(qp: *const Qp, lkey: u32, addr: u64, length: u32) {
    unsafe { set_sge_list(qp, 1, &ibv_sge { addr, length, lkey }) }
}

unsafe extern "C" fn set_sge_list(qp: *const Qp, count: usize, list: *const ibv_sge) {
    let set = |qp: &Qp, batch: &mut Batch| {
        let (draft, start) = (last(&mut batch.drafts)?, batch.segments.len());
        batch
            .segments
            .extend(unsafe { gather_list(list, count, qp.cap.max_send_sge) }?.iter().map(segment));
        (draft.is_inline, draft.data) = (false, start..batch.segments.len());
        Ok(())
    };
    unsafe { step(qp, set) }
}

unsafe extern "C" fn set_inline_data(qp: *const Qp, addr: *const u8, length: usize) {
    unsafe { set_inline_data_list(qp, 1, &ibv_data_buf { addr, length }) }
}

unsafe extern "C" fn set_inline_data_list(qp: *const Qp, count: usize, list: *const ibv_data_buf) {
    let set = |qp: &Qp, batch: &mut Batch| {
        let (draft, start, list) = (last(&mut batch.drafts)?, batch.bytes.len(), unsafe {
            array(list, count, "buf_list")
        }?);
        if matches!(draft.verb, Verb::Read(_) | Verb::Atomic(..)) {
            return Err(invalid("a READ or an atomic needs registered memory, not inline data"));
        }
        let len = list.iter().fold(0_u64, |len, part| len.saturating_add(part.length as u64));
        at_most("the length of the inline data", len, qp.cap.max_inline_data)?;
        for part in list {
            batch.bytes.extend(unsafe { array(part.addr, part.length, "an inline buffer") }?);
        }
        (draft.is_inline, draft.data) = (true, start..batch.bytes.len());
        Ok(())
    };
    unsafe { step(qp, set) }
}
