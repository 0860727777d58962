//! Unified Bus across namespaces, through its Rust API and `perf`.

use std::io::Read;
use std::net::UdpSocket;
use std::time::Duration;

use anyrdma::ub::{Atomic, Context, GroupPolicy, JettyOptions, Mode, Refusal, Request, Status};
use anyrdma::{Access, Config, Endpoint, Error, LinkChoice, LinkKind, Mtu, Psn, XdpMode};
use anyrdma_lab::{Host, Pair};
use anyrdma_netns_tests::*;
use anyrdma_protocol::wire::ip::{Envelope, Marking};
use anyrdma_protocol::wire::ub::setup::{Kind, Message, Terms};
use anyrdma_protocol::wire::ub::{Outgoing, Tpn};

use crate::bad_packets::raw_socket;

const LINKS: [LinkChoice; 3] = [LinkChoice::Xdp, LinkChoice::Udp, LinkChoice::Shm];

fn context(host: &Host, link: LinkChoice) -> Context {
    open_with(host, |config| config.link = link).domain().ub().unwrap()
}

fn status<T>(outcome: anyrdma::Result<T>) -> Status {
    match outcome {
        Ok(_) => Status::Success,
        Err(Error::UbFailed { status, .. }) => status,
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn perf_verifies_every_operation_and_axis_on_every_link() {
    for (link, link_mtu, path_mtu) in [
        ("xdp", 1500, 1024),
        ("udp", 1500, 1024),
        ("xdp", 9000, 4096),
        ("udp", 9000, 4096),
        ("shm", 0, 4096),
    ] {
        let pair = if link == "shm" {
            pair_for(LinkChoice::Shm)
        } else {
            pair_with(|wiring| wiring.mtu = link_mtu)
        };
        let runs = [
            "write --size 1M --ub-channels 3",
            "read --size 100001 --mode rol --fence",
            "send --size 5001 --mode rot --order so --in-order both",
            "send --lat --mode uno",
            "atomic --order ro --ub-channels 2",
            "load",
            "store --size 1024",
        ];
        for (run, peer) in runs.into_iter().zip([pair.b.ipv4, pair.b.ipv6].into_iter().cycle()) {
            let report =
                perf(&pair, &format!("--link {link}"), &format!("{run} {peer} --protocol ub"));
            let carrier =
                (report["protocol"].as_str(), report["link"].as_str(), report["mtu"].as_u64());
            assert_eq!(carrier, (Some("ub"), Some(link), Some(path_mtu)), "{run}");
        }
    }
}

#[test]
fn loss_loses_no_data_and_selective_retransmission_resends_less() {
    let pair = pair();
    let switch = Switch::between(&pair, 1500);
    for operation in ["write", "read", "send"] {
        let [selective, go_back] = ["selective", "go-back-n"].map(|scheme| {
            switch.lose_one_percent();
            let shared = format!("--ub-retransmit {scheme} --cc none:window=256");
            let report = perf(
                &pair,
                &shared,
                &format!("{operation} {} --protocol ub --size 1M", pair.b.ipv4),
            );
            let (resent, lost) = (report["retransmits"].as_f64().unwrap(), switch.heal());
            assert!(resent > 0.0 && lost > 0, "{report}");
            resent / lost as f64
        });
        assert!(selective < go_back, "{operation}: {selective} against {go_back}");
    }
}

#[test]
fn the_links_and_xdp_modes_talk_to_each_other() {
    type Choice = fn(&mut Config);
    let (udp, native, generic): (Choice, Choice, Choice) = (
        |config| config.link = LinkChoice::Udp,
        |_| {},
        |config| config.xdp_mode = Some(XdpMode::Generic),
    );
    for (near, far) in
        [(udp, native), (native, udp), (udp, generic), (generic, udp), (generic, native)]
    {
        let pair = pair();
        let [a, b] = [(&pair.a, near), (&pair.b, far)]
            .map(|(host, choice)| open_with(host, choice).domain().ub().unwrap());
        let [source, sink, target] =
            [&a, &a, &b].map(|end| end.segment(1 << 20, Access::all()).unwrap());
        source.write(0, &random_bytes(1 << 20, 1));
        let (jfc, remote) = (a.jfc(2).unwrap(), a.import_segment(&target.address()).unwrap());
        let jetty = a.jetty(&jfc, JettyOptions::default()).unwrap();
        jetty.post(Request::write(&source, &remote).relaxed().unsignalled()).unwrap();
        jetty.post(Request::read(&sink, &remote).strong()).unwrap();
        jfc.wait(PATIENCE).unwrap();
        assert!(sink.to_vec() == source.to_vec());
    }
}

#[test]
fn a_pinned_path_holds_without_the_extension() {
    let (pair, capture) = (pair(), tempfile::NamedTempFile::new().unwrap());
    let server = serve(&pair.b, &format!("--capture {}", capture.path().display()));
    let flags =
        "--protocol ub --extension false --paths single:path=7 --lat --size 1K --seconds 0.05";
    Process::run(&mut anyrdma(&pair.a, &format!("perf write {} {flags}", pair.b.ipv4))).success();
    server.finish().success();
    let data = format!("ip.src == {} && udp.length > 1024", pair.a.ipv4);
    let ports = tshark(capture.path(), &data, &["udp.srcport"]);
    let paths = Vec::from_iter(ports.iter().map(|port| port[0].parse::<u16>().unwrap() % 256));
    assert!(!paths.is_empty() && paths.iter().all(|&path| path == 7), "{paths:?}");
}

#[test]
fn both_protocols_work_at_once_on_one_endpoint_and_one_region() {
    for link in LINKS {
        let pair = pair_for(link);
        let [near, far] =
            [&pair.a, &pair.b].map(|host| open_with(host, |config| config.link = link));
        let (a, b) = connect(&near, &far, |_| {});
        let counter = b.domain.ub().unwrap().export(b.region(&[0; 8])).unwrap();
        let (remote, old) =
            (a.domain.ub().unwrap().import_segment(&counter.address()).unwrap(), a.region(&[0; 8]));
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| (0..1000).for_each(|_| _ = remote.fetch_add(0, 1_u64).unwrap()));
            }
            for _ in 0..1000 {
                a.qp.post(anyrdma::Request::fetch_add(&old, counter.remote(), 1)).unwrap();
                a.wait();
            }
        });
        assert_eq!(remote.load::<u64>(0).unwrap(), 3000);
        let counters = far.counters();
        assert!(
            counters.transport.rx_packets >= 1000
                && counters.ub.ub_rx_packets > 2000
                && counters.ub.ub_channels_opened == 1
        );
    }
}

