//! `decode` against the Lua dissector, which was written from the format alone.

use std::collections::BTreeSet;
use std::path::Path;

use anyrdma::ub::{Atomic, GroupPolicy, Mode, Request, Retransmission};
use anyrdma::{Access, LinkChoice};
use anyrdma_netns_tests::*;
use serde_json::Value;

/// Our JSON keys, and the dissector's fields.
const FIELDS: [(&str, &str); 29] = [
    ("opcode", "ub.opcode"),
    ("dest_qp", "ub.dst_tpn"),
    ("psn", "ub.psn"),
    ("msn", "ub.msn"),
    ("last", "ub.last"),
    ("ack_request", "ub.ack_request"),
    ("max_psn", "ub.sack.max_psn"),
    ("bitmap", "ub.sack.bitmap"),
    ("source_eid", "ub.src_eid"),
    ("dest_eid", "ub.dst_eid"),
    ("ta_opcode", "ub.ta.opcode"),
    ("tassn", "ub.ta.tassn"),
    ("jetty", "ub.ta.initiator"),
    ("context", "ub.ta.initiator"),
    ("vendor", "ub.ta.vendor"),
    ("in_order", "ub.ta.complete_in_order"),
    ("retry", "ub.ta.retry"),
    ("target", "ub.ta.target"),
    ("group", "ub.ta.target"),
    ("hint", "ub.ta.hint"),
    ("offset_kib", "ub.ta.offset"),
    ("address", "ub.ta.address"),
    ("token_id", "ub.ta.token_id"),
    ("length", "ub.ta.length"),
    ("token", "ub.ta.token"),
    ("immediate", "ub.ta.immediate"),
    ("notify_value", "ub.ta.notify_value"),
    ("payload", "ub.payload_length"),
    ("icrc_ok", "ub.icrc_ok"),
];

/// Records every operation in every mode, under loss, at both ends' ways of recovering from it.
fn record(file: &Path, link: LinkChoice, is_ipv6: bool) {
    let pair = pair();
    let switch = Switch::between(&pair, 1500);
    let mut a =
        open_with(&pair.a, |config| (config.link, config.capture) = (link, Some(file.into())))
            .domain()
            .ub()
            .unwrap();
    let mut b = open_with(&pair.b, |config| config.ub_retransmit = Retransmission::GoBackN)
        .domain()
        .ub()
        .unwrap();
    if is_ipv6 {
        a.bind(pair.a.ipv6).and(b.bind(pair.b.ipv6)).unwrap();
    }
    let [local, target] = [&a, &b].map(|end| end.segment(300_000, Access::all()).unwrap());
    let remote = a.import_segment(&target.address()).unwrap();
    for mode in Mode::ALL {
        let (jfc, far_jfc) = (a.jfc(16).unwrap(), b.jfc(16).unwrap());
        let (jetty, far) =
            (a.jetty(&jfc, mode.into()).unwrap(), b.jetty(&far_jfc, mode.into()).unwrap());
        let group = b.jetty_group([&far], GroupPolicy::Hint).ok();
        let to =
            a.import_jetty(&group.as_ref().map_or(far.address(), |group| group.address())).unwrap();
        if mode.is_bound() {
            jetty.bind(&to).and(far.bind(&b.import_jetty(&jetty.address()).unwrap())).unwrap();
        }
        let mut requests = vec![Request::send(b"odd", &to).hint(9)];
        if mode != Mode::Uno {
            // A hole in the middle of a long message, on `udp` too, where a burst counts as one packet.
            let port = if mode == Mode::Roi { "a" } else { "b" };
            switch
                .drop_where(&format!("iifname {port} meta length > 1000 numgen inc mod 1000000 2"));
            let atomics =
                [Atomic::Swap, Atomic::Add, Atomic::Sub, Atomic::And, Atomic::Or, Atomic::Xor]
                    .map(|kind| kind(1));
            let atomics = atomics.into_iter().chain([Atomic::CompareSwap { expected: 1, new: 2 }]);
            requests.extend(
                atomics.map(|atomic| Request::atomic(local.slice(..4), remote.at(8), atomic)),
            );
            requests.extend([
                Request::send_with_immediate(local.slice(..3001), &to, u64::MAX)
                    .received_in_order(),
                Request::write_with_immediate(&local, &remote, &to, 5).relaxed(),
                Request::write_with_notify(b"flagged", remote.at(64), remote.at(8), 6).strong(),
                Request::read(&local, &remote),
            ]);
        }
        requests.iter().for_each(|&request| jetty.post(request).unwrap());
        (0..3).for_each(|_| far.receive(0, &target).unwrap());
        requests.iter().for_each(|_| _ = jfc.wait(PATIENCE).unwrap());
    }
    assert!(remote.load::<u8>(300_000).is_err());
}

#[test]
fn tshark_and_decode_agree_on_every_kind_of_packet() {
    for (link, is_ipv6) in [(LinkChoice::Xdp, true), (LinkChoice::Udp, false)] {
        let file = tempfile::NamedTempFile::new().unwrap();
        record(file.path(), link, is_ipv6);
        let ours = decode(file.path());
        let columns = Vec::from_iter(BTreeSet::from(FIELDS.map(|field| field.1)));
        let theirs = tshark(file.path(), "ub && !_ws.malformed && !ub.malformed", &columns);
        assert_eq!(ours.len(), theirs.len());
        let mut compared = BTreeSet::new();
        for (packet, row) in ours.iter().zip(theirs) {
            assert_eq!(packet["icrc_ok"], true, "{packet}");
            for (key, field) in &FIELDS {
                let ours = match &packet[key] {
                    Value::Null => continue,
                    Value::Bool(flag) => u8::from(*flag).to_string(),
                    Value::String(text) => text.clone(),
                    number => number.to_string(),
                };
                assert_eq!(ours, row[columns.binary_search(field).unwrap()], "{key} of {packet}");
                compared.insert(key);
            }
        }
        let missed = Vec::from_iter(FIELDS.iter().filter(|field| !compared.contains(&field.0)));
        assert!(missed.is_empty(), "no packet had {missed:?}");
        let names: BTreeSet<_> =
            ours.iter().map(|packet| packet["name"].as_str().unwrap()).collect();
        let expected = "SETUP TPACK TPNAK TPSACK TAACK SEND SEND_WITH_IMMEDIATE WRITE WRITE_WITH_IMMEDIATE WRITE_WITH_NOTIFY \
            READ READ_RESPONSE COMPARE_SWAP SWAP FETCH_ADD FETCH_SUB FETCH_AND FETCH_OR FETCH_XOR ATOMIC_RESPONSE";
        for name in expected.split_whitespace() {
            assert!(names.contains(&*format!("UB_{name}")), "{name} is not among {names:?}");
        }
    }
}
