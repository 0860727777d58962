//! The probe's page. It opens with the finding, and ends with the request for the network team.

use maud::{Markup, html};

use super::charts;
use super::page::document;
use super::plot::{Axis, Marks};
use crate::probe::{Confidence, Phase, Probe, Standing};

/// Beyond so many hosts, a cell of the heat map stands for several, and shows their worst.
const MAX_CELLS: usize = 128;

pub(super) fn render(probe: &Probe) -> Markup {
    let all = &probe.measurements;
    let body = html! {
        header #verdict {
            h1 { (probe.headline()) }
            @for text in probe.evidence.iter().take(probe.blamed.len().min(1)).flat_map(|row| &row.support) { p { (text) } }
            p.note {
                (all.hosts.len()) " hosts, " (all.windows.len()) " windows, seed " (all.seed) ". The reference, which a healthy pair gets, is "
                (format!("{:.4}", probe.reference / 1e9).trim_end_matches('0').trim_end_matches('.')) " Gbit/s. "
                "Hosts see only what happens to their packets: this cannot prove a switch's mechanism, or name a device."
            }
            @for host in &all.hosts { @if let Some(gap) = &host.gap { p.flaw { "Gap: " (host.address) " is not fully measured: " bdi { (gap) } } } }
        }
        h2 { "Evidence map" }
        p.note { "The likeliest first. Confidence follows fixed rules, and is no probability." }
        (evidence(probe))
        h2 { "Measurements" }
        p.note { "Rates are shares of the reference. Under 70% is slow." }
        .charts.pair { (heat_map(probe)) (timeline(probe)) }
        h3 { "The worst pairs, measured again" }
        (retested(probe))
        h3 { "Sweeps of the worst pair" }
        .charts.pair { (sweeps(probe)) }
        (request(probe))
    };
    document("anyrdma probe", body)
}

/// What stands between backticks is a command.
fn prose(text: &str) -> Markup {
    html! { @for (nth, part) in text.split('`').enumerate() { @if nth % 2 == 1 { code { (part) } } @else { (part) } } }
}

fn evidence(probe: &Probe) -> Markup {
    html! {
        .scroll { table.map #evidence {
            tr { th { "Candidate" } th { "Confidence" } th { "Support" } th { "Counter-evidence" } th { "Other explanations" } th { "Next evidence" } }
            @for row in &probe.evidence {
                tr.none[row.confidence == Confidence::None] {
                    td { (row.cause) }
                    td.(row.confidence) { (row.confidence) }
                    @for texts in [&row.support, &row.counter_evidence] { td { @for text in texts { p { (text) } } } }
                    td { (row.other_explanations) }
                    td { (prose(row.next_evidence)) }
                }
            }
        } }
    }
}

