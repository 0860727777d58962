//! A channel's life, and its recovery from loss.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use anyrdma_protocol::multipath;
use anyrdma_protocol::ub::*;
use anyrdma_protocol::wire::roce::Psn;
use anyrdma_protocol::wire::ub::setup::{Kind, Message, Terms};
use anyrdma_protocol::wire::ub::{Ack, Header, Tpn};

use crate::host::*;
use crate::network::*;

const IDLE: Duration = Duration::from_secs(30);

/// A network on which a small Write is ready to be posted.
fn scene(change: impl FnOnce(&mut Settings)) -> (Net, Pair, Job) {
    let mut net = Net::with(3, change);
    let (pair, job) = (net.pair(Mode::Roi), write(1, net[A].area(&[1; 8]), net[B].area(&[0; 8])));
    (net, pair, job)
}

fn outcome(net: &mut Net, pair: Pair, job: Job) -> Status {
    net.post(pair, [job]);
    net.finish();
    net[A].done().last().unwrap().status
}

#[test]
fn one_channel_is_set_up_on_first_use_and_serves_all_jetties_both_ways() {
    let (mut net, pair, job) = scene(|_| {});
    let (others, back) = (RELIABLE.map(|mode| net.pair(mode)), net.import(B, A));
    net.run_for(millis(1));
    assert!(net.trace.is_empty());
    others.into_iter().for_each(|other| assert_eq!(outcome(&mut net, other, job), Status::Success));
    let reverse = write(2, net[B].area(&[1; 8]), net[A].area(&[0; 8]));
    net.post_on(B, pair.theirs.id, back, reverse).unwrap();
    net.run_until(|net| net[B].ids() == [2]);
    assert_eq!([A, B].map(|host| net[host].device.channels()), [(1, 0); 2]);
}

#[test]
fn ends_that_start_at_once_settle_on_one_channel() {
    let (mut net, pair, job) = scene(|_| {});
    let (back, reverse) = (net.import(B, A), write(2, net[B].area(&[1; 8]), net[A].area(&[0; 8])));
    for _ in 0..60 {
        net.post_on(B, pair.theirs.id, back, reverse).unwrap();
        assert_eq!(outcome(&mut net, pair, job), Status::Success);
        net.run_for(Duration::from_secs(1));
    }
    assert_eq!(net[B].statuses(), [(2, Status::Success); 60]);
    assert_eq!([A, B].map(|host| net[host].device.channels()), [(1, 0); 2]);
}

#[test]
fn the_set_up_survives_the_loss_of_any_of_its_packets() {
    for victim in 0..4 {
        let (mut net, pair, job) = scene(|_| {});
        let mut count = 0..;
        net.hinder(None, move |_| count.next() == Some(victim));
        assert_eq!(outcome(&mut net, pair, job), Status::Success);
        assert_eq!([A, B].map(|host| net[host].device.channels()), [(1, 0); 2]);
    }
}

#[test]
fn an_idle_channel_is_released_and_no_moment_is_too_late_for_a_request() {
    for extra in (0..8000).step_by(250) {
        let (mut net, pair, job) = scene(|_| {});
        outcome(&mut net, pair, job);
        net.run_for(IDLE - millis(500) + millis(extra));
        // The request's first tries are lost, so that it reaches the peer as late as it can.
        let until = net.now + millis(1500);
        net.hinder(None, move |seen| seen.at < until);
        assert_eq!(outcome(&mut net, pair, job), Status::Success, "after {extra} ms");
        net.run_for(IDLE + millis(6000));
        for host in [A, B] {
            let device = &net[host].device;
            assert_eq!(
                (device.channels(), device.poll_timeout(), device.counters().ub_channels_failed),
                ((0, 0), None, 0)
            );
        }
    }
}

#[test]
fn a_group_spreads_a_long_write_over_its_channels_and_their_source_ports() {
    let (mut net, pair, _) = scene(|settings| settings.channels = 4);
    let (source, target) = (net[A].area(&pattern(1 << 20, 1)), net[B].area(&vec![0; 1 << 20]));
    assert_eq!(outcome(&mut net, pair, write(1, source, target)), Status::Success);
    let data = net.trace.iter().filter(|seen| seen.is_for(target));
    let ways: BTreeSet<_> =
        data.map(|seen| (seen.header.rtph().unwrap().source.0, seen.path % 8)).collect();
    assert_eq!((ways.len(), ways.iter().map(|way| way.1).collect::<BTreeSet<_>>().len()), (4, 4));
    assert!(net[B].bytes(target) == net[A].bytes(source));
}

