//! An RC queue pair's side of the extension: agreeing on it, and its messages in and out.

use super::{Inbound, Outbound, QueuePair};
use crate::Instant;
use crate::congestion::{Control, LinkInfo, Needs};
use crate::delivery::Ledger;
use crate::memory::Memory;
use crate::multipath::PathId;
use crate::roce::discovery::{StandardPeer, Terms};
use crate::roce::intake::{Intake, flow_id};
use crate::roce::port::Step;
use crate::roce::resources::Resources;
use crate::roce::send_queue::Abort;
use crate::roce::{Failure, Outlet, State};
use crate::wire::extension::{Hello, Message, Report, Stream};
use crate::wire::roce::{Bth, Operation};

pub(super) const STREAMS: [Stream; 2] = [Stream::Requests, Stream::Responses];

impl QueuePair {
    pub(super) fn link(&self, shared: &Resources) -> LinkInfo {
        shared.tuning.link(self.flow.mtu.bytes(), self.max_window, self.spread)
    }

    #[inline]
    pub(super) fn is_extended(&self) -> bool {
        self.discovery.as_ref().is_some_and(|discovery| discovery.agreed().is_some())
    }

    #[inline]
    pub(super) fn outflow(&self) -> Option<&Ledger> {
        Some(&self.responder()?.outflow.as_ref()?.ledger)
    }

    /// What we send of a stream.
    pub(super) fn ledger(&mut self, stream: Stream) -> Option<&mut Ledger> {
        match (stream, &mut self.outbound, &mut self.inbound) {
            (Stream::Requests, Outbound::Reliable(requester), _) => Some(&mut requester.ledger),
            (Stream::Responses, _, Inbound::Reliable(responder)) => {
                Some(&mut responder.outflow.as_mut()?.ledger)
            }
            _ => None,
        }
    }

    /// What the peer sends of it.
    #[inline]
    fn intake(&mut self, stream: Stream) -> Option<&mut Intake> {
        match (stream, &mut self.outbound, &mut self.inbound) {
            (Stream::Requests, _, Inbound::Reliable(responder)) => responder.intake.as_deref_mut(),
            (Stream::Responses, Outbound::Reliable(requester), _) => {
                requester.intake.as_deref_mut()
            }
            _ => None,
        }
    }

    /// A standard packet has come.
    #[inline]
    pub(super) fn discover(&mut self, now: Instant, shared: &mut Resources) {
        if let Some(discovery) = &mut self.discovery
            && let Err(StandardPeer) = discovery.on_traffic(now)
            && self.spec.congestion.needs().contains(Needs::FEEDBACK)
        {
            self.abort(shared, Abort::at(0, Failure::StandardPeer));
        }
    }

    #[inline]
    pub(super) fn handle_message(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        bytes: &[u8],
        memory: &mut impl Memory,
    ) {
        let (Ok(message), Some(discovery)) = (Message::parse(bytes), &mut self.discovery) else {
            return;
        };
        match message {
            Message::Hello(hello) => self.handle_hello(shared, &hello),
            _ if discovery.theirs.is_none() => discovery.ask_again(),
            Message::Report(stream, ref report) => {
                // Only an end that has accepted our offer reports.
                if discovery.on_acceptance() {
                    self.on_agreement(shared);
                }
                self.handle_report(now, shared, stream, report, memory);
            }
            Message::Probe(stream, number) => {
                self.intake(stream).into_iter().for_each(|intake| intake.on_probe(number));
                // The sender has had to ask, perhaps because the path of our answers is dead.
                self.flow.path = PathId(self.flow.path.0.wrapping_add(1));
            }
            Message::ToReceiver(stream, bytes) => {
                if let Some(receiver) = self.receiver {
                    shared.receivers.get(receiver).on_control(
                        now,
                        flow_id(self.qpn, stream),
                        bytes,
                    );
                }
            }
            Message::ToSender(stream, bytes) => {
                self.handle_control(now, stream, Control::Custom(bytes))
            }
        }
    }

