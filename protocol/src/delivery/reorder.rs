//! Selective repeat at the receiver: which packets have come, and what is kept of the early ones.

use std::collections::BTreeMap;

/// Where a packet stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It has come before.
    Duplicate,
    /// It is the one that is expected.
    Next,
    /// It lies beyond a hole.
    Early,
    /// It lies beyond the window.
    Beyond,
}

/// The receiving side of one reliable connection. It keeps a `T` for each early packet, and no
/// memory while there is none.
#[derive(Debug)]
pub struct Reorder<T> {
    expected: u64,
    window: u32,
    early: BTreeMap<u64, T>,
}

impl<T> Reorder<T> {
    /// Expects `first`, and takes up to `window` packets from the expected one on.
    pub fn new(first: u64, window: u32) -> Self {
        Self { expected: first, window, early: BTreeMap::new() }
    }

    /// The first sequence number that is missing.
    #[inline]
    pub fn expected(&self) -> u64 {
        self.expected
    }

    /// Where a packet with this sequence number stands.
    #[inline]
    pub fn standing(&self, sequence: u64) -> Standing {
        match sequence.checked_sub(self.expected) {
            Some(0) => Standing::Next,
            Some(ahead) if ahead >= self.window.into() => Standing::Beyond,
            Some(_) if !self.early.contains_key(&sequence) => Standing::Early,
            _ => Standing::Duplicate,
        }
    }

    /// Keeps an [early](Standing::Early) packet.
    pub fn keep(&mut self, sequence: u64, packet: T) {
        self.early.insert(sequence, packet);
    }

    /// Steps past the expected packet. If the one after it has come, returns that, which must then
    /// be stepped past too.
    #[inline]
    pub fn advance(&mut self) -> Option<T> {
        self.expected += 1;
        let next = self.early.first_entry().filter(|next| *next.key() == self.expected)?.remove();
        if self.early.is_empty() {
            // An emptied map would keep its last node.
            self.early = BTreeMap::new();
        }
        Some(next)
    }

    /// The early packets' sequence numbers, in rising order.
    pub fn early(&self) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator {
        self.early.keys().copied()
    }
}
