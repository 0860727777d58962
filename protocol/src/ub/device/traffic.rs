//! Work, packets and time, in and out of a device.

use std::cmp::Reverse;
use std::net::IpAddr;

use super::{Device, UNKNOWN_JETTY};
use crate::Instant;
use crate::memory::{Memory, Payloads, Regions, Segment};
use crate::ub::port::{Shut, Step};
use crate::ub::shared::Context;
use crate::ub::{
    AccessId, Completion, CompletionKind, Error, Incoming, IncomingRun, JettyId, JfcId, JfrId,
    Mode, Outlet, PeerId, Request, Status, Verb,
};
use crate::wire::ub::setup::Message;
use crate::wire::ub::{Header, Rtph, Transaction};

impl Device {
    /// Posts a request. Returns whether it is the jetty's only unfinished one, in which case no
    /// answer is on its way to prompt the next transmission.
    #[inline]
    pub fn post(
        &mut self,
        regions: &mut Regions,
        jetty: JettyId,
        request: &Request<'_>,
    ) -> Result<bool, Error> {
        let queue = self.above.initiators.queues.get_mut(&jetty).ok_or(UNKNOWN_JETTY)?;
        queue.post(regions, &mut self.shared, request)
    }

    /// Posts a receive buffer.
    #[inline]
    pub fn post_receive(
        &mut self,
        regions: &mut Regions,
        jfr: JfrId,
        id: u64,
        slices: &[Segment],
    ) -> Result<(), Error> {
        let jfr = self
            .above
            .targets
            .receives
            .jfrs
            .get_mut(&jfr)
            .ok_or(Error::Unknown("receive queue"))?;
        jfr.post(regions, &mut self.shared, id, slices)
    }

    /// Moves completions to `out`, and says how many.
    #[inline(always)]
    pub fn poll_jfc(&mut self, jfc: JfcId, out: &mut [Completion]) -> Result<usize, Error> {
        if self.shared.empty_jfc == Some(jfc) { Ok(0) } else { self.take_completions(jfc, out) }
    }

    fn take_completions(&mut self, id: JfcId, out: &mut [Completion]) -> Result<usize, Error> {
        let jfc = self.shared.jfcs.get_mut(&id).ok_or(Error::Unknown("completion queue"))?;
        let count = out.len().min(jfc.entries.len());
        self.shared.empty_jfc = (count == jfc.entries.len()).then_some(id);
        for (place, (completion, poisons)) in out.iter_mut().zip(jfc.entries.drain(..count)) {
            *place = completion;
            if poisons && let Some(queue) = self.above.initiators.queues.get_mut(&completion.jetty)
            {
                queue.unseen_failures = queue.unseen_failures.saturating_sub(1);
            }
        }
        jfc.room += count as u32;
        Ok(count)
    }

    /// The kinds of the completions that wait in a queue.
    #[inline]
    pub fn peek_jfc(&self, jfc: JfcId) -> impl Iterator<Item = CompletionKind> {
        self.shared
            .jfcs
            .get(&jfc)
            .into_iter()
            .flat_map(|jfc| &jfc.entries)
            .map(|entry| entry.0.kind)
    }

    /// Starts a load, a store or an atomic: a Read, a plain Write or an atomic that uses no queue.
    /// `bytes` is what a store writes, and gives the others their length.
    #[inline]
    pub fn begin_access(
        &mut self,
        now: Instant,
        regions: &mut Regions,
        peer: PeerId,
        verb: Verb,
        bytes: &[u8],
    ) -> Result<AccessId, Error> {
        self.launch_access(now, regions, (peer, &verb), bytes, &mut Shut)
    }

    /// Does the same, and sends it at once if nothing is ahead of it and `outlet` has room.
    #[inline(always)]
    pub fn launch_access(
        &mut self,
        now: Instant,
        regions: &mut Regions,
        (peer, verb): (PeerId, &Verb),
        bytes: &[u8],
        outlet: &mut impl Outlet,
    ) -> Result<AccessId, Error> {
        let cx = &mut Context { now, regions, shared: &mut self.shared };
        self.above.initiators.accesses.begin(cx, &mut self.channels, (peer, verb), bytes, outlet)
    }

