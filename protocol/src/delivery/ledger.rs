//! The record of every unacknowledged packet, which feeds congestion control and path choice.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Instant;
use crate::congestion::{
    Ack, Control, Departure, Feedback, Flight, LinkInfo, Loss, Permit, Sender,
};
use crate::multipath::{Chooser, PathId};

/// Records that a connection holds before it first needs its whole window.
const QUIET_CAPACITY: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub(super) sent_at: Instant,
    pub(super) bytes: u16,
    pub(super) path: PathId,
    /// Whether its acknowledgement measures a round trip. A resent packet's does not (Karn).
    pub(super) timed: bool,
    pub(super) fate: Fate,
    /// How far ahead the first packet lies that was sent after it.
    pub(super) lead: u16,
}

/// Only selective repeat knows more of a packet than that it is in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    InFlight,
    Arrived,
    Lost,
}

/// What a departing packet must carry.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Stamp {
    /// The path to take.
    pub path: PathId,
    /// The congestion algorithm's bytes.
    pub feedback: Feedback,
    /// How many of the packets had been sent before.
    pub resent: u32,
}

/// Whether an acknowledgement left as soon as its newest packet arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// It did, so it measures a round trip.
    Prompt,
    /// It is only implied by some later answer.
    Implied,
}

/// The sending side of one reliable connection.
///
/// Sequence numbers fall into three runs: `oldest..next` is in flight, `next..fresh` was given up
/// as lost and waits to be resent, and from `fresh` on nothing has been sent.
///
/// A connection recovers in one of two ways, and keeps to it. Going back moves `next`. Selective
/// repeat leaves that at `fresh`, and takes single packets out of the flight.
#[derive(Debug)]
pub struct Ledger {
    pub(super) oldest: u64,
    pub(super) next: u64,
    /// One for each of `oldest..fresh`.
    pub(super) records: VecDeque<Record>,
    pub(super) bytes_in_flight: u64,
    /// The records with those fates.
    pub(super) arrived: u32,
    pub(super) lost: u32,
    min_rtt: Option<Duration>,
    link: LinkInfo,
    pub(super) congestion: Box<dyn Sender>,
    pub(super) paths: Box<dyn Chooser>,
}

impl Ledger {
    /// The most packets that one [`on_send`](Self::on_send) may stand for.
    pub const MAX_BURST: u32 = 256;

    /// An empty ledger whose first packet will be `first`.
    pub fn new(
        first: u64,
        link: LinkInfo,
        congestion: Box<dyn Sender>,
        paths: Box<dyn Chooser>,
    ) -> Self {
        Self {
            oldest: first,
            next: first,
            records: VecDeque::with_capacity(QUIET_CAPACITY),
            bytes_in_flight: 0,
            arrived: 0,
            lost: 0,
            min_rtt: None,
            link,
            congestion,
            paths,
        }
    }

    /// The oldest unacknowledged sequence number.
    #[inline]
    pub fn oldest(&self) -> u64 {
        self.oldest
    }

    /// The sequence number to send next.
    #[inline]
    pub fn next(&self) -> u64 {
        self.next
    }

    /// The first sequence number that has never been sent.
    #[inline]
    pub fn fresh(&self) -> u64 {
        self.oldest + self.records.len() as u64
    }

    /// What is in flight.
    #[inline]
    pub fn flight(&self) -> Flight {
        Flight {
            packets: (self.next - self.oldest) as u32 - self.arrived - self.lost,
            bytes: self.bytes_in_flight,
        }
    }

    /// The payload of the oldest unacknowledged packet.
    pub fn oldest_bytes(&self) -> Option<u32> {
        self.records.front().map(|record| record.bytes.into())
    }

    /// The most that the window can ever be.
    #[inline]
    pub fn max_window(&self) -> u32 {
        self.link.max_window
    }

    /// The packets allowed in flight.
    #[inline]
    pub fn window(&self) -> u32 {
        self.congestion.window().min(self.link.max_window).max(1)
    }

    /// When the next packet may leave.
    #[inline]
    pub fn permit(&mut self, now: Instant) -> Permit {
        let flight = self.flight();
        if flight.packets >= self.window() {
            return Permit::OnFeedback;
        }
        self.congestion.permit(now, flight)
    }

    /// Records that the next `packets` sequence numbers leave now, with `bytes` of payload among
    /// them and `backlog` still to follow. Only a READ request stands for more than one packet.
    #[inline]
    pub fn on_send(&mut self, now: Instant, packets: u32, bytes: u32, backlog: u64) -> Stamp {
        let path = self.paths.choose(now);
        let (mut left, mut resent) = (bytes, 0);
        for nth in 0..packets {
            let bytes = left.min(self.link.mtu);
            left -= bytes;
            let record = Record {
                sent_at: now,
                bytes: bytes as u16,
                path,
                timed: nth == 0,
                fate: Fate::InFlight,
                lead: 1,
            };
            if let Some(lost) = self.records.get_mut((self.next - self.oldest) as usize) {
                *lost = Record { timed: false, ..record };
                resent += 1;
            } else {
                self.make_room();
                self.records.push_back(record);
            }
            self.next += 1;
            self.bytes_in_flight += u64::from(bytes);
        }
        let departure = Departure { packets, bytes, backlog, path, resent: resent > 0 };
        let feedback = self.congestion.on_send(now, &departure);
        Stamp { path, feedback, resent }
    }

    /// Grows in one step, so that a busy connection allocates once and a quiet one stays small.
    #[inline]
    fn make_room(&mut self) {
        if self.records.len() == self.records.capacity() {
            let busy = (self.link.max_window + Self::MAX_BURST) as usize;
            self.records.reserve(if self.records.is_empty() { QUIET_CAPACITY } else { busy });
        }
    }

