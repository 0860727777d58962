//! A workload on real endpoints. Every host is a rank that does the same, and rank 0 gets the result.

mod agent;
mod driver;
mod field;
mod group;
pub(crate) mod hosts;
mod load;
mod rank;
mod sampler;
mod station;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyrdma::Config;
use serde::{Deserialize, Serialize};

use crate::fabric::{self, Time};
use crate::scenario::{Protocol, Setup};
use crate::workload::{Flow, Kind};
pub(crate) use group::Group;
pub use hosts::Hosts;
pub(crate) use load::Load;
pub(crate) use rank::{Moment, Outcome};

/// The longest that one run may take.
pub(crate) const MAX_RUN: Duration = Duration::from_secs(600);
const MAX_FLOWS: usize = 20_000;
/// The payload of one run. It takes as much memory at the senders, and again at the receivers.
pub(crate) const MAX_BYTES: u64 = 4 << 30;

/// Why there is no result.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
#[non_exhaustive]
pub struct Failure {
    /// The cause, and the fix.
    pub message: String,
    /// Whether the scenario or the settings ask for something that cannot be done.
    pub is_mistake: bool,
}

impl Failure {
    pub(crate) fn new(message: impl ToString) -> Self {
        Self { message: message.to_string(), is_mistake: false }
    }

    pub(crate) fn mistake(message: impl ToString) -> Self {
        Self { is_mistake: true, ..Self::new(message) }
    }

    /// Adapts an error, for `map_err`.
    pub(crate) fn to<E: ToString>(action: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::new(format!("could not {action}: {}", cause.to_string()))
    }

    pub(crate) fn within(self, place: &str) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

impl From<anyrdma::Error> for Failure {
    fn from(error: anyrdma::Error) -> Self {
        Self { is_mistake: error.is_configuration(), ..Self::new(error) }
    }
}

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Self {
        Self::new(error)
    }
}

/// The scenario's time, which passes `scale` times slower than the real one.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    pub(crate) origin: Instant,
    pub(crate) scale: u32,
}

impl Clock {
    pub(crate) fn at(self, instant: Instant) -> Time {
        fabric::time(instant.saturating_duration_since(self.origin)) / u64::from(self.scale)
    }

    pub(crate) fn now(self) -> Time {
        self.at(Instant::now())
    }

    pub(crate) fn when(self, time: Time) -> Instant {
        self.origin + Duration::from_nanos(time.saturating_mul(self.scale.into()).div_ceil(1000))
    }

    pub(crate) fn until(self, time: Time) -> Duration {
        self.when(time).saturating_duration_since(Instant::now())
    }
}

/// One run, as one host sees it.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub(crate) setup: &'a Setup,
    pub(crate) seed: u64,
    pub(crate) flows: &'a [Flow],
    pub(crate) scale: u32,
    /// With the variant's [`settings`].
    pub(crate) config: &'a Config,
    /// The least step between samples.
    pub(crate) least_step: Time,
    pub(crate) host: u32,
    pub(crate) address: IpAddr,
}

/// What a variant asks of an endpoint, on a network that is `scale` times slower.
pub(crate) fn settings(
    setup: &Setup,
    scale: u32,
    config: &Config,
) -> Result<Vec<(&'static str, String)>, Failure> {
    let nanos = |time: Duration| format!("{}ns", (time * scale).as_nanos());
    let first = |key| setup.choices(key).next().unwrap_or_default();
    Ok(vec![
        ("cc", config.algorithms.slowed(first("cc"), scale).map_err(Failure::mistake)?),
        ("paths", config.path_policies.slowed(first("paths"), scale).map_err(Failure::mistake)?),
        ("extension", setup.endpoint.extension.to_string()),
        ("rate", (setup.fabric.rate / u64::from(scale)).to_string()),
        ("rtt", nanos(setup.tuning().rtt)),
        ("mtu", setup.endpoint.mtu.to_string()),
        ("chunk", setup.spread().chunk.to_string()),
        ("ub_timeout", nanos(setup.timeout().min(Duration::from_secs(10) / scale))),
    ])
}

/// `base` with `settings`, which must be able to carry the variant.
pub(crate) fn configure(
    setup: &Setup,
    base: &Config,
    settings: &[(&str, String)],
) -> Result<Config, Failure> {
    let mut config = base.clone();
    let applied = settings.iter().try_for_each(|(key, value)| config.set(key, value));
    applied
        .and_then(|()| config.check())
        .map_err(|error| Failure::from(error).within(&setup.name))?;
    Ok(config)
}

/// Refuses what only the simulator can do.
pub(crate) fn check(setup: &Setup, flows: &[Flow], most_bytes: u64) -> Result<(), Failure> {
    let (count, bytes) = (flows.len(), flows.iter().map(Flow::total_bytes).sum::<u64>());
    let problem = if count > MAX_FLOWS {
        format!(
            "it has {count} flows, but real endpoints take {MAX_FLOWS}; use fewer hosts, or a shorter workload.duration"
        )
    } else if bytes > most_bytes {
        format!(
            "its flows have {bytes} bytes together, but the limit is {most_bytes}; lower workload.flow_bytes"
        )
    } else if setup.workload.kind == Kind::AllReduce && setup.workload.is_read {
        "a real reader cannot tell when the next message is there; use workload.operation = \"write\"".to_owned()
    } else if setup.endpoint.protocol == Protocol::Ub && setup.endpoint.cc.len() > 1 {
        "a real endpoint has one algorithm for Unified Bus; name only one in cc".to_owned()
    } else {
        return Ok(());
    };
    Err(Failure::mistake(problem).within(&setup.name))
}

/// What `config` has that no variant sets, and that is not the default.
pub(crate) fn peculiarities(config: &Config) -> BTreeMap<String, String> {
    let list = |config: &Config| {
        let or_auto =
            |value: Option<u32>| value.map_or("auto".to_owned(), |value| value.to_string());
        let is_selective = config.ub_retransmit == anyrdma::ub::Retransmission::Selective;
        [
            ("busy_poll", config.busy_poll.to_string()),
            ("chunk", or_auto(config.chunk.map(u32::from))),
            ("cpus", Vec::from_iter(config.cpus.iter().map(u16::to_string)).join(",")),
            ("pace", config.pace.to_string()),
            ("rails", config.rails.join(",")),
            ("ring_frames", or_auto(config.ring_frames)),
            ("socket_buffer", or_auto(config.socket_buffer)),
            ("source_ports", config.source_ports.to_string()),
            ("spin", config.spin.to_string()),
            ("threads", config.threads.to_string()),
            ("ub_channels", config.ub_channels.to_string()),
            ("ub_retransmit", if is_selective { "selective" } else { "go-back-n" }.to_owned()),
            ("xdp_mode", config.xdp_mode.map_or("auto", |mode| mode.name()).to_owned()),
        ]
    };
    let pairs = list(config).into_iter().zip(list(&Config::default()));
    pairs
        .filter(|(own, usual)| own != usual)
        .map(|((key, value), _)| (key.to_owned(), value))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_settings_that_speed_depends_on_are_recorded_as_they_are_written() {
        let mut config = Config::default();
        let pairs =
            [("busy_poll", "true"), ("cpus", "0,1"), ("rails", "eth1,eth2"), ("threads", "2")];
        for (key, value) in pairs {
            config.set(key, value).unwrap();
        }
        let expected = pairs.map(|(key, value)| (key.to_owned(), value.to_owned()));
        assert_eq!(peculiarities(&config), BTreeMap::from(expected));
    }
}
