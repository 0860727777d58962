//! The page: one file, with no script and nothing to fetch. It opens with the verdict.

use std::collections::BTreeSet;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::charts::{Charts, swatch};
use crate::{Comparison, Mode, Results, VariantResult, Verdict};

pub(super) fn document(title: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:";
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { (body) }
        }
    }
}

pub(crate) fn render(results: &Results) -> Markup {
    let (charts, variants) = (Charts::new(&results.variants), &results.variants);
    document(
        &format!("{} · anyrdma lab", results.scenario),
        html! {
                (verdict(results))
                h2 { "Figures" }
                p.note { "Each variant's median run, by the time of its last flow." }
                (figures(results))
                h2 { "Flows" }
                p.note {
                    "All seeds together."
                    @if charts.shown() < variants.len() { " The charts have the first " (charts.shown()) " variants." }
                }
                .charts.pair { (charts.distributions()) }
                h2 { "The fabric" }
                p.note { "From here on, each variant's run with its first seed." }
                .charts { (charts.fabric()) }
                h2 { "Flow by flow" }
                p.note { "Up to 16 flows, by their source and destination." }
                (charts.flows())
                (setup(results))
        },
    )
}

fn verdict(results: &Results) -> Markup {
    let (comparisons, flaws) = (results.comparisons(), results.flaws());
    let ends = comparisons
        .iter()
        .flat_map(|found| found.interval.into_iter().flatten().chain(found.change));
    let reach = ends.map(f64::abs).fold(0.01, f64::max);
    let runs: usize = results.variants.iter().map(|variant| variant.runs.len()).sum();
    html! {
        header #verdict {
            h1 { (headline(&comparisons, !flaws.is_empty())) }
            p.note {
                bdi { (results.scenario) } ", " (runs) @if runs == 1 { " run, " } @else { " runs, " }
                @match (results.mode, &results.variants[0].runs[0].real) {
                    (Mode::Live, Some(real)) => {
                        "live on " (real.link)
                        @if real.scale > 1 { ", slowed " (real.scale) " times and given in the scenario's own units" }
                    }
                    (_, Some(real)) => { "on " (results.hosts.len()) " hosts over " (real.link) }
                    _ => "simulated",
                }
                ". Judged by " (results.metric.meaning()) ". The intervals hold together with 95% confidence."
            }
            @for flaw in &flaws { p.flaw { (flaw) } }
            @if !comparisons.is_empty() {
                .scroll { table {
                    tr { th { "Variant" } th { "Against" } th { "Verdict" } th { "Change (interval)" } th {} }
                    @for found in &comparisons {
                        tr {
                            td { bdi { (found.variant) } }
                            td { bdi { (found.baseline) } }
                            td { span.verdict.(class(found.verdict)) { (found.verdict) } }
                            td { (found.evidence()) }
                            td { (interval(found, reach)) }
                        }
                    }
                } }
            }
        }
    }
}

fn headline(comparisons: &[Comparison], has_flaws: bool) -> Markup {
    let with =
        |verdict| Vec::from_iter(comparisons.iter().filter(|found| found.verdict == verdict));
    let claim = |verdict: Verdict| {
        html! {
            @match with(verdict)[..] {
                [] => {}
                [only] => { bdi { (only.variant) } " is " (verdict) " than " bdi { (only.baseline) } ". " }
                [a, b] if a.baseline == b.baseline => {
                    bdi { (a.variant) } " and " bdi { (b.variant) } " are " (verdict) " than " bdi { (a.baseline) } ". "
                }
                ref several => { (several.len()) " variants are " (verdict) " than their baseline. " }
            }
        }
    };
    html! {
        @if has_flaws { "Some runs have failed or are invalid. " }
        (claim(Verdict::Better)) (claim(Verdict::Worse))
        @if comparisons.is_empty() {
            "One variant, and nothing to compare it with."
        } @else if with(Verdict::Better).is_empty() && with(Verdict::Worse).is_empty() {
            @if with(Verdict::NoDifferenceShown).is_empty() { "Nothing could be compared." } @else { "No difference shown." }
        }
    }
}

fn class(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Better => "better",
        Verdict::Worse => "worse",
        Verdict::NoDifferenceShown | Verdict::NotCompared => "unknown",
    }
}

/// A bar around the line of no change, on a track that goes to `reach` on both sides.
fn interval(found: &Comparison, reach: f64) -> Markup {
    let place = |change: f64| 50.0 + 48.0 * change / reach;
    html! {
        .track.(class(found.verdict)) {
            @if let Some([low, high]) = found.interval {
                .range style=(format!("left:{:.1}%;right:{:.1}%", place(low), 100.0 - place(high))) {}
            }
            @if let Some(change) = found.change { .point style=(format!("left:{:.1}%", place(change))) {} }
        }
    }
}

fn figures(results: &Results) -> Markup {
    let rows = results.rows();
    let columns = crate::Row::columns(&rows);
    html! {
        .scroll { table.figures {
            tr { th { "Variant" } @for (heading, _) in &columns { th { (heading) } } }
            @for (nth, row) in rows.iter().enumerate() {
                tr { td { (swatch(nth)) bdi { (row.variant) } } @for (_, cells) in &columns { td { (cells[nth]) } } }
            }
        } }
    }
}

fn setup(results: &Results) -> Markup {
    let (variants, build) = (&results.variants, &results.build);
    let keys = BTreeSet::from_iter(variants.iter().flat_map(|variant| variant.settings.keys()));
    let value = |variant: &VariantResult, key: &String| {
        variant.settings.get(key).cloned().unwrap_or_default()
    };
    let (same, different): (Vec<_>, Vec<_>) = keys.into_iter().partition(|key| {
        variants.iter().all(|variant| value(variant, key) == value(&variants[0], key))
    });
    html! {
        h2 { "Set-up" }
        @if !different.is_empty() {
            .scroll { table {
                tr { th { "Variant" } @for key in &different { th { (key) } } }
                @for variant in variants {
                    tr { td { bdi { (variant.variant) } } @for key in &different { td { (value(variant, key)) } } }
                }
            } }
        }
        dl { @for key in &same { div { dt { (key) } dd { (value(&variants[0], key)) } } } }
        p.note {
            "anyrdma " (build.version) @if let Some(commit) = &build.commit { ", commit " (commit) }
            @if !build.optimised { ", a debug build" }
            ". To repeat it: " code { "anyrdma lab run results.json" @match results.mode {
                Mode::Simulated => {},
                Mode::Live => " --live",
                Mode::Hosts => " --hosts FILE",
            }
            @if let Some(real) = &variants[0].runs[0].real {
                " --link " (real.link) @if results.mode == Mode::Live { " --scale " (real.scale) }
            } }
            @for (key, value) in &results.endpoint { ", with " code { "ANYRDMA_" (key.to_uppercase()) "=" (value) } }
        }
    }
}
