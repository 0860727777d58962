//! `anyrdma doctor`, on faults that the kernel's own tools plant.

use std::process::Command;

use anyrdma_lab::{Host, Namespace, Pair};
use anyrdma_netns_tests::*;
use serde_json::Value;

/// What is not in order, as `check verdict: detail => fix`. The host's limit on buffers is not ours to set.
fn complaints(command: &mut Command) -> String {
    let finished = Process::run(command.arg("--json"));
    let findings: Vec<Value> =
        serde_json::from_str(&finished.stdout).unwrap_or_else(|_| panic!("{finished:#?}"));
    assert_eq!(finished.code, Some(findings.iter().any(|it| it["verdict"] == "problem").into()));
    let wrong =
        findings.iter().filter(|it| it["verdict"] != "ok" && it["check"] != "socket_buffer");
    let line = |finding: &Value| {
        let [check, verdict, detail, fix] =
            ["check", "verdict", "detail", "fix"].map(|key| finding[key].as_str().unwrap());
        format!("{check} {verdict}: {detail} => {fix}\n")
    };
    wrong.map(line).collect()
}

#[track_caller]
fn assert_names(complaints: &str, lines: usize, phrases: &[&str]) {
    assert!(
        complaints.lines().count() == lines && phrases.iter().all(|it| complaints.contains(it)),
        "{complaints}"
    );
}

fn answering(host: &Host) -> Process {
    let mut server = Process::spawn(&mut anyrdma(host, "doctor --serve"));
    server.wait_for("answering");
    server
}

fn routed() -> (Pair, Router, Process) {
    let mut pair = pair();
    let (router, server) = (Router::between(&mut pair), answering(&pair.b));
    (pair, router, server)
}

fn rule(namespace: &Namespace, (kind, hook): (&str, &str), rule: &str) {
    nft(
        namespace,
        &format!(
            "flush ruleset; add table inet t; add chain inet t c {{ type {kind} hook {hook} priority 0; }}; add rule inet t c {rule}"
        ),
    );
}

#[test]
fn a_sound_network_gets_no_complaint_and_nothing_changes() {
    let (pair, _router, server) = routed();
    let state = || ["-d link", "-4 address", "-4 route"].map(|what| ip(&pair.a.namespace, what));
    let before = state();
    for peer in [pair.b.ipv4, pair.b.ipv6] {
        assert_names(&complaints(&mut anyrdma(&pair.a, &format!("doctor {peer}"))), 0, &[]);
    }
    let text = Process::run(&mut anyrdma(&pair.a, &format!("doctor {}", pair.b.ipv4))).success();
    for check in [
        "kernel",
        "driver veth",
        "capabilities",
        "memlock",
        "offers native XDP",
        "queues",
        "nat",
        "1500 bytes",
        "ecn",
        "dscp",
        "4792",
    ] {
        assert!(text.contains(check), "{text}");
    }
    assert_eq!(before, state());
    drop(server);
    let ask = || complaints(&mut anyrdma(&pair.a, &format!("doctor {}", pair.b.ipv4)));
    assert_names(&ask(), 1, &["no endpoint is open", "anyrdma doctor --serve"]);
    // Any endpoint answers.
    let _server = serve(&pair.b, "");
    assert_names(&ask(), 0, &[]);
}

#[test]
fn it_names_a_blocked_port_wherever_that_is_blocked() {
    let (pair, router, _server) = routed();
    for (place, hook, action, phrases) in [
        (
            &router.namespace,
            "forward",
            "4791 drop",
            ["reach problem", "UDP port 4791 is blocked", "--dport 4791 -j ACCEPT"],
        ),
        (
            &router.namespace,
            "forward",
            "4792 drop",
            ["reach warning", "UDP port 4792 is blocked", "--dport 4792"],
        ),
        (
            &router.namespace,
            "forward",
            "4791 reject with icmpx admin-prohibited",
            ["problem", "blocked by a firewall on the way", "iptables"],
        ),
        (
            &pair.a.namespace,
            "output",
            "4791 drop",
            ["problem", "blocked by this host's firewall", "-I OUTPUT"],
        ),
        (
            &pair.a.namespace,
            "input",
            "4791 drop",
            ["problem", "blocked toward this host", "-I INPUT"],
        ),
    ] {
        rule(place, ("filter", hook), &format!("udp dport {action}"));
        assert_names(
            &complaints(&mut anyrdma(&pair.a, &format!("doctor {}", pair.b.ipv4))),
            1,
            &phrases,
        );
        nft(place, "flush ruleset");
    }
}

#[test]
fn a_short_outage_is_not_taken_for_a_firewall() {
    let (pair, _router, _server) = routed();
    for (place, port) in [(&pair.a.namespace, 4791), (&pair.b.namespace, 4792)] {
        // The first packet to that port starts it.
        rule(place, ("filter", "input"), "counter");
        nft(
            place,
            &format!(
                "add set inet t out {{ type inet_service; flags dynamic, timeout; }}; \
                 add rule inet t c udp dport {port} numgen inc mod 1000 0 add @out {{ udp dport timeout 700ms }}; \
                 add rule inet t c udp dport @out drop"
            ),
        );
    }
    assert_names(&complaints(&mut anyrdma(&pair.a, &format!("doctor {}", pair.b.ipv4))), 0, &[]);
}

