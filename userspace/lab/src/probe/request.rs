//! What to ask of the network team, who can see what the hosts cannot.

use std::net::IpAddr;
use std::time::Duration;

use serde::Serialize;

use super::signs::Signs;
use super::{Cause, Confidence, Evidence};

/// When, where, and which counters.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Request {
    /// The probe's start and end: in UTC, or for a simulation in seconds.
    pub time: [String; 2],
    /// Those that the blamed causes are about, and else all.
    pub hosts: Vec<IpAddr>,
    /// The most telling first.
    pub counters: Vec<Wanted>,
}

/// Counters of the switches.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Wanted {
    /// Which, and where.
    pub counters: &'static str,
    /// The candidates that they would tell apart.
    pub separates: &'static [Cause],
}

const COUNTERS: [(&str, &[Cause]); 8] = {
    use Cause::*;
    [
        (
            "Configured MTU, and frames dropped as too long, on every hop between these hosts",
            &[Mtu, BadPath, RandomLoss],
        ),
        (
            "FCS, symbol and FEC errors, for each link of each ECMP group",
            &[BadPath, RandomLoss, BadPair],
        ),
        (
            "Speed, errors and policer drops of these hosts' own ports",
            &[BadHost, EndpointCpu, BadPair],
        ),
        (
            "Bytes and output discards of each uplink, second by second",
            &[Oversubscription, BadPath, Incast],
        ),
        (
            "Link flaps, route changes, and the hypervisors' pauses and migrations",
            &[Stall, BadPair, Oversubscription],
        ),
        (
            "Queue depth and discards of the receivers' ports",
            &[Incast, Oversubscription, RandomLoss],
        ),
        ("ECN marks and PFC pause frames, by port and priority", &[EcnOrPfc, Incast, Stall]),
        (
            "Packets that the switch delivered to each host, to set against what the host counted",
            &[EndpointCpu, RandomLoss, BadHost],
        ),
    ]
};

pub(super) fn draft(signs: &Signs<'_>, evidence: &[Evidence]) -> Request {
    let all = signs.all;
    let start = all.started.as_ref().and_then(|time| humantime::parse_rfc3339(time).ok());
    let moment = |seconds: f64| match start {
        Some(start) => {
            humantime::format_rfc3339_millis(start + Duration::from_secs_f64(seconds)).to_string()
        }
        None => format!("{seconds:.6} s"),
    };
    let blamed = evidence.iter().filter(|row| row.confidence >= Confidence::Medium);
    let ranks = Vec::from_iter(blamed.flat_map(|row| &row.hosts).copied());
    let hosts = (0..).zip(&all.hosts).filter(|(rank, _)| ranks.is_empty() || ranks.contains(rank));
    let place = |cause: &Cause| evidence.iter().position(|row| row.cause == *cause);
    let mut counters =
        COUNTERS.map(|(counters, separates)| Wanted { counters, separates }).to_vec();
    counters.sort_by_key(|wanted| {
        (wanted.separates.iter().map(place).min(), place(&wanted.separates[0]))
    });
    Request {
        time: [0.0, all.windows.last().map_or(0.0, |window| window.end)].map(moment),
        hosts: hosts.map(|(_, host)| host.address).collect(),
        counters,
    }
}
