//! All runs of a scenario, as `results.json` has them.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Row, Run, VariantResult};
use crate::{Comparison, Metric, Mistake, Scenario};

const FORMAT: u32 = 1;
/// The flows that are kept one by one, over all variants. The first seed's are kept in any case.
const KEPT_FLOWS: usize = 1 << 20;
const MAX_FILE_BYTES: u64 = 4 << 30;

/// What carried the packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// The model, in virtual time.
    Simulated,
    /// The model, between real endpoints.
    Live,
    /// A real fabric.
    Hosts,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The program that made them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Build {
    pub version: String,
    /// As `git describe` gives it, where known.
    pub commit: Option<String>,
    pub optimised: bool,
}

/// All runs of a scenario, with all that it takes to repeat them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Results {
    /// The version of this layout.
    pub format: u32,
    /// Its file's name.
    pub scenario: String,
    pub mode: Mode,
    pub build: Build,
    /// The addresses of real hosts, by rank.
    pub hosts: Vec<String>,
    /// The settings of real endpoints that a scenario has no key for, where they are not the defaults.
    pub endpoint: BTreeMap<String, String>,
    /// What the verdict goes by.
    pub metric: Metric,
    /// There is at least one.
    pub variants: Vec<VariantResult>,
}

impl Results {
    pub(crate) fn new(scenario: &Scenario, mode: Mode) -> Self {
        let variants = scenario.variants.iter().map(|setup| VariantResult {
            variant: setup.name.clone(),
            baseline: setup.baseline.clone(),
            settings: setup.settings.clone(),
            runs: Vec::new(),
        });
        let version = env!("CARGO_PKG_VERSION").to_owned();
        Self {
            format: FORMAT,
            scenario: scenario.name.clone(),
            mode,
            build: Build { version, commit: None, optimised: !cfg!(debug_assertions) },
            hosts: Vec::new(),
            endpoint: BTreeMap::new(),
            metric: scenario.variants[0].metric,
            variants: variants.collect(),
        }
    }

    /// Runs may come in any order.
    pub(crate) fn add(&mut self, scenario: &Scenario, variant: usize, mut run: Run) {
        let seed = run.figures.seed;
        let earlier = (seed - u64::from(scenario.variants[variant].seed)) as usize;
        if earlier > 0 {
            run.trace = None;
            if (earlier + 1) * run.per_flow.len() * self.variants.len() > KEPT_FLOWS {
                run.per_flow = Vec::new();
            }
        }
        let runs = &mut self.variants[variant].runs;
        runs.insert(runs.partition_point(|run| run.figures.seed < seed), run);
    }

    /// Reads a `results.json`, or the one in a directory.
    pub fn load(path: &Path) -> Result<Self, Mistake> {
        let file = if path.is_dir() { path.join("results.json") } else { path.to_owned() };
        Self::read(&file).map_err(|problem| Mistake::at(file.display(), problem))
    }

    fn read(file: &Path) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let (mut bytes, advice) =
            (Vec::new(), "give the results.json that `lab run --out DIR` writes");
        let size = file.metadata().map_err(|error| format!("{error}; {advice}"))?;
        if !size.is_file() || size.len() > MAX_FILE_BYTES {
            return Err(format!("not a file of up to 4 GiB; {advice}"));
        }
        File::open(file)
            .and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
            .map_err(|error| error.to_string())?;
        let json = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
        let unreadable = |error| format!("{error}; {advice}");
        let Version { format } = serde_json::from_slice(json).map_err(unreadable)?;
        if format != FORMAT {
            return Err(format!(
                "it has format {format}, and this version reads {FORMAT}; use a newer anyrdma"
            ));
        }
        let results: Self = serde_json::from_slice(json).map_err(unreadable)?;
        let is_sound = |variant: &VariantResult| (1..=1000).contains(&variant.runs.len());
        if !(1..=256).contains(&results.variants.len()) || !results.variants.iter().all(is_sound) {
            return Err(format!(
                "it must have 1 to 256 variants, each with 1 to 1,000 runs; {advice}"
            ));
        }
        Ok(results)
    }

    pub(crate) fn variant(&self, name: &str) -> Option<&VariantResult> {
        self.variants.iter().find(|variant| variant.variant == name)
    }

    /// Each variant that has a baseline, against that.
    pub fn comparisons(&self) -> Vec<Comparison> {
        let pairs = self
            .variants
            .iter()
            .filter_map(|variant| Some((self.variant(variant.baseline.as_ref()?)?, variant)));
        Comparison::of_all(&Vec::from_iter(pairs), self.metric)
    }

    /// Each variant in one line.
    pub fn rows(&self) -> Vec<Row<'_>> {
        let comparisons = self.comparisons();
        let rows = self.variants.iter().map(|variant| Row {
            variant: &variant.variant,
            figures: &variant.typical().figures,
            real: variant.typical().real.as_ref(),
            fct_us_max_by_seed: variant.runs.iter().map(|run| run.figures.fct_us_max).collect(),
            comparison: comparisons.iter().find(|found| found.variant == variant.variant).cloned(),
        });
        rows.collect()
    }

    /// A line for each variant that has a failed or invalid run.
    pub fn flaws(&self) -> Vec<String> {
        self.variants.iter().filter_map(VariantResult::flaw).collect()
    }
}
