//! Many processes, many connections, much memory, and the two links together.

use anyrdma_netns_tests::*;

in_each_setting!(heavy four_perftest_pairs_share_one_queue);
fn four_perftest_pairs_share_one_queue(launcher: &Launcher) {
    let pair = pair();
    let commands = [
        "ib_write_bw -p 1101",
        "ib_read_bw -p 1102",
        "ib_send_bw -R -p 1103",
        "ib_write_bw -R -b -p 1104",
    ];
    let programs = commands.map(|command| Program::symmetric(format!("{command} -n 2000")));
    let ends = with_a_clock(|| {
        let servers = programs.each_ref().map(|program| launcher.serve(&pair.b, &program.server));
        let clients = programs.each_ref().map(|program| {
            Process::spawn(&mut launcher.run(&pair.a, &program.client_of(pair.b.ipv4)))
        });
        Vec::from_iter(clients.into_iter().chain(servers).map(Process::finish))
    });
    ends.into_iter().for_each(|end| assert!(end.success().contains(" 65536 ")));
}

in_each_setting!(heavy two_thousand_connections_need_few_descriptors);
fn two_thousand_connections_need_few_descriptors(launcher: &Launcher) {
    let (pair, limit) = (pair(), "prlimit --nofile=1024");
    let server = format!("{limit} ucmatose -c 2000");
    let printed = launcher.play(&pair, &Program { client: format!("{server} -s {{}}"), server });
    assert!(
        printed.contains("data transfers complete") && printed.contains("return status 0"),
        "{printed}"
    );
    launcher
        .play(&pair, &Program::symmetric(format!("{limit} ib_write_bw -q 2000 -s 8192 -n 5 -t 5")));
}

in_each_setting!(a_gibibyte_needs_no_locked_memory);
fn a_gibibyte_needs_no_locked_memory(launcher: &Launcher) {
    launcher.compile("conduct");
    let pair = pair();
    Process::run(&mut launcher.run(&pair.a, "prlimit --memlock=65536 ./conduct gibibyte"))
        .success();
}

#[test]
fn mebibyte_messages_cross_from_udp_to_xdp_and_back() {
    let launcher = Launcher::new(Setting::Udp);
    for mode in ["native", "generic"] {
        let (pair, on_xdp) = (pair(), format!("--link xdp --xdp-mode {mode}"));
        for command in [
            "ibv_rc_pingpong -c -g 0 -s 1048576 -n 20",
            "ib_write_bw -s 1048576 -n 50",
            "ib_read_bw -s 1048576 -n 50",
        ] {
            launcher.play(
                &pair,
                &Program {
                    server: format!("{on_xdp} {command}"),
                    client: format!("{command} {{}}"),
                },
            );
        }
        let server = serve(&pair.b, &on_xdp);
        let write = format!(
            "perf write {} --link udp --size 1M --verify --seconds 0.3 --json",
            pair.b.ipv4
        );
        assert!(
            Process::run(&mut anyrdma(&pair.a, &write)).json()["verified_bytes"].as_u64()
                >= Some(1 << 20)
        );
        assert_eq!(server.finish().json()["xdp_mode"], mode);
    }
}
