//! Setting channels up, on first use: a request, its acceptance, and the first data packet.
//!
//! No message releases a channel. Each end stops using a silent one well before the other forgets it.

use std::net::IpAddr;
use std::time::Duration;

use super::receiver::{OnGap, Receiver};
use super::sender::Sender;
use super::{CHECKUP, Channel, Channels, End, Ends, Transactions};
use crate::Instant;
use crate::congestion::{LinkInfo, Needs, Receivers};
use crate::delivery::Witness;
use crate::multipath::PathId;
use crate::ub::port::Step;
use crate::ub::shared::Context;
use crate::ub::{
    Eid, Incoming, Outlet, PeerId, Retransmission, Route, Settings, Status, Transmit, limits,
};
use crate::wire::roce::{Mtu, Psn};
use crate::wire::ub::setup::{Kind, Message, Terms};
use crate::wire::ub::{Rtph, Tpn};

/// How many refusals and repeated acceptances leave in how long. One for a forged address waits
/// seconds for ARP, in a socket that established channels use too.
const NOTICE_RATE: (u32, Duration) = (256, Duration::from_secs(2));
/// The longest that a peer can make us wait for it, or keep its silent channel.
const MAX_HOLD: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(super) struct Handshake {
    from: Eid,
    /// Our request, or our acceptance.
    message: Message,
    terms: Terms,
    pub(super) is_due: bool,
    pub(super) was_busy: bool,
    sent_at: Instant,
}

/// Tells a request from a repetition of it.
pub(super) type RequestName = (IpAddr, Tpn, Psn);

/// A message about a channel that we do not have.
#[derive(Debug)]
pub(super) struct Notice {
    route: Route,
    to: Eid,
    message: Message,
}

impl Channel {
    /// Whether the peer has asked for it, and not used it yet.
    #[inline]
    pub(super) fn is_half_open(&self) -> bool {
        self.peer.is_none()
    }

    pub(super) fn request_name(&self) -> Option<RequestName> {
        let handshake = self.handshake.as_ref().filter(|_| self.is_half_open())?;
        Some((self.ends.route.envelope.addresses().1, self.ends.theirs, handshake.message.echo))
    }

    pub(super) fn send_handshake(&mut self, now: Instant, outlet: &mut impl Outlet) -> Step {
        let is_request = !self.is_half_open();
        let Some(handshake) = self.handshake.as_mut().filter(|handshake| handshake.is_due) else {
            return Step::Idle;
        };
        let (header, bytes) =
            (Message::header(handshake.from, self.ends.eid), handshake.message.to_bytes());
        let step = self.ends.send(outlet, header, bytes[..].into());
        (handshake.is_due, handshake.sent_at) = (step == Step::Blocked, now);
        if is_request {
            self.sender.timer.start(now);
        }
        step
    }

    /// Takes the peer's terms. Work that waits for the channel stays. `None` if one end cannot serve
    /// the other's congestion algorithm.
    fn agree(
        &mut self,
        (settings, observers): (&Settings, &mut Receivers),
        theirs: Tpn,
        terms: &Terms,
    ) -> Option<()> {
        let (Ends { route, home, .. }, needs) = (&self.ends, settings.congestion.needs());
        let mtu = terms.mtu.min(settings.mtu).bytes();
        let link = link_info(settings, route, mtu, terms.window);
        let offer = terms.offer.filter(|_| settings.tuning.extension);
        let carries_tags = terms.tag_type == route.link.tag_type && terms.tag_type != 0;
        if (needs.contains(Needs::FEEDBACK) && offer.is_none())
            || ((needs.contains(Needs::TAG) || terms.tags) && !carries_tags)
        {
            return None;
        }
        let observer = match &offer {
            Some(offer) => observers
                .join_for(offer, (&*settings.congestion, &settings.tuning.algorithms), &link)
                .ok()?,
            None => observers.join(&*settings.congestion, &link),
        };
        self.observer = observer.map(u8::try_from).transpose().ok()?;
        self.receiver.witness = offer.map(|_| Witness::default());
        let outbox = std::mem::take(&mut self.sender.outbox);
        self.sender = Sender::new(settings, terms.psn, link, *home, offer.is_some());
        (self.sender.outbox, self.ends.theirs, self.ends.mtu) = (outbox, theirs, mtu);
        self.receiver.on_gap = match (terms.is_selective, terms.reorders) {
            (true, true) if offer.is_some() => OnGap::ReportLater,
            (true, _) => OnGap::Report,
            (false, true) => OnGap::Wait,
            (false, false) => OnGap::Refuse,
        };
        self.patience = self.patience.max(terms.patience.min(MAX_HOLD));
        self.hold = self.hold.max(terms.hold.min(MAX_HOLD));
        Some(())
    }
}

