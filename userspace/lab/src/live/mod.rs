//! A scenario on real endpoints in namespaces, joined by the fabric model in real time.
//!
//! The model is the simulator's, and keeps the scenario's own times. Only its clock runs slower.

pub(crate) mod frame;
mod network;
mod pace;
mod standing;
mod switch;
pub(crate) mod wire;

use std::num::NonZero;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyrdma::{Config, Endpoint, LinkChoice};
use anyrdma_protocol::congestion::Needs;

use crate::real::{self, Failure, Group, Job, Load, MAX_BYTES, MAX_RUN, Moment, Outcome};
use crate::results::figures::horizon;
use crate::results::trace::Cadence;
use crate::scenario::Setup;
use crate::{Mode, Pair, Results, Run, Scenario, Wiring, fabric, workload};
use network::Network;
pub use standing::{Lab, Standing};
pub use switch::Tally;
use switch::{Capture, Switch};

/// A machine may stall once or twice without being too slow.
const ATTEMPTS: usize = 3;
/// How often a scale that we have chosen is doubled.
const DOUBLINGS: u32 = 2;

/// How to run a fabric in real time.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LiveOptions {
    /// What endpoints start from. `auto` is `xdp` where that is allowed.
    pub config: Config,
    /// How many times slower than the scenario says, if not as the machine needs.
    pub scale: Option<NonZero<u32>>,
    /// A pcap file for every frame as it leaves the fabric.
    pub capture: Option<PathBuf>,
}

impl LiveOptions {
    /// Gets the right to make namespaces, and chooses the link.
    fn prepare(&self) -> Result<Config, Failure> {
        let (mut config, is_privileged) = (self.config.clone(), crate::may_make_namespaces());
        (config.iface, config.capture, config.mtu) =
            (Some(network::INTERFACE.to_owned()), None, None);
        config.cc = Config::default().cc;
        let demands_xdp = config.link == LinkChoice::Xdp || config.xdp_mode.is_some();
        if !is_privileged && !demands_xdp {
            crate::enter_user_namespace().map_err(|error| {
                Failure::new(format!("{error}; run this with sudo, or leave out --live"))
            })?;
        }
        network::allow_many_descriptors();
        if config.link != LinkChoice::Udp {
            config.link = LinkChoice::Xdp;
            match Pair::new(&Wiring::default())?.a.namespace.run(|| Endpoint::open(&config))? {
                Err(error) if demands_xdp => return Err(error.into()),
                Err(error) => {
                    tracing::info!("using udp, because {error}");
                    config.link = LinkChoice::Udp;
                }
                Ok(_) => {}
            }
        }
        Ok(config)
    }
}

/// What a variant asks of an endpoint here.
fn settings(
    setup: &Setup,
    scale: u32,
    base: &Config,
) -> Result<Vec<(&'static str, String)>, Failure> {
    let tagged = setup.endpoint.cc.iter().find(|cc| cc.needs().contains(Needs::TAG));
    if let Some(cc) = tagged.filter(|_| base.link == LinkChoice::Udp) {
        let name = cc.name();
        let problem = format!(
            "{name} needs a tag that only the xdp link can send; run this with sudo and without --link udp, or keep the others with --variant"
        );
        return Err(Failure::mistake(problem).within(&setup.name));
    }
    let mut settings = real::settings(setup, scale, base)?;
    let link = if base.link == LinkChoice::Udp { "udp" } else { "xdp" };
    // With fewer source ports, some paths would get none. A veth, unlike a NIC, never makes a sender wait.
    settings.extend(
        [("link", link), ("iface", network::INTERFACE), ("source_ports", "64"), ("pace", "true")]
            .map(|(key, value)| (key, value.to_owned())),
    );
    Ok(settings)
}

struct Session<'a> {
    scenario: &'a Scenario,
    base: Config,
    capture: Option<Capture>,
}

impl Scenario {
    /// Runs every variant with every seed on real endpoints, one run at a time. `on_progress` is
    /// told how many [`runs`](Self::runs) are done, and starts again if the scale must be raised.
    ///
    /// Without privilege this enters a user namespace, so the process must have only one thread.
    pub fn run_live(
        &self,
        options: &LiveOptions,
        mut on_progress: impl FnMut(usize),
    ) -> Result<Results, Failure> {
        let scale_by = |need: fn(&Setup) -> u32| {
            let scale = options
                .scale
                .map_or_else(|| self.variants.iter().map(need).fold(1, u32::max), NonZero::get);
            self.variants.iter().try_for_each(|setup| check(setup, scale)).map(|()| scale)
        };
        // The first refuses at once what would take long to simulate.
        let mut scale = scale_by(pace::scale_for)?.max(scale_by(pace::scale_for_resends)?);
        let mut session = Session { scenario: self, base: options.prepare()?, capture: None };
        for setup in &self.variants {
            session.config(setup, scale)?;
        }
        session.capture = options.capture.as_deref().map(Capture::create).transpose()?;
        let mut doublings = if options.scale.is_some() { 0 } else { DOUBLINGS };
        loop {
            let may_slow_down =
                doublings > 0 && self.variants.iter().all(|setup| check(setup, 2 * scale).is_ok());
            if let Some(results) = session.run_all(scale, may_slow_down, &mut on_progress)? {
                return Ok(results);
            }
            (scale, doublings) = (2 * scale, doublings - 1);
            tracing::warn!(
                "the machine does not keep up, so all runs start again at scale {scale}"
            );
        }
    }
}

fn check(setup: &Setup, scale: u32) -> Result<(), Failure> {
    setup.seeds().try_for_each(|seed| check_run(setup, seed, scale))
}

