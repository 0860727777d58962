//! A channel's receiving side: placing what is early, handing packets up in order, and acknowledging.

mod run;

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::outbox::{MSN_MASK, Outbox};
use super::sender::Sender;
use super::{Ends, Transactions, extension};
use crate::Instant;
use crate::congestion::Feedback;
use crate::delivery::{Reorder, Standing, Witness};
use crate::memory::{Memory, Source};
use crate::ub::initiator::{Attempt, Outcome, Ticket};
use crate::ub::shared::Context;
use crate::ub::target::{Arrival, Claim, Payload, Reply};
use crate::ub::{Incoming, Outlet, limits};
use crate::wire::Chunks;
use crate::wire::extension::{Message, Mishap, Report, Stream};
use crate::wire::roce::Psn;
use crate::wire::ub::{Ack, Answer, Bitmap, Header, Opcode, Transaction, Verdict};

/// How long a packet that asks for no acknowledgement may go without one.
const ACK_DELAY: Duration = Duration::from_millis(1);

/// What a channel keeps track of beyond a hole even when others have taken all that they share.
const OWN_EARLY_PACKETS: usize = 32;

/// What the peer wants done about a gap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OnGap {
    /// Keep the packets beyond it, and send TPSACKs.
    Report,
    /// The same, but only when asked, since a gap is nothing unusual.
    ReportLater,
    /// Keep them, and say nothing.
    Wait,
    /// Drop them, and send one TPNAK.
    Refuse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Debt {
    None,
    By(Instant),
    Now,
}

/// A data packet without its PSN and payload.
#[derive(Clone, Copy, Debug)]
struct Label<T> {
    msn: u32,
    is_last: bool,
    transaction: Option<T>,
}

#[derive(Debug)]
pub(in crate::ub) struct Early {
    label: Label<Transaction>,
    /// The number of bytes that were placed, or a copy of those that could not be.
    payload: Result<u32, Box<[u8]>>,
    wants_ack: bool,
}

/// The operation whose packets are being handed up.
#[derive(Clone, Copy, Debug)]
struct Operation {
    msn: u32,
    bytes: u32,
    /// It has been refused or given up, so its other packets mean nothing.
    is_over: bool,
}

#[derive(Debug)]
pub(super) struct Receiver {
    /// With each packet's key among the device's early ones.
    reorder: Reorder<u32>,
    /// If the channel has the extension.
    pub(super) witness: Option<Witness>,
    pub(super) on_gap: OnGap,
    current: Option<Operation>,
    /// By TPMSN, the receives of the Sends that have partly come.
    claims: FxHashMap<u32, Claim>,
    debt: Debt,
    /// Whether the gap at the expected packet has had its TPNAK, if it needs one.
    gap: Option<bool>,
    /// The TAACKs handed up so far that report no success.
    pub(super) refusals: u32,
}

impl Receiver {
    pub(super) fn new(first: Psn) -> Self {
        Self {
            reorder: Reorder::new(first.first_sequence(), limits::WINDOW),
            witness: None,
            on_gap: OnGap::Report,
            current: None,
            claims: FxHashMap::default(),
            debt: Debt::None,
            gap: None,
            refusals: 0,
        }
    }

    #[inline]
    pub(super) fn standing(&self, psn: Psn) -> (u64, Standing) {
        let sequence = psn.widen(self.reorder.expected());
        (sequence, self.reorder.standing(sequence))
    }

    /// Returns whether the packet is a plausible one of this channel.
    #[inline]
    pub(super) fn handle_data(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        memory: &mut impl Memory,
        (ends, sender): (&Ends, &mut Sender),
        incoming: &Incoming<'_>,
        outlet: &mut impl Outlet,
    ) -> bool {
        let packet = incoming.packet;
        let Header::Reliable { rtph, is_last, wants_ack, transaction } = &packet.header else {
            return false;
        };
        let label = Label { msn: rtph.msn, is_last: *is_last, transaction: transaction.as_ref() };
        let (sequence, standing) = self.standing(rtph.psn);
        let counters = &mut cx.shared.counters;
        let is_one_too_many = standing == Standing::Next && sender.outbox.is_full();
        if standing == Standing::Beyond
            || packet.payload.len() > ends.mtu as usize
            || is_one_too_many
        {
            counters.ub_dropped_invalid += 1;
            return false;
        }
        let mut is_urgent = *wants_ack;
        match &mut self.witness {
            Some(witness) if standing == Standing::Duplicate => witness.on_duplicate(),
            Some(witness) => {
                witness.on_arrival(cx.now, rtph.psn, incoming.is_marked());
                is_urgent |= incoming.is_marked();
            }
            None => {}
        }
        match standing {
            Standing::Next => {
                self.gap = None;
                let (outbox, payload) = (&mut sender.outbox, Payload::Here(&packet.payload));
                if let Some(reply) = self.hand_up(cx, above, memory, (ends, outbox), label, payload)
                {
                    sender.reply(cx, &above.targets, ends, reply, outlet);
                }
                if let Some(key) = self.reorder.advance() {
                    let outbox = &mut sender.outbox;
                    is_urgent |= self.hand_up_early(cx, above, memory, (ends, outbox), key);
                }
            }
            Standing::Early => {
                counters.ub_out_of_order += 1;
                if self.on_gap == OnGap::Refuse {
                    is_urgent = !*self.gap.get_or_insert(false);
                } else {
                    self.keep(
                        cx,
                        above,
                        memory,
                        ends,
                        (sequence, label, *wants_ack),
                        packet.payload,
                    );
                    is_urgent = self.on_gap == OnGap::Report
                        || (is_urgent && self.on_gap == OnGap::ReportLater);
                }
            }
            _ => (counters.ub_duplicates, is_urgent) = (counters.ub_duplicates + 1, true),
        }
        self.debt = match self.debt {
            _ if is_urgent => Debt::Now,
            Debt::None => Debt::By(cx.now + ACK_DELAY),
            debt => debt,
        };
        true
    }

