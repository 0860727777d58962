//! One rank's part in one run, and what rank 0 makes of all parts.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::driver::Driver;
use super::sampler::{self, Samples};
use super::station::{Card, Station, content};
use super::{Clock, Failure, Group, Job};
use crate::fabric::Time;
use crate::pattern;
use crate::results::figures::{Seen, micros};
use crate::results::trace::Cadence;
use crate::results::{Real, Series, Trace};
use crate::workload::Flow;

/// The round trips in which the ends of a new connection finish agreeing on the extension.
const SETTLING: u32 = 16;

pub(crate) enum Moment {
    /// The workload will start at this time.
    Start(Instant),
    End,
}

#[derive(Serialize, Deserialize)]
struct Report {
    link: String,
    ends: Vec<(usize, Time)>,
    elapsed: Time,
    problem: Option<String>,
    samples: Samples,
    verified_bytes: u64,
}

/// A run as its hosts have seen it.
pub(crate) struct Outcome {
    pub(crate) seen: Seen,
    pub(crate) real: Real,
    /// The packets that the hosts had no room for.
    pub(crate) overflows: u64,
}

impl Job<'_> {
    /// Only rank 0 gets an outcome. A flow's failure is part of that.
    pub(crate) fn run(
        &self,
        group: &mut Group,
        mut on: impl FnMut(Moment),
    ) -> Result<Option<Outcome>, Failure> {
        let station = self.connect(group)?;
        let mut driver = Driver::new(self, &station);
        let warmed = driver.warm_up();
        station.sleep(Duration::ZERO);
        group.agree(warmed)?;
        thread::sleep(SETTLING * self.config.rtt);
        let clock = Clock { origin: group.choose_start()?, scale: self.scale };
        on(Moment::Start(clock.origin));

        let (outcome, elapsed, ends, samples) = thread::scope(|scope| {
            let ((running, is_running), station) = (mpsc::channel(), &station);
            let sampler = scope.spawn(move || sampler::follow(self, station, clock, &is_running));
            let (outcome, elapsed) = (driver.run(clock), clock.now());
            // Others may still need this host, and its background thread now answers them.
            station.sleep(Duration::ZERO);
            let ends = group.agree(Ok(driver.ends.iter().map(|end| end.0).collect::<Vec<_>>()));
            on(Moment::End);
            drop(running);
            (
                outcome,
                elapsed,
                ends,
                sampler.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            )
        });
        let verified = self.verify(&station, ends?.concat());
        let report = Report {
            link: station.endpoint.links()[0].name().to_owned(),
            elapsed,
            ends: driver.ends,
            verified_bytes: *verified.as_ref().unwrap_or(&0),
            problem: verified
                .err()
                .or(outcome.err())
                .map(|failure| format!("host {}: {failure}", self.host)),
            samples,
        };
        let reports = group.gather(report)?;
        Ok(group.is_first().then(|| self.combine(&reports)))
    }

    fn connect(&self, group: &mut Group) -> Result<Station, Failure> {
        let station = Station::open(self);
        let cards = station.as_ref().map_err(Failure::clone).map(|station| {
            Vec::from_iter(station.ends.iter().map(|end| ((end.index, self.host), end.card())))
        });
        let cards: BTreeMap<_, Card> = group.agree(cards)?.into_iter().flatten().collect();
        let mut station = station?;
        let connected = (0..station.ends.len()).try_for_each(|place| {
            let (index, flow) = (station.ends[place].index, station.ends[place].flow);
            let peer = if flow.source == self.host { flow.destination } else { flow.source };
            let card = cards
                .get(&(index, peer))
                .ok_or_else(|| Failure::new(format!("host {peer} lacks a flow")))?;
            Ok(station.connect(place, card)?)
        });
        group.agree(connected).map(|_| station)
    }

    /// Checks every byte that this host has received of the `finished` flows.
    fn verify(&self, station: &Station, mut finished: Vec<usize>) -> Result<u64, Failure> {
        finished.sort_unstable();
        let ours = station.ends.iter().filter(|end| end.flow.destination == self.host);
        let checked = ours.filter(|end| finished.binary_search(&end.index).is_ok()).map(|end| {
            let checked =
                pattern::check(end.memory(), end.memory().len(), content(self, end.index));
            checked
                .map(|()| end.flow.total_bytes())
                .map_err(|error| Failure::new(error).within(&format!("flow {}", end.index)))
        });
        checked.sum()
    }

    fn combine(&self, reports: &[Report]) -> Outcome {
        let (flows, mut seen) =
            (self.flows, Seen { trace: Trace::new(self.flows.len()), ..Seen::default() });
        let samples = || reports.iter().map(|report| &report.samples);
        let ends =
            BTreeMap::from_iter(reports.iter().flat_map(|report| report.ends.iter().copied()));
        let delivered = Vec::from_iter(flows.iter().enumerate().map(|(index, flow)| {
            let mut series = samples()
                .find_map(|samples| samples.delivered.get(&index))
                .cloned()
                .unwrap_or_default();
            if let Some(&end) = ends.get(&index) {
                series.0.retain(|point| point.0 < micros(end));
                series.push(end, flow.total_bytes());
            }
            series
        }));
        seen.ends = (0..flows.len()).map(|index| ends.get(&index).copied()).collect();
        // These are summed, and another rank may claim anything.
        let bounded = |(series, flow): (&Series, &Flow)| series.total().min(flow.total_bytes());
        seen.delivered = delivered.iter().zip(flows).map(bounded).collect();
        seen.shares = ends.values().min().map_or(Vec::new(), |&first| {
            delivered.iter().map(|series| series.at(micros(first))).collect()
        });
        seen.elapsed = reports.iter().map(|report| report.elapsed).max().unwrap_or(0);
        seen.problem = reports.iter().find_map(|report| report.problem.clone());

        let sum = |parts: &[&Series]| {
            let (mut cadence, mut sum) =
                (Cadence::new(self.setup, flows, self.least_step), Series::default());
            while cadence.next < seen.elapsed {
                let at = cadence.advance();
                sum.push(at, parts.iter().map(|part| part.at(micros(at))).sum::<f64>() as u64);
            }
            sum.push(
                seen.elapsed,
                parts.iter().map(|part| part.total()).fold(0, u64::saturating_add),
            );
            sum
        };
        let over_hosts = |part: fn(&Samples) -> &Series| sum(&Vec::from_iter(samples().map(part)));
        let trace = &mut seen.trace;
        (trace.delivered, trace.retransmits) =
            (sum(&Vec::from_iter(&delivered)), over_hosts(|own| &own.retransmits));
        (trace.marks, trace.trims) = (over_hosts(|own| &own.marks), over_hosts(|own| &own.trims));
        for traced in &mut trace.flows {
            let end = ends.get(&traced.flow).map_or(f64::MAX, |&end| micros(end));
            traced.delivered = delivered[traced.flow].clone();
            traced.window = samples()
                .find_map(|samples| samples.windows.get(&traced.flow))
                .cloned()
                .unwrap_or_default();
            traced.window.cut(end);
        }

        let total =
            |part: fn(&Report) -> u64| reports.iter().map(part).fold(0, u64::saturating_add);
        let (figures, mtu) = (&mut seen.figures, self.setup.endpoint.mtu.bytes());
        let packets = flows.iter().zip(&seen.delivered).map(|(flow, &bytes)| {
            let message = u64::from(flow.bytes);
            bytes / message * message.div_ceil(mtu.into()) + (bytes % message).div_ceil(mtu.into())
        });
        (figures.seed, figures.data_packets, figures.retransmits) =
            (self.seed, packets.sum(), trace.retransmits.total());
        (figures.marks, figures.trims) = (trace.marks.total(), trace.trims.total());
        figures.control_packets = total(|report| report.samples.sent)
            .saturating_sub(figures.data_packets)
            .saturating_sub(figures.retransmits);
        let (link, verified_bytes) =
            (reports[0].link.clone(), total(|report| report.verified_bytes));
        let real = Real { link, scale: self.scale, verified_bytes, valid: true, ..Real::default() };
        Outcome { seen, real, overflows: total(|report| report.samples.overflows) }
    }
}
