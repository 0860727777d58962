//! All queue pairs at a glance: what each has done, and where it leads.

use super::Device;
use crate::meter::{Extent, Metered};
use crate::roce::{Counters, RouteId};

impl Device {
    /// The routes of the connected queue pairs. One may come several times.
    pub fn routes(&self) -> impl Iterator<Item = RouteId> {
        self.queue_pairs.iter().flatten().filter_map(|it| Some(it.queue_pair.status().peer?.route))
    }

    /// From now on, keeps counters for each queue pair and each of its paths. That takes up to
    /// 25 KiB for one that sprays both its requests and its responses.
    pub fn start_metering(&mut self) {
        if !std::mem::replace(&mut self.shared.tuning.meters, true) {
            self.queue_pairs.iter_mut().flatten().for_each(|it| it.queue_pair.start_metering());
        }
        self.shares.start();
    }

    /// The queue pairs that have had the most packets, and how many there are in all.
    pub fn metered(&mut self, extent: Extent) -> (Vec<Metered<Counters>>, usize) {
        let indices = (0..).zip(&self.queue_pairs).filter_map(|(nth, it)| it.as_ref().map(|_| nth));
        let (busiest, count) =
            self.shares.busiest(&self.shared.counters, (indices, extent.connections), |share| {
                share.tx_packets + share.rx_packets
            });
        let read = |(rank, (index, counters)): (usize, (usize, Counters))| {
            let queue_pair = &mut self.queue_pairs[index].as_mut()?.queue_pair;
            Some(queue_pair.metered(counters, rank < extent.with_paths))
        };
        (busiest.into_iter().enumerate().filter_map(read).collect(), count)
    }
}
