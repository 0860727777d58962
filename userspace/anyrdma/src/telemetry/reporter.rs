//! Reads an endpoint's status, and gives it to whoever connects to the endpoint's Unix socket.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyrdma_protocol::meter::{Extent, Metered};
use anyrdma_protocol::roce::RouteId;
use rustix::net::{AddressFamily, SocketAddrUnix};
use rustix::process::geteuid;

use super::stream::Listener;
use super::{Connection, Path, Status, prometheus};
use crate::engine::{Engine, Shared};
use crate::helper::{Flag, Helper};
use crate::host::Interface;
use crate::link::Links;
use crate::{Config, Error, Result};

/// An abstract socket's name is this and the endpoint's ID.
pub(super) const PREFIX: &str = "anyrdma/status/";
const EXTENT: Extent = Extent { connections: 1024, with_paths: 16 };
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Reporter {
    engine: Shared,
    /// What never changes.
    identity: Status,
    opened: Instant,
}

impl Reporter {
    pub(crate) fn new(engine: &Shared, interface: &Interface, config: &Config) -> Self {
        let (slot, link) = engine.with(|engine| {
            if config.metrics.is_some() {
                start_metering(engine);
            }
            (engine.links.intake.slot, engine.links.kinds()[0])
        });
        let (pid, opened) = (std::process::id(), Instant::now());
        let program = std::fs::read("/proc/self/comm").unwrap_or_default();
        let identity = Status {
            id: format!("{:016x}", RandomState::new().hash_one((pid, opened))),
            pid,
            program: String::from_utf8_lossy(&program).trim_end().to_owned(),
            slot,
            interface: interface.name.clone(),
            link: link.name().to_owned(),
            ..Status::default()
        };
        Self { engine: engine.clone(), identity, opened }
    }

    /// Starts the threads that answer.
    pub(crate) fn publish(&self, metrics: Option<SocketAddr>) -> Result<Vec<Helper>> {
        let serve = || {
            let name = format!("{PREFIX}{}", self.identity.id);
            let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
            let (listener, reporter) =
                (Listener::open(AddressFamily::UNIX, &address)?, self.clone());
            Helper::spawn("anyrdma-status", move |stop| reporter.serve(&listener, stop))
        };
        let status = serve().map_err(Error::system::<io::Error>("open the status socket"));
        [status].into_iter().chain(metrics.map(prometheus::spawn)).collect()
    }

    fn serve(&self, listener: &Listener, stop: &Flag) {
        while let Some(mut stream) = listener.accept(stop, PATIENCE) {
            if stream.peer().is_some_and(|(user, _)| user == 0 || user == geteuid().as_raw()) {
                // The asker may have gone.
                let _ = stream.write_all(&serde_json::to_vec(&self.status()).unwrap_or_default());
            }
        }
    }

    pub(crate) fn status(&self) -> Status {
        // Only the copying holds up traffic.
        let (counters, address, seconds, roce, ub) = self.engine.with(|engine| {
            start_metering(engine);
            let (roce, ub) =
                (engine.device.metered(EXTENT), engine.ub.as_mut().map(|it| it.metered(EXTENT)));
            let (links, ub) = (&engine.links, ub.unwrap_or_default());
            (
                engine.counters(),
                links.intake.addresses.first().copied(),
                self.opened.elapsed().as_secs_f64(),
                located(roce, links, |route| links.link_of(RouteId(route))),
                located(ub, links, |link| link as usize),
            )
        });
        let of_roce = roce.0.into_iter().map(|it| describe("roce", it.0.counters.iter(), it));
        let of_ub = ub.0.into_iter().map(|it| describe("ub", it.0.counters.iter(), it));
        Status {
            address,
            seconds,
            counters: counters.iter().map(|(name, count)| (name.to_owned(), count)).collect(),
            connection_count: roce.1 + ub.1,
            connections: of_roce.chain(of_ub).collect(),
            ..self.identity.clone()
        }
    }
}

fn start_metering(engine: &mut Engine) {
    engine.is_metered = true;
    engine.device.start_metering();
    engine.ub.iter_mut().for_each(|ub| ub.start_metering());
}

/// A connection with the name of its link, and the source port of each of its paths.
type Located<C> = (Metered<C>, Option<&'static str>, Vec<u16>);

fn located<C>(
    (all, count): (Vec<Metered<C>>, usize),
    links: &Links,
    link_of: impl Fn(u32) -> usize,
) -> (Vec<Located<C>>, usize) {
    let kinds = links.kinds();
    let locate = |metered: Metered<C>| {
        let link = metered.way.map(&link_of);
        let ports =
            metered.paths.iter().map(|(path, _)| links.source_port(link.unwrap_or(0), *path));
        let ports = ports.collect();
        (metered, link.map(|link| kinds[link].name()), ports)
    };
    (all.into_iter().map(locate).collect(), count)
}

fn describe<C>(
    protocol: &str,
    counters: impl Iterator<Item = (&'static str, u64)>,
    (metered, link, ports): Located<C>,
) -> Connection {
    let micros = |time: Duration| time.as_secs_f64() * 1e6;
    let mut paths = BTreeMap::new();
    for (source_port, (_, meter)) in ports.into_iter().zip(metered.paths) {
        let path = paths.entry(source_port).or_insert(Path { source_port, ..Path::default() });
        path.packets += meter.packets;
        path.bytes += meter.bytes;
        path.lost += meter.lost;
        path.marked += meter.marked;
        path.rtt_us = path.rtt_us.or(meter.rtt.map(micros));
    }
    Connection {
        protocol: protocol.to_owned(),
        number: metered.number,
        peer: metered.peer.map(|peer| peer.0),
        peer_number: metered.peer.map(|peer| peer.1),
        link: link.map(str::to_owned),
        window: metered.window,
        rtt_us: metered.rtt.filter(|rtt| !rtt.is_zero()).map(micros),
        counters: counters
            .filter(|it| it.1 > 0)
            .map(|(name, count)| (name.to_owned(), count))
            .collect(),
        paths: paths.into_values().collect(),
    }
}
