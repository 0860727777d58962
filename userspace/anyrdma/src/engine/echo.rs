//! Learns whether the caller answers each WRITE that lands.
//!
//! Such a caller is watching memory, or soon will be. Then the ACK can go with the answer, and the
//! peer, which still polls for it, needs no wake-up at all.

use std::time::Duration;

use anyrdma_protocol::Instant;

/// A post this soon after a packet counts as its answer.
const PROMPT: Duration = Duration::from_micros(100);
/// The answers in a row before ACKs wait: from the first to the second, rising with each wait in vain.
const STREAK: (u32, u32) = (8, 4096);

#[derive(Debug)]
pub(super) struct Echo {
    /// When the packet came that has had no answer yet.
    unanswered: Option<Instant>,
    streak: u32,
    needed: u32,
}

impl Default for Echo {
    fn default() -> Self {
        Self { unanswered: None, streak: 0, needed: STREAK.0 }
    }
}

impl Echo {
    /// Packets have come that need an ACK and complete no receive. Returns whether that should wait.
    #[inline]
    pub(super) fn on_arrival(&mut self, now: Instant) -> bool {
        if self.unanswered.replace(now).is_some() {
            self.end_streak();
        }
        self.is_awaited()
    }

    #[inline]
    pub(super) fn on_post(&mut self, now: Instant) {
        match self.unanswered.take() {
            Some(arrival) if now - arrival < PROMPT => self.streak = self.streak.saturating_add(1),
            Some(_) => self.end_streak(),
            None => {}
        }
    }

    /// Whether an ACK waits for a post.
    #[inline]
    pub(super) fn is_awaited(&self) -> bool {
        self.unanswered.is_some() && self.streak >= self.needed
    }

    /// A long streak has paid for its one wait in vain.
    fn end_streak(&mut self) {
        match std::mem::take(&mut self.streak).checked_sub(self.needed) {
            Some(0..32) => self.needed = (self.needed * 4).min(STREAK.1),
            Some(_) => self.needed = STREAK.0,
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how many ACKs went with an answer, and how many waited in vain.
    fn play(answers: impl Fn(u32) -> bool) -> (u32, u32) {
        let (mut echo, mut outcome) = (Echo::default(), (0, 0));
        for round in 0..10_000 {
            let waits = u32::from(echo.on_arrival(Instant::ZERO));
            if answers(round) {
                echo.on_post(Instant::ZERO);
                outcome.0 += waits;
            } else {
                outcome.1 += waits;
            }
        }
        outcome
    }

    #[test]
    fn acks_wait_only_for_a_caller_that_keeps_answering() {
        assert_eq!(play(|_| true), (10_000 - 8, 0));
        assert_eq!(play(|_| false), (0, 0));
        assert_eq!(play(|round| round % 2 == 0), (0, 0));
        assert_eq!(play(|round| round % 10 != 0), (1, 1));
    }
}
