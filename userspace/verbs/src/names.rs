//! Numbers as words, and link rates. Programs and their tests match on upstream's words.

use std::ffi::{CStr, c_char, c_int};

fn name(names: &[&'static CStr], number: c_int) -> *const c_char {
    usize::try_from(number).ok().and_then(|index| names.get(index)).unwrap_or(&c"unknown").as_ptr()
}

pub(crate) extern "C" fn ibv_node_type_str(kind: c_int) -> *const c_char {
    name(
        &[
            c"unknown",
            c"InfiniBand channel adapter",
            c"InfiniBand switch",
            c"InfiniBand router",
            c"iWARP NIC",
            c"usNIC",
            c"usNIC UDP",
            c"unspecified",
        ],
        kind,
    )
}

pub(crate) extern "C" fn ibv_port_state_str(state: c_int) -> *const c_char {
    name(&[c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer"], state)
}

pub(crate) extern "C" fn ibv_event_type_str(event: c_int) -> *const c_char {
    const NAMES: [&CStr; 20] = [
        c"CQ error",
        c"local work queue catastrophic error",
        c"invalid request local work queue error",
        c"local access violation work queue error",
        c"communication established",
        c"send queue drained",
        c"path migrated",
        c"path migration request error",
        c"local catastrophic error",
        c"port active",
        c"port error",
        c"LID change",
        c"P_Key change",
        c"SM change",
        c"SRQ catastrophic error",
        c"SRQ limit reached",
        c"last WQE reached",
        c"client reregistration",
        c"GID table change",
        c"WQ fatal",
    ];
    name(&NAMES, event)
}

pub(crate) extern "C" fn ibv_wc_status_str(status: c_int) -> *const c_char {
    const NAMES: [&CStr; 24] = [
        c"success",
        c"local length error",
        c"local QP operation error",
        c"local EE context operation error",
        c"local protection error",
        c"Work Request Flushed Error",
        c"memory management operation error",
        c"bad response error",
        c"local access error",
        c"remote invalid request error",
        c"remote access error",
        c"remote operation error",
        c"transport retry counter exceeded",
        c"RNR retry counter exceeded",
        c"local RDD violation error",
        c"remote invalid RD request",
        c"aborted error",
        c"invalid EE context number",
        c"invalid EE context state",
        c"fatal error",
        c"response timeout error",
        c"general error",
        c"TM error",
        c"TM software rendezvous",
    ];
    name(&NAMES, status)
}

pub(crate) extern "C" fn rdma_event_str(event: c_int) -> *const c_char {
    const NAMES: [&CStr; 16] = [
        c"RDMA_CM_EVENT_ADDR_RESOLVED",
        c"RDMA_CM_EVENT_ADDR_ERROR",
        c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        c"RDMA_CM_EVENT_ROUTE_ERROR",
        c"RDMA_CM_EVENT_CONNECT_REQUEST",
        c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        c"RDMA_CM_EVENT_CONNECT_ERROR",
        c"RDMA_CM_EVENT_UNREACHABLE",
        c"RDMA_CM_EVENT_REJECTED",
        c"RDMA_CM_EVENT_ESTABLISHED",
        c"RDMA_CM_EVENT_DISCONNECTED",
        c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        c"RDMA_CM_EVENT_MULTICAST_JOIN",
        c"RDMA_CM_EVENT_MULTICAST_ERROR",
        c"RDMA_CM_EVENT_ADDR_CHANGE",
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
    ];
    if (0..NAMES.len() as c_int).contains(&event) {
        name(&NAMES, event)
    } else {
        c"UNKNOWN EVENT".as_ptr()
    }
}

/// By `enum ibv_rate`: Mbit/s, and the multiple of 2.5 Gbit/s if the rate counts as one.
const RATES: [(c_int, c_int); 25] = [
    (-1, -1),
    (-1, -1),
    (2500, 1),
    (10_000, 4),
    (30_000, 12),
    (5000, 2),
    (20_000, 8),
    (40_000, 16),
    (60_000, 24),
    (80_000, 32),
    (120_000, 48),
    (14_062, -1),
    (56_250, -1),
    (112_500, -1),
    (168_750, -1),
    (25_781, -1),
    (103_125, -1),
    (206_250, -1),
    (309_375, -1),
    (28_125, 11),
    (53_125, 20),
    (425_000, 160),
    (637_500, 240),
    (850_000, 320),
    (1_275_000, 480),
];

fn rate_where(matches: impl Fn(&(c_int, c_int)) -> bool) -> c_int {
    RATES.iter().position(matches).unwrap_or(0) as c_int
}

pub(crate) extern "C" fn ibv_rate_to_mbps(rate: u32) -> c_int {
    RATES.get(rate as usize).map_or(-1, |rate| rate.0)
}

pub(crate) extern "C" fn ibv_rate_to_mult(rate: u32) -> c_int {
    RATES.get(rate as usize).map_or(-1, |rate| rate.1)
}

pub(crate) extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> c_int {
    rate_where(|rate| rate.0 == mbps)
}

pub(crate) extern "C" fn mult_to_ibv_rate(multiple: c_int) -> c_int {
    rate_where(|rate| rate.1 == multiple)
}
