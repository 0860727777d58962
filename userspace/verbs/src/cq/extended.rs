//! Extended completion queues, which are read one completion and one field at a time.

use std::cell::Cell;
use std::ffi::c_int;

use super::{Cq, create, poll_cq};
use crate::abi::*;
use crate::call::{get, pointer, unsupported};
use crate::section::Section;

/// The completion that a program is looking at.
#[derive(Default)]
pub(super) struct Cursor {
    section: Section,
    current: Cell<ibv_wc>,
}

pub(crate) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *const ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    let checked = || {
        let attr = unsafe { get(attr, "cq_attr") }?;
        if attr.wc_flags & !IBV_WC_STANDARD_FLAGS != 0 {
            return Err(unsupported(format_args!(
                "wc_flags {:#x}",
                attr.wc_flags & !IBV_WC_STANDARD_FLAGS
            )));
        }
        if attr.comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 {
            return Err(unsupported("a parent domain"));
        }
        if attr.comp_mask != 0 && attr.flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0 {
            return Err(unsupported("IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN"));
        }
        unsafe { create(context, attr) }
    };
    pointer("ibv_create_cq_ex", checked).cast()
}

pub(super) fn with_operations(base: ibv_cq) -> ibv_cq_ex {
    macro_rules! read {
        ($field:ident) => {{
            unsafe extern "C" fn read(cq: *const Cq) -> u32 {
                unsafe { &(*cq).cursor }.current.get().$field.into()
            }
            read as Slot
        }};
    }
    ibv_cq_ex {
        _base: base,
        start_poll: start_poll as Slot,
        next_poll: next_poll as Slot,
        end_poll: end_poll as Slot,
        read_opcode: read!(opcode),
        read_vendor_err: read!(vendor_err),
        read_byte_len: read!(byte_len),
        read_imm_data: read!(imm_data),
        read_qp_num: read!(qp_num),
        read_src_qp: read!(src_qp),
        read_wc_flags: read!(wc_flags),
        read_slid: read!(slid),
        read_sl: read!(sl),
        read_dlid_path_bits: read!(dlid_path_bits),
        ..ibv_cq_ex::default()
    }
}

unsafe extern "C" fn start_poll(cq: *mut Cq, _attr: *const u32) -> c_int {
    unsafe {
        (*cq).cursor.section.enter();
        let outcome = next_poll(cq);
        if outcome != 0 {
            end_poll(cq);
        }
        outcome
    }
}

unsafe extern "C" fn next_poll(cq: *mut Cq) -> c_int {
    unsafe {
        let (c, current) = ((*cq).c.get(), &(*cq).cursor.current);
        match poll_cq(cq.cast(), 1, current.as_ptr()) {
            0 => libc::ENOENT,
            1 => {
                ((*c).status, (*c).wr_id) = (current.get().status, current.get().wr_id);
                0
            }
            _ => *libc::__errno_location(),
        }
    }
}

unsafe extern "C" fn end_poll(cq: *mut Cq) {
    unsafe { &(*cq).cursor }.section.leave();
}
