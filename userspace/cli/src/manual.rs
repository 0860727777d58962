//! `anyrdma completions` and `anyrdma man`: help for shells and for `man`, from the command line's definition.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Cli, Usage, output};

#[derive(clap::Args)]
pub(crate) struct CompletionsArgs {
    /// The shell that will read it
    shell: Shell,
}

#[derive(clap::Args)]
pub(crate) struct ManArgs {
    /// Where to write them, such as ~/.local/share/man/man1
    directory: PathBuf,
}

pub(crate) fn completions(args: &CompletionsArgs, json: bool) -> Result<()> {
    if json {
        return Err(Usage("a completion script is not JSON; leave out --json".into()).into());
    }
    // The generator would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "anyrdma", &mut script);
    output::line(String::from_utf8_lossy(&script).trim_end())
}

pub(crate) fn man(ManArgs { directory }: &ManArgs) -> Result<()> {
    fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), directory))
        .with_context(|| format!("could not write the pages to {}", directory.display()))
}
