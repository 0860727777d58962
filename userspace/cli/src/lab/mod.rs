//! `anyrdma lab`: compares a scenario's variants, or keeps its fabric up for other programs.

mod compare;
mod run;
mod standing;

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Result, bail};
use anyrdma::Config;
use anyrdma_lab::{Choices, LiveOptions, Plugins, Scenario};

use crate::{Usage, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run every variant of a scenario, simulated or with real packets, and say which is better
    Run(run::Args),
    /// Compare two saved runs, and fail if the new one is worse
    Compare(compare::Args),
    /// Keep a scenario's fabric running, with a namespace for each host
    Up(standing::Up),
    /// Run a command on one host of that fabric, with our verbs device
    Exec(standing::Exec),
    /// Stop that fabric and all that runs on it, also after a crash
    Down(standing::Name),
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    match &args.command {
        Command::Run(args) => run::run(args, json),
        Command::Compare(args) => compare::run(args, json),
        Command::Up(args) => standing::up(args, json),
        Command::Exec(args) => standing::exec(args),
        Command::Down(args) => standing::down(args, json),
    }
}

/// What `run` and `up` have in common.
#[derive(clap::Args)]
struct Common {
    /// A TOML file, such as configs/scenarios/incast.toml, or the results.json of a run to repeat
    scenario: PathBuf,
    /// Change a key in every variant, as in workload.senders=127
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Keep only these variants
    #[arg(long, value_name = "NAME,...")]
    variant: Vec<String>,
    /// Congestion algorithms, in place of the file's variants or on each --variant
    #[arg(long, value_name = "NAME,...")]
    cc: Vec<String>,
    /// Path policies, on each variant
    #[arg(long, value_name = "NAME,...")]
    paths: Vec<String>,
    /// Run a live fabric this many times slower than the scenario says [default: as the machine needs]
    #[arg(long, value_name = "FACTOR", help_heading = "Real packets")]
    scale: Option<NonZero<u32>>,
    /// The link: auto, xdp or udp [default: on a live fabric, xdp if that is allowed]
    #[arg(long, value_name = "NAME", help_heading = "Real packets")]
    link: Option<String>,
    /// Record the frames that leave a live fabric, or with --hosts this rank's last run, in a pcap file
    #[arg(long, value_name = "FILE", help_heading = "Real packets")]
    capture: Option<PathBuf>,
    /// Read the endpoints' other settings from a TOML file
    #[arg(long, value_name = "FILE", help_heading = "Real packets")]
    config: Option<PathBuf>,
}

impl Common {
    fn load(&self, more: impl FnOnce(&mut Choices)) -> Result<Scenario> {
        let (Config { algorithms, path_policies, .. }, mut choices) =
            (Config::default(), Choices::default());
        (choices.set, choices.variants) = (self.set.clone(), self.variant.clone());
        (choices.cc, choices.paths) = (self.cc.clone(), self.paths.clone());
        more(&mut choices);
        Ok(Scenario::load(&self.scenario, &choices, &Plugins { algorithms, path_policies })?)
    }

    fn options(&self) -> Result<LiveOptions> {
        let mut options = LiveOptions::default();
        options.config = Config::load(self.config.as_deref())?;
        self.link.iter().try_for_each(|link| options.config.set("link", link))?;
        if options.config.named_memory().is_some() {
            bail!(Usage(
                "the lab measures a network, which shm would bypass; use --link xdp or udp"
                    .to_owned()
            ));
        }
        options.config.capture = self.capture.clone().or(options.config.capture);
        (options.scale, options.capture) = (self.scale, options.config.capture.clone());
        Ok(options)
    }
}

/// Prints columns under their headings, the first `names` of them to the left.
fn table(columns: &[(&str, Vec<String>)], names: usize) -> Result<()> {
    let cells = |(heading, cells): &(&str, Vec<String>)| {
        // A saved name may have anything in it, and a terminal would obey some of that.
        let plain = cells.iter().map(|cell| cell.replace(char::is_control, "?"));
        Vec::from_iter(std::iter::once((*heading).to_owned()).chain(plain))
    };
    let columns = Vec::from_iter(columns.iter().map(cells));
    (0..columns[0].len()).try_for_each(|row| {
        let cells = columns.iter().enumerate().map(|(nth, column)| {
            let (cell, width) =
                (&column[row], column.iter().map(|cell| cell.chars().count()).max().unwrap_or(0));
            if nth < names { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        });
        output::line(Vec::from_iter(cells).join("  ").trim_end())
    })
}
