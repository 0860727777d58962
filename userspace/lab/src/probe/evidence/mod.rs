//! The evidence map: a row for each candidate cause.
//!
//! Hosts see only what happens to their packets. So a row says what the data are consistent with, and
//! never which device or which mechanism is at work.

mod hosts;
mod load;
mod paths;

use std::fmt;

use serde::Serialize;

use super::signs::Signs;

/// A candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each displays as its description")]
pub enum Cause {
    BadHost,
    BadPair,
    BadPath,
    Oversubscription,
    Incast,
    RandomLoss,
    EcnOrPfc,
    Mtu,
    EndpointCpu,
    Stall,
}

/// How well the measurements single a cause out. It follows fixed rules, and is no probability.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Confidence {
    /// Nothing supports it.
    None,
    /// Something does, but weakly, or another cause explains that.
    Low,
    /// Its pattern is there, but could not be repeated or has other readings.
    Medium,
    /// Its pattern is there, and has held when measured again.
    High,
}

/// A row of the map.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evidence {
    /// The candidate.
    pub cause: Cause,
    /// How well it is singled out.
    pub confidence: Confidence,
    /// What speaks for it.
    pub support: Vec<String>,
    /// What speaks against it.
    pub counter_evidence: Vec<String>,
    /// What would look the same from the hosts.
    pub other_explanations: &'static str,
    /// What would tell them apart.
    pub next_evidence: &'static str,
    /// The ranks that the support is about.
    pub hosts: Vec<u32>,
}

impl Evidence {
    fn new(cause: Cause, other_explanations: &'static str, next_evidence: &'static str) -> Self {
        let (support, counter_evidence, hosts) = Default::default();
        Self {
            cause,
            confidence: Confidence::None,
            support,
            counter_evidence,
            other_explanations,
            next_evidence,
            hosts,
        }
    }

    fn supported(
        &mut self,
        confidence: Confidence,
        hosts: impl IntoIterator<Item = u32>,
        by: String,
    ) {
        self.confidence = self.confidence.max(confidence);
        self.support.push(by);
        self.hosts.extend(hosts);
        self.hosts.sort_unstable();
        self.hosts.dedup();
    }

    fn countered(&mut self, by: impl Into<String>) {
        self.counter_evidence.push(by.into());
    }
}

/// Each cause, and those whose signs it brings about too.
const EXPLAINS: [(Cause, &[Cause]); 5] = {
    use Cause::*;
    [
        (Mtu, &[BadHost, BadPair, BadPath, Oversubscription, Incast, RandomLoss, EcnOrPfc, Stall]),
        (BadPath, &[BadHost, BadPair, Oversubscription, Incast, RandomLoss, EcnOrPfc, Stall]),
        (BadHost, &[BadPair, Oversubscription, Incast, RandomLoss, EcnOrPfc]),
        (Oversubscription, &[Incast, EcnOrPfc, Stall]),
        (RandomLoss, &[BadPair, Incast, Stall]),
    ]
};

pub(super) fn weigh(signs: &Signs<'_>) -> Vec<Evidence> {
    // Among equals, the more specific comes first.
    let mut rows = vec![
        paths::mtu(signs),
        paths::bad_path(signs),
        hosts::endpoint_cpu(signs),
        hosts::bad_host(signs),
        load::oversubscription(signs),
        paths::random_loss(signs),
        hosts::bad_pair(signs),
        hosts::stall(signs),
        load::incast(signs),
        load::ecn_or_pfc(signs),
    ];
    for (cause, explained) in EXPLAINS {
        if rows.iter().any(|row| row.cause == cause && row.confidence == Confidence::High) {
            for row in rows
                .iter_mut()
                .filter(|row| explained.contains(&row.cause) && !row.support.is_empty())
            {
                row.confidence = Confidence::Low;
                row.countered(format!(
                    "The evidence for {cause} is strong, and that would look like this too."
                ));
            }
        }
    }
    rows.sort_by_key(|row| std::cmp::Reverse(row.confidence));
    rows
}

fn percent(share: f64) -> String {
    let digits = if (1e-9..0.1).contains(&share) { 1 + usize::from(share < 0.01) } else { 0 };
    format!("{:.digits$}%", 100.0 * share)
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::BadHost => "a bad host",
            Self::BadPair => "a bad pair",
            Self::BadPath => "one bad ECMP path",
            Self::Oversubscription => "ECMP collisions or oversubscription",
            Self::Incast => "receiver incast",
            Self::RandomLoss => "random loss",
            Self::EcnOrPfc => "ECN or PFC",
            Self::Mtu => "an MTU on the way",
            Self::EndpointCpu => "endpoint CPU",
            Self::Stall => "an intermittent stall",
        })
    }
}

impl fmt::Display for Confidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["none", "low", "medium", "high"][*self as usize])
    }
}
