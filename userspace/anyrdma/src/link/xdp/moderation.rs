//! Looks at the receive rings less often while frames stream in, as a NIC moderates its interrupts.
//!
//! Each look takes a ring's cache lines from the core that fills it, which then waits to get them
//! back for its next frame. Messages too short to make a stream, alone or in exchange, are never held up.

use std::time::Duration;

use anyrdma_protocol::Instant;

use crate::link::RECEIVE_BATCH;

/// The time between two looks at a stream.
const REST: Duration = Duration::from_micros(32);
/// A stream ends with a silence of this length.
const SILENCE: Duration = Duration::from_micros(200);
/// Arrivals make a stream once they lead by this much. 64 KiB in packets of 1 KiB do not get there.
const STREAM_LEAD: usize = 96;
/// What a departure takes off that lead: more than any request answers, and less than an ACK does.
const DEPARTURE_WEIGHT: usize = 8;

#[derive(Default)]
pub(super) struct Moderation {
    lead: usize,
    last_arrival: Instant,
    next_look: Instant,
}

impl Moderation {
    #[inline]
    pub(super) fn is_resting(&self, now: Instant) -> bool {
        now < self.next_look
    }

    #[inline]
    pub(super) fn on_arrivals(&mut self, now: Instant, count: usize) {
        let lead = if now > self.last_arrival + SILENCE { 0 } else { self.lead };
        (self.lead, self.last_arrival) = ((lead + count).min(STREAM_LEAD + 32), now);
        // A reader that falls behind has no time to rest.
        if self.lead >= STREAM_LEAD && count < RECEIVE_BATCH * 3 / 4 {
            self.next_look = now + REST;
        }
    }

    #[inline]
    pub(super) fn on_departures(&mut self, count: usize) {
        self.lead = self.lead.saturating_sub(count.saturating_mul(DEPARTURE_WEIGHT));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it ever rests, while turns of `arrivals` and `departures` follow each other after `gap`.
    fn rests(arrivals: usize, departures: usize, gap: Duration) -> bool {
        let (mut moderation, mut now) = (Moderation::default(), Instant::ZERO);
        (0..1000).any(|_| {
            now += gap;
            moderation.on_departures(departures);
            (0..arrivals).any(|_| {
                now += Duration::from_micros(1);
                moderation.on_arrivals(now, 1);
                moderation.is_resting(now)
            })
        })
    }

    #[test]
    fn only_a_stream_is_held_up() {
        assert!(rests(32, 1, Duration::ZERO), "a stream with its ACKs");
        assert!(!rests(2, 1, Duration::ZERO), "a ping-pong with ACKs one way");
        assert!(!rests(64, 64, Duration::ZERO), "a ping-pong of 64 KiB");
        assert!(!rests(64, 0, 2 * SILENCE), "lone messages of 64 KiB");
    }

    #[test]
    fn a_rest_is_short_and_a_reader_that_lags_takes_none() {
        let (mut moderation, now) = (Moderation::default(), Instant::ZERO);
        (0..10).for_each(|_| moderation.on_arrivals(now, RECEIVE_BATCH));
        assert!(!moderation.is_resting(now));
        moderation.on_arrivals(now, 1);
        assert!(moderation.is_resting(now) && !moderation.is_resting(now + REST));
    }
}
