//! `anyrdma decode`: a line for each RoCEv2 or Unified Bus packet of a capture.

mod extension;
mod fields;
mod file;
mod unified_bus;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{Usage, output};
use fields::Fields;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A pcap or pcapng file, or - for standard input
    file: PathBuf,
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    let name = args.file.display();
    let input: Box<dyn Read> = if args.file == Path::new("-") {
        Box::new(io::stdin())
    } else {
        Box::new(
            File::open(&args.file)
                .map_err(|error| Usage(format!("could not open {name}: {error}")))?,
        )
    };
    let mut packets = 0;
    let frames = file::read(input, |frame| {
        let Some(fields) = fields::describe(frame) else { return Ok(()) };
        packets += 1;
        if json { output::json(&fields) } else { output::line(as_text(fields)) }
    });
    let frames = frames.with_context(|| name.to_string())?;
    if packets == 0 {
        tracing::warn!(
            "none of the {frames} frames is RoCEv2 or Unified Bus. XDP hides ours from tcpdump, so record them with --capture"
        );
    }
    Ok(())
}

/// The common fields in fixed places, and the others as `name=value`.
fn as_text(mut fields: Fields) -> String {
    let plain = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let icrc = match fields["icrc_ok"].as_bool() {
        Some(true) => "ok",
        Some(false) => "BAD",
        None => "unchecked",
    };
    let mut take = |key| fields.shift_remove(key).map(plain).unwrap_or_default();
    let mut line = format!(
        "{:>5}  {} > {}  {}",
        take("frame"),
        take("source"),
        take("destination"),
        take("name")
    );
    let hidden = ["protocol", "source_port", "opcode", "ta_opcode", "p_key", "icrc_ok"];
    for (key, value) in fields.into_iter().filter(|(key, _)| !hidden.contains(&key.as_str())) {
        line += &match (key.as_str(), &value, value.as_u64()) {
            (_, Value::Null | Value::Bool(false), _) => continue,
            (_, Value::Bool(true), _) => format!(" {key}"),
            (
                "dest_qp" | "source_qp" | "address" | "r_key" | "q_key" | "invalidate" | "syndrome"
                | "source_tpn" | "token" | "notify_address",
                _,
                Some(number),
            ) => format!(" {key}={number:#x}"),
            ("problem", ..) => format!(" [{}]", plain(value)),
            _ => format!(" {key}={}", plain(value)),
        };
    }
    // An algorithm's name is the sender's text, and a terminal would obey some of that.
    line.replace(char::is_control, "?") + " icrc=" + icrc
}
