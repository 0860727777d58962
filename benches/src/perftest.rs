//! Debian's perftest through `anyrdma run`, on a fresh veth pair and with no CPU pinning.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use anyrdma_lab::{Host, Pair, Wiring};

use crate::Args;

/// What perftest reports.
#[derive(Clone, Copy)]
pub(crate) enum Figure {
    Gbit,
    /// Messages a second.
    Rate,
    RoundTrip,
    /// For a ping-pong it halves the round trip.
    HalfTrip,
}

pub(crate) fn measure(args: &Args, link: &str, command: &str, figure: Figure) -> Result<f64> {
    let pair = Pair::new(&Wiring::default())?;
    let count = if matches!(figure, Figure::Rate) { "2000000" } else { "20000" };
    let on = |host: &Host| {
        let mut run = host.namespace.command("timeout");
        run.arg("60").arg(&args.anyrdma).args(["run", "--link", link, "--"]);
        run.args(command.split(' ')).args(["-n", count, "-F", "--report_gbits"]);
        run
    };
    let mut server = on(&pair.b).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    // As long as the baseline waits.
    std::thread::sleep(Duration::from_millis(600));
    let client = on(&pair.a).arg(pair.b.ipv4.to_string()).output();
    let (is_served, client) = (server.wait()?.success(), client?);
    let table = String::from_utf8([client.stdout, client.stderr].concat())?;
    ensure!(is_served, "the server of {command} failed; its client printed:\n{table}");
    // The columns are the average bandwidth, and the message rate or the median latency.
    let (column, factor) = match figure {
        Figure::Gbit => (3, 1.0),
        Figure::Rate => (4, 1e6),
        Figure::RoundTrip => (4, 1.0),
        Figure::HalfTrip => (4, 2.0),
    };
    let value = self::column(&table, column);
    Ok(factor * value.with_context(|| format!("{command} gave no figure:\n{table}"))?)
}

/// A figure from the first row of perftest's table.
pub(crate) fn column(table: &str, nth: usize) -> Option<f64> {
    let row = table.lines().skip_while(|line| !line.contains("#bytes")).nth(1)?;
    row.split_whitespace().nth(nth)?.parse().ok()
}
