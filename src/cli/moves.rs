//! The commands that move replicas: they show the plan, wait for the moves to finish, and cancel moves.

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

use super::options::shutdown_signal;
use super::output::{self, comma_list, json_or_line, note, or_unknown, pluralize};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Without a terminal there is no progress bar, and a progress line is printed this often instead.
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
/// Advice is printed when the moves have made no progress for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_FILE_LEN: u64 = 32 << 20;

pub(super) const CANNOT_CANCEL: &str = "because too few of their old replicas are in sync";

/// The options of every command that starts moves.
#[derive(Args)]
#[command(next_help_heading = "Moving")]
pub(super) struct MoveOptions {
    /// The most bytes per second that each node may send, and receive, such as 200MB [default: the cluster's setting,
    /// 50MB]
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    throttle: Option<u64>,
    /// Only show what would move
    #[arg(long)]
    pub dry_run: bool,
    /// Return as soon as the moves have started. `abreast cluster moves` shows their progress
    #[arg(long)]
    pub no_wait: bool,
}

pub(super) fn parse_rate(text: &str) -> Result<u64, &'static str> {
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
pub(super) fn read_reassignment_file(path: &Path) -> anyhow::Result<Vec<(String, u32, Vec<NodeId>)>> {
    /// The top-level object of the file.
    #[derive(Deserialize)]
    struct ReassignmentFile {
        partitions: Vec<Target>,
    }
    /// A partition, and the replicas that it should have.
    #[derive(Deserialize)]
    struct Target {
        topic: String,
        partition: u32,
        replicas: Vec<NodeId>,
    }
    let read = || {
        let mut bytes = Vec::new();
        let len = std::fs::File::open(path)?.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes)?;
        ensure!(len as u64 <= MAX_FILE_LEN, "the file is longer than {MAX_FILE_LEN} bytes");
        let text = str::from_utf8(&bytes)
            .ok()
            .filter(|text| !text.contains('\0'))
            .context("the file is not UTF-8 text; save it as UTF-8")?;
        serde_json::from_str::<ReassignmentFile>(&text.trim_start_matches('\u{feff}').replace('\u{a0}', " "))
            .context(r#"expected JSON such as {"partitions": [{"topic": "t", "partition": 0, "replicas": [1, 2]}]}"#)
    };
    let file = read().with_context(|| format!("in {path:?}"))?;
    Ok(file.partitions.into_iter().map(|target| (target.topic, target.partition, target.replicas)).collect())
}

fn to_json(moves: &[Move]) -> serde_json::Value {
    let entries = moves.iter().map(|movement| {
        json!({
            "topic": movement.topic, "partition": movement.partition, "from": movement.from, "to": movement.to,
            "total_bytes": movement.total_bytes, "copied_bytes": movement.copied_bytes,
        })
    });
    json!({"moves": entries.collect::<Vec<_>>()})
}

fn print(moves: &[Move], json: bool) -> std::io::Result<()> {
    if json || moves.is_empty() {
        return json_or_line(json, to_json(moves), "Nothing is to be moved.");
    }
    let rows = moves.iter().map(|movement| {
        let copied = DecimalBytes(movement.copied_bytes).to_string();
        let total = or_unknown(movement.total_bytes.map(DecimalBytes));
        [
            movement.topic.clone(),
            movement.partition.to_string(),
            comma_list(&movement.from),
            comma_list(&movement.to),
            copied,
            total,
        ]
    });
    output::table(["Topic", "Partition", "From", "To", "Copied", "Of"], rows)
}

impl MoveOptions {
    pub fn is_given(&self) -> bool {
        self.throttle.is_some() || self.dry_run || self.no_wait
    }

