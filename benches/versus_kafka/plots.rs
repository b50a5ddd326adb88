//! The results as SVG: a file for each group, with a panel of bars for each figure.

use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::results::{Results, Series};
use crate::rows::Table;
use crate::tables::number;

const PANEL_WIDTH: u32 = 440;
const TITLE_HEIGHT: i32 = 36;
const BAR_PITCH: i32 = 22;
const BARS_FROM: i32 = 170;
const LONGEST_BAR: f64 = 190.0;
const OURS: RGBColor = RGBColor(0x1f, 0x6f, 0xb4);
const THEIRS: RGBColor = RGBColor(0x9a, 0x9a, 0x9a);

struct Panel<'a> {
    title: String,
    bars: Vec<&'a Series>,
}

fn panels<'a>(results: &'a Results, group: &str) -> Vec<Panel<'a>> {
    let (figures, cases) = results.axes(group);
    let panel = |title: String, remark: &str, bars: Vec<&'a Series>| {
        Some(Panel { title: format!("{title}, {}{remark}", bars.first()?.unit), bars })
    };
    if let Some(table) = Table::of_group(group) {
        let remark = |more| if more { " (more is better)" } else { " (less is better)" };
        let bars = |row| results.compared(table, row).into_iter().flatten().collect();
        return table
            .rows
            .iter()
            .filter_map(|row| panel(row.name.to_string(), remark(row.more_is_better), bars(row)))
            .collect();
    }
    let bars = |figure| cases.iter().filter_map(|case| results.find([group, figure, case])).collect();
    figures.iter().filter_map(|figure| panel(figure.to_string(), "", bars(figure))).collect()
}

/// Bars start from zero and end at the median. A line across the end spans the least and the most.
fn draw_panel(area: &DrawingArea<SVGBackend, Shift>, panel: &Panel) -> anyhow::Result<()> {
    let text = |side| TextStyle::from(("sans-serif", 15)).pos(Pos::new(side, VPos::Center));
    area.draw_text(&panel.title, &("sans-serif", 16, FontStyle::Bold).into(), (10, 12))?;
    let most = panel.bars.iter().map(|series| series.range().1).fold(f64::MIN_POSITIVE, f64::max);
    let x = |value: f64| BARS_FROM + (value.max(0.0) / most * LONGEST_BAR).round() as i32;
    for (series, line) in panel.bars.iter().zip(0..) {
        let (y, (least, most)) = (TITLE_HEIGHT + line * BAR_PITCH + BAR_PITCH / 2, series.range());
        let colour = if series.key.case.starts_with("kafka") { THEIRS } else { OURS };
        area.draw_text(&series.key.case, &text(HPos::Right), (BARS_FROM - 8, y))?;
        area.draw(&Rectangle::new(
            [(BARS_FROM, y - 8), (x(series.median()).max(BARS_FROM + 1), y + 8)],
            colour.filled(),
        ))?;
        area.draw(&PathElement::new([(x(least), y), (x(most), y)], BLACK))?;
        area.draw_text(&number(series.median()), &text(HPos::Left), (x(most) + 6, y))?;
    }
    Ok(())
}

pub fn draw(results: &Results, directory: &Path) -> anyhow::Result<()> {
    std::fs::create_dir_all(directory)?;
    for group in results.groups() {
        let (panels, path) = (panels(results, group), directory.join(format!("{group}.svg")));
        let (columns, lines) = (panels.len().clamp(1, 2), panels.len().div_ceil(2).max(1));
        let bars = panels.iter().map(|panel| panel.bars.len()).max().unwrap_or(0) as i32;
        let size = (columns as u32 * PANEL_WIDTH, lines as u32 * (TITLE_HEIGHT + bars * BAR_PITCH + 10) as u32);
        let page = SVGBackend::new(&path, size).into_drawing_area();
        page.fill(&WHITE)?;
        page.split_evenly((lines, columns))
            .iter()
            .zip(&panels)
            .try_for_each(|(area, panel)| draw_panel(area, panel))?;
        page.present()?;
    }
    Ok(())
}
