//! The RC requester: sends requests within the window, and sends them again. That is from the
//! first loss on toward a standard peer, and only the lost ones with the extension.

mod answers;
mod run;
mod shortcut;
mod train;

use std::collections::VecDeque;
use std::time::Duration;

use super::intake::Intake;
use super::port::{Flow, Step};
use super::resources::Context;
use super::send_queue::{Abort, Request, SendQueue};
use super::{Failure, Flags, Outlet, SendSettings, Verb};
use crate::Instant;
use crate::congestion::{Control, Loss, Permit};
use crate::delivery::{Ledger, Retries, RetryTimer};
use crate::wire::roce::RnrDelay;

/// How long a fatal NAK waits for the responses that it has overtaken.
const LAST_RESPONSES: Duration = Duration::from_millis(50);
/// The fewest packets in a piece of a long READ, unless the link cannot take that many.
const MIN_READ_PIECE: u32 = 64;

#[derive(Debug)]
pub(super) struct Requester {
    pub(super) ledger: Ledger,
    /// Where responses wait, once the peer may send them in any order.
    pub(super) intake: Option<Box<Intake>>,
    is_asked_for_reports: bool,
    /// How far beyond the oldest unfinished packet it may send.
    pub(super) span: u64,
    /// The peer has executed all before this, whether or not the responses have come.
    executed: u64,
    /// The packet that last found no receive.
    refused: u64,
    /// The peer has refused this packet for good, but responses to earlier ones may still come.
    doom: Option<(u64, Failure)>,
    timer: RetryTimer,
    retries: Retries,
    rnr_retries: Retries,
    /// The index in the send queue of the request that owns `ledger.next()`.
    cursor: usize,
    /// Where each unfinished READ request or atomic ends.
    fetches: VecDeque<u64>,
    max_fetches: usize,
    /// Packets sent since the last one that will draw an answer.
    unanswered_run: u32,
    /// We have gone back or been refused, and not advanced since. Further signs of that same loss are ignored.
    recovering: bool,
    /// Sequence numbers below this may have been sent twice.
    resent_below: u64,
    /// The end of an RNR wait.
    paused_until: Option<Instant>,
    paced_until: Option<Instant>,
    heard: bool,
    /// Whether the peer's latest report lacks a packet that has been acknowledged. Credit then helps nothing.
    is_peer_behind: bool,
    /// Requests that have not started must wait.
    draining: bool,
}

impl Requester {
    pub(super) fn new(settings: &SendSettings, ledger: Ledger) -> Self {
        Self {
            executed: ledger.oldest(),
            ledger,
            intake: None,
            is_asked_for_reports: false,
            span: u64::MAX,
            refused: 0,
            doom: None,
            timer: RetryTimer::new(settings.timeout),
            retries: Retries::new(Some(settings.retries)),
            rnr_retries: Retries::new(settings.rnr_retries),
            cursor: 0,
            fetches: VecDeque::with_capacity(settings.max_reads.into()),
            max_fetches: settings.max_reads.into(),
            unanswered_run: 0,
            recovering: false,
            resent_below: 0,
            paused_until: None,
            paced_until: None,
            heard: false,
            is_peer_behind: false,
            draining: false,
        }
    }

    /// The ledger has just turned to selective repeat.
    pub(super) fn on_extension(&mut self, queue: &SendQueue) {
        self.cursor = queue.index_of(self.ledger.next());
        self.recovering = self.paused_until.is_some();
    }

    /// The packets in flight that a timer will write off, should the peer have gone.
    #[inline]
    pub(super) fn timed_flight(&self) -> u32 {
        self.timer.deadline().map_or(0, |_| self.ledger.flight().packets)
    }

    /// Takes new limits. Nothing may be in flight.
    pub(super) fn adjust(&mut self, settings: &SendSettings) {
        self.timer = RetryTimer::new(settings.timeout);
        self.retries = Retries::new(Some(settings.retries));
        self.rnr_retries = Retries::new(settings.rnr_retries);
        self.max_fetches = settings.max_reads.into();
        self.fetches.reserve(self.max_fetches);
    }

    #[inline]
    pub(super) fn has_unsent(&self, queue: &SendQueue) -> bool {
        self.cursor < queue.len() || self.ledger.has_resend()
    }