    fn handle_hello(&mut self, shared: &mut Resources, hello: &Hello) {
        let link = self.link(shared);
        let is_from_peer = hello.source == self.flow.peer.qpn.get();
        let Some(discovery) = self.discovery.as_mut().filter(|_| is_from_peer) else { return };
        discovery.is_due |= hello.is_asking;
        let is_first = discovery.theirs.is_none();
        let half = is_first.then(|| {
            shared.receivers.join_for(
                &hello.offer,
                (&*self.spec.congestion, &shared.tuning.algorithms),
                &link,
            )
        });
        if let Some(half) = half {
            // A READ's piece must fit whatever a peer says.
            let span = Report::span(link.mtu).min(hello.span.into()).max(Ledger::MAX_BURST);
            discovery.theirs =
                Some(Terms { span, sprays: hello.offer.sprays, is_accepted: half.is_ok() });
        }
        let is_agreed = hello.accepts == Some(true) && discovery.on_acceptance();
        if let Some(half) = half {
            self.replace_receiver(shared, half.unwrap_or_default());
        }
        match hello.accepts {
            Some(false) => self.abort(shared, Abort::at(0, Failure::PeerLacksAlgorithm)),
            _ if is_agreed => self.on_agreement(shared),
            _ => self.extend(shared),
        }
    }

    fn on_agreement(&mut self, shared: &mut Resources) {
        shared.counters.extended_connections += 1;
        self.extend(shared);
    }

    /// Brings both halves as far as the agreement has got.
    pub(super) fn extend(&mut self, shared: &Resources) {
        let (link, Some(discovery)) = (self.link(shared), &self.discovery) else { return };
        let Some(terms) =
            discovery.theirs.filter(|terms| terms.is_accepted && self.state != State::Error)
        else {
            return;
        };
        let open = |expected| Box::new(Intake::new(expected, link.mtu, terms.sprays));
        if let Inbound::Reliable(responder) = &mut self.inbound {
            let expected = responder.expected();
            responder.intake.get_or_insert_with(|| open(expected));
        }
        let Outbound::Reliable(requester) = &mut self.outbound else { return };
        let ledger = &mut requester.ledger;
        requester.intake.get_or_insert_with(|| open(ledger.oldest()));
        if discovery.agreed().is_some() && !ledger.is_extended() {
            let has_waited = self.spec.congestion.needs().contains(Needs::FEEDBACK);
            let congestion = has_waited.then(|| self.spec.congestion.sender(&link));
            ledger.hand_over(congestion, self.spec.paths.chooser_among(self.flow.path, link.paths));
            ledger.select();
            ledger.extend(&link, discovery.sprays());
            requester.span = terms.span.into();
            requester.on_extension(&self.sends);
        }
    }

    #[inline(always)]
    pub(super) fn open_outflow(&mut self, shared: &Resources) {
        if self.responder().is_some_and(|responder| responder.needs_outflow()) {
            self.open_needed_outflow(shared);
        }
    }

    #[cold]
    fn open_needed_outflow(&mut self, shared: &Resources) {
        let link = self.link(shared);
        if let (Some(discovery), Inbound::Reliable(responder)) =
            (&self.discovery, &mut self.inbound)
            && let Some(terms) = discovery.agreed()
        {
            let mut ledger = Ledger::new(
                0,
                link,
                self.spec.congestion.sender(&link),
                self.spec.paths.chooser_among(self.flow.path, link.paths),
            );
            ledger.select();
            ledger.extend(&link, discovery.sprays());
            ledger.meter_if(shared.tuning.meters);
            responder.open_outflow(ledger, terms.span, self.flow.mtu);
        }
    }

    #[inline]
    fn handle_report(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        stream: Stream,
        report: &Report<'_>,
        memory: &mut impl Memory,
    ) {
        let cx = &mut self.context(now, shared);
        match (stream, &mut self.outbound, &mut self.inbound) {
            (Stream::Requests, Outbound::Reliable(requester), _)
                if requester.ledger.is_extended() =>
            {
                if let Err(abort) = requester.handle_report(cx, &mut self.sends, report, memory) {
                    self.abort(shared, abort);
                }
            }
            (Stream::Responses, _, Inbound::Reliable(responder)) => {
                responder.handle_report(now, report);
                self.open_outflow(shared);
            }
            _ => {}
        }
    }

    pub(super) fn handle_control(&mut self, now: Instant, stream: Stream, control: Control) {
        match (stream, &mut self.outbound) {
            (Stream::Requests, Outbound::Reliable(requester)) => {
                requester.handle_control(now, control)
            }
            _ => self.ledger(stream).into_iter().for_each(|ledger| ledger.on_control(now, control)),
        }
    }

