//! `anyrdma cp`: a file copy whose success is the receiver's commit.
//!
//! The two ends agree on the file over TCP, and then every `Step` is a reflected operation.

mod arrival;
mod client;
mod destination;
mod partial;
mod server;
mod steps;
mod store;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use anyrdma::reflect::Transport;

use crate::Usage;
use crate::endpoint_args::EndpointArgs;
use crate::perf::Protocol;
use destination::Destination;

#[derive(clap::Args)]
#[command(
    override_usage = "anyrdma cp serve DIR [OPTIONS]\n       anyrdma cp FILE PEER_IP:NAME [OPTIONS]"
)]
pub(crate) struct Args {
    /// The file to copy, or `serve` to take copies until stopped
    #[arg(value_name = "FILE")]
    source: PathBuf,
    /// The server, and the name in its directory: 192.0.2.1:NAME or [2001:db8::1]:NAME. An empty name, or
    /// one that ends with /, gets the file's own. After `serve`, the directory
    #[arg(value_name = "PEER_IP:NAME")]
    destination: OsString,
    /// Replace the file if it exists
    #[arg(short, long, alias = "overwrite")]
    force: bool,
    /// As a server, refuse --force
    #[arg(long)]
    never_replace: bool,
    /// The protocol [default: roce]
    #[arg(long, value_enum)]
    protocol: Option<Protocol>,
    /// The TCP port on which the two ends agree what to do
    #[arg(long, default_value_t = 18517)]
    port: u16,
    #[command(flatten)]
    endpoint: EndpointArgs,
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    let (config, directory) = (args.endpoint.resolve()?, Path::new(&args.destination));
    if args.source.as_os_str() == "serve" {
        if args.force || args.protocol.is_some() {
            bail!(Usage("--force and --protocol are the client's to give".to_owned()));
        }
        return server::serve(&config, directory, args, json);
    }
    if args.never_replace {
        bail!(Usage(
            "--never-replace is for `cp serve`; a client replaces only with --force".to_owned()
        ));
    }
    let transport = if args.protocol == Some(Protocol::Ub) { Transport::Ub } else { Transport::Rc };
    if transport == Transport::Rc {
        config.check_for_roce()?;
    }
    client::copy(
        &config,
        &Destination::parse(&args.destination, &args.source)?,
        (args, transport),
        json,
    )
}