fn check_run(setup: &Setup, seed: u64, scale: u32) -> Result<(), Failure> {
    let flows = setup.flows(seed);
    if flows.is_empty() {
        let problem = format!("seed {seed} {}", workload::DRAWS_NO_FLOW);
        return Err(Failure::mistake(problem).within(&setup.name));
    }
    network::check_size(workload::hosts_of(&flows).len())
        .map_err(|failure| failure.within(&setup.name))?;
    pace::check_scale(setup, scale)?;
    real::check(setup, &flows, MAX_BYTES)?;
    let seconds = horizon(setup, &flows) as f64 / 1e12 * f64::from(scale);
    if seconds > MAX_RUN.as_secs_f64() / 2.0 {
        let most = MAX_RUN.as_secs() / 2;
        let problem = format!(
            "at scale {scale} one run takes over {seconds:.0} s, but the limit is {most}; use smaller flows or fewer hosts"
        );
        return Err(Failure::mistake(problem).within(&setup.name));
    }
    Ok(())
}

impl Session<'_> {
    fn config(&self, setup: &Setup, scale: u32) -> Result<Config, Failure> {
        real::configure(setup, &self.base, &settings(setup, scale, &self.base)?)
    }

    /// Gives up at the first run that stays invalid, if it `may_slow_down`.
    fn run_all(
        &self,
        scale: u32,
        may_slow_down: bool,
        on_progress: &mut impl FnMut(usize),
    ) -> Result<Option<Results>, Failure> {
        let is_valid = |run: &Run| run.real.as_ref().is_some_and(|real| real.valid);
        let (mut results, mut attempts) = (Results::new(self.scenario, Mode::Live), ATTEMPTS);
        results.endpoint = real::peculiarities(&self.base);
        // Here the scenario or the fabric sets these.
        results.endpoint.retain(|key, _| !["chunk", "pace", "source_ports"].contains(&&**key));
        on_progress(0);
        for (done, (nth, seed)) in (1..).zip(self.scenario.schedule()) {
            let setup = &self.scenario.variants[nth];
            let attempt =
                || self.run(setup, seed, scale).map_err(|failure| failure.within(&setup.name));
            let mut run = attempt()?;
            for _ in 1..attempts {
                if is_valid(&run) {
                    break;
                }
                tracing::info!("{}, {}; trying again", setup.name, run.flaw().unwrap_or_default());
                run = attempt()?;
            }
            if !is_valid(&run) && may_slow_down {
                return Ok(None);
            } else if !is_valid(&run) {
                // The whole is invalid now, and more tries would only take time.
                attempts = 1;
            }
            results.add(self.scenario, nth, run);
            on_progress(done);
        }
        Ok(Some(results))
    }

    fn run(&self, setup: &Setup, seed: u64, scale: u32) -> Result<Run, Failure> {
        let (config, flows) = (self.config(setup, scale)?, setup.flows(seed));
        let hosts = workload::hosts_of(&flows);
        // Each sample wakes every host.
        let least_step = fabric::time(Duration::from_micros(500) * hosts.len() as u32 / scale);
        let network = Network::new(&hosts, setup.endpoint.mtu)?;
        let switch = Switch::new(&network, setup, seed, scale, self.capture.clone())?;
        let names = Vec::from_iter(hosts.iter().map(|host| format!("host {host}")));
        let groups = network
            .middle
            .run(|| Group::local(&names))?
            .map_err(Failure::to("connect the ranks"))?;

        let (flows, config, switch) = (&flows, &config, &switch);
        let rank = |mut group: Group, (&host, namespace): (&u32, &crate::Namespace)| {
            let job = Job {
                setup,
                seed,
                flows,
                scale,
                config,
                least_step,
                host,
                address: network::address(host).into(),
            };
            let (is_first, mut load, mut busiest) = (host == hosts[0], None, None);
            let outcome = namespace.run(|| {
                job.run(&mut group, |moment| match moment {
                    Moment::Start(origin) if is_first => {
                        switch.start(origin, Some(Cadence::new(setup, flows, least_step)));
                        load = Some(Load::measure(origin));
                    }
                    Moment::End => {
                        busiest = load.take().and_then(|load| load.busiest(Instant::now()))
                    }
                    Moment::Start(_) => {}
                })
            });
            Ok::<_, Failure>(outcome??.map(|outcome| (outcome, busiest)))
        };
        let outcomes: Vec<_> = thread::scope(|scope| {
            let ranks = groups.into_iter().zip(&network.hosts);
            let ranks =
                Vec::from_iter(ranks.map(|(group, host)| scope.spawn(move || rank(group, host))));
            ranks
                .into_iter()
                .map(|rank| rank.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        let mut outcomes = outcomes.into_iter().collect::<Result<Vec<_>, _>>()?;
        let (Outcome { mut seen, mut real, overflows }, busiest) =
            outcomes.swap_remove(0).expect("rank 0 gets the outcome");
        let mut tally = switch.conclude(&mut seen)?;
        tally.overflows = tally.overflows.saturating_add(overflows);
        real.invalid_because = pace::complaint(&tally, busiest).map(|symptom| {
            let better = scale.saturating_mul(2).max(pace::scale_for(setup));
            format!(
                "the CPU did not keep up: {symptom}; try --scale {better}, or a quieter machine"
            )
        });
        (real.valid, real.late_share, real.busiest_thread) =
            (real.invalid_because.is_none(), Some(tally.late_share), busiest);
        Ok(Run { real: Some(real), ..seen.conclude(setup, flows) })
    }
}
