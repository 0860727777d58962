//! What RC puts on the wire, packet by packet.

use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::roce::*;
use anyrdma_protocol::wire::roce::{Aeth, Nak, Operation, Position, RnrDelay, Service, Syndrome};

use crate::host::{Buffer, DOMAIN, MAX_WINDOW, Options, SEND, add, write};
use crate::network::{Network, Side, offset, psn};

fn requests(net: &Network) -> Vec<u32> {
    net.sent_by(Side::A).iter().map(|header| offset(header.bth.psn)).collect()
}

fn opcodes(net: &Network, side: Side) -> Vec<u8> {
    net.sent_by(side).iter().map(|header| header.bth.opcode.0).collect()
}

#[test]
fn each_operation_uses_the_specified_opcodes_psns_and_msns() {
    let mut net = Network::with(&Options::rc());
    let (local, remote) = (net.a.buffer(600), net.b.buffer(600));
    (0..3).for_each(|id| net.b.receive(id, remote.whole()));
    for (verb, len) in [
        (SEND, 600),
        (Verb::Send { immediate: Some(1) }, 256),
        (Verb::Write { to: remote.at(0), immediate: Some(2) }, 257),
        (Verb::Read(remote.at(0)), 600),
        (add(remote.at(0), 1), 8),
        (write(remote.at(0)), 0),
    ] {
        net.a.post(0, verb, local.part(0, len));
        net.run();
    }
    assert_eq!(opcodes(&net, Side::A), [0x00, 0x01, 0x02, 0x05, 0x06, 0x09, 0x0C, 0x14, 0x0A]);
    assert_eq!(requests(&net), [0, 1, 2, 3, 4, 5, 6, 9, 10]);
    assert_eq!(opcodes(&net, Side::B), [0x11, 0x11, 0x11, 0x0D, 0x0E, 0x0F, 0x12, 0x11]);
    let last = net.sent_by(Side::B).pop().unwrap();
    assert_eq!(last.operation, Operation::Acknowledge(Aeth { syndrome: Syndrome::ACK, msn: 6 }));
}

#[test]
fn a_gap_draws_one_nak_and_a_resend_from_the_middle_of_the_message() {
    let mut net = Network::with(&Options::rc());
    let (local, remote) = (net.a.buffer(5 * 256), net.b.buffer(5 * 256));
    net.drop_nth(Side::A, 2);
    net.a.post(1, write(remote.at(0)), local.whole());
    net.run();
    assert_eq!(requests(&net), [0, 1, 2, 3, 4, 2, 3, 4]);
    assert_eq!(net.answers(), [(2, Syndrome::Nak(Nak::Sequence)), (4, Syndrome::ACK)]);
    assert_eq!(
        (net.a.device.counters().retransmits, net.a.device.counters().local_ack_timeout_err),
        (3, 0)
    );
    assert_eq!(net.b.bytes(remote), net.a.bytes(local));
}

#[test]
fn a_lost_read_response_is_asked_for_again_from_the_gap_without_a_timeout() {
    let mut net = Network::with(&Options::rc());
    let (local, remote) = (net.a.buffer(1000), net.b.buffer(1000));
    net.drop_nth(Side::B, 1);
    net.a.post(1, Verb::Read(remote.at(0)), local.whole());
    net.run();
    let Operation::ReadRequest(again) = net.sent_by(Side::A)[1].operation else { panic!() };
    assert_eq!((requests(&net), again.address - Buffer::BASE, again.len), (vec![0, 1], 256, 744));
    assert_eq!(opcodes(&net, Side::B)[4..], [0x0D, 0x0E, 0x0F]);
    assert_eq!(net.a.device.counters().local_ack_timeout_err, 0);
    assert_eq!(net.a.bytes(local), net.b.bytes(remote));
}

#[test]
fn a_resumed_read_may_start_with_a_middle_packet() {
    let mut net = Network::with(&Options::rc());
    let (local, remote) = (net.a.buffer(300), net.b.buffer(300));
    net.drop_when(|_| true);
    net.a.post(1, Verb::Read(remote.at(0)), local.whole());
    net.forge(
        Side::B,
        Service::Rc,
        psn(0),
        Operation::ReadResponse { position: Position::Middle, aeth: None },
        256,
    );
    let aeth = Some(Aeth { syndrome: Syndrome::Ack(0), msn: 1 });
    net.forge(
        Side::B,
        Service::Rc,
        psn(1),
        Operation::ReadResponse { position: Position::Last, aeth },
        44,
    );
    net.run();
    assert_eq!(net.a.outcomes(), [(1, Status::Success)]);
}

