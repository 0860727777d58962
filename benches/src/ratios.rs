//! `anyrdma perf` as a ratio to what bare AF_XDP does on the same kind of link.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use anyrdma_lab::{Host, Pair, Wiring};

use crate::Target::{self, AtLeast, AtMost};
use crate::{Args, quantile};

struct Case {
    /// The arguments of `perf`.
    perf: &'static str,
    /// The JSON key of our figure.
    key: &'static str,
    baseline: &'static str,
    target: Target,
}

const CASES: [Case; 5] = [
    Case {
        perf: "write --size 64K",
        key: "gbit_per_s",
        baseline: "xsk-crc-gbit",
        target: AtLeast(0.8),
    },
    Case {
        perf: "read --size 64K",
        key: "gbit_per_s",
        baseline: "xsk-crc-gbit",
        target: AtLeast(0.8),
    },
    Case {
        perf: "send --size 64K",
        key: "gbit_per_s",
        baseline: "xsk-crc-gbit",
        target: AtLeast(0.8),
    },
    Case { perf: "write --size 64", key: "msg_per_s", baseline: "xsk-rate", target: AtLeast(0.8) },
    Case {
        perf: "send --size 64 --lat",
        key: "rtt_us_p50",
        baseline: "xsk-rtt",
        target: AtMost(1.5),
    },
];

pub(crate) fn run(args: &Args) -> Result<bool> {
    let mut all_met = true;
    for case in CASES.iter().filter(|case| case.perf.contains(&args.filter)) {
        let (mut ours, mut bare) = (Vec::new(), Vec::new());
        for _ in 0..args.rounds {
            bare.push(baseline(args, case.baseline)?);
            ours.push(perf(args, case)?);
        }
        let detail =
            format!("{} {}, {} {}", case.key, spread(&mut ours), case.baseline, spread(&mut bare));
        all_met &= case.target.judge(
            case.perf,
            quantile(&mut ours, 0.5) / quantile(&mut bare, 0.5),
            &detail,
        );
    }
    Ok(all_met)
}

fn spread(samples: &mut [f64]) -> String {
    let [low, median, high] = [0.0, 0.5, 1.0].map(|share| quantile(samples, share));
    let digits = if median < 1000.0 { 2 } else { 0 };
    format!("{median:.digits$} ({low:.digits$} to {high:.digits$})")
}

/// The bare sink starts its clock at its first large batch, and gives no figure if it never sees one.
fn baseline(args: &Args, name: &str) -> Result<f64> {
    for _ in 0..10 {
        let output = Command::new(&args.baseline).arg(name).stderr(Stdio::inherit()).output();
        let output =
            output.with_context(|| format!("could not run {}", args.baseline.display()))?;
        ensure!(output.status.success(), "the baseline {name} failed");
        let figure = String::from_utf8_lossy(&output.stdout)
            .split_whitespace()
            .last()
            .and_then(|word| word.parse::<f64>().ok());
        if let Some(figure) = figure.filter(|figure| figure.is_normal()) {
            return Ok(figure);
        }
    }
    bail!("the baseline {name} keeps giving no figure")
}

/// Like the baseline: a fresh veth pair, one core a side, and a second and a half.
fn perf(args: &Args, case: &Case) -> Result<f64> {
    let pair = Pair::new(&Wiring::default())?;
    let on_core = |host: &Host, core: &str| {
        let mut command = host.namespace.command("taskset");
        command
            .args(["-c", core, "timeout", "20"])
            .arg(&args.anyrdma)
            .args(["perf", "--link", "xdp", "--json"]);
        command
    };
    let mut server =
        on_core(&pair.b, "1").arg("serve").stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    // The baseline waits as long, and the kernel tidies up after the last run in that time.
    std::thread::sleep(std::time::Duration::from_millis(600));
    let client = on_core(&pair.a, "0")
        .args(case.perf.split(' '))
        .args(["--seconds", "1.5", &pair.b.ipv4.to_string()])
        .stderr(Stdio::inherit())
        .output();
    ensure!(server.wait()?.success(), "perf serve failed");
    let report: serde_json::Value = serde_json::from_slice(&client?.stdout)?;
    report[case.key].as_f64().context("perf gave no figure")
}
