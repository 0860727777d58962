//! Events in the order of their times, and then of their making.
//!
//! A large fabric has tens of thousands pending, and one heap of them all misses the cache at
//! every step. So only those of the next few nanoseconds are kept in order.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::Time;

/// The length of a slot.
const SLOT: Time = 4096;

type Entry<E> = Reverse<(Time, u64, E)>;

pub(super) struct Agenda<E> {
    /// Those of the slots up to `slot`. It is empty only if there are no later ones.
    soon: BinaryHeap<Entry<E>>,
    slot: u64,
    later: BTreeMap<u64, Vec<Entry<E>>>,
    spare: Vec<Vec<Entry<E>>>,
    made: u64,
}

impl<E: Ord> Agenda<E> {
    pub(super) fn new() -> Self {
        Self {
            soon: BinaryHeap::new(),
            slot: 0,
            later: BTreeMap::new(),
            spare: Vec::new(),
            made: 0,
        }
    }

    pub(super) fn push(&mut self, at: Time, event: E) {
        self.made += 1;
        let (slot, entry) = (at / SLOT, Reverse((at, self.made, event)));
        if self.soon.is_empty() {
            self.slot = slot;
        }
        if slot <= self.slot {
            self.soon.push(entry);
        } else {
            self.later
                .entry(slot)
                .or_insert_with(|| self.spare.pop().unwrap_or_default())
                .push(entry);
        }
    }

    pub(super) fn next_time(&self) -> Option<Time> {
        self.soon.peek().map(|entry| entry.0.0)
    }

    pub(super) fn pop(&mut self) -> Option<(Time, E)> {
        let Reverse((at, _, event)) = self.soon.pop()?;
        if self.soon.is_empty()
            && let Some((slot, entries)) = self.later.pop_first()
        {
            self.slot = slot;
            self.spare.push(std::mem::replace(&mut self.soon, entries.into()).into_vec());
        }
        Some((at, event))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_one_heap() {
        let (mut agenda, mut heap, mut random) =
            (Agenda::new(), BinaryHeap::new(), fastrand::Rng::with_seed(1));
        for nth in 0..100_000 {
            if random.bool() {
                let at = 1000 * random.u64(..100);
                agenda.push(at, nth);
                heap.push(Reverse((at, nth)));
            } else {
                assert_eq!(agenda.pop(), heap.pop().map(|entry| entry.0));
            }
        }
    }
}
