//! The RC responder: executes each request once and in order, and answers it.

mod responses;
mod run;

use std::collections::VecDeque;

use super::inbox::{Inbox, Refusal};
use super::intake::Intake;
use super::resources::{Context, Resources};
use super::{Failure, Incoming, Invalid, ReceiveSettings, limits};
use crate::Instant;
use crate::delivery::Standing;
use crate::memory::{Access, Memory};
use crate::wire::roce::{Aeth, Mtu, Nak, Operation, Packet, Reth, RnrDelay, Syndrome};
use responses::Outflow;

/// What a fetch is answered with.
#[derive(Clone, Copy, Debug)]
enum Answer {
    /// The target's bytes.
    Data,
    /// An atomic's result. It is replayed, because an atomic must never run twice.
    Original(u64),
    /// An empty READ response, as an atomic WRITE gets.
    Nothing,
}

/// A READ or an atomic, remembered so that it can be answered again.
#[derive(Clone, Copy, Debug)]
struct Fetch {
    /// It owns the sequence numbers `first..end`.
    first: u64,
    end: u64,
    target: Reth,
    answer: Answer,
    msn: u32,
    /// The latest request for it was for `from..until`, of which `next..until` is still owed.
    from: u64,
    next: u64,
    until: u64,
    /// Its last packet has been sent at least once.
    answered: bool,
}

#[derive(Debug)]
pub(super) struct Responder {
    expected: u64,
    msn: u32,
    fetches: VecDeque<Fetch>,
    /// The index of the first fetch that is owed a packet, or one past the last.
    answering: usize,
    max_fetches: usize,
    /// One ACK or NAK covers all that came before it, so only the latest is kept.
    reply: Option<Syndrome>,
    /// `expected` has been NAKed. Later packets get no answer until it comes.
    refused: bool,
    pub(super) rnr_delay: RnrDelay,
    /// Where requests wait, once the peer may send them in any order.
    pub(super) intake: Option<Box<Intake>>,
    /// The first response that the peer lacks, once it reports that.
    reported: Option<u64>,
    pub(super) outflow: Option<Box<Outflow>>,
}

impl Responder {
    pub(super) fn new(settings: &ReceiveSettings) -> Self {
        Self {
            expected: settings.psn.first_sequence(),
            msn: 0,
            fetches: VecDeque::new(),
            answering: 0,
            max_fetches: settings.max_reads.into(),
            reply: None,
            refused: false,
            rnr_delay: settings.rnr_delay,
            intake: None,
            reported: None,
            outflow: None,
        }
    }

    pub(super) fn expected(&self) -> u64 {
        self.expected
    }

    /// Allows more READs and atomics. Allowing fewer could forget one that is still owed.
    pub(super) fn allow_fetches(&mut self, max_reads: u8) {
        self.max_fetches = self.max_fetches.max(max_reads.into());
    }

