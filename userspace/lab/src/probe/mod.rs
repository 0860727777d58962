//! Measures a fabric from its hosts, and weighs the evidence for each cause of slowness.
//!
//! `plan` decides what to measure next on a `Field`, which is real or simulated. `signs` and `evidence`
//! see only the [`Measurements`], and never a scenario.

mod evidence;
mod field;
mod measurements;
mod plan;
mod request;
mod signs;

use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::scenario::Protocol;
use crate::sim::Simulated;
use crate::{Failure, Scenario};

pub use evidence::{Cause, Confidence, Evidence};
pub(crate) use field::{Field, MAX_DEPTH, MAX_MESSAGE, MAX_SENDERS, Outcome};
pub use measurements::{Activity, Host, Measured, Measurements, Phase, Sample, Transfer, Window};
pub(crate) use plan::{LONGEST_REST, PORTS};
pub use request::{Request, Wanted};
pub use signs::{Retested, Standing};

/// A simulated probe's work grows with the square of this.
const MAX_SIMULATED_HOSTS: u32 = 1024;

/// How to probe. Start from the default, and change what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProbeOptions {
    /// How long a healthy pair should take over one measurement: 100 ms by default, and in the
    /// simulator 16 round trips. A transfer is given up after five times that.
    pub window: Option<Duration>,
    /// For the order of the pairs. By default any, and in the simulator the scenario's.
    pub seed: Option<u32>,
    /// How long the hosts wait for each other to start: a minute by default.
    pub wait: Duration,
}

impl ProbeOptions {
    pub(crate) const WINDOW: Duration = Duration::from_millis(100);
}

impl Default for ProbeOptions {
    fn default() -> Self {
        Self { window: None, seed: None, wait: Duration::from_secs(60) }
    }
}

/// How far a probe has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// What it is measuring.
    pub phase: Phase,
    /// The windows so far.
    pub done: usize,
    /// About how many there will be.
    pub expected: usize,
}

/// All that a probe has found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Probe {
    /// The version of the JSON.
    pub format: u32,
    /// The causes that have at least medium confidence, the likeliest first.
    pub blamed: Vec<Cause>,
    /// Every candidate cause, the likeliest first.
    pub evidence: Vec<Evidence>,
    /// The worst pairs, and what measuring them again has shown.
    pub retested: Vec<Retested>,
    /// For the network team.
    pub request: Request,
    /// What a healthy pair gets, in bits per second.
    pub reference: f64,
    /// What all that rests on.
    #[serde(flatten)]
    pub measurements: Measurements,
}

impl Probe {
    fn weigh(measurements: Measurements) -> Self {
        let signs = signs::Signs::read(&measurements);
        let evidence = evidence::weigh(&signs);
        let blamed = evidence.iter().filter(|row| row.confidence >= Confidence::Medium);
        Self {
            format: 1,
            blamed: blamed.map(|row| row.cause).collect(),
            request: request::draft(&signs, &evidence),
            reference: signs.reference,
            retested: signs.retested,
            evidence,
            measurements,
        }
    }

    /// What it has found, in a sentence.
    pub fn headline(&self) -> String {
        match self.evidence.first().filter(|_| !self.blamed.is_empty()) {
            Some(row) => format!("Most likely: {}, with {} confidence.", row.cause, row.confidence),
            None => "Nothing is to blame in these measurements.".to_owned(),
        }
    }
}

pub(crate) fn conduct(
    field: &mut impl Field,
    (window, seed): (Duration, u32),
    started: Option<SystemTime>,
    on_progress: impl FnMut(Progress),
) -> Result<Probe, Failure> {
    let started = started.map(|time| humantime::format_rfc3339_millis(time).to_string());
    plan::measure(field, (window, seed), on_progress)
        .map(|all| Probe::weigh(Measurements { started, ..all }))
}

impl Scenario {
    /// Probes the fabric of the first variant, on virtual time. Its workload plays no part.
    pub fn probe(
        &self,
        options: &ProbeOptions,
        on_progress: impl FnMut(Progress),
    ) -> Result<Probe, Failure> {
        let setup = &self.variants[0];
        if setup.endpoint.protocol != Protocol::Roce || setup.fabric.hosts > MAX_SIMULATED_HOSTS {
            return Err(Failure::mistake(format!(
                "the probe speaks RoCE, among up to {MAX_SIMULATED_HOSTS} hosts; change protocol or fabric.hosts"
            )));
        }
        let window = options.window.unwrap_or(16 * setup.longest_rtt());
        conduct(
            &mut Simulated::new(setup)?,
            (window, options.seed.unwrap_or(setup.seed)),
            None,
            on_progress,
        )
    }
}
