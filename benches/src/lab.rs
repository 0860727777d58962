//! The live lab: how well it agrees with the simulator, what spraying gains in it, and what it costs.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{Args, Target, perftest, quantile};

fn lab(args: &Args, arguments: &str) -> Command {
    let mut command = Command::new(&args.anyrdma);
    command.arg("lab").args(arguments.split_whitespace()).stderr(Stdio::inherit());
    command
}

fn printed(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(String::from_utf8(output.stdout)?)
}

pub(crate) fn run(args: &Args) -> Result<bool> {
    let rows = |scenario: &str, mode: &str| {
        let (mut run, start) = (
            lab(args, &format!("run configs/scenarios/{scenario}.toml --json {mode}")),
            Instant::now(),
        );
        anyhow::Ok((
            serde_json::from_str::<Vec<Value>>(&printed(&mut run)?)?,
            start.elapsed().as_secs_f64(),
        ))
    };
    let mut all_met = true;
    for scenario in ["agreement", "live-incast"] {
        let ((simulated, quick), (live, slow)) = (rows(scenario, "")?, rows(scenario, "--live")?);
        for (simulated, live) in simulated.iter().zip(&live) {
            let [model, real] =
                [simulated, live].map(|row| row["fct_us_max"].as_f64().unwrap_or(f64::NAN) / 1e3);
            let name = format!(
                "lab: {}, % off the simulator",
                live["variant"].as_str().unwrap_or_default()
            );
            let detail = format!(
                "{real:.0} ms live at scale {}, {model:.0} simulated; medians",
                live["scale"]
            );
            all_met &=
                Target::AtMost(20.0).judge(&name, 100.0 * (real / model - 1.0).abs(), &detail);
        }
        if scenario == "live-incast" {
            all_met &= Target::AtMost(30.0).judge("lab: live-incast.toml simulated, s", quick, "");
            all_met &= Target::AtMost(120.0).judge("lab: live-incast.toml live, s", slow, "");
        }
    }
    let name = format!("--name bench-{}", std::process::id());
    printed(&mut lab(args, &format!("up configs/scenarios/four-paths.toml --detach {name}")))?;
    let gain = spraying(args, &name);
    printed(&mut lab(args, &format!("down {name}")))?;
    Ok(all_met & gain?)
}

fn spraying(args: &Args, name: &str) -> Result<bool> {
    let megabits = |paths: &str| {
        let on = |host: u32, peer: &str| {
            let mut exec = lab(
                args,
                &format!("exec {name} {host} -- timeout 60 ib_write_bw -F -n 300 {peer}"),
            );
            exec.env("ANYRDMA_PATHS", paths);
            exec
        };
        let mut server = on(0, "").stdout(Stdio::null()).spawn()?;
        std::thread::sleep(Duration::from_millis(600));
        let table = printed(&mut on(1, "198.18.0.1"));
        server.wait()?;
        // Its megabytes are MiB.
        anyhow::Ok(
            perftest::column(&table?, 3).context("ib_write_bw gave no figure")? * 8.0 * 1.048_576,
        )
    };
    let rounds =
        (0..args.rounds.min(5)).map(|_| Ok((megabits("two-choice")?, megabits("single")?)));
    let (mut sprayed, mut single): (Vec<_>, Vec<_>) = rounds.collect::<Result<_>>()?;
    let (sprayed, single) = (quantile(&mut sprayed, 0.5), quantile(&mut single, 0.5));
    let detail = format!("{sprayed:.0} Mbit/s sprayed, {single:.0} on one path");
    Ok(Target::AtLeast(3.0).judge("lab: ib_write_bw on four paths", sprayed / single, &detail))
}
