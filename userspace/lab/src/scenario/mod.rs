//! Scenarios: a fabric, a workload, and the variants to compare on them.

mod entries;
mod keys;

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyrdma_protocol::congestion::{self, Algorithm, LinkInfo, Needs};
use anyrdma_protocol::delivery::{Spread, Tuning};
use anyrdma_protocol::multipath::{self, Policy};
use anyrdma_protocol::plugin::unknown;
use anyrdma_protocol::text;
use anyrdma_protocol::wire::roce::Mtu;

use crate::fabric::{self, Shape, Topology};
use crate::workload::{self, Kind, MAX_FLOWS};
use entries::{Entries, Entry};

const MAX_VARIANTS: usize = 256;

/// What is wrong with a scenario, where, and what to write instead.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Mistake(String);

impl Mistake {
    fn at(origin: &str, problem: impl Display) -> Self {
        Self(format!("{origin}: {problem}"))
    }
}

/// What `cc` and `paths` can name.
#[derive(Clone, Debug, Default)]
pub struct Plugins {
    /// The congestion algorithms.
    pub algorithms: congestion::Registry,
    /// The path policies.
    pub path_policies: multipath::Registry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Roce,
    Ub,
}

/// The fields are named like their keys, which docs/lab.md explains.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    pub(crate) protocol: Protocol,
    /// The flows take them in turn.
    pub(crate) cc: Vec<Arc<dyn Algorithm>>,
    pub(crate) paths: Arc<dyn Policy>,
    pub(crate) extension: bool,
    pub(crate) mtu: Mtu,
    pub(crate) chunk: u16,
    pub(crate) rtt: Option<Duration>,
    pub(crate) timeout: Option<Duration>,
}

/// All about one variant.
#[derive(Clone, Debug)]
pub(crate) struct Setup {
    pub(crate) name: String,
    pub(crate) seed: u32,
    pub(crate) seeds: u32,
    pub(crate) limit: Duration,
    pub(crate) fabric: fabric::Spec,
    pub(crate) workload: workload::Spec,
    pub(crate) endpoint: Endpoint,
    algorithms: congestion::Registry,
}

/// A scenario file that has been read and checked.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub(crate) variants: Vec<Setup>,
}

impl Scenario {
    /// Reads `file`. Each of `changes` is a `KEY=VALUE` that overrides it, in every variant.
    /// If `only` names any variants, the others are left out.
    pub fn load(
        file: &Path,
        changes: &[String],
        only: &[String],
        plugins: &Plugins,
    ) -> Result<Self, Mistake> {
        let name = file.display().to_string();
        let text = read_text(file).map_err(|problem| Mistake::at(&name, problem))?;
        let Entries { common, variants: listed } = Entries::parse(&name, &text)?;
        let changes =
            changes.iter().map(|change| Entry::from_flag(change)).collect::<Result<Vec<_>, _>>()?;
        let directory = file.parent().unwrap_or(Path::new(""));
        // A mistake here comes first, as it does in the file.
        Setup::new(plugins, &name)?.apply(&common, directory, plugins)?;
        if !(1..=MAX_VARIANTS).contains(&listed.len()) {
            return Err(Mistake::at(
                &name,
                format!("list from 1 to {MAX_VARIANTS} variants, each as [[variant]] with a name"),
            ));
        }
        let mut variants = Vec::<Setup>::new();
        for (origin, mut own) in listed {
            let given = own.extract_if(.., |entry| entry.key == "name").next();
            let entries = [&common[..], &own, &changes].concat();
            let mut setup = Setup::new(plugins, &name)?;
            setup.apply(&entries, directory, plugins)?;
            setup.name =
                given.map_or_else(|| setup.endpoint.cc[0].name().to_owned(), |entry| entry.value);
            if setup.name.is_empty()
                || setup.name.contains(|c: char| c.is_control() || c == ',')
                || variants.iter().any(|other| other.name == setup.name)
            {
                return Err(Mistake::at(
                    &origin,
                    format!(
                        "give this variant a name of its own, with no comma, in place of {:?}",
                        setup.name
                    ),
                ));
            }
            let is_chosen = only.is_empty() || only.contains(&setup.name);
            (if is_chosen { setup.check() } else { Ok(()) }).map_err(|(keys, problem)| {
                let is_to_blame = |entry: &&Entry| {
                    keys::resolve(&entry.key).is_ok_and(|key| keys.contains(&key.0))
                };
                Mistake::at(
                    entries.iter().rfind(is_to_blame).map_or(&origin, |entry| &entry.origin),
                    problem,
                )
            })?;
            variants.push(setup);
        }
        let known = || variants.iter().map(|variant| &*variant.name);
        if let Some(name) = only.iter().find(|name| known().all(|known| known != *name)) {
            return Err(Mistake(unknown("variant", name, known())));
        }
        variants.retain(|variant| only.is_empty() || only.contains(&variant.name));
        Ok(Self { variants })
    }
}

