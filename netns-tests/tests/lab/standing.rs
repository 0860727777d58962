//! `lab up`, `lab exec` and `lab down`.

use std::fs;

use anyrdma_netns_tests::*;
use rustix::process::Signal;

use crate::Desk;

impl Desk {
    /// Starts a program that listens on a TCP port, and waits until it does.
    fn serve(&self, host: u32, command: &str) -> Process {
        let server = Process::spawn(&mut self.lab(&format!("exec {host} -- {command}")));
        let listeners =
            || Process::run(&mut self.lab(&format!("exec {host} -- ss -Hltn"))).success();
        eventually("the server listens", || !listeners().is_empty());
        server
    }

    fn links(&self) -> usize {
        ip(&self.host.namespace, "-brief link").lines().count()
    }
}

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.trim()))
        .is_ok_and(|stat| !stat.contains(") Z ") && !stat.contains(") X "))
}

#[test]
fn perftest_and_kernel_tcp_cross_a_lossy_lab_with_or_without_root() {
    for (setting, link) in [(Setting::Xdp, "xdp"), (Setting::User, "udp")] {
        let desk = Desk::new(Launcher::new(setting));
        let mut lab = Process::spawn(&mut desk.lab("up four-paths.toml --set fabric.loss=2%"));
        lab.wait_for(&format!("variant sprayed on {link}"));
        let server = desk.serve(0, "ib_write_bw -n 50");
        Process::run(&mut desk.lab("exec 198.18.0.2 -- ib_write_bw -n 50 198.18.0.1")).success();
        server.finish().success();

        let server = desk.serve(1, "iperf3 --server --one-off");
        let tcp =
            Process::run(&mut desk.lab("exec 0 -- iperf3 --json --bytes 3M --client 198.18.0.2"))
                .json();
        server.finish().success();
        // One connection has one path, of 50 Mbit/s.
        assert!(tcp["end"]["sum_received"]["bits_per_second"].as_f64().unwrap() < 52e6, "{tcp}");

        assert!(Process::run(&mut desk.lab("down --json")).json()["drops"].as_u64() > Some(0));
        assert!(lab.finish().success().contains("The lab is down"));
    }
}

#[test]
fn a_command_keeps_its_status_and_a_mistake_is_named() {
    let desk = Desk::new(Launcher::new(Setting::Xdp));
    Process::run(&mut desk.lab("exec 0 -- true")).assert_failed(1, &["no lab", "lab up"]);
    Process::run(
        &mut desk.lab("up four-paths.toml --detach --link udp --cc caqm --set protocol=ub"),
    )
    .assert_failed(2, &["needs a tag"]);
    let mut lab = Process::spawn(&mut desk.lab("up four-paths.toml"));
    lab.wait_for("The lab is up");
    Process::run(&mut desk.lab("up four-paths.toml --detach"))
        .assert_failed(1, &["up already", "--name"]);
    Process::run(&mut desk.lab("exec 2 -- true")).assert_failed(2, &["from 0 to 1"]);
    assert_eq!(Process::run(desk.lab("exec 1 -- sh -c").arg("exit 7")).code, Some(7));

    let other = Process::run(
        &mut desk.lab("up incast.toml --detach --name other --json --set fabric.hosts=16"),
    )
    .json();
    let rate = Process::run(&mut desk.lab("exec --name other 15 -- printenv ANYRDMA_RATE"));
    Process::run(&mut desk.lab("down --name other")).success();
    assert_eq!(
        rate.success().trim().parse(),
        Ok(100_000_000_000 / other["scale"].as_u64().unwrap())
    );
    eventually("the detached lab has gone", || !is_alive(&other["pid"].to_string()));
    assert!(lab.is_running());
}

#[test]
fn nothing_is_left_after_an_interrupt_or_after_a_crash_and_a_down() {
    for setting in [Setting::Xdp, Setting::User] {
        for signal in [Signal::INT, Signal::KILL] {
            let desk = Desk::new(Launcher::new(setting));
            let (before, mut lab) =
                (desk.links(), Process::spawn(&mut desk.lab("up four-paths.toml")));
            lab.wait_for("The lab is up");
            let daemon = Process::run(
                desk.lab("exec 1 -- sh -c").arg("setsid sleep 100 >/dev/null 2>&1 & echo $!"),
            )
            .success();
            let name = || fs::read(format!("/proc/{}/cmdline", daemon.trim())).unwrap();
            eventually("the daemon has started", || name().starts_with(b"sleep"));
            // Only a name could keep a namespace once its processes have gone.
            assert_eq!(ip(&desk.host.namespace, &format!("netns identify {daemon}")).trim(), "");
            lab.signal(signal);
            let ending = lab.finish();
            if signal == Signal::KILL {
                assert!(
                    is_alive(&daemon)
                        && Process::run(&mut desk.lab("down"))
                            .success()
                            .contains("1 of its processes")
                );
            } else {
                ending.success();
            }
            assert!(!is_alive(&daemon), "{setting:?}, {signal:?}");
            assert_eq!(desk.links(), before);
            assert!(Process::run(&mut desk.lab("down")).success().contains("nothing behind"));
        }
    }
}
