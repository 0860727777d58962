//! A device's completion queues and shared receive queues.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Device, UNKNOWN_CQ, find};
use crate::memory::{DomainId, Segment};
use crate::roce::resources::CompletionQueue;
use crate::roce::work_queue::WorkQueue;
use crate::roce::{Capacity, Completion, CqId, Error, QpSpec, Receives, SrqId, Trigger, limits};
use crate::wire::roce::Qpn;

const UNKNOWN_SRQ: Error = Error::Unknown("shared receive queue");

impl Device {
    /// Creates a completion queue that holds `capacity` entries.
    pub fn create_cq(&mut self, capacity: u32) -> Result<CqId, Error> {
        let queues = &mut self.shared.completion_queues;
        let capacity = check_capacity(capacity)?;
        Error::check_limit("completion queues", queues.len() + 1, limits::QUEUES)?;
        Ok(CqId(queues.insert(CompletionQueue {
            entries: VecDeque::with_capacity(capacity),
            capacity,
            overrun: false,
            trigger: None,
        })))
    }

    /// Changes how many entries a completion queue holds. Those that it has must fit.
    pub fn resize_cq(&mut self, cq: CqId, capacity: u32) -> Result<(), Error> {
        let queue = self.shared.completion_queues.get_mut(cq.0).ok_or(UNKNOWN_CQ)?;
        let capacity = check_capacity(capacity)?;
        let room = capacity.checked_sub(queue.entries.len());
        queue.entries.reserve(room.ok_or(Error::Argument(
            "the queue has more completions than the new size; poll them first",
        ))?);
        queue.capacity = capacity;
        Ok(())
    }

    /// Asks for one [`Event::Completed`](crate::roce::Event::Completed). Completions that are
    /// already there do not count.
    pub fn arm_cq(&mut self, cq: CqId, trigger: Trigger) -> Result<(), Error> {
        let queue = self.shared.completion_queues.get_mut(cq.0).ok_or(UNKNOWN_CQ)?;
        queue.trigger = queue.trigger.max(Some(trigger));
        Ok(())
    }

    /// Whether someone waits for an event from the queue.
    #[inline]
    pub fn is_armed(&self, cq: CqId) -> bool {
        self.shared.completion_queues.get(cq.0).is_some_and(|queue| queue.trigger.is_some())
    }

    /// Removes a queue pair's completions from a queue.
    pub fn discard_completions(&mut self, cq: CqId, qpn: Qpn) {
        if let Some(queue) = self.shared.completion_queues.get_mut(cq.0) {
            queue.entries.retain(|completion| completion.qpn != qpn);
        }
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

    /// The queue on which a receive has last completed, if one has since the last call.
    #[inline]
    pub fn take_latest_receive(&mut self) -> Option<CqId> {
        self.shared.latest_receive.take()
    }

    /// Where a message like the last would land, if one has come since the last call. It is only a
    /// hint for the caches.
    #[inline]
    pub fn take_next_landing(&mut self) -> Option<Range<u64>> {
        let (qpn, len) = self.shared.latest_message.take()?;
        let span = find(&mut self.queue_pairs, qpn)?.queue_pair.next_buffer(&self.shared)?;
        Some(span.host_address..span.host_address.saturating_add(span.len.min(len).into()))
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

    /// Asks for one [`Event::LowOnReceives`](crate::roce::Event::LowOnReceives), when a message
    /// leaves fewer receives than `mark`. Zero asks for none.
    pub fn set_low_water(&mut self, srq: SrqId, mark: u32) -> Result<(), Error> {
        let queue = self.shared.shared_queues.get_mut(srq.0).ok_or(UNKNOWN_SRQ)?;
        Error::check_limit("the low-water mark", mark, queue.capacity().depth)?;
        queue.low_water = mark;
        Ok(())
    }

    /// The mark that is set, or zero.
    pub fn low_water(&self, srq: SrqId) -> Result<u32, Error> {
        Ok(self.shared.shared_queues.get(srq.0).ok_or(UNKNOWN_SRQ)?.low_water)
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
}

fn check_capacity(capacity: u32) -> Result<usize, Error> {
    Error::check_limit("completion queue entries", capacity, limits::COMPLETIONS)?;
    if capacity == 0 {
        return Err(Error::Argument("a completion queue needs at least one entry"));
    }
    Ok(capacity as usize)
}
