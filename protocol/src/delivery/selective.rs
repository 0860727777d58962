//! Selective repeat at the sender: reports say what has come, and only the holes are sent again.

use std::time::Duration;

use super::ledger::{Fate, Ledger, Record, Stamp};
use crate::Instant;
use crate::congestion::{Ack, Departure, Flight, LinkInfo, Loss, Sender};
use crate::multipath::{Chooser, PathId};
use crate::wire::extension::{Message, Mishap, Report, Stream};

/// A peer may answer every probe, and still have no receiver half that answers control packets.
const MAX_UNHEEDED: u8 = 64;

/// The packets that a report is the first to show as arrived.
#[derive(Default)]
struct News {
    packets: u32,
    bytes: u64,
    /// Those of them that had been given up as lost.
    written_off: Flight,
    /// The first and the last to leave, among those that are sure to be the copy that was timed.
    departures: Option<(Instant, (Instant, u64))>,
}

impl News {
    #[inline(always)]
    fn add(&mut self, now: Instant, sequence: u64, record: &mut Record, paths: &mut dyn Chooser) {
        let bytes = u64::from(record.bytes);
        match std::mem::replace(&mut record.fate, Fate::Arrived) {
            Fate::Arrived => return,
            Fate::InFlight => {}
            Fate::Lost => {
                self.written_off.packets += 1;
                self.written_off.bytes += bytes;
            }
        }
        (self.packets, self.bytes) = (self.packets + 1, self.bytes + bytes);
        if record.timed {
            if record.starts_chunk || record.is_marked {
                paths.on_arrival(now, record.path, record.is_marked);
            }
            match &mut self.departures {
                // Packets mostly leave together, and they come here in rising order.
                Some((_, last)) if last.0 == record.sent_at => last.1 = sequence,
                departures => {
                    let this = (record.sent_at, sequence);
                    let (first, last) = departures.unwrap_or((record.sent_at, this));
                    *departures = Some((first.min(record.sent_at), last.max(this)));
                }
            }
        }
    }
}

impl Ledger {
    /// From now on it recovers by selective repeat.
    pub fn select(&mut self) {
        let rewound = std::mem::replace(&mut self.next, self.oldest + self.records.len() as u64);
        for (sequence, record) in (self.oldest..).zip(&mut self.records) {
            if sequence >= rewound {
                (record.fate, self.lost) = (Fate::Lost, self.lost + 1);
            }
        }
        for sequence in self.oldest + 1..self.next {
            if self.record(sequence).is_asked_for {
                self.set_fate(sequence, Fate::Arrived);
            }
        }
        self.dialogue.is_selective = true;
    }

    /// From now on the peer answers probes, and carries feedback. `sprays` is whether packets may
    /// overtake each other. Paths may then differ by a round trip's worth of queue before any has shown it.
    pub fn extend(&mut self, link: &LinkInfo, sprays: bool) {
        self.dialogue.is_extended = true;
        self.tolerate(if sprays { link.rtt } else { Duration::ZERO });
    }

    /// A packet that is overtaken by no more than this is never taken for lost.
    pub fn tolerate(&mut self, lateness: Duration) {
        self.detector.tolerate(lateness);
    }

    /// Has other policies take over, in mid-flight.
    pub fn hand_over(&mut self, congestion: Option<Box<dyn Sender>>, paths: Box<dyn Chooser>) {
        congestion.into_iter().for_each(|congestion| self.congestion = congestion);
        (self.paths, self.chunk.left) = (paths, 0);
    }

    /// Whether it recovers by selective repeat.
    #[inline]
    pub fn is_selective(&self) -> bool {
        self.dialogue.is_selective
    }

    /// Whether the peer has the extension.
    #[inline]
    pub fn is_extended(&self) -> bool {
        self.dialogue.is_extended
    }

