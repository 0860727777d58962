//! The extension between two anyrdma ends: agreeing on it, and what it then changes.

use std::collections::BTreeSet;
use std::time::Duration;

use anyrdma_protocol::congestion::{Feedback, Registry};
use anyrdma_protocol::roce::{Error, Failure, Status, Verb, limits};
use anyrdma_protocol::wire::extension::{Message, Stream};
use anyrdma_protocol::wire::roce::{Aeth, Header, Operation, Position, Reth, Service, Syndrome};

use crate::host::{Buffer, Options, SEND, write};
use crate::network::{LATENCY, Network, Sent, Side, offset, psn};

const HELLO: Option<u8> = Some(1);

fn spraying() -> Options {
    Options::extended("none:window=256", "spray")
}

fn is_hello(sent: &Sent) -> bool {
    sent.header.operation == Operation::Extension && sent.first_byte == HELLO
}

fn is_credit(sent: &Sent) -> bool {
    sent.header.operation == Operation::Extension && sent.first_byte == Some(5)
}

fn is_data(sent: &Sent) -> bool {
    matches!(sent.header.operation, Operation::Write { .. } | Operation::ReadResponse { .. })
}

fn agreed(options: &Options) -> Network {
    let mut net = Network::with(options);
    net.run();
    assert!(net.a.status().is_extended && net.b.status().is_extended);
    net.log.clear();
    net
}

/// Posts at A. Returns the buffer there and the one at B.
fn post(net: &mut Network, is_read: bool, packets: u32) -> (Buffer, Buffer) {
    let (local, remote) = (net.a.buffer(packets * 256), net.b.buffer(packets * 256));
    net.a.post(
        1,
        if is_read { Verb::Read(remote.at(0)) } else { write(remote.at(0)) },
        local.whole(),
    );
    (local, remote)
}

/// Returns how long it took, and how many packets both ends resent.
fn transfer(net: &mut Network, is_read: bool, packets: u32) -> (Duration, u64) {
    let (start, (local, remote)) = (net.now, post(net, is_read, packets));
    net.run_until(|net| net.a.device.peek_cq(net.a.cq).count() > 0);
    assert_eq!(net.a.outcomes(), [(1, Status::Success)]);
    assert!(net.a.bytes(local) == net.b.bytes(remote));
    (net.now - start, net.a.device.counters().retransmits + net.b.device.counters().retransmits)
}

fn paths(net: &Network) -> usize {
    BTreeSet::from_iter(net.log.iter().filter(|sent| is_data(sent)).map(|sent| sent.path)).len()
}

#[test]
fn agreeing_delays_no_data_and_survives_the_loss_of_any_first_hellos() {
    for is_read in [false, true] {
        let standard = transfer(&mut Network::with(&Options::rc()), is_read, 1).0;
        assert_eq!(transfer(&mut Network::with(&spraying()), is_read, 1).0, standard);
        for pattern in 0..64_u32 {
            let (mut net, mut hellos) = (Network::with(&spraying()), 0..);
            net.drop_when(move |sent| {
                is_hello(sent)
                    && hellos.next().is_some_and(|nth| nth < 6 && pattern >> nth & 1 == 1)
            });
            transfer(&mut net, is_read, 20_000);
            assert_eq!(
                (paths(&net), net.a.device.counters().local_ack_timeout_err),
                (256, 0),
                "{pattern:b}"
            );
        }
    }
}

#[test]
fn a_standard_peer_gets_a_few_hellos_and_otherwise_the_same_packets() {
    let [plain, offering] = [Options::rc(), spraying()].map(|options| {
        let mut net = Network::new(false);
        net.connect(&options, &Options::rc());
        for _ in 0..30 {
            net.now += Duration::from_millis(20);
            transfer(&mut net, false, 5);
            net.run();
        }
        net
    });
    let (hellos, rest): (Vec<&Sent>, Vec<_>) = offering.log.iter().partition(|sent| is_hello(sent));
    assert_eq!((hellos.len(), paths(&offering)), (13, 1));
    assert!(rest.iter().map(|sent| sent.header).eq(plain.log.iter().map(|sent| sent.header)));
}

#[test]
fn an_algorithm_that_the_peer_cannot_serve_fails_with_its_cause() {
    let mut lacking = spraying();
    lacking.algorithms.register("eqds", |_| Registry::default().build("swift"));
    for (theirs, failure) in
        [(Options::rc(), Failure::StandardPeer), (lacking, Failure::PeerLacksAlgorithm)]
    {
        let mut net = Network::new(false);
        net.connect(&Options::extended("eqds", "spray"), &theirs);
        post(&mut net, false, 400_000);
        net.run();
        assert_eq!(
            (net.a.outcomes(), net.a.status().failure),
            (vec![(1, Status::LocalOperation)], Some(failure))
        );
    }
    let (mut net, caqm) = (Network::new(false), Options::extended("caqm", "single"));
    let qpn = net.a.create_qp(&caqm);
    assert!(
        matches!(net.a.start(&caqm, net.b.ip, qpn), Err(Error::Argument(text)) if text.contains("Unified Bus"))
    );
}

