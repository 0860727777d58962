//! Connection management between two managers.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::roce::cm::*;
use anyrdma_protocol::wire::roce::{Mtu, Qpn, Service};
use proptest::prelude::*;

const HOSTS: [IpAddr; 2] = [
    IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1)),
    IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 2)),
];
const PATH: Path =
    Path { service: Service::Rc, mtu: Mtu::MIN, traffic_class: 0, ack_timeout: 14, retries: 7 };
const CLIENT: usize = 0;
const SERVER: usize = 1;

struct Two {
    now: Instant,
    managers: [Manager; 2],
    listener: Id,
    /// How many copies of the next message arrive.
    copies: Box<dyn FnMut() -> usize>,
}

fn addresses() -> Addresses {
    Addresses {
        space: PortSpace::IB,
        client: SocketAddr::new(HOSTS[CLIENT], 1),
        server: SocketAddr::new(HOSTS[SERVER], 7471),
    }
}

fn offer(qpn: u32) -> Offer {
    Offer { qpn: Qpn::new(qpn), ..Offer::default() }
}

impl Two {
    fn new() -> Self {
        let mut managers = [1, 2].map(|slot| Manager::new(slot, Mtu::MAX, slot.into()));
        let listener =
            managers[SERVER].listen(PortSpace::IB, "0.0.0.0:7471".parse().unwrap()).unwrap();
        Self { now: Instant::ZERO, managers, listener, copies: Box::new(|| 1) }
    }

    fn connect(&mut self, addresses: Addresses, path: Option<Path>) -> Id {
        self.managers[CLIENT]
            .connect(self.now, HOSTS.into(), addresses, (path, offer(11)), b"hello")
            .unwrap()
    }

    /// Runs for at most `patience`, until `side` has an event.
    fn next(&mut self, side: usize, patience: Duration) -> Option<(Id, Event)> {
        let deadline = self.now + patience;
        loop {
            if let Some(event) = self.managers[side].poll_event() {
                return Some(event);
            }
            let mut has_sent = false;
            for (from, to) in [(CLIENT, SERVER), (SERVER, CLIENT)] {
                while let Some(datagram) = self.managers[from].poll_transmit(self.now) {
                    for _ in 0..(self.copies)() {
                        self.managers[to].handle_message(
                            self.now,
                            (HOSTS[to], HOSTS[from]),
                            Message::parse(&datagram.payload).unwrap(),
                        );
                    }
                    has_sent = true;
                }
            }
            if !has_sent {
                let next = self.managers.iter().filter_map(Manager::poll_timeout).min();
                self.now = self.now.max(next.filter(|next| *next <= deadline)?);
                self.managers.iter_mut().for_each(|manager| manager.handle_timeout(self.now));
            }
        }
    }

    #[track_caller]
    fn expect(&mut self, side: usize) -> Event {
        self.next(side, Duration::from_secs(100)).unwrap().1
    }

    #[track_caller]
    fn request(&mut self) -> Id {
        let Event::Request(request) = self.expect(SERVER) else { panic!("no request") };
        assert!(request.data.0.starts_with(b"hello\0") && request.addresses == addresses());
        request.id
    }

    fn establish(&mut self, thinking: Duration) -> [Id; 2] {
        let ids = [self.connect(addresses(), Some(PATH)), self.request()];
        assert_eq!(self.next(CLIENT, thinking), None);
        self.managers[SERVER].accept(self.now, ids[SERVER], offer(22), b"yes").unwrap();
        assert!(
            matches!(self.expect(CLIENT), Event::Reply(theirs, data) if theirs == offer(22) && data.0.starts_with(b"yes\0"))
        );
        assert_eq!(self.next(SERVER, thinking), None);
        self.managers[CLIENT].establish(self.now, ids[CLIENT]).unwrap();
        assert_eq!(self.expect(SERVER), Event::Established);
        ids
    }

