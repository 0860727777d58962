//! All channels of a device: whose packet this is, and whose turn.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;

use slab::Slab;

use super::outbox::Load;
use super::setup::{Notice, RequestName};
use super::{Channel, End, Transactions};
use crate::Instant;
use crate::congestion::{Arrival, Control, Feedback, FlowId, Receivers};
use crate::delivery::Standing;
use crate::index::Index;
use crate::memory::{Memory, Payloads, Source};
use crate::meter::Shares;
use crate::schedule::{RoundRobin, Timers};
use crate::ub::initiator::Ticket;
use crate::ub::port::{Gated, Step, cost};
use crate::ub::shared::{Context, Random};
use crate::ub::{
    AccessId, Counters, Eid, Incoming, IncomingRun, JettyId, Outlet, Settings, Status,
};
use crate::wire::Sealed;
use crate::wire::ip::ECN_MARKED;
use crate::wire::ub::{Header, Rtph, Tpn, Transaction};

pub(in crate::ub) struct Channels {
    pub(in crate::ub) eid: Eid,
    pub(in crate::ub) settings: Settings,
    pub(in crate::ub) random: Random,
    pub(super) table: Slab<Box<Channel>>,
    pub(super) by_tpn: Index<Tpn, u32>,
    /// Strangers choose these keys, so the hash is a keyed one.
    pub(super) half_open: HashMap<RequestName, u32>,
    pub(super) notices: VecDeque<Notice>,
    /// When the current period ends, and the answers that strangers have asked for in it.
    pub(super) notice_budget: (Instant, u32),
    pub(super) observers: Receivers,
    pub(in crate::ub) shares: Shares<Counters>,
    ready: RoundRobin,
    timers: Timers,
    /// Those that owe an acknowledgement, or hold TAACKs.
    replying: VecDeque<usize>,
}

impl Channels {
    pub(in crate::ub) fn new(eid: Eid, settings: Settings, random: Random) -> Self {
        Self {
            eid,
            settings,
            random,
            table: Slab::new(),
            by_tpn: Index::default(),
            half_open: HashMap::new(),
            notices: VecDeque::new(),
            notice_budget: (Instant::ZERO, 0),
            observers: Receivers::default(),
            shares: Shares::default(),
            ready: RoundRobin::default(),
            timers: Timers::default(),
            replying: VecDeque::new(),
        }
    }

    /// How many are established, and how many half open.
    pub(in crate::ub) fn count(&self) -> (usize, usize) {
        (established(&self.table).count(), self.half_open.len())
    }

    pub(in crate::ub) fn window(&self, index: u32) -> u32 {
        self.table.get(index as usize).map_or(0, |channel| channel.sender.ledger.window())
    }

    pub(super) fn admit(&mut self, index: usize) {
        self.ready.admit(index);
        self.timers.admit(index);
    }

    /// Gives a channel a transaction, with its jetty if that is the first in its lane.
    #[inline]
    pub(in crate::ub) fn enlist(&mut self, index: u32, jetty: Option<JettyId>) {
        self.table[index as usize].sender.outbox.enlist(jetty);
        self.ready.wake(index as usize);
    }

    #[inline]
    pub(in crate::ub) fn enlist_access(&mut self, index: u32, access: AccessId) {
        self.table[index as usize].sender.outbox.enlist_access(access);
        self.ready.wake(index as usize);
    }