#[test]
fn retries_back_off_and_outlast_an_outage_up_to_their_end() {
    // The last of seven retries leaves after 16 ms x (2^7 - 1).
    for (outage, status) in [(2031, Status::Success), (2033, Status::AckTimeout)] {
        let (mut net, pair, job) = scene(|_| {});
        net.warm_up(pair);
        let start = net.now;
        net.hinder(None, move |seen| seen.at < start + millis(outage));
        assert_eq!(outcome(&mut net, pair, job), status);
        let tries = net
            .trace
            .iter()
            .filter(|seen| seen.request().is_some())
            .map(|seen| (seen.at - start).as_millis());
        assert!(tries.eq([0, 16, 48, 112, 240, 496, 1008, 2032]));
        assert_eq!(
            outcome(&mut net, pair, job),
            Status::Success,
            "the next request sets up another"
        );
    }
}

#[test]
fn a_peer_that_dies_between_its_acknowledgement_and_its_answer_is_given_up() {
    let (mut net, pair, job) = scene(|_| {});
    net.warm_up(pair);
    let start = net.now;
    net.hinder(None, move |seen| {
        seen.from == B && (seen.answer().is_some() || seen.at > start + millis(5))
    });
    assert_eq!(outcome(&mut net, pair, job), Status::AckTimeout);
    assert!(net.now - start < millis(6000));
}

#[test]
fn a_peer_that_falls_silent_for_longer_than_the_retries_finds_its_channel_again() {
    let (mut net, pair, job) = scene(|_| {});
    outcome(&mut net, pair, job);
    net.hinder(None, |seen| seen.from == A);
    net.run_for(Duration::from_secs(20));
    net.heal();
    assert_eq!(outcome(&mut net, pair, job), Status::Success);
    net.run_for(millis(100));
    assert!(net[B].device.counters().ub_channels_opened == 1 && !net[B].device.owes_peers());
}

#[test]
fn a_new_channel_replaces_one_that_only_the_other_end_has_given_up() {
    for seed in 10..18 {
        let (mut net, _, job) = scene(|_| {});
        net[B] = Host::new(seed, settings());
        let (pair, back) = (net.pair(Mode::Roi), net.import(B, A));
        let job = Job { verb: Verb::Write(net[B].area(&[0; 8]).place, Then::Nothing), ..job };
        net.warm_up(pair);
        net.hinder(None, |_| true);
        assert_eq!(outcome(&mut net, pair, job), Status::AckTimeout);
        net.heal();
        assert_eq!(outcome(&mut net, pair, job), Status::Success);
        let reverse = write(2, net[B].area(&[1; 8]), net[A].area(&[0; 8]));
        net.post_on(B, pair.theirs.id, back, reverse).unwrap();
        net.run_for(millis(1));
        assert_eq!(net[B].statuses(), [(2, Status::Success)]);
    }
}

#[test]
fn jetties_that_abandon_their_reads_do_not_cost_others_the_channel() {
    let (mut net, pair, job) = scene(|_| {});
    (net.is_traced, net[B].ram.is_quiet) = (false, true);
    let (sink, source) = (net[A].area(&[0; 8192]), net[B].area(&[1; 8192]));
    for _ in 0..8 {
        let doomed = net.pair(Mode::Roi);
        net.post(doomed, [read(9, sink, source); 1024]);
        net.run_for(15 * LATENCY);
        let Host { device, regions, .. } = &mut net[A];
        device.destroy_jetty(regions, doomed.ours.id);
    }
    assert_eq!(outcome(&mut net, pair, job), Status::Success);
    assert!(
        net[B].device.counters().ub_dropped_invalid > 0
            && net[A].device.counters().ub_channels_opened == 1
    );
}

