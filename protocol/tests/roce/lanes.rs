//! Connections that end in one receive buffer.

use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::roce::*;
use anyrdma_protocol::wire::roce::Qpn;

use crate::host::{Options, write};
use crate::network::{Network, Side};

const WINDOW: u32 = 100;

/// Connects another pair of queue pairs, posts a WRITE of 1000 packets, and returns B's number.
fn start_writer(net: &mut Network) -> Qpn {
    let options = Options::rc().with(|options| {
        (options.cc, options.receive.max_window) = ("none".to_owned(), Some(WINDOW))
    });
    net.connect(&options, &options);
    let (local, remote) = (net.a.buffer(256_000), net.b.buffer(256_000));
    net.a.post(1, write(remote.at(0)), local.whole());
    net.b.qpn
}

#[test]
fn together_they_send_little_more_than_one_window_before_an_answer() {
    let mut net = Network::new(false);
    (0..50).for_each(|_| _ = start_writer(&mut net));
    net.drop_when(|sent| {
        sent.from == Side::B && sent.at - Instant::ZERO < Duration::from_millis(10)
    });
    net.run();
    let early = net
        .log
        .iter()
        .filter(|sent| sent.from == Side::A && sent.at - Instant::ZERO < Duration::from_millis(10));
    assert!((WINDOW..2 * WINDOW).contains(&(early.count() as u32)));
    assert_eq!(net.a.outcomes(), [(1, Status::Success); 50]);
}

#[test]
fn connections_whose_peers_have_gone_hold_up_the_rest_only_briefly() {
    let mut net = Network::new(false);
    for _ in 0..3 {
        let gone = start_writer(&mut net);
        net.b.device.destroy_qp(gone).unwrap();
    }
    start_writer(&mut net);
    net.run_until(|net| net.a.outcomes().contains(&(1, Status::Success)));
    assert!(net.now - Instant::ZERO < Duration::from_millis(65), "it took their timeouts");
}
