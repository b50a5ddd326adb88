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
                Ok(json_or_line(
                    json,
                    json!({"elected": true}),
                    "The election is done; `abreast events` shows what changed.",
                )?)
            }
        };
        self.connection.with_client(work).await
    }
}

async fn describe(admin: &Admin, json: bool) -> anyhow::Result<()> {
    let cluster = admin.describe_cluster().await?;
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
    output::line(format_args!("Cluster {}: the controller is node {}", cluster.id, or_unknown(cluster.controller)))?;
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
            node.voting.map_or("-", |voting| if voting { "yes" } else { "refilling" }).into(),
            rack,
            node.shards.to_string(),
            or_unknown(node.disk_engine),
            or_unknown(node.version),
        ]
    });
    Ok(output::table(["Node", "Address", "State", "Voter", "Rack", "Shards", "Disk", "Version"], rows)?)
}
