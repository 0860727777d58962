//! Sends the responses to READs and atomics.
//!
//! Toward a standard peer they leave as fast as the link takes them, and the peer asks again for
//! what it misses. With the extension they are a reliable stream of their own, with a window.

use super::{Answer, Fetch, Responder};
use crate::Instant;
use crate::congestion::{Feedback, Permit};
use crate::delivery::{Ledger, Timing};
use crate::memory::{Access, Source};
use crate::multipath::PathId;
use crate::roce::port::{Flow, Step};
use crate::roce::resources::Context;
use crate::roce::{Failure, Outlet, Transmit};
use crate::wire::extension::Report;
use crate::wire::roce::{Aeth, Mtu, Operation, Position, Syndrome};

/// A responder has no retry count, and a requester ignores a response that it has not asked for.
/// So after this many probes without progress, it waits for the requester to ask again.
const MAX_FRUITLESS_PROBES: u8 = 32;

#[derive(Debug)]
pub(in crate::roce) struct Outflow {
    pub(in crate::roce) ledger: Ledger,
    /// How far beyond the oldest unreported packet it may send.
    span: u64,
    /// The bytes that have been asked for, and not sent yet.
    pub(super) backlog: u64,
    paced_until: Option<Instant>,
    /// Packets sent since the last one that asked for a report.
    unanswered_run: u32,
    pub(super) fruitless_probes: u8,
}

impl Outflow {
    fn may_send(&mut self, now: Instant, sequence: u64, allowance: u32) -> bool {
        let (ledger, must_ask) = (&mut self.ledger, self.unanswered_run > 0);
        let has_span = ledger.oldest() == ledger.fresh() || sequence - ledger.oldest() < self.span;
        has_span
            && ledger.has_room(sequence)
            && (allowance > 0 || must_ask)
            && match ledger.permit(now) {
                Permit::Now => true,
                Permit::At(time) => {
                    // Nothing else would stop it asking for credit from a peer that gives none.
                    self.paced_until = Some(time).filter(|_| !ledger.is_ignored());
                    false
                }
                Permit::OnFeedback => must_ask,
            }
    }

    /// A report costs as much as a small READ, so a stream of those asks for few. Unless others
    /// wait for the same link or receive buffer, a probe then finds the rare lost last one.
    fn stamp(
        &mut self,
        now: Instant,
        packet: &mut Transmit<'_>,
        sequence: u64,
        is_urgent: bool,
    ) -> u32 {
        let (ledger, bytes) = (&mut self.ledger, packet.payload.len() as u32);
        let stamp = if sequence < ledger.fresh() {
            ledger.on_resend(now, sequence, self.backlog)
        } else {
            self.backlog = self.backlog.saturating_sub(bytes.into());
            ledger.skip_to(sequence);
            ledger.on_send(now, 1, bytes, self.backlog)
        };
        let asks = is_urgent
            || stamp.resent > 0
            || self.unanswered_run + 1
                >= ledger.ack_interval_before(self.backlog, self.unanswered_run)
            || (self.backlog > 0 && (!ledger.has_room(sequence + 1) || ledger.will_stall(now)));
        self.unanswered_run = if asks { 0 } else { self.unanswered_run + 1 };
        (packet.path, packet.header.bth.ack_request) = (stamp.path, asks);
        stamp.resent
    }

    /// See [`Ledger::run`].
    #[inline]
    pub(super) fn run(&self) -> Option<(u32, PathId)> {
        self.ledger.run(self.span, self.unanswered_run, self.backlog)
    }

    #[inline]
    pub(super) fn on_run(&mut self, now: Instant, packets: u32, mtu: u32) {
        self.backlog = self.backlog.saturating_sub((packets * mtu).into());
        self.ledger.on_run(now, (packets, mtu), self.backlog);
        self.unanswered_run += packets;
    }

    /// The requester has all before `end`.
    pub(super) fn retire(&mut self, now: Instant, end: u64) {
        self.ledger.on_ack(now, end.min(self.ledger.fresh()), Timing::Implied, Feedback::default());
    }

    #[inline]
    pub(in crate::roce) fn poll_timeout(&self) -> Option<Instant> {
        Instant::earliest(self.paced_until, self.next_probe())
    }

    #[inline]
    fn next_probe(&self) -> Option<Instant> {
        self.ledger.poll_timeout().filter(|_| self.fruitless_probes < MAX_FRUITLESS_PROBES)
    }

    pub(in crate::roce) fn handle_timeout(&mut self, now: Instant) {
        self.paced_until.take_if(|end| *end <= now);
        if self.next_probe().is_some_and(|due| due <= now) {
            self.fruitless_probes += 1;
            self.ledger.probe();
        }
    }
}

impl Responder {
    /// Whether it is time for [`open_outflow`](Self::open_outflow). Many queue pairs never see a READ.
    #[inline]
    pub(in crate::roce) fn needs_outflow(&self) -> bool {
        self.outflow.is_none()
            && self
                .reported
                .is_some_and(|end| self.fetches.back().is_some_and(|last| last.end > end))
    }

