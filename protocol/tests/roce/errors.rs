//! Every error status: what causes it, what goes on the wire, and that no memory is touched.

use anyrdma_protocol::memory::{Access, Denied, DomainId, Key, Segment};
use anyrdma_protocol::roce::*;
use anyrdma_protocol::wire::roce::{
    Aeth, Header, Mtu, Nak, Operation, Position, Qpn, Reth, Service, Syndrome,
};

use crate::host::{Buffer, DOMAIN, Options, SEND, add, write};
use crate::network::{Network, Side, psn};

type VerbAt = fn(Remote) -> Verb;

/// Posts a request with another behind it, and checks that it alone is blamed, even unsignalled.
fn assert_refused(net: &mut Network, verb: Verb, len: u32, nak: Nak, status: Status) {
    let local = net.a.buffer(len);
    net.a.try_post(1, verb, local.whole(), Flags::empty()).unwrap();
    net.a.post(2, SEND, local.part(0, 0));
    net.run();
    assert_eq!(net.answers(), [(0, Syndrome::Nak(nak))], "{verb:?}");
    assert_eq!(net.a.outcomes(), [(1, status), (2, Status::Flushed)]);
    assert_eq!((net.a.status().state, net.b.status().state), (State::Error, State::Error));
    assert_eq!((net.a.ram.written, net.b.ram.written, net.b.ram.atomics), (0, 0, 0));
}

#[test]
fn a_wrong_key_range_right_or_domain_gets_a_remote_access_nak() {
    type Target = fn(&mut Network, Access, u32) -> Remote;
    let targets: [(Target, Denied); 7] = [
        (
            |net, _, len| Remote {
                key: Key(net.b.buffer(len).key.0 ^ 1),
                ..net.b.buffer(len).at(0)
            },
            Denied::Key,
        ),
        (|net, _, len| net.b.register(len, Access::all(), DomainId(9)).at(0), Denied::Key),
        (
            |net, _, len| {
                let gone = net.b.buffer(len);
                net.b.device.revoke(gone.key);
                gone.at(0)
            },
            Denied::Key,
        ),
        (|net, right, len| net.b.register(len, !right, DOMAIN).at(0), Denied::Rights),
        (|net, _, len| net.b.buffer(len - 1).at(0), Denied::Bounds),
        (
            |net, _, len| Remote { address: Buffer::BASE - 8, ..net.b.buffer(len).at(0) },
            Denied::Bounds,
        ),
        (|net, _, len| Remote { address: u64::MAX - 7, ..net.b.buffer(len).at(0) }, Denied::Bounds),
    ];
    let verbs: [(VerbAt, _, _); 3] = [
        (write, Access::REMOTE_WRITE, 1000),
        (Verb::Read, Access::REMOTE_READ, 1000),
        (|to| add(to, 1), Access::REMOTE_ATOMIC, 8),
    ];
    for (target, denied) in targets {
        for (verb, right, len) in verbs {
            let mut net = Network::with(&Options::rc());
            let verb = verb(target(&mut net, right, len));
            assert_refused(&mut net, verb, len, Nak::RemoteAccess, Status::RemoteAccess);
            assert_eq!(net.b.events(), [Event::Failed(net.b.qpn, Failure::Denied(denied))]);
            assert_eq!(net.b.device.counters().resp_remote_access_errors, 1);
        }
    }
}

#[test]
fn an_empty_read_or_write_needs_no_key() {
    let mut net = Network::with(&Options::rc());
    let nowhere = Remote { address: 1, key: Key(0) };
    net.a.post(1, write(nowhere), Segment::default());
    net.a.post(2, Verb::Read(nowhere), Segment::default());
    net.run();
    assert_eq!(net.a.outcomes(), [(1, Status::Success), (2, Status::Success)]);
}

