//! Whether a ring's long records go through the caches or past them.
//!
//! An ordinary store first takes its cache line back from the reader. Between cores that share no
//! cache, that is several times slower than streaming to main memory, and otherwise it is faster.
//! Threads and virtual cores move, so the writer keeps timing its stores.

use std::ops::RangeInclusive;
use std::time::Duration;

/// Shorter records are about latency, which main memory would add to.
pub(super) const LONG: usize = 2048;
/// One long record in this many is timed.
const SAMPLE_EVERY: u32 = 8;
/// The lead of slow samples over quick ones that starts streaming. A few may just be interrupted.
const PROOF: u32 = 8;
/// The records to stream before ordinary stores get another try.
const SPELL: u32 = 4096;

/// Nanoseconds for a KiB, beyond which a plain copy is slow. It goes to main memory in less.
const SLOW_COPY: u32 = 100;
/// The same with a CRC, whose cost differs more between CPUs. Within this range, the bound follows
/// twice the median time of streaming.
const SLOW_COPY_WITH_CRC: RangeInclusive<u32> = 80..=160;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    /// Through the caches, with no thought for the next record.
    Short,
    Cached,
    Streamed,
}

/// What a sample has timed.
#[derive(Clone, Copy)]
pub(super) enum Work {
    Copy,
    CopyWithCrc,
}

pub(super) struct Stores {
    untimed: u32,
    slow_lead: u32,
    left_to_stream: u32,
    slow_copy_with_crc: u32,
}

impl Default for Stores {
    fn default() -> Self {
        // Only a spell of streaming can tell whether that is too low.
        let slow_copy_with_crc = *SLOW_COPY_WITH_CRC.start();
        Self { untimed: 0, slow_lead: 0, left_to_stream: 0, slow_copy_with_crc }
    }
}

impl Stores {
    /// The way for the next record, and whether [`note`](Self::note) wants its time.
    #[inline]
    pub(super) fn choose(&mut self, len: usize) -> (Way, bool) {
        if len < LONG {
            return (Way::Short, false);
        }
        let way = if self.left_to_stream > 0 { Way::Streamed } else { Way::Cached };
        self.left_to_stream = self.left_to_stream.saturating_sub(1);
        self.untimed = (self.untimed + 1) % SAMPLE_EVERY;
        (way, self.untimed == 0)
    }

    pub(super) fn note(&mut self, way: Way, work: Work, len: usize, time: Duration) {
        let exceeds = |nanos: u32| time * 1024 > Duration::from_nanos(nanos.into()) * len as u32;
        match (way, work) {
            (Way::Cached, Work::Copy) => self.count(exceeds(SLOW_COPY)),
            (Way::Cached, Work::CopyWithCrc) => self.count(exceeds(self.slow_copy_with_crc)),
            (Way::Streamed, Work::CopyWithCrc) => {
                let bound = self.slow_copy_with_crc;
                let moved = if exceeds(bound / 2) { bound + 1 } else { bound - 1 };
                if SLOW_COPY_WITH_CRC.contains(&moved) {
                    self.slow_copy_with_crc = moved;
                }
            }
            (Way::Streamed, Work::Copy) | (Way::Short, _) => {}
        }
    }

    fn count(&mut self, is_slow: bool) {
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
        let mut times = times.iter().cycle();
        streamed_for(Work::Copy, stores, len, |_| *times.next().unwrap())
    }

    fn streamed_for(
        work: Work,
        stores: &mut Stores,
        len: usize,
        mut time: impl FnMut(Way) -> Duration,
    ) -> u32 {
        let mut streamed = 0;
        for _ in 0..100_000 {
            let (way, is_timed) = stores.choose(len);
            if is_timed {
                stores.note(way, work, len, time(way));
            }
            streamed += u32::from(way == Way::Streamed);
        }
        streamed
    }

    /// The same for 4 KiB, which takes so many nanoseconds either way.
    fn streamed_at(work: Work, cached: u64, streamed: u64) -> u32 {
        let time = |way| Duration::from_nanos(if way == Way::Cached { cached } else { streamed });
        streamed_for(work, &mut Stores::default(), 4096, time)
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
        assert_eq!(streamed_at(Work::CopyWithCrc, 520, 400), SPELL);
        assert!(streamed_at(Work::Copy, 520, 400) > 99_000);
    }

    #[test]
    fn where_streaming_is_quick_less_counts_as_slow() {
        assert!(streamed_at(Work::CopyWithCrc, 520, 200) > 99_000);
        assert_eq!(streamed_at(Work::CopyWithCrc, 120, 200), 0);
    }

    #[test]
    fn the_bound_stays_in_its_range_whatever_streaming_takes() {
        assert!(streamed_at(Work::CopyWithCrc, 650, 1_000_000) > 99_000);
        let time = |way| if way == Way::Cached { QUICK } else { Duration::ZERO };
        let mut stores = Stores::streaming_for(SPELL);
        assert_eq!(streamed_for(Work::CopyWithCrc, &mut stores, 4096, time), SPELL);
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
