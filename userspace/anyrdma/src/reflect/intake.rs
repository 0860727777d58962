//! A target's operations from landing to verdict, and the reflections that it owes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::carrier::{Carrier, Event, Message};
use super::limits::{DEPTH, HEADER};
use super::outcomes::Page;
use super::wire::{Header, Reflection, Ring};
use super::{OperationId, Outcome};
use crate::Region;

/// While more operations wait or are expected, reflections gather for this long, or until there are this many.
const BATCH: (Duration, usize) = (Duration::from_micros(300), 48);
const POLL_INTERVAL: Duration = Duration::from_micros(100);
/// Taking an operation checks it. One that has waited this long to be taken is checked ahead.
const CHECK_AFTER: Duration = Duration::from_millis(1);

#[derive(Debug)]
struct Staged {
    offset: usize,
    len: usize,
    /// When it landed, and later when it was checked.
    since: Instant,
    /// What its check found: `None` if that is still to come, or it is damaged.
    header: Option<Header>,
}

#[derive(Debug)]
pub(super) struct Intake {
    pub(super) carrier: Carrier,
    page: Page,
    staging: Arc<Region>,
    ring: Ring,
    /// The undecided operations, of which the first `checked` have been checked.
    waiting: VecDeque<Staged>,
    checked: usize,
    decided: u64,
    /// The application has the first one.
    is_lent: bool,
    /// What the latest one that was checked said.
    is_unhurried: bool,
    owed: VecDeque<Reflection>,
    owed_since: Instant,
    polled_at: Instant,
    scratch: Vec<u8>,
}

impl Intake {
    pub(super) fn new(carrier: Carrier, page: Page, staging: Arc<Region>) -> Self {
        Self {
            carrier,
            page,
            ring: Ring::new(staging.len()),
            staging,
            waiting: VecDeque::new(),
            checked: 0,
            decided: 0,
            is_lent: false,
            is_unhurried: false,
            owed: VecDeque::new(),
            owed_since: Instant::now(),
            polled_at: Instant::now(),
            scratch: Vec::new(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Whether it is time to poll although operations are waiting.
    pub(super) fn is_behind(&self) -> bool {
        self.polled_at.elapsed() > POLL_INTERVAL
    }

    /// Takes note of what has landed.
    pub(super) fn poll(&mut self) {
        let Self { carrier, ring, waiting, owed, .. } = self;
        let mut take = |event: Event<'_>, since| match event {
            Event::Landed(len) if (HEADER as u64..=ring.capacity).contains(&len.into()) => {
                // An honest initiator waits for the verdicts that are owed too.
                if waiting.len() >= DEPTH || owed.len() > 2 * DEPTH {
                    return Err("posts more operations than it may");
                }
                let (len, place) = (len as usize, ring.next(len as usize));
                ring.end = place.end;
                waiting.push_back(Staged {
                    offset: ring.offset(place.start),
                    len,
                    since,
                    header: None,
                });
                Ok(())
            }
            _ => Err("sent something that is no operation"),
        };
        while carrier.poll(&mut take) {}
        self.polled_at = Instant::now();
    }

    /// Copies a waiting operation out of staging memory, and verifies the copy.
    fn load(&mut self, index: usize, copy: &mut Vec<u8>) -> Option<Header> {
        let staged = &mut self.waiting[index];
        copy.resize(staged.len, 0);
        self.staging.read(staged.offset, copy);
        let header = Header::parse(self.decided + index as u64, copy);
        if index < self.checked {
            return staged.header.and(header);
        }
        (staged.header, staged.since) = (header, Instant::now());
        let now = staged.since;
        self.is_unhurried = header.is_some_and(|header| header.is_unhurried);
        self.checked += 1;
        self.owe(Reflection::Checked(header.is_some()), now);
        header
    }

    /// Checks the operations that have waited for `age`.
    fn check(&mut self, age: Duration) {
        while self.waiting.get(self.checked).is_some_and(|staged| staged.since.elapsed() >= age) {
            let mut scratch = std::mem::take(&mut self.scratch);
            self.load(self.checked, &mut scratch);
            self.scratch = scratch;
        }
    }

    /// Lends the application the next operation that is its to decide, with the bytes in `copy`.
    pub(super) fn take(&mut self, copy: &mut Vec<u8>) -> Option<Header> {
        while !self.is_lent && !self.is_empty() {
            let outcome = match self.load(0, copy) {
                None => Outcome::Corrupt,
                Some(Header { id, effect: None, .. }) => self.page.ask(id),
                Some(header) => match self.page.claim(header.id) {
                    Err(outcome) => outcome,
                    Ok(()) => {
                        self.is_lent = true;
                        self.check(CHECK_AFTER);
                        return Some(header);
                    }
                },
            };
            self.decide(outcome);
        }
        None
    }

    /// Takes the application's verdict on what it was lent.
    pub(super) fn settle(&mut self, id: OperationId, outcome: Outcome) {
        self.page.settle(id, outcome.clone());
        self.is_lent = false;
        self.decide(outcome);
    }

    fn decide(&mut self, outcome: Outcome) {
        let Some(staged) = self.waiting.pop_front() else { return };
        let now = Instant::now();
        (self.checked, self.decided) = (self.checked - 1, self.decided + 1);
        self.owe(Reflection::Decided(outcome, now - staged.since), now);
    }

    /// Does all that needs no application.
    pub(super) fn attend(&mut self) {
        self.poll();
        self.check(Duration::ZERO);
        while let Some(first) = self.waiting.front().filter(|_| !self.is_lent) {
            match first.header {
                None => self.decide(Outcome::Corrupt),
                Some(Header { id, effect: None, .. }) => self.decide(self.page.ask(id)),
                Some(_) => break,
            }
        }
        self.flush();
    }

    fn owe(&mut self, reflection: Reflection, now: Instant) {
        if self.owed.is_empty() {
            self.owed_since = now;
        }
        self.owed.push_back(reflection);
    }

    /// Sends the reflections, unless more will soon join them.
    pub(super) fn flush_batch(&mut self) {
        let expects_more = self.is_unhurried || !self.is_empty();
        if !expects_more || self.owed.len() >= BATCH.1 || self.owed_since.elapsed() >= BATCH.0 {
            self.flush();
        }
    }

    /// Like the carrier's, but it never sleeps on reflections that could leave.
    pub(super) fn rest(&mut self, time: Duration) {
        if self.owed.is_empty() || !self.carrier.has_room() {
            self.carrier.rest(time);
        }
    }

    pub(super) fn flush(&mut self) {
        if self.carrier.end.is_some() {
            self.owed.clear();
        }
        while !self.owed.is_empty() && self.carrier.has_room() {
            let mut message = Message::new();
            while self.owed.pop_front_if(|reflection| reflection.emit(&mut message)).is_some() {}
            self.carrier.send(&message);
        }
    }
}
