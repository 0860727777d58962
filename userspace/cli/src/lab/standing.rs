//! `anyrdma lab up`, `exec` and `down`: a fabric that stays up for other programs.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use anyrdma_lab::{Lab, Standing, Tally};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::Common;
use crate::{Usage, output, run};

/// How long `exec` waits for an `up` that was started just before it.
const HEAD_START: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(10);
/// Tells the process that `--detach` starts that it is the one to stay.
const DETACHED: &str = "ANYRDMA_LAB_DETACHED";

#[derive(clap::Args)]
pub(super) struct Name {
    /// Which lab, where there are several
    #[arg(long, default_value = "default", help_heading = None)]
    name: String,
}

#[derive(clap::Args)]
pub(super) struct Up {
    #[command(flatten)]
    lab: Name,
    /// Return once it is up, and leave it running until `lab down`
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
pub(super) struct Exec {
    #[command(flatten)]
    lab: Name,
    /// Its number, from 0, or its address
    host: String,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub(super) fn up(args: &Up, json: bool) -> Result<()> {
    let (lab, scenario, options) =
        (Lab::named(&args.lab.name)?, args.common.load(|_| {})?, args.common.options()?);
    if args.detach && env::var_os(DETACHED).is_none() {
        return describe(&detach(&lab)?, args, json);
    }
    let stop = Arc::default();
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&stop))?;
    }
    // It stays up whether or not anybody reads that.
    let tally =
        lab.up(&scenario, &options, &stop, |standing| drop(describe(standing, args, json)))?;
    report(&tally, json)
}

fn detach(lab: &Lab) -> Result<Standing> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(DETACHED, "1").process_group(0);
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    loop {
        if let Some(standing) = lab.find()?.filter(|standing| standing.pid == child.id()) {
            return Ok(standing);
        } else if child.try_wait()?.is_some() {
            let ending = child.wait_with_output()?;
            let message = String::from_utf8_lossy(&ending.stderr)
                .trim()
                .trim_start_matches("anyrdma: ")
                .to_owned();
            return Err(if ending.status.code() == Some(2) {
                Usage(message).into()
            } else {
                anyhow::Error::msg(message)
            });
        }
        thread::sleep(RETRY);
    }
}

fn describe(standing: &Standing, args: &Up, json: bool) -> Result<()> {
    if json {
        return output::json(standing);
    }
    let flag = if args.lab.name == "default" {
        String::new()
    } else {
        format!("--name {} ", args.lab.name)
    };
    let way_out = if args.detach {
        format!("`{}`", format!("anyrdma lab down {flag}").trim_end())
    } else {
        "Ctrl-C".to_owned()
    };
    let Standing { variant, scale, addresses, settings, .. } = standing;
    let setting =
        |name| settings.iter().find(|setting| setting.0 == name).map_or("", |setting| &setting.1);
    let (last, megabits) = (addresses.len() - 1, setting("rate").parse().unwrap_or(0.0) / 1e6);
    output::line(format_args!(
        "The lab is up: variant {variant} on {}, at scale {scale}, which makes its links {megabits:.1} Mbit/s.\n\
         Hosts 0 to {last} have the addresses {} to {}.\n\
         Run `anyrdma lab exec {flag}HOST -- COMMAND` on them, and stop it with {way_out}.",
        setting("link"),
        addresses[0],
        addresses[last],
    ))
}

fn report(tally: &Tally, json: bool) -> Result<()> {
    if !tally.valid {
        tracing::warn!(
            "the CPU did not keep up, so times measured in this lab are invalid; raise --scale"
        );
    }
    if json {
        return output::json(tally);
    }
    let Tally { frames, marks, trims, drops, pauses, late_share, overflows, .. } = tally;
    output::line(format_args!(
        "The lab is down. It delivered {frames} frames, with {marks} marks, {trims} trims, {drops} drops and {pauses} pauses.\n\
         It was late for {:.1}% of the time, and lost {overflows} frames outside the model.",
        100.0 * late_share
    ))
}

/// Returns only if it fails.
pub(super) fn exec(args: &Exec) -> Result<()> {
    let (lab, start) = (Lab::named(&args.lab.name)?, Instant::now());
    let standing = loop {
        match lab.find()? {
            Some(standing) => break standing,
            None if start.elapsed() < HEAD_START => thread::sleep(RETRY),
            None => bail!(
                "this user has no lab {:?} up; start one with `anyrdma lab up SCENARIO --detach`",
                args.lab.name
            ),
        }
    };
    let addresses = &standing.addresses;
    let host = args.host.parse().ok().filter(|&host| host < addresses.len());
    let host =
        host.or_else(|| addresses.iter().position(|address| address.to_string() == args.host));
    let last = addresses.len() - 1;
    let host = host.with_context(|| {
        Usage(format!(
            "there is no host {:?}; give a number from 0 to {last}, or its address",
            args.host
        ))
    })?;

    let mut command = Command::new(&args.command[0]);
    for (key, value) in &standing.settings {
        let name = run::variable(key);
        // The user's own choices hold, but their interface is not here.
        if key == "iface" || env::var_os(&name).is_none_or(|given| given.is_empty()) {
            command.env(name, value);
        }
    }
    command.envs([lab.enter(&standing, host)?]).args(&args.command[1..]);
    run::become_command(&mut command)
}

pub(super) fn down(args: &Name, json: bool) -> Result<()> {
    match Lab::named(&args.name)?.down()? {
        (Some(tally), _) => report(&tally, json),
        _ if json => output::json(&()),
        (None, 0) => output::line("The lab was not up, and had left nothing behind."),
        (None, count) => output::line(format_args!(
            "The lab was not up. {count} of its processes were left, and are now ended."
        )),
    }
}
