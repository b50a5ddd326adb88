//! `abreast groups reset-offsets`, and choosing among a group's partitions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use abreast_client::{Admin, ErrorCode, Offset, Position};
use anyhow::{Context, bail, ensure};
use clap::{ArgGroup, Args};
use serde_json::json;

use super::options::utc_time;
use super::output::{self, note};

#[derive(Args)]
#[command(group(ArgGroup::new("scope").required(true)), group(ArgGroup::new("target").required(true)))]
pub(super) struct Reset {
    /// The group's name. It is made if it does not exist
    #[arg(long, value_name = "G")]
    group: String,
    /// A topic, or some of its partitions. It may be given more than once
    #[arg(long, value_name = "T[:0,1]", value_parser = selection, group = "scope")]
    topic: Vec<Selection>,
    /// Every partition in which the group has an offset
    #[arg(long, group = "scope")]
    all_topics: bool,
    /// To the oldest record
    #[arg(long, group = "target")]
    to_earliest: bool,
    /// To the end
    #[arg(long, group = "target")]
    to_latest: bool,
    /// To this offset, or the nearest in the log
    #[arg(long, value_name = "N", group = "target")]
    to_offset: Option<u64>,
    /// To the first record of this time or later, in UTC, such as 2030-01-31T12:00:00
    #[arg(long, value_name = "TIME", group = "target", value_parser = utc_time)]
    to_datetime: Option<SystemTime>,
    /// Forward by this many, or back if it is negative
    #[arg(long, value_name = "N", group = "target", allow_negative_numbers = true)]
    shift_by: Option<i64>,
    /// Show the new offsets, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[arg(long, hide = true, conflicts_with = "dry_run")]
    execute: bool,
}

#[derive(Clone)]
pub(super) struct Selection {
    topic: String,
    partitions: Option<Vec<u32>>,
}

pub(super) fn selection(text: &str) -> Result<Selection, &'static str> {
    let Some((topic, list)) = text.split_once(':') else {
        return Ok(Selection { topic: text.into(), partitions: None });
    };
    let partitions: Result<_, _> = list.split(',').map(|index| index.trim().parse()).collect();
    let partitions = partitions.map_err(|_| "expected a topic, or one with partitions, such as orders:0,1")?;
    Ok(Selection { topic: topic.into(), partitions: Some(partitions) })
}

/// The partitions of each topic, all of which exist.
pub(super) async fn selected(
    admin: &Admin,
    selections: &[Selection],
) -> anyhow::Result<BTreeMap<String, BTreeSet<u32>>> {
    let mut topics = BTreeMap::<_, BTreeSet<_>>::new();
    for Selection { topic, partitions } in selections {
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
    /// As `kafka-consumer-groups.sh` does.
    pub(super) fn only_if_executed(self) -> Self {
        Reset { dry_run: !self.execute, ..self }
    }

    pub(super) async fn run(self, admin: &Admin, json: bool) -> anyhow::Result<()> {
        let known = match admin.describe_group(&self.group).await {
            Err(error) if !self.all_topics && error.code() == Some(ErrorCode::GroupIdNotFound) => {
                note(format_args!("note: there is no group {:?} yet, and a reset makes it", self.group));
                Vec::new()
            }
            described => described?.partitions,
        };
        let old: BTreeMap<_, _> =
            known.into_iter().filter_map(|it| Some(((it.topic, it.partition), it.committed?))).collect();
        let mut topics = selected(admin, &self.topic).await?;
        if self.all_topics {
            ensure!(!old.is_empty(), "group {:?} has no offsets; name its topics with --topic", self.group);
            old.keys().for_each(|(topic, index)| _ = topics.entry(topic.clone()).or_default().insert(*index));
        }
        let mut moves = Vec::new();
        for (topic, partitions) in topics {
            let find = |position| admin.find_offsets(&topic, partitions.iter().copied().collect(), position);
            let (starts, ends) = (find(Position::Beginning).await?, find(Position::End).await?);
            let fixed = if self.to_earliest { Position::Beginning } else { Position::End };
            let fixed = self.to_offset.map_or(fixed, |offset| Position::Offset(Offset(offset)));
            for (index, mut new) in find(self.to_datetime.map_or(fixed, Position::Time)).await? {
                let old = old.get(&(topic.clone(), index)).copied();
                if let Some(shift) = self.shift_by {
                    let old = old.with_context(|| format!("the group has no offset in {topic}-{index} to shift"))?;
                    new = Offset(old.0.saturating_add_signed(shift));
                }
                let nearest = new.min(ends[&index]).max(starts[&index]);
                if nearest != new && (self.to_offset.is_some() || self.shift_by.is_some()) {
                    note(format_args!("note: {topic}-{index} has no offset {new}; the nearest is {nearest}"));
                }
                moves.push((topic.clone(), index, old, nearest));
            }
        }
        if self.dry_run {
            note(
                "note: this is a dry run, and nothing is changed; `reset` without --dry-run applies it, as does --execute",
            );
        } else {
            let offsets = moves.iter().map(|(topic, index, _, new)| (topic.clone(), *index, *new));
            admin.reset_group_offsets(&self.group, offsets.collect()).await?;
        }
        let moves = moves.into_iter();
        if json {
            let moves = moves
                .map(|(topic, index, old, new)| json!({"topic": topic, "partition": index, "old": old, "new": new}));
            let moves: Vec<_> = moves.collect();
            return Ok(output::line(json!({"group": self.group, "reset": !self.dry_run, "partitions": moves}))?);
        }
        let rows = moves.map(|(topic, index, old, new)| [topic, index.to_string(), or_none(old), new.to_string()]);
        Ok(output::table(["Topic", "Partition", "Old", "New"], rows)?)
    }
}
