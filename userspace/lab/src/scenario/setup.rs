//! All about one variant, and what follows from it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyrdma_protocol::congestion::{self, Algorithm, LinkInfo, Needs};
use anyrdma_protocol::delivery::{Spread, Tuning};
use anyrdma_protocol::multipath::{self, Policy};
use anyrdma_protocol::plugin::with_parameter;
use anyrdma_protocol::wire::roce::Mtu;

use super::entries::Entry;
use super::{Mistake, Plugins, keys};
use crate::compare::Metric;
use crate::fabric::{self, Shape, Topology};
use crate::workload::{self, Flow, Kind, MAX_FLOWS};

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
    pub(crate) chunk: Option<u16>,
    pub(crate) rtt: Option<Duration>,
    pub(crate) timeout: Option<Duration>,
}

#[derive(Clone, Debug)]
pub(crate) struct Setup {
    pub(crate) name: String,
    /// The variant that it is compared with.
    pub(crate) baseline: Option<String>,
    /// The text of every key, from which the rest can be made again.
    pub(crate) settings: BTreeMap<String, String>,
    pub(crate) metric: Metric,
    pub(crate) seed: u32,
    pub(crate) seeds: u32,
    pub(crate) limit: Duration,
    pub(crate) fabric: fabric::Spec,
    pub(crate) workload: workload::Spec,
    pub(crate) endpoint: Endpoint,
    algorithms: congestion::Registry,
}

impl Setup {
    /// Applies the defaults, and then `entries` in their order.
    pub(super) fn new(
        entries: &[Entry],
        directory: &Path,
        plugins: &Plugins,
    ) -> Result<Self, Mistake> {
        let lacking = |error| Mistake::at("the defaults", error);
        let endpoint = Endpoint {
            protocol: Protocol::Roce,
            cc: Vec::new(),
            paths: plugins.path_policies.build(multipath::DEFAULT).map_err(lacking)?,
            extension: false,
            mtu: Mtu::MAX,
            chunk: None,
            rtt: None,
            timeout: None,
        };
        let (name, baseline, settings, metric, seed, seeds, limit, fabric, workload) =
            Default::default();
        let algorithms = plugins.algorithms.clone();
        let mut setup = Self {
            name,
            baseline,
            settings,
            metric,
            seed,
            seeds,
            limit,
            fabric,
            workload,
            endpoint,
            algorithms,
        };
        let defaults = Vec::from_iter(
            keys::KEYS.iter().map(|key| Entry::new(key.name, key.default, "the defaults")),
        );
        for Entry { key, value, origin } in defaults.iter().chain(entries) {
            let (key, text) = setup.spell_out(key, value);
            let key = keys::resolve(key).map_err(|problem| Mistake::at(origin, problem))?;
            (key.apply)(
                &mut setup,
                &keys::Value { key: key.name, text: &text, directory, plugins },
            )
            .map_err(|problem| Mistake::at(origin, problem))?;
            setup.settings.insert(key.name.to_owned(), text);
        }
        // The file may change or go.
        let sizes = setup.workload.sizes.as_ref().map(|sizes| sizes.to_string());
        setup.settings.extend(sizes.map(|sizes| ("workload.sizes".to_owned(), sizes)));
        Ok(setup)
    }

    /// A key such as `cc.g` is one parameter of what is chosen already.
    fn spell_out<'a>(&self, key: &'a str, value: &str) -> (&'a str, String) {
        match key.trim_start_matches("endpoint.").split_once('.') {
            Some((key @ ("cc" | "paths"), parameter)) => {
                let changed =
                    self.choices(key).map(|choice| with_parameter(choice, parameter, value));
                (key, Vec::from_iter(changed).join(";"))
            }
            _ => (key, value.to_owned()),
        }
    }

    /// The text of each of its `cc` or `paths`.
    pub(crate) fn choices(&self, key: &str) -> impl Iterator<Item = &str> {
        self.settings[&format!("endpoint.{key}")].split(';')
    }

    pub(crate) fn seeds(&self) -> impl Iterator<Item = u64> + use<> {
        (u64::from(self.seed)..).take(self.seeds as usize)
    }

    pub(crate) fn flows(&self, seed: u64) -> Vec<Flow> {
        self.workload.flows(&self.fabric, seed)
    }

    /// Finds values that are each possible, but not together. Also names their keys.
    pub(super) fn check(&self) -> Result<(), (&'static [&'static str], String)> {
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
        let faulty =
            [fabric.slow_links, fabric.lossy_links, fabric.narrow_links, fabric.failed_links];
        let faulty = faulty.into_iter().max().unwrap_or(0);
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
        } else if fabric.slow_host.max(fabric.stalled_host) >= Some(hosts) {
            (
                &["fabric.slow_host", "fabric.stalled_host", "fabric.hosts"],
                format!("hosts are numbered from 0 to {}", hosts - 1),
            )
        } else if has_one_leaf && (fabric.oversubscription > 1 || faulty > 0) {
            (&["fabric.oversubscription", "fabric.slow_links", "fabric.lossy_links", "fabric.narrow_links", "fabric.failed_links"], "all hosts are on one leaf, so its links up carry nothing; use more hosts, or fewer per leaf".to_owned())
        } else if self.metric == Metric::VictimFctUsP99
            && workload.kind != Kind::IncastAndPermutation
        {
            (
                &["metric", "workload.kind"],
                "only incast-and-permutation has victims; choose another metric".to_owned(),
            )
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
        } else if faulty > spines {
            (
                &[
                    "fabric.slow_links",
                    "fabric.lossy_links",
                    "fabric.narrow_links",
                    "fabric.failed_links",
                ],
                format!("a leaf has only {spines} links up; use {spines} or fewer"),
            )
        } else if fabric.repair_at.is_some_and(|at| at <= fabric.fail_at) {
            (
                &["fabric.repair_at", "fabric.fail_at"],
                "fabric.repair_at must come after fabric.fail_at".to_owned(),
            )
        } else if fabric
            .flap_every
            .is_some_and(|period| fabric.repair_at.is_none_or(|at| at - fabric.fail_at >= period))
        {
            (
                &["fabric.flap_every", "fabric.repair_at", "fabric.fail_at"],
                "links must be repaired before they fail again; set fabric.repair_at to less than fabric.flap_every after fabric.fail_at".to_owned(),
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
        Spread { chunk: self.endpoint.chunk.unwrap_or(1), ..Spread::default() }
    }

    pub(crate) fn link(&self) -> LinkInfo {
        let mut link = self.tuning().link(self.endpoint.mtu.bytes(), 1, self.spread());
        link.max_window = ((16.0 * link.bdp()) as u32).clamp(256, 4096);
        link
    }

    pub(crate) fn longest_rtt(&self) -> Duration {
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
