//! Queue pair states, flushing, and the limits on objects.

use anyrdma_protocol::memory::{Access, Segment};
use anyrdma_protocol::roce::*;

use crate::host::{DOMAIN, Options, SEND, write};
use crate::network::Network;

#[test]
fn work_and_transitions_are_refused_in_the_wrong_state() {
    let (mut net, options) = (Network::new(false), Options::rc());
    let qpn = net.a.create_qp(&options);
    assert_eq!(net.a.device.post_receive(qpn, 0, &[]), Err(Error::State(State::Reset)));
    assert_eq!(
        net.a.modify(Transition::ReadyToSend(options.send)),
        Err(Error::State(State::Reset))
    );
    net.a.modify(Transition::Init { access: Access::empty(), q_key: 0 }).unwrap();
    net.a.receive(0, Segment::default());
    assert_eq!(
        net.a.try_post(0, SEND, Segment::default(), Flags::empty()),
        Err(Error::State(State::Init))
    );
    assert!(matches!(
        net.a.modify(Transition::ReadyToReceive(options.receive)),
        Err(Error::Argument(_))
    ));
    assert_eq!(net.a.status().state, State::Init);
}

#[test]
fn the_error_state_flushes_all_work_in_order_and_whatever_is_posted_later() {
    let mut net = Network::with(&Options::rc());
    let buffer = net.a.buffer(8);
    (0..2).for_each(|id| net.a.try_post(id, SEND, buffer.whole(), Flags::empty()).unwrap());
    (2..4).for_each(|id| net.a.receive(id, buffer.whole()));
    net.a.modify(Transition::Error).unwrap();
    net.a.post(4, SEND, buffer.whole());
    net.a.receive(5, buffer.whole());
    assert_eq!(net.a.outcomes(), (0..6).map(|id| (id, Status::Flushed)).collect::<Vec<_>>());
    assert!(!net.a.device.is_in_use(buffer.key) && !net.a.device.has_outstanding_work());
}

#[test]
fn a_reset_drops_work_silently_and_the_queue_pair_can_connect_again() {
    let (options, mut net) = (Options::rc(), Network::with(&Options::rc()));
    let (local, remote) = (net.a.buffer(100_000), net.b.buffer(100_000));
    net.b.receive(1, remote.whole());
    net.a.post(2, SEND, local.whole());
    net.run_until(|net| net.b.ram.written > 0);
    net.a.modify(Transition::Reset).unwrap();
    net.b.modify(Transition::Reset).unwrap();
    net.run();
    assert!(
        net.a.outcomes().is_empty()
            && net.b.outcomes().is_empty()
            && !net.b.device.is_in_use(remote.key)
    );

    net.a.start(&options, net.b.ip, net.b.qpn).unwrap();
    net.b.start(&options, net.a.ip, net.a.qpn).unwrap();
    net.b.receive(3, remote.whole());
    net.a.post(4, SEND, local.whole());
    net.run();
    assert_eq!(
        (net.b.outcomes(), net.a.outcomes()),
        (vec![(3, Status::Success)], vec![(4, Status::Success)])
    );
}

#[test]
fn an_ack_that_is_owed_survives_the_error_state_even_if_a_response_was_to_imply_it() {
    for is_read_behind in [false, true] {
        let mut net = Network::with(&Options::rc());
        net.b.receive(1, Segment::default());
        net.a.post(2, SEND, Segment::default());
        if is_read_behind {
            net.a.post(3, Verb::Read(net.b.buffer(1).at(0)), Segment::default());
        }
        net.run_until(|net| !net.b.outcomes().is_empty());
        assert_eq!(net.b.device.has_responses(), is_read_behind);
        net.b.modify(Transition::Error).unwrap();
        net.run();
        assert_eq!(net.a.outcomes()[0], (2, Status::Success));
    }
}

#[test]
fn draining_between_two_messages_of_a_stream_needs_no_timeout() {
    let mut net = Network::with(&Options::rc().with(|options| options.send.timeout = None));
    let remote = net.b.buffer(1);
    (0..20).for_each(|id| net.a.post(id, write(remote.at(0)), Segment::default()));
    net.step();
    net.a.modify(Transition::Drain).unwrap();
    net.run();
    assert_eq!((net.a.outcomes().len(), net.a.events()), (8, vec![Event::Drained(net.a.qpn)]));
}