    /// Leaves out the sequence numbers before `end`, which are no packets of this stream.
    #[inline]
    pub fn skip_to(&mut self, end: u64) {
        let Some(&last) = self.records.back() else {
            return (self.oldest, self.next) = (end, end);
        };
        while self.next < end {
            self.push(Record { fate: Fate::Arrived, is_asked_for: true, bytes: 0, ..last });
            (self.next, self.arrived) = (self.next + 1, self.arrived + 1);
        }
    }

    /// Takes a report that all before `end` have arrived, and the `early` ones, in rising order.
    /// Returns whether that is news. It forgets nothing: that is left to [`on_ack`](Self::on_ack).
    #[inline]
    pub fn on_report(
        &mut self,
        now: Instant,
        end: u64,
        early: impl IntoIterator<Item = u64>,
        report: &Report<'_>,
    ) -> bool {
        let (end, mut ack) =
            (end.min(self.fresh()), Ack { flight: self.flight(), ..Ack::default() });
        while self.next < end {
            self.bytes_in_flight += u64::from(self.record(self.next).bytes);
            self.next += 1;
        }
        if let Some((psn, delay)) = report.newest
            && let Some(&mut record) = self
                .unreported(psn.widen(self.oldest))
                .filter(|record| record.timed && record.fate == Fate::InFlight)
        {
            (ack.rtt, ack.path) = ((now - record.sent_at).checked_sub(delay), record.path);
        }
        for psn in report.noted(Mishap::Marked) {
            if let Some(record) = self.unreported(psn.widen(self.oldest)) {
                let (path, is_news) =
                    (record.path, !std::mem::replace(&mut record.is_marked, true));
                self.meters.note(path, |meter| meter.marked += u64::from(is_news));
            }
        }

        let News { packets, bytes, departures, .. } = self.note_arrivals(now, end, early);
        (ack.packets, ack.bytes) = (packets, bytes);
        departures.iter().for_each(|&(first, (last, _))| self.detector.on_arrivals(first, last));
        self.detector.on_duplicates(report.duplicates);
        (self.dialogue.awaits_answer, self.dialogue.room) = (false, report.room);
        if ack.packets > 0 {
            if let marked @ 1.. = report.marks.wrapping_sub(self.dialogue.marks).cast_signed() {
                (ack.marked, self.dialogue.marks) = (marked as u32, report.marks);
            }
            self.detector.on_activity(now);
            self.credit(now, Ack { feedback: report.feedback, ..ack });
        }
        let probed = self.detector.on_answer(Some(report.probe)).map(|at| (at, 0));
        if self.is_selective() {
            self.find_holes(now, end, departures.map(|both| both.1).max(probed), report);
        }
        ack.packets > 0
    }

    /// All before `end` must have left.
    #[inline(never)]
    fn note_arrivals(
        &mut self,
        now: Instant,
        end: u64,
        early: impl IntoIterator<Item = u64>,
    ) -> News {
        let mut news = News::default();
        let (front, back) = self.records.as_mut_slices();
        let mut sequence = self.oldest;
        for part in [front, back] {
            let count = part.len().min(end.saturating_sub(sequence) as usize);
            for record in &mut part[..count] {
                news.add(now, sequence, record, &mut *self.paths);
                sequence += 1;
            }
        }
        let early = early.into_iter().take(if self.is_selective() { usize::MAX } else { 0 });
        for sequence in early.filter(|sequence| (self.oldest..self.next).contains(sequence)) {
            let record = &mut self.records[(sequence - self.oldest) as usize];
            news.add(now, sequence, record, &mut *self.paths);
        }
        self.arrived += news.packets;
        self.lost -= news.written_off.packets;
        self.bytes_in_flight -= news.bytes - news.written_off.bytes;
        news
    }

