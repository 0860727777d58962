//! Addresses of an endpoint's own, routers and overlays.

use std::net::{IpAddr, SocketAddr};

use anyrdma::Service;
use anyrdma_lab::{Host, Pair};
use anyrdma_netns_tests::*;

use crate::{LINKS, name, open_as, transfer};

fn ping(host: &Host, options: &str, peer: &str) -> bool {
    let arguments = format!("-c 2 -i 0.01 -w 30 {options} {peer}");
    Process::run(host.namespace.command("ping").args(arguments.split_whitespace())).code == Some(0)
}

fn check_own_addresses(pair: &Pair, mode: &str, own: [&str; 2]) {
    let settings = format!("xdp_mode={mode} address={}", own.join(","));
    let far = open_as(&pair.b, &settings);
    assert!(!ip(&pair.b.namespace, "address").contains(own[0]));
    for (own, ours, kernels) in
        [(own[0], pair.a.ipv4, pair.b.ipv4), (own[1], pair.a.ipv6, pair.b.ipv6)]
    {
        assert!(ping(&pair.a, "", own) && ping(&pair.a, "-s 1400", own), "{own} in {mode} mode");
        assert!(ping(&pair.a, "", &kernels.to_string()));
        let (near, own) = (open(&pair.a), own.parse::<IpAddr>().unwrap());
        let mut ends = (End::new(&near, |_| {}), End::new(&far, |_| {}));
        ends.0.qp.bind(ours).and(ends.1.qp.bind(own)).unwrap();
        ends.0
            .qp
            .connect(&ends.1.qp.address())
            .and(ends.1.qp.connect(&ends.0.qp.address()))
            .unwrap();
        transfer(&ends, 1 << 20);
        transfer(&(ends.1, ends.0), 1 << 20);

        let server = SocketAddr::new(own, 7471);
        let listener = far.listen(server, Service::Rc).unwrap();
        let mut ends = (End::new(&near, |_| {}), End::new(&far, |_| {}));
        let _connections = std::thread::scope(|scope| {
            let client = scope.spawn(|| near.connect(&mut ends.0.qp, server, b"").unwrap());
            (
                listener.next(PATIENCE).unwrap().unwrap().accept(&mut ends.1.qp, b"").unwrap(),
                client.join().unwrap(),
            )
        });
        transfer(&ends, 100_000);
    }
    drop(far);
    let server = serve(&pair.b, &format!("--xdp-mode {mode} --address {}", own.join(",")));
    let run = format!("perf write {} --protocol ub --verify --seconds 0.1", pair.b.ipv6);
    Process::run(&mut anyrdma(&pair.a, &run)).success();
    server.finish().success();
}

#[test]
fn an_endpoint_with_its_own_addresses_answers_ping_and_carries_transfers() {
    for mode in ["native", "generic"] {
        check_own_addresses(&pair(), mode, ["198.18.0.50", "2001:2::50"]);
    }
}

#[test]
fn so_does_one_behind_a_router() {
    let mut pair = pair();
    let _router = Router::between(&mut pair);
    check_own_addresses(&pair, "native", ["198.18.1.50", "2001:2:1::50"]);
    check_both_links(&pair);
}

#[test]
fn a_neighbour_that_checks_on_an_own_address_gets_an_answer() {
    let pair = pair();
    let _far = open_as(&pair.b, "address=198.18.0.50,2001:2::50");
    for own in ["198.18.0.50", "2001:2::50"] {
        assert!(ping(&pair.a, "", own));
        // That asks by unicast.
        ip(&pair.a.namespace, &format!("neigh change {own} dev eth0 nud probe"));
        let state = || ip(&pair.a.namespace, &format!("neigh show {own}"));
        eventually("the check is over", || !state().contains("PROBE"));
        assert!(state().contains("REACHABLE"), "{}", state());
    }
}

#[test]
fn an_own_address_that_cannot_work_is_refused() {
    let pair = pair();
    let fails = |arguments: &str| {
        Process::run(&mut anyrdma(&pair.a, &format!("perf serve --address {arguments}")))
    };
    fails("198.18.0.1").assert_failed(2, &["eth0 has the address 198.18.0.1 already"]);
    fails("198.18.0.50 --link udp").assert_failed(2, &["needs the xdp link"]);
    let _owner = open(&pair.a);
    fails("198.18.0.50").assert_failed(1, &["another anyrdma process has its AF_XDP queues"]);
}

fn check_both_links(pair: &Pair) {
    for link in LINKS {
        for (operation, peer) in
            [("write", pair.b.ipv4), ("read", pair.b.ipv6), ("send --protocol ub", pair.b.ipv4)]
        {
            let report =
                perf(pair, &format!("--link {}", name(link)), &format!("{operation} {peer}"));
            assert_eq!(report["link"], name(link));
        }
    }
}

/// As Flannel has it: each pod's veth is on a bridge of its node, and VXLAN joins those.
#[test]
fn pods_on_an_overlay_with_mtu_1450_carry_transfers() {
    let (nodes, pods) = (pair(), pair());
    ip(&pods.a.namespace, "link del eth0");
    for (node, other, pod) in [(&nodes.a, &nodes.b, &pods.a), (&nodes.b, &nodes.a, &pods.b)] {
        let on_node = |command: &str| ip(&node.namespace, command);
        // Here the nodes have the same addresses as their pods.
        sysctl(&node.namespace, "ipv4/conf/all/arp_ignore", "1");
        on_node("link add cni0 mtu 1450 up type bridge mcast_snooping 0");
        on_node(&format!(
            "link add overlay mtu 1450 master cni0 up type vxlan id 1 dstport 8472 dev eth0 remote {}",
            other.ipv4
        ));
        on_node(&format!(
            "link add pod mtu 1450 master cni0 up type veth peer name eth0 mtu 1450 netns {}",
            pod.namespace.path()
        ));
        ip(&pod.namespace, &format!("address add {}/24 dev eth0", pod.ipv4));
        ip(&pod.namespace, &format!("address add {}/64 dev eth0 nodad", pod.ipv6));
        ip(&pod.namespace, "link set eth0 up");
        eventually("the port forwards", || {
            on_node("-d link show dev pod").contains("state forwarding")
        });
    }
    check_both_links(&pods);
    check_own_addresses(&pods, "native", ["198.18.0.50", "2001:2::50"]);
}