    /// Starts the moves of `plan`. Without `--no-wait` or `--dry-run`, it then waits for the moves that `is_relevant`
    /// selects, which may include moves that were started earlier. It fails if a partition does not end up on the
    /// planned replicas.
    pub async fn run(
        &self,
        admin: &Admin,
        plan: Reassignment,
        is_relevant: impl Fn(&Move) -> bool,
        json: bool,
    ) -> anyhow::Result<()> {
        let plan = self.throttle.into_iter().fold(plan, Reassignment::throttle);
        let started = admin.reassign(if self.dry_run { plan.dry_run() } else { plan }).await?;
        if json || self.dry_run || started.is_empty() {
            print(&started, json)?;
        } else {
            let count = pluralize(started.len() as u64, "partition");
            let bytes = started.iter().filter_map(|movement| movement.total_bytes).sum();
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
        wait_for_moves(admin, is_relevant).await?;
        let topics: HashMap<_, _> =
            admin.describe_topics().await?.into_iter().map(|topic| (topic.name, topic.partitions)).collect();
        let misplaced = started.iter().filter(|movement| {
            topics
                .get(&movement.topic)
                .and_then(|partitions| partitions.get(movement.partition as usize))
                .is_some_and(|current| current.replicas != movement.to)
        });
        let misplaced = misplaced.count() as u64;
        ensure!(misplaced == 0, "the move of {} was cancelled or changed meanwhile", pluralize(misplaced, "partition"));
        if !json && !started.is_empty() {
            output::line("Done.")?;
        }
        Ok(())
    }
}

/// The options of `abreast cluster moves`.
#[derive(Args)]
pub(super) struct Moves {
    /// Cancel the moves, and return the partitions to their old replicas
    #[arg(long, conflicts_with = "throttle")]
    cancel: bool,
    /// Change the most bytes per second that each node may send, and receive
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    throttle: Option<u64>,
    /// Show progress until all moves have finished
    #[arg(long)]
    wait: bool,
}

impl Moves {
    pub async fn run(&self, admin: &Admin, json: bool) -> anyhow::Result<()> {
        if let Some(rate) = self.throttle {
            ensure!(
                admin.health().await?.moving > 0,
                "nothing is being moved, and a throttle applies only while moves are running"
            );
            admin.throttle_moves(rate).await?;
        }
        if self.cancel {
            let before = admin.health().await?.moving;
            let cancelled = u64::from(before).saturating_sub(admin.cancel_moves().await?.len() as u64);
            note(format_args!("Cancelled {}.", pluralize(cancelled, "move")));
        }
        if self.wait {
            wait_for_moves(admin, |_| true).await?;
        }
        let left = admin.moves().await?;
        if left.is_empty() {
            json_or_line(json, to_json(&left), "Nothing is being moved.")?;
        } else {
            print(&left, json)?;
            note(format_args!("Each node sends and takes up to {}/s.", DecimalBytes(admin.health().await?.throttle)));
        }
        ensure!(!self.cancel || left.is_empty(), "these moves continue, {CANNOT_CANCEL}");
        if self.cancel {
            for node in admin.health().await?.nodes.iter().filter(|node| node.draining) {
                note(format_args!(
                    "Node {0} still takes no new replicas; `abreast cluster drain {0} --cancel` allows new replicas again.",
                    node.id
                ));
            }
        }
        Ok(())
    }
}

/// Shows progress until no move that `is_relevant` selects is left. Fails on SIGINT or SIGTERM.
async fn wait_for_moves(admin: &Admin, is_relevant: impl Fn(&Move) -> bool) -> anyhow::Result<()> {
    let style =
        ProgressStyle::with_template("{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {msg}, {eta} to go")?;
    let bar = ProgressBar::new(0).with_style(style);
    let outcome = tokio::select! {
        outcome = show_progress(admin, is_relevant, &bar) => Some(outcome),
        () = shutdown_signal()? => None,
    };
    bar.finish_and_clear();
    let Some(outcome) = outcome else {
        bail!(
            "interrupted, but the moves continue; `abreast cluster moves --cancel` cancels all moves, and `--wait` \
             shows their progress"
        );
    };
    outcome
}

async fn show_progress(admin: &Admin, is_relevant: impl Fn(&Move) -> bool, bar: &ProgressBar) -> anyhow::Result<()> {
    // The size of every move seen so far, so that a finished move still counts as copied.
    let mut sizes = HashMap::<(String, u32), u64>::new();
    let mut last_report = Instant::now();
    // The least work that has been left so far, as a count of moves and then of bytes.
    let mut least_left = (usize::MAX, u64::MAX);
    let mut stalled_since = Instant::now();
    loop {
        let moves: Vec<_> = admin.moves().await?.into_iter().filter(&is_relevant).collect();
        if moves.is_empty() {
            return Ok(());
        }
        sizes.extend(
            moves
                .iter()
                .filter_map(|movement| Some(((movement.topic.clone(), movement.partition), movement.total_bytes?))),
        );
        let size = |movement: &Move| sizes.get(&(movement.topic.clone(), movement.partition)).copied().unwrap_or(0);
        let total = sizes.values().sum::<u64>();
        let left = moves.iter().map(|movement| size(movement).saturating_sub(movement.copied_bytes)).sum::<u64>();
        let partitions = format!("{} left", pluralize(moves.len() as u64, "partition"));
        if bar.is_hidden() && last_report.elapsed() >= REPORT_INTERVAL {
            last_report = Instant::now();
            note(format_args!("{} of {}, {partitions}", DecimalBytes(total - left), DecimalBytes(total)));
        }
        bar.set_length(total);
        bar.set_position(total - left);
        bar.set_message(partitions);
        if (moves.len(), left) < least_left {
            least_left = (moves.len(), left);
            stalled_since = Instant::now();
        } else if stalled_since.elapsed() >= STALL_TIMEOUT {
            stalled_since = Instant::now();
            let advice = "The moves are making no progress. A node may be down: see `abreast cluster status`. Writes \
                          may be faster than the throttle: raise it with `abreast cluster moves --throttle RATE`. If a \
                          partition has no leader, bring its node back, run `abreast cluster elect --unclean`, or \
                          delete its topic.";
            bar.suspend(|| note(advice));
        }
        sleep(POLL_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rates_are_parsed_with_their_units() {
        let read = ["1000", "50MB", " 1.5 gb/s", "2KiB", "7k", "0", "-1", "MB", "5 parsecs", "1e30", "100Mb"]
            .map(|text| super::parse_rate(text).ok());
        assert_eq!(read[..5], [1000, 50_000_000, 1_500_000_000, 2048, 7000].map(Some));
        assert_eq!(read[5..], [None; 6]);
    }
}
