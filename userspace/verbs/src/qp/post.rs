//! Posting lists of work requests.

use std::ffi::c_int;

use anyrdma::raw::Poster;
use anyrdma::{Key, Qpn, Refusal, Service, limits};
use anyrdma_protocol::memory::{Atomic, Segment};
use anyrdma_protocol::roce::{Data, Destination, Device, Flags, Remote, SendRequest, Verb};
use arrayvec::ArrayVec;

use super::Qp;
use crate::abi::*;
use crate::address::route_of;
use crate::call::{Result, array, at_most, get, invalid, status, unsupported};
use crate::memory::{Domain, binding};

type Segments = ArrayVec<Segment, { limits::SEGMENTS as usize }>;

/// Newer UCX flushes its puts by reading from here, with the key that it has for "none" on any device
/// but mlx5. An empty READ orders them just as well, and needs no key at any peer.
const UCX_FLUSH: Remote = Remote { address: 0, key: Key(0xFF) };

#[inline]
pub(super) unsafe fn gather_list<'a>(
    start: *const ibv_sge,
    count: usize,
    limit: u32,
) -> Result<&'a [ibv_sge]> {
    at_most("num_sge", count as u64, limit)?;
    unsafe { array(start, count, "sg_list") }
}

#[inline]
pub(super) fn segment(&ibv_sge { addr, length, lkey }: &ibv_sge) -> Segment {
    Segment { address: addr, len: length, key: Key(lkey) }
}

/// Fills `room` in place, since moving it would copy all its capacity.
#[inline]
fn segments<'a>(list: &[ibv_sge], room: &'a mut Segments) -> &'a [Segment] {
    list.iter().for_each(|part| room.push(segment(part)));
    room
}

#[inline]
pub(super) fn remote(rkey: u32, address: u64) -> Remote {
    Remote { address, key: Key(rkey) }
}

impl Qp {
    #[inline]
    pub(super) fn flags(&self, flags: u32) -> Flags {
        let mut ours = Flags::empty();
        ours.set(Flags::SIGNALLED, flags & IBV_SEND_SIGNALED != 0 || self.signals_all);
        ours.set(Flags::FENCE, flags & IBV_SEND_FENCE != 0);
        ours.set(Flags::SOLICITED, flags & IBV_SEND_SOLICITED != 0);
        ours
    }

    #[inline]
    pub(super) unsafe fn destination(
        &self,
        ah: *mut ibv_ah,
        qpn: u32,
        q_key: u32,
    ) -> Result<Destination> {
        Ok(Destination {
            route: unsafe { route_of(ah, &self.domain.context.nic) }?,
            qpn: Qpn::new(qpn),
            q_key,
        })
    }

    #[inline]
    unsafe fn verb(&self, wr: &ibv_send_wr) -> Result<Verb> {
        let has_immediate = matches!(wr.opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM);
        let immediate = has_immediate.then_some(u32::from_be(wr.imm_data));
        let rdma = || unsafe { remote(wr.wr.rdma.rkey, wr.wr.rdma.remote_addr) };
        Ok(match wr.opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM if self.service == Service::Ud => unsafe {
                let DatagramTarget { ah, remote_qpn, remote_qkey } = wr.wr.ud;
                Verb::SendTo { to: self.destination(ah, remote_qpn, remote_qkey)?, immediate }
            },
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => Verb::Send { immediate },
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => Verb::Write { to: rdma(), immediate },
            IBV_WR_RDMA_READ => Verb::Read(rdma()),
            IBV_WR_ATOMIC_WRITE => Verb::AtomicWrite(rdma()),
            IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                let AtomicTarget { remote_addr, compare_add, swap, rkey } = unsafe { wr.wr.atomic };
                let atomic = match wr.opcode {
                    IBV_WR_ATOMIC_FETCH_AND_ADD => Atomic::FetchAdd(compare_add),
                    _ => Atomic::CompareSwap { expected: compare_add, new: swap },
                };
                Verb::Atomic(remote(rkey, remote_addr), atomic)
            }
            IBV_WR_SEND_WITH_INV => Verb::SendInvalidate(Key(wr.imm_data)),
            IBV_WR_LOCAL_INV => Verb::Invalidate(Key(wr.imm_data)),
            IBV_WR_BIND_MW => Verb::Bind(unsafe {
                binding(wr.bind_mw.mw, IBV_MW_TYPE_2, wr.bind_mw.rkey, &wr.bind_mw.bind_info)
            }?),
            opcode @ 10..=14 => return Err(unsupported(format_args!("opcode {opcode}"))),
            opcode => {
                return Err(invalid(format_args!(
                    "opcode is {opcode}, but must be one of IBV_WR_*"
                )));
            }
        })
    }

    #[inline]
    unsafe fn post(&self, poster: &mut Poster<'_>, wr: &ibv_send_wr) -> Result {
        let verb = unsafe { self.verb(wr) }?;
        let mut post = |data: Data<'_>| {
            poster.post(&SendRequest { id: wr.wr_id, verb, data, flags: self.flags(wr.send_flags) })
        };
        if matches!(verb, Verb::Bind(_) | Verb::Invalidate(_) | Verb::Read(UCX_FLUSH)) {
            return Ok(post(Data::Segments(&[]))?);
        }
        let count = wr.num_sge as u32 as usize;
        if wr.send_flags & IBV_SEND_INLINE == 0 || matches!(verb, Verb::Read(_) | Verb::Atomic(..))
        {
            let list = unsafe { gather_list(wr.sg_list, count, self.cap.max_send_sge) }?;
            return Ok(post(Data::Segments(segments(list, &mut Segments::new())))?);
        }
        let list = unsafe { gather_list(wr.sg_list, count, limits::SEGMENTS) }?;
        at_most(
            "the length of the inline data",
            list.iter().map(|part| u64::from(part.length)).sum::<u64>(),
            self.cap.max_inline_data,
        )?;
        let mut bytes = ArrayVec::<u8, { limits::INLINE as usize }>::new();
        for part in list {
            let part = unsafe {
                array(
                    std::ptr::with_exposed_provenance(part.addr as usize),
                    part.length as usize,
                    "an inline buffer",
                )
            }?;
            bytes.try_extend_from_slice(part).map_err(invalid)?;
        }
        Ok(post(Data::Inline(&bytes))?)
    }
}

