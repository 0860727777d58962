//! What to measure, and in which order. Only the matrix takes longer with more hosts.

use std::collections::BTreeSet;
use std::time::Duration;

use super::measurements::quantile;
use super::{
    Field, MAX_DEPTH, MAX_MESSAGE, MAX_SENDERS, Measured, Measurements, Phase, Progress, Transfer,
    Window,
};
use crate::Failure;

/// The source ports that are swept.
pub(crate) const PORTS: u8 = 32;
/// Of those, so many of the worst and of the best are measured again.
const PORTS_AGAIN: usize = 4;
/// The pairs that are measured again: the slowest, and those that have lost most.
const SLOWEST: usize = 4;
const LOSSIEST: usize = 2;
/// A transfer has at least so many messages, so that one that is given up still has a rate.
const MESSAGES: u32 = 16;
/// A transfer is given up after so many windows' time.
const PATIENCE: u32 = 5;
/// A host may have no part in anything but the matrix. All the rest takes under so many windows'
/// time, even if every ping and every transfer uses up its patience.
pub(crate) const LONGEST_REST: u32 = 240 * PATIENCE;
const SIZES: [u32; 7] = [64, 256, 512, 1024, 2048, 4096, 65_536];

type Pair = (u32, u32);

struct Plan<'a, F, P> {
    field: &'a mut F,
    on_progress: P,
    expected: usize,
    all: Measurements,
    window: Duration,
    /// The path MTU, and the packets that fill a window.
    mtu: u32,
    packets: u64,
}

pub(super) fn measure(
    field: &mut impl Field,
    (window, seed): (Duration, u32),
    on_progress: impl FnMut(Progress),
) -> Result<Measurements, Failure> {
    let present = Vec::from_iter((0..).zip(field.hosts()).filter(|(_, host)| host.gap.is_none()));
    if present.len() < 2 {
        let gaps = field
            .hosts()
            .iter()
            .filter_map(|host| Some(format!("{}: {}", host.address, host.gap.as_ref()?)));
        let first = Vec::from_iter(gaps.take(3)).join("; ");
        return Err(Failure::new(format!(
            "no other host answers ({first}); start the same command on every host"
        )));
    }
    let mtu = present.iter().map(|(_, host)| host.mtu).min().unwrap_or(0).clamp(256, 4096);
    let rails = present.iter().map(|(_, host)| host.rails).min().unwrap_or(1).min(8);
    let mut ranks = Vec::from_iter(present.iter().map(|(rank, _)| *rank));
    let mut random = fastrand::Rng::with_seed(seed.into());
    random.shuffle(&mut ranks);
    let mut rounds = rounds(&ranks);
    random.shuffle(&mut rounds);

    let expected = rounds.len()
        + 5 * (SLOWEST + LOSSIEST)
        + usize::from(PORTS)
        + 2 * PORTS_AGAIN
        + SIZES.len();
    let all = Measurements { seed, ..Measurements::default() };
    let mut plan =
        Plan { field, on_progress, expected, all, window, mtu, packets: MESSAGES.into() };
    plan.calibrate(&rounds[0])?;
    rounds.iter().try_for_each(|round| plan.round(Phase::Matrix, round, None))?;
    plan.retest(&rounds)?;
    if let Some(pair) = plan.worst_alone() {
        let blocked = plan.sweep_ports(pair)?;
        plan.sweep_sizes(pair, blocked)?;
    }
    // Paths take the rails in turn.
    (0..rails)
        .filter(|_| rails > 1)
        .try_for_each(|rail| plan.round(Phase::Rails, &rounds[0], Some(rail)))?;
    plan.incast(ranks)?;
    Ok(Measurements { hosts: plan.field.hosts().to_vec(), ..plan.all })
}

/// Every pair once, and no host twice in a round: one stays in place, and the others go round it.
fn rounds(ranks: &[u32]) -> Vec<Vec<Pair>> {
    let seats = ranks.len().next_multiple_of(2) - 1;
    let round = |turn: usize| {
        let facing =
            (1..=seats / 2).map(|step| ((turn + step) % seats, (turn + seats - step) % seats));
        let pairs = facing.chain([(turn, seats)]);
        pairs.filter_map(|(one, other)| Some((*ranks.get(one)?, *ranks.get(other)?))).collect()
    };
    (0..seats).map(round).collect()
}

