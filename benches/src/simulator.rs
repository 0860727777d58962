//! What the largest scenario that we ship costs to simulate.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::{Args, Target};

const RUN: &str =
    "lab run configs/scenarios/permutation.toml --set fabric.hosts=1024 --jobs 1 --variant";

pub(crate) fn run(args: &Args) -> Result<bool> {
    let mut all_met = true;
    for variant in ["eqds", "nscc", "single"] {
        // A run that asks for more memory than its target fails.
        let mut command = Command::new("prlimit");
        command
            .arg(format!("--as={}", 512 << 20))
            .arg(&args.anyrdma)
            .args(RUN.split(' '))
            .arg(variant);
        let start = Instant::now();
        ensure!(command.stdout(Stdio::null()).status()?.success(), "the simulation failed");
        let name = format!("simulator: 1,024 hosts, {variant}, s");
        all_met &= Target::AtMost(18.0).judge(
            &name,
            start.elapsed().as_secs_f64(),
            "on one core, within 512 MiB",
        );
    }
    Ok(all_met)
}
