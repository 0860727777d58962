//! The retransmission timer, and the patience behind it.

use std::time::Duration;

use crate::Instant;

/// No retry is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exhausted;

/// Counts retries since the last progress.
#[derive(Clone, Copy, Debug)]
pub struct Retries {
    limit: Option<u8>,
    spent: u8,
}

impl Retries {
    /// Allows `limit` retries in a row, or any number.
    pub fn new(limit: Option<u8>) -> Self {
        Self { limit, spent: 0 }
    }

    /// Uses up one retry.
    pub fn spend(&mut self) -> Result<(), Exhausted> {
        if self.limit == Some(self.spent) {
            return Err(Exhausted);
        }
        self.spent = self.spent.saturating_add(1);
        Ok(())
    }

    /// Forgives all retries so far.
    pub fn reload(&mut self) {
        self.spent = 0;
    }
}

/// Runs while packets are unacknowledged, and backs off while nothing is heard.
#[derive(Clone, Copy, Debug)]
pub struct RetryTimer {
    timeout: Option<Duration>,
    doublings: u8,
    max_doublings: u8,
    deadline: Option<Instant>,
}

impl RetryTimer {
    /// InfiniBand lets the timer run up to four times its nominal length.
    const MAX_DOUBLINGS: u8 = 2;

    /// A stopped timer. Without a `timeout` it never fires.
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, doublings: 0, max_doublings: Self::MAX_DOUBLINGS, deadline: None }
    }

    /// Lets it double this often, up to 30 times, in place of twice.
    pub fn with_doublings(self, most: u8) -> Self {
        Self { max_doublings: most.min(30), ..self }
    }

    /// When it fires.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Starts it, unless it runs already.
    #[inline]
    pub fn start(&mut self, now: Instant) {
        if self.deadline.is_none() {
            self.deadline =
                self.timeout.map(|timeout| now + timeout.saturating_mul(1 << self.doublings));
        }
    }

    /// Stops it and ends the back-off, because the peer was heard from.
    #[inline]
    pub fn reset(&mut self) {
        (self.deadline, self.doublings) = (None, 0);
    }

    /// Whether it has run out. If so, it stops, and will run longer next time.
    pub fn poll_expired(&mut self, now: Instant) -> bool {
        let expired = self.deadline.take_if(|deadline| *deadline <= now).is_some();
        self.doublings = (self.doublings + u8::from(expired)).min(self.max_doublings);
        expired
    }
}