    pub(super) fn set_draining(&mut self, draining: bool, queue: &SendQueue) {
        self.draining = draining;
        // The packet that was to ask for an ACK of those in flight will now not leave.
        if self.unanswered_run > 0 && queue.get(self.cursor).is_some_and(|next| self.is_held(next))
        {
            if self.ledger.is_selective() {
                return self.ledger.probe();
            }
            self.ledger.rewind();
            self.go_back();
        }
    }

    pub(super) fn is_drained(&self, queue: &SendQueue) -> bool {
        !queue.get(0).is_some_and(|oldest| self.has_started(oldest))
    }

    #[inline]
    fn has_started(&self, request: &Request) -> bool {
        request.detail.first < self.ledger.fresh()
    }

    /// Whether a fence or a drain keeps `request` from sending its next packet, or it has none.
    #[inline(always)]
    fn is_held(&self, request: &Request) -> bool {
        let is_fenced = request.detail.flags.contains(Flags::FENCE)
            && self.ledger.next() == request.detail.first;
        (is_fenced && self.fetches.front().is_some_and(|&end| end <= request.detail.first))
            || (self.draining && !self.has_started(request))
            || request.detail.verb.is_local()
    }

    /// Sends one packet. The queue pair's turn ends once it has spent `allowance`. With none at
    /// all, it sends only if that is the way to get an ACK for what is in flight.
    #[inline]
    pub(super) fn poll_transmit(
        &mut self,
        cx: &mut Context<'_>,
        queue: &SendQueue,
        flow: &Flow,
        allowance: u32,
        outlet: &mut impl Outlet,
    ) -> Result<Step, Abort> {
        if let Some(sequence) = self.ledger.next_hole() {
            return self.fill_hole(cx, queue, flow, sequence, outlet);
        }
        let index = self.cursor;
        let Some(request) = queue.get(index).filter(|request| !self.is_held(request)) else {
            return Ok(Step::Idle);
        };
        let fetches = request.detail.verb.fetches();
        let disabled = (fetches && self.max_fetches == 0).then_some(Failure::ReadsDisabled);
        if let Some(failure) = request.flaw.or(disabled) {
            // The requests before it are sound, so they finish first.
            return if index == 0 { Err(Abort::at(0, failure)) } else { Ok(Step::Idle) };
        }
        let (sequence, is_selective) = (self.ledger.next(), self.ledger.is_selective());
        let packets = if fetches { self.read_piece(request, sequence) } else { 1 };
        let is_new_fetch = fetches && sequence == self.ledger.fresh();
        if (is_new_fetch && self.fetches.len() >= self.max_fetches)
            || (allowance == 0 && self.unanswered_run == 0)
            || !self.has_span(packets)
            || (is_selective && self.recovering)
            || !self.may_send(cx.now)
        {
            return Ok(Step::Idle);
        }
        let (route, (offset, bytes)) = (flow.peer.route, queue.extent(request, sequence, packets));
        let is_tail = !fetches && offset > 0 && offset + bytes == request.len;
        if !(outlet.has_room(route) || (is_tail && outlet.has_room_for_tail(route, bytes))) {
            return Ok(Step::Blocked);
        }

        let blame = |fault| Abort::at(index, fault);
        let mut packet = queue.packet(cx, flow, request, sequence, packets).map_err(blame)?;
        let (backlog, end) =
            (queue.backlog(request, offset + bytes), sequence + u64::from(packets));
        if offset == 0 {
            let bytes = packet.payload.len() as u32;
            self.ledger.on_message(cx.now, bytes);
            self.ledger.on_batch(cx.now, bytes, queue.next_sequence() - sequence);
        } else if sequence == request.detail.first + 2
            && matches!(request.detail.verb, Verb::Write { .. })
        {
            // A WRITE's first packet is longer than its second, and a shorter one ends a burst.
            self.ledger.on_cut(request.detail.end - sequence);
        }
        // The last of all that waits must ask for an ACK, and so can be recorded while it travels.
        let mut early = None;
        if !fetches && end == queue.next_sequence() {
            packet.path = self.ledger.path_for(cx.now, bytes);
            packet.header.bth.ack_request = true;
            early = Some(Step::send(outlet, &packet));
        }
        // With the extension the responses are in the peer's flight, not in ours.
        let (counted, bytes) =
            if is_selective { (1, packet.payload.len() as u32) } else { (packets, bytes) };
        let stamp = self.ledger.on_send(cx.now, counted, bytes, backlog);
        if counted < packets {
            self.ledger.skip_to(end);
        }
        cx.shared.counters.retransmits += u64::from(stamp.resent);
        self.timer.start(cx.now);
        self.cursor += usize::from(end == request.detail.end);
        if is_new_fetch {
            self.fetches.push_back(end);
        }
        if let Some(step) = early {
            self.unanswered_run = 0;
            return step.map_err(blame);
        }
        let wants_answer =
            fetches || packet.cost() >= allowance || self.needs_ack(cx.now, queue, backlog);
        self.unanswered_run = if wants_answer { 0 } else { self.unanswered_run + 1 };
        // Its response will say as much as a report, except whether there is room again.
        packet.header.bth.ack_request =
            wants_answer && !(fetches && is_selective && !self.ledger.is_cramped());
        packet.path = stamp.path;
        Step::send(outlet, &packet).map_err(blame)
    }

