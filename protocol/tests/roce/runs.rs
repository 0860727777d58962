//! Packets from the middle of a message take a short way, which must end as the long one does.

use anyrdma_protocol::roce::{Status, Verb};
use anyrdma_protocol::wire::roce::{Operation, Position, Reth, Service};

use crate::host::{Buffer, Options, SEND, write};
use crate::network::{Network, Side, psn};

const PACKETS: u32 = 200;
const LEN: u32 = PACKETS * 256;

fn network(options: &Options, joins_runs: bool) -> Network {
    let mut net = Network::with(&options.clone().with(|it| it.receive.spread.chunk = 16));
    net.joins_runs = joins_runs;
    net.run();
    net
}

/// Plays `scene` packet by packet and with runs, on standard and extended connections. Both ends
/// must come to the same completions, memory and count of packets.
fn assert_alike(expected: Status, scene: impl Fn(&mut Network, Buffer, Buffer)) {
    for options in [Options::rc(), Options::extended("none:window=256", "single")] {
        let [singly, in_runs] = [false, true].map(|joins_runs| {
            let mut net = network(&options, joins_runs);
            let (local, remote) = (net.a.buffer(LEN), net.b.buffer(LEN));
            scene(&mut net, local, remote);
            net.run();
            assert_eq!(net.taken_in_runs > 0, joins_runs);
            assert_eq!(net.a.outcomes(), [(1, expected)]);
            let ends = [(&mut net.a, local), (&mut net.b, remote)];
            ends.map(|(host, buffer)| {
                (host.outcomes(), host.device.counters().rx_packets, host.bytes(buffer).to_vec())
            })
        });
        assert!(singly == in_runs);
        assert_eq!(in_runs[0].2 == in_runs[1].2, expected == Status::Success);
    }
}

fn run_halfway(net: &mut Network) {
    net.run_until(|net| net.a.ram.written + net.b.ram.written > u64::from(LEN / 2));
}

#[test]
fn whole_messages_arrive_alike() {
    assert_alike(Status::Success, |net, local, remote| {
        net.a.post(1, write(remote.at(0)), local.whole())
    });
    assert_alike(Status::Success, |net, local, remote| {
        net.a.post(1, Verb::Read(remote.at(0)), local.whole())
    });
    assert_alike(Status::Success, |net, local, remote| {
        net.b.receive(2, remote.whole());
        net.a.post(1, SEND, local.whole());
    });
}

#[test]
fn a_run_stops_at_the_end_of_a_receive_that_is_too_small() {
    for room in [LEN / 2 - 1, LEN / 2, LEN / 2 + 1] {
        assert_alike(Status::RemoteInvalidRequest, |net, local, remote| {
            net.b.receive(2, remote.part(0, room));
            net.a.post(1, SEND, local.whole());
        });
    }
}

#[test]
fn a_run_touches_no_region_that_has_been_revoked() {
    for is_read in [false, true] {
        assert_alike(Status::RemoteAccess, |net, local, remote| {
            let verb = if is_read { Verb::Read(remote.at(0)) } else { write(remote.at(0)) };
            net.a.post(1, verb, local.whole());
            run_halfway(net);
            net.b.device.revoke(remote.key);
        });
    }
    assert_alike(Status::LocalProtection, |net, local, remote| {
        net.a.post(1, Verb::Read(remote.at(0)), local.whole());
        run_halfway(net);
        net.a.device.revoke(local.key);
    });
}

#[test]
fn a_run_that_outlasts_its_write_or_has_the_wrong_size_or_kind_is_refused() {
    let middle = Operation::Write { position: Position::Middle, target: None, immediate: None };
    let send = Operation::Send { position: Position::Middle, immediate: None, invalidate: None };
    for (operation, len, accepted) in [(middle, 256, 5), (middle, 260, 2), (send, 256, 2)] {
        let mut net = network(&Options::rc(), true);
        let remote = net.b.buffer(LEN);
        let target = Some(Reth { address: Buffer::BASE, key: remote.key, len: 6 * 256 });
        let first = Operation::Write { position: Position::First, target, immediate: None };
        net.forge(Side::A, Service::Rc, psn(0), first, 256);
        net.forge(Side::A, Service::Rc, psn(1), middle, 256);
        (2..20).for_each(|nth| net.forge(Side::A, Service::Rc, psn(nth), operation, len));
        net.run();
        assert_eq!(net.b.ram.written, accepted * 256);
        assert!(net.b.status().failure.is_some());
    }
}

#[test]
fn a_responder_with_a_window_of_its_own_is_asked_for_long_pieces() {
    let mut net = network(&Options::extended("none:window=256", "single"), true);
    let (local, remote) = (net.a.buffer(1 << 20), net.b.buffer(1 << 20));
    net.a.post(1, Verb::Read(remote.at(0)), local.whole());
    net.run();
    let longest = net.sent_by(Side::A).into_iter().filter_map(|header| match header.operation {
        Operation::ReadRequest(target) => Some(target.len / 256),
        _ => None,
    });
    assert_eq!(longest.max(), Some(512), "half of what a report spans");
    assert!(net.a.bytes(local) == net.b.bytes(remote));
}