/// From red at nothing to pale blue at the reference, which the colour-blind tell by lightness.
fn shade(share: f64) -> String {
    let stops =
        [[103.0, 0.0, 31.0], [214.0, 96.0, 77.0], [250.0, 200.0, 170.0], [190.0, 218.0, 235.0]];
    let place = (share.clamp(0.0, 1.0) * 3.0).min(2.999);
    let (low, high) = (stops[place as usize], stops[place as usize + 1]);
    let [red, green, blue] =
        [0, 1, 2].map(|nth| (low[nth] + (high[nth] - low[nth]) * place.fract()) as u8);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

fn heat_map(probe: &Probe) -> Markup {
    let hosts = &probe.measurements.hosts;
    let each = hosts.len().div_ceil(MAX_CELLS);
    let side = hosts.len().div_ceil(each);
    let mut cells = vec![None::<(f64, usize, usize)>; side * side];
    for (_, measured) in probe.measurements.of(Phase::Matrix) {
        let (from, to) = (measured.transfer.from as usize, measured.transfer.to as usize);
        let (cell, share) =
            (&mut cells[from / each * side + to / each], measured.rate() / probe.reference);
        *cell = cell.filter(|worst| worst.0 < share).or(Some((share, from, to)));
    }
    let (size, margin) = (400.0 / side as f64, 34.0);
    let at = |nth: usize| format!("{:.2}", margin + size * nth as f64);
    let middle = |nth: usize| format!("{:.1}", margin + size * (nth as f64 + 0.5));
    let width = format!("{:.2}", size - (size / 16.0).min(1.5));
    html! {
        figure #heat {
            figcaption { "Pair matrix: senders down, receivers across, by rank" }
            svg.heat viewBox="0 14 440 426" role="img" aria-label="Heat map of the pair matrix" {
                @for nth in (0..side).step_by(side.div_ceil(16)) {
                    text x=(middle(nth)) y="28" text-anchor="middle" { (nth * each) }
                    text x="28" y=(middle(nth)) text-anchor="end" dominant-baseline="middle" { (nth * each) }
                }
                @for (nth, cell) in cells.iter().enumerate().filter(|(nth, cell)| cell.is_some() || nth / side != nth % side) {
                    rect.gap[cell.is_none()] x=(at(nth % side)) y=(at(nth / side)) width=(width) height=(width)
                        fill=(cell.map_or("#8a9099".to_owned(), |cell| shade(cell.0))) {
                        title { @match cell {
                            Some((share, from, to)) => { (hosts[*from].address) " to " (hosts[*to].address) ": " (percent(*share)) },
                            None => "Not measured",
                        } }
                    }
                }
            }
            .key {
                @for share in [0.0, 0.25, 0.5, 0.75, 1.0] { span { span.swatch style={ "background:" (shade(share)) } {} (percent(share)) } }
                span { span.swatch style="background:#8a9099" {} "not measured" }
            }
        }
    }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn chart(title: &str, x: Axis, y: Axis, marks: &Marks<'_>, key: &[&str]) -> Markup {
    let key = html! { @for (nth, name) in key.iter().enumerate() { span { (charts::swatch(nth)) (name) } } };
    charts::figure(title, &key, x, y, marks)
}

fn timeline(probe: &Probe) -> Markup {
    let rounds = probe
        .measurements
        .windows
        .iter()
        .filter(|it| it.phase == Phase::Matrix && !it.transfers.is_empty());
    let lines = [0.5, 0.0].map(|rank| {
        let steps = rounds.clone().flat_map(|window| {
            let mut shares = Vec::from_iter(
                window.transfers.iter().map(|it| 100.0 * it.rate() / probe.reference),
            );
            shares.sort_by(f64::total_cmp);
            [window.start, window.end]
                .map(|time| (time, shares[(rank * shares.len() as f64) as usize]))
        });
        Vec::from_iter(steps)
    });
    let x = Axis::tight("Seconds since the start", lines[0].iter().map(|point| point.0));
    let y =
        Axis::from_zero("% of the reference", lines[0].iter().map(|point| point.1).chain([100.0]));
    chart(
        "The matrix's rounds over time",
        x,
        y,
        &Marks::Lines(&lines),
        &["median pair", "slowest pair"],
    )
}

fn sweeps(probe: &Probe) -> Markup {
    let ports = Vec::from_iter(probe.measurements.of(Phase::Ports).map(|(_, measured)| measured));
    let bars = Vec::from_iter(
        ports
            .iter()
            .map(|it| (100.0 * it.rate() / probe.reference, usize::from(it.sample.lost > 0))),
    );
    let x = Axis { label: "Source ports", low: 0.0, high: bars.len().max(1) as f64 };
    let y = Axis::from_zero("% of the reference", bars.iter().map(|bar| bar.0).chain([100.0]));
    html! {
        (chart("One source port at a time", x, y, &Marks::Bars(&bars), &["nothing lost", "with loss"]))
        .scroll { table.figures {
            tr { th { "Message, bytes" } th { "Arrived" } th { "Each, us" } }
            @for (_, it) in probe.measurements.of(Phase::Sizes) {
                tr {
                    td { (it.transfer.bytes) }
                    td { (it.sample.done) " of " (it.transfer.count) }
                    td { @if it.sample.done > 0 { (format!("{:.1}", 1e6 * it.sample.seconds / f64::from(it.sample.done))) } }
                }
            }
        } }
    }
}

fn retested(probe: &Probe) -> Markup {
    let name = |rank: u32| probe.measurements.hosts[rank as usize].address;
    html! {
        .scroll { table.figures #retested {
            tr { th { "Pair" } th { "In the matrix" } th { "Alone" } th { "Alone, reversed" } th { "Its round again" } th { "Standing" } }
            @for pair in &probe.retested {
                tr {
                    td { (name(pair.from)) " to " (name(pair.to)) }
                    @for share in [Some(pair.first), Some(pair.alone), Some(pair.alone_reversed), pair.replayed] {
                        td { (share.map(percent).unwrap_or_default()) }
                    }
                    td.bad[pair.standing == Standing::Bad].under_load[pair.standing == Standing::UnderLoad] { (pair.standing) }
                }
            }
        } }
    }
}

fn request(probe: &Probe) -> Markup {
    let request = &probe.request;
    html! {
        section #request {
            h2 { "Request for the network team" }
            p {
                "From " b { (request.time[0]) } " to " b { (request.time[1]) } ", for UDP port 4791 between "
                (Vec::from_iter(request.hosts.iter().map(ToString::to_string)).join(", ")) " and their peers. "
                code { "probe.json" } " has each window's time, hosts and counters."
            }
            .scroll { table {
                tr { th { "Counters needed" } th { "They would separate" } }
                @for wanted in &request.counters {
                    tr { td { (wanted.counters) } td { (Vec::from_iter(wanted.separates.iter().map(ToString::to_string)).join("; ")) } }
                }
            } }
        }
    }
}