    fn elapsed(&self) -> Duration {
        self.now - Instant::ZERO
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn each_end_sees_each_step_once_despite_loss_and_duplicates(seed: u64, thinking in 0..40_u64, closer in 0..2_usize) {
        let (mut two, mut random, mut lost) = (Two::new(), fastrand::Rng::with_seed(seed), 0);
        // Up to three losses in all, since a goodbye is asked for only five times.
        two.copies = Box::new(move || match random.u8(..4) {
            0 if lost < 3 => {
                lost += 1;
                0
            }
            copies => usize::from(copies.max(1)),
        });
        let ids = two.establish(Duration::from_secs(thinking));
        assert_eq!(two.next(CLIENT, Duration::from_secs(30)), None);
        two.managers[closer].disconnect(two.now, ids[closer]).unwrap();
        for event in [Event::Disconnected, Event::Quiet] {
            assert_eq!([two.expect(CLIENT), two.expect(SERVER)], [event.clone(), event]);
        }
        assert_eq!(two.next(SERVER, Duration::from_secs(1000)), None);
        assert!(two.managers.iter().all(|manager| manager.poll_timeout().is_none()));
    }

    #[test]
    fn no_message_causes_a_panic_or_a_timer_that_never_ends(seed: u64) {
        let (mut two, mut random) = (Two::new(), fastrand::Rng::with_seed(seed));
        let ids = two.establish(Duration::ZERO);
        two.connect(addresses(), Some(PATH));
        let sample = two.managers[CLIENT].poll_transmit(two.now + Duration::from_secs(1)).unwrap().payload;
        for _ in 0..50 {
            let (mut bytes, to) = (sample, random.usize(..2));
            bytes[17] = random.u8(0x10..0x1A);
            if random.bool() {
                bytes[24..32].copy_from_slice(&[ids[1 - to].0.to_be_bytes(), ids[to].0.to_be_bytes()].concat());
            }
            (0..random.usize(..6)).for_each(|_| bytes[random.usize(..256)] = random.u8(..));
            if let Ok(message) = Message::parse(&bytes) {
                two.managers[to].handle_message(two.now, (HOSTS[to], HOSTS[1 - to]), message);
            }
        }
        two.managers.iter_mut().for_each(|manager| manager.close_all(two.now));
        while two.next(CLIENT, Duration::from_secs(1000)).is_some() {}
        assert!(two.managers.iter().all(|manager| manager.poll_timeout().is_none()));
    }
}

#[test]
fn a_lookup_finds_a_ud_queue_pair_or_is_refused() {
    let mut two = Two::new();
    two.connect(addresses(), None);
    let id = two.request();
    two.managers[SERVER].accept(two.now, id, Offer { q_key: 7, ..offer(22) }, &[]).unwrap();
    assert!(
        matches!(two.expect(CLIENT), Event::Resolved(Offer { q_key: 7, qpn, .. }, _) if qpn.get() == 22)
    );
    two.connect(addresses(), None);
    let id = two.request();
    two.managers[SERVER].reject(two.now, id, &[9]).unwrap();
    assert!(
        matches!(two.expect(CLIENT), Event::Rejected(Reason::APPLICATION, data) if data.0[0] == 9)
    );
}

#[test]
fn every_wait_has_an_end() {
    let seconds = |two: &Two| two.elapsed().as_secs();
    let mut silent = Two::new();
    silent.copies = Box::new(|| 0);
    silent.connect(addresses(), Some(PATH));
    assert_eq!((silent.expect(CLIENT), seconds(&silent)), (Event::Unreachable(Cause::Silence), 8));

    let mut undecided = Two::new();
    undecided.connect(addresses(), Some(PATH));
    assert_eq!(
        (undecided.expect(CLIENT), seconds(&undecided)),
        (Event::Unreachable(Cause::Silence), 69)
    );

    let mut absent = Two::new();
    absent.managers[SERVER].close(absent.now, absent.listener);
    absent.connect(addresses(), Some(PATH));
    assert!(
        matches!(absent.expect(CLIENT), Event::Rejected(Reason::NO_LISTENER, _))
            && seconds(&absent) == 1
    );
}

#[test]
fn a_server_that_listens_a_moment_late_still_gets_its_client() {
    let mut two = Two::new();
    two.managers[SERVER].close(two.now, two.listener);
    two.connect(addresses(), Some(PATH));
    assert_eq!(two.next(CLIENT, Duration::from_millis(900)), None);
    two.managers[SERVER].listen(PortSpace::IB, addresses().server).unwrap();
    two.request();
}

#[test]
fn a_restarted_peer_is_noticed_but_a_strangers_error_is_not_believed() {
    let mut two = Two::new();
    let [client, _] = two.establish(Duration::ZERO);
    two.managers[CLIENT].handle_refusal(
        two.now,
        client,
        [203, 0, 113, 1].into(),
        Cause::PortClosed,
    );
    assert_eq!(two.next(CLIENT, Duration::from_secs(60)), None);
    two.managers[SERVER] = Manager::new(2, Mtu::MAX, 99);
    assert_eq!(two.next(CLIENT, Duration::from_secs(6)), Some((client, Event::Disconnected)));
}

#[test]
fn a_client_cannot_pose_as_another_or_reach_loopback_from_afar() {
    let local = "127.0.0.1:7471".parse().unwrap();
    for forged in
        [Addresses { client: local, ..addresses() }, Addresses { server: local, ..addresses() }]
    {
        let mut two = Two::new();
        two.connect(forged, Some(PATH));
        assert!(matches!(two.expect(CLIENT), Event::Rejected(Reason::NO_LISTENER, _)));
    }
}

#[test]
fn clients_that_give_up_still_count_against_the_backlog() {
    let mut two = Two::new();
    for _ in 0..MAX_BACKLOG + 10 {
        let id = two.connect(addresses(), Some(PATH));
        two.managers[CLIENT].close(two.now, id);
    }
    assert_eq!(two.next(CLIENT, Duration::from_secs(60)), None);
    let events = std::iter::from_fn(|| two.managers[SERVER].poll_event());
    assert_eq!(events.filter(|event| matches!(event.1, Event::Request(_))).count(), MAX_BACKLOG);
}

#[test]
fn a_request_still_counts_against_the_backlog_after_a_refused_call_to_accept_it() {
    let mut two = Two::new();
    for _ in 1..MAX_BACKLOG {
        two.connect(addresses(), Some(PATH));
        two.request();
    }
    two.connect(addresses(), Some(PATH));
    let (id, too_long) = (two.request(), [0; PrivateData::IN_REPLY + 1]);
    assert!(two.managers[SERVER].accept(two.now, id, offer(22), &too_long).is_err());
    two.connect(addresses(), Some(PATH));
    assert_eq!(two.next(SERVER, Duration::from_secs(1)), None);
}
