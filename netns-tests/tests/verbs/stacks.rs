//! UCX, libfabric, Open MPI and NCCL's way of working, all unmodified.

use std::path::Path;

use anyrdma_netns_tests::*;
use rustix::process::{Pid, Signal, kill_process};

/// The payload of a packet at MTU 1500.
const PACKET: u64 = 1024;

/// The sum of a counter over the endpoints that have logged it.
fn counted(log: &str, counter: &str) -> u64 {
    let words =
        log.lines().filter(|line| line.contains("counted:")).flat_map(str::split_whitespace);
    words
        .filter_map(|word| word.strip_prefix(counter)?.strip_prefix('=')?.parse::<u64>().ok())
        .sum()
}

/// After its whole table, `fi_pingpong -e rdm` may close its connection before it has polled its last
/// completion. docs/stacks.md has the reason.
fn has_raced_its_goodbye(end: &Finished) -> bool {
    end.stdout.contains("\n1m ") && end.stderr.contains("cq_readerr: Work Request Flushed Error")
}

/// Runs a program between two hosts, and checks that at least `bytes` came through us. Returns what both ends printed.
#[track_caller]
fn carry(launcher: &Launcher, server: &str, client: &str, bytes: u64) -> String {
    let pair = pair();
    let client = format!("-v -- {}", client.replace("{}", &pair.b.ipv4.to_string()));
    let run = || {
        let server = launcher.serve(&pair.b, &format!("-v -- {server}"));
        [Process::run(&mut launcher.run(&pair.a, &client)), server.finish()]
    };
    let ends = (0..8).map(|_| run()).find(|ends| !ends.iter().any(has_raced_its_goodbye)).unwrap();
    let packets: u64 = ends.iter().map(|end| counted(&end.stderr, "rx_packets")).sum();
    let is_clean = |end: &Finished| {
        end.code == Some(0) && !end.stderr.contains("the limit is") && !end.stdout.contains("ERROR")
    };
    assert!(ends.iter().all(is_clean) && packets >= bytes.div_ceil(PACKET), "{client}: {ends:#?}");
    ends.map(|end| end.stdout).concat()
}

in_each_setting!(heavy ucx_does_tagged_messages_puts_gets_and_atomics);
fn ucx_does_tagged_messages_puts_gets_and_atomics(launcher: &Launcher) {
    let both = "rc_verbs,ud_verbs";
    for (transports, test, size) in [
        (both, "tag_lat", 64),
        (both, "tag_bw", 200_000),
        (both, "ucp_put_bw", 65_536),
        (both, "ucp_get", 65_536),
        (both, "ucp_fadd", 8),
        (both, "ucp_cswap", 8),
        ("ud_verbs", "tag_bw", 20_000),
    ] {
        let server = format!("env UCX_TLS={transports} ucx_perftest");
        carry(
            launcher,
            &server,
            &format!("{server} {{}} -t {test} -s {size} -n 100 -w 10"),
            100 * PACKET.max(size),
        );
    }
}

in_each_setting!(heavy libfabric_plays_ping_pong_on_msg_and_rdm_endpoints);
fn libfabric_plays_ping_pong_on_msg_and_rdm_endpoints(launcher: &Launcher) {
    for endpoint in ["msg", "rdm"] {
        let server = format!("fi_pingpong -p verbs -e {endpoint} -c -I 5");
        carry(launcher, &server, &format!("{server} {{}}"), 10 << 20);
    }
}

in_each_setting!(a_program_that_works_like_nccl_finds_all_that_it_needs);
fn a_program_that_works_like_nccl_finds_all_that_it_needs(launcher: &Launcher) {
    let program = launcher.compile("like_nccl").display().to_string();
    let libraries = Process::run(std::process::Command::new("ldd").arg(&program)).success();
    assert!(!libraries.contains("libibverbs"));
    let printed = carry(launcher, &program, &format!("{program} {{}}"), 15_000_000);
    assert!(printed.starts_with("200 messages with"), "{printed}");
}

/// Returns the job's log.
#[track_caller]
fn check_collectives(mpi: &Mpi, flags: &str, settings: &str, bytes: u64) -> String {
    let run = (&*built("anyrdma"), &*format!("-v {settings}"));
    let job = Process::spawn(&mut mpi.job(2, flags, Some(run), &format!("check {bytes}")))
        .finish_within(5 * PATIENCE);
    assert!(
        job.code == Some(0) && job.stdout.ends_with(&format!("\n{bytes} bytes are right\n")),
        "{job:#?}"
    );
    // Each rank's put and get alone are that much, also between ranks on one host.
    assert!(counted(&job.stderr, "rx_packets") > 8 * bytes / 4096, "{job:#?}");
    job.stderr
}

fn between_namespaces(bytes: u64) {
    let pair = pair();
    let mpi = Mpi::new([&pair.a, &pair.b].map(|host| host.namespace.path()));
    check_collectives(&mpi, OVER_UCX, "", bytes);
    check_collectives(&mpi, OVER_LIBFABRIC, "", bytes);
}

fn across_a_lossy_lab(bytes: u64) {
    let (pair, scenario) = (
        pair(),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../configs/scenarios/four-paths.toml"),
    );
    let flags = "lab up --json --link udp --set fabric.loss=1% --set fabric.rate=800M --set fabric.slow_rate=200M --scale 1";
    let mut lab = Process::spawn(anyrdma(&pair.a, flags).arg(scenario));
    lab.wait_for("\n");
    let standing: serde_json::Value = serde_json::from_str(&lab.output()).unwrap();
    let mpi =
        Mpi::new([0, 1].map(|host| standing["namespaces"][host].as_str().unwrap().to_owned()));
    let log = check_collectives(&mpi, OVER_UCX, "--paths spray", bytes);
    assert!(
        ["retransmits", "extended_connections"].iter().all(|counter| counted(&log, counter) > 0),
        "{log}"
    );
}

#[test]
fn mpi_gives_right_results_between_namespaces() {
    between_namespaces(2 << 20);
}

#[test]
fn mpi_gives_right_results_sprayed_across_a_lossy_lab() {
    across_a_lossy_lab(1 << 20);
}

#[test]
#[ignore = "for make test-long"]
fn mpi_does_so_up_to_64_mib() {
    between_namespaces(64 << 20);
    across_a_lossy_lab(64 << 20);
}

#[test]
fn killing_a_rank_ends_the_job_with_an_error() {
    let pair = pair();
    let mpi = Mpi::new([&pair.a, &pair.b].map(|host| host.namespace.path()));
    for flags in [OVER_UCX, OVER_LIBFABRIC] {
        let mut job =
            Process::spawn(&mut mpi.job(2, flags, Some((&built("anyrdma"), "")), "forever"));
        job.wait_for("rank 3 is process ");
        let output = job.output();
        let victim =
            output.lines().find_map(|line| line.strip_prefix("rank 3 is process ")?.parse().ok());
        kill_process(victim.and_then(Pid::from_raw).unwrap(), Signal::KILL).unwrap();
        assert_eq!(job.finish().code, Some(137));
    }
}
