//! The causes that show only under load.

use super::{Cause, Confidence, Evidence, percent};
use crate::probe::measurements::quantile;
use crate::probe::signs::{Signs, Tally};
use crate::probe::{Measured, Phase, Standing};

pub(super) fn oversubscription(signs: &Signs<'_>) -> Evidence {
    let mut row = Evidence::new(
        Cause::Oversubscription,
        "Links that are down or slow in a tier, other jobs' traffic, or VMs that share a machine. From the hosts, too few links and a poor hash look alike.",
        "Read the uplinks' load during the matrix: all full means too few, and uneven means collisions. Or probe again with `--paths spray`.",
    );
    let (matrix, pairs) = (signs.without(&[]), signs.standing(Standing::UnderLoad));
    let Some(first) = pairs.first() else {
        row.countered(match matrix.slow {
            0 => "With all hosts sending at once, no pair is slow.",
            _ => "No pair is well alone and slow again under the same load.",
        });
        return row;
    };
    let text = format!(
        "{} of the {} worst pairs are well alone, and slow again when their round is repeated: {} has {}, then {} alone, then {}.",
        pairs.len(),
        signs.retested.len(),
        signs.way((first.from, first.to)),
        percent(first.first),
        percent(first.alone),
        percent(first.replayed.unwrap_or(0.0))
    );
    row.supported(Confidence::Low, pairs.iter().flat_map(|pair| [pair.from, pair.to]), text);
    let extent = format!("{} of the matrix's {} transfers are slow.", matrix.slow, matrix.all);
    let is_deep = quantile(pairs.iter().filter_map(|pair| pair.replayed), 0.5) < 0.55;
    match matrix.share() {
        0.25.. if pairs.len() >= 2 && is_deep => row.supported(Confidence::High, [], extent),
        0.1.. if pairs.len() >= 2 && is_deep => row.supported(Confidence::Medium, [], extent),
        _ if is_deep => row.countered(format!("Only {extent}")),
        _ => row
            .countered("They keep over half of the reference, as on a sound fabric that is full."),
    }
    row
}

/// The transfers toward the one receiver, and that of the pair beside them.
fn incast_of<'a>(signs: &Signs<'a>) -> (Vec<&'a Measured>, Vec<&'a Measured>) {
    let all = signs.all.only(Phase::Incast);
    let receiver = all.clone().next().map(|it| it.transfer.to);
    all.partition(|it| Some(it.transfer.to) == receiver)
}

pub(super) fn incast(signs: &Signs<'_>) -> Evidence {
    let mut row = Evidence::new(
        Cause::Incast,
        "A congestion algorithm that does not suit this fabric, or a receiver whose CPU cannot keep up.",
        "Read the discards and the queue depth of the receiver's switch port, and probe again with `--cc eqds`.",
    );
    let (many, _) = incast_of(signs);
    let Some(first) = many.first() else {
        row.countered("It takes three hosts to measure.");
        return row;
    };
    let seconds = quantile(many.iter().map(|it| it.sample.seconds), 1.0);
    let together =
        many.iter().map(|it| signs.share(it) * it.sample.seconds).sum::<f64>() / seconds.max(1e-12);
    let text = format!(
        "{} senders to {} together get {} of the reference, and lose {}.",
        many.len(),
        signs.name(first.transfer.to),
        percent(together),
        percent(Tally::of(many.iter().copied()).loss())
    );
    match together {
        ..0.5 => row.supported(Confidence::Medium, [first.transfer.to], text),
        ..0.7 => row.supported(Confidence::Low, [first.transfer.to], text),
        _ => row.countered(text),
    }
    row
}

pub(super) fn ecn_or_pfc(signs: &Signs<'_>) -> Evidence {
    let mut row = Evidence::new(
        Cause::EcnOrPfc,
        "Real congestion, which marks and pauses are there to signal, or a link that the flows happen to share. Hosts see no pauses between switches.",
        "Read the switches' ECN thresholds, marks and pause frames for these windows.",
    );
    let (alone, loaded) = (Tally::of(signs.alone()), Tally::of(signs.all.only(Phase::Matrix)));
    let text = format!(
        "{} of packets are marked with nothing else running, and {} in the matrix.",
        percent(alone.marking()),
        percent(loaded.marking())
    );
    let marked = signs
        .alone()
        .filter(|it| it.sample.marked > 0)
        .flat_map(|it| [it.transfer.from, it.transfer.to]);
    match alone.marking() {
        0.2.. if !signs.standing(Standing::Bad).is_empty() => {
            row.supported(Confidence::Medium, marked, text)
        }
        0.2.. => row.supported(Confidence::Low, marked, text),
        _ if alone.marked == 0 && loaded.marked == 0 => row.countered(
            "No packet was marked. But only those of an algorithm that uses ECN can be, as with --cc dcqcn.",
        ),
        _ => row.countered(text),
    }
    let (many, beside) = incast_of(signs);
    if let Some(&bystander) = beside.first() {
        let (pair, share) = (bystander.transfer.ends(), signs.share(bystander));
        let usual = signs
            .all
            .only(Phase::Matrix)
            .find(|it| it.transfer.ends() == pair)
            .map_or(0.0, |it| signs.share(it));
        let text = format!(
            "Beside an incast that it has no part in, {} has {} of the reference.",
            signs.way(pair),
            percent(share)
        );
        // Pauses spread to bystanders, and lose nothing.
        if share < 0.4 * usual && Tally::of(many).lost == 0 && bystander.sample.lost == 0 {
            row.supported(
                Confidence::Medium,
                [pair.0, pair.1],
                text + " Nothing is lost, as with pauses.",
            );
        } else {
            row.countered(text);
        }
    }
    row
}
