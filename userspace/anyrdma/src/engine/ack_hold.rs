//! Decides when owed ACKs wait, so that they stay out of an application's round trips.
//!
//! An ACK costs as much to send as a reply, and only the reply has someone waiting for it. So a
//! poll that yields a receive holds its ACK until the reply has left, or its queue is found
//! empty. Even then the ACK slows the next round trip. So where the peer proves not to wait for
//! ACKs, they are kept a little longer, and one covers several round trips.

use std::time::Duration;

use anyrdma_protocol::Instant;

use super::Awaited;

/// The longest that ACKs are held while the caller keeps polling.
const MAX_HOLD: Duration = Duration::from_micros(200);
/// How long an ACK is kept after a reply, in the hope that the peer's next message will join it.
const MERGE_WAIT: Duration = Duration::from_micros(40);
/// Programs go round their other queues between a receive and its reply. But one that spins on
/// another queue may be waiting for a peer that waits for us.
const MAX_OTHER_POLLS: u32 = 16;
/// The most replies that leave before an ACK does.
const MAX_MERGED: u32 = 16;
/// How many replies take their ACK along after a wait in vain: from the first to the second.
const BACK_OFF: (u32, u32) = (8, 1024);

#[derive(Debug)]
pub(super) struct AckHold {
    held_since: Option<Instant>,
    /// The queue that got the receive, and how often others have been polled since.
    queue: Option<Awaited>,
    other_polls: u32,
    /// When the reply left that the held ACKs have outstayed.
    replied_at: Option<Instant>,
    merged: u32,
    /// Replies that must take their ACK along before merging is tried again.
    prompt_replies: u32,
    back_off: u32,
}

impl Default for AckHold {
    fn default() -> Self {
        Self {
            held_since: None,
            queue: None,
            other_polls: 0,
            replied_at: None,
            merged: 0,
            prompt_replies: BACK_OFF.0,
            back_off: BACK_OFF.0,
        }
    }
}

impl AckHold {
    /// Whether a post now may be the reply that ACKs are held for.
    #[inline]
    pub(super) fn expects_reply(&self) -> bool {
        self.held_since.is_some() && self.replied_at.is_none()
    }

    /// A poll has found a receive, whose ACK is owed. Returns whether to keep holding.
    #[inline]
    pub(super) fn on_receive(&mut self, now: Instant, queue: Awaited) -> bool {
        (self.queue, self.other_polls) = (Some(queue), 0);
        if self.replied_at.take().is_some() {
            self.back_off = (self.back_off - 1).max(BACK_OFF.0);
        }
        now - *self.held_since.get_or_insert(now) < MAX_HOLD
    }

    /// A poll has found no receive. Returns whether to keep holding.
    #[inline]
    pub(super) fn on_no_receive(&mut self, now: Instant, polled: Awaited) -> bool {
        if self.expects_reply() && self.queue != Some(polled) {
            self.other_polls += 1;
            let is_young = self.held_since.is_some_and(|since| now - since < MAX_HOLD);
            return is_young && self.other_polls <= MAX_OTHER_POLLS;
        }
        self.is_merging(now)
    }

    #[inline]
    fn is_merging(&self, now: Instant) -> bool {
        self.replied_at.is_some_and(|replied_at| now - replied_at < MERGE_WAIT)
    }

    /// A post has been sent. Returns whether to keep holding.
    #[inline]
    pub(super) fn on_post(&mut self, now: Instant) -> bool {
        if !self.expects_reply() {
            return self.is_merging(now);
        }
        self.merged += 1;
        let is_young = self.held_since.is_some_and(|since| now - since + MERGE_WAIT < MAX_HOLD);
        let merges = self.prompt_replies == 0 && self.merged < MAX_MERGED && is_young;
        self.prompt_replies = self.prompt_replies.saturating_sub(1);
        self.replied_at = merges.then_some(now);
        merges
    }

    /// The ACKs are leaving.
    #[inline]
    pub(super) fn release(&mut self) {
        // No further message came, perhaps because the peer was waiting for this very ACK.
        if self.replied_at.take().is_some() {
            self.back_off = (self.back_off * 2).min(BACK_OFF.1);
            self.prompt_replies = self.back_off;
        }
        (self.held_since, self.merged) = (None, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUND_TRIP: Duration = Duration::from_micros(8);

    fn queue(nth: usize) -> Awaited {
        let mut device = anyrdma_protocol::roce::Device::new(1, 1);
        Awaited::Cq([(); 2].map(|()| device.create_cq(1).unwrap())[nth])
    }

    /// Plays a ping-pong, and returns how many ACKs left and how many round trips one delayed.
    fn play(rounds: u32, mut peer_waits: impl FnMut(u32) -> bool) -> (u32, u32) {
        let (mut hold, mut now, mut acks, mut delayed) = (AckHold::default(), Instant::ZERO, 0, 0);
        let queue = queue(0);
        for round in 0..rounds {
            assert!(hold.on_receive(now, queue), "the ACK went before the reply");
            let mut is_held = hold.on_post(now);
            if is_held && peer_waits(round) {
                now += MERGE_WAIT;
                (is_held, delayed) = (hold.on_no_receive(now, queue), delayed + 1);
                assert!(!is_held, "the peer waits for ever");
            }
            if !is_held {
                hold.release();
                acks += 1;
            }
            now += ROUND_TRIP;
        }
        (acks, delayed)
    }

    #[test]
    fn a_peer_that_does_not_wait_gets_one_ack_per_sixteen_round_trips() {
        assert_eq!(play(8 + 8000, |_| false), (8 + 500, 0));
    }

    #[test]
    fn a_peer_that_waits_always_or_often_is_hardly_ever_kept_waiting() {
        for period in [1, 2, 5] {
            let (_, delayed) = play(100_000, |round| round % period == 0);
            assert!(delayed < 110, "{delayed} of 100,000");
        }
    }

    #[test]
    fn without_a_reply_the_ack_leaves_on_the_next_empty_poll_or_after_a_short_time() {
        let mut hold = AckHold::default();
        assert!(hold.on_receive(Instant::ZERO, queue(0)));
        assert!(!hold.on_no_receive(Instant::ZERO, queue(0)));
        assert!(!hold.on_receive(Instant::ZERO + MAX_HOLD, queue(0)));
    }

    #[test]
    fn the_ack_outlasts_a_round_of_the_other_queues_but_not_a_wait_on_one() {
        let mut hold = AckHold::default();
        assert!(hold.on_receive(Instant::ZERO, queue(0)));
        let polls = (0..100).take_while(|_| hold.on_no_receive(Instant::ZERO, queue(1)));
        assert_eq!(polls.count(), 16);
    }
}
