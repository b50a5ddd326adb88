//! `abreast groups reset`, and the `--topic T:0,1` option that selects partitions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use abreast_client::{Admin, ErrorCode, Offset, Position};
use anyhow::{Context, bail, ensure};
use clap::{ArgGroup, Args};
use serde_json::json;

use super::output::{self, note};
use super::time::parse_time;

/// The options of `abreast groups reset`.
#[derive(Args)]
#[command(group(ArgGroup::new("scope").required(true)), group(ArgGroup::new("target").required(true)))]
pub(super) struct Reset {
    /// The group's name. The group is created if it does not exist
    #[arg(long, value_name = "G")]
    group: String,
    /// A topic, or some of its partitions. It may be given more than once
    #[arg(long, value_name = "T[:0,1]", value_parser = parse_topic_selection, group = "scope")]
    topic: Vec<TopicSelection>,
    /// Every partition in which the group has an offset
    #[arg(long, group = "scope")]
    all_topics: bool,
    /// Reset to the oldest record
    #[arg(long, group = "target")]
    to_earliest: bool,
    /// Reset to the end of the log
    #[arg(long, group = "target")]
    to_latest: bool,
    /// Reset to this offset, or to the nearest offset that is in the log
    #[arg(long, value_name = "N", group = "target")]
    to_offset: Option<u64>,
    /// Reset to the first record of this time or later: 1h for an hour ago, 2030-01-31T12:00:00 in UTC, or Unix milliseconds
    #[arg(long, value_name = "TIME", group = "target", value_parser = parse_time)]
    to_datetime: Option<SystemTime>,
    /// Move forward by this many offsets, or back if the number is negative
    #[arg(long, value_name = "N", group = "target", allow_negative_numbers = true)]
    shift_by: Option<i64>,
    /// Show the new offsets, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[arg(long, hide = true, conflicts_with = "dry_run")]
    execute: bool,
}

/// A topic, and optionally some of its partitions. `None` selects every partition.
#[derive(Clone)]
pub(super) struct TopicSelection {
    topic: String,
    partitions: Option<Vec<u32>>,
}

pub(super) fn parse_topic_selection(text: &str) -> Result<TopicSelection, &'static str> {
    let Some((topic, list)) = text.split_once(':') else {
        return Ok(TopicSelection { topic: text.into(), partitions: None });
    };
    let partitions: Result<_, _> = list.split(',').map(|index| index.trim().parse()).collect();
    let partitions = partitions.map_err(|_| "expected a topic, or one with partitions, such as orders:0,1")?;
    Ok(TopicSelection { topic: topic.into(), partitions: Some(partitions) })
}

/// A partition's committed offset before and after a reset.
struct OffsetChange {
    topic: String,
    partition: u32,
    old: Option<Offset>,
    new: Offset,
}

/// Returns the selected partitions of each topic. Fails if a topic or a partition does not exist.
pub(super) async fn resolve_partitions(
    admin: &Admin,
    selections: &[TopicSelection],
) -> anyhow::Result<BTreeMap<String, BTreeSet<u32>>> {
    let mut topics = BTreeMap::<_, BTreeSet<_>>::new();
    for TopicSelection { topic, partitions } in selections {
        let count = admin.describe_topic(topic).await?.partitions.len() as u32;
        let partitions = partitions.clone().unwrap_or_else(|| (0..count).collect());
        if let Some(index) = partitions.iter().find(|&&index| index >= count) {
            bail!("UnknownTopicOrPartition: topic {topic:?} has no partition {index}; it has 0 to {}", count - 1);
        }
        topics.entry(topic.clone()).or_default().extend(partitions);
    }
    Ok(topics)
}

pub(super) fn or_none(offset: Option<Offset>) -> String {
    offset.map_or("-".into(), |offset| offset.to_string())
}

impl Reset {
    /// Makes the reset a dry run unless `--execute` was given, as `kafka-consumer-groups.sh` does.
    pub(super) fn dry_run_unless_executed(self) -> Self {
        Reset { dry_run: !self.execute, ..self }
    }

    pub(super) async fn run(self, admin: &Admin, json: bool) -> anyhow::Result<()> {
        let group_partitions = match admin.describe_group(&self.group).await {
            Err(error) if !self.all_topics && error.code() == Some(ErrorCode::GroupIdNotFound) => {
                note(format_args!("note: there is no group {:?} yet, and a reset creates it", self.group));
                Vec::new()
            }
            described => described?.partitions,
        };
        let old: BTreeMap<_, _> = group_partitions
            .into_iter()
            .filter_map(|partition| Some(((partition.topic, partition.partition), partition.committed?)))
            .collect();
        let mut topics = resolve_partitions(admin, &self.topic).await?;
        if self.all_topics {
            ensure!(!old.is_empty(), "group {:?} has no offsets; name its topics with --topic", self.group);
            old.keys().for_each(|(topic, index)| _ = topics.entry(topic.clone()).or_default().insert(*index));
        }
        let mut changes = Vec::new();
        for (topic, partitions) in topics {
            let find = |position| admin.find_offsets(&topic, partitions.iter().copied().collect(), position);
            let starts = find(Position::Beginning).await?;
            let ends = find(Position::End).await?;
            let target = if self.to_earliest { Position::Beginning } else { Position::End };
            let target = self.to_offset.map_or(target, |offset| Position::Offset(Offset(offset)));
            for (index, mut new) in find(self.to_datetime.map_or(target, Position::Time)).await? {
                let old = old.get(&(topic.clone(), index)).copied();
                if let Some(shift) = self.shift_by {
                    let old = old.with_context(|| format!("the group has no offset in {topic}-{index} to shift"))?;
                    new = Offset(old.0.saturating_add_signed(shift));
                }
                let nearest = new.min(ends[&index]).max(starts[&index]);
                if nearest != new && (self.to_offset.is_some() || self.shift_by.is_some()) {
                    note(format_args!("note: {topic}-{index} has no offset {new}; the nearest is {nearest}"));
                }
                changes.push(OffsetChange { topic: topic.clone(), partition: index, old, new: nearest });
            }
        }
        if self.dry_run {
            note(
                "note: this is a dry run, and nothing is changed; to apply it, use `reset` without --dry-run, or \
                 `--reset-offsets` with --execute",
            );
        } else {
            let offsets = changes.iter().map(|change| (change.topic.clone(), change.partition, change.new));
            admin.reset_group_offsets(&self.group, offsets.collect()).await?;
        }
        let changes = changes.into_iter();
        if json {
            let changes = changes
                .map(|OffsetChange { topic, partition, old, new }| json!({"topic": topic, "partition": partition, "old": old, "new": new}));
            let changes: Vec<_> = changes.collect();
            return Ok(output::line(json!({"group": self.group, "reset": !self.dry_run, "partitions": changes}))?);
        }
        let rows = changes.map(|OffsetChange { topic, partition, old, new }| {
            [topic, partition.to_string(), or_none(old), new.to_string()]
        });
        Ok(output::table(["Topic", "Partition", "Old", "New"], rows)?)
    }
}
