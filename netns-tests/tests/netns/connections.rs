//! `listen` and `connect` in the Rust API.

use std::io::Read;
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::{self, net::UnixDatagram};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyrdma::raw::cm::Port;
use anyrdma::{
    Cause, Connection, Endpoint, Error, GRH_LEN, LinkChoice, Listener, Reason, Request, Service,
};
use anyrdma_lab::Pair;
use anyrdma_netns_tests::*;
use anyrdma_protocol::Instant;
use anyrdma_protocol::roce::cm::{Addresses, Event, Manager, Offer, PortSpace};
use anyrdma_protocol::wire::ip::{Envelope, Marking};
use anyrdma_protocol::wire::roce::{Mtu, Outgoing};

fn endpoints(pair: &Pair, link: LinkChoice) -> [Endpoint; 2] {
    [&pair.a, &pair.b].map(|host| open_with(host, |config| config.link = link))
}

/// Connects `client` to `server` through the listener, and returns each end's connection.
pub(crate) fn meet(
    near: &Endpoint,
    listener: &Listener,
    address: SocketAddr,
    client: &mut End,
    server: &mut End,
) -> [Connection; 2] {
    thread::scope(|scope| {
        let accepted = scope.spawn(|| {
            let request = listener.next(PATIENCE).unwrap().unwrap();
            assert!(request.private_data().starts_with(b"hello\0"));
            request.accept(&mut server.qp, b"welcome").unwrap()
        });
        let connection = near.connect(&mut client.qp, address, b"hello").unwrap();
        assert!(connection.private_data().starts_with(b"welcome\0"));
        [connection, accepted.join().unwrap()]
    })
}

#[test]
fn each_service_connects_by_address_and_port() {
    for link in [LinkChoice::Xdp, LinkChoice::Udp, LinkChoice::Shm] {
        let pair = pair_for(link);
        let [near, far] = endpoints(&pair, link);
        for (service, ip) in [
            (Service::Rc, pair.b.ipv4),
            (Service::Rc, pair.b.ipv6),
            (Service::Uc, pair.b.ipv4),
            (Service::Ud, pair.b.ipv6),
        ] {
            let listener = far.listen("[::]:0".parse().unwrap(), service).unwrap();
            let [mut client, mut server] = [&near, &far]
                .map(|endpoint| End::new(endpoint, |options| options.service = service));
            let inbox = server.region(&[0; GRH_LEN + 4]);
            server.qp.receive(0, &inbox).unwrap();
            let [ours, theirs] = meet(
                &near,
                &listener,
                SocketAddr::new(ip, listener.address().port()),
                &mut client,
                &mut server,
            );
            assert_eq!(theirs.peer().ip(), if ip.is_ipv4() { pair.a.ipv4 } else { pair.a.ipv6 });
            client
                .qp
                .post(
                    ours.destination()
                        .map_or(Request::send(b"ping"), |to| Request::send_to(b"ping", to)),
                )
                .unwrap();
            let len = server.wait().len as usize;
            assert!(inbox.to_vec()[..len].ends_with(b"ping"));
            if service != Service::Ud {
                assert!(!theirs.wait_for_end(Duration::ZERO));
                ours.disconnect().unwrap();
                assert!(theirs.wait_for_end(PATIENCE) && ours.wait_for_end(PATIENCE));
            }
        }
    }
}

#[test]
fn connections_are_made_and_ended_under_heavy_loss() {
    let pair = pair();
    let switch = Switch::between(&pair, 1500);
    let [near, far] = endpoints(&pair, LinkChoice::Udp);
    let listener = far.listen((pair.b.ipv4, 7471).into(), Service::Rc).unwrap();
    switch.drop_where("numgen inc mod 11 { 0, 4, 5 }");
    for _ in 0..6 {
        let [mut client, mut server] = [&near, &far].map(|endpoint| End::new(endpoint, |_| {}));
        let [ours, theirs] = meet(&near, &listener, listener.address(), &mut client, &mut server);
        drop(ours);
        assert!(theirs.wait_for_end(PATIENCE));
    }
    assert!(switch.heal() > 5 && listener.next(Duration::ZERO).unwrap().is_none());
}

