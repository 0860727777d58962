//! Random programs over every legal combination of axes, on a network that does its worst.

use std::collections::BTreeSet;
use std::time::Duration;

use anyrdma_protocol::ub::*;
use anyrdma_protocol::{congestion, multipath};
use fastrand::Rng;

use crate::checker::{Story, check};
use crate::host::*;
use crate::network::*;

const RECEIVE_LEN: usize = 5000;

/// Each request has memory of its own at both ends, and a Send is filled with its ID.
struct Step {
    job: Job,
    pair: Pair,
    host: usize,
    local: Area,
    remote: Area,
    flag: Area,
    /// What was in `local` and in `remote`.
    before: [Vec<u8>; 2],
}

fn invent(net: &mut Net, random: &mut Rng, id: u8, (pair, host): (Pair, usize)) -> Step {
    let is_reliable = pair.ours.mode != Mode::Uno;
    let kind = if is_reliable { random.u8(..7) } else { random.u8(..2) };
    let len = match (kind, random.u8(..10)) {
        (6, _) => 1 << random.u8(..4),
        (_, 0..5) => random.usize(1..=1024),
        _ if !is_reliable => 1024,
        (2..6, 9) => random.usize(65_000..200_000),
        _ => random.usize(1025..=RECEIVE_LEN),
    };
    let before = [
        if kind < 2 { vec![id; len] } else { pattern(len, random.u64(..)) },
        pattern(len, random.u64(..)),
    ];
    let (local, remote, flag) =
        (net[A].area(&before[0]), net[host].area(&before[1]), net[host].area(&[0; 8]));
    let verb = match kind {
        0 | 1 => Verb::Send(pair.theirs, (kind == 1).then_some(id.into())),
        2 => Verb::Write(remote.place, Then::Nothing),
        3 => Verb::Write(remote.place, Then::Immediate(pair.theirs, id.into())),
        4 => Verb::Write(remote.place, Then::Notify(flag.place, id.into())),
        5 => Verb::Read(remote.place),
        _ => Verb::Atomic(remote.place, Atomic::Xor(u64::MAX)),
    };
    let mut job = job(id.into(), verb, local);
    let mut chance = |flag, one_in| if random.u8(..one_in) == 0 { flag } else { Flags::empty() };
    job.flags = (job.flags - chance(Flags::SIGNALLED, 6)) | chance(Flags::IN_ORDER_HERE, 3);
    if is_reliable {
        job.flags |= chance(Flags::FENCE, 6) | chance(Flags::IN_ORDER_THERE, 3);
        job.order = [Order::None, Order::Relaxed, Order::Strong][random.usize(..3)];
    }
    Step { job, pair, host, local, remote, flag, before }
}

impl Step {
    fn uses_receive(&self) -> bool {
        matches!(self.job.verb, Verb::Send(..) | Verb::Write(_, Then::Immediate(..)))
    }

