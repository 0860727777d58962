//! The `anyrdma` command. It exits with 0 on success, 1 on failure, and 2 on bad usage or settings.

#![forbid(unsafe_code)]

mod cp;
mod decode;
mod demo;
mod doctor;
mod endpoint_args;
mod lab;
mod manual;
mod output;
mod perf;
mod probe;
mod run;
mod tcp;
mod top;

use std::io;
use std::process::ExitCode;

use clap::{ArgAction, Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// RDMA on an ordinary network interface
///
/// anyrdma is a RoCEv2 and Unified Bus device inside your own process. It needs no RDMA NIC, kernel
/// module, daemon or root. To begin, try `anyrdma demo`, or `anyrdma run -- ibv_devinfo`.
///
/// The exit status is 0 on success, 1 on failure, and 2 on bad usage or settings.
#[derive(Parser)]
#[command(name = "anyrdma", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON on stdout, and nothing else there
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
    /// Log more on stderr: -v for set-up, -vv for details and the XDP program's log
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Output")]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Run an unmodified verbs program on our device, and exit with its status
    Run(run::Args),
    /// Run verified transfers on this host, in new network namespaces where that is allowed
    Demo(demo::Args),
    /// Measure throughput or latency between two hosts
    Perf(perf::Args),
    /// Copy a file to another host, and succeed only once it is verified, synced and in place there
    Cp(cp::Args),
    /// Compare congestion algorithms and path policies on a modelled fabric, simulated or live, or on a real one
    Lab(lab::Args),
    /// Check this host, and the way to a peer, and say how to mend what is wrong
    Doctor(doctor::Args),
    /// Measure the fabric between hosts, and weigh the evidence for each cause of slowness
    Probe(probe::Args),
    /// Show what every endpoint on this host is doing, live
    Top(top::Args),
    /// Print the RoCEv2 and Unified Bus packets of a pcap or pcapng file, and check their ICRCs
    Decode(decode::Args),
    /// Print the script that completes this command in a shell
    Completions(manual::CompletionsArgs),
    /// Write a man page for this command and for each subcommand
    Man(manual::ManArgs),
}

/// The command line asks for something that cannot be done.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

fn main() -> ExitCode {
    let cli = Cli::parse();
    start_logging(cli.verbose);
    let outcome = match cli.command {
        Command::Run(args) => run::run(&args, cli.verbose),
        Command::Demo(args) => demo::run(&args, cli.json),
        Command::Perf(args) => perf::run(&args, cli.json),
        Command::Cp(args) => cp::run(&args, cli.json),
        Command::Lab(args) => lab::run(&args, cli.json),
        Command::Doctor(args) => doctor::run(&args, cli.json),
        Command::Probe(args) => probe::run(&args, cli.json),
        Command::Top(args) => top::run(&args, cli.json),
        Command::Decode(args) => decode::run(&args, cli.json),
        Command::Completions(args) => manual::completions(&args, cli.json),
        Command::Man(args) => manual::man(&args),
    };
    match outcome {
        Err(error) if !error.is::<output::ReaderGone>() => {
            output::note(format_args!("anyrdma: {error:#}"));
            let is_usage = error.is::<Usage>()
                || error.is::<anyrdma_lab::Mistake>()
                || error
                    .downcast_ref::<anyrdma_lab::Failure>()
                    .is_some_and(|failure| failure.is_mistake)
                || error.downcast_ref().is_some_and(anyrdma::Error::is_configuration);
            let usual = if is_usage { 2 } else { 1 };
            ExitCode::from(error.downcast_ref().map_or(usual, run::NotStarted::status))
        }
        _ => ExitCode::SUCCESS,
    }
}

fn start_logging(verbosity: u8) {
    let level = |verbosity: u8| {
        [Level::WARN, Level::INFO, Level::DEBUG]
            .get(usize::from(verbosity))
            .copied()
            .unwrap_or(Level::TRACE)
    };
    // The loader describes every relocation, which is rarely what someone is looking for.
    let filter = Targets::new()
        .with_default(level(verbosity))
        .with_target("aya", level(verbosity.saturating_sub(1)));
    let lines = tracing_subscriber::fmt().with_writer(io::stderr).with_max_level(level(verbosity));
    lines.log_internal_errors(false).with_target(false).without_time().finish().with(filter).init();
}
