//! Who drives the engine, and in which order packets leave.

use std::thread;
use std::time::Duration;

use anyrdma::{Completion, Request, Service};
use anyrdma_netns_tests::*;

#[test]
fn a_transfer_finishes_while_neither_application_calls() {
    for (spin, service) in [(false, Service::Rc), (true, Service::Rc), (false, Service::Uc)] {
        let pair = pair();
        let [near, far] =
            [&pair.a, &pair.b].map(|host| open_with(host, |config| config.spin = spin));
        let (a, b) = connect(&near, &far, |options| options.service = service);
        // UC has no flow control, so its message must fit the peer's ring.
        let bytes = random_bytes(if service == Service::Rc { 8 << 20 } else { 512 << 10 }, 1);
        let (source, sink) = (a.region(&bytes), b.region(&vec![0; bytes.len()]));
        // Both first poll for a while, so that their background threads stand by.
        for end in [&a, &b] {
            (0..100).for_each(|_| {
                assert!(end.completions.poll(&mut [Completion::default()]).unwrap().is_empty())
            });
        }
        let half = bytes.len() / 2;
        a.qp.post(Request::write(source.slice(..half), sink.remote())).unwrap();
        a.qp.post(Request::write(source.slice(half..), sink.remote().at(half as u64))).unwrap();
        eventually("the bytes have arrived", || sink.to_vec() == bytes);
    }
}

#[test]
fn a_loss_is_repaired_while_neither_application_calls() {
    let pair = pair();
    let switch = Switch::between(&pair, 1500);
    for extension in [false, true] {
        let [near, far] =
            [&pair.a, &pair.b].map(|host| open_with(host, |config| config.extension = extension));
        let (a, b) = connect(&near, &far, |options| {
            options.timeout = options.timeout.filter(|_| !extension)
        });
        eventually("they have agreed", || a.qp.status().unwrap().is_extended == extension);
        let sink = b.region(&[0]);
        // The first WRITE ONLY.
        switch.drop_where("@th,64,8 0x0a numgen inc mod 1000 == 0");
        a.qp.post(Request::write(&[1], sink.remote())).unwrap();
        eventually("the byte has arrived", || sink.to_vec() == [1]);
        let counters = near.counters().transport;
        assert!(if extension { counters.tail_probes } else { counters.local_ack_timeout_err } > 0);
    }
}

#[test]
fn an_endpoint_falls_fully_asleep_after_traffic() {
    let pair = pair();
    let (a, b) = connect(&open(&pair.a), &open(&pair.b), |_| {});
    let sink = b.region(&[0; 1 << 16]);
    b.qp.receive(0, &sink).unwrap();
    a.qp.post(Request::write(&a.region(&[1; 1 << 16]), sink.remote())).unwrap();
    a.wait();
    // The threads of these two endpoints are the only ones that live in their namespaces.
    let namespaces =
        [&pair.a, &pair.b].map(|host| std::fs::read_link(host.namespace.path()).unwrap());
    let activity = || {
        let threads =
            std::fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
        let ours = threads.filter(|task| {
            std::fs::read_link(task.join("ns/net")).is_ok_and(|net| namespaces.contains(&net))
        });
        ours.map(|task| std::fs::read_to_string(task.join("schedstat")).unwrap())
            .collect::<Vec<_>>()
    };
    // Each has its engine's, one that follows the host, and one that answers `top`.
    assert_eq!(activity().len(), 6);
    eventually("no thread runs at all for 1.5 s", || {
        let before = activity();
        thread::sleep(Duration::from_millis(1500));
        activity() == before
    });
}

#[test]
fn a_reply_leaves_before_the_ack_of_its_request() {
    let (pair, capture) = (pair(), tempfile::NamedTempFile::new().unwrap());
    let server = serve(&pair.b, &format!("--capture {}", capture.path().display()));
    Process::run(&mut anyrdma(&pair.a, &format!("perf send --lat --seconds 0.2 {}", pair.b.ipv4)))
        .success();
    server.finish().success();
    let sends_and_acks = tshark(
        capture.path(),
        &format!("ip.src == {} || infiniband.bth.opcode == 4", pair.b.ipv4),
        &["ip.src", "infiniband.bth.opcode"],
    );
    let after_requests = sends_and_acks
        .windows(2)
        .filter(|pair| pair[0][0].ends_with(".1"))
        .map(|pair| &*pair[1][1]);
    let (replies, acks): (Vec<_>, Vec<_>) = after_requests.partition(|opcode| *opcode == "4");
    // An ACK goes first only when the server was descheduled, and its background thread took over.
    assert!(
        replies.len() > acks.len(),
        "{} replies came first, and {} ACKs",
        replies.len(),
        acks.len()
    );
}

