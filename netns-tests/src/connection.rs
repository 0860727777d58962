//! Endpoints and queue pairs inside the test's own process.

use anyrdma::{
    Access, Completion, CompletionQueue, Config, Domain, Endpoint, LinkChoice, QpOptions,
    QueuePair, Region,
};
use anyrdma_lab::Host;

use crate::PATIENCE;

/// An `xdp` endpoint on `host`.
pub fn open(host: &Host) -> Endpoint {
    open_with(host, |_| {})
}

/// An endpoint on `host` that differs from the default.
pub fn open_with(host: &Host, change: impl FnOnce(&mut Config)) -> Endpoint {
    let mut config = Config::default();
    config.link = LinkChoice::Xdp;
    change(&mut config);
    if config.link == LinkChoice::Shm {
        config.shm_path.get_or_insert_with(crate::memory);
    }
    host.namespace
        .run(|| Endpoint::open(&config))
        .unwrap()
        .unwrap_or_else(|error| panic!("{error}"))
}

/// A queue pair with a domain and a completion queue of its own.
#[allow(missing_docs)]
pub struct End {
    pub qp: QueuePair,
    pub completions: CompletionQueue,
    pub domain: Domain,
}

impl End {
    /// An unconnected one.
    pub fn new(endpoint: &Endpoint, change: impl FnOnce(&mut QpOptions)) -> Self {
        let (domain, completions, mut options) =
            (endpoint.domain(), endpoint.completion_queue(1024).unwrap(), QpOptions::default());
        change(&mut options);
        Self { qp: domain.queue_pair(&completions, options).unwrap(), completions, domain }
    }

    /// A region with every right, holding `bytes`.
    pub fn region(&self, bytes: &[u8]) -> Region {
        let region = self.domain.region(bytes.len(), Access::all()).unwrap();
        region.write(0, bytes);
        region
    }

    /// The next completion, which must be a success.
    #[track_caller]
    pub fn wait(&self) -> Completion {
        match self.completions.wait(PATIENCE) {
            Ok(completion) => completion,
            Err(error) => panic!("{error}"),
        }
    }
}

/// A connection between two endpoints.
pub fn connect(a: &Endpoint, b: &Endpoint, change: impl Fn(&mut QpOptions)) -> (End, End) {
    let (a, b) = (End::new(a, &change), End::new(b, &change));
    a.qp.connect(&b.qp.address()).unwrap();
    b.qp.connect(&a.qp.address()).unwrap();
    (a, b)
}

/// The same bytes for the same seed.
pub fn random_bytes(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
