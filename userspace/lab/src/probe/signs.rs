//! The patterns in the measurements, before any is taken for a cause.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::measurements::quantile;
use super::{Measured, Measurements, Phase};

/// Under this share of the reference, a transfer is slow.
pub(super) const SLOW: f64 = 0.7;

/// What has become of a pair that was among the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Standing {
    /// It was never slow.
    Fine,
    /// It was slow once and has recovered, which weakens the case against it.
    Weakened,
    /// It is slow whenever its round runs, but not alone.
    UnderLoad,
    /// It is slow alone too, twice.
    Bad,
}

/// The worse direction of such a pair. Rates are shares of the reference.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Retested {
    /// The sender's rank.
    pub from: u32,
    /// The receiver's.
    pub to: u32,
    /// What has become of it.
    pub standing: Standing,
    /// In the matrix.
    pub first: f64,
    /// When that was, in seconds.
    pub during: [f64; 2],
    /// The better of two times alone.
    pub alone: f64,
    /// The same in the other direction.
    pub alone_reversed: f64,
    /// In its round again.
    pub replayed: Option<f64>,
}

/// Packets, summed over some transfers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub(super) packets: u64,
    pub(super) lost: u64,
    pub(super) marked: u64,
}

/// A host's transfers in the matrix, in one direction or in both.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Record {
    pub(super) slow: usize,
    pub(super) all: usize,
}

pub(super) struct Signs<'a> {
    pub(super) all: &'a Measurements,
    /// What a healthy pair gets, in bits per second.
    pub(super) reference: f64,
    pub(super) retested: Vec<Retested>,
    /// By rank, as a sender and as a receiver.
    pub(super) records: Vec<[Record; 2]>,
}

impl<'a> Signs<'a> {
    pub(super) fn read(all: &'a Measurements) -> Self {
        let rates = |phase| all.only(phase).map(Measured::rate);
        // Under a bottleneck in the middle most of the matrix is slow, but no pair alone.
        let reference =
            quantile(rates(Phase::Matrix), 0.75).max(quantile(rates(Phase::Retest), 0.5));
        let reference =
            if reference > 0.0 { reference } else { quantile(rates(Phase::Matrix), 1.0).max(1.0) };
        let mut signs = Self {
            all,
            reference,
            retested: Vec::new(),
            records: vec![Default::default(); all.hosts.len()],
        };
        for measured in all.only(Phase::Matrix) {
            let is_slow = signs.is_slow(measured);
            for (direction, rank) in
                [measured.transfer.from, measured.transfer.to].into_iter().enumerate()
            {
                let record = &mut signs.records[rank as usize][direction];
                *record = Record { slow: record.slow + usize::from(is_slow), all: record.all + 1 };
            }
        }
        signs.retested = signs.retests();
        signs
    }

    fn retests(&self) -> Vec<Retested> {
        let best = |phase, pair| {
            let its = self.all.only(phase).filter(|it| it.transfer.ends() == pair);
            its.map(|it| self.share(it)).reduce(f64::max)
        };
        let pairs = BTreeSet::from_iter(self.all.only(Phase::Retest).map(|it| it.transfer.ends()));
        let mut worse = BTreeMap::<_, Retested>::new();
        for (window, measured) in
            self.all.of(Phase::Matrix).filter(|it| pairs.contains(&it.1.transfer.ends()))
        {
            let (from, to) = measured.transfer.ends();
            let (first, replayed) = (self.share(measured), best(Phase::Replay, (from, to)));
            let [alone, alone_reversed] =
                [(from, to), (to, from)].map(|pair| best(Phase::Retest, pair).unwrap_or(0.0));
            let standing = match replayed {
                _ if first >= SLOW => Standing::Fine,
                _ if alone < SLOW => Standing::Bad,
                // One that was far slower the first time had more than the load against it.
                Some(again) if again < SLOW && first > again / 3.0 => Standing::UnderLoad,
                _ => Standing::Weakened,
            };
            let during = [window.start, window.end];
            let this =
                Retested { from, to, standing, first, during, alone, alone_reversed, replayed };
            let kept = worse.entry((from.min(to), from.max(to))).or_insert(this.clone());
            if (standing as u8, -first) > (kept.standing as u8, -kept.first) {
                *kept = this;
            }
        }
        let mut all = Vec::from_iter(worse.into_values());
        all.sort_by(|one, other| one.first.total_cmp(&other.first));
        all
    }

