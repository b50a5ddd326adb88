//! `abreast groups`

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use abreast_client::{Admin, ErrorCode, GroupDescription, GroupMember, GroupPartition, Offset, Position};
use anyhow::{Context, bail, ensure};
use clap::{ArgGroup, Args, Subcommand};
use serde_json::{Value, json};

use super::options::{Connection, utc_time};
use super::output::{self, counted, json_or_line, listed, note, or_unknown, printable};

pub(super) const ACTIONS: &[&str] = &["--list", "--describe", "--reset-offsets", "--delete", "--delete-offsets"];

#[derive(Args)]
pub(super) struct Groups {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Action {
    /// List the groups
    #[command(long_flag = "list")]
    List {
        /// Show each one's state, and only those in these states if any are given
        #[arg(long, num_args = 0.., value_delimiter = ',', ignore_case = true, value_parser = ["Empty", "PreparingRebalance", "CompletingRebalance", "Stable"])]
        state: Option<Vec<String>>,
    },
    /// Show each partition's committed offset, lag and member
    #[command(long_flag = "describe")]
    Describe(Describe),
    /// Move the offsets of a group that has no members
    Reset(Reset),
    /// As `reset`, but as in `kafka-consumer-groups.sh` it changes nothing without --execute
    #[command(long_flag = "reset-offsets", hide = true)]
    ResetOffsets(Reset),
    /// Forget a group that has no members, or only its offsets in some topics
    #[command(long_flag = "delete")]
    Delete {
        /// The group's name. It may be given more than once
        #[arg(long, value_name = "G", required = true)]
        group: Vec<String>,
        /// Only the offsets of this topic, or of some of its partitions
        #[arg(long, value_name = "T[:0,1]", value_parser = selection)]
        topic: Vec<Selection>,
    },
    /// As `delete --topic`
    #[command(long_flag = "delete-offsets", hide = true)]
    DeleteOffsets {
        #[arg(long, value_name = "G")]
        group: String,
        #[arg(long, value_name = "T[:0,1]", value_parser = selection, required = true)]
        topic: Vec<Selection>,
    },
}

#[derive(Args)]
struct Describe {
    /// Only this group. It may be given more than once
    #[arg(long, value_name = "G")]
    group: Vec<String>,
    /// Show the members instead
    #[arg(long)]
    members: bool,
    /// Show only the state
    #[arg(long, conflicts_with = "members")]
    state: bool,
    /// This and the next two are accepted for `kafka-consumer-groups.sh`, and ask for what is done anyway
    #[arg(long, hide = true, conflicts_with = "group")]
    all_groups: bool,
    #[arg(long, hide = true)]
    offsets: bool,
    #[arg(long, hide = true)]
    verbose: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("scope").required(true)), group(ArgGroup::new("target").required(true)))]
struct Reset {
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
struct Selection {
    topic: String,
    partitions: Option<Vec<u32>>,
}

fn selection(text: &str) -> Result<Selection, &'static str> {
    let Some((topic, list)) = text.split_once(':') else {
        return Ok(Selection { topic: text.into(), partitions: None });
    };
    let partitions: Result<_, _> = list.split(',').map(|index| index.trim().parse()).collect();
    let partitions = partitions.map_err(|_| "expected a topic, or one with partitions, such as orders:0,1")?;
    Ok(Selection { topic: topic.into(), partitions: Some(partitions) })
}

