//! Policies chosen by name at run time, with parameters: `swift:beta=0.7,delay=100us`.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use crate::text;

/// Why a policy could not be built. The message says what to write instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// Says that `name` is no known `kind` of thing, and offers the nearest choice and all choices.
pub fn unknown<'a>(kind: &str, name: &str, choices: impl IntoIterator<Item = &'a str>) -> String {
    let choices: Vec<_> = choices.into_iter().collect();
    let distances =
        choices.iter().map(|choice| (strsim::osa_distance(&name.to_lowercase(), choice), choice));
    let guess = match distances.min() {
        Some((distance, nearest)) if distance <= 1 + nearest.len() / 4 => {
            format!(" (did you mean `{nearest}`?)")
        }
        Some(_) => String::new(),
        None => return format!("unknown {kind} {name:?}; there are none"),
    };
    format!("unknown {kind} {name:?}{guess}; choose from: {}", choices.join(", "))
}

/// `choice` with `key` set to `value`, in place of any that it has.
pub fn with_parameter(choice: &str, key: &str, value: &str) -> String {
    let (name, given) = choice.split_once(':').unwrap_or((choice, ""));
    let stays = |pair: &&str| !["", key].contains(&pair.split('=').next().unwrap_or(pair).trim());
    let others = String::from_iter(given.split(',').filter(stays).flat_map(|pair| [pair, ","]));
    format!("{name}:{others}{key}={value}")
}

/// The `key=value` pairs after a policy's name. One that the policy never asks for is an error.
#[derive(Debug)]
pub struct Parameters<'a> {
    given: BTreeMap<&'a str, &'a str>,
    known: Vec<&'static str>,
    times: Vec<(&'static str, Duration)>,
    rates: Vec<(&'static str, u64)>,
}

impl<'a> Parameters<'a> {
    fn parse(text: &'a str) -> Result<Self, Error> {
        let mut given = BTreeMap::new();
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let Some((key, value)) = pair.split_once('=') else {
                return Err(Error(format!("write the parameter {pair:?} as KEY=VALUE")));
            };
            if given.insert(key.trim(), value.trim()).is_some() {
                return Err(Error(format!("the parameter {key:?} is given twice")));
            }
        }
        let (known, times, rates) = Default::default();
        Ok(Self { given, known, times, rates })
    }

    fn take(&mut self, key: &'static str) -> Option<&'a str> {
        self.known.push(key);
        self.given.remove(key)
    }

    /// The number given for `key`, or `default`.
    pub fn number(
        &mut self,
        key: &'static str,
        default: f64,
        allowed: RangeInclusive<f64>,
    ) -> Result<f64, Error> {
        Ok(self.optional_number(key, allowed)?.unwrap_or(default))
    }

    /// The number given for `key`, where the default depends on the link.
    pub fn optional_number(
        &mut self,
        key: &'static str,
        allowed: RangeInclusive<f64>,
    ) -> Result<Option<f64>, Error> {
        let (low, high) = (allowed.start(), allowed.end());
        let expected = format_args!("a number from {low} to {high}");
        self.parsed(key, expected, |text| {
            text.parse().ok().filter(|number| allowed.contains(number))
        })
    }

    /// The time given for `key` in `ns`, `us`, `ms` or `s`, or `default`. At most a minute.
    pub fn duration(&mut self, key: &'static str, default: Duration) -> Result<Duration, Error> {
        Ok(self.optional_duration(key)?.unwrap_or(default))
    }

    /// The time given for `key`, where the default depends on the link.
    pub fn optional_duration(&mut self, key: &'static str) -> Result<Option<Duration>, Error> {
        let time = self.parsed(key, format_args!("{}", text::DURATION), text::duration)?;
        self.times.extend(time.map(|time| (key, time)));
        Ok(time)
    }

    /// The bits per second given for `key`, such as `25G`.
    pub fn optional_rate(&mut self, key: &'static str) -> Result<Option<u64>, Error> {
        let rate = self.parsed(key, format_args!("{}", text::RATE), text::rate)?;
        self.rates.extend(rate.map(|rate| (key, rate)));
        Ok(rate)
    }

    fn parsed<T>(
        &mut self,
        key: &'static str,
        expected: fmt::Arguments<'_>,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let checked = |text| {
            parse(text).ok_or_else(|| Error(format!("{key} must be {expected}, not {text:?}")))
        };
        self.take(key).map(checked).transpose()
    }
}

