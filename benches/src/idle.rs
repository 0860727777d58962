//! What an endpoint costs while nothing happens.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use anyrdma_lab::{Pair, Wiring};

use crate::{Args, Target};

const PERIOD: Duration = Duration::from_secs(5);

pub(crate) fn run(args: &Args) -> Result<bool> {
    let pair = Pair::new(&Wiring::default())?;
    let mut server = pair
        .b
        .namespace
        .command(&args.anyrdma)
        .args(["perf", "serve", "--link", "xdp"])
        .stderr(Stdio::piped())
        .spawn()?;
    // Its first line says that the endpoint is open.
    let ready = server.stderr.take().map(|stderr| BufReader::new(stderr).lines().next());
    let measured = ready.flatten().context("perf serve did not start").and_then(|line| {
        let line = line?;
        measure(server.id()).with_context(|| format!("perf serve said: {line}"))
    });
    server.kill()?;
    server.wait()?;
    let (cpu_percent, peak_mib) = measured?;
    let cpu = Target::AtMost(1.0).judge(
        "idle: % of a core",
        cpu_percent,
        &format!("all threads, over {PERIOD:?}"),
    );
    Ok(cpu
        & Target::AtMost(64.0).judge(
            "idle: MiB",
            peak_mib,
            "peak resident memory, start-up included",
        ))
}

fn measure(process: u32) -> Result<(f64, f64)> {
    let first_number = |text: &str| {
        text.split_whitespace()
            .find_map(|word| word.parse::<f64>().ok())
            .context("unexpected text in /proc")
    };
    let cpu_nanos = || -> Result<f64> {
        let threads = fs::read_dir(format!("/proc/{process}/task"))?;
        threads
            .map(|thread| first_number(&fs::read_to_string(thread?.path().join("schedstat"))?))
            .sum()
    };
    let before = cpu_nanos()?;
    std::thread::sleep(PERIOD);
    let cpu_percent = (cpu_nanos()? - before) / PERIOD.as_nanos() as f64 * 100.0;
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let peak_kib = first_number(status.split_once("VmHWM:").unwrap_or_default().1)?;
    Ok((cpu_percent, peak_kib / 1024.0))
}
