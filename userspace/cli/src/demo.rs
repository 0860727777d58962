//! `anyrdma demo`: verified transfers between two endpoints, on the best stage that is allowed.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use anyrdma::{Config, Endpoint, LinkChoice, LinkKind};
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

/// Two endpoints, in two new namespaces or else both on loopback.
struct Stage {
    pair: Option<Pair>,
    client: Endpoint,
    server: Endpoint,
}

impl Stage {
    /// Unless a link was named: `xdp` between namespaces, or `udp` there, or `udp` on loopback.
    fn build(config: &Config) -> Result<Self> {
        let mut wiring = Wiring::default();
        wiring.interface = config.iface.clone().unwrap_or(wiring.interface);
        wiring.mtu =
            config.mtu.map_or(0, |mtu| mtu.bytes() + anyrdma::Mtu::OVERHEAD).max(wiring.mtu);
        let on = |link| {
            let mut config = config.clone();
            config.link = link;
            config
        };
        if config.link == LinkChoice::Xdp || config.xdp_mode.is_some() {
            return Self::open(Some(Pair::new(&wiring)?), config);
        }
        let is_privileged = anyrdma_lab::may_make_namespaces();
        let pair = if is_privileged { Ok(()) } else { anyrdma_lab::enter_user_namespace() }
            .and_then(|()| Pair::new(&wiring));
        let pair = pair.inspect_err(|error| tracing::info!("using loopback, because {error}")).ok();
        if pair.is_some()
            && is_privileged
            && config.link == LinkChoice::Auto
            && config.shm_path.is_none()
        {
            match Self::open(pair.clone(), &on(LinkChoice::Xdp)) {
                Ok(stage) => return Ok(stage),
                Err(error) => tracing::info!("using udp, because {error}"),
            }
        }
        let mut config =
            if config.named_memory().is_some() { config.clone() } else { on(LinkChoice::Udp) };
        config.iface = Some(if pair.is_some() { wiring.interface } else { "lo".to_owned() });
        if config.link != LinkChoice::Shm || config.shm_path.is_some() {
            return Self::open(pair, &config);
        }
        let memory = format!("/dev/shm/anyrdma-demo-{}", std::process::id());
        config.shm_path = Some(memory.clone().into());
        let stage = Self::open(pair, &config);
        // It lasts for as long as it is mapped.
        let _ = std::fs::remove_file(memory);
        stage
    }

    fn open(pair: Option<Pair>, config: &Config) -> Result<Self> {
        // The client's capture already has both directions.
        let mut uncaptured = config.clone();
        uncaptured.capture = None;
        let (client, server) = match &pair {
            Some(Pair { a, b }) => (
                a.namespace.run(|| Endpoint::open(config))??,
                b.namespace.run(|| Endpoint::open(&uncaptured))??,
            ),
            None => (Endpoint::open(config)?, Endpoint::open(&uncaptured)?),
        };
        Ok(Self { pair, client, server })
    }

    /// The client's and the server's end of a new TCP connection.
    fn streams(&self) -> Result<(TcpStream, TcpStream)> {
        let listener = match &self.pair {
            Some(Pair { b, .. }) => b.namespace.run(|| TcpListener::bind((b.ipv4, 0)))?,
            None => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)),
        };
        let listener = listener.context("could not listen")?;
        let address = listener.local_addr()?;
        let stream = match &self.pair {
            Some(Pair { a, .. }) => a.namespace.run(|| crate::tcp::dial(address, None, "perf"))?,
            None => crate::tcp::dial(address, None, "perf"),
        };
        Ok((stream?, listener.accept()?.0))
    }

    fn transfer(&self, plan: &Plan) -> Result<Report> {
        let (stream, accepted) = self.streams()?;
        thread::scope(|scope| {
            // The client hears of any failure on this side, and reports it.
            scope.spawn(|| {
                perf::Session::greet(accepted).and_then(|session| session.serve(&self.server))
            });
            perf::measure(&self.client, stream, plan, RUN_TIME)
        })
    }
}

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    let stage = Stage::build(&args.endpoint.resolve()?)?;
    if !json {
        let way = match &stage.pair {
            _ if stage.client.links()[0] == LinkKind::Shm => "through shared memory".to_owned(),
            Some(Pair { a, b }) => format!("from {} to {} across a veth pair", a.ipv4, b.ipv4),
            None => "on loopback".to_owned(),
        };
        output::line(format!(
            "RoCEv2 {way}: {}, path MTU {}\n",
            stage.client.links()[0],
            stage.client.mtu()
        ))?;
        output::line(Report::HEADING)?;
    }
    let mut reports = Vec::new();
    for (operation, size, latency) in RUNS {
        let report = stage.transfer(&Plan::new(operation, size, latency, true, None)?)?;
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