    /// Whether the access has its outcome.
    #[inline]
    pub fn is_done(&self, access: AccessId) -> bool {
        self.above.initiators.accesses.is_done(access)
    }

    /// Forgets an access, and returns its outcome if it has one. On success, an `out` of its length
    /// gets the bytes that came back.
    #[inline]
    pub fn end_access(&mut self, access: AccessId, out: &mut [u8]) -> Option<Status> {
        self.above.initiators.accesses.end(&mut self.channels, access, out)
    }

    /// Whether any posted request or access has yet to finish.
    #[inline]
    pub fn has_outstanding_requests(&self) -> bool {
        self.shared.requests + self.above.initiators.accesses.len() > 0
    }

    /// Whether any of those has, or any receive.
    #[inline]
    pub fn has_outstanding_work(&self) -> bool {
        self.shared.receives > 0 || self.has_outstanding_requests()
    }

    /// Takes one packet. Whatever is wrong with it is counted, and answered if the protocol says so.
    #[inline]
    pub fn handle_packet(
        &mut self,
        now: Instant,
        regions: &mut Regions,
        incoming: &Incoming<'_>,
        memory: &mut impl Memory,
    ) {
        self.handle_and_respond(now, regions, incoming, memory, &mut Shut);
    }

    /// Does the same, and sends a response of one packet at once, if nothing is ahead of it and
    /// `outlet` has room.
    #[inline]
    pub fn handle_and_respond(
        &mut self,
        now: Instant,
        regions: &mut Regions,
        incoming: &Incoming<'_>,
        memory: &mut impl Memory,
        outlet: &mut impl Outlet,
    ) {
        let Self { channels, above, shared, .. } = self;
        let (cx, packet) = (&mut Context { now, regions, shared }, incoming.packet);
        if let Some(rtph) = packet.header.rtph() {
            return channels.handle_packet(cx, above, memory, (incoming, rtph), outlet);
        }
        channels.shares.turn_to(None, &cx.shared.counters);
        cx.shared.counters.ub_rx_packets += 1;
        match &packet.header {
            Header::Unreliable { eids: Some(eids), .. } if Message::is_in(&packet.header) => {
                match Message::parse(packet.payload.head()) {
                    Ok(message) => channels.handle_message(cx, above, incoming, *eids, &message),
                    Err(_) => cx.shared.counters.ub_dropped_invalid += 1,
                }
            }
            Header::Unreliable {
                eids: Some((from, to)),
                transaction: Transaction::Request(request),
            } if *to == channels.eid => {
                above.targets.receives.take_datagram(cx, memory, (*from, request), packet.payload);
            }
            _ => cx.shared.counters.ub_dropped_unknown += 1,
        }
    }

    /// Takes packets from the start of a run, for as long as none needs a decision, and says how
    /// many. That is several times cheaper. The others must go to [`handle_packet`](Self::handle_packet).
    #[inline]
    pub fn handle_run(
        &mut self,
        now: Instant,
        regions: &mut Regions,
        run: IncomingRun<'_, impl Payloads>,
        memory: &mut impl Memory,
    ) -> u32 {
        let cx = &mut Context { now, regions, shared: &mut self.shared };
        self.channels.handle_run(cx, &self.above, memory, run)
    }

    /// Takes the RTPH of a [trimmed](crate::wire::ub::trimmed) packet. No ICRC vouches for it, so
    /// all that it can cause is a retransmission.
    pub fn handle_trimmed(&mut self, now: Instant, source: IpAddr, rtph: &Rtph) {
        self.channels.shares.turn_to(None, &self.shared.counters);
        self.shared.counters.ub_trimmed += 1;
        self.channels.handle_trimmed(now, source, rtph);
    }

