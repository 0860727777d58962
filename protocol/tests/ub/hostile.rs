//! A peer that has a channel, and sends whatever it likes on it.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyrdma_protocol::congestion::{Feedback, Registry};
use anyrdma_protocol::memory::Access;
use anyrdma_protocol::ub::*;
use anyrdma_protocol::wire::extension::{Message, Stream};
use anyrdma_protocol::wire::ip::Datagram;
use anyrdma_protocol::wire::roce::Psn;
use anyrdma_protocol::wire::ub::{Ack, Header, Packet, Rtph};

use crate::host::*;
use crate::network::*;
use crate::programs::cases;

/// Changes a few bits of a header on the wire, and seals the result anew.
fn mutate(random: &mut fastrand::Rng, seen: &Seen) -> Option<Vec<u8>> {
    let envelope = envelope(seen.from, 1 - seen.from);
    let payload = pattern(
        if seen.payload.is_empty() { 0 } else { [2, 8, 16, 1024, 1028][random.usize(..5)] },
        1,
    );
    let mut bytes = frame(&envelope, &seen.header, &payload);
    let headers = 42..bytes.len() - payload.len() - 4;
    (0..random.u8(..4)).for_each(|_| bytes[random.usize(headers.clone())] ^= 1 << random.u8(..8));
    let packet = Packet::parse(&Datagram::parse_ethernet(bytes[..].into()).unwrap()).ok()?;
    Some(frame(&envelope, &packet.header, &packet.payload.to_vec()))
}

#[test]
fn mutated_packets_cause_no_panic_hang_leak_or_stray_write() {
    for seed in 0..cases(400) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut net = Net::with(2, |settings| {
            if seed % 2 == 1 {
                let algorithm = ["swift", "eqds", "nscc", "ldcp", "caqm"][seed as usize / 2 % 5];
                settings.congestion = Registry::default().build(algorithm).unwrap();
                settings.tuning.extension = true;
            }
            settings.channels = random.u8(1..3);
            settings.retransmission =
                [Retransmission::Selective, Retransmission::GoBackN][random.usize(..2)];
        });
        let pairs = Mode::ALL.map(|mode| net.pair_with(B, mode, |spec| spec.rnr_retries = Some(2)));
        let guards = [A, B].map(|host| net[host].area_with(&[7; 64], Access::empty()));
        let (remote, mut areas) = (net[B].area(&[0; 80_000]), Vec::new());
        // Each packet that is caught is lost, and a mutant takes its place.
        let (caught, mut chance) = (Rc::new(RefCell::new(Vec::new())), random.fork());
        let catcher = caught.clone();
        net.hinder(None, move |seen| {
            chance.u8(..8) == 0 && (catcher.borrow_mut().push(seen.clone()), true).1
        });
        let mut posted = 0;
        for _ in 0..40 {
            let (pair, len) = (pairs[random.usize(..4)], [8, 8, 3000, 70_000][random.usize(..4)]);
            let local = net[A].area(&vec![1; len]);
            let verbs = [
                Verb::Send(pair.theirs, Some(1)),
                Verb::Write(remote.place, Then::Immediate(pair.theirs, 1)),
                Verb::Write(remote.place, Then::Notify(remote.place, 1)),
                Verb::Read(remote.place),
                Verb::Atomic(remote.place, Atomic::Add(1)),
            ];
            let order = [Order::None, Order::Relaxed, Order::Strong][random.usize(..3)];
            let job = Job { order, ..job(1, verbs[random.usize(..5)], local) };
            posted += usize::from(
                net.try_post(pair, job.with(Flags::from_bits_truncate(random.u8(..)))).is_ok(),
            );
            areas.extend([(A, local), (B, net[B].receive(pair.jfr, 3000))]);
            for _ in 0..5 {
                net.run_for(LATENCY);
                for seen in caught.take() {
                    mutate(&mut random, &seen)
                        .into_iter()
                        .for_each(|frame| net.inject(1 - seen.from, &frame));
                }
            }
        }
        net.heal();
        net.run_for(Duration::from_secs(700));
        assert_eq!(net[A].done().len(), posted, "seed {seed}");
        let Host { device, regions, .. } = &mut net[B];
        pairs.iter().for_each(|pair| device.destroy_jfr(regions, pair.jfr));
        assert!(
            areas.iter().all(|(host, area)| !net[*host].regions.is_pinned(area.local.key)),
            "seed {seed}"
        );
        for host in [A, B] {
            assert_eq!(
                (net[host].bytes(guards[host]), net[host].device.channels()),
                (&[7; 64][..], (0, 0)),
                "seed {seed}"
            );
        }
    }
}

