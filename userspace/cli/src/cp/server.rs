//! The end that takes files, with a thread for each.

use std::ffi::OsStr;
use std::net::{IpAddr, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use anyrdma::reflect::{Outcomes, Target, TargetOptions};
use anyrdma::{Config, Endpoint, Error};

use super::Args;
use super::arrival::Arrival;
use super::steps::{Answer, BLOCK, GLANCE, LACKING, Offer, PATIENCE, Step, WINDOW};
use super::store::Store;
use crate::{Usage, output, tcp};

/// Each takes under 3 MiB. Further clients wait their turn.
const MAX_CLIENTS: usize = 24;
/// A client makes its offer as soon as it has connected.
const OFFER_TIMEOUT: Duration = Duration::from_secs(5);

struct Server<'a> {
    config: &'a Config,
    endpoints: Mutex<Vec<Endpoint>>,
    store: Store,
    json: bool,
}

pub(super) fn serve(config: &Config, directory: &Path, args: &Args, json: bool) -> Result<()> {
    let store = Store::open(directory, args.never_replace).map_err(|error| {
        Usage(format!("cannot serve {directory:?}: {error}; give a directory that exists, or to copy a file named serve, write ./serve"))
    })?;
    let endpoint = Endpoint::open(config)?;
    let listener = &tcp::listen(&endpoint, config.named_memory().as_deref(), args.port)?;
    let server = &Server { config, endpoints: Mutex::new(vec![endpoint]), store, json };
    let work = move || loop {
        match listener.accept() {
            Ok((stream, from)) => server.attend(&stream, from),
            Err(error) => {
                tracing::warn!("could not accept a client: {error}");
                thread::sleep(Duration::from_secs(1));
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..MAX_CLIENTS {
            if let Err(error) = thread::Builder::new().spawn_scoped(scope, work) {
                tracing::warn!("fewer clients are served at once, for want of a thread: {error}");
                break;
            }
        }
        work()
    })
}

impl Server<'_> {
    fn attend(&self, stream: &TcpStream, from: IpAddr) {
        let line = tcp::read_line(stream, OFFER_TIMEOUT).unwrap_or_default();
        let Ok(offer) = serde_json::from_slice::<Offer>(&line) else {
            let _ = tcp::send(
                stream,
                &Answer::Refused { reason: "this is `anyrdma cp serve`".to_owned() },
            );
            return tracing::warn!("ignoring a connection from {from}, which is not `anyrdma cp`");
        };
        let (name, size) = (OsStr::from_bytes(&offer.name), offer.size);
        let report = || {
            // Files matter more than a log that nobody reads.
            let _ = if self.json {
                output::json(
                    &serde_json::json!({ "name": name.to_string_lossy(), "bytes": size, "peer": from }),
                )
            } else {
                output::line(format_args!("committed {name:?}, {size} bytes from {from}"))
            };
        };
        match self.receive(stream, &offer) {
            Ok(()) => report(),
            Err(error) => tracing::warn!("{name:?} from {from} has failed: {error:#}"),
        }
    }

    /// Unless an interface was named, the client's choice of address decides, such as 127.0.0.1.
    fn endpoint(&self, stream: &TcpStream) -> Result<Endpoint> {
        let mut endpoints = self.endpoints.lock().unwrap_or_else(PoisonError::into_inner);
        let dialled = tcp::local_ip(stream, &endpoints[0]);
        let suits = |endpoint: &&Endpoint| {
            self.config.iface.is_some() || endpoint.addresses().contains(&dialled)
        };
        if let Some(endpoint) = endpoints.iter().find(suits) {
            return Ok(endpoint.clone());
        }
        // The first endpoint is still writing its capture.
        let mut config = self.config.clone();
        config.capture = config.capture.map(|file| file.with_added_extension(dialled.to_string()));
        let endpoint = Endpoint::open_toward(&config, dialled)?;
        if endpoint.addresses().contains(&dialled) {
            endpoints.push(endpoint.clone());
        }
        Ok(endpoint)
    }

    fn receive(&self, stream: &TcpStream, offer: &Offer) -> Result<()> {
        let begin = || {
            let endpoint = self.endpoint(stream)?;
            let arrival = self.store.begin(offer)?;
            anyhow::Ok((endpoint, arrival.kept()?, arrival))
        };
        let (endpoint, kept, mut arrival) = begin().inspect_err(|error| {
            let _ = tcp::send(stream, &Answer::Refused { reason: format!("{error:#}") });
        })?;
        tcp::send(stream, &Answer::Ready { kept }).context("the client went away")?;
        let mut options = TargetOptions::default();
        (options.mandatory, options.staging) = (true, (WINDOW + 1) * (BLOCK + 128));
        // The file itself tells the next client how this copy ended.
        let mut target = Target::accept(&endpoint.domain(), stream, &Outcomes::new(), options)?;
        let outcome = take_steps(&mut target, &mut arrival, stream);
        // The next client may have the name at once, while goodbyes are still being said.
        drop(arrival);
        outcome
    }
}

fn take_steps(target: &mut Target, arrival: &mut Arrival, stream: &TcpStream) -> Result<()> {
    let mut heard_at = Instant::now();
    while !arrival.is_committed {
        let delivery = match target.receive(GLANCE) {
            Err(Error::Timeout(_)) if !tcp::is_closed(stream) => {
                ensure!(
                    heard_at.elapsed() < PATIENCE,
                    "the client has been silent for {PATIENCE:?}"
                );
                continue;
            }
            Ok(None) | Err(Error::Timeout(_)) => bail!("the client went away"),
            Ok(Some(delivery)) => delivery,
            Err(error) => bail!(error),
        };
        let step = Step::parse(delivery.schema(), delivery.bytes());
        match step
            .context("the server does not know this step; update it")
            .and_then(|step| arrival.take(step))
        {
            Ok(()) => delivery.accept(),
            Err(error) => {
                let reason = format!("{error:#}");
                delivery.reject(&reason);
                ensure!(reason == LACKING, error);
            }
        }
        heard_at = Instant::now();
    }
    Ok(())
}
