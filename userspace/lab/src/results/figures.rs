//! From what was seen of a run to its figures, whether it was simulated or real.

use anyrdma_protocol::congestion::LinkInfo;

use super::{Figures, FlowResult, Run, Trace};
use crate::fabric::{self, Time, Topology};
use crate::scenario::Setup;
use crate::workload::{self, Flow};

/// Times count from the start of the workload.
#[derive(Default)]
pub(crate) struct Seen {
    /// By flow: its last completion, and the bytes that have reached memory.
    pub(crate) ends: Vec<Option<Time>>,
    pub(crate) delivered: Vec<u64>,
    /// Those bytes when the first flow ended.
    pub(crate) shares: Vec<f64>,
    pub(crate) elapsed: Time,
    pub(crate) problem: Option<String>,
    /// With the seed and the counts.
    pub(crate) figures: Figures,
    pub(crate) trace: Trace,
}

impl Seen {
    pub(crate) fn conclude(self, setup: &Setup, flows: &[Flow]) -> Run {
        let (elapsed, topology) = (self.elapsed.max(1) as f64, Topology::new(&setup.fabric));
        let per_flow = Vec::from_iter(flows.iter().enumerate().map(|(index, flow)| {
            FlowResult {
                source: flow.source,
                destination: flow.destination,
                cc: setup.endpoint.cc[index % setup.endpoint.cc.len()].name().to_owned(),
                bytes: flow.total_bytes(),
                start_us: micros(flow.start),
                ideal_us: micros(
                    busy_time(setup, flow).saturating_add(2 * delay(setup, &topology, flow)),
                ),
                fct_us: self
                    .ends
                    .get(index)
                    .copied()
                    .flatten()
                    .map(|end| micros(end.saturating_sub(flow.start))),
            }
        }));
        let times = || per_flow.iter().map(|flow| flow.fct_us);
        let victims = times().zip(flows).filter(|(_, flow)| flow.is_victim).map(|both| both.0);
        let mut received = vec![0; setup.fabric.hosts as usize];
        for (flow, bytes) in flows.iter().zip(&self.delivered) {
            received[flow.destination as usize] += bytes;
        }
        let unfinished = times().filter(Option::is_none).count();
        let figures = Figures {
            flows: flows.len(),
            unfinished,
            ideal_us: micros(ideal(setup, flows)),
            fct_us_p50: quantile(times(), 0.5),
            fct_us_p99: quantile(times(), 0.99),
            fct_us_max: quantile(times(), 1.0),
            victim_fct_us_p99: quantile(victims, 0.99),
            slowdown_p99: quantile(per_flow.iter().map(FlowResult::slowdown), 0.99),
            gbit_per_s: received.iter().sum::<u64>() as f64 * 8e3 / elapsed,
            utilisation: link_time(setup, received.iter().copied().max().unwrap_or(0)) as f64
                / elapsed,
            jain: jain(&self.shares).filter(|_| workload::are_alike(flows)),
            ..self.figures
        };
        let late =
            || format!("the limit of {:?} has passed; raise it with --set limit=TIME", setup.limit);
        let empty = || format!("it {}", workload::DRAWS_NO_FLOW);
        let problem = self.problem.or((unfinished > 0).then(late)).or(flows.is_empty().then(empty));
        Run { figures, real: None, problem, per_flow, trace: Some(self.trace) }
    }
}

pub(crate) fn micros(time: Time) -> f64 {
    (time / 1000) as f64 / 1e3
}

/// By nearest rank. An unfinished flow counts as the slowest, and has no time.
fn quantile(times: impl Iterator<Item = Option<f64>>, share: f64) -> Option<f64> {
    let mut times = Vec::from_iter(times.map(|time| time.unwrap_or(f64::INFINITY)));
    times.sort_by(f64::total_cmp);
    let rank = (share * times.len() as f64).ceil() as usize;
    times.get(rank.checked_sub(1)?).copied().filter(|time| time.is_finite())
}

/// Jain's index: 1 if all got the same, and 1 / n if one got everything.
fn jain(shares: &[f64]) -> Option<f64> {
    let (sum, squares) =
        (shares.iter().sum::<f64>(), shares.iter().map(|share| share * share).sum::<f64>());
    (shares.len() > 1 && sum > 0.0).then(|| sum * sum / (shares.len() as f64 * squares))
}

/// The time that `bytes` of payload take on a host's link, with the least headers that RoCE has.
fn link_time(setup: &Setup, bytes: u64) -> Time {
    let headers = bytes.div_ceil(setup.endpoint.mtu.bytes().into()) * u64::from(LinkInfo::OVERHEAD);
    fabric::wire_time(bytes + headers, setup.fabric.rate)
}

fn busy_time(setup: &Setup, flow: &Flow) -> Time {
    link_time(setup, flow.bytes.into()).saturating_mul(flow.messages.into())
}

fn delay(setup: &Setup, topology: &Topology, flow: &Flow) -> Time {
    u64::from(topology.hops(flow.source, flow.destination)) * fabric::time(setup.fabric.delay)
}

/// About the least that the whole run takes.
pub(crate) fn horizon(setup: &Setup, flows: &[Flow]) -> Time {
    ideal(setup, flows).saturating_add(flows.last().map_or(0, |flow| flow.start))
}

/// A time that the slowest flow cannot beat: what the busiest host link needs for the flows that
/// start together, or one flow by itself, and the wires' delay there and back.
fn ideal(setup: &Setup, flows: &[Flow]) -> Time {
    let topology = Topology::new(&setup.fabric);
    let delay = |flow: &Flow| delay(setup, &topology, flow);
    let (mut links, mut alone) = (vec![(0, Time::MAX); 2 * topology.hosts as usize], 0);
    let shortest = flows.iter().map(delay).min().unwrap_or(0);
    for flow in flows {
        let time = busy_time(setup, flow);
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
