//! The causes that go with a host, a pair or a moment.

use super::{Cause, Confidence, Evidence, percent};
use crate::probe::measurements::quantile;
use crate::probe::signs::{Record, Signs};
use crate::probe::{Measured, Phase, Standing};

/// Under this share of the reference, a passing slowness is more than a busy host's jitter.
const STALLED: f64 = 0.35;

/// Those that are slow with nearly every peer, in either direction, while most hosts are not.
fn suspects(signs: &Signs<'_>) -> Vec<u32> {
    let is_bad = |record: &Record| record.all >= 2 && record.share() >= 0.9;
    let ranks = (0..).zip(&signs.records).filter(|(_, both)| both.iter().any(is_bad));
    let ranks = Vec::from_iter(ranks.map(|(rank, _)| rank));
    let rest = signs.without(&ranks);
    if rest.all > 0 && rest.share() < 0.5 && 2 * ranks.len() < signs.records.len() {
        ranks
    } else {
        Vec::new()
    }
}

pub(super) fn bad_host(signs: &Signs<'_>) -> Evidence {
    let mut row = Evidence::new(
        Cause::BadHost,
        "Its cable or switch port, a limit that the cloud sets on it, its firewall, or another job on it.",
        "Run `anyrdma doctor` and `ethtool -S` on it, and probe again with a spare host on its port.",
    );
    let ranks = suspects(signs);
    for &rank in ranks.iter().take(8) {
        let is_its = |from: u32, to: u32| from == rank || to == rank;
        let its =
            signs.all.only(Phase::Matrix).filter(|it| is_its(it.transfer.from, it.transfer.to));
        let ([sent, received], median) =
            (signs.records[rank as usize], quantile(its.map(|it| signs.share(it)), 0.5));
        let pattern = format!(
            "{} is slow to {} of {} peers and from {} of {}, at a median {} of the reference.",
            signs.name(rank),
            sent.slow,
            sent.all,
            received.slow,
            received.all,
            percent(median)
        );
        row.supported(Confidence::Medium, [rank], pattern);
        match signs.standing(Standing::Bad).iter().filter(|pair| is_its(pair.from, pair.to)).count()
        {
            0 => row.countered(format!(
                "No pair with {} was shown to be slow alone.",
                signs.name(rank)
            )),
            count => row.supported(
                Confidence::High,
                [rank],
                format!("{count} of its pairs stayed slow alone."),
            ),
        }
    }
    let Record { slow, all } = signs.without(&ranks);
    match (ranks.is_empty(), slow) {
        (false, _) => row.supported(
            Confidence::Low,
            [],
            format!("Of the other {all} transfers, {slow} are slow."),
        ),
        (true, _) if signs.records.len() < 3 => {
            row.countered("With two hosts, a host cannot be told from the pair.")
        }
        (true, 0) => row.countered(format!("None of the matrix's {all} transfers is slow.")),
        (true, _) => {
            row.countered("No host stands out by being slow with nearly all of its peers.")
        }
    }
    row
}

pub(super) fn bad_pair(signs: &Signs<'_>) -> Evidence {
    let mut row = Evidence::new(
        Cause::BadPair,
        "A route, a policy or a policer that applies to these two addresses only, or a link that only they use.",
        "Compare `traceroute -U -p 4791` of this pair with that of a good one, and try other addresses on the same hosts.",
    );
    for pair in signs.standing(Standing::Bad) {
        let others = |rank: u32, direction: usize| {
            signs.records[rank as usize][direction].slow.saturating_sub(1)
        };
        let (way, shared) =
            (signs.way((pair.from, pair.to)), others(pair.from, 0).max(others(pair.to, 1)));
        if shared <= signs.records.len() / 8 {
            let text = format!(
                "{way} has {} of the reference alone, and both do well with others.",
                percent(pair.alone)
            );
            row.supported(
                if signs.records.len() > 2 { Confidence::High } else { Confidence::Medium },
                [pair.from, pair.to],
                text,
            );
        } else if row.counter_evidence.is_empty() {
            row.countered(format!(
                "{way} is slow alone, but one of the two is slow with {shared} other peers too."
            ));
        }
    }
    let recovered = signs
        .retested
        .iter()
        .filter(|it| matches!(it.standing, Standing::Weakened | Standing::UnderLoad));
    match recovered.count() {
        0 if signs.standing(Standing::Bad).is_empty() => {
            row.countered("Even the worst pairs are not slow.")
        }
        0 => {}
        count => row.countered(format!(
            "{count} slow pair(s) recovered when measured alone, which weakens the case."
        )),
    }
    row
}