    /// `overtaker` is when the latest packet or probe left that has arrived, and its sequence number.
    #[inline]
    fn find_holes(
        &mut self,
        now: Instant,
        end: u64,
        overtaker: Option<(Instant, u64)>,
        report: &Report<'_>,
    ) {
        let mut trimmed = Flight::default();
        for psn in report.noted(Mishap::Trimmed) {
            let sequence = psn.widen(self.oldest);
            if let Some(record) =
                self.unreported(sequence).filter(|record| record.fate == Fate::InFlight)
            {
                let path = record.path;
                self.paths.on_arrival(now, path, true);
                self.lose(sequence, &mut trimmed);
            }
        }
        self.blame(now, Loss::Trimmed, trimmed);
        if let Some(overtaker) = overtaker {
            let tolerance = self.detector.tolerance();
            self.give_up(now, Loss::Gap, end, |sent_at, sequence| {
                (sent_at + tolerance, if tolerance.is_zero() { sequence } else { u64::MAX })
                    < overtaker
            });
        }
    }

    /// Gives up as lost everything that is not known to have arrived.
    pub fn on_silence(&mut self, now: Instant) {
        self.detector.on_answer(None);
        self.owes_retry = true;
        self.give_up(now, Loss::Timeout, self.oldest, |_, _| true);
    }

    #[inline]
    fn give_up(
        &mut self,
        now: Instant,
        loss: Loss,
        from: u64,
        is_lost: impl Fn(Instant, u64) -> bool,
    ) {
        let mut lost = Flight::default();
        for sequence in from.max(self.oldest)..self.next {
            let Record { fate, sent_at, path, timed, .. } = *self.record(sequence);
            match fate {
                Fate::InFlight if is_lost(sent_at, sequence) => {
                    self.paths.on_loss(now, path);
                    self.lose(sequence, &mut lost);
                }
                // It has been sent once, so all behind it left later still.
                Fate::InFlight if timed => break,
                _ => {}
            }
        }
        if lost.packets > 0 {
            self.detector.on_loss(loss);
        }
        self.blame(now, loss, lost);
    }

    fn lose(&mut self, sequence: u64, lost: &mut Flight) {
        lost.packets += 1;
        let Record { bytes, path, .. } = *self.record(sequence);
        lost.bytes += u64::from(bytes);
        self.meters.note(path, |meter| meter.lost += 1);
        self.set_fate(sequence, Fate::Lost);
    }

    #[inline]
    fn blame(&mut self, now: Instant, loss: Loss, lost: Flight) {
        if lost.packets > 0 {
            self.chunk.left = 0;
            self.congestion.on_holes(now, loss, lost);
            self.listen(now);
        }
    }

    /// Has a packet sent again whatever was reported of it, and without blaming the network.
    pub fn recall(&mut self, sequence: u64) {
        if (self.oldest..self.next).contains(&sequence) {
            self.set_fate(sequence, Fate::Lost);
        }
    }

    /// Whether the receiver has said that it is short of room for early packets.
    #[inline]
    pub fn is_cramped(&self) -> bool {
        self.dialogue.room > 0
    }

    /// Whether it would keep this packet.
    #[inline]
    pub fn has_room(&self, sequence: u64) -> bool {
        !self.is_cramped()
            || self.records.is_empty()
            || sequence - self.oldest < self.dialogue.room.into()
    }

    /// Whether a report has said that this packet has come.
    #[inline]
    pub fn has_arrived(&self, sequence: u64) -> bool {
        (self.oldest..self.next).contains(&sequence) && self.record(sequence).fate == Fate::Arrived
    }

    /// Whether a packet waits to be sent again.
    #[inline]
    pub fn has_resend(&self) -> bool {
        self.lost > 0 || self.next < self.fresh()
    }

    /// The oldest packet that selective repeat has given up as lost.
    #[inline]
    pub fn next_hole(&self) -> Option<u64> {
        if self.lost == 0 {
            return None;
        }
        Some(self.oldest + self.records.iter().position(|record| record.fate == Fate::Lost)? as u64)
    }

