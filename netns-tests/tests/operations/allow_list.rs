//! Sources outside the allow-list.

use std::net::SocketAddr;
use std::time::Duration;

use anyrdma::{Access, Request, Service, ub};
use anyrdma_netns_tests::*;

use crate::{open_as, transfer};

#[test]
fn a_source_outside_it_reaches_no_queue_pair_and_is_counted() {
    // The last has `xdp`, but a socket's packets come through its own socket.
    for (near, far) in [
        ("", "xdp_mode=native"),
        ("", "xdp_mode=generic"),
        ("link=udp", "link=udp"),
        ("link=udp", "xdp_mode=generic"),
    ] {
        let pair = pair();
        ip(&pair.a.namespace, "address add 198.18.0.77/24 dev eth0");
        let is_in_xdp = near.is_empty();
        let (near, far) = (
            open_as(&pair.a, near),
            open_as(&pair.b, &format!("{far} allow=198.18.0.0/28,2001:db8::/32")),
        );
        let mut trusted = connect(&near, &far, |_| {});
        transfer(&trusted, 10_000);
        drop(std::mem::replace(&mut trusted.0, End::new(&near, |_| {})));
        let target = trusted.1.region(&[0; 8000]);
        let segment = far.domain().ub().unwrap().segment(64, Access::all()).unwrap();
        // The queue pair that has gone may have had a report on its way.
        let settled =
            || (far.counters(), std::thread::sleep(Duration::from_millis(20)), far.counters());
        eventually(
            "all is quiet",
            || matches!(settled(), (one, (), other) if one.transport == other.transport),
        );
        let before = far.counters();

        for (outsider, peer) in
            [("198.18.0.77".parse().unwrap(), pair.b.ipv4), (pair.a.ipv6, pair.b.ipv6)]
        {
            let mut end = End::new(&near, |options| options.retries = 0);
            let mut address = trusted.1.qp.address();
            address.ip = peer;
            end.qp.bind(outsider).and(end.qp.connect(&address)).unwrap();
            let dropped = far.counters().link.dropped_not_allowed;
            end.qp.post(Request::write(&end.region(&[1; 8000]), target.remote())).unwrap();
            assert!(
                end.completions.wait(PATIENCE).unwrap_err().to_string().contains("never answered")
            );
            eventually("its packets are counted", || {
                far.counters().link.dropped_not_allowed >= dropped + 8
            });
        }
        let mut context = near.domain().ub().unwrap();
        context.bind("198.18.0.77".parse().unwrap()).unwrap();
        let (jfc, dropped) = (context.jfc(1).unwrap(), far.counters().link.dropped_not_allowed);
        let (jetty, remote) = (
            context.jetty(&jfc, Default::default()).unwrap(),
            context.import_segment(&segment.address()).unwrap(),
        );
        jetty.post(ub::Request::write(b"stranger", &remote)).unwrap();
        eventually("Unified Bus is counted too", || {
            far.counters().link.dropped_not_allowed > dropped
        });

        let after = far.counters();
        assert_eq!(
            (after.transport.rx_packets, after.ub.ub_rx_packets),
            (before.transport.rx_packets, 0)
        );
        assert!(!is_in_xdp || after.link.xdp_redirected == before.link.xdp_redirected);
        assert!(target.to_vec().iter().chain(&segment.to_vec()).all(|&byte| byte == 0));
    }
}

#[test]
fn an_outsider_gets_not_even_a_refusal_and_we_do_not_call_one() {
    let pair = pair();
    let (near, far) = (open(&pair.a), open_as(&pair.b, "allow=::/0"));
    let server = SocketAddr::new(pair.b.ipv4, 7471);
    let listener = far.listen(server, Service::Rc).unwrap();
    let error = near.connect(&mut End::new(&near, |_| {}).qp, server, b"").unwrap_err();
    assert!(matches!(error, anyrdma::Error::Connect { .. }), "{error}");
    assert!(
        listener.next(Duration::ZERO).unwrap().is_none()
            && far.counters().link.dropped_not_allowed > 0
    );

    let error =
        End::new(&far, |_| {}).qp.connect(&End::new(&near, |_| {}).qp.address()).unwrap_err();
    assert!(error.to_string().contains("not on the allow-list"), "{error}");
}
