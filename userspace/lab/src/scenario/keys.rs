//! Every key of a scenario, and the values that it takes.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyrdma_protocol::plugin::unknown;
use anyrdma_protocol::roce::limits;
use anyrdma_protocol::text;
use anyrdma_protocol::wire::roce::Mtu;
use anyrdma_protocol::{congestion, multipath};

use super::{Plugins, Protocol, Setup, read_text, units};
use crate::compare::Metric;
use crate::fabric::{Depth, Shape};
use crate::workload::{Kind, Sizes};

const MAX_HOSTS: u32 = 16_384;

/// What was written for a key, and what is needed to make sense of it.
pub(super) struct Value<'a> {
    pub(super) key: &'a str,
    pub(super) text: &'a str,
    /// The scenario's.
    pub(super) directory: &'a Path,
    pub(super) plugins: &'a Plugins,
}

pub(super) struct Key {
    pub(super) name: &'static str,
    pub(super) default: &'static str,
    pub(super) apply: fn(&mut Setup, &Value<'_>) -> Result<(), String>,
}

macro_rules! keys {
    (|$value:ident| $($name:literal, $default:expr => $($field:ident).+ = $parse:expr,)*) => {
        pub(super) const KEYS: &[Key] = &[$(Key { name: $name, default: $default, apply: |setup, $value| {
            setup.$($field).+ = $parse;
            Ok(())
        }},)*];
    };
}

keys! { |v|
    "seed", "1" => seed = v.whole(0..=u32::MAX)?,
    "seeds", "1" => seeds = v.whole(1..=1000)?,
    "limit", "10s" => limit = v.duration()?,
    "metric", "fct_us_max" => metric = v.text.parse::<Metric>()?,
    "fabric.topology", "fat-tree" => fabric.topology = v.choice(&[("fat-tree", Shape::FatTree), ("leaf-spine", Shape::LeafSpine)])?,
    "fabric.hosts", "16" => fabric.hosts = v.whole(2..=MAX_HOSTS)?,
    "fabric.hosts_per_leaf", "8" => fabric.hosts_per_leaf = v.whole(1..=256)?,
    "fabric.spines", "auto" => fabric.spines = v.optional(|v| v.whole(1..=64))?,
    "fabric.oversubscription", "1" => fabric.oversubscription = v.whole(1..=64)?,
    "fabric.rate", "100G" => fabric.rate = v.rate()?,
    "fabric.delay", "1us" => fabric.delay = v.time_up_to(100)?,
    "fabric.buffer", "5 bdp" => fabric.buffer = v.depth()?,
    "fabric.ecn", "true" => fabric.ecn = v.flag()?,
    "fabric.ecn_min", "0.2 bdp" => fabric.ecn_min = v.depth()?,
    "fabric.ecn_max", "0.8 bdp" => fabric.ecn_max = v.depth()?,
    "fabric.ecn_probability", "1" => fabric.ecn_probability = v.share(1.0)?,
    "fabric.trimming", "false" => fabric.trimming = v.flag()?,
    "fabric.pfc", "false" => fabric.pfc = v.flag()?,
    "fabric.priority", "auto" => fabric.priority = v.optional(Value::flag)?,
    "fabric.flow_rate", "none" => fabric.flow_rate = v.optional(Value::rate)?,
    "fabric.loss", "0" => fabric.loss = v.share(0.5)?,
    "fabric.corruption", "0" => fabric.corruption = v.share(0.5)?,
    "fabric.reordering", "0" => fabric.reordering = v.share(1.0)?,
    "fabric.reorder_delay", "10us" => fabric.reorder_delay = v.time_up_to(100)?,
    "fabric.slow_links", "0" => fabric.slow_links = v.whole(0..=256)?,
    "fabric.slow_rate", "auto" => fabric.slow_rate = v.optional(Value::rate)?,
    "fabric.slow_host", "none" => fabric.slow_host = v.optional(|v| v.whole(0..=MAX_HOSTS - 1))?,
    "fabric.lossy_links", "0" => fabric.lossy_links = v.whole(0..=256)?,
    "fabric.link_loss", "5%" => fabric.link_loss = v.share(1.0)?,
    "fabric.narrow_links", "0" => fabric.narrow_links = v.whole(0..=256)?,
    "fabric.link_mtu", "1500" => fabric.link_mtu = v.whole(576..=9216)?,
    "fabric.stalled_host", "none" => fabric.stalled_host = v.optional(|v| v.whole(0..=MAX_HOSTS - 1))?,
    "fabric.stall_after", "2MB" => fabric.stall_after = v.bytes()?,
    "fabric.stall_for", "500ms" => fabric.stall_for = v.duration()?,
    "fabric.failed_links", "0" => fabric.failed_links = v.whole(0..=256)?,
    "fabric.fail_at", "0s" => fabric.fail_at = v.duration()?,
    "fabric.repair_at", "none" => fabric.repair_at = v.optional(Value::duration)?,
    "fabric.flap_every", "none" => fabric.flap_every = v.optional(Value::duration)?,
    "workload.kind", "incast" => workload.kind = v.choice(&[
        ("incast", Kind::Incast),
        ("permutation", Kind::Permutation),
        ("incast-and-permutation", Kind::IncastAndPermutation),
        ("all-to-all", Kind::AllToAll),
        ("all-reduce", Kind::AllReduce),
        ("poisson", Kind::Poisson),
    ])?,
    "workload.operation", "write" => workload.is_read = v.choice(&[("write", false), ("read", true)])?,
    "workload.senders", "auto" => workload.senders = v.optional(|v| v.whole(1..=MAX_HOSTS - 1))?,
    "workload.flow_bytes", "2000000" => workload.flow_bytes = v.bytes()?,
    "workload.victim_bytes", "auto" => workload.victim_bytes = v.optional(Value::bytes)?,
    "workload.sizes", "none" => workload.sizes = v.optional(Value::sizes)?,
    "workload.load", "0.5" => workload.load = v.share(1.0)?,
    "workload.duration", "1ms" => workload.duration = v.duration()?,
    "endpoint.protocol", "roce" => endpoint.protocol = v.choice(&[("roce", Protocol::Roce), ("ub", Protocol::Ub)])?,
    "endpoint.cc", congestion::DEFAULT => endpoint.cc = v.list(|name| v.plugins.algorithms.build(name))?,
    "endpoint.paths", multipath::DEFAULT => endpoint.paths = v.plugins.path_policies.build(v.text).map_err(|error| error.0)?,
    "endpoint.extension", "true" => endpoint.extension = v.flag()?,
    "endpoint.mtu", "4096" => endpoint.mtu = v.or_else(v.size()?.and_then(|bytes| Mtu::new(bytes as u32)), "256, 512, 1024, 2048 or 4096")?,
    "endpoint.chunk", "auto" => endpoint.chunk = v.optional(|v| Ok(v.whole(1..=1024)? as u16))?,
    "endpoint.rtt", "auto" => endpoint.rtt = v.optional(|v| v.time_up_to(1000))?,
    "endpoint.timeout", "auto" => endpoint.timeout = v.optional(|v| v.time_up_to(60_000))?,
}

/// An endpoint's keys need no section.
pub(super) fn resolve(key: &str) -> Result<&'static Key, String> {
    let find = |name: &str| KEYS.iter().find(|known| known.name == name);
    find(key).or(find(&format!("endpoint.{key}"))).ok_or_else(|| {
        let (section, name) = key.split_once('.').unwrap_or(("", key));
        let split = |known: &Key| known.name.split_once('.').unwrap_or(("", known.name));
        let is_near = |(within, _): &(&str, &str)| {
            *within == section || (section.is_empty() && *within == "endpoint")
        };
        match KEYS.iter().find(|known| split(known).1 == name) {
            _ if !["", "fabric", "workload", "endpoint"].contains(&section) => {
                unknown("section", section, ["fabric", "workload", "endpoint", "variant"])
            }
            Some(elsewhere) => format!("unknown key {key:?} (did you mean `{}`?)", elsewhere.name),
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

    fn optional<T>(
        &self,
        parse: impl FnOnce(&Self) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let is_unset = ["auto", "none"].contains(&self.text.trim().to_lowercase().as_str());
        if is_unset { Ok(None) } else { parse(self).map(Some) }
    }

    fn whole(&self, allowed: RangeInclusive<u32>) -> Result<u32, String> {
        let (low, high) = allowed.clone().into_inner();
        let is_bare = !self.text.contains(char::is_alphabetic);
        let grouped = if is_bare { self.size()? } else { None };
        let number = grouped.or(self.text.replace('_', "").parse::<f64>().ok());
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
        let is_in_bytes = ["B", "Bps", "B/s"].iter().any(|unit| self.text.trim().ends_with(unit));
        let doubt = if is_in_bytes { ", which may mean bits or bytes" } else { "" };
        self.or_else(text::rate(self.text), text::RATE).map_err(|problem| problem + doubt)
    }

    fn duration(&self) -> Result<Duration, String> {
        self.or_else(text::duration(self.text), text::DURATION)
    }

    fn time_up_to(&self, most_ms: u64) -> Result<Duration, String> {
        let most = Duration::from_millis(most_ms);
        let time = text::duration(self.text).filter(|time| !time.is_zero() && *time <= most);
        self.or_else(time, &format!("a time from 1ns to {most:?}, with its unit"))
    }

    fn size(&self) -> Result<Option<f64>, String> {
        units::size(self.text).map_err(|doubt| format!("{}: {doubt}", self.key))
    }

    fn bytes(&self) -> Result<u32, String> {
        let bytes = self.size()?.filter(|bytes| (1.0..=limits::MESSAGE.into()).contains(bytes));
        self.or_else(
            bytes.map(|bytes| bytes as u32),
            "a whole number of bytes up to 2GiB, such as 2000000, \"2MB\" or \"64KiB\"",
        )
    }

    fn depth(&self) -> Result<Depth, String> {
        let bdps = text::scaled(&self.text.to_lowercase(), &[("bdp", 1.0)])
            .filter(|count| (0.0..=1000.0).contains(count));
        let bytes = self.size()?.filter(|bytes| (0.0..=1e9).contains(bytes));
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

    /// Several lines are the distribution itself, and one is its file's name.
    fn sizes(&self) -> Result<Arc<Sizes>, String> {
        if self.text.contains('\n') {
            return Sizes::parse(self.text).map(Arc::new);
        }
        let file = self.directory.join(self.text);
        let sizes = read_text(&file).and_then(|text| Sizes::parse(&text));
        sizes.map(Arc::new).map_err(|problem| format!("{}: {problem}", file.display()))
    }
}
