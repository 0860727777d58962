//! Selective repeat at the receiver: which packets have come, and what is kept of the early ones.

use std::collections::VecDeque;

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

/// The receiving side of one reliable connection. It keeps a `T` for each early packet.
#[derive(Debug)]
pub struct Reorder<T> {
    expected: u64,
    window: u32,
    count: u32,
    /// From the expected packet on, up to the last that has come.
    places: VecDeque<Option<T>>,
}

impl<T> Reorder<T> {
    /// Expects `first`, and takes up to `window` packets from the expected one on.
    pub fn new(first: u64, window: u32) -> Self {
        Self { expected: first, window, count: 0, places: VecDeque::new() }
    }

    /// The first sequence number that is missing.
    #[inline]
    pub fn expected(&self) -> u64 {
        self.expected
    }

    /// How many packets it keeps.
    #[inline]
    pub fn kept(&self) -> usize {
        self.count as usize
    }

    /// Where a packet with this sequence number stands.
    #[inline]
    pub fn standing(&self, sequence: u64) -> Standing {
        match sequence.checked_sub(self.expected) {
            Some(0) => Standing::Next,
            Some(ahead) if ahead >= self.window.into() => Standing::Beyond,
            Some(ahead) if self.places.get(ahead as usize).is_none_or(Option::is_none) => {
                Standing::Early
            }
            _ => Standing::Duplicate,
        }
    }

    /// Keeps an [early](Standing::Early) packet.
    pub fn keep(&mut self, sequence: u64, packet: T) {
        let place = (sequence - self.expected) as usize;
        if place >= self.places.len() {
            self.places.resize_with(place + 1, || None);
        }
        self.count += u32::from(self.places[place].replace(packet).is_none());
    }

    /// Steps past the expected packet. If the one after it has come, returns that, which must then
    /// be stepped past too.
    #[inline]
    pub fn advance(&mut self) -> Option<T> {
        self.advance_to(self.expected + 1, drop)
    }

    /// The same for all before `sequence`, of which `discard` gets any that were kept.
    #[inline(always)]
    pub fn advance_to(&mut self, sequence: u64, discard: impl FnMut(T)) -> Option<T> {
        let steps = sequence.checked_sub(self.expected)?;
        self.expected = sequence;
        if self.places.is_empty() { None } else { self.pass(steps, discard) }
    }

    #[inline(never)]
    fn pass(&mut self, steps: u64, mut discard: impl FnMut(T)) -> Option<T> {
        for packet in self.places.drain(..self.places.len().min(steps as usize)).flatten() {
            self.count -= 1;
            discard(packet);
        }
        self.places.front_mut()?.take().inspect(|_| self.count -= 1)
    }

    /// The early packets' sequence numbers, in rising order.
    #[inline]
    pub fn early(&self) -> impl DoubleEndedIterator<Item = u64> {
        let places = self.places.iter().enumerate();
        places.filter_map(|(ahead, place)| place.as_ref().map(|_| self.expected + ahead as u64))
    }

    /// Gives back the memory that reordering has taken.
    pub fn trim(&mut self) {
        self.places.shrink_to_fit();
    }
}
