//! `anyrdma lab compare`: two saved runs, variant by variant.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use anyrdma_lab::{Comparison, Metric, Results};
use anyrdma_protocol::text;

use super::table;
use crate::output;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The directory that `lab run --out` has written, or its results.json
    old: PathBuf,
    /// The same for the run that is in question
    new: PathBuf,
    /// The figure to go by [default: the old run's]
    #[arg(long, value_name = "NAME")]
    metric: Option<Metric>,
    /// How much worse a variant may be shown to be, and still pass
    #[arg(long, value_name = "PERCENT", default_value = "2%", value_parser = percentage)]
    tolerance: f64,
}

/// A bare 0.5 could be either half or half a percent.
fn percentage(text: &str) -> Result<f64, &'static str> {
    let share = text::scaled(text, &[("%", 0.01)]).or((text == "0").then_some(0.0));
    share.filter(|share| *share >= 0.0).ok_or("write it with its sign, as in 5%")
}

pub(super) fn run(args: &Args, json: bool) -> Result<()> {
    let (old, new) = (Results::load(&args.old)?, Results::load(&args.new)?);
    for change in new.changes_since(&old) {
        output::note(format_args!("note: {change}"));
    }
    let comparisons = new.since(&old, args.metric.unwrap_or(old.metric));
    let printed = if json { output::json(&comparisons) } else { print(&comparisons, false) };
    for found in comparisons
        .iter()
        .filter(|found| found.is_suspect(args.tolerance) && found.interval.is_some())
    {
        output::note(format_args!(
            "warning: {:?} looks worse, but its runs vary too much to tell; use more seeds",
            found.variant
        ));
    }
    let regressions =
        comparisons.iter().filter(|found| found.is_regression(args.tolerance)).map(|found| {
            let claim =
                if found.interval.is_some() { "has regressed" } else { "may have regressed" };
            format!("{:?} {claim}: {}", found.variant, found.evidence().escape_debug())
        });
    let regressions = Vec::from_iter(regressions);
    ensure!(regressions.is_empty(), "{}", regressions.join("\n"));
    printed
}

pub(super) fn print(comparisons: &[Comparison], names_baselines: bool) -> Result<()> {
    let column = |cell: fn(&Comparison) -> String| Vec::from_iter(comparisons.iter().map(cell));
    let change = format!("change in {} (95% confidence)", comparisons[0].metric);
    let mut columns = vec![
        ("variant", column(|found| found.variant.clone())),
        ("against", column(|found| found.baseline.clone())),
        ("verdict", column(|found| found.verdict.to_string())),
        (&change, column(Comparison::evidence)),
    ];
    columns.retain(|column| names_baselines || column.0 != "against");
    table(&columns, columns.len())
}
