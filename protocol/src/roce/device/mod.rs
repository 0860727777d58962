//! An RDMA NIC without its wire. This file has its queue pairs, and `traffic` has its packets.

mod metering;
mod queues;
mod regions;
mod traffic;

use std::collections::VecDeque;
use std::fmt;

use super::queue_pair::QueuePair;
use super::resources::Resources;
use super::{Counters, Error, Event, QpSpec, QpStatus, RouteId, SendRequest, Transition, limits};
use crate::delivery::Tuning;
use crate::memory::Segment;
use crate::meter::Shares;
use crate::schedule::{Lanes, RoundRobin, Seat, Timers};
use crate::wire::roce::{Qpn, Service};

const UNKNOWN_QP: Error = Error::Unknown("queue pair");
const UNKNOWN_CQ: Error = Error::Unknown("completion queue");

/// All queue pairs, queues and regions of one endpoint.
///
/// To drive it, feed it with [`handle_packet`](Self::handle_packet) and
/// [`handle_timeout`](Self::handle_timeout), and after any input drain
/// [`poll_replies`](Self::poll_replies) and [`poll_transmit`](Self::poll_transmit).
pub struct Device {
    slot: u8,
    max_window: u32,
    /// By [`Qpn::index`].
    queue_pairs: Vec<Option<Box<Entry>>>,
    /// Numbers go round, so that late packets do not reach a newer queue pair.
    next_index: u16,
    shared: Resources,
    ready: RoundRobin,
    /// By route and slot, since every process of a peer has a receive buffer of its own.
    lanes: Lanes<(RouteId, u8)>,
    timers: Timers,
    /// The queue pairs that owe an ACK, a NAK or a message of the extension.
    replying: VecDeque<usize>,
    shares: Shares<Counters>,
}

struct Entry {
    queue_pair: QueuePair,
    seat: Option<Seat>,
    is_replying: bool,
}

impl Device {
    /// A device whose queue pair numbers carry `slot`, from 1 to 254. No connection will keep more
    /// than about `max_window` packets in flight, which should suit the links' receive rings.
    pub fn new(slot: u8, max_window: u32) -> Self {
        Self {
            slot,
            max_window,
            queue_pairs: Vec::new(),
            next_index: 0,
            shared: Resources::default(),
            ready: RoundRobin::default(),
            lanes: Lanes::new(),
            timers: Timers::default(),
            replying: VecDeque::new(),
            shares: Shares::default(),
        }
    }

    /// Sets what connections that are made from now on take their network to be.
    pub fn tune(&mut self, mut tuning: Tuning) {
        tuning.meters = self.shared.tuning.meters;
        self.shared.tuning = tuning;
    }

