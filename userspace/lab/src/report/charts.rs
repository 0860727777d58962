//! Which charts a page has, and what is in them.

use maud::{Markup, PreEscaped, html};

use super::plot::{self, Axis, COLOURS, Line, Marks};
use crate::{FlowResult, FlowTrace, Series, Trace, VariantResult};

/// The points of a distribution's curve, and of a rate's.
const STEPS: usize = 400;
const BINS: usize = 60;

pub(super) struct Charts<'a> {
    /// No more than there are colours.
    variants: &'a [VariantResult],
    traces: Vec<&'a Trace>,
    /// With its unit in microseconds.
    time: (Axis, f64),
}

pub(super) fn swatch(nth: usize) -> Markup {
    html! { @if let Some(colour) = COLOURS.get(nth) { span.swatch style={ "background:#" (format!("{colour:06x}")) } {} } }
}

pub(super) fn figure(title: &str, key: &Markup, x: Axis, y: Axis, marks: &Marks<'_>) -> Markup {
    html! {
        figure {
            figcaption { (title) }
            @match plot::draw(x, y, marks) {
                Ok(svg) => (PreEscaped(svg)),
                Err(error) => p.note { "This could not be drawn: " (error) },
            }
            .key { (key) }
        }
    }
}

fn absent(title: &str, reason: &str) -> Markup {
    html! { figure.absent { figcaption { (title) } p.note { (reason) } } }
}

fn heights<'a>(lines: impl IntoIterator<Item = &'a Line>) -> impl Iterator<Item = f64> {
    lines.into_iter().flatten().map(|point| point.1)
}

/// The name of an axis of times up to `us`, by whether it is a `duration`, and its unit.
fn unit(us: f64, is_duration: bool) -> (&'static str, f64) {
    let (labels, unit) = match us {
        ..2e3 => (["time, µs", "completion time, µs"], 1.0),
        ..2e6 => (["time, ms", "completion time, ms"], 1e3),
        _ => (["time, s", "completion time, s"], 1e6),
    };
    (labels[usize::from(is_duration)], unit)
}

impl<'a> Charts<'a> {
    pub(super) fn new(variants: &'a [VariantResult]) -> Self {
        let variants = &variants[..variants.len().min(COLOURS.len())];
        let traces =
            Vec::from_iter(variants.iter().map_while(|variant| variant.runs[0].trace.as_ref()));
        let end = traces
            .iter()
            .filter_map(|trace| trace.delivered.0.last())
            .map(|last| last.0)
            .fold(0.0, f64::max);
        let (label, unit) = unit(end, false);
        Self { variants, traces, time: (Axis::from_zero(label, [end / unit].into_iter()), unit) }
    }

    pub(super) fn shown(&self) -> usize {
        self.variants.len()
    }

    fn key(&self) -> Markup {
        html! { @for (nth, variant) in self.variants.iter().enumerate() { span { (swatch(nth)) bdi { (variant.variant) } } } }
    }

    /// Over the flows of all seeds.
    pub(super) fn distributions(&self) -> Markup {
        let flows = |variant: &'a VariantResult| variant.runs.iter().flat_map(|run| &run.per_flow);
        let longest =
            self.variants.iter().flat_map(flows).filter_map(|flow| flow.fct_us).fold(0.0, f64::max);
        let (label, unit) = unit(longest, true);
        let distribution = |title, label, value: &dyn Fn(&FlowResult) -> Option<f64>| {
            let lines = Vec::from_iter(
                self.variants.iter().map(|variant| cumulative(flows(variant).map(value))),
            );
            let x = Axis::tight(label, lines.iter().flatten().map(|point| point.0));
            figure(
                title,
                &self.key(),
                x,
                Axis::from_zero("% of flows", [100.0].into_iter()),
                &Marks::Lines(&lines),
            )
        };
        html! {
            (distribution("Completion times", label, &|flow| Some(flow.fct_us? / unit)))
            (distribution("Slowdowns", "completion time / time alone", &FlowResult::slowdown))
        }
    }

    fn line(&self, series: &Series, factor: f64) -> Line {
        series.0.iter().map(|&(us, value)| (us / self.time.1, value as f64 * factor)).collect()
    }

    /// In Gbit/s, from its first byte to its last.
    fn rate(&self, delivered: &Series) -> Line {
        let first =
            delivered.0.iter().take_while(|point| point.1 == 0).last().map_or(0.0, |point| point.0);
        let last = delivered
            .0
            .iter()
            .find(|point| point.1 == delivered.total())
            .map_or(first, |point| point.0);
        let bins = delivered.0.len().div_ceil(2).clamp(1, BINS);
        let step = (last - first) / bins as f64;
        let rate = |bin: usize| {
            (delivered.at(first + (bin + 1) as f64 * step)
                - delivered.at(first + bin as f64 * step))
                * 8e-3
                / step
        };
        let middles = (0..bins).map(|bin| (first + (bin as f64 + 0.5) * step, rate(bin)));
        let points = [(first, rate(0))].into_iter().chain(middles).chain([(last, rate(bins - 1))]);
        points.filter(|_| step > 0.0).map(|(us, rate)| (us / self.time.1, rate)).collect()
    }

