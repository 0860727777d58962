//! What the Rust API promises about memory and handles.

use std::time::Duration;

use anyrdma::*;
use anyrdma_netns_tests::*;

fn is_mapped(address: usize) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().any(|line| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        (usize::from_str_radix(start, 16).unwrap()..usize::from_str_radix(end, 16).unwrap())
            .contains(&address)
    })
}

#[test]
fn a_region_dropped_in_flight_stays_until_its_work_is_done() {
    let pair = pair();
    let (a, b) = connect(&open(&pair.a), &open(&pair.b), |_| {});
    let bytes = random_bytes(1 << 20, 1);
    // Addresses are reused from the top down, and nothing else here maps enough to reach its start.
    let mut source = a.domain.region(3 << 30, Access::empty()).unwrap();
    let memory = source.bytes_mut().unwrap();
    memory[..bytes.len()].copy_from_slice(&bytes);
    let start = memory.as_ptr().addr();

    // With no receive posted, the SEND cannot finish yet.
    a.qp.post(Request::send(source.slice(..bytes.len()))).unwrap();
    assert!(source.bytes_mut().is_none());
    drop(source);
    assert!(is_mapped(start));

    let sink = b.region(&vec![0; bytes.len()]);
    b.qp.receive(0, &sink).unwrap();
    a.wait();
    assert!(sink.to_vec() == bytes);
    assert!(!is_mapped(start));
}

#[test]
fn a_wrong_key_range_or_dropped_region_gets_a_nak_and_touches_nothing() {
    let pair = pair();
    let (near, far) = (open(&pair.a), open(&pair.b));
    type Spoil = fn(&End, RemoteRegion) -> RemoteRegion;
    let cases: [(Spoil, &str); 3] = [
        (|_, remote| RemoteRegion { key: Key(remote.key.0 ^ 1), ..remote }, "names no region"),
        (|_, remote| remote.at(1), "outside the region"),
        (|end, _| end.region(&[0; 5000]).remote(), "names no region"),
    ];
    for (spoil, cause) in cases {
        let (a, b) = connect(&near, &far, |_| {});
        let target = b.region(&[7; 5000]);
        a.qp.post(Request::write(&a.region(&[1; 5000]), spoil(&b, target.remote()))).unwrap();
        let Err(Error::Failed(failure)) = a.completions.wait(PATIENCE) else { panic!() };
        assert_eq!(failure.completion.unwrap().status, Status::RemoteAccess);
        assert!(failure.to_string().contains("check the remote key"), "{failure}");
        assert!(b.qp.check().unwrap_err().to_string().contains(cause));
        assert!(
            matches!(far.poll_event(), Some(Event::Failed(qpn, Failure::Denied(_))) if qpn == b.qp.address().qpn)
        );
        assert_eq!(target.to_vec(), [7; 5000]);
    }
}

#[test]
fn queue_pairs_share_receives_and_outlive_the_handles_that_made_them() {
    let pair = pair();
    let (near, far) = (open(&pair.a), open(&pair.b));
    let (domain, completions) = (far.domain(), far.completion_queue(4).unwrap());
    let (shared, buffer) = (
        domain.shared_receive_queue(2, 1).unwrap(),
        domain.region(2, Access::LOCAL_WRITE).unwrap(),
    );
    (0..2).for_each(|nth| shared.receive(nth as u64, buffer.slice(nth..=nth)).unwrap());
    let mut options = QpOptions::default();
    options.shared_receives = Some(shared);
    let connections = [(); 2].map(|()| {
        (End::new(&near, |_| {}), domain.queue_pair(&completions, options.clone()).unwrap())
    });
    drop((near, far, domain, options));
    for (nth, (sender, receiver)) in (0..).zip(&connections) {
        sender.qp.connect(&receiver.address()).unwrap();
        receiver.connect(&sender.qp.address()).unwrap();
        sender.qp.post(Request::send(&[10 + nth]).immediate(9)).unwrap();
        let done = completions.wait(PATIENCE).unwrap();
        assert_eq!(
            (done.id, done.qpn, done.immediate),
            (nth.into(), receiver.address().qpn, Some(9))
        );
        assert_eq!(receiver.link(), Some(LinkKind::Xdp(XdpMode::Native)));
    }
    assert_eq!(buffer.to_vec(), [10, 11]);
    drop((connections, completions, buffer));
    assert!(!ip(&pair.b.namespace, "link show eth0").contains("xdp"));
}

#[test]
fn misuse_is_refused_and_leaves_the_connection_working() {
    let pair = pair();
    let (near, far) = (open(&pair.a), open(&pair.b));
    let (a, b) = connect(&near, &far, |_| {});
    let (local, remote) = (a.region(&[0; 8]), b.region(&[3; 8]));
    for (outcome, advice) in [
        (a.qp.post(Request::send(&[0; 65])), "the limit is 64"),
        (a.qp.post(Request::send(&[local.slice(..); 40])), "40 asked for"),
        (a.qp.post(Request::read(&local, remote.remote()).immediate(1)), "only a SEND or a WRITE"),
        (a.qp.receive(0, b"bytes"), "needs a region"),
        (a.qp.connect(&b.qp.address()), "ReadyToSend"),
        (End::new(&near, |_| {}).qp.post(Request::send(b"")), "Init"),
        (
            a.domain.queue_pair(&b.completions, QpOptions::default()).map(drop),
            "different endpoints",
        ),
        (a.domain.region(usize::MAX >> 1, Access::all()).map(drop), "could not allocate"),
        (a.completions.wait(Duration::from_millis(1)).map(drop), "nothing completed"),
    ] {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(advice), "{message}");
    }
    a.qp.post(Request::read(&local, remote.remote())).unwrap();
    a.wait();
    assert_eq!(local.to_vec(), [3; 8]);
}

#[test]
fn two_endpoints_of_one_host_never_share_a_queue_pair_number() {
    let pair = pair();
    ip(&pair.a.namespace, "link add eth1 up type veth peer name eth2");
    ip(&pair.a.namespace, "address add 198.19.0.1/24 dev eth1");
    let endpoints = ["eth0", "eth1"]
        .map(|name| open_with(&pair.a, |config| config.iface = Some(name.to_owned())));
    let slots =
        endpoints.each_ref().map(|endpoint| End::new(endpoint, |_| {}).qp.address().qpn.slot());
    assert_eq!(slots, [1, 2]);
}
