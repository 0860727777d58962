//! `lab run --hosts`, with namespaces for hosts.

use std::fs;
use std::io::Write;
use std::net::TcpStream;

use anyrdma_lab::{Host, Pair};
use anyrdma_netns_tests::*;
use rustix::process::Signal;

use crate::{Desk, verified};

const RUN: &str = "lab run permutation.toml --hosts hosts --json --set fabric.rate=1G";

fn set_up(hosts: impl FnOnce(&Pair) -> String) -> (Desk, Pair) {
    let (desk, pair) = (Desk::new(Launcher::new(Setting::Xdp)), pair());
    fs::write(desk.directory().join("hosts"), hosts(&pair)).unwrap();
    (desk, pair)
}

fn rank(desk: &Desk, host: &Host, more: &str) -> std::process::Command {
    let mut command = desk.launcher.anyrdma(host);
    command.args(format!("{RUN} {more}").split_whitespace());
    command
}

#[test]
fn ranks_find_their_places_by_address_and_only_the_first_reports() {
    let (desk, pair) = set_up(|pair| {
        format!("\u{FEFF}# ours\r\n{} slots=1\r\n\r\n{}\r\n", pair.a.ipv4, pair.b.ipv4)
    });
    let more = "--seeds 2 --sweep protocol=roce,ub --out out";
    let first = Process::spawn(&mut rank(&desk, &pair.a, more));
    let call = || {
        pair.b
            .namespace
            .run(|| TcpStream::connect((pair.a.ipv4, 18791))?.write_all(b"GET / HTTP/1.0\n"))
            .unwrap()
    };
    eventually("a stranger has called", || call().is_ok());
    assert_eq!(Process::run(&mut rank(&desk, &pair.b, more)).success(), "");
    let rows = verified(&first.finish(), 4_000_000);
    assert!(
        rows.len() == 6
            && rows[0]["link"] == "xdp"
            && rows[0]["drops"].is_null()
            && rows[1]["comparison"]["interval"].is_array()
    );
    let saved = fs::read_to_string(desk.directory().join("out/results.json")).unwrap();
    assert!(saved.contains(r#""mode":"hosts""#) && saved.contains(r#""endpoint.mtu":"1024""#));
    assert!(
        fs::read_to_string(desk.directory().join("out/report.html"))
            .unwrap()
            .contains("on 2 hosts")
    );
}

#[test]
fn ranks_that_share_a_host_take_their_places_from_the_launcher() {
    let (desk, pair) = set_up(|pair| format!("{}\n{1}\n{1}\n", pair.a.ipv4, pair.b.ipv4));
    let more =
        "--variant nscc --link udp --set workload.kind=all-reduce --set workload.flow_bytes=3MB";
    Process::run(&mut rank(&desk, &pair.b, more)).assert_failed(2, &["[1, 2]", "--rank"]);
    let others = [("OMPI_COMM_WORLD_RANK", "1"), ("SLURM_PROCID", "2")]
        .map(|(name, value)| Process::spawn(rank(&desk, &pair.b, more).env(name, value)));
    verified(&Process::run(&mut rank(&desk, &pair.a, more)), 12_000_000);
    others.into_iter().for_each(|other| _ = other.finish().success());
}

#[test]
fn a_rank_with_other_flags_or_one_that_dies_ends_the_run_with_its_name() {
    let (desk, pair) = set_up(|pair| format!("{}\n{}\n", pair.a.ipv4, pair.b.ipv4));
    let other = Process::spawn(&mut rank(&desk, &pair.b, "--seeds 3"));
    Process::run(&mut rank(&desk, &pair.a, ""))
        .assert_failed(2, &["rank 1 at 198.18.0.2 has another scenario"]);
    other.finish().assert_failed(2, &["start all alike"]);

    let first = Process::spawn(&mut rank(&desk, &pair.a, "--seeds 1000"));
    let mut other = Process::spawn(&mut rank(&desk, &pair.b, "--seeds 1000 -v"));
    other.wait_for("xdp in native mode");
    other.signal(Signal::KILL);
    first.finish().assert_failed(1, &["lost rank 1 at 198.18.0.2"]);
}
