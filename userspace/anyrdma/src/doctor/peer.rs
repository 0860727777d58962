//! What the network does to packets on their way to a peer.

use std::net::IpAddr;
use std::sync::Mutex;

use anyrdma_protocol::wire::roce::{self, Mtu};
use anyrdma_protocol::wire::sounding::Sounding;
use anyrdma_protocol::wire::ub;
use rustix::io::Errno;

use super::sounder::{Echo, Query, Sounder};
use super::{Finding, Verdict, from_error, quoted};
use crate::host::{self, Interface, Netlink};
use crate::{Config, Endpoint, Error, LinkChoice};

/// DSCP 26, as RoCE fabrics often use, and ECT(0).
const TRAFFIC_CLASS: u8 = 26 << 2 | 0b10;
/// Every network carries an IP packet of this size.
const SMALL: u32 = 256;

pub(super) fn examine(
    netlink: Netlink,
    interface: &Interface,
    config: &Config,
    (peer, mtu): (IpAddr, Mtu),
) -> Vec<Finding> {
    // Soundings take a socket, and so the kernel's address.
    let mut by_socket =
        Config { link: LinkChoice::Udp, iface: Some(interface.name.clone()), ..Config::default() };
    by_socket.allow = config.allow.clone();
    let open = || {
        let netlink = Mutex::new(netlink);
        let interface = Interface::for_endpoint(&mut host::lock(&netlink), &by_socket, None)?;
        let hosts = host::hosts_toward(&netlink, &interface, None, peer)?;
        Sounder::open(hosts, interface.index)
            .map_err(Error::system("open a socket"))
            .map(|it| (it, hosts.1))
    };
    let (mut sounder, peer) = match open() {
        Ok(opened) => opened,
        Err(error) => return vec![from_error("reach", &error)],
    };
    if !config.allow.admits(peer) {
        let fix = format!("export ANYRDMA_ALLOW=THE_PRESENT_LIST,{peer}");
        return vec![Verdict::Problem.on("allow", format!("{peer} is not on the allow-list"), fix)];
    }
    let listener = Endpoint::open(&by_socket);
    let mut reach = |port, weight| reach(&mut sounder, (peer, port), weight, listener.is_ok());
    let (there_and_back, answer) = reach(roce::PORT, Verdict::Problem);
    let Some(answer) = answer else { return vec![there_and_back] };
    let mut findings =
        vec![there_and_back, reach(ub::PORT, Verdict::Warning).0, nat(&sounder, peer, &answer)];
    findings.extend(peer_mtu(interface, peer, answer.mtu));
    findings.push(path_mtu(&mut sounder, interface, answer.mtu, mtu));
    findings.extend(markings(&mut sounder, config));
    findings
}

fn reach(
    sounder: &mut Sounder,
    (peer, port): (IpAddr, u16),
    weight: Verdict,
    can_listen: bool,
) -> (Finding, Option<Sounding>) {
    let tables = if peer.is_ipv4() { "iptables" } else { "ip6tables" };
    let admit = |chain: &str, place: &str| {
        format!("sudo {tables} -I {chain} -p udp --dport {port} -j ACCEPT  # {place}")
    };
    let there = admit("INPUT", &format!("on {peer}, and likewise in any security group"));
    let (detail, fix) = match sounder.ask(Query { port, size: 0, traffic_class: 0 }) {
        Echo::Answer(answer, rtt) => {
            let detail = format!("{peer} answers on UDP port {port} in {} us", rtt.as_micros());
            // Behind NAT, the knock goes to the translator.
            let can_tell = can_listen && answer.source == sounder.ours;
            let finding = match can_tell.then(|| sounder.is_knocked_at(port)) {
                Some(Ok(true)) => Finding::ok("reach", format!("{detail}, and reaches that port here")),
                Some(Ok(false)) => weight.on(
                    "reach",
                    format!("{detail}, but that port is blocked toward this host, and RDMA's answers come to it"),
                    admit("INPUT", "here, and likewise in any security group"),
                ),
                _ => Finding::ok("reach", format!("{detail}; the way back was not checked")),
            };
            return (finding, Some(answer));
        }
        Echo::Kept(Errno::PERM) => {
            (format!("UDP port {port} is blocked by this host's firewall"), admit("OUTPUT", "here"))
        }
        Echo::Refused(Errno::CONNREFUSED, _) => (
            format!(
                "no endpoint is open on {peer}, or UDP port {port} is blocked by a firewall that rejects"
            ),
            format!("anyrdma doctor --serve  # on {peer}"),
        ),
        Echo::Refused(Errno::ACCESS, _) | Echo::Refused(_, 9 | 10 | 13) => {
            (format!("UDP port {port} is blocked by a firewall on the way to {peer}"), there)
        }
        Echo::Kept(errno) | Echo::Refused(errno, _) => (
            format!("{peer} cannot be reached: {errno}"),
            format!("ip route get {peer} && ping -c 3 {peer}"),
        ),
        Echo::Silence => (
            format!(
                "nothing comes back: UDP port {port} is blocked, or {peer} is down or does not have {} on its allow-list",
                sounder.ours.ip()
            ),
            there,
        ),
    };
    (weight.on("reach", detail, fix), None)
}

