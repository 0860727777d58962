//! The record of every unacknowledged packet, which feeds congestion control and path choice.

use std::collections::VecDeque;
use std::time::Duration;

use super::chunk::Chunk;
use super::detector::Detector;
use crate::Instant;
use crate::congestion::{
    Ack, Control, Departure, Feedback, Flight, LinkInfo, Loss, Permit, Sender,
};
use crate::meter::PathMeters;
use crate::multipath::{Chooser, PathId};

/// Records that a connection holds before it first needs its whole window.
const QUIET_CAPACITY: usize = 8;
/// The most packets between two requests for an acknowledgement, unless the backlog is deep or
/// they are packed.
const MAX_ACK_INTERVAL: u32 = 32;
/// Where short packets are packed, so many count as one, if together they have under half a full payload.
const PACKED: u32 = 5;

#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub(super) sent_at: Instant,
    pub(super) bytes: u16,
    pub(super) path: PathId,
    /// Whether its arrival tells which copy has come. A resent packet's mostly does not (Karn).
    pub(super) timed: bool,
    /// Whether it is a response that a READ asks for after its first, and no packet of ours.
    pub(super) is_asked_for: bool,
    /// Whether its path was chosen for it. The rest of a chunk would only say the same again.
    pub(super) starts_chunk: bool,
    pub(super) is_marked: bool,
    pub(super) fate: Fate,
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

/// What has been agreed with the peer, and what waits to be sent to it.
#[derive(Debug, Default)]
pub(super) struct Dialogue {
    pub(super) is_selective: bool,
    /// Whether the peer has the extension, and so answers probes and carries feedback.
    pub(super) is_extended: bool,
    pub(super) is_probe_due: bool,
    pub(super) probe_path: PathId,
    /// See [`Report::room`](crate::wire::extension::Report::room).
    pub(super) room: u16,
    /// As the receiver last counted them.
    pub(super) marks: u16,
    /// From the sender half.
    pub(super) control: Option<Feedback>,
    /// Nothing has come back since the last of those left.
    pub(super) awaits_answer: bool,
    /// How many of them have left since the receiver half last said anything.
    pub(super) unheeded: u8,
}

/// The sending side of one reliable connection.
///
/// Sequence numbers fall into three runs: `oldest..next` is in flight, `next..fresh` was given up
/// as lost and waits to be resent, and from `fresh` on nothing has been sent.
///
/// It recovers in one of two ways. Going back moves `next`. Selective repeat leaves that at
/// `fresh`, and takes single packets out of the flight.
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
    pub(super) mtu: u16,
    ack_interval: u8,
    bulk_ack_interval: u8,
    max_window: u32,
    /// See [`ReceiveSettings::packs_short`](crate::roce::ReceiveSettings::packs_short).
    pub(crate) packs_short: bool,
    /// A timeout has used up a retry, and nothing has left since. Pacing must not hold that packet
    /// back, or all retries could run out with no try, toward a peer that is well.
    pub(super) owes_retry: bool,
    pub(super) chunk: Chunk,
    pub(super) dialogue: Dialogue,
    pub(super) detector: Detector,
    pub(super) congestion: Box<dyn Sender>,
    pub(super) paths: Box<dyn Chooser>,
    pub(crate) meters: PathMeters,
}

impl Ledger {
    /// The most packets that one [`on_send`](Self::on_send) may stand for.
    pub const MAX_BURST: u32 = 256;

