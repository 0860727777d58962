//! A channel's sending side: packets within the window, acknowledgements, and recovery from loss.

mod content;
mod run;
mod shortcut;

use std::collections::VecDeque;

use super::outbox::{Load, Outbox, Piece};
use super::{Ends, Transactions};
use crate::Instant;
use crate::congestion::{Control, Feedback, LinkInfo, Loss, Needs, Permit};
use crate::delivery::{Exhausted, Ledger, Retries, RetryTimer, Timing};
use crate::memory::Source;
use crate::multipath::PathId;
use crate::ub::initiator::{Attempt, Initiators, Outcome};
use crate::ub::port::{Step, cost};
use crate::ub::shared::Context;
use crate::ub::target::Reply;
use crate::ub::{Outlet, Retransmission, Settings, Status, Transmit, limits};
use crate::wire::extension::Report;
use crate::wire::ip::{ECN_CAPABLE, Tag};
use crate::wire::roce::Psn;
use crate::wire::ub::{Ack, Answer, Header, Opcode, Rtph, Verdict};
use content::{Scratch, content};

#[derive(Debug)]
pub(super) struct Sender {
    pub(super) outbox: Outbox,
    pub(super) ledger: Ledger,
    /// One for each of the ledger's packets.
    sent: VecDeque<Piece>,
    /// ROL transactions that have been acknowledged, each with the peer's count of refusals then.
    /// They have succeeded unless one of those refusals is theirs.
    unconfirmed: VecDeque<(Attempt, u32)>,
    pub(super) timer: RetryTimer,
    retries: Retries,
    paced_until: Option<Instant>,
    /// Packets sent since the last one that asked for an acknowledgement, and whether an ROL
    /// transaction ended among them.
    unanswered_run: (u32, bool),
    traffic_class: u8,
    tags: bool,
    /// We have gone back, and not advanced since.
    recovering: bool,
    /// The answer to the latest retry was about packets that are not in flight. Only forged ones
    /// put two ends so far out of step, and no retry mends that.
    pub(super) is_contradicted: bool,
}

impl Sender {
    pub(super) fn new(
        settings: &Settings,
        first: Psn,
        link: LinkInfo,
        home: PathId,
        is_extended: bool,
    ) -> Self {
        let Settings { congestion, paths, .. } = settings;
        let mut ledger = Ledger::new(
            first.first_sequence(),
            link,
            congestion.sender(&link),
            paths.chooser_among(home, link.paths),
        );
        ledger.meter_if(settings.tuning.meters);
        if settings.retransmission == Retransmission::Selective {
            ledger.select();
        }
        if is_extended {
            ledger.extend(&link, paths.reorders());
        } else if paths.reorders() {
            // The specification then leaves all loss to the timer.
            ledger.tolerate(settings.patience());
        }
        Self {
            outbox: Outbox::default(),
            ledger,
            sent: VecDeque::new(),
            unconfirmed: VecDeque::new(),
            timer: RetryTimer::new(Some(settings.timeout)).with_doublings(settings.retries),
            retries: Retries::new(Some(settings.retries)),
            paced_until: None,
            unanswered_run: (0, false),
            traffic_class: if congestion.needs().contains(Needs::ECN) { ECN_CAPABLE } else { 0 },
            tags: congestion.needs().contains(Needs::TAG),
            recovering: false,
            is_contradicted: false,
        }
    }

    pub(super) fn is_retrying(&self) -> bool {
        self.timer.deadline().is_some()
    }

    /// Whether this is the PSN of an unacknowledged packet.
    pub(super) fn has_sent(&self, psn: Psn) -> bool {
        (self.ledger.oldest()..self.ledger.fresh()).contains(&psn.widen(self.ledger.oldest()))
    }

