//! Our reading and writing of packets, against Wireshark's.

use std::path::{Path, PathBuf};

use anyrdma::{Key, RemoteRegion, Request, Service};
use anyrdma_netns_tests::*;
use serde_json::Value;

/// Our JSON keys, and Wireshark's names for them. It shows both atomics' operand as `swapdt`.
const FIELDS: [(&str, &str); 19] = [
    ("frame", "frame.number"),
    ("source_port", "udp.srcport"),
    ("opcode", "infiniband.bth.opcode"),
    ("dest_qp", "infiniband.bth.destqp"),
    ("psn", "infiniband.bth.psn"),
    ("ack_request", "infiniband.bth.a"),
    ("solicited", "infiniband.bth.se"),
    ("p_key", "infiniband.bth.p_key"),
    ("address", "infiniband.reth.va"),
    ("r_key", "infiniband.reth.r_key"),
    ("length", "infiniband.reth.dmalen"),
    ("syndrome", "infiniband.aeth.syndrome"),
    ("msn", "infiniband.aeth.msn"),
    ("q_key", "infiniband.deth.q_key"),
    ("source_qp", "infiniband.deth.srcqp"),
    ("swap", "infiniband.atomiceth.swapdt"),
    ("compare", "infiniband.atomiceth.cmpdt"),
    ("original", "infiniband.atomicacketh.origremdt"),
    ("immediate", "infiniband.immdt"),
];

fn our_number(packet: &Value, key: &str) -> Option<u64> {
    match key {
        "swap" if packet["add"].is_u64() => packet["add"].as_u64(),
        "compare" if packet["add"].is_u64() => Some(0),
        _ => packet[key].as_u64().or(packet[key].as_bool().map(u64::from)),
    }
}

fn their_number(text: &str, key: &str) -> Option<u64> {
    match (text, text.strip_prefix("0x")) {
        ("", _) => None,
        ("False" | "True", _) => Some((text == "True").into()),
        (_, Some(hex)) => Some(u64::from_str_radix(hex, 16).unwrap()),
        _ => Some(u64::from_str_radix(text, if key == "immediate" { 16 } else { 10 }).unwrap()),
    }
}

/// Checks that `decode` and Wireshark see the same packets with the same fields, and returns them.
fn assert_same_reading(file: &Path) -> Vec<Value> {
    let (ours, theirs) =
        (decode(file), tshark(file, "udp.dstport == 4791", &FIELDS.map(|field| field.1)));
    assert!(!ours.is_empty() && ours.len() == theirs.len(), "{}", file.display());
    for (packet, row) in ours.iter().zip(theirs) {
        assert!(
            packet["icrc_ok"] == true && packet["problem"].is_null(),
            "{}: {packet}",
            file.display()
        );
        for ((key, _), text) in FIELDS.iter().zip(&row) {
            assert_eq!(
                our_number(packet, key),
                their_number(text, key),
                "{key} of {packet} in {}",
                file.display()
            );
        }
    }
    ours
}

fn captures_in(directory: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "pcap")).collect()
}

fn assert_wireshark_has_no_complaint(file: &Path) {
    let complaints = tshark(
        file,
        "!infiniband || _ws.malformed || _ws.expert.severity >= warning",
        &["frame.number", "frame.protocols", "_ws.expert.message"],
    );
    assert_eq!(complaints[..complaints.len().min(5)], [[""; 0]; 0]);
}

