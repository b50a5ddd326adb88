//! `abreast topics`: creates, describes, lists, alters and deletes topics.

use std::collections::BTreeMap;

use abreast_client::{
    Admin, Error, ErrorCode, NewTopic, NodeId, OFFSETS_TOPIC, PartitionDescription, Reassignment, TRANSACTIONS_TOPIC,
    TopicChange, TopicDescription,
};
use clap::{ArgGroup, Args, Subcommand};
use serde_json::json;

use super::delete_records::DeleteRecords;
use super::moves::MoveOptions;
use super::options::{ConnectionOptions, parse_key_value};
use super::output::{self, comma_list, json_or_line, note, or_unknown, pluralize};

pub(super) const ACTION_FLAGS: &[&str] = &["--create", "--describe", "--list", "--alter", "--delete"];

/// The options of `abreast topics`.
#[derive(Args)]
pub(super) struct Topics {
    #[command(subcommand)]
    action: Action,
    /// Leave __consumer_offsets and __transaction_state out of lists and descriptions
    #[arg(long, global = true)]
    exclude_internal: bool,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// The subcommands of `abreast topics`.
#[derive(Subcommand)]
enum Action {
    /// Create a topic
    #[command(long_flag = "create")]
    Create {
        #[command(flatten)]
        options: TopicOptions,
        /// How many nodes hold each partition [default: the cluster's default.replication.factor, 1]
        #[arg(long, value_name = "N")]
        replication_factor: Option<u32>,
        /// Succeed if the topic already exists
        #[arg(long)]
        if_not_exists: bool,
    },
    /// Show each partition's leader, replicas, ISR, high watermark (HW), log end offsets (LEO) and lag
    #[command(long_flag = "describe")]
    Describe(Describe),
    /// List the topics
    #[command(long_flag = "list")]
    List {
        /// Only the topics that match this regular expression
        #[arg(long)]
        topic: Option<String>,
    },
    /// Add partitions, or change a topic's settings or replication factor
    #[command(long_flag = "alter", group(ArgGroup::new("change").required(true).multiple(true).args(["partitions", "replica_assignment", "config", "delete_config", "replication_factor"])))]
    Alter {
        #[command(flatten)]
        options: TopicOptions,
        /// Remove the topic's own value of this setting, so that the cluster's value applies
        #[arg(long, value_name = "KEY")]
        delete_config: Vec<String>,
        /// Succeed if there is no such topic
        #[arg(long)]
        if_exists: bool,
        /// Add or remove replicas until this many nodes hold each partition. It cannot be combined with other changes
        #[arg(long, value_name = "N", conflicts_with_all = ["partitions", "replica_assignment", "config", "delete_config", "if_exists"])]
        replication_factor: Option<u32>,
        #[command(flatten)]
        moving: MoveOptions,
    },
    /// Delete a topic and its records
    #[command(long_flag = "delete")]
    Delete {
        /// The topic's name
        #[arg(long)]
        topic: String,
        /// Succeed if there is no such topic
        #[arg(long)]
        if_exists: bool,
    },
    /// Delete the oldest records of a topic, and keep the topic
    DeleteRecords(DeleteRecords),
}

/// The options that `create` and `alter` share.
#[derive(Args)]
struct TopicOptions {
    /// The topic's name: up to 249 ASCII letters, digits, '.', '_' and '-'
    #[arg(long)]
    topic: String,
    /// The total number of partitions
    #[arg(long, value_name = "N")]
    partitions: Option<u32>,
    /// The nodes of each partition, the preferred leader first
    #[arg(long, value_name = "1:2,2:3", value_parser = parse_assignment)]
    replica_assignment: Option<Assignment>,
    /// A setting for this topic, such as min.insync.replicas=2
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    config: Vec<(String, String)>,
}

/// The options of `abreast topics describe`.
#[derive(Args)]
struct Describe {
    /// Only this topic, or those that match this regular expression
    #[arg(long)]
    topic: Option<String>,
    /// Only partitions with a replica out of sync
    #[arg(long)]
    under_replicated_partitions: bool,
    /// Only partitions with no leader
    #[arg(long)]
    unavailable_partitions: bool,
    /// Only partitions with fewer in-sync replicas than min.insync.replicas
    #[arg(long)]
    under_min_isr_partitions: bool,
    /// Only partitions with exactly min.insync.replicas in sync
    #[arg(long)]
    at_min_isr_partitions: bool,
    /// Only topics with settings of their own
    #[arg(long)]
    topics_with_overrides: bool,
    /// Succeed if there is no such topic
    #[arg(long)]
    if_exists: bool,
}

/// The value of `--replica-assignment`: the replicas of each partition.
#[derive(Clone)]
struct Assignment(Vec<Vec<NodeId>>);

fn parse_assignment(text: &str) -> Result<Assignment, &'static str> {
    let replicas = |partition: &str| partition.split(':').map(|node| node.trim().parse().map(NodeId)).collect();
    text.split(',')
        .map(replicas)
        .collect::<Result<_, _>>()
        .map(Assignment)
        .map_err(|_| "expected node ids, with ':' between replicas and ',' between partitions")
}

