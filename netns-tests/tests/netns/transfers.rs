//! Verified transfers through the command, on every kind of link and network.

use std::process::Command;

use anyrdma::{LinkChoice, Request};
use anyrdma_lab::{Host, Pair};
use anyrdma_netns_tests::*;

const OPERATIONS: [&str; 4] = ["write", "read", "send", "send --lat"];

#[test]
fn the_demo_verifies_every_operation() {
    demonstrate(&[], "xdp");
    demonstrate(&["--link", "shm"], "shm");
}

fn demonstrate(flags: &[&str], link: &str) {
    let reports =
        Process::run(Command::new(built("anyrdma")).args(["demo", "--json"]).args(flags)).json();
    let reports = reports.as_array().unwrap();
    assert_eq!(reports.len(), 7);
    assert!(
        reports
            .iter()
            .all(|report| report["verified_bytes"].as_u64() > Some(0) && report["link"] == link)
    );
}

#[test]
fn perf_keeps_its_contract() {
    let pair = pair();
    for operation in
        OPERATIONS.into_iter().chain(["atomic", "atomic --lat", "write --lat", "read --size 1"])
    {
        let report = perf(
            &pair,
            "--iface eth0 --link xdp --cc swift --paths single",
            &format!("{operation} {} --protocol roce", pair.b.ipv4),
        );
        assert_eq!(
            (report["link"].as_str(), report["xdp_mode"].as_str()),
            (Some("xdp"), Some("native"))
        );
        for key in ["gbit_per_s", "msg_per_s", "rtt_us_p50", "rtt_us_p99"] {
            assert!(report[key].as_f64() > Some(0.0), "{key} in {report}");
        }
        assert!(report["retransmits"].is_u64());
    }
}

fn run_matrix(operations: &[&str], sizes: &[u32]) {
    for (link_mtu, path_mtu) in [(1500, 1024), (3498, 2048), (9000, 4096)] {
        let pair = pair_with(|wiring| wiring.mtu = link_mtu);
        for (mode, peer) in ["native", "generic"]
            .into_iter()
            .flat_map(|mode| [(mode, pair.b.ipv4), (mode, pair.b.ipv6)])
        {
            for (operation, size) in operations
                .iter()
                .flat_map(|operation| sizes.iter().map(move |size| (operation, size)))
            {
                let report = perf(
                    &pair,
                    &format!("--xdp-mode {mode}"),
                    &format!("{operation} {peer} --size {size}"),
                );
                assert_eq!(
                    (report["xdp_mode"].as_str(), report["mtu"].as_u64()),
                    (Some(mode), Some(path_mtu))
                );
            }
        }
    }
}

#[test]
fn both_modes_and_ip_versions_carry_every_path_mtu() {
    run_matrix(&["write", "read"], &[100_001]);
}

#[test]
#[ignore = "the full matrix: run by `make test-long`"]
fn every_operation_and_edge_size_works_in_every_mode() {
    let sizes = [0, 1, 1023, 1024, 1025, 4095, 4096, 4097, 20 << 20];
    run_matrix(&OPERATIONS, &sizes);
    run_in_memory(&OPERATIONS, &sizes);
}

fn run_in_memory(operations: &[&str], sizes: &[u32]) {
    let pair = pair_for(LinkChoice::Shm);
    let mut peers = [pair.b.ipv4, pair.b.ipv6].into_iter().cycle();
    for operation in operations {
        for (size, peer) in sizes.iter().zip(&mut peers) {
            let report = perf(&pair, "--link shm", &format!("{operation} {peer} --size {size}"));
            assert_eq!(
                (report["link"].as_str(), report["mtu"].as_u64()),
                (Some("shm"), Some(4096))
            );
        }
    }
}

#[test]
fn every_operation_works_through_memory_with_no_network() {
    run_in_memory(&OPERATIONS, &[100_001]);
    run_in_memory(&["atomic"], &[8]);
    run_in_memory(
        &["write --stage committed", "write --cc eqds", "read --extension off"],
        &[1 << 20],
    );
}

