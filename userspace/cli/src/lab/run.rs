//! `anyrdma lab run`: a row for each variant, and then the verdicts.

use std::fs;
use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use anyrdma_lab::{Hosts, Mode, Results, Row};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{Common, table};
use crate::{Usage, output};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    common: Common,
    /// Try each variant with each value, as in workload.senders=4,16 or cc.g=0.01,0.1
    #[arg(long, value_name = "KEY=VALUE,...", help_heading = None)]
    sweep: Vec<String>,
    /// Run each variant with this many seeds. A verdict takes at least two
    #[arg(long, value_name = "COUNT", help_heading = None)]
    seeds: Option<String>,
    /// The figure that verdicts go by [default: fct_us_max]
    #[arg(long, value_name = "NAME", help_heading = None)]
    metric: Option<String>,
    /// Write results.json, results.csv and report.html there
    #[arg(long, value_name = "DIR", help_heading = None)]
    out: Option<PathBuf>,
    /// Simulations at once [default: one per core]
    #[arg(long, value_name = "COUNT", help_heading = None)]
    jobs: Option<NonZero<usize>>,
    /// Use real endpoints in namespaces, joined by the fabric model in real time
    #[arg(long, help_heading = "Real packets")]
    live: bool,
    /// Use the hosts in this file and their own fabric. Start the same command on each
    #[arg(long, value_name = "FILE", conflicts_with_all = ["live", "scale"], help_heading = "Real packets")]
    hosts: Option<PathBuf>,
    /// This process's place in that file, from 0 [default: by its address, or from mpirun or srun]
    #[arg(long, value_name = "NUMBER", requires = "hosts", help_heading = "Real packets")]
    rank: Option<usize>,
    /// The TCP port on which the first of those hosts waits for the others
    #[arg(long, value_name = "NUMBER", default_value_t = Hosts::PORT, requires = "hosts", help_heading = "Real packets")]
    port: u16,
    /// The interface on those hosts [default: the one toward the others]
    #[arg(long, value_name = "NAME", requires = "hosts", help_heading = "Real packets")]
    iface: Option<String>,
}

pub(super) fn run(args: &Args, json: bool) -> Result<()> {
    let Common { scale, link, capture, config, .. } = &args.common;
    let is_for_real = scale.is_some() || link.is_some() || capture.is_some() || config.is_some();
    if is_for_real && !args.live && args.hosts.is_none() {
        bail!(Usage(
            "--scale, --link, --capture and --config are for real packets; add --live".to_owned()
        ));
    }
    let hosts = args.hosts.as_ref().map(|file| Hosts::load(file, args.rank)).transpose()?;
    let scenario = args.common.load(|choices| {
        let keys = [("seeds", &args.seeds), ("metric", &args.metric)];
        choices.set.extend(
            keys.iter().filter_map(|(key, value)| Some(format!("{key}={}", value.as_ref()?))),
        );
        (choices.sweeps, choices.real_hosts) =
            (args.sweep.clone(), hosts.as_ref().map(Hosts::count));
    })?;
    let reports = hosts.as_ref().is_none_or(Hosts::is_first);
    // Before the wait, and not after it.
    if let Some(out) = args.out.as_ref().filter(|_| reports) {
        fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    }

    let bar =
        if reports { ProgressBar::new(scenario.runs() as u64) } else { ProgressBar::hidden() };
    let bar =
        bar.with_style(ProgressStyle::with_template("{bar:40} {pos} of {len} runs, {eta} to go")?);
    let bar = bar.with_finish(ProgressFinish::AndClear);
    bar.tick();
    let on_progress = move |done: usize| bar.set_position(done as u64);
    let mut results = if let Some(mut hosts) = hosts {
        let mut config = args.common.options()?.config;
        (hosts.port, config.iface) = (args.port, args.iface.clone().or(config.iface));
        let Some(results) = scenario.run_on(&hosts, &config, on_progress)? else { return Ok(()) };
        results
    } else if args.live {
        scenario.run_live(&args.common.options()?, on_progress)?
    } else {
        let jobs = args.jobs.or(std::thread::available_parallelism().ok());
        scenario.simulate(jobs.map_or(1, NonZero::get), on_progress)
    };
    results.build.commit = option_env!("ANYRDMA_COMMIT").map(str::to_owned);

    // Neither a full disk nor a closed pipe loses the other copy.
    let saved = args.out.as_ref().map(|out| results.save(out)).transpose();
    let printed = if json { output::json(&results.rows()) } else { print(&results) };
    saved?;
    if let Some(out) = args.out.as_ref().filter(|_| !json) {
        output::note(format_args!("The report is {}", out.join("report.html").display()));
    }
    let flaws = results.flaws();
    ensure!(flaws.is_empty(), "{}", flaws.join("\n"));
    printed
}

fn print(results: &Results) -> Result<()> {
    let rows = results.rows();
    let name = |row: &Row<'_>| {
        format!(
            "{}{}",
            row.variant,
            if row.real.is_some_and(|real| !real.valid) { " (invalid)" } else { "" }
        )
    };
    table(&[vec![("variant", rows.iter().map(name).collect())], Row::columns(&rows)].concat(), 1)?;
    if let Some(real) = rows[0].real {
        let runs = results.variants.iter().flat_map(|variant| &variant.runs);
        let verified: u64 = runs.filter_map(|run| Some(run.real.as_ref()?.verified_bytes)).sum();
        let pace = match (results.mode, real.scale) {
            (Mode::Live, scale @ 2..) => {
                format!(", {scale} times slower than the scenario, whose units these are")
            }
            _ => String::new(),
        };
        output::line(format_args!(
            "\nReal packets on {}{pace}. {verified} bytes were verified.",
            real.link
        ))?;
    }
    let comparisons = results.comparisons();
    if comparisons.is_empty() {
        return Ok(());
    }
    output::line("")?;
    super::compare::print(&comparisons, true)
}
