//! Plain SENDs take a short way out and in, and must end as they do by the long one.

use anyrdma_protocol::memory::Key;
use anyrdma_protocol::roce::{Capacity, Flags, Status, Trigger, Verb};
use anyrdma_protocol::wire::roce::{Mtu, Operation, Position, Service};

use crate::host::{DOMAIN, Options, SEND, write};
use crate::network::{Faults, Network, Side, psn};

const MTU: u32 = Mtu::MIN.bytes();
const ALGORITHMS: [&str; 6] = ["none:window=3", "swift", "dcqcn", "eqds", "ldcp", "nscc"];

/// The path and the request for an ACK of each data packet that A has sent.
fn departures(net: &Network) -> Vec<(u8, bool)> {
    let sends = net.log.iter().filter(|sent| {
        sent.from == Side::A && matches!(sent.header.operation, Operation::Send { .. })
    });
    sends.map(|sent| (sent.path, sent.header.bth.ack_request)).collect()
}

fn send_one(options: &Options, len: u32) -> Network {
    let mut net = Network::with(options);
    net.run();
    let (local, remote) = (net.a.buffer(len), net.b.buffer(len));
    net.b.receive(1, remote.whole());
    net.a.try_post(2, SEND, local.whole(), Flags::SIGNALLED | Flags::SOLICITED).unwrap();
    net.run();
    let received = net.b.completions()[0];
    assert_eq!((received.len, received.solicited), (len, true));
    assert_eq!(net.a.outcomes(), [(2, Status::Success)]);
    assert!(net.a.bytes(local) == net.b.bytes(remote));
    let counters = net.a.device.counters();
    assert_eq!((counters.tx_bytes, counters.retransmits), (len.into(), 0));
    net
}

#[test]
fn a_short_tail_follows_on_the_same_path_and_a_longer_one_is_sprayed() {
    let shares_path = |len| {
        let sent = departures(&send_one(&Options::extended("none:window=256", "spray"), len));
        assert!(sent.len() == 2 && sent[1].1, "{sent:?}");
        sent[0].0 == sent[1].0
    };
    assert_eq!([1, MTU / 4, MTU / 4 + 1].map(|tail| shares_path(MTU + tail)), [true, true, false]);
}

#[test]
fn a_tail_waits_for_a_window_of_one() {
    let net = send_one(&Options::rc().with(|it| it.cc = "none:window=1".to_owned()), MTU + 8);
    let sides = Vec::from_iter(net.log.iter().map(|sent| sent.from));
    assert_eq!(sides, [Side::A, Side::B, Side::A, Side::B]);
}

#[test]
fn a_tail_that_finds_the_link_full_follows_later() {
    let mut net = Network::with(&Options::rc());
    // Their ACKs leave room for one packet.
    for _ in 0..7 {
        net.connect(&Options::rc(), &Options::rc());
        let (local, remote) = (net.b.buffer(1), net.a.buffer(1));
        net.b.post(0, write(remote.at(0)), local.whole());
    }
    net.run_until(|net| net.a.device.counters().rx_packets == 7);
    let (local, remote) = (net.a.buffer(MTU + 8), net.b.buffer(MTU + 8));
    net.b.receive(0, remote.whole());
    net.a.post(1, SEND, local.whole());
    net.step();
    assert_eq!(departures(&net).len(), 1);
    net.run();
    assert_eq!((departures(&net).len(), net.a.outcomes()), (2, vec![(1, Status::Success)]));
    assert!(net.a.bytes(local) == net.b.bytes(remote));
}

#[test]
fn one_whose_memory_is_gone_is_blamed_and_never_leaves() {
    let mut net = Network::with(&Options::rc());
    let local = net.a.buffer(64);
    net.a.post(1, SEND, local.whole());
    net.a.device.revoke(local.key);
    net.run();
    assert_eq!((net.log.len(), net.a.outcomes()), (0, vec![(1, Status::LocalProtection)]));
}

