//! The ordering rules, one by one, and the freedom that they leave.
//!
//! `scripts/ub-gates` removes each gate in turn, and checks that the rule's test then fails.

use anyrdma_protocol::ub::*;
use anyrdma_protocol::wire::ub::Opcode;

use crate::host::*;
use crate::network::*;

/// Two channels to host B, so that nothing is ordered by accident.
struct Scene {
    net: Net,
    pair: Pair,
    source: Area,
    sink: Area,
    /// On host B.
    first: Area,
    second: Area,
    third: Area,
}

fn scene(mode: Mode) -> Scene {
    let mut net = Net::with(3, |settings| settings.channels = 2);
    let pair = net.pair(mode);
    net.warm_up(pair);
    let (source, sink) = (net[A].area(&[1; 8]), net[A].area(&[9; 8]));
    let [first, second, third] = [(); 3].map(|()| net[B].area(&[0; 8]));
    Scene { net, pair, source, sink, first, second, third }
}

#[test]
fn rule_1_a_strong_request_executes_after_a_relaxed_one_that_is_lost() {
    for mode in RELIABLE {
        let Scene { mut net, pair, source, first, second, .. } = scene(mode);
        net.hinder(None, move |seen| seen.is_for(first));
        net.post(pair, [write(1, source, first).relaxed(), write(2, source, second).strong()]);
        net.run_for(millis(100));
        assert!(net[B].ram.is_unwritten(), "{mode}");
        net.heal();
        net.finish();
        assert_eq!([net[B].bytes(first), net[B].bytes(second)], [[1; 8]; 2], "{mode}");
    }
}

#[test]
fn rule_1_a_strong_request_executes_after_a_send_that_finds_no_receive() {
    for mode in RELIABLE {
        let Scene { mut net, pair, source, first, .. } = scene(mode);
        net.post(pair, [send(1, source, pair.theirs).strong(), write(2, source, first).strong()]);
        net.run_for(millis(100));
        assert!(net[B].ram.is_unwritten() && net[A].done().is_empty(), "{mode}");
        net[B].receive(pair.jfr, 8);
        net.finish();
        assert_eq!((net[A].ids(), net[B].bytes(first)), (vec![1, 2], &[1; 8][..]), "{mode}");
    }
}

#[test]
fn rule_1_a_strong_write_does_not_show_in_an_earlier_read_whose_response_is_lost() {
    for mode in RELIABLE {
        let Scene { mut net, pair, source, sink, first, .. } = scene(mode);
        net.lose_once(|seen| {
            seen.answer().is_some_and(|answer| answer.opcode == Opcode::READ_RESPONSE)
        });
        net.post(pair, [read(1, sink, first).relaxed(), write(2, source, first).strong()]);
        net.finish();
        assert_eq!([net[A].bytes(sink), net[B].bytes(first)], [[0; 8], [1; 8]], "{mode}");
    }
}

#[test]
fn rule_1_a_strong_request_is_flushed_when_one_that_it_follows_fails() {
    for mode in RELIABLE {
        let Scene { mut net, pair, source, mut first, second, .. } = scene(mode);
        first.place.token ^= 1;
        net.post(pair, [write(1, source, first).relaxed(), write(2, source, second).strong()]);
        net.finish();
        assert_eq!(net[A].statuses(), [(1, Status::RemoteAbort), (2, Status::Flushed)], "{mode}");
        assert!(net[B].ram.is_unwritten(), "{mode}");
    }
}

#[test]
fn rule_1_holds_for_a_strong_request_that_is_posted_before_the_failure_has_been_polled() {
    let Scene { mut net, pair, source, mut first, second, .. } = scene(Mode::Roi);
    (first.place.token, net[A].polls) = (!first.place.token, false);
    for job in [write(1, source, first).relaxed(), write(2, source, second).strong()] {
        net.post(pair, [job]);
        net.finish();
    }
    assert!(net[B].ram.is_unwritten());
    net[A].poll();
    net.post(pair, [write(3, source, second).strong()]);
    net.finish();
    net[A].poll();
    assert_eq!(
        net[A].statuses(),
        [(1, Status::RemoteAbort), (2, Status::Flushed), (3, Status::Success)]
    );
}