#[test]
fn an_ack_beyond_a_lost_atomic_result_gets_it_replayed_and_not_redone() {
    let mut net = Network::with(&Options::rc());
    let (local, remote) = (net.a.buffer(16), net.b.buffer(16));
    let original = net.b.bytes(remote)[..8].to_vec();
    net.drop_nth(Side::B, 0);
    net.a.post(1, add(remote.at(0), 5), local.part(0, 8));
    net.a.post(2, write(remote.at(8)), local.part(8, 8));
    net.run();
    assert_eq!(net.a.outcomes(), [(1, Status::Success), (2, Status::Success)]);
    assert_eq!(
        (net.b.ram.atomics, net.b.ram.written, &net.a.bytes(local)[..8]),
        (1, 8, &original[..])
    );
    assert_eq!(
        (
            net.a.device.counters().implied_nak_seq_err,
            net.a.device.counters().local_ack_timeout_err
        ),
        (1, 0)
    );
}

#[test]
fn an_outage_just_shorter_than_the_retries_is_survived_and_a_longer_one_is_not() {
    // Tries are 1, 2, 4, 4, 4, 4 and 4 timeouts apart.
    let last_try = Instant::ZERO + Duration::from_nanos(23 * (4096 << 14));
    for (outage_end, status) in
        [(last_try, Status::Success), (last_try + Duration::from_nanos(1), Status::RetryExceeded)]
    {
        let mut net = Network::with(&Options::rc());
        let (local, remote) = (net.a.buffer(1), net.b.buffer(1));
        net.drop_when(move |sent| sent.at < outage_end);
        net.a.post(1, write(remote.at(0)), local.whole());
        net.run();
        assert_eq!((net.a.outcomes(), requests(&net).len()), (vec![(1, status)], 8));
    }
}

#[test]
fn an_rnr_nak_makes_the_sender_wait_for_the_time_that_it_names() {
    let mut net = Network::with(
        &Options::rc().with(|options| options.receive.rnr_delay = RnrDelay::from_code(20)),
    );
    let (local, remote) = (net.a.buffer(600), net.b.buffer(600));
    net.a.post(1, SEND, local.whole());
    net.run_until(|net| net.a.device.counters().rnr_nak_retry_err == 1);
    let refused_at = net.now;
    // Soft-RoCE follows up like this, and it must not cut the wait short.
    let follow_up = Aeth { syndrome: Syndrome::Nak(Nak::Sequence), msn: 0 };
    net.forge(Side::B, Service::Rc, psn(0), Operation::Acknowledge(follow_up), 0);
    net.b.receive(7, remote.whole());
    net.run();
    let second_try = net.log.iter().filter(|sent| sent.from == Side::A).nth(3).unwrap();
    assert_eq!(second_try.at - refused_at, Duration::from_micros(10_240));
    assert_eq!(
        (net.a.outcomes(), net.b.outcomes()),
        (vec![(1, Status::Success)], vec![(7, Status::Success)])
    );
}

#[test]
fn a_fence_waits_for_earlier_reads_and_nothing_else_does() {
    for (flags, overtakes) in [(Flags::empty(), true), (Flags::FENCE, false)] {
        let mut net = Network::with(&Options::rc());
        let (local, remote) = (net.a.buffer(16), net.b.buffer(16));
        net.a.post(1, Verb::Read(remote.at(0)), local.part(0, 8));
        net.a.try_post(2, write(remote.at(8)), local.part(8, 8), flags).unwrap();
        net.run();
        assert_eq!(net.log[1].from == Side::A, overtakes);
    }
}

#[test]
fn a_long_read_stays_within_the_window_and_the_read_limit() {
    for (max_reads, most_in_flight) in [(1, 256), (2, 256), (16, MAX_WINDOW)] {
        let options = Options::rc().with(|options| {
            (options.send.max_reads, options.receive.max_reads, options.cc) =
                (max_reads, max_reads, "none:window=9999".to_owned());
        });
        let mut net = Network::with(&options);
        let (local, remote) = (net.a.buffer(1 << 20), net.b.buffer(1 << 20));
        net.a.post(1, Verb::Read(remote.at(0)), local.whole());
        net.run_until(|net| net.b.device.has_data());
        let asked = net.sent_by(Side::A).into_iter().map(|header| {
            if let Operation::ReadRequest(reth) = header.operation { reth.len / 256 } else { 0 }
        });
        assert_eq!(asked.sum::<u32>(), most_in_flight);
        net.run();
        assert!(net.a.bytes(local) == net.b.bytes(remote));
    }
}

