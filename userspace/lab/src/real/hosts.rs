//! A scenario on real hosts: their file, how the ranks meet, and their runs.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyrdma::{Config, Endpoint, LinkChoice, Mtu, QpOptions};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::group::Link;
use super::{Failure, Group, Job, MAX_BYTES, check, configure, settings};
use crate::scenario::read_text;
use crate::{Mistake, Mode, Results, Scenario, fabric};

const MAX_HOSTS: usize = 1024;
/// How long the ranks wait for each other to start.
const MEETING: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(20);
/// Where launchers put a process's rank.
const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

/// The hosts of a run on a real fabric, and this process's place among them.
#[derive(Clone, Debug)]
pub struct Hosts {
    pub(super) addresses: Vec<IpAddr>,
    pub(super) rank: usize,
    /// The TCP port on which the first waits for the others.
    pub port: u16,
}

#[derive(Serialize, Deserialize)]
struct Hello {
    anyrdma_lab_rank: usize,
}

impl Hosts {
    /// The default [`port`](Self::port).
    pub const PORT: u16 = 18791;

    /// Reads a file with a name or an address on each line. Unless `rank` is given, it is the line
    /// that has one of this host's addresses, or else what `mpirun` or `srun` says.
    pub fn load(file: &Path, rank: Option<usize>) -> Result<Self, Mistake> {
        let mistake = |problem: String| Mistake::at(file.display(), problem);
        let addresses = read_text(file).and_then(|text| parse(&text)).map_err(mistake)?;
        let is_ours = |&rank: &usize| UdpSocket::bind((addresses[rank], 0)).is_ok();
        let ours = Vec::from_iter((0..addresses.len()).filter(is_ours));
        let launched =
            || RANK_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
        match rank.or((ours.len() == 1).then(|| ours[0])).or_else(launched) {
            Some(rank) if ours.contains(&rank) => Ok(Self { addresses, rank, port: Self::PORT }),
            _ if ours.is_empty() => {
                Err(mistake("it has none of this host's addresses; add one".to_owned()))
            }
            _ => Err(mistake(format!(
                "this host can be rank {ours:?}, counting from 0; choose with --rank"
            ))),
        }
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.addresses.len()
    }

    /// Whether this process is the one that gets the results.
    pub fn is_first(&self) -> bool {
        self.rank == 0
    }

    pub(super) fn name(&self, rank: usize) -> String {
        format!("rank {rank} at {}", self.addresses[rank])
    }

    fn meet(&self) -> Result<Group, Failure> {
        let absent = |rank| {
            let name = self.name(rank);
            Failure::new(format!(
                "{name} did not come within {MEETING:?}; start the same command on every host"
            ))
        };
        let links = if self.is_first() {
            let seats = self.receive(MEETING)?.into_iter().zip(1..);
            seats.map(|(link, rank)| link.ok_or_else(|| absent(rank))).collect::<Result<_, _>>()?
        } else {
            vec![self.call(MEETING)?]
        };
        Ok(Group::new(self.name(self.rank), self.is_first(), links))
    }

    pub(super) fn call(&self, wait: Duration) -> Result<Link, Failure> {
        let (place, deadline) =
            (SocketAddr::new(self.addresses[0], self.port), Instant::now() + wait);
        loop {
            match TcpStream::connect_timeout(&place, Duration::from_secs(5))
                .and_then(|stream| Link::new(self.name(0), stream))
            {
                Ok(mut link) => {
                    return link.send(&Hello { anyrdma_lab_rank: self.rank }).map(|()| link);
                }
                Err(cause) if Instant::now() > deadline => {
                    return Err(Failure::new(format!(
                        "rank 0 did not answer at {place} within {wait:?} ({cause}); start the same command there, and open that TCP port"
                    )));
                }
                Err(_) => thread::sleep(RETRY),
            }
        }
    }

