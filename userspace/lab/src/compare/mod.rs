//! Verdicts: whether one variant, or one saved run, is shown to differ from another.

mod metric;
mod statistics;

use std::fmt;

use serde::Serialize;

use crate::{Results, Run, VariantResult};
pub use metric::Metric;
use statistics::Estimate;

/// The chance that a report declares any difference where there is none.
const RISK: f64 = 0.05;

/// What the data show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Verdict {
    #[serde(rename = "better")]
    Better,
    #[serde(rename = "worse")]
    Worse,
    /// The interval includes no change, or there is none. They may still differ.
    #[serde(rename = "no difference shown")]
    NoDifferenceShown,
    /// A run has failed, is invalid or is missing.
    #[serde(rename = "not compared")]
    NotCompared,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A variant against its baseline.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Comparison {
    pub variant: String,
    pub baseline: String,
    pub metric: Metric,
    pub verdict: Verdict,
    /// 0.1 if the variant's figure is 10% higher.
    pub change: Option<f64>,
    /// Where the true change lies. All intervals of a report hold together with 95% confidence.
    pub interval: Option<[f64; 2]>,
    /// Why there is no interval.
    pub obstacle: Option<String>,
}

impl Comparison {
    /// Each pair is a baseline and a variant. They share the risk equally, as by Bonferroni.
    pub(crate) fn of_all(pairs: &[(&VariantResult, &VariantResult)], metric: Metric) -> Vec<Self> {
        pairs
            .iter()
            .map(|(old, new)| Self::of(old, new, metric, RISK / pairs.len() as f64))
            .collect()
    }

    fn of(old: &VariantResult, new: &VariantResult, metric: Metric, risk: f64) -> Self {
        let samples = |variant: &VariantResult| {
            let sample = |Run { figures, .. }: &Run| Some((figures.seed, metric.of(figures)?));
            let samples = variant.runs.iter().map(sample).collect::<Option<Vec<_>>>();
            variant.flaw().map_or(Ok(()), Err)?;
            samples.ok_or_else(|| {
                format!("{} has no {metric}; choose another metric", variant.variant)
            })
        };
        let unknown = Self::impossible(&old.variant, &new.variant, metric);
        let (old, new) = match (samples(old), samples(new)) {
            (Ok(old), Ok(new)) => (old, new),
            (_, Err(flaw)) | (Err(flaw), _) => return Self { obstacle: Some(flaw), ..unknown },
        };
        let Estimate { change, interval } = statistics::estimate(&old, &new, risk);
        let verdict = match interval.map(|ends| ends.map(|end| metric.harm(end))) {
            Some(harm) if harm.iter().all(|&end| end > 0.0) => Verdict::Worse,
            Some(harm) if harm.iter().all(|&end| end < 0.0) => Verdict::Better,
            _ => Verdict::NoDifferenceShown,
        };
        let obstacle = interval.is_none().then(|| "one seed cannot tell; use --seeds 5".to_owned());
        Self { verdict, change: Some(change), interval, obstacle, ..unknown }
    }

    fn impossible(baseline: &str, variant: &str, metric: Metric) -> Self {
        let (baseline, variant, verdict) =
            (baseline.to_owned(), variant.to_owned(), Verdict::NotCompared);
        Self { variant, baseline, metric, verdict, change: None, interval: None, obstacle: None }
    }

    /// Whether it should fail a CI job: it is shown to be worse, and by more than `tolerance` in
    /// the mean. So is one that may be, with no way to tell.
    pub fn is_regression(&self, tolerance: f64) -> bool {
        let may_be_worse = self.verdict == Verdict::Worse || self.interval.is_none();
        may_be_worse && self.change.is_none_or(|change| self.metric.harm(change) > tolerance)
    }

    /// Whether it looks worse by more than `tolerance`, and the runs vary too much to tell.
    pub fn is_suspect(&self, tolerance: f64) -> bool {
        self.verdict == Verdict::NoDifferenceShown
            && self.change.is_some_and(|change| self.metric.harm(change) > tolerance)
    }

    /// What the verdict rests on, such as `+12.3% (+10.1% to +14.4%)`.
    pub fn evidence(&self) -> String {
        let interval =
            self.interval.map(|[low, high]| format!("{} to {}", percent(low), percent(high)));
        let detail = interval.or(self.obstacle.clone()).unwrap_or_default();
        self.change.map_or(detail.clone(), |change| format!("{} ({detail})", percent(change)))
    }
}

fn percent(share: f64) -> String {
    format!("{:+.*}%", if share.abs() < 0.01 { 2 } else { 1 }, 100.0 * share)
}

impl Results {
    /// Each variant of `old` against its namesake here.
    pub fn since(&self, old: &Self, metric: Metric) -> Vec<Comparison> {
        let compare = |before: &VariantResult| match self.variant(&before.variant) {
            Some(now) => Comparison::of(before, now, metric, RISK / old.variants.len() as f64),
            None => Comparison {
                obstacle: Some("the new run lacks it".to_owned()),
                ..Comparison::impossible(&before.variant, &before.variant, metric)
            },
        };
        old.variants.iter().map(compare).collect()
    }

    /// A line for each way in which `old` was set up otherwise, seeds aside.
    pub fn changes_since(&self, old: &Self) -> Vec<String> {
        let pairs = old.variants.iter().filter_map(|old| Some((old, self.variant(&old.variant)?)));
        let settings = pairs.flat_map(|(old, new)| {
            old.settings.iter().filter_map(|(key, before)| {
                let now = new
                    .settings
                    .get(key)
                    .filter(|now| *now != before && !key.starts_with("seed"))?;
                Some(format!("{:?}: {key:?} was {before:?}, and is {now:?}", old.variant))
            })
        });
        let [before, now] = [old, self].map(Self::stage);
        (before != now)
            .then(|| format!("it ran {before}, and now runs {now}"))
            .into_iter()
            .chain(settings)
            .collect()
    }

    /// All that is no part of the scenario.
    fn stage(&self) -> String {
        let Self { mode, hosts, endpoint, .. } = self;
        match &self.variants[0].runs[0].real {
            None => mode.to_string(),
            Some(real) => format!(
                "{mode} {hosts:?} on {:?} at scale {} with {endpoint:?}",
                real.link, real.scale
            ),
        }
    }
}
