//! Whether a ring's long records go through the caches or past them.
//!
//! An ordinary store first takes its cache line back from the reader. Between cores that share no
//! cache, that is several times slower than streaming to main memory, and otherwise it is faster.
//! Threads and virtual cores move, so the writer keeps timing its stores.

use std::time::Duration;

/// Shorter records are about latency, which main memory would add to.
pub(super) const LONG: usize = 2048;
/// One long record in this many is timed.
const SAMPLE_EVERY: u32 = 8;
/// The lead of slow samples over quick ones that starts streaming. A few may just be interrupted.
const PROOF: u32 = 8;
/// The records to stream before ordinary stores get another try.
const SPELL: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    /// Through the caches, with no thought for the next record.
    Short,
    Cached,
    /// The same, and [`Stores::note`] wants its time.
    Timed,
    Streamed,
}

/// What a sample has timed.
#[derive(Clone, Copy)]
pub(super) enum Work {
    Copy,
    CopyWithCrc,
}

impl Work {
    /// A KiB goes to main memory in less.
    fn slow_kib(self) -> Duration {
        Duration::from_nanos(match self {
            Self::Copy => 100,
            Self::CopyWithCrc => 160,
        })
    }
}

#[derive(Default)]
pub(super) struct Stores {
    untimed: u32,
    slow_lead: u32,
    left_to_stream: u32,
}

impl Stores {
    #[inline]
    pub(super) fn choose(&mut self, len: usize) -> Way {
        if len < LONG {
            Way::Short
        } else if self.left_to_stream > 0 {
            self.left_to_stream -= 1;
            Way::Streamed
        } else {
            self.untimed = (self.untimed + 1) % SAMPLE_EVERY;
            if self.untimed == 0 { Way::Timed } else { Way::Cached }
        }
    }

    pub(super) fn note(&mut self, work: Work, len: usize, time: Duration) {
        let is_slow = time * 1024 > work.slow_kib() * len as u32;
        self.slow_lead =
            if is_slow { self.slow_lead + 1 } else { self.slow_lead.saturating_sub(1) };
        if self.slow_lead == PROOF {
            (self.slow_lead, self.left_to_stream) = (PROOF / 2, SPELL);
        }
    }

    #[cfg(test)]
    pub(super) fn streaming_for(records: u32) -> Self {
        Self { left_to_stream: records, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUICK: Duration = Duration::from_nanos(300);
    const SLOW: Duration = Duration::from_micros(3);

    /// How many of 100,000 records of `len` bytes are streamed, if the samples take `times` in turn.
    fn streamed(stores: &mut Stores, len: usize, times: &[Duration]) -> u32 {
        streamed_for(Work::Copy, stores, len, times)
    }

    fn streamed_for(work: Work, stores: &mut Stores, len: usize, times: &[Duration]) -> u32 {
        let (mut times, mut streamed) = (times.iter().cycle(), 0);
        for _ in 0..100_000 {
            match stores.choose(len) {
                Way::Short | Way::Cached => {}
                Way::Timed => stores.note(work, len, *times.next().unwrap()),
                Way::Streamed => streamed += 1,
            }
        }
        streamed
    }

    #[test]
    fn long_records_stream_while_stores_are_slow_and_no_longer() {
        let mut stores = Stores::default();
        assert_eq!(streamed(&mut stores, 4096, &[QUICK]), 0);
        assert!(streamed(&mut stores, 4096, &[SLOW]) > 99_000);
        assert!(streamed(&mut stores, 4096, &[QUICK]) <= SPELL);
        assert_eq!(streamed(&mut stores, 4096, &[QUICK]), 0);
    }

    #[test]
    fn a_time_that_a_crc_would_explain_is_slow_for_a_plain_copy() {
        let times = [Duration::from_nanos(520)];
        assert_eq!(streamed_for(Work::CopyWithCrc, &mut Stores::default(), 4096, &times), 0);
        assert!(streamed_for(Work::Copy, &mut Stores::default(), 4096, &times) > 99_000);
    }

    #[test]
    fn interruptions_do_not_start_it_however_long_they_are() {
        let times = [Duration::from_secs(3600), SLOW, SLOW, QUICK, QUICK, QUICK];
        assert_eq!(streamed(&mut Stores::default(), 4096, &times), 0);
    }

    #[test]
    fn short_records_never_stream() {
        assert_eq!(streamed(&mut Stores::streaming_for(SPELL), LONG - 64, &[SLOW]), 0);
    }
}
