//! The `udp` link.

use std::collections::HashSet;
use std::net::UdpSocket;

use anyrdma::{Endpoint, LinkChoice, Request};
use anyrdma_lab::{Host, Pair};
use anyrdma_netns_tests::*;

fn open_udp(host: &Host, buffer: Option<u32>) -> Endpoint {
    open_with(host, |config| (config.link, config.socket_buffer) = (LinkChoice::Udp, buffer))
}

#[test]
fn it_is_chosen_on_a_veth_and_carries_every_operation_at_every_mtu() {
    for (link_mtu, path_mtu) in [(1500, 1024), (9000, 4096)] {
        let pair = pair_with(|wiring| wiring.mtu = link_mtu);
        for (operation, peer) in [
            ("write", pair.b.ipv4),
            ("read", pair.b.ipv6),
            ("send --size 99", pair.b.ipv4),
            ("atomic", pair.b.ipv6),
            ("send --lat", pair.b.ipv4),
        ] {
            let report = perf(&pair, "--link auto", &format!("{operation} {peer}"));
            assert_eq!(
                (report["link"].as_str(), report["mtu"].as_u64()),
                (Some("udp"), Some(path_mtu))
            );
        }
    }
}

#[test]
fn it_works_on_loopback_and_under_loss() {
    let pair = pair();
    let alone = Pair { a: pair.a.clone(), b: pair.a.clone() };
    perf(&alone, "--link auto", "write 127.0.0.1");
    perf(&alone, "--link auto --iface lo", "read ::1");
    let switch = Switch::between(&pair, 1500);
    switch.drop_where("numgen inc mod 23 { 3, 16 }");
    assert!(
        perf(&pair, "--link udp", &format!("write {}", pair.b.ipv4))["retransmits"].as_u64()
            > Some(0)
    );
}

/// The `xdp` end sees the real headers, and solves for nothing.
#[test]
fn each_segment_of_a_burst_is_sealed_for_the_id_that_the_kernel_gives_it() {
    let (pair, file) = (pair(), tempfile::NamedTempFile::new().unwrap());
    let far = open_with(&pair.b, |config| config.capture = Some(file.path().into()));
    let (a, b) = connect(&open_udp(&pair.a, None), &far, |options| options.traffic_class = 0x60);
    let (local, remote) = (a.region(&random_bytes(40_000, 1)), b.region(&[0; 40_000]));
    a.qp.post(Request::write(&local, remote.remote())).unwrap();
    a.wait();
    assert!(remote.to_vec() == local.to_vec() && far.counters().link.dropped_bad_icrc == 0);
    drop((b, remote, far));
    let rows = tshark(file.path(), "ip.src == 198.18.0.1", &["ip.id", "ip.dsfield", "ip.flags.df"]);
    assert!(
        rows.iter().any(|row| row[0] == "0x0020")
            && rows.iter().all(|row| row[1..] == ["0x60", "1"]),
        "{rows:?}"
    );
}

/// Each burst costs a system call, and its segments count their IP IDs up from 0.
#[test]
fn a_sprayed_write_of_64_kib_leaves_in_two_bursts_also_with_a_short_tail() {
    [64 << 10, (64 << 10) + 48].into_iter().for_each(assert_two_bursts_a_write);
}

fn assert_two_bursts_a_write(len: usize) {
    let (pair, file) = (pair(), tempfile::NamedTempFile::new().unwrap());
    let near = open_with(&pair.a, |config| {
        (config.link, config.cc) = (LinkChoice::Udp, "none".into());
        config.capture = Some(file.path().into());
    });
    let (a, b) = connect(&near, &open_udp(&pair.b, None), |_| {});
    let (local, remote) = (a.region(&random_bytes(len, 1)), b.region(&vec![0; len]));
    for _ in 0..10 {
        a.qp.post(Request::write(&local, remote.remote())).unwrap();
        a.wait();
    }
    drop((a, local, near));
    let fields = ["infiniband.bth.psn", "ip.id"];
    let mut rows = tshark(file.path(), "infiniband.bth.opcode in {6..8}", &fields);
    // A busy host may make it resend. The first WRITE also waits for the extension to be agreed.
    let mut seen = HashSet::new();
    rows.retain(|row| seen.insert(row[0].clone()));
    let bursts = |write: &[Vec<String>]| write.iter().filter(|row| row[1] == "0x0000").count();
    assert_eq!(rows.chunks(len.div_ceil(1024)).skip(1).map(bursts).collect::<Vec<_>>(), [2; 9]);
}

