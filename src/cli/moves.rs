//! The commands that move replicas: showing the plan, following it to its end, and cancelling it.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use abreast_client::{Admin, Move, NodeId, Reassignment};
use anyhow::{Context, bail, ensure};
use clap::Args;
use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::options::interruption;
use super::output::{self, counted, json_or_line, listed, note, or_unknown};

const POLL: Duration = Duration::from_millis(250);
/// Without a terminal there is no bar, and a line this often instead.
const REPORT_EVERY: Duration = Duration::from_secs(10);
const STUCK_AFTER: Duration = Duration::from_secs(30);
const MAX_FILE_LEN: u64 = 32 << 20;

pub(super) const CANNOT_CANCEL: &str = "because too few of their old replicas are in sync";

#[derive(Args)]
#[command(next_help_heading = "Moving")]
pub(super) struct Moving {
    /// Bytes a second that each node may send, and take, such as 200MB [default: the cluster's, 50MB]
    #[arg(long, value_name = "RATE", value_parser = rate)]
    throttle: Option<u64>,
    /// Only show what would move
    #[arg(long)]
    pub dry_run: bool,
    /// Return once the moves have begun. `abreast cluster moves` shows them
    #[arg(long)]
    pub no_wait: bool,
}

pub(super) fn rate(text: &str) -> Result<u64, &'static str> {
    if ["Kb", "Mb", "Gb"].iter().any(|bits| text.contains(bits)) {
        return Err("that looks like bits, and a throttle is in bytes a second, such as 50MB");
    }
    let text = text.trim().trim_end_matches("/s").to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let units =
        [("", 1.0), ("k", 1e3), ("m", 1e6), ("g", 1e9), ("ki", 1024.0), ("mi", 1_048_576.0), ("gi", 1_073_741_824.0)];
    let scale = units.iter().find(|(name, _)| *name == unit.trim_end_matches('b')).map(|&(_, scale)| scale);
    let bytes = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    bytes
        .filter(|bytes| (1.0..1e18).contains(bytes))
        .map(|bytes| bytes as u64)
        .ok_or("expected bytes a second, such as 500kB, 50MB or 1GiB")
}

/// Reads the JSON that `kafka-reassign-partitions` takes.
pub(super) fn read_file(path: &Path) -> anyhow::Result<Vec<(String, u32, Vec<NodeId>)>> {
    #[derive(Deserialize)]
    struct File {
        partitions: Vec<Target>,
    }
    #[derive(Deserialize)]
    struct Target {
        topic: String,
        partition: u32,
        replicas: Vec<NodeId>,
    }
    let read = || {
        let mut bytes = Vec::new();
        let len = std::fs::File::open(path)?.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes)?;
        ensure!(len as u64 <= MAX_FILE_LEN, "it is longer than {MAX_FILE_LEN} bytes");
        let text = str::from_utf8(&bytes)
            .ok()
            .filter(|text| !text.contains('\0'))
            .context("it is not UTF-8 text; save it as UTF-8")?;
        serde_json::from_str::<File>(&text.trim_start_matches('\u{feff}').replace('\u{a0}', " "))
            .context(r#"expected JSON such as {"partitions": [{"topic": "t", "partition": 0, "replicas": [1, 2]}]}"#)
    };
    let file = read().with_context(|| format!("in {path:?}"))?;
    Ok(file.partitions.into_iter().map(|it| (it.topic, it.partition, it.replicas)).collect())
}

fn to_json(moves: &[Move]) -> serde_json::Value {
    let each = moves.iter().map(|it| {
        json!({
            "topic": it.topic, "partition": it.partition, "from": it.from, "to": it.to,
            "total_bytes": it.total_bytes, "copied_bytes": it.copied_bytes,
        })
    });
    json!({"moves": each.collect::<Vec<_>>()})
}

fn print(moves: &[Move], json: bool) -> std::io::Result<()> {
    if json || moves.is_empty() {
        return json_or_line(json, to_json(moves), "Nothing is to be moved.");
    }
    let rows = moves.iter().map(|it| {
        let (copied, total) = (DecimalBytes(it.copied_bytes).to_string(), or_unknown(it.total_bytes.map(DecimalBytes)));
        [it.topic.clone(), it.partition.to_string(), listed(&it.from), listed(&it.to), copied, total]
    });
    output::table(["Topic", "Partition", "From", "To", "Copied", "Of"], rows)
}

impl Moving {
    pub fn is_given(&self) -> bool {
        self.throttle.is_some() || self.dry_run || self.no_wait
    }

    /// Unless told not to wait, it succeeds only if each partition ends up where it was sent. It waits for the moves
    /// that `concerns` picks, which may have been begun earlier.
    pub async fn run(
        &self,
        admin: &Admin,
        plan: Reassignment,
        concerns: impl Fn(&Move) -> bool,
        json: bool,
    ) -> anyhow::Result<()> {
        let plan = self.throttle.into_iter().fold(plan, Reassignment::throttle);
        let begun = admin.reassign(if self.dry_run { plan.dry_run() } else { plan }).await?;
        if json || self.dry_run || begun.is_empty() {
            print(&begun, json)?;
        } else {
            let (count, bytes) =
                (counted(begun.len() as u64, "partition"), begun.iter().filter_map(|it| it.total_bytes).sum());
            let rate = DecimalBytes(match self.throttle {
                Some(rate) => rate,
                None => admin.health().await?.throttle,
            });
            output::line(format_args!(
                "Moving {count}: {} to copy, at up to {rate}/s for each node.",
                DecimalBytes(bytes)
            ))?;
        }
        if self.dry_run || self.no_wait {
            return Ok(());
        }
        follow(admin, concerns).await?;
        let topics: HashMap<_, _> =
            admin.describe_topics().await?.into_iter().map(|topic| (topic.name, topic.partitions)).collect();
        let astray = begun.iter().filter(|it| {
            topics
                .get(&it.topic)
                .and_then(|all| all.get(it.partition as usize))
                .is_some_and(|now| now.replicas != it.to)
        });
        let astray = astray.count() as u64;
        ensure!(astray == 0, "the move of {} was cancelled or changed meanwhile", counted(astray, "partition"));
        if !json && !begun.is_empty() {
            output::line("Done.")?;
        }
        Ok(())
    }
}

