//! Scenarios: a fabric, a workload, and the variants to compare on them.

pub(crate) mod entries;
mod keys;
mod setup;
pub(crate) mod units;
mod variants;

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyrdma_protocol::{congestion, multipath, text};

use crate::Results;
pub(crate) use setup::{Protocol, Setup};
pub use variants::Choices;
pub(crate) use variants::Drafts;

/// What is wrong with a scenario or a file beside it, where, and what to write instead.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Mistake(pub(crate) String);

impl Mistake {
    pub(crate) fn at(origin: impl Display, problem: impl Display) -> Self {
        Self(format!("{origin}: {problem}"))
    }
}

/// What `cc` and `paths` can name.
#[derive(Clone, Debug, Default)]
pub struct Plugins {
    /// The congestion algorithms.
    pub algorithms: congestion::Registry,
    /// The path policies.
    pub path_policies: multipath::Registry,
}

/// A scenario file that has been read and checked.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// Its file's, without the directory.
    pub(crate) name: String,
    /// There is at least one.
    pub(crate) variants: Vec<Setup>,
}

impl Scenario {
    /// Reads a TOML file, or the `results.json` of a run that is to be repeated.
    pub fn load(file: &Path, choices: &Choices, plugins: &Plugins) -> Result<Self, Mistake> {
        let (origin, directory) =
            (file.display().to_string(), file.parent().unwrap_or(Path::new("")));
        let mut drafts = Drafts::new(directory, choices, plugins);
        let name = if file.is_dir() || file.extension().is_some_and(|extension| extension == "json")
        {
            let results = Results::load(file)?;
            drafts.recall(&origin, &results)?;
            results.scenario
        } else {
            drafts.read(
                &origin,
                &read_text(file).map_err(|problem| Mistake::at(&origin, problem))?,
            )?;
            file.file_name().unwrap_or_default().to_string_lossy().into_owned()
        };
        Ok(Self { name, variants: drafts.finish()? })
    }

    /// How many runs its variants and their seeds make.
    pub fn runs(&self) -> usize {
        self.variants.iter().map(|setup| setup.seeds as usize).sum()
    }

    /// Each run's variant and seed. The variants take turns, and go first in turn, so that a
    /// machine's drift favours none.
    pub(crate) fn schedule(&self) -> Vec<(usize, u64)> {
        let count = self.variants.len();
        let rounds = self.variants.iter().map(|setup| setup.seeds as usize).max().unwrap_or(0);
        let turns = (0..rounds)
            .flat_map(|round| (round..round + count).map(move |nth| (nth % count, round)));
        turns
            .filter_map(|(nth, round)| Some((nth, self.variants[nth].seeds().nth(round)?)))
            .collect()
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(text::MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    Ok(text::decode(&bytes)?)
}
