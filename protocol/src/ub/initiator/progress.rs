//! From answers to completions: retries, failures and completion order.

use std::cmp::Reverse;
use std::ops::Range;
use std::time::Duration;

use super::queue::{JettyState, SendQueue, Work};
use super::transactions::Stage;
use super::{Attempt, Outcome};
use crate::memory::Regions;
use crate::ub::channel::Channels;
use crate::ub::shared::{Context, Shared};
use crate::ub::{Completion, Flags, Order, Status};

/// The highest code that the specification has for a wait.
const MAX_WAIT_CODE: u32 = 19;
/// A wait doubles this often, so that a stalled jetty takes little of its channel.
const MAX_WAIT_DOUBLINGS: u32 = 4;
/// The wait for a request that is early although all that it must follow has finished. The target
/// has then yet to see some unordered one. It doubles, so that retries cannot keep alive a
/// channel on which that one is never answered.
const STRAGGLER_WAIT: Duration = Duration::from_micros(200);

/// The oldest transaction has nothing to wait for, unless the refusal has crossed the last answer.
const MAX_FUTILE_TRIES: u8 = 8;

impl SendQueue {
    /// Returns whether the attempt was under way.
    #[inline]
    pub(super) fn conclude(
        &mut self,
        cx: &mut Context<'_>,
        attempt: Attempt,
        outcome: Outcome,
    ) -> bool {
        let Some((work, nth, _)) = self.find(attempt) else { return false };
        let response = work.verb.fetches().then(|| work.verb.extent(work.len, nth).len() as u32);
        let outcome = match outcome {
            Outcome::Executed(bytes) if bytes != response => Outcome::Failed(Status::BadResponse),
            outcome => outcome,
        };
        self.end_attempt(cx, self.place_of(attempt.ticket.tassn), outcome);
        true
    }

    pub(super) fn on_channel_failure(
        &mut self,
        cx: &mut Context<'_>,
        channel: u32,
        status: Status,
    ) {
        self.lanes.remove(&channel);
        for tassn in self.first_tassn..self.first_tassn + self.transactions.len() as u64 {
            let place = self.place_of(tassn as u16);
            if self.transactions.get(place).is_some_and(|transaction| {
                transaction.channel == channel
                    && matches!(transaction.stage, Stage::Queued | Stage::Started(_))
            }) {
                self.end_attempt(cx, place, Outcome::Failed(status));
            }
        }
    }

    #[inline]
    fn end_attempt(&mut self, cx: &mut Context<'_>, place: usize, outcome: Outcome) {
        let (index, limit) = (self.transactions[place].index, self.spec.rnr_retries);
        let is_suspended = self.state != JettyState::Ready;
        self.transactions[place].stage = Stage::Answered;
        if self.work(index).is_some_and(|work| self.is_pinned(work)) {
            self.pin =
                self.pin.map(|(channel, count)| (channel, count - 1)).filter(|pin| pin.1 > 0);
        }

        let work = self.work_mut(index);
        work.open -= 1;
        match outcome {
            Outcome::Executed(_) => {
                (work.futile_tries, work.early_tries) = (0, work.early_tries.min(1));
                self.settle(cx, index);
            }
            Outcome::Failed(status) => self.fail(cx, index, status),
            _ if is_suspended || work.failure.is_some() => self.fail(cx, index, Status::Flushed),
            // The transactions that are refused together count as one try.
            Outcome::NotReady(_)
                if work.refused == 0
                    && limit.is_some_and(|limit| work.rnr_tries >= limit.into()) =>
            {
                self.fail(cx, index, Status::RnrRetryExceeded);
            }
            Outcome::NotReady(code) => {
                let code =
                    (u32::from(code) + work.rnr_tries.min(MAX_WAIT_DOUBLINGS)).min(MAX_WAIT_CODE);
                work.rnr_tries = work.rnr_tries.saturating_add(u32::from(work.refused == 0));
                self.retry(cx, place, Duration::from_micros(2 << code));
            }
            Outcome::Early if work.futile_tries == MAX_FUTILE_TRIES => {
                self.fail(cx, index, Status::BadResponse)
            }
            Outcome::Early => {
                work.futile_tries += u8::from(place == 0);
                work.early_tries = (work.early_tries + u8::from(work.refused == 0)).clamp(1, 24);
                let wait = STRAGGLER_WAIT * ((1 << (work.early_tries - 1)) - 1);
                self.retry(cx, place, wait);
            }
        }
        self.stir(cx.shared);
    }

