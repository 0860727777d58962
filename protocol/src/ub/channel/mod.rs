//! The transport layer: channels, each a two-way pipe that all jetties between two endpoints share.
//!
//! This file has one channel's life. `setup` starts it, and `table` has them all.

mod extension;
mod outbox;
mod oversight;
mod receiver;
mod sender;
mod setup;
mod table;

use std::time::Duration;

use super::initiator::Initiators;
use super::port::Step;
use super::shared::Context;
use super::target::Targets;
use super::{Eid, Incoming, Outlet, PeerId, Route, Status, Transmit};
use crate::Instant;
use crate::congestion::{Control, FlowId, Receivers};
use crate::memory::{Fault, Memory, Source};
use crate::multipath::PathId;
use crate::wire::roce::Psn;
use crate::wire::ub::{Header, Rtph, Tpn};
use receiver::Receiver;
use sender::Sender;
use setup::Handshake;

pub(super) use receiver::Early;
pub(super) use table::Channels;

/// How often a channel in use looks whether it has gone quiet.
const CHECKUP: Duration = Duration::from_secs(1);

/// The layer above.
#[derive(Debug, Default)]
pub(super) struct Transactions {
    pub(super) initiators: Initiators,
    pub(super) targets: Targets,
}

/// What all packets of a channel have in common.
#[derive(Debug)]
struct Ends {
    /// Its place in the table.
    index: u32,
    ours: Tpn,
    theirs: Tpn,
    /// The peer's.
    eid: Eid,
    route: Route,
    /// The path of every packet for which no policy chooses one.
    home: PathId,
    mtu: u32,
}

impl Ends {
    #[inline]
    fn rtph(&self, sequence: u64, msn: u32) -> Rtph {
        Rtph { source: self.ours, destination: self.theirs, psn: Psn::of(sequence), msn }
    }

    /// Sends a packet that takes no PSN.
    #[inline]
    fn send(&self, outlet: &mut impl Outlet, header: Header, payload: Source<'_>) -> Step {
        self.send_on(self.home, outlet, header, payload)
    }

    #[inline]
    fn send_on(
        &self,
        path: PathId,
        outlet: &mut impl Outlet,
        header: Header,
        payload: Source<'_>,
    ) -> Step {
        if !outlet.has_room(&self.route) {
            return Step::Blocked;
        }
        let packet =
            Transmit { route: &self.route, path, traffic_class: 0, tag: None, header, payload };
        match outlet.send(&packet) {
            Ok(()) | Err(Fault) => Step::Sent(0),
        }
    }
}

/// Why a channel ends.
#[derive(Clone, Copy, Debug)]
enum End {
    Idle,
    Failed(Status),
}

#[derive(Debug)]
struct Channel {
    ends: Ends,
    /// Until the peer is known to have the channel too.
    handshake: Option<Box<Handshake>>,
    /// One that a peer asked for has none until it is used.
    peer: Option<PeerId>,
    sender: Sender,
    receiver: Receiver,
    /// The congestion algorithm's receiver half: the peer's if it has the extension, and else our own.
    observer: Option<u8>,
    last_heard: Instant,
    next_checkup: Instant,
    /// The longer of both ends' times for all retries, and for keeping a silent channel.
    patience: Duration,
    hold: Duration,
    is_replying: bool,
    /// Whether we have asked for it just now, perhaps at the same time as the peer for another.
    is_new_and_ours: bool,
}

impl Channel {
    /// Whether the peer is sure to keep it for as long as a new request may need.
    #[inline]
    fn takes_work(&self, now: Instant, idle: Duration) -> bool {
        self.sender.outbox.claims > 0 || now < self.last_heard + idle
    }

    #[inline]
    fn wants_turn(&self) -> bool {
        match &self.handshake {
            Some(handshake) => handshake.is_due,
            None => self.sender.has_work(),
        }
    }

    #[inline]
    fn owes_reply(&self) -> bool {
        self.receiver.owes_ack()
            || self.sender.outbox.holds_taacks()
            || self.sender.ledger.has_message()
    }

