//! Operations of one packet with nothing ahead of them, which skip the outbox and its turns.
//!
//! The packet is the same as by the long way. It only leaves before the bookkeeping, not after.

use super::Sender;
use super::content::{Scratch, payload_of};
use crate::Instant;
use crate::congestion::Permit;
use crate::memory::{Fault, Source};
use crate::ub::channel::Ends;
use crate::ub::channel::outbox::{Load, Piece};
use crate::ub::initiator::Cut;
use crate::ub::shared::Context;
use crate::ub::target::{Reply, Targets};
use crate::ub::{Outlet, Transmit};
use crate::wire::ub::{Header, Opcode, Transaction};

impl Sender {
    /// Sends a response at once if nothing is ahead of it, and otherwise queues it.
    #[inline(always)]
    pub(in crate::ub::channel) fn reply(
        &mut self,
        cx: &mut Context<'_>,
        targets: &Targets,
        ends: &Ends,
        reply: Reply,
        outlet: &mut impl Outlet,
    ) {
        let Reply { answer, len, body } = reply;
        let mut scratch = Scratch::default();
        if answer.opcode != Opcode::TAACK
            && self.is_clear(cx.now, ends, len, outlet)
            && let Ok(payload) = payload_of(cx, targets, body, (0, len), &mut scratch)
            && let content = (
                #[inline(always)]
                || Transaction::Answer(answer),
                payload,
            )
            && self
                .send_lone(
                    cx,
                    ends,
                    #[inline(always)]
                    || Load::Reply(reply),
                    content,
                    outlet,
                )
                .is_ok()
        {
            return;
        }
        self.outbox.reply(reply);
    }

    /// Whether an operation with `len` bytes of payload can leave now, as one packet that overtakes
    /// nothing. A tag could be had only by recording the packet first.
    #[inline(always)]
    pub(in crate::ub::channel) fn is_clear(
        &mut self,
        now: Instant,
        ends: &Ends,
        len: u32,
        outlet: &mut impl Outlet,
    ) -> bool {
        outlet.has_room(&ends.route)
            && len <= ends.mtu
            && !self.tags
            && !self.has_work()
            && self.has_span()
            && self.ledger.permit(now) == Permit::Now
    }

    /// Sends such an operation, and records it while it travels. Returns its TPMSN. After a fault,
    /// nothing has been sent or recorded.
    #[inline(always)]
    pub(in crate::ub::channel) fn send_lone(
        &mut self,
        cx: &mut Context<'_>,
        ends: &Ends,
        load: impl Fn() -> Load,
        (transaction, payload): (impl Fn() -> Transaction, Source<'_>),
        outlet: &mut impl Outlet,
    ) -> Result<u32, Fault> {
        let (run, has_fused) = self.unanswered_run;
        let wants_ack = has_fused || run + 1 >= self.ledger.ack_interval();
        let (msn, len) = (self.outbox.next_msn(), payload.len() as u32);
        self.ledger.on_message(cx.now, len);
        outlet.send(&Transmit {
            route: &ends.route,
            path: self.ledger.next_path(cx.now),
            traffic_class: self.traffic_class,
            tag: None,
            header: Header::Reliable {
                rtph: ends.rtph(self.ledger.fresh(), msn),
                is_last: true,
                wants_ack,
                transaction: Some(transaction()),
            },
            payload,
        })?;
        let load = load();
        cx.now = outlet.departure(cx.now);
        self.outbox.on_bypass(&load);
        let cut = Cut { offset: 0, len, is_last: true };
        self.sent.push_back(Piece { load, cut, msn, wants_ack });
        self.ledger.on_send(cx.now, 1, len, 0);
        self.timer.start(cx.now);
        self.unanswered_run = (if wants_ack { 0 } else { run + 1 }, false);
        cx.shared.counters.ub_tx_packets += 1;
        cx.shared.counters.ub_tx_bytes += u64::from(len);
        Ok(msn)
    }
}
