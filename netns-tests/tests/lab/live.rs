//! `lab run --live`.

use anyrdma_netns_tests::*;
use serde_json::Value;

use crate::{Desk, verified};

const SMALL: &str = "--live --json --seeds 1 --scale 4";

fn run(desk: &Desk, arguments: &str, bytes: u64) -> Vec<Value> {
    let rows = verified(&Process::run(&mut desk.lab(&format!("run {arguments}"))), bytes);
    for row in &rows {
        assert!(
            row["fct_us_max"].as_f64() > row["ideal_us"].as_f64(),
            "the switch has beaten its own rate: {row}"
        );
    }
    rows
}

#[test]
fn three_algorithms_cross_a_bottleneck_and_wireshark_sees_their_signals() {
    let desk = Desk::new(Launcher::new(Setting::Xdp));
    let rows = run(
        &desk,
        &format!("live-incast.toml {SMALL} --set workload.flow_bytes=1MB --capture all.pcap"),
        4_000_000,
    );
    assert!(rows.iter().map(|row| [&row["variant"], &row["link"]]).eq([
        ["dcqcn", "xdp"],
        ["eqds", "xdp"],
        ["caqm", "xdp"]
    ]));
    let capture = desk.directory().join("all.pcap");
    let count = |filter| tshark(&capture, filter, &["frame.number"]).len();
    for signal in [
        "ip.dsfield.ecn == 3 && infiniband.bth.opcode == 7",
        "infiniband.bth.opcode == 129",
        "ip.dsfield.dscp == 62 && udp.length == 24",
        "ub_tag.congested == 1 && udp.dstport == 4792",
    ] {
        assert!(count(signal) > 0, "{signal}");
    }
    assert_eq!(count("ip.checksum.status != 1"), 0);
    let decoded =
        Process::run(desk.launcher.anyrdma(&desk.host).arg("decode").arg(&capture)).stdout;
    assert!(decoded.contains("message=to-sender"), "no pulls");
}

#[test]
fn the_example_plugin_runs_live_and_is_in_the_report() {
    let desk =
        Desk::new(Launcher::from(Setting::Xdp, &built("anyrdma").with_file_name("../aimd/debug")));
    std::fs::write(desk.directory().join("e.toml"), "source_ports = 16\nring_frames = 2048")
        .unwrap();
    let rows = run(
        &desk,
        &format!(
            "live-incast.toml {SMALL} --cc aimd,eqds --set workload.flow_bytes=500kB --config e.toml --out out"
        ),
        2_000_000,
    );
    assert!(rows[0]["variant"] == "aimd" && rows[0]["marks"].as_u64() > Some(0));
    assert!(
        std::fs::read_to_string(desk.directory().join("out/report.html"))
            .unwrap()
            .contains("<bdi>aimd</bdi>")
    );
    let saved = std::fs::read(desk.directory().join("out/results.json")).unwrap();
    let used = &serde_json::from_slice::<Value>(&saved).unwrap()["endpoint"];
    assert!(used["ring_frames"] == "2048" && used["source_ports"].is_null(), "{used}");
}

#[test]
fn an_ordinary_user_gets_udp_with_marks_and_trims_and_is_told_what_needs_more() {
    let desk = Desk::new(Launcher::new(Setting::User));
    let rows = run(
        &desk,
        &format!("live-incast.toml {SMALL} --variant dcqcn,eqds --set workload.flow_bytes=1MB"),
        4_000_000,
    );
    assert!(
        rows[0]["link"] == "udp"
            && rows[0]["marks"].as_u64() > Some(0)
            && rows[1]["trims"].as_u64() > Some(0)
    );
    Process::run(&mut desk.lab("run live-incast.toml --live"))
        .assert_failed(2, &["caqm needs a tag", "xdp"]);
    let desk = Desk::new(Launcher::new(Setting::Container));
    Process::run(&mut desk.lab("run live-incast.toml --live"))
        .assert_failed(1, &["user namespace", "sudo"]);
}

#[test]
fn each_kind_of_workload_arrives_whole_through_faults_in_either_protocol() {
    let desk = Desk::new(Launcher::new(Setting::Xdp));
    let fabric = "--set fabric.hosts=4 --set fabric.hosts_per_leaf=2 --set fabric.loss=2% --set fabric.failed_links=1";
    let shared = format!(
        "agreement.toml --variant incast {SMALL} {fabric} --set workload.flow_bytes=100001 --sweep protocol=roce,ub"
    );
    for (workload, bytes) in [
        ("senders=3 --set workload.operation=read", 3 * 100_001),
        ("kind=all-to-all", 12 * 100_001),
        ("kind=all-reduce", 4 * 6 * 25_001),
    ] {
        for row in run(&desk, &format!("{shared} --set workload.{workload}"), bytes) {
            assert!(
                row["drops"].as_u64() > Some(0) && row["retransmits"].as_u64() > Some(0),
                "{row}"
            );
        }
    }
}

#[test]
fn a_fabric_that_is_too_fast_is_marked_invalid_and_a_slowed_one_keeps_its_units() {
    let desk = Desk::new(Launcher::new(Setting::Xdp));
    let shared = "run incast.toml --live --json --set workload.senders=2";
    let hurried = Process::run(&mut desk.lab(&format!(
        "{shared} --variant eqds,nscc --scale 1 --set timeout=100ms --set rtt=200us"
    )));
    assert!(
        hurried.stderr.contains("the CPU did not keep up") && hurried.stderr.contains("--scale 2")
    );
    let rows = verified(&hurried, 4_000_000);
    assert!(rows[1]["valid"] == false && rows[1]["comparison"]["verdict"] == "not compared");

    // A round trip takes 0.3 s here, so only a stall of half of that would show.
    let slow = Process::run(
        &mut desk
            .lab(&format!("{shared} --scale 20000 --variant eqds --set workload.flow_bytes=40kB")),
    );
    let row = &verified(&slow, 80_000)[0];
    assert!(
        row["valid"] == true && (15.0..40.0).contains(&row["fct_us_max"].as_f64().unwrap()),
        "{row}"
    );
}
