//! An RDMA NIC without its wire. This file has its objects, and `traffic` has its packets.

mod traffic;

use std::collections::VecDeque;
use std::fmt;

use super::queue_pair::QueuePair;
use super::resources::{CompletionQueue, Resources};
use super::work_queue::WorkQueue;
use super::{
    Capacity, Completion, Counters, CqId, Error, Event, QpSpec, QpStatus, Receives, SendRequest,
    SrqId, Transition, limits,
};
use crate::congestion::{FlowId, LinkInfo, Receivers};
use crate::memory::{DomainId, Key, MAX_REGIONS, Registration, Segment};
use crate::schedule::{RoundRobin, Timers};
use crate::wire::roce::{Qpn, Service};

const UNKNOWN_QP: Error = Error::Unknown("queue pair");
const UNKNOWN_CQ: Error = Error::Unknown("completion queue");
const UNKNOWN_SRQ: Error = Error::Unknown("shared receive queue");

/// All queue pairs, queues and regions of one endpoint.
///
/// To drive it, feed it with [`handle_packet`](Self::handle_packet) and
/// [`handle_timeout`](Self::handle_timeout), and after any input drain
/// [`poll_replies`](Self::poll_replies) and [`poll_transmit`](Self::poll_transmit).
pub struct Device {
    slot: u8,
    max_window: u32,
    /// By [`Qpn::index`].
    queue_pairs: Vec<Option<Box<Entry>>>,
    /// Numbers go round, so that late packets do not reach a newer queue pair.
    next_index: u16,
    shared: Resources,
    receivers: Receivers,
    ready: RoundRobin,
    timers: Timers,
    /// The queue pairs that owe an ACK or a NAK.
    replying: VecDeque<usize>,
}

struct Entry {
    queue_pair: QueuePair,
    /// Its congestion algorithm's receiver half.
    receiver: Option<usize>,
    is_replying: bool,
}

impl Device {
    /// A device whose queue pair numbers carry `slot`, from 1 to 254. No connection will keep more
    /// than about `max_window` packets in flight, which should suit the links' receive rings.
    pub fn new(slot: u8, max_window: u32) -> Self {
        Self {
            slot,
            max_window,
            queue_pairs: Vec::new(),
            next_index: 0,
            shared: Resources::default(),
            receivers: Receivers::default(),
            ready: RoundRobin::default(),
            timers: Timers::default(),
            replying: VecDeque::new(),
        }
    }

