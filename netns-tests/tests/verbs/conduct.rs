//! What the libraries do when a program errs, forks, crashes or finds no peer.

use anyrdma_netns_tests::*;

/// Runs a scene of `programs/conduct.c`, which must succeed and log each of `lines`.
#[track_caller]
fn play(launcher: &Launcher, scene: &str, lines: &[&str]) {
    launcher.compile("conduct");
    let finished = Process::run(&mut launcher.run(&pair().a, &format!("./conduct {scene}")));
    assert_eq!(finished.code, Some(0), "{finished:#?}");
    for line in lines {
        assert!(finished.stderr.contains(line), "{line}: {}", finished.stderr);
    }
}

fn play_as_user(scene: &str, lines: &[&str]) {
    play(&Launcher::new(Setting::User), scene, lines);
}

in_each_setting!(a_mistake_gets_its_errno_and_a_line);
fn a_mistake_gets_its_errno_and_a_line(launcher: &Launcher) {
    play(
        launcher,
        "mistakes",
        &[
            "ibv_create_qp: cap.max_send_wr is 65537, but the limit is 65536",
            "ibv_create_qp: cap.max_inline_data is 1025, but the limit is 1024",
            "ibv_modify_qp: there is no transition from RESET to RTS on RC",
            "from RESET to INIT on RC also needs IBV_QP_ACCESS_FLAGS",
            "does not take IBV_QP_QKEY",
            "port_num is 2, but the device has only port 1",
            "path_mtu is 4096, but the limit is the port's active MTU of 1024",
            "max_dest_rd_atomic is 129, but the limit is 128",
            "sgid_index is 9, which has no address; use 0 for 198.18.0.1",
            "ah_attr.is_global is 0",
            "cannot reach 203.0.113.1: there is no route",
            "retry_cnt is 8, but the limit is 7",
            "ibv_post_send: num_sge is 3, but the limit is 2",
            "the length of the inline data is 65, but the limit is 64",
            "ibv_dealloc_pd: ",
            "ibv_destroy_cq: a queue pair still uses the queue",
            "ibv_dereg_mr: a memory window is still bound",
        ],
    );
}

in_each_setting!(memory_that_is_not_there_fails_and_crashes_nobody);
fn memory_that_is_not_there_fails_and_crashes_nobody(launcher: &Launcher) {
    play(
        launcher,
        "memory",
        &[
            "is not mapped",
            "as GPU memory is",
            "is read-only",
            "deregistered or unmapped while in use",
        ],
    );
}

#[test]
fn a_programs_own_faults_still_reach_its_handlers_or_end_it() {
    play_as_user("handlers", &[]);
}

#[test]
fn events_come_once_each_through_descriptors_that_tell_the_truth() {
    play_as_user("events", &[]);
}

#[test]
fn a_batch_of_requests_is_posted_whole_or_not_at_all() {
    play_as_user("batches", &[]);
}

#[test]
fn threads_can_be_cancelled_while_they_wait_or_poll() {
    play_as_user("cancel", &[]);
}

#[test]
fn listeners_and_their_requests_follow_linuxs_rules() {
    play_as_user(
        "listeners",
        &[
            "is in use by another RDMA listener",
            "does not have the address 203.0.113.1",
            "private_data_len is 57, but the limit is 56",
        ],
    );
}

in_each_setting!(a_fork_leaves_the_parents_transfer_intact);
fn a_fork_leaves_the_parents_transfer_intact(launcher: &Launcher) {
    launcher.compile("conduct");
    let pair = pair();
    let program = Program {
        server: "./conduct fork-server".into(),
        client: "./conduct fork-client {}".into(),
    };
    let mut server = launcher.serve(&pair.b, &program.server);
    let client =
        Process::run(&mut launcher.run(&pair.a, &program.client_of(pair.b.ipv4))).success();
    server.wait_for("every byte is right");
    server.finish().success();

    // The client has left a child behind, which must hold nothing of its parent's.
    let child = rustix::process::Pid::from_raw(client.trim().parse().unwrap()).unwrap();
    let tables = || {
        pair.a
            .namespace
            .run(|| {
                ["unix", "udp6"]
                    .map(|name| {
                        std::fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap()
                    })
                    .concat()
            })
            .unwrap()
    };
    eventually("nothing is held", || {
        !tables().contains("@anyrdma/")
            && !tables().contains(":12B7 ")
            && !ip(&pair.a.namespace, "link show eth0").contains("xdp")
    });
    launcher.play(&pair, &Program::symmetric("ibv_rc_pingpong -g 0 -n 10"));
    rustix::process::kill_process(child, rustix::process::Signal::KILL)
        .expect("the child was alive all along");
}

in_each_setting!(a_connection_that_cannot_be_made_fails_with_its_cause);
fn a_connection_that_cannot_be_made_fails_with_its_cause(launcher: &Launcher) {
    let pair = pair();
    let switch = Switch::between(&pair, 1500);
    let fails = |command: &str, phrases: [&str; 2]| {
        let finished = Process::run(&mut launcher.run(&pair.a, command));
        let printed = finished.stdout + &finished.stderr;
        assert!(
            finished.code != Some(0) && phrases.iter().all(|phrase| printed.contains(phrase)),
            "{printed}"
        );
    };
    let ping = format!("rping -c -C 1 -a {}", pair.b.ipv4);
    fails("rping -c -a 203.0.113.1", ["ADDR_ERROR", "there is no route"]);
    fails(&ping, ["REJECTED, error 8", "UDP port 4791 is closed"]);
    let _other = launcher.serve(&pair.b, "rping -s -p 9000");
    fails(&ping, ["REJECTED, error 8", "nothing listens on that port"]);
    fails(&format!("udaddy -s {}", pair.b.ipv4), ["UNREACHABLE", "nothing listens on that port"]);
    switch.drop_where("");
    let _server = launcher.serve(&pair.b, "ibv_rc_pingpong -g 0");
    fails(
        &format!("ibv_rc_pingpong -g 0 {}", pair.b.ipv4),
        ["retry counter exceeded", "UDP port 4791 is open both ways"],
    );
    fails(
        &format!("{ping} -p 9000"),
        ["UNREACHABLE, error -110", "UDP port 4791 is open both ways"],
    );
}
