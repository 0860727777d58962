//! Who sends how much to whom, and when.

mod sizes;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use sizes::Sizes;

use crate::fabric::{self, Time};

/// The most messages of one flow that are unfinished at once.
pub(crate) const DEPTH: u32 = 16;
/// The most flows in one run. Each has a connection of its own.
pub(crate) const MAX_FLOWS: u64 = 1 << 17;
/// What is said of a seed whose workload is empty.
pub(crate) const DRAWS_NO_FLOW: &str = "draws no flow; raise workload.load or workload.duration";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Incast,
    Permutation,
    IncastAndPermutation,
    AllToAll,
    AllReduce,
    Poisson,
}

/// The fields are named like their keys, which docs/lab.md explains.
#[derive(Clone, Debug, Default)]
pub(crate) struct Spec {
    pub(crate) kind: Kind,
    pub(crate) is_read: bool,
    pub(crate) senders: Option<u32>,
    pub(crate) flow_bytes: u32,
    pub(crate) victim_bytes: Option<u32>,
    pub(crate) sizes: Option<Arc<Sizes>>,
    pub(crate) load: f64,
    pub(crate) duration: Duration,
}

/// Data that goes from one host to another, in one or more messages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow {
    pub(crate) source: u32,
    pub(crate) destination: u32,
    pub(crate) start: Time,
    /// Those of each message.
    pub(crate) bytes: u32,
    pub(crate) messages: u32,
    /// The flow whose next message waits for each of this one's to arrive.
    pub(crate) feeds: Option<usize>,
    /// Whether it only runs beside an incast.
    pub(crate) is_victim: bool,
}

impl Flow {
    fn new(source: u32, destination: u32, bytes: u32) -> Self {
        Self { source, destination, start: 0, bytes, messages: 1, feeds: None, is_victim: false }
    }

    /// The host that posts, and its peer.
    pub(crate) fn ends(&self, is_read: bool) -> [u32; 2] {
        if is_read { [self.destination, self.source] } else { [self.source, self.destination] }
    }

    pub(crate) fn total_bytes(&self) -> u64 {
        u64::from(self.bytes) * u64::from(self.messages)
    }
}

impl Spec {
    /// New flows per second, over all hosts.
    fn arrival_rate(&self, fabric: &fabric::Spec) -> f64 {
        let mean = self.sizes.as_ref().map_or(self.flow_bytes.into(), |sizes| sizes.mean());
        self.load * f64::from(fabric.hosts) * fabric.rate as f64 / 8.0 / mean
    }

    /// About how many flows it has.
    pub(crate) fn count(&self, fabric: &fabric::Spec) -> u64 {
        let hosts = u64::from(fabric.hosts);
        match self.kind {
            Kind::AllToAll => hosts * (hosts - 1),
            Kind::Poisson => (self.arrival_rate(fabric) * self.duration.as_secs_f64()) as u64,
            _ => 2 * hosts,
        }
    }

    /// In the order of their starts.
    pub(crate) fn flows(&self, fabric: &fabric::Spec, seed: u64) -> Vec<Flow> {
        let (hosts, bytes, random) =
            (fabric.hosts, self.flow_bytes, &mut fastrand::Rng::with_seed(!seed));
        // The senders are the hosts that are furthest from the first.
        let incast = (hosts - self.senders.unwrap_or(hosts - 1).min(hosts - 1)..hosts)
            .map(|source| Flow::new(source, 0, bytes));
        match self.kind {
            Kind::Incast => incast.collect(),
            Kind::Permutation => permutation(0..hosts, bytes, random),
            Kind::IncastAndPermutation => {
                let victims = permutation(1..hosts, self.victim_bytes.unwrap_or(bytes), random);
                incast
                    .chain(victims.into_iter().map(|flow| Flow { is_victim: true, ..flow }))
                    .collect()
            }
            Kind::AllToAll => {
                let round = |shift| {
                    (0..hosts).map(move |source| Flow::new(source, (source + shift) % hosts, bytes))
                };
                (1..hosts).flat_map(round).collect()
            }
            Kind::AllReduce => {
                // Ranks are placed at random, as a scheduler might. Each passes on what it has just got.
                let ring = permutation(0..hosts, bytes.div_ceil(hosts), random);
                let messages = 2 * (hosts - 1);
                (1..)
                    .zip(ring)
                    .map(|(next, flow)| Flow {
                        messages,
                        feeds: Some(next % hosts as usize),
                        ..flow
                    })
                    .collect()
            }
            Kind::Poisson => {
                let (rate, mut seconds) = (self.arrival_rate(fabric), 0.0);
                let arrivals = std::iter::repeat_with(|| {
                    seconds -= (1.0 - random.f64()).ln() / rate;
                    let (source, start) = (random.u32(..hosts), seconds);
                    let bytes = self.sizes.as_ref().map_or(bytes, |sizes| sizes.at(random.f64()));
                    Flow {
                        start: (start * 1e12) as Time,
                        ..Flow::new(source, (source + random.u32(1..hosts)) % hosts, bytes)
                    }
                });
                arrivals.take_while(|flow| flow.start <= fabric::time(self.duration)).collect()
            }
        }
    }
}

/// One random cycle through the hosts, so that each sends one flow and gets one.
fn permutation(hosts: std::ops::Range<u32>, bytes: u32, random: &mut fastrand::Rng) -> Vec<Flow> {
    let mut order = Vec::from_iter(hosts);
    random.shuffle(&mut order);
    order
        .iter()
        .zip(order.iter().cycle().skip(1))
        .map(|(&from, &to)| Flow::new(from, to, bytes))
        .collect()
}

/// Whether the flows compete from the start on equal terms, so that their shares show fairness.
pub(crate) fn are_alike(flows: &[Flow]) -> bool {
    flows.iter().all(|flow| flow.start == 0 && flow.feeds.is_none() && !flow.is_victim)
}

/// The hosts that have a flow, in order.
pub(crate) fn hosts_of(flows: &[Flow]) -> Vec<u32> {
    Vec::from_iter(BTreeSet::from_iter(flows.iter().flat_map(|flow| flow.ends(false))))
}