#[test]
fn a_restarted_peer_fails_old_requests_at_once_and_serves_new_imports() {
    for is_import_first in [false, true] {
        let (mut net, old, job) = scene(|_| {});
        outcome(&mut net, old, job);
        net[B] = Host::new(99, settings());
        let (start, target) = (net.now, net[B].area(&[0; 8]));
        if !is_import_first {
            assert_eq!(outcome(&mut net, old, job), Status::ChannelReset);
            assert_eq!(outcome(&mut net, old, job), Status::PeerRestarted);
        }
        let new = Pair { peer: net.import(A, B), ..old };
        assert_eq!(
            outcome(&mut net, new, Job { verb: Verb::Write(target.place, Then::Nothing), ..job }),
            Status::Success
        );
        assert!(net.now - start < millis(1) && net[B].bytes(target) == [1; 8]);
    }
}

#[test]
fn a_dead_peer_holds_up_no_request_for_another() {
    let (mut net, pair, job) = scene(|_| {});
    let (dead, lost) = (Pair { peer: net.import(A, C), ..pair }, Job { id: 2, ..job });
    net.hinder(None, |seen| seen.from == C);
    net.post(dead, [lost]);
    net.post(pair, [job; 1000]);
    net.run_for(millis(1));
    assert_eq!(net[A].statuses(), [(1, Status::Success); 1000]);
    net.finish();
    assert_eq!(net[A].statuses()[1000], (2, Status::AckTimeout));
}

#[test]
fn a_flood_of_requests_for_channels_meets_its_limit_and_harms_none_that_exists() {
    let (mut net, pair, job) = scene(|_| {});
    net.warm_up(pair);
    let [a, b] = [A, B].map(|host| net[host].device.eid());
    let (mut random, mtu) = (fastrand::Rng::with_seed(1), net[B].device.mtu());
    for round in 0..100 {
        for _ in 0..1000 {
            let (psn, forever) = (Psn::new(random.u32(..)), Duration::MAX);
            let terms = Terms {
                psn,
                mtu,
                window: 9,
                member: 0,
                is_selective: true,
                reorders: false,
                patience: forever,
                hold: forever,
                offer: None,
                tag_type: 0,
                tags: false,
            };
            let message = Message {
                kind: Kind::Request(terms),
                source: Tpn(random.u32(..1 << 24)),
                destination: Tpn(0),
                echo: psn,
            };
            // Half of them claim to be from the real peer.
            let (host, eid) = if random.bool() {
                (A, a)
            } else {
                (random.usize(3..1 << 24), Eid(random.u128(..).to_le_bytes()))
            };
            net.inject(
                B,
                &frame(&envelope(host, B), &Message::header(eid, b), &message.to_bytes()),
            );
        }
        let start = net.now;
        assert_eq!(outcome(&mut net, pair, job), Status::Success);
        assert!(net.now - start < millis(1));
        assert_eq!(
            net[B].device.channels(),
            (1, (1000 * (round + 1)).min(limits::HALF_OPEN as usize))
        );
    }
    assert_eq!(net[B].device.counters().ub_setups_refused, 100_000 - u64::from(limits::HALF_OPEN));
    assert_eq!(
        (net[A].device.counters().ub_retransmits, net[A].device.counters().ub_channels_opened),
        (0, 1)
    );

    let answers = net.trace.iter().filter(|seen| Message::is_in(&seen.header)).count();
    assert_eq!(answers, limits::HALF_OPEN as usize + 256);

    let (jetty, peer) = (net[C].jetty(Mode::Roi, |_| {}).0, net.import(C, B));
    let newcomer = Job { local: net[C].area(&[1; 8]).local, ..job };
    for count in [1, 2] {
        net.post_on(C, jetty.id, peer, newcomer).unwrap();
        net.run_until(|net| net[C].done().len() == count);
    }
    assert_eq!(
        net[C].statuses(),
        [(1, Status::NoChannel), (1, Status::Success)],
        "the flood's channels expire"
    );
}

#[test]
fn a_tpsack_shows_the_holes_as_the_specification_draws_them() {
    let (mut net, pair, job) = scene(|_| {});
    net.warm_up(pair);
    net.lose_once(|seen| seen.request().is_some());
    net.post(pair, [job; 3]);
    net.finish();
    let lost = net.trace[0].header.rtph().unwrap().psn.get();
    let mut sacks = net.trace.iter().filter_map(|seen| match seen.header {
        Header::Ack { rtph, ack: Ack::Selective(bitmap), .. } => {
            Some((rtph.psn.get(), bitmap.highest.get(), bitmap.as_bytes().to_vec()))
        }
        _ => None,
    });
    assert_eq!(sacks.next_back(), Some((lost - 1, lost + 2, vec![0b1101, 0, 0, 0, 0, 0, 0, 0])));
    assert_eq!(net[A].device.counters().ub_retransmits, 1);
}

