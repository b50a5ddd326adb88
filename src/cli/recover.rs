//! `abreast cluster recover`: founds a new quorum after most voters are lost for good.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use abreast_config::NodeConfig;
use abreast_record::{ClusterId, NodeId};
use anyhow::ensure;
use clap::{ArgGroup, Args};
use serde_json::json;

use super::options::node_config;
use super::output::{self, comma_list, json_or_line, pluralize};
use crate::controller::recovery::Outlook;
use crate::setup::recovery::{self, Plan};

/// The options of `abreast cluster recover`.
#[derive(Args)]
#[command(group(ArgGroup::new("step").required(true)))]
#[command(after_help = "Stop every node first, and run this as the node's user. It works on the node's files.")]
pub(super) struct Recover {
    /// The file of the surviving node, if it has one
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The nodes whose disks are lost. This node becomes the only voter
    #[arg(long, value_name = "2,3", value_delimiter = ',', group = "step")]
    lost: Vec<u32>,
    /// The lost nodes will return with blank disks, and get their replicas back. Until then min.insync.replicas may not be met
    #[arg(long, conflicts_with = "join")]
    keep_replicas: bool,
    /// Raise the feature level to 2 if it is lower, which a recovery needs
    #[arg(long, conflicts_with = "join")]
    upgrade: bool,
    /// Change the node's files. Without this, the command only says what would happen
    #[arg(long)]
    execute: bool,
    /// Bring this node and its data into the cluster that was recovered on another node, which must be running
    #[arg(long, group = "step")]
    join: bool,
}

/// What the operator has to do before the node can start.
fn before_start(config: &NodeConfig, cluster: ClusterId) -> String {
    match config.node.cluster_id.id() {
        Some(_) => format!("Set cluster.id = \"{cluster}\" in this node's file, and start the node."),
        None => "Start this node.".into(),
    }
}

impl Recover {
    pub async fn run(self, json: bool) -> anyhow::Result<()> {
        let config = node_config(self.config.as_deref())?;
        if self.join && !self.execute {
            let text = "When it starts in the recovered cluster, this node drops every record that the partition's leader lacks. If \
                        a partition has had an unclean election, that may be the only copy, so first copy the data directory.\n\
                        Nothing has been changed. To join, add --execute.";
            return Ok(json_or_line(json, json!({}), text)?);
        }
        if self.join {
            let cluster = recovery::join(&config).await?;
            let text = format!("This node belongs to the recovered cluster. {}", before_start(&config, cluster));
            return Ok(json_or_line(json, json!({"cluster_id": cluster.to_string()}), text)?);
        }
        let plan = Plan::new(&config, self.lost.iter().copied().map(NodeId).collect(), self.keep_replicas).await?;
        ensure!(
            self.upgrade || !plan.before.level.is_first(),
            "the cluster is at feature level 1, and a recovery needs level 2. Add --upgrade; every node then needs this binary"
        );
        let mut report = if json { describe_as_json(&plan) } else { describe(&plan).map(|()| json!({}))? };
        if !self.execute {
            return Ok(json_or_line(json, report, "Nothing has been changed. To recover, add --execute.")?);
        }
        let cluster = plan.execute()?;
        report["cluster_id"] = json!(cluster.to_string());
        let new_nodes = config.node.cluster_id.id().map_or("", |_| " and that cluster.id");
        let text = format!(
            "The quorum is recovered, and this node is its only voter.\n\
             1. {}\n\
             2. On each other node that still has its data, run `abreast cluster recover --join`.\n\
             3. Start new nodes with blank disks{new_nodes}, or give up the lost ones with `abreast cluster remove`.\n\
             4. Add voters with `abreast cluster set-voters`, and restart the clients.\n\
             5. Give each topic its replicas back with `abreast topics alter --replication-factor`, the internal ones too.",
            before_start(&config, cluster)
        );
        Ok(json_or_line(json, report, text)?)
    }
}

/// For each outlook, the partitions by topic.
fn by_outlook(plan: &Plan) -> BTreeMap<Outlook, BTreeMap<&str, Vec<u32>>> {
    let mut grouped = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for &(id, outlook) in &plan.outlooks {
        grouped.entry(outlook).or_default().entry(plan.before.topic_name(id)).or_default().push(id.index);
    }
    grouped
}

fn latest_event_time(plan: &Plan) -> i64 {
    plan.before.events.last().map_or(0, |event| event.time)
}

fn with_fewer_replicas(plan: &Plan) -> usize {
    let pairs = plan.before.all_partitions().zip(plan.after.all_partitions());
    pairs.filter(|((_, before), (_, after))| after.replicas.len() < before.replicas.len()).count()
}

fn describe_as_json(plan: &Plan) -> serde_json::Value {
    json!({
        "term": plan.last_entry().0,
    "index": plan.last_entry().1,
        "latest_event": latest_event_time(plan),
        "partitions": by_outlook(plan),
        "with_fewer_replicas": with_fewer_replicas(plan),
    })
}

fn describe(plan: &Plan) -> std::io::Result<()> {
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(latest_event_time(plan).max(0) as u64);
    let (term, index) = plan.last_entry();
    output::line(format_args!(
        "This node's metadata ends at term {term} and index {index}, and its latest event is from {}.\n\
         If another voter has survived, recover only on the one with the highest term, or else the highest index.\n\
         Any later change is lost: a topic, a setting, a user, an ACL, a move, or a change of who is in sync.",
        humantime::format_rfc3339_seconds(time)
    ))?;
    for (outlook, topics) in by_outlook(plan) {
        let count = pluralize(topics.values().map(Vec::len).sum::<usize>() as u64, "partition");
        let meaning = match outlook {
            Outlook::InSync => "a survivor was in sync. Only records that it had not received or not synced are lost.",
            Outlook::Behind => {
                "the survivors were out of sync, so records are lost. Offline until `abreast cluster elect --unclean`:"
            }
            Outlook::Gone => {
                "no replica has survived, so all records are lost. Offline until a lost or blank node takes their place and you run `abreast cluster elect --unclean`:"
            }
        };
        output::line(format_args!("{count}: {meaning}"))?;
        for (topic, partitions) in topics.iter().filter(|_| outlook != Outlook::InSync) {
            output::line(format_args!("  {topic}: {}", comma_list(partitions)))?;
        }
    }
    match with_fewer_replicas(plan) {
        0 => Ok(()),
        count => output::line(format_args!(
            "{}: only the surviving replicas are kept, and writes wait for only those, whatever min.insync.replicas says. Add \
             replicas later with `abreast topics alter --replication-factor`, or recover with --keep-replicas.",
            pluralize(count as u64, "partition")
        )),
    }
}