/// Runs `walk`, which moves a cursor along a list. If it fails, `bad` gets the cursor.
#[inline]
unsafe fn along<T>(
    mut cursor: *mut T,
    bad: *mut *mut T,
    walk: impl FnOnce(&mut *mut T) -> Result,
) -> Result {
    walk(&mut cursor).inspect_err(|_| unsafe { bad.as_mut() }.map_or((), |bad| *bad = cursor))
}

pub(crate) unsafe extern "C-unwind" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    status("ibv_post_send", || unsafe {
        along(first, bad, |cursor| {
            let qp = Qp::from_c(qp)?;
            qp.domain.raw()?.post(qp.qpn, |poster| {
                while let Some(wr) = cursor.as_ref() {
                    qp.post(poster, wr)?;
                    *cursor = wr.next;
                }
                Ok(())
            })
        })
    })
}

#[inline]
pub(crate) unsafe fn for_each_receive(
    domain: &Domain,
    (first, bad): (*mut ibv_recv_wr, *mut *mut ibv_recv_wr),
    max_segments: u32,
    post: impl Fn(&mut Device, u64, &[Segment]) -> Result<(), Refusal>,
) -> Result {
    unsafe {
        along(first, bad, |cursor| {
            domain.raw()?.with(|device| {
                while let Some(wr) = cursor.as_ref() {
                    let list = gather_list(wr.sg_list, wr.num_sge as u32 as usize, max_segments)?;
                    post(device, wr.wr_id, segments(list, &mut Segments::new()))?;
                    *cursor = wr.next;
                }
                Ok(())
            })
        })
    }
}

pub(crate) unsafe extern "C-unwind" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    status("ibv_post_recv", || unsafe {
        let qp = Qp::from_c(qp)?;
        // With a shared queue, the device gives the better reason.
        let limit = if qp.cap.max_recv_sge == 0 { limits::SEGMENTS } else { qp.cap.max_recv_sge };
        for_each_receive(&qp.domain, (first, bad), limit, |device, id, segments| {
            device.post_receive(qp.qpn, id, segments)
        })
    })
}

/// Binds a window of type 1, which gets its next key.
pub(crate) unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp,
    mw: *mut ibv_mw,
    bind: *const ibv_mw_bind,
) -> c_int {
    status("ibv_bind_mw", || unsafe {
        let (qp, bind, rkey) =
            (Qp::from_c(qp)?, get(bind, "mw_bind")?, get(mw, "the window")?.rkey);
        let binding = binding(mw, IBV_MW_TYPE_1, rkey.wrapping_add(1), &bind.bind_info)?;
        let request = SendRequest {
            id: bind.wr_id,
            verb: Verb::Bind(binding),
            data: Data::Segments(&[]),
            flags: qp.flags(bind.send_flags),
        };
        qp.domain.raw()?.post(qp.qpn, |poster| poster.post(&request))?;
        (*mw).rkey = binding.window.0;
        Ok(())
    })
}
