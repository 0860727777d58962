//! The figures that a verdict can go by.

use std::fmt;
use std::str::FromStr;

use anyrdma_protocol::plugin::unknown;
use serde::{Deserialize, Serialize};

use crate::Figures;

/// One of a run's [`Figures`], by the same name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Metric {
    #[default]
    FctUsMax,
    FctUsP99,
    FctUsP50,
    VictimFctUsP99,
    SlowdownP99,
    GbitPerS,
}

impl Metric {
    const NAMES: [(Self, &str); 6] = [
        (Self::FctUsMax, "fct_us_max"),
        (Self::FctUsP99, "fct_us_p99"),
        (Self::FctUsP50, "fct_us_p50"),
        (Self::VictimFctUsP99, "victim_fct_us_p99"),
        (Self::SlowdownP99, "slowdown_p99"),
        (Self::GbitPerS, "gbit_per_s"),
    ];

    pub(crate) fn of(self, figures: &Figures) -> Option<f64> {
        let figure = match self {
            Self::FctUsMax => figures.fct_us_max,
            Self::FctUsP99 => figures.fct_us_p99,
            Self::FctUsP50 => figures.fct_us_p50,
            Self::VictimFctUsP99 => figures.victim_fct_us_p99,
            Self::SlowdownP99 => figures.slowdown_p99,
            Self::GbitPerS => Some(figures.gbit_per_s),
        };
        figure.filter(|&figure| figure > 0.0)
    }

    /// A `change` of it, with the sign by which more is worse.
    pub(super) fn harm(self, change: f64) -> f64 {
        if self == Self::GbitPerS { -change } else { change }
    }

    /// In words.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::FctUsMax => "the last flow's completion time",
            Self::FctUsP99 => "the 99th percentile of completion times",
            Self::FctUsP50 => "the median completion time",
            Self::VictimFctUsP99 => "the 99th percentile of the victims' completion times",
            Self::SlowdownP99 => "the 99th percentile of slowdowns",
            Self::GbitPerS => "the goodput",
        }
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Metric {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_lowercase().replace('-', "_");
        let metric = Self::NAMES.iter().find(|known| known.1 == name).map(|known| known.0);
        metric.ok_or_else(|| unknown("metric", text, Self::NAMES.map(|known| known.1)))
    }
}