    /// The totals so far.
    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// The oldest event not yet taken.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.shared.events.pop_front()
    }

    /// Whether any posted request or receive has yet to finish.
    pub fn has_outstanding_work(&self) -> bool {
        self.shared.outstanding > 0
    }

    /// Whether peers may reach any region.
    pub fn is_open_to_peers(&self) -> bool {
        self.shared.regions.is_open_to_peers()
    }

    /// Registers a region. Its key comes from `draw_key`, which peers must not be able to predict.
    pub fn register(
        &mut self,
        registration: Registration,
        draw_key: impl FnMut() -> u32,
    ) -> Result<Key, Error> {
        let key = self.shared.regions.insert(registration, draw_key);
        key.ok_or(Error::Limit {
            what: "memory regions",
            asked: MAX_REGIONS as u64 + 1,
            limit: MAX_REGIONS as u32,
        })
    }

    /// Deregisters a region at once. Posted work that still needs it fails.
    pub fn revoke(&mut self, key: Key) {
        self.shared.regions.revoke(key);
    }

    /// Closes a region to peers and to new work, but lets posted work finish. Its memory must stay
    /// until [`poll_released`](Self::poll_released) returns it.
    pub fn retire(&mut self, key: Key) {
        self.shared.regions.retire(key);
    }

    /// A retired region that will never be touched again.
    #[inline]
    pub fn poll_released(&mut self) -> Option<Registration> {
        self.shared.regions.poll_released()
    }

    /// Whether unfinished work names the region.
    pub fn is_in_use(&self, key: Key) -> bool {
        self.shared.regions.is_pinned(key)
    }

    /// Creates a completion queue that holds `capacity` entries.
    pub fn create_cq(&mut self, capacity: u32) -> Result<CqId, Error> {
        let queues = &mut self.shared.completion_queues;
        Error::check_limit("completion queue entries", capacity, limits::COMPLETIONS)?;
        Error::check_limit("completion queues", queues.len() + 1, limits::QUEUES)?;
        if capacity == 0 {
            return Err(Error::Argument("a completion queue needs at least one entry"));
        }
        let capacity = capacity as usize;
        Ok(CqId(queues.insert(CompletionQueue {
            entries: VecDeque::with_capacity(capacity),
            capacity,
            overrun: false,
        })))
    }

    /// Destroys a completion queue that no queue pair uses.
    pub fn destroy_cq(&mut self, cq: CqId) -> Result<(), Error> {
        self.check_unused(|spec| spec.send_cq == cq || spec.receive_cq == cq)?;
        self.shared.completion_queues.try_remove(cq.0).map(drop).ok_or(UNKNOWN_CQ)
    }

    /// Moves the oldest completions to `out`, and says how many.
    #[inline]
    pub fn poll_cq(&mut self, cq: CqId, out: &mut [Completion]) -> Result<usize, Error> {
        let queue = self.shared.completion_queues.get_mut(cq.0).ok_or(UNKNOWN_CQ)?;
        if queue.entries.is_empty() {
            return if queue.overrun { Err(Error::Overrun) } else { Ok(0) };
        }
        let count = out.len().min(queue.entries.len());
        out.iter_mut().zip(queue.entries.drain(..count)).for_each(|(out, entry)| *out = entry);
        Ok(count)
    }

    /// The completions that wait in a queue, oldest first.
    #[inline]
    pub fn peek_cq(&self, cq: CqId) -> impl Iterator<Item = &Completion> {
        let queue = self.shared.completion_queues.get(cq.0);
        queue.into_iter().flat_map(|queue| &queue.entries)
    }

    /// Creates a shared receive queue.
    pub fn create_srq(&mut self, domain: DomainId, capacity: Capacity) -> Result<SrqId, Error> {
        let queues = &mut self.shared.shared_queues;
        Error::check_limit("shared receive queues", queues.len() + 1, limits::QUEUES)?;
        Ok(SrqId(queues.insert(WorkQueue::new(domain, capacity)?)))
    }

    /// Destroys a shared receive queue that no queue pair uses. Its receives do not complete.
    pub fn destroy_srq(&mut self, srq: SrqId) -> Result<(), Error> {
        self.check_unused(|spec| matches!(spec.receives, Receives::Shared(used) if used == srq))?;
        let mut queue = self.shared.shared_queues.try_remove(srq.0).ok_or(UNKNOWN_SRQ)?;
        self.shared.outstanding -= queue.clear(&mut self.shared.regions);
        Ok(())
    }

    /// Posts a receive buffer to a shared queue.
    #[inline]
    pub fn post_shared_receive(
        &mut self,
        srq: SrqId,
        id: u64,
        segments: &[Segment],
    ) -> Result<(), Error> {
        let queue = self.shared.shared_queues.get_mut(srq.0).ok_or(UNKNOWN_SRQ)?;
        queue.push_receive(&mut self.shared.regions, id, segments)?;
        self.shared.outstanding += 1;
        Ok(())
    }

    fn check_unused(&self, uses: impl Fn(&QpSpec) -> bool) -> Result<(), Error> {
        let mut entries = self.queue_pairs.iter().flatten();
        if entries.any(|entry| uses(&entry.queue_pair.spec)) { Err(Error::InUse) } else { Ok(()) }
    }

    /// Creates a queue pair in the reset state.
    pub fn create_qp(&mut self, spec: QpSpec) -> Result<Qpn, Error> {
        for cq in [spec.send_cq, spec.receive_cq] {
            self.shared.completion_queues.get(cq.0).ok_or(UNKNOWN_CQ)?;
        }
        let mut indices = (0..=u16::MAX).map(|step| self.next_index.wrapping_add(step));
        let free = indices
            .find(|&index| self.queue_pairs.get(usize::from(index)).is_none_or(Option::is_none));
        let limit = limits::QUEUE_PAIRS;
        let free =
            free.ok_or(Error::Limit { what: "queue pairs", asked: u64::from(limit) + 1, limit })?;
        let (qpn, index) = (Qpn::in_slot(self.slot, free), usize::from(free));
        let queue_pair = QueuePair::new(qpn, spec, &self.shared)?;
        if index == self.queue_pairs.len() {
            self.queue_pairs.push(None);
        }
        self.queue_pairs[index] =
            Some(Box::new(Entry { queue_pair, receiver: None, is_replying: false }));
        self.next_index = free.wrapping_add(1);
        self.ready.admit(index);
        self.timers.admit(index);
        self.replying.reserve(self.queue_pairs.len() - self.replying.len());
        Ok(qpn)
    }

    /// Changes a queue pair's state. A reset drops any ACK that it owes, so send those first.
    pub fn modify_qp(&mut self, qpn: Qpn, transition: Transition) -> Result<(), Error> {
        let entry = find(&mut self.queue_pairs, qpn).ok_or(UNKNOWN_QP)?;
        entry.queue_pair.modify(&mut self.shared, transition, self.max_window)?;
        let spec = &entry.queue_pair.spec;
        match transition {
            Transition::ReadyToReceive(settings) if spec.service == Service::Rc => {
                let link = LinkInfo::new(settings.mtu.bytes(), self.max_window);
                entry.receiver = self.receivers.join(&*spec.congestion, &link);
            }
            Transition::Reset => {
                if let Some(receiver) = entry.receiver.take() {
                    self.receivers.get(receiver).on_close(FlowId(qpn.get()));
                }
            }
            _ => {}
        }
        self.settle(qpn.index().into());
        Ok(())
    }

    /// Destroys a queue pair, as if reset first.
    pub fn destroy_qp(&mut self, qpn: Qpn) -> Result<(), Error> {
        self.modify_qp(qpn, Transition::Reset)?;
        let index = usize::from(qpn.index());
        self.queue_pairs[index] = None;
        self.replying.retain(|&replying| replying != index);
        Ok(())
    }

    /// A snapshot of a queue pair.
    pub fn query_qp(&self, qpn: Qpn) -> Result<QpStatus, Error> {
        let entry = self.queue_pairs.get(usize::from(qpn.index())).and_then(Option::as_ref);
        let entry = entry.filter(|entry| entry.queue_pair.qpn == qpn);
        Ok(entry.ok_or(UNKNOWN_QP)?.queue_pair.status())
    }

    /// Posts a request. Returns whether it is the queue pair's only unfinished one, in which case
    /// no ACK is on its way to prompt the next transmission.
    #[inline]
    pub fn post_send(&mut self, qpn: Qpn, request: &SendRequest<'_>) -> Result<bool, Error> {
        let entry = find(&mut self.queue_pairs, qpn).ok_or(UNKNOWN_QP)?;
        let is_alone = entry.queue_pair.post_send(&mut self.shared, request)?;
        self.ready.wake(qpn.index().into());
        self.fail_overrun_users();
        Ok(is_alone)
    }

    /// Posts a receive buffer.
    #[inline]
    pub fn post_receive(&mut self, qpn: Qpn, id: u64, segments: &[Segment]) -> Result<(), Error> {
        let entry = find(&mut self.queue_pairs, qpn).ok_or(UNKNOWN_QP)?;
        entry.queue_pair.post_receive(&mut self.shared, id, segments)?;
        self.fail_overrun_users();
        Ok(())
    }
}

#[inline]
fn find(queue_pairs: &mut [Option<Box<Entry>>], qpn: Qpn) -> Option<&mut Entry> {
    let entry = queue_pairs.get_mut(usize::from(qpn.index()))?.as_deref_mut()?;
    (entry.queue_pair.qpn == qpn).then_some(entry)
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("slot", &self.slot).finish_non_exhaustive()
    }
}