#[test]
fn loads_stores_and_atomics_are_typed_and_say_what_is_wrong() {
    [LinkChoice::Xdp, LinkChoice::Shm].into_iter().for_each(load_store_and_update);
}

fn load_store_and_update(link: LinkChoice) {
    let pair = pair_for(link);
    let (a, b) = (context(&pair.a, link), context(&pair.b, link));
    let segment = b.segment(64, Access::all()).unwrap();
    let remote = a.import_segment(&segment.address().to_string().parse().unwrap()).unwrap();
    remote
        .store(0, -2.5_f64)
        .and(remote.store(9, *b"text"))
        .and(remote.store(16, 0xF0_u16))
        .unwrap();
    assert_eq!((remote.load(0).unwrap(), &segment.to_vec()[9..13]), (-2.5_f64, &b"text"[..]));
    let olds = [
        remote.fetch_add(16, 0x0F_u16),
        remote.fetch_sub(16, 0x100_u16),
        remote.fetch_and(16, 0x0FF0_u16),
        remote.fetch_or(16, 0x1001_u16),
        remote.fetch_xor(16, 0x00FF_u16),
        remote.compare_swap(16, 1, 2_u16),
        remote.compare_swap(16, 0x1F0E, 3_u16),
        remote.swap(16, 4_u16),
        remote.load(16),
    ];
    assert_eq!(
        olds.map(Result::unwrap),
        [0xF0, 0xFF, 0xFFFF, 0x0FF0, 0x1FF1, 0x1F0E, 0x1F0E, 3, 4]
    );

    let before = segment.to_vec();
    assert!(remote.store(61, 1_u32).unwrap_err().to_string().contains("the range"));
    assert!(remote.swap(18, 1_u32).unwrap_err().to_string().contains("aligned"));
    assert_eq!(status(remote.store(u64::MAX, 1_u8)), Status::RemoteAbort);
    assert!(matches!(
        remote.store_bytes(0, &[0; 1025]),
        Err(Error::UbRefused(Refusal::Limit { .. }))
    ));
    assert_eq!(segment.to_vec(), before);
    drop(segment);
    assert_eq!(status(remote.load::<u8>(0)), Status::RemoteAbort);
}

