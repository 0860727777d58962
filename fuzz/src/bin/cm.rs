//! Two connection managers, applications that call them in any order, and a forger between them.
//!
//! No connection is established or ended twice, a closed one has no events, and once all are closed
//! the managers fall silent.

#![no_main]

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyrdma_fuzz::Input;
use anyrdma_protocol::Instant;
use anyrdma_protocol::roce::cm::*;
use anyrdma_protocol::wire::cm::{Body, Subject};
use anyrdma_protocol::wire::roce::{Mtu, Qpn, Service};

const HOSTS: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2))];
const SPACES: [PortSpace; 3] = [PortSpace::IB, PortSpace::TCP, PortSpace::UDP];

/// How far an ID has come. Its events only lead on.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Stage {
    New,
    Replied,
    Established,
    Ended,
    Quiet,
    Closed,
}

struct Game<'a> {
    input: Input<'a>,
    now: Instant,
    managers: [Manager; 2],
    stages: [BTreeMap<Id, Stage>; 2],
    /// With their senders.
    in_flight: VecDeque<(usize, Datagram)>,
    delivered: Vec<(usize, Datagram)>,
}

impl Game<'_> {
    fn collect(&mut self) {
        for (side, (manager, stages)) in self.managers.iter_mut().zip(&mut self.stages).enumerate()
        {
            while let Some((id, event)) = manager.poll_event() {
                let stage = match &event {
                    Event::Request(request) => {
                        assert_eq!(stages.insert(request.id, Stage::New), None);
                        assert_eq!(stages[&id], Stage::New);
                        continue;
                    }
                    Event::Reply(..) => Stage::Replied,
                    Event::Established => Stage::Established,
                    Event::Quiet => Stage::Quiet,
                    _ => Stage::Ended,
                };
                let before = stages.insert(id, stage).expect("an event for an unknown ID");
                assert!(before < stage, "{event:?} after {before:?}");
            }
            while let Some(datagram) = manager.poll_transmit(self.now) {
                self.in_flight.push_back((side, datagram));
            }
        }
    }

    fn deliver(&mut self, from: usize, payload: &[u8]) {
        if let Ok(message) = Message::parse(payload) {
            self.managers[1 - from].handle_message(
                self.now,
                (HOSTS[1 - from], HOSTS[from]),
                message,
            );
        }
    }

    fn deliver_nth(&mut self, nth: usize) -> Option<()> {
        let (from, datagram) = self.in_flight.remove(nth)?;
        self.deliver(from, &datagram.payload);
        self.delivered.push((from, datagram));
        Some(())
    }

    fn wait(&mut self) -> Option<()> {
        self.now = self.now.max(self.managers.iter().filter_map(Manager::poll_timeout).min()?);
        self.managers.iter_mut().for_each(|manager| manager.handle_timeout(self.now));
        Some(())
    }

    /// Sends an earlier message again: as it was, damaged, reflected or with another body.
    fn forge(&mut self) -> Option<()> {
        let input = &mut self.input;
        let (mut from, datagram) = self.delivered.iter().rev().nth(input.below(8))?.clone();
        let mut message = Message::parse(&datagram.payload).expect("we send what we cannot read");
        if input.any() {
            (from, message.from, message.to) = (1 - from, message.to, message.from);
        }
        let subject = input.pick(&[Subject::Request, Subject::Reply, Subject::Other]);
        let (offer, data) = (Offer::default(), PrivateData::default());
        message.body = match input.below(12) {
            0 => Body::Wait { subject, timeout: input.below(32) as u8 },
            1 => Body::Reject { subject, reason: Reason(input.below(32) as u16), data },
            2 => Body::Reply { offer, data },
            3 => Body::Ready,
            4 => Body::Disconnect(offer.qpn),
            5 => Body::Disconnected,
            6 => Body::LookupReply { status: input.below(4) as u8, service_id: 0, offer, data },
            _ => message.body,
        };
        let mut bytes = message.emit(1);
        input.damage(&mut bytes);
        self.deliver(from, &bytes);
        Some(())
    }

    fn open(&mut self, side: usize) {
        let (input, manager, peer) = (&mut self.input, &mut self.managers[side], HOSTS[1 - side]);
        let (space, port) = (input.pick(&SPACES), input.pick(&[7471, 7471, 1]));
        let id = if input.below(4) == 3 {
            let ip = input.pick(&[HOSTS[side], [0; 4].into(), [0; 16].into()]);
            manager.listen(space, SocketAddr::new(ip, port))
        } else {
            let (client, server) = (SocketAddr::new(HOSTS[side], 1), SocketAddr::new(peer, port));
            let mtu = input.pick(&[Mtu::MIN, Mtu::MIN, Mtu::MAX]);
            let path =
                Path { service: Service::Rc, mtu, traffic_class: 0, ack_timeout: 14, retries: 7 };
            let terms = (input.pick(&[Some(path), Some(path), None]), Offer::default());
            let addresses = Addresses { space, client, server };
            manager.connect(self.now, (HOSTS[side], peer), addresses, terms, b"hello")
        };
        self.stages[side].insert(id.unwrap(), Stage::New);
    }

    fn call(&mut self, side: usize) -> Option<()> {
        let (input, now, manager) = (&mut self.input, self.now, &mut self.managers[side]);
        let nth = input.below(self.stages[side].len());
        let (&id, stage) = self.stages[side].iter_mut().nth(nth)?;
        let data = &[1; 200][..input.pick(&[0, 0, 0, 137, 200])];
        let offer = Offer { qpn: Qpn::new(22), ..Offer::default() };
        match input.below(9) {
            0 | 1 => manager.accept(now, id, offer, data).ok()?,
            2 | 3 => manager.establish(now, id).ok()?,
            4 => manager.reject(now, id, data).ok()?,
            5 => manager.handle_data(now, id).ok()?,
            6 => manager.disconnect(now, id).ok()?,
            7 => {
                let cause = input.pick(&[Cause::PortClosed, Cause::NoRoute]);
                manager.handle_refusal(now, id, HOSTS[1 - side], cause);
            }
            _ => {
                *stage = Stage::Closed;
                manager.close(now, id);
            }
        }
        Some(())
    }

    fn act(&mut self) {
        let choice = self.input.below(24);
        match choice / 2 {
            0..3 => _ = self.deliver_nth(0),
            3 => _ = self.deliver_nth(1 + choice % 2),
            4 => _ = self.in_flight.pop_front(),
            5 => (0..=self.input.pick(&[0, 0, 3, 20])).for_each(|_| _ = self.wait()),
            6 => self.open(choice % 2),
            7 | 8 => _ = self.forge(),
            _ => _ = self.call(choice % 2),
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut managers = [1, 2].map(|slot| Manager::new(slot, Mtu::new(1024).unwrap(), slot.into()));
    let stages = managers.each_mut().map(|manager| {
        let listener = manager.listen(PortSpace::IB, ([0; 4], 7471).into()).unwrap();
        BTreeMap::from([(listener, Stage::New)])
    });
    let (input, in_flight, delivered) = (Input::new(bytes), VecDeque::new(), Vec::new());
    let mut game = Game { input, now: Instant::ZERO, managers, stages, in_flight, delivered };
    while !game.input.is_empty() {
        game.act();
        game.collect();
    }
    game.managers.iter_mut().for_each(|manager| manager.close_all(game.now));
    game.stages.iter_mut().flatten().for_each(|(_, stage)| *stage = Stage::Closed);
    let falls_silent = (0..100_000).any(|_| {
        game.collect();
        game.deliver_nth(0).or_else(|| game.wait()).is_none()
    });
    assert!(falls_silent, "still at it: {:?}", game.delivered.last());
});
