//! `anyrdma lab`: runs a scenario's variants, and prints a row for each.

use std::fs;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use anyrdma::Config;
use anyrdma_lab::{Plugins, Row, Scenario};

use crate::{Usage, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Simulate every variant of a scenario
    Run(Run),
}

#[derive(clap::Args)]
struct Run {
    /// A TOML file, such as configs/scenarios/incast.toml
    scenario: PathBuf,
    /// Change a key in every variant, as in workload.senders=127
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Run only this variant, which may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    variant: Vec<String>,
    /// Also write results.json there, with every seed, every flow and the rate over time
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Simulations at once [default: one per core]
    #[arg(long, value_name = "COUNT")]
    jobs: Option<NonZero<usize>>,
    #[arg(long, hide = true)]
    live: bool,
}

pub(crate) fn run(Args { command: Command::Run(args) }: &Args, json: bool) -> Result<()> {
    if args.live {
        bail!(Usage("this version only simulates; leave out --live".to_owned()));
    }
    let Config { algorithms, path_policies, .. } = Config::default();
    let scenario = Scenario::load(
        &args.scenario,
        &args.set,
        &args.variant,
        &Plugins { algorithms, path_policies },
    );
    let scenario = scenario.map_err(|error| Usage(error.to_string()))?;
    // Before the wait, and not after it.
    if let Some(out) = &args.out {
        fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    }
    let results = scenario
        .simulate(args.jobs.or(std::thread::available_parallelism().ok()).map_or(1, NonZero::get));
    let rows: Vec<_> = results.iter().map(|variant| variant.row()).collect();
    if let Some(out) = &args.out {
        save(&out.join("results.json"), &serde_json::to_vec(&results)?)?;
    }
    if json {
        output::json(&rows)?;
    } else {
        print(&rows)?;
    }
    let unfinished = Vec::from_iter(results.iter().filter_map(|variant| variant.problem()));
    ensure!(unfinished.is_empty(), "{}", unfinished.join("\n"));
    Ok(())
}

/// An earlier file stays whole until the new one is.
fn save(file: &Path, bytes: &[u8]) -> Result<()> {
    let partial = file.with_extension("partial");
    let saved = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, file));
    saved.with_context(|| format!("cannot write {}", file.display()))
}

fn print(rows: &[Row<'_>]) -> Result<()> {
    let width = rows.iter().map(|row| row.variant.chars().count()).fold(7, usize::max);
    let has_victims = rows.iter().any(|row| row.figures.victim_fct_us_p99.is_some());
    let victims = |text: &str| if has_victims { format!("{text:>12}") } else { String::new() };
    let or_dash = |figure: Option<f64>, digits: usize| {
        figure.map_or("-".to_owned(), |figure| format!("{figure:.digits$}"))
    };
    output::line(format_args!(
        "{:width$}    ideal us     last us      p99 us{}   Gbit/s  busy  Jain  queue KiB   packets   resent    marks    trims    drops",
        "variant",
        victims("victims p99")
    ))?;
    rows.iter().try_for_each(|Row { variant, figures: row, .. }| {
        output::line(format_args!(
            "{variant:width$}{:12.1}{:>12}{:>12}{}{:9.1}{:6.2}{:>6}{:11.0}{:10}{:9}{:9}{:9}{:9}",
            row.ideal_us,
            or_dash(row.fct_us_max, 1),
            or_dash(row.fct_us_p99, 1),
            victims(&or_dash(row.victim_fct_us_p99, 1)),
            row.gbit_per_s,
            row.utilisation,
            or_dash(row.jain, 2),
            row.queue_bytes_mean / 1024.0,
            row.data_packets,
            row.retransmits,
            row.marks,
            row.trims,
            row.drops,
        ))
    })
}
