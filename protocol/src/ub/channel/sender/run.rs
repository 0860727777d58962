//! Packets from the middle of a Write, which leave together as long as none needs a decision.

use super::Sender;
use super::content::{Scratch, content};
use crate::ub::channel::{Ends, Transactions};
use crate::ub::shared::Context;
use crate::ub::{Outlet, Transmit, limits};
use crate::wire::Sealed;
use crate::wire::ub::Header;

impl Sender {
    /// A quick test for [`poll_run`](Self::poll_run). A tag is made for each packet, so those have none.
    #[inline(always)]
    pub(in crate::ub::channel) fn may_have_run(&self, ends: &Ends) -> bool {
        self.ledger.is_amid_chunk() && self.outbox.backlog() > ends.mtu.into() && !self.tags
    }

    /// Follows a packet with up to `most` more. Returns how many.
    #[inline(never)]
    pub(in crate::ub::channel) fn poll_run(
        &mut self,
        cx: &mut Context<'_>,
        (above, ends): (&Transactions, &Ends),
        most: u32,
        outlet: &mut impl Outlet,
    ) -> u32 {
        let Some((mut piece, left)) = self.outbox.middle(ends.mtu) else { return 0 };
        let span = u64::from(limits::WINDOW) - 1;
        // No backlog puts off an acknowledgement here.
        let Some((room, path)) = self.ledger.run(span, self.unanswered_run.0, 0) else { return 0 };
        let (mut transaction, mut scratch) = (None, Scratch::default());
        let content = content(cx, above, ends.index, &piece, &mut transaction, &mut scratch);
        let Some(Ok(payload)) = content else { return 0 };
        let rtph = ends.rtph(self.ledger.fresh(), piece.msn);
        let header = Header::Reliable { rtph, is_last: false, wants_ack: false, transaction };
        let (route, traffic_class) = (&ends.route, self.traffic_class);
        let packet = &mut Transmit { route, path, traffic_class, tag: None, header, payload };
        let count = if packet.header.leads_run() { left.min(room).min(most) } else { 0 };
        let sent @ 1.. = outlet.send_run(packet, count) else { return 0 };

        for _ in 0..sent {
            self.sent.push_back(piece);
            piece.cut.offset += ends.mtu;
        }
        let bytes = sent * ends.mtu;
        self.outbox.skip(bytes);
        self.ledger.on_run(cx.now, (sent, ends.mtu), self.outbox.backlog());
        self.unanswered_run.0 += sent;
        cx.shared.counters.ub_tx_bytes += u64::from(bytes);
        sent
    }
}