/// Builds a policy from its parameters.
pub type Builder<T> = fn(&mut Parameters<'_>) -> Result<Arc<T>, Error>;

/// The policies of one kind that can be chosen by name. `Default` gives the built-in ones.
pub struct Registry<T: ?Sized> {
    kind: &'static str,
    builders: BTreeMap<&'static str, Builder<T>>,
}

impl<T: ?Sized> Registry<T> {
    pub(crate) fn new(kind: &'static str) -> Self {
        let builders = BTreeMap::new();
        Self { kind, builders }
    }

    /// Adds a policy, or replaces the one of that name.
    pub fn register(&mut self, name: &'static str, builder: Builder<T>) {
        self.builders.insert(name, builder);
    }

    /// The names, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.builders.keys().copied()
    }

    /// Builds the policy that `NAME` or `NAME:KEY=VALUE,...` describes.
    pub fn build(&self, choice: &str) -> Result<Arc<T>, Error> {
        self.read(choice).map(|(policy, _)| policy)
    }

    /// The same choice for a network that is `factor` times slower: its times are longer, and its
    /// rates lower.
    pub fn slowed(&self, choice: &str, factor: u32) -> Result<String, Error> {
        let (_, Parameters { times, rates, .. }) = self.read(choice)?;
        let times =
            times.iter().map(|&(key, time)| (key, format!("{}ns", (time * factor).as_nanos())));
        let rates =
            rates.iter().map(|&(key, rate)| (key, (rate / u64::from(factor.max(1))).to_string()));
        let change =
            |choice: String, (key, value): (_, String)| with_parameter(&choice, key, &value);
        Ok(times.chain(rates).fold(choice.to_owned(), change))
    }

    fn read<'a>(&self, choice: &'a str) -> Result<(Arc<T>, Parameters<'a>), Error> {
        let (name, parameters) = choice.split_once(':').unwrap_or((choice, ""));
        let name = name.trim();
        let builder = self.builders.get(name);
        let builder = builder
            .ok_or_else(|| Error(unknown(self.kind, name, self.builders.keys().copied())))?;
        let mut parameters = Parameters::parse(parameters)?;
        let policy = builder(&mut parameters)?;
        match parameters.given.keys().next() {
            Some(key) => Err(Error(unknown(&format!("{name} parameter"), key, parameters.known))),
            None => Ok((policy, parameters)),
        }
    }
}

impl<T: ?Sized> Clone for Registry<T> {
    fn clone(&self) -> Self {
        Self { kind: self.kind, builders: self.builders.clone() }
    }
}

impl<T: ?Sized> fmt::Debug for Registry<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.builders.keys()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build(choice: &str) -> Result<(f64, Duration), String> {
        let mut registry = Registry::new("policy");
        registry.register("probe", |parameters| {
            let gain = parameters.number("gain", 0.5, 0.0..=1.0)?;
            Ok(Arc::new((gain, parameters.duration("period", Duration::ZERO)?)))
        });
        registry.build(choice).map(|policy| *policy).map_err(|error| error.0)
    }

    #[test]
    fn parameters_override_defaults() {
        assert_eq!(build("probe"), Ok((0.5, Duration::ZERO)));
        assert_eq!(build("probe: period = 1.5ms, gain=1,"), Ok((1.0, Duration::from_micros(1500))));
    }

    #[test]
    fn a_slower_network_changes_only_times_and_rates() {
        let slowed = |choice| crate::congestion::Registry::default().slowed(choice, 100).unwrap();
        assert_eq!(slowed("dcqcn"), "dcqcn");
        assert_eq!(
            slowed("dcqcn:interval=5us,ai=40000000,g=0.5"),
            "dcqcn:g=0.5,interval=500000ns,ai=400000"
        );
    }

    #[test]
    fn mistakes_name_the_fix() {
        for (choice, advice) in [
            ("prove", "did you mean `probe`?"),
            ("probe:gian=1", "did you mean `gain`?"),
            ("probe:gain", "KEY=VALUE"),
            ("probe:gain=1,gain=0", "twice"),
            ("probe:gain=NaN", "from 0 to 1"),
            ("probe:period=5", "with a unit"),
            ("probe:period=-5us", "with a unit"),
            ("probe:period=infs", "up to 60s"),
        ] {
            let message = build(choice).unwrap_err();
            assert!(message.contains(advice), "{choice}: {message}");
        }
    }
}