fn link_info(settings: &Settings, route: &Route, mtu: u32, their_window: u16) -> LinkInfo {
    let window = limits::WINDOW.min(route.link.max_window.min(their_window).into());
    settings.tuning.link(mtu, window, route.link.spread)
}

impl Channels {
    /// A channel whose handshake is a request.
    fn create(&mut self, now: Instant, eid: Eid, route: Route, member: u8) -> Option<u32> {
        if self.table.len() >= limits::CHANNELS as usize {
            return None;
        }
        // At least half of all numbers are free.
        let ours = std::iter::repeat_with(|| {
            Tpn(u32::from(self.eid.slot()) << 16 | self.random.draw() >> 16)
        })
        .find(|&tpn| !self.by_tpn.contains(tpn))?;
        let (settings, index) = (&self.settings, self.table.vacant_key());
        let (patience, psn) = (settings.patience(), Psn::new(self.random.draw()));
        let (mtu, sprays) = (settings.mtu.bytes(), settings.paths.reorders());
        let link = link_info(settings, &route, mtu, u16::MAX);
        let terms = Terms {
            psn,
            mtu: settings.mtu,
            window: link.max_window as u16,
            member,
            is_selective: settings.retransmission == Retransmission::Selective,
            reorders: sprays,
            offer: settings
                .tuning
                .extension
                .then(|| self.observers.offer(&*settings.congestion, &link, sprays)),
            tag_type: route.link.tag_type,
            tags: settings.congestion.needs().contains(Needs::TAG),
            patience,
            hold: settings.idle.saturating_add(patience).saturating_add(CHECKUP),
        };
        let message =
            Message { kind: Kind::Request(terms), source: ours, destination: Tpn(0), echo: psn };
        let home = PathId(self.eid.0[0].wrapping_add(eid.0[1]).wrapping_add(member));
        self.table.insert(Box::new(Channel {
            ends: Ends { index: index as u32, ours, theirs: Tpn(0), eid, route, home, mtu },
            handshake: Some(Box::new(Handshake {
                from: self.eid,
                message,
                terms,
                is_due: true,
                was_busy: false,
                sent_at: now,
            })),
            peer: None,
            sender: Sender::new(settings, psn, link, home, false),
            receiver: Receiver::new(psn),
            observer: None,
            last_heard: now,
            next_checkup: now + CHECKUP,
            patience,
            hold: terms.hold,
            is_replying: false,
            is_new_and_ours: false,
        }));
        self.by_tpn.insert(ours, index as u32);
        self.admit(index);
        Some(index as u32)
    }

    /// The next channel of a peer's group, which is set up if need be. `None` at the limit.
    #[inline(always)]
    pub(in crate::ub) fn pick(&mut self, cx: &mut Context<'_>, id: PeerId) -> Option<u32> {
        let peer = cx.shared.peers.get(id).ok()?;
        let member = peer.next_member;
        peer.next_member =
            if usize::from(member) + 1 == peer.members.len() { 0 } else { member + 1 };
        let place = &mut peer.members[usize::from(member)];
        if self.takes_work(cx.now, *place) {
            return *place;
        }
        std::hint::cold_path();
        let index = self.create(cx.now, peer.eid, peer.route.clone(), member)?;
        *place = Some(index);
        self.table[index as usize].peer = cx.shared.peers.hold(id).ok().map(|()| id);
        self.settle(index as usize);
        Some(index)
    }