    /// The totals so far.
    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// The oldest event not yet taken.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.shared.events.pop_front()
    }

    /// Whether [`poll_event`](Self::poll_event) has one.
    #[inline]
    pub fn has_events(&self) -> bool {
        !self.shared.events.is_empty()
    }

    /// Whether any posted request or receive has yet to finish.
    pub fn has_outstanding_work(&self) -> bool {
        self.shared.outstanding > 0
    }

    /// Whether any posted request has yet to finish.
    pub fn has_outstanding_requests(&self) -> bool {
        self.shared.outstanding_requests > 0
    }

    /// Creates a queue pair in the reset state.
    pub fn create_qp(&mut self, spec: QpSpec) -> Result<Qpn, Error> {
        for cq in [spec.send_cq, spec.receive_cq] {
            self.shared.completion_queues.get(cq.0).ok_or(UNKNOWN_CQ)?;
        }
        let mut indices = (0..=u16::MAX).map(|step| self.next_index.wrapping_add(step));
        let free = indices
            .find(|&index| self.queue_pairs.get(usize::from(index)).is_none_or(Option::is_none));
        let limit = limits::QUEUE_PAIRS;
        let free =
            free.ok_or(Error::Limit { what: "queue pairs", asked: u64::from(limit) + 1, limit })?;
        let (qpn, index) = (Qpn::in_slot(self.slot, free), usize::from(free));
        let queue_pair = QueuePair::new(qpn, spec, &self.shared)?;
        if index == self.queue_pairs.len() {
            self.queue_pairs.push(None);
        }
        self.queue_pairs[index] =
            Some(Box::new(Entry { queue_pair, seat: None, is_replying: false }));
        self.next_index = free.wrapping_add(1);
        self.ready.admit(index);
        self.timers.admit(index);
        self.replying.reserve(self.queue_pairs.len() - self.replying.len());
        Ok(qpn)
    }

    /// Changes a queue pair's state. A reset drops any ACK that it owes, so send those first.
    pub fn modify_qp(&mut self, qpn: Qpn, transition: Transition) -> Result<(), Error> {
        let entry = find(&mut self.queue_pairs, qpn).ok_or(UNKNOWN_QP)?;
        self.shares.turn_to(usize::from(qpn.index()), &self.shared.counters);
        entry.queue_pair.modify(&mut self.shared, transition, self.max_window)?;
        let spec = &entry.queue_pair.spec;
        match transition {
            Transition::ReadyToReceive(settings) if spec.service == Service::Rc => {
                entry.seat = settings.peer.map(|peer| {
                    self.lanes.join(
                        (peer.route, peer.qpn.slot()),
                        entry.queue_pair.max_window,
                        qpn.index().into(),
                    )
                });
            }
            Transition::Reset => {
                if let Some(next) = entry.seat.take().and_then(|seat| self.lanes.leave(seat)) {
                    self.ready.wake(next);
                }
            }
            _ => {}
        }
        self.settle(qpn.index().into());
        Ok(())
    }

    /// Destroys a queue pair, as if reset first.
    pub fn destroy_qp(&mut self, qpn: Qpn) -> Result<(), Error> {
        self.modify_qp(qpn, Transition::Reset)?;
        let index = usize::from(qpn.index());
        self.queue_pairs[index] = None;
        self.shares.forget(index, &self.shared.counters);
        self.shared.regions.close_windows_of(qpn);
        self.replying.retain(|&replying| replying != index);
        Ok(())
    }

    /// A snapshot of a queue pair.
    pub fn query_qp(&self, qpn: Qpn) -> Result<QpStatus, Error> {
        Ok(self.queue_pair(qpn).ok_or(UNKNOWN_QP)?.status())
    }

    /// Whether the queue pair has yet to send an ACK, a NAK or a response.
    pub fn owes_peer(&self, qpn: Qpn) -> bool {
        self.queue_pair(qpn).is_some_and(|found| found.owes_response() || found.owes_reply())
    }

    fn queue_pair(&self, qpn: Qpn) -> Option<&QueuePair> {
        let entry = self.queue_pairs.get(usize::from(qpn.index()))?.as_deref()?;
        (entry.queue_pair.qpn == qpn).then_some(&entry.queue_pair)
    }

    /// Posts a request. Returns whether it is the queue pair's only unfinished one, in which case
    /// no ACK is on its way to prompt the next transmission.
    #[inline]
    pub fn post_send(&mut self, qpn: Qpn, request: &SendRequest<'_>) -> Result<bool, Error> {
        let entry = find(&mut self.queue_pairs, qpn).ok_or(UNKNOWN_QP)?;
        let is_alone = entry.queue_pair.post_send(&mut self.shared, request)?;
        self.ready.wake(qpn.index().into());
        self.fail_overrun_users();
        Ok(is_alone)
    }

    /// Posts a receive buffer.
    #[inline]
    pub fn post_receive(&mut self, qpn: Qpn, id: u64, segments: &[Segment]) -> Result<(), Error> {
        let entry = find(&mut self.queue_pairs, qpn).ok_or(UNKNOWN_QP)?;
        entry.queue_pair.post_receive(&mut self.shared, id, segments)?;
        self.fail_overrun_users();
        Ok(())
    }
}

#[inline]
fn find(queue_pairs: &mut [Option<Box<Entry>>], qpn: Qpn) -> Option<&mut Entry> {
    let entry = queue_pairs.get_mut(usize::from(qpn.index()))?.as_deref_mut()?;
    (entry.queue_pair.qpn == qpn).then_some(entry)
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("slot", &self.slot).finish_non_exhaustive()
    }
}