    /// After a failure, what is owed for earlier requests still goes out, and then the NAK.
    #[inline]
    pub(super) fn handle_request(
        &mut self,
        cx: &mut Context<'_>,
        inbox: &mut Inbox,
        incoming: &Incoming<'_>,
        mtu: Mtu,
        memory: &mut impl Memory,
    ) -> Result<(), Failure> {
        let packet = &incoming.packet;
        let sequence = packet.header.bth.psn.widen(self.expected);
        match self.intake.as_mut().map(|intake| intake.admit(cx, sequence, incoming)) {
            Some(Standing::Next) => self.take_in_order(cx, inbox, packet, mtu, memory)?,
            None if sequence == self.expected => self.take_next(cx, inbox, packet, mtu, memory)?,
            standing if sequence < self.expected => {
                cx.shared.counters.duplicate_request += u64::from(standing.is_none());
                self.handle_duplicate(sequence, &packet.header.operation, mtu);
            }
            None => {
                cx.shared.counters.out_of_sequence += 1;
                if !self.refused {
                    self.refuse(Syndrome::Nak(Nak::Sequence));
                }
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// Executes the expected packet, and those that have waited for it.
    #[inline]
    fn take_in_order(
        &mut self,
        cx: &mut Context<'_>,
        inbox: &mut Inbox,
        packet: &Packet<'_>,
        mtu: Mtu,
        memory: &mut impl Memory,
    ) -> Result<(), Failure> {
        self.take_next(cx, inbox, packet, mtu, memory)?;
        while let Some(kept) =
            self.intake.as_mut().and_then(|intake| intake.advance_to(cx.shared, self.expected))
        {
            let taken = self.take_next(cx, inbox, &kept.packet(), mtu, memory);
            cx.shared.pool.give_back(kept);
            taken?;
        }
        Ok(())
    }

    #[inline]
    fn take_next(
        &mut self,
        cx: &mut Context<'_>,
        inbox: &mut Inbox,
        packet: &Packet<'_>,
        mtu: Mtu,
        memory: &mut impl Memory,
    ) -> Result<(), Failure> {
        if std::mem::take(&mut self.refused) {
            // An unsent NAK is now wrong, but the ACK that it stood in for is still owed.
            self.reply = self.reply.and(Some(Syndrome::ACK));
        }
        match self.execute(cx, inbox, packet, mtu, memory) {
            Ok(()) => {}
            Err(Refusal::NotReady) => {
                cx.shared.counters.out_of_buffer += 1;
                self.refuse(Syndrome::ReceiverNotReady(self.rnr_delay));
            }
            Err(Refusal::Fatal(failure)) => return Err(self.fail(cx, failure)),
        }
        Ok(())
    }

    fn refuse(&mut self, syndrome: Syndrome) {
        (self.reply, self.refused) = (Some(syndrome), true);
    }

    fn fail(&mut self, cx: &mut Context<'_>, failure: Failure) -> Failure {
        cx.shared.counters.count_refusal(failure);
        self.refuse(Syndrome::Nak(failure.nak()));
        failure
    }

    #[inline]
    fn execute(
        &mut self,
        cx: &mut Context<'_>,
        inbox: &mut Inbox,
        packet: &Packet<'_>,
        mtu: Mtu,
        memory: &mut impl Memory,
    ) -> Result<(), Refusal> {
        match packet.header.operation {
            Operation::ReadRequest(target) => {
                if target.len > limits::MESSAGE {
                    return Err(Invalid::Length.into());
                }
                self.make_room_for_fetch(cx.now, inbox)?;
                cx.resolve(target, 0, target.len, Access::REMOTE_READ)?;
                self.push_fetch(target, Answer::Data, mtu);
            }
            Operation::Atomic { address, key, atomic } => {
                self.make_room_for_fetch(cx.now, inbox)?;
                let target = Reth { address, key, len: 8 };
                let word = resolve_word(cx, target, Access::REMOTE_ATOMIC)?;
                self.push_fetch(target, Answer::Original(memory.atomic(word, atomic)?), mtu);
            }
            Operation::AtomicWrite(target) => {
                self.make_room_for_fetch(cx.now, inbox)?;
                if (target.len, packet.payload.len()) != (8, 8) {
                    return Err(Invalid::Length.into());
                }
                let mut bytes = [0; 8];
                packet.payload.copy_to(&mut bytes);
                memory.store(resolve_word(cx, target, Access::REMOTE_WRITE)?, bytes)?;
                self.push_fetch(target, Answer::Nothing, mtu);
            }
            _ => {
                inbox.accept(cx, packet, mtu, memory)?;
                self.expected += 1;
                self.msn = self.msn.wrapping_add(inbox.is_between_messages().into());
                if packet.header.bth.ack_request {
                    self.reply = Some(Syndrome::ACK);
                }
            }
        }
        Ok(())
    }

    /// A requester that keeps to its limit asks for more only once the oldest has been answered.
    fn make_room_for_fetch(&mut self, now: Instant, inbox: &Inbox) -> Result<(), Invalid> {
        if !inbox.is_between_messages() {
            return Err(Invalid::OpcodeOrder);
        }
        if self.fetches.len() == self.max_fetches {
            let oldest = self.fetches.pop_front_if(|oldest| oldest.answered);
            let end = oldest.ok_or(Invalid::TooManyReads)?.end;
            // Its packets would otherwise be the only ones that cannot be sent again.
            if let Some(outflow) =
                self.outflow.as_mut().filter(|outflow| outflow.ledger.oldest() < end)
            {
                outflow.retire(now, end);
            }
            self.answering = self.answering.saturating_sub(1);
            self.skip_answered();
        }
        // Many queue pairs never see a READ, so the table is allocated on the first.
        self.fetches.reserve_exact(self.max_fetches - self.fetches.len());
        Ok(())
    }

    fn push_fetch(&mut self, target: Reth, answer: Answer, mtu: Mtu) {
        let first = self.expected;
        let end = first + u64::from(mtu.packets(target.len));
        (self.expected, self.msn) = (end, self.msn.wrapping_add(1));
        self.fetches.push_back(Fetch {
            first,
            end,
            target,
            answer,
            msn: self.msn,
            from: first,
            next: first,
            until: end,
            answered: false,
        });
        if let Some(outflow) = &mut self.outflow {
            outflow.backlog += if matches!(answer, Answer::Data) { target.len.into() } else { 0 };
        }
        // The response acknowledges all that came before.
        self.reply = None;
    }

    /// Answers again without executing again. A request that matches nothing remembered is dropped.
    fn handle_duplicate(&mut self, sequence: u64, operation: &Operation, mtu: Mtu) {
        if !matches!(
            operation,
            Operation::ReadRequest(_) | Operation::Atomic { .. } | Operation::AtomicWrite(_)
        ) {
            self.reply.get_or_insert(Syndrome::ACK);
            return;
        }
        if let Some(outflow) = &mut self.outflow {
            if !outflow.ledger.has_arrived(sequence) {
                outflow.ledger.recall(sequence);
            }
            outflow.fruitless_probes = 0;
            return outflow.ledger.probe();
        }
        let index = self.fetches.partition_point(|fetch| fetch.end <= sequence);
        let Some(fetch) = self.fetches.get_mut(index).filter(|fetch| fetch.first <= sequence)
        else {
            return;
        };
        let packets = match (*operation, fetch.answer) {
            (Operation::Atomic { .. }, Answer::Original(_))
            | (Operation::AtomicWrite(_), Answer::Nothing) => 1,
            (Operation::ReadRequest(again), Answer::Data) => {
                let offset = (sequence - fetch.first) as u32 * mtu.bytes();
                let address = fetch.target.address.wrapping_add(offset.into());
                if (again.key, again.address) != (fetch.target.key, address)
                    || again.len > fetch.target.len - offset
                {
                    return;
                }
                mtu.packets(again.len)
            }
            _ => return,
        };
        (fetch.from, fetch.next) = (sequence, sequence);
        fetch.until = sequence + u64::from(packets);
        self.answering = self.answering.min(index);
    }

    fn skip_answered(&mut self) {
        let rest = self.fetches.range(self.answering..);
        self.answering += rest.take_while(|fetch| fetch.next == fetch.until).count();
    }

    #[inline]
    pub(super) fn owes_response(&self) -> bool {
        self.answering < self.fetches.len()
            || self.outflow.as_ref().is_some_and(|outflow| outflow.ledger.has_resend())
    }

    /// An ACK that overtook a response would tell a standard requester that the response was lost.
    #[inline]
    pub(super) fn owes_reply(&self) -> bool {
        self.reply.is_some() && (self.intake.is_some() || !self.owes_response())
    }

    /// Drops the responses that are owed. The ACK that they would have implied is owed instead.
    pub(super) fn stop_responding(&mut self) {
        if self.owes_response() {
            self.reply.get_or_insert(Syndrome::ACK);
        }
        self.fetches.clear();
        (self.answering, self.outflow) = (0, None);
    }

    /// A queue pair that has failed hears no report. So what it owes leaves in the standard way.
    pub(super) fn end_extension(&mut self, shared: &mut Resources) {
        if let Some(intake) = self.intake.take() {
            self.reply = self.reply.or(intake.is_report_due.then_some(Syndrome::ACK));
            intake.close(shared);
        }
        self.hurry();
    }

    /// Lets the responses that are owed leave without a window, and with nobody to send them again.
    pub(super) fn hurry(&mut self) {
        (self.outflow, self.reported) = (None, None);
    }

    /// Takes the ACK or NAK that is owed, with its sequence number. A report does for an ACK.
    #[inline]
    pub(super) fn take_reply(&mut self) -> Option<(u64, Operation)> {
        let owed = self.owes_reply();
        let syndrome = self.reply.take_if(|_| owed)?;
        if let Some(intake) = self.intake.as_mut().filter(|_| syndrome == Syndrome::ACK) {
            intake.is_report_due = true;
            return None;
        }
        let sequence = self.expected - u64::from(syndrome == Syndrome::ACK);
        Some((sequence, Operation::Acknowledge(Aeth { syndrome, msn: self.msn })))
    }
}

/// The host address of the eight aligned bytes that `target` names.
fn resolve_word(cx: &Context<'_>, target: Reth, needs: Access) -> Result<u64, Failure> {
    let word = cx.resolve(target, 0, 8, needs)?.host_address;
    if (target.address | word).is_multiple_of(8) {
        Ok(word)
    } else {
        Err(Invalid::Misaligned.into())
    }
}