#[test]
fn each_direction_has_its_senders_algorithm_and_a_read_has_the_responders() {
    for (is_read, pulls_from) in [(false, None), (true, Some(Side::A))] {
        let mut net = Network::new(false);
        net.connect(&spraying(), &Options::extended("eqds", "single"));
        net.run();
        transfer(&mut net, is_read, 1000);
        let pull = net.log.iter().find(|sent| {
            sent.header.operation == Operation::Extension && sent.first_byte == Some(5)
        });
        assert_eq!(
            (pull.map(|sent| sent.from), paths(&net)),
            (pulls_from, if is_read { 1 } else { 256 })
        );
    }
}

#[test]
fn one_lost_packet_is_all_that_is_resent_and_no_timeout_is_needed_even_for_the_last() {
    for (is_read, lost) in
        [false, true].into_iter().flat_map(|is_read| [0, 100, 199].map(|lost| (is_read, lost)))
    {
        let (mut net, mut is_armed) = (agreed(&spraying()), true);
        net.drop_when(move |sent| {
            is_data(sent) && offset(sent.header.bth.psn) == lost && std::mem::take(&mut is_armed)
        });
        let (time, resent) = transfer(&mut net, is_read, 200);
        assert!(resent == 1 && time < 40 * LATENCY, "{is_read} {lost}: {resent} in {time:?}");
    }
}

#[test]
fn reordering_is_not_taken_for_loss_once_it_has_been_seen() {
    for is_read in [false, true] {
        let mut net = agreed(&spraying());
        net.faults.reordering = 0.3;
        let (_, resent) = transfer(&mut net, is_read, 20_000);
        assert!(resent < 100, "{resent}");
    }
}

#[test]
fn memory_is_written_in_order_and_not_past_a_hole() {
    for is_read in [false, true] {
        let mut net = agreed(&spraying());
        net.drop_when(|sent| is_data(sent) && sent.header.bth.psn == psn(3));
        post(&mut net, is_read, 50);
        net.run();
        assert_eq!(net.a.outcomes(), [(1, Status::RetryExceeded)]);
        assert_eq!(net.a.ram.written + net.b.ram.written, 3 * 256);
    }
}

#[test]
fn a_trimmed_packet_is_resent_without_waiting() {
    for is_read in [false, true] {
        let mut net = agreed(&spraying());
        net.faults.trimming = 0.1;
        let (_, resent) = transfer(&mut net, is_read, 2000);
        let (a, b) = (net.a.device.counters(), net.b.device.counters());
        let (trimmed, probes) = (a.rx_trimmed + b.rx_trimmed, a.tail_probes + b.tail_probes);
        assert!(resent > 150 && resent == trimmed && probes == 0, "{resent}, {trimmed}, {probes}");
    }
}

#[test]
fn lost_reports_cost_probes_and_no_packet_twice() {
    let mut net = agreed(&spraying());
    let end = net.now + Duration::from_millis(3);
    net.drop_when(move |sent| sent.from == Side::B && sent.at < end);
    let (_, resent) = transfer(&mut net, false, 100);
    assert!(resent == 0 && (2..9).contains(&net.a.device.counters().tail_probes));
}

#[test]
fn a_fatal_nak_that_overtakes_a_read_waits_for_it() {
    let mut net = agreed(&spraying());
    net.faults.reordering = 0.5;
    let (local, remote) = post(&mut net, true, 60);
    net.a.post(2, write(remote.at(1 << 20)), local.part(0, 8));
    net.run();
    assert_eq!(net.a.outcomes(), [(1, Status::Success), (2, Status::RemoteAccess)]);
}

#[test]
fn a_read_that_was_reported_can_still_be_refused() {
    let mut net = agreed(&Options::extended("none:window=4", "spray"));
    let (local, remote) = post(&mut net, true, 60);
    net.a.post(2, write(remote.at(0)), local.part(0, 8));
    net.run_until(|net| net.a.ram.written > 2000);
    net.b.device.revoke(remote.key);
    net.run();
    assert_eq!(net.a.outcomes(), [(1, Status::RemoteAccess), (2, Status::Flushed)]);
}

#[test]
fn rnr_retries_are_spent_one_for_each_wait() {
    let mut net = agreed(&spraying().with(|options| options.send.rnr_retries = Some(3)));
    let local = net.a.buffer(5000);
    (0..3).for_each(|id| net.a.post(id, SEND, local.whole()));
    net.run();
    assert_eq!(net.a.outcomes()[0], (0, Status::RnrRetryExceeded));
    assert_eq!(
        (net.b.device.counters().out_of_buffer, net.a.device.counters().retransmits),
        (4, 3)
    );
}

#[test]
fn an_rnr_nak_that_overtakes_a_read_fails_only_the_send() {
    let mut net = agreed(&spraying().with(|options| options.send.rnr_retries = Some(0)));
    let (local, _) = post(&mut net, true, 60);
    net.a.post(2, SEND, local.part(0, 8));
    net.run();
    assert_eq!(net.a.outcomes(), [(1, Status::Success), (2, Status::RnrRetryExceeded)]);
}

