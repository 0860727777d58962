//! Congestion algorithms and path policies on real packets, through a bridge that misbehaves.

use std::collections::BTreeSet;

use anyrdma_lab::Pair;
use anyrdma_netns_tests::*;
use serde_json::Value;

fn bridged() -> (Pair, Switch) {
    let pair = pair();
    let switch = Switch::between(&pair, 1500);
    (pair, switch)
}

/// A verified run, with the client's report and the packets that it has seen.
fn captured(
    pair: &Pair,
    shared: &str,
    client: &str,
) -> (Value, Vec<Value>, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let report = perf(
        pair,
        shared,
        &format!("{client} {} --capture {}", pair.b.ipv4, file.path().display()),
    );
    (report, decode(file.path()), file)
}

fn count(report: &Value, counter: &str) -> u64 {
    report["counters"][counter].as_u64().unwrap()
}

/// Takes every `stride`th of the combinations.
fn run_under_loss(stride: usize) {
    let (pair, switch) = bridged();
    let mut cases = Vec::new();
    for cc in ["swift", "dcqcn", "eqds", "nscc", "ldcp", "none"] {
        for paths in ["single", "spray", "two-choice", "reps"] {
            for (protocol, link) in [("roce", "xdp"), ("ub", "xdp"), ("roce", "udp"), ("ub", "udp")]
            {
                cases.extend(
                    ["write", "read"].map(|operation| (cc, paths, protocol, link, operation)),
                );
            }
        }
    }
    for (cc, paths, protocol, link, operation) in cases.into_iter().step_by(stride) {
        let client = format!("{operation} {} --protocol {protocol} --size 4M", pair.b.ipv4);
        let mut runs = Vec::new();
        // A busy host can stop one end until the other's timer has resent its whole window.
        let is_thrifty = (0..3).any(|_| {
            switch.lose_one_percent();
            let report = perf(&pair, &format!("--link {link} --cc {cc} --paths {paths}"), &client);
            let (lost, resent) = (switch.heal(), report["retransmits"].as_u64().unwrap());
            assert!(lost > 0, "{cc} {paths}: {report}");
            runs.push(format!("{lost} lost: {report}"));
            // On udp the bridge counts a whole burst as one.
            link == "udp" || (1..=2 * lost).contains(&resent)
        });
        assert!(is_thrifty, "{cc} {paths}: {runs:#?}");
    }
}

#[test]
fn algorithms_and_policies_move_verified_data_under_loss_and_resend_only_that() {
    run_under_loss(11);
}

#[test]
#[ignore = "for make test-long"]
fn every_algorithm_does_so_with_every_policy_protocol_and_link() {
    run_under_loss(1);
}

#[test]
fn data_is_sprayed_over_all_source_ports_and_stays_valid_roce() {
    let pair = pair();
    for (flags, ports) in [
        ("--link xdp --paths spray", 256),
        ("--link udp --paths spray --source-ports 32", 32),
        ("--link xdp --extension off", 1),
    ] {
        let (_, _, file) = captured(&pair, flags, "write --size 4M");
        let writes = tshark(
            file.path(),
            "infiniband.bth.opcode in {6..10} && !_ws.malformed",
            &["udp.srcport"],
        );
        assert!(writes.len() >= 4096);
        assert_eq!(BTreeSet::from_iter(writes).len(), ports, "{flags}");
    }
}

#[test]
fn a_quarter_of_the_source_ports_may_be_dead() {
    let (pair, switch) = bridged();
    for client in ["write", "read", "write --protocol ub"] {
        // Only full packets, so that the set-up, which has one path, gets through.
        switch.drop_where("meta length > 1000 udp sport & 3 == 1");
        let report = perf(&pair, "--link xdp", &format!("{client} {} --size 32M", pair.b.ipv4));
        let packets = report["verified_bytes"].as_u64().unwrap() / 1024;
        assert!((1..packets / 50).contains(&switch.heal()), "{report}");
    }
}

#[test]
fn marks_draw_standard_cnps_from_dcqcn_even_without_the_extension() {
    let (pair, switch) = bridged();
    switch.apply("ip ecn ect0 numgen inc mod 50 0 ip ecn set ce");
    for flags in ["--link xdp --extension off", "--link udp"] {
        let (report, _, file) = captured(&pair, &format!("{flags} --cc dcqcn"), "write --size 4M");
        let cnps = tshark(
            file.path(),
            "infiniband.bth.opcode == 0x81 && udp.length == 40",
            &["frame.number"],
        );
        assert!(
            count(&report, "rp_cnp_handled") > 0
                && cnps.len() as u64 >= count(&report, "rp_cnp_handled"),
            "{report}"
        );
    }
}

#[test]
fn eqds_is_pulled_at_the_receivers_rate_and_resends_what_is_trimmed() {
    let (pair, switch) = bridged();
    // As good as cut short: its ICRC no longer holds.
    switch.apply("meta length > 1000 numgen inc mod 97 0 ip dscp set 62 @th,800,32 set 0");
    for protocol in ["roce", "ub"] {
        let (report, packets, _) = captured(
            &pair,
            "--link xdp --cc eqds --rate 200M",
            &format!("read --size 4M --protocol {protocol}"),
        );
        let trimmed = count(&report, "rx_trimmed") + count(&report, "ub_trimmed");
        assert!(trimmed > 0 && count(&report, "dropped_bad_icrc") == 0, "{report}");
        assert!(report["gbit_per_s"].as_f64().unwrap() < 0.2, "{report}");
        assert!(packets.iter().any(|packet| packet["message"] == "to-sender"));
    }
}

#[test]
fn caqm_asks_in_a_tag_that_xdp_takes_and_wireshark_shows() {
    let pair = pair();
    for flags in ["--xdp-mode native", "--xdp-mode generic --tag-type 0x88b6"] {
        let (report, packets, file) =
            captured(&pair, &format!("{flags} --cc caqm"), "read --size 1M --protocol ub");
        assert!(count(&report, "ub_tagged") >= 1024, "{report}");
        assert!(packets.iter().any(|packet| packet["cetph"].is_string()));
        if !flags.contains("--tag-type") {
            let ours = packets
                .iter()
                .filter(|packet| packet["cci"].is_u64())
                .map(|packet| vec![packet["cci"].to_string()]);
            assert!(ours.eq(tshark(file.path(), "ub_tag && ub.icrc_ok == 1", &["ub_tag.cci"])));
        }
    }
}

#[test]
fn an_algorithm_that_cannot_work_says_why() {
    let pair = pair();
    for (server, client, code, phrase) in [
        ("--link xdp", "write --link xdp --cc caqm", 2, "RoCE lacks"),
        ("--link udp", "write --protocol ub --link udp --cc caqm", 2, "udp link cannot send"),
        (
            "--link udp",
            "write --protocol ub --link xdp --cc caqm",
            1,
            "cannot serve the other's congestion algorithm",
        ),
        (
            "--link xdp --tag-type 0x9000",
            "write --protocol ub --link xdp --cc caqm",
            1,
            "one tag_type",
        ),
        ("--extension off", "write --protocol ub --cc nscc", 1, "cannot serve"),
        ("--extension off", "write --cc eqds --seconds 100", 1, "only standard RoCE"),
    ] {
        let _server = serve(&pair.b, server);
        Process::run(&mut anyrdma(&pair.a, &format!("perf {client} {}", pair.b.ipv4)))
            .assert_failed(code, &[phrase]);
    }
}
