//! Reflected operations, whole records, partial writes and `cp`, across real network namespaces.

mod cp;
mod operations;
mod partial;
mod records;

use std::net::{TcpListener, TcpStream};
use std::thread;

use anyrdma::reflect::{Initiator, InitiatorOptions, Outcomes, Target, TargetOptions, Transport};
use anyrdma::{Domain, Endpoint, LinkChoice};
use anyrdma_lab::Pair;
use anyrdma_netns_tests::{PATIENCE, Switch, open_with, pair};

const RELIABLE: [Transport; 2] = [Transport::Rc, Transport::Ub];

/// Two hosts on a switch. Initiators are on A, and targets on B.
struct Rig {
    pair: Pair,
    switch: Switch,
    endpoints: [Endpoint; 2],
    domains: [Domain; 2],
    outcomes: Outcomes,
}

impl Rig {
    fn new(link: LinkChoice) -> Self {
        let pair = pair();
        let switch = Switch::between(&pair, 1500);
        let endpoints = [&pair.a, &pair.b].map(|host| open_with(host, |config| config.link = link));
        let domains = endpoints.each_ref().map(Endpoint::domain);
        Self { pair, switch, endpoints, domains, outcomes: Outcomes::new() }
    }

    /// Runs a function for each end of a new TCP connection, at once.
    fn meet<A, B: Send>(
        &self,
        a: impl FnOnce(&TcpStream) -> A,
        b: impl FnOnce(&TcpStream) -> B + Send,
    ) -> (A, B) {
        let listener = self
            .pair
            .b
            .namespace
            .run(|| TcpListener::bind((self.pair.b.ipv4, 0)))
            .unwrap()
            .unwrap();
        let address = listener.local_addr().unwrap();
        let stream = self.pair.a.namespace.run(|| TcpStream::connect(address)).unwrap().unwrap();
        thread::scope(|scope| {
            let b = scope.spawn(|| b(&listener.accept().unwrap().0));
            (a(&stream), b.join().unwrap())
        })
    }

    fn connect(
        &self,
        transport: Transport,
        change: impl FnOnce(&mut TargetOptions),
    ) -> (Initiator, Target) {
        let (mut ours, mut theirs) = (InitiatorOptions::default(), TargetOptions::default());
        (ours.transport, ours.patience) = (transport, PATIENCE);
        change(&mut theirs);
        self.meet(
            |stream| Initiator::connect(&self.domains[0], stream, ours).unwrap(),
            |stream| Target::accept(&self.domains[1], stream, &self.outcomes, theirs).unwrap(),
        )
    }
}
