//! Packets and time, in and out of a device.

use std::net::IpAddr;

use super::{Device, find};
use crate::Instant;
use crate::congestion::Control;
use crate::memory::{Memory, Payloads};
use crate::roce::intake::stream_of;
use crate::roce::port::{Step, payload_in};
use crate::roce::queue_pair::QueuePair;
use crate::roce::resources::Resources;
use crate::roce::{Failure, Incoming, IncomingRun, Outlet};
use crate::schedule::Seat;
use crate::wire::roce::{Bth, Opcode, Operation, PlainSend, Qpn, Reth};

impl Device {
    /// Takes one packet. Whatever is wrong with it is counted, and answered if the protocol says so.
    #[inline]
    pub fn handle_packet(
        &mut self,
        now: Instant,
        incoming: &Incoming<'_>,
        memory: &mut impl Memory,
    ) {
        let header = &incoming.packet.header;
        let qpn = header.bth.dest_qp;
        let entry = find(&mut self.queue_pairs, qpn);
        self.shares.turn_to(entry.is_some().then_some(qpn.index().into()), &self.shared.counters);
        self.shared.counters.rx_packets += 1;
        let Some(entry) = entry else {
            // Its peer may not know yet that the connection has ended.
            self.shared.counters.dropped_unknown_qp +=
                u64::from(header.bth.opcode != Opcode::EXTENSION);
            return;
        };
        if !entry.queue_pair.admits(&mut self.shared, incoming.source, &header.bth) {
            return;
        }
        self.shared.counters.np_ecn_marked_roce_packets += u64::from(incoming.is_marked());
        entry.queue_pair.handle_packet(now, &mut self.shared, incoming, memory);
        // A SEND or a WRITE moves none of our timers or flights, unless it fails or frees a kept READ.
        let lands = matches!(header.operation, Operation::Send { .. } | Operation::Write { .. });
        if lands && entry.queue_pair.is_only_receiving() {
            self.note_reply(qpn.index().into());
        } else {
            self.settle(qpn.index().into());
        }
    }

    /// Takes such a packet more cheaply, unless it needs a decision, and says whether. If not, it
    /// must go to [`handle_packet`](Self::handle_packet).
    #[inline(always)]
    pub fn handle_plain_send(
        &mut self,
        now: Instant,
        send: &PlainSend<'_>,
        memory: &mut impl Memory,
    ) -> bool {
        let (qpn, index) = (send.bth.dest_qp, send.bth.dest_qp.index().into());
        let Some(entry) = find(&mut self.queue_pairs, qpn) else { return false };
        self.shares.turn_to(index, &self.shared.counters);
        let is_taken = entry.queue_pair.handle_plain_send(now, &mut self.shared, send, memory);
        if is_taken {
            self.shared.counters.rx_packets += 1;
            self.note_reply(index);
        }
        is_taken
    }

    /// Takes packets from the start of a run, for as long as none needs a decision, and says how
    /// many. That is several times cheaper. The others must go to [`handle_packet`](Self::handle_packet).
    #[inline]
    pub fn handle_run(
        &mut self,
        now: Instant,
        run: IncomingRun<impl Payloads>,
        memory: &mut impl Memory,
    ) -> u32 {
        self.take_at(run.bth.dest_qp, |it, shared| it.handle_run(now, shared, run, memory))
    }

    /// The same for a [`Train`](crate::wire::roce::Train) of WRITEs.
    #[inline]
    pub fn handle_train<'a>(
        &mut self,
        now: Instant,
        train: IncomingRun<impl Iterator<Item = (Reth, &'a [u8])>>,
        memory: &mut impl Memory,
    ) -> u32 {
        self.take_at(train.bth.dest_qp, |it, shared| it.handle_train(now, shared, train, memory))
    }

    #[inline(always)]
    fn take_at(
        &mut self,
        qpn: Qpn,
        take: impl FnOnce(&mut QueuePair, &mut Resources) -> u32,
    ) -> u32 {
        let Some(entry) = find(&mut self.queue_pairs, qpn) else { return 0 };
        self.shares.turn_to(usize::from(qpn.index()), &self.shared.counters);
        let taken = take(&mut entry.queue_pair, &mut self.shared);
        self.shared.counters.rx_packets += u64::from(taken);
        self.settle(qpn.index().into());
        taken
    }

    /// Takes the base header of a [trimmed](crate::wire::roce::trimmed) packet. No ICRC vouches for
    /// it, so all that it can cause is a retransmission.
    pub fn handle_trimmed(&mut self, now: Instant, source: IpAddr, bth: &Bth) {
        let (entry, index) = (find(&mut self.queue_pairs, bth.dest_qp), bth.dest_qp.index().into());
        self.shares.turn_to(entry.is_some().then_some(index), &self.shared.counters);
        self.shared.counters.rx_trimmed += 1;
        if let Some(entry) = entry
            && bth.opcode.service().is_some()
            && entry.queue_pair.admits(&mut self.shared, source, bth)
        {
            entry.queue_pair.handle_trimmed(now, &mut self.shared, bth);
            self.note_debts(index);
        }
    }