#[test]
fn rule_1_leaves_every_other_pair_free() {
    use Order::{None as No, Relaxed, Strong};
    for mode in RELIABLE {
        for orders in [[Strong, Relaxed], [Relaxed, Relaxed], [Strong, No], [No, Strong], [No, No]]
        {
            let Scene { mut net, pair, source, first, .. } = scene(mode);
            let jobs = [send(1, source, pair.theirs), write(2, source, first)];
            net.post(pair, jobs.into_iter().zip(orders).map(|(job, order)| Job { order, ..job }));
            net.run_for(4 * LATENCY);
            assert_eq!(
                (net[A].ids(), net[B].bytes(first)),
                (vec![2], &[1; 8][..]),
                "{mode} {orders:?}"
            );
        }
    }
}

#[test]
fn rule_2_only_roi_holds_a_strong_request_until_the_answer_has_come() {
    for mode in RELIABLE {
        let Scene { mut net, pair, source, first, second, .. } = scene(mode);
        let start = net.now;
        net.hinder(Some(millis(3)), |seen| seen.from == B);
        net.post(pair, [write(1, source, first).relaxed(), write(2, source, second).strong()]);
        net.finish();
        let wait = net.first(|seen| seen.is_for(second)).unwrap().at - start;
        assert!(
            if mode == Mode::Roi { wait > millis(3) } else { wait.is_zero() },
            "{mode}: {wait:?}"
        );
    }
}

#[test]
fn rule_2_holds_across_peers() {
    let Scene { mut net, pair, source, first, .. } = scene(Mode::Roi);
    let (elsewhere, peer) = (net[C].area(&[0; 8]), net.import(A, C));
    net.hinder(None, |seen| seen.from == B);
    net.post(pair, [write(1, source, first).relaxed()]);
    net.post(Pair { peer, ..pair }, [write(2, source, elsewhere).strong()]);
    net.run_for(millis(100));
    assert!(net[C].ram.is_unwritten());
    net.heal();
    net.finish();
    assert_eq!(net[C].bytes(elsewhere), [1; 8]);
}

#[test]
fn rule_3_an_unordered_request_overtakes_a_held_strong_one() {
    for mode in RELIABLE {
        let Scene { mut net, pair, source, first, second, .. } = scene(mode);
        net.post(pair, [send(1, source, pair.theirs).relaxed(), write(2, source, first).strong()]);
        net.run_for(millis(1));
        net.post(pair, [write(3, source, second)]);
        net.run_for(3 * LATENCY);
        assert_eq!(net[A].ids(), [3], "{mode}");
        assert_eq!([net[B].bytes(first), net[B].bytes(second)], [[0; 8], [1; 8]], "{mode}");
    }
}

/// How long `pair` takes for a stream of small and large Writes.
fn stream(net: &mut Net, pair: Pair) -> std::time::Duration {
    let (start, before) = (net.now, net[A].completions.len());
    for len in [8, 100_000].repeat(20) {
        let (source, target) = (net[A].area(&vec![1; len]), net[B].area(&vec![0; len]));
        net.post(pair, [write(0, source, target)]);
    }
    net.run_until(|net| net[A].completions.len() == before + 40);
    net.now - start
}

#[test]
fn rule_3_a_stalled_jetty_does_not_delay_another_on_its_channel() {
    for (stalled, free) in RELIABLE.into_iter().flat_map(|one| RELIABLE.map(|other| (one, other))) {
        let mut net = Net::new();
        let (stalled, free) = (net.pair(stalled), net.pair(free));
        net.warm_up(free);
        let alone = stream(&mut net, free);
        let (source, target) = (net[A].area(&[1; 8]), net[B].area(&[0; 8]));
        net.post(stalled, [send(1, source, stalled.theirs).relaxed()]);
        net.post(stalled, [write(2, source, target).strong(); 100]);
        net.run_for(millis(1));
        let beside = stream(&mut net, free);
        assert!(beside < alone.mul_f64(1.03), "{beside:?} against {alone:?}");
        assert_eq!((net[A].device.channels().0, net[B].bytes(target)), (1, &[0; 8][..]));
    }
}

