//! Selective repeat at the sender: only the holes are sent again.

use super::ledger::{Fate, Ledger, Stamp};
use crate::Instant;
use crate::congestion::{Ack, Departure, Loss};

impl Ledger {
    /// These packets have arrived, beyond a hole. They must come in rising order. Returns the
    /// highest of them that was ever sent.
    pub fn on_selective_ack(
        &mut self,
        now: Instant,
        arrived: impl IntoIterator<Item = u64>,
    ) -> Option<u64> {
        let (mut ack, mut newest, mut highest) =
            (Ack { flight: self.flight(), ..Ack::default() }, None, None);
        for sequence in arrived {
            if !(self.oldest..self.next).contains(&sequence) {
                continue;
            }
            highest = Some(sequence);
            let record = self.records[(sequence - self.oldest) as usize];
            if record.fate != Fate::Arrived {
                self.set_fate(sequence, Fate::Arrived);
                (ack.packets, ack.bytes) = (ack.packets + 1, ack.bytes + u64::from(record.bytes));
                newest = Some(record);
            }
        }
        newest.into_iter().for_each(|newest| self.report(now, ack, newest));
        highest
    }

    /// Gives up as lost each packet that `highest` has overtaken. For a resent one, that takes a
    /// packet that was first sent after it, so no hole is resent twice on the same evidence.
    pub fn on_overtaking(&mut self, now: Instant, highest: u64) {
        self.give_up(now, Loss::Gap, highest, |sequence, lead| sequence + lead <= highest);
    }

    /// Gives up as lost everything that is not known to have arrived.
    pub fn on_silence(&mut self, now: Instant) {
        self.give_up(now, Loss::Timeout, self.next, |_, _| true);
    }

    fn give_up(&mut self, now: Instant, loss: Loss, end: u64, is_lost: impl Fn(u64, u64) -> bool) {
        let mut first_path = None;
        for sequence in self.oldest..end.min(self.next) {
            let record = self.records[(sequence - self.oldest) as usize];
            if record.fate == Fate::InFlight && is_lost(sequence, record.lead.into()) {
                self.set_fate(sequence, Fate::Lost);
                first_path.get_or_insert(record.path);
            }
        }
        if let Some(path) = first_path {
            self.paths.on_loss(now, path);
            self.congestion.on_loss(now, loss);
        }
    }

    /// Whether a packet waits to be sent again.
    #[inline]
    pub fn has_resend(&self) -> bool {
        self.lost > 0 || self.next < self.fresh()
    }

    /// The oldest packet that waits to be sent again, by either way of recovery.
    #[inline]
    pub fn next_resend(&self) -> Option<u64> {
        if self.lost == 0 {
            return (self.next < self.fresh()).then_some(self.next);
        }
        let place = self.records.iter().position(|record| record.fate == Fate::Lost)?;
        Some(self.oldest + place as u64)
    }

    /// Records that the packet which [`next_resend`](Self::next_resend) named leaves now.
    pub fn on_resend(&mut self, now: Instant, sequence: u64, backlog: u64) -> Stamp {
        let place = (sequence - self.oldest) as usize;
        let bytes = self.records[place].bytes.into();
        if sequence == self.next {
            return self.on_send(now, 1, bytes, backlog);
        }
        self.set_fate(sequence, Fate::InFlight);
        let (path, lead) = (self.paths.choose(now), self.fresh() - sequence);
        let record = &mut self.records[place];
        (record.sent_at, record.path, record.timed) = (now, path, false);
        record.lead = lead.try_into().unwrap_or(u16::MAX);
        let departure = Departure { packets: 1, bytes, backlog, path, resent: true };
        Stamp { path, feedback: self.congestion.on_send(now, &departure), resent: 1 }
    }

    fn set_fate(&mut self, sequence: u64, fate: Fate) {
        let record = &mut self.records[(sequence - self.oldest) as usize];
        match std::mem::replace(&mut record.fate, fate) {
            Fate::InFlight => self.bytes_in_flight -= u64::from(record.bytes),
            Fate::Arrived => self.arrived -= 1,
            Fate::Lost => self.lost -= 1,
        }
        match fate {
            Fate::InFlight => self.bytes_in_flight += u64::from(record.bytes),
            Fate::Arrived => self.arrived += 1,
            Fate::Lost => self.lost += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::congestion::{self, Feedback, Flight, LinkInfo};
    use crate::delivery::Timing;
    use crate::multipath::{self, PathId};

    const NOW: Instant = Instant::ZERO;

    fn ledger(sent: u32) -> Ledger {
        let link = LinkInfo::new(1000, 512);
        let sender = congestion::Registry::default().build("none").unwrap().sender(&link);
        let paths = multipath::Registry::default().build("single").unwrap().chooser(PathId(0));
        let mut ledger = Ledger::new(0, link, sender, paths);
        ledger.on_send(NOW, sent, sent * 1000, 0);
        ledger
    }

    /// What is resent after a selective acknowledgement.
    fn report(ledger: &mut Ledger, arrived: &[u64]) -> Vec<u64> {
        if let Some(highest) = ledger.on_selective_ack(NOW, arrived.iter().copied()) {
            ledger.on_overtaking(NOW, highest);
        }
        let resend = || ledger.next_resend().inspect(|&lost| _ = ledger.on_resend(NOW, lost, 0));
        std::iter::from_fn(resend).collect()
    }

    #[test]
    fn a_hole_is_resent_once_until_a_later_packet_shows_the_resend_lost() {
        let mut ledger = ledger(6);
        assert_eq!(report(&mut ledger, &[1, 3]), [0, 2]);
        assert_eq!(ledger.flight(), Flight { packets: 4, bytes: 4000 });
        assert_eq!(report(&mut ledger, &[1, 3, 4, 5]), []);
        ledger.on_send(NOW, 1, 1000, 0);
        assert_eq!(report(&mut ledger, &[1, 2, 3, 4, 5, 6]), [0]);
        assert!(ledger.on_ack(NOW, 7, Timing::Prompt, Feedback::default()));
        assert_eq!(ledger.flight(), Flight::default());
    }

    #[test]
    fn a_timeout_resends_only_what_is_missing_and_claims_of_the_unsent_mean_nothing() {
        let mut ledger = ledger(4);
        ledger.on_selective_ack(NOW, [2]);
        assert_eq!(report(&mut ledger, &[4, 900]), []);
        ledger.on_silence(NOW);
        assert!(ledger.on_ack(NOW, 1, Timing::Prompt, Feedback::default()));
        assert_eq!(report(&mut ledger, &[]), [1, 3]);
    }
}
