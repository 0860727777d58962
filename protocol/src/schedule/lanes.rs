//! Keeps the connections that end in one receive buffer from overflowing it together.
//!
//! Each window fits that buffer, but eight of them do not, and congestion control would learn so
//! only from the loss. So once their lane is full, connections wait in line for a turn each.

use std::collections::VecDeque;
use std::hash::Hash;
use std::time::Duration;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::Instant;

/// The bytes that a connection may send while others wait for its lane.
const TURN: u32 = 16 << 10;
/// What fills a lane that has not moved for this long is for peers that have gone, and is written off.
const PATIENCE: Duration = Duration::from_millis(20);

pub(crate) struct Lanes<K> {
    lanes: Slab<Lane<K>>,
    by_key: FxHashMap<K, usize>,
}

struct Lane<K> {
    key: K,
    /// The packets in flight that make it full.
    limit: u32,
    seats: usize,
    in_flight: u32,
    /// Counts the changes of `in_flight`, and the times that it was written off.
    moves: u64,
    write_offs: u64,
    waiting: VecDeque<usize>,
    /// The connection that has left the line, and has yet to take its turn.
    called: Option<usize>,
}

impl<K> Lane<K> {
    #[inline]
    fn is_free(&self) -> bool {
        self.in_flight < self.limit && self.waiting.is_empty() && self.called.is_none()
    }
}

/// A connection's part in a lane.
pub(crate) struct Seat {
    lane: usize,
    connection: usize,
    flight: u32,
    /// Its part of `in_flight`, unless the lane has had more write-offs than this.
    charged: (u32, u64),
    /// While it is in line: when to look whether the lane has made more than so many moves.
    waiting: Option<(Instant, u64)>,
}

impl Seat {
    #[inline]
    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.waiting.map(|waiting| waiting.0)
    }
}

impl<K: Copy + Eq + Hash> Lanes<K> {
    pub(crate) fn new() -> Self {
        Self { lanes: Slab::new(), by_key: FxHashMap::default() }
    }

    /// The first to join sets the lane's `limit`.
    pub(crate) fn join(&mut self, key: K, limit: u32, connection: usize) -> Seat {
        let index = *self.by_key.entry(key).or_insert_with(|| {
            self.lanes.insert(Lane {
                key,
                limit: limit.max(1),
                seats: 0,
                in_flight: 0,
                moves: 0,
                write_offs: 0,
                waiting: VecDeque::new(),
                called: None,
            })
        });
        let lane = &mut self.lanes[index];
        lane.seats += 1;
        lane.waiting.reserve(lane.seats - lane.waiting.len());
        Seat { lane: index, connection, flight: 0, charged: (0, 0), waiting: None }
    }

    /// Returns a connection to wake.
    pub(crate) fn leave(&mut self, mut seat: Seat) -> Option<usize> {
        let lane = &mut self.lanes[seat.lane];
        lane.seats -= 1;
        lane.called.take_if(|called| *called == seat.connection);
        if seat.waiting.is_some() {
            lane.waiting.retain(|&waiting| waiting != seat.connection);
        }
        if lane.seats == 0 {
            self.by_key.remove(&self.lanes.remove(seat.lane).key);
            return None;
        }
        self.update(&mut seat, 0)
    }

    /// Whether the connection may send without regard to the others.
    #[inline]
    pub(crate) fn is_free(&self, seat: &Seat) -> bool {
        self.lanes[seat.lane].is_free()
    }

    /// The connection's turn has come. Returns how many bytes of requests it may send. If it has
    /// some and may send none, it joins the line.
    #[inline]
    pub(crate) fn admit(&mut self, now: Instant, seat: &mut Seat, has_request: bool) -> u32 {
        let lane = &mut self.lanes[seat.lane];
        if lane.called.take_if(|called| *called == seat.connection).is_some() {
            seat.waiting = None;
            return if lane.waiting.is_empty() { u32::MAX } else { TURN };
        }
        if lane.is_free() {
            return u32::MAX;
        }
        if has_request && seat.waiting.is_none() {
            seat.waiting = Some((now + PATIENCE, lane.moves));
            lane.waiting.push_back(seat.connection);
        }
        0
    }

    /// Follow this with [`update`](Self::update).
    pub(crate) fn handle_timeout(&mut self, now: Instant, seat: &mut Seat) {
        let lane = &mut self.lanes[seat.lane];
        if let Some((_, moves)) = seat.waiting.filter(|waiting| waiting.0 <= now) {
            if moves == lane.moves {
                (lane.in_flight, lane.moves, lane.write_offs) = (0, moves + 1, lane.write_offs + 1);
            }
            seat.waiting = Some((now + PATIENCE, lane.moves));
        }
    }

    /// Records what the connection has in flight. Returns a connection to wake.
    #[inline]
    pub(crate) fn update(&mut self, seat: &mut Seat, flight: u32) -> Option<usize> {
        let lane = &mut self.lanes[seat.lane];
        let earlier = std::mem::replace(&mut seat.flight, flight);
        // One that was written off stays out until some of its packets are answered or given up.
        let is_suspect = seat.charged.1 != lane.write_offs && earlier > 0 && flight > earlier;
        if flight != earlier && !is_suspect {
            // No one connection fills a lane, so one bulk transfer holds up nobody.
            let charge = (flight.min(lane.limit / 2), lane.write_offs);
            let (before, write_offs) = std::mem::replace(&mut seat.charged, charge);
            lane.in_flight =
                lane.in_flight + charge.0 - if write_offs == lane.write_offs { before } else { 0 };
            lane.moves += 1;
        }
        if lane.in_flight >= lane.limit || lane.called.is_some() {
            return None;
        }
        lane.called = lane.waiting.pop_front();
        lane.called
    }
}
