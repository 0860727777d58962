//! UC and UD.

use anyrdma_protocol::memory::Segment;
use anyrdma_protocol::roce::*;
use anyrdma_protocol::wire::roce::Service;
use proptest::prelude::*;

use crate::host::{Options, Q_KEY, SEND, write};
use crate::network::{Faults, Network, Side};

fn datagram(net: &Network, q_key: u32) -> Verb {
    Verb::SendTo {
        to: Destination { route: RouteId(0), qpn: net.b.qpn, q_key },
        immediate: Some(9),
    }
}

#[test]
fn uc_abandons_a_message_with_a_gap_and_reuses_its_receive() {
    for lost in 0..3 {
        let mut net = Network::with(&Options::new(Service::Uc));
        let (first, second, remote) = (net.a.buffer(600), net.a.buffer(600), net.b.buffer(600));
        net.b.receive(7, remote.whole());
        net.drop_nth(Side::A, lost);
        net.a.post(1, SEND, first.whole());
        net.a.post(2, SEND, second.whole());
        net.run();
        assert_eq!(net.a.outcomes(), [(1, Status::Success), (2, Status::Success)]);
        assert_eq!(
            (net.b.outcomes(), net.b.bytes(remote)),
            (vec![(7, Status::Success)], net.a.bytes(second))
        );
        assert_eq!(net.sent_by(Side::B), []);
    }
}

#[test]
fn uc_drops_a_bad_write_and_carries_on() {
    let mut net = Network::with(&Options::new(Service::Uc));
    let (local, remote) = (net.a.buffer(600), net.b.buffer(600));
    net.a.post(1, write(remote.at(1)), local.whole());
    net.a.post(2, write(remote.at(0)), local.whole());
    net.run();
    assert_eq!((net.b.ram.written, net.b.bytes(remote)), (600, net.a.bytes(local)));
    assert_eq!(net.b.device.counters().resp_remote_access_errors, 1);
    assert_eq!(
        net.a.try_post(3, Verb::Read(remote.at(0)), local.whole(), Flags::empty()),
        Err(Error::Unsupported(Service::Uc))
    );
}

#[test]
fn a_datagram_lands_after_the_ip_header_that_brought_it() {
    for (ipv6, version_at, version) in [(false, 20, 4), (true, 0, 6)] {
        let (mut net, options) = (Network::new(ipv6), Options::new(Service::Ud));
        net.connect(&options, &options);
        let (local, remote) = (net.a.buffer(255), net.b.buffer(295));
        net.b.receive(7, remote.whole());
        // The top bit stands for the sender's own Q_Key.
        net.a.post(1, datagram(&net, 1 << 31), local.whole());
        net.run();
        let [done] = net.b.completions()[..] else { panic!() };
        assert_eq!((done.len, done.source_qp, done.immediate), (295, Some(net.a.qpn), Some(9)));
        let (grh, payload) = net.b.bytes(remote).split_at(GRH_LEN);
        assert_eq!((grh[version_at] >> 4, grh[39], payload), (version, 2, net.a.bytes(local)));
    }
}

#[test]
fn no_datagram_can_fail_the_queue_pair_that_it_reaches() {
    let mut net = Network::with(&Options::new(Service::Ud));
    let (local, remote) = (net.a.buffer(8), net.b.buffer(47));
    net.b.receive(7, remote.whole());
    for q_key in [Q_KEY + 1, Q_KEY, Q_KEY] {
        net.a.post(0, datagram(&net, q_key), local.whole());
    }
    net.run();
    assert_eq!((net.b.outcomes(), net.b.ram.written), (vec![(7, Status::LocalLength)], 0));
    let counters = net.b.device.counters();
    assert_eq!(
        (counters.dropped_wrong_sender, counters.out_of_buffer, net.b.status().state),
        (1, 1, State::ReadyToSend)
    );
}

#[test]
fn an_oversize_datagram_stops_only_the_sending_side_and_that_can_resume() {
    let mut net = Network::with(&Options::new(Service::Ud));
    let local = net.a.buffer(257);
    net.a.receive(9, local.whole());
    net.a.post(1, datagram(&net, Q_KEY), local.whole());
    net.a.post(2, datagram(&net, Q_KEY), Segment::default());
    net.run();
    assert_eq!(
        (net.a.outcomes(), net.a.status().state),
        (vec![(1, Status::LocalLength), (2, Status::Flushed)], State::SendError)
    );
    net.a.modify(Transition::Resume).unwrap();
    net.a.post(3, datagram(&net, Q_KEY), local.part(0, 256));
    net.run();
    assert_eq!(net.a.outcomes(), [(3, Status::Success)]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn whatever_uc_completes_is_a_whole_message(lens in prop::collection::vec(0..1500u32, 1..40), chance in 0.0..0.2, seed: u64) {
        let mut net = Network::with(&Options::new(Service::Uc));
        net.faults = Faults { loss: chance, duplication: chance, reordering: chance, corruption: chance, ..Faults::default() };
        net.random.seed(seed);
        let buffers: Vec<_> = lens.iter().map(|&len| (net.a.buffer(len), net.b.buffer(1500))).collect();
        for (id, (local, remote)) in (0..).zip(&buffers) {
            net.b.receive(id, remote.whole());
            net.a.post(id, Verb::Send { immediate: Some(id as u32) }, local.whole());
        }
        net.run();
        prop_assert_eq!(net.a.outcomes().len(), lens.len());
        for done in net.b.completions() {
            let (sent, received) = (buffers[done.immediate.unwrap() as usize].0, buffers[done.id as usize].1);
            prop_assert_eq!(&net.b.bytes(received)[..done.len as usize], net.a.bytes(sent));
        }
    }
}
