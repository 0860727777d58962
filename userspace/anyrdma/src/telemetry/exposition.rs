//! A recorder that writes Prometheus's text format.
//!
//! `metrics-exporter-prometheus` copies every label several times for each series. With a series
//! for each of 256 paths, that takes milliseconds from a core that may be carrying traffic.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use metrics::atomics::AtomicU64;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};

use super::Status;

/// A new recorder each time forgets closed connections, and leaves the program's own alone.
pub(super) fn render(endpoints: &[Status]) -> String {
    let page = Page::default();
    metrics::with_local_recorder(&page, || endpoints.iter().for_each(Status::record));
    page.to_string()
}

#[derive(Default)]
struct Page(RefCell<BTreeMap<KeyName, Family>>);

/// The series of one name, which the format wants together.
#[derive(Default)]
struct Family {
    help: SharedString,
    is_gauge: bool,
    /// By their labels, as written.
    series: BTreeMap<String, Arc<AtomicU64>>,
}

impl Page {
    fn family(&self, name: KeyName) -> RefMut<'_, Family> {
        RefMut::map(self.0.borrow_mut(), |families| families.entry(name).or_default())
    }

    fn series(&self, key: &Key, is_gauge: bool) -> Arc<AtomicU64> {
        let mut family = self.family(key.name_shared());
        family.is_gauge = is_gauge;
        family.series.entry(labels_of(key)).or_default().clone()
    }
}

/// Names and help are our own constants, so only values need escapes.
fn labels_of(key: &Key) -> String {
    let mut text = String::with_capacity(160);
    for label in key.labels() {
        text.extend([if text.is_empty() { "" } else { "," }, label.key(), "=\""]);
        for character in label.value().chars() {
            match character {
                '\\' | '"' => text.extend(['\\', character]),
                '\n' => text.push_str("\\n"),
                _ => text.push(character),
            }
        }
        text.push('"');
    }
    text
}

impl Recorder for Page {
    fn describe_counter(&self, name: KeyName, _: Option<Unit>, help: SharedString) {
        self.family(name).help = help;
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, help: SharedString) {
        self.describe_counter(name, unit, help);
    }

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.series(key, false))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.series(key, true))
    }

    // A status has no histograms.
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

impl fmt::Display for Page {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, Family { help, is_gauge, series }) in self.0.borrow().iter() {
            let (name, kind) = (name.as_str(), if *is_gauge { "gauge" } else { "counter" });
            writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
            for (labels, value) in series {
                let bits = value.load(Ordering::Relaxed);
                let value: &dyn fmt::Display =
                    if *is_gauge { &f64::from_bits(bits) } else { &bits };
                writeln!(out, "{name}{{{labels}}} {value}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use metrics_exporter_prometheus::PrometheusBuilder;

    use super::*;
    use crate::Counters;
    use crate::telemetry::{Connection, Path};

    fn status(slot: u8, program: &str) -> Status {
        let counters = Counters::default();
        let counters = BTreeMap::from_iter(counters.iter().map(|it| it.0.to_owned()).zip(0..));
        let path = |source_port| Path {
            source_port,
            packets: source_port.into(),
            bytes: u64::MAX,
            rtt_us: (source_port % 2 == 0).then_some(7.25),
            ..Path::default()
        };
        let connection = Connection {
            protocol: "roce".to_owned(),
            peer: "fd00::2".parse().ok(),
            window: Some(64),
            counters: counters.clone(),
            paths: (49152..49156).map(path).collect(),
            ..Connection::default()
        };
        let (program, connections) = (program.to_owned(), vec![connection]);
        Status { slot, program, counters, connections, ..Status::default() }
    }

    #[test]
    fn it_has_the_lines_that_the_exporter_crate_writes() {
        let endpoints = [status(0, "one"), status(1, "twö"), status(1, "twö")];
        let exporter = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&exporter, || endpoints.iter().for_each(Status::record));
        let [ours, theirs] = [render(&endpoints), exporter.handle().render()].map(|page| {
            let mut lines = Vec::from_iter(page.lines().map(str::to_owned));
            lines.retain(|line| !line.is_empty());
            lines.sort();
            lines
        });
        assert!(ours.len() > 100);
        assert_eq!(ours, theirs);
    }

    #[test]
    fn a_programs_name_stays_inside_its_quotes() {
        let page = render(&[status(0, "a\\\"}\n\\")]);
        assert!(page.contains(r#"program="a\\\"}\n\\",slot="0""#), "{page}");
    }
}