    /// When to call [`handle_timeout`](Self::handle_timeout) next. It may turn out to be early.
    #[inline]
    pub fn poll_timeout(&self) -> Option<Instant> {
        Instant::earliest(
            self.channels.poll_timeout(),
            self.shared.pauses.peek().map(|pause| pause.0.0),
        )
    }

    /// Runs the timers that are due. Hand over waiting packets first: they may hold the answer.
    #[inline]
    pub fn handle_timeout(&mut self, now: Instant, regions: &mut Regions) {
        while let Some(&Reverse((_, jetty))) =
            self.shared.pauses.peek().filter(|pause| pause.0.0 <= now)
        {
            self.shared.pauses.pop();
            self.above
                .initiators
                .queues
                .get_mut(&jetty)
                .into_iter()
                .for_each(|queue| queue.stir(&mut self.shared));
        }
        self.channels.handle_timeout(
            &mut Context { now, regions, shared: &mut self.shared },
            &mut self.above,
        );
    }

    /// Whether [`poll_transmit`](Self::poll_transmit) may have something to send.
    #[inline]
    pub fn has_data(&self) -> bool {
        !self.shared.stirred.is_empty()
            || !self.shared.unreliable.is_empty()
            || self.channels.has_data()
    }

    /// Whether a peer may still wait for an answer: one has not left, or is not acknowledged. This
    /// looks at every channel.
    pub fn owes_peers(&self) -> bool {
        self.channels.owes_peers()
    }

    /// Whether anything waits for [`poll_replies`](Self::poll_replies).
    #[inline]
    pub fn has_replies(&self) -> bool {
        self.channels.has_replies()
    }

    /// Makes every delayed acknowledgement due, as before closing.
    pub fn hurry(&mut self) {
        self.channels.hurry();
    }

    /// Sends up to `budget` packets of requests and responses. Returns how many it sent.
    #[inline]
    pub fn poll_transmit(
        &mut self,
        now: Instant,
        regions: &mut Regions,
        budget: usize,
        outlet: &mut impl Outlet,
    ) -> usize {
        let Self { channels, above, shared, .. } = self;
        let (cx, mut sent) = (&mut Context { now, regions, shared }, 0);
        for _ in 0..cx.shared.stirred.len() {
            let Some(jetty) = cx.shared.stirred.pop_front() else { break };
            match above.initiators.queues.get_mut(&jetty) {
                Some(queue) if queue.spec.mode == Mode::Uno => {
                    cx.shared.unreliable.push_back(jetty)
                }
                Some(queue) => queue.release(cx, channels),
                None => {}
            }
        }
        // Datagrams have no window, so they get half of the budget at most.
        while sent < budget.div_ceil(2)
            && let Some(jetty) = cx.shared.unreliable.pop_front()
        {
            let Some(queue) = above.initiators.queues.get_mut(&jetty) else { continue };
            let step = queue.send_datagram(cx, channels.eid, outlet);
            cx.shared.unreliable.extend(Some(jetty).filter(|_| step != Step::Idle));
            match step {
                Step::Sent(_) => {
                    channels.shares.turn_to(None, &cx.shared.counters);
                    cx.shared.counters.ub_tx_packets += 1;
                    sent += 1;
                }
                Step::Idle => {}
                Step::Blocked => break,
            }
        }
        sent + channels.poll_transmit(cx, above, budget - sent, outlet)
    }

    /// Sends the TAACKs and acknowledgements that are owed, and says how many packets that took.
    ///
    /// They are apart from data, so that the caller decides which goes first. Until this is called,
    /// they merge.
    #[inline(always)]
    pub fn poll_replies(
        &mut self,
        now: Instant,
        regions: &mut Regions,
        outlet: &mut impl Outlet,
    ) -> usize {
        let cx = &mut Context { now, regions, shared: &mut self.shared };
        self.channels.poll_replies(cx, &mut self.above, outlet)
    }
}
