//! What each operation does, and what it puts on the wire.

use anyrdma_protocol::ub::*;
use anyrdma_protocol::wire::ub::{Header, Initiator, Opcode, Verdict};

use crate::host::*;
use crate::network::*;

#[test]
fn every_edge_length_arrives_whole() {
    for mode in RELIABLE {
        let mut net = Net::with(2, |settings| settings.channels = 2);
        let pair = net.pair(mode);
        for len in [0, 1, 1023, 1024, 1025, 65_535, 65_536, 65_537, 1 << 20] {
            let bytes = pattern(len, len as u64);
            let (source, sink, target) =
                (net[A].area(&bytes), net[A].area(&vec![0; len]), net[B].area(&vec![0; len]));
            let buffer = net[B].receive(pair.jfr, len);
            net.post(
                pair,
                [
                    write(1, source, target).relaxed(),
                    read(2, sink, target).strong(),
                    send(3, source, pair.theirs),
                ],
            );
            net.finish();
            assert!(net[A].bytes(sink) == bytes && net[B].bytes(buffer) == bytes, "{mode} {len}");
        }
        assert!(
            net[A].done().iter().chain(&net[B].done()).all(|done| done.status == Status::Success)
        );
    }
}

#[test]
fn tassns_wrap_and_a_request_may_span_more_than_are_allowed_at_once() {
    for mode in RELIABLE {
        let mut net = Net::new();
        (net.is_traced, net[A].ram.is_quiet, net[B].ram.is_quiet) = (false, true, true);
        let (pair, sink, counter) = (net.pair(mode), net[A].area(&[0; 8]), net[B].area(&[0; 8]));
        for _ in 0..33 {
            net.post(
                pair,
                [job(0, Verb::Atomic(counter.place, Atomic::Add(1)), sink).relaxed(); 2000],
            );
            net.finish();
        }
        assert_eq!(net[B].bytes(counter), 66_000_u64.to_ne_bytes());
        let bytes = pattern(1 << 20, 1).repeat(66);
        let (source, target) = (net[A].area(&bytes), net[B].area(&vec![0; bytes.len()]));
        net.post(pair, [write(1, source, target).strong()]);
        net.finish();
        assert!(net[B].bytes(target) == bytes, "{mode}");
    }
}

#[test]
fn atomics_of_every_width_touch_only_their_own_bytes() {
    const OLD: u64 = 0xF0F0_F0F0_F0F0_F0F0;
    let mut net = Net::new();
    let pair = net.pair(Mode::Roi);
    for width in [1, 2, 4, 8] {
        for (atomic, new) in [
            (Atomic::CompareSwap { expected: OLD, new: 5 }, 5),
            (Atomic::CompareSwap { expected: 1, new: 5 }, OLD),
            (Atomic::Swap(0x0102), 0x0102),
            (Atomic::Add(0x11), OLD + 0x11),
            (Atomic::Sub(0xF1), OLD - 0xF1),
            (Atomic::And(0x3C3C), 0x3030),
            (Atomic::Or(0x0301), OLD | 0x0301),
            (Atomic::Xor(0xFF), OLD ^ 0xFF),
        ] {
            let (target, mut old) = (net[B].area(&[0xF0; 24]), vec![0; width]);
            assert_eq!(
                net.access(pair.peer, Verb::Atomic(target.at(8), atomic), &mut old),
                Status::Success
            );
            let expected =
                [&[0xF0; 8], &u64::to_le_bytes(new)[..width], &vec![0xF0; 16 - width]].concat();
            assert_eq!(
                (old, net[B].bytes(target)),
                (vec![0xF0; width], &expected[..]),
                "{atomic:?}"
            );
        }
    }
}

