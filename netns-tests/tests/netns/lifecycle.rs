//! Sharing an interface with the kernel, and leaving it as it was.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use anyrdma::Request;
use anyrdma_lab::{Host, Pair};
use anyrdma_netns_tests::*;
use rustix::process::Signal;

fn is_attached(host: &Host) -> bool {
    ip(&host.namespace, "link show eth0").contains("xdp")
}

fn tcp_connection(pair: &Pair) -> (TcpStream, TcpStream) {
    let listener = pair.b.namespace.run(|| TcpListener::bind((pair.b.ipv4, 0))).unwrap().unwrap();
    let near = pair
        .a
        .namespace
        .run(|| TcpStream::connect(listener.local_addr().unwrap()))
        .unwrap()
        .unwrap();
    let far = listener.accept().unwrap().0;
    far.set_read_timeout(Some(PATIENCE)).unwrap();
    (near, far)
}

#[test]
fn ping_and_one_tcp_connection_work_before_during_and_after() {
    for mode in ["native", "generic"] {
        let pair = pair();
        let (near, far) = tcp_connection(&pair);
        let check_host_traffic = || {
            for peer in [pair.b.ipv4, pair.b.ipv6] {
                Process::run(pair.a.namespace.command("ping").args([
                    "-c5",
                    "-i0.01",
                    "-w60",
                    "-s2000",
                    &peer.to_string(),
                ]))
                .success();
            }
            let (sent, mut received) = (random_bytes(1 << 20, 1), vec![0; 1 << 20]);
            std::thread::scope(|scope| {
                scope.spawn(|| (&near).write_all(&sent).unwrap());
                (&far).read_exact(&mut received).unwrap();
            });
            assert!(received == sent);
        };
        check_host_traffic();
        let server = serve(&pair.b, &format!("--xdp-mode {mode}"));
        let mut client = Process::spawn(&mut anyrdma(
            &pair.a,
            &format!("perf write {} --xdp-mode {mode} --verify --seconds 2", pair.b.ipv4),
        ));
        while client.is_running() {
            check_host_traffic();
        }
        client.finish().success();
        server.finish().success();
        check_host_traffic();
    }
}

#[test]
fn sigkill_leaves_nothing_attached_and_a_hundred_immediate_restarts_succeed() {
    let pair = pair();
    let mut server = serve(&pair.b, "");
    for _ in 0..100 {
        // The next one starts while the kernel is still taking this one apart.
        server.signal(Signal::KILL);
        server = serve(&pair.b, "");
        assert!(server.output().contains("native mode"), "{}", server.output());
    }
    assert!(is_attached(&pair.b));
    server.signal(Signal::KILL);
    server.finish();
    assert!(!is_attached(&pair.b));
    perf(&pair, "", &format!("write {}", pair.b.ipv4));
    assert!(!is_attached(&pair.a) && !is_attached(&pair.b));
}

#[test]
fn a_child_program_does_not_keep_the_interface() {
    let pair = pair();
    let endpoint = open(&pair.a);
    let mut child = Process::spawn(std::process::Command::new("sleep").arg("600"));
    drop(endpoint);
    assert!(!is_attached(&pair.a));
    let _reopened = open(&pair.a);
    assert!(is_attached(&pair.a) && child.is_running());
}

#[test]
fn a_full_disk_ends_the_log_but_not_the_transfer() {
    let pair = pair();
    let script =
        format!("exec {} perf serve --link xdp -v 2>/dev/full", built("anyrdma").display());
    let server = Process::spawn(pair.b.namespace.command("sh").args(["-c", &script]));
    eventually("it is attached", || is_attached(&pair.b));
    Process::run(&mut anyrdma(&pair.a, &format!("perf write {} --seconds 0.1", pair.b.ipv4)))
        .success();
    server.finish().success();
}

#[test]
fn a_process_that_exits_on_its_last_completion_has_acknowledged_it() {
    let pair = pair();
    let endpoint = open(&pair.a);
    let listener = pair.a.namespace.run(|| TcpListener::bind((pair.a.ipv4, 0))).unwrap().unwrap();
    listener.set_nonblocking(true).unwrap();
    for _ in 0..20 {
        let peer = Process::spawn(
            pair.b
                .namespace
                .command(env!("CARGO_BIN_EXE_exit-on-receive"))
                .arg(listener.local_addr().unwrap().to_string()),
        );
        let mut end = End::new(&endpoint, |_| {});
        end.qp.receive(0, &end.region(&[0; 5])).unwrap();
        let mut accepted = None;
        eventually("the peer connects", || {
            accepted = listener.accept().ok();
            accepted.is_some()
        });
        end.qp.handshake(&accepted.unwrap().0).unwrap();
        end.wait();
        end.qp.post(Request::send(b"goodbye").id(1)).unwrap();
        assert_eq!(end.wait().id, 1);
        peer.finish().success();
    }
}

#[test]
fn a_queue_pair_dropped_on_its_last_completion_has_acknowledged_it() {
    let pair = pair();
    let (near, far) = (open(&pair.a), open(&pair.b));
    for round in 0..20 {
        let (a, b) = connect(&near, &far, |options| options.cc = Some("none".to_owned()));
        // In every other round, the ACK has to wait behind a long response.
        let len = round % 2 * 200_000;
        let (copy, original) = (a.region(&vec![0; len]), b.region(&vec![1; len]));
        b.qp.receive(0, &b.region(&[0; 7])).unwrap();
        let is_waiting = || b.completions.poll(&mut [Default::default()]).unwrap().is_empty();
        assert!(is_waiting());
        a.qp.post(Request::read(&copy, original.remote()).unsignalled()).unwrap();
        a.qp.post(Request::send(b"goodbye")).unwrap();
        // It spins, since a pause would let the background thread send the ACK.
        let start = Instant::now();
        while is_waiting() {
            assert!(start.elapsed() < PATIENCE, "the SEND never came");
        }
        drop(b);
        a.wait();
    }
}

#[test]
fn a_stalled_peer_costs_no_data() {
    let pair = pair();
    let mut server = serve(&pair.b, "");
    let mut client = Process::spawn(&mut anyrdma(
        &pair.a,
        &format!("perf send {} --verify --seconds 1 --json", pair.b.ipv4),
    ));
    while client.is_running() {
        for process in [&mut server, &mut client] {
            process.signal(Signal::STOP);
            std::thread::sleep(std::time::Duration::from_millis(10));
            process.signal(Signal::CONT);
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }
    assert!(client.finish().json()["verified_bytes"].as_u64() > Some(0));
    server.finish().success();
}