#[test]
fn every_endpoint_of_a_host_gets_its_own_packets() {
    for link in LINKS {
        let pair = pair_for(link);
        let sender = context(&pair.a, link);
        // On `xdp` the first has the rings and the others have sockets. The last is the sender's neighbour.
        let hosts = [&pair.b, &pair.b, &pair.b, &pair.a];
        let receivers = hosts.map(|host| context(host, link));
        for mode in [Mode::Roi, Mode::Uno] {
            let jetty = sender.jetty(&sender.jfc(8).unwrap(), mode.into()).unwrap();
            for (number, receiver) in (0..).zip(&receivers) {
                let (jfc, buffer) =
                    (receiver.jfc(1).unwrap(), receiver.segment(5, Access::LOCAL_WRITE).unwrap());
                let member = receiver.jetty(&jfc, mode.into()).unwrap();
                let group = receiver.jetty_group([&member], GroupPolicy::RoundRobin).unwrap();
                member.receive(0, &buffer).unwrap();
                let to = sender.import_jetty(&group.address()).unwrap();
                jetty.post(Request::send_with_immediate(b"hello", &to, number)).unwrap();
                let done = jfc.wait(PATIENCE).unwrap();
                assert_eq!(
                    (done.immediate, done.source, buffer.to_vec()),
                    (Some(number), Some(jetty.address().name()), b"hello".to_vec())
                );
                let is_socket = link == LinkChoice::Udp || (link == LinkChoice::Xdp && number == 3);
                assert_eq!(to.path().unwrap().link == LinkKind::Udp, is_socket);
            }
        }
    }
}

#[test]
fn a_restarted_peer_is_reported_and_works_again_once_imported() {
    for link in LINKS {
        let pair = pair_for(link);
        let a = context(&pair.a, link);
        let start = || {
            let segment = context(&pair.b, link).segment(8, Access::all()).unwrap();
            let remote = a.import_segment(&segment.address()).unwrap();
            remote.store(0, 7_u8).unwrap();
            (segment, remote)
        };
        let old = start().1;
        let (_segment, new) = start();
        assert!(matches!(status(old.load::<u8>(0)), Status::ChannelReset | Status::PeerRestarted));
        assert!(old.load::<u8>(0).unwrap_err().to_string().contains("import its new"));
        assert_eq!(new.load::<u8>(0).unwrap(), 7);
    }
}