    /// The links to those from rank 1 on that have come in time.
    pub(super) fn receive(&self, wait: Duration) -> Result<Vec<Option<Link>>, Failure> {
        let (place, deadline) =
            (SocketAddr::new(self.addresses[0], self.port), Instant::now() + wait);
        let listener = listen(place);
        let listener = listener.map_err(|cause| {
            Failure::new(format!("could not listen at {place} ({cause}); choose another --port"))
        })?;
        let mut links = Vec::from_iter((1..self.count()).map(|_| None));
        while links.iter().any(Option::is_none) && Instant::now() < deadline {
            let mut link =
                match listener.accept().and_then(|(stream, _)| Link::new(String::new(), stream)) {
                    Ok(link) => link,
                    Err(cause)
                        if [ErrorKind::WouldBlock, ErrorKind::ConnectionAborted]
                            .contains(&cause.kind()) =>
                    {
                        thread::sleep(RETRY);
                        continue;
                    }
                    Err(cause) => return Err(Failure::to("accept a rank")(cause)),
                };
            // Whatever else calls here is hung up on.
            if let Ok(Hello { anyrdma_lab_rank: rank }) =
                link.receive_within(Duration::from_secs(2), 1024)
                && let Some(seat @ None) = links.get_mut(rank.wrapping_sub(1))
            {
                link.name = self.name(rank);
                *seat = Some(link);
            }
        }
        Ok(links)
    }

    /// The name and the largest path MTU of the interface that has this rank's address.
    fn interface(&self, config: &Config) -> Result<(String, u32), Failure> {
        let (mut config, own) = (config.clone(), self.addresses[self.rank]);
        (config.link, config.xdp_mode, config.capture) = (LinkChoice::Udp, None, None);
        config.cc = Config::default().cc;
        let peer = self.addresses.iter().copied().find(|&peer| peer != own).unwrap_or(own);
        let endpoint = Endpoint::open_toward(&config, peer)?;
        Ok((endpoint.interface().to_owned(), endpoint.mtu().bytes()))
    }
}

/// Its segments are small, so that the ranks can still talk across an MTU black hole.
fn listen(place: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(place), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_tcp_mss(512)?;
    socket.set_nonblocking(true)?;
    socket.bind(&place.into())?;
    socket.listen(MAX_HOSTS as i32).map(|()| socket.into())
}

/// Each with its line's number. As in an MPI hostfile, what follows a host on its line is ignored.
pub(crate) fn names(text: &str) -> Result<Vec<(usize, &str)>, String> {
    let lines = (1..).zip(text.lines().map(|line| line.split('#').next().unwrap_or_default()));
    let names = Vec::from_iter(lines.flat_map(|(number, line)| {
        let names = line.split([',', ';']).filter_map(|field| field.split_whitespace().next());
        let names = names.map(|name| name.trim_matches('"')).filter(|name| !name.contains('='));
        names.map(move |name| (number, name))
    }));
    if !(2..=MAX_HOSTS).contains(&names.len()) {
        return Err(format!(
            "it has {} hosts; list from 2 to {MAX_HOSTS}, a name or an address on each line",
            names.len()
        ));
    }
    Ok(names)
}

fn parse(text: &str) -> Result<Vec<IpAddr>, String> {
    let resolve = |&(number, name): &(usize, &str)| {
        let is_numeric = |word: &str| word.bytes().all(|byte| b"0123456789.".contains(&byte));
        let name =
            name.split_once(':').filter(|parts| is_numeric(parts.1)).map_or(name, |parts| parts.0);
        // The resolver would take 4 for an address, and 010 for 8.
        let found = (!is_numeric(name) || name.parse::<IpAddr>().is_ok())
            .then(|| (name, 0).to_socket_addrs().ok())
            .flatten();
        let found = found.and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
        found.map(|found| found.ip()).ok_or_else(|| {
            format!("line {number}: {name:?} is no address, and no name that this host knows")
        })
    };
    names(text)?.iter().map(resolve).collect()
}

