//! Runs and trains: packets that are handled together as long as none needs a decision.

use super::Responder;
use crate::memory::{Access, Memory, Payloads, Source};
use crate::roce::inbox::Inbox;
use crate::roce::port::Flow;
use crate::roce::resources::Context;
use crate::roce::{Outlet, Transmit};
use crate::wire::roce::{Bth, Mtu, Operation, PlainSend, Position, Psn, Reth, Syndrome};

impl Responder {
    /// Executes the next packets of a SEND or a WRITE, short of its last. Returns how many.
    #[inline]
    pub(in crate::roce) fn handle_run(
        &mut self,
        cx: &mut Context<'_>,
        inbox: &mut Inbox,
        (bth, payloads): (&Bth, impl Payloads),
        mtu: Mtu,
        memory: &mut impl Memory,
    ) -> u32 {
        self.take_from(cx, bth.psn, |cx| {
            inbox.accept_run(cx, (bth.opcode.is_write_middle(), payloads), mtu, memory)
        })
    }

    /// Executes whole WRITEs, each of one packet. Returns how many.
    #[inline]
    pub(in crate::roce) fn handle_train<'a>(
        &mut self,
        cx: &mut Context<'_>,
        inbox: &Inbox,
        (bth, writes): (&Bth, impl Iterator<Item = (Reth, &'a [u8])>),
        mtu: Mtu,
        memory: &mut impl Memory,
    ) -> u32 {
        let taken = self.take_from(cx, bth.psn, |cx| inbox.accept_train(cx, writes, mtu, memory));
        self.msn = self.msn.wrapping_add(taken);
        taken
    }

    /// Executes a packet of a plain SEND. Returns whether it could.
    #[inline(always)]
    pub(in crate::roce) fn handle_plain_send(
        &mut self,
        cx: &mut Context<'_>,
        inbox: &mut Inbox,
        send: &PlainSend<'_>,
        mtu: Mtu,
        memory: &mut impl Memory,
    ) -> bool {
        let taken = self.take_from(
            cx,
            send.bth.psn,
            #[inline(always)]
            |cx| inbox.accept_plain_send(cx, send, mtu, memory).into(),
        );
        if taken > 0 {
            self.msn = self.msn.wrapping_add(send.position.is_last().into());
            if send.bth.ack_request {
                self.reply = Some(Syndrome::ACK);
            }
        }
        taken > 0
    }

    /// If `first` is due and nothing else waits, counts the packets that `accept` takes from there on.
    #[inline(always)]
    fn take_from(
        &mut self,
        cx: &mut Context<'_>,
        first: Psn,
        accept: impl FnOnce(&mut Context<'_>) -> u32,
    ) -> u32 {
        let is_in_order = self.intake.as_ref().is_none_or(|intake| intake.is_in_order());
        if first != Psn::of(self.expected) || self.refused || !is_in_order {
            return 0;
        }
        let taken = accept(cx);
        self.expected += u64::from(taken);
        if let Some(intake) = self.intake.as_mut().filter(|_| taken > 0) {
            intake.on_run(cx, self.expected);
        }
        taken
    }

    /// Follows a packet of a READ response with up to `most` more. Returns how many.
    ///
    /// Memory that has gone is left to [`poll_response`](Self::poll_response), which finds the packet to refuse.
    #[inline]
    pub(in crate::roce) fn poll_run(
        &mut self,
        cx: &Context<'_>,
        flow: &Flow,
        most: u32,
        outlet: &mut impl Outlet,
    ) -> u32 {
        // The third packet may start a chunk.
        let amid = self.fetches.get_mut(self.answering).filter(|it| it.next > it.from + 2);
        let Some(fetch) = amid else { return 0 };
        let run = self.outflow.as_ref().map_or(Some((most, flow.path)), |outflow| outflow.run());
        let Some((count, path)) = run else { return 0 };
        let (count, mtu) =
            (count.min(most).min((fetch.until - 1 - fetch.next) as u32), flow.mtu.bytes());
        let offset = (fetch.next - fetch.first) as u32 * mtu;
        let Ok(span) = cx.resolve(fetch.target, offset, count * mtu, Access::REMOTE_READ) else {
            return 0;
        };
        let (spans, middle) =
            ([span], Operation::ReadResponse { position: Position::Middle, aeth: None });
        let packet = flow.packet(fetch.next, middle, Source::new(&[], &spans, 0, mtu));
        let sent = outlet.send_run(Transmit { path, ..packet }, count).unwrap_or(0);
        fetch.next += u64::from(sent);
        if let Some(outflow) = self.outflow.as_mut().filter(|_| sent > 0) {
            outflow.on_run(cx.now, sent, mtu);
        }
        sent
    }
}
