//! When each host's devices next want their timers run.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use anyrdma_protocol::Instant;

use crate::fabric::{self, Time};

pub(super) struct Alarms {
    /// By host, the one of its entries that counts.
    set: Vec<Time>,
    entries: BinaryHeap<Reverse<(Time, u32)>>,
}

impl Alarms {
    pub(super) fn new(hosts: u32) -> Self {
        Self { set: vec![Time::MAX; hosts as usize], entries: BinaryHeap::new() }
    }

    /// An alarm is never put off, since ringing early does no harm.
    pub(super) fn ring_by(&mut self, now: Time, host: u32, due: Option<Instant>) {
        let due = due.map_or(Time::MAX, |due| fabric::time(due - Instant::ZERO).max(now + 1000));
        if due < self.set[host as usize] {
            self.set[host as usize] = due;
            self.entries.push(Reverse((due, host)));
        }
    }

    pub(super) fn next_time(&self) -> Option<Time> {
        self.entries.peek().map(|entry| entry.0.0)
    }

    /// Takes the next entry, and gives its host unless an earlier alarm has replaced it.
    pub(super) fn pop(&mut self) -> Option<u32> {
        let Reverse((at, host)) = self.entries.pop()?;
        let set = Some(&mut self.set[host as usize]).filter(|set| **set == at)?;
        *set = Time::MAX;
        Some(host)
    }
}