    /// The oldest packet that waits to be sent again, by either way of recovery.
    #[inline]
    pub fn next_resend(&self) -> Option<u64> {
        self.next_hole().or((self.next < self.fresh()).then_some(self.next))
    }

    /// Records that the packet which [`next_resend`](Self::next_resend) named leaves now.
    pub fn on_resend(&mut self, now: Instant, sequence: u64, backlog: u64) -> Stamp {
        let bytes = self.record(sequence).bytes.into();
        if sequence == self.next {
            return self.on_send(now, 1, bytes, backlog);
        }
        self.set_fate(sequence, Fate::InFlight);
        // A link that sends chunks in one piece is slow with single packets.
        let path = if self.chunk.size == 1 {
            self.paths.choose_proven(now)
        } else {
            self.choose_path(now)
        };
        let record = &mut self.records[(sequence - self.oldest) as usize];
        (record.sent_at, record.path, record.timed) = (now, path, false);
        let feedback =
            self.depart(now, Departure { packets: 1, bytes, backlog, path, resent: true });
        Stamp { path, feedback, resent: 1 }
    }

    /// When [`handle_timeout`](Self::handle_timeout) has a probe sent.
    #[inline]
    pub fn poll_timeout(&self) -> Option<Instant> {
        let probes = self.is_extended() && self.is_selective() && !self.dialogue.is_probe_due;
        if probes && self.flight().packets > 0 { self.detector.next_probe() } else { None }
    }

    /// Makes a probe due, if it is time.
    pub fn handle_timeout(&mut self, now: Instant) {
        if self.poll_timeout().is_some_and(|due| due <= now) {
            self.probe();
        }
    }

    /// Whether so many probes, or control packets, have gone unanswered that more would be in vain.
    pub fn is_ignored(&self) -> bool {
        self.detector.next_probe().is_none() || self.dialogue.unheeded >= MAX_UNHEEDED
    }

    /// Makes a probe due now.
    pub fn probe(&mut self) {
        self.dialogue.is_probe_due = self.is_extended();
    }

    /// Whether [`poll_message`](Self::poll_message) has anything.
    #[inline]
    pub fn has_message(&self) -> bool {
        self.dialogue.is_probe_due || self.dialogue.control.is_some()
    }

    /// The next probe or control packet, and its path.
    pub fn poll_message(
        &mut self,
        now: Instant,
        stream: Stream,
    ) -> Option<(PathId, Message<'static>)> {
        if let Some(control) = self.dialogue.control.take() {
            // A probe has the peer try another path for its answers.
            self.dialogue.is_probe_due |= std::mem::replace(&mut self.dialogue.awaits_answer, true);
            self.dialogue.unheeded = self.dialogue.unheeded.saturating_add(1);
            return Some((self.paths.choose_proven(now), Message::ToReceiver(stream, control)));
        }
        if !std::mem::take(&mut self.dialogue.is_probe_due) {
            return None;
        }
        let (number, was_ignored) = self.detector.on_probe(now);
        if was_ignored {
            self.paths.on_silence(now, self.dialogue.probe_path);
        }
        (self.dialogue.probe_path, self.chunk.left) = (self.paths.choose(now), 0);
        Some((self.dialogue.probe_path, Message::Probe(stream, number)))
    }

    #[inline]
    fn record(&self, sequence: u64) -> &Record {
        &self.records[(sequence - self.oldest) as usize]
    }

    /// The record of a packet that has been sent, and is not known to have arrived.
    #[inline]
    fn unreported(&mut self, sequence: u64) -> Option<&mut Record> {
        let place = sequence.checked_sub(self.oldest).filter(|_| sequence < self.next)?;
        Some(&mut self.records[place as usize]).filter(|record| record.fate != Fate::Arrived)
    }

    #[inline]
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
    use crate::wire::roce::Psn;
    use crate::{congestion, multipath};