#[test]
fn a_stream_asks_for_few_acks_but_always_before_it_pauses() {
    let mut net = Network::with(&Options::rc());
    let (local, remote) = (net.a.buffer(1), net.b.buffer(1));
    (0..100).for_each(|id| net.a.post(id, write(remote.at(0)), local.whole()));
    net.run();
    let asking: Vec<_> = net
        .sent_by(Side::A)
        .iter()
        .filter(|header| header.bth.ack_request)
        .map(|header| offset(header.bth.psn))
        .collect();
    assert_eq!(asking, [31, 63, 95, 99]);
    assert_eq!(net.a.outcomes().len(), 100);
}

#[test]
fn a_small_request_waits_for_one_turn_of_a_bulk_one_at_most() {
    let mut net = Network::with(&Options::rc());
    let (local, remote) = (net.a.buffer(4 << 20), net.b.buffer(4 << 20));
    net.a.post(1, write(remote.at(0)), local.whole());
    net.run_until(|net| net.log.len() > 1000);
    net.connect(&Options::rc(), &Options::rc());
    net.log.clear();
    net.a.post(2, write(remote.at(0)), local.part(0, 64));
    net.run();
    let place = net.sent_by(Side::A).iter().position(|header| header.bth.dest_qp == net.b.qpn);
    assert!(place.unwrap() <= 32, "{place:?}");
    assert_eq!(net.a.outcomes(), [(2, Status::Success), (1, Status::Success)]);
}

#[test]
fn interleaved_messages_on_a_shared_queue_each_keep_their_own_buffer() {
    let mut net = Network::new(false);
    let srq = net.b.device.create_srq(DOMAIN, Capacity { depth: 2, segments: 1 }).unwrap();
    let mut pairs = Vec::new();
    for id in 0..2 {
        net.connect(&Options::rc(), &Options::rc().with(|options| options.srq = Some(srq)));
        let (local, remote) = (net.a.buffer(100_000), net.b.buffer(100_000));
        net.b.device.post_shared_receive(srq, id, &[remote.whole()]).unwrap();
        net.a.try_post(id, SEND, local.whole(), Flags::SOLICITED).unwrap();
        pairs.push((local, remote, net.b.qpn));
    }
    net.run();
    let completions = net.b.completions();
    assert_eq!(completions.len(), 2);
    for (done, (local, remote, qpn)) in completions.iter().zip(pairs) {
        assert!(done.qpn == qpn && done.solicited && net.b.bytes(remote) == net.a.bytes(local));
    }
}

#[test]
fn each_message_foretells_once_where_its_like_will_land() {
    let mut net = Network::new(false);
    let srq = net.b.device.create_srq(DOMAIN, Capacity { depth: 3, segments: 1 }).unwrap();
    net.connect(&Options::rc(), &Options::rc().with(|options| options.srq = Some(srq)));
    let (local, remote) = (net.a.buffer(100), net.b.buffer(3000));
    for (offset, len) in [(0, 1000), (1000, 1000), (2500, 40)] {
        net.b.device.post_shared_receive(srq, 0, &[remote.part(offset, len)]).unwrap();
    }
    let [second, third, none] = [100, 100, 1].map(|len| {
        assert_eq!(net.b.device.take_next_landing(), None);
        net.a.post(0, SEND, local.part(0, len));
        net.run();
        net.b.device.take_next_landing()
    });
    let (second, third) = (second.unwrap(), third.unwrap());
    assert_eq!(
        (third.start - second.start, second.count(), third.count(), none),
        (1500, 100, 40, None)
    );
}

#[test]
fn a_read_never_asks_for_more_than_the_link_can_take() {
    for (max_window, piece) in [(0, 1), (8, 8), (u32::MAX, 64)] {
        let mut net = Network::new(false);
        net.a.device = Device::new(1, max_window);
        net.a.cq = net.a.device.create_cq(1).unwrap();
        net.connect(&Options::rc().with(|options| options.cc = "swift".to_owned()), &Options::rc());
        let (local, remote) = (net.a.buffer(100_000), net.b.buffer(100_000));
        net.a.post(1, Verb::Read(remote.at(0)), local.whole());
        net.run();
        assert_eq!((requests(&net)[1], net.a.outcomes()), (piece, vec![(1, Status::Success)]));
    }
}
