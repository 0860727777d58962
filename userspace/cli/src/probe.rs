//! `anyrdma probe`: measures the fabric between hosts, and weighs what may be wrong with it.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use anyrdma::Config;
use anyrdma_lab::probe::{Confidence, Probe, ProbeOptions, Progress, Standing};
use anyrdma_lab::{Choices, Hosts, Plugins, Scenario};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::endpoint_args::EndpointArgs;
use crate::{Usage, output};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("fabric").required(true))]
pub(crate) struct Args {
    /// A file with a name or an address on each line. Start the same command on all of them
    #[arg(long, value_name = "FILE", group = "fabric")]
    hosts: Option<PathBuf>,
    /// This process's line in that file, from 0 [default: by this host's address, or as mpirun or srun says]
    #[arg(long, value_name = "NUMBER", requires = "hosts")]
    rank: Option<usize>,
    /// The TCP port on which the first host waits for the others
    #[arg(long, value_name = "NUMBER", default_value_t = Hosts::PORT, requires = "hosts")]
    port: u16,
    /// How long it waits, before it goes on without them [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = time, requires = "hosts")]
    wait: Option<Duration>,
    /// Probe a scenario's fabric on virtual time, in place of real hosts
    #[arg(long, value_name = "SCENARIO", group = "fabric")]
    simulate: Option<PathBuf>,
    /// Its variant [default: the first]
    #[arg(long, value_name = "NAME", requires = "simulate")]
    variant: Option<String>,
    /// Change one of its keys, as in fabric.hosts=64
    #[arg(long, value_name = "KEY=VALUE", requires = "simulate")]
    set: Vec<String>,
    /// How long each measurement should take [default: 100ms, or 16 simulated round trips]
    #[arg(long, value_name = "TIME", value_parser = time)]
    window: Option<Duration>,
    /// For the order of the pairs [default: any, or the scenario's]
    #[arg(long, value_name = "NUMBER")]
    seed: Option<u32>,
    /// Where the first host writes probe.json and probe.html
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    #[command(flatten)]
    endpoint: EndpointArgs,
}

fn time(text: &str) -> Result<Duration, &'static str> {
    anyrdma_protocol::text::duration(text)
        .filter(|time| !time.is_zero())
        .ok_or(anyrdma_protocol::text::DURATION)
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    if args.simulate.is_some() && args.endpoint.names_a_file() {
        bail!(Usage(
            "--capture and --config are for real packets; leave them out, or use --hosts"
                .to_owned()
        ));
    }
    let mut options = ProbeOptions::default();
    (options.window, options.seed, options.wait) =
        (args.window, args.seed, args.wait.unwrap_or(options.wait));
    let hosts = args.hosts.as_ref().map(|file| Hosts::load(file, args.rank)).transpose()?;
    let reports = hosts.as_ref().is_none_or(Hosts::is_first);
    // Before the wait, and not after it.
    if reports {
        fs::create_dir_all(&args.out)
            .with_context(|| format!("cannot create {}", args.out.display()))?;
    }
    let bar = if reports { ProgressBar::new(1) } else { ProgressBar::hidden() };
    let bar = bar
        .with_style(ProgressStyle::with_template("{bar:40} {msg}")?)
        .with_finish(ProgressFinish::AndClear);
    let on_progress = move |Progress { phase, done, expected, .. }| {
        bar.set_length(expected as u64);
        bar.set_position(done as u64);
        bar.set_message(format!("{phase:?}"));
    };
    let probe = match (hosts, &args.simulate) {
        (Some(mut hosts), _) => {
            hosts.port = args.port;
            hosts.probe(&config(args)?, &options, on_progress)?
        }
        (None, Some(file)) => Some(scenario(args, file)?.probe(&options, on_progress)?),
        (None, None) => unreachable!("clap requires one of the two"),
    };
    let Some(probe) = probe else { return Ok(()) };
    // Neither a full disk nor a closed pipe loses the other copy.
    let saved = probe.save(&args.out);
    let printed = if json { output::json(&probe) } else { print(&probe) };
    saved?;
    if !json {
        output::note(format_args!("The report is {}", args.out.join("probe.html").display()));
    }
    printed
}

fn config(args: &Args) -> Result<Config> {
    let config = args.endpoint.resolve()?;
    config.check_for_roce()?;
    if config.named_memory().is_some() {
        return Err(Usage(
            "the probe measures a network, which shm would bypass; use --link xdp or udp"
                .to_owned(),
        )
        .into());
    }
    Ok(config)
}

fn scenario(args: &Args, file: &std::path::Path) -> Result<Scenario> {
    let (Config { algorithms, path_policies, .. }, mut choices) =
        (Config::default(), Choices::default());
    // The scenario says which of an endpoint's settings it has, too.
    let given = args.endpoint.given().map(|(key, value)| format!("{key}={value}"));
    choices.set = args.set.iter().cloned().chain(given).collect();
    choices.variants = args.variant.iter().cloned().collect();
    Ok(Scenario::load(file, &choices, &Plugins { algorithms, path_policies })?)
}

fn print(probe: &Probe) -> Result<()> {
    let hosts = &probe.measurements.hosts;
    output::line(format_args!(
        "{} A healthy pair gets {:.3} Gbit/s.",
        probe.headline(),
        probe.reference / 1e9
    ))?;
    for (host, gap) in hosts.iter().filter_map(|host| Some((host.address, host.gap.as_ref()?))) {
        output::line(format_args!(
            "Gap: {host} is not fully measured: {}",
            gap.replace(char::is_control, "?")
        ))?;
    }
    for row in probe.evidence.iter().filter(|row| row.confidence > Confidence::None) {
        output::line(format_args!("\n{:<8}{}", row.confidence, row.cause))?;
        row.support.iter().try_for_each(|text| output::line(format_args!("      + {text}")))?;
        row.counter_evidence
            .iter()
            .try_for_each(|text| output::line(format_args!("      - {text}")))?;
    }
    for pair in probe.retested.iter().filter(|pair| pair.standing != Standing::Fine) {
        let [from, to] = [pair.from, pair.to].map(|rank| hosts[rank as usize].address);
        output::line(format_args!("{from} to {to}: {}", pair.standing))?;
    }
    Ok(())
}
