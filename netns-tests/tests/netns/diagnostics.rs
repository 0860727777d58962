//! Each thing that can be wrong gives one message with the cause and the fix.

use std::net::TcpStream;

use anyrdma::{Mtu, Psn, QpAddress, Qpn};
use anyrdma_lab::{Host, Pair};
use anyrdma_netns_tests::*;
use rustix::process::Signal;

fn run(host: &Host, arguments: &str) -> Finished {
    Process::run(&mut anyrdma(host, arguments))
}

#[test]
fn each_missing_capability_is_named() {
    let pair = pair();
    for (held, missing) in [
        ("", "CAP_NET_ADMIN, CAP_NET_RAW, CAP_BPF,"),
        (",+net_admin,+net_raw", "needs CAP_BPF,"),
        (",+net_admin,+bpf", "needs CAP_NET_RAW,"),
    ] {
        Process::run(&mut restricted(&pair.a, held, 0, "perf serve --link xdp"))
            .assert_failed(1, &[missing, "setcap"]);
    }
    Process::run(&mut restricted(&pair.a, "", 0, "demo"))
        .assert_failed(1, &["CAP_SYS_ADMIN", "sudo"]);
}

#[test]
fn the_documented_capabilities_are_enough_unless_memlock_is_low() {
    let pair = pair();
    let needed = ",+net_admin,+net_raw,+bpf";
    Process::run(&mut restricted(&pair.b, needed, 64 << 10, "perf serve"))
        .assert_failed(1, &["2560 KiB", "memlock limit is 64 KiB", "ulimit -l"]);
    let mut server = Process::spawn(&mut restricted(&pair.b, needed, 8 << 20, "perf serve -vv"));
    server.wait_for("waiting for a client");
    run(&pair.a, &format!("perf write {} --verify --seconds 0.1", pair.b.ipv4)).success();
    server.finish().success();
}

#[test]
fn an_unusable_interface_is_named() {
    let Pair { a, .. } = &pair();
    run(a, "perf serve --iface eht0").assert_failed(2, &["\"eht0\"", "did you mean `eth0`"]);
    run(a, "perf serve --iface lo").assert_failed(1, &["lo is not an Ethernet interface"]);
    run(a, "perf serve --mtu 2048")
        .assert_failed(2, &["eth0 has MTU 1500", "ip link set eth0 mtu 2132"]);
    run(a, "perf serve --xdp-mode zero-copy")
        .assert_failed(1, &["zero-copy mode: Operation not supported", "xdp_mode"]);
    run(a, "perf serve --capture /nowhere/file").assert_failed(1, &["capture file /nowhere/file"]);
    ip(&a.namespace, "link add eth1 type veth peer name eth2");
    run(a, "perf serve --iface eth1").assert_failed(1, &["eth1 is down", "ip link set eth1 up"]);
    ip(&a.namespace, "link set eth1 up");
    run(a, "perf serve --iface eth1")
        .assert_failed(1, &["eth1 has no IP address", "ip address add"]);
    ip(&a.namespace, "address add 198.19.0.1/24 dev eth1");
    run(a, "perf serve").assert_failed(2, &["(eth0, eth1)", "--iface"]);
}

#[test]
fn another_programs_xdp_is_left_to_it() {
    let pair = pair();
    ip(&pair.b.namespace, "link add br0 up type bridge");
    ip(&pair.b.namespace, "address add 198.19.0.2/24 dev br0");
    let why_udp = || serve(&pair.b, "--link auto --iface br0 -v").output();
    assert!(why_udp().contains("using udp, because br0 does not take AF_XDP"));
    attach_foreign_xdp(&pair.b.namespace, "br0");
    assert!(why_udp().contains("using udp, because it already has an XDP program"));
    run(&pair.b, "perf serve --iface br0")
        .assert_failed(1, &["br0 already has another program's XDP", "--link udp"]);
    assert!(ip(&pair.b.namespace, "link show br0").contains("xdpgeneric"));
}

#[test]
fn an_unreachable_peer_is_explained() {
    let Pair { a, b } = &pair();
    run(a, "perf write 198.19.0.1").assert_failed(1, &["no route", "ip route add 198.19.0.1"]);
    run(a, "perf write 198.19.0.1 --iface eth0")
        .assert_failed(1, &["no route", "ip route add 198.19.0.1"]);

    run(a, "perf write 198.18.0.9").assert_failed(1, &["does not answer", "check the address"]);
    run(a, &format!("perf write {}", b.ipv4))
        .assert_failed(1, &["nothing listens", "anyrdma perf serve"]);
}