fn nat(sounder: &Sounder, peer: IpAddr, answer: &Sounding) -> Finding {
    let (ours, tables) = (sounder.ours, if peer.is_ipv4() { "iptables" } else { "ip6tables" });
    let broken = |change: String, fix| {
        Verdict::Problem.on("nat", format!("NAT {change}, which breaks the ICRC"), fix)
    };
    if answer.destination != peer {
        let inner = answer.destination;
        broken(
            format!("turns {peer} into {inner}"),
            format!("anyrdma doctor {inner}  # use that address, with a route to it"),
        )
    } else if answer.source != ours {
        broken(
            format!("turns {ours} into {}", answer.source),
            format!(
                "sudo {tables} -t nat -I POSTROUTING -p udp --dport 4791:4792 -j ACCEPT  # where it translates; {peer} then needs a route to {}",
                ours.ip()
            ),
        )
    } else {
        Finding::ok("nat", "addresses and ports arrive as they were sent")
    }
}

fn peer_mtu(interface: &Interface, peer: IpAddr, theirs: u32) -> Option<Finding> {
    let Interface { name, mtu, .. } = interface;
    let fix =
        format!("sudo ip link set dev {} mtu {theirs}  # or give {peer} MTU {mtu}", quoted(name));
    match theirs {
        0 => None,
        _ if theirs == *mtu => Some(Finding::ok("mtu", format!("both ends have MTU {mtu}"))),
        _ => Some(Verdict::Warning.on(
            "mtu",
            format!("unequal MTUs: {mtu} on {name}, but {theirs} at {peer}"),
            fix,
        )),
    }
}

fn path_mtu(sounder: &mut Sounder, interface: &Interface, theirs: u32, ours: Mtu) -> Finding {
    let limit = interface.mtu.min(if theirs == 0 { u32::MAX } else { theirs }).min(9216);
    let (mut passing, mut failing, mut size, mut is_told) = (SMALL, limit + 1, limit, false);
    while passing + 1 < failing {
        match sounder.ask(Query { port: roce::PORT, size, traffic_class: 0 }) {
            Echo::Answer(..) => passing = size,
            Echo::Silence => failing = size,
            _ => (failing, is_told) = (size, true),
        }
        size = passing.midpoint(failing);
    }
    let (used, fitting) = (Mtu::fitting(limit).min(Some(ours)), Mtu::fitting(passing));
    let detail = format!("packets of up to {passing} bytes get through");
    if fitting >= used {
        return Finding::ok("path_mtu", detail);
    }
    let fate = if is_told { "refuses" } else { "silently drops" };
    Verdict::Problem.on(
        "path_mtu",
        format!("only {detail}: a hop {fate} those of path MTU {}", used.unwrap_or(ours)),
        format!("export ANYRDMA_MTU={}  # at both ends", fitting.unwrap_or(Mtu::MIN)),
    )
}

fn markings(sounder: &mut Sounder, config: &Config) -> [Finding; 2] {
    let arrived =
        match sounder.ask(Query { port: roce::PORT, size: 0, traffic_class: TRAFFIC_CLASS }) {
            Echo::Answer(answer, _) => Some(answer.traffic_class),
            _ => None,
        };
    let (rules, blind) =
        ("sudo nft list ruleset | grep -iE 'dscp|ecn'  # on each hop", "export ANYRDMA_CC=swift");
    let algorithm =
        config.algorithms.build(&config.cc).map(|it| it.name().to_owned()).unwrap_or_default();
    let needs_ecn = matches!(&*algorithm, "dcqcn" | "ldcp");
    let ecn = match arrived.map(|class| class & 0b11) {
        None => {
            Verdict::Warning.on("ecn", "packets with ECN and a DSCP are dropped on the way", rules)
        }
        Some(0) if needs_ecn => Verdict::Problem.on(
            "ecn",
            format!("ECN is cleared on the way, and {algorithm} has no other signal"),
            blind,
        ),
        Some(0) => Verdict::Warning.on(
            "ecn",
            "ECN is cleared on the way, so only algorithms that go by delay work",
            blind,
        ),
        Some(_) => Finding::ok("ecn", "the ECN field survives; whether switches mark is not known"),
    };
    let dscp = match arrived.map(|class| class >> 2) {
        Some(dscp) if dscp == TRAFFIC_CLASS >> 2 => Finding::ok("dscp", "the DSCP survives"),
        Some(dscp) => Verdict::Warning.on(
            "dscp",
            format!("DSCP 26 arrives as {dscp}, so traffic classes have no effect"),
            rules,
        ),
        None => Verdict::Warning.on("dscp", "the same packets were to show the DSCP", rules),
    };
    [ecn, dscp]
}
