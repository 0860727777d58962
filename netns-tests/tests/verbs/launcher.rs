//! `anyrdma run` itself, and `anyrdma demo` with less and less privilege.

use std::fs;

use anyrdma_lab::Host;
use anyrdma_netns_tests::*;

fn shell(launcher: &Launcher, host: &Host, flags: &str, script: &str) -> Finished {
    Process::run(launcher.run(host, &format!("{flags} -- sh -c")).arg(script))
}

in_each_setting!(the_device_has_its_files_and_the_host_does_not);
fn the_device_has_its_files_and_the_host_does_not(launcher: &Launcher) {
    let script = "test -c /dev/infiniband/uverbs0 -a -w /dev/infiniband/uverbs0 && : </dev/infiniband/rdma_cm \
        && D=$(echo /sys/class/infiniband/*) && echo $D && ls $D/device/net && ! test -e $D/nonsense \
        && cat $D/ports/1/gids/1 $D/ports/1/gid_attrs/types/1 $D/ports/1/gid_attrs/ndevs/1 \
        && ! cat $D/ports/1/gid_attrs/types/9 && ! (echo x >$D/node_desc) && realpath $D/ports/../device";
    assert_eq!(
        shell(launcher, &pair().a, "--device rxe0 --gids rxe", script).success(),
        "/sys/class/infiniband/rxe0\neth0\n0000:0000:0000:0000:0000:ffff:c612:0001\nRoCE v2\neth0\n/sys/class/infiniband/rxe0/device\n"
    );
    assert!(!fs::exists("/sys/class/infiniband/rxe0/device/net/eth0/ifindex").unwrap());
}

#[test]
fn scripts_for_soft_roce_run_unchanged() {
    let program = Program::symmetric("--device rxe0 --gids rxe ib_write_bw -d rxe0 -x 1 -n 100");
    assert!(Launcher::new(Setting::User).play(&pair(), &program).contains("255:255:198:18:00:02"));
}

#[test]
fn the_command_keeps_its_user_its_capabilities_and_its_status() {
    let (pair, identity) = (pair(), "grep -E '^(Uid|CapEff)' /proc/self/status");
    let plain = Process::run(pair.a.namespace.command("sh").args(["-c", identity])).success();
    assert_eq!(shell(&Launcher::new(Setting::Xdp), &pair.a, "", identity).success(), plain);
    let launcher = Launcher::new(Setting::User);
    assert!(shell(&launcher, &pair.a, "", identity).success().contains("65534"));
    assert_eq!(shell(&launcher, &pair.a, "", "exit 42").code, Some(42));
    assert_eq!(shell(&launcher, &pair.a, "", "kill -9 $$").code, None);
    assert!(
        shell(&Launcher::new(Setting::Container), &pair.a, "", "unshare -Ur true")
            .stderr
            .contains("not permitted")
    );
}

#[test]
fn settings_reach_children_that_change_their_directory() {
    let (launcher, pair) = (Launcher::new(Setting::User), pair());
    fs::write(launcher.directory().join("my.toml"), "device = 'mlx5_0'\ngids = 'mlx5'\n").unwrap();
    let report =
        shell(&launcher, &pair.a, "--config my.toml --mtu 512", "cd / && ibv_devinfo -v").success();
    for fact in ["mlx5_0", "512 (2)", "GID[  3]:\t\t::ffff:198.18.0.1"] {
        assert!(report.contains(fact), "{fact}: {report}");
    }
}

#[test]
fn what_keeps_a_command_from_running_is_named() {
    let (launcher, pair) = (Launcher::new(Setting::User), pair());
    let run = |arguments| Process::run(&mut launcher.run(&pair.a, arguments));
    run("./no-such-program").assert_failed(127, &["no-such-program"]);
    run("/etc/passwd").assert_failed(126, &["/etc/passwd", "denied"]);
    run("--gids rex true").assert_failed(2, &["did you mean `rxe`"]);
    run("--device a/b true").assert_failed(2, &["device must be"]);
    assert!(run("--iface eht0 ibv_devinfo").stderr.contains("did you mean `eth0`"));
    assert!(run("--link xdp ibv_devinfo").stderr.contains("run it as root, or use --link udp"));
    fs::remove_file(launcher.directory().join("librdmacm.so")).unwrap();
    run("true").assert_failed(1, &["librdmacm.so", "cargo build"]);
}

#[test]
fn the_demo_takes_the_best_stage_that_it_is_allowed() {
    let pair = pair();
    for (setting, stage) in [
        (Setting::Xdp, "across a veth pair: xdp"),
        (Setting::User, "across a veth pair: udp"),
        (Setting::Container, "on loopback: udp"),
    ] {
        let launcher = Launcher::new(setting);
        let printed =
            Process::run(launcher.anyrdma(&pair.a).arg("demo").env_remove("ANYRDMA_LINK"))
                .success();
        // Some hosts allow users no namespace, and then loopback is right.
        let may_unshare = || shell(&launcher, &pair.a, "", "unshare -Urn true").code == Some(0);
        let stage =
            if setting == Setting::User && !may_unshare() { "on loopback: udp" } else { stage };
        assert!(printed.contains(stage) && printed.contains("Every byte was checked"), "{printed}");
    }
}
