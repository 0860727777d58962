//! `anyrdma perf`: throughput and latency between two hosts.
//!
//! The two ends agree on a [`Plan`] over TCP, and then move data by RDMA alone.

mod client;
mod connection;
mod control;
mod histograms;
mod plan;
mod report;
mod server;
mod staged;
mod unified_bus;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use anyrdma::{Config, Endpoint};

use crate::endpoint_args::EndpointArgs;
use crate::{Usage, output, tcp};

pub(crate) use client::measure;
pub(crate) use plan::{Operation, Plan};
pub(crate) use report::Report;
pub(crate) use server::Session;
pub(crate) use unified_bus::Axes;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    role: Role,
    /// The TCP port on which the two ends agree what to do
    #[arg(long, global = true, default_value_t = 18516)]
    port: u16,
    #[command(flatten)]
    endpoint: EndpointArgs,
}

#[derive(clap::Subcommand)]
enum Role {
    /// Serve one client, whatever it asks for, and exit
    Serve,
    /// WRITE to the server's memory
    Write(Run),
    /// READ from the server's memory
    Read(Run),
    /// SEND to the server; with --lat it sends each message back
    Send(Run),
    /// Fetch-and-add on the server's memory
    Atomic(Run),
    /// Load from the server's memory, over Unified Bus, one at a time
    Load(Run),
    /// Store to the server's memory, over Unified Bus, one at a time
    Store(Run),
}

#[derive(clap::Args)]
struct Run {
    /// The host that runs `anyrdma perf serve`
    peer_ip: IpAddr,
    /// Measure latency, with one message at a time
    #[arg(long)]
    lat: bool,
    /// Bytes per message, such as 4096 or 64K [default: 64K; 64 with --lat or --mode uno, and for load and store; 8 for atomic]
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    size: Option<u32>,
    /// How long to go on starting messages
    #[arg(long, value_name = "S", default_value = "3", value_parser = parse_seconds)]
    seconds: Duration,
    /// Give every message its own content, and check every byte
    #[arg(long)]
    verify: bool,
    /// Make each write a reflected one, which is finished at this stage
    #[arg(long, value_enum)]
    stage: Option<staged::Stage>,
    /// The protocol [default: roce, or ub for load and store]
    #[arg(long, value_enum)]
    protocol: Option<Protocol>,
    #[command(flatten)]
    axes: Axes,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Protocol {
    Roce,
    Ub,
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    let config = args.endpoint.resolve()?;
    let (operation, run) = match &args.role {
        Role::Serve => return serve(&config, args.port, json),
        Role::Write(run) => (Operation::Write, run),
        Role::Read(run) => (Operation::Read, run),
        Role::Send(run) => (Operation::Send, run),
        Role::Atomic(run) => (Operation::Atomic, run),
        Role::Load(run) => (Operation::Load, run),
        Role::Store(run) => (Operation::Store, run),
    };
    let is_ub = run.protocol.map_or(operation.is_access(), |protocol| protocol == Protocol::Ub);
    if !is_ub && run.axes != Axes::default() {
        bail!(Usage("--mode, --order, --fence and --in-order need --protocol ub".to_owned()));
    }
    if !is_ub {
        config.check_for_roce()?;
    }
    let usual_size = match operation {
        Operation::Atomic => 8,
        _ if run.lat || operation.is_access() || run.axes.mode == unified_bus::Mode::Uno => 64,
        _ => 64 << 10,
    };
    let plan = Plan::new(
        operation,
        run.size.unwrap_or(usual_size),
        run.lat,
        run.verify,
        is_ub.then_some(run.axes),
    )?
    .until(run.stage)?;
    let peer = run.peer_ip.to_canonical();
    let endpoint = Endpoint::open_toward(&config, peer)?;
    let report = measure(
        &endpoint,
        tcp::dial(SocketAddr::new(peer, args.port), config.named_memory().as_deref(), "perf")?,
        &plan,
        run.seconds,
    )?;
    if json {
        return output::json(&report);
    }
    output::line(format!(
        "{} to {peer} on {}: {}\n\n{}\n{report}",
        match (plan.ub, plan.stage) {
            (None, _) => "RoCEv2".to_owned(),
            (Some(axes), None) => format!("Unified Bus ({axes})"),
            (Some(_), Some(_)) => "Unified Bus".to_owned(),
        },
        endpoint.interface(),
        report.transport,
        Report::HEADING
    ))?;
    report.stage_us.map_or(Ok(()), |histograms| output::line(format_args!("\n{histograms}")))
}

fn serve(config: &Config, port: u16, json: bool) -> Result<()> {
    let mut endpoint = Endpoint::open(config)?;
    let listener = tcp::listen(&endpoint, config.named_memory().as_deref(), port)?;
    let session = loop {
        let (stream, from) = listener.accept().context("could not accept a client")?;
        match Session::greet(stream) {
            Ok(session) => break session,
            // A port scan or a health check must not use up the one client.
            Err(error) => {
                tracing::warn!("ignoring a connection from {from}: {error:#}")
            }
        }
    };
    drop(listener);
    // Unless an interface was named, the client's choice of address decides, such as 127.0.0.1.
    let dialled = session.local_ip(&endpoint);
    if config.iface.is_none() && !endpoint.addresses().contains(&dialled) {
        drop(endpoint);
        endpoint = session.report(Endpoint::open_toward(config, dialled))?;
    }
    let summary = session.serve(&endpoint)?;
    if json { output::json(&summary) } else { output::line(&summary) }
}

fn parse_size(text: &str) -> Result<u32, String> {
    let lower = text.trim().to_lowercase();
    let (number, unit) =
        lower.split_at(lower.find(|c: char| !c.is_ascii_digit()).unwrap_or(lower.len()));
    let shift = match unit.trim() {
        "" | "b" => Some(0),
        "k" | "kib" => Some(10),
        "m" | "mib" => Some(20),
        "g" | "gib" => Some(30),
        _ => None,
    };
    let bytes = shift.and_then(|shift| number.parse::<u32>().ok()?.checked_mul(1 << shift));
    bytes.ok_or_else(|| {
        "give a whole number of bytes up to 2G; K, M and G multiply by 1024".to_owned()
    })
}

fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=604_800.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "give a number from 0.001 to 604800, a week".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_units_and_nothing_ambiguous() {
        for (text, bytes) in
            [("0", 0), ("65536", 65536), ("64K", 65536), ("1 MiB", 1 << 20), ("2g", 1 << 31)]
        {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "-1", "1.5M", "64KB", "4G", "1,000"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