#[test]
fn rule_4_a_fence_waits_for_reads_and_atomics_and_holds_all_behind_it() {
    for mode in RELIABLE {
        for fetch in [Verb::Read, |place| Verb::Atomic(place, Atomic::Add(1))] {
            let Scene { mut net, pair, source, sink, first, second, third } = scene(mode);
            net.hinder(None, |seen| seen.answer().is_some());
            let fenced = write(2, source, second).with(Flags::FENCE);
            net.post(pair, [job(1, fetch(first.place), sink), fenced, write(3, source, third)]);
            net.run_for(millis(100));
            assert!(
                net.first(|seen| seen.is_for(second) || seen.is_for(third)).is_none(),
                "{mode}"
            );
            net.heal();
            net.finish();
            assert_eq!([net[B].bytes(second), net[B].bytes(third)], [[1; 8]; 2]);
        }
    }
}

#[test]
fn rule_4_a_fence_holds_all_behind_it_if_its_own_request_fails_or_is_held() {
    for fails in [true, false] {
        let Scene { mut net, pair, source, sink, first, second, third } = scene(Mode::Roi);
        net.hinder(None, |seen| seen.answer().is_some());
        let fenced = write(3, source, second).strong().with(Flags::FENCE);
        let mut before = write(2, source, first).relaxed();
        if fails {
            before.verb = Verb::Write(first.at(1), Then::Nothing);
            net.post(pair, [read(1, sink, first)]);
        }
        net.post(pair, [before, fenced, write(4, source, third)]);
        net.run_for(millis(100));
        assert!(net.first(|seen| seen.is_for(third)).is_none());
        net.heal();
        net.finish();
        assert_eq!(net[B].bytes(third), [1; 8]);
    }
}

#[test]
fn rule_4_a_fence_does_not_wait_for_writes_or_sends() {
    for mode in RELIABLE {
        let Scene { mut net, pair, source, first, second, .. } = scene(mode);
        let jobs = [send(1, source, pair.theirs), write(2, source, first)];
        net.post(pair, jobs.into_iter().chain([write(3, source, second).with(Flags::FENCE)]));
        net.run_for(LATENCY / 2);
        assert!(net.first(|seen| seen.is_for(second)).is_some(), "{mode}");
    }
}

#[test]
fn rule_5_send_completions_keep_the_order_of_posting_only_if_asked() {
    for mode in RELIABLE {
        for (flags, expected) in [(Flags::IN_ORDER_HERE, [1, 2]), (Flags::empty(), [2, 1])] {
            let Scene { mut net, pair, source, first, .. } = scene(mode);
            net.post(pair, [send(1, source, pair.theirs), write(2, source, first).with(flags)]);
            net.run_for(millis(1));
            assert_eq!(net[B].bytes(first), [1; 8], "completion order is not execution order");
            net[B].receive(pair.jfr, 8);
            net.finish();
            assert_eq!(net[A].ids(), expected, "{mode}");
        }
    }
}

#[test]
fn rule_6_receive_completions_keep_the_order_of_sending_only_if_asked() {
    for mode in RELIABLE {
        for (flags, expected) in [(Flags::IN_ORDER_THERE, [1, 2]), (Flags::empty(), [2, 1])] {
            let Scene { mut net, pair, source, first, .. } = scene(mode);
            let with_immediate =
                job(2, Verb::Write(first.place, Then::Immediate(pair.theirs, 2)), source);
            // The first finds no receive. The second leaves before the refusal is back, and finds one.
            net.post(pair, [send(1, source, pair.theirs)]);
            net.run_for(LATENCY * 3 / 2);
            net.post(pair, [with_immediate.with(flags)]);
            (0..2).for_each(|_| _ = net[B].receive(pair.jfr, 8));
            net.finish();
            assert_eq!(net[B].immediates(), expected, "{mode}");
        }
    }
}