    /// When to call [`handle_timeout`](Self::handle_timeout) next. It may turn out to be early.
    #[inline]
    pub fn poll_timeout(&self) -> Option<Instant> {
        Instant::earliest(self.timers.earliest(), self.shared.receivers.poll_timeout())
    }

    /// Runs the timers that are due. Hand over waiting packets first: they may hold the answer.
    #[inline]
    pub fn handle_timeout(&mut self, now: Instant) {
        self.shared.receivers.handle_timeout(now);
        while let Some(index) = self.timers.pop_due(now) {
            if let Some(entry) = &mut self.queue_pairs[index] {
                self.shares.turn_to(index, &self.shared.counters);
                entry.queue_pair.handle_timeout(now, &mut self.shared);
                entry.seat.iter_mut().for_each(|seat| self.lanes.handle_timeout(now, seat));
                self.settle(index);
            }
        }
    }

    /// Whether [`poll_transmit`](Self::poll_transmit) may have something to send.
    #[inline]
    pub fn has_data(&self) -> bool {
        self.ready.len() > 0
    }

    /// Whether a READ or atomic response waits for [`poll_transmit`](Self::poll_transmit). Any
    /// later ACK of its queue pair waits behind it.
    pub fn has_responses(&self) -> bool {
        let mut ready = self.ready.iter().filter_map(|index| self.queue_pairs[index].as_ref());
        ready.any(|entry| entry.queue_pair.owes_response())
    }

    /// Lets the responses that a queue pair owes, or that all do, leave without waiting for their
    /// window. That is for just before closing, since a lost one is then not sent again.
    pub fn hurry(&mut self, only: Option<Qpn>) {
        let indices = only.map_or(0..self.queue_pairs.len(), |qpn| {
            qpn.index().into()..usize::from(qpn.index()) + 1
        });
        for index in indices {
            if let Some(Some(entry)) = self.queue_pairs.get_mut(index)
                && only.is_none_or(|qpn| qpn == entry.queue_pair.qpn)
            {
                entry.queue_pair.hurry();
                self.settle(index);
            }
        }
    }

    /// Whether anything waits for [`poll_replies`](Self::poll_replies).
    #[inline]
    pub fn has_replies(&self) -> bool {
        !self.replying.is_empty() || self.shared.receivers.is_due
    }

    /// Sends up to `budget` requests and responses, shared fairly among the queue pairs that have
    /// any. Returns how many it sent.
    #[inline]
    pub fn poll_transmit(
        &mut self,
        now: Instant,
        budget: usize,
        outlet: &mut impl Outlet,
    ) -> usize {
        let sent = if budget >= 2 { self.poll_shortcut(now, outlet).unwrap_or(0) } else { 0 };
        if self.has_data() { self.take_turns(now, (sent, budget), outlet) } else { sent }
    }

    /// Sends a short SEND, if it is all that waits. Returns how many packets.
    #[inline(always)]
    fn poll_shortcut(&mut self, now: Instant, outlet: &mut impl Outlet) -> Option<usize> {
        let (index, _) = self.ready.turn().filter(|_| self.ready.len() == 1)?;
        let entry = self.queue_pairs[index].as_mut()?;
        if !self.lanes.is_free(entry.seat.as_ref()?) {
            return None;
        }
        self.shares.turn_to(index, &self.shared.counters);
        let (packets, bytes) = entry.queue_pair.poll_shortcut(now, &mut self.shared, outlet)?;
        self.shared.counters.tx_packets += u64::from(packets);
        self.shared.counters.tx_bytes += u64::from(bytes);
        if !entry.queue_pair.wants_turn() {
            self.ready.rest();
        }
        self.note_debts(index);
        Some(packets as usize)
    }

