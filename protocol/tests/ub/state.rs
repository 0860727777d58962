//! Connection state, as heap bytes: what dropping a device gives back, less what its queues took.
//!
//! `cargo test --test ub state -- --include-ignored --nocapture` prints the figures.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use anyrdma_protocol::congestion;
use anyrdma_protocol::memory::Access;
use anyrdma_protocol::multipath;
use anyrdma_protocol::roce::{
    self, Capacity, Peer, QpSpec, ReceiveSettings, Receives, RouteId, SendSettings, Transition,
};
use anyrdma_protocol::ub::*;
use anyrdma_protocol::wire::roce::{Psn, Qpn, Service};

use crate::host::*;
use crate::network::*;

thread_local!(static FREED: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED.set(FREED.get().wrapping_add(layout.size()));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn heap_of<T>(value: T) -> usize {
    let before = FREED.get();
    drop(value);
    FREED.get().wrapping_sub(before)
}

const DEPTH: u32 = 16;

/// As an endpoint has them.
fn with_defaults(settings: &mut Settings) {
    settings.congestion = congestion::Registry::default().build(congestion::DEFAULT).unwrap();
    settings.paths = multipath::Registry::default().build(multipath::DEFAULT).unwrap();
    settings.tuning.extension = true;
}

/// Jetties, each with a send queue and a receive queue of its own.
fn jetties(
    device: &mut Device,
    mode: Mode,
    count: usize,
    depth: u32,
) -> (JfcId, Vec<(Recipient, JfrId)>) {
    let jfc = device.create_jfc(64 * depth).unwrap();
    let one = |_| {
        let (mut spec, jfr) =
            (JettySpec::new(DOMAIN, jfc, depth), device.create_jfr(DOMAIN, jfc, depth).unwrap());
        (spec.mode, spec.jfr) = (mode, Some(jfr));
        (device.create_jetty(spec).unwrap(), jfr)
    };
    (jfc, (0..count).map(one).collect())
}

fn bare_device() -> Device {
    Device::new(1, [0xAA; 16], settings()).unwrap()
}

/// The state of a host on which each of `n` applications has sent to each of `n` peers, and heard
/// from it. An application has one jetty, or in the bound modes one per peer.
fn unified_bus(mode: Mode, n: usize) -> usize {
    let mut net = Net::with(1 + n, with_defaults);
    net.is_traced = false;
    net.hosts.iter_mut().for_each(|host| host.ram.is_quiet = true);
    let mut settings = settings();
    with_defaults(&mut settings);
    let (per_application, device) =
        (if mode.is_bound() { n } else { 1 }, Device::new(1, [0xAA; 16], settings).unwrap());
    net[A].device = device;
    let (jfc, ours) = jetties(&mut net[A].device, mode, n * per_application, DEPTH);
    net[A].jfc = jfc;
    let theirs: Vec<_> = (1..=n)
        .map(|peer| {
            let (jfc, jetties) = jetties(&mut net[peer].device, mode, per_application, DEPTH);
            net[peer].jfc = jfc;
            (jetties, net.import(A, peer), net.import(peer, A))
        })
        .collect();
    let areas: Vec<_> = net.hosts.iter_mut().map(|host| host.area(&[1; 8])).collect();

    // In each round every application talks to another peer, and all of them at once.
    for round in 0..n {
        for (application, peer) in (0..n).zip((0..n).cycle().skip(round)) {
            let (jetties, there, back) = &theirs[peer];
            let ends = [
                (A, ours[application * per_application + peer % per_application], *there),
                (1 + peer, jetties[application % per_application], *back),
            ];
            for [(host, (jetty, jfr), to), (_, (partner, _), _)] in [ends, [ends[1], ends[0]]] {
                let Host { device, regions, .. } = &mut net[host];
                if mode.is_bound() {
                    device.bind(jetty.id, to, &partner).unwrap();
                }
                device.post_receive(regions, jfr, 0, &[areas[host].local]).unwrap();
                net.post_on(host, jetty.id, to, send(0, areas[host], partner)).unwrap();
            }
            if application % 256 == 255 || application + 1 == n {
                net.run_for(6 * LATENCY + Duration::from_micros(200));
            }
        }
        for (index, host) in net.hosts.iter_mut().enumerate() {
            let done = std::mem::take(&mut host.completions);
            assert!(
                done.len() == if index == A { 2 * n } else { 2 }
                    && done.iter().all(|it| it.1.status == Status::Success)
            );
        }
    }
    // Both ends have started at once, so each pair has a second channel until that is released.
    for _ in 0..if mode == Mode::Uno { 0 } else { 4 } {
        net.run_for(Duration::from_secs(10));
        for (_, peer, _) in &theirs {
            let nothing = Place { address: 0, room: 0, token_id: 0, token: 0 };
            assert_eq!(net.access(*peer, Verb::Read(nothing), &mut []), Status::Success);
        }
    }
    net.run_for(Duration::from_secs(3));
    assert_eq!(net[A].device.channels(), (if mode == Mode::Uno { 0 } else { n }, 0));

    let unused = |depth| {
        let mut device = bare_device();
        jetties(&mut device, mode, n * per_application, depth);
        heap_of(device)
    };
    heap_of(std::mem::replace(&mut net[A].device, bare_device())) - (unused(DEPTH) - unused(0))
}

/// The same for RC, with a connected queue pair for each application and peer, and no queues at all.
fn reliable_connections(n: usize) -> usize {
    let (mut device, mut settings) = (roce::Device::new(1, WINDOW), settings());
    with_defaults(&mut settings);
    device.tune(settings.tuning.clone());
    let (cq, none) = (device.create_cq(1).unwrap(), Capacity { depth: 0, segments: 0 });
    for number in 0..n * n {
        let (congestion, paths) = (settings.congestion.clone(), settings.paths.clone());
        let spec = QpSpec {
            service: Service::Rc,
            domain: DOMAIN,
            send_cq: cq,
            receive_cq: cq,
            sends: none,
            max_inline: 0,
            receives: Receives::Own(none),
            congestion,
            paths,
        };
        let (qpn, psn) = (device.create_qp(spec).unwrap(), Psn::new(0));
        let peer =
            Peer { route: RouteId((number % n) as u32), ip: ip(number % n), qpn: Qpn::new(2) };
        for transition in [
            Transition::Init { access: Access::REMOTE, q_key: 0 },
            Transition::ReadyToReceive(ReceiveSettings::new(Some(peer), settings.mtu, psn)),
            Transition::ReadyToSend(SendSettings::new(psn)),
        ] {
            device.modify_qp(qpn, transition).unwrap();
        }
    }
    heap_of(device)
}

fn assert_doubles_at_most(n: usize) -> [usize; 2] {
    let [small, large] = [n, 2 * n].map(|n| unified_bus(Mode::Roi, n));
    println!("ROI: {n} x {n}: {small} B; {0} x {0}: {large} B", 2 * n);
    assert!(large as f64 <= 2.2 * small as f64);
    [small, large]
}

#[test]
fn roi_grows_with_the_sum_of_jetties_and_peers() {
    assert_doubles_at_most(128);
}

#[test]
#[ignore = "for make test-long"]
fn a_thousand_jetties_and_a_thousand_peers_take_under_2_mib() {
    assert!(assert_doubles_at_most(512)[1] < 2 << 20);
}

#[test]
#[ignore = "for make test-long"]
fn twice_as_many_of_both_take_twice_as_much() {
    assert_doubles_at_most(1024);
}

#[test]
fn the_bound_modes_and_rc_grow_with_the_product() {
    let figures =
        |n| Mode::ALL.map(|mode| unified_bus(mode, n)).into_iter().chain([reliable_connections(n)]);
    let names = ["ROI", "ROT", "ROL", "UNO", "RC"];
    for ((name, growth), (small, large)) in
        names.into_iter().zip([2.0, 4.0, 4.0, 2.0, 4.0]).zip(figures(64).zip(figures(128)))
    {
        println!("{name}: 64 x 64: {small} B; 128 x 128: {large} B");
        assert!((0.85..1.1).contains(&(large as f64 / small as f64 / growth)), "{name}");
    }
}
