//! Several processes on one interface, some of which die.

use anyrdma_lab::Pair;
use anyrdma_netns_tests::*;
use rustix::process::Signal;

/// A pair of `rping`, which checks its data, for as long as it is left to run.
struct Talk {
    server: Process,
    client: Process,
}

impl Talk {
    fn start(launcher: &Launcher, pair: &Pair, port: u16) -> Self {
        let server = launcher.serve(&pair.b, &format!("rping -s -V -p {port}"));
        let client = format!("stdbuf -oL rping -c -V -v -p {port} -a {}", pair.b.ipv4);
        let talk = Self { server, client: Process::spawn(&mut launcher.run(&pair.a, &client)) };
        eventually("it has begun", || talk.pings() > 0);
        talk
    }

    fn pings(&self) -> usize {
        self.client.output().matches("ping data").count()
    }

    #[track_caller]
    fn assert_goes_on(&mut self) {
        let before = self.pings();
        eventually("it goes on", || self.pings() > before + 50 || !self.client.is_running());
        assert!(self.client.is_running() && self.server.is_running());
    }
}

in_each_setting!(killing_one_process_disturbs_no_other);
/// On `xdp` the first process to start is the one that has the AF_XDP queues.
fn killing_one_process_disturbs_no_other(launcher: &Launcher) {
    let pair = pair();
    let mut talks: Vec<_> = (0..4).map(|nth| Talk::start(launcher, &pair, 7000 + nth)).collect();
    // The first, a middle one, and the last. Each time, a newcomer takes the vacant slot.
    for (victim, port) in [(0, 7004), (1, 7005), (3, 7006)] {
        let Talk { mut server, mut client } = talks.remove(victim);
        server.signal(Signal::KILL);
        client.signal(Signal::KILL);
        drop((server.finish(), client.finish()));
        talks.iter_mut().for_each(Talk::assert_goes_on);
        talks.push(Talk::start(launcher, &pair, port));
        talks.iter_mut().for_each(Talk::assert_goes_on);
    }
}

#[test]
fn only_the_first_process_has_the_queues_and_the_others_say_so() {
    let (launcher, pair) = (Launcher::new(Setting::Xdp), pair());
    let is_attached = || ip(&pair.b.namespace, "link show eth0").contains("xdp");
    let (mut owner, mut second) =
        (Talk::start(&launcher, &pair, 7000), Talk::start(&launcher, &pair, 7001));
    let notice = "using udp, because another anyrdma process has its AF_XDP queues";
    assert!(
        is_attached()
            && !owner.server.output().contains(notice)
            && second.server.output().contains(notice)
    );
    owner.server.signal(Signal::KILL);
    eventually("the program is detached", || !is_attached());
    second.assert_goes_on();
    // Nobody told it. Either a request of its was in flight, or it asks.
    let has_noticed = |output: String| {
        output.contains("DISCONNECT EVENT") || output.contains("stopped answering")
    };
    eventually("its client has noticed", || has_noticed(owner.client.output()));
}

#[test]
fn a_stopped_process_holds_up_neither_the_others_nor_newcomers() {
    let (launcher, pair) = (Launcher::new(Setting::User), pair());
    let mut stopped = launcher.serve(&pair.b, "rping -s -p 7000");
    let mut running = Talk::start(&launcher, &pair, 7001);
    stopped.signal(Signal::STOP);
    let _in_vain = Process::spawn(
        &mut launcher.run(&pair.a, &format!("ucmatose -c 200 -p 7000 -s {}", pair.b.ipv4)),
    );
    Talk::start(&launcher, &pair, 7002).assert_goes_on();
    running.assert_goes_on();
}

#[test]
fn a_port_that_is_not_ours_to_share_is_explained() {
    let (root, user, pair) = (Launcher::new(Setting::Udp), Launcher::new(Setting::User), pair());
    let refusal = |launcher: &Launcher, command| {
        let finished = Process::run(&mut launcher.run(&pair.b, command));
        assert_ne!(finished.code, Some(0));
        finished.stderr
    };
    let mut first = root.serve(&pair.b, "rping -s");
    assert!(refusal(&user, "ibv_devinfo").contains("in use by the anyrdma processes of user 0"));
    assert!(refusal(&root, "rping -s").contains("0.0.0.0:7174 is in use by another RDMA listener"));
    first.signal(Signal::STOP);
    assert!(refusal(&root, "ibv_devinfo").contains("if they are stopped"));
    first.signal(Signal::KILL);
    first.finish();

    let mut stranger = None;
    eventually("the port is free", || {
        stranger = pair.b.namespace.run(|| std::net::UdpSocket::bind("0.0.0.0:4791")).unwrap().ok();
        stranger.is_some()
    });
    assert!(refusal(&root, "ibv_devinfo").contains("taken by another program"));
    // XDP needs no socket to reach other hosts.
    Launcher::new(Setting::Xdp).play(&pair, &Program::symmetric("ibv_rc_pingpong -c -g 0"));
}

#[test]
fn fifty_processes_can_start_at_once() {
    let (launcher, pair) = (Launcher::new(Setting::User), pair());
    let program = |nth| Program {
        server: format!("ucmatose -p {nth}"),
        client: format!("ucmatose -p {nth} -s {{}}"),
    };
    let servers: Vec<_> = (7000..7050)
        .map(|nth| Process::spawn(&mut launcher.run(&pair.b, &program(nth).server)))
        .collect();
    let table = || {
        pair.b
            .namespace
            .run(|| std::fs::read_to_string("/proc/thread-self/net/unix"))
            .unwrap()
            .unwrap()
    };
    eventually("all listen", || table().matches("@anyrdma/port/").count() >= 50);
    for (nth, server) in (7000..).zip(servers) {
        Process::run(&mut launcher.run(&pair.a, &program(nth).client_of(pair.b.ipv4))).success();
        server.finish().success();
    }
}
