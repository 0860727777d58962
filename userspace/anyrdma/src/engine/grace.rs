//! How long the engine may stay undriven after a caller's last poll.
//!
//! Callers keep moving an alarm that far ahead. While it is due before the kernel's next tick, each
//! move sets the CPU's timer, which in a virtual machine can take several round trips. So the grace
//! grows with a spell of unbroken polling, at whose end the longer wait is only a small part of it.

use std::time::Duration;

use anyrdma_protocol::Instant;

pub(super) const SHORTEST: Duration = Duration::from_millis(1);
/// Half of it is a tick at 250 Hz.
const LONGEST: Duration = Duration::from_millis(8);
/// A grace doubles after polling for so many times its length.
const TO_DOUBLE: u32 = 16;

#[derive(Default)]
pub(super) struct Grace {
    /// In microseconds, which are quicker to add to a time than a `Duration`.
    length: u16,
    doubles_at: Instant,
    last_poll: Instant,
}

impl Grace {
    /// The caller has been away, however briefly.
    #[inline]
    pub(super) fn on_break(&mut self, now: Instant) {
        self.set(now, SHORTEST);
    }

    /// Returns the middle and the end of the grace that this poll earns.
    #[inline]
    pub(super) fn on_poll(&mut self, now: Instant) -> (Instant, Instant) {
        if now > std::mem::replace(&mut self.last_poll, now) + SHORTEST {
            self.on_break(now);
        } else if now >= self.doubles_at {
            self.set(now, micros(2 * self.length).clamp(SHORTEST, LONGEST));
        }
        (now + micros(self.length / 2), now + micros(self.length))
    }

    #[cold]
    fn set(&mut self, now: Instant, length: Duration) {
        (self.length, self.doubles_at) = (length.as_micros() as u16, now + TO_DOUBLE * length);
    }
}

#[inline]
fn micros(count: u16) -> Duration {
    Duration::from_micros(count.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unbroken_polling_earns_a_longer_grace() {
        let (mut grace, mut now) = (Grace::default(), Instant::ZERO + LONGEST);
        let mut after = |polls, gap| {
            let graces = (0..polls).map(|_| {
                now += gap;
                grace.on_poll(now).1 - now
            });
            graces.last().unwrap().as_millis()
        };
        assert_eq!([16, 1, 32, 64, 5000].map(|polls| after(polls, SHORTEST)), [1, 2, 4, 8, 8]);
        assert_eq!([1, 5000].map(|polls| after(polls, 2 * SHORTEST)), [1, 1]);
    }
}