/// A caller that spins gets many of them before the kernel has announced them.
#[test]
fn sends_that_are_awaited_come_whole_and_once_as_the_ring_goes_round() {
    let pair = pair();
    let [near, far] =
        [&pair.a, &pair.b].map(|host| open_with(host, |config| config.ring_frames = Some(64)));
    let (a, b) = connect(&near, &far, |_| {});
    let message = |nth: u64| random_bytes((nth * 37 % 1300) as usize + 1, nth);
    let play = |end: &End, is_first: bool| {
        let (source, sink) = (end.region(&[0; 1300]), end.region(&[0; 1300]));
        end.qp.receive(0, &sink).unwrap();
        for (nth, bytes) in (0..4000).map(|nth| (nth, message(nth))) {
            if (nth % 2 == 0) == is_first {
                source.write(0, &bytes);
                end.qp.post(Request::send(source.slice(..bytes.len())).unsignalled()).unwrap();
            } else {
                let len = end.wait().len as usize;
                assert!(sink.to_vec()[..len] == bytes, "message {nth}");
                end.qp.receive(0, &sink).unwrap();
            }
        }
        (source, sink)
    };
    let _regions = thread::scope(|scope| {
        let other = scope.spawn(|| play(&b, false));
        (play(&a, true), other.join().unwrap())
    });
    eventually("each end has had just the packets of the other", || {
        let [near, far] = [&near, &far].map(|it| it.counters().transport);
        (near.rx_packets, far.rx_packets) == (far.tx_packets, near.tx_packets)
    });
}

#[test]
fn small_messages_overtake_a_bulk_write_from_another_thread() {
    let pair = pair();
    let (near, far) = (open(&pair.a), open(&pair.b));
    let ((writer, target), (a, b)) = (connect(&near, &far, |_| {}), connect(&near, &far, |_| {}));
    let [source, sink] =
        [&writer, &target].map(|end| end.domain.region(1 << 30, anyrdma::Access::all()).unwrap());
    let (old, counter) = (a.region(&[0; 8]), b.region(&[0; 8]));
    writer.qp.post(Request::write(&source, sink.remote())).unwrap();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| writer.completions.wait(PATIENCE));
        for _ in 0..20 {
            a.qp.post(Request::fetch_add(&old, counter.remote(), 1)).unwrap();
            a.wait();
        }
        // Shutting it down wakes the sleeper, with proof that the WRITE was still going.
        writer.qp.shut_down().unwrap();
        assert!(waiting.join().unwrap().unwrap_err().to_string().contains("Flushed"));
    });
    assert_eq!(counter.to_vec(), 20u64.to_ne_bytes());
}

#[test]
fn many_threads_and_queue_pairs_share_an_endpoint() {
    let pair = pair();
    let (near, far) = (open(&pair.a), open(&pair.b));
    thread::scope(|scope| {
        for seed in 0..8 {
            let (a, b) = connect(&near, &far, |_| {});
            scope.spawn(move || {
                for round in 0..20 {
                    let bytes = random_bytes(200_000, seed * 100 + round);
                    let sink = b.region(&vec![0; bytes.len()]);
                    b.qp.receive(round, &sink).unwrap();
                    a.qp.post(Request::send(&a.region(&bytes))).unwrap();
                    assert_eq!((b.wait().id, a.wait().len), (round, 200_000));
                    assert!(sink.to_vec() == bytes);
                }
            });
        }
    });
}

#[test]
fn a_link_that_goes_down_fails_its_work_and_serves_again_once_it_is_up() {
    let pair = pair();
    let (near, far) = (open(&pair.a), open(&pair.b));
    let connections: Vec<_> = (0..3)
        .map(|_| connect(&near, &far, |options| options.cc = Some("none:window=512".to_owned())))
        .collect();
    ip(&pair.a.namespace, "link set eth0 down");
    // The first fills the transmit ring, so that the others find no room at all.
    for (a, b) in &connections {
        a.qp.post(Request::write(&a.region(&[0; 1 << 20]), b.region(&[0; 1 << 20]).remote()))
            .unwrap();
    }
    for (a, _) in &connections {
        assert!(
            a.completions
                .wait(PATIENCE)
                .unwrap_err()
                .to_string()
                .contains("check that it is running")
        );
    }
    assert!(near.counters().link.dropped_link_stalled > 0);
    ip(&pair.a.namespace, "link set eth0 up");
    let (a, b) = connect(&near, &far, |_| {});
    let sink = b.region(&[0]);
    a.qp.post(Request::write(&[1], sink.remote())).unwrap();
    a.wait();
    assert_eq!(sink.to_vec(), [1]);
}