    /// Hands up the kept packets that are in order now, of which the first has this key. Returns
    /// whether they call for an acknowledgement.
    #[inline(never)]
    fn hand_up_early(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        memory: &mut impl Memory,
        (ends, outbox): (&Ends, &mut Outbox),
        first: u32,
    ) -> bool {
        let (mut next, mut is_urgent) = (Some(first), self.on_gap != OnGap::ReportLater);
        while let Some(key) = next {
            let early = cx.shared.early_packets.remove(key as usize);
            is_urgent |= early.wants_ack;
            let Label { msn, is_last, transaction } = &early.label;
            let label = Label { msn: *msn, is_last: *is_last, transaction: transaction.as_ref() };
            let kept = Chunks::from(early.payload.as_ref().err().map_or(&[][..], |bytes| bytes));
            let payload = match &early.payload {
                Ok(len) => Payload::Placed(*len),
                Err(_) => Payload::Here(&kept),
            };
            if let Some(reply) = self.hand_up(cx, above, memory, (ends, outbox), label, payload) {
                outbox.reply(reply);
            }
            next = self.reorder.advance();
        }
        is_urgent
    }

    /// Places a packet that lies beyond a hole, or copies it, or else leaves it to be sent again.
    #[inline(never)]
    fn keep(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        memory: &mut impl Memory,
        ends: &Ends,
        (sequence, Label { msn, is_last, transaction }, wants_ack): (
            u64,
            Label<&Transaction>,
            bool,
        ),
        bytes: Chunks<'_>,
    ) {
        let has_room = cx.shared.early_packets.len() < limits::EARLY_PACKETS as usize;
        if !has_room && self.reorder.kept() >= OWN_EARLY_PACKETS {
            return;
        }
        let is_placed = match transaction {
            _ if self.current.is_some_and(|current| current.msn == msn && current.is_over) => true,
            Some(Transaction::Request(request)) => {
                let mut claim = self.claims.remove(&msn);
                let placed =
                    above.targets.place_early(cx, memory, (ends.eid, request), bytes, &mut claim);
                self.claims.extend(claim.map(|claim| (msn, claim)));
                placed.is_ok()
            }
            Some(Transaction::Answer(answer)) if answer.opcode != Opcode::TAACK => {
                above.initiators.place(cx.regions, memory, (ends.index, answer), &bytes).is_ok()
            }
            _ => true,
        };
        let payload = match is_placed {
            true => Ok(bytes.len() as u32),
            false if has_room || bytes.len() <= limits::INLINE as usize => {
                Err(bytes.to_vec().into())
            }
            false => return,
        };

        let label = Label { msn, is_last, transaction: transaction.copied() };
        let key = cx.shared.early_packets.insert(Early { label, payload, wants_ack });
        self.reorder.keep(sequence, key as u32);
    }

