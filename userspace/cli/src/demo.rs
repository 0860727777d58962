//! `anyrdma demo`: verified transfers between two new network namespaces.

use std::net::{SocketAddr, TcpListener};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use anyrdma::{Config, Endpoint};
use anyrdma_lab::{Pair, Wiring};

use crate::endpoint_args::EndpointArgs;
use crate::output;
use crate::perf::{self, Operation, Plan, Report};

const RUN_TIME: Duration = Duration::from_millis(500);

/// Operation, message size, and whether to measure latency.
const RUNS: [(Operation, u32, bool); 7] = [
    (Operation::Write, 64 << 10, false),
    (Operation::Read, 64 << 10, false),
    (Operation::Send, 64 << 10, false),
    (Operation::Write, 64, false),
    (Operation::Send, 64, true),
    (Operation::Read, 64, true),
    (Operation::Atomic, 8, true),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    endpoint: EndpointArgs,
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    let client_config = args.endpoint.resolve()?;
    let mut wiring = Wiring::default();
    wiring.interface = client_config.iface.clone().unwrap_or(wiring.interface);
    wiring.mtu =
        client_config.mtu.map_or(0, |mtu| mtu.bytes() + anyrdma::Mtu::OVERHEAD).max(wiring.mtu);
    let pair = Pair::new(&wiring)?;
    // The client's capture already has both directions.
    let mut server_config: Config = client_config.clone();
    server_config.capture = None;
    let client = pair.a.namespace.run(|| Endpoint::open(&client_config))??;
    let server = pair.b.namespace.run(|| Endpoint::open(&server_config))??;

    if !json {
        let link = client.links()[0];
        output::line(format!(
            "RoCEv2 from {} to {} across a veth pair: {link}, path MTU {}\n",
            pair.a.ipv4,
            pair.b.ipv4,
            client.mtu()
        ))?;
        output::line(Report::HEADING)?;
    }
    let mut reports = Vec::new();
    for (operation, size, latency) in RUNS {
        let report =
            transfer(&pair, &client, &server, &Plan::new(operation, size, latency, true)?)?;
        if !json {
            output::line(&report)?;
        }
        reports.push(report);
    }
    if json {
        output::json(&reports)
    } else {
        output::line("\nEvery byte was checked, and nothing is left behind.")
    }
}

fn transfer(pair: &Pair, client: &Endpoint, server: &Endpoint, plan: &Plan) -> Result<Report> {
    let listener = pair
        .b
        .namespace
        .run(|| TcpListener::bind((pair.b.ipv4, 0)))?
        .context("could not listen")?;
    let address: SocketAddr = listener.local_addr()?;
    let stream = pair.a.namespace.run(|| perf::dial(address))??;
    let (accepted, _) = listener.accept()?;
    thread::scope(|scope| {
        // The client hears of any failure on this side, and reports it.
        scope.spawn(|| perf::Session::greet(accepted).and_then(|session| session.serve(server)));
        perf::measure(client, stream, plan, RUN_TIME)
    })
}
