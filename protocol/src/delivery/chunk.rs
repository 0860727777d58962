//! Which packets leave on one decision: where chunks end, and the runs and trains within them.

use super::ledger::{Fate, Ledger, Record};
use crate::Instant;
use crate::congestion::{Departure, Permit};
use crate::multipath::PathId;

/// Fewer packets than this are not worth a run.
const SHORTEST_RUN: u16 = 3;
/// In a train, a message counts as at least this many bytes, since it has headers too.
const LEAST_MESSAGE: u32 = 64;

/// The packets that one decision on pacing, credit and path holds for.
#[derive(Debug)]
pub(super) struct Chunk {
    pub(super) size: u16,
    pub(super) left: u16,
    pub(super) path: PathId,
}

impl Ledger {
    /// A message starts. If the chunk is mostly spent it ends here, so that a link which sends
    /// equal packets in one burst need not cut that twice.
    #[inline]
    pub fn on_boundary(&mut self) {
        if self.chunk.left <= self.chunk.size / 2 {
            self.chunk.left = 0;
        }
    }

    /// The same for a message whose first packet has `bytes`. Equal short ones that leave together
    /// make one burst, and so keep their chunk.
    #[inline(always)]
    pub(crate) fn on_message(&mut self, now: Instant, bytes: u32) {
        if self.chunk.left > 0 && !self.follows_its_like(now, bytes) {
            self.on_boundary();
        }
    }

    /// That message leads so many waiting `packets`. If it is short and the first to leave now, they
    /// get a chunk that holds them. Where chunks are single packets, a train keeps its own.
    #[inline(always)]
    pub(crate) fn on_batch(&mut self, now: Instant, bytes: u32, packets: u64) {
        let is_first = || self.records.back().is_none_or(|last| last.sent_at != now);
        if self.chunk.left > 0 && self.chunk.size > 1 && bytes < self.mtu.into() && is_first() {
            self.on_cut(packets);
        }
    }

    /// Whether a packet with `bytes` is short, and an equal one has just left.
    #[inline(always)]
    pub(crate) fn follows_its_like(&self, now: Instant, bytes: u32) -> bool {
        let is_alike = |last: &Record| last.sent_at == now && u32::from(last.bytes) == bytes;
        bytes < self.mtu.into() && self.records.back().is_some_and(is_alike)
    }

    /// Such a link has had to cut here, and `packets` equal ones follow. The chunk ends here too,
    /// unless they all fit in it.
    #[inline]
    pub fn on_cut(&mut self, packets: u64) {
        if packets > self.chunk.left.into() {
            self.chunk.left = 0;
        }
    }

    /// Whether the last packet's chunk has room for more.
    #[inline]
    pub(crate) fn is_amid_chunk(&self) -> bool {
        self.chunk.left > 0
    }

    /// How many new packets may follow the last one with no decision on any, and on which path.
    /// `span` bounds the distance from the oldest, and `unasked` packets have left since one asked
    /// for an acknowledgement. There is room for one more after them, which can do that.
    #[inline]
    pub(crate) fn run(&self, span: u64, unasked: u32, backlog: u64) -> Option<(u32, PathId)> {
        if self.chunk.left < SHORTEST_RUN || self.has_resend() || self.is_cramped() {
            return None;
        }
        let flight = Some(self.flight().packets).filter(|&flight| flight > 0)?;
        let room = (self.window().saturating_sub(flight))
            .min(self.ack_interval_before(backlog, unasked).saturating_sub(unasked))
            .min(span.saturating_sub(self.next - self.oldest).min(self.chunk.left.into()) as u32);
        Some((room.checked_sub(1)?, self.chunk.path))
    }

    /// How many messages of `bytes` one decision may hold for. Where chunks are single packets,
    /// that is as many as would fill one.
    #[inline]
    pub(crate) fn longest_train(&self, bytes: u32) -> u16 {
        match self.chunk {
            Chunk { size: 1, left: 0, .. } => self.mtu / bytes.max(LEAST_MESSAGE) as u16,
            Chunk { left, .. } => left,
        }
    }

    /// A [`run`](Self::run) among the next `messages`, which are at most the
    /// [longest train](Self::longest_train). They make a chunk, unless one has begun.
    #[inline]
    pub(crate) fn train(
        &mut self,
        now: Instant,
        messages: u16,
        (span, unasked, backlog): (u64, u32, u64),
    ) -> Option<(u32, PathId)> {
        if messages < SHORTEST_RUN || self.has_resend() {
            return None;
        }
        if self.chunk.left == 0 && self.permit(now) == Permit::Now {
            (self.chunk.path, self.chunk.left) = (self.paths.choose(now), messages);
        }
        let (room, path) = self.run(span, unasked, backlog)?;
        Some((room.min(u32::from(messages) - 1), path))
    }

