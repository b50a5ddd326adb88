//! `abreast cluster`

use abreast_client::{Admin, Election, NodeDescription};
use clap::{Args, Subcommand};
use serde_json::json;

use super::options::Connection;
use super::output::{self, json_or_line, or_unknown};

#[derive(Args)]
pub(super) struct Cluster {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Action {
    /// Show the nodes that hold partitions, and the active controller
    Describe,
    /// Give leadership back to each partition's preferred replica now
    Elect {
        /// Only in this topic
        #[arg(long)]
        topic: Option<String>,
        /// Only in this partition of it
        #[arg(long, requires = "topic")]
        partition: Option<u32>,
        /// Instead, give offline partitions to their best live replica. Records that it lacks are lost
        #[arg(long, requires = "topic")]
        unclean: bool,
    },
}

impl Cluster {
    pub async fn run(self) -> anyhow::Result<()> {
        let json = self.connection.json;
        let work = async |client: &abreast_client::Client| match self.action {
            Action::Describe => describe(&client.admin(), json).await,
            Action::Elect { topic, partition, unclean } => {
                let election = if unclean { Election::Unclean } else { Election::Preferred };
                client.admin().elect(election, topic.as_deref(), partition).await?;
                report_election(&client.admin(), election, topic, partition, json).await
            }
        };
        self.connection.with_client(work).await
    }
}

/// Fails if a partition is not led as the election meant it to be.
async fn report_election(
    admin: &Admin,
    election: Election,
    topic: Option<String>,
    index: Option<u32>,
    json: bool,
) -> anyhow::Result<()> {
    let topics = match &topic {
        Some(name) => vec![admin.describe_topic(name).await?],
        None => admin.describe_topics().await?,
    };
    let (mut led, mut unmet) = (0u32, Vec::new());
    for topic in &topics {
        for partition in
            topic.partitions.iter().filter(|partition| index.is_none_or(|index| index == partition.partition))
        {
            match partition.leader {
                Some(leader) if election == Election::Unclean || leader == partition.replicas[0] => led += 1,
                _ => unmet.push(format!("{}-{}", topic.name, partition.partition)),
            }
        }
    }
    let wanted = if election == Election::Unclean { "a leader" } else { "the preferred leader" };
    json_or_line(json, json!({"led": led, "not_led": unmet}), format_args!("Partitions with {wanted}: {led}"))?;
    let (count, first) = (output::counted(unmet.len() as u64, "partition"), output::listed(unmet.iter().take(10)));
    anyhow::ensure!(unmet.is_empty(), "{wanted} is down or out of sync in {count}: {first}");
    Ok(())
}

async fn describe(admin: &Admin, json: bool) -> anyhow::Result<()> {
    let cluster = admin.describe_cluster().await?;
    if cluster.controller.is_none() {
        output::warn_of_no_controller();
    }
    if json {
        let node_json = |node: &NodeDescription| {
            json!({
                "id": node.id, "address": node.address, "rack": node.rack, "shards": node.shards,
                "active": node.active, "voting": node.voting, "version": node.version, "disk_engine": node.disk_engine,
            })
        };
        let nodes: Vec<_> = cluster.nodes.iter().map(node_json).collect();
        return Ok(output::line(
            json!({"cluster_id": cluster.id, "controller": cluster.controller, "possible_losses": cluster.possible_losses, "nodes": nodes}),
        )?);
    }
    let controller = cluster
        .controller
        .map_or("there is no active controller".into(), |node| format!("the controller is node {node}"));
    output::line(format_args!("Cluster {}: {controller}", cluster.id))?;
    if cluster.possible_losses > 0 {
        let elections = output::counted(cluster.possible_losses, "election");
        output::line(format_args!("{elections} may have lost committed records; `abreast events` says where"))?;
    }
    let rows = cluster.nodes.into_iter().map(|node| {
        let (state, rack) = (if node.active { "active" } else { "down" }, node.rack.unwrap_or("-".into()));
        [
            node.id.to_string(),
            node.address,
            state.into(),
            node.voting
                .map_or(
                    if node.version.is_some() { "no" } else { "?" },
                    |voting| if voting { "yes" } else { "refilling" },
                )
                .into(),
            rack,
            node.shards.to_string(),
            or_unknown(node.disk_engine),
            or_unknown(node.version),
        ]
    });
    Ok(output::table(["Node", "Address", "State", "Voter", "Rack", "Shards", "Disk", "Version"], rows)?)
}