#[test]
fn a_receiver_that_closes_at_once_has_answered() {
    for (mode, link) in [Mode::Roi, Mode::Rol]
        .into_iter()
        .flat_map(|mode| [(mode, LinkChoice::Udp), (mode, LinkChoice::Shm)])
    {
        let pair = pair_for(link);
        let ends = [&pair.a, &pair.b].map(|host| context(host, link));
        let [ours, theirs] = ends.each_ref().map(|end| end.jfc(1).unwrap());
        let (jetty, far) = (
            ends[0].jetty(&ours, mode.into()).unwrap(),
            ends[1].jetty(&theirs, mode.into()).unwrap(),
        );
        let to = ends[0].import_jetty(&far.address()).unwrap();
        if mode.is_bound() {
            jetty
                .bind(&to)
                .and(far.bind(&ends[1].import_jetty(&jetty.address()).unwrap()))
                .unwrap();
        }
        far.receive(0, &ends[1].segment(1, Access::LOCAL_WRITE).unwrap()).unwrap();
        jetty.post(Request::send(b"x", &to)).unwrap();
        theirs.wait(PATIENCE).unwrap();
        drop((far, theirs, ends));
        ours.wait(PATIENCE).unwrap();
    }
}

#[test]
fn a_receiver_that_closes_at_once_has_answered_more_than_its_window_holds() {
    let pair = pair();
    let near = context(&pair.a, LinkChoice::Udp);
    let far =
        open_with(&pair.b, |config| config.cc = "none:window=2".to_owned()).domain().ub().unwrap();
    let (ours, theirs) = (near.jfc(100).unwrap(), far.jfc(100).unwrap());
    let (server, buffer) = (
        far.jetty(&theirs, JettyOptions::default()).unwrap(),
        far.segment(1, Access::all()).unwrap(),
    );
    (0..100).for_each(|_| server.receive(0, &buffer).unwrap());
    let to = near.import_jetty(&server.address()).unwrap();
    let clients: Vec<_> =
        (0..100).map(|_| near.jetty(&ours, JettyOptions::default()).unwrap()).collect();
    clients.iter().for_each(|client| client.post(Request::send(b"x", &to)).unwrap());
    (0..100).for_each(|_| _ = theirs.wait(PATIENCE).unwrap());
    drop((server, buffer, theirs, far));
    (0..100).for_each(|_| _ = ours.wait(PATIENCE).unwrap());
}

#[test]
fn a_flood_of_forged_set_up_requests_leaves_a_channel_working() {
    for link in [LinkChoice::Xdp, LinkChoice::Udp] {
        let pair = pair();
        ip(&pair.b.namespace, "link set eth0 address 02:02:02:02:02:02");
        let far = open_with(&pair.b, |config| config.link = link);
        let (a, b, wire) = (
            context(&pair.a, link),
            far.domain().ub().unwrap(),
            pair.a.namespace.run(raw_socket).unwrap(),
        );
        let segment = b.segment(8, Access::all()).unwrap();
        let (remote, mut random) =
            (a.import_segment(&segment.address()).unwrap(), fastrand::Rng::with_seed(1));
        for round in 0..200_u64 {
            assert_eq!(remote.fetch_add(0, 1_u64).unwrap(), round);
            for _ in 0..100 {
                let (psn, mtu, hold) = (Psn::new(random.u32(..)), far.mtu(), Duration::MAX);
                let terms = Terms {
                    psn,
                    mtu,
                    window: 9,
                    member: 0,
                    offer: None,
                    tag_type: 0,
                    tags: false,
                    is_selective: true,
                    reorders: false,
                    patience: hold,
                    hold,
                };
                let message = Message {
                    kind: Kind::Request(terms),
                    source: Tpn(1 << 16),
                    destination: Tpn(0),
                    echo: psn,
                };
                // Nobody has these addresses, so the answers wait for ARP.
                let envelope = Envelope::new(
                    ([4; 6], [198, 18, 0, random.u8(3..255)].into()),
                    ([2; 6], pair.b.ipv4),
                )
                .unwrap();
                let header = Message::header(a.eid(), b.eid());
                let outgoing = Outgoing::new(&envelope, &header, Message::LEN);
                let (mut frame, marking) =
                    (vec![0; outgoing.frame_len()], Marking { source_port: 9, traffic_class: 0 });
                let filled = outgoing.emit(&mut frame.as_mut_slice().into(), marking, |place| {
                    (&message.to_bytes()[..]).read_exact(place)
                });
                filled.and_then(|()| Ok(rustix::io::write(&wire, &frame)?)).unwrap();
            }
        }
        assert!(far.counters().ub.ub_setups_refused > 0);
        let counters = far.counters();
        assert_eq!(
            (b.channels(), counters.ub.ub_channels_opened, counters.link.dropped_link_stalled),
            (1, 1, 0)
        );
    }
}

