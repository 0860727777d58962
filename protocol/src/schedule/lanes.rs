//! Keeps the connections that end in one receive buffer from overflowing it together.
//!
//! Each window fits that buffer, but eight of them do not, and congestion control would learn so
//! only from the loss. So once their lane is full, connections wait in line for a turn each.

use std::collections::VecDeque;
use std::hash::Hash;

use rustc_hash::FxHashMap;
use slab::Slab;

/// The bytes that a connection may send while others wait for its lane.
const TURN: u32 = 16 << 10;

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
    waiting: VecDeque<usize>,
    /// The connection that has left the line, and has yet to take its turn.
    called: Option<usize>,
}

/// A connection's part in a lane.
pub(crate) struct Seat {
    lane: usize,
    connection: usize,
    charged: u32,
    is_waiting: bool,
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
                waiting: VecDeque::new(),
                called: None,
            })
        });
        let lane = &mut self.lanes[index];
        lane.seats += 1;
        lane.waiting.reserve(lane.seats - lane.waiting.len());
        Seat { lane: index, connection, charged: 0, is_waiting: false }
    }

    /// Returns a connection to wake.
    pub(crate) fn leave(&mut self, mut seat: Seat) -> Option<usize> {
        let lane = &mut self.lanes[seat.lane];
        lane.seats -= 1;
        lane.called.take_if(|called| *called == seat.connection);
        if seat.is_waiting {
            lane.waiting.retain(|&waiting| waiting != seat.connection);
        }
        if lane.seats == 0 {
            self.by_key.remove(&self.lanes.remove(seat.lane).key);
            return None;
        }
        self.update(&mut seat, 0)
    }

    /// The connection's turn has come. Returns how many bytes of requests it may send. If it has
    /// some and may send none, it joins the line.
    #[inline]
    pub(crate) fn admit(&mut self, seat: &mut Seat, has_request: bool) -> u32 {
        let lane = &mut self.lanes[seat.lane];
        if lane.called.take_if(|called| *called == seat.connection).is_some() {
            seat.is_waiting = false;
            return if lane.waiting.is_empty() { u32::MAX } else { TURN };
        }
        if lane.in_flight < lane.limit && lane.waiting.is_empty() && lane.called.is_none() {
            return u32::MAX;
        }
        if has_request && !std::mem::replace(&mut seat.is_waiting, true) {
            lane.waiting.push_back(seat.connection);
        }
        0
    }

    /// Records what the connection has in flight. Returns a connection to wake.
    #[inline]
    pub(crate) fn update(&mut self, seat: &mut Seat, flight: u32) -> Option<usize> {
        let lane = &mut self.lanes[seat.lane];
        // No one connection fills a lane, so one bulk transfer or one dead peer holds up nobody.
        let charge = flight.min(lane.limit / 2);
        lane.in_flight = lane.in_flight - std::mem::replace(&mut seat.charged, charge) + charge;
        if lane.in_flight >= lane.limit || lane.called.is_some() {
            return None;
        }
        lane.called = lane.waiting.pop_front();
        lane.called
    }
}
