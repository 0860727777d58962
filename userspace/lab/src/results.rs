//! What a run has shown.

use anyrdma_protocol::congestion::LinkInfo;
use serde::Serialize;

use crate::fabric::{self, Time, Topology};
use crate::scenario::Setup;
use crate::workload::Flow;

/// One run in figures. docs/lab.md defines each.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Figures {
    pub seed: u64,
    pub flows: usize,
    pub unfinished: usize,
    pub ideal_us: f64,
    pub fct_us_p50: Option<f64>,
    pub fct_us_p99: Option<f64>,
    pub fct_us_max: Option<f64>,
    pub victim_fct_us_p99: Option<f64>,
    pub gbit_per_s: f64,
    pub utilisation: f64,
    pub jain: Option<f64>,
    pub queue_bytes_mean: f64,
    pub queue_bytes_max: u64,
    pub data_packets: u64,
    pub retransmits: u64,
    pub control_packets: u64,
    pub marks: u64,
    pub trims: u64,
    pub drops: u64,
    pub pauses: u64,
}

/// One flow of a run.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct FlowResult {
    pub source: u32,
    pub destination: u32,
    pub cc: &'static str,
    pub bytes: u64,
    pub start_us: f64,
    /// From its start to its last completion.
    pub fct_us: Option<f64>,
}

/// The payload that has reached memory, over time.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Timeline {
    /// The length of a step: a round trip, or in a long run several.
    pub step_us: f64,
    /// For each step.
    pub bytes: Vec<u64>,
}

/// A variant with one seed.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Run {
    #[serde(flatten)]
    pub figures: Figures,
    /// Why the first unfinished flow is so.
    pub problem: Option<String>,
    pub per_flow: Vec<FlowResult>,
    pub timeline: Timeline,
}

/// A variant with all its seeds.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct VariantResult {
    pub variant: String,
    /// There is at least one.
    pub runs: Vec<Run>,
}

/// A variant in one line: its median run, by the time of the last flow.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Row<'a> {
    pub variant: &'a str,
    #[serde(flatten)]
    pub figures: &'a Figures,
    /// That time for every seed, in their order.
    pub fct_us_max_by_seed: Vec<Option<f64>>,
}

impl VariantResult {
    /// It in one line.
    pub fn row(&self) -> Row<'_> {
        let mut runs = Vec::from_iter(self.runs.iter().map(|run| &run.figures));
        let fct_us_max_by_seed = runs.iter().map(|run| run.fct_us_max).collect();
        runs.sort_by(|a, b| {
            a.fct_us_max.unwrap_or(f64::MAX).total_cmp(&b.fct_us_max.unwrap_or(f64::MAX))
        });
        Row { variant: &self.variant, figures: runs[runs.len() / 2], fct_us_max_by_seed }
    }

    /// Why a flow did not finish, if any did not.
    pub fn problem(&self) -> Option<String> {
        self.runs.iter().find_map(
            |Run { figures: Figures { seed, flows, unfinished, .. }, problem, .. }| {
                Some(format!(
                    "{}, seed {seed}: {unfinished} of {flows} flows did not finish: {}",
                    self.variant,
                    problem.as_ref()?
                ))
            },
        )
    }
}

pub(crate) fn micros(time: Time) -> f64 {
    (time / 1000) as f64 / 1e3
}

/// By nearest rank. An unfinished flow counts as the slowest, and has no time.
pub(crate) fn quantile(times: impl Iterator<Item = Option<f64>>, share: f64) -> Option<f64> {
    let mut times = Vec::from_iter(times.map(|time| time.unwrap_or(f64::INFINITY)));
    times.sort_by(f64::total_cmp);
    let rank = (share * times.len() as f64).ceil() as usize;
    times.get(rank.checked_sub(1)?).copied().filter(|time| time.is_finite())
}

/// Jain's index: 1 if all got the same, and 1 / n if one got everything.
pub(crate) fn jain(shares: &[f64]) -> Option<f64> {
    let (sum, squares) =
        (shares.iter().sum::<f64>(), shares.iter().map(|share| share * share).sum::<f64>());
    (shares.len() > 1 && sum > 0.0).then(|| sum * sum / (shares.len() as f64 * squares))
}

/// The time that `bytes` of payload take on a host's link, with the least headers that RoCE has.
pub(crate) fn link_time(setup: &Setup, bytes: u64) -> Time {
    let headers = bytes.div_ceil(setup.endpoint.mtu.bytes().into()) * u64::from(LinkInfo::OVERHEAD);
    fabric::wire_time(bytes + headers, setup.fabric.rate)
}

/// A time that the slowest flow cannot beat: what the busiest host link needs for the flows that
/// start together, or one flow by itself, and the wires' delay there and back.
pub(crate) fn ideal(setup: &Setup, flows: &[Flow]) -> Time {
    let topology = Topology::new(&setup.fabric);
    let delay = |flow: &Flow| {
        u64::from(topology.hops(flow.source, flow.destination)) * fabric::time(setup.fabric.delay)
    };
    let (mut links, mut alone) = (vec![(0, Time::MAX); 2 * topology.hosts as usize], 0);
    let shortest = flows.iter().map(delay).min().unwrap_or(0);
    for flow in flows {
        let time = link_time(setup, flow.bytes.into()).saturating_mul(flow.messages.into());
        // Each message but the first waits for another to cross the fabric.
        alone = alone
            .max(time.saturating_add(2 * delay(flow) + shortest * u64::from(flow.messages - 1)));
        for link in
            [2 * flow.source, 2 * flow.destination + 1].into_iter().filter(|_| flow.start == 0)
        {
            let (busy, nearest) = &mut links[link as usize];
            (*busy, *nearest) = (time.saturating_add(*busy), delay(flow).min(*nearest));
        }
    }
    links
        .iter()
        .filter(|link| link.0 > 0)
        .map(|(busy, nearest)| busy.saturating_add(2 * nearest))
        .fold(alone, Time::max)
}