    fn fill_hole(
        &mut self,
        cx: &mut Context<'_>,
        queue: &SendQueue,
        flow: &Flow,
        sequence: u64,
        outlet: &mut impl Outlet,
    ) -> Result<Step, Abort> {
        let index = queue.index_of(sequence);
        let Some(request) =
            queue.get(index).filter(|_| self.ledger.has_room(sequence) && self.may_send(cx.now))
        else {
            return Ok(Step::Idle);
        };
        if !outlet.has_room(flow.peer.route) {
            return Ok(Step::Blocked);
        }
        let packets =
            if request.detail.verb.fetches() { self.read_piece(request, sequence) } else { 1 };
        let blame = |fault| Abort::at(index, fault);
        let mut packet = queue.packet(cx, flow, request, sequence, packets).map_err(blame)?;
        let backlog = queue
            .get(self.cursor)
            .map_or(0, |next| queue.backlog(next, queue.extent(next, self.ledger.next(), 0).0));
        packet.path = self.ledger.on_resend(cx.now, sequence, backlog).path;
        (packet.header.bth.ack_request, self.unanswered_run) = (true, 0);
        cx.shared.counters.retransmits += 1;
        self.timer.start(cx.now);
        Step::send(outlet, &packet).map_err(blame)
    }

    #[inline(always)]
    fn has_span(&self, packets: u32) -> bool {
        let next = self.ledger.next();
        next + u64::from(packets) - self.ledger.oldest() <= self.span && self.ledger.has_room(next)
    }

    #[inline(always)]
    fn may_send(&mut self, now: Instant) -> bool {
        if self.paused_until.is_some() {
            return false;
        }
        let permit = self.ledger.permit(now);
        // A peer that is asked for credit must answer too.
        if self.ledger.has_message() {
            self.timer.start(now);
        }
        match permit {
            Permit::Now => true,
            Permit::At(time) => {
                self.paced_until = Some(time);
                false
            }
            // The window shrank under packets that asked for no ACK. One more must ask.
            Permit::OnFeedback => self.unanswered_run > 0,
        }
    }

    /// How many packets to ask for from `sequence` on.
    ///
    /// A standard peer has no window for responses, so asking in pieces is the only way to keep a long
    /// READ inside ours. One that asks for reports has, and each piece's ends cost its link a burst.
    fn read_piece(&self, request: &Request, sequence: u64) -> u32 {
        // A repeated READ must lie within the first.
        if sequence < self.ledger.fresh()
            && let Some(end) =
                self.fetches.get(self.fetches.partition_point(|&end| end <= sequence))
        {
            return (end - sequence) as u32;
        }
        let piece = if self.is_asked_for_reports && self.ledger.is_extended() {
            self.span / 2
        } else {
            let share = (Ledger::MAX_BURST / self.max_fetches as u32).max(MIN_READ_PIECE);
            share.min(self.ledger.max_window()).into()
        };
        piece.min(request.detail.end - sequence) as u32
    }

    /// A peer answers only when asked. So ask a few times per window, and before any pause.
    #[inline(always)]
    fn needs_ack(&mut self, now: Instant, queue: &SendQueue, backlog: u64) -> bool {
        let flows_on = |next: &Request| {
            next.flaw.is_none() && !next.detail.verb.fetches() && !self.is_held(next)
        };
        self.unanswered_run + 1 >= self.ledger.ack_interval_before(backlog, self.unanswered_run)
            || !queue.get(self.cursor).is_some_and(flows_on)
            || !self.has_span(1)
            || self.ledger.will_stall(now)
    }

