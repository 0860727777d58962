//! What comes back to a requester: ACKs, NAKs and responses, and with the extension, reports.

use super::Requester;
use crate::congestion::Feedback;
use crate::delivery::{Standing, Timing};
use crate::memory::Memory;
use crate::roce::resources::Context;
use crate::roce::send_queue::{Abort, SendQueue};
use crate::roce::{Failure, Incoming, Verb};
use crate::wire::extension::Report;
use crate::wire::roce::{Nak, Operation, Packet, Syndrome};

impl Requester {
    #[inline]
    pub(in crate::roce) fn handle_response(
        &mut self,
        cx: &mut Context<'_>,
        queue: &mut SendQueue,
        incoming: &Incoming<'_>,
        memory: &mut impl Memory,
    ) -> Result<(), Abort> {
        let (packet, oldest) = (&incoming.packet, self.ledger.oldest());
        let sequence = packet.header.bth.psn.widen(oldest);
        let is_ack = matches!(packet.header.operation, Operation::Acknowledge(_));
        if sequence >= self.ledger.fresh()
            || (sequence < oldest && (is_ack || self.intake.is_none()))
        {
            return Ok(());
        }
        self.heard = true;
        if let Operation::Acknowledge(aeth) = packet.header.operation {
            self.handle_syndrome(cx, queue, sequence, aeth.syndrome)?;
            return self.catch_up(cx, queue, memory);
        }
        self.executed = self.executed.max(sequence);
        if self.intake.is_none() {
            return match self.acknowledge(cx, queue, sequence, Timing::Implied) {
                true => self.take_data(cx, queue, packet, memory),
                false => self.handle_lost_response(cx),
            };
        }
        self.catch_up(cx, queue, memory)?;
        // A responder that has asked for a report once will ask whenever it wants one.
        self.is_asked_for_reports |= packet.header.bth.ack_request;
        let Some(intake) = &mut self.intake else { return Ok(()) };
        intake.is_report_due |= !self.is_asked_for_reports;
        if intake.admit(cx, sequence, incoming) == Standing::Next {
            self.take_data(cx, queue, packet, memory)?;
        }
        self.catch_up(cx, queue, memory)
    }

    #[inline]
    pub(in crate::roce) fn handle_report(
        &mut self,
        cx: &mut Context<'_>,
        queue: &mut SendQueue,
        report: &Report<'_>,
        memory: &mut impl Memory,
    ) -> Result<(), Abort> {
        let end = report.expected.widen(self.ledger.oldest());
        if end > self.ledger.fresh() {
            return Ok(());
        }
        // The peer kept it, and has since found no receive for it.
        if end >= self.executed && self.ledger.has_arrived(end) {
            self.ledger.recall(end);
        }
        let is_news =
            self.ledger.on_report(cx.now, end, report.early().map(|ahead| end + ahead), report);
        // That the oldest packet has come again is no progress while a READ waits for its response,
        // nor if the peer lacks an earlier one, which only a forger can have acknowledged.
        let oldest = self.ledger.oldest();
        if is_news && (end > self.executed || (self.executed..=end).contains(&oldest)) {
            self.on_life(cx.now);
        }
        self.is_peer_behind = end < oldest.min(self.executed);
        (self.heard, self.executed) = (true, self.executed.max(end));
        self.catch_up(cx, queue, memory)
    }

    /// With the extension: completes all that the peer has executed, and whose responses have come.
    #[inline]
    fn catch_up(
        &mut self,
        cx: &mut Context<'_>,
        queue: &mut SendQueue,
        memory: &mut impl Memory,
    ) -> Result<(), Abort> {
        while self.intake.is_some() {
            if self.executed > self.ledger.oldest() {
                self.acknowledge(cx, queue, self.executed, Timing::Implied);
            }
            let (oldest, intake) = (self.ledger.oldest(), self.intake.as_mut());
            let Some(kept) = intake.and_then(|intake| intake.advance_to(cx.shared, oldest)) else {
                break;
            };
            let taken = self.take_data(cx, queue, &kept.packet(), memory);
            cx.shared.pool.give_back(kept);
            taken?;
        }
        match self.doom {
            Some((sequence, failure)) if self.ledger.oldest() >= sequence => {
                Err(Abort::at(0, failure))
            }
            _ => Ok(()),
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
        let is_ack = matches!(syndrome, Syndrome::Ack(_));
        // A fatal NAK may be about a READ that was executed, and whose memory has gone since.
        let is_fatal = matches!(syndrome, Syndrome::Nak(nak) if nak != Nak::Sequence);
        if sequence + u64::from(is_ack) < self.executed && self.intake.is_some() && !is_fatal {
            return Ok(());
        }
        self.executed = self.executed.max(sequence + u64::from(is_ack));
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
                if self.acknowledge(cx, queue, sequence, Timing::Implied) || self.intake.is_some() {
                    self.pause(cx.now, sequence, delay)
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
                match self.intake {
                    Some(_) => self.give_up_at(cx.now, sequence, failure),
                    None => Err(Abort::at(queue.index_of(sequence), failure)),
                }
            }
            Syndrome::Reserved(_) => Ok(()),
        }
    }

    /// Takes the oldest packet of a READ response, or an atomic's result. Its position is not
    /// checked, because peers differ in how they label a READ that resumes in the middle.
    #[inline]
    fn take_data(
        &mut self,
        cx: &mut Context<'_>,
        queue: &mut SendQueue,
        packet: &Packet<'_>,
        memory: &mut impl Memory,
    ) -> Result<(), Abort> {
        let original = match packet.header.operation {
            Operation::AtomicAcknowledge { original, .. } => Some(original.to_ne_bytes()),
            _ => None,
        };
        let bytes = original.as_ref().map_or(packet.payload, |word| word[..].into());
        let (sequence, is_atomic) = (self.ledger.oldest(), original.is_some());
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
        self.advance(cx, queue, sequence + 1, self.response_timing());
        Ok(())
    }

    /// An extended responder waits for a window of its own.
    #[inline]
    pub(super) fn response_timing(&self) -> Timing {
        if self.ledger.is_extended() { Timing::Implied } else { Timing::Prompt }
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
        if end <= self.ledger.oldest() {
            return true;
        }
        if self.fetches.is_empty() {
            self.advance(cx, queue, end, timing);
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
    pub(super) fn advance(
        &mut self,
        cx: &mut Context<'_>,
        queue: &mut SendQueue,
        end: u64,
        timing: Timing,
    ) {
        if !self.ledger.on_ack(cx.now, end, timing, Feedback::default()) {
            return;
        }
        self.cursor = self.cursor.saturating_sub(queue.complete_before(cx.shared, cx.qpn, end));
        while self.fetches.pop_front_if(|until| *until <= end).is_some() {}
        // With the extension, a pause outlasts the responses to the requests before its cause.
        if self.doom.is_none() && (!self.ledger.is_selective() || end > self.refused) {
            (self.recovering, self.paused_until) = (false, None);
            self.rnr_retries.reload();
        }
        self.on_life(cx.now);
    }
}
