//! Spares the polls of a busier link the system call that reads a quiet socket.

use std::time::Duration;

use anyrdma_protocol::Instant;

/// A socket is quiet after this long without traffic, or once so many packets have come by other ways.
const SILENCE: Duration = Duration::from_millis(100);
const OUTRUN: u64 = 1024;
/// The time between two reads then.
const REST: Duration = Duration::from_micros(100);
/// The same after a silence beside `xdp`, which leaves a socket only its odd peers.
const LONG_REST: Duration = Duration::from_millis(1);

/// `arrivals` is the number of packets that all links have delivered so far.
#[derive(Default)]
pub(super) struct Quiet {
    is_beside_xdp: bool,
    last_traffic: Instant,
    arrivals_then: u64,
    last_read: Instant,
}

impl Quiet {
    pub(super) fn new(is_beside_xdp: bool) -> Self {
        Self { is_beside_xdp, ..Self::default() }
    }

    #[inline]
    pub(super) fn on_traffic(&mut self, now: Instant, arrivals: u64) {
        (self.last_traffic, self.arrivals_then) = (now, arrivals);
    }

    #[inline]
    pub(super) fn on_read(&mut self, now: Instant) {
        self.last_read = now;
    }

    #[inline]
    pub(super) fn is_resting(&self, now: Instant, arrivals: u64) -> bool {
        let is_silent = now > self.last_traffic + SILENCE;
        (is_silent || arrivals > self.arrivals_then + OUTRUN)
            && now < self.last_read + if is_silent && self.is_beside_xdp { LONG_REST } else { REST }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_rests_briefly_after_a_silence_or_once_it_is_outrun() {
        let (mut quiet, start) = (Quiet::default(), Instant::ZERO + SILENCE * 5);
        quiet.on_traffic(start, 7000);
        for (silence, others, rests) in
            [(SILENCE, OUTRUN, false), (SILENCE * 2, 0, true), (REST, OUTRUN + 1, true)]
        {
            quiet.on_read(start + silence);
            assert_eq!(quiet.is_resting(start + silence, 7000 + others), rests);
            assert!(!quiet.is_resting(start + silence + REST, 7000 + others));
        }
    }

    #[test]
    fn beside_xdp_only_a_silence_makes_the_rest_long() {
        for (silence, rest) in [(SILENCE * 2, LONG_REST), (REST, REST)] {
            let (mut quiet, read) = (Quiet::new(true), Instant::ZERO + silence);
            quiet.on_read(read);
            let rests = |time| quiet.is_resting(read + time, OUTRUN + 1);
            assert!(rests(rest - Duration::from_nanos(1)) && !rests(rest));
        }
    }
}
