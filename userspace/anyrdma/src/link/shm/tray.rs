//! Whose turn it is at a ring's tray, which can take the place of one short record.
//!
//! Cache lines that two cores keep passing to each other cross sooner than the ring's, which come
//! from further away on each lap. The writer may fill the tray again once it has heard that the
//! reader has emptied it. That news rides in the head of the opposite ring, and so costs no crossing.

/// The bit of a head that changes each time the tray is filled.
const TURN: u64 = 1;
/// The bit that repeats the opposite ring's turn, once that tray is empty.
const ECHO: u64 = 2;

/// What a record's length is combined with, to say which position the tray stands in for.
#[inline(always)]
pub(super) fn tag(position: u64) -> u64 {
    position << 10
}

/// The writer's part.
pub(super) struct Filler {
    flags: u64,
    is_empty: bool,
}

impl Filler {
    pub(super) fn resume(head: u64) -> Self {
        Self { flags: head & (TURN | ECHO), is_empty: false }
    }

    /// For the low bits of the head.
    #[inline(always)]
    pub(super) fn flags(&self) -> u64 {
        self.flags
    }

    /// Whether that is known.
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.is_empty
    }

    /// Has the tray stand in for `position`, and returns the tag.
    #[inline(always)]
    pub(super) fn fill(&mut self, position: u64) -> u64 {
        (self.flags, self.is_empty) = (self.flags ^ TURN, false);
        tag(position)
    }

    /// Learns from our reader of the opposite ring what the peer has emptied, and what we have.
    #[inline(always)]
    pub(super) fn hear(&mut self, opposite: &Emptier) {
        let turn = self.flags & TURN;
        self.is_empty = opposite.head & ECHO == turn * ECHO;
        self.flags = turn | ((opposite.emptied & TURN) * ECHO);
    }
}

/// The reader's part.
pub(super) struct Emptier {
    /// As last seen, with its flags.
    head: u64,
    /// The same as of when the tray was last known to be empty.
    emptied: u64,
}

impl Emptier {
    pub(super) fn start(head: u64) -> Self {
        Self { head, emptied: head }
    }

    #[inline(always)]
    pub(super) fn see(&mut self, head: u64) {
        self.head = head;
    }

    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        (self.head ^ self.emptied) & TURN != 0
    }

    #[inline(always)]
    pub(super) fn on_empty(&mut self) {
        self.emptied = self.head;
    }
}
