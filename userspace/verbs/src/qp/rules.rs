//! Which attributes each change of state needs and allows, and what values they may have.

use anyrdma::{Mtu, Service, limits};

use crate::abi::*;
use crate::call::{Result, at_most, invalid, unsupported};
use crate::query::check_port;

macro_rules! named {
    ($($constant:ident),*) => { [$(($constant, stringify!($constant))),*] };
}

fn attribute_names(mask: u32) -> String {
    let all = named![
        IBV_QP_CUR_STATE,
        IBV_QP_EN_SQD_ASYNC_NOTIFY,
        IBV_QP_ACCESS_FLAGS,
        IBV_QP_PKEY_INDEX,
        IBV_QP_PORT,
        IBV_QP_QKEY,
        IBV_QP_AV,
        IBV_QP_PATH_MTU,
        IBV_QP_TIMEOUT,
        IBV_QP_RETRY_CNT,
        IBV_QP_RNR_RETRY,
        IBV_QP_RQ_PSN,
        IBV_QP_MAX_QP_RD_ATOMIC,
        IBV_QP_ALT_PATH,
        IBV_QP_MIN_RNR_TIMER,
        IBV_QP_SQ_PSN,
        IBV_QP_MAX_DEST_RD_ATOMIC,
        IBV_QP_PATH_MIG_STATE,
        IBV_QP_CAP,
        IBV_QP_DEST_QPN,
        IBV_QP_RATE_LIMIT
    ];
    let name = |bit| {
        all.iter()
            .find(|known| known.0 == bit)
            .map_or(format!("{bit:#x}"), |known| known.1.to_owned())
    };
    (0..32)
        .map(|shift| 1 << shift)
        .filter(|bit| mask & bit != 0)
        .map(name)
        .collect::<Vec<_>>()
        .join(", ")
}

fn state_name(state: u32) -> &'static str {
    ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"]
        .get(state as usize)
        .unwrap_or(&"an unknown state")
}

/// The required and the optional attributes, by the table in the InfiniBand specification.
fn masks(service: Service, from: u32, to: u32) -> Option<(u32, u32)> {
    let only = |applies: bool, mask: u32| if applies { mask } else { 0 };
    let (rc, connected) =
        (|mask| only(service == Service::Rc, mask), |mask| only(service != Service::Ud, mask));
    let guard = if service == Service::Ud { IBV_QP_QKEY } else { IBV_QP_ACCESS_FLAGS };
    let migration = connected(IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE);
    let retries =
        rc(IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    let responder = rc(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    let while_sending =
        IBV_QP_CUR_STATE | guard | migration | rc(IBV_QP_MIN_RNR_TIMER) | IBV_QP_RATE_LIMIT;
    Some(match (from, to) {
        (_, IBV_QPS_RESET | IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (IBV_QP_PKEY_INDEX | IBV_QP_PORT | guard, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | guard),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (
            connected(IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) | responder,
            IBV_QP_PKEY_INDEX | guard | connected(IBV_QP_ALT_PATH),
        ),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (IBV_QP_SQ_PSN | retries, while_sending),
        (IBV_QPS_RTS | IBV_QPS_SQD, IBV_QPS_RTS) => (0, while_sending),
        (IBV_QPS_RTS, IBV_QPS_SQD) => (0, IBV_QP_EN_SQD_ASYNC_NOTIFY),
        (IBV_QPS_SQD, IBV_QPS_SQD) => (
            0,
            IBV_QP_PKEY_INDEX
                | guard
                | migration
                | retries
                | responder
                | connected(IBV_QP_AV)
                | rc(IBV_QP_PORT),
        ),
        (IBV_QPS_SQE, IBV_QPS_RTS) => (0, IBV_QP_CUR_STATE | guard),
        _ => return None,
    })
}

pub(super) fn check_transition(service: Service, (from, to): (u32, u32), mask: u32) -> Result {
    let step = || format!("from {} to {} on {service}", state_name(from), state_name(to));
    let (required, optional) = masks(service, from, to).ok_or_else(|| {
        invalid(format_args!(
            "there is no transition {}; the order is RESET, INIT, RTR, RTS",
            step()
        ))
    })?;
    let (missing, surplus) = (required & !mask, mask & !(required | optional | IBV_QP_STATE));
    let lacking = IBV_QP_ALT_PATH
        | IBV_QP_PATH_MIG_STATE
        | IBV_QP_RATE_LIMIT
        | if from == IBV_QPS_SQD { IBV_QP_AV } else { 0 };
    if missing != 0 {
        Err(invalid(format_args!(
            "the transition {} also needs {}",
            step(),
            attribute_names(missing)
        )))
    } else if surplus != 0 {
        Err(invalid(format_args!(
            "the transition {} does not take {}",
            step(),
            attribute_names(surplus)
        )))
    } else if mask & lacking != 0 {
        Err(unsupported(format_args!("changing {}", attribute_names(mask & lacking))))
    } else {
        Ok(())
    }
}

/// Checks the attributes that `mask` names, and copies them from `new` to `set`.
pub(super) fn merge(set: &mut ibv_qp_attr, new: &ibv_qp_attr, mask: u32, port_mtu: Mtu) -> Result {
    macro_rules! take {
        ($($bit:ident => $field:ident $(<= $limit:expr)?,)*) => {$(
            if mask & $bit != 0 {
                $(at_most(stringify!($field), new.$field, $limit)?;)?
                set.$field = new.$field;
            }
        )*};
    }
    take! {
        IBV_QP_EN_SQD_ASYNC_NOTIFY => en_sqd_async_notify,
        IBV_QP_ACCESS_FLAGS => qp_access_flags,
        IBV_QP_PKEY_INDEX => pkey_index <= 0_u32,
        IBV_QP_PORT => port_num,
        IBV_QP_QKEY => qkey,
        IBV_QP_AV => ah_attr,
        IBV_QP_PATH_MTU => path_mtu,
        IBV_QP_TIMEOUT => timeout <= 31_u32,
        IBV_QP_RETRY_CNT => retry_cnt <= 7_u32,
        IBV_QP_RNR_RETRY => rnr_retry <= 7_u32,
        IBV_QP_MIN_RNR_TIMER => min_rnr_timer <= 31_u32,
        IBV_QP_RQ_PSN => rq_psn,
        IBV_QP_SQ_PSN => sq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC => max_rd_atomic <= limits::READS,
        IBV_QP_MAX_DEST_RD_ATOMIC => max_dest_rd_atomic <= limits::READS,
        IBV_QP_DEST_QPN => dest_qp_num <= 0xFF_FFFF_u32,
    }
    if mask & IBV_QP_PORT != 0 {
        check_port(new.port_num)?;
    }
    match Mtu::from_code(new.path_mtu) {
        _ if mask & IBV_QP_PATH_MTU == 0 => Ok(()),
        None => Err(invalid(format_args!(
            "path_mtu is {}, but must be one of IBV_MTU_256 (1) to IBV_MTU_4096 (5)",
            new.path_mtu
        ))),
        Some(mtu) if mtu > port_mtu => Err(invalid(format_args!(
            "path_mtu is {mtu}, but the limit is the port's active MTU of {port_mtu}; ask for less, or give the interface an MTU of {}",
            mtu.bytes() + Mtu::OVERHEAD
        ))),
        Some(_) => Ok(()),
    }
}
