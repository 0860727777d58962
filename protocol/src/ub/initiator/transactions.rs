//! A request's transactions: giving them to channels, and their packets' content.

use super::queue::{Local, SendQueue, Work};
use super::{Attempt, Content, Cut, Started, Ticket};
use crate::memory::{Fault, Memory, Regions, Source, scatter};
use crate::multipath::PathId;
use crate::ub::channel::Channels;
use crate::ub::port::{Step, cost};
use crate::ub::shared::Context;
use crate::ub::target::Sequence;
use crate::ub::{Eid, Flags, Mode, Outlet, Status, Transmit, Verb, limits};
use crate::wire::Chunks;
use crate::wire::ub::{self as wire, Header, Initiator};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Transaction {
    /// Its request.
    pub(super) index: u64,
    pub(super) stage: Stage,
    pub(super) channel: u32,
    /// The next in its lane.
    next: u16,
    is_retry: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    /// A later one has overtaken it at the gates.
    #[default]
    Held,
    /// In a lane.
    Queued,
    /// With its TPMSN.
    Started(u32),
    Refused,
    Answered,
}

impl SendQueue {
    /// Gives channels what the request has to send again, and as much of the rest as fits.
    #[inline]
    pub(super) fn issue(&mut self, cx: &mut Context<'_>, channels: &mut Channels, index: u64) {
        if let Err(status) = self.try_issue(cx, channels, index) {
            self.fail(cx, index, status);
        }
    }

    #[inline]
    fn try_issue(
        &mut self,
        cx: &mut Context<'_>,
        channels: &mut Channels,
        index: u64,
    ) -> Result<(), Status> {
        let Work { first_tassn, released, refused, count, .. } = *self.work_mut(index);
        let unreleased = first_tassn + u64::from(released);
        if refused > 0 {
            for tassn in first_tassn.max(self.first_tassn)..unreleased {
                if self.transactions[(tassn - self.first_tassn) as usize].stage == Stage::Refused {
                    self.enqueue(cx, channels, index, tassn)?;
                    self.work_mut(index).refused -= 1;
                    cx.shared.counters.ub_transaction_retries += 1;
                }
            }
        }
        let end = (first_tassn + u64::from(count))
            .min(self.first_tassn + u64::from(limits::TRANSACTIONS));
        for tassn in unreleased..end {
            if self.work(index).is_some_and(|work| self.awaits_own_data(work)) {
                break;
            }
            self.enqueue(cx, channels, index, tassn)?;
            self.work_mut(index).released += 1;
        }
        Ok(())
    }

    #[inline]
    fn enqueue(
        &mut self,
        cx: &mut Context<'_>,
        channels: &mut Channels,
        index: u64,
        tassn: u64,
    ) -> Result<(), Status> {
        let work = &self.works[(index - self.first_index) as usize];
        let is_pinned = self.is_pinned(work);
        let channel = match self.pin.filter(|_| is_pinned) {
            Some((channel, _)) => channel,
            None => channels.pick(cx, work.peer).ok_or(Status::NoChannel)?,
        };
        if is_pinned {
            self.pin.get_or_insert((channel, 0)).1 += 1;
        }
        self.work_mut(index).open += 1;
        let place = (tassn - self.first_tassn) as usize;
        if place >= self.transactions.len() {
            self.transactions.resize(place + 1, Transaction::default());
        }
        let is_retry = self.transactions[place].stage == Stage::Refused;
        self.transactions[place] =
            Transaction { index, stage: Stage::Queued, channel, next: 0, is_retry };
        let tassn = tassn as u16;
        let lane = self.lanes.entry(channel).or_insert((tassn, tassn));
        let before = std::mem::replace(&mut lane.1, tassn);
        let place = self.place_of(before);
        self.transactions[place].next = tassn;
        channels.enlist(channel, (before == tassn).then_some(self.id));
        Ok(())
    }

    #[inline]
    pub(super) fn place_of(&self, tassn: u16) -> usize {
        tassn.wrapping_sub(self.first_tassn as u16).into()
    }

    /// Takes the first transaction of a lane. Also returns whether that has more.
    #[inline]
    pub(in crate::ub) fn start(&mut self, channel: u32, msn: u32) -> Option<(Started, bool)> {
        let (tassn, last) = *self.lanes.get(&channel)?;
        let place = self.place_of(tassn);
        let transaction = &mut self.transactions[place];
        transaction.stage = Stage::Started(msn);
        if tassn == last {
            self.lanes.remove(&channel);
        } else {
            self.lanes.insert(channel, (transaction.next, last));
        }
        let ticket = Ticket { jetty: self.id, tassn };
        let (work, nth, _) = self.find(Attempt { ticket, channel, msn: None })?;
        let is_fused = self.spec.mode == Mode::Rol && !work.verb.fetches();
        Some((
            Started { ticket, payload: work.verb.payload(work.len, nth), is_fused },
            tassn != last,
        ))
    }