    /// Sends an access at once, if nothing is ahead of it. Returns its TPMSN.
    #[inline(always)]
    pub(in crate::ub) fn launch(
        &mut self,
        cx: &mut Context<'_>,
        (index, ticket): (u32, Ticket),
        (request, payload): (impl Fn() -> Transaction, Source<'_>),
        outlet: &mut impl Outlet,
    ) -> Option<u32> {
        let index = index as usize;
        let Channel { ends, handshake, sender, .. } = &mut *self.table[index];
        if self.ready.len() > 0
            || handshake.is_some()
            || !sender.outbox.may_request()
            || !sender.is_clear(cx.now, ends, payload.len() as u32, outlet)
        {
            return None;
        }
        self.shares.turn_to(index, &cx.shared.counters);
        let load = || Load::Request { ticket, is_fused: false };
        let msn = sender.send_lone(cx, ends, load, (request, payload), outlet).ok()?;
        self.note_debts(index);
        Some(msn)
    }

    /// Takes back a transaction whose sender has gone.
    pub(in crate::ub) fn withdraw(&mut self, index: u32, has_started: bool) {
        self.table[index as usize].sender.outbox.withdraw(has_started);
        self.settle(index as usize);
    }

    /// The channel with our number `tpn`, if the packet is from its peer's address.
    #[inline(always)]
    pub(super) fn find(&self, source: &IpAddr, tpn: Tpn) -> Option<usize> {
        let index = self.by_tpn.get(tpn)? as usize;
        self.table[index].ends.route.envelope.is_to(source).then_some(index)
    }

    /// Takes a packet with an RTPH.
    #[inline]
    pub(in crate::ub) fn handle_packet(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        memory: &mut impl Memory,
        (incoming, rtph): (&Incoming<'_>, &Rtph),
        outlet: &mut impl Outlet,
    ) {
        let is_data = matches!(incoming.packet.header, Header::Reliable { .. });
        let index = self.find(&incoming.source, rtph.destination);
        let index = index.filter(|&index| self.table[index].ends.theirs == rtph.source);
        self.shares.turn_to(index, &cx.shared.counters);
        cx.shared.counters.ub_rx_packets += 1;
        let Some(index) = index else {
            cx.shared.counters.ub_dropped_unknown += 1;
            return if is_data {
                self.reset(cx.now, incoming, rtph)
            };
        };
        let channel = &self.table[index];
        if channel.handshake.is_some() {
            let knows_psn =
                matches!(channel.receiver.standing(rtph.psn).1, Standing::Next | Standing::Early);
            if !(is_data && knows_psn && channel.is_half_open())
                || self.confirm(cx, index).is_none()
            {
                return cx.shared.counters.ub_dropped_invalid += 1;
            }
        }
        // A response must not take the room that other channels wait for.
        let outlet = &mut Gated { is_open: self.ready.len() == 0, outlet };
        let channel = &mut self.table[index];
        let (marked, payload) = (incoming.is_marked(), incoming.packet.payload);
        cx.shared.counters.ub_rx_bytes += if is_data { payload.len() as u64 } else { 0 };
        cx.shared.counters.ub_ecn_marked += u64::from(marked);
        cx.shared.counters.ub_tagged += u64::from(incoming.tag.is_some());
        if let Some(observer) = channel.observer.filter(|_| is_data) {
            let feedback = incoming.tag.map(|tag| Feedback::from_tag(tag.cci)).unwrap_or_default();
            let arrival = Arrival { bytes: payload.len() as u32, marked, feedback };
            self.observers.get(observer.into()).on_data(cx.now, FlowId(index as u32), &arrival);
        }
        let fresh = channel.sender.ledger.fresh();
        if matches!(incoming.packet.header, Header::Extension { .. }) {
            channel.handle_message(cx.now, &mut self.observers, payload.head());
        } else if let Err(end) = channel.handle_packet(cx, above, memory, incoming, outlet) {
            return self.close(cx, above, index, end);
        }
        if channel.wants_turn() {
            self.ready.wake(index);
        }
        // The sender's timers are costly to ask, and a data packet moves them only by its response.
        if is_data && fresh == channel.sender.ledger.fresh() {
            let due = channel.next_chore();
            self.schedule(index, Some(due));
        } else {
            self.note_debts(index);
        }
    }

    /// Returns how many of its packets it has taken.
    #[inline]
    pub(in crate::ub) fn handle_run(
        &mut self,
        cx: &mut Context<'_>,
        above: &Transactions,
        memory: &mut impl Memory,
        IncomingRun { header, source, traffic_class, payloads }: IncomingRun<'_, impl Payloads>,
    ) -> u32 {
        let is_plain = header.leads_run() && traffic_class & ECN_MARKED != ECN_MARKED;
        let (
            true,
            Header::Reliable { rtph, wants_ack: false, .. },
            Some(Transaction::Request(request)),
        ) = (is_plain, header, header.transaction())
        else {
            return 0;
        };
        let Some(index) = self.find(&source, rtph.destination) else { return 0 };
        let Channel { ends, sender, receiver, observer, last_heard, .. } = &mut *self.table[index];
        if ends.theirs != rtph.source || sender.outbox.is_full() {
            return 0;
        }
        let run = (rtph, request, payloads);
        let taken @ 1.. = receiver.handle_run(cx, (&above.targets, ends), run, memory) else {
            return 0;
        };
        *last_heard = cx.now;
        self.shares.turn_to(index, &cx.shared.counters);
        cx.shared.counters.ub_rx_packets += u64::from(taken);
        cx.shared.counters.ub_rx_bytes += u64::from(taken) * u64::from(ends.mtu);
        if let Some(observer) = *observer {
            let arrival = Arrival { bytes: ends.mtu, marked: false, feedback: Feedback::default() };
            let half = self.observers.get(observer.into());
            (0..taken).for_each(|_| half.on_data(cx.now, FlowId(index as u32), &arrival));
        }
        self.schedule(index, Some(self.table[index].next_chore()));
        taken
    }

    pub(in crate::ub) fn handle_trimmed(&mut self, now: Instant, source: IpAddr, rtph: &Rtph) {
        let Some(index) = self.find(&source, rtph.destination) else { return };
        let channel = &mut self.table[index];
        if channel.ends.theirs == rtph.source && channel.handshake.is_none() {
            channel.receiver.on_trim(rtph.psn);
            if let Some(observer) = channel.observer {
                self.observers.get(observer.into()).on_trim(now, FlowId(index as u32));
            }
            self.settle(index);
        }
    }

    #[inline]
    pub(in crate::ub) fn poll_timeout(&self) -> Option<Instant> {
        Instant::earliest(self.timers.earliest(), self.observers.poll_timeout())
    }

    #[inline]
    pub(in crate::ub) fn handle_timeout(&mut self, cx: &mut Context<'_>, above: &mut Transactions) {
        self.observers.handle_timeout(cx.now);
        while let Some(index) = self.timers.pop_due(cx.now) {
            self.shares.turn_to(self.table.contains(index).then_some(index), &cx.shared.counters);
            match self
                .table
                .get_mut(index)
                .map(|channel| channel.handle_timeout(cx, self.settings.patience()))
            {
                Some(Ok(())) => self.settle(index),
                Some(Err(end)) => self.close(cx, above, index, end),
                None => {}
            }
        }
    }

    #[inline]
    pub(in crate::ub) fn has_data(&self) -> bool {
        self.ready.len() > 0
    }

    #[inline]
    pub(in crate::ub) fn has_replies(&self) -> bool {
        !self.replying.is_empty() || self.observers.is_due || !self.notices.is_empty()
    }

    pub(in crate::ub) fn owes_peers(&self) -> bool {
        self.has_replies() || self.table.iter().any(|(_, channel)| channel.sender.owes_replies())
    }

    /// Makes every delayed acknowledgement due.
    pub(in crate::ub) fn hurry(&mut self) {
        for index in 0..self.table.capacity() {
            if let Some(channel) = self.table.get_mut(index) {
                channel.receiver.hurry();
                self.settle(index);
            }
        }
    }

    /// Sends up to `budget` packets, shared fairly among the channels that have any.
    #[inline]
    pub(in crate::ub) fn poll_transmit(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        budget: usize,
        outlet: &mut impl Outlet,
    ) -> usize {
        let (mut sent, mut blocked) = (0, 0);
        while sent < budget
            && blocked < self.ready.len()
            && let Some((index, allowance)) = self.ready.turn()
        {
            let Some(channel) = self.table.get_mut(index) else {
                self.ready.rest();
                continue;
            };
            self.shares.turn_to(index, &cx.shared.counters);
            let (mut step, mut spent, each) = (Step::Sent(0), 0, cost(channel.ends.mtu));
            while sent < budget && spent < allowance {
                step = channel.poll_transmit(cx, above, outlet);
                let Step::Sent(cost) = step else { break };
                let mut more = 0;
                if channel.sender.may_have_run(&channel.ends) {
                    let most = (allowance - spent).saturating_sub(cost) / each;
                    let most = most.min((budget - sent - 1).try_into().unwrap_or(u32::MAX));
                    more = channel.sender.poll_run(cx, (above, &channel.ends), most, outlet);
                }
                cx.shared.counters.ub_tx_packets += 1 + u64::from(more);
                (sent, blocked) = (sent + 1 + more as usize, 0);
                spent = spent.saturating_add(cost + more * each);
            }
            match step {
                Step::Sent(_) if channel.wants_turn() => self.ready.charge(spent),
                Step::Sent(_) | Step::Idle => self.ready.rest(),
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

    /// Sends the TAACKs, acknowledgements and notifications that are owed.
    #[inline(always)]
    pub(in crate::ub) fn poll_replies(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        outlet: &mut impl Outlet,
    ) -> usize {
        let is_idle = !self.has_replies() && self.observers.is_empty();
        if is_idle { 0 } else { self.send_replies(cx, above, outlet) }
    }

    #[inline(never)]
    fn send_replies(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        outlet: &mut impl Outlet,
    ) -> usize {
        let mut sent = 0;
        if !self.notices.is_empty() {
            sent = self.send_notices(outlet);
            self.shares.turn_to(None, &cx.shared.counters);
            cx.shared.counters.ub_tx_packets += sent as u64;
        }
        for _ in 0..self.replying.len() {
            let Some(index) = self.replying.pop_front() else { break };
            if let Some(channel) = self.table.get_mut(index) {
                channel.is_replying = false;
                self.shares.turn_to(index, &cx.shared.counters);
                let replies = channel.poll_replies(cx, above, &mut self.observers, outlet);
                cx.shared.counters.ub_tx_packets += replies as u64;
                sent += replies;
                self.settle(index);
            }
        }
        while let Some((flow, control)) = self.observers.poll_control(cx.now) {
            let index = flow.0 as usize;
            if let Some(channel) = self.table.get(index)
                && let Step::Sent(_) = channel.send_control(control, outlet)
            {
                self.shares.turn_to(index, &cx.shared.counters);
                cx.shared.counters.ub_tx_packets += 1;
                cx.shared.counters.ub_cnp_sent += u64::from(control == Control::Notification);
                sent += 1;
            }
        }
        sent
    }

    /// Schedules whatever a channel needs after some input.
    #[inline(always)]
    pub(super) fn settle(&mut self, index: usize) {
        if self.table[index].wants_turn() {
            self.ready.wake(index);
        }
        self.note_debts(index);
    }

    #[inline]
    fn note_debts(&mut self, index: usize) {
        self.schedule(index, self.table[index].poll_timeout());
    }

    #[inline(always)]
    fn schedule(&mut self, index: usize, due: Option<Instant>) {
        let channel = &mut self.table[index];
        self.timers.arm(index, due);
        if channel.owes_reply() && !std::mem::replace(&mut channel.is_replying, true) {
            self.replying.push_back(index);
        }
    }

    #[cold]
    pub(super) fn close(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        index: usize,
        end: End,
    ) {
        let channel = *self.table.remove(index);
        self.by_tpn.remove(channel.ends.ours);
        self.shares.forget(index, &cx.shared.counters);
        if let Some(name) = channel.request_name() {
            self.half_open.remove(&name);
        }
        if let Some(observer) = channel.observer {
            self.observers.get(observer.into()).on_close(FlowId(index as u32));
        }
        channel.receiver.close(cx, above);
        let Some(id) = channel.peer else { return };
        let members = cx.shared.peers.get(id).into_iter().flat_map(|peer| &mut peer.members);
        members.for_each(|member| _ = member.take_if(|member| *member as usize == index));
        cx.shared.peers.let_go(id);
        match end {
            End::Idle => cx.shared.counters.ub_channels_released += 1,
            End::Failed(_) => cx.shared.counters.ub_channels_failed += 1,
        }
        if channel.sender.outbox.claims > 0 {
            let status = if let End::Failed(status) = end { status } else { Status::AckTimeout };
            above.initiators.on_channel_failure(cx, index as u32, status);
        }
    }
}

pub(super) fn established(table: &Slab<Box<Channel>>) -> impl Iterator<Item = (usize, &Channel)> {
    let all = table.iter().map(|(index, channel)| (index, &**channel));
    all.filter(|(_, channel)| channel.handshake.is_none())
}