/// The header of a Read that host A has just sent, and that never arrived.
fn stolen_read(net: &mut Net) -> (Rtph, Header) {
    let (pair, sink, source) =
        (net.pair(Mode::Roi), net[A].area(&[0; 1 << 16]), net[B].area(&[0; 1 << 16]));
    net.warm_up(pair);
    net.hinder(None, |_| true);
    net.post(pair, [read(1, sink, source)]);
    net.run_for(LATENCY);
    (*net.trace[0].header.rtph().unwrap(), net.trace[0].header)
}

fn renumbered((first, header): (Rtph, Header), nth: u32) -> Vec<u8> {
    let rtph = Rtph { psn: Psn::new(first.psn.get() + nth), msn: first.msn + nth, ..first };
    let header = Header::Reliable {
        rtph,
        is_last: true,
        wants_ack: false,
        transaction: header.transaction().copied(),
    };
    frame(&envelope(A, B), &header, &[])
}

#[test]
fn a_peer_that_asks_without_end_and_takes_no_answer_is_held_back() {
    let mut net = Net::new();
    let read = stolen_read(&mut net);
    (0..=4 * limits::TRANSACTIONS).for_each(|nth| net.inject(B, &renumbered(read, nth)));
    assert_eq!(net[B].device.counters().ub_dropped_invalid, 1);
    net.run_for(Duration::from_secs(40));
    assert_eq!(net[B].device.channels(), (0, 0));
}

#[test]
fn two_ends_that_a_forger_has_put_out_of_step_do_not_keep_each_other_awake() {
    let ways = [Retransmission::GoBackN, Retransmission::Selective];
    for (retransmission, algorithm) in
        ways.into_iter().flat_map(|way| ["swift", "caqm"].map(|it| (way, it)))
    {
        let mut net = Net::with(2, |settings| {
            settings.congestion =
                anyrdma_protocol::congestion::Registry::default().build(algorithm).unwrap();
            (settings.tuning.extension, settings.channels) = (true, 1);
            settings.retransmission = retransmission;
        });
        let (pair, source) = (net.pair(Mode::Roi), net[B].area(&[0; 8]));
        net.warm_up(pair);
        // The loads are answered, but more packets stay unacknowledged than a shrunken window holds.
        net.hinder(None, |seen| matches!(seen.header, Header::Ack { .. }));
        for _ in 0..3 {
            let status = net.access(pair.peer, Verb::Read(source.place), &mut [0; 8]);
            assert_eq!(status, Status::Success);
        }
        for from in [A, B] {
            let last = net
                .trace
                .iter()
                .rfind(|seen| seen.from == from && seen.header.transaction().is_some())
                .unwrap()
                .header;
            let last = *last.rtph().unwrap();
            let rtph = Rtph { psn: Psn::new(last.psn.get() + 1), ..last };
            let dummy =
                Header::Reliable { rtph, is_last: true, wants_ack: false, transaction: None };
            net.inject(1 - from, &frame(&envelope(from, 1 - from), &dummy, &[]));
        }
        net.heal();
        net.run_for(Duration::from_secs(700));
        assert_eq!([A, B].map(|host| net[host].device.channels()), [(0, 0); 2], "{algorithm}");
    }
}

