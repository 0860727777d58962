//! `anyrdma run`: becomes a command that has our libraries in place of the system's.

mod libraries;

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};

use crate::Usage;
use crate::endpoint_args::EndpointArgs;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    /// The device's name [default: anyrdma0]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// The GID table: rxe, mlx5, or a list of ipv4, ipv6, link-local and none [default: IPv4 first]
    #[arg(long, value_name = "LAYOUT")]
    gids: Option<String>,
    #[command(flatten)]
    endpoint: EndpointArgs,
}

/// The command could not be started. Its status is the one that a shell would give.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {program:?}: {cause}")]
pub(crate) struct NotStarted {
    program: OsString,
    cause: std::io::Error,
}

impl NotStarted {
    pub(crate) fn status(&self) -> u8 {
        if self.cause.kind() == ErrorKind::NotFound { 127 } else { 126 }
    }
}

/// Returns only if it fails. The command keeps our process, and so our user, limits and signals.
pub(crate) fn run(args: &Args, verbosity: u8) -> Result<()> {
    let (mut config, mut command) = (args.endpoint.resolve()?, Command::new(&args.command[0]));
    config.check_for_roce()?;
    for (key, value) in [("device", &args.device), ("gids", &args.gids)] {
        if let Some(value) = value {
            config.set(key, value)?;
            command.env(variable(key), value);
        }
    }
    command.envs(args.endpoint.given().map(|(key, value)| (variable(key), value)));
    // The command may change its directory before it opens the device.
    let file = args
        .endpoint
        .file()
        .map(Path::to_owned)
        .or(env::var_os(variable("config")).map(PathBuf::from));
    for (key, path) in
        [("config", file), ("capture", config.capture), ("shm_path", config.shm_path)]
    {
        if let Some(path) = path.filter(|path| !path.as_os_str().is_empty()) {
            command.env(variable(key), std::path::absolute(path)?);
        }
    }
    if verbosity > 0 {
        command.env(variable("log"), if verbosity == 1 { "info" } else { "debug" });
    }
    become_command(command.args(&args.command[1..]))
}

/// Gives `command` our libraries and this process. Returns only if that fails.
pub(crate) fn become_command(command: &mut Command) -> Result<()> {
    select_libraries(command, &libraries::directory()?)?;
    let cause = command.exec();
    Err(NotStarted { program: command.get_program().to_owned(), cause }.into())
}

pub(crate) fn variable(key: &str) -> String {
    format!("ANYRDMA_{}", key.to_uppercase())
}

fn select_libraries(command: &mut Command, directory: &Path) -> Result<()> {
    if !libraries::can_preload_from(directory) {
        bail!(Usage(format!(
            "the loader cannot preload from {}, which has a space, a colon, a semicolon or a $; move anyrdma and its libraries",
            directory.display()
        )));
    }
    let mut set = |name: &str, before: &[&OsStr], after: &[&OsStr]| {
        let existing = env::var_os(name).filter(|value| !value.is_empty());
        command.env(
            name,
            [before, existing.as_deref().as_slice(), after].concat().join(OsStr::new(":")),
        );
    };
    // Preloading beats a program's own search path. The search path is for `dlopen("libibverbs.so")`.
    let paths = libraries::NAMES.map(|name| directory.join(name));
    set("LD_PRELOAD", &[], &paths.each_ref().map(|path| path.as_os_str()));
    set("LD_LIBRARY_PATH", &[directory.as_os_str()], &[]);
    // AddressSanitizer would refuse to start behind a preloaded library.
    set("ASAN_OPTIONS", &["verify_asan_link_order=0".as_ref()], &[]);
    Ok(())
}