#[test]
fn a_refused_write_with_immediate_fails_its_receive() {
    let mut net = Network::with(&Options::rc());
    let remote = net.b.buffer(1);
    (7..9).for_each(|id| net.b.receive(id, remote.whole()));
    assert_refused(
        &mut net,
        Verb::Write { to: remote.at(1), immediate: Some(0) },
        1,
        Nak::RemoteAccess,
        Status::RemoteAccess,
    );
    assert_eq!(net.b.outcomes(), [(7, Status::LocalAccess), (8, Status::Flushed)]);
}

#[test]
fn so_does_one_that_the_queue_pair_does_not_allow() {
    let mut options = Options::rc();
    options.access = Access::REMOTE_READ;
    let mut net = Network::with(&options);
    let remote = net.b.buffer(1);
    net.b.receive(7, remote.whole());
    let write = Verb::Write { to: remote.at(0), immediate: Some(0) };
    assert_refused(&mut net, write, 1, Nak::InvalidRequest, Status::RemoteInvalidRequest);
    assert_eq!(net.b.outcomes(), [(7, Status::LocalAccess)]);
}

#[test]
fn a_short_or_forbidden_receive_fails_at_both_ends() {
    for (len, access, nak, theirs, ours) in [
        (
            99,
            Access::LOCAL_WRITE,
            Nak::InvalidRequest,
            Status::RemoteInvalidRequest,
            Status::LocalLength,
        ),
        (
            100,
            Access::empty(),
            Nak::RemoteOperation,
            Status::RemoteOperation,
            Status::LocalProtection,
        ),
    ] {
        let mut net = Network::with(&Options::rc());
        let buffer = net.b.register(len, access, DOMAIN);
        net.b.receive(7, buffer.whole());
        assert_refused(&mut net, SEND, 100, nak, theirs);
        assert_eq!(net.b.outcomes(), [(7, ours)]);
    }
}

#[test]
fn what_the_responder_is_not_set_up_for_is_an_invalid_request() {
    type Change = fn(&mut Options);
    type VerbOn = fn(Buffer) -> Verb;
    let mismatch = Failure::MtuMismatch { bytes: 256, mtu: Mtu::MAX };
    let cases: [(Change, VerbOn, u32, Failure); 4] = [
        (|_| {}, |to| add(to.at(4), 1), 8, Invalid::Misaligned.into()),
        (
            |options| options.access = Access::REMOTE_READ,
            |to| write(to.at(0)),
            8,
            Invalid::NotAllowed.into(),
        ),
        (
            |options| options.receive.max_reads = 0,
            |from| Verb::Read(from.at(0)),
            8,
            Invalid::TooManyReads.into(),
        ),
        (|options| options.receive.mtu = Mtu::MAX, |to| write(to.at(0)), 1000, mismatch),
    ];
    for (change, verb, len, failure) in cases {
        let mut net = Network::new(false);
        net.connect(&Options::rc(), &Options::rc().with(change));
        let verb = verb(net.b.buffer(1000));
        assert_refused(&mut net, verb, len, Nak::InvalidRequest, Status::RemoteInvalidRequest);
        assert_eq!(net.b.status().failure, Some(failure));
    }
}

