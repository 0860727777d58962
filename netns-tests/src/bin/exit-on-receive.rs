//! Receives one message, and exits at once without running any destructor.

use std::net::TcpStream;

use anyrdma::{Config, Endpoint};
use anyrdma_netns_tests::End;

fn main() {
    let endpoint = Endpoint::open(&Config::default()).unwrap();
    let mut end = End::new(&endpoint, |_| {});
    let buffer = end.region(&[0; 64]);
    end.qp.receive(0, &buffer).unwrap();
    end.qp.handshake(&TcpStream::connect(std::env::args().nth(1).unwrap()).unwrap()).unwrap();
    // Polling, unlike sleeping, leaves the ACK held. The message tells that it has begun.
    end.qp.post(anyrdma::Request::send(b"ready").unsignalled()).unwrap();
    while end.completions.poll(&mut [Default::default()]).unwrap().is_empty() {}
    std::process::exit(0);
}