#[test]
fn it_names_nat_and_what_else_a_router_rewrites() {
    let (pair, router, _server) = routed();
    let ask = |peer: &str| complaints(&mut anyrdma(&pair.a, &format!("doctor {peer}")));
    rule(&router.namespace, ("nat", "postrouting"), "oifname b masquerade");
    assert_names(
        &ask("198.18.1.2"),
        1,
        &["nat problem", "into 198.18.1.254:", "breaks the ICRC", "-t nat"],
    );
    rule(&router.namespace, ("nat", "prerouting"), "ip daddr 198.19.9.9 dnat ip to 198.18.1.2");
    assert_names(&ask("198.19.9.9"), 1, &["nat problem", "turns 198.19.9.9 into 198.18.1.2"]);
    rule(&router.namespace, ("filter", "forward"), "ip dscp set cs0 ip ecn set not-ect");
    assert_names(&ask("198.18.1.2"), 2, &["ecn warning: ECN is cleared", "DSCP 26 arrives as 0"]);
    assert_names(&ask("198.18.1.2 --cc dcqcn"), 2, &["ecn problem", "ANYRDMA_CC=swift"]);
}

#[test]
fn it_names_unequal_mtus_and_a_narrow_hop() {
    let (pair, router, _server) = routed();
    let ask = |peer| complaints(&mut anyrdma(&pair.a, &format!("doctor {peer}")));
    ip(&pair.a.namespace, "link set eth0 mtu 3000");
    assert_names(
        &ask(pair.b.ipv4),
        1,
        &["unequal MTUs: 3000 on eth0, but 1500 at 198.18.1.2", "ip link set dev eth0 mtu 1500"],
    );
    ip(&pair.a.namespace, "link set eth0 mtu 1500");
    rule(&router.namespace, ("filter", "forward"), "meta length > 1000 drop");
    for peer in [pair.b.ipv4, pair.b.ipv6] {
        assert_names(
            &ask(peer),
            1,
            &["path_mtu problem", "up to 1000 bytes", "silently drops", "ANYRDMA_MTU=512"],
        );
    }
    nft(&router.namespace, "flush ruleset");
    ip(&router.namespace, "route replace 198.18.1.0/24 dev b mtu lock 900");
    assert_names(&ask(pair.b.ipv4), 1, &["up to 900 bytes", "refuses"]);
}

#[test]
fn it_names_a_missing_capability_and_a_low_memlock_limit() {
    let pair = pair();
    let ask = |held, memlock, more: &str| {
        complaints(&mut restricted(&pair.a, held, memlock, &format!("doctor {more}")))
    };
    assert_names(
        &ask(",+net_admin,+net_raw", 8 << 20, ""),
        1,
        &["capabilities problem: xdp needs CAP_BPF,", "setcap"],
    );
    assert_names(
        &ask(",+net_admin,+net_raw,+bpf", 64 << 10, ""),
        1,
        &["memlock problem", "2560 KiB", "is 64 KiB", "prlimit"],
    );
    assert_names(&ask("", 0, "--link auto"), 2, &["capabilities warning", "memlock warning"]);
    assert_names(&ask("", 0, "--link udp"), 0, &[]);
}

#[test]
fn it_names_another_xdp_program_which_stays_while_auto_uses_udp() {
    let pair = pair();
    attach_foreign_xdp(&pair.a.namespace, "eth0");
    let program = || ip(&pair.a.namespace, "link show eth0");
    let (before, named) = (program(), complaints(&mut anyrdma(&pair.a, "doctor --link auto")));
    assert_names(
        &named,
        1,
        &["xdp_program warning: eth0 already has another XDP program", "auto uses udp"],
    );
    assert!(
        serve(&pair.a, "--link auto -v")
            .output()
            .contains("using udp, because it already has an XDP program")
    );
    assert_eq!(perf(&pair, "--link auto", &format!("write {}", pair.b.ipv4))["link"], "udp");
    assert_eq!(before, program());

    let fix = named.split_once("=> ").unwrap().1.replace("sudo ", "");
    Process::run(pair.a.namespace.command("sh").args(["-c", &fix])).success();
    let _ours = open(&pair.a);
    assert_names(&complaints(&mut anyrdma(&pair.a, "doctor")), 0, &[]);
}

#[test]
fn it_finds_nothing_wrong_with_any_profile_that_we_ship_but_what_the_veth_lacks() {
    let pair = pair_with(|wiring| (wiring.mtu, wiring.queues) = (3000, 4));
    for profile in
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../configs/profiles")).unwrap()
    {
        let mut command = anyrdma(&pair.a, "doctor --config");
        assert_names(
            &complaints(command.env_remove("ANYRDMA_LINK").arg(profile.unwrap().path())),
            0,
            &[],
        );
    }
    assert_names(
        &complaints(&mut anyrdma(&pair.a, "doctor --threads 8")),
        1,
        &["4 receive queue(s) for 8 threads"],
    );
    assert_names(
        &complaints(&mut anyrdma(&pair.a, "doctor --xdp-mode zero-copy")),
        1,
        &["no zero-copy mode"],
    );
    ip(&pair.a.namespace, "link set eth0 down");
    assert_names(
        &complaints(&mut anyrdma(&pair.a, "doctor --iface eth0")),
        1,
        &["eth0 is down => ip link set eth0 up"],
    );
}

#[test]
fn an_ipv4_peer_in_the_form_of_ipv6_is_reached_by_its_ipv4_route() {
    let (pair, _router, _server) = routed();
    ip(&pair.a.namespace, "-6 route del default");
    let arguments = format!("doctor ::ffff:{}", pair.b.ipv4);
    assert_names(&complaints(&mut anyrdma(&pair.a, &arguments)), 0, &[]);
}
