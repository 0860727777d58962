//! What one host does for the probe, step by step as rank 0 orders.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyrdma::{
    Access, Completion, CompletionQueue, Config, Counters, Domain, Endpoint, QpOptions, QueuePair,
    Region, RemoteRegion, Request, Status,
};
use serde::{Deserialize, Serialize};

use super::{Failure, Load};
use crate::probe::{Activity, Host, MAX_DEPTH, MAX_MESSAGE, MAX_SENDERS, PORTS, Sample, Transfer};

/// An empty poll gives way to sleep after this long.
const SPIN: Duration = Duration::from_micros(100);

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// With a digest of the version and the hosts.
    Introduce(u32),
    /// The transfers that this host has an end of.
    Prepare(Vec<Transfer>),
    /// For each, the other end's card, if it has given one.
    Connect(Vec<Option<Card>>),
    Ping(Duration),
    Go(Duration),
    Report,
    Leave,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Host(Host),
    Cards(Vec<Card>),
    Done,
    /// For each end, and `None` where it has received.
    Report(Vec<Option<Sample>>, Activity),
}

/// The addresses of a queue pair and of its memory.
pub(super) type Card = [String; 2];

pub(super) struct Agent {
    endpoint: Endpoint,
    domain: Domain,
    completions: CompletionQueue,
    memory: Region,
    host: Host,
    rank: u32,
    digest: u32,
    ends: Vec<End>,
    before: Counters,
    load: Option<Load>,
}

struct End {
    transfer: Transfer,
    qp: QueuePair,
    /// Once it is connected.
    target: Option<RemoteRegion>,
    /// The messages finished and the seconds taken, by its pings and by its transfer.
    progress: [(u32, f64); 2],
}

impl Agent {
    pub(super) fn open(
        config: &Config,
        addresses: &[IpAddr],
        rank: usize,
        digest: u32,
    ) -> Result<Self, Failure> {
        let (mut config, address) = (config.clone(), addresses[rank]);
        config.source_ports = config.source_ports.max(PORTS.into());
        let peer = addresses.iter().copied().find(|&peer| peer != address).unwrap_or(address);
        let endpoint = Endpoint::open_toward(&config, peer)?;
        // Paths are counted from the first time that anyone asks.
        let (domain, link) = (endpoint.domain(), endpoint.status().link);
        let rails =
            config.rails.iter().filter(|rail| *rail != endpoint.interface()).count() as u8 + 1;
        Ok(Self {
            completions: endpoint.completion_queue(2 * MAX_DEPTH * MAX_SENDERS)?,
            memory: domain.region(MAX_MESSAGE as usize, Access::all())?,
            host: Host { address, link, mtu: endpoint.mtu().bytes(), rails, gap: None },
            rank: rank as u32,
            digest,
            ends: Vec::new(),
            before: endpoint.counters(),
            load: None,
            domain,
            endpoint,
        })
    }

    pub(super) fn obey(&mut self, order: &Order) -> Result<Reply, Failure> {
        match order {
            Order::Introduce(digest) if *digest == self.digest => {
                return Ok(Reply::Host(self.host.clone()));
            }
            Order::Introduce(_) => {
                return Err(Failure::mistake(
                    "it has other hosts or another version than rank 0; start all alike",
                ));
            }
            Order::Prepare(transfers) => return self.prepare(transfers).map(Reply::Cards),
            Order::Connect(cards) => self.connect(cards),
            Order::Ping(patience) => self.perform(0, *patience)?,
            Order::Go(patience) => {
                self.load = Some(Load::measure(Instant::now()));
                self.perform(1, *patience)?;
            }
            Order::Report => return Ok(self.report()),
            Order::Leave => {}
        }
        Ok(Reply::Done)
    }

