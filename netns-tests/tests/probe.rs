//! `anyrdma probe` on real packets. It goes by timings, so these tests have the machine in turn.

use std::fs;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyrdma_netns_tests::*;
use rustix::process::Signal;
use serde_json::{Value, json};

const SCENARIO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../configs/scenarios/probe.toml");

/// A lab of eight hosts, in a namespace of its own.
struct Lab {
    fabric: Process,
    desk: anyrdma_lab::Pair,
    directory: tempfile::TempDir,
    _turn: MutexGuard<'static, ()>,
}

fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Lab {
    fn up(variant: &str) -> Self {
        let (_turn, desk, directory) = (take_turn(), pair(), tempfile::tempdir().unwrap());
        let mut fabric = Process::spawn(&mut anyrdma(
            &desk.a,
            &format!("lab up {SCENARIO} --scale 1 --variant {variant}"),
        ));
        fabric.wait_for(&format!("variant {variant} on xdp"));
        fs::write(
            directory.path().join("hosts"),
            String::from_iter((1..=8).map(|host| format!("198.18.0.{host}\n"))),
        )
        .unwrap();
        Self { fabric, desk, directory, _turn }
    }

    fn start(&self, host: u32, more: &str) -> Process {
        let probe = format!(
            "lab exec {host} -- {} probe --hosts hosts --json {more}",
            built("anyrdma").display()
        );
        Process::spawn(anyrdma(&self.desk.a, &probe).current_dir(&self.directory))
    }

    fn probe(&mut self) -> Value {
        let others = Vec::from_iter((1..8).map(|host| self.start(host, "")));
        let found = self.start(0, "").finish().json();
        others.into_iter().for_each(|other| assert_eq!(other.finish().success(), ""));
        assert!(self.fabric.is_running());
        found
    }
}

#[track_caller]
fn assert_ranks_first(found: &Value, cause: &str) {
    assert_eq!(found["blamed"][0], cause, "{:#} {:#}", found["evidence"], found["retested"]);
}

#[test]
fn a_healthy_fabric_is_blamed_for_nothing() {
    let found = Lab::up("healthy").probe();
    assert_eq!(found["blamed"], json!([]), "{:#} {:#}", found["evidence"], found["retested"]);
    let rounds =
        found["windows"].as_array().unwrap().iter().filter(|window| window["phase"] == "matrix");
    assert_eq!(
        Vec::from_iter(rounds.clone().map(|it| it["transfers"].as_array().unwrap().len())),
        [8; 7]
    );
    assert!(
        rounds.clone().all(|it| it["hosts"]["7"]["counters"]["xdp_redirected"].as_u64() > Some(16))
    );
}

#[test]
#[ignore = "for make test-long"]
fn a_slow_host_ranks_first() {
    let found = Lab::up("slow-host").probe();
    assert_ranks_first(&found, "bad_host");
    assert_eq!(
        (&found["evidence"][0]["hosts"], &found["request"]["hosts"]),
        (&json!([5]), &json!(["198.18.0.6"]))
    );
}

