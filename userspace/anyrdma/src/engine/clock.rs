//! The time, as the engine gives it to the protocols.

use anyrdma_protocol::Instant;
use rustix::time::{ClockId, Timespec, clock_gettime};

/// The clock that the timerfd runs on.
#[inline]
pub(crate) fn now() -> Instant {
    read_clock(ClockId::Monotonic)
}

/// The same as of the last timer tick, which is several times quicker to read.
#[inline]
pub(super) fn rough_now() -> Instant {
    read_clock(ClockId::MonotonicCoarse)
}

#[inline(always)]
fn read_clock(clock: ClockId) -> Instant {
    let Timespec { tv_sec, tv_nsec } = clock_gettime(clock);
    Instant::from_nanos(tv_sec as u64 * 1_000_000_000 + tv_nsec as u64)
}
