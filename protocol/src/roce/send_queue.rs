//! Posted requests: their sequence numbers, their packets and their completions.

use std::ops::Range;

use super::port::Flow;
use super::resources::{Context, Resources};
use super::work_queue::{Work, WorkQueue};
use super::{
    Completion, CompletionKind, CqId, Data, Error, Failure, Flags, QpSpec, Remote, SendRequest,
    Status, Transmit, Verb, limits,
};
use crate::memory::{
    Access, Atomic, Fault, Memory, Payloads, Regions, Source, Span, scatter, scatter_run,
};
use crate::wire::Chunks;
use crate::wire::roce::{Deth, Mtu, Operation, Position, Qpn, Reth, Service};

#[derive(Clone, Copy, Debug)]
pub(super) struct Detail {
    pub(super) verb: Verb,
    pub(super) flags: Flags,
    /// Whether it is a SEND or a WRITE with no fence and no flaw.
    pub(super) is_plain: bool,
    /// It owns the sequence numbers `first..end`.
    pub(super) first: u64,
    pub(super) end: u64,
    /// The payload of all requests before it.
    bytes_before: u64,
}

pub(super) type Request = Work<Detail>;

/// A failure, and the index in the send queue of the request that is to blame.
#[derive(Clone, Copy, Debug)]
pub(super) struct Abort {
    pub(super) index: usize,
    pub(super) failure: Failure,
}

impl Abort {
    pub(super) fn at(index: usize, failure: impl Into<Failure>) -> Self {
        let failure = failure.into();
        Self { index, failure }
    }
}

#[derive(Debug)]
pub(super) struct SendQueue {
    queue: WorkQueue<Detail>,
    inline: Box<[u8]>,
    max_inline: u32,
    service: Service,
    cq: CqId,
    mtu: Mtu,
    next_sequence: u64,
    posted_bytes: u64,
}

impl SendQueue {
    pub(super) fn new(spec: &QpSpec) -> Result<Self, Error> {
        Error::check_limit("inline bytes", spec.max_inline, limits::INLINE)?;
        Ok(Self {
            queue: WorkQueue::new(spec.domain, spec.sends)?,
            inline: vec![0; (spec.sends.depth * spec.max_inline) as usize].into(),
            max_inline: spec.max_inline,
            service: spec.service,
            cq: spec.send_cq,
            mtu: Mtu::MIN,
            next_sequence: 0,
            posted_bytes: 0,
        })
    }

    pub(super) fn start(&mut self, sequence: u64, mtu: Mtu) {
        (self.next_sequence, self.mtu) = (sequence, mtu);
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.queue.len()
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<&Request> {
        self.queue.get(index)
    }

    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = &Request> {
        self.iter_from(0)
    }

    #[inline(always)]
    pub(super) fn iter_from(&self, index: usize) -> impl Iterator<Item = &Request> {
        self.queue.iter_from(index)
    }

    #[inline(always)]
    pub(super) fn post(
        &mut self,
        shared: &mut Resources,
        request: &SendRequest<'_>,
    ) -> Result<(), Error> {
        let SendRequest { id, verb, data, flags } = *request;
        match (self.service, verb) {
            (Service::Ud, Verb::SendTo { .. })
            | (Service::Rc | Service::Uc, Verb::Send { .. } | Verb::Write { .. })
            | (Service::Rc | Service::Uc, Verb::Bind(_) | Verb::Invalidate(_))
            | (Service::Rc, Verb::Read(_) | Verb::Atomic(..))
            | (Service::Rc, Verb::SendInvalidate(_) | Verb::AtomicWrite(_)) => {}
            (Service::Ud, Verb::Send { .. }) => {
                return Err(Error::Argument("a UD send needs a destination"));
            }
            _ => return Err(Error::Unsupported(self.service)),
        }
        let (first, bytes_before) = (self.next_sequence, self.posted_bytes);
        let detail = Detail { verb, flags, is_plain: false, first, end: first, bytes_before };
        let regions = &mut shared.regions;
        let work = match data {
            Data::Segments(segments) => {
                let needs = if verb.returns_data() { Access::LOCAL_WRITE } else { Access::empty() };
                self.queue.push(regions, id, segments, needs, detail)?
            }
            Data::Inline(_) if verb.returns_data() => {
                return Err(Error::Argument(
                    "a READ or atomic needs registered memory, not inline bytes",
                ));
            }
            Data::Inline(bytes) => {
                Error::check_limit("inline bytes", bytes.len(), self.max_inline)?;
                let work = self.queue.push(regions, id, &[], Access::empty(), detail)?;
                self.inline[(work.slot * self.max_inline) as usize..][..bytes.len()]
                    .copy_from_slice(bytes);
                work.len = bytes.len() as u32;
                work
            }
        };
        let length_fits = match verb {
            Verb::SendTo { .. } => work.len <= self.mtu.bytes(),
            Verb::Atomic(..) | Verb::AtomicWrite(_) => work.len == 8,
            Verb::Bind(_) | Verb::Invalidate(_) => work.len == 0,
            _ => work.len <= limits::MESSAGE,
        };
        if !length_fits {
            work.flaw = Some(Failure::RequestLength);
        }
        work.detail.is_plain = work.flaw.is_none()
            && !(flags.contains(Flags::FENCE) || verb.fetches() || verb.is_local());
        if !verb.is_local() {
            self.next_sequence += u64::from(self.mtu.packets(work.len));
        }
        self.posted_bytes += u64::from(work.len);
        work.detail.end = self.next_sequence;
        shared.outstanding += 1;
        shared.outstanding_requests += 1;
        Ok(())
    }

    /// The index of the first request that has packets from `sequence` on, or is still to run locally.
    pub(super) fn index_of(&self, sequence: u64) -> usize {
        let is_past =
            |Work { detail, .. }: &Request| detail.end <= sequence && detail.first < sequence;
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if self.get(middle).is_some_and(is_past) {
                (middle + 1, high)
            } else {
                (low, middle)
            };
        }
        low
    }

