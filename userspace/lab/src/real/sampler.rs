//! Follows one host's flows and counters over time.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};

use anyrdma::{Counters, Region};
use serde::{Deserialize, Serialize};

use super::station::Station;
use super::{Clock, Job};
use crate::results::trace::Cadence;
use crate::results::{Series, Trace};

/// Since the start.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Samples {
    /// By flow.
    pub(super) delivered: BTreeMap<usize, Series>,
    pub(super) windows: BTreeMap<usize, Series>,
    pub(super) retransmits: Series,
    pub(super) marks: Series,
    pub(super) trims: Series,
    pub(super) sent: u64,
    /// What its own rings and sockets had no room for.
    pub(super) overflows: u64,
}

fn totals(Counters { transport, link, ub, .. }: Counters) -> [u64; 5] {
    [
        transport.retransmits + ub.ub_retransmits,
        transport.np_ecn_marked_roce_packets + ub.ub_ecn_marked,
        transport.rx_trimmed + ub.ub_trimmed,
        transport.tx_packets + ub.ub_tx_packets,
        link.dropped_ring_full + link.dropped_socket_full + link.dropped_link_stalled,
    ]
}

/// Samples until the other end of `running` is dropped, and once more then.
pub(super) fn follow(
    job: &Job<'_>,
    station: &Station,
    clock: Clock,
    running: &Receiver<()>,
) -> Samples {
    let (mut samples, before) = (Samples::default(), totals(station.endpoint.counters()));
    let (mut cadence, traced) =
        (Cadence::new(job.setup, job.flows, job.least_step), Trace::new(job.flows.len()).flows);
    let mut is_running = true;
    while is_running {
        is_running =
            running.recv_timeout(clock.until(cadence.next)) == Err(RecvTimeoutError::Timeout);
        let (now, after) = (clock.now(), totals(station.endpoint.counters()));
        while cadence.next <= now {
            cadence.advance();
        }
        let [retransmits, marks, trims, sent, overflows] =
            std::array::from_fn(|nth| after[nth] - before[nth]);
        samples.retransmits.push(now, retransmits);
        samples.marks.push(now, marks);
        samples.trims.push(now, trims);
        (samples.sent, samples.overflows) = (sent, overflows);
        for end in station.ends.iter().take_while(|end| end.flow.start <= now) {
            if end.flow.destination == job.host {
                let series = samples.delivered.entry(end.index).or_default();
                if series.0.is_empty() {
                    series.push(end.flow.start, 0);
                }
                if series.total() < end.flow.total_bytes() {
                    series.push(now, frontier(end.memory(), series.total() as usize) as u64);
                }
            } else if !job.setup.workload.is_read
                && traced.iter().any(|traced| traced.flow == end.index)
                && let Some(window) = end.window()
            {
                samples.windows.entry(end.index).or_default().push(now, window.into());
            }
        }
    }
    samples
}

/// How far `memory` has been written, which is at least to `low`. No word of a flow is zero.
/// Where packets land out of order, it is somewhere among those.
fn frontier(memory: &Region, mut low: usize) -> usize {
    const WORD: usize = 8;
    let mut high = memory.len();
    while high - low >= WORD {
        let (middle, mut word) = (low + (high - low) / WORD / 2 * WORD, [0; WORD]);
        memory.read(middle, &mut word);
        (low, high) = if word == [0; WORD] { (low, middle) } else { (middle + WORD, high) };
    }
    if high == memory.len() && low > 0 { high } else { low }
}
