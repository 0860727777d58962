//! Address handles, and the way from a GID to a route.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use anyrdma::raw::Route;
use anyrdma::{GRH_LEN, Mtu, Qpn};
use anyrdma_protocol::roce::RouteId;
use anyrdma_protocol::wire::cm::gid;

use crate::abi::*;
use crate::call::{Result, get, give, invalid, pointer, put, sign, status};
use crate::device::Context;
use crate::memory::Domain;
use crate::nic::{Description, Nic};
use crate::query::check_port;

#[repr(C)]
struct Ah {
    c: ibv_ah,
    domain: Arc<Domain>,
    route: RouteId,
}

/// The route that an address vector describes, to `qpn` or to any, and the peer's address.
pub(crate) fn resolve(
    nic: &Nic,
    vector: &ibv_ah_attr,
    qpn: Option<Qpn>,
    mtu: Mtu,
) -> Result<(Route, IpAddr)> {
    let ibv_global_route { dgid, sgid_index, .. } = vector.grh;
    let gids = &nic.description.gids;
    let choices = || {
        let entries = gids
            .iter()
            .enumerate()
            .filter_map(|(index, gid)| Some(format!("{index} for {}", (*gid)?)));
        entries.collect::<Vec<_>>().join(", ")
    };
    check_port(vector.port_num)?;
    if vector.is_global == 0 {
        return Err(invalid(format_args!(
            "ah_attr.is_global is 0, but RoCE needs GIDs; give the program a GID index, often with -g or -x ({})",
            choices()
        )));
    }
    let source = gids.get(usize::from(sgid_index)).copied().flatten();
    let source = source.ok_or_else(|| {
        invalid(format_args!(
            "sgid_index is {sgid_index}, which has no address; use {}, or change the gids setting",
            choices()
        ))
    })?;
    let peer = Ipv6Addr::from(dgid.0).to_canonical();
    if peer.is_unspecified() || peer.is_multicast() {
        return Err(invalid(format_args!(
            "dgid is {peer}, which is not the address of one host; check the peer's GID index"
        )));
    }
    let route = match qpn {
        Some(qpn) => nic.raw()?.route_to(source, (peer, qpn), mtu),
        None => nic.raw()?.route(source, peer, mtu),
    };
    Ok((route?, peer))
}

/// The address vector for packets between two addresses, ours first.
pub(crate) fn vector(
    description: &Description,
    (ours, peer): (IpAddr, IpAddr),
    traffic_class: u8,
) -> Result<ibv_ah_attr> {
    let sgid_index = description
        .gid_index(ours)
        .ok_or_else(|| invalid(format_args!("{ours} is not in the GID table")))?;
    let grh = ibv_global_route {
        dgid: Gid(gid(peer).octets()),
        flow_label: 0,
        sgid_index,
        hop_limit: 64,
        traffic_class,
    };
    Ok(ibv_ah_attr { grh, is_global: 1, port_num: 1, ..ibv_ah_attr::default() })
}

#[inline]
pub(crate) unsafe fn route_of(ah: *mut ibv_ah, nic: &Arc<Nic>) -> Result<RouteId> {
    let ah = unsafe { get(ah.cast::<Ah>(), "the address handle") }?;
    if Arc::ptr_eq(&ah.domain.context.nic, nic) {
        Ok(ah.route)
    } else {
        Err(invalid("the address handle is the parent process's"))
    }
}

unsafe fn create(pd: *mut ibv_pd, vector: &ibv_ah_attr) -> Result<*mut ibv_ah> {
    let domain = Arc::clone(unsafe { Domain::from_c(pd) }?);
    let nic = &domain.context.nic;
    let route = resolve(nic, vector, None, nic.description.interface.mtu)?.0.id;
    Ok(give(Box::new(Ah {
        c: ibv_ah { context: unsafe { (*pd).context }, pd, handle: route.0 },
        domain,
        route,
    })))
}

pub(crate) unsafe extern "C" fn ibv_create_ah(
    pd: *mut ibv_pd,
    vector: *const ibv_ah_attr,
) -> *mut ibv_ah {
    pointer("ibv_create_ah", || unsafe { create(pd, get(vector, "attr")?) })
}

pub(crate) unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    status("ibv_destroy_ah", || unsafe {
        get(ah, "the address handle").map(|_| drop(Box::from_raw(ah.cast::<Ah>())))
    })
}

/// The way back to the sender of a datagram. An IPv4 header fills only the second half of the GRH.
unsafe fn reverse(
    context: &Context,
    port: u8,
    wc: *const ibv_wc,
    grh: *const [u8; GRH_LEN],
) -> Result<ibv_ah_attr> {
    check_port(port)?;
    if unsafe { get(wc, "wc") }?.wc_flags & IBV_WC_GRH == 0 {
        return Err(invalid("the completion is not that of a received datagram"));
    }
    let grh = unsafe { get(grh, "grh") }?;
    fn at<const N: usize>(grh: &[u8], offset: usize) -> [u8; N] {
        std::array::from_fn(|nth| grh[offset + nth])
    }
    let (hosts, traffic_class) = match (grh[0] >> 4, grh[20]) {
        (6, _) => ((at::<16>(grh, 24).into(), at::<16>(grh, 8).into()), grh[0] << 4 | grh[1] >> 4),
        (_, 0x45) => ((at::<4>(grh, 36).into(), at::<4>(grh, 32).into()), grh[21]),
        _ => {
            return Err(invalid(
                "grh does not hold an IP header; pass the start of the receive buffer",
            ));
        }
    };
    vector(&context.nic.description, hosts, traffic_class)
}

pub(crate) unsafe extern "C" fn ibv_init_ah_from_wc(
    context: *mut ibv_context,
    port: u8,
    wc: *const ibv_wc,
    grh: *const [u8; GRH_LEN],
    out: *mut ibv_ah_attr,
) -> c_int {
    sign("ibv_init_ah_from_wc", || unsafe {
        put(out, reverse(Context::from_c(context)?, port, wc, grh)?)
    })
}

pub(crate) unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: *mut ibv_pd,
    wc: *const ibv_wc,
    grh: *const [u8; GRH_LEN],
    port: u8,
) -> *mut ibv_ah {
    pointer("ibv_create_ah_from_wc", || unsafe {
        create(pd, &reverse(&Domain::from_c(pd)?.context, port, wc, grh)?)
    })
}
