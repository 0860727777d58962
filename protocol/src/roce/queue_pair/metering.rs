//! What a queue pair and its paths have done.

use super::QueuePair;
use super::extension::STREAMS;
use crate::meter::Metered;
use crate::roce::Counters;

impl QueuePair {
    pub(in crate::roce) fn start_metering(&mut self) {
        for stream in STREAMS {
            self.ledger(stream).into_iter().for_each(|ledger| ledger.meter_if(true));
        }
    }

    pub(in crate::roce) fn metered(
        &mut self,
        counters: Counters,
        with_paths: bool,
    ) -> Metered<Counters> {
        let (peer, mut paths, mut busiest) = (self.status().peer, Vec::new(), None);
        // The target of READs sends only responses, which have a window of their own.
        for stream in STREAMS {
            let Some(ledger) = self.ledger(stream) else { continue };
            let bytes: u64 = ledger.metered_paths().map(|(_, meter)| meter.bytes).sum();
            busiest = busiest.max(Some((bytes, ledger.window(), ledger.rtt())));
            paths.extend(ledger.metered_paths().filter(|_| with_paths));
        }
        Metered {
            number: self.qpn.get(),
            peer: peer.map(|peer| (peer.ip, peer.qpn.get())),
            way: peer.map(|peer| peer.route.0),
            window: busiest.map(|(_, window, _)| window),
            rtt: busiest.map(|(.., rtt)| rtt),
            counters,
            paths,
        }
    }
}
