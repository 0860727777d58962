//! One lazy deadline per connection.
//!
//! A retransmission timer moves later with every ACK. Here only a move to an earlier time costs
//! anything, so a connection may be woken early, and must then ask again.

use std::cmp::Reverse;

use keyed_priority_queue::KeyedPriorityQueue;
use rustc_hash::FxBuildHasher;

use crate::Instant;

#[derive(Default)]
pub(crate) struct Timers {
    queue: KeyedPriorityQueue<usize, Reverse<Instant>, FxBuildHasher>,
    /// The queue's deadlines by index, to spare the common case a hash lookup.
    deadlines: Vec<Option<Instant>>,
    /// The first of them, which every poll asks for.
    earliest: Option<Instant>,
}

impl Timers {
    /// Makes room for `index`, so that arming it never allocates.
    pub(crate) fn admit(&mut self, index: usize) {
        let connections = self.deadlines.len().max(index + 1);
        self.deadlines.resize(connections, None);
        self.queue.reserve(connections - self.queue.len());
    }

    /// Makes sure that `index` comes due no later than `deadline`.
    #[inline(always)]
    pub(crate) fn arm(&mut self, index: usize, deadline: Option<Instant>) {
        if let Some(deadline) = deadline
            && self.deadlines[index].is_none_or(|armed| deadline < armed)
        {
            self.advance(index, deadline);
        }
    }

    #[cold]
    fn advance(&mut self, index: usize, deadline: Instant) {
        self.deadlines[index] = Some(deadline);
        self.queue.push(index, Reverse(deadline));
        self.earliest = Instant::earliest(self.earliest, Some(deadline));
    }

    #[inline]
    pub(crate) fn earliest(&self) -> Option<Instant> {
        self.earliest
    }

    #[inline]
    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<usize> {
        self.earliest.filter(|&deadline| deadline <= now).and_then(|_| self.pop())
    }

    #[cold]
    fn pop(&mut self) -> Option<usize> {
        let (index, _) = self.queue.pop()?;
        self.deadlines[index] = None;
        self.earliest = self.queue.peek().map(|(_, deadline)| deadline.0);
        Some(index)
    }
}
