//! Several queues, threads and rails.

use std::collections::BTreeSet;
use std::fs;

use anyrdma::Request;
use anyrdma::multipath::PathId;
use anyrdma_lab::Pair;
use anyrdma_netns_tests::*;

use crate::{LINKS, bytes_sent, name, open_as, transfer, under_traffic};

#[test]
fn every_source_port_delivers_on_four_queues_with_two_threads() {
    for mode in ["native", "generic"] {
        let pair = pair_with(|wiring| wiring.queues = 4);
        // A veth receives on the queue that was sent on: a thread's own, or by the hash of a socket.
        for sender in ["link=udp source_ports=256", "threads=2", "threads=4 xdp_mode=generic"] {
            let capture = tempfile::NamedTempFile::new().unwrap();
            let far = open_as(
                &pair.b,
                &format!("xdp_mode={mode} threads=2 capture={}", capture.path().display()),
            );
            let near = open_as(&pair.a, sender);
            let write = |path: u8| {
                let (near, far) =
                    connect(&near, &far, |it| it.paths = Some(format!("single:path={path}")));
                let (source, target) =
                    (near.region(&random_bytes(5000, path.into())), far.region(&[0; 5000]));
                near.qp.post(Request::write(&source, target.remote())).unwrap();
                (near, far, source, target)
            };
            for (near, _far, source, target) in Vec::from_iter((0..=255).map(write)) {
                near.wait();
                assert!(source.to_vec() == target.to_vec());
            }
            let counters = far.counters().link;
            assert_eq!((counters.xdp_no_socket, counters.dropped_bad_icrc), (0, 0));
            // Generic mode leaves a socket's packets to ours.
            assert!(
                counters.xdp_redirected >= 256 * 5 || (mode == "generic" && sender.contains("udp"))
            );
            drop(far);
            let seen =
                tshark(capture.path(), "infiniband.bth.opcode == 6", &["udp.srcport"]).concat();
            let meant = BTreeSet::from_iter(
                (0..=255).map(|path| near.source_port(PathId(path)).to_string()),
            );
            assert_eq!((meant.len(), &meant), (256, &BTreeSet::from_iter(seen)), "{mode} {sender}");
        }
        if mode == "native" {
            let queues =
                Process::run(pair.b.namespace.command("ethtool").args(["-S", "eth0"])).success();
            let redirects =
                Vec::from_iter(queues.lines().filter(|line| line.contains("xdp_redirect:")));
            assert!(
                redirects.len() == 4 && !redirects.iter().any(|line| line.ends_with(" 0")),
                "{queues}"
            );
        }
    }
}

#[test]
fn one_connection_is_split_across_threads_whatever_its_packets_size() {
    for (mtu, settings) in
        [(1500, "--threads 2"), (9000, "--threads 3 --busy-poll on"), (1500, "--busy-poll on")]
    {
        let pair = pair_with(|wiring| (wiring.queues, wiring.mtu) = (4, mtu));
        for operation in ["write", "read", "send --lat", "write --protocol ub"] {
            perf(&pair, settings, &format!("{operation} {}", pair.b.ipv4));
        }
    }
    let pair = pair_with(|wiring| wiring.queues = 4);
    let [near, far] = [&pair.a, &pair.b].map(|host| open_as(host, "threads=2"));
    transfer(&connect(&near, &far, |_| {}), 8 << 20);
    let queues = Process::run(pair.b.namespace.command("ethtool").args(["-S", "eth0"])).success();
    let counts =
        queues.lines().filter_map(|line| line.split_once("xdp_redirect: ")?.1.parse::<u64>().ok());
    assert_eq!(counts.filter(|&count| count > 500).count(), 2, "{queues}");
}

#[test]
fn threads_keep_to_their_cpus_and_more_of_them_than_queues_get_a_warning() {
    let pair = pair_with(|wiring| wiring.queues = 2);
    let own = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..1024).rfind(|&cpu| own.is_set(cpu)).unwrap();
    let server = serve(&pair.b, &format!("--threads 3 --cpus {cpu}"));
    assert!(server.output().contains("3 threads share only 2 receive queue(s)"));
    let is_pinned_shard = |task: &fs::DirEntry| {
        let status = fs::read_to_string(task.path().join("status")).unwrap();
        status.contains("anyrdma-xdp-") && status.contains(&format!("Cpus_allowed_list:\t{cpu}\n"))
    };
    let tasks = || fs::read_dir(format!("/proc/{}/task", server.id())).unwrap().flatten();
    eventually("both shards are pinned", || tasks().filter(is_pinned_shard).count() == 2);
}

/// Each host's first address is also reached through `eth1`.
fn two_rails() -> Pair {
    let pair = pair();
    ip(
        &pair.a.namespace,
        &format!("link add eth1 type veth peer name eth1 netns {}", pair.b.namespace.path()),
    );
    for (host, number) in [(&pair.a, 1), (&pair.b, 2)] {
        ip(&host.namespace, &format!("address add 198.19.0.{number}/24 dev eth1"));
        ip(&host.namespace, "link set eth1 up");
        for interface in ["all", "eth1"] {
            sysctl(&host.namespace, &format!("ipv4/conf/{interface}/rp_filter"), "0");
        }
    }
    pair
}

#[test]
fn losing_either_of_two_rails_fails_no_operation() {
    for link in LINKS {
        let pair = two_rails();
        let settings = format!("link={} iface=eth0 rails=eth1", name(link));
        let [near, far] = [&pair.a, &pair.b].map(|host| open_as(host, &settings));
        under_traffic(&near, &far, |goes_on| {
            for (rail, side) in [("eth1", &pair.a), ("eth0", &pair.b), ("eth0", &pair.a)] {
                for carrier in ["eth0", "eth1"] {
                    let before = bytes_sent(&pair.a, carrier);
                    eventually(&format!("{carrier} carries data"), || {
                        bytes_sent(&pair.a, carrier) > before + (1 << 20)
                    });
                }
                ip(&side.namespace, &format!("link set {rail} down"));
                goes_on();
                ip(&side.namespace, &format!("link set {rail} up"));
            }
        });
    }
}

#[test]
fn a_rail_that_dies_with_its_carrier_on_fails_no_operation() {
    let pair = two_rails();
    let switch = Switch::between(&pair, 1500);
    let [near, far] = [&pair.a, &pair.b].map(|host| open_as(host, "iface=eth0 rails=eth1"));
    under_traffic(&near, &far, |goes_on| {
        eventually("the second rail carries data", || bytes_sent(&pair.a, "eth1") > 1 << 20);
        eventually("and ACKs", || bytes_sent(&pair.b, "eth1") > 1 << 14);
        switch.drop_where("");
        goes_on();
    });
    assert!(switch.heal() > 0);
}