/// Returns whether the request changed anything. If `tolerate` is set, the error `code` gives `Ok(false)`.
fn was_applied(outcome: Result<(), Error>, tolerate: bool, code: ErrorCode) -> Result<bool, Error> {
    match outcome {
        Err(error) if tolerate && error.code() == Some(code) => Ok(false),
        other => other.map(|()| true),
    }
}

fn report(json: bool, topic: &str, verb: &str, applied: bool) -> anyhow::Result<()> {
    let text = if applied { format!("Topic {topic} is {verb}.") } else { "Nothing to do.".into() };
    Ok(json_or_line(json, json!({"topic": topic, verb: applied}), text)?)
}

impl Topics {
    pub async fn run(self) -> anyhow::Result<()> {
        let json = self.connection.json;
        let excluded: &[&str] = if self.exclude_internal { &[OFFSETS_TOPIC, TRANSACTIONS_TOPIC] } else { &[] };
        self.connection.with_client(async |client| self.action.run(&client.admin(), json, excluded).await).await
    }
}

impl Action {
    async fn run(self, admin: &Admin, json: bool, excluded: &[&str]) -> anyhow::Result<()> {
        match self {
            Action::Create { options, replication_factor, if_not_exists } => {
                let mut topic = NewTopic::new(&options.topic)
                    .assignment(options.replica_assignment.map(|assignment| assignment.0).unwrap_or_default());
                topic = options.config.into_iter().fold(topic, |topic, (name, value)| topic.set(name, value));
                topic = options.partitions.into_iter().fold(topic, NewTopic::partitions);
                topic = replication_factor.into_iter().fold(topic, NewTopic::replication_factor);
                let created =
                    was_applied(admin.create_topic(topic).await, if_not_exists, ErrorCode::TopicAlreadyExists)?;
                report(json, &options.topic, "created", created)?;
                if created {
                    warn_if_min_isr_is_one(admin, &options.topic).await;
                }
                Ok(())
            }
            Action::Alter { options, replication_factor: Some(factor), moving, .. } => {
                let plan = Reassignment::replication_factor(&options.topic, factor);
                moving.run(admin, plan, |movement| movement.topic == options.topic, json).await
            }
            Action::Alter { options, delete_config, if_exists, moving, .. } => {
                anyhow::ensure!(
                    !moving.is_given(),
                    "--throttle, --dry-run and --no-wait go with --replication-factor only"
                );
                let mut change = TopicChange::new()
                    .assignment(options.replica_assignment.map(|assignment| assignment.0).unwrap_or_default());
                change = delete_config.into_iter().fold(change, TopicChange::unset);
                change = options.config.into_iter().fold(change, |change, (name, value)| change.set(name, value));
                change = options.partitions.into_iter().fold(change, TopicChange::partitions);
                let altered = was_applied(
                    admin.alter_topic(&options.topic, change).await,
                    if_exists,
                    ErrorCode::UnknownTopicOrPartition,
                )?;
                report(json, &options.topic, "altered", altered)
            }
            Action::Delete { topic, if_exists } => report(
                json,
                &topic,
                "deleted",
                was_applied(admin.delete_topic(&topic).await, if_exists, ErrorCode::UnknownTopicOrPartition)?,
            ),
            Action::DeleteRecords(command) => command.run(admin, json).await,
            Action::List { topic } => match matching_topics(admin, topic.as_deref(), excluded).await? {
                names if json => Ok(output::line(json!({"topics": names}))?),
                names => Ok(names.iter().try_for_each(output::line)?),
            },
            Action::Describe(describe) => describe.run(admin, json, excluded).await,
        }
    }
}

async fn matching_topics(admin: &Admin, pattern: Option<&str>, excluded: &[&str]) -> anyhow::Result<Vec<String>> {
    let regex = regex_lite::Regex::new(&format!("^(?:{})$", pattern.unwrap_or(".*")));
    let regex = regex.map_err(|error| anyhow::anyhow!("--topic is not a name or a regular expression: {error}"))?;
    Ok(admin
        .list_topics()
        .await?
        .into_iter()
        .filter(|name| regex.is_match(name) && !excluded.contains(&&**name))
        .collect())
}

async fn warn_if_min_isr_is_one(admin: &Admin, name: &str) {
    let Ok(topic) = admin.describe_topic(name).await else { return };
    if topic.partitions.first().is_some_and(|partition| partition.replicas.len() > 1 && partition.min_in_sync == 1) {
        note(format_args!(
            "note: min.insync.replicas is 1, so an acked record may be on one node only, and losing that node's disk or \
             power can lose it. To require two:\n  abreast topics alter --topic {name} --config min.insync.replicas=2"
        ));
    }
}