    /// Records that some packets of the [`run`](Self::run) have left, with `each` bytes of payload.
    #[inline]
    pub(crate) fn on_run(&mut self, now: Instant, (packets, each): (u32, u32), backlog: u64) {
        let (path, bytes) = (self.chunk.path, packets * each);
        let record = Record {
            sent_at: now,
            bytes: each as u16,
            path,
            timed: true,
            is_asked_for: false,
            starts_chunk: false,
            is_marked: false,
            fate: Fate::InFlight,
        };
        self.push_all(record, packets as usize);
        self.next += u64::from(packets);
        self.bytes_in_flight += u64::from(bytes);
        self.chunk.left -= packets as u16;
        self.depart(now, Departure { packets, bytes, backlog, path, resent: false });
    }

    /// Records that the end of a message has followed the packet before it, in the same chunk.
    #[inline]
    pub(crate) fn on_tail(&mut self, now: Instant, bytes: u32) {
        self.chunk.left = self.chunk.left.max(1);
        self.on_run(now, (1, bytes), 0);
    }

    /// The path of the next packet, for a sender that records it only after it has left.
    #[inline(always)]
    pub(crate) fn next_path(&mut self, now: Instant) -> PathId {
        if self.chunk.left == 0 {
            (self.chunk.path, self.chunk.left) = (self.paths.choose(now), self.chunk.size);
        }
        self.chunk.path
    }

    /// The same for a packet with `bytes`. A short one can end the burst of the full ones before it.
    #[inline(always)]
    pub(crate) fn path_for(&mut self, now: Instant, bytes: u32) -> PathId {
        if self.chunk.size > 1
            && bytes < self.mtu.into()
            && self.records.back().is_some_and(|last| last.bytes == self.mtu && last.sent_at == now)
        {
            self.chunk.left = self.chunk.left.max(1);
        }
        self.next_path(now)
    }

    #[inline(always)]
    pub(super) fn choose_path(&mut self, now: Instant) -> PathId {
        let path = self.next_path(now);
        self.chunk.left -= 1;
        path
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::congestion::{self, LinkInfo};
    use crate::multipath;

    fn ledger() -> Ledger {
        let link = LinkInfo { chunk: 62, ..LinkInfo::new(1000, 512) };
        let sender = congestion::Registry::default().build("none").unwrap().sender(&link);
        let paths = multipath::Registry::default().build("single").unwrap().chooser(PathId(0));
        Ledger::new(0, link, sender, paths)
    }

    fn at(micros: u64) -> Instant {
        Instant::from_nanos(1000 * micros)
    }

    #[test]
    fn equal_short_messages_that_leave_together_fill_their_chunk_and_others_end_a_spent_one() {
        let longest_chunk = |message: fn(u64) -> (Instant, u32)| {
            let mut ledger = ledger();
            for (now, bytes) in (0..200).map(message) {
                ledger.on_message(now, bytes);
                ledger.on_send(now, 1, bytes, 0);
            }
            let records = ledger.records.make_contiguous();
            records.chunk_by(|_, next| !next.starts_chunk).map(<[_]>::len).max()
        };
        assert_eq!(longest_chunk(|_| (at(0), 64)), Some(62));
        assert_eq!(longest_chunk(|nth| (at(nth), 64)), Some(31));
        assert_eq!(longest_chunk(|nth| (at(0), nth as u32)), Some(31));
        assert_eq!(longest_chunk(|_| (at(0), 1000)), Some(31));
    }

    #[test]
    fn a_batch_of_short_messages_starts_a_chunk_unless_it_fits_the_last() {
        for (batch, starts) in [(61, vec![0]), (62, vec![0, 1]), (100, vec![0, 1, 63])] {
            let mut ledger = ledger();
            ledger.on_send(at(0), 1, 64, 0);
            for waiting in (1..=batch).rev() {
                ledger.on_batch(at(1), 64, waiting);
                ledger.on_send(at(1), 1, 64, 0);
            }
            let found = (0..).zip(&ledger.records).filter(|(_, record)| record.starts_chunk);
            assert!(found.map(|(nth, _)| nth).eq(starts));
        }
    }
}
