//! Holds an endpoint's data to a rate, as a NIC's own wire would.
//!
//! Behind a virtual interface the real limit is further on. Whatever is sent beyond it queues there,
//! where connections take no turns and the wait is taken for congestion.

use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::congestion::LinkInfo;

/// How far ahead of the wire it may be, so that a late wake-up leaves no gap.
const LEAD: Duration = Duration::from_micros(200);
/// Ethernet's preamble, checksum and gap.
const UNSEEN_BYTES: usize = 24;

pub(crate) struct Pacer {
    bytes_per_second: f64,
    full_packet: Duration,
    /// When the wire will have carried all that was sent.
    free_at: Instant,
    is_holding: bool,
}

impl Pacer {
    pub(crate) fn new(link: &LinkInfo) -> Self {
        let bytes_per_second = link.bytes_per_second();
        let full_packet = Duration::from_secs_f64(link.packet_bytes() / bytes_per_second);
        Self { bytes_per_second, full_packet, free_at: Instant::ZERO, is_holding: false }
    }

    /// How many full packets may leave now.
    pub(super) fn budget(&mut self, now: Instant) -> usize {
        self.free_at = self.free_at.max(now);
        let budget = (now + LEAD - self.free_at).div_duration_f64(self.full_packet).ceil() as usize;
        self.is_holding = budget == 0;
        budget
    }

    pub(super) fn charge(&mut self, frame_len: usize) {
        let bytes = (frame_len + UNSEEN_BYTES) as f64;
        self.free_at += Duration::from_secs_f64(bytes / self.bytes_per_second);
    }

    /// When to ask again, if the last budget was none.
    pub(super) fn held_until(&self) -> Option<Instant> {
        self.is_holding
            .then(|| Instant::ZERO + (self.free_at - Instant::ZERO).saturating_sub(LEAD / 2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_that_wakes_when_told_gets_the_rate_and_no_burst_after_a_pause() {
        for rate in [10_000_000, 10_000_000_000] {
            let mut link = LinkInfo::new(1024, 1);
            link.rate = Some(rate);
            let (mut pacer, start) = (Pacer::new(&link), Instant::ZERO + Duration::from_secs(5));
            let (mut now, mut bits) = (start, 0);
            while now - start < Duration::from_secs(1) {
                for _ in 0..pacer.budget(now) {
                    pacer.charge(1082);
                    bits += 8 * 1106;
                }
                now = pacer.held_until().unwrap_or(now);
            }
            assert!(u64::abs_diff(bits, rate) < rate / 500, "{bits}");
        }
    }
}
