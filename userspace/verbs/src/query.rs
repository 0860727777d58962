//! What the device, its one port and its GID table are like.

use std::ffi::c_int;
use std::mem::offset_of;

use anyrdma::{GidLayout, limits};
use anyrdma_protocol::memory::MAX_REGIONS;
use anyrdma_protocol::wire::cm::gid;

use crate::abi::*;
use crate::call::{Failure, Result, at_most, get, guard, invalid, put, sign, status};
use crate::cq::MAX_ENTRIES;
use crate::device::{Context, c_text};
use crate::nic::Description;

/// A locally administered OUI. With a real one, programs would take a vendor's own paths.
const VENDOR: u32 = 0x02_4152;
pub(crate) const DEFAULT_P_KEY: u16 = 0xFFFF;

unsafe fn description<'a>(
    context: *mut ibv_context,
    port: impl Into<u32>,
) -> Result<&'a Description> {
    check_port(port)?;
    Ok(&unsafe { Context::from_c(context) }?.nic.description)
}

pub(crate) fn check_port(port: impl Into<u32>) -> Result {
    match port.into() {
        1 => Ok(()),
        port => Err(invalid(format_args!("port_num is {port}, but the device has only port 1"))),
    }
}

/// Fills a struct that may be older or newer than ours, and so shorter or longer.
unsafe fn put_sized<T>(out: *mut T, size: usize, value: T) -> Result {
    unsafe {
        get(out.cast::<u8>(), "the pointer for the result")?;
        out.cast::<u8>().write_bytes(0, size);
        out.cast::<u8>().copy_from((&raw const value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

fn device_attributes(description: &Description) -> ibv_device_attr {
    ibv_device_attr {
        fw_ver: c_text(env!("CARGO_PKG_VERSION")),
        node_guid: description.guid().to_be(),
        sys_image_guid: description.guid().to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: !0xFFF,
        vendor_id: VENDOR,
        device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_MEM_MGT_EXTENSIONS
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        max_qp: limits::QUEUE_PAIRS,
        max_qp_wr: limits::QUEUE_DEPTH,
        max_sge: limits::SEGMENTS,
        max_sge_rd: limits::SEGMENTS,
        max_cq: limits::QUEUES,
        max_cqe: MAX_ENTRIES,
        max_mr: MAX_REGIONS as u32,
        max_mw: MAX_REGIONS as u32,
        max_pd: i32::MAX as u32,
        max_ah: i32::MAX as u32,
        max_qp_rd_atom: limits::READS,
        max_qp_init_rd_atom: limits::READS,
        max_res_rd_atom: limits::READS * limits::QUEUE_PAIRS,
        atomic_cap: IBV_ATOMIC_HCA,
        max_srq: limits::QUEUES,
        max_srq_wr: limits::QUEUE_DEPTH,
        max_srq_sge: limits::SEGMENTS,
        max_pkeys: 1,
        local_ca_ack_delay: 14,
        phys_port_cnt: 1,
        ..ibv_device_attr::default()
    }
}

pub(crate) unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    out: *mut ibv_device_attr,
) -> c_int {
    status("ibv_query_device", || unsafe {
        put(out, device_attributes(description(context, 1_u8)?))
    })
}

pub(crate) unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    _input: *const u32,
    out: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    status("ibv_query_device_ex", || unsafe {
        let orig_attr = device_attributes(description(context, 1_u8)?);
        let device_cap_flags_ex = orig_attr.device_cap_flags.into();
        put_sized(
            out,
            size,
            ibv_device_attr_ex {
                orig_attr,
                device_cap_flags_ex,
                phys_port_cnt_ex: 1,
                ..Default::default()
            },
        )
    })
}

/// Programs that call this by name may have a struct that ends before `port_cap_flags2`.
pub(crate) unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    unsafe { query_port(context, port, out, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

pub(crate) unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    status("ibv_query_port", || unsafe {
        let attributes = ibv_port_attr {
            state: IBV_PORT_ACTIVE,
            max_mtu: IBV_MTU_4096,
            active_mtu: description(context, port)?.interface.mtu.code().into(),
            gid_tbl_len: GidLayout::TABLE_LEN as u32,
            port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
            max_msg_sz: limits::MESSAGE,
            pkey_tbl_len: 1,
            max_vl_num: 1,
            // One lane of 25 Gbit/s, whose link is up. Programs rank devices by this.
            active_width: 1,
            active_speed: 32,
            phys_state: 5,
            link_layer: IBV_LINK_LAYER_ETHERNET,
            flags: IBV_QPF_GRH_REQUIRED,
            ..ibv_port_attr::default()
        };
        put_sized(out, size, attributes)
    })
}

fn gid_entry(description: &Description, index: u32) -> Result<Option<ibv_gid_entry>> {
    at_most("the GID index", index, GidLayout::TABLE_LEN as u32 - 1)?;
    Ok(description.gids[index as usize].map(|ip| ibv_gid_entry {
        gid: Gid(gid(ip).octets()),
        gid_index: index,
        port_num: 1,
        gid_type: IBV_GID_TYPE_ROCE_V2,
        ndev_ifindex: description.interface.index,
    }))
}

/// An empty entry is all zeros, and no failure.
pub(crate) unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    out: *mut Gid,
) -> c_int {
    sign("ibv_query_gid", || unsafe {
        put(out, gid_entry(description(context, port)?, index)?.unwrap_or_default().gid)
    })
}

pub(crate) unsafe extern "C" fn ibv_query_gid_type(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    out: *mut u32,
) -> c_int {
    // This private call has a numbering of its own, in which RoCEv2 is 1.
    sign("ibv_query_gid_type", || unsafe {
        put(out, gid_entry(description(context, port)?, index)?.is_some().into())
    })
}

pub(crate) unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    status("ibv_query_gid_ex", || unsafe {
        at_most("flags", flags, 0_u32)?;
        put_sized(
            out,
            size,
            gid_entry(description(context, port)?, index)?.ok_or(Failure::quiet(libc::ENODATA))?,
        )
    })
}

pub(crate) unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    out: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let fill = || unsafe {
        at_most("flags", flags, 0_u32)?;
        let description = description(context, 1_u8)?;
        let entries: Vec<_> = (0..GidLayout::TABLE_LEN as u32)
            .filter_map(|index| gid_entry(description, index).ok()?)
            .collect();
        if entries.len() > room {
            return Err(invalid(format_args!(
                "max_entries is {room}, but there are {} GIDs",
                entries.len()
            )));
        }
        entries
            .iter()
            .enumerate()
            .try_for_each(|(nth, entry)| put_sized(out.byte_add(nth * size), size, *entry))?;
        Ok(entries.len() as isize)
    };
    guard("ibv_query_gid_table", fill).unwrap_or_else(|errno| -errno as isize)
}

pub(crate) unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    out: *mut u16,
) -> c_int {
    sign("ibv_query_pkey", || unsafe {
        description(context, port)?;
        at_most("the P_Key index", index, 0_u32)?;
        put(out, DEFAULT_P_KEY)
    })
}

pub(crate) unsafe extern "C" fn ibv_get_pkey_index(
    context: *mut ibv_context,
    port: u8,
    p_key: u16,
) -> c_int {
    sign("ibv_get_pkey_index", || {
        unsafe { description(context, port) }?;
        if p_key == DEFAULT_P_KEY { Ok(()) } else { Err(Failure::quiet(libc::ENOENT)) }
    })
}

/// Bytes land in order, but only the last of a packet is promised to show last.
pub(crate) extern "C" fn ibv_query_qp_data_in_order() -> c_int {
    0
}