#[test]
fn packets_that_contradict_their_message_are_invalid_requests() {
    use Position::{First, Last, Middle, Only};
    let key = Network::with(&Options::rc()).b.buffer(4096).key;
    let reth = |len| Reth { address: Buffer::BASE, key, len };
    let write = |position: Position, len| Operation::Write {
        position,
        target: position.is_first().then(|| reth(len)),
        immediate: None,
    };
    let send = |position| Operation::Send { position, immediate: None, invalidate: None };
    for (packets, rule) in [
        (vec![(write(Middle, 0), 256)], Invalid::OpcodeOrder),
        (vec![(write(First, 600), 256), (write(First, 600), 256)], Invalid::OpcodeOrder),
        (vec![(write(First, 600), 256), (send(Last), 4)], Invalid::OpcodeOrder),
        (
            vec![(write(First, 600), 256), (Operation::ReadRequest(reth(1)), 0)],
            Invalid::OpcodeOrder,
        ),
        (vec![(write(Only, 4), 8)], Invalid::Length),
        (vec![(write(First, 256), 256)], Invalid::Length),
        (vec![(write(First, 300), 256), (write(Last, 0), 48)], Invalid::Length),
        (vec![(Operation::ReadRequest(reth(u32::MAX)), 0)], Invalid::Length),
        (vec![(Operation::AtomicWrite(reth(8)), 4)], Invalid::Length),
        (vec![(Operation::Flush { selector: 1, target: reth(8) }, 0)], Invalid::Unsupported),
    ] {
        let mut net = Network::with(&Options::rc());
        assert_eq!(net.b.buffer(4096).key, key);
        let sound = packets.len() as u32 - 1;
        (0..).zip(packets).for_each(|(nth, (operation, len))| {
            net.forge(Side::A, Service::Rc, psn(nth), operation, len)
        });
        net.run();
        assert_eq!(net.answers(), [(sound, Syndrome::Nak(Nak::InvalidRequest))]);
        assert_eq!(
            (net.b.status().failure, net.b.ram.written),
            (Some(rule.into()), 256 * u64::from(sound))
        );
    }
}

#[test]
fn a_read_before_a_refused_request_still_gets_its_data() {
    let mut net = Network::with(&Options::rc());
    let (local, remote) = (net.a.buffer(10_000), net.b.buffer(10_000));
    net.a.post(1, Verb::Read(remote.at(0)), local.whole());
    net.a.post(2, write(remote.at(10_000)), local.part(0, 1));
    net.run();
    assert_eq!(net.a.outcomes(), [(1, Status::Success), (2, Status::RemoteAccess)]);
}

#[test]
fn a_flawed_request_fails_in_its_turn_and_never_reaches_the_wire() {
    type Flawed = fn(&mut Network, Remote) -> (Verb, Segment);
    let cases: [(Flawed, Status); 6] = [
        (|_, to| (write(to), Segment { address: 0, len: 1, key: Key(1) }), Status::LocalProtection),
        (|net, to| (write(to), net.a.buffer(8).part(1, 8)), Status::LocalProtection),
        (
            |net, from| (Verb::Read(from), net.a.register(8, Access::empty(), DOMAIN).whole()),
            Status::LocalProtection,
        ),
        (|net, to| (add(to, 1), net.a.buffer(4).whole()), Status::LocalLength),
        (|net, to| (write(to), net.a.buffer(8).part(0, limits::MESSAGE + 1)), Status::LocalLength),
        (|net, from| (Verb::Read(from), net.a.buffer(8).whole()), Status::LocalOperation),
    ];
    for (flawed, status) in cases {
        let mut net = Network::with(&Options::rc().with(|options| options.send.max_reads = 0));
        let (local, remote) = (net.a.buffer(8), net.b.buffer(8));
        let (verb, segment) = flawed(&mut net, remote.at(0));
        net.a.post(1, write(remote.at(0)), local.whole());
        net.a.post(2, verb, segment);
        net.a.post(3, write(remote.at(0)), local.whole());
        net.run();
        assert_eq!(net.a.outcomes(), [(1, Status::Success), (2, status), (3, Status::Flushed)]);
        assert_eq!(net.sent_by(Side::A).len(), 1);
    }
}

#[test]
fn a_region_revoked_in_mid_transfer_is_not_touched_again() {
    for (is_read, side, status) in [
        (false, Side::A, Status::LocalProtection),
        (true, Side::A, Status::LocalProtection),
        (false, Side::B, Status::RemoteAccess),
        (true, Side::B, Status::RemoteAccess),
    ] {
        let mut net = Network::with(&Options::rc());
        let (local, remote) = (net.a.buffer(1 << 20), net.b.buffer(1 << 20));
        net.a.post(
            1,
            if is_read { Verb::Read(remote.at(0)) } else { write(remote.at(0)) },
            local.whole(),
        );
        net.run_until(|net| net.log.len() > 100);
        net.host(side).device.revoke(if side == Side::A { local.key } else { remote.key });
        let written = net.host(side).ram.written;
        net.run();
        assert_eq!((net.a.outcomes(), net.host(side).ram.written), (vec![(1, status)], written));
    }
}