    /// Everything before `end` has arrived. Returns whether that is news.
    #[inline]
    pub fn on_ack(&mut self, now: Instant, end: u64, timing: Timing, feedback: Feedback) -> bool {
        if end <= self.oldest || end > self.fresh() {
            return false;
        }
        let mut ack = Ack { flight: self.flight(), feedback, ..Ack::default() };
        let mut newest = None;
        for (sequence, record) in
            (self.oldest..).zip(self.records.drain(..(end - self.oldest) as usize))
        {
            match record.fate {
                Fate::InFlight if sequence < self.next => {
                    self.bytes_in_flight -= u64::from(record.bytes)
                }
                Fate::InFlight => {}
                Fate::Lost => self.lost -= 1,
                // It has been reported already.
                Fate::Arrived => {
                    self.arrived -= 1;
                    continue;
                }
            }
            (ack.packets, ack.bytes) = (ack.packets + 1, ack.bytes + u64::from(record.bytes));
            newest = Some(Record { timed: record.timed && timing == Timing::Prompt, ..record });
        }
        (self.oldest, self.next) = (end, self.next.max(end));
        newest.into_iter().for_each(|newest| self.report(now, ack, newest));
        true
    }

    #[inline]
    pub(super) fn report(&mut self, now: Instant, mut ack: Ack, newest: Record) {
        if newest.timed {
            let rtt = now - newest.sent_at;
            self.min_rtt = Some(self.min_rtt.map_or(rtt, |lowest| lowest.min(rtt)));
            self.paths.on_ack(now, newest.path, rtt);
            ack.rtt = Some(rtt);
        }
        (ack.min_rtt, ack.path) = (self.min_rtt.unwrap_or_default(), newest.path);
        self.congestion.on_ack(now, &ack);
    }

    /// Gives back the memory that a busy time has taken.
    pub fn trim(&mut self) {
        self.records.shrink_to_fit();
    }

    /// Gives up everything in flight as lost, to be resent in order.
    pub fn on_loss(&mut self, now: Instant, loss: Loss) {
        if let Some(record) = self.records.front() {
            self.paths.on_loss(now, record.path);
        }
        self.congestion.on_loss(now, loss);
        self.rewind();
    }

    /// Takes back everything in flight without blaming the network, as when the peer was not ready.
    pub fn rewind(&mut self) {
        (self.next, self.bytes_in_flight) = (self.oldest, 0);
    }

    /// Passes on a control packet from the peer's receiver half.
    pub fn on_control(&mut self, now: Instant, control: Control) {
        self.congestion.on_control(now, control);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::multipath;

    #[derive(Debug)]
    struct Spy(mpsc::Sender<Ack>);

    impl Sender for Spy {
        fn window(&self) -> u32 {
            3
        }

        fn on_send(&mut self, _: Instant, packet: &Departure) -> Feedback {
            Feedback([packet.backlog as u8; 16])
        }

        fn on_ack(&mut self, _: Instant, ack: &Ack) {
            self.0.send(*ack).unwrap();
        }
    }

    fn ledger() -> (Ledger, mpsc::Receiver<Ack>) {
        let (spy, acks) = mpsc::channel();
        let paths = multipath::Registry::default().build("single").unwrap().chooser(PathId(9));
        (Ledger::new(100, LinkInfo::new(1000, 512), Box::new(Spy(spy)), paths), acks)
    }

    fn at(micros: u64) -> Instant {
        Instant::ZERO + Duration::from_micros(micros)
    }

    #[test]
    fn an_ack_reports_the_newest_packets_round_trip_path_and_feedback() {
        let (mut ledger, acks) = ledger();
        for sent_at in [0, 10, 20] {
            assert_eq!(ledger.permit(at(sent_at)), Permit::Now);
            assert_eq!(ledger.on_send(at(sent_at), 1, 1000, 7).feedback, Feedback([7; 16]));
        }
        assert_eq!(ledger.permit(at(30)), Permit::OnFeedback);
        assert!(ledger.on_ack(at(50), 102, Timing::Prompt, Feedback([1; 16])));
        let ack = acks.recv().unwrap();
        assert_eq!((ack.packets, ack.bytes, ack.flight.packets), (2, 2000, 3));
        assert_eq!(
            (ack.rtt, ack.path, ack.feedback),
            (Some(at(40) - at(0)), PathId(9), Feedback([1; 16]))
        );
        assert_eq!(ledger.flight(), Flight { packets: 1, bytes: 1000 });
    }

    #[test]
    fn a_resent_packet_is_not_timed_and_a_late_ack_spares_the_rest() {
        let (mut ledger, acks) = ledger();
        ledger.on_send(at(0), 3, 2500, 0);
        ledger.on_loss(at(100), Loss::Timeout);
        assert_eq!(ledger.on_send(at(100), 1, 1000, 0).resent, 1);
        assert!(ledger.on_ack(at(101), 101, Timing::Prompt, Feedback::default()));
        assert_eq!(acks.recv().unwrap().rtt, None);
        assert!(ledger.on_ack(at(102), 103, Timing::Prompt, Feedback::default()));
        assert_eq!((ledger.next(), ledger.flight()), (103, Flight::default()));
    }

    #[test]
    fn acks_of_the_past_or_the_future_change_nothing() {
        let (mut ledger, _acks) = ledger();
        ledger.on_send(at(0), 1, 1, 0);
        for end in [0, 100, 102, u64::MAX] {
            assert!(!ledger.on_ack(at(1), end, Timing::Prompt, Feedback::default()));
        }
        assert_eq!(ledger.oldest(), 100);
    }
}