    pub(super) fn share(&self, measured: &Measured) -> f64 {
        measured.rate() / self.reference
    }

    pub(super) fn is_slow(&self, measured: &Measured) -> bool {
        self.share(measured) < SLOW
    }

    pub(super) fn standing(&self, standing: Standing) -> Vec<&Retested> {
        self.retested.iter().filter(|pair| pair.standing == standing).collect()
    }

    /// The matrix, without the transfers of these hosts.
    pub(super) fn without(&self, ranks: &[u32]) -> Record {
        let is_others =
            |it: &&Measured| !ranks.contains(&it.transfer.from) && !ranks.contains(&it.transfer.to);
        let others = self.all.only(Phase::Matrix).filter(is_others);
        Record { slow: others.clone().filter(|it| self.is_slow(it)).count(), all: others.count() }
    }

    /// The worst ports of the sweep and the best, each as they did when measured again.
    ///
    /// A lossy port may get through the short sweep by luck. So up to half of the best count with
    /// the worst, if they now lose clearly more than the others.
    pub(super) fn ports_again(&self) -> [Vec<&'a Measured>; 2] {
        let windows = self.all.windows.iter().filter(|window| window.phase == Phase::PortsAgain);
        let [mut worst, mut best]: [Vec<_>; 2] = [0, 1].map(|first| {
            windows.clone().skip(first).step_by(2).flat_map(|window| &window.transfers).collect()
        });
        best.sort_by(|one, other| one.loss().total_cmp(&other.loss()));
        let stands_out = |&start: &usize| {
            let (rest, lossiest) = best.split_at(start);
            Tally::of(lossiest.iter().copied()).has_lost_more_than(Tally::of(rest.iter().copied()))
        };
        if let Some(start) = (best.len().div_ceil(2)..best.len()).rev().find(stands_out) {
            worst.extend(best.drain(start..));
        }
        [worst, best]
    }

    /// All that ran with nothing beside it.
    pub(super) fn alone(&self) -> impl Iterator<Item = &'a Measured> + Clone + use<'a> {
        let all = self.all;
        [Phase::Retest, Phase::Ports, Phase::PortsAgain]
            .into_iter()
            .flat_map(move |phase| all.only(phase))
    }

    pub(super) fn name(&self, rank: u32) -> String {
        self.all.hosts[rank as usize].address.to_string()
    }

    pub(super) fn way(&self, (from, to): (u32, u32)) -> String {
        format!("{} to {}", self.name(from), self.name(to))
    }
}

impl Tally {
    pub(super) fn of<'a>(transfers: impl IntoIterator<Item = &'a Measured>) -> Self {
        transfers.into_iter().fold(Self::default(), |sum, Measured { sample, .. }| Self {
            packets: sum.packets.saturating_add(sample.packets),
            lost: sum.lost.saturating_add(sample.lost),
            marked: sum.marked.saturating_add(sample.marked),
        })
    }

    pub(super) fn loss(self) -> f64 {
        self.lost as f64 / self.packets.max(1) as f64
    }

    pub(super) fn marking(self) -> f64 {
        self.marked as f64 / self.packets.max(1) as f64
    }

    /// Whether chance hardly explains that this has lost more than `other`: by three standard
    /// deviations, and by a factor that matters.
    pub(super) fn has_lost_more_than(self, other: Self) -> bool {
        let share = self.packets as f64 / (self.packets as f64 + other.packets as f64).max(1.0);
        let lost = self.lost as f64 + other.lost as f64;
        let excess = self.lost as f64 - lost * share;
        excess > 3.0 * (lost * share * (1.0 - share)).sqrt() && self.loss() > 3.0 * other.loss()
    }
}

impl Record {
    pub(super) fn share(self) -> f64 {
        self.slow as f64 / self.all.max(1) as f64
    }
}

impl std::fmt::Display for Standing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(["fine", "weakened: slow once, then well", "slow under load", "bad"][*self as usize])
    }
}