    /// A TPSACK's first bit is for the last packet before the hole.
    #[inline]
    fn has_span(&self) -> bool {
        self.sent.len() + 1 < limits::WINDOW as usize
    }

    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        self.ledger.has_resend() || self.outbox.has_work()
    }

    #[inline]
    pub(super) fn is_taack_next(&self) -> bool {
        self.outbox.is_taack_next() && !self.ledger.has_resend()
    }

    #[inline]
    pub(super) fn poll_transmit(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        ends: &Ends,
        outlet: &mut impl Outlet,
    ) -> Step {
        if self.has_work() { self.send_next(cx, above, ends, outlet) } else { Step::Idle }
    }

    #[inline(never)]
    fn send_next(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        ends: &Ends,
        outlet: &mut impl Outlet,
    ) -> Step {
        if !self.may_send(cx.now) {
            // After a rest, what fills the window has no timer. And a peer that is asked for credit must answer.
            if !self.sent.is_empty() || self.ledger.has_message() {
                self.timer.start(cx.now);
            }
            return Step::Idle;
        }
        if !outlet.has_room(&ends.route) {
            return Step::Blocked;
        }
        let resend = self.ledger.next_resend();
        let piece = match resend {
            Some(sequence) => Some(self.sent[(sequence - self.ledger.oldest()) as usize]),
            None => self.outbox.next(&mut above.initiators, ends.index, ends.mtu),
        };
        let Some(mut piece) = piece else { return Step::Idle };
        let mut scratch = Scratch::default();
        let mut packet = Transmit {
            route: &ends.route,
            path: ends.home,
            traffic_class: self.traffic_class,
            tag: None,
            header: Header::dummy(),
            payload: Source::default(),
        };
        // The headers are large, so they are written in place.
        let Header::Reliable { rtph, is_last, wants_ack, transaction } = &mut packet.header else {
            unreachable!("a dummy is a data packet")
        };
        let content = content(cx, above, ends.index, &piece, transaction, &mut scratch);
        // Its operation has been refused or given up, so it ends here.
        if content.is_none() && resend.is_none() {
            self.outbox.cut_short();
            (piece.load, piece.cut.len, piece.cut.is_last) = (Load::Dummy, 0, true);
        }

        let (sequence, backlog) = (resend.unwrap_or(self.ledger.fresh()), self.outbox.backlog());
        let stamp = match resend {
            Some(sequence) => self.ledger.on_resend(cx.now, sequence, backlog),
            None => {
                if piece.cut.offset == 0 {
                    self.ledger.on_message(cx.now, piece.cut.len);
                }
                self.sent.push_back(piece);
                self.ledger.on_send(cx.now, 1, piece.cut.len, backlog)
            }
        };
        cx.shared.counters.ub_retransmits += u64::from(stamp.resent);
        self.timer.start(cx.now);
        *wants_ack = self.needs_ack(cx.now, &piece, resend.is_some());
        let place = (sequence - self.ledger.oldest()) as usize;
        self.sent[place].wants_ack = *wants_ack;

        (*rtph, *is_last) = (ends.rtph(sequence, piece.msn), piece.cut.is_last);
        packet.path = stamp.path;
        packet.tag = self
            .tags
            .then(|| Tag { ether_type: ends.route.link.tag_type, cci: stamp.feedback.tag() });
        let sent = content.unwrap_or(Ok(Source::default())).and_then(|payload| {
            packet.payload = payload;
            outlet.send(&packet)
        });
        if sent.is_err() {
            send_dummy(packet, outlet);
            self.on_fault(cx, &mut above.initiators, ends.index, place);
        }
        cx.shared.counters.ub_tx_bytes += u64::from(piece.cut.len);
        Step::Sent(cost(piece.cut.len))
    }

    #[inline]
    fn may_send(&mut self, now: Instant) -> bool {
        match self.ledger.permit(now) {
            Permit::Now => self.has_span() || self.ledger.has_resend(),
            Permit::At(time) => {
                self.paced_until = Some(time);
                false
            }
            Permit::OnFeedback => false,
        }
    }

    /// An acknowledgement costs as much as a request, and mostly nobody waits for one, since a TAACK
    /// or a response ends a transaction. So ask a few times per window, and before a stall.
    #[inline]
    fn needs_ack(&mut self, now: Instant, piece: &Piece, is_resend: bool) -> bool {
        let (run, has_fused) = self.unanswered_run;
        let has_fused = has_fused
            || matches!(piece.load, Load::Request { is_fused: true, .. } if piece.cut.is_last);
        let needs_ack = is_resend
            || run + 1 >= self.ledger.ack_interval()
            || if self.has_work() {
                !self.has_span() || self.ledger.will_stall(now)
            } else {
                has_fused
            };
        self.unanswered_run = if needs_ack { (0, false) } else { (run + 1, has_fused) };
        needs_ack
    }

    /// The memory behind a packet has gone, and a dummy has left in its place.
    #[cold]
    fn on_fault(
        &mut self,
        cx: &mut Context<'_>,
        initiators: &mut Initiators,
        channel: u32,
        place: usize,
    ) {
        let Piece { load, msn, .. } = self.sent[place];
        self.sent
            .iter_mut()
            .filter(|piece| piece.msn == msn)
            .for_each(|piece| piece.load = Load::Dummy);
        match load {
            Load::Request { ticket, .. } => {
                let attempt = Attempt { ticket, channel, msn: Some(msn) };
                self.outbox.conclude(cx, initiators, attempt, Outcome::Failed(Status::LocalAccess));
            }
            Load::Reply(Reply { answer, .. }) => {
                self.outbox.taack(Answer {
                    opcode: Opcode::TAACK,
                    verdict: Verdict::Abort,
                    offset: None,
                    ..answer
                });
                self.outbox.drop_load(msn);
            }
            Load::Dummy => {}
        }
    }

    /// Returns whether it is about packets that we have sent.
    #[inline(never)]
    pub(super) fn handle_ack(
        &mut self,
        now: Instant,
        channel: u32,
        (rtph, ack): (&Rtph, &Ack),
        report: Option<Report<'_>>,
    ) -> bool {
        let oldest = self.ledger.oldest();
        let end = rtph.psn.widen(oldest) + u64::from(*ack != Ack::Gap);
        if !(oldest..=self.ledger.fresh()).contains(&end) || matches!(ack, Ack::Other(..)) {
            self.is_contradicted = true;
            return false;
        }
        let mut timing = Timing::Implied;
        for Piece { load, cut, msn, wants_ack } in self.sent.drain(..(end - oldest) as usize) {
            timing = if wants_ack { Timing::Prompt } else { timing };
            if let (Load::Request { ticket, is_fused: true }, true) = (load, cut.is_last) {
                self.unconfirmed.push_back((Attempt { ticket, channel, msn: Some(msn) }, rtph.msn));
            }
        }
        let bitmap = if let Ack::Selective(bitmap) = ack { Some(bitmap) } else { None };
        let early = bitmap
            .iter()
            .flat_map(|bitmap| bitmap.iter())
            .filter(|&bit| bit > 1)
            .map(|bit| end - 1 + bit as u64);
        match &report {
            Some(report) => _ = self.ledger.on_report(now, end, early, report),
            None if bitmap.is_some() => {
                _ = self.ledger.on_report(now, end, early, &Report::default())
            }
            None => {}
        }
        if self.ledger.on_ack(now, end, timing, Feedback::default()) {
            self.recovering = false;
            self.on_life(now);
        }
        if *ack == Ack::Gap
            && !self.ledger.is_selective()
            && !self.sent.is_empty()
            && !self.recovering
        {
            self.recovering = true;
            self.ledger.on_loss(now, Loss::Gap);
        }
        true
    }

    /// Completes the acknowledged ROL transactions that no refusal on its way can be about.
    #[inline(always)]
    pub(super) fn confirm(
        &mut self,
        cx: &mut Context<'_>,
        initiators: &mut Initiators,
        refusals_seen: u32,
    ) {
        let has_seen = |count: u32| (refusals_seen.wrapping_sub(count) << 8) as i32 >= 0;
        while let Some((attempt, _)) = self.unconfirmed.pop_front_if(|(_, count)| has_seen(*count))
        {
            self.outbox.conclude(cx, initiators, attempt, Outcome::Executed(None));
        }
    }

    /// Whether the peer makes us keep far more than an honest one can.
    #[inline]
    pub(super) fn is_flooded(&self) -> bool {
        self.unconfirmed.len() > 4 * limits::TRANSACTIONS as usize
    }

    #[inline]
    fn on_life(&mut self, now: Instant) {
        self.rest();
        if !self.sent.is_empty() {
            self.timer.start(now);
        }
    }

    pub(super) fn handle_control(&mut self, now: Instant, bytes: Feedback) {
        self.ledger.on_control(now, Control::Custom(bytes));
        if self.ledger.flight().packets == 0 {
            self.on_life(now);
        }
    }

    #[inline]
    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        Instant::earliest(
            Instant::earliest(self.timer.deadline(), self.paced_until),
            self.ledger.poll_timeout(),
        )
    }

    /// Returns whether the retry timer has run out.
    pub(super) fn handle_timeout(&mut self, cx: &mut Context<'_>) -> Result<bool, Exhausted> {
        self.paced_until.take_if(|end| *end <= cx.now);
        self.ledger.handle_timeout(cx.now);
        if !self.timer.poll_expired(cx.now) {
            return Ok(false);
        }
        cx.shared.counters.ub_timeouts += 1;
        self.retries.spend()?;
        self.timer.start(cx.now);
        (self.recovering, self.is_contradicted) = (false, false);
        if self.ledger.is_selective() {
            self.ledger.on_silence(cx.now);
        } else {
            self.ledger.on_loss(cx.now, Loss::Timeout);
        }
        Ok(true)
    }

    /// Stops retrying until there is more to send.
    pub(super) fn rest(&mut self) {
        self.retries.reload();
        self.timer.reset();
        self.is_contradicted = false;
    }

    /// Whether the peer may still wait for a TAACK or a response.
    pub(super) fn owes_replies(&self) -> bool {
        let is_reply = |piece: &Piece| matches!(piece.load, Load::Reply(_));
        self.outbox.has_replies() || (self.is_retrying() && self.sent.iter().any(is_reply))
    }

    /// Gives back the memory of queues that are empty.
    pub(super) fn trim(&mut self) {
        self.outbox.trim();
        self.ledger.trim();
        self.sent.shrink_to_fit();
        self.unconfirmed.shrink_to_fit();
    }
}

/// Fills the PSN of a packet whose payload is gone.
#[cold]
fn send_dummy(mut packet: Transmit<'_>, outlet: &mut impl Outlet) {
    if let Header::Reliable { transaction, .. } = &mut packet.header {
        *transaction = None;
    }
    // It has no payload to fail on.
    let _ = outlet.send(&Transmit { payload: Source::default(), ..packet });
}