    pub(super) fn next_sequence(&self) -> u64 {
        self.next_sequence
    }

    /// Runs the binds and invalidations that no earlier request holds up.
    #[inline]
    pub(super) fn run_local(&mut self, cx: &mut Context<'_>) -> Result<(), Abort> {
        while let Some(request) = self.get(0).filter(|oldest| oldest.detail.verb.is_local()) {
            let regions = &mut cx.shared.regions;
            let outcome = match (request.flaw, request.detail.verb) {
                (Some(flaw), _) => return Err(Abort::at(0, flaw)),
                (_, Verb::Bind(binding)) => regions.bind(cx.domain, cx.qpn, &binding),
                (_, Verb::Invalidate(key)) => regions.invalidate(cx.domain, key, None),
                _ => Ok(()),
            };
            outcome.map_err(|denied| Abort::at(0, Failure::Window(denied)))?;
            self.complete(cx.shared, cx.qpn, Status::Success);
        }
        Ok(())
    }

    /// Where the payload of `packets` packets from `sequence` on starts in a request, and its length.
    #[inline]
    pub(super) fn extent(&self, request: &Request, sequence: u64, packets: u32) -> (u32, u32) {
        let offset = (sequence - request.detail.first) as u32 * self.mtu.bytes();
        (offset, (request.len - offset).min(packets * self.mtu.bytes()))
    }

    /// The posted payload beyond the first `done` bytes of `request`.
    #[inline]
    pub(super) fn backlog(&self, request: &Request, done: u32) -> u64 {
        self.posted_bytes - request.detail.bytes_before - u64::from(done)
    }