    /// Takes what is left of a packet that a switch has trimmed.
    pub(in crate::roce) fn handle_trimmed(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        bth: &Bth,
    ) {
        let stream = if bth.opcode.is_response() { Stream::Responses } else { Stream::Requests };
        self.intake(stream).into_iter().for_each(|intake| intake.on_trim(bth.psn));
        if let Some(receiver) = self.receiver {
            shared.receivers.get(receiver).on_trim(now, flow_id(self.qpn, stream));
        }
    }

    /// Whether a report of what it has executed is owed.
    #[inline]
    fn owes_report(&self) -> bool {
        self.responder()
            .and_then(|responder| responder.intake.as_ref())
            .is_some_and(|intake| intake.is_report_due)
    }

    #[inline]
    pub(super) fn has_message(&self) -> bool {
        let of_requester = |requester: &super::Requester| {
            requester.ledger.has_message()
                || requester.intake.as_ref().is_some_and(|intake| intake.is_report_due)
        };
        self.discovery.as_ref().is_some_and(|discovery| {
            discovery.is_due
                || self.owes_report()
                || self.requester().is_some_and(of_requester)
                || self.outflow().is_some_and(Ledger::has_message)
        })
    }

    /// Sends one of them. The link must have room.
    #[inline]
    pub(super) fn send_message(
        &mut self,
        now: Instant,
        shared: &mut Resources,
        outlet: &mut impl Outlet,
    ) -> Step {
        if self.discovery.as_ref().is_some_and(|discovery| discovery.is_due) {
            return self.send_hello(shared, outlet);
        }
        let (cx, flow) = (&mut self.context(now, shared), self.flow);
        for stream in STREAMS {
            if let Some(intake) = self.intake(stream).filter(|intake| intake.is_report_due) {
                return intake.send_report(cx, (&flow, stream), outlet);
            }
            if let Some((path, message)) =
                self.ledger(stream).and_then(|ledger| ledger.poll_message(now, stream))
            {
                cx.shared.counters.tail_probes += u64::from(matches!(message, Message::Probe(..)));
                return flow.send_message(path, &message, outlet);
            }
        }
        Step::Idle
    }

    #[cold]
    fn send_hello(&mut self, shared: &mut Resources, outlet: &mut impl Outlet) -> Step {
        let (link, Some(discovery)) = (self.link(shared), &mut self.discovery) else {
            return Step::Idle;
        };
        let offer = shared.receivers.offer(&*self.spec.congestion, &link, discovery.sprays());
        let hello = discovery.hello(self.qpn.get(), Report::span(link.mtu), offer);
        self.flow.send_message(self.flow.path, &Message::Hello(hello), outlet)
    }

    /// Sends what the receiver half says to a stream's sender, if the link has room. It will say it again.
    pub(in crate::roce) fn send_control(
        &mut self,
        stream: Stream,
        control: Control,
        outlet: &mut impl Outlet,
    ) -> Step {
        if self.receiver.is_none() || !outlet.has_room(self.flow.peer.route) {
            return Step::Blocked;
        }
        match (control, self.intake(stream).is_some()) {
            (Control::Custom(bytes), true) => {
                self.flow.send_message(self.flow.path, &Message::ToSender(stream, bytes), outlet)
            }
            (Control::Custom(_), false) => Step::Idle,
            // A CNP's PSN has no standard use, so between our own ends it tells the streams apart.
            (Control::Notification, is_extended) => {
                let psn = u64::from(is_extended && stream == Stream::Responses);
                self.flow.send_bare(psn, Operation::CongestionNotification, outlet)
            }
        }
    }

    pub(super) fn replace_receiver(&mut self, shared: &mut Resources, receiver: Option<usize>) {
        if let Some(old) =
            std::mem::replace(&mut self.receiver, receiver).filter(|&old| Some(old) != receiver)
        {
            STREAMS
                .into_iter()
                .for_each(|stream| shared.receivers.get(old).on_close(flow_id(self.qpn, stream)));
        }
    }

    pub(in crate::roce) fn hurry(&mut self) {
        self.responder_mut().into_iter().for_each(|responder| responder.hurry());
    }

    /// Gives back all that it holds of the device's.
    pub(super) fn end_extension(&mut self, shared: &mut Resources) {
        if let Outbound::Reliable(requester) = &mut self.outbound {
            requester.intake.take().into_iter().for_each(|intake| intake.close(shared));
        }
        self.responder_mut().into_iter().for_each(|responder| responder.end_extension(shared));
        self.discovery.iter_mut().for_each(|discovery| discovery.is_due = false);
        self.replace_receiver(shared, None);
    }
}
