//! What two ends have agreed on, as the attributes of a queue pair.

use std::ffi::c_int;

use anyrdma::{Psn, limits};
use anyrdma_protocol::roce::cm::{Offer, Path};

use super::{Id, State, nic};
use crate::abi::*;
use crate::address::vector;
use crate::call::{Result, get, invalid, put, sign};
use crate::qp::modify;

/// 134 ms, which gives a peer up after 3.6 s. Linux waits four to eight times as long.
pub(super) const ACK_TIMEOUT: u8 = 15;

/// Programs leave the count at 0 for a lossless fabric, which ours is not.
pub(super) fn retries(asked: u8) -> u8 {
    if (1..7).contains(&asked) { asked } else { 7 }
}

/// Linux has 655 ms, on which a peer with a few retries relies. Others get 0.64 ms.
fn rnr_delay(peer_retries: u8) -> u8 {
    if (1..7).contains(&peer_retries) { 0 } else { 12 }
}

#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// Missing for UD.
    pub(super) path: Option<Path>,
    pub(super) ours: Offer,
    /// Missing until the server has replied.
    pub(super) theirs: Option<Offer>,
}

/// The offer that takes all that `theirs` allows.
pub(super) fn matching(theirs: &Offer, psn: Psn) -> Offer {
    let most = limits::READS as u8;
    Offer {
        psn,
        responder_resources: theirs.initiator_depth.min(most),
        initiator_depth: theirs.responder_resources.min(most),
        rnr_retries: 7,
        ..Offer::default()
    }
}

impl Id {
    /// The attributes and the mask that take a queue pair to `target`.
    fn attributes(&self, state: &State, target: u32) -> Result<(ibv_qp_attr, u32)> {
        let mut attr = ibv_qp_attr {
            qp_state: target,
            port_num: 1,
            qkey: RDMA_UDP_QKEY,
            ..ibv_qp_attr::default()
        };
        // Regions have their own rights, which are what guards memory.
        attr.qp_access_flags =
            IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
        let mask = match (target, self.is_datagram(), state.terms, state.resolved) {
            (IBV_QPS_INIT, true, ..) => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
            (IBV_QPS_INIT, false, ..) => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
            (IBV_QPS_RTR, true, ..) => 0,
            (IBV_QPS_RTS, true, ..) => IBV_QP_SQ_PSN,
            (
                IBV_QPS_RTR | IBV_QPS_RTS,
                false,
                Some(Terms { path: Some(path), ours, theirs: Some(theirs) }),
                Some((_, hosts)),
            ) => {
                attr.ah_attr = vector(&nic()?.description, hosts, path.traffic_class)?;
                (attr.path_mtu, attr.dest_qp_num) = (path.mtu.code().into(), theirs.qpn.get());
                (attr.rq_psn, attr.sq_psn) = (ours.psn.get(), theirs.psn.get());
                attr.max_dest_rd_atomic = ours.responder_resources;
                attr.max_rd_atomic = ours.initiator_depth.min(theirs.responder_resources);
                (attr.timeout, attr.min_rnr_timer) =
                    (state.ack_timeout.unwrap_or(path.ack_timeout), rnr_delay(ours.rnr_retries));
                (attr.retry_cnt, attr.rnr_retry) = (retries(path.retries), theirs.rnr_retries);
                let (all, reliable) = match target {
                    IBV_QPS_RTR => (
                        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                    ),
                    _ => (
                        IBV_QP_SQ_PSN,
                        IBV_QP_TIMEOUT
                            | IBV_QP_RETRY_CNT
                            | IBV_QP_RNR_RETRY
                            | IBV_QP_MAX_QP_RD_ATOMIC,
                    ),
                };
                if path.service == anyrdma::Service::Rc { all | reliable } else { all }
            }
            (IBV_QPS_RTR | IBV_QPS_RTS, ..) => {
                return Err(invalid(
                    "the peer's queue pair is not known yet; wait for its request or its response",
                ));
            }
            _ => {
                return Err(invalid(format_args!(
                    "qp_state is {target}, but must be IBV_QPS_INIT, _RTR or _RTS"
                )));
            }
        };
        Ok((attr, mask | IBV_QP_STATE))
    }

    /// Takes the identifier's queue pair, if it has one, through these states.
    pub(super) fn advance(&self, state: &State, targets: &[u32]) -> Result {
        // SAFETY: see `Id::c`.
        let qp = unsafe { (*self.c()).qp };
        for &target in targets.iter().filter(|_| !qp.is_null()) {
            let (attr, mask) = match target {
                IBV_QPS_ERR => {
                    (ibv_qp_attr { qp_state: target, ..ibv_qp_attr::default() }, IBV_QP_STATE)
                }
                _ => self.attributes(state, target)?,
            };
            // SAFETY: `rdma_destroy_qp` takes it out under the lock that `state` is borrowed from.
            unsafe { modify(qp, &attr, mask) }?;
        }
        Ok(())
    }
}

pub(crate) unsafe extern "C" fn rdma_init_qp_attr(
    id: *mut rdma_cm_id,
    attr: *mut ibv_qp_attr,
    out_mask: *mut u32,
) -> c_int {
    sign("rdma_init_qp_attr", || unsafe {
        let id = Id::from_c(id)?;
        let (filled, mask) = id.attributes(&id.state(), get(attr, "qp_attr")?.qp_state)?;
        put(attr, filled).and(put(out_mask, mask))
    })
}