#[test]
fn a_load_takes_two_packets_and_no_queue() {
    let mut net = Net::new();
    let (pair, target) = (net.pair(Mode::Roi), net[B].area(&[0; 1024]));
    net.warm_up(pair);
    let (mut bytes, mut loaded) = (pattern(1024, 1), vec![0; 1024]);
    assert_eq!(
        net.access(pair.peer, Verb::Write(target.place, Then::Nothing), &mut bytes),
        Status::Success
    );
    assert_eq!(net.access(pair.peer, Verb::Read(target.place), &mut loaded), Status::Success);
    let opcodes: Vec<_> =
        net.trace.iter().map(|seen| seen.header.transaction().map(|it| it.opcode())).collect();
    assert_eq!(
        opcodes,
        [Opcode::WRITE, Opcode::TAACK, Opcode::READ, Opcode::READ_RESPONSE].map(Some)
    );
    assert!(loaded == bytes && net[A].done().is_empty());
}

#[test]
fn a_small_write_costs_four_packets_and_under_rol_two() {
    for (mode, packets) in [(Mode::Roi, 4), (Mode::Rot, 4), (Mode::Rol, 2)] {
        let mut net = Net::new();
        let (pair, source, target) = (net.pair(mode), net[A].area(&[1; 8]), net[B].area(&[0; 8]));
        net.warm_up(pair);
        net.post(pair, [write(1, source, target)]);
        net.run_for(3 * LATENCY);
        assert_eq!(net[A].ids(), [1]);
        net.run_for(millis(100));
        assert_eq!(net.trace.len(), packets, "{mode}");
        let initiator = if mode == Mode::Roi {
            Initiator::Jetty(pair.ours.id.0)
        } else {
            Initiator::Context(pair.theirs.id.0)
        };
        assert_eq!(net.trace[0].request().unwrap().initiator, initiator);
    }
}

#[test]
fn successes_merge_into_taacks_of_up_to_32() {
    let mut net = Net::new();
    let (pair, source, target) = (net.pair(Mode::Roi), net[A].area(&[1; 8]), net[B].area(&[0; 8]));
    net.warm_up(pair);
    // All are handed up together, once the first has come.
    net.lose_once(move |seen| seen.is_for(target));
    net.post(pair, [write(1, source, target); 40]);
    net.finish();
    let verdicts: Vec<_> =
        net.trace.iter().filter_map(|seen| Some(seen.answer()?.verdict)).collect();
    assert_eq!(
        (verdicts, net[A].done().len()),
        (vec![Verdict::Success { more: 31 }, Verdict::Success { more: 7 }], 40)
    );
}

#[test]
fn payload_beyond_a_hole_goes_straight_into_memory() {
    let bytes = pattern(10_000, 1);
    for kind in 0..3 {
        let mut net = Net::new();
        let pair = net.pair(Mode::Roi);
        net.warm_up(pair);
        let (from, to) = if kind == 2 { (B, A) } else { (A, B) };
        let source = net[from].area(&bytes);
        let sink =
            if kind == 1 { net[B].receive(pair.jfr, 10_000) } else { net[to].area(&[0; 10_000]) };
        let first_byte = bytes[0];
        net.hinder(None, move |seen| {
            seen.from == from && seen.payload.first() == Some(&first_byte)
        });
        net.post(
            pair,
            [[write(1, source, sink), send(1, source, pair.theirs), read(1, sink, source)][kind]],
        );
        net.run_for(millis(1));
        assert!(
            net[to].bytes(sink) == [&[0; 1024], &bytes[1024..]].concat()
                && net[A].done().is_empty()
                && net[B].done().is_empty()
        );
        net.heal();
        net.finish();
        assert!(net[to].bytes(sink) == bytes);
    }
}

#[test]
fn a_small_request_does_not_wait_behind_another_jettys_bulk() {
    for bulk in [write, read] {
        let mut net = Net::new();
        let (busy, other) = (net.pair(Mode::Roi), net.pair(Mode::Roi));
        let (ours, theirs) = (net[A].area(&vec![1; 8 << 20]), net[B].area(&vec![1; 8 << 20]));
        let (small, target) = (net[A].area(&[1; 8]), net[B].area(&[0; 8]));
        net.post(busy, [bulk(1, ours, theirs)]);
        net.run_for(10 * LATENCY);
        net.post(other, [write(2, small, target), read(3, small, target)]);
        net.run_for(10 * LATENCY);
        assert_eq!(net[A].ids(), [2, 3]);
    }
}

