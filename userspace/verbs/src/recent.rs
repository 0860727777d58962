//! The calls that rdma-core gained after version 44, whose headers `abi` is checked against.
//! The dist tests check these with a program that is compiled against newer headers.

use std::ffi::{c_char, c_int, c_void};
use std::ops::Range;
use std::ptr;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::abi::*;
use crate::call::{Failure, Result, get, guard, invalid, pointer, put, sign, status, unsupported};
use crate::device::Context;
use crate::memory::{Domain, ibv_reg_mr_iova2};
use crate::query::check_port;

const IBV_REG_MR_MASK_IOVA: u64 = 1 << 0;
const IBV_REG_MR_MASK_ADDR: u64 = 1 << 1;
const IBV_REG_MR_MASK_BUF: u64 = 1 << 5;

/// `struct ibv_buf`, which is opaque to programs: ordinary pages, from a mapping of their own.
pub(crate) struct Buffer {
    pd: *mut ibv_pd,
    bytes: Range<*mut c_void>,
}

/// `struct ibv_mr_init_attr`. A program's may end before `buf`, so it is never read whole.
#[repr(C)]
pub(crate) struct RegionAttributes {
    length: usize,
    access: u32,
    comp_mask: u64,
    iova: u64,
    addr: *mut c_void,
    _dma_buf_and_handle: [u64; 3],
    buf: *mut Buffer,
}

pub(crate) unsafe extern "C" fn ibv_alloc_buf(
    pd: *mut ibv_pd,
    size: usize,
    out: *mut *mut Buffer,
) -> *mut c_void {
    // SAFETY: the pointers are the caller's promise, and a new mapping overlaps nothing.
    pointer("ibv_alloc_buf", || unsafe {
        Domain::from_c(pd)?;
        put(out, ptr::null_mut())?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let start = mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE)?;
        put(out, Box::into_raw(Box::new(Buffer { pd, bytes: start..start.byte_add(size) })))?;
        Ok(start)
    })
}

pub(crate) unsafe extern "C" fn ibv_free_buf(buffer: *mut Buffer) {
    // SAFETY: the caller gives up a buffer that `ibv_alloc_buf` boxed and mapped.
    status("ibv_free_buf", || unsafe {
        get(buffer, "the buffer")?;
        let Range { start, end } = Box::from_raw(buffer).bytes;
        Ok(munmap(start, end.addr() - start.addr())?)
    });
}

pub(crate) extern "C" fn ibv_export_buf_dmabuf_fd(_: *mut Buffer) -> c_int {
    sign("ibv_export_buf_dmabuf_fd", || Err(Failure::quiet(libc::ENODATA)))
}

impl Buffer {
    fn check(&self, pd: *mut ibv_pd, addr: *mut c_void, length: usize) -> Result {
        if pd != self.pd {
            return Err(invalid("the buffer was allocated in another protection domain"));
        }
        let room = self.bytes.end.addr().checked_sub(addr.addr());
        if addr < self.bytes.start || room.is_none_or(|room| length > room) {
            return Err(invalid("the range does not lie within the buffer"));
        }
        Ok(())
    }
}

pub(crate) unsafe extern "C" fn ibv_reg_buf_mr(
    pd: *mut ibv_pd,
    buffer: *mut Buffer,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the pointers are the caller's promise.
    unsafe {
        guard("ibv_reg_buf_mr", || get(buffer, "the buffer")?.check(pd, addr, length))
            .map_or(ptr::null_mut(), |()| ibv_reg_mr_iova2(pd, addr, length, addr as u64, access))
    }
}

pub(crate) unsafe extern "C" fn ibv_reg_mr_ex(
    pd: *mut ibv_pd,
    given: *const RegionAttributes,
) -> *mut ibv_mr {
    // SAFETY: the pointers are the caller's promise, and its mask says which fields it has.
    unsafe {
        let checked = guard("ibv_reg_mr_ex", || {
            get(given.cast::<usize>(), "mr_init_attr")?;
            let (mask, addr, length) = ((*given).comp_mask, (*given).addr, (*given).length);
            if mask & !(IBV_REG_MR_MASK_IOVA | IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_BUF) != 0 {
                return Err(unsupported("a dma-buf or a DMA handle"));
            }
            if mask & IBV_REG_MR_MASK_ADDR == 0 {
                return Err(invalid("comp_mask lacks IBV_REG_MR_MASK_ADDR"));
            }
            if mask & IBV_REG_MR_MASK_BUF != 0 {
                get((*given).buf, "buf")?.check(pd, addr, length)?;
            }
            let iova = if mask & IBV_REG_MR_MASK_IOVA == 0 { addr as u64 } else { (*given).iova };
            Ok((addr, length, iova))
        });
        checked.map_or(ptr::null_mut(), |(addr, length, iova)| {
            ibv_reg_mr_iova2(pd, addr, length, iova, (*given).access)
        })
    }
}

pub(crate) unsafe extern "C" fn ibv_query_port_speed(
    context: *mut ibv_context,
    port: u32,
    out: *mut u64,
) -> c_int {
    // SAFETY: the pointers are the caller's promise.
    status("ibv_query_port_speed", || unsafe {
        Context::from_c(context)?;
        check_port(port)?;
        // The nominal rate that `ibv_query_port` gives, in units of 100 Mbit/s.
        put(out, 250)
    })
}

pub(crate) extern "C" fn ibv_wr_opcode_str(opcode: c_int) -> *const c_char {
    let name = match opcode {
        0 => c"rdma-write",
        1 => c"rdma-write-with-imm",
        2 => c"send",
        3 => c"send-with-imm",
        4 => c"rdma-read",
        5 => c"atomic-cmp-and-swp",
        6 => c"atomic-fetch-and-add",
        7 => c"local-inv",
        8 => c"bind-mw",
        9 => c"send-with-inv",
        10 => c"tso",
        11 => c"driver1",
        14 => c"flush",
        15 => c"atomic-write",
        _ => c"unknown",
    };
    name.as_ptr()
}