    /// Returns the answer to a request that ends here.
    #[inline(always)]
    fn hand_up(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        memory: &mut impl Memory,
        (ends, outbox): (&Ends, &mut Outbox),
        Label { msn, is_last, transaction }: Label<&Transaction>,
        payload: Payload<'_>,
    ) -> Option<Reply> {
        if let Some(unfinished) = self.current.take_if(|current| current.msn != msn)
            && let Some(claim) = self.claims.remove(&unfinished.msn)
        {
            above.targets.receives.give_back(cx, claim);
        }
        let is_first = self.current.is_none();
        let Operation { bytes: offset, is_over, .. } =
            self.current.unwrap_or(Operation { msn, bytes: 0, is_over: false });
        let bytes = offset.saturating_add(payload.len());
        let mut claim = if self.claims.is_empty() { None } else { self.claims.remove(&msn) };
        let mut reply = None;
        let is_over = match transaction.filter(|_| !is_over) {
            None => true,
            Some(Transaction::Request(request)) => {
                let arrival =
                    Arrival { from: ends.eid, request, payload, is_first, is_last, offset };
                reply = above.targets.execute(cx, memory, &arrival, &mut claim);
                reply.is_some()
            }
            Some(Transaction::Answer(answer)) => {
                let outcome = match (answer.opcode, answer.verdict, payload) {
                    (Opcode::TAACK, verdict, _) => Some(verdict.into()),
                    (_, Verdict::Success { .. }, Payload::Here(part)) => {
                        let placed =
                            above.initiators.place(cx.regions, memory, (ends.index, answer), part);
                        placed.err().map(Outcome::Failed)
                    }
                    (_, Verdict::Success { .. }, Payload::Placed(_)) => None,
                    // An atomic that may have been executed is never sent again.
                    _ => Some(Verdict::Abort.into()),
                };
                let outcome = outcome.or(is_last.then_some(Outcome::Executed(Some(bytes))));
                if let Some(outcome) = outcome {
                    self.conclude(cx, above, (ends, outbox), answer, outcome);
                }
                outcome.is_some()
            }
        };
        self.current = Some(Operation { msn, bytes, is_over }).filter(|_| !is_last);
        match claim {
            Some(claim) if is_over || is_last => above.targets.receives.give_back(cx, claim),
            Some(claim) => drop(self.claims.insert(msn, claim)),
            None => {}
        }
        reply
    }

    #[inline(always)]
    fn conclude(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        (ends, outbox): (&Ends, &mut Outbox),
        answer: &Answer,
        outcome: Outcome,
    ) {
        let more = match (answer.opcode, answer.verdict) {
            (Opcode::TAACK, Verdict::Success { more }) => more.into(),
            (Opcode::TAACK, _) => {
                self.refusals = (self.refusals + 1) & MSN_MASK;
                0
            }
            _ => 0,
        };
        for nth in 0..=more {
            let ticket = Ticket { tassn: answer.tassn.wrapping_add(nth), ..Ticket::of(answer) };
            let attempt = Attempt { ticket, channel: ends.index, msn: None };
            outbox.conclude(cx, &mut above.initiators, attempt, outcome);
        }
    }

    #[inline]
    pub(super) fn owes_ack(&self) -> bool {
        self.debt == Debt::Now
    }

    /// Makes a delayed acknowledgement due.
    pub(super) fn hurry(&mut self) {
        if self.debt != Debt::None {
            self.debt = Debt::Now;
        }
    }

    pub(super) fn on_probe(&mut self, number: u8) {
        self.witness.iter_mut().for_each(|witness| witness.on_probe(number));
        self.debt = Debt::Now;
    }

    pub(super) fn on_trim(&mut self, psn: Psn) {
        if let Some(witness) = &mut self.witness {
            witness.note(psn, Mishap::Trimmed);
            self.debt = Debt::Now;
        }
    }

    /// Sends an acknowledgement, for which the link must have room. Its TPMSN counts our `refusals`.
    #[inline]
    pub(super) fn send_ack(
        &mut self,
        now: Instant,
        ends: &Ends,
        (refusals, feedback): (u32, Feedback),
        outlet: &mut impl Outlet,
    ) {
        let last = self.reorder.expected() - 1;
        let (sequence, ack) = match self.reorder.early().next_back() {
            _ if self.gap == Some(false) => (last + 1, Ack::Gap),
            Some(highest) if self.on_gap != OnGap::Wait => {
                let bits = self.reorder.early().map(|early| (early - last) as usize);
                (last, Ack::Selective(Bitmap::new(Psn::of(highest), bits.chain([0]))))
            }
            _ => (last, Ack::Plain),
        };
        let rtph = ends.rtph(sequence, refusals);
        match &mut self.witness {
            Some(witness) => witness.report(now, Psn::of(last + 1), |report| {
                let (congestion, feedback) = extension::split(feedback);
                let report = Message::Report(Stream::Requests, Report { feedback, ..report });
                ends.send(
                    outlet,
                    Header::Ack { rtph, ack, congestion },
                    report.emit(&mut [0; _]).into(),
                )
            }),
            None => {
                ends.send(outlet, Header::Ack { rtph, ack, congestion: None }, Source::default())
            }
        };
        (self.debt, self.gap) = (Debt::None, self.gap.map(|_| true));
    }

    #[inline]
    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        if let Debt::By(deadline) = self.debt { Some(deadline) } else { None }
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        if self.poll_timeout().is_some_and(|deadline| deadline <= now) {
            self.hurry();
        }
    }

    pub(super) fn trim(&mut self) {
        self.claims.shrink_to_fit();
        self.reorder.trim();
    }

    /// Gives back all that it holds of the device's.
    pub(super) fn close(mut self, cx: &mut Context<'_>, above: &mut Transactions) {
        self.reorder.advance_to(u64::MAX, |key| drop(cx.shared.early_packets.remove(key as usize)));
        self.claims.into_values().for_each(|claim| above.targets.receives.give_back(cx, claim));
    }
}