#[test]
fn congestion_marks_come_through_the_socket() {
    let pair = pair();
    let switch = Switch::between(&pair, 1500);
    // `ip6 ecn set` writes a single byte, which some kernels refuse.
    let rules = "add table bridge t; add chain bridge t c { type filter hook forward priority 0; }; \
        add rule bridge t c udp dport 4791 ip ecn set ce; add rule bridge t c udp dport 4791 ether type ip6 @nh,0,16 set 0x6030";
    nft(&switch.namespace, rules);
    // Without the extension, each WRITE is the only packet.
    let [near, far] = [&pair.a, &pair.b].map(|host| {
        open_with(host, |config| (config.link, config.extension) = (LinkChoice::Udp, false))
    });
    for (count, ours, theirs) in [(1, pair.a.ipv4, pair.b.ipv4), (2, pair.a.ipv6, pair.b.ipv6)] {
        let (mut a, mut b) =
            (End::new(&near, |options| options.timeout = None), End::new(&far, |_| {}));
        a.qp.bind(ours).and(b.qp.bind(theirs)).unwrap();
        a.qp.connect(&b.qp.address()).and(b.qp.connect(&a.qp.address())).unwrap();
        let target = b.region(&[0]);
        a.qp.post(Request::write(b"x", target.remote())).unwrap();
        a.wait();
        assert_eq!(far.counters().transport.np_ecn_marked_roce_packets, count);
    }
}

#[test]
fn many_connections_do_not_overflow_a_stock_receive_buffer() {
    let pair = pair();
    let (near, far) = (open_udp(&pair.a, Some(212_992)), open_udp(&pair.b, Some(212_992)));
    let ends: Vec<_> = (0..64).map(|_| connect(&near, &far, |_| {})).collect();
    let regions: Vec<_> =
        ends.iter().map(|(a, b)| (a.region(&[1; 1 << 18]), b.region(&[0; 1 << 18]))).collect();
    for ((a, _), (local, remote)) in ends.iter().zip(&regions) {
        a.qp.post(Request::write(local, remote.remote())).unwrap();
    }
    ends.iter().for_each(|(a, _)| _ = a.wait());
    assert!(regions.iter().all(|(_, remote)| remote.to_vec() == [1; 1 << 18]));
    assert!(ends.iter().all(|(a, _)| a.qp.status().unwrap().window.unwrap() <= 212_992 / 2304));
}

#[test]
fn junk_is_counted_and_harms_nothing() {
    let pair = pair();
    let (near, far) = (open_udp(&pair.a, None), open_udp(&pair.b, None));
    let (a, b) = connect(&near, &far, |_| {});
    let socket = pair.a.namespace.run(|| UdpSocket::bind("[::]:0")).unwrap().unwrap();
    let dropped = || {
        far.counters()
            .iter()
            .filter(|counter| counter.0.starts_with("dropped"))
            .map(|counter| counter.1)
            .sum::<u64>()
    };
    let mut random = fastrand::Rng::with_seed(1);
    for count in 1..=600 {
        let mut junk =
            random_bytes([0, 3, 12, 16, 280, 1040, 9000, 60_000][random.usize(..8)], count);
        // Half of it is plausible: a SEND for this process, or for queue pair 1.
        if let Some(start) = junk.first_chunk_mut::<8>().filter(|_| random.bool()) {
            *start = [[4, 0, 0xFF, 0xFF, 0, 1, 0, 0], [0x64, 0, 0xFF, 0xFF, 0, 0, 0, 1]]
                [random.usize(..2)];
        }
        socket
            .send_to(&junk, (if random.bool() { pair.b.ipv4 } else { pair.b.ipv6 }, 4791))
            .unwrap();
        eventually("it is counted", || dropped() == count);
    }
    let target = b.region(&[0; 4]);
    a.qp.post(Request::write(b"fine", target.remote())).unwrap();
    a.wait();
    assert!(far.counters().link.dropped_bad_icrc > 50 && target.to_vec() == b"fine");
}
