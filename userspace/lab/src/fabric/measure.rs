//! What a fabric tells of a run.

use super::{Counts, Fabric, Time};
use crate::results::{Figures, PathLoad, Trace};

/// The leaves after this many links are left out of a trace.
const TRACED_LINKS: u32 = 64;

impl<T> Fabric<T> {
    /// Adds a sample, for `elapsed` after the start.
    pub(crate) fn sample(&mut self, elapsed: Time, trace: &mut Trace) {
        trace.queue_bytes.push(elapsed, std::mem::take(&mut self.recent_depth));
        trace.marks.push(elapsed, self.counts.marks);
        trace.trims.push(elapsed, self.counts.trims);
        trace.drops.push(elapsed, self.counts.drops);
    }

    /// Fills in its part of a run that has taken `elapsed`.
    pub(crate) fn conclude(&self, elapsed: Time, figures: &mut Figures, trace: &mut Trace) {
        let ports =
            || (0..).zip(&self.ports).filter(|&(port, _)| !self.is_host(port)).map(|both| both.1);
        figures.queue_bytes_mean = ports().map(|port| port.mean_depth(elapsed)).reduce(f64::max);
        figures.queue_bytes_max = ports().map(|port| port.deepest).max();
        let Counts { marks, trims, drops, pauses, .. } = self.counts;
        (figures.marks, figures.trims, figures.drops, figures.pauses) =
            (marks, trims, Some(drops), Some(pauses));

        let topology = &self.topology;
        let links = |leaf| {
            (0..topology.spines).map(move |spine| {
                let bytes = self.ports[2 * topology.leaf_cable(leaf, spine) as usize].carried;
                PathLoad { leaf, spine, bytes }
            })
        };
        // On Unified Bus even a receiver sends some data packets, with its acknowledgements.
        let load = |leaf| links(leaf).map(|link| link.bytes).sum::<u64>();
        let least = (0..topology.leaves()).map(load).max().unwrap_or(0) / 50;
        let leaves = (0..topology.leaves()).filter(|&leaf| load(leaf) > least);
        trace.paths =
            leaves.take(TRACED_LINKS.div_ceil(topology.spines) as usize).flat_map(links).collect();
    }
}
