//! The results as Markdown.

use crate::results::{Results, Series};
use crate::rows::{Row, Table};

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

/// A column with no figure in it is left out.
fn comparison(results: &Results, of: &Table) -> String {
    let head = [
        "",
        "Unit",
        "Abreast",
        "Abreast on TCP",
        "Kafka",
        "Kafka with TLS",
        "Times better",
        "On TCP",
        "Than with TLS",
        "Kafka's client",
    ];
    let line = |row: &Row| {
        let all = results.compared(of, row);
        let [ours, tcp, plain, tls] = all;
        let advantage = |(ours, theirs): (Option<&Series>, Option<&Series>)| {
            Some(number(row.advantage(ours?.median(), theirs?.median())))
        };
        let mut cells = vec![format!("`{}`", row.name), row.unit.into()];
        cells.extend(all.map(cell));
        cells.extend([(ours, plain), (tcp, plain), (ours, tls)].map(|pair| advantage(pair).unwrap_or_default()));
        cells.push(results.clients.get(&format!("{} on kafka", row.name)).map_or(String::new(), ToString::to_string));
        all.iter().any(Option::is_some).then_some(cells)
    };
    let lines: Vec<_> = of.rows.iter().filter_map(line).collect();
    let columns: Vec<_> = (0..head.len()).filter(|&at| lines.iter().any(|cells| !cells[at].is_empty())).collect();
    let kept = |cells: &[String]| columns.iter().map(|&at| cells[at].clone()).collect();
    table(kept(&head.map(String::from)), lines.iter().map(|cells| kept(cells)))
}

fn sweep(results: &Results, group: &str) -> String {
    let (figures, cases) = results.axes(group);
    let title = |figure: &&str| {
        let unit = cases.iter().find_map(|case| results.find([group, figure, case])).map_or("", |series| &series.unit);
        format!("{figure}, {unit}")
    };
    let line = |case: &&str| {
        let cells = figures.iter().map(|figure| cell(results.find([group, figure, case])));
        [case.to_string()].into_iter().chain(cells).collect()
    };
    table([String::new()].into_iter().chain(figures.iter().map(title)).collect(), cases.iter().map(line))
}

pub fn markdown(results: &Results) -> String {
    let mut text: String = results.setup.iter().map(|(what, value)| format!("- {what}: {value}\n")).collect();
    text += "- Each figure is the median of its runs, with the least and the most in brackets.\n";
    for group in results.groups() {
        let table = Table::of_group(group).map_or_else(|| sweep(results, group), |table| comparison(results, table));
        text += &format!("\n### {group}\n\n{table}");
    }
    for (title, notes) in [("Measured again", &results.repeats), ("Failed", &results.failures)] {
        text.extend((!notes.is_empty()).then(|| format!("\n### {title}\n\n- {}\n", notes.join("\n- "))));
    }
    text
}
