//! Where a stream's packets wait for their turn, so that memory is still written in order.

use super::port::{Flow, Step};
use super::resources::{Context, Resources};
use super::{Incoming, Outlet, limits};
use crate::congestion::FlowId;
use crate::delivery::{Reorder, Standing, Witness};
use crate::wire::extension::{Message, Mishap, Report, Stream};
use crate::wire::roce::{Header, Mtu, Packet, Psn, Qpn};

const MIN_SHARE: usize = 4;

/// A copy of an early packet.
#[derive(Debug)]
pub(super) struct Kept {
    header: Header,
    len: usize,
    /// Empty if payloads are skipped.
    bytes: Vec<u8>,
}

impl Kept {
    pub(super) fn packet(&self) -> Packet<'_> {
        static ZEROS: [u8; Mtu::MAX.bytes() as usize] = [0; _];
        let payload = if self.bytes.is_empty() { &ZEROS[..self.len] } else { &self.bytes };
        Packet { header: self.header, payload: payload.into() }
    }
}

/// The room for early packets, which all queue pairs of a device share.
#[derive(Debug, Default)]
pub(super) struct Pool {
    #[allow(clippy::vec_box, reason = "the boxes move to and from the streams")]
    spare: Vec<Box<Kept>>,
    in_use: usize,
    /// The streams that have any.
    users: usize,
}

impl Pool {
    /// How far ahead each stream may be. Without that, the packets that fill holes would find it full.
    fn share(&self) -> u64 {
        (limits::EARLY_PACKETS as usize / (self.users + 1)).max(MIN_SHARE) as u64
    }

    fn copy(&mut self, packet: &Packet<'_>, skips_payload: bool) -> Option<Box<Kept>> {
        if self.in_use >= limits::EARLY_PACKETS as usize {
            return None;
        }
        let header = packet.header;
        let mut kept = self
            .spare
            .pop()
            .unwrap_or_else(|| Box::new(Kept { header, len: 0, bytes: Vec::new() }));
        (kept.header, self.in_use) = (header, self.in_use + 1);
        kept.bytes.clear();
        kept.len = packet.payload.len();
        if !skips_payload {
            kept.bytes.reserve_exact(kept.len);
            packet.payload.parts().for_each(|part| kept.bytes.extend_from_slice(part));
        }
        Some(kept)
    }

    pub(super) fn give_back(&mut self, kept: Box<Kept>) {
        self.in_use -= 1;
        self.spare.push(kept);
    }
}

/// The name of a stream for a congestion algorithm's receiver half.
#[inline]
pub(super) fn flow_id(qpn: Qpn, stream: Stream) -> FlowId {
    FlowId(qpn.get() | u32::from(stream == Stream::Responses) << 24)
}

/// The reverse of [`flow_id`].
pub(super) fn stream_of(flow: FlowId) -> (Qpn, Stream) {
    (Qpn::new(flow.0), if flow.0 >> 24 == 0 { Stream::Requests } else { Stream::Responses })
}

#[derive(Debug)]
pub(super) struct Intake {
    reorder: Reorder<Box<Kept>>,
    witness: Witness,
    mtu: u32,
    /// If not, an early packet is a sign of loss.
    is_sprayed: bool,
    pub(super) is_report_due: bool,
}

impl Intake {
    /// Its first report tells the sender from where the extension holds.
    pub(super) fn new(expected: u64, mtu: u32, is_sprayed: bool) -> Self {
        let reorder = Reorder::new(expected, Report::span(mtu));
        Self { reorder, witness: Witness::default(), mtu, is_sprayed, is_report_due: true }
    }

