//! The causes that show with nothing else on the fabric.

use super::{Cause, Confidence, Evidence, percent};
use crate::probe::measurements::quantile;
use crate::probe::signs::{SLOW, Signs, Tally};
use crate::probe::{Measured, Phase};

fn ends(measured: &Measured) -> [u32; 2] {
    measured.transfer.ends().into()
}

pub(super) fn mtu(signs: &Signs<'_>) -> Evidence {
    let mut row = Evidence::new(
        Cause::Mtu,
        "A tunnel that adds headers, or a filter or policer that goes by size.",
        "Run `anyrdma doctor PEER` on this pair for the exact size, and probe again with a lower `--mtu`.",
    );
    let sizes = Vec::from_iter(signs.all.only(Phase::Sizes));
    let passing = sizes.iter().take_while(|it| it.sample.done == it.transfer.count).count();
    let (small, large) = sizes.split_at(passing);
    match (small.last(), large.first()) {
        // Beyond the path MTU, a longer message has no longer packets.
        (Some(last), Some(first)) if large.len() > 1 && large.iter().all(|it| it.is_blocked()) => {
            let port = first.sample.source_port.filter(|_| first.transfer.path.is_some());
            let text = format!(
                "From {}{}, messages of {} bytes arrive, and none of {} or more.",
                signs.way(first.transfer.ends()),
                port.map(|port| format!(" on source port {port}")).unwrap_or_default(),
                last.transfer.bytes,
                first.transfer.bytes
            );
            row.supported(Confidence::High, ends(first), text);
        }
        (Some(last), None) => row.countered(format!(
            "On the worst pair, every size up to {} bytes arrives.",
            last.transfer.bytes
        )),
        _ => row.countered("On the worst pair, what arrives does not go by size."),
    }
    for (phase, what) in
        [(Phase::Matrix, "transfers of the matrix"), (Phase::Ports, "source ports")]
    {
        let all = signs.all.only(phase);
        if let blocked @ 1.. = all.clone().filter(|it| it.is_blocked()).count() {
            row.supported(
                Confidence::Low,
                [],
                format!("On {blocked} of {} {what}, only small messages got through.", all.count()),
            );
        }
    }
    row
}

pub(super) fn bad_path(signs: &Signs<'_>) -> Evidence {
    let mut row = Evidence::new(
        Cause::BadPath,
        "One member of a bundle of links, one rail, one NIC queue, or another job's flow on that path.",
        "Trace a bad and a good source port with `traceroute -U --sport=PORT -p 4791`, and read the error counters where they part.",
    );
    let [worst, best] = signs.ports_again();
    let (usual, clean) =
        (quantile(best.iter().map(|it| it.rate()), 0.5), Tally::of(best.iter().copied()));
    let is_slower = |it: &Measured| it.rate() < SLOW * usual;
    let has_lost = Tally::of(worst.iter().copied()).has_lost_more_than(clean);
    // Loss that is everywhere slows a port now and then, too.
    let is_bad = |it: &Measured| match clean.lost {
        0..3 if is_slower(it) => true,
        _ => it.sample.done == 0 && usual > 0.0 || has_lost && it.loss() > 3.0 * clean.loss(),
    };
    let bad = Vec::from_iter(worst.iter().copied().filter(|it| is_bad(it)));
    let swept = Vec::from_iter(signs.all.only(Phase::Ports));
    if let Some(first) = bad.first() {
        let ports = Vec::from_iter(
            bad.iter().filter_map(|it| it.sample.source_port).map(|port| port.to_string()),
        );
        let text = format!(
            "From {}, source ports {} were among the worst of {}. Measured again, they lost {} of their packets and had {} of the rate of the best ports, which lost {}.",
            signs.way(first.transfer.ends()),
            ports.join(", "),
            swept.len(),
            percent(Tally::of(bad.iter().copied()).loss()),
            percent(quantile(bad.iter().map(|it| it.rate()), 0.5) / usual.max(1.0)),
            percent(clean.loss())
        );
        // One port that is slow without loss may have met a stall, or not.
        let was_slow = |it: &&&Measured| {
            swept.iter().any(|first| first.transfer.path == it.transfer.path && is_slower(first))
        };
        let confidence = match bad.iter().filter(was_slow).count() {
            _ if has_lost => Confidence::High,
            0 => Confidence::Low,
            1 => Confidence::Medium,
            _ => Confidence::High,
        };
        row.supported(confidence, ends(first), text);
    } else if let Some(first) = swept.first() {
        let way = signs.way(first.transfer.ends());
        row.countered(format!(
            "From {way}, the worst of {} source ports did like the best when measured again.",
            swept.len()
        ));
    }
    let rails = signs.all.windows.iter().filter(|window| window.phase == Phase::Rails);
    let rails = Vec::from_iter(
        rails.map(|window| quantile(window.transfers.iter().map(Measured::rate), 0.5)),
    );
    let fastest = quantile(rails.iter().copied(), 1.0).max(1.0);
    for (nth, rate) in rails.iter().enumerate() {
        let text =
            format!("Rail {nth} has {} of the fastest rail's rate.", percent(rate / fastest));
        match rate / fastest {
            ..0.5 => row.supported(Confidence::Medium, [], text),
            ..1.0 => row.countered(text),
            _ => {}
        }
    }
    row
}

pub(super) fn random_loss(signs: &Signs<'_>) -> Evidence {
    let mut row = Evidence::new(
        Cause::RandomLoss,
        "A dirty link that all of these paths share, a policer, shallow buffers, or other jobs' traffic.",
        "Read the FCS, FEC and discard counters along this pair's way, before and after another probe.",
    );
    let (alone, clean) =
        (Tally::of(signs.alone()), Tally::of(signs.ports_again()[1].iter().copied()));
    let text = format!(
        "With nothing else running, {} of {} packets were lost.",
        alone.lost, alone.packets
    );
    if alone.lost < 5 || alone.loss() < 0.0005 {
        row.countered(text);
        return row;
    }
    let losers = signs.alone().filter(|it| it.sample.lost > 0);
    row.supported(Confidence::Low, losers.clone().flat_map(ends), text);
    match (clean.lost, losers.count()) {
        (3.., 8..) => row.supported(
            Confidence::High,
            [],
            format!("Even the best source ports lose {}.", percent(clean.loss())),
        ),
        (_, count @ 8..) => {
            row.supported(Confidence::Medium, [], format!("That was spread over {count} windows."))
        }
        (_, count) => row.countered(format!("All of that fell in {count} window(s).")),
    }
    row
}
