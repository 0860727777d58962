//! Results as files: JSON with everything, CSV with a row for each run, and a page for people.

mod charts;
pub(crate) mod page;
mod plot;
mod probe;
pub(crate) mod table;

use std::fs;
use std::path::Path;

use serde::Serialize;

use crate::probe::Probe;
use crate::{Comparison, Failure, Results};

impl Results {
    /// Writes `results.json`, `results.csv` and `report.html`. Each earlier one stays whole until
    /// the new one is.
    pub fn save(&self, directory: &Path) -> Result<(), Failure> {
        #[derive(Serialize)]
        struct Judged<'a> {
            #[serde(flatten)]
            results: &'a Results,
            comparisons: Vec<Comparison>,
        }
        let judged = Judged { results: self, comparisons: self.comparisons() };
        save(directory, "results.json", &serde_json::to_vec(&judged).map_err(Failure::new)?)?;
        save(directory, "results.csv", &table::csv(self).map_err(Failure::new)?)?;
        save(directory, "report.html", page::render(self).into_string().as_bytes())
    }
}

impl Probe {
    /// Writes `probe.json` and `probe.html`. Each earlier one stays whole until the new one is.
    pub fn save(&self, directory: &Path) -> Result<(), Failure> {
        save(directory, "probe.json", &serde_json::to_vec(self).map_err(Failure::new)?)?;
        save(directory, "probe.html", probe::render(self).into_string().as_bytes())
    }
}

fn save(directory: &Path, name: &str, bytes: &[u8]) -> Result<(), Failure> {
    let (file, partial) = (directory.join(name), directory.join(format!("{name}.partial")));
    let saved = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, &file));
    saved
        .inspect_err(|_| drop(fs::remove_file(&partial)))
        .map_err(Failure::to(&format!("write {}", file.display())))
}