    /// Its completions at the target.
    fn receives<'a>(&self, net: &'a Net) -> Vec<&'a (u64, Completion)> {
        let (target, id) = (&net[self.host], self.job.id);
        let is_ours = |done: &Completion| match done.immediate {
            Some(value) => value == id,
            None => target.received(done)[0] == id as u8,
        };
        target.completions.iter().filter(|entry| is_ours(&entry.1)).collect()
    }

    /// Checks its effects, each of which must have happened exactly once.
    fn check_effects(&self, net: &Net) {
        let (target, [ours, theirs]) = (&net[self.host], &self.before);
        let inverted: Vec<_> = theirs.iter().map(|byte| !byte).collect();
        let expected = match self.job.verb {
            Verb::Send(..) => [ours, theirs],
            Verb::Write(..) => [ours, ours],
            Verb::Read(_) => [theirs, theirs],
            _ => [theirs, &inverted],
        };
        assert!(
            [net[A].bytes(self.local), target.bytes(self.remote)] == expected,
            "{:?}",
            self.job
        );
        let is_notify = matches!(self.job.verb, Verb::Write(_, Then::Notify(..)));
        assert_eq!(target.bytes(self.flag), (self.job.id * u64::from(is_notify)).to_ne_bytes());
        let receives = self.receives(net);
        assert!(
            self.pair.ours.mode == Mode::Uno || receives.len() == usize::from(self.uses_receive())
        );
        for (_, done) in receives {
            assert_eq!(
                (done.status, done.jetty, done.len as usize),
                (Status::Success, self.pair.theirs.id, ours.len())
            );
            assert_eq!(done.source, Some((net[A].device.eid(), self.pair.ours.id)));
            assert!(done.kind == CompletionKind::ReceiveWrite || target.received(done) == ours);
        }
        let statuses: Vec<_> =
            net[A].statuses().into_iter().filter(|entry| entry.0 == self.job.id).collect();
        assert_eq!(
            statuses,
            Vec::from_iter(
                self.job.flags.contains(Flags::SIGNALLED).then_some((self.job.id, Status::Success))
            )
        );
    }

    fn story(&self, net: &Net, buffers: &[(usize, Area)]) -> Story {
        let (Job { id, verb, order, flags, .. }, target) = (self.job, &net[self.host]);
        let touches = |host: &Host, pick: &dyn Fn(&Touch) -> bool| -> Vec<u64> {
            host.ram
                .log
                .borrow()
                .iter()
                .filter(|touch| pick(touch))
                .map(|touch| touch.tick)
                .collect()
        };
        let within = |area: Area, touch: &Touch| area.range().contains(&touch.range.start);
        let fetched =
            touches(&net[A], &|touch| touch.wrote.is_some() && within(self.local, touch)).pop();
        let executed = touches(target, &|touch| match verb {
            Verb::Send(..) => {
                touch.wrote == Some(id as u8)
                    && buffers.iter().any(|&(host, area)| host == self.host && within(area, touch))
            }
            // What is read for a needless resend reaches nobody.
            Verb::Read(_) => within(self.remote, touch) && Some(touch.tick) < fetched,
            _ => within(self.remote, touch),
        });
        let is_ours = |seen: &Seen| match verb {
            Verb::Send(..) => {
                seen.header.rtph().is_some()
                    && seen.request().is_some_and(|it| it.opcode.is_send())
                    && seen.payload.first() == Some(&(id as u8))
            }
            _ => seen.is_for(self.remote),
        };
        let received = self.receives(net).first().map(|entry| entry.0);
        Story {
            order,
            is_fetch: fetched.is_some(),
            is_fenced: flags.contains(Flags::FENCE),
            is_in_order_here: flags.contains(Flags::IN_ORDER_HERE),
            is_in_order_there: flags.contains(Flags::IN_ORDER_THERE),
            first_sent: net.first(is_ours).unwrap().tick,
            executed: (executed[0], executed[executed.len() - 1]),
            fetched,
            announced: touches(target, &|touch| within(self.flag, touch)).pop(),
            received,
            completed: net[A]
                .completions
                .iter()
                .find(|entry| entry.1.id == id)
                .map(|entry| entry.0),
        }
    }
}

fn hostile_network(random: &mut Rng) -> Net {
    let mut net = Net::with(3, |settings| {
        (settings.channels, settings.retries) = (random.u8(1..=3), 16);
        settings.timeout = Duration::from_millis(2);
        settings.retransmission =
            [Retransmission::Selective, Retransmission::GoBackN][random.usize(..2)];
        settings.tuning.extension = random.u8(..3) > 0;
        (settings.tuning.rtt, settings.tuning.host_delay) =
            (2 * LATENCY, Duration::from_micros(50));
        let algorithms =
            ["none:window=256", "none:window=3", "swift", "dcqcn", "eqds", "nscc", "ldcp", "caqm"];
        let algorithm = algorithms[random.usize(..if settings.tuning.extension { 8 } else { 4 })];
        settings.congestion = congestion::Registry::default().build(algorithm).unwrap();
        let policy = ["single", "single", "spray", "two-choice", "reps"][random.usize(..5)];
        settings.paths = multipath::Registry::default().build(policy).unwrap();
    });
    let [loss, duplication, reordering] = [(); 3].map(|()| [0.0, 0.01, 0.1][random.usize(..3)]);
    let mut random = random.fork();
    net.takes_shortcuts = random.bool();
    (net.link.spread.chunk, net.joins_runs) = ([1, 16][random.usize(..2)], random.bool());
    net.fate = Box::new(move |_| {
        let copies = usize::from(random.f64() >= loss) + usize::from(random.f64() < duplication);
        let delay = |_| {
            Duration::from_micros(if random.f64() < reordering { 1 << random.u8(..13) } else { 0 })
        };
        (0..copies).map(delay).collect()
    });
    net
}

