//! Deficit round robin over the connections that have something to send.

use std::collections::VecDeque;

/// The bytes that a connection may send per turn: what a small request waits per busy neighbour.
const QUANTUM: i32 = 16 << 10;

/// A queue of connection indices, each in it at most once.
#[derive(Debug, Default)]
pub(crate) struct RoundRobin {
    /// Indices, with the bytes that each may still send. A packet may overdraw them.
    ready: VecDeque<(usize, i32)>,
    is_ready: Vec<bool>,
}

impl RoundRobin {
    /// Makes room for `index`, so that waking it never allocates.
    pub(crate) fn admit(&mut self, index: usize) {
        let connections = self.is_ready.len().max(index + 1);
        self.is_ready.resize(connections, false);
        self.ready.reserve(connections - self.ready.len());
    }

    #[inline]
    pub(crate) fn wake(&mut self, index: usize) {
        if !self.is_ready[index] {
            self.is_ready[index] = true;
            self.ready.push_back((index, QUANTUM));
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.ready.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = usize> {
        self.ready.iter().map(|entry| entry.0)
    }

    /// Whose turn it is, and after how many bytes another connection takes over.
    #[inline]
    pub(crate) fn turn(&self) -> Option<(usize, u32)> {
        let &(index, deficit) = self.ready.front()?;
        Some((index, if self.len() == 1 { u32::MAX } else { deficit as u32 }))
    }

    /// The current connection has sent `bytes`.
    #[inline]
    pub(crate) fn charge(&mut self, bytes: u32) {
        if let Some((_, deficit)) = self.ready.front_mut() {
            *deficit = deficit.saturating_sub_unsigned(bytes);
            if *deficit <= 0 {
                // One that was alone may have overdrawn by many turns, at nobody's expense.
                *deficit = *deficit % QUANTUM + QUANTUM;
                self.pass();
            }
        }
    }

    /// The current connection goes to the back.
    #[inline]
    pub(crate) fn pass(&mut self) {
        if let Some(current) = self.ready.pop_front() {
            self.ready.push_back(current);
        }
    }

    /// The current connection has nothing to send.
    #[inline]
    pub(crate) fn rest(&mut self) {
        if let Some((index, _)) = self.ready.pop_front() {
            self.is_ready[index] = false;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_shared_equally_whatever_the_packet_sizes() {
        let (sizes, mut sent) = ([100, 1500, 4200], [0u32; 3]);
        let mut robin = RoundRobin::default();
        for index in [0, 1, 2, 1] {
            robin.admit(index);
            robin.wake(index);
        }
        for _ in 0..100_000 {
            let (index, _) = robin.turn().unwrap();
            robin.charge(sizes[index]);
            sent[index] += sizes[index];
        }
        let spread = sent.iter().max().unwrap() - sent.iter().min().unwrap();
        assert!(spread <= QUANTUM as u32 + 4200, "{sent:?}");
    }
}