    /// The peer has shown that it is there, and that we are getting on.
    #[inline]
    fn on_life(&mut self, now: Instant) {
        self.retries.reload();
        self.timer.reset();
        if self.ledger.next() > self.ledger.oldest() && self.paused_until.is_none() {
            self.timer.start(now);
        }
    }

    fn handle_lost_response(&mut self, cx: &mut Context<'_>) -> Result<(), Abort> {
        if self.intake.is_some() {
            return Ok(());
        }
        cx.shared.counters.implied_nak_seq_err += u64::from(!self.recovering);
        self.handle_gap(cx.now)
    }

    fn handle_gap(&mut self, now: Instant) -> Result<(), Abort> {
        // Only a NAK from before the agreement can come now, and a report will say more.
        if self.ledger.is_selective() || std::mem::replace(&mut self.recovering, true) {
            return Ok(());
        }
        self.retry(now, Loss::Gap)
    }

    fn retry(&mut self, now: Instant, loss: Loss) -> Result<(), Abort> {
        self.retries.spend().map_err(|_| {
            let bytes = self.ledger.oldest_bytes().unwrap_or(0);
            Abort::at(0, Failure::NoAnswer { heard: self.heard, bytes })
        })?;
        if self.ledger.is_selective() {
            self.ledger.on_silence(now);
            // If that is a READ, repeating it has the peer look after its responses.
            self.ledger.recall(self.ledger.oldest());
            self.timer.start(now);
        } else {
            self.ledger.on_loss(now, loss);
            self.go_back();
        }
        Ok(())
    }

    fn pause(&mut self, now: Instant, sequence: u64, delay: RnrDelay) -> Result<(), Abort> {
        if self.paused_until.is_some() {
            return Ok(());
        }
        // The first refusal of a later packet shows that the last has got through.
        if std::mem::replace(&mut self.refused, sequence) != sequence {
            self.rnr_retries.reload();
        }
        if self.rnr_retries.spend().is_err() {
            return self.give_up_at(now, sequence, Failure::PeerNotReady);
        }
        // The peer is alive, and a sequence NAK for the packets behind this one means nothing.
        (self.paused_until, self.recovering) = (Some(now + delay.duration()), true);
        self.on_life(now);
        if self.ledger.is_selective() {
            self.ledger.recall(sequence);
        } else {
            self.ledger.rewind();
            self.go_back();
        }
        Ok(())
    }

    /// The request with this packet fails, once the responses that its NAK has overtaken are here.
    fn give_up_at(&mut self, now: Instant, sequence: u64, failure: Failure) -> Result<(), Abort> {
        if sequence <= self.ledger.oldest() {
            return Err(Abort::at(0, failure));
        }
        if self.doom.is_none() {
            (self.doom, self.paused_until) =
                (Some((sequence, failure)), Some(now + LAST_RESPONSES));
        }
        Ok(())
    }

    fn go_back(&mut self) {
        (self.cursor, self.unanswered_run) = (0, 0);
        self.resent_below = self.ledger.fresh();
    }

    pub(super) fn handle_control(&mut self, now: Instant, control: Control) {
        self.ledger.on_control(now, control);
        if control != Control::Notification
            && self.ledger.flight().packets == 0
            && self.fetches.is_empty()
            && !self.is_peer_behind
        {
            self.on_life(now);
        }
    }

    #[inline]
    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        let resume = Instant::earliest(self.paused_until, self.paced_until);
        Instant::earliest(
            Instant::earliest(self.timer.deadline(), resume),
            self.ledger.poll_timeout(),
        )
    }

    pub(super) fn handle_timeout(
        &mut self,
        cx: &mut Context<'_>,
        queue: &SendQueue,
    ) -> Result<(), Abort> {
        if self.paused_until.take_if(|end| *end <= cx.now).is_some() {
            if let Some((sequence, failure)) = self.doom {
                return Err(Abort::at(queue.index_of(sequence), failure));
            }
            // A report from before the refusal may have said since that the packet has come.
            if self.ledger.is_selective() && self.refused >= self.executed {
                self.ledger.recall(self.refused);
            }
            self.on_life(cx.now);
        }
        self.ledger.handle_timeout(cx.now);
        self.paced_until.take_if(|end| *end <= cx.now);
        if !self.timer.poll_expired(cx.now) || queue.len() == 0 {
            return Ok(());
        }
        cx.shared.counters.local_ack_timeout_err += 1;
        // All is quiet, so the next sign of a gap is about the packets that we now resend.
        self.recovering = false;
        self.retry(cx.now, Loss::Timeout)
    }
}