    fn at(micros: u64) -> Instant {
        Instant::ZERO + Duration::from_micros(micros)
    }

    /// Packet `n` has left at `100 n` us. A spraying ledger starts with a tolerance of 200 us.
    fn ledger(sent: u64, sprays: bool) -> Ledger {
        let link = LinkInfo::new(1000, 512);
        let sender = congestion::Registry::default().build("none").unwrap().sender(&link);
        let paths = multipath::Registry::default().build("single").unwrap().chooser(PathId(0));
        let mut ledger = Ledger::new(0, link, sender, paths);
        ledger.select();
        ledger.extend(&link, sprays);
        (0..sent).for_each(|nth| _ = ledger.on_send(at(100 * nth), 1, 1000, 0));
        ledger
    }

    /// What is resent after a report at 1 ms.
    fn resent(ledger: &mut Ledger, arrived: &[u64], report: Report<'_>) -> Vec<u64> {
        ledger.on_report(at(1000), 0, arrived.iter().copied(), &report);
        let resend =
            || ledger.next_resend().inspect(|&lost| _ = ledger.on_resend(at(1000), lost, 0));
        std::iter::from_fn(resend).collect()
    }

    #[test]
    fn a_hole_is_resent_once_until_a_later_packet_shows_the_resend_lost() {
        let (mut ledger, plain) = (ledger(6, false), Report::default());
        assert_eq!(resent(&mut ledger, &[1, 3], plain), [0, 2]);
        assert_eq!(ledger.flight(), Flight { packets: 4, bytes: 4000 });
        assert_eq!(resent(&mut ledger, &[1, 3, 4, 5], plain), []);
        ledger.on_send(at(1000), 1, 1000, 0);
        assert_eq!(resent(&mut ledger, &[1, 2, 3, 4, 5, 6], plain), [0]);
    }

    #[test]
    fn a_sprayed_packet_may_be_overtaken_by_twice_as_much_as_any_has_been() {
        let (mut ledger, plain) = (ledger(10, true), Report::default());
        assert_eq!(resent(&mut ledger, &[2], plain), []);
        assert_eq!(resent(&mut ledger, &[0, 2, 5], plain), [], "0 came 200 us late");
        assert_eq!(resent(&mut ledger, &[0, 2, 5, 6], plain), [1]);
    }

    #[test]
    fn a_trimmed_packet_is_resent_at_once_and_a_lost_tail_after_a_probe() {
        let mut ledger = ledger(3, true);
        let notes = &[Report::note(Psn::new(1), Mishap::Trimmed)];
        assert_eq!(resent(&mut ledger, &[], Report { notes, ..Report::default() }), [1]);
        let due = ledger.poll_timeout().unwrap();
        ledger.handle_timeout(due);
        let Some((_, Message::Probe(_, probe))) = ledger.poll_message(due, Stream::Requests) else {
            panic!()
        };
        assert_eq!(resent(&mut ledger, &[], Report::default()), [], "that was no answer to it");
        assert_eq!(resent(&mut ledger, &[0], Report { probe, ..Report::default() }), [1, 2]);
    }

    #[test]
    fn a_round_trip_leaves_out_the_time_for_which_the_peer_held_its_report() {
        let mut ledger = ledger(1, false);
        let newest = Some((Psn::new(0), Duration::from_micros(970)));
        ledger.on_report(at(1000), 1, [], &Report { newest, ..Report::default() });
        assert_eq!(ledger.detector.min_rtt(), Duration::from_micros(30));
    }

    #[test]
    fn a_timeout_resends_only_what_is_missing_and_claims_of_the_unsent_mean_nothing() {
        let mut ledger = ledger(4, true);
        assert_eq!(resent(&mut ledger, &[2, 4, 900], Report::default()), []);
        ledger.on_silence(at(1000));
        assert_eq!(resent(&mut ledger, &[0], Report::default()), [1, 3]);
    }
}