    /// The extension holds from the first response that the requester's first report lacked. So any
    /// that have left since, with nobody to look after them, leave again.
    pub(in crate::roce) fn open_outflow(&mut self, ledger: Ledger, span: u32, mtu: Mtu) {
        let (start, mut backlog) = (self.reported.unwrap_or_default(), 0);
        self.answering = self.fetches.partition_point(|fetch| fetch.end <= start);
        for fetch in self.fetches.range_mut(self.answering..) {
            (fetch.from, fetch.next, fetch.until) =
                (fetch.first, fetch.first.max(start), fetch.end);
            backlog +=
                u64::from(fetch.target.len) - (fetch.next - fetch.first) * u64::from(mtu.bytes());
        }
        // Its first packet asks for a report, which shows the requester that it will be asked.
        let unanswered_run = ledger.ack_interval_before(u64::MAX, 0);
        self.outflow = Some(Box::new(Outflow {
            ledger,
            span: span.into(),
            backlog,
            paced_until: None,
            unanswered_run,
            fruitless_probes: 0,
        }));
    }

    #[inline]
    pub(in crate::roce) fn handle_report(&mut self, now: Instant, report: &Report<'_>) {
        let end = report.expected.widen(self.expected);
        if end > self.expected {
            return;
        }
        self.reported = self.reported.max(Some(end));
        if let Some(outflow) = &mut self.outflow {
            let early = report.early().map(|ahead| end + ahead);
            if outflow.ledger.on_report(now, end, early, report) {
                outflow.fruitless_probes = 0;
            }
            outflow.retire(now, end);
        }
    }

    /// Sends one packet of a response. `allowance` is as for a request.
    #[inline]
    pub(in crate::roce) fn poll_response(
        &mut self,
        cx: &mut Context<'_>,
        flow: &Flow,
        allowance: u32,
        outlet: &mut impl Outlet,
    ) -> Result<Step, Failure> {
        let hole = self.outflow.as_ref().and_then(|outflow| outflow.ledger.next_hole());
        let index = hole
            .map_or(self.answering, |hole| self.fetches.partition_point(|fetch| fetch.end <= hole));
        let is_last_fetch = index + 1 == self.fetches.len();
        let Some(fetch) = self.fetches.get_mut(index) else { return Ok(Step::Idle) };
        let (now, sequence) = (cx.now, hole.unwrap_or(fetch.next));
        if self.outflow.as_mut().is_some_and(|outflow| !outflow.may_send(now, sequence, allowance))
        {
            return Ok(Step::Idle);
        }
        if !outlet.has_room(flow.peer.route) {
            return Ok(Step::Blocked);
        }
        // The first packet is longer than the second, and a shorter one ends a burst.
        if let Some(outflow) = self.outflow.as_mut().filter(|_| sequence == fetch.from + 2) {
            outflow.ledger.on_cut(fetch.until.saturating_sub(sequence));
        }
        let is_tail = is_last_fetch && sequence + 1 == fetch.end;
        let (ends_stream, mut resent) =
            (is_tail && (sequence > fetch.first || allowance != u32::MAX), 0);
        let mut send = |mut packet: Transmit<'_>| {
            if let Some(outflow) = &mut self.outflow {
                let is_urgent = ends_stream || packet.cost() >= allowance;
                resent = outflow.stamp(now, &mut packet, sequence, is_urgent);
            }
            Ok(Step::send(outlet, &packet)?)
        };
        let step = match respond(cx, flow, fetch, sequence, &mut send) {
            Ok(step) if hole.is_some() => step,
            Ok(step) => {
                fetch.next += 1;
                fetch.answered |= fetch.next == fetch.end;
                step
            }
            // The region may have been freed in good faith, and this be a stale repeat. So refuse
            // the repeat alone: a requester that has moved on ignores the NAK.
            Err(failure) if fetch.answered => {
                let aeth = Aeth { syndrome: Syndrome::Nak(failure.nak()), msn: fetch.msn };
                if let Some(outflow) = self
                    .outflow
                    .as_mut()
                    .filter(|outflow| outflow.ledger.next_hole() == Some(sequence))
                {
                    outflow.ledger.on_resend(now, sequence, 0);
                }
                fetch.next = fetch.until;
                flow.send_bare(sequence, Operation::Acknowledge(aeth), outlet)
            }
            Err(failure) => {
                // The NAK takes the place of the packet that cannot be read.
                self.expected = sequence;
                self.stop_responding();
                return Err(self.fail(cx, failure));
            }
        };
        cx.shared.counters.retransmits += u64::from(resent);
        self.skip_answered();
        Ok(step)
    }
}

/// Memory is checked again for every packet, since its region may have gone in between.
#[inline]
fn respond(
    cx: &Context<'_>,
    flow: &Flow,
    fetch: &Fetch,
    sequence: u64,
    send: impl FnOnce(Transmit<'_>) -> Result<Step, Failure>,
) -> Result<Step, Failure> {
    let aeth = Aeth { syndrome: Syndrome::ACK, msn: fetch.msn };
    let bare = match fetch.answer {
        Answer::Data => None,
        Answer::Original(original) => Some(Operation::AtomicAcknowledge { aeth, original }),
        Answer::Nothing => {
            Some(Operation::ReadResponse { position: Position::Only, aeth: Some(aeth) })
        }
    };
    if let Some(operation) = bare {
        return send(flow.packet(sequence, operation, Source::default()));
    }
    let offset = (sequence - fetch.first) as u32 * flow.mtu.bytes();
    let len = (fetch.target.len - offset).min(flow.mtu.bytes());
    let spans = [cx.resolve(fetch.target, offset, len, Access::REMOTE_READ)?];
    let position = Position::new(sequence == fetch.from, sequence + 1 == fetch.until);
    let aeth = (position != Position::Middle).then_some(aeth);
    send(flow.packet(
        sequence,
        Operation::ReadResponse { position, aeth },
        Source::new(&[], &spans, 0, len),
    ))
}
