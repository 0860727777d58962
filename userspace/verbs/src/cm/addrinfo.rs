//! `rdma_getaddrinfo`. Programs change and free parts of its results, so those come from `malloc`.

use std::ffi::{c_char, c_int};
use std::{mem, ptr};

use libc::{sockaddr, socklen_t};

use crate::abi::*;
use crate::call::{Failure, Result, get, guard, invalid};

unsafe fn duplicate<T>(original: *const T, len: usize) -> Result<*mut T> {
    if original.is_null() || len == 0 {
        return Ok(ptr::null_mut());
    }
    let copy = unsafe { libc::malloc(len) };
    if copy.is_null() {
        return Err(Failure::quiet(libc::ENOMEM));
    }
    unsafe { copy.copy_from(original.cast(), len) };
    Ok(copy.cast())
}

/// Like `getaddrinfo`, this returns an `EAI_*` code for a name that cannot be resolved.
pub(crate) unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
    out: *mut *mut rdma_addrinfo,
) -> c_int {
    let resolve = || unsafe {
        get(out, "res")?;
        if node.is_null() && service.is_null() && hints.is_null() {
            return Err(invalid("node, service and hints are all null"));
        }
        let mut info = with_defaults(&hints.as_ref().copied().unwrap_or_default());
        let mut found = ptr::null_mut();
        if !node.is_null() || !service.is_null() {
            let flag = |ours, theirs| if info.ai_flags & ours != 0 { theirs } else { 0 };
            let question = libc::addrinfo {
                ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE)
                    | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
                ai_family: info.ai_family,
                ai_socktype: if info.ai_qp_type == IBV_QPT_UD {
                    libc::SOCK_DGRAM
                } else {
                    libc::SOCK_STREAM
                },
                ..mem::zeroed()
            };
            let code = libc::getaddrinfo(node, service, &question, &mut found);
            if code != 0 {
                return Ok(code);
            }
            let address: (*mut sockaddr, socklen_t) = ((*found).ai_addr, (*found).ai_addrlen);
            match info.ai_flags & RAI_PASSIVE {
                0 => (info.ai_dst_addr, info.ai_dst_len) = address,
                _ => (info.ai_src_addr, info.ai_src_len) = address,
            }
        }
        let copied = deep_copy(info);
        if !found.is_null() {
            libc::freeaddrinfo(found);
        }
        *out = copied?;
        Ok(0)
    };
    guard("rdma_getaddrinfo", resolve).unwrap_or(-1)
}

/// The port space and the queue pair's type each follow from the other.
fn with_defaults(hints: &rdma_addrinfo) -> rdma_addrinfo {
    let is_datagram = hints.ai_qp_type == IBV_QPT_UD || hints.ai_port_space == RDMA_PS_UDP;
    let usual = if is_datagram { (IBV_QPT_UD, RDMA_PS_UDP) } else { (IBV_QPT_RC, RDMA_PS_TCP) };
    rdma_addrinfo {
        ai_qp_type: if hints.ai_qp_type == 0 { usual.0 } else { hints.ai_qp_type },
        ai_port_space: if hints.ai_port_space == 0 { usual.1 } else { hints.ai_port_space },
        _names_and_routes: [0; _],
        ai_next: ptr::null_mut(),
        ..*hints
    }
}

unsafe fn deep_copy(mut info: rdma_addrinfo) -> Result<*mut rdma_addrinfo> {
    unsafe {
        info.ai_src_addr = duplicate(info.ai_src_addr, info.ai_src_len as usize)?;
        info.ai_dst_addr = duplicate(info.ai_dst_addr, info.ai_dst_len as usize)?;
        if let Some(address) = info.ai_dst_addr.as_ref().or(info.ai_src_addr.as_ref()) {
            info.ai_family = address.sa_family.into();
        }
        duplicate(&info, size_of_val(&info))
    }
}

pub(crate) unsafe extern "C" fn rdma_freeaddrinfo(mut info: *mut rdma_addrinfo) {
    while let Some(&rdma_addrinfo { ai_src_addr, ai_dst_addr, ai_next, .. }) =
        unsafe { info.as_ref() }
    {
        [ai_src_addr.cast(), ai_dst_addr.cast(), info.cast()]
            .into_iter()
            .for_each(|part| unsafe { libc::free(part) });
        info = ai_next;
    }
}
