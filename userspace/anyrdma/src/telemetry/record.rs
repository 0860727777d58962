//! A status as metrics.

use metrics::{Label, counter, describe_counter, describe_gauge, gauge};

use super::{Connection, Status};
use crate::{LinkCounters, ub};

/// Each counter's name, and what it counts.
fn meanings() -> impl Iterator<Item = &'static (&'static str, &'static str)> {
    [anyrdma_protocol::roce::Counters::MEANINGS, LinkCounters::MEANINGS, ub::Counters::MEANINGS]
        .into_iter()
        .flatten()
}

impl Status {
    /// Gives all of it to the `metrics` crate's recorder, under the names that Prometheus gets.
    pub fn record(&self) {
        let labels = vec![
            Label::new("pid", self.pid.to_string()),
            Label::new("program", self.program.clone()),
            Label::new("slot", self.slot.to_string()),
            Label::new("interface", self.interface.clone()),
        ];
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
                total(name.to_owned(), meaning, &labels, Some(count));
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

fn with(labels: &[Label], more: impl IntoIterator<Item = (&'static str, String)>) -> Vec<Label> {
    let more = more.into_iter().map(|(key, value)| Label::new(key, value));
    labels.iter().cloned().chain(more).collect()
}

fn total(name: String, meaning: &'static str, labels: &[Label], count: Option<u64>) {
    if let Some(count) = count {
        describe_counter!(name.clone(), meaning);
        counter!(name, labels.to_vec()).absolute(count);
    }
}

fn level(name: &'static str, meaning: &'static str, labels: &[Label], value: Option<f64>) {
    if let Some(value) = value {
        describe_gauge!(name, meaning);
        gauge!(name, labels.to_vec()).set(value);
    }
}