#[test]
fn a_responder_whose_peer_has_gone_falls_silent_and_before_closing_sends_all_that_it_owes() {
    for cc in ["none:window=4", "eqds:speculative=2"] {
        let mut net =
            agreed(&Options::extended(cc, "spray").with(|options| options.send.timeout = None));
        net.drop_when(|sent| sent.header.operation == Operation::Extension);
        post(&mut net, true, 60);
        net.run();
        assert!(net.a.outcomes().is_empty() && net.b.device.owes_peer(net.b.qpn));
        net.b.device.hurry(None);
        net.run();
        assert_eq!(net.a.outcomes(), [(1, Status::Success)]);
    }
}

#[test]
fn a_long_stall_does_not_slow_the_next_repair() {
    for is_read in [false, true] {
        let mut net = agreed(&spraying());
        post(&mut net, is_read, 200);
        net.run_until(|net| net.a.ram.written + net.b.ram.written > 10_000);
        net.now += Duration::from_millis(500);
        net.run();
        assert_eq!(net.a.outcomes(), [(1, Status::Success)]);
        let mut is_armed = true;
        net.drop_when(move |sent| is_data(sent) && std::mem::take(&mut is_armed));
        let (time, _) = transfer(&mut net, is_read, 200);
        assert!(time < 200 * LATENCY, "{time:?}");
    }
}

#[test]
fn early_packets_have_a_limit_and_a_closed_connection_gives_its_share_back() {
    let mut net = Network::new(false);
    let middle = Operation::Write { position: Position::Middle, target: None, immediate: None };
    for round in 1..=2 {
        let queue_pairs = Vec::from_iter((0..200).map(|_| {
            net.connect(&spraying(), &spraying());
            net.run();
            (1..=100).for_each(|nth| net.forge(Side::A, Service::Rc, psn(nth), middle, 256));
            net.run();
            net.b.qpn
        }));
        assert_eq!(
            net.b.device.counters().dropped_too_early,
            round * (20_000 - u64::from(limits::EARLY_PACKETS))
        );
        queue_pairs.into_iter().for_each(|qpn| net.b.device.destroy_qp(qpn).unwrap());
    }
}

#[test]
fn a_response_that_nobody_has_asked_for_is_not_resent_for_ever() {
    for cc in ["swift", "eqds"] {
        let mut net = agreed(&Options::extended(cc, "spray"));
        let place = net.b.buffer(8).at(0);
        let read = Operation::ReadRequest(Reth { address: place.address, key: place.key, len: 8 });
        net.forge(Side::A, Service::Rc, psn(0), read, 0);
        net.run();
        assert!((2..=34).contains(&net.log.iter().filter(|sent| is_data(sent)).count()), "{cc}");
    }
}

#[test]
fn a_responder_stops_asking_for_credit_that_never_comes_and_goes_on_if_it_does() {
    let mut net = agreed(&Options::extended("eqds:speculative=1", "spray"));
    let place = net.b.buffer(2048).at(0);
    let read = Operation::ReadRequest(Reth { address: place.address, key: place.key, len: 2048 });
    net.drop_when(is_credit);
    net.forge(Side::A, Service::Rc, psn(0), read, 0);
    net.run();
    let responses = |net: &Network| net.log.iter().filter(|sent| is_data(sent)).count();
    assert!(responses(&net) < 8 && net.log.len() < 300, "{} packets", net.log.len());

    let header = Header::new(Service::Rc, net.b.qpn, psn(0), Operation::Extension);
    let credit = Message::ToSender(Stream::Responses, Feedback::from_words([1 << 20, 0]));
    net.forge_packet(Side::A, header, credit.emit(&mut [0; _]));
    net.run();
    assert!(responses(&net) >= 8);
}

#[test]
fn a_requester_that_never_gets_credit_still_sends_at_each_timeout() {
    let mut net = agreed(&Options::extended("eqds:speculative=1", "spray"));
    net.drop_when(is_credit);
    post(&mut net, false, 64);
    net.run();
    assert_eq!(net.a.outcomes(), [(1, Status::Success)]);
}

#[test]
fn a_peer_that_lacks_what_a_forger_has_acknowledged_uses_up_the_retries_even_with_credit() {
    for gives_credit in [false, true] {
        let mut net = agreed(&spraying());
        net.drop_nth(Side::A, 0);
        post(&mut net, false, 3);
        net.step();
        let ack = Operation::Acknowledge(Aeth { syndrome: Syndrome::ACK, msn: 0 });
        net.forge(Side::B, Service::Rc, psn(0), ack, 0);
        let header = Header::new(Service::Rc, net.a.qpn, psn(0), Operation::Extension);
        let credit = Message::ToSender(Stream::Requests, Feedback::default());
        for _ in 0..1000 {
            let reports = net.sent_by(Side::B).len();
            net.step();
            if gives_credit && net.sent_by(Side::B).len() > reports {
                net.forge_packet(Side::B, header, credit.emit(&mut [0; _]));
            }
        }
        assert_eq!(net.a.outcomes(), [(1, Status::RetryExceeded)]);
    }
}