/// Runs and checks the program of one seed, and returns its requests. Before each, `steer` may
/// change the course of chance.
pub(crate) fn play(seed: u64, mut steer: impl FnMut(&mut Rng)) -> Vec<(Mode, Job)> {
    let mut random = Rng::with_seed(seed);
    let mut net = hostile_network(&mut random);
    let mut pairs = Vec::new();
    for _ in 0..random.u8(1..=3) {
        let pair = net.pair(Mode::ALL[random.usize(..4)]);
        pairs.push((pair, B));
        if !pair.ours.mode.is_bound() {
            pairs.push((Pair { ours: pair.ours, ..net.pair_with(C, pair.ours.mode, |_| {}) }, C));
        }
    }
    let (mut steps, mut owed, mut buffers) = (Vec::new(), Vec::new(), Vec::new());
    let (count, laziness) = (random.u8(1..=60), random.usize(1..=8));
    for id in 1..=count {
        steer(&mut random);
        let pair = pairs[random.usize(..pairs.len())];
        let step = invent(&mut net, &mut random, id, pair);
        net.post(step.pair, [step.job]);
        // Receives come late, so that some requests find none.
        owed.extend(step.uses_receive().then_some((step.host, step.pair.jfr)));
        if random.u8(..4) == 0 || id == count {
            net.run_for(Duration::from_micros(1 << random.u8(..11)));
        }
        if random.usize(..laziness) == 0 || id == count {
            buffers.extend(
                owed.drain(..).map(|(host, jfr)| (host, net[host].receive(jfr, RECEIVE_LEN))),
            );
        }
        steps.push(step);
    }
    net.finish();
    net.run_for(millis(50));
    steps.iter().for_each(|step| step.check_effects(&net));
    for (pair, _) in pairs.iter().filter(|(pair, host)| *host == B && pair.ours.mode != Mode::Uno) {
        let ours = steps.iter().filter(|step| step.pair.ours.id == pair.ours.id);
        let stories: Vec<_> = ours.map(|step| step.story(&net, &buffers)).collect();
        check(pair.ours.mode, &stories).unwrap_or_else(|breach| panic!("{breach}"));
    }
    assert!(steps.iter().all(|step| !net[A].regions.is_pinned(step.local.local.key)));
    steps.iter().map(|step| (step.pair.ours.mode, step.job)).collect()
}

/// `PROPTEST_CASES` scales it, as it does the other properties.
pub(crate) fn cases(usual: u64) -> u64 {
    usual * std::env::var("PROPTEST_CASES").map_or(256, |cases| cases.parse().unwrap()) / 256
}

#[test]
fn random_programs_keep_to_every_rule() {
    let mut combinations = BTreeSet::new();
    for seed in 0..cases(1000) {
        let jobs = std::panic::catch_unwind(|| play(seed, |_| {}))
            .unwrap_or_else(|_| panic!("with seed {seed}"));
        let axes = |(mode, job): &(Mode, Job)| {
            (*mode as u8, job.order, (job.flags - Flags::SIGNALLED).bits())
        };
        combinations.extend(jobs.iter().map(axes));
    }
    // Three reliable modes, three orders and three flags, and UNO with its one flag.
    assert_eq!(combinations.len(), 3 * 3 * 8 + 2);
}
