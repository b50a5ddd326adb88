//! `abreast topics delete-records`: deletes the oldest records of partitions.

use std::time::SystemTime;

use abreast_client::{Admin, Offset, Position};
use anyhow::{Context, ensure};
use clap::{ArgGroup, Args};
use serde_json::json;

use super::offsets::{TopicSelection, parse_topic_selection, resolve_partitions};
use super::output::{self, note};
use super::time::parse_time;

/// The options of `abreast topics delete-records`.
#[derive(Args)]
#[command(group(ArgGroup::new("limit").required(true)))]
pub(super) struct DeleteRecords {
    /// A topic, or some of its partitions. It may be given more than once
    #[arg(long, value_name = "T[:0,1]", value_parser = parse_topic_selection, required = true)]
    topic: Vec<TopicSelection>,
    /// Delete the records before this offset
    #[arg(long, value_name = "N", group = "limit")]
    before_offset: Option<u64>,
    /// Delete the records before the first one of this time or later: 7d for a week ago, 2030-01-31T12:00:00 in UTC, or
    /// Unix milliseconds
    #[arg(long, value_name = "TIME", group = "limit", value_parser = parse_time)]
    before: Option<SystemTime>,
    /// Delete all the records that are committed now
    #[arg(long, group = "limit")]
    all: bool,
    /// Show the new start offsets, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

/// A partition's log start offset before and after the deletion.
struct Deletion {
    topic: String,
    partition: u32,
    old: Offset,
    new: Offset,
}

impl DeleteRecords {
    pub async fn run(self, admin: &Admin, json: bool) -> anyhow::Result<()> {
        let mut deletions = self.plan(admin).await?;
        if self.dry_run {
            note("note: this is a dry run, and nothing is deleted");
        } else {
            for Deletion { topic, partition, old, new } in &mut deletions {
                if new > old {
                    let deleted = admin.delete_records(topic, *partition, Some(*new)).await;
                    *new = deleted
                        .with_context(|| format!("stopped at {topic}-{partition}; earlier partitions are done"))?;
                }
            }
        }
        let deletions = deletions.into_iter();
        if json {
            let partitions = deletions.map(|Deletion { topic, partition, old, new }| {
                json!({"topic": topic, "partition": partition, "old_start": old, "new_start": new})
            });
            return Ok(output::line(json!({"deleted": !self.dry_run, "partitions": partitions.collect::<Vec<_>>()}))?);
        }
        let rows = deletions.map(|Deletion { topic, partition, old, new }| {
            [topic, partition.to_string(), old.to_string(), new.to_string()]
        });
        Ok(output::table(["Topic", "Partition", "Old start", "New start"], rows)?)
    }

    /// Checks every partition before any record is deleted.
    async fn plan(&self, admin: &Admin) -> anyhow::Result<Vec<Deletion>> {
        let limit = match (self.before_offset, self.before) {
            (Some(offset), _) => Position::Offset(Offset(offset)),
            (_, Some(time)) => Position::Time(time),
            _ => Position::End,
        };
        let mut deletions = Vec::new();
        for (topic, partitions) in resolve_partitions(admin, &self.topic).await? {
            let find = |position| admin.find_offsets(&topic, partitions.iter().copied().collect(), position);
            let starts = find(Position::Beginning).await?;
            let limits = find(limit).await?;
            let ends = find(Position::End).await?;
            for (partition, limit) in limits {
                let (old, end) = (starts[&partition], ends[&partition]);
                ensure!(
                    limit <= end,
                    "OffsetOutOfRange: {topic}-{partition} ends at offset {end}, so nothing was deleted; choose the \
                     partitions as in --topic {topic}:0,1, or use --all"
                );
                deletions.push(Deletion { topic: topic.clone(), partition, old, new: limit.max(old) });
            }
        }
        Ok(deletions)
    }
}