    /// The request that an attempt under way belongs to, and which of its transactions that is.
    #[inline]
    pub(super) fn find(&self, attempt: Attempt) -> Option<(&Work, u32, &Transaction)> {
        let place = self.place_of(attempt.ticket.tassn);
        let transaction = self.transactions.get(place)?;
        let Stage::Started(msn) = transaction.stage else { return None };
        let work =
            self.work(transaction.index).filter(|_| attempt.is(transaction.channel, Some(msn)))?;
        Some((work, (self.first_tassn + place as u64 - work.first_tassn) as u32, transaction))
    }

    #[inline]
    pub(super) fn content<'a>(
        &'a self,
        regions: &Regions,
        attempt: Attempt,
        cut: Cut,
        headers: &mut Option<wire::Transaction>,
        scratch: &'a mut [u8; 16],
    ) -> Option<Content<'a>> {
        let (work, nth, transaction) = self.find(attempt)?;
        let (request, payload) = self.build(regions, work, nth, cut, scratch);
        let request = wire::Request { is_retry: transaction.is_retry, ..request };
        *headers = Some(wire::Transaction::Request(request));
        Some(payload)
    }

    #[inline(always)]
    fn build<'a>(
        &self,
        regions: &Regions,
        work: &'a Work,
        nth: u32,
        cut: Cut,
        scratch: &'a mut [u8; 16],
    ) -> (wire::Request, Content<'a>) {
        let is_chained = nth > 0 && work.verb.has_sequel();
        let header = wire::Request {
            tassn: (work.first_tassn + u64::from(nth)) as u16,
            initiator: self
                .partner
                .map_or(Initiator::Jetty(self.id.0), |(_, to)| Initiator::Context(to.0)),
            // A context's ID takes the jetty's place, but even a refusal by no context must find us.
            vendor: self
                .partner
                .map(|_| self.id.0 | if is_chained { Sequence::CHAINED } else { 0 }),
            order: work.order,
            completes_in_order: work.flags.contains(Flags::IN_ORDER_THERE) && nth + 1 == work.count,
            ..work.verb.header(work.len, nth, cut.offset, cut.is_last)
        };
        let start = work.verb.extent(work.len, nth).start + cut.offset;
        let payload = match (&work.verb, &work.local) {
            (Verb::Read(_), _) => Ok(Source::default()),
            (Verb::Atomic(_, atomic), _) => Ok(atomic.operands(work.len as usize, scratch).into()),
            (_, Local::Inline(bytes)) => Ok(Source::new(bytes, &[], start, cut.len)),
            (_, Local::Memory(buffer)) if !regions.are_usable(buffer.spans()) => Err(Fault),
            (_, Local::Memory(buffer)) => Ok(Source::new(&[], buffer.spans(), start, cut.len)),
        };
        (header, payload)
    }

    #[inline]
    pub(super) fn place(
        &self,
        regions: &Regions,
        memory: &mut impl Memory,
        attempt: Attempt,
        offset: u64,
        bytes: Chunks<'_>,
    ) -> Result<(), Status> {
        let (work, nth, _) = self.find(attempt).ok_or(Status::BadResponse)?;
        let extent = work.verb.extent(work.len, nth);
        let fits =
            offset >= extent.start.into() && offset + bytes.len() as u64 <= extent.end.into();
        match &work.local {
            Local::Memory(buffer) if fits && work.verb.fetches() => {
                let stored = regions.are_usable(buffer.spans())
                    && scatter(memory, buffer.spans(), offset as u32, bytes).is_ok();
                if stored { Ok(()) } else { Err(Status::LocalAccess) }
            }
            _ => Err(Status::BadResponse),
        }
    }

    /// Sends a UNO jetty's oldest request, which thereby finishes.
    pub(in crate::ub) fn send_datagram(
        &mut self,
        cx: &mut Context<'_>,
        from: Eid,
        outlet: &mut impl Outlet,
    ) -> Step {
        let front =
            self.works.front().and_then(|work| Some((work, cx.shared.peers.get(work.peer).ok()?)));
        let Some((work, peer)) = front else {
            self.is_stirred = false;
            return Step::Idle;
        };
        if !outlet.has_room(&peer.route) {
            return Step::Blocked;
        }
        let (cut, scratch) = (Cut { offset: 0, len: work.len, is_last: true }, &mut [0; _]);
        let (request, payload) = self.build(cx.regions, work, 0, cut, scratch);
        let transaction = wire::Transaction::Request(request);
        let sent = payload.and_then(|payload| {
            outlet.send(&Transmit {
                tag: None,
                route: &peer.route,
                path: PathId(self.id.0 as u8),
                traffic_class: 0,
                header: Header::Unreliable { eids: Some((from, peer.eid)), transaction },
                payload,
            })
        });
        let index = self.first_index;
        self.work_mut(index).released = 1;
        match sent {
            Ok(()) => self.settle(cx, index),
            Err(Fault) => self.fail(cx, index, Status::LocalAccess),
        }
        Step::Sent(cost(cut.len))
    }
}
