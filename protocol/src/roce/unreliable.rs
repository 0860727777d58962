//! UC and UD: no acknowledgements, so no window and no second try.

use super::inbox::{Inbox, Refusal};
use super::port::{Flow, Step};
use super::resources::Context;
use super::send_queue::{Abort, SendQueue};
use super::{Completion, CompletionKind, Incoming, Outlet, Status, Verb};
use crate::memory::Memory;
use crate::wire::roce::{Mtu, Operation, Packet, Psn};

/// The bytes before the payload in a UD receive buffer. They end with the packet's IP header.
pub const GRH_LEN: usize = 40;

/// Sends the oldest request packet by packet, and completes it when the link has the last.
#[derive(Debug, Default)]
pub(super) struct Streamer {
    /// Packets of the oldest request that have left.
    sent: u64,
    /// Requests that have not started must wait.
    pub(super) draining: bool,
}

impl Streamer {
    pub(super) fn is_drained(&self) -> bool {
        self.sent == 0
    }

    pub(super) fn poll_transmit(
        &mut self,
        cx: &mut Context<'_>,
        queue: &mut SendQueue,
        flow: &Flow,
        outlet: &mut impl Outlet,
    ) -> Result<Step, Abort> {
        let Some(request) = queue.get(0).filter(|_| !(self.draining && self.is_drained())) else {
            return Ok(Step::Idle);
        };
        if let Some(failure) = request.flaw {
            return Err(Abort::at(0, failure));
        }
        let mut flow = *flow;
        if let Verb::SendTo { to, .. } = request.detail.verb {
            (flow.peer.route, flow.peer.qpn) = (to.route, to.qpn);
        }
        if !outlet.has_room_for(flow.peer.route, flow.peer.qpn) {
            return Ok(Step::Blocked);
        }
        let sequence = request.detail.first + self.sent;
        let packet = queue.packet(cx, &flow, request, sequence, 1);
        let step = packet
            .and_then(|packet| Step::send(outlet, &packet))
            .map_err(|fault| Abort::at(0, fault))?;
        self.sent += 1;
        if sequence + 1 == request.detail.end {
            self.sent = 0;
            queue.complete(cx.shared, cx.qpn, Status::Success);
        }
        Ok(step)
    }
}

/// Takes a UC packet. After a gap the message is abandoned, and the next one starts afresh.
pub(super) fn handle_connected(
    cx: &mut Context<'_>,
    inbox: &mut Inbox,
    expected: &mut Psn,
    packet: &Packet<'_>,
    mtu: Mtu,
    memory: &mut impl Memory,
) {
    let psn = packet.header.bth.psn;
    let in_sequence = std::mem::replace(expected, Psn::new(psn.get() + 1)) == psn;
    let starts_message = matches!(
        packet.header.operation,
        Operation::Send { position, .. } | Operation::Write { position, .. } if position.is_first()
    );
    if starts_message || !in_sequence {
        inbox.abandon();
    }
    cx.shared.counters.out_of_sequence += u64::from(!in_sequence);
    if (starts_message || !inbox.is_between_messages())
        && let Err(refusal) = inbox.accept(cx, packet, mtu, memory)
    {
        inbox.abandon();
        count(cx, refusal);
    }
}

/// Takes a UD packet. Nothing that it holds fails the queue pair, which anyone can send to.
pub(super) fn handle_datagram(
    cx: &mut Context<'_>,
    inbox: &mut Inbox,
    incoming: &Incoming<'_>,
    memory: &mut impl Memory,
) {
    let Packet { header, payload } = incoming.packet;
    let (deth, immediate) = match header.operation {
        Operation::Datagram { deth, immediate } if deth.q_key == cx.q_key => (deth, immediate),
        _ => return cx.shared.counters.dropped_wrong_sender += 1,
    };
    let mut grh = [0; GRH_LEN];
    let ip_header = &incoming.ip_header[..incoming.ip_header.len().min(GRH_LEN)];
    grh[GRH_LEN - ip_header.len()..].copy_from_slice(ip_header);
    let completion = Completion {
        qpn: cx.qpn,
        kind: CompletionKind::Receive,
        len: (GRH_LEN + payload.len()) as u32,
        immediate,
        source_qp: Some(deth.source_qp),
        is_ipv4: incoming.source.is_ipv4(),
        solicited: header.bth.solicited,
        ..Completion::default()
    };
    if let Err(refusal) = inbox.accept_whole(cx.shared, memory, (&grh, payload), completion) {
        count(cx, refusal);
    }
}

fn count(cx: &mut Context<'_>, refusal: Refusal) {
    match refusal {
        Refusal::NotReady => cx.shared.counters.out_of_buffer += 1,
        Refusal::Fatal(failure) => cx.shared.counters.count_refusal(failure),
    }
}
