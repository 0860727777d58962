//! The RC requester: sends requests within the window, matches answers, and goes back N on loss.

use std::collections::VecDeque;
use std::time::Duration;

use super::port::{Flow, Step};
use super::resources::Context;
use super::send_queue::{Abort, Request, SendQueue};
use super::{Failure, Flags, Outlet, SendSettings, Status, Verb};
use crate::Instant;
use crate::congestion::{Control, Feedback, Loss, Permit};
use crate::delivery::{Ledger, Retries, RetryTimer, Timing};
use crate::memory::Memory;
use crate::wire::Chunks;
use crate::wire::roce::{Nak, Operation, Packet, RnrDelay, Syndrome};

/// The most packets between two requests for an ACK.
const MAX_ACK_INTERVAL: u32 = 32;
/// A packet asks for an ACK if pacing holds the next one back for longer than this.
const MAX_ACK_PAUSE: Duration = Duration::from_micros(100);
/// The fewest packets in a piece of a long READ, unless the link cannot take that many.
const MIN_READ_PIECE: u32 = 64;

#[derive(Debug)]
pub(super) struct Requester {
    ledger: Ledger,
    timer: RetryTimer,
    retries: Retries,
    rnr_retries: Retries,
    /// The index in the send queue of the request that owns `ledger.next()`.
    cursor: usize,
    /// Where each outstanding READ request or atomic ends.
    fetches: VecDeque<u64>,
    max_fetches: usize,
    /// Packets sent since the last one that will draw an answer.
    unanswered_run: u32,
    /// We have gone back, and not advanced since. Further signs of that same loss are ignored.
    recovering: bool,
    /// Sequence numbers below this may have been sent twice.
    resent_below: u64,
    /// The end of an RNR wait.
    paused_until: Option<Instant>,
    paced_until: Option<Instant>,
    heard: bool,
    /// Requests that have not started must wait.
    draining: bool,
}

impl Requester {
    pub(super) fn new(settings: &SendSettings, ledger: Ledger) -> Self {
        Self {
            ledger,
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
            draining: false,
        }
    }

    pub(super) fn window(&self) -> u32 {
        self.ledger.window()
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
        self.cursor < queue.len()
    }

