//! The host changes under an open endpoint.

use std::net::IpAddr;
use std::time::Duration;

use anyrdma::{Mtu, Request, Service};
use anyrdma_netns_tests::*;

use crate::{LINKS, name, open_as, transfer, under_traffic};

#[test]
fn a_link_that_is_down_for_a_second_loses_nothing() {
    for settings in ["xdp_mode=native", "xdp_mode=generic", "threads=2", "link=udp"] {
        let pair = pair_with(|wiring| wiring.queues = 2);
        let [near, far] = [&pair.a, &pair.b].map(|host| open_as(host, settings));
        // One process for both steps, so that a busy machine does not stretch the second.
        let flap = |host: &anyrdma_lab::Host| {
            let script = "ip link set eth0 down; sleep 1; ip link set eth0 up";
            Process::run(host.namespace.command("nice").args(["-n", "-20", "sh", "-c", script]))
                .success();
        };
        under_traffic(&near, &far, |goes_on| {
            flap(&pair.a);
            goes_on();
            flap(&pair.b);
        });
        assert!(near.counters().transport.retransmits > 0, "{settings}");
    }
}

#[test]
fn the_default_retries_outlast_such_a_flap_and_each_message_comes_once() {
    let pair = pair();
    let (near, far) = connect(&open(&pair.a), &open(&pair.b), |_| {});
    let inbox = far.region(&[0; 64]);
    (0..64).for_each(|id| far.qp.receive(id, inbox.slice(id as usize..=id as usize)).unwrap());
    ip(&pair.a.namespace, "link set eth0 down");
    let mut raise = pair.a.namespace.command("nice");
    let raise =
        Process::spawn(raise.args(["-n", "-20", "sh", "-c", "sleep 1; ip link set eth0 up"]));
    (0..64).for_each(|byte| near.qp.post(Request::send(&[byte + 1])).unwrap());
    raise.finish().success();
    assert!((0..64).all(|id| far.wait().id == id));
    (0..64).for_each(|_| _ = near.wait());
    assert_eq!(inbox.to_vec(), Vec::from_iter(1..=64));
    assert!(far.completions.wait(Duration::ZERO).is_err());
}

#[test]
fn a_new_mac_address_and_a_new_gateway_are_followed() {
    let mut pair = pair();
    let router = Router::between(&mut pair);
    let [near, far] = [&pair.a, &pair.b].map(open);
    under_traffic(&near, &far, |goes_on| {
        // The router drops frames for its old address, and announces the new one.
        sysctl(&router.namespace, "ipv4/conf/a/arp_notify", "1");
        ip(&router.namespace, "link set dev a address 02:00:00:00:00:aa");
        goes_on();
        ip(&router.namespace, "link add spare link a up address 02:00:00:00:00:bb type macvlan");
        ip(&router.namespace, "address add 198.18.0.253/32 dev spare");
        sysctl(&router.namespace, "ipv4/conf/all/arp_ignore", "1");
        sysctl(&router.namespace, "ipv4/conf/all/rp_filter", "2");
        ip(&pair.a.namespace, "route replace default via 198.18.0.253");
        nft(
            &router.namespace,
            "add table ip old; add chain ip old out { type filter hook forward priority 0; }; add rule ip old out iifname a drop",
        );
        goes_on();
        // The router finds ours again by ARP.
        sysctl(&pair.a.namespace, "ipv4/conf/eth0/arp_notify", "1");
        ip(&pair.a.namespace, "link set dev eth0 address 02:00:00:00:00:cc");
    });
}

#[test]
fn a_permanent_neighbour_stays_permanent() {
    let pair = pair();
    ip(&pair.b.namespace, "link set dev eth0 address 02:00:00:00:00:02");
    ip(
        &pair.a.namespace,
        &format!("neigh add {} dev eth0 lladdr 02:00:00:00:00:02 nud permanent", pair.b.ipv4),
    );
    let near = open(&pair.a);
    let ends = connect(&near, &open(&pair.b), |_| {});
    ip(&pair.a.namespace, "address add 198.18.0.7/24 dev eth0");
    eventually("the change has been seen", || {
        near.present_addresses().contains(&"198.18.0.7".parse().unwrap())
    });
    transfer(&ends, 1000);
    assert!(ip(&pair.a.namespace, "neigh show").contains("PERMANENT"));
}

#[test]
fn a_new_address_and_a_new_mtu_hold_for_new_connections() {
    for link in LINKS {
        let pair = pair_with(|wiring| wiring.mtu = 3000);
        let [near, far] =
            [&pair.a, &pair.b].map(|host| open_as(host, &format!("link={}", name(link))));
        let new: IpAddr = "198.18.0.22".parse().unwrap();
        ip(&pair.b.namespace, "-4 address flush dev eth0");
        ip(&pair.b.namespace, &format!("address add {new}/24 dev eth0"));
        for host in [&pair.a, &pair.b] {
            ip(&host.namespace, "link set eth0 mtu 1500");
        }
        let small = Mtu::new(1024).unwrap();
        eventually("both have followed", || {
            far.present_addresses()[0] == new && [near.mtu(), far.mtu()] == [small; 2]
        });
        let ends = connect(&near, &far, |_| {});
        transfer(&ends, 100_000);
        assert_eq!(ends.1.qp.address().ip, new);
        assert_eq!(far.counters().link.xdp_redirected > 90, name(link) == "xdp");
        assert!(End::new(&far, |_| {}).qp.bind(pair.b.ipv4).is_err());
    }
}

#[test]
fn a_queue_pair_made_while_the_mtu_was_low_takes_the_path_mtu_that_is_agreed() {
    let pair = pair_with(|wiring| wiring.mtu = 3000);
    let [near, far] = [&pair.a, &pair.b].map(|host| open_as(host, "link=udp"));
    let set_mtu = |mtu: u32, path_mtu: u32| {
        ip(&pair.a.namespace, &format!("link set eth0 mtu {mtu}"));
        eventually("it has followed", || near.mtu().bytes() == path_mtu);
    };
    set_mtu(1500, 1024);
    let [mut client, mut server] = [&near, &far].map(|endpoint| End::new(endpoint, |_| {}));
    set_mtu(3000, 2048);
    let listener = far.listen((pair.b.ipv4, 0).into(), Service::Rc).unwrap();
    let _connections = std::thread::scope(|scope| {
        let accepted = scope.spawn(|| {
            let request = listener.next(PATIENCE).unwrap().unwrap();
            request.accept(&mut server.qp, b"").unwrap()
        });
        [near.connect(&mut client.qp, listener.address(), b"").unwrap(), accepted.join().unwrap()]
    });
    transfer(&(client, server), 100_000);
}