    /// An empty ledger whose first packet will be `first`. It goes back on loss.
    pub fn new(
        first: u64,
        link: LinkInfo,
        congestion: Box<dyn Sender>,
        paths: Box<dyn Chooser>,
    ) -> Self {
        let ack_interval = ((link.bdp() / 8.0) as u32).clamp(2, MAX_ACK_INTERVAL) as u8;
        let bulk_ack_interval = (link.bdp() / 2.0).min(2.0 * f64::from(link.chunk)) as u8;
        Self {
            oldest: first,
            next: first,
            records: VecDeque::with_capacity(QUIET_CAPACITY),
            bytes_in_flight: 0,
            arrived: 0,
            lost: 0,
            mtu: link.mtu.try_into().unwrap_or(u16::MAX),
            ack_interval,
            bulk_ack_interval: bulk_ack_interval.max(ack_interval),
            max_window: link.max_window,
            packs_short: false,
            owes_retry: false,
            chunk: Chunk {
                size: link.chunk.clamp(1, u16::MAX.into()) as u16,
                left: 0,
                path: PathId(0),
            },
            dialogue: Dialogue::default(),
            detector: Detector::new(&link),
            congestion,
            paths,
            meters: PathMeters::default(),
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
    #[inline(always)]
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

    /// The most that the window can be, before short packets are packed.
    #[inline]
    pub fn max_window(&self) -> u32 {
        self.max_window
    }

    /// The packets allowed in flight.
    #[inline(always)]
    pub fn window(&self) -> u32 {
        let window = self.congestion.window().min(self.max_window).max(1);
        if self.is_packed() { PACKED * window } else { window }
    }

    #[inline(always)]
    fn is_packed(&self) -> bool {
        self.packs_short && {
            let Flight { packets, bytes } = self.flight();
            2 * u64::from(PACKED) * bytes < u64::from(packets) * u64::from(self.mtu)
        }
    }

    /// After how many packets to ask for an acknowledgement: several times per window and per round trip.
    #[inline(always)]
    pub fn ack_interval(&self) -> u32 {
        match self.is_packed() {
            // Each request cuts a train in two.
            true => (self.window() / 2).min(2 * MAX_ACK_INTERVAL),
            false => (self.window() / 4).min(self.ack_interval.into()),
        }
    }

    /// The same with `backlog` bytes still to send, and `unasked` packets since the last request.
    /// Where whole chunks leave at once, an acknowledgement for each costs a good part of the core, and
    /// a deep backlog hides the wait for every other one. On a slow path, the extension's probes fetch
    /// them sooner.
    #[inline(always)]
    pub(crate) fn ack_interval_before(&self, backlog: u64, unasked: u32) -> u32 {
        let bulk = self.bulk_ack_interval;
        let is_deep = backlog >= 2 * u64::from(bulk) * u64::from(self.mtu);
        if !(bulk > self.ack_interval && is_deep && self.dialogue.is_extended) {
            return self.ack_interval();
        }
        // If the last answer has come already, the next still comes in time after twice as long.
        let is_answered = self.flight().packets <= unasked + 1;
        (self.window() / 4).min(bulk.into()) << u8::from(is_answered)
    }

    /// When the next packet may leave.
    #[inline(always)]
    pub fn permit(&mut self, now: Instant) -> Permit {
        let flight = self.flight();
        if flight.packets >= self.window() {
            return Permit::OnFeedback;
        }
        if self.chunk.left > 0 && flight.packets > 0 {
            return Permit::Now;
        }
        let permit = self.congestion.permit(now, flight);
        if permit != Permit::Now {
            self.listen(now);
        }
        if matches!(permit, Permit::At(_)) && self.owes_retry { Permit::Now } else { permit }
    }

    /// Whether the packet that has just left is the last for a round trip or more.
    #[inline(always)]
    pub fn will_stall(&mut self, now: Instant) -> bool {
        match self.permit(now) {
            Permit::Now => false,
            Permit::At(time) => time - now > self.detector.mean_rtt(),
            Permit::OnFeedback => true,
        }
    }

    /// Records that the next `packets` sequence numbers leave now, with `bytes` of payload among
    /// them and `backlog` still to follow. Only a READ request stands for more than one packet.
    #[inline(always)]
    pub fn on_send(&mut self, now: Instant, packets: u32, bytes: u32, backlog: u64) -> Stamp {
        let path = self.path_for(now, bytes);
        self.chunk.left -= 1;
        let starts_chunk = self.chunk.left + 1 == self.chunk.size;
        let (mut left, mut resent) = (bytes, 0);
        for nth in 0..packets {
            let bytes = left.min(self.mtu.into());
            left -= bytes;
            let record = Record {
                sent_at: now,
                bytes: bytes as u16,
                path,
                timed: nth == 0,
                is_asked_for: nth > 0,
                starts_chunk,
                is_marked: false,
                fate: Fate::InFlight,
            };
            if let Some(lost) = self.records.get_mut((self.next - self.oldest) as usize) {
                *lost = Record { timed: false, ..record };
                resent += 1;
            } else {
                self.push(record);
            }
            self.next += 1;
            self.bytes_in_flight += u64::from(bytes);
        }
        let feedback =
            self.depart(now, Departure { packets, bytes, backlog, path, resent: resent > 0 });
        Stamp { path, feedback, resent }
    }

    #[inline(always)]
    pub(super) fn depart(&mut self, now: Instant, mut departure: Departure) -> Feedback {
        let waiting = u64::from(self.lost) + self.fresh() - self.next;
        departure.backlog +=
            if self.dialogue.is_extended { waiting * u64::from(self.mtu) } else { 0 };
        self.owes_retry = false;
        self.detector.on_activity(now);
        self.meters.on_departure(&departure);
        let feedback = self.congestion.on_send(now, &departure);
        self.listen(now);
        feedback
    }

    /// Takes what the sender half has to say to its receiver half.
    #[inline]
    pub(super) fn listen(&mut self, now: Instant) {
        if self.dialogue.is_extended
            && let Some(control) = self.congestion.poll_control(now)
        {
            self.dialogue.control = Some(control);
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, record: Record) {
        self.make_room(1);
        self.records.push_back(record);
    }

    #[inline(always)]
    pub(super) fn push_all(&mut self, record: Record, count: usize) {
        self.make_room(count);
        // `repeat_n` would reload the record for each copy, and wait for earlier stores to do so.
        self.records.extend((0..count).map(move |_| record));
    }

    /// Grows in one step, so that a busy connection allocates once and a quiet one stays small.
    #[inline(always)]
    fn make_room(&mut self, count: usize) {
        if self.records.len() + count > self.records.capacity() {
            let busy = (self.max_window + Self::MAX_BURST) as usize;
            self.records.reserve(if self.records.is_empty() { QUIET_CAPACITY } else { busy });
        }
    }

    /// Everything before `end` has arrived, and is forgotten. Returns whether there was any.
    #[inline]
    pub fn on_ack(&mut self, now: Instant, end: u64, timing: Timing, feedback: Feedback) -> bool {
        if end <= self.oldest || end > self.fresh() {
            return false;
        }
        let mut ack = Ack { flight: self.flight(), feedback, ..Ack::default() };
        let mut newest = None;
        // With the extension, a report has mostly told of all of them already.
        let count = (end - self.oldest) as usize;
        let reported = self.records.range(..count).position(|it| it.fate != Fate::Arrived);
        let reported = reported.unwrap_or(count);
        self.arrived -= reported as u32;
        let rest = self.records.range(reported..count);
        for (sequence, record) in (self.oldest + reported as u64..).zip(rest) {
            match record.fate {
                Fate::InFlight if sequence < self.next => {
                    self.bytes_in_flight -= u64::from(record.bytes)
                }
                Fate::InFlight => {}
                Fate::Lost => self.lost -= 1,
                Fate::Arrived => {
                    self.arrived -= 1;
                    continue;
                }
            }
            (ack.packets, ack.bytes) = (ack.packets + 1, ack.bytes + u64::from(record.bytes));
            newest = Some(*record);
        }
        self.records.drain(..count);
        (self.oldest, self.next) = (end, self.next.max(end));
        self.detector.on_activity(now);
        if let Some(newest) = newest {
            ack.rtt = (newest.timed && timing == Timing::Prompt).then(|| now - newest.sent_at);
            self.credit(now, Ack { path: newest.path, ..ack });
        }
        true
    }

    /// Tells all who learn from an acknowledgement.
    #[inline]
    pub(super) fn credit(&mut self, now: Instant, ack: Ack) {
        if let Some(rtt) = ack.rtt {
            self.detector.on_rtt(rtt);
            self.paths.on_ack(now, ack.path, rtt);
            self.meters.note(ack.path, |meter| meter.rtt = Some(rtt));
        }
        self.congestion.on_ack(now, &Ack { min_rtt: self.detector.min_rtt(), ..ack });
        self.listen(now);
    }

    /// The smoothed round trip, or before any sample the link's.
    pub fn rtt(&self) -> Duration {
        self.detector.mean_rtt()
    }

    /// Gives back the memory that a busy time has taken.
    pub fn trim(&mut self) {
        self.records.shrink_to_fit();
        self.paths.on_idle();
    }

    /// Gives up everything in flight as lost, to be resent in order.
    pub fn on_loss(&mut self, now: Instant, loss: Loss) {
        if let Some(record) = self.records.front() {
            self.paths.on_loss(now, record.path);
            let in_flight = self.flight().packets;
            self.meters.note(record.path, |meter| meter.lost += u64::from(in_flight));
        }
        self.congestion.on_loss(now, loss);
        self.owes_retry |= loss == Loss::Timeout;
        self.rewind();
    }

    /// Takes back everything in flight without blaming the network, as when the peer was not ready.
    pub fn rewind(&mut self) {
        (self.next, self.bytes_in_flight, self.chunk.left) = (self.oldest, 0, 0);
    }

    /// Passes on a control packet from the peer's receiver half.
    pub fn on_control(&mut self, now: Instant, control: Control) {
        (self.dialogue.awaits_answer, self.dialogue.unheeded) = (false, 0);
        self.congestion.on_control(now, control);
        self.listen(now);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::{congestion, multipath};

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
    fn each_timeout_lets_one_packet_past_pacing_by_either_way_of_recovery() {
        for is_selective in [false, true] {
            let link = LinkInfo::new(1000, 512);
            let slow = "swift:initial_window=0.001,min_window=0.001,ai=0.001";
            let slow = congestion::Registry::default().build(slow).unwrap().sender(&link);
            let mut ledger = Ledger::new(100, link, slow, ledger().0.paths);
            if is_selective {
                ledger.select();
            }
            ledger.on_send(at(0), 1, 1000, 0);
            ledger.on_ack(at(100), 101, Timing::Prompt, Feedback::default());
            ledger.on_send(at(100), 1, 1000, 0);
            match is_selective {
                true => ledger.on_silence(at(200)),
                false => ledger.on_loss(at(200), Loss::Timeout),
            }
            assert_eq!(ledger.permit(at(200)), Permit::Now);
            ledger.on_resend(at(200), 101, 0);
            ledger.on_ack(at(300), 102, Timing::Prompt, Feedback::default());
            assert!(matches!(ledger.permit(at(300)), Permit::At(_)));
        }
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
    fn only_a_deep_backlog_of_bursts_to_an_extended_peer_asks_for_fewer_acks() {
        let interval = |chunk, max_window, is_extended, backlog| {
            let link =
                LinkInfo { chunk, rate: Some(100_000_000_000), ..LinkInfo::new(1024, max_window) };
            let sender = congestion::Registry::default().build("none").unwrap().sender(&link);
            let paths = multipath::Registry::default().build("single").unwrap().chooser(PathId(0));
            let mut ledger = Ledger::new(0, link, sender, paths);
            ledger.dialogue.is_extended = is_extended;
            (0..10).for_each(|_| _ = ledger.on_send(at(0), 1, 1024, backlog));
            // While a request for an ACK is still out, and once none is.
            [5, 10].map(|unasked| ledger.ack_interval_before(backlog, unasked))
        };
        assert_eq!(interval(62, 1024, true, 1 << 20), [124, 248]);
        assert_eq!(interval(62, 200, true, 1 << 20), [50, 100], "a share of the window");
        assert_eq!(interval(62, 1024, true, 128 << 10), [32; 2], "two buffers in turn");
        assert_eq!(interval(62, 1024, false, 1 << 20), [32; 2]);
        assert_eq!(interval(1, 1024, true, 1 << 20), [32; 2]);
    }

    #[test]
    fn five_packed_short_packets_count_as_one_until_long_ones_join_them() {
        let flight = |packs_short, sizes: &[u32]| {
            let (mut ledger, mut sizes) =
                (Ledger { packs_short, ..ledger().0 }, sizes.iter().cycle());
            while ledger.permit(at(0)) == Permit::Now {
                ledger.on_send(at(0), 1, *sizes.next().unwrap(), 0);
            }
            ledger.flight().packets
        };
        assert_eq!([flight(false, &[64]), flight(true, &[99]), flight(true, &[100])], [3, 15, 3]);
        assert_eq!(flight(true, &[64, 64, 64, 64, 1000]), 5);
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