pub(super) fn stall(signs: &Signs<'_>) -> Evidence {
    let mut row = Evidence::new(
        Cause::Stall,
        "A paused or migrating VM, a link that flapped, a route that changed, or another job's burst.",
        "Look in the hosts' and switches' logs at that time, and probe again or watch `anyrdma top` to see if it recurs.",
    );
    for pair in signs.standing(Standing::Weakened) {
        let [start, end] = pair.during;
        let text = format!(
            "{} had {} of the reference from {start:.3} to {end:.3} s, but {} alone later{}.",
            signs.way((pair.from, pair.to)),
            percent(pair.first),
            percent(pair.alone),
            pair.replayed
                .map(|again| format!(" and {} under the same load", percent(again)))
                .unwrap_or_default()
        );
        row.supported(
            if pair.first < STALLED { Confidence::Medium } else { Confidence::Low },
            [pair.from, pair.to],
            text,
        );
    }
    row.countered(match row.confidence {
        Confidence::None => "No pair was slow once and well afterwards. A stall between its windows would be missed.",
        Confidence::Low => "That is within what a busy host's scheduling does.",
        _ => "It did not repeat, so it could not be examined.",
    });
    row
}

pub(super) fn endpoint_cpu(signs: &Signs<'_>) -> Evidence {
    let mut row = Evidence::new(
        Cause::EndpointCpu,
        "Interrupts or another job on the same core, a CPU quota, or receive rings that are too small.",
        "Watch `mpstat -P ALL 1` and `anyrdma top` there, and probe again with more `threads`, or pinned by `cpus`.",
    );
    let (slow_hosts, mut loads) = (suspects(signs), Vec::new());
    for rank in 0..signs.records.len() as u32 {
        let rounds = signs.all.windows.iter().filter(|window| window.phase == Phase::Matrix);
        let its = Vec::from_iter(rounds.filter_map(|window| window.hosts.get(&rank)));
        let total = |name: &str| {
            its.iter()
                .filter_map(|it| it.counters.get(name))
                .map(|&count| count as f64)
                .sum::<f64>()
        };
        let dropped = total("dropped_ring_full") + total("dropped_socket_full");
        let busy = quantile(its.iter().filter_map(|it| it.busy), 0.5);
        let (name, is_slow) = (signs.name(rank), slow_hosts.contains(&rank));
        if dropped > (0.001 * total("rx_packets")).max(10.0) && row.support.len() < 8 {
            let confidence = if is_slow { Confidence::High } else { Confidence::Medium };
            row.supported(
                confidence,
                [rank],
                format!("{name} dropped {dropped} times for a full ring or socket."),
            );
        }
        loads.push((busy, rank));
    }
    let usual = quantile(loads.iter().map(|load| load.0), 0.5);
    for &(busy, rank) in
        loads.iter().filter(|(busy, rank)| *busy >= 0.85 && slow_hosts.contains(rank)).take(8)
    {
        let text = format!(
            "{}, which is slow, wanted a core {} of the time; the median host {}.",
            signs.name(rank),
            percent(busy),
            percent(usual)
        );
        row.supported(
            if usual < 0.6 { Confidence::High } else { Confidence::Medium },
            [rank],
            text,
        );
    }
    if usual >= 0.85 {
        let best = quantile(signs.all.only(Phase::Matrix).map(Measured::rate), 1.0) / 1e9;
        let text = format!(
            "The median host wanted a core {} of the time, so a fault above {best:.1} Gbit/s would not show.",
            percent(usual)
        );
        row.supported(Confidence::Low, [], text);
    } else if signs.all.started.is_none() {
        row.countered("Simulated hosts have no CPU.");
    } else {
        row.countered(format!("The median host wanted a core {} of the time.", percent(usual)));
    }
    row
}