    fn prepare(&mut self, transfers: &[Transfer]) -> Result<Vec<Card>, Failure> {
        self.ends.clear();
        while !self.completions.poll(&mut [Completion::default(); 32])?.is_empty() {}
        self.before = self.endpoint.counters();
        for &transfer in transfers.iter().take(2 * MAX_SENDERS as usize) {
            let mut options = QpOptions::default();
            (options.send_depth, options.receive_depth, options.paths) =
                (MAX_DEPTH, 1, transfer.policy());
            let mut qp = self.domain.queue_pair(&self.completions, options)?;
            if !self.endpoint.owns_addresses() {
                qp.bind(self.host.address)?;
            }
            self.ends.push(End { transfer, qp, target: None, progress: Default::default() });
        }
        Ok(self
            .ends
            .iter()
            .map(|end| [end.qp.address().to_string(), self.memory.remote().to_string()])
            .collect())
    }

    /// A peer that cannot be reached is a result, and no failure.
    fn connect(&mut self, cards: &[Option<Card>]) {
        for (end, card) in self.ends.iter_mut().zip(cards) {
            let connect =
                |[qp, memory]: &Card| end.qp.connect(&qp.parse()?).and_then(|()| memory.parse());
            let target = card.as_ref().map(connect).transpose();
            end.target = target.inspect_err(|error| tracing::warn!("{error}")).ok().flatten();
        }
    }

    /// Runs the pings, which are `stage` 0, or the transfers.
    fn perform(&mut self, stage: usize, patience: Duration) -> Result<(), Failure> {
        let transfer_of =
            |end: &End| match (end.transfer.from == self.rank && end.target.is_some(), stage) {
                (false, _) => end.transfer.after(0),
                (true, 0) => end.transfer.pings(),
                (true, _) => end.transfer.after(end.progress[0].0),
            };
        let mut plans = Vec::from_iter(self.ends.iter().map(|end| (transfer_of(end), 0)));
        let (start, mut batch) = (Instant::now(), [Completion::default(); 32]);
        let mut last_news = start;
        loop {
            let mut is_running = false;
            for (id, (end, (transfer, posted))) in (0..).zip(self.ends.iter_mut().zip(&mut plans)) {
                let (done, seconds) = &mut end.progress[stage];
                let Some(target) = end.target.filter(|_| *done < transfer.count) else { continue };
                (is_running, *seconds) = (true, start.elapsed().as_secs_f64());
                while *posted < transfer.count.min(*done + transfer.depth.min(MAX_DEPTH)) {
                    let data = self.memory.slice(..transfer.bytes.min(MAX_MESSAGE) as usize);
                    // A queue pair that has failed makes no more progress, which is the result.
                    let _ = end.qp.post(Request::write(data, target).id(2 * id + stage as u64));
                    *posted += 1;
                }
            }
            let Some(left) = patience.checked_sub(start.elapsed()).filter(|_| is_running) else {
                return Ok(());
            };
            let finished = self.completions.poll(&mut batch)?;
            for done in finished
                .iter()
                .filter(|it| it.status == Status::Success && it.id % 2 == stage as u64)
            {
                let progress = &mut self.ends[done.id as usize / 2].progress[stage];
                (*progress, last_news) =
                    ((progress.0 + 1, start.elapsed().as_secs_f64()), Instant::now());
            }
            if last_news.elapsed() > SPIN {
                self.completions.sleep(left);
            }
        }
    }

    fn report(&mut self) -> Reply {
        let busy = self.load.take().and_then(|load| load.busiest(Instant::now()));
        let status = self.endpoint.status();
        let sample = |end: &End| {
            let mut sample = Sample::new(end.progress[0], end.progress[1]);
            let own = status.connections.iter().find(|it| it.number == end.qp.address().qpn.get());
            for path in own.iter().flat_map(|own| &own.paths) {
                sample.add_path(path.source_port, [path.packets, path.lost, path.marked]);
            }
            sample.rtt_us = own.and_then(|own| own.rtt_us);
            sample
        };
        let samples = self
            .ends
            .iter()
            .map(|end| (end.transfer.from == self.rank).then(|| sample(end)))
            .collect();
        self.ends.clear();
        Reply::Report(
            samples,
            Activity::between(self.before.iter(), self.endpoint.counters().iter(), busy),
        )
    }
}