    /// Takes a data packet or an acknowledgement.
    #[inline]
    fn handle_packet(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        memory: &mut impl Memory,
        incoming: &Incoming<'_>,
        outlet: &mut impl Outlet,
    ) -> Result<(), End> {
        let (Self { ends, sender, receiver, .. }, packet) = (&mut *self, incoming.packet);
        let is_plausible = match &packet.header {
            Header::Ack { rtph, ack, congestion } => {
                let report = extension::report_in(packet.payload.head(), *congestion);
                sender.handle_ack(
                    cx.now,
                    ends.index,
                    (rtph, ack),
                    report.filter(|_| sender.ledger.is_extended()),
                )
            }
            Header::Notification { .. } => {
                cx.shared.counters.ub_cnp_handled += 1;
                sender.ledger.on_control(cx.now, Control::Notification);
                false
            }
            _ => receiver.handle_data(cx, above, memory, (ends, sender), incoming, outlet),
        };
        sender.confirm(cx, &mut above.initiators, receiver.refusals);
        if is_plausible {
            self.last_heard = cx.now;
            self.next_checkup = self.next_checkup.min(cx.now + CHECKUP);
        }
        if self.sender.is_flooded() { Err(End::Failed(Status::BadResponse)) } else { Ok(()) }
    }

    #[inline]
    fn poll_transmit(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        outlet: &mut impl Outlet,
    ) -> Step {
        match self.handshake {
            Some(_) => self.send_handshake(cx.now, outlet),
            None => self.sender.poll_transmit(cx, above, &self.ends, outlet),
        }
    }

    /// Sends the TAACKs that can leave at once, any acknowledgement, and the extension's messages.
    /// Returns how many packets.
    #[inline]
    fn poll_replies(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        observers: &mut Receivers,
        outlet: &mut impl Outlet,
    ) -> usize {
        let mut sent = 0;
        self.sender.outbox.release_taacks();
        while self.sender.is_taack_next()
            && let Step::Sent(_) = self.poll_transmit(cx, above, outlet)
        {
            sent += 1;
        }
        if self.receiver.owes_ack() && outlet.has_room(&self.ends.route) {
            let half = self.observer.map(|half| observers.get(half.into()));
            let feedback =
                half.map(|half| half.feedback(FlowId(self.ends.index))).unwrap_or_default();
            self.receiver.send_ack(
                cx.now,
                &self.ends,
                (self.sender.outbox.refusals, feedback),
                outlet,
            );
            sent += 1;
        }
        sent + self.send_messages(cx, outlet)
    }

    #[inline]
    fn poll_timeout(&self) -> Option<Instant> {
        Instant::earliest(self.sender.poll_timeout(), Some(self.next_chore()))
    }

    /// The part of that which does not depend on what we have sent.
    #[inline]
    fn next_chore(&self) -> Instant {
        self.receiver.poll_timeout().map_or(self.next_checkup, |due| due.min(self.next_checkup))
    }

    fn handle_timeout(&mut self, cx: &mut Context<'_>, own_patience: Duration) -> Result<(), End> {
        self.receiver.handle_timeout(cx.now);
        let was_busy = self.handshake.as_ref().is_some_and(|handshake| handshake.was_busy);
        let silence = End::Failed(if was_busy { Status::NoChannel } else { Status::AckTimeout });
        let is_needed = self.sender.outbox.claims > 0;
        match (self.sender.handle_timeout(cx), &mut self.handshake) {
            (Ok(true), Some(handshake)) => handshake.is_due = true,
            (Ok(_), _) => {}
            // Only answers are unacknowledged. A peer that was merely stopped still counts on the channel.
            (Err(_), None) if !is_needed && !self.sender.is_contradicted => self.sender.rest(),
            (Err(_), _) => return Err(silence),
        }
        if self.next_checkup > cx.now {
            return Ok(());
        }
        (self.next_checkup, self.is_new_and_ours) = (cx.now + CHECKUP, false);
        let quiet = cx.now - self.last_heard;
        // What a stranger has asked for is kept for as long as our own retries would take.
        let hold = if self.is_half_open() { own_patience } else { self.hold };
        // If all that we sent has arrived, a live peer is resending its answers.
        if is_needed && !self.sender.is_retrying() && quiet > self.patience {
            return Err(silence);
        }
        if !is_needed && quiet >= hold {
            return Err(End::Idle);
        }
        if !is_needed && !self.sender.is_retrying() && quiet >= CHECKUP {
            self.sender.trim();
            self.receiver.trim();
            self.next_checkup = self.last_heard + hold;
        }
        Ok(())
    }
}
