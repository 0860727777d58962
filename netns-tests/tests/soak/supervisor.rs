//! Runs the fabric and the hosts, kills some of them, watches for progress, and judges the run.

use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyrdma_lab::{Choices, Lab, LiveOptions, Plugins, Scenario, Tally};
use anyrdma_netns_tests::{PATIENCE, Process};
use rustix::process::Signal;

use crate::board::{Board, Life, Report};
use crate::footprint::{self, Footprint};
use crate::host::{self, NAP, partners};
use crate::{HOSTS, client};

/// One of each kind is on each leaf.
const LASTING: [usize; 2] = [0, 2];
const MORTAL: [usize; 2] = [1, 3];

/// What the lasting hosts must have counted, or else the run has not been what it claims.
const EVIDENCE: [&str; 20] = [
    "Roce write",
    "Roce read",
    "Roce send",
    "Roce atomic",
    "Roce sessions lost",
    "Ub write",
    "Ub read",
    "Ub send",
    "Ub atomic",
    "Ub load",
    "Ub store",
    "Ub sessions lost",
    "failed",
    "retransmits",
    "ub_retransmits",
    "local_ack_timeout_err",
    "ub_timeouts",
    "out_of_sequence",
    "ub_out_of_order",
    "dropped_bad_icrc",
];

struct Supervisor {
    board: Board,
    random: fastrand::Rng,
    hosts: [Option<(Life, Process)>; HOSTS],
    lives: Life,
    /// The last reports of those that were killed.
    departed: Vec<Report>,
    footprints: [Vec<Footprint>; LASTING.len()],
    longest_wait: Duration,
}

pub(crate) fn run(duration: Duration, seed: u64) {
    let directory = tempfile::Builder::new().prefix(footprint::BOARD).tempdir().unwrap();
    let file = directory.path().join("soak.toml");
    std::fs::write(&file, format!("seed = {seed}\n{}", include_str!("soak.toml"))).unwrap();
    let scenario = Scenario::load(&file, &Choices::default(), &Plugins::default()).unwrap();
    let (lab, mut options) = (Lab::named(host::LAB).unwrap(), LiveOptions::default());
    options.scale = 1.try_into().ok();
    let (ready, is_ready) = mpsc::channel();
    let fabric = thread::spawn({
        let (lab, never) = (lab.clone(), AtomicBool::new(false));
        move || lab.up(&scenario, &options, &never, |_| ready.send(()).unwrap()).unwrap()
    });
    is_ready.recv().expect("the lab comes up");

    let (hosts, lives, departed, footprints, longest_wait) = Default::default();
    let (board, random) = (Board(directory.path().into()), fastrand::Rng::with_seed(seed));
    let mut supervisor =
        Supervisor { board, random, hosts, lives, departed, footprints, longest_wait };
    let start = Instant::now();
    supervisor.soak(duration);
    println!("seed {seed}, {:.0?}", start.elapsed());
    let reports = supervisor.finish();
    lab.down().unwrap();
    supervisor.judge(&reports, &fabric.join().unwrap());
}

impl Supervisor {
    fn soak(&mut self, duration: Duration) {
        let start = Instant::now();
        (0..HOSTS).for_each(|host| self.start(host));
        for (round, victim) in MORTAL.into_iter().cycle().enumerate() {
            self.await_audits();
            for (host, samples) in LASTING.into_iter().zip(&mut self.footprints) {
                samples.push(Footprint::of(self.hosts[host].as_ref().unwrap().1.id()));
            }
            if round >= MORTAL.len() && start.elapsed() >= duration {
                return;
            }
            self.kill(victim);
            // The first rounds are all that a short run has, so they leave out what takes long.
            if round >= MORTAL.len() {
                self.linger(victim);
            }
            self.start(victim);
        }
    }

    /// A dead host may stay away until its peers time out, or die again while it connects.
    fn linger(&mut self, host: usize) {
        match self.random.u8(..4) {
            0 => thread::sleep(Duration::from_millis(self.random.u64(..8000))),
            1 => {
                self.start(host);
                self.await_that("a host listens", |it| it.report(host).is_some());
                thread::sleep(Duration::from_millis(self.random.u64(..100)));
                self.kill(host);
            }
            _ => {}
        }
    }