/// The partitions of each topic, all of which exist.
async fn selected(admin: &Admin, selections: &[Selection]) -> anyhow::Result<BTreeMap<String, BTreeSet<u32>>> {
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

impl Groups {
    pub async fn run(self) -> anyhow::Result<()> {
        let json = self.connection.json;
        self.connection.with_client(async |client| self.action.run(&client.admin(), json).await).await
    }
}

impl Action {
    async fn run(self, admin: &Admin, json: bool) -> anyhow::Result<()> {
        match self {
            Action::List { state } => list(admin, state, json).await,
            Action::Describe(describe) => describe.run(admin, json).await,
            Action::Reset(reset) => reset.run(admin, json).await,
            Action::ResetOffsets(reset) => Reset { dry_run: !reset.execute, ..reset }.run(admin, json).await,
            Action::Delete { group, topic } => delete(admin, &group, &topic, json).await,
            Action::DeleteOffsets { group, topic } => delete(admin, &[group], &topic, json).await,
        }
    }
}

async fn list(admin: &Admin, states: Option<Vec<String>>, json: bool) -> anyhow::Result<()> {
    let mut groups = admin.list_groups().await?;
    if let Some(states) = states.as_ref().filter(|states| !states.is_empty()) {
        groups.retain(|group| states.iter().any(|state| state.eq_ignore_ascii_case(&group.state)));
    }
    let groups = groups.into_iter();
    if json {
        let groups = groups.map(|it| json!({"name": it.name, "state": it.state, "protocol_type": it.protocol_type}));
        Ok(output::line(json!({"groups": groups.collect::<Vec<_>>()}))?)
    } else if states.is_some() {
        Ok(output::table(["Group", "State"], groups.map(|group| [printable(&group.name), group.state]))?)
    } else {
        Ok(groups.map(|group| printable(&group.name)).try_for_each(output::line)?)
    }
}

async fn delete(admin: &Admin, groups: &[String], selections: &[Selection], json: bool) -> anyhow::Result<()> {
    let topics = selected(admin, selections).await?;
    for group in groups {
        for (topic, partitions) in &topics {
            admin.delete_group_offsets(group, topic, partitions.iter().copied().collect()).await?;
            let text = format!("Group {}'s offsets in {topic} are deleted.", printable(group));
            json_or_line(json, json!({"group": group, "topic": topic, "deleted": true}), text)?;
        }
        if topics.is_empty() {
            admin.delete_group(group).await?;
            let text = format!("Group {} is deleted.", printable(group));
            json_or_line(json, json!({"group": group, "deleted": true}), text)?;
        }
    }
    Ok(())
}

fn or_none(offset: Option<Offset>) -> String {
    offset.map_or("-".into(), |offset| offset.to_string())
}

impl Describe {
    async fn run(self, admin: &Admin, json: bool) -> anyhow::Result<()> {
        let names = match self.group.is_empty() {
            true => admin.list_groups().await?.into_iter().map(|group| group.name).collect(),
            false => self.group.clone(),
        };
        let mut groups = Vec::new();
        for name in names {
            match admin.describe_group(&name).await {
                // It was deleted after it was listed.
                Err(error) if self.group.is_empty() && error.code() == Some(ErrorCode::GroupIdNotFound) => {}
                described => groups.push(described?),
            }
        }
        if json {
            return Ok(output::line(json!({"groups": groups.iter().map(group_json).collect::<Vec<_>>()}))?);
        }
        for (position, group) in groups.iter().enumerate() {
            let assignor = group.assignor.as_ref().map(|name| format!(", assigned by {}", printable(name)));
            output::line(format_args!(
                "{}Group {}: {}, {}{}, lag {}, coordinator {}",
                if position > 0 && !self.state { "\n" } else { "" },
                printable(&group.name),
                group.state,
                counted(group.members.len() as u64, "member"),
                assignor.unwrap_or_default(),
                or_unknown(total_lag(group)),
                or_unknown(group.coordinator),
            ))?;
            if self.members {
                let headings = ["Member", "Instance", "Client", "Host", "Partitions"];
                output::table(headings, group.members.iter().map(member_row))?;
            } else if !self.state {
                let headings = ["Topic", "Partition", "Committed", "HW", "Lag", "Member"];
                output::table(headings, group.partitions.iter().map(partition_row))?;
            }
        }
        Ok(())
    }
}

/// Over the partitions that have an offset. `None` if there are none, or the end of one of them is unknown.
fn total_lag(group: &GroupDescription) -> Option<u64> {
    let begun = group.partitions.iter().filter(|partition| partition.committed.is_some());
    begun.map(GroupPartition::lag).reduce(|one, other| Some(one? + other?))?
}

fn partition_row(partition: &GroupPartition) -> [String; 6] {
    [
        printable(&partition.topic),
        partition.partition.to_string(),
        or_none(partition.committed),
        or_unknown(partition.high_watermark),
        partition.committed.map_or("-".into(), |_| or_unknown(partition.lag())),
        printable(partition.member.as_deref().unwrap_or_default()),
    ]
}

fn member_row(member: &GroupMember) -> [String; 5] {
    [
        printable(&member.id),
        printable(member.instance_id.as_deref().unwrap_or_default()),
        printable(&member.client_id),
        printable(&member.host),
        listed(member.partitions.iter().map(|(topic, index)| format!("{}-{index}", printable(topic)))),
    ]
}

fn group_json(group: &GroupDescription) -> Value {
    let members = group.members.iter().map(|member| {
        let partitions = member.partitions.iter().map(|(topic, index)| json!({"topic": topic, "partition": index}));
        json!({
            "id": member.id, "instance_id": member.instance_id, "client_id": member.client_id, "host": member.host,
            "partitions": partitions.collect::<Vec<_>>(),
        })
    });
    let partitions = group.partitions.iter().map(|it| {
        json!({
            "topic": it.topic, "partition": it.partition, "committed": it.committed,
            "high_watermark": it.high_watermark, "lag": it.lag(), "member": it.member,
        })
    });
    json!({
        "name": group.name, "state": group.state, "generation": group.generation, "assignor": group.assignor,
        "coordinator": group.coordinator, "lag": total_lag(group),
        "members": members.collect::<Vec<_>>(), "partitions": partitions.collect::<Vec<_>>(),
    })
}

impl Reset {
    async fn run(self, admin: &Admin, json: bool) -> anyhow::Result<()> {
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
            note("note: this is a dry run, and nothing is changed; --execute in place of any --dry-run applies it");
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