/// The ICRC and the padding may fall on either side of the boundary between two buffers.
#[test]
fn packets_of_every_length_around_one_buffer_arrive_whole() {
    let pair = pair_with(|wiring| wiring.mtu = 9000);
    let (a, b) = connect(&open(&pair.a), &open(&pair.b), |_| {});
    let sink = b.region(&[0; 4096]);
    for len in (3740..3800).chain([4096]) {
        let bytes = random_bytes(len, len as u64);
        a.qp.post(Request::write(&a.region(&bytes), sink.remote())).unwrap();
        a.wait();
        assert!(sink.to_vec().starts_with(&bytes), "{len} bytes");
    }
}

/// The kernel spreads UDP flows over the sender's queues, and a veth keeps to the same queue.
fn send_on_many_flows(pair: &Pair) {
    let send =
        |_| std::net::UdpSocket::bind("0.0.0.0:0")?.send_to(b"?", (pair.b.ipv4, 4791)).map(drop);
    pair.a.namespace.run(|| (0..64).try_for_each(send)).unwrap().unwrap();
}

#[test]
fn every_receive_queue_has_a_socket() {
    let pair = pair_with(|wiring| wiring.queues = 4);
    let endpoint = open(&pair.b);
    send_on_many_flows(&pair);
    eventually("all have arrived", || endpoint.counters().link.dropped_malformed == 64);
    let statistics =
        Process::run(pair.b.namespace.command("ethtool").args(["-S", "eth0"])).success();
    let busy_queues =
        statistics.lines().filter(|line| line.contains("_xdp_redirect:") && !line.ends_with(" 0"));
    assert_eq!(busy_queues.count(), 4, "{statistics}");
}

#[test]
fn a_queue_added_later_has_no_socket_and_the_xdp_program_logs_that() {
    let pair = pair_with(|wiring| wiring.queues = 4);
    let ethtool = |host: &Host, change| {
        Process::run(host.namespace.command("ethtool").args(["-L", "eth0"]).args(change)).success()
    };
    ethtool(&pair.a, ["tx", "1"]);
    ethtool(&pair.b, ["rx", "1"]);
    let mut server = serve(&pair.b, "-vv");
    ethtool(&pair.b, ["rx", "4"]);
    ethtool(&pair.a, ["tx", "4"]);
    send_on_many_flows(&pair);
    server.wait_for("receive queue 3 has no AF_XDP socket");
}

#[test]
fn an_interface_without_native_xdp_falls_back_to_generic_mode() {
    let pair = pair();
    for command in [
        "address flush dev eth0",
        "link add br0 up numrxqueues 3 type bridge",
        "link set eth0 master br0",
        "address add 198.18.0.1/24 dev br0",
    ] {
        ip(&pair.a.namespace, command);
    }
    let _server = serve(&pair.b, "");
    let client = Process::run(&mut anyrdma(
        &pair.a,
        &format!("perf read {} -v --json --verify --seconds 0.1", pair.b.ipv4),
    ));
    assert!(client.stderr.contains("br0: xdp in generic mode, 3 receive queue(s)"), "{client:?}");
    assert_eq!(client.json()["xdp_mode"], "generic");
}

#[test]
fn one_percent_loss_loses_no_data() {
    let pair = pair();
    let switch = Switch::between(&pair, 1500);
    for operation in ["write --size 1M", "read --size 1M", "send --size 1M"] {
        switch.lose_one_percent();
        let report = perf(&pair, "", &format!("{operation} {}", pair.b.ipv4));
        assert!(switch.heal() > 0 && report["retransmits"].as_u64() > Some(0), "{report}");
    }
}

#[test]
fn a_peer_behind_a_router_is_reached_through_its_gateway() {
    let mut pair = pair();
    let _router = Router::between(&mut pair);
    perf(&pair, "", &format!("write {}", pair.b.ipv4));
}

#[test]
fn the_example_is_short_and_writes_to_its_peer() {
    assert!(include_str!("../../../userspace/anyrdma/examples/write.rs").lines().count() < 40);
    let pair = pair();
    let target = Process::spawn(&mut pair.b.namespace.command(built("examples/write")));
    eventually("it listens", || {
        Process::run(pair.b.namespace.command("ss").arg("-ltn")).success().contains(":7471")
    });
    Process::run(pair.a.namespace.command(built("examples/write")).arg(pair.b.ipv4.to_string()))
        .success();
    assert_eq!(target.finish().success(), "hello, world\n");
}
