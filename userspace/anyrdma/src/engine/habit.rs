//! Learns whether a caller goes on polling with only receives posted, or when its stream has run dry.
//!
//! Most do, and are served fastest if the background thread keeps out of their way. But some then
//! wait for a peer's WRITE by watching memory, and would lose a grace period in every round trip.

/// For how many occasions a caller is doubted after it has stayed away: from the first to the second.
const DOUBT: (u32, u32) = (2, 4096);

#[derive(Debug)]
pub(super) struct Habit {
    doubts_left: u32,
    next_doubt: u32,
    /// The last occasion ended in trust.
    is_trusted: bool,
}

impl Default for Habit {
    fn default() -> Self {
        Self { doubts_left: 0, next_doubt: DOUBT.0, is_trusted: false }
    }
}

impl Habit {
    /// A poll has finished the caller's last request. Returns whether to expect another poll.
    #[inline]
    pub(super) fn will_return(&mut self) -> bool {
        if self.is_trusted {
            self.next_doubt = DOUBT.0;
        }
        self.is_trusted = self.doubts_left == 0;
        self.doubts_left = self.doubts_left.saturating_sub(1);
        self.is_trusted
    }

    /// Packets have waited until the grace period ran out.
    pub(super) fn on_absence(&mut self) {
        if std::mem::take(&mut self.is_trusted) {
            self.doubts_left = self.next_doubt;
            self.next_doubt = (self.next_doubt * 4).min(DOUBT.1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how often the caller was waited for in vain, and how often doubted in vain.
    fn play(stays_away: impl Fn(u32) -> bool) -> (u32, u32) {
        let (mut habit, mut mistakes) = (Habit::default(), (0, 0));
        for round in 0..10_000 {
            match (habit.will_return(), stays_away(round)) {
                (true, true) => (mistakes.0, ()) = (mistakes.0 + 1, habit.on_absence()),
                (false, false) => mistakes.1 += 1,
                _ => {}
            }
        }
        mistakes
    }

    #[test]
    fn a_caller_that_watches_memory_is_soon_known_and_one_stall_costs_a_poller_little() {
        assert_eq!(play(|_| true), (8, 0));
        assert_eq!(play(|round| round % 1000 == 0), (10, 20));
    }
}