    /// Takes note of a packet, and keeps it if it is early.
    #[inline]
    pub(super) fn admit(
        &mut self,
        cx: &mut Context<'_>,
        sequence: u64,
        incoming: &Incoming<'_>,
    ) -> Standing {
        let (packet, is_marked) = (&incoming.packet, incoming.is_marked());
        let standing = self.reorder.standing(sequence);
        self.is_report_due |= packet.header.bth.ack_request || is_marked;
        match standing {
            Standing::Next => self.witness.on_arrival(cx.now, packet.header.bth.psn, is_marked),
            Standing::Early => {
                cx.shared.counters.out_of_sequence += 1;
                self.is_report_due |= !self.is_sprayed;
                let pool = &mut cx.shared.pool;
                let fits = packet.payload.len() <= self.mtu as usize
                    && sequence - self.reorder.expected() < pool.share();
                match fits.then(|| pool.copy(packet, cx.shared.tuning.skips_payloads)).flatten() {
                    Some(kept) => {
                        pool.users += usize::from(self.reorder.kept() == 0);
                        self.reorder.keep(sequence, kept);
                        self.witness.on_arrival(cx.now, packet.header.bth.psn, is_marked);
                    }
                    None => cx.shared.counters.dropped_too_early += 1,
                }
            }
            Standing::Beyond => cx.shared.counters.dropped_too_early += 1,
            Standing::Duplicate => {
                cx.shared.counters.duplicate_request += 1;
                self.witness.on_duplicate();
                self.is_report_due = true;
            }
        }
        standing
    }

    /// Whether no early packet waits.
    #[inline]
    pub(super) fn is_in_order(&self) -> bool {
        self.reorder.kept() == 0
    }

    /// All before `end` have come in order and unmarked, and have been taken.
    #[inline]
    pub(super) fn on_run(&mut self, cx: &mut Context<'_>, end: u64) {
        self.witness.on_arrival(cx.now, Psn::of(end - 1), false);
        self.advance_to(cx.shared, end);
    }

    /// The stream has got as far as `expected`. Returns that packet, if it has come.
    #[inline(always)]
    pub(super) fn advance_to(
        &mut self,
        shared: &mut Resources,
        expected: u64,
    ) -> Option<Box<Kept>> {
        let had_any = self.reorder.kept() > 0;
        let next = self.reorder.advance_to(expected, |stale| shared.pool.give_back(stale));
        shared.pool.users -= usize::from(had_any && self.reorder.kept() == 0);
        next.inspect(|next| self.is_report_due |= next.header.bth.ack_request)
    }

    pub(super) fn close(mut self, shared: &mut Resources) {
        self.advance_to(shared, u64::MAX);
    }

    pub(super) fn on_trim(&mut self, psn: Psn) {
        self.witness.note(psn, Mishap::Trimmed);
        self.is_report_due = true;
    }

    pub(super) fn on_probe(&mut self, number: u8) {
        self.witness.on_probe(number);
        self.is_report_due = true;
    }

    /// The link must have room.
    #[inline]
    pub(super) fn send_report(
        &mut self,
        cx: &mut Context<'_>,
        (flow, stream): (&Flow, Stream),
        outlet: &mut impl Outlet,
    ) -> Step {
        let (expected, mut bitmap, mut len) =
            (self.reorder.expected(), [0; Report::MAX_SPAN / 8], 0);
        for ahead in self.reorder.early().map(|early| (early - expected) as usize) {
            bitmap[ahead / 8] |= 1 << (ahead % 8);
            len = ahead / 8 + 1;
        }
        let half = cx.receiver.map(|half| cx.shared.receivers.get(half));
        let feedback = half.map(|half| half.feedback(flow_id(cx.qpn, stream))).unwrap_or_default();
        self.is_report_due = false;
        let room = Some(cx.shared.pool.share())
            .filter(|&share| share < Report::span(self.mtu).into())
            .unwrap_or(0) as u16;
        self.witness.report(cx.now, Psn::of(expected), |report| {
            let message = Message::Report(
                stream,
                Report { bitmap: &bitmap[..len], feedback, room, ..report },
            );
            flow.send_message(flow.path, &message, outlet)
        })
    }
}