#[test]
fn a_long_send_that_finds_no_receive_is_cut_short_and_sent_again() {
    let mut net = Net::new();
    let (pair, bytes) = (net.pair(Mode::Roi), pattern(4 << 20, 1));
    let source = net[A].area(&bytes);
    net.post(pair, [send(1, source, pair.theirs)]);
    net.run_until(|net| {
        net.first(|seen| {
            matches!(seen.header, Header::Reliable { transaction: None, is_last: true, .. })
        })
        .is_some()
    });
    assert!(net.trace.len() < 600);
    let buffer = net[B].receive(pair.jfr, 4 << 20);
    net.finish();
    assert!(
        net[B].bytes(buffer) == bytes
            && net.first(|seen| seen.request().is_some_and(|it| it.is_retry)).is_some()
    );
}

#[test]
fn jetties_share_a_receive_queue() {
    let mut net = Net::new();
    let (pair, source) = (net.pair(Mode::Roi), net[A].area(&[1; 8]));
    let (second, _) = net[B].jetty(Mode::Roi, |spec| spec.jfr = Some(pair.jfr));
    let buffers = [(); 2].map(|()| net[B].receive(pair.jfr, 8).local.address);
    net.post(pair, [send(1, source, second), send(2, source, pair.theirs)]);
    net.finish();
    let takers: Vec<_> = net[B].done().iter().map(|done| (done.id, done.jetty)).collect();
    assert_eq!(takers, [(buffers[0], second.id), (buffers[1], pair.theirs.id)]);
}

#[test]
fn a_group_chooses_by_hint_in_turn_or_by_depth() {
    for mode in [Mode::Roi, Mode::Uno] {
        for (policy, expected) in [
            (GroupPolicy::Hint, [2, 2, 0, 2]),
            (GroupPolicy::RoundRobin, [0, 2, 0, 2]),
            (GroupPolicy::Depth, [2, 2, 2, 0]),
        ] {
            let mut net = Net::new();
            let (pair, source) = (net.pair(mode), net[A].area(&[1; 8]));
            let members = [2, 0, 5].map(|receives| {
                let (member, jfr) = net[B].jetty(mode, |_| {});
                (0..receives).for_each(|_| _ = net[B].receive(jfr, 8));
                member.id
            });
            let group = net[B].device.create_group(&members, policy).unwrap();
            net.post(pair, [2, 5, 3, 2].map(|hint| send(1, source, Recipient { hint, ..group })));
            net.run_for(millis(1));
            let takers: Vec<_> = net[B].done().iter().map(|done| done.jetty).collect();
            assert_eq!(takers, expected.map(|member| members[member]), "{mode} {policy:?}");
        }
    }
}

#[test]
fn a_bound_jetty_may_post_before_its_partner_has_bound() {
    for mode in [Mode::Rot, Mode::Rol] {
        let mut net = Net::new();
        let ((ours, _), (theirs, jfr)) =
            (net[A].jetty(mode, |spec| spec.rnr_retries = Some(7)), net[B].jetty(mode, |_| {}));
        let (pair, back) = (Pair { ours, theirs, peer: net.import(A, B), jfr }, net.import(B, A));
        let (source, target) = (net[A].area(&vec![1; 1 << 20]), net[B].area(&vec![0; 1 << 20]));
        net[A].device.bind(ours.id, pair.peer, &theirs).unwrap();
        net.post(pair, [write(1, source, target).relaxed(), write(2, source, target).strong()]);
        net.run_for(millis(20));
        assert!(net[A].done().is_empty());
        net[B].device.bind(theirs.id, back, &ours).unwrap();
        net.finish();
        assert_eq!(net[A].statuses(), [(1, Status::Success), (2, Status::Success)]);
    }
}
