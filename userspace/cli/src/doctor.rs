//! `anyrdma doctor`: what stands between this host and RDMA, and how to mend it.

use std::net::{IpAddr, ToSocketAddrs};

use anyhow::{Result, bail};
use anyrdma::doctor::{self, Finding, Verdict};
use anyrdma::{Config, Endpoint, LinkChoice};

use crate::endpoint_args::EndpointArgs;
use crate::{Usage, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also check the way to this host, on which any endpoint must be open
    peer: Option<String>,
    /// Open an endpoint for other hosts' doctors to ask, until interrupted
    #[arg(long, conflicts_with = "peer")]
    serve: bool,
    #[command(flatten)]
    endpoint: EndpointArgs,
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    let config = args.endpoint.resolve()?;
    if args.serve {
        return serve(config);
    }
    let findings = doctor::examine(&config, args.peer.as_deref().map(resolve).transpose()?)?;
    if json {
        output::json(&findings)?;
    } else {
        findings.iter().try_for_each(print)?;
    }
    match findings.iter().filter(|finding| finding.verdict == Verdict::Problem).count() {
        0 => Ok(()),
        count => bail!("{count} problem(s) would keep transfers from working"),
    }
}

fn resolve(peer: &str) -> Result<IpAddr> {
    let found = (peer, 0).to_socket_addrs().ok().and_then(|mut all| all.next());
    let unknown = || Usage(format!("{peer:?} is neither an IP address nor a name that resolves"));
    Ok(found.ok_or_else(unknown)?.ip())
}

fn serve(mut config: Config) -> Result<()> {
    // XDP would be a change to the host.
    if config.address.is_empty() {
        (config.link, config.xdp_mode, config.threads, config.busy_poll) =
            (LinkChoice::Udp, None, 1, false);
    }
    let endpoint = Endpoint::open(&config)?;
    output::note(format_args!(
        "answering; on another host, run: anyrdma doctor {}",
        endpoint.addresses()[0]
    ));
    loop {
        std::thread::park();
    }
}

fn print(Finding { check, verdict, detail, fix, .. }: &Finding) -> Result<()> {
    let verdict = match verdict {
        Verdict::Ok => "ok",
        Verdict::Warning => "warning",
        _ => "PROBLEM",
    };
    output::line(format_args!("{verdict:<9}{check:<15}{detail}"))?;
    fix.iter().try_for_each(|fix| output::line(format_args!("{:24}fix: {fix}", "")))
}
