//! Places arriving SENDs and WRITEs in memory, and completes the receives that they use.
//!
//! Packets come here in order and once each. What to do about a refusal is the service's business.

use slab::Slab;

use super::resources::{Context, Resources};
use super::work_queue::{Work, WorkQueue};
use super::{
    Completion, CompletionKind, CqId, Error, Event, Failure, Invalid, QpSpec, Receives, SrqId,
    Status, limits,
};
use crate::memory::{Access, Memory, Payloads, Segment, Span, scatter, scatter_run};
use crate::wire::Chunks;
use crate::wire::roce::{Mtu, Operation, Packet, PlainSend, Position, Qpn, Reth};

/// Why a packet was not placed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Refusal {
    /// No receive is posted. Nothing has changed, so the same packet may come again.
    NotReady,
    Fatal(Failure),
}

impl<T: Into<Failure>> From<T> for Refusal {
    fn from(failure: T) -> Self {
        Self::Fatal(failure.into())
    }
}

#[derive(Debug)]
enum Queue {
    Own(WorkQueue<()>),
    Shared(SrqId),
}

impl Queue {
    #[inline(always)]
    fn among<'a>(&'a mut self, shared: &'a mut Slab<WorkQueue<()>>) -> &'a mut WorkQueue<()> {
        match self {
            Self::Own(queue) => queue,
            Self::Shared(srq) => &mut shared[srq.0],
        }
    }
}

/// A message of which only a part has come.
#[derive(Clone, Copy, Debug)]
struct Partial {
    /// `None` for a SEND.
    target: Option<Reth>,
    received: u32,
}

#[derive(Debug)]
pub(super) struct Inbox {
    queue: Queue,
    cq: CqId,
    /// The receive being filled. It has left its queue, which others may share.
    held: Option<Work<()>>,
    held_spans: Vec<Span>,
    partial: Option<Partial>,
}

impl Inbox {
    pub(super) fn new(spec: &QpSpec, shared: &Resources) -> Result<Self, Error> {
        let (queue, capacity) = match spec.receives {
            Receives::Own(capacity) => {
                (Queue::Own(WorkQueue::new(spec.domain, capacity)?), capacity)
            }
            Receives::Shared(srq) => {
                let queue = shared
                    .shared_queues
                    .get(srq.0)
                    .ok_or(Error::Unknown("shared receive queue"))?;
                (Queue::Shared(srq), queue.capacity())
            }
        };
        Ok(Self {
            queue,
            cq: spec.receive_cq,
            held: None,
            held_spans: Vec::with_capacity(capacity.segments as usize),
            partial: None,
        })
    }

    #[inline]
    pub(super) fn post(
        &mut self,
        shared: &mut Resources,
        id: u64,
        segments: &[Segment],
    ) -> Result<(), Error> {
        let Queue::Own(queue) = &mut self.queue else {
            return Err(Error::Argument(
                "this queue pair takes its receives from a shared queue; post them there",
            ));
        };
        queue.push_receive(&mut shared.regions, id, segments)?;
        shared.outstanding += 1;
        Ok(())
    }

    #[inline]
    pub(super) fn is_between_messages(&self) -> bool {
        self.partial.is_none()
    }

    /// Forgets the message in progress. The next one reuses its receive.
    pub(super) fn abandon(&mut self) {
        self.partial = None;
    }

    /// Places one packet of a SEND or a WRITE.
    #[inline(always)]
    pub(super) fn accept(
        &mut self,
        cx: &mut Context<'_>,
        packet: &Packet<'_>,
        mtu: Mtu,
        memory: &mut impl Memory,
    ) -> Result<(), Refusal> {
        let (position, target, immediate, invalidated, is_write) = match packet.header.operation {
            Operation::Send { position, immediate, invalidate } => {
                (position, None, immediate, invalidate, false)
            }
            Operation::Write { position, target, immediate } => {
                (position, target, immediate, None, true)
            }
            _ => return Err(Invalid::Unsupported.into()),
        };
        let Partial { target, received } = match self.partial {
            None if position.is_first() => Partial { target, received: 0 },
            Some(partial) if !position.is_first() && partial.target.is_some() == is_write => {
                partial
            }
            _ => return Err(Invalid::OpcodeOrder.into()),
        };
        let len = check_length(position, packet.payload.len(), received, target, mtu)?;
        let uses_receive = !is_write || immediate.is_some();
        if uses_receive {
            self.hold_receive(cx.shared)?;
        }
        let placed = match target {
            Some(target) => write(cx, memory, target, received, packet.payload),
            None => self.fill(cx.shared, memory, received, packet.payload),
        };
        let placed = placed.and_then(|()| invalidated.map_or(Ok(()), |key| cx.invalidate(key)));
        if let Err(failure) = placed {
            if uses_receive {
                self.fail_held(cx.shared, cx.qpn, failure.status());
            }
            return Err(failure.into());
        }
        self.partial = (!position.is_last()).then_some(Partial { target, received: len });
        if uses_receive && position.is_last() {
            let kind =
                if is_write { CompletionKind::ReceiveWrite } else { CompletionKind::Receive };
            let solicited = packet.header.bth.solicited;
            self.complete_held(
                cx.shared,
                Completion {
                    qpn: cx.qpn,
                    kind,
                    len,
                    immediate,
                    solicited,
                    invalidated,
                    ..Completion::default()
                },
            );
        }
        Ok(())
    }