impl Describe {
    async fn run(self, admin: &Admin, json: bool, excluded: &[&str]) -> anyhow::Result<()> {
        let mut topics = match &self.topic {
            None => admin.describe_topics().await?,
            Some(pattern) if pattern.contains(['*', '+', '?', '|', '[', '(', '\\']) => {
                let names = matching_topics(admin, Some(pattern), excluded).await?;
                anyhow::ensure!(
                    self.if_exists || !names.is_empty(),
                    "UnknownTopicOrPartition: no topic matches {pattern:?}"
                );
                admin.describe_topics().await?.into_iter().filter(|topic| names.contains(&topic.name)).collect()
            }
            Some(name) => match admin.describe_topic(name).await {
                Err(error) if self.if_exists && error.code() == Some(ErrorCode::UnknownTopicOrPartition) => Vec::new(),
                other => vec![other?],
            },
        };
        if admin.active_controller().await?.is_none() {
            output::warn_no_controller();
        }
        topics.retain(|topic| !excluded.contains(&&*topic.name));
        let partition_counts: BTreeMap<String, usize> =
            topics.iter().map(|topic| (topic.name.clone(), topic.partitions.len())).collect();
        topics.iter_mut().for_each(|topic| topic.partitions.retain(|partition| self.passes_filters(partition)));
        topics.retain(|topic| {
            !(topic.partitions.is_empty()
                || (self.topics_with_overrides && topic.settings.iter().all(BTreeMap::is_empty)))
        });
        if json {
            return Ok(output::line(json!({"topics": topics.iter().map(topic_json).collect::<Vec<_>>()}))?);
        }
        for (position, topic) in topics.iter().enumerate() {
            let separator = if position > 0 { "\n" } else { "" };
            let partitions = pluralize(partition_counts[&topic.name] as u64, "partition");
            let settings: String =
                topic.settings.iter().flatten().map(|(name, value)| format!(", {name}={value}")).collect();
            output::line(format_args!(
                "{separator}Topic {}: {partitions}, replication factor {}{settings}",
                topic.name,
                topic.partitions[0].replicas.len() - topic.partitions[0].removing.len()
            ))?;
            output::table(
                ["Partition", "Leader", "Replicas", "Isr", "HW", "LEO", "Lag"],
                topic.partitions.iter().map(partition_row),
            )?;
        }
        Ok(())
    }

    fn passes_filters(&self, partition: &PartitionDescription) -> bool {
        let in_sync = partition.isr.len();
        let minimum = partition.min_in_sync as usize;
        let filters = [
            (self.under_replicated_partitions, partition.is_under_replicated()),
            (self.unavailable_partitions, partition.leader.is_none()),
            (self.under_min_isr_partitions, in_sync < minimum),
            (self.at_min_isr_partitions, in_sync == minimum),
        ];
        filters.iter().all(|&(is_enabled, _)| !is_enabled) || filters.contains(&(true, true))
    }
}

/// How many records the replica is behind the leader.
fn lag(partition: &PartitionDescription, node: NodeId) -> Option<u64> {
    let end_of = |node| *partition.log_ends.get(&node)?;
    Some(end_of(partition.leader?)?.past(end_of(node)?))
}

fn partition_row(partition: &PartitionDescription) -> [String; 7] {
    let by_replica = |value: &dyn Fn(NodeId) -> Option<u64>| {
        partition
            .replicas
            .iter()
            .map(|&node| format!("{node}:{}", or_unknown(value(node))))
            .collect::<Vec<_>>()
            .join(" ")
    };
    [
        partition.partition.to_string(),
        partition.leader.map_or("none".into(), |leader| leader.to_string()),
        comma_list(&partition.replicas),
        comma_list(&partition.isr),
        or_unknown(partition.high_watermark),
        by_replica(&|node| partition.log_ends[&node].map(|end| end.0)),
        by_replica(&|node| lag(partition, node)),
    ]
}

fn topic_json(topic: &TopicDescription) -> serde_json::Value {
    let partitions = topic.partitions.iter().map(|partition| {
        json!({
            "partition": partition.partition,
            "leader": partition.leader,
            "leader_epoch": partition.leader_epoch,
            "replicas": partition.replicas,
            "adding_replicas": partition.adding,
            "removing_replicas": partition.removing,
            "isr": partition.isr,
            "eligible_leaders": partition.eligible_leaders,
            "min_insync_replicas": partition.min_in_sync,
            "log_start_offset": partition.log_start,
            "high_watermark": partition.high_watermark,
            "log_end_offsets": partition.log_ends,
            "lag": partition.replicas.iter().map(|&node| (node, lag(partition, node))).collect::<BTreeMap<_, _>>(),
            "size_bytes": partition.size_bytes,
        })
    });
    json!({"name": topic.name, "configs": topic.settings, "partitions": partitions.collect::<Vec<_>>()})
}