    pub(super) fn set_draining(&mut self, draining: bool, queue: &SendQueue) {
        self.draining = draining;
        // The packet that was to ask for an ACK of those in flight will now not leave.
        if self.unanswered_run > 0 && queue.get(self.cursor).is_some_and(|next| self.is_held(next))
        {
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
    #[inline]
    fn is_held(&self, request: &Request) -> bool {
        let is_fenced = request.detail.flags.contains(Flags::FENCE)
            && self.ledger.next() == request.detail.first;
        (is_fenced && !self.fetches.is_empty())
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
        if (fetches && self.fetches.len() == self.max_fetches)
            || (allowance == 0 && self.unanswered_run == 0)
            || !self.may_send(cx.now)
        {
            return Ok(Step::Idle);
        }
        if !outlet.has_room(flow.peer.route) {
            return Ok(Step::Blocked);
        }

        let sequence = self.ledger.next();
        let packets = if fetches { self.read_piece(request, sequence) } else { 1 };
        let blame = |fault| Abort::at(index, fault);
        let mut packet = queue.packet(cx, flow, request, sequence, packets).map_err(blame)?;
        let (offset, bytes) = queue.extent(request, sequence, packets);
        let stamp =
            self.ledger.on_send(cx.now, packets, bytes, queue.backlog(request, offset + bytes));
        cx.shared.counters.retransmits += u64::from(stamp.resent);
        self.timer.start(cx.now);
        self.cursor += usize::from(self.ledger.next() == request.detail.end);
        if fetches {
            self.fetches.push_back(self.ledger.next());
        }
        let wants_answer = fetches || packet.cost() >= allowance || self.needs_ack(cx.now, queue);
        self.unanswered_run = if wants_answer { 0 } else { self.unanswered_run + 1 };
        packet.header.bth.ack_request = wants_answer;
        packet.path = stamp.path;
        Step::send(outlet, &packet).map_err(blame)
    }

    #[inline]
    fn may_send(&mut self, now: Instant) -> bool {
        if self.paused_until.is_some() {
            return false;
        }
        match self.ledger.permit(now) {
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
    /// Nothing acknowledges a READ response, so asking in pieces is the only way to keep a long one
    /// inside the window. Pieces end at fixed places, as a repeated READ must lie within the first.
    fn read_piece(&self, request: &Request, sequence: u64) -> u32 {
        let piece = (Ledger::MAX_BURST / self.max_fetches as u32).max(MIN_READ_PIECE);
        let piece = u64::from(piece.min(self.ledger.max_window()));
        let to_boundary = piece - (sequence - request.detail.first) % piece;
        to_boundary.min(request.detail.end - sequence) as u32
    }

    /// A peer answers only when asked. So ask a few times per window, and before any pause.
    #[inline]
    fn needs_ack(&mut self, now: Instant, queue: &SendQueue) -> bool {
        let interval = (self.ledger.window() / 4).min(MAX_ACK_INTERVAL);
        let flows_on = |next: &Request| {
            next.flaw.is_none() && !next.detail.verb.fetches() && !self.is_held(next)
        };
        if self.unanswered_run + 1 >= interval || !queue.get(self.cursor).is_some_and(flows_on) {
            return true;
        }
        match self.ledger.permit(now) {
            Permit::Now => false,
            Permit::At(time) => time - now > MAX_ACK_PAUSE,
            Permit::OnFeedback => true,
        }
    }

    #[inline]
    pub(super) fn handle_response(
        &mut self,
        cx: &mut Context<'_>,
        queue: &mut SendQueue,
        packet: &Packet<'_>,
        memory: &mut impl Memory,
    ) -> Result<(), Abort> {
        let sequence = packet.header.bth.psn.widen(self.ledger.oldest());
        if !(self.ledger.oldest()..self.ledger.fresh()).contains(&sequence) {
            return Ok(());
        }
        self.heard = true;
        match packet.header.operation {
            Operation::Acknowledge(aeth) => {
                self.handle_syndrome(cx, queue, sequence, aeth.syndrome)
            }
            Operation::AtomicAcknowledge { original, .. } => {
                let bytes = original.to_ne_bytes();
                self.handle_data(cx, queue, sequence, (true, bytes[..].into()), memory)
            }
            _ => self.handle_data(cx, queue, sequence, (false, packet.payload), memory),
        }
    }

    #[inline]
    fn handle_syndrome(
        &mut self,
        cx: &mut Context<'_>,
        queue: &mut SendQueue,
        sequence: u64,
        syndrome: Syndrome,
    ) -> Result<(), Abort> {
        match syndrome {
            Syndrome::Ack(_) => {
                // A duplicate SEND or WRITE is acknowledged with the newest PSN, which says nothing
                // about the READs that we are asking for again behind it.
                if !self.acknowledge(cx, queue, sequence + 1, Timing::Prompt)
                    && sequence >= self.resent_below
                {
                    return self.handle_lost_response(cx);
                }
                Ok(())
            }
            Syndrome::ReceiverNotReady(delay) => {
                cx.shared.counters.rnr_nak_retry_err += 1;
                if self.acknowledge(cx, queue, sequence, Timing::Implied) {
                    self.pause(cx.now, delay)
                } else {
                    self.handle_lost_response(cx)
                }
            }
            Syndrome::Nak(nak) => {
                self.acknowledge(cx, queue, sequence, Timing::Implied);
                let failure = match nak {
                    Nak::Sequence => {
                        cx.shared.counters.packet_seq_err += 1;
                        return self.handle_gap(cx.now);
                    }
                    Nak::InvalidRequest => Failure::PeerFoundInvalid,
                    Nak::RemoteAccess => Failure::PeerDenied,
                    Nak::RemoteOperation => Failure::PeerFailed,
                };
                let earlier = queue.iter().take_while(|request| request.detail.end <= sequence);
                Err(Abort::at(earlier.count(), failure))
            }
            Syndrome::Reserved(_) => Ok(()),
        }
    }

    /// Takes one packet of a READ response, or an atomic's result. The packet's position is not
    /// checked, because peers differ in how they label a READ that resumes in the middle.
    #[inline]
    fn handle_data(
        &mut self,
        cx: &mut Context<'_>,
        queue: &mut SendQueue,
        sequence: u64,
        (is_atomic, bytes): (bool, Chunks<'_>),
        memory: &mut impl Memory,
    ) -> Result<(), Abort> {
        if !self.acknowledge(cx, queue, sequence, Timing::Implied) {
            return self.handle_lost_response(cx);
        }
        let bad_response = Abort::at(0, Failure::BadResponse);
        let request = queue.get(0).ok_or(bad_response)?;
        let (offset, len) = queue.extent(request, sequence, 1);
        let expected_len = match (request.detail.verb, is_atomic) {
            (Verb::Read(_), false) | (Verb::Atomic(..), true) => len,
            (Verb::AtomicWrite(_), false) => 0,
            _ => return Err(bad_response),
        };
        if bytes.len() != expected_len as usize {
            return Err(bad_response);
        }
        let stored = queue.store(&cx.shared.regions, memory, request, offset, bytes);
        stored.map_err(|fault| Abort::at(0, fault))?;
        self.advance(cx, queue, sequence + 1, Timing::Prompt);
        Ok(())
    }

    /// The peer has executed everything before `end`. That completes SENDs and WRITEs, but not a
    /// READ or an atomic, which needs its data. Returns whether it got as far as `end`.
    #[inline]
    fn acknowledge(
        &mut self,
        cx: &mut Context<'_>,
        queue: &mut SendQueue,
        end: u64,
        timing: Timing,
    ) -> bool {
        if end == self.ledger.oldest() {
            return true;
        }
        let mut covered =
            queue.iter().map(|request| &request.detail).take_while(|detail| detail.first < end);
        let unanswered = covered.find(|detail| detail.verb.fetches()).map(|detail| detail.first);
        drop(covered);
        match unanswered {
            Some(first) => self.advance(cx, queue, first, Timing::Implied),
            None => self.advance(cx, queue, end, timing),
        }
        unanswered.is_none()
    }

    #[inline]
    fn advance(&mut self, cx: &mut Context<'_>, queue: &mut SendQueue, end: u64, timing: Timing) {
        if !self.ledger.on_ack(cx.now, end, timing, Feedback::default()) {
            return;
        }
        let is_done = |oldest: &Request| oldest.detail.end <= end && !oldest.detail.verb.is_local();
        while queue.get(0).is_some_and(is_done) {
            queue.complete(cx.shared, cx.qpn, Status::Success);
            self.cursor = self.cursor.saturating_sub(1);
        }
        while self.fetches.pop_front_if(|until| *until <= end).is_some() {}
        (self.recovering, self.paused_until) = (false, None);
        self.retries.reload();
        self.rnr_retries.reload();
        self.timer.reset();
        if self.ledger.flight().packets > 0 {
            self.timer.start(cx.now);
        }
    }

    fn handle_lost_response(&mut self, cx: &mut Context<'_>) -> Result<(), Abort> {
        cx.shared.counters.implied_nak_seq_err += u64::from(!self.recovering);
        self.handle_gap(cx.now)
    }

    fn handle_gap(&mut self, now: Instant) -> Result<(), Abort> {
        if std::mem::replace(&mut self.recovering, true) {
            return Ok(());
        }
        self.retry(now, Loss::Gap)
    }

    fn retry(&mut self, now: Instant, loss: Loss) -> Result<(), Abort> {
        self.retries.spend().map_err(|_| {
            let bytes = self.ledger.oldest_bytes().unwrap_or(0);
            Abort::at(0, Failure::NoAnswer { heard: self.heard, bytes })
        })?;
        self.ledger.on_loss(now, loss);
        self.go_back();
        Ok(())
    }

    fn pause(&mut self, now: Instant, delay: RnrDelay) -> Result<(), Abort> {
        if self.paused_until.is_none() {
            let spent = self.rnr_retries.spend();
            spent.map_err(|_| Abort::at(0, Failure::PeerNotReady))?;
            // The peer is alive, and a sequence NAK for the packets behind this one means nothing.
            self.retries.reload();
            self.timer.reset();
            (self.paused_until, self.recovering) = (Some(now + delay.duration()), true);
            self.ledger.rewind();
            self.go_back();
        }
        Ok(())
    }

    fn go_back(&mut self) {
        (self.cursor, self.unanswered_run) = (0, 0);
        self.resent_below = self.ledger.fresh();
        self.fetches.clear();
    }

    pub(super) fn handle_notification(&mut self, now: Instant) {
        self.ledger.on_control(now, Control::Notification);
    }

    #[inline]
    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        let resume = Instant::earliest(self.paused_until, self.paced_until);
        Instant::earliest(self.timer.deadline(), resume)
    }

    pub(super) fn handle_timeout(&mut self, cx: &mut Context<'_>) -> Result<(), Abort> {
        self.paused_until.take_if(|end| *end <= cx.now);
        self.paced_until.take_if(|end| *end <= cx.now);
        if !self.timer.poll_expired(cx.now) {
            return Ok(());
        }
        cx.shared.counters.local_ack_timeout_err += 1;
        // All is quiet, so the next sign of a gap is about the packets that we now resend.
        self.recovering = false;
        self.retry(cx.now, Loss::Timeout)
    }
}
