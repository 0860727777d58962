//! The congestion trait, as another crate sees it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::congestion::*;
use anyrdma_protocol::roce::{Error, Status};

use crate::host::{Options, write};
use crate::network::{LATENCY, Network, Side};

/// Paces at a fixed gap, and halves its window for every marked packet that the receiver reports.
#[derive(Clone, Copy, Debug)]
struct Halving {
    needs: Needs,
    gap: Duration,
    window: u32,
    next_departure: Instant,
}

#[derive(Debug, Default)]
struct Reporter(VecDeque<FlowId>);

impl Algorithm for Halving {
    fn name(&self) -> &'static str {
        "halving"
    }

    fn needs(&self) -> Needs {
        self.needs
    }

    fn sender(&self, _: &LinkInfo) -> Box<dyn Sender> {
        Box::new(*self)
    }

    fn receiver(&self, _: &LinkInfo) -> Option<Box<dyn Receiver>> {
        Some(Box::new(Reporter::default()))
    }
}

impl Sender for Halving {
    fn window(&self) -> u32 {
        self.window
    }

    fn permit(&mut self, now: Instant, _: Flight) -> Permit {
        if now < self.next_departure { Permit::At(self.next_departure) } else { Permit::Now }
    }

    fn on_send(&mut self, now: Instant, _: &Departure) -> Feedback {
        self.next_departure = now + self.gap;
        Feedback::default()
    }

    fn on_control(&mut self, _: Instant, _: Control) {
        self.window /= 2;
    }
}

impl Receiver for Reporter {
    fn on_data(&mut self, _: Instant, flow: FlowId, packet: &Arrival) {
        self.0.extend(packet.marked.then_some(flow));
    }

    fn poll_control(&mut self, _: Instant) -> Option<(FlowId, Control)> {
        Some((self.0.pop_front()?, Control::Notification))
    }
}

fn options(cc: &str) -> Options {
    Options::rc().with(|options| {
        options.cc = cc.to_owned();
        options.algorithms.register("halving", |parameters| {
            let needs =
                Needs::from_bits_truncate(parameters.number("needs", 1.0, 0.0..=3.0)? as u8);
            Ok(Arc::new(Halving {
                needs,
                gap: parameters.duration("gap", Duration::ZERO)?,
                window: 64,
                next_departure: Instant::ZERO,
            }))
        });
    })
}

fn transfer(net: &mut Network, packets: u32) {
    let (local, remote) = (net.a.buffer(packets * 256), net.b.buffer(packets * 256));
    net.a.post(1, write(remote.at(0)), local.whole());
    net.run();
    assert_eq!(net.a.outcomes(), [(1, Status::Success)]);
    assert_eq!(net.a.device.counters().local_ack_timeout_err, 0);
}

#[test]
fn marks_reach_the_receiver_half_and_its_cnps_the_sender_half() {
    for (cc, cnps) in [("halving", 3), ("halving:needs=0", 0)] {
        let mut net = Network::with(&options(cc));
        net.faults.marking = 1.0;
        transfer(&mut net, 3);
        assert_eq!(
            (net.b.device.counters().np_cnp_sent, net.a.device.counters().rp_cnp_handled),
            (cnps, cnps)
        );
        assert_eq!(net.a.status().window, Some(64 >> cnps));
    }
}

#[test]
fn a_window_that_collapses_in_mid_flight_does_not_stall() {
    let mut net = Network::with(&options("halving:gap=5us"));
    net.faults.marking = 1.0;
    transfer(&mut net, 200);
    assert_eq!(net.a.status().window, Some(1));
}

#[test]
fn pacing_spaces_the_packets() {
    let mut net = Network::with(&options("halving:gap=30ms"));
    transfer(&mut net, 10);
    let times: Vec<_> =
        net.log.iter().filter(|sent| sent.from == Side::A).map(|sent| sent.at).collect();
    assert!(
        times.len() == 10
            && times.windows(2).all(|pair| pair[1] - pair[0] == Duration::from_millis(30))
    );
}

#[test]
fn an_algorithm_that_needs_an_extension_is_refused_toward_a_standard_peer() {
    let (mut net, options) = (Network::new(false), options("halving:needs=2"));
    let qpn = net.a.create_qp(&options);
    assert_eq!(
        net.a.start(&options, net.b.ip, qpn),
        Err(Error::NeedsExtension("congestion algorithm"))
    );
}

/// A READ queues at the responder's link, so its delay grows with the window.
#[test]
fn swift_settles_where_the_queue_meets_its_target() {
    for delay in [100, 200] {
        let mut net =
            Network::with(&options(&format!("swift:delay={delay}us,range=0us,initial_window=512")));
        let (local, remote) = (net.a.buffer(16 << 20), net.b.buffer(16 << 20));
        net.a.post(1, anyrdma_protocol::roce::Verb::Read(remote.at(0)), local.whole());
        net.run();
        let elapsed = net.log.last().unwrap().at - Instant::ZERO;
        let packets_per_micro = 65536.0 / elapsed.as_micros() as f64;
        let queueing = f64::from(net.a.status().window.unwrap()) / packets_per_micro
            - 2.0 * LATENCY.as_micros() as f64;
        assert!(
            packets_per_micro >= 1.95,
            "the link carries 2 per us, and ran at {packets_per_micro}"
        );
        assert!(
            (0.7..1.2).contains(&(queueing / f64::from(delay))),
            "{queueing} us of queue for a target of {delay}"
        );
    }
}