#[test]
fn connecting_explains_what_the_kernel_cannot_reach() {
    let pair = pair();
    ip(&pair.a.namespace, &format!("route add 198.19.1.0/24 via {} mtu 600", pair.b.ipv4));
    let end = End::new(&open(&pair.a), |_| {});
    for (peer, advice) in [
        ("198.19.0.1", "no route"),
        ("198.18.0.9", "does not answer ARP on eth0"),
        ("198.19.1.1", "route has MTU 600"),
        ("198.18.0.255", "single host"),
        ("2001:2::2", "one IP version"),
    ] {
        let address = QpAddress::new(peer.parse().unwrap(), Qpn::new(17), Psn::new(0), Mtu::MAX);
        let message = end.qp.connect(&address).unwrap_err().to_string();
        assert!(message.contains(advice), "{message}");
    }
}

#[test]
fn unequal_mtus_at_the_ends_get_one_warning_and_the_smaller_one() {
    let pair = pair();
    ip(&pair.a.namespace, "link set eth0 mtu 9000");
    for (client, server) in [(&pair.a, &pair.b), (&pair.b, &pair.a)] {
        let _server = serve(server, "");
        let finished =
            run(client, &format!("perf write {} --verify --seconds 0.1 --json", server.ipv4));
        let [warning] = finished.stderr.lines().collect::<Vec<_>>()[..] else {
            panic!("{finished:?}")
        };
        assert!(
            ["unequal MTUs", "4096", "1024", "ip link set"]
                .iter()
                .all(|phrase| warning.contains(phrase)),
            "{warning}"
        );
        assert_eq!(finished.json()["mtu"], 1024);
    }
}

#[test]
fn a_small_mtu_on_the_way_or_a_blocked_port_is_explained() {
    let pair = pair();
    let switch = Switch::between(&pair, 9000);
    ip(&switch.namespace, "link set dev b mtu 1500");
    let server = serve(&pair.b, "");
    run(&pair.a, &format!("perf write {}", pair.b.ipv4))
        .assert_failed(1, &["ping -M do -s 4128 198.18.0.2", "MTU on the way"]);
    server.finish().assert_failed(1, &["the client failed", "MTU on the way"]);
    perf(&pair, "--mtu 1024", &format!("write {}", pair.b.ipv4));

    switch.drop_where("");
    let _server = serve(&pair.b, "");
    run(&pair.a, &format!("perf atomic {}", pair.b.ipv4))
        .assert_failed(1, &["never answered", "UDP port 4791"]);
}

#[test]
fn a_peer_that_dies_or_freezes_in_mid_run_is_reported() {
    for (signal, kills_server, phrase) in [
        (Signal::KILL, true, "the server went away"),
        (Signal::KILL, false, "the client went away"),
        (Signal::STOP, true, "the peer has stopped answering"),
        (Signal::STOP, false, "the client has not answered"),
    ] {
        let (pair, capture) = (pair(), tempfile::NamedTempFile::new().unwrap());
        let server = serve(&pair.b, &format!("--capture {}", capture.path().display()));
        let client = Process::spawn(&mut anyrdma(
            &pair.a,
            &format!("perf write {} --size 64 --seconds 60", pair.b.ipv4),
        ));
        eventually("data flows", || capture.as_file().metadata().unwrap().len() > 200_000);
        let (mut victim, survivor) = if kills_server { (server, client) } else { (client, server) };
        victim.signal(signal);
        survivor.finish().assert_failed(1, &[phrase, "check"]);
    }
}

#[test]
fn a_stray_connection_does_not_use_up_the_server() {
    let pair = pair();
    let server = serve(&pair.b, "");
    for junk in [&b""[..], b"GET / HTTP/1.1\r\n\r\n", &[b'['; 100_000]] {
        let mut stray =
            pair.a.namespace.run(|| TcpStream::connect((pair.b.ipv4, 18516))).unwrap().unwrap();
        let _ = std::io::Write::write_all(&mut stray, junk);
    }
    run(&pair.a, &format!("perf write {} --seconds 0.1", pair.b.ipv4)).success();
    assert_eq!(server.finish().stderr.matches("ignoring a connection").count(), 3);
}
