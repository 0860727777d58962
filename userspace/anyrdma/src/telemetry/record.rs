//! A status as metrics.

use std::sync::Arc;

use metrics::{Key, KeyName, Label, Level, Metadata, with_recorder};

use super::{Connection, Status};
use crate::{LinkCounters, ub};

/// The many series of a path share one copy.
type Labels = Arc<[Label]>;

const METADATA: Metadata<'_> = Metadata::new(module_path!(), Level::INFO, Some(module_path!()));

/// Each counter's name, and what it counts.
fn meanings() -> impl Iterator<Item = &'static (&'static str, &'static str)> {
    [anyrdma_protocol::roce::Counters::MEANINGS, LinkCounters::MEANINGS, ub::Counters::MEANINGS]
        .into_iter()
        .flatten()
}

impl Status {
    /// Gives all of it to the `metrics` crate's recorder, under the names that Prometheus gets.
    pub fn record(&self) {
        let labels = Labels::from([
            Label::new("pid", self.pid.to_string()),
            Label::new("program", self.program.clone()),
            Label::new("slot", self.slot.to_string()),
            Label::new("interface", self.interface.clone()),
        ]);
        for &(name, meaning) in meanings() {
            let of_endpoint = format!("anyrdma_{name}_total");
            total(of_endpoint, meaning, &labels, self.counters.get(name).copied());
        }
        let link = with(&labels, [("link", self.link.clone())]);
        level(
            "anyrdma_connections",
            "Queue pairs and channels.",
            &link,
            Some(self.connection_count as f64),
        );
        self.connections.iter().for_each(|connection| connection.record(&labels));
    }
}

impl Connection {
    fn record(&self, endpoint: &[Label]) {
        let peer = self.peer.map(|peer| peer.to_string()).unwrap_or_default();
        let own = [
            ("protocol", self.protocol.clone()),
            ("number", self.number.to_string()),
            ("peer", peer),
        ];
        let (labels, seconds) = (with(endpoint, own), |micros: f64| micros / 1e6);
        for &(name, meaning) in meanings().filter(|(name, _)| self.counters.contains_key(*name)) {
            total(
                format!("anyrdma_connection_{name}_total"),
                meaning,
                &labels,
                Some(self.counters[name]),
            );
        }
        let window = self.window.map(f64::from);
        level("anyrdma_connection_window_packets", "The congestion window.", &labels, window);
        level(
            "anyrdma_connection_rtt_seconds",
            "The smoothed round trip.",
            &labels,
            self.rtt_us.map(seconds),
        );
        for path in &self.paths {
            let labels = with(&labels, [("source_port", path.source_port.to_string())]);
            for (name, meaning, count) in [
                ("anyrdma_path_packets_total", "Data packets, resent ones included.", path.packets),
                ("anyrdma_path_bytes_total", "The payload of data packets.", path.bytes),
                ("anyrdma_path_lost_total", "Packets given up as lost, and so resent.", path.lost),
                ("anyrdma_path_marked_total", "Packets reported as ECN-marked.", path.marked),
            ] {
                total(name, meaning, &labels, Some(count));
            }
            level(
                "anyrdma_path_rtt_seconds",
                "The latest round trip.",
                &labels,
                path.rtt_us.map(seconds),
            );
        }
    }
}

fn with(labels: &[Label], more: impl IntoIterator<Item = (&'static str, String)>) -> Labels {
    let more = more.into_iter().map(|(key, value)| Label::new(key, value));
    labels.iter().cloned().chain(more).collect()
}

fn total(name: impl Into<KeyName>, meaning: &'static str, labels: &Labels, count: Option<u64>) {
    let Some(count) = count else { return };
    let key = Key::from_shared_labels(name, labels.clone());
    with_recorder(|recorder| {
        recorder.describe_counter(key.name_shared(), None, meaning.into());
        recorder.register_counter(&key, &METADATA).absolute(count);
    });
}

fn level(name: &'static str, meaning: &'static str, labels: &Labels, value: Option<f64>) {
    let Some(value) = value else { return };
    let key = Key::from_shared_labels(name, labels.clone());
    with_recorder(|recorder| {
        recorder.describe_gauge(name.into(), None, meaning.into());
        recorder.register_gauge(&key, &METADATA).set(value);
    });
}
