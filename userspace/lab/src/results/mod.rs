//! What runs have shown.

pub(crate) mod figures;
mod saved;
pub(crate) mod trace;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Comparison;
pub use saved::{Build, Mode, Results};
pub use trace::{FlowTrace, PathLoad, Series, Trace};

/// One run in figures. docs/results.md defines each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    pub slowdown_p99: Option<f64>,
    pub gbit_per_s: f64,
    pub utilisation: f64,
    pub jain: Option<f64>,
    pub queue_bytes_mean: Option<f64>,
    pub queue_bytes_max: Option<u64>,
    pub data_packets: u64,
    pub retransmits: u64,
    pub control_packets: u64,
    pub marks: u64,
    pub trims: u64,
    pub drops: Option<u64>,
    pub pauses: Option<u64>,
}

/// One flow of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct FlowResult {
    pub source: u32,
    pub destination: u32,
    pub cc: String,
    pub bytes: u64,
    pub start_us: f64,
    /// What it would take alone.
    pub ideal_us: f64,
    /// From its start to its last completion.
    pub fct_us: Option<f64>,
}

impl FlowResult {
    /// How many times longer it took than it would alone.
    pub fn slowdown(&self) -> Option<f64> {
        self.fct_us.map(|time| time / self.ideal_us)
    }
}

/// What only a run with real packets has. docs/results.md defines each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Real {
    pub link: String,
    pub scale: u32,
    pub verified_bytes: u64,
    pub valid: bool,
    pub invalid_because: Option<String>,
    pub late_share: Option<f64>,
    pub busiest_thread: Option<f64>,
}

/// A variant with one seed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Run {
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(flatten)]
    pub real: Option<Real>,
    /// Why the first unfinished flow is so.
    pub problem: Option<String>,
    /// Empty for later seeds, if all of them would have too many.
    pub per_flow: Vec<FlowResult>,
    /// Only for the first seed.
    pub trace: Option<Trace>,
}

impl Run {
    /// Why its figures say nothing about its variant, if so.
    pub fn flaw(&self) -> Option<String> {
        let Figures { seed, flows, unfinished, .. } = self.figures;
        let invalid = self.real.as_ref().and_then(|real| real.invalid_because.as_ref());
        let flaw = match (&self.problem, invalid) {
            (Some(problem), _) if unfinished == 0 => problem.clone(),
            (Some(problem), _) => {
                format!("{unfinished} of {flows} flows did not finish: {problem}")
            }
            (None, invalid) => format!("invalid, because {}", invalid?),
        };
        Some(format!("seed {seed}: {flaw}"))
    }
}

/// A variant with all its seeds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct VariantResult {
    pub variant: String,
    /// The variant that it is compared with.
    pub baseline: Option<String>,
    /// Every key of the scenario, defaults included.
    pub settings: BTreeMap<String, String>,
    /// There is at least one.
    pub runs: Vec<Run>,
}

impl VariantResult {
    /// That of its first flawed run.
    pub fn flaw(&self) -> Option<String> {
        self.runs.iter().find_map(Run::flaw).map(|flaw| format!("{}, {flaw}", self.variant))
    }

    /// Its median run by the time of the last flow, unless one is invalid.
    pub fn typical(&self) -> &Run {
        let mut runs = Vec::from_iter(&self.runs);
        let time = |run: &Run| run.figures.fct_us_max.unwrap_or(f64::MAX);
        runs.sort_by(|a, b| time(a).total_cmp(&time(b)));
        let invalid = runs.iter().find(|run| run.real.as_ref().is_some_and(|real| !real.valid));
        invalid.unwrap_or(&runs[runs.len() / 2])
    }
}

/// A variant in one line: its [typical](VariantResult::typical) run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Row<'a> {
    pub variant: &'a str,
    #[serde(flatten)]
    pub figures: &'a Figures,
    #[serde(flatten)]
    pub real: Option<&'a Real>,
    /// The time of the last flow for every seed, in their order.
    pub fct_us_max_by_seed: Vec<Option<f64>>,
    /// With its baseline, over all seeds.
    pub comparison: Option<Comparison>,
}

impl Row<'_> {
    /// The headings and cells of a table for people. A column with nothing in it is left out.
    pub fn columns(rows: &[Self]) -> Vec<(&'static str, Vec<String>)> {
        type Column = (&'static str, usize, fn(&Figures) -> Option<f64>);
        const COLUMNS: [Column; 13] = [
            ("ideal us", 1, |row| Some(row.ideal_us)),
            ("last us", 1, |row| row.fct_us_max),
            ("p99 us", 1, |row| row.fct_us_p99),
            ("victims p99", 1, |row| row.victim_fct_us_p99),
            ("Gbit/s", 2, |row| Some(row.gbit_per_s)),
            ("busy", 2, |row| Some(row.utilisation)),
            ("Jain", 2, |row| row.jain),
            ("queue KiB", 0, |row| Some(row.queue_bytes_mean? / 1024.0)),
            ("packets", 0, |row| Some(row.data_packets as f64)),
            ("resent", 0, |row| Some(row.retransmits as f64)),
            ("marks", 0, |row| Some(row.marks as f64)),
            ("trims", 0, |row| Some(row.trims as f64)),
            ("drops", 0, |row| Some(row.drops? as f64)),
        ];
        let filled = COLUMNS
            .into_iter()
            .filter(|(.., figure)| rows.iter().any(|row| figure(row.figures).is_some()));
        let column = |(heading, digits, figure): Column| {
            let cell = |row: &Self| {
                figure(row.figures).map_or("-".to_owned(), |figure| format!("{figure:.digits$}"))
            };
            (heading, rows.iter().map(cell).collect())
        };
        filled.map(column).collect()
    }
}
