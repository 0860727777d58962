//! `ibv_modify_qp`, as transitions of the device's queue pair.

use std::ffi::c_int;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyrdma::{Mtu, Psn, Qpn, RnrDelay, Service};
use anyrdma_protocol::roce::{Adjustment, Peer, ReceiveSettings, SendSettings, Transition};

use super::{Qp, rules, state_code};
use crate::abi::*;
use crate::address;
use crate::call::{Result, get, lock, status};
use crate::memory::access_of;

pub(crate) unsafe extern "C" fn ibv_modify_qp(
    qp: *mut ibv_qp,
    new: *const ibv_qp_attr,
    mask: u32,
) -> c_int {
    status("ibv_modify_qp", || unsafe { modify(qp, get(new, "attr")?, mask) })
}

/// After a failure, nothing has changed.
pub(crate) unsafe fn modify(c: *mut ibv_qp, new: &ibv_qp_attr, mask: u32) -> Result {
    let qp = unsafe { Qp::from_c(c) }?;
    let (raw, port_mtu) = (qp.domain.raw()?, qp.domain.context.nic.description.interface.mtu);
    let mut stored = lock(&qp.attributes);
    let from = state_code(raw.with(|device| device.query_qp(qp.qpn))?.state);
    let to = if mask & IBV_QP_STATE == 0 { from } else { new.qp_state };
    rules::check_transition(qp.service, (from, to), mask)?;
    let mut set = if to == IBV_QPS_RESET { ibv_qp_attr::default() } else { *stored };
    rules::merge(&mut set, new, mask, port_mtu)?;

    let (access, q_key) = (access_of(set.qp_access_flags), set.qkey);
    let mut adjustment = Adjustment::default();
    (adjustment.access, adjustment.q_key) = (Some(access), Some(q_key));
    (adjustment.rnr_delay, adjustment.max_reads) =
        (Some(RnrDelay::from_code(set.min_rnr_timer)), Some(reads(set.max_dest_rd_atomic)));
    let changes_retries = mask
        & (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)
        != 0;
    adjustment.send = (from == IBV_QPS_SQD && changes_retries).then(|| send_settings(&set));
    let adjust = Transition::Adjust(adjustment);
    let steps = match (from, to) {
        (_, IBV_QPS_RESET) => &[Transition::Reset][..],
        (_, IBV_QPS_ERR) => &[Transition::Error],
        (_, IBV_QPS_INIT) => &[Transition::Init { access, q_key }],
        (_, IBV_QPS_RTR) => {
            &[Transition::ReadyToReceive(receive_settings(qp, &set, port_mtu)?), adjust]
        }
        (IBV_QPS_RTR, _) => &[Transition::ReadyToSend(send_settings(&set)), adjust],
        (IBV_QPS_RTS, IBV_QPS_SQD) => &[Transition::Drain],
        (IBV_QPS_SQD | IBV_QPS_SQE, IBV_QPS_RTS) => &[Transition::Resume, adjust],
        _ => &[adjust],
    };
    if (from, to) == (IBV_QPS_RTS, IBV_QPS_SQD) {
        qp.reports_drain.store(
            mask & IBV_QP_EN_SQD_ASYNC_NOTIFY != 0 && new.en_sqd_async_notify != 0,
            Ordering::Relaxed,
        );
    }
    raw.once_settled(matches!(to, IBV_QPS_RESET | IBV_QPS_ERR).then_some(qp.qpn), |device| {
        if to == IBV_QPS_RESET {
            qp.discard_completions(device);
        }
        steps.iter().try_for_each(|&step| device.modify_qp(qp.qpn, step))
    })?;
    *stored = set;
    unsafe { (*c).state = to };
    Ok(())
}

/// NICs keep this number as a power of two, so that 0 allows one, and programs rely on it.
fn reads(asked: u8) -> u8 {
    asked.max(1)
}

fn receive_settings(qp: &Qp, set: &ibv_qp_attr, port_mtu: Mtu) -> Result<ReceiveSettings> {
    let mut settings = ReceiveSettings::new(None, port_mtu, Psn::new(set.rq_psn));
    if qp.service != Service::Ud {
        settings.mtu = Mtu::from_code(set.path_mtu).unwrap_or(port_mtu);
        let (nic, qpn) = (&qp.domain.context.nic, Qpn::new(set.dest_qp_num));
        let (route, ip) = address::resolve(nic, &set.ah_attr, Some(qpn), settings.mtu)?;
        settings.peer = Some(Peer { route: route.id, ip, qpn });
        route.describe_to(&mut settings);
        settings.max_reads = reads(set.max_dest_rd_atomic);
        settings.traffic_class = set.ah_attr.grh.traffic_class;
    }
    Ok(settings)
}

fn send_settings(set: &ibv_qp_attr) -> SendSettings {
    let mut settings = SendSettings::new(Psn::new(set.sq_psn));
    settings.timeout = (set.timeout > 0).then(|| Duration::from_nanos(4096 << set.timeout));
    settings.retries = set.retry_cnt;
    settings.rnr_retries = Some(set.rnr_retry).filter(|&retries| retries < 7);
    settings.max_reads = reads(set.max_rd_atomic);
    settings
}