impl<F: Field, P: FnMut(Progress)> Plan<'_, F, P> {
    /// One that takes so many windows' time, if all is well.
    fn transfer(&self, (from, to): Pair, windows: f64, path: Option<u8>) -> Transfer {
        let packets = ((self.packets as f64 * windows) as u64).max(MESSAGES.into());
        let each = (packets / u64::from(MESSAGES)).min((MAX_MESSAGE / self.mtu).into());
        Transfer {
            from,
            to,
            bytes: each as u32 * self.mtu,
            count: (packets / each) as u32,
            depth: MAX_DEPTH,
            path,
        }
    }

    fn is_present(&self, (from, to): Pair) -> bool {
        [from, to].iter().all(|&rank| self.field.hosts()[rank as usize].gap.is_none())
    }

    fn run(
        &mut self,
        phase: Phase,
        mut transfers: Vec<Transfer>,
        windows: u32,
    ) -> Result<(), Failure> {
        let done = self.all.windows.len();
        (self.on_progress)(Progress { phase, done, expected: self.expected.max(done + 1) });
        transfers.retain(|transfer| self.is_present(transfer.ends()));
        let outcome = self.field.run(&transfers, self.window * windows * PATIENCE)?;
        let measured = transfers.into_iter().zip(outcome.samples);
        self.all.windows.push(Window {
            phase,
            start: outcome.start,
            end: outcome.end,
            transfers: measured
                .filter_map(|(transfer, sample)| Some(Measured { transfer, sample: sample? }))
                .collect(),
            hosts: (0..)
                .zip(outcome.activities)
                .filter(|(_, it)| !it.counters.is_empty())
                .collect(),
        });
        Ok(())
    }

    fn round(&mut self, phase: Phase, pairs: &[Pair], path: Option<u8>) -> Result<(), Failure> {
        let both_ways = pairs.iter().flat_map(|&(one, other)| [(one, other), (other, one)]);
        self.run(phase, both_ways.map(|pair| self.transfer(pair, 1.0, path)).collect(), 1)
    }

    /// By the fastest pair, in steps, because a short transfer says little of a fast link.
    fn calibrate(&mut self, round: &[Pair]) -> Result<(), Failure> {
        for _ in 0..8 {
            self.round(Phase::Calibration, round, None)?;
            let latest = self.all.windows.last().into_iter().flat_map(|window| &window.transfers);
            let bits = quantile(latest.map(Measured::rate), 1.0) * self.window.as_secs_f64();
            let (fitting, before) = ((bits / f64::from(8 * self.mtu)) as u64, self.packets);
            self.packets = fitting.clamp(before, 16 * before).min(1 << 24);
            if fitting < 2 * before {
                break;
            }
        }
        Ok(())
    }

    /// Alone, to see whether the pair is slow, and in its round, to see whether the load makes it so.
    fn retest(&mut self, rounds: &[Vec<Pair>]) -> Result<(), Failure> {
        let mut matrix = Vec::from_iter(
            self.all.only(Phase::Matrix).filter(|it| self.is_present(it.transfer.ends())),
        );
        let mut worst = BTreeSet::new();
        let mut take = |sorted: &[&Measured], count: usize| {
            let pairs = sorted
                .iter()
                .map(|it| it.transfer.ends())
                .map(|(from, to)| (from.min(to), from.max(to)));
            pairs.filter(|&pair| worst.insert(pair)).take(count).for_each(drop);
        };
        matrix.sort_by(|one, other| one.rate().total_cmp(&other.rate()));
        take(&matrix, SLOWEST);
        matrix.retain(|it| it.sample.lost > 0);
        matrix.sort_by(|one, other| other.loss().total_cmp(&one.loss()));
        take(&matrix, LOSSIEST);
        for _ in 0..2 {
            for pair in worst.iter().flat_map(|&(one, other)| [(one, other), (other, one)]) {
                self.run(Phase::Retest, vec![self.transfer(pair, 1.0, None)], 1)?;
            }
        }
        let has_one =
            |round: &&Vec<Pair>| round.iter().any(|&(a, b)| worst.contains(&(a.min(b), a.max(b))));
        rounds.iter().filter(has_one).try_for_each(|round| self.round(Phase::Replay, round, None))
    }

    fn worst_alone(&self) -> Option<Pair> {
        let alone = self.all.only(Phase::Retest).filter(|it| self.is_present(it.transfer.ends()));
        let best = quantile(alone.clone().map(Measured::rate), 1.0);
        let total = |pair: &Pair| {
            alone
                .clone()
                .filter(|it| it.transfer.ends() == *pair)
                .map(|it| badness(it, best))
                .sum::<f64>()
        };
        alone
            .clone()
            .map(|it| it.transfer.ends())
            .max_by(|one, other| total(one).total_cmp(&total(other)))
    }

    /// Returns a path that takes only small messages, if there is one.
    fn sweep_ports(&mut self, pair: Pair) -> Result<Option<u8>, Failure> {
        for path in 0..PORTS {
            self.run(Phase::Ports, vec![self.transfer(pair, 0.5, Some(path))], 1)?;
        }
        let mut swept = Vec::from_iter(self.all.only(Phase::Ports).cloned());
        let best = quantile(swept.iter().map(Measured::rate), 1.0);
        swept.sort_by(|one, other| badness(other, best).total_cmp(&badness(one, best)));
        // The worst and the best take turns, since the analysis knows them by their places.
        for (worst, best) in swept.iter().zip(swept.iter().rev()).take(PORTS_AGAIN) {
            for path in [worst, best].map(|it| it.transfer.path) {
                self.run(Phase::PortsAgain, vec![self.transfer(pair, 2.0, path)], 2)?;
            }
        }
        Ok(swept.iter().find(|it| it.is_blocked()).and_then(|it| it.transfer.path))
    }

    fn sweep_sizes(&mut self, (from, to): Pair, path: Option<u8>) -> Result<(), Failure> {
        let transfer = |bytes| Transfer { from, to, bytes, count: 4, depth: 1, path };
        SIZES.into_iter().try_for_each(|bytes| self.run(Phase::Sizes, vec![transfer(bytes)], 1))
    }

    /// Toward the host that has received best, so that what shows is the incast's doing.
    fn incast(&mut self, mut ranks: Vec<u32>) -> Result<(), Failure> {
        let mut received = vec![0.0; self.field.hosts().len()];
        self.all.only(Phase::Matrix).for_each(|it| received[it.transfer.to as usize] += it.rate());
        ranks.retain(|&rank| self.is_present((rank, rank)));
        ranks.sort_by(|&one, &other| received[other as usize].total_cmp(&received[one as usize]));
        let (to, bystanders, senders) = match ranks[..] {
            [to, one, other, ref senders @ ..] if senders.len() >= 2 => {
                (to, Some((one, other)), senders)
            }
            [to, ref senders @ ..] if senders.len() >= 2 => (to, None, senders),
            _ => return Ok(()),
        };
        let senders = &senders[..senders.len().min(MAX_SENDERS as usize)];
        let many =
            senders.iter().map(|&from| self.transfer((from, to), 4.0 / senders.len() as f64, None));
        let transfers = many.chain(bystanders.map(|pair| self.transfer(pair, 2.0, None))).collect();
        self.run(Phase::Incast, transfers, 4)
    }
}

/// A loss of 1% counts like a rate that is a tenth under the `best`.
fn badness(measured: &Measured, best: f64) -> f64 {
    (1.0 - measured.rate() / best.max(1.0)) + (10.0 * measured.loss()).min(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_meets_once_in_as_many_rounds_as_there_are_hosts_at_most() {
        for count in 2..40 {
            let rounds = rounds(&Vec::from_iter(0..count));
            let pairs =
                BTreeSet::from_iter(rounds.iter().flatten().map(|&(a, b)| (a.min(b), a.max(b))));
            assert_eq!(
                [pairs.len(), rounds.concat().len()],
                [(count * (count - 1) / 2) as usize; 2]
            );
            assert!(rounds.len() <= count as usize);
            for round in rounds {
                assert_eq!(
                    BTreeSet::from_iter(round.iter().flat_map(|&(a, b)| [a, b])).len(),
                    2 * round.len()
                );
            }
        }
    }
}