#[test]
fn rnr_retries_run_out() {
    let mut net = Network::with(&Options::rc().with(|options| options.send.rnr_retries = Some(2)));
    net.a.post(1, SEND, Segment::default());
    net.run();
    assert_eq!((net.a.outcomes(), net.answers().len()), (vec![(1, Status::RnrRetryExceeded)], 3));
    assert_eq!(net.b.status().state, State::ReadyToSend);
}

#[test]
fn a_response_of_the_wrong_kind_or_length_is_a_bad_response() {
    let aeth = Aeth { syndrome: Syndrome::ACK, msn: 1 };
    let data = Operation::ReadResponse { position: Position::Only, aeth: Some(aeth) };
    let cases: [(VerbAt, _, _); 3] = [
        (Verb::Read, data, 12),
        (Verb::Read, Operation::AtomicAcknowledge { aeth, original: 0 }, 0),
        (write, data, 8),
    ];
    for (verb, response, len) in cases {
        let mut net = Network::with(&Options::rc());
        let (local, remote) = (net.a.buffer(8), net.b.buffer(8));
        net.drop_when(|_| true);
        net.a.post(1, verb(remote.at(0)), local.whole());
        net.forge(Side::B, Service::Rc, psn(0), response, len);
        net.run();
        assert_eq!((net.a.outcomes(), net.a.ram.written), (vec![(1, Status::BadResponse)], 0));
    }
}

#[test]
fn packets_for_no_one_or_from_a_stranger_are_dropped_and_counted() {
    let mut net = Network::with(&Options::rc());
    net.b.receive(1, Segment::default());
    let send = Operation::Send { position: Position::Only, immediate: None, invalidate: None };
    let mut header = Header::new(Service::Rc, net.b.qpn, psn(0), send);
    for qpn in [Qpn::new(1), Qpn::in_slot(3, net.b.qpn.index()), Qpn::in_slot(2, 500)] {
        net.forge_header(Side::A, Header::new(Service::Rc, qpn, psn(0), send), 0);
    }
    net.forge(Side::A, Service::Uc, psn(0), send, 0);
    header.bth.p_key = 0x8001;
    net.forge_header(Side::A, header, 0);
    net.a.ip = "192.0.2.99".parse().unwrap();
    net.forge(Side::A, Service::Rc, psn(0), send, 0);
    net.run();
    let counters = net.b.device.counters();
    assert_eq!(
        (counters.dropped_unknown_qp, counters.dropped_wrong_state, counters.dropped_wrong_sender),
        (3, 1, 2)
    );
    assert_eq!((net.b.outcomes(), net.sent_by(Side::B)), (vec![], vec![]));
}

#[test]
fn a_repeated_read_of_a_freed_region_is_refused_without_ending_the_connection() {
    for is_stale in [true, false] {
        let mut net = Network::with(&Options::rc());
        let (local, remote) = (net.a.buffer(8), net.b.buffer(8));
        net.drop_nth(Side::B, if is_stale { 99 } else { 0 });
        net.a.post(1, Verb::Read(remote.at(0)), local.whole());
        net.run_until(|net| net.log.len() == 2);
        net.b.device.retire(remote.key);
        if is_stale {
            net.forge_header(Side::A, net.log[0].header, 0);
        }
        net.run();
        assert_eq!(net.answers(), [(0, Syndrome::Nak(Nak::RemoteAccess))]);
        assert_eq!(
            net.a.outcomes(),
            [(1, if is_stale { Status::Success } else { Status::RemoteAccess })]
        );
        assert_eq!(
            (net.a.status().state == State::ReadyToSend, net.b.status().state),
            (is_stale, State::ReadyToSend)
        );
    }
}