#[test]
fn rule_7_uno_has_no_order_and_no_channel_and_the_reliable_modes_always_have_one() {
    let mut net = Net::new();
    let (uno, source) = (net.pair(Mode::Uno), net[A].area(&[1; 8]));
    for job in [send(1, source, uno.theirs).relaxed(), send(1, source, uno.theirs).strong()] {
        assert!(matches!(net.try_post(uno, job), Err(Error::Axes(_))));
    }
    net.post(uno, [send(1, source, uno.theirs)]);
    net.run_for(LATENCY / 2);
    assert!(net.trace.len() == 1 && net.trace[0].header.rtph().is_none() && net[A].ids() == [1]);
    for mode in RELIABLE {
        let pair = net.pair(mode);
        net.warm_up(pair);
        net[B].receive(pair.jfr, 8);
        net.post(pair, [send(2, source, pair.theirs)]);
        net.finish();
        assert!(net.trace.iter().all(|seen| seen.header.rtph().is_some()));
    }
    assert_eq!(net[B].immediates(), [2; 3]);
}

#[test]
fn rule_8_an_immediate_or_a_notify_waits_for_all_of_its_data() {
    for mode in RELIABLE {
        for is_notify in [false, true] {
            let Scene { mut net, pair, first: flag, .. } = scene(mode);
            let bytes = pattern(70_000, 1);
            let (source, target) = (net[A].area(&bytes), net[B].area(&[0; 70_000]));
            let then = if is_notify {
                Then::Notify(flag.place, 7)
            } else {
                Then::Immediate(pair.theirs, 7)
            };
            net[B].receive(pair.jfr, 0);
            net.hinder(None, move |seen| {
                seen.request()
                    .and_then(|it| it.memory)
                    .is_some_and(|it| it.address == target.place.address)
            });
            net.post(pair, [job(1, Verb::Write(target.place, then), source)]);
            net.run_for(millis(100));
            assert!(net[B].done().is_empty() && net[B].bytes(flag) == [0; 8], "{mode}");
            let has_left = net
                .first(|seen| seen.request().is_some_and(|it| it.opcode != Opcode::WRITE))
                .is_some();
            assert_eq!(has_left, mode != Mode::Roi, "only ROI holds it at the initiator");
            net.heal();
            net.run_until(|net| {
                net[B].immediates() == [7] || net[B].bytes(flag) == 7_u64.to_ne_bytes()
            });
            assert!(net[B].bytes(target) == bytes);
        }
    }
}

#[test]
fn rule_8_holds_when_the_first_part_is_refused_or_abandoned() {
    for (mode, is_abandoned) in
        [Mode::Rot, Mode::Rol].into_iter().flat_map(|mode| [(mode, false), (mode, true)])
    {
        let mut net = Net::new();
        let ((ours, _), (theirs, jfr)) = (net[A].jetty(mode, |_| {}), net[B].jetty(mode, |_| {}));
        let (pair, back) = (Pair { ours, theirs, peer: net.import(A, B), jfr }, net.import(B, A));
        let (source, target, flag) =
            (net[A].area(&[1; 70_000]), net[B].area(&[0; 70_000]), net[B].area(&[0; 8]));
        net[A].device.bind(ours.id, pair.peer, &theirs).unwrap();
        net.post(pair, [job(1, Verb::Write(target.place, Then::Notify(flag.place, 7)), source)]);
        if is_abandoned {
            net[B].device.bind(theirs.id, back, &ours).unwrap();
            net.hinder(None, |seen| {
                seen.request().and_then(|it| it.memory).is_some_and(|it| it.address / 1024 == 9)
            });
            net.run_for(millis(1));
            let Host { device, regions, .. } = &mut net[A];
            device.destroy_jetty(regions, ours.id);
            net.run_for(millis(100));
            assert_eq!(net[B].bytes(flag), [0; 8], "{mode}");
        } else {
            net.run_until(|net| net[B].device.counters().ub_not_ready == 1);
            net[B].device.bind(theirs.id, back, &ours).unwrap();
            net.run_until(|net| net[B].bytes(flag) != [0; 8]);
            assert!(net[B].bytes(target) == [1; 70_000], "{mode}");
        }
    }
}