#[test]
fn a_gap_is_acted_on_at_once_unless_packets_may_overtake_each_other() {
    for (scheme, sprays, resends, naks) in [
        (Retransmission::Selective, false, 1, 0),
        (Retransmission::GoBackN, false, 10, 1),
        (Retransmission::Selective, true, 1, 0),
        (Retransmission::GoBackN, true, 10, 0),
    ] {
        let (mut net, pair, job) = scene(|settings| {
            settings.retransmission = scheme;
            settings.paths = multipath::Registry::default()
                .build(if sprays { "spray" } else { "single" })
                .unwrap();
        });
        net.warm_up(pair);
        net.lose_once(|seen| seen.request().is_some());
        net.post(pair, [job; 10]);
        net.finish();
        let counters = *net[A].device.counters();
        let gaps = net
            .trace
            .iter()
            .filter(|seen| matches!(seen.header, Header::Ack { ack: Ack::Gap, .. }));
        assert_eq!(
            (counters.ub_timeouts, counters.ub_retransmits, gaps.count()),
            (sprays.into(), resends, naks)
        );
    }
}

/// Packets resent per data packet lost, with 1% of all packets lost and a window of 256.
fn resends_per_loss(scheme: Retransmission) -> f64 {
    let (mut net, pair, _) = scene(|settings| settings.retransmission = scheme);
    (net.is_traced, net[A].ram.is_quiet, net[B].ram.is_quiet) = (false, true, true);
    let (lost, mut random) = (Rc::new(Cell::new(0_u32)), fastrand::Rng::with_seed(1));
    let count = lost.clone();
    // The path is long enough for the window to be what limits the flight.
    net.fate = Box::new(move |seen| {
        let is_lost = random.u8(..100) == 0;
        count.set(
            count.get() + u32::from(is_lost && matches!(seen.header, Header::Reliable { .. })),
        );
        Vec::from_iter((!is_lost).then_some(4 * LATENCY))
    });
    let (source, target) = (net[A].area(&pattern(1 << 20, 1)), net[B].area(&vec![0; 1 << 20]));
    net.post(pair, [write(1, source, target); 50]);
    net.finish();
    assert!(
        net[A].statuses() == [(1, Status::Success); 50]
            && net[B].bytes(target) == net[A].bytes(source)
    );
    let resent: u64 = net.hosts.iter().map(|host| host.device.counters().ub_retransmits).sum();
    println!("{scheme:?}: {resent} resent for {} lost", lost.get());
    resent as f64 / f64::from(lost.get())
}

#[test]
fn selective_retransmission_resends_little_more_than_was_lost() {
    let [selective, go_back] =
        [Retransmission::Selective, Retransmission::GoBackN].map(resends_per_loss);
    println!("resends per loss: selective {selective:.2}, go-back-N {go_back:.1}");
    assert!((0.99..=1.5).contains(&selective) && go_back > 20.0);
}

#[test]
fn psns_wrap() {
    // The first PSN is random, so look for a peer that asks for one just before the wrap.
    let starts_late = |seed| {
        let (mut net, _, job) = scene(|_| {});
        net[B] = Host::new(seed, settings());
        let pair = net.pair(Mode::Roi);
        net.post(pair, [job]);
        net.run_for(3 * LATENCY);
        let first = net.first(|seen| seen.header.rtph().is_some())?.header.rtph()?.psn.get();
        (first > 0xFF_0000).then_some((net, pair))
    };
    let (mut net, pair) = (100..).find_map(starts_late).unwrap();
    (net.is_traced, net[A].ram.is_quiet, net[B].ram.is_quiet) = (false, true, true);
    let (source, target) = (net[A].area(&pattern(1 << 20, 1)), net[B].area(&vec![0; 1 << 20]));
    let mut random = fastrand::Rng::with_seed(1);
    net.hinder(None, move |_| random.u8(..50) == 0);
    net.post(pair, [write(2, source, target); 65]);
    net.finish();
    assert!(
        net[A].statuses()[1..] == [(2, Status::Success); 65]
            && net[B].bytes(target) == net[A].bytes(source)
    );
}
