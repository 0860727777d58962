//! Messages on their way out.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use super::{Id, Message};
use crate::Instant;
use crate::wire::cm::{LEN, Q_KEY};
use crate::wire::roce::{Deth, Header, Operation, Psn, Qpn, Service};

/// No window protects queue pair 1, so a burst of connections leaves this many messages per tick.
const PER_TICK: u32 = 32;
const TICK: Duration = Duration::from_millis(1);
/// Past this many, messages are dropped, to be asked for or sent again.
const CAPACITY: usize = 1 << 16;
/// Past this many, a message that has had no answer has probably not left yet.
const CROWDED: usize = 1024;

/// A packet for a peer's queue pair 1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Datagram {
    /// The source and the destination address.
    pub hosts: (IpAddr, IpAddr),
    /// The connection that sends it, for [`handle_refusal`](super::Manager::handle_refusal).
    pub id: Id,
    /// The transport headers.
    pub header: Header,
    /// The message.
    pub payload: [u8; LEN],
}

#[derive(Debug, Default)]
pub(super) struct Outbox {
    pub(super) guid: u64,
    queue: VecDeque<((IpAddr, IpAddr), Message)>,
    tick_ends: Instant,
    sent_in_tick: u32,
    sequence: u64,
}

impl Outbox {
    pub(super) fn push(&mut self, hosts: (IpAddr, IpAddr), message: Message) {
        if self.queue.len() < CAPACITY {
            self.queue.push_back((hosts, message));
        }
    }

    /// Whether to answer what anyone may send. Our own connections come first.
    pub(super) fn has_time_for_strangers(&self) -> bool {
        self.queue.len() < CROWDED / 2
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.queue.len() > CROWDED
    }

    pub(super) fn resumes_at(&self) -> Option<Instant> {
        self.queue.front().map(|_| self.tick_ends)
    }

    pub(super) fn pop(&mut self, now: Instant) -> Option<Datagram> {
        if now >= self.tick_ends {
            (self.tick_ends, self.sent_in_tick) = (now + TICK, 0);
        }
        let (hosts, message) = self.queue.pop_front_if(|_| self.sent_in_tick < PER_TICK)?;
        (self.sent_in_tick, self.sequence) = (self.sent_in_tick + 1, self.sequence + 1);
        let deth = Deth { q_key: Q_KEY, source_qp: Qpn::MANAGEMENT };
        let operation = Operation::Datagram { deth, immediate: None };
        Some(Datagram {
            hosts,
            id: Id(message.from),
            header: Header::new(Service::Ud, Qpn::MANAGEMENT, Psn::of(self.sequence), operation),
            payload: message.emit(self.guid),
        })
    }
}
