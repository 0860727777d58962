//! The RC responder: executes each request once and in order, and answers it.

use std::collections::VecDeque;

use super::inbox::{Inbox, Refusal};
use super::port::{Flow, Step};
use super::resources::Context;
use super::{Failure, Invalid, Outlet, ReceiveSettings, limits};
use crate::memory::{Access, Memory, Source};
use crate::wire::roce::{Aeth, Mtu, Nak, Operation, Packet, Position, Reth, RnrDelay, Syndrome};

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
        packet: &Packet<'_>,
        mtu: Mtu,
        memory: &mut impl Memory,
    ) -> Result<(), Failure> {
        let sequence = packet.header.bth.psn.widen(self.expected);
        if sequence < self.expected {
            cx.shared.counters.duplicate_request += 1;
            self.handle_duplicate(sequence, &packet.header.operation, mtu);
            return Ok(());
        }
        if sequence > self.expected {
            cx.shared.counters.out_of_sequence += 1;
            if !self.refused {
                self.refuse(Syndrome::Nak(Nak::Sequence));
            }
            return Ok(());
        }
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
                self.make_room_for_fetch(inbox)?;
                cx.resolve(target, 0, target.len, Access::REMOTE_READ)?;
                self.push_fetch(target, Answer::Data, mtu);
            }
            Operation::Atomic { address, key, atomic } => {
                self.make_room_for_fetch(inbox)?;
                let target = Reth { address, key, len: 8 };
                let word = resolve_word(cx, target, Access::REMOTE_ATOMIC)?;
                self.push_fetch(target, Answer::Original(memory.atomic(word, atomic)?), mtu);
            }
            Operation::AtomicWrite(target) => {
                self.make_room_for_fetch(inbox)?;
                if (target.len, packet.payload.len()) != (8, 8) {
                    return Err(Invalid::Length.into());
                }
                let mut bytes = [0; 8];
                bytes
                    .iter_mut()
                    .zip(packet.payload.parts().flatten())
                    .for_each(|(to, from)| *to = *from);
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
    fn make_room_for_fetch(&mut self, inbox: &Inbox) -> Result<(), Invalid> {
        if !inbox.is_between_messages() {
            return Err(Invalid::OpcodeOrder);
        }
        if self.fetches.len() == self.max_fetches {
            self.fetches.pop_front_if(|oldest| oldest.answered).ok_or(Invalid::TooManyReads)?;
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
    }

    /// An ACK that overtook a response would tell the requester that the response was lost.
    #[inline]
    pub(super) fn owes_reply(&self) -> bool {
        self.reply.is_some() && !self.owes_response()
    }

    /// Drops the responses that are owed. The ACK that they would have implied is owed instead.
    pub(super) fn stop_responding(&mut self) {
        if self.owes_response() {
            self.reply.get_or_insert(Syndrome::ACK);
        }
        self.fetches.clear();
        self.answering = 0;
    }

    /// Sends one packet of a READ or atomic response.
    #[inline]
    pub(super) fn poll_response(
        &mut self,
        cx: &mut Context<'_>,
        flow: &Flow,
        outlet: &mut impl Outlet,
    ) -> Result<Step, Failure> {
        let Some(fetch) = self.fetches.get_mut(self.answering) else {
            return Ok(Step::Idle);
        };
        if !outlet.has_room(flow.peer.route) {
            return Ok(Step::Blocked);
        }
        match respond(cx, flow, fetch, outlet) {
            Ok(step) => {
                fetch.next += 1;
                fetch.answered |= fetch.next == fetch.end;
                self.skip_answered();
                Ok(step)
            }
            // The region may have been freed in good faith, and this be a stale repeat. So refuse
            // the repeat alone: a requester that has moved on ignores the NAK.
            Err(failure) if fetch.answered => {
                let aeth = Aeth { syndrome: Syndrome::Nak(failure.nak()), msn: fetch.msn };
                let nak = flow.packet(fetch.next, Operation::Acknowledge(aeth), Source::default());
                fetch.next = fetch.until;
                self.skip_answered();
                Ok(Step::send(outlet, &nak)?)
            }
            Err(failure) => {
                // The NAK takes the place of the packet that cannot be read.
                self.expected = fetch.next;
                self.stop_responding();
                Err(self.fail(cx, failure))
            }
        }
    }

    /// Takes the ACK or NAK that is owed, with its sequence number.
    #[inline]
    pub(super) fn take_reply(&mut self) -> Option<(u64, Operation)> {
        let owed = self.owes_reply();
        let syndrome = self.reply.take_if(|_| owed)?;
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

/// Memory is checked again for every packet, since its region may have gone in between.
#[inline]
fn respond(
    cx: &Context<'_>,
    flow: &Flow,
    fetch: &Fetch,
    outlet: &mut impl Outlet,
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
        return Ok(Step::send(outlet, &flow.packet(fetch.next, operation, Source::default()))?);
    }
    let offset = (fetch.next - fetch.first) as u32 * flow.mtu.bytes();
    let len = (fetch.target.len - offset).min(flow.mtu.bytes());
    let spans = [cx.resolve(fetch.target, offset, len, Access::REMOTE_READ)?];
    let position = Position::new(fetch.next == fetch.from, fetch.next + 1 == fetch.until);
    let aeth = (position != Position::Middle).then_some(aeth);
    let operation = Operation::ReadResponse { position, aeth };
    Ok(Step::send(outlet, &flow.packet(fetch.next, operation, Source::new(&[], &spans, 0, len)))?)
}
