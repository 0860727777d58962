//! Real hosts for the probe. Rank 0 gives the orders, and goes on without any host that fails it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use anyrdma::Config;

use super::agent::{Agent, Card, Order, Reply};
use super::group::{Link, PATIENCE};
use super::{Failure, Hosts};
use crate::probe::{self, Field, Host, Outcome, Probe, ProbeOptions, Progress, Transfer};

/// What an answer may take beyond its order's own time. Finding a neighbour takes 3 s to fail.
const GRACE: Duration = Duration::from_secs(15);
const MAX_LINE: usize = 1 << 20;

struct Real {
    own: Agent,
    hosts: Vec<Host>,
    /// By rank. There is none to rank 0, or to a host that has left a gap.
    links: Vec<Option<Link>>,
    origin: Instant,
}

impl Hosts {
    /// Probes the fabric between these hosts, each of which must call this too. Only the first gets the result.
    pub fn probe(
        &self,
        config: &Config,
        options: &ProbeOptions,
        on_progress: impl FnMut(Progress),
    ) -> Result<Option<Probe>, Failure> {
        let digest = crc32fast::hash(
            format!("{} {:?}", env!("CARGO_PKG_VERSION"), self.addresses).as_bytes(),
        );
        let agent = Agent::open(config, &self.addresses, self.rank, digest);
        let window = options.window.unwrap_or(ProbeOptions::WINDOW);
        if !self.is_first() {
            return self.serve(agent, options.wait, window).map(|()| None);
        }
        let (own, links) = (agent?, [None].into_iter().chain(self.receive(options.wait)?));
        let absent =
            |&address| Host::absent(address, format!("it did not come within {:?}", options.wait));
        let (hosts, started) = (self.addresses.iter().map(absent).collect(), SystemTime::now());
        let mut field = Real { own, hosts, links: links.collect(), origin: Instant::now() };
        for (rank, reply) in field.ask(Duration::ZERO, |_| Some(Order::Introduce(digest)))? {
            if let Reply::Host(host) = reply {
                field.hosts[rank] = Host { address: self.addresses[rank], gap: None, ..host };
            }
        }
        let seed = options.seed.unwrap_or_else(|| fastrand::u32(..));
        let probe = probe::conduct(&mut field, (window, seed), Some(started), on_progress);
        field.ask(Duration::ZERO, |_| Some(Order::Leave))?;
        probe.map(Some)
    }

    /// Rank 0 is also told why there is no agent.
    fn serve(
        &self,
        mut agent: Result<Agent, Failure>,
        wait: Duration,
        window: Duration,
    ) -> Result<(), Failure> {
        let mut link =
            self.call(wait).map_err(|failure| agent.as_ref().err().cloned().unwrap_or(failure))?;
        let patience = PATIENCE + wait + probe::LONGEST_REST * window;
        loop {
            let order = link.receive_within(patience, MAX_LINE)?;
            let reply =
                agent.as_mut().map_err(|failure| failure.clone()).and_then(|it| it.obey(&order));
            link.send(&reply)?;
            if matches!((reply?, order), (_, Order::Leave)) {
                return Ok(());
            }
        }
    }
}

impl Real {
    /// Gives each rank its order, if any, and returns the replies. Only our own failure ends the probe.
    fn ask(
        &mut self,
        time: Duration,
        order: impl Fn(usize) -> Option<Order>,
    ) -> Result<BTreeMap<usize, Reply>, Failure> {
        let send = |(rank, link): (usize, &mut Option<Link>)| {
            Some((rank, link.as_mut()?.send(&order(rank)?)))
        };
        let asked = Vec::from_iter(self.links.iter_mut().enumerate().filter_map(send));
        let own = order(0).map(|order| self.own.obey(&order)).transpose()?;
        let (mut replies, deadline) =
            (BTreeMap::from_iter(own.map(|own| (0, own))), Instant::now() + time + GRACE);
        for (rank, sent) in asked {
            let Some(link) = &mut self.links[rank] else { continue };
            // One that is silent must not use up the time of those after it.
            let left =
                deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(100));
            match sent
                .and_then(|()| link.receive_within::<Result<Reply, Failure>>(left, MAX_LINE)?)
            {
                Ok(reply) => drop(replies.insert(rank, reply)),
                Err(failure) => {
                    (self.links[rank], self.hosts[rank].gap) = (None, Some(failure.message))
                }
            }
        }
        Ok(replies)
    }
}

impl Field for Real {
    fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    fn run(&mut self, transfers: &[Transfer], patience: Duration) -> Result<Outcome, Failure> {
        // By rank, the places of its transfers, and the rank at the other end of each.
        let mut ends = BTreeMap::<usize, Vec<(usize, usize)>>::new();
        for (index, &Transfer { from, to, .. }) in transfers.iter().enumerate() {
            ends.entry(from as usize).or_default().push((index, to as usize));
            ends.entry(to as usize).or_default().push((index, from as usize));
        }
        let prepare = |rank| {
            Some(Order::Prepare(ends.get(&rank)?.iter().map(|end| transfers[end.0]).collect()))
        };
        let mut cards = BTreeMap::<(usize, usize), Card>::new();
        for (rank, reply) in self.ask(Duration::ZERO, prepare)? {
            if let Reply::Cards(all) = reply {
                cards.extend(ends[&rank].iter().map(|end| (end.0, rank)).zip(all));
            }
        }
        let connect = |rank| {
            Some(Order::Connect(
                ends.get(&rank)?.iter().map(|end| cards.get(end).cloned()).collect(),
            ))
        };
        self.ask(GRACE, connect)?;
        self.ask(patience, |rank| ends.get(&rank).map(|_| Order::Ping(patience)))?;
        let start = self.origin.elapsed().as_secs_f64();
        self.ask(patience, |rank| ends.get(&rank).map(|_| Order::Go(patience)))?;
        let end = self.origin.elapsed().as_secs_f64();
        let (mut samples, mut activities) =
            (vec![None; transfers.len()], vec![Default::default(); self.hosts.len()]);
        for (rank, reply) in
            self.ask(Duration::ZERO, |rank| ends.get(&rank).map(|_| Order::Report))?
        {
            let Reply::Report(own, activity) = reply else { continue };
            activities[rank] = activity;
            for (&(index, other), sample) in ends[&rank].iter().zip(own) {
                // Toward a host that has gone, it says nothing of the fabric.
                samples[index] =
                    samples[index].take().or(sample.filter(|_| self.hosts[other].gap.is_none()));
            }
        }
        Ok(Outcome { start, end, samples, activities })
    }
}