    pub(super) fn fabric(&self) -> Markup {
        let chart = |title, label, factor, series: fn(&Trace) -> &Series| {
            let lines =
                Vec::from_iter(self.traces.iter().map(|trace| self.line(series(trace), factor)));
            match heights(&lines).reduce(f64::max) {
                None => absent(title, "A real fabric does not tell."),
                Some(0.0) => absent(title, "None, in any variant."),
                Some(_) => figure(
                    title,
                    &self.key(),
                    self.time.0,
                    Axis::from_zero(label, heights(&lines)),
                    &Marks::Lines(&lines),
                ),
            }
        };
        let rates = Vec::from_iter(self.traces.iter().map(|trace| self.rate(&trace.delivered)));
        html! {
            (figure("Goodput of all flows", &self.key(), self.time.0, Axis::from_zero("Gbit/s", heights(&rates)), &Marks::Lines(&rates)))
            (chart("Queue depth", "deepest queue, KiB", 1.0 / 1024.0, |trace| &trace.queue_bytes))
            (chart("ECN marks", "packets so far", 1.0, |trace| &trace.marks))
            (chart("Resends", "packets so far", 1.0, |trace| &trace.retransmits))
            (chart("Drops", "packets so far", 1.0, |trace| &trace.drops))
            (chart("Trimmed packets", "packets so far", 1.0, |trace| &trace.trims))
        }
    }

    /// A row for each variant, all on the same axes.
    pub(super) fn flows(&self) -> Markup {
        let lines = |line: &dyn Fn(&FlowTrace) -> Line| {
            Vec::from_iter(
                self.traces.iter().map(|trace| Vec::from_iter(trace.flows.iter().map(line))),
            )
        };
        let (rates, windows) = (
            lines(&|flow| self.rate(&flow.delivered)),
            lines(&|flow| self.line(&flow.window, 1.0)),
        );
        let rate_axis = Axis::from_zero("Gbit/s", heights(rates.iter().flatten()));
        let window_axis = Axis::from_zero("packets", heights(windows.iter().flatten()));
        let loads =
            self.traces.iter().flat_map(|trace| &trace.paths).map(|link| link.bytes as f64 / 1e6);
        let load_axis = Axis::from_zero("MB carried", loads);
        html! {
            @for (nth, (variant, trace)) in self.variants.iter().zip(&self.traces).enumerate() {
                @let key = html! {
                    @for (nth, traced) in trace.flows.iter().enumerate() {
                        @if let Some(flow) = variant.runs[0].per_flow.get(traced.flow) {
                            span { (swatch(nth % COLOURS.len())) (flow.source) "→" (flow.destination) }
                        }
                    }
                };
                h3 { (swatch(nth)) bdi { (variant.variant) } }
                .charts {
                    (figure("Rate per flow", &key, self.time.0, rate_axis, &Marks::Lines(&rates[nth])))
                    @if windows[nth].iter().all(Vec::is_empty) {
                        (absent("Window per flow", "No sample: it is taken while a WRITE runs."))
                    } @else {
                        (figure("Window per flow", &key, self.time.0, window_axis, &Marks::Lines(&windows[nth])))
                    }
                    (paths(trace, load_axis))
                }
            }
        }
    }
}

fn paths(trace: &Trace, y: Axis) -> Markup {
    let title = "Load per path";
    if trace.paths.is_empty() {
        return absent(
            title,
            if trace.queue_bytes.0.is_empty() {
                "A real fabric does not tell."
            } else {
                "No flow leaves its leaf."
            },
        );
    }
    let leaves = || trace.paths.chunk_by(|a, b| a.leaf == b.leaf).enumerate();
    let bars = Vec::from_iter(
        leaves()
            .flat_map(|(nth, links)| links.iter().map(move |link| (link.bytes as f64 / 1e6, nth))),
    );
    let key = html! { @for (nth, links) in leaves() { span { (swatch(nth % COLOURS.len())) "leaf " (links[0].leaf) } } };
    figure(
        title,
        &key,
        Axis { label: "links up from a leaf", low: 0.0, high: bars.len() as f64 },
        y,
        &Marks::Bars(&bars),
    )
}

/// A staircase, which stops short of 100% by the values that are missing.
fn cumulative(values: impl Iterator<Item = Option<f64>>) -> Line {
    let all = Vec::from_iter(values);
    let mut known = Vec::from_iter(all.iter().flatten().copied());
    known.sort_by(f64::total_cmp);
    let share = |count: usize| 100.0 * count as f64 / all.len() as f64;
    let step = known.len().div_ceil(STEPS).max(1);
    let stair = |(nth, values): (usize, &[f64])| {
        [
            (values[0], share(nth * step)),
            (values[values.len() - 1], share(nth * step + values.len())),
        ]
    };
    known.chunks(step).enumerate().flat_map(stair).collect()
}
