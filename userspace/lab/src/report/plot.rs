//! One chart as SVG. No text of the user's goes in here: the page has the titles and the legends.

use std::error::Error;

use plotters::prelude::*;

const SIZE: (u32, u32) = (460, 260);
/// Okabe and Ito's, which the colour-blind tell apart, and four more.
pub(super) const COLOURS: [u32; 12] = [
    0x0072B2, 0xD55E00, 0x009E73, 0xCC79A7, 0xE69F00, 0x56B4E9, 0x333333, 0x7B52AB, 0x8C6D31,
    0x999999, 0xB2182B, 0x6B8E23,
];

pub(super) type Line = Vec<(f64, f64)>;

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) label: &'static str,
    pub(super) low: f64,
    pub(super) high: f64,
}

impl Axis {
    pub(super) fn from_zero(label: &'static str, values: impl Iterator<Item = f64>) -> Self {
        let high = values.fold(0.0, f64::max);
        Self { label, low: 0.0, high: if high > 0.0 { 1.04 * high } else { 1.0 } }
    }

    pub(super) fn tight(label: &'static str, values: impl Iterator<Item = f64> + Clone) -> Self {
        let (low, high) = (
            values.clone().reduce(f64::min).unwrap_or(0.0),
            values.reduce(f64::max).unwrap_or(1.0),
        );
        let margin = (0.05 * (high - low)).max(0.01 * high).max(1e-3);
        Self { label, low: (low - margin).max(0.0), high: high + margin }
    }
}

pub(super) enum Marks<'a> {
    /// Each in the next colour.
    Lines(&'a [Line]),
    /// Side by side, each with its colour's number.
    Bars(&'a [(f64, usize)]),
}

fn colour(nth: usize) -> RGBColor {
    let [_, red, green, blue] = COLOURS[nth % COLOURS.len()].to_be_bytes();
    RGBColor(red, green, blue)
}

/// With as few digits as tell the ticks apart.
fn tick(value: &f64) -> String {
    let (value, suffix) = match *value {
        value if value >= 1e6 => (value / 1e6, "M"),
        value if value >= 1e4 => (value / 1e3, "k"),
        value => (value, ""),
    };
    format!("{}{suffix}", format!("{value:.4}").trim_end_matches('0').trim_end_matches('.'))
}

pub(super) fn draw(x: Axis, y: Axis, marks: &Marks<'_>) -> Result<String, Box<dyn Error>> {
    // plotters would look for its ticks for ever.
    if [x, y].iter().any(|axis| !(axis.high - axis.low).is_finite()) {
        return Err("a value is infinite".into());
    }
    let (mut svg, ink) = (String::new(), RGBColor(0x55, 0x5B, 0x63));
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(8)
            .margin_right(18)
            .x_label_area_size(40)
            .y_label_area_size(58)
            .build_cartesian_2d(x.low..x.high, y.low..y.high)?;
        let font = ("sans-serif", 15).into_font().color(&ink);
        chart
            .configure_mesh()
            .x_desc(x.label)
            .y_desc(y.label)
            .x_labels(if matches!(marks, Marks::Bars(_)) { 0 } else { 7 })
            .y_labels(6)
            .x_label_formatter(&tick)
            .y_label_formatter(&tick)
            .label_style(font.clone())
            .axis_desc_style(font)
            .axis_style(ink.mix(0.5))
            .max_light_lines(0)
            .bold_line_style(ink.mix(0.12))
            .draw()?;
        match marks {
            Marks::Lines(lines) => {
                for (nth, line) in lines.iter().enumerate() {
                    chart.draw_series(LineSeries::new(
                        line.iter().copied(),
                        colour(nth).mix(0.85).stroke_width(2),
                    ))?;
                }
            }
            Marks::Bars(bars) => {
                chart.draw_series((0..).map(f64::from).zip(*bars).map(
                    |(left, &(height, nth))| {
                        Rectangle::new(
                            [(left + 0.12, 0.0), (left + 0.88, height)],
                            colour(nth).mix(0.85).filled(),
                        )
                    },
                ))?;
            }
        }
        area.present()?;
    }
    Ok(svg)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_axis_is_refused() {
        let [sound, endless] = [1.0, f64::INFINITY].map(|high| Axis { label: "", low: 0.0, high });
        assert!(draw(sound, endless, &Marks::Bars(&[])).is_err());
    }
}