impl Scenario {
    /// Runs every variant with every seed on `hosts`, each of which must call this too. Only the
    /// first gets the results. The scenario must have been loaded for that many real hosts.
    pub fn run_on(
        &self,
        hosts: &Hosts,
        config: &Config,
        mut on_progress: impl FnMut(usize),
    ) -> Result<Option<Results>, Failure> {
        let (mut scenario, mut base) = (self.clone(), config.clone());
        let most_bytes = MAX_BYTES * hosts.count() as u64;
        for setup in &self.variants {
            setup.seeds().try_for_each(|seed| check(setup, &setup.flows(seed), most_bytes))?;
        }
        let mut group = hosts.meet()?;
        self.check_same(&mut group, hosts)?;
        let interfaces = group.agree(hosts.interface(config))?;
        base.iface = interfaces.get(hosts.rank).map(|own| own.0.clone());
        let fitting = interfaces.iter().filter_map(|interface| Mtu::new(interface.1)).min();
        for setup in &mut scenario.variants {
            setup.endpoint.mtu = setup.endpoint.mtu.min(fitting.unwrap_or(Mtu::MIN));
            // The model's round trip says nothing of this fabric, or of the time that hosts take.
            let rtt = *setup.endpoint.rtt.get_or_insert(config.rtt);
            let timeout = *setup.endpoint.timeout.get_or_insert(
                QpOptions::default().timeout.unwrap_or_default().max(config.ub_timeout),
            );
            let [rtt, timeout] = [rtt, timeout].map(|time| format!("{}ns", time.as_nanos()));
            let used =
                [("mtu", setup.endpoint.mtu.to_string()), ("rtt", rtt), ("timeout", timeout)];
            setup.settings.retain(|key, _| {
                !key.starts_with("fabric.") || ["fabric.hosts", "fabric.rate"].contains(&&**key)
            });
            setup.settings.extend(used.map(|(key, value)| (format!("endpoint.{key}"), value)));
        }
        let mut results = Results::new(&scenario, Mode::Hosts);
        results.hosts = hosts.addresses.iter().map(IpAddr::to_string).collect();
        results.endpoint = super::peculiarities(config);
        for (done, (nth, seed)) in (1..).zip(scenario.schedule()) {
            let setup = &scenario.variants[nth];
            let mut settings = settings(setup, 1, &base)?;
            settings.retain(|setting| setting.0 != "chunk" || setup.endpoint.chunk.is_some());
            let (config, flows) = (configure(setup, &base, &settings), setup.flows(seed));
            group.agree(config.as_ref().map(drop).map_err(Failure::clone))?;
            let job = Job {
                setup,
                seed,
                flows: &flows,
                scale: 1,
                config: &config?,
                least_step: fabric::time(Duration::from_millis(1)),
                host: hosts.rank as u32,
                address: hosts.addresses[hosts.rank],
            };
            if let Some(outcome) =
                job.run(&mut group, drop).map_err(|failure| failure.within(&setup.name))?
            {
                let mut run = outcome.seen.conclude(setup, &flows);
                run.real = Some(outcome.real);
                results.add(&scenario, nth, run);
            }
            on_progress(done);
        }
        // So that a launcher ends no rank that another still waits for.
        group.agree(Ok(()))?;
        Ok(hosts.is_first().then_some(results))
    }

    fn check_same(&self, group: &mut Group, hosts: &Hosts) -> Result<(), Failure> {
        let variants =
            Vec::from_iter(self.variants.iter().map(|setup| (&setup.name, &setup.settings)));
        let plan = format!("{} {:?} {variants:?}", env!("CARGO_PKG_VERSION"), hosts.addresses);
        let digests = group.agree(Ok(crc32fast::hash(plan.as_bytes())))?;
        match digests.iter().take(hosts.count()).position(|digest| *digest != digests[0]) {
            None => Ok(()),
            Some(rank) => Err(Failure::mistake(format!(
                "{} has another scenario, or other hosts, flags or version than rank 0; start all alike",
                hosts.name(rank)
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostfile_reads_like_a_plain_list() {
        let plain = parse("192.0.2.1\n192.0.2.2\n").unwrap();
        for text in [
            "# ours\n192.0.2.1 slots=4\n\n 192.0.2.2 # last",
            "\"192.0.2.1\", 192.0.2.2",
            "192.0.2.1 4\n192.0.2.2 slots = 4",
            "192.0.2.1:4\n192.0.2.2:4",
        ] {
            assert_eq!(parse(text).unwrap(), plain);
        }
        assert!(parse("192.0.2.1").unwrap_err().contains("from 2 to"));
        assert!(parse("192.0.2.1\n192.0.2.010").unwrap_err().starts_with("line 2"));
    }
}