#[test]
fn credit_renews_no_retries_toward_a_peer_that_lacks_what_a_forger_has_acknowledged() {
    let mut net = Net::with(2, |settings| {
        settings.congestion = Registry::default().build("eqds").unwrap();
        (settings.tuning.extension, settings.channels) = (true, 1);
    });
    let (pair, source, sink) =
        (net.pair(Mode::Roi), net[A].area(&[1; 16384]), net[B].area(&[0; 16384]));
    net.warm_up(pair);
    net.lose_once(|seen| seen.from == A && seen.request().is_some());
    net.post(pair, [write(1, source, sink)]);
    net.run_until(|net| net.first(|seen| seen.request().is_some()).is_some());
    let lost = *net.first(|seen| seen.request().is_some()).unwrap().header.rtph().unwrap();
    let rtph = Rtph { source: lost.destination, destination: lost.source, msn: 0, ..lost };
    let ack = Header::Ack { rtph, ack: Ack::Plain, congestion: None };
    net.inject(A, &frame(&envelope(B, A), &ack, &[]));
    let credit = Message::ToSender(Stream::Requests, Feedback::default());
    let credit = frame(&envelope(B, A), &Header::Extension { rtph }, credit.emit(&mut [0; _]));
    let end = net.now + Duration::from_secs(60);
    while net[A].device.has_outstanding_requests() {
        assert!(net.now < end, "it never gives up");
        net.run_for(millis(1));
        net.inject(A, &credit);
    }
    net[A].poll();
    assert_eq!(net[A].statuses(), [(1, Status::AckTimeout)]);
}

#[test]
fn a_sender_does_not_wait_for_ever_for_credit_from_a_peer_that_answers_all_else() {
    let mut net = Net::with(2, |settings| {
        settings.congestion = Registry::default().build("eqds:speculative=1").unwrap();
        (settings.tuning.extension, settings.channels) = (true, 1);
    });
    let (pair, source, sink) =
        (net.pair(Mode::Roi), net[A].area(&[1; 65536]), net[B].area(&[0; 65536]));
    net.hinder(None, |seen| matches!(Message::parse(&seen.payload), Ok(Message::ToSender(..))));
    net.post(pair, [write(1, source, sink)]);
    let end = net.now + Duration::from_secs(60);
    while net[A].device.has_outstanding_requests() {
        assert!(net.now < end, "it never ends");
        net.run_for(millis(10));
    }
    net[A].poll();
    assert_eq!(net[A].statuses(), [(1, Status::Success)], "each timeout lets a packet go");
}

#[test]
fn peers_that_never_fill_their_holes_leave_others_their_recovery() {
    let mut net = Net::with(2, |settings| settings.channels = 16);
    let (pair, sink, source) = (net.pair(Mode::Roi), net[A].area(&[0; 8]), net[B].area(&[0; 8]));
    net.warm_up(pair);
    net.hinder(None, |_| true);
    net.post(pair, [read(1, sink, source); 9]);
    net.run_for(LATENCY);
    for seen in std::mem::take(&mut net.trace) {
        let read = (*seen.header.rtph().unwrap(), seen.header);
        (1..limits::WINDOW).for_each(|nth| net.inject(B, &renumbered(read, nth)));
    }
    let (ours, theirs) = (net[A].area(&[1; 20_000]), net[B].area(&[0; 20_000]));
    net.lose_once(move |seen| seen.is_for(theirs));
    net.post(pair, [write(2, ours, theirs)]);
    net.run_for(10 * LATENCY);
    assert!(net[A].statuses().contains(&(2, Status::Success)));
}

#[test]
fn a_packet_from_another_address_or_beyond_the_window_is_dropped() {
    let mut net = Net::new();
    let read = stolen_read(&mut net);
    net.inject(B, &frame(&envelope(C, B), &read.1, &[]));
    net.inject(B, &renumbered(read, limits::WINDOW));
    net.inject(B, &renumbered(read, limits::WINDOW - 1));
    let Counters { ub_dropped_unknown, ub_dropped_invalid, ub_out_of_order, .. } =
        *net[B].device.counters();
    assert_eq!([ub_dropped_unknown, ub_dropped_invalid, ub_out_of_order], [1; 3]);
}
