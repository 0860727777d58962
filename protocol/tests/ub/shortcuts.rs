//! Accesses and responses that leave at once, and are recorded afterwards.

use std::time::Duration;

use anyrdma_protocol::ub::*;
use anyrdma_protocol::{congestion, multipath};
use fastrand::Rng;

use crate::host::*;
use crate::network::*;

/// Runs accesses one after another over a lossy network.
fn play(algorithm: &str, policy: &str, takes_shortcuts: bool) -> Net {
    let mut net = Net::with(2, |settings| {
        settings.congestion = congestion::Registry::default().build(algorithm).unwrap();
        settings.paths = multipath::Registry::default().build(policy).unwrap();
        (settings.tuning.extension, settings.tuning.rtt) = (true, 2 * LATENCY);
    });
    let (mut random, mut luck, mut model) = (Rng::with_seed(1), Rng::with_seed(2), [0; 1024]);
    net.takes_shortcuts = takes_shortcuts;
    net.hinder(None, move |_| luck.u8(..50) == 0);
    let (peer, area) = (net.import(A, B), net[B].area(&model));
    for nth in 0..600 {
        let mut bytes = pattern(random.usize(1..=model.len()), nth);
        let part = &mut model[..bytes.len()];
        match random.u8(..3) {
            0 => {
                let verb = Verb::Write(area.place, Then::Nothing);
                assert_eq!(net.access(peer, verb, &mut bytes), Status::Success);
                part.copy_from_slice(&bytes);
            }
            1 => {
                assert_eq!(net.access(peer, Verb::Read(area.place), &mut bytes), Status::Success);
                assert_eq!(bytes, part);
            }
            _ => {
                let verb = Verb::Atomic(area.place, Atomic::Add(1));
                assert_eq!(net.access(peer, verb, &mut bytes[..1]), Status::Success);
                assert_eq!(bytes[0], part[0]);
                part[0] = part[0].wrapping_add(1);
            }
        }
        net.run_for(Duration::from_micros(random.u64(..20)));
    }
    net
}

#[test]
fn they_change_no_packet_no_path_no_time_and_no_counter() {
    for algorithm in ["none", "swift", "dcqcn", "eqds", "caqm", "ldcp", "nscc"] {
        for policy in ["single", "spray", "two-choice", "reps"] {
            let [direct, queued] = [true, false].map(|way| play(algorithm, policy, way));
            let story = |net: &Net| {
                let packets = net.trace.iter().map(|it| (it.at, it.from, it.header, it.path));
                (Vec::from_iter(packets), [A, B].map(|host| *net[host].device.counters()))
            };
            assert!(story(&direct) == story(&queued), "{algorithm} on {policy}");
            // A tag is made as its packet is recorded, and credit is given only when asked for.
            let expected = match algorithm {
                "caqm" => 0..1,
                "eqds" => 1..1200,
                _ => 600..1200,
            };
            assert!(expected.contains(&direct.shortcuts), "{algorithm}: {}", direct.shortcuts);
            assert!(queued.shortcuts == 0 && direct[A].device.counters().ub_retransmits > 0);
        }
    }
}

#[test]
fn an_access_passes_neither_a_full_window_nor_another_channel_that_waits() {
    let mut net = Net::with(3, |settings| {
        settings.congestion = congestion::Registry::default().build("none:window=4").unwrap();
    });
    let (pair, other) = (net.pair(Mode::Roi), net.import(A, C));
    let (load, elsewhere) = (net[B].area(&[7]).place, net[C].area(&[7]).place);
    net.warm_up(pair);
    assert_eq!(net.access(other, Verb::Read(elsewhere), &mut [0]), Status::Success);
    net.run_for(millis(10));
    net.shortcuts = 0;
    for _ in 0..5 {
        net.begin_access(pair.peer, Verb::Read(load), &[0]).unwrap();
    }
    assert_eq!(net.shortcuts, 4);
    net.begin_access(other, Verb::Read(elsewhere), &[0]).unwrap();
    assert_eq!(net.shortcuts, 4);
}

#[test]
fn an_access_that_starts_by_a_rough_clock_is_timed_from_its_departure() {
    let mut net = Net::new();
    let (pair, area) = (net.pair(Mode::Roi), net[B].area(&[7]));
    net.warm_up(pair);
    net.run_for(millis(1000));
    (net.shortcuts, net.clock_lag) = (0, millis(500));
    assert_eq!(net.access(pair.peer, Verb::Read(area.place), &mut [0]), Status::Success);
    assert_eq!((net.shortcuts, net[A].device.counters().ub_timeouts), (2, 0));
}

#[test]
fn a_response_whose_memory_is_gone_fails_its_load_and_spares_the_channel() {
    let mut net = Net::new();
    let (pair, area) = (net.pair(Mode::Roi), net[B].area(&[7]));
    net.warm_up(pair);
    for (is_gone, outcome) in [(true, (Status::RemoteAbort, [0])), (false, (Status::Success, [7]))]
    {
        let mut byte = [0];
        net[B].ram.is_gone = is_gone;
        assert_eq!((net.access(pair.peer, Verb::Read(area.place), &mut byte), byte), outcome);
    }
    assert_eq!(net[A].device.counters().ub_timeouts, 0);
}
