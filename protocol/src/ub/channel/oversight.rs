//! All channels at a glance: what each has done, and where it leads.

use super::Channels;
use super::table::established;
use crate::meter::{Extent, Metered};
use crate::ub::{Counters, Route};

impl Channels {
    pub(in crate::ub) fn start_metering(&mut self) {
        if !std::mem::replace(&mut self.settings.tuning.meters, true) {
            self.table.iter_mut().for_each(|(_, channel)| channel.sender.ledger.meter_if(true));
        }
        self.shares.start();
    }

    pub(in crate::ub) fn metered(
        &mut self,
        totals: &Counters,
        extent: Extent,
    ) -> (Vec<Metered<Counters>>, usize) {
        let indices = (established(&self.table).map(|(index, _)| index), extent.connections);
        let (busiest, count) =
            self.shares.busiest(totals, indices, |share| share.ub_tx_packets + share.ub_rx_packets);
        let read = |(rank, (index, counters)): (usize, (usize, Counters))| {
            let (ends, ledger) = (&self.table[index].ends, &self.table[index].sender.ledger);
            Metered {
                number: ends.ours.0,
                peer: Some((ends.route.envelope.addresses().1, ends.theirs.0)),
                way: Some(ends.route.link.id.into()),
                window: Some(ledger.window()),
                rtt: Some(ledger.rtt()),
                counters,
                paths: ledger.metered_paths().filter(|_| rank < extent.with_paths).collect(),
            }
        };
        (busiest.into_iter().enumerate().map(read).collect(), count)
    }

    /// Those of the established ones.
    pub(in crate::ub) fn routes(&self) -> impl Iterator<Item = &Route> {
        established(&self.table).map(|(_, channel)| &channel.ends.route)
    }
}