#[test]
fn each_refusal_is_told_apart() {
    let pair = pair();
    ip(&pair.a.namespace, "link set eth0 mtu 9000");
    let (large, far) = (open_with(&pair.a, |config| config.link = LinkChoice::Udp), open(&pair.b));
    let near =
        open_with(&pair.a, |config| (config.link, config.mtu) = (LinkChoice::Udp, Some(far.mtu())));
    let listener = far.listen((pair.b.ipv4, 7471).into(), Service::Rc).unwrap();
    assert!(matches!(
        far.listen("0.0.0.0:7471".parse().unwrap(), Service::Rc),
        Err(Error::AddressInUse(_))
    ));
    let fail = |endpoint: &Endpoint, address: SocketAddr| {
        endpoint.connect(&mut End::new(endpoint, |_| {}).qp, address, &[]).unwrap_err()
    };
    let reason = |error| match error {
        Error::Rejected { reason, data, .. } => (reason, data[0]),
        error => panic!("{error}"),
    };
    assert_eq!(reason(fail(&near, (pair.b.ipv4, 9).into())), (Reason::NO_LISTENER, 0));
    assert_eq!(reason(fail(&large, listener.address())), (Reason::WRONG_MTU, 0));
    thread::scope(|scope| {
        scope.spawn(|| listener.next(PATIENCE).unwrap().unwrap().reject(&[42]).unwrap());
        assert_eq!(reason(fail(&near, listener.address())), (Reason::APPLICATION, 42));
    });
    assert!(matches!(
        fail(&near, "198.18.0.9:7471".parse().unwrap()),
        Error::Connect { cause: Cause::NoRoute, .. }
    ));
    let firewall = |host: &anyrdma_lab::Host, hook: &str, verdict: &str| {
        let rules = format!(
            "add table inet wall; add chain inet wall c {{ type filter hook {hook} priority 0; }}; add rule inet wall c udp dport 4791 {verdict}"
        );
        nft(&host.namespace, &rules);
        assert!(matches!(
            fail(&near, listener.address()),
            Error::Connect { cause: Cause::Prohibited, .. }
        ));
    };
    firewall(&pair.b, "input", "reject with icmpx type admin-prohibited");
    firewall(&pair.a, "output", "drop");
}

#[test]
fn an_endpoint_reaches_itself_and_its_neighbours_once_loopback_is_up() {
    let pair = pair();
    ip(&pair.a.namespace, "link set lo down");
    let (first, second) = (open(&pair.a), open(&pair.a));
    let listener = first.listen("0.0.0.0:7471".parse().unwrap(), Service::Rc).unwrap();
    let address = SocketAddr::new(pair.a.ipv4, 7471);
    let refusal = second.connect(&mut End::new(&second, |_| {}).qp, address, &[]).unwrap_err();
    assert!(refusal.to_string().contains("ip link set lo up"), "{refusal}");
    ip(&pair.a.namespace, "link set lo up");
    for near in [&first, &second] {
        let (mut client, mut server) = (End::new(near, |_| {}), End::new(&first, |_| {}));
        let _connections = meet(near, &listener, address, &mut client, &mut server);
        let bytes = random_bytes(1 << 20, 1);
        let (original, copy) = (server.region(&bytes), client.region(&vec![0; bytes.len()]));
        client.qp.post(Request::read(&copy, original.remote())).unwrap();
        client.wait();
        assert!(copy.to_vec() == bytes && server.qp.link() == Some(anyrdma::LinkKind::Udp));
    }
}

/// A client's first frame to a UD listener at `server`.
fn lookup_frame(client: SocketAddr, server: SocketAddr) -> Vec<u8> {
    let (mut manager, now) = (Manager::new(9, Mtu::MIN, 1), Instant::ZERO);
    let (hosts, space) = ((client.ip(), server.ip()), PortSpace::UDP);
    let addresses = Addresses { space, client, server };
    manager.connect(now, hosts, addresses, (None, Offer::default()), &[]).unwrap();
    let lookup = manager.poll_transmit(now).unwrap();
    let envelope = Envelope::new(([0; 6], hosts.0), ([0; 6], hosts.1)).unwrap();
    let outgoing = Outgoing::new(&envelope, &lookup.header, lookup.payload.len());
    let mut frame = vec![0; outgoing.frame_len()];
    let marking = Marking { source_port: 0xC000, traffic_class: 0 };
    let fill = |part: &mut [u8]| (&lookup.payload[..]).read_exact(part);
    outgoing.emit(&mut frame.as_mut_slice().into(), marking, fill).unwrap();
    frame
}

#[test]
fn a_request_that_is_passed_on_between_bind_and_listen_waits_for_the_listener() {
    let pair = pair();
    let far = open_with(&pair.b, |config| config.link = LinkChoice::Udp);
    let claim =
        |port| Port::claim(&far, PortSpace::UDP, (pair.b.ipv4, port).into(), false).unwrap();
    let port = claim(7000);
    let frame = lookup_frame((pair.a.ipv4, 1).into(), port.address());
    let name = format!("anyrdma/port/{:x}/{}", PortSpace::UDP.0, port.address());
    let mailbox = unix::net::SocketAddr::from_abstract_name(name).unwrap();
    let sender = pair.b.namespace.run(UnixDatagram::unbound).unwrap().unwrap();
    sender.send_to_addr(&frame, &mailbox).unwrap();
    // The thread that serves a claim reads the mailboxes in the same round.
    let _other = claim(7001);

    let (events, inbox) = mpsc::channel();
    let _listening = port.listen(Box::new(move |event| drop(events.send(event)))).unwrap();
    assert!(matches!(inbox.recv_timeout(PATIENCE), Ok(Event::Request(_))));
}