    /// Serves the queue pairs until `sent` has reached `budget`, and returns where it got to.
    #[inline(never)]
    fn take_turns(
        &mut self,
        now: Instant,
        (mut sent, budget): (usize, usize),
        outlet: &mut impl Outlet,
    ) -> usize {
        let mut blocked = 0;
        while sent < budget
            && blocked < self.ready.len()
            && let Some((index, allowance)) = self.ready.turn()
        {
            let Some(entry) = &mut self.queue_pairs[index] else {
                self.ready.rest();
                continue;
            };
            let has_request = entry.queue_pair.has_windowed_data();
            let admitted = entry
                .seat
                .as_mut()
                .map_or(u32::MAX, |seat| self.lanes.admit(now, seat, has_request));
            self.shares.turn_to(index, &self.shared.counters);
            let (mut step, mut spent, sent_before) = (Step::Sent(0), 0, sent);
            while sent < budget && spent < allowance {
                let for_requests = allowance.min(admitted).saturating_sub(spent);
                step = entry.queue_pair.poll_transmit(now, &mut self.shared, for_requests, outlet);
                let Step::Sent(cost) = step else { break };
                (sent, blocked, spent) = (sent + 1, 0, spent.saturating_add(cost));
                if !entry.queue_pair.wants_turn() {
                    break;
                }
                let most = (budget - sent).try_into().unwrap_or(u32::MAX);
                let limits = (most, for_requests.saturating_sub(cost));
                let (more, run_cost) =
                    entry.queue_pair.poll_run(now, &mut self.shared, limits, outlet);
                (sent, spent) = (sent + more as usize, spent.saturating_add(run_cost));
            }
            let packets = (sent - sent_before) as u64;
            self.shared.counters.tx_packets += packets;
            self.shared.counters.tx_bytes += payload_in(spent, packets);
            match step {
                Step::Sent(_) if entry.queue_pair.wants_turn() => self.ready.charge(spent),
                Step::Sent(_) | Step::Idle => self.ready.rest(),
                // It keeps its place if it got to send, because then its link has only just filled.
                Step::Blocked if spent > 0 => self.ready.charge(spent),
                Step::Blocked => {
                    blocked += 1;
                    self.ready.pass();
                }
            }
            self.note_debts(index);
        }
        sent
    }

    /// Sends the ACKs, NAKs, reports and control packets that are owed, and says how many.
    ///
    /// They are apart from data, so that the caller decides which goes first. Until this is called,
    /// each queue pair's ACKs merge into one.
    #[inline(always)]
    pub fn poll_replies(&mut self, now: Instant, outlet: &mut impl Outlet) -> usize {
        let is_idle = self.replying.is_empty() && self.shared.receivers.is_empty();
        if is_idle { 0 } else { self.send_replies(now, outlet) }
    }

    #[inline(never)]
    fn send_replies(&mut self, now: Instant, outlet: &mut impl Outlet) -> usize {
        let mut sent = 0;
        for _ in 0..self.replying.len() {
            let Some(index) = self.replying.pop_front() else { break };
            if let Some(entry) = &mut self.queue_pairs[index] {
                entry.is_replying = false;
                self.shares.turn_to(index, &self.shared.counters);
                let replies = entry.queue_pair.poll_replies(now, &mut self.shared, outlet);
                self.shared.counters.tx_packets += replies as u64;
                sent += replies;
                self.note_debts(index);
            }
        }
        while let Some((flow, control)) = self.shared.receivers.poll_control(now) {
            let (qpn, stream) = stream_of(flow);
            if let Some(entry) = find(&mut self.queue_pairs, qpn)
                && let Step::Sent(_) = entry.queue_pair.send_control(stream, control, outlet)
            {
                self.shares.turn_to(usize::from(qpn.index()), &self.shared.counters);
                self.shared.counters.tx_packets += 1;
                self.shared.counters.np_cnp_sent += u64::from(control == Control::Notification);
                sent += 1;
            }
        }
        sent
    }

    /// Schedules whatever a queue pair needs after some input.
    #[inline]
    pub(super) fn settle(&mut self, index: usize) {
        if self.queue_pairs[index].as_ref().is_some_and(|entry| entry.queue_pair.wants_turn()) {
            self.ready.wake(index);
        }
        self.note_debts(index);
    }

    /// Schedules a queue pair's timer and reply, and whoever waited for the room that it has made.
    #[inline]
    fn note_debts(&mut self, index: usize) {
        if let Some(entry) = &mut self.queue_pairs[index] {
            let in_line = entry.seat.as_ref().and_then(Seat::poll_timeout);
            self.timers.arm(index, Instant::earliest(entry.queue_pair.poll_timeout(), in_line));
            if let Some(seat) = &mut entry.seat
                && let Some(next) = self.lanes.update(seat, entry.queue_pair.flight())
            {
                self.ready.wake(next);
            }
        }
        self.note_reply(index);
    }

    #[inline(always)]
    fn note_reply(&mut self, index: usize) {
        if let Some(entry) = &mut self.queue_pairs[index]
            && !entry.is_replying
            && entry.queue_pair.owes_reply()
        {
            entry.is_replying = true;
            self.replying.push_back(index);
        }
        self.fail_overrun_users();
    }

    #[inline(always)]
    pub(super) fn fail_overrun_users(&mut self) {
        if self.shared.new_overrun {
            self.fail_new_overrun_users();
        }
    }

    /// Flushing one queue pair may overflow another completion queue, hence the loop.
    #[cold]
    fn fail_new_overrun_users(&mut self) {
        while std::mem::take(&mut self.shared.new_overrun) {
            for entry in self.queue_pairs.iter_mut().flatten() {
                let spec = &entry.queue_pair.spec;
                let is_overrun =
                    |cq: crate::roce::CqId| self.shared.completion_queues[cq.0].overrun;
                if is_overrun(spec.send_cq) || is_overrun(spec.receive_cq) {
                    entry.queue_pair.fail(&mut self.shared, Some(Failure::Overrun));
                }
            }
        }
    }
}