impl Setup {
    fn new(plugins: &Plugins, origin: &str) -> Result<Self, Mistake> {
        let lacking = |error| Mistake::at(origin, error);
        let endpoint = Endpoint {
            protocol: Protocol::Roce,
            cc: vec![plugins.algorithms.build(congestion::DEFAULT).map_err(lacking)?],
            paths: plugins.path_policies.build(multipath::DEFAULT).map_err(lacking)?,
            extension: true,
            mtu: Mtu::MAX,
            chunk: 1,
            rtt: None,
            timeout: None,
        };
        let (name, fabric, workload) = Default::default();
        Ok(Self {
            name,
            seed: 1,
            seeds: 1,
            limit: Duration::from_secs(10),
            fabric,
            workload,
            endpoint,
            algorithms: plugins.algorithms.clone(),
        })
    }

    fn apply(
        &mut self,
        entries: &[Entry],
        directory: &Path,
        plugins: &Plugins,
    ) -> Result<(), Mistake> {
        entries.iter().try_for_each(|Entry { key, value, origin }| {
            let applied = keys::resolve(key).and_then(|(key, apply)| {
                apply(self, &keys::Value { key, text: value, directory, plugins })
            });
            applied.map_err(|problem| Mistake::at(origin, problem))
        })
    }

    /// Finds values that are each possible, but not together. Also names their keys.
    fn check(&self) -> Result<(), (&'static [&'static str], String)> {
        let Self { fabric, workload, endpoint, .. } = self;
        let (hosts, spines, link) =
            (fabric.hosts, Topology::new(fabric).spines, self.switch_link());
        let needing =
            |needs| endpoint.cc.iter().find(|cc| cc.needs().contains(needs)).map(|cc| cc.name());
        let (senders, flows, packet) =
            (workload.senders.unwrap_or(1), workload.count(fabric), u64::from(link.mtu) + 256);
        let has_one_leaf = Topology::new(fabric).hops(0, hosts - 1) == 2;
        // A host has 65,536 queue pairs, and chance may give it more than its share.
        let most_flows = MAX_FLOWS.min(30_000 * u64::from(hosts));
        let has_incast = matches!(workload.kind, Kind::Incast | Kind::IncastAndPermutation);
        Err(if has_incast && senders >= hosts {
            (
                &["workload.senders", "fabric.hosts"],
                format!(
                    "{senders} senders and their receiver need {} hosts, but there are {hosts}; raise fabric.hosts, or set workload.senders to {}",
                    senders + 1,
                    hosts - 1
                ),
            )
        } else if workload.kind == Kind::IncastAndPermutation && hosts < 3 {
            (
                &["fabric.hosts"],
                "a permutation beside an incast needs fabric.hosts of 3 or more".to_owned(),
            )
        } else if has_one_leaf
            && (fabric.oversubscription > 1 || fabric.slow_links + fabric.failed_links > 0)
        {
            (&["fabric.oversubscription", "fabric.slow_links", "fabric.failed_links"], "all hosts are on one leaf, so its links up carry nothing; use more hosts, or fewer per leaf".to_owned())
        } else if flows == 0 {
            (
                &["workload.load", "workload.duration"],
                "that is too little for one flow; raise workload.load or workload.duration"
                    .to_owned(),
            )
        } else if flows > most_flows {
            (
                &["fabric.hosts", "workload.duration", "workload.load"],
                format!(
                    "that makes {flows} flows, but the limit is {most_flows}; use fewer hosts, or for poisson a shorter duration"
                ),
            )
        } else if fabric.topology == Shape::FatTree && fabric.spines.is_some() {
            (&["fabric.spines"], "a fat tree's spines follow from its hosts; remove this, or set topology = \"leaf-spine\"".to_owned())
        } else if fabric.slow_links.max(fabric.failed_links) > spines {
            (
                &["fabric.slow_links", "fabric.failed_links"],
                format!("a leaf has only {spines} links up; use {spines} or fewer"),
            )
        } else if fabric.repair_at.is_some_and(|at| at <= fabric.fail_at) {
            (
                &["fabric.repair_at", "fabric.fail_at"],
                "fabric.repair_at must come after fabric.fail_at".to_owned(),
            )
        } else if fabric.pfc && fabric.trimming {
            (
                &["fabric.pfc", "fabric.trimming"],
                "with PFC no queue is ever full, so nothing is trimmed; turn one of the two off"
                    .to_owned(),
            )
        } else if fabric.buffer.bytes(&link) < packet {
            (
                &["fabric.buffer"],
                format!("fabric.buffer must hold a packet; use {packet} bytes or more"),
            )
        } else if fabric.ecn_min.bytes(&link) > fabric.ecn_max.bytes(&link) {
            (
                &["fabric.ecn_min", "fabric.ecn_max"],
                "fabric.ecn_min must not be above fabric.ecn_max".to_owned(),
            )
        } else if endpoint.protocol == Protocol::Ub && link.mtu < 1024 {
            (&["endpoint.mtu"], "Unified Bus needs an mtu of 1024 or more".to_owned())
        } else if let Some(name) =
            needing(Needs::TAG).filter(|_| endpoint.protocol == Protocol::Roce)
        {
            (
                &["endpoint.cc", "endpoint.protocol"],
                format!(
                    "{name} needs a tag that RoCE lacks; set protocol = \"ub\", or choose ldcp"
                ),
            )
        } else if let Some(name) = needing(Needs::FEEDBACK).filter(|_| !endpoint.extension) {
            (
                &["endpoint.cc", "endpoint.extension"],
                format!("{name} needs the extension; turn that on, or choose swift or dcqcn"),
            )
        } else {
            return Ok(());
        })
    }

    /// Simulated hosts answer at once, and know their fabric's rate and its longest round trip.
    pub(crate) fn tuning(&self) -> Tuning {
        let (Self { fabric, endpoint, .. }, mut tuning) = (self, Tuning::default());
        (tuning.extension, tuning.rate) = (endpoint.extension, Some(fabric.rate));
        (tuning.rtt, tuning.host_delay) =
            (endpoint.rtt.unwrap_or(self.longest_rtt()), Duration::ZERO);
        (tuning.algorithms, tuning.skips_payloads) = (self.algorithms.clone(), true);
        tuning
    }

    pub(crate) fn spread(&self) -> Spread {
        Spread { chunk: self.endpoint.chunk, ..Spread::default() }
    }

    pub(crate) fn link(&self) -> LinkInfo {
        let mut link = self.tuning().link(self.endpoint.mtu.bytes(), 1, self.spread());
        link.max_window = ((16.0 * link.bdp()) as u32).clamp(256, 4096);
        link
    }

    fn longest_rtt(&self) -> Duration {
        self.fabric.rtt(
            Topology::new(&self.fabric).hops(0, self.fabric.hosts - 1),
            self.endpoint.mtu.bytes(),
        )
    }

    /// The same as switches know it, whatever the hosts are told.
    pub(crate) fn switch_link(&self) -> LinkInfo {
        let mut link = self.link();
        link.rtt = self.longest_rtt();
        link
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.endpoint.timeout.unwrap_or(256 * self.longest_rtt())
    }
}

fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(text::MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    Ok(text::decode(&bytes)?)
}
