//! The chart of speed against accuracy.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::report::thousands;

const SIZE: (u32, u32) = (860, 540);
const OURS: RGBColor = RGBColor(0, 90, 181);
const PEERS: RGBColor = RGBColor(90, 90, 90);
const GRID: RGBColor = RGBColor(230, 230, 230);
const FONT: &str = "sans-serif";
const LINE_HEIGHT: i32 = 16;

/// In pixels: about the widest label, and the gap between a point and its label.
const LABEL_WIDTH: i32 = 240;
const LABEL_GAP: i32 = 14;

pub(super) struct Point {
    pub(super) name: String,
    pub(super) is_ours: bool,
    /// As a multiple of the limit.
    pub(super) admitted: f64,
    pub(super) rate: f64,
}

pub(super) fn draw(path: &Path, mut points: Vec<Point>) -> Result<()> {
    points.sort_by(|a, b| b.rate.total_cmp(&a.rate));
    let (fastest, slowest) = points.first().zip(points.last()).context("nothing to draw")?;
    let rates = slowest.rate / 3.0..fastest.rate * 2.0;

    let canvas = SVGBackend::new(path, SIZE).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption("Speed against accuracy: the upper left is best", (FONT, 22))
        .margin(16)
        .x_label_area_size(50)
        .y_label_area_size(104)
        .build_cartesian_2d(0.7..5.3, rates.clone().log_scale())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .label_style((FONT, 15))
        .x_labels(5)
        .x_label_formatter(&|times| format!("{times}×"))
        .y_label_formatter(&|&rate| thousands(rate))
        .x_desc(
            "Admitted ÷ limit, when ten instances are offered five times the limit (1× is exact)",
        )
        .y_desc("Decisions a second on one key")
        .draw()?;
    chart.draw_series(LineSeries::new([(1.0, rates.start), (1.0, rates.end)], PEERS.mix(0.5)))?;

    let mut labels: Vec<(i32, i32)> = Vec::new();
    for point in points {
        let (x, y) = chart.backend_coord(&(point.admitted, point.rate));
        // A label moves down until it is clear of those above it.
        let neighbours = labels.iter().filter(|(other, _)| (other - x).abs() < LABEL_WIDTH);
        let label_y = neighbours.map(|(_, above)| above + LINE_HEIGHT).fold(y, i32::max);
        labels.push((x, label_y));

        let (label_x, anchor) = if x + LABEL_WIDTH < SIZE.0 as i32 {
            (x + LABEL_GAP, HPos::Left)
        } else {
            (x - LABEL_GAP, HPos::Right)
        };
        let (colour, weight, text) = if point.is_ours {
            (OURS, FontStyle::Bold, format!("tower-redis-ratelimit, {}", point.name))
        } else {
            (PEERS, FontStyle::Normal, point.name)
        };
        let style =
            (FONT, 16, weight).into_font().color(&colour).pos(Pos::new(anchor, VPos::Center));
        canvas.draw(&PathElement::new([(x, y), (label_x, label_y)], colour.mix(0.4)))?;
        canvas.draw(&Circle::new((x, y), 4, colour.filled()))?;
        canvas.draw(&Text::new(text, (label_x, label_y), style))?;
    }
    canvas.present().with_context(|| format!("cannot write {}", path.display()))
}