    #[inline(always)]
    pub(in crate::ub) fn takes_work(&self, now: Instant, index: Option<u32>) -> bool {
        matches!(index, Some(index) if self.table[index as usize].takes_work(now, self.settings.idle))
    }

    /// Takes a message of the set-up between two entities.
    pub(in crate::ub) fn handle_message(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        incoming: &Incoming<'_>,
        (from, to): (Eid, Eid),
        message: &Message,
    ) {
        if let Kind::Request(terms) = &message.kind {
            let refusal = match to == self.eid {
                true => self.accept(cx, above, incoming, (from, message), terms).err(),
                false => Some(Kind::Restarted),
            };
            cx.shared.counters.ub_setups_refused += u64::from(refusal == Some(Kind::Busy));
            if let Some(kind) = refusal {
                let answer =
                    Message { kind, source: Tpn(0), destination: message.source, echo: terms.psn };
                self.notify(cx.now, incoming, from, answer);
            }
            return;
        }
        let Some(index) = self.find(&incoming.source, message.destination) else {
            return cx.shared.counters.ub_dropped_unknown += 1;
        };
        let channel = &mut self.table[index];
        let is_request = !channel.is_half_open();
        let asked =
            channel.handshake.as_mut().filter(|ours| is_request && ours.terms.psn == message.echo);
        match (message.kind, asked) {
            // We were stopped for so long that the peer may have forgotten. The timer asks again.
            (Kind::Accept(terms), Some(ours)) if cx.now - ours.sent_at > terms.patience / 2 => {}
            (Kind::Accept(terms), Some(_)) => {
                (channel.is_new_and_ours, channel.next_checkup) = (true, cx.now + CHECKUP);
                if channel
                    .agree((&self.settings, &mut self.observers), message.source, &terms)
                    .is_none()
                {
                    return self.close(cx, above, index, End::Failed(Status::AlgorithmMismatch));
                }
                channel.sender.outbox.say_anything();
                self.establish(cx, index);
                self.settle(index);
            }
            (Kind::Busy, Some(handshake)) => handshake.was_busy = true,
            (Kind::Restarted, Some(_)) => {
                self.close(cx, above, index, End::Failed(Status::PeerRestarted))
            }
            (Kind::Mismatch, Some(_)) => {
                self.close(cx, above, index, End::Failed(Status::AlgorithmMismatch))
            }
            (Kind::Reset, None)
                if channel.ends.theirs == message.source
                    && channel.sender.has_sent(message.echo) =>
            {
                self.close(cx, above, index, End::Failed(Status::ChannelReset));
            }
            _ => {}
        }
    }

    /// Or says why not. Nothing that is established is touched, whatever the request claims.
    fn accept(
        &mut self,
        cx: &mut Context<'_>,
        above: &mut Transactions,
        incoming: &Incoming<'_>,
        (from, request): (Eid, &Message),
        terms: &Terms,
    ) -> Result<(), Kind> {
        let (now, name) = (cx.now, (incoming.source, request.source, terms.psn));
        let (index, is_new) = match self.half_open.get(&name) {
            Some(&index) => (index, false),
            None if self.half_open.len() >= limits::HALF_OPEN as usize => return Err(Kind::Busy),
            None => {
                let created = incoming
                    .route_back()
                    .and_then(|route| self.create(now, from, route, terms.member));
                (created.ok_or(Kind::Busy)?, true)
            }
        };
        let is_due = is_new || self.may_answer_stranger(now);
        let channel = &mut self.table[index as usize];
        if is_new {
            if channel.agree((&self.settings, &mut self.observers), request.source, terms).is_none()
            {
                self.close(cx, above, index as usize, End::Idle);
                return Err(Kind::Mismatch);
            }
            self.half_open.insert(name, index);
        }
        channel.last_heard = now;
        if let Some(handshake) = &mut channel.handshake {
            let (kind, source) = (Kind::Accept(handshake.terms), channel.ends.ours);
            handshake.message =
                Message { kind, source, destination: request.source, echo: terms.psn };
            handshake.is_due |= is_due;
        }
        self.settle(index as usize);
        Ok(())
    }

