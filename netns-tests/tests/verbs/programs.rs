//! Debian's ibverbs-utils, rdmacm-utils and perftest.

use anyrdma_lab::Pair;
use anyrdma_netns_tests::*;

/// With `-a`, the usual thousands of iterations would move 80 GB.
const OPTIONS: [&str; 4] = ["-a -n 5", "-b", "-q 8", "-R"];

in_each_setting!(the_examples_pass);
fn the_examples_pass(launcher: &Launcher) {
    let pair = pair();
    let report = Process::run(&mut launcher.run(&pair.a, "ibv_devinfo -v")).success();
    for fact in
        ["anyrdma0", "PORT_ACTIVE", "1024 (3)", "::ffff:198.18.0.1, RoCE v2", "2001:2::1, RoCE v2"]
    {
        assert!(report.contains(fact), "{fact}: {report}");
    }
    for program in Program::pingpongs("-g 0").chain(Program::cm_examples()) {
        launcher.play(&pair, &program);
    }
}

in_each_setting!(heavy perftest_passes_with_its_defaults);
fn perftest_passes_with_its_defaults(launcher: &Launcher) {
    measure(launcher, Program::perftests(""));
}

in_each_setting!(heavy perftest_passes_with_each_option);
fn perftest_passes_with_each_option(launcher: &Launcher) {
    let one_each = OPTIONS
        .iter()
        .zip([0, 1, 2, 1])
        .filter_map(|(options, nth)| Program::perftests(options).nth(nth));
    measure(launcher, one_each);
}

in_each_setting!(
    #[ignore = "for make test-long"]
    every_perftest_passes_with_every_option
);
fn every_perftest_passes_with_every_option(launcher: &Launcher) {
    measure(launcher, OPTIONS.into_iter().flat_map(Program::perftests));
}

fn measure(launcher: &Launcher, programs: impl Iterator<Item = Program>) {
    let pair = pair();
    for program in programs {
        let table = launcher.play(&pair, &program);
        let rows = table.lines().filter(|row| {
            row.split_whitespace().take(4).filter(|cell| cell.parse::<f64>().is_ok()).count() == 4
        });
        assert_eq!(rows.count(), if program.server.contains("-a") { 23 } else { 1 }, "{table}");
    }
}

in_each_setting!(ipv6_and_link_local_addresses_work);
fn ipv6_and_link_local_addresses_work(launcher: &Launcher) {
    let pair = pair();
    for host in [&pair.a, &pair.b] {
        eventually("its link-local address is usable", || {
            let addresses = ip(&host.namespace, "address show dev eth0");
            addresses.contains("fe80:") && !addresses.contains("tentative")
        });
    }
    for index in [1, 2] {
        launcher.play(&pair, &Program::symmetric(format!("ibv_rc_pingpong -c -g {index}")));
    }
    let server = "rping -s -V -C 20 -a ::".to_owned();
    launcher
        .play(&pair, &Program { server, client: format!("rping -c -V -C 20 -a {}", pair.b.ipv6) });
}

#[test]
fn the_synchronous_calls_and_a_programs_own_queue_pair_work() {
    let (launcher, pair) = (Launcher::new(Setting::User), pair());
    for (server, client) in [
        ("rdma_server", "rdma_client -s {}"),
        ("rping -s -V -C 20 -q", "rping -c -V -C 20 -q -a {}"),
        ("ucmatose -m -c 4", "ucmatose -m -c 4 -s {}"),
    ] {
        launcher.play(&pair, &Program { server: server.into(), client: client.into() });
    }
}

#[test]
fn both_ends_may_be_on_one_host_with_or_without_an_interface() {
    for setting in [Setting::Xdp, Setting::User] {
        let (launcher, wired) = (Launcher::new(setting), pair());
        let mut pair = Pair { a: wired.a.clone(), b: wired.a.clone() };
        let programs = || {
            Program::cm_examples()
                .chain([Program::symmetric("ib_read_bw"), Program::symmetric("ib_send_bw -R")])
        };
        programs().for_each(|program| drop(launcher.play(&pair, &program)));
        pair.b.ipv4 = [127, 0, 0, 1].into();
        programs().for_each(|program| drop(launcher.play(&pair, &program)));
        if setting == Setting::User {
            ip(&pair.a.namespace, "link del eth0");
            programs().for_each(|program| drop(launcher.play(&pair, &program)));
        }
    }
}