    /// The lasting hosts have a link each. The others change theirs, and may be standard peers.
    fn start(&mut self, host: usize) {
        self.lives += 1;
        let (is_xdp, is_extended) = match LASTING.contains(&host) {
            true => (host == LASTING[0], true),
            false => (self.random.bool(), self.lives % 3 != 1),
        };
        let link = if is_xdp { "xdp" } else { "udp" };
        let settings = [("link", link.to_owned()), ("extension", is_extended.to_string())];
        let settings = settings.map(|(key, value)| (key.to_owned(), value)).into();
        let directory = self.board.0.to_str().unwrap().to_owned();
        let role: host::Role = (directory, host, self.lives, self.random.u64(..), settings);
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg("--nocapture").env(host::VARIABLE, serde_json::to_string(&role).unwrap());
        // Otherwise glibc keeps each thread's largest buffers, and takes minutes to settle.
        command.env("MALLOC_ARENA_MAX", "1").env("MALLOC_MMAP_THRESHOLD_", "16384");
        self.hosts[host] = Some((self.lives, Process::spawn(&mut command)));
    }

    fn kill(&mut self, host: usize) {
        let report = self.report(host).unwrap();
        let (life, mut process) = self.hosts[host].take().unwrap();
        self.board.condemn(life);
        process.signal(Signal::KILL);
        let finished = process.finish();
        assert!(finished.code.is_none() && !finished.stderr.contains("panicked"), "{finished:#?}");
        self.departed.push(report);
    }

    fn life(&self, host: usize) -> Option<Life> {
        Some(self.hosts[host].as_ref()?.0)
    }

    /// That of the present process, once it has made one.
    fn report(&self, host: usize) -> Option<Report> {
        self.board.report(host).filter(|report| Some(report["life"]) == self.life(host))
    }

    /// One of the counts of each client, with that client's peer.
    fn of_each_client(&self, count: &str) -> Vec<(usize, u64)> {
        let of_host = |host| {
            let report = self.report(host).unwrap_or_default();
            partners(host).map(move |(peer, protocol)| {
                let name = format!("{}: {count}", client::name(peer, protocol));
                (peer, report.get(&name).copied().unwrap_or(0))
            })
        };
        (0..HOSTS).flat_map(of_host).collect()
    }

    /// The watchdog: every client must pass a further audit, and with its server's present process.
    fn await_audits(&mut self) {
        let before = self.of_each_client("audits");
        self.await_that("every client has passed an audit", |it| {
            let mut servers = it.of_each_client("server").into_iter();
            servers.all(|(peer, life)| it.life(peer) == Some(life))
                && it.of_each_client("audits").iter().zip(&before).all(|(now, then)| now > then)
        });
    }

    fn await_that(&mut self, what: &str, condition: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !condition(self) {
            for (life, process) in self.hosts.iter_mut().flatten() {
                assert!(process.is_running(), "life {life} has ended by itself");
            }
            if start.elapsed() > PATIENCE {
                let reports = Vec::from_iter((0..HOSTS).map(|host| self.report(host)));
                panic!("a hang: gave up waiting until {what}: {reports:#?}");
            }
            thread::sleep(2 * NAP);
        }
        self.longest_wait = self.longest_wait.max(start.elapsed());
    }

    /// Returns each host's report, from when none has anything under way.
    fn finish(&mut self) -> Vec<Report> {
        self.board.close();
        self.await_that("every client has finished", |it| {
            it.of_each_client("finished").iter().all(|&(_, is_finished)| is_finished == 1)
        });
        let reports = Vec::from_iter((0..HOSTS).map(|host| self.report(host).unwrap()));
        self.hosts = Default::default();
        reports
    }

    fn judge(&self, reports: &[Report], tally: &Tally) {
        let count = |report: &Report, name: &str| report.get(name).copied().unwrap_or(0);
        let lasting = |name| LASTING.iter().map(|&host| count(&reports[host], name)).sum::<u64>();
        let all =
            |name| reports.iter().chain(&self.departed).map(|it| count(it, name)).sum::<u64>();
        println!(
            "{} kills, and at most {:.1?} until all went on",
            self.departed.len(),
            self.longest_wait
        );
        println!("{tally:?}\n{:24}{:>14}{:>14}", "", "lasting hosts", "all");
        for name in
            ["verified_bytes", "sessions", "posted", "succeeded"].into_iter().chain(EVIDENCE)
        {
            println!("{name:24}{:14}{:14}", lasting(name), all(name));
        }
        for (host, samples) in LASTING.into_iter().zip(&self.footprints) {
            footprint::assert_flat(host, samples);
        }
        for report in reports {
            let completed = count(report, "succeeded") + count(report, "failed");
            assert_eq!(report["posted"], completed, "{report:#?}");
        }
        for name in EVIDENCE {
            assert!(lasting(name) > 0, "the lasting hosts have counted no {name}");
        }
        let Tally { random_drops, outage_drops, corruptions, reorderings, .. } = *tally;
        assert!(![random_drops, outage_drops, corruptions, reorderings].contains(&0), "{tally:?}");
    }
}