    /// Builds the packet of `request` with this sequence number. For a READ it asks for `packets`.
    #[inline(always)]
    pub(super) fn packet(
        &self,
        cx: &Context<'_>,
        flow: &Flow,
        request: &Request,
        sequence: u64,
        packets: u32,
    ) -> Result<Transmit<'_>, Fault> {
        let (inline, spans) = self.sources(request);
        if !cx.shared.regions.are_usable(spans) {
            return Err(Fault);
        }
        let Detail { verb, flags, first, end, .. } = request.detail;
        let (offset, len) = self.extent(request, sequence, packets);
        let position = Position::new(sequence == first, sequence + 1 == end);
        let at_end = |immediate: Option<u32>| immediate.filter(|_| position.is_last());
        let reth = |Remote { address, key }, len| Reth {
            address: address.wrapping_add(offset.into()),
            key,
            len,
        };
        let operation = match verb {
            Verb::Send { immediate } => {
                Operation::Send { position, immediate: at_end(immediate), invalidate: None }
            }
            Verb::SendTo { to, immediate } => {
                let q_key = if to.q_key >> 31 == 1 { cx.q_key } else { to.q_key };
                Operation::Datagram { deth: Deth { q_key, source_qp: cx.qpn }, immediate }
            }
            Verb::Write { to, immediate } => Operation::Write {
                position,
                target: position.is_first().then(|| reth(to, request.len)),
                immediate: at_end(immediate),
            },
            Verb::Read(from) => Operation::ReadRequest(reth(from, len)),
            Verb::Atomic(Remote { address, key }, atomic) => {
                Operation::Atomic { address, key, atomic }
            }
            Verb::SendInvalidate(key) => {
                let invalidate = position.is_last().then_some(key);
                Operation::Send { position, immediate: None, invalidate }
            }
            Verb::AtomicWrite(to) => Operation::AtomicWrite(reth(to, len)),
            // Both senders leave these to `run_local`.
            Verb::Bind(_) | Verb::Invalidate(_) => return Err(Fault),
        };
        let payload = Source::new(inline, spans, offset, if verb.returns_data() { 0 } else { len });
        let mut packet = flow.packet(sequence, operation, payload);
        let uses_receive = !verb.fetches() && !matches!(verb, Verb::Write { immediate: None, .. });
        packet.header.bth.solicited =
            flags.contains(Flags::SOLICITED) && position.is_last() && uses_receive;
        Ok(packet)
    }

    /// The target and the payload of a request that is a plain WRITE, and whose memory is still there.
    #[inline(always)]
    pub(super) fn as_write(
        &self,
        cx: &Context<'_>,
        request: &Request,
    ) -> Option<(Remote, Source<'_>)> {
        let Verb::Write { to, immediate: None } = request.detail.verb else { return None };
        Some((to, self.source(cx, request, request.len)?))
    }

    /// The first `len` bytes of a request's payload, if its memory is still there.
    #[inline(always)]
    pub(super) fn source(
        &self,
        cx: &Context<'_>,
        request: &Request,
        len: u32,
    ) -> Option<Source<'_>> {
        let (inline, spans) = self.sources(request);
        cx.shared.regions.are_usable(spans).then_some(Source::new(inline, spans, 0, len))
    }

    #[inline(always)]
    fn sources(&self, request: &Request) -> (&[u8], &[Span]) {
        match self.queue.spans(request) {
            [] => (&self.inline[(request.slot * self.max_inline) as usize..], &[]),
            spans => (&[], spans),
        }
    }

    /// Stores what came back for a READ or an atomic.
    #[inline]
    pub(super) fn store(
        &self,
        regions: &Regions,
        memory: &mut impl Memory,
        request: &Request,
        offset: u32,
        bytes: Chunks<'_>,
    ) -> Result<(), Fault> {
        let spans = self.queue.spans(request);
        if !regions.are_usable(spans) {
            return Err(Fault);
        }
        scatter(memory, spans, offset, bytes)
    }

    /// The same for the full packets with these `sequences`. Returns how many it has stored.
    #[inline]
    pub(super) fn store_run(
        &self,
        regions: &Regions,
        memory: &mut impl Memory,
        request: &Request,
        sequences: Range<u64>,
        payloads: impl Payloads,
    ) -> u32 {
        let spans = self.queue.spans(request);
        if !regions.are_usable(spans) {
            return 0;
        }
        let [start, end] = [sequences.start, sequences.end].map(|at| self.extent(request, at, 0).0);
        scatter_run(memory, (spans, start..end), self.mtu.bytes(), payloads)
    }

    /// Finishes the oldest request. A failure completes even if it was not signalled.
    #[inline(always)]
    pub(super) fn complete(&mut self, shared: &mut Resources, qpn: Qpn, status: Status) {
        let Some(Work { id, len, detail, .. }) = self.queue.pop(&mut shared.regions) else {
            return;
        };
        shared.outstanding -= 1;
        shared.outstanding_requests -= 1;
        if status != Status::Success || detail.flags.contains(Flags::SIGNALLED) {
            let kind = match detail.verb {
                Verb::Send { .. } | Verb::SendTo { .. } | Verb::SendInvalidate(_) => {
                    CompletionKind::Send
                }
                Verb::AtomicWrite(_) => CompletionKind::AtomicWrite,
                Verb::Bind(_) => CompletionKind::Bind,
                Verb::Invalidate(_) => CompletionKind::Invalidate,
                Verb::Write { .. } => CompletionKind::Write,
                Verb::Read(_) => CompletionKind::Read,
                Verb::Atomic(_, Atomic::FetchAdd(_)) => CompletionKind::FetchAdd,
                Verb::Atomic(_, Atomic::CompareSwap { .. }) => CompletionKind::CompareSwap,
            };
            shared.complete(
                self.cq,
                Completion { id, qpn, kind, status, len, ..Completion::default() },
            );
        }
    }

    /// Finishes the requests whose packets all lie before `end`. Returns how many.
    #[inline]
    pub(super) fn complete_before(&mut self, shared: &mut Resources, qpn: Qpn, end: u64) -> usize {
        let before = self.len();
        loop {
            let is_silent = |Work { detail, .. }: &Request| {
                detail.end <= end && detail.is_plain && !detail.flags.contains(Flags::SIGNALLED)
            };
            let silent = self.queue.pop_while(&mut shared.regions, is_silent);
            shared.outstanding -= silent;
            shared.outstanding_requests -= silent;
            match self.get(0) {
                Some(Work { detail, .. }) if detail.end <= end && !detail.verb.is_local() => {
                    self.complete(shared, qpn, Status::Success)
                }
                _ => return before - self.len(),
            }
        }
    }

    /// Fails every request, in order: the culprit with its own status, and the rest as flushed.
    pub(super) fn flush(&mut self, shared: &mut Resources, qpn: Qpn, culprit: Option<Abort>) {
        for index in 0..self.len() {
            let blamed = culprit.filter(|abort| abort.index == index);
            self.complete(
                shared,
                qpn,
                blamed.map_or(Status::Flushed, |abort| abort.failure.status()),
            );
        }
    }

    pub(super) fn clear(&mut self, shared: &mut Resources) {
        let cleared = self.queue.clear(&mut shared.regions);
        shared.outstanding -= cleared;
        shared.outstanding_requests -= cleared;
    }
}
