//! The results as Markdown.

use crate::also::BOUNDS;
use crate::results::{Results, Series};
use crate::rows::{COMPARISON, ROWS, Row};

/// To three figures or so, with commas between the thousands.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if size >= 999.5 => format!("{},{:03}", grouped(value.round() as i64 / 1000), size.round() as i64 % 1000),
        size if size >= 99.95 || (size >= 10.0 && size.fract() == 0.0) => format!("{value:.0}"),
        size if size >= 9.995 => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

fn grouped(whole: i64) -> String {
    if whole.abs() < 1000 { whole.to_string() } else { number(whole as f64) }
}

fn cell(series: Option<&Series>) -> String {
    series.map_or(String::new(), |series| match (number(series.median()), series.range()) {
        (median, _) if series.values.len() == 1 => median,
        (median, (least, most)) => format!("{median} ({} to {})", number(least), number(most)),
    })
}

fn table(head: Vec<String>, lines: impl Iterator<Item = Vec<String>>) -> String {
    let rule = format!("{}|\n", "|---".repeat(head.len()));
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    [line(head), rule].into_iter().chain(lines.map(line)).collect()
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "missed" }
}

fn comparison(results: &Results) -> String {
    let head =
        ["", "Unit", "Abreast", "Kafka", "Kafka with TLS", "Times better", "Than with TLS", "Target", "Kafka's client"];
    let line = |row: &Row| {
        let [ours, plain, tls] = results.compared(row);
        let advantage = |theirs: Option<&Series>| Some(row.advantage(ours?.median(), theirs?.median()));
        let [over_plain, over_tls] = [plain, tls].map(|theirs| advantage(theirs).map_or(String::new(), number));
        let target = advantage(plain).map_or(String::new(), |times| format!(", {}", verdict(times >= row.target)));
        let client = results.clients.get(&format!("{} on kafka", row.name));
        let client = client.map_or(String::new(), ToString::to_string);
        let (name, target) = (format!("`{}`", row.name), format!("{}{target}", row.target));
        let cells =
            vec![name, row.unit.into(), cell(ours), cell(plain), cell(tls), over_plain, over_tls, target, client];
        ours.or(plain).or(tls).map(|_| cells)
    };
    table(head.map(String::from).into(), ROWS.iter().filter_map(line))
}

fn sweep(results: &Results, group: &str) -> String {
    let (figures, cases) = results.axes(group);
    let title = |figure: &&str| {
        let unit = cases.iter().find_map(|case| results.find([group, figure, case])).map_or("", |series| &series.unit);
        format!("{figure}, {unit}")
    };
    let judged = |figure: &str, case: &str| {
        let series = results.find([group, figure, case]);
        let bound = BOUNDS.iter().find(|bound| (bound.group, bound.figure) == (group, figure));
        let judgement = series.zip(bound).map(|(series, bound)| {
            format!("; {} {}, {}", bound.words, bound.value, verdict((bound.holds)(&series.median(), &bound.value)))
        });
        cell(series) + &judgement.unwrap_or_default()
    };
    let line =
        |case: &&str| [case.to_string()].into_iter().chain(figures.iter().map(|figure| judged(figure, case))).collect();
    table([String::new()].into_iter().chain(figures.iter().map(title)).collect(), cases.iter().map(line))
}

pub fn markdown(results: &Results) -> String {
    let mut text: String = results.setup.iter().map(|(what, value)| format!("- {what}: {value}\n")).collect();
    text += "- Each figure is the median of its runs, with the least and the most in brackets.\n";
    for group in results.groups() {
        let table = if group == COMPARISON { comparison(results) } else { sweep(results, group) };
        text += &format!("\n### {group}\n\n{table}");
    }
    for (title, notes) in [("Measured again", &results.repeats), ("Failed", &results.failures)] {
        text.extend((!notes.is_empty()).then(|| format!("\n### {title}\n\n- {}\n", notes.join("\n- "))));
    }
    text
}
