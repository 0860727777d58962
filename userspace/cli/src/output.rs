//! Printing results, without the panic that `println!` has for a closed pipe.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;

/// Whoever reads stdout has had enough, as `head` does. That is no failure.
#[derive(Debug, thiserror::Error)]
#[error("stdout is closed")]
pub(crate) struct ReaderGone;

pub(crate) fn line(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => ReaderGone.into(),
        _ => anyhow::Error::new(error).context("could not write to stdout"),
    })
}

/// A line on stderr. If that cannot be written, there is nowhere left to say so.
pub(crate) fn note(text: impl Display) {
    // In one write, so that a script that waits for the line never sees half of it.
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

pub(crate) fn json(value: &impl serde::Serialize) -> Result<()> {
    line(serde_json::to_string(value)?)
}
