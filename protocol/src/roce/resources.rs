//! What the queue pairs of a device share.

use std::collections::VecDeque;

use slab::Slab;

use super::intake::Pool;
use super::work_queue::WorkQueue;
use super::{Completion, CompletionKind, Counters, CqId, Event, Failure, Status, Trigger, limits};
use crate::Instant;
use crate::congestion::Receivers;
use crate::delivery::Tuning;
use crate::memory::{Access, DomainId, Key, Regions, Segment, Span};
use crate::wire::roce::{Qpn, Reth};

/// Names a shared receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SrqId(pub(super) usize);

#[derive(Debug)]
pub(super) struct CompletionQueue {
    pub(super) entries: VecDeque<Completion>,
    pub(super) capacity: usize,
    pub(super) overrun: bool,
    pub(super) trigger: Option<Trigger>,
}

#[derive(Debug, Default)]
pub(super) struct Resources {
    pub(super) regions: Regions,
    pub(super) completion_queues: Slab<CompletionQueue>,
    pub(super) shared_queues: Slab<WorkQueue<()>>,
    pub(super) events: VecDeque<Event>,
    pub(super) counters: Counters,
    pub(super) tuning: Tuning,
    pub(super) receivers: Receivers,
    pub(super) pool: Pool,
    /// Requests and receives that are posted and not finished.
    pub(super) outstanding: usize,
    /// The requests among them.
    pub(super) outstanding_requests: usize,
    /// A completion queue has overflowed, and its users have not been failed yet.
    pub(super) new_overrun: bool,
    /// Where a receive has last completed.
    pub(super) latest_receive: Option<CqId>,
    /// Whose that was, and its length.
    pub(super) latest_message: Option<(Qpn, u32)>,
}

impl Resources {
    #[inline(always)]
    pub(super) fn complete(&mut self, cq: CqId, completion: Completion) {
        let queue = &mut self.completion_queues[cq.0];
        if queue.overrun {
            return;
        }
        if queue.entries.len() < queue.capacity {
            queue.entries.push_back(completion);
            if matches!(completion.kind, CompletionKind::Receive | CompletionKind::ReceiveWrite) {
                self.latest_receive = Some(cq);
                self.latest_message = Some((completion.qpn, completion.len));
            }
            let is_urgent = completion.solicited || completion.status != Status::Success;
            if queue.trigger.take_if(|trigger| is_urgent || *trigger == Trigger::Any).is_some() {
                self.raise(Event::Completed(cq));
            }
        } else {
            (queue.overrun, self.new_overrun) = (true, true);
            self.raise(Event::Overrun(cq));
        }
    }

    pub(super) fn raise(&mut self, event: Event) {
        if self.events.len() < limits::EVENTS as usize {
            self.events.push_back(event);
        } else {
            self.counters.dropped_events += 1;
        }
    }
}

/// What every part of a queue pair needs while it handles one call.
pub(super) struct Context<'a> {
    pub(super) now: Instant,
    pub(super) qpn: Qpn,
    pub(super) domain: DomainId,
    /// What the queue pair lets its peer ask for.
    pub(super) access: Access,
    pub(super) q_key: u32,
    /// The receiver half that watches what the peer sends.
    pub(super) receiver: Option<usize>,
    pub(super) shared: &'a mut Resources,
}

impl Context<'_> {
    /// Checks a peer's access to `len` bytes from `offset` of `target`.
    /// As the specification says, an empty range needs no valid key.
    #[inline(always)]
    pub(super) fn resolve(
        &self,
        target: Reth,
        offset: u32,
        len: u32,
        needs: Access,
    ) -> Result<Span, Failure> {
        if !self.access.contains(needs) {
            return Err(super::Invalid::NotAllowed.into());
        }
        if len == 0 {
            return Ok(Span::default());
        }
        let segment =
            Segment { address: target.address.wrapping_add(offset.into()), len, key: target.key };
        let span = self.shared.regions.resolve_for_peer(self.domain, self.qpn, segment, needs);
        span.map_err(Failure::Denied)
    }

    /// Closes a window at the peer's request.
    pub(super) fn invalidate(&mut self, key: Key) -> Result<(), Failure> {
        self.shared.regions.invalidate(self.domain, key, Some(self.qpn)).map_err(Failure::Denied)
    }
}
