//! Every key of a scenario, and the values that it takes.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyrdma_protocol::plugin::unknown;
use anyrdma_protocol::roce::limits;
use anyrdma_protocol::text;
use anyrdma_protocol::wire::roce::Mtu;

use super::{Plugins, Protocol, Setup, read_text};
use crate::fabric::{Depth, Shape};
use crate::workload::{Kind, Sizes};

const MAX_HOSTS: u32 = 16_384;
const BYTE_UNITS: [(&str, f64); 9] = [
    ("KiB", 1024.0),
    ("MiB", 1_048_576.0),
    ("GiB", 1_073_741_824.0),
    ("kB", 1e3),
    ("KB", 1e3),
    ("MB", 1e6),
    ("GB", 1e9),
    ("B", 1.0),
    ("", 1.0),
];

/// What was written for a key, and what is needed to make sense of it.
pub(super) struct Value<'a> {
    pub(super) key: &'a str,
    pub(super) text: &'a str,
    /// The scenario's.
    pub(super) directory: &'a Path,
    pub(super) plugins: &'a Plugins,
}

type Apply = fn(&mut Setup, &Value<'_>) -> Result<(), String>;

macro_rules! keys {
    (|$value:ident| $($key:literal => $($field:ident).+ = $parse:expr,)*) => {
        const KEYS: &[(&str, Apply)] = &[$(($key, |setup, $value| {
            setup.$($field).+ = $parse;
            Ok(())
        }),)*];
    };
}

keys! { |v|
    "seed" => seed = v.whole(0..=u32::MAX)?,
    "seeds" => seeds = v.whole(1..=1000)?,
    "limit" => limit = v.duration()?,
    "fabric.topology" => fabric.topology = v.choice(&[("fat-tree", Shape::FatTree), ("leaf-spine", Shape::LeafSpine)])?,
    "fabric.hosts" => fabric.hosts = v.whole(2..=MAX_HOSTS)?,
    "fabric.hosts_per_leaf" => fabric.hosts_per_leaf = v.whole(1..=256)?,
    "fabric.spines" => fabric.spines = Some(v.whole(1..=64)?),
    "fabric.oversubscription" => fabric.oversubscription = v.whole(1..=64)?,
    "fabric.rate" => fabric.rate = v.rate()?,
    "fabric.delay" => fabric.delay = v.short_duration()?,
    "fabric.buffer" => fabric.buffer = v.depth()?,
    "fabric.ecn" => fabric.ecn = v.flag()?,
    "fabric.ecn_min" => fabric.ecn_min = v.depth()?,
    "fabric.ecn_max" => fabric.ecn_max = v.depth()?,
    "fabric.ecn_probability" => fabric.ecn_probability = v.share(1.0)?,
    "fabric.trimming" => fabric.trimming = v.flag()?,
    "fabric.pfc" => fabric.pfc = v.flag()?,
    "fabric.priority" => fabric.priority = Some(v.flag()?),
    "fabric.flow_rate" => fabric.flow_rate = Some(v.rate()?),
    "fabric.loss" => fabric.loss = v.share(0.5)?,
    "fabric.slow_links" => fabric.slow_links = v.whole(0..=256)?,
    "fabric.slow_rate" => fabric.slow_rate = Some(v.rate()?),
    "fabric.failed_links" => fabric.failed_links = v.whole(0..=256)?,
    "fabric.fail_at" => fabric.fail_at = v.duration()?,
    "fabric.repair_at" => fabric.repair_at = Some(v.duration()?),
    "workload.kind" => workload.kind = v.choice(&[
        ("incast", Kind::Incast),
        ("permutation", Kind::Permutation),
        ("incast-and-permutation", Kind::IncastAndPermutation),
        ("all-to-all", Kind::AllToAll),
        ("all-reduce", Kind::AllReduce),
        ("poisson", Kind::Poisson),
    ])?,
    "workload.operation" => workload.is_read = v.choice(&[("write", false), ("read", true)])?,
    "workload.senders" => workload.senders = Some(v.whole(1..=MAX_HOSTS - 1)?),
    "workload.flow_bytes" => workload.flow_bytes = v.bytes()?,
    "workload.victim_bytes" => workload.victim_bytes = Some(v.bytes()?),
    "workload.sizes" => workload.sizes = Some(v.sizes()?),
    "workload.load" => workload.load = v.share(1.0)?,
    "workload.duration" => workload.duration = v.duration()?,
    "endpoint.protocol" => endpoint.protocol = v.choice(&[("roce", Protocol::Roce), ("ub", Protocol::Ub)])?,
    "endpoint.cc" => endpoint.cc = v.list(|name| v.plugins.algorithms.build(name))?,
    "endpoint.paths" => endpoint.paths = v.plugins.path_policies.build(v.text).map_err(|error| error.0)?,
    "endpoint.extension" => endpoint.extension = v.flag()?,
    "endpoint.mtu" => endpoint.mtu = v.or_else(v.text.parse().ok().and_then(Mtu::new), "256, 512, 1024, 2048 or 4096")?,
    "endpoint.chunk" => endpoint.chunk = v.whole(1..=1024)? as u16,
    "endpoint.rtt" => endpoint.rtt = Some(v.short_duration()?),
    "endpoint.timeout" => endpoint.timeout = Some(v.short_duration()?),
}

/// The full name of a key. An endpoint's need no section.
pub(super) fn resolve(key: &str) -> Result<(&'static str, Apply), String> {
    let find = |name: &str| KEYS.iter().copied().find(|known| known.0 == name);
    find(key).or(find(&format!("endpoint.{key}"))).ok_or_else(|| {
        let (section, name) = key.split_once('.').unwrap_or(("", key));
        let split =
            |known: &(&'static str, Apply)| known.0.split_once('.').unwrap_or(("", known.0));
        let is_near = |(within, _): &(&str, &str)| {
            *within == section || (section.is_empty() && *within == "endpoint")
        };
        match KEYS.iter().find(|known| split(known).1 == name) {
            _ if !["", "fabric", "workload", "endpoint"].contains(&section) => {
                unknown("section", section, ["fabric", "workload", "endpoint", "variant"])
            }
            Some((elsewhere, _)) => format!("unknown key {key:?} (did you mean `{elsewhere}`?)"),
            None => unknown(
                format!("{section} key").trim(),
                name,
                KEYS.iter().map(split).filter(is_near).map(|known| known.1),
            ),
        }
    })
}

impl Value<'_> {
    fn or_else<T>(&self, parsed: Option<T>, expected: &str) -> Result<T, String> {
        parsed.ok_or_else(|| format!("{} must be {expected}, not {:?}", self.key, self.text))
    }

    fn whole(&self, allowed: RangeInclusive<u32>) -> Result<u32, String> {
        let (low, high, number) =
            (*allowed.start(), *allowed.end(), self.text.replace('_', "").parse::<f64>().ok());
        let whole =
            number.filter(|&number| f64::from(number as u32) == number).map(|number| number as u32);
        self.or_else(
            whole.filter(|whole| allowed.contains(whole)),
            &format!("a whole number from {low} to {high}"),
        )
        .map_err(|problem| {
            let nearest = number
                .filter(|number| !number.is_nan())
                .map(|number| (number.round() as u32).clamp(low, high));
            nearest
                .map_or(problem.clone(), |nearest| format!("{problem}; the nearest is {nearest}"))
        })
    }

    fn share(&self, most: f64) -> Result<f64, String> {
        let share = text::scaled(self.text, &[("%", 0.01), ("", 1.0)])
            .filter(|share| (0.0..=most).contains(share));
        self.or_else(share, &format!("a share from 0 to {most}, such as 0.01 or \"1%\""))
    }

    fn flag(&self) -> Result<bool, String> {
        self.or_else(text::flag(self.text), "true or false")
    }

    fn rate(&self) -> Result<u64, String> {
        self.or_else(text::rate(self.text), text::RATE)
    }

    fn duration(&self) -> Result<Duration, String> {
        self.or_else(text::duration(self.text), text::DURATION)
    }

    fn short_duration(&self) -> Result<Duration, String> {
        let time =
            text::duration(self.text).filter(|time| (1..=100_000_000).contains(&time.as_nanos()));
        self.or_else(time, "a time from 1ns to 100ms, with its unit")
    }

    fn size(&self) -> Option<f64> {
        // In `2.000`, the point may be meant to separate thousands.
        let is_doubtful = self.text.contains('.') && !self.text.contains(char::is_alphabetic);
        text::scaled(&self.text.replace('_', ""), &BYTE_UNITS)
            .map(f64::round)
            .filter(|_| !is_doubtful)
    }

    fn bytes(&self) -> Result<u32, String> {
        let bytes = self.size().filter(|bytes| (1.0..=limits::MESSAGE.into()).contains(bytes));
        self.or_else(
            bytes.map(|bytes| bytes as u32),
            "a whole number of bytes up to 2GiB, such as 2000000, \"2MB\" or \"64KiB\"",
        )
    }

    fn depth(&self) -> Result<Depth, String> {
        let bdps = text::scaled(&self.text.to_lowercase(), &[("bdp", 1.0)])
            .filter(|count| (0.0..=1000.0).contains(count));
        let bytes = self.size().filter(|bytes| (0.0..=1e9).contains(bytes));
        self.or_else(
            bdps.map(Depth::Bdps).or(bytes.map(|bytes| Depth::Bytes(bytes as u64))),
            "up to \"1000 bdp\" or \"1GB\"",
        )
    }

    fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, String> {
        let word = self.text.trim().to_lowercase().replace(['_', ' '], "-");
        let chosen = choices.iter().find(|choice| choice.0 == word).map(|choice| choice.1);
        chosen.ok_or_else(|| unknown(self.key, self.text, choices.iter().map(|choice| choice.0)))
    }

    fn list<T, E: ToString>(&self, item: impl Fn(&str) -> Result<T, E>) -> Result<Vec<T>, String> {
        self.or_else((self.text.split(';').count() <= 16).then_some(()), "at most 16 algorithms")?;
        let hint = if self.text.contains(',') {
            "; on the command line, write a list as 'a;b'"
        } else {
            ""
        };
        self.text
            .split(';')
            .map(|name| item(name).map_err(|error| error.to_string() + hint))
            .collect()
    }

    fn sizes(&self) -> Result<Arc<Sizes>, String> {
        let file = self.directory.join(self.text);
        let sizes = read_text(&file).and_then(|text| Sizes::parse(&text));
        sizes.map(Arc::new).map_err(|problem| format!("{}: {problem}", file.display()))
    }
}