/// Plays lone messages, of which a few are odd. Returns all that can be seen of that, and how many
/// packets have come by the short way.
fn play(seed: u64, takes_plain_sends: bool) -> (String, u32) {
    let mut random = fastrand::Rng::with_seed(seed);
    let algorithm = ALGORITHMS.get(random.usize(..8));
    let at_a = algorithm.map_or_else(Options::rc, |cc| Options::extended(cc, "two-choice"));
    let mut net = Network::new(random.u8(..4) == 0);
    let srq = net.b.device.create_srq(DOMAIN, Capacity { depth: 64, segments: 2 }).unwrap();
    net.b.cq = net.b.device.create_cq(random.u32(20..200)).unwrap();
    let srq = random.bool().then_some(srq);
    net.connect(&at_a, &at_a.clone().with(|it| it.srq = srq));
    let chance = if random.bool() { 0.05 } else { 0.0 };
    let (loss, duplication, reordering, marking) = (chance, chance, chance, chance);
    net.faults = Faults { loss, duplication, reordering, marking, ..Faults::default() };
    net.takes_plain_sends = takes_plain_sends;

    let (local, mut buffers) = (net.a.buffer(3 * MTU), Vec::new());
    for id in 0..30 {
        let len = [random.u32(..=MTU), MTU, random.u32(MTU..=3 * MTU)][random.usize(..3)];
        let (buffer, oddity) = (net.b.buffer(3 * MTU), random.u8(..150));
        let segments = match oddity {
            0 => vec![buffer.part(0, len.saturating_sub(1))],
            1 => vec![buffer.part(1, 3 * MTU)],
            2..20 => vec![buffer.part(0, 9), buffer.part(9, 3 * MTU - 9)],
            _ => vec![buffer.whole()],
        };
        let verb = match oddity {
            20 => Verb::SendInvalidate(Key(1)),
            21..30 => Verb::Send { immediate: Some(7) },
            _ => SEND,
        };
        let flags = Flags::SIGNALLED | Flags::from_bits_truncate(random.u8(..));
        net.a.try_post(id, verb, local.part(0, len), flags).unwrap();
        if (30..40).contains(&oddity) {
            (0..6).for_each(|_| _ = net.step());
        }
        match srq {
            Some(srq) => net.b.device.post_shared_receive(srq, id, &segments),
            None => net.b.device.post_receive(net.b.qpn, id, &segments),
        }
        .unwrap();
        match (oddity, srq) {
            (40, _) => net.b.device.revoke(buffer.key),
            (41, _) => {
                let position = Position::new(random.bool(), random.bool());
                let send = Operation::Send { position, immediate: None, invalidate: None };
                let next = net.b.status().receive_psn.unwrap_or(psn(0));
                net.forge(Side::A, Service::Rc, next, send, random.usize(..=MTU as usize + 4));
            }
            (42..60, _) => net.b.device.arm_cq(net.b.cq, Trigger::Solicited).unwrap(),
            (60..80, Some(srq)) => net.b.device.set_low_water(srq, 1).unwrap(),
            _ => {}
        }
        buffers.push(buffer);
        net.run();
    }
    let memory = Vec::from_iter(buffers.iter().map(|&it| net.b.bytes(it).to_vec()));
    let completions = Vec::from_iter(net.b.device.peek_cq(net.b.cq).copied());
    let at_b = (completions, net.b.events(), net.b.status(), *net.b.device.counters());
    let work = net.b.device.has_outstanding_work();
    (
        format!("{:#?}", (at_b, work, net.a.outcomes(), &net.log, format!("{memory:?}"))),
        net.taken_as_plain,
    )
}

#[test]
fn taking_them_the_short_way_changes_no_packet_completion_event_count_or_byte() {
    let mut taken = 0;
    for seed in 0..200 {
        let ((long, _), (short, count)) = (play(seed, false), play(seed, true));
        let difference = long.lines().zip(short.lines()).find(|(long, short)| long != short);
        assert_eq!(difference, None, "seed {seed}");
        taken += count;
    }
    assert!(taken > 4000, "only {taken} packets went the short way");
}
