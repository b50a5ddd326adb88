//! `abreast groups`: lists, describes, resets and deletes consumer groups.

use abreast_client::{Admin, ErrorCode, GroupDescription, GroupMember, GroupPartition};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::offsets::{Reset, TopicSelection, or_none, parse_topic_selection, resolve_partitions};
use super::options::ConnectionOptions;
use super::output::{self, comma_list, escape_name, json_or_line, or_unknown, pluralize};

pub(super) const ACTION_FLAGS: &[&str] = &["--list", "--describe", "--reset-offsets", "--delete", "--delete-offsets"];

/// The options of `abreast groups`.
#[derive(Args)]
pub(super) struct Groups {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// The subcommands of `abreast groups`.
#[derive(Subcommand)]
enum Action {
    /// List the groups
    #[command(long_flag = "list")]
    List {
        /// Show each group's state. If states are given, list only the groups in those states
        #[arg(long, num_args = 0.., value_delimiter = ',', ignore_case = true, value_parser = ["Empty", "PreparingRebalance", "CompletingRebalance", "Stable"])]
        state: Option<Vec<String>>,
    },
    /// Show each partition's committed offset, lag and member
    #[command(long_flag = "describe")]
    Describe(Describe),
    /// Move the offsets of a group that has no members
    Reset(Reset),
    /// Like `reset`, but changes nothing without --execute, as in `kafka-consumer-groups.sh`
    #[command(long_flag = "reset-offsets", hide = true)]
    ResetOffsets(Reset),
    /// Delete a group that has no members, or only its offsets in some topics
    #[command(long_flag = "delete")]
    Delete {
        /// The group's name. It may be given more than once
        #[arg(long, value_name = "G", required = true)]
        group: Vec<String>,
        /// Only the offsets of this topic, or of some of its partitions
        #[arg(long, value_name = "T[:0,1]", value_parser = parse_topic_selection)]
        topic: Vec<TopicSelection>,
    },
    /// The same as `delete --topic`
    #[command(long_flag = "delete-offsets", hide = true)]
    DeleteOffsets {
        #[arg(long, value_name = "G")]
        group: String,
        #[arg(long, value_name = "T[:0,1]", value_parser = parse_topic_selection, required = true)]
        topic: Vec<TopicSelection>,
    },
}

/// The options of `abreast groups describe`.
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
    /// This option, --offsets and --verbose are accepted for compatibility with `kafka-consumer-groups.sh`. They have
    /// no effect
    #[arg(long, hide = true, conflicts_with = "group")]
    all_groups: bool,
    #[arg(long, hide = true)]
    offsets: bool,
    #[arg(long, hide = true)]
    verbose: bool,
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
            Action::ResetOffsets(reset) => reset.dry_run_unless_executed().run(admin, json).await,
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
        let groups =
            groups.map(|group| json!({"name": group.name, "state": group.state, "protocol_type": group.protocol_type}));
        Ok(output::line(json!({"groups": groups.collect::<Vec<_>>()}))?)
    } else if states.is_some() {
        Ok(output::table(["Group", "State"], groups.map(|group| [escape_name(&group.name), group.state]))?)
    } else {
        Ok(groups.map(|group| escape_name(&group.name)).try_for_each(output::line)?)
    }
}

async fn delete(admin: &Admin, groups: &[String], selections: &[TopicSelection], json: bool) -> anyhow::Result<()> {
    let topics = resolve_partitions(admin, selections).await?;
    for group in groups {
        for (topic, partitions) in &topics {
            admin.delete_group_offsets(group, topic, partitions.iter().copied().collect()).await?;
            let text = format!("Group {}'s offsets in {topic} are deleted.", escape_name(group));
            json_or_line(json, json!({"group": group, "topic": topic, "deleted": true}), text)?;
        }
        if topics.is_empty() {
            admin.delete_group(group).await?;
            let text = format!("Group {} is deleted.", escape_name(group));
            json_or_line(json, json!({"group": group, "deleted": true}), text)?;
        }
    }
    Ok(())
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
                // The group was deleted after it was listed.
                Err(error) if self.group.is_empty() && error.code() == Some(ErrorCode::GroupIdNotFound) => {}
                described => groups.push(described?),
            }
        }
        if json {
            return Ok(output::line(json!({"groups": groups.iter().map(group_json).collect::<Vec<_>>()}))?);
        }
        for (position, group) in groups.iter().enumerate() {
            let assignor = group.assignor.as_ref().map(|name| format!(", assigned by {}", escape_name(name)));
            output::line(format_args!(
                "{}Group {}: {}, {}{}, lag {}, coordinator {}",
                if position > 0 && !self.state { "\n" } else { "" },
                escape_name(&group.name),
                group.state,
                pluralize(group.members.len() as u64, "member"),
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

/// The total lag of the partitions that have a committed offset. It is `None` if there are no such partitions, or if
/// the high watermark of one of them is unknown.
fn total_lag(group: &GroupDescription) -> Option<u64> {
    let committed = group.partitions.iter().filter(|partition| partition.committed.is_some());
    committed.map(GroupPartition::lag).reduce(|total, lag| Some(total? + lag?))?
}

fn partition_row(partition: &GroupPartition) -> [String; 6] {
    let expired = partition.expired().filter(|&count| count > 0).map(|count| format!(", and {count} expired unread"));
    [
        escape_name(&partition.topic),
        partition.partition.to_string(),
        or_none(partition.committed),
        or_unknown(partition.high_watermark),
        partition.committed.map_or("-".into(), |_| or_unknown(partition.lag()) + &expired.unwrap_or_default()),
        escape_name(partition.member.as_deref().unwrap_or_default()),
    ]
}

fn member_row(member: &GroupMember) -> [String; 5] {
    [
        escape_name(&member.id),
        escape_name(member.instance_id.as_deref().unwrap_or_default()),
        escape_name(&member.client_id),
        escape_name(&member.host),
        comma_list(member.partitions.iter().map(|(topic, index)| format!("{}-{index}", escape_name(topic)))),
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
    let partitions = group.partitions.iter().map(|partition| {
        json!({
            "topic": partition.topic, "partition": partition.partition, "committed": partition.committed,
            "high_watermark": partition.high_watermark, "lag": partition.lag(), "expired": partition.expired(),
            "member": partition.member,
        })
    });
    json!({
        "name": group.name, "state": group.state, "generation": group.generation, "assignor": group.assignor,
        "coordinator": group.coordinator, "lag": total_lag(group),
        "members": members.collect::<Vec<_>>(), "partitions": partitions.collect::<Vec<_>>(),
    })
}