    /// The first data packet has come for a half-open channel. `None` at the limit of peers.
    pub(super) fn confirm(&mut self, cx: &mut Context<'_>, index: usize) -> Option<()> {
        let channel = &self.table[index];
        let Ends { eid, ref route, mtu, .. } = channel.ends;
        let member = channel.handshake.as_ref()?.terms.member;
        let id = cx.shared.peers.join(eid, route, Mtu::new(mtu)?, self.settings.channels).ok()?;
        self.half_open.remove(&channel.request_name()?);
        self.table[index].peer = Some(id);
        // The peer has given up any older one, unless both ends have started at once. Then both go
        // on with the channel of the lower EID.
        let is_rival = |other: &Channel| other.is_new_and_ours || other.handshake.is_some();
        if let Some(place) = cx.shared.peers.get(id).ok()?.members.get_mut(usize::from(member))
            && (eid < self.eid || !place.is_some_and(|other| is_rival(&self.table[other as usize])))
        {
            *place = Some(index as u32);
        }
        self.establish(cx, index);
        Some(())
    }

    fn establish(&mut self, cx: &mut Context<'_>, index: usize) {
        let channel = &mut self.table[index];
        (channel.handshake, channel.last_heard) = (None, cx.now);

        cx.shared.counters.ub_channels_opened += 1;
    }

    /// Tells the sender of a data packet that its channel does not exist.
    pub(super) fn reset(&mut self, now: Instant, incoming: &Incoming<'_>, rtph: &Rtph) {
        // Only the slot of its EID is known, which is all that the message needs to arrive.
        let mut to = Eid::default();
        to.0[15] = (rtph.source.0 >> 16) as u8;
        let message = Message {
            kind: Kind::Reset,
            source: rtph.destination,
            destination: rtph.source,
            echo: rtph.psn,
        };
        if self.notices.back().is_none_or(|last| {
            (last.message.kind, last.message.destination) != (Kind::Reset, rtph.source)
        }) {
            self.notify(now, incoming, to, message);
        }
    }

    fn may_answer_stranger(&mut self, now: Instant) -> bool {
        let (period_end, count) = &mut self.notice_budget;
        if now >= *period_end {
            (*period_end, *count) = (now + NOTICE_RATE.1, 0);
        }
        *count = count.saturating_add(1);
        *count <= NOTICE_RATE.0
    }

    fn notify(&mut self, now: Instant, incoming: &Incoming<'_>, to: Eid, message: Message) {
        if self.may_answer_stranger(now)
            && self.notices.len() < NOTICE_RATE.0 as usize
            && let Some(route) = incoming.route_back()
        {
            self.notices.push_back(Notice { route, to, message });
        }
    }

    /// Those that the link has no room for are lost, and their causes will repeat.
    pub(super) fn send_notices(&mut self, outlet: &mut impl Outlet) -> usize {
        let mut sent = 0;
        for Notice { route, to, message } in std::mem::take(&mut self.notices) {
            let (header, bytes) = (Message::header(self.eid, to), message.to_bytes());
            let packet = Transmit {
                route: &route,
                path: PathId(message.echo.get() as u8),
                traffic_class: 0,
                tag: None,
                header,
                payload: bytes[..].into(),
            };
            sent += usize::from(outlet.has_room(&route) && outlet.send(&packet).is_ok());
        }
        sent
    }
}