#[test]
fn a_lossy_path_ranks_first_and_the_page_renders() {
    let mut lab = Lab::up("lossy-path");
    assert_ranks_first(&lab.probe(), "bad_path");
    let (document, console) = render(&lab.directory.path().join("probe.html"));
    assert_eq!(console, [""; 0]);
    assert!(document.contains("<h1>Most likely: one bad ECMP path"));
    let part =
        |start: &str, end: &str| document.split_once(start).unwrap().1.split_once(end).unwrap().0;
    assert_eq!(part(r#"id="evidence""#, "</table>").matches("<tr").count(), 11);
    assert_eq!(part(r#"id="heat""#, "</svg>").matches("<rect").count(), 56);
    assert!(
        part(r#"id="request""#, "</body>").contains("FEC errors") && !document.contains("<script")
    );
}

#[test]
#[ignore = "for make test-long"]
fn an_mtu_black_hole_ranks_first() {
    assert_ranks_first(&Lab::up("black-hole").probe(), "mtu");
}

#[test]
#[ignore = "for make test-long"]
fn an_oversubscribed_tier_ranks_first() {
    assert_ranks_first(&Lab::up("oversubscribed").probe(), "oversubscription");
}

#[test]
#[ignore = "for make test-long"]
fn a_passing_stall_ranks_first_and_its_pair_is_only_weakened() {
    let found = Lab::up("stall").probe();
    assert_ranks_first(&found, "stall");
    let pairs = found["retested"].as_array().unwrap();
    assert!(
        pairs[0]["standing"] == "weakened" && (pairs[0]["from"] == 2 || pairs[0]["to"] == 2),
        "{pairs:#?}"
    );
    assert!(pairs.iter().all(|pair| pair["standing"] != "bad"));
}

#[test]
fn a_host_that_never_comes_and_one_that_freezes_each_leave_a_gap() {
    let lab = Lab::up("healthy");
    let first = lab.start(0, "--wait 5s");
    let mut others = Vec::from_iter((1..7).map(|host| lab.start(host, "-v")));
    let has_sent =
        |all: Value| {
            all["endpoints"].as_array().unwrap().iter().any(|it| {
                it["pid"] == others[2].id() && it["counters"]["tx_bytes"].as_u64() > Some(0)
            })
        };
    eventually("the probe is under way", || {
        has_sent(
            Process::run(Command::new(built("anyrdma")).args(["top", "--once", "--json"])).json(),
        )
    });
    others[2].signal(Signal::STOP);
    let found = first.finish().json();
    let gaps = Vec::from_iter(
        found["hosts"]
            .as_array()
            .unwrap()
            .iter()
            .map(|host| host["gap"].as_str().unwrap_or_default()),
    );
    assert!(gaps[7].contains("did not come") && gaps[3].contains("silent"), "{gaps:?}");
    assert_eq!(
        (gaps.iter().filter(|gap| gap.is_empty()).count(), &found["blamed"]),
        (6, &json!([]))
    );
    let page = fs::read_to_string(lab.directory.path().join("probe.html")).unwrap();
    assert!(page.contains("Gap: 198.18.0.8") && page.matches(r#"<rect class="gap""#).count() >= 14);
}

#[test]
fn mpirun_starts_it_and_each_rail_is_measured() {
    let (_turn, pair, directory) = (take_turn(), pair(), tempfile::tempdir().unwrap());
    ip(
        &pair.a.namespace,
        &format!("link add eth1 up type veth peer name eth1 netns {}", pair.b.namespace.path()),
    );
    ip(&pair.b.namespace, "link set eth1 up");
    let hosts = directory.path().join("hosts");
    fs::write(&hosts, "198.18.0.1 slots=1\n198.18.0.2 slots=1\n").unwrap();
    let mpi = Mpi::new([&pair.a, &pair.b].map(|host| host.namespace.path()));
    let mut job = mpi.launch(1, "");
    job.arg(built("anyrdma"))
        .args("probe --window 20ms --link xdp --iface eth0 --rails eth1 --hosts".split(' '));
    let text = Process::run(job.arg(hosts).arg("--out").arg(directory.path())).success();
    assert!(text.contains("A healthy pair gets"), "{text}");
    let found: Value =
        serde_json::from_slice(&fs::read(directory.path().join("probe.json")).unwrap()).unwrap();
    let rails =
        found["windows"].as_array().unwrap().iter().filter(|window| window["phase"] == "rails");
    assert_eq!(
        Vec::from_iter(rails.map(|it| it["transfers"][0]["path"].as_u64().unwrap())),
        [0, 1]
    );
    let link = ip(&pair.a.namespace, "-j -s link show eth1");
    assert!(
        serde_json::from_str::<Value>(&link).unwrap()[0]["stats64"]["tx"]["bytes"].as_u64()
            > Some(1 << 20)
    );
}