#[test]
fn decode_reads_soft_roces_packets_as_wireshark_does() {
    let files = captures_in(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../vectors/rxe")));
    assert_eq!(files.len(), 18);
    files.iter().for_each(|file| drop(assert_same_reading(file)));
}

#[test]
#[ignore = "needs third-party captures: run by `make test-captures CAPTURES=DIRECTORY`"]
fn decode_reads_third_party_captures_as_wireshark_does() {
    let files = captures_in(Path::new(
        &std::env::var_os("CAPTURES").expect("set CAPTURES to a directory of pcap files"),
    ));
    let packets: usize = files.iter().map(|file| assert_same_reading(file).len()).sum();
    assert!(packets > 0);
    println!("{packets} packets in {} files", files.len());
}

#[test]
fn wireshark_understands_what_perf_sends() {
    let (pair, capture) = (pair(), tempfile::NamedTempFile::new().unwrap());
    for run in
        ["write --verify", "read --size 3001", "send --size 2501", "send --lat --verify", "atomic"]
    {
        let _server = serve(&pair.b, "");
        Process::run(
            anyrdma(&pair.a, &format!("perf {run} {} --seconds 0.001 --capture", pair.b.ipv4))
                .arg(capture.path()),
        )
        .success();
        assert_wireshark_has_no_complaint(capture.path());
    }
}

#[test]
fn wireshark_understands_every_opcode_that_we_send() {
    for (ipv6, extension) in [(false, false), (true, false), (false, true)] {
        let (pair, capture) = (
            pair_with(|wiring| wiring.mtu = if ipv6 { 9000 } else { 1500 }),
            tempfile::NamedTempFile::new().unwrap(),
        );
        for host in [&pair.a, &pair.b].into_iter().filter(|_| ipv6) {
            ip(&host.namespace, "-4 address flush dev eth0");
        }
        send_every_opcode(
            &open_with(&pair.a, |config| config.capture = Some(capture.path().to_owned())),
            &open_with(&pair.b, |config| config.extension = extension),
        );
        assert_wireshark_has_no_complaint(capture.path());
        let packets = assert_same_reading(capture.path());
        let seen = |key: &str| {
            packets
                .iter()
                .filter_map(|packet| packet[key].as_u64())
                .collect::<std::collections::BTreeSet<_>>()
        };
        assert_eq!(
            seen("opcode"),
            (0x00..=0x14).chain(0x20..=0x2B).chain([0x64, 0x65, 0xDA]).collect()
        );
        assert!(seen("syndrome").is_superset(&[0x1F, 0x2C, 0x62].into()));
    }
}

fn send_every_opcode(near: &anyrdma::Endpoint, far: &anyrdma::Endpoint) {
    let bytes = random_bytes(2 * near.mtu().bytes() as usize + 101, 1);
    for service in [Service::Uc, Service::Rc] {
        let (a, b) = connect(near, far, |options| {
            (options.service, options.traffic_class) = (service, 26 << 2)
        });
        let (local, remote) = (a.region(&bytes), b.region(&bytes));
        let exchange = |request, uses_receive| {
            if uses_receive {
                b.qp.receive(0, &remote).unwrap();
            }
            a.qp.post(request).unwrap();
            a.wait();
        };
        for data in [local.slice(..), local.slice(..203)] {
            exchange(Request::send(data), true);
            exchange(Request::send(data).immediate(0x0102_0304).solicited(), true);
            exchange(Request::write(data, remote.remote()), false);
            exchange(Request::write(data, remote.remote()).immediate(5), true);
            if service == Service::Rc {
                exchange(Request::read(data, remote.remote()), false);
            }
        }
        if service == Service::Rc {
            exchange(Request::fetch_add(local.slice(..8), remote.remote(), 3), false);
            exchange(Request::compare_swap(local.slice(..8), remote.remote(), 1, 2), false);
            a.qp.post(Request::send(local.slice(100..300))).unwrap();
            eventually("an RNR NAK comes", || near.counters().transport.rnr_nak_retry_err > 0);
            b.qp.receive(0, &remote).unwrap();
            a.wait();
            a.qp.post(Request::read(&local, RemoteRegion { key: Key(1), ..remote.remote() }))
                .unwrap();
            a.completions.wait(PATIENCE).unwrap_err();
        }
    }
    let a = End::new(near, |options| options.service = Service::Ud);
    let destination = a.qp.destination(far.addresses()[0], anyrdma::Qpn::new(99), 7).unwrap();
    let datagram = Request::send_to(&bytes[..62], &destination);
    for request in [datagram, datagram.immediate(6)] {
        a.qp.post(request).unwrap();
        a.wait();
    }
}