/// `abreast cluster moves`
#[derive(Args)]
pub(super) struct Moves {
    /// Take the partitions back to their old replicas
    #[arg(long, conflicts_with = "throttle")]
    cancel: bool,
    /// Change the bytes a second that each node may send, and take
    #[arg(long, value_name = "RATE", value_parser = rate)]
    throttle: Option<u64>,
    /// Show their progress until all have ended
    #[arg(long)]
    wait: bool,
}

impl Moves {
    pub async fn run(&self, admin: &Admin, json: bool) -> anyhow::Result<()> {
        if let Some(rate) = self.throttle {
            ensure!(
                admin.health().await?.moving > 0,
                "nothing is being moved, and a throttle lasts only while something is"
            );
            admin.throttle_moves(rate).await?;
        }
        if self.cancel {
            let before = admin.health().await?.moving;
            let cancelled = u64::from(before).saturating_sub(admin.cancel_moves().await?.len() as u64);
            note(format_args!("Cancelled {}.", counted(cancelled, "move")));
        }
        if self.wait {
            follow(admin, |_| true).await?;
        }
        let left = admin.moves().await?;
        if left.is_empty() {
            json_or_line(json, to_json(&left), "Nothing is being moved.")?;
        } else {
            print(&left, json)?;
            note(format_args!("Each node sends and takes up to {}/s.", DecimalBytes(admin.health().await?.throttle)));
        }
        ensure!(!self.cancel || left.is_empty(), "these go on, {CANNOT_CANCEL}");
        if self.cancel {
            for node in admin.health().await?.nodes.iter().filter(|node| node.draining) {
                note(format_args!(
                    "Node {0} still takes no new replicas; `abreast cluster drain {0} --cancel` lets it.",
                    node.id
                ));
            }
        }
        Ok(())
    }
}

/// Until none of these moves is left.
async fn follow(admin: &Admin, concerns: impl Fn(&Move) -> bool) -> anyhow::Result<()> {
    let style =
        ProgressStyle::with_template("{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {msg}, {eta} to go")?;
    let bar = ProgressBar::new(0).with_style(style);
    let outcome = tokio::select! {
        outcome = show_progress(admin, concerns, &bar) => Some(outcome),
        () = interruption()? => None,
    };
    bar.finish_and_clear();
    let Some(outcome) = outcome else {
        bail!(
            "interrupted, and the moves go on; `abreast cluster moves --cancel` stops all, and `--wait` follows them"
        );
    };
    outcome
}

async fn show_progress(admin: &Admin, concerns: impl Fn(&Move) -> bool, bar: &ProgressBar) -> anyhow::Result<()> {
    // The size of each move that has been seen, so that one that has ended counts as copied.
    let mut sizes = HashMap::<(String, u32), u64>::new();
    let (mut reported, mut least_left) = (Instant::now(), ((usize::MAX, u64::MAX), Instant::now()));
    loop {
        let moves: Vec<_> = admin.moves().await?.into_iter().filter(&concerns).collect();
        if moves.is_empty() {
            return Ok(());
        }
        sizes.extend(moves.iter().filter_map(|it| Some(((it.topic.clone(), it.partition), it.total_bytes?))));
        let size = |it: &Move| sizes.get(&(it.topic.clone(), it.partition)).copied().unwrap_or(0);
        let (total, left) =
            (sizes.values().sum::<u64>(), moves.iter().map(|it| size(it).saturating_sub(it.copied_bytes)).sum::<u64>());
        let partitions = format!("{} left", counted(moves.len() as u64, "partition"));
        if bar.is_hidden() && reported.elapsed() >= REPORT_EVERY {
            reported = Instant::now();
            note(format_args!("{} of {}, {partitions}", DecimalBytes(total - left), DecimalBytes(total)));
        }
        bar.set_length(total);
        bar.set_position(total - left);
        bar.set_message(partitions);
        if (moves.len(), left) < least_left.0 {
            least_left = ((moves.len(), left), Instant::now());
        } else if least_left.1.elapsed() >= STUCK_AFTER {
            least_left.1 = Instant::now();
            let advice = "The moves gain no lag_trend. A node may be down, which `abreast cluster status` shows, or writes may \
                          outrun the throttle, which `abreast cluster moves --throttle RATE` raises. A partition with no leader \
                          needs its node back, `abreast cluster elect --unclean`, or its topic deleted.";
            bar.suspend(|| note(advice));
        }
        sleep(POLL).await;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_rate_is_read_as_people_write_it() {
        let read = ["1000", "50MB", " 1.5 gb/s", "2KiB", "7k", "0", "-1", "MB", "5 parsecs", "1e30", "100Mb"]
            .map(|text| super::rate(text).ok());
        assert_eq!(read[..5], [1000, 50_000_000, 1_500_000_000, 2048, 7000].map(Some));
        assert_eq!(read[5..], [None; 6]);
    }
}
