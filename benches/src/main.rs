//! Measures anyrdma against its speed targets. Run it with `make bench`, on a quiet machine.

#![forbid(unsafe_code)]

mod crowd;
mod fairness;
mod held;
mod idle;
mod lab;
mod mpi;
mod perftest;
mod ratios;
mod simulator;
mod telemetry;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use clap::Parser;

#[derive(Parser)]
struct Args {
    /// Run only the benchmarks whose names contain this
    #[arg(default_value = "")]
    filter: String,
    /// Runs of each benchmark and its baseline, in alternation
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The command under test
    #[arg(long, default_value = "target/release/anyrdma")]
    anyrdma: PathBuf,
    /// The script that measures the bare link
    #[arg(long, default_value = "benches/baselines/baseline")]
    baseline: PathBuf,
}

/// Whether the table has a line.
static HAS_JUDGED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    /// Prints a line of the table, and returns whether `figure` meets the target.
    fn judge(self, name: &str, figure: f64, detail: &str) -> bool {
        let (is_met, bound) = match self {
            Self::AtLeast(bound) => (figure >= bound, format!(">= {bound}")),
            Self::AtMost(bound) => (figure <= bound, format!("<= {bound}")),
        };
        println!(
            "{name:<56}{figure:>9.2}  {bound:<9}{:<8}{detail}",
            if is_met { "met" } else { "MISSED" }
        );
        HAS_JUDGED.store(true, Ordering::Relaxed);
        is_met
    }

    /// The same for the median of ratios, each from a run and its counterpart.
    fn judge_pairs(self, name: &str, ratios: &mut [f64], counterpart: &str) -> bool {
        let [low, median, high] = [0.25, 0.5, 0.75].map(|share| quantile(ratios, share));
        let count = ratios.len();
        let detail = format!(
            "of {counterpart}, over {count} pairs of runs (quartiles {low:.3} and {high:.3})"
        );
        self.judge(name, median, &detail)
    }
}

/// The value below which `share` of the samples lie.
fn quantile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples
        .get((samples.len().saturating_sub(1) as f64 * share).round() as usize)
        .copied()
        .unwrap_or(f64::NAN)
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    println!("{:<56}{:>9}  target", "benchmark", "result");
    let mut all_met = ratios::run(&args)?;
    if "fairness".contains(&args.filter) {
        all_met &= fairness::run()?;
    }
    if "crowd".contains(&args.filter) {
        all_met &= crowd::run()?;
    }
    if "ub held".contains(&args.filter) {
        all_met &= held::run()?;
    }
    if "telemetry".contains(&args.filter) {
        all_met &= telemetry::run()?;
    }
    if "simulator".contains(&args.filter) {
        all_met &= simulator::run(&args)?;
    }
    if "lab".contains(&args.filter) {
        all_met &= lab::run(&args)?;
    }
    if "idle".contains(&args.filter) {
        all_met &= idle::run(&args)?;
    }
    ensure!(
        HAS_JUDGED.load(Ordering::Relaxed),
        "the filter {:?} selects no benchmark; try one word of a name, such as write or idle",
        args.filter
    );
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