    fn retry(&mut self, cx: &mut Context<'_>, place: usize, wait: Duration) {
        self.transactions[place].stage = Stage::Refused;
        let index = self.transactions[place].index;
        let work = self.work_mut(index);
        (work.refused, work.not_before) = (work.refused + 1, cx.now + wait);
        self.first_pending = self.first_pending.min(index);
        if !wait.is_zero() {
            cx.shared.pauses.push(Reverse((cx.now + wait, self.id)));
        }
    }

    /// The request sends no more, and completes once what it has sent has been answered.
    #[cold]
    pub(super) fn fail(&mut self, cx: &mut Context<'_>, index: u64, status: Status) {
        let suspends = self.spec.suspends;
        let work = self.work_mut(index);
        let is_cause = work.failure.is_none() && status != Status::Flushed;
        let poisons = is_cause && !suspends && work.order != Order::None;
        work.failure.get_or_insert(status);
        work.poisons |= poisons;
        self.unseen_failures += u32::from(poisons);
        let suspends = is_cause && suspends && self.state == JettyState::Ready;
        if suspends {
            self.state = JettyState::Suspended(status);
        }
        self.settle(cx, index);
        if suspends {
            self.flush(cx, self.first_index..self.end_index(), |_| true);
        } else if poisons {
            // A strong request must not execute when one that it follows has not.
            let (later, swept) = (index + 1..self.end_index(), self.swept.clone());
            for unswept in [later.start..swept.start, later.start.max(swept.end)..later.end] {
                self.flush(cx, unswept, |work| work.order == Order::Strong);
            }
            self.swept = if later.start <= swept.end {
                later.start.min(swept.start)..later.end
            } else {
                later
            };
        }
    }

    fn flush(
        &mut self,
        cx: &mut Context<'_>,
        indices: Range<u64>,
        is_doomed: impl Fn(&Work) -> bool,
    ) {
        for index in indices {
            if self.work(index).is_some_and(|work| work.is_pending() && is_doomed(work)) {
                self.fail(cx, index, Status::Flushed);
            }
        }
    }

    /// Finishes the request if nothing of it is left, and drops what is done from the queue's front.
    #[inline]
    pub(super) fn settle(&mut self, cx: &mut Context<'_>, index: u64) {
        let work = self.work_mut(index);
        if work.open == 0 && !work.is_pending() {
            work.is_finished = true;
            work.let_go(cx.regions, cx.shared);
            if let Some(work) = self.work(index).filter(|work| !is_in_order(work)) {
                self.report(cx.shared, work);
            }
        }
        while let Some(work) = self.works.front().filter(|work| work.is_finished) {
            if is_in_order(work) {
                self.report(cx.shared, work);
            }
            let end = work.first_tassn + u64::from(work.count);
            let stale = ((end - self.first_tassn) as usize).min(self.transactions.len());
            self.transactions.drain(..stale);
            self.works.pop_front();
            (self.first_index, self.first_tassn) = (self.first_index + 1, end);
        }
        while self.transactions.pop_front_if(|oldest| oldest.stage == Stage::Answered).is_some() {
            self.first_tassn += 1;
        }
    }

    #[inline]
    fn report(&self, shared: &mut Shared, work: &Work) {
        let completion = Completion {
            id: work.id,
            jetty: self.id,
            kind: work.verb.kind(),
            status: work.failure.unwrap_or_default(),
            len: work.len,
            ..Completion::default()
        };
        let is_wanted = work.flags.contains(Flags::SIGNALLED) || work.failure.is_some();
        shared.complete(self.spec.jfc, is_wanted.then_some((completion, work.poisons)));
    }

    /// Drops all work without completions.
    pub(in crate::ub) fn abandon(
        self,
        regions: &mut Regions,
        shared: &mut Shared,
        channels: &mut Channels,
    ) {
        for transaction in &self.transactions {
            if let Stage::Queued | Stage::Started(_) = transaction.stage {
                channels.withdraw(transaction.channel, transaction.stage != Stage::Queued);
            }
        }
        for work in &self.works {
            if !work.is_finished {
                work.let_go(regions, shared);
            }
            if !work.is_finished || is_in_order(work) {
                shared.complete(self.spec.jfc, None);
            }
        }
    }
}

#[inline]
fn is_in_order(work: &Work) -> bool {
    work.flags.contains(Flags::IN_ORDER_HERE)
}