#[test]
fn a_blocked_port_fails_in_bounded_time_with_its_cause() {
    let pair = pair();
    let switch = Switch::between(&pair, 1500);
    switch.drop_where("");
    let segment = context(&pair.b, LinkChoice::Udp).segment(1, Access::all()).unwrap();
    let remote = context(&pair.a, LinkChoice::Udp).import_segment(&segment.address()).unwrap();
    assert!(remote.load::<u8>(0).unwrap_err().to_string().contains("UDP port 4792 is open"));
    switch.heal();
    assert_eq!(remote.load::<u8>(0).unwrap(), 0);
}

#[test]
fn what_rules_it_out_is_named_and_leaves_roce_alone() {
    let pair = pair();
    let small = open_with(&pair.a, |config| config.mtu = Mtu::new(512));
    assert!(small.domain().ub().unwrap_err().to_string().contains("path MTU from 1024"));
    let _holder = pair.b.namespace.run(|| UdpSocket::bind("[::]:4792")).unwrap().unwrap();
    let portless: [Endpoint; 2] =
        [(); 2].map(|()| open_with(&pair.b, |config| config.link = LinkChoice::Udp));
    for endpoint in &portless {
        assert!(endpoint.domain().ub().unwrap_err().to_string().contains("UDP port 4792"));
        let (a, b) = connect(&small, endpoint, |_| {});
        let target = b.region(&[0]);
        a.qp.post(anyrdma::Request::write(b"x", target.remote())).unwrap();
        a.wait();
    }
}

#[test]
fn objects_of_different_endpoints_or_peers_do_not_mix() {
    let pair = pair();
    let [a, b, c] = [&pair.a, &pair.b, &pair.b].map(|host| context(host, LinkChoice::Udp));
    let segments = [&b, &c].map(|end| end.segment(8, Access::all()).unwrap());
    let [on_b, on_c] =
        segments.each_ref().map(|segment| a.import_segment(&segment.address()).unwrap());
    let jfc = a.jfc(1).unwrap();
    let (jetty, foreign) = (
        a.jetty(&jfc, JettyOptions::default()).unwrap(),
        b.import_segment(&segments[1].address()).unwrap(),
    );
    for (refusal, advice) in [
        (
            jetty.post(Request::write_with_notify(b"x", &on_b, on_c.at(0), 1)),
            "the peer that it writes to",
        ),
        (jetty.post(Request::write(b"x", &foreign)), "different endpoints"),
        (
            jetty.post(Request::atomic(&segments[0], &on_b, Atomic::Add(1))),
            "no region of this protection domain",
        ),
        (b.jetty(&jfc, JettyOptions::default()).map(drop), "different endpoints"),
        (
            a.export(open(&pair.a).domain().region(1, Access::all()).unwrap()).map(drop),
            "another protection domain",
        ),
    ] {
        assert!(refusal.unwrap_err().to_string().contains(advice), "{advice}");
    }
    assert!(matches!(jfc.wait(Duration::ZERO), Err(Error::Timeout(_))));
}

#[test]
fn the_example_serves_guests_from_anywhere() {
    let Pair { a, b } = &pair();
    let example = |host: &Host| host.namespace.command(built("examples/unified_bus"));
    let mut host = Process::spawn(&mut example(b));
    host.wait_for("open");
    for (line, guest, name) in [(1, a, "first"), (2, b, "second"), (3, a, "third")] {
        let printed = Process::run(example(guest).args([&b.ipv4.to_string(), name])).success();
        assert_eq!(printed, format!("signed line {line} of {line}\n"));
        host.wait_for(&format!("{line}: \"{name}\""));
    }
}