    /// The same for a plain SEND. It returns false for one that [`accept`](Self::accept) must decide on.
    #[inline(always)]
    pub(super) fn accept_plain_send(
        &mut self,
        cx: &mut Context<'_>,
        &PlainSend { bth, position, payload, .. }: &PlainSend<'_>,
        mtu: Mtu,
        memory: &mut impl Memory,
    ) -> bool {
        let received = match (self.partial, position.is_first()) {
            (None, true) => 0,
            (Some(Partial { target: None, received }), false) => received,
            _ => return false,
        };
        let Ok(len) = check_length(position, payload.len(), received, None, mtu) else {
            return false;
        };
        let (qpn, kind, solicited) = (cx.qpn, CompletionKind::Receive, bth.solicited);
        let completion = Completion { qpn, kind, len, solicited, ..Completion::default() };
        if position == Position::Only && self.held.is_none() {
            let Some(id) = self.fill_next(cx.shared, memory, payload) else { return false };
            cx.shared.complete(self.cq, Completion { id, ..completion });
            return true;
        }
        if self.hold_receive(cx.shared).is_err()
            || self.fill(cx.shared, memory, received, payload.into()).is_err()
        {
            return false;
        }
        self.partial = (!position.is_last()).then_some(Partial { target: None, received: len });
        if position.is_last() {
            self.complete_held(cx.shared, completion);
        }
        true
    }

    /// Places full packets from the middle of the message in progress, up to the first that
    /// [`accept`](Self::accept) would refuse. Returns how many.
    #[inline]
    pub(super) fn accept_run(
        &mut self,
        cx: &Context<'_>,
        (is_write, payloads): (bool, impl Payloads),
        mtu: Mtu,
        memory: &mut impl Memory,
    ) -> u32 {
        let Some(Partial { target, received }) = &mut self.partial else { return 0 };
        let taken = match (*target, self.held, is_write) {
            (Some(target), _, true) => cx
                .resolve(target, *received, target.len - *received, Access::REMOTE_WRITE)
                .map_or(0, |rest| {
                    scatter_run(memory, (&[rest], 0..rest.len - 1), mtu.bytes(), payloads)
                }),
            (None, Some(Work { len, flaw: None, .. }), false)
                if cx.shared.regions.are_usable(&self.held_spans) =>
            {
                let room = *received..len.min(limits::MESSAGE);
                scatter_run(memory, (&self.held_spans, room), mtu.bytes(), payloads)
            }
            _ => 0,
        };
        *received += taken * mtu.bytes();
        taken
    }

    /// The same for whole WRITEs, each of one packet.
    #[inline]
    pub(super) fn accept_train<'a>(
        &self,
        cx: &Context<'_>,
        writes: impl Iterator<Item = (Reth, &'a [u8])>,
        mtu: Mtu,
        memory: &mut impl Memory,
    ) -> u32 {
        let placed = writes.take_while(|&(target, payload)| {
            self.is_between_messages()
                && check_length(Position::Only, payload.len(), 0, Some(target), mtu).is_ok()
                && write(cx, memory, target, 0, payload.into()).is_ok()
        });
        placed.count() as u32
    }

