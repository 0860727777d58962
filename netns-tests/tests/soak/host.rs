//! One host's process: an endpoint, with a client and a server for each peer and protocol.

use std::fmt::Debug;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;
use std::{panic, process, thread};

use anyrdma::{Config, Endpoint, Service};
use anyrdma_lab::Lab;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::board::{Board, Life, Report};
use crate::queues::Protocol;
use crate::{HOSTS, client, server};

/// Holds a [`Role`].
pub(crate) const VARIABLE: &str = "SOAK_HOST";
pub(crate) const LAB: &str = "soak";
/// How long a thread sleeps before it looks at anything but its completions.
pub(crate) const NAP: Duration = Duration::from_millis(50);

/// As JSON: the board's directory, the host, its life, its seed, and its own settings.
pub(crate) type Role = (String, usize, Life, u64, Vec<(String, String)>);

pub(crate) struct Host {
    pub(crate) number: usize,
    pub(crate) life: Life,
    pub(crate) endpoint: Endpoint,
    pub(crate) board: Board,
    addresses: Vec<Ipv4Addr>,
    counts: Mutex<Report>,
}

impl Host {
    pub(crate) fn count(&self, name: &str, amount: usize) {
        *self.counts.lock().unwrap().entry(name.to_owned()).or_default() += amount as u64;
    }

    pub(crate) fn set(&self, name: &str, value: u64) {
        self.counts.lock().unwrap().insert(name.to_owned(), value);
    }

    /// Where one host listens for another.
    pub(crate) fn door(&self, server: usize, client: usize, protocol: Protocol) -> SocketAddr {
        (self.addresses[server], 7000 + 2 * client as u16 + protocol as u16).into()
    }

    /// The fabric's faults must cost only time, so nothing may fail but by the death of its peer.
    #[track_caller]
    pub(crate) fn excuse(&self, peer: Life, failure: impl Debug) {
        assert!(self.board.is_condemned(peer), "life {peer} is alive, and yet: {failure:?}");
    }
}

/// All the clients of `host`, each as its peer and protocol. Its servers are the same.
pub(crate) fn partners(host: usize) -> impl Iterator<Item = (usize, Protocol)> {
    let peers = (0..HOSTS).filter(move |&peer| peer != host);
    peers.flat_map(|peer| Protocol::ALL.map(|protocol| (peer, protocol)))
}

pub(crate) fn run(role: &str) -> ! {
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    // Any thread's panic, the library's too, must reach the supervisor.
    let explain = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        explain(panic);
        process::abort();
    }));

    let (directory, number, life, seed, settings): Role = serde_json::from_str(role).unwrap();
    let lab = Lab::named(LAB).unwrap();
    let standing = lab.find().unwrap().expect("the lab is up");
    // This moves the calling thread, and the others start from it.
    lab.enter(&standing, number).unwrap();
    let mut config = Config::default();
    for (key, value) in standing.settings.iter().chain(&settings) {
        config.set(key, value).unwrap();
    }
    let host = &Host {
        number,
        life,
        endpoint: Endpoint::open(&config).unwrap(),
        board: Board(directory.into()),
        addresses: standing.addresses,
        counts: Mutex::new(Report::from([("life".to_owned(), life)])),
    };
    let mut seeds = fastrand::Rng::with_seed(seed);
    thread::scope(|scope| {
        for (peer, protocol) in partners(number) {
            let door = host.door(number, peer, protocol);
            let (listener, random) =
                (host.endpoint.listen(door, Service::Rc).unwrap(), seeds.fork());
            let named = |job| thread::Builder::new().name(format!("{protocol:?} {job} {peer}"));
            let serve = move || server::run(host, &listener, protocol);
            named("from").spawn_scoped(scope, serve).unwrap();
            let call = move || client::run(host, peer, protocol, random);
            named("to").spawn_scoped(scope, call).unwrap();
        }
        // The first report also tells peers that this host listens.
        loop {
            let mut report = host.counts.lock().unwrap().clone();
            let counters = host.endpoint.counters();
            report.extend(counters.iter().map(|(name, count)| (name.to_owned(), count)));
            host.board.publish(number, &report);
            thread::sleep(2 * NAP);
        }
    })
}
