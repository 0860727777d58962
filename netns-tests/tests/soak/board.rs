//! The directory through which the supervisor and the hosts tell each other things, off the fabric.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

/// One process on one host. No two have the same number.
pub(crate) type Life = u64;

/// A process's counts, by name.
pub(crate) type Report = BTreeMap<String, u64>;

pub(crate) struct Board(pub(crate) PathBuf);

impl Board {
    /// A reader sees all of it, or what was there before.
    pub(crate) fn post(&self, name: &str, text: &str) {
        let draft = self.0.join(format!("{name}.draft"));
        fs::write(&draft, text).and_then(|()| fs::rename(&draft, self.0.join(name))).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.0.join(name)).ok()
    }

    /// This comes before the signal, so that whoever meets the death finds it announced.
    pub(crate) fn condemn(&self, life: Life) {
        self.post(&format!("condemned-{life}"), "");
    }

    pub(crate) fn is_condemned(&self, life: Life) -> bool {
        self.read(&format!("condemned-{life}")).is_some()
    }

    pub(crate) fn publish(&self, host: usize, report: &Report) {
        self.post(&format!("report-{host}"), &serde_json::to_string(report).unwrap());
    }

    /// The latest from `host`, whose `life` says from which process.
    pub(crate) fn report(&self, host: usize) -> Option<Report> {
        Some(serde_json::from_str(&self.read(&format!("report-{host}"))?).unwrap())
    }

    /// Asks the clients to finish their work, and to verify all memory once more.
    pub(crate) fn close(&self) {
        self.post("closed", "");
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.read("closed").is_some()
    }
}