#[test]
fn draining_finishes_what_has_started_and_holds_the_rest() {
    let mut net = Network::with(&Options::rc());
    let (local, remote) = (net.a.buffer(100_000), net.b.buffer(100_000));
    (1..3).for_each(|id| net.a.post(id, write(remote.at(0)), local.whole()));
    net.step();
    net.a.modify(Transition::Drain).unwrap();
    assert_eq!(net.a.events(), []);
    net.run();
    assert_eq!(
        (net.a.outcomes(), net.a.events()),
        (vec![(1, Status::Success)], vec![Event::Drained(net.a.qpn)])
    );
    net.a.modify(Transition::Resume).unwrap();
    net.run();
    assert_eq!(
        (net.a.outcomes(), net.a.device.counters().retransmits),
        (vec![(2, Status::Success)], 0)
    );
}

#[test]
fn a_failing_queue_pair_leaves_its_shared_queue_alone() {
    let mut net = Network::new(false);
    let srq = net.b.device.create_srq(DOMAIN, Capacity { depth: 2, segments: 1 }).unwrap();
    net.connect(&Options::rc(), &Options::rc().with(|options| options.srq = Some(srq)));
    let (local, remote) = (net.a.buffer(100_000), net.b.buffer(100_000));
    (1..3).for_each(|id| net.b.device.post_shared_receive(srq, id, &[remote.whole()]).unwrap());
    net.a.post(0, SEND, local.whole());
    net.run_until(|net| net.b.ram.written > 0);
    net.b.modify(Transition::Error).unwrap();
    assert_eq!(
        (net.b.outcomes(), net.b.events()),
        (vec![(1, Status::Flushed)], vec![Event::LastReceiveTaken(net.b.qpn)])
    );
    assert_eq!(net.b.device.destroy_srq(srq), Err(Error::InUse));
    net.b.device.destroy_qp(net.b.qpn).unwrap();
    assert!(net.b.device.is_in_use(remote.key));
    net.b.device.destroy_srq(srq).unwrap();
    assert!(!net.b.device.is_in_use(remote.key) && !net.b.device.has_outstanding_work());
}

#[test]
fn an_overflowing_completion_queue_keeps_what_it_has_and_then_says_so() {
    let mut net = Network::new(false);
    let cq = net.a.device.create_cq(2).unwrap();
    net.connect(&Options::rc().with(|options| options.cq = Some(cq)), &Options::rc());
    let remote = net.b.buffer(1);
    (0..3).for_each(|id| net.a.post(id, write(remote.at(0)), Segment::default()));
    net.run();
    let mut out = [Completion::default(); 8];
    assert_eq!(net.a.device.poll_cq(cq, &mut out), Ok(2));
    assert_eq!(net.a.device.poll_cq(cq, &mut out), Err(Error::Overrun));
    assert_eq!(net.a.events(), [Event::Overrun(cq), Event::Failed(net.a.qpn, Failure::Overrun)]);
    assert_eq!(net.a.device.destroy_cq(cq), Err(Error::InUse));
}

#[test]
fn a_post_past_a_limit_is_refused_and_changes_nothing() {
    let mut net = Network::with(&Options::rc().with(|options| options.depth = 1));
    let remote = net.b.buffer(300).at(0);
    let mut post = |verb, data| {
        net.a
            .device
            .post_send(net.a.qpn, &SendRequest { id: 1, verb, data, flags: Flags::SIGNALLED })
    };
    assert!(matches!(
        post(write(remote), Data::Inline(&[0; 301])),
        Err(Error::Limit { asked: 301, limit: 300, .. })
    ));
    let segments = [Segment::default(); 5];
    assert!(matches!(
        post(write(remote), Data::Segments(&segments)),
        Err(Error::Limit { asked: 5, limit: 4, .. })
    ));
    assert!(matches!(post(Verb::Read(remote), Data::Inline(&[0; 8])), Err(Error::Argument(_))));
    assert_eq!(post(write(remote), Data::Inline(&[0; 300])), Ok(true));
    assert_eq!(post(write(remote), Data::Inline(&[])), Err(Error::QueueFull));
    net.run();
    assert_eq!((net.a.outcomes(), net.b.ram.written), (vec![(1, Status::Success)], 300));
    assert!(matches!(net.a.device.create_cq(limits::COMPLETIONS + 1), Err(Error::Limit { .. })));
    assert!(matches!(
        net.a.device.create_srq(DOMAIN, Capacity { depth: u32::MAX, segments: 1 }),
        Err(Error::Limit { .. })
    ));
}

#[test]
fn queue_pair_numbers_carry_the_slot_and_are_not_reused_at_once() {
    let mut net = Network::new(false);
    let first = net.b.create_qp(&Options::rc());
    net.b.device.destroy_qp(first).unwrap();
    let second = net.b.create_qp(&Options::rc());
    assert_eq!((first.get(), second.get()), (0x02_0000, 0x02_0001));
    assert_eq!(net.b.device.destroy_qp(first), Err(Error::Unknown("queue pair")));
}