    /// Fills one receive with `prefix` and `payload`, and completes it as `completion` describes.
    pub(super) fn accept_whole(
        &mut self,
        shared: &mut Resources,
        memory: &mut impl Memory,
        (prefix, payload): (&[u8], Chunks<'_>),
        completion: Completion,
    ) -> Result<(), Refusal> {
        self.hold_receive(shared)?;
        // The payload goes first, so that a receive that is too small stays untouched.
        let placed = self
            .fill(shared, memory, prefix.len() as u32, payload)
            .and_then(|()| self.fill(shared, memory, 0, prefix.into()));
        match placed {
            Ok(()) => self.complete_held(shared, completion),
            Err(failure) => self.fail_held(shared, completion.qpn, failure.status()),
        }
        Ok(placed?)
    }

    /// The start of the next receive.
    #[inline]
    pub(super) fn next_buffer(&self, shared: &Resources) -> Option<Span> {
        let queue = match &self.queue {
            Queue::Own(queue) => queue,
            Queue::Shared(srq) => &shared.shared_queues[srq.0],
        };
        queue.spans(queue.get(0)?).first().copied()
    }

    /// Fills the next receive and lets go of it, if that is sound, large enough and no cause for an
    /// event. Returns its ID.
    #[inline(always)]
    fn fill_next(
        &mut self,
        shared: &mut Resources,
        memory: &mut impl Memory,
        bytes: &[u8],
    ) -> Option<u64> {
        let queue = self.queue.among(&mut shared.shared_queues);
        let receive @ &Work { id, flaw: None, .. } = queue.get(0)? else { return None };
        let spans @ [span] = queue.spans(receive) else { return None };
        let is_fit = bytes.len() <= span.len as usize
            && queue.len() > queue.low_water as usize
            && shared.regions.are_usable(spans);
        if !is_fit || memory.write(span.host_address, bytes).is_err() {
            return None;
        }
        shared.regions.unpin(spans);
        shared.outstanding -= 1;
        queue.take();
        Some(id)
    }

    #[inline(always)]
    fn hold_receive(&mut self, shared: &mut Resources) -> Result<(), Refusal> {
        if self.held.is_none() {
            let queue = self.queue.among(&mut shared.shared_queues);
            let receive = queue.take().ok_or(Refusal::NotReady)?;
            match queue.spans(&receive) {
                &[only] => self.held_spans.push(only),
                spans => self.held_spans.extend_from_slice(spans),
            }
            self.held = Some(receive);
            if queue.has_just_run_low()
                && let Queue::Shared(srq) = self.queue
            {
                shared.raise(Event::LowOnReceives(srq));
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn fill(
        &self,
        shared: &Resources,
        memory: &mut impl Memory,
        offset: u32,
        bytes: Chunks<'_>,
    ) -> Result<(), Failure> {
        match self.held {
            Some(Work { flaw: Some(flaw), .. }) => Err(flaw),
            Some(Work { len, .. }) if offset as usize + bytes.len() > len as usize => {
                Err(Failure::ReceiveTooSmall(len))
            }
            _ if !shared.regions.are_usable(&self.held_spans) => Err(Failure::LocalBufferGone),
            _ => Ok(scatter(memory, &self.held_spans, offset, bytes)?),
        }
    }

    /// Lets go of the held receive, if there is one, and returns its ID.
    #[inline(always)]
    fn release_held(&mut self, shared: &mut Resources) -> Option<u64> {
        let receive = self.held.take()?;
        shared.regions.unpin(&self.held_spans);
        shared.outstanding -= 1;
        self.held_spans.clear();
        Some(receive.id)
    }

    #[inline(always)]
    fn complete_held(&mut self, shared: &mut Resources, completion: Completion) {
        if let Some(id) = self.release_held(shared) {
            shared.complete(self.cq, Completion { id, ..completion });
        }
    }

    fn fail_held(&mut self, shared: &mut Resources, qpn: Qpn, status: Status) {
        let kind = CompletionKind::Receive;
        self.complete_held(shared, Completion { qpn, kind, status, ..Completion::default() });
    }

    /// Fails every receive that is this queue pair's. A shared queue keeps its own.
    pub(super) fn flush(&mut self, shared: &mut Resources, qpn: Qpn) {
        self.abandon();
        self.fail_held(shared, qpn, Status::Flushed);
        while matches!(self.queue, Queue::Own(_)) && self.hold_receive(shared).is_ok() {
            self.fail_held(shared, qpn, Status::Flushed);
        }
    }

    pub(super) fn clear(&mut self, shared: &mut Resources) {
        self.abandon();
        self.release_held(shared);
        if let Queue::Own(queue) = &mut self.queue {
            shared.outstanding -= queue.clear(&mut shared.regions);
        }
    }
}

/// Checks a packet's size against the path MTU and its message, and returns the bytes so far.
#[inline]
fn check_length(
    position: Position,
    bytes: usize,
    received: u32,
    target: Option<Reth>,
    mtu: Mtu,
) -> Result<u32, Failure> {
    let bytes = bytes as u32;
    if bytes > mtu.bytes() || (bytes < mtu.bytes() && !position.is_last()) {
        return Err(Failure::MtuMismatch { bytes, mtu });
    }
    let so_far = received + bytes;
    let adds_up = match target {
        Some(target) if position.is_last() => so_far == target.len,
        Some(target) => so_far < target.len && target.len <= limits::MESSAGE,
        None => so_far <= limits::MESSAGE,
    };
    if adds_up { Ok(so_far) } else { Err(Invalid::Length.into()) }
}

/// Checks all that remains of a WRITE, so that a bad one touches nothing, and places one packet.
#[inline(always)]
fn write(
    cx: &Context<'_>,
    memory: &mut impl Memory,
    target: Reth,
    offset: u32,
    bytes: Chunks<'_>,
) -> Result<(), Failure> {
    let rest = cx.resolve(target, offset, target.len - offset, Access::REMOTE_WRITE)?;
    Ok(scatter(memory, &[rest], 0, bytes)?)
}
