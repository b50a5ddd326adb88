//! `abreast cluster`: shows the cluster's state, moves replicas, elects leaders, and changes nodes and voters.

use std::collections::BTreeSet;
use std::path::PathBuf;

use abreast_client::{Admin, Client, Election, NodeDescription, NodeId, Reassignment, Upgrade};
use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use serde_json::json;

use super::backup::{Export, Import};
use super::moves::{self, MoveOptions, Moves};
use super::options::ConnectionOptions;
use super::output::{self, comma_list, json_or_line, or_unknown};
use super::recover::Recover;
use super::status::{self, DEFAULT_WAIT_SECONDS};

/// The options of `abreast cluster`.
#[derive(Args)]
pub(super) struct Cluster {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// The subcommands of `abreast cluster`.
#[derive(Subcommand)]
enum Action {
    /// Show a summary of the cluster's health. Exits 0 if it is healthy, and 3 if not
    Status {
        /// Wait up to this long for the cluster to become healthy
        #[arg(long, value_name = "SECONDS", num_args = 0..=1, require_equals = true, default_missing_value = DEFAULT_WAIT_SECONDS)]
        wait: Option<u32>,
        /// Count the cluster as healthy only if it has at least this many nodes that hold partitions
        #[arg(long, value_name = "N", default_value_t = 1)]
        nodes: usize,
    },
    /// Say whether a node can safely be stopped now. Exits 0 if it can, and 3 if not
    SafeToStop {
        /// The node's id
        node: u32,
        /// Wait up to this long until the node can safely be stopped
        #[arg(long, value_name = "SECONDS", num_args = 0..=1, require_equals = true, default_missing_value = DEFAULT_WAIT_SECONDS)]
        wait: Option<u32>,
    },
    /// Show the racks, shards, disk engines and versions of the nodes that hold partitions
    Describe,
    /// Raise the feature level, once every node runs the new binary. After that, no node can go back to an older binary
    Upgrade,
    /// Spread each topic's replicas and leaders evenly over the nodes
    Rebalance(MoveOptions),
    /// Move a partition to other nodes
    Move {
        /// The partition's topic
        #[arg(long, required_unless_present = "file", requires_all = ["partition", "to"])]
        topic: Option<String>,
        /// The partition's number
        #[arg(long)]
        partition: Option<u32>,
        /// All the nodes that should hold the partition, with the preferred leader first
        #[arg(long, value_name = "1,2,3", value_delimiter = ',')]
        to: Vec<u32>,
        /// Move the partitions in this file instead. It has the JSON format of kafka-reassign-partitions
        #[arg(long, conflicts_with_all = ["topic", "partition", "to"])]
        file: Option<PathBuf>,
        /// Allow a partition to end up with fewer replicas than it has
        #[arg(long)]
        allow_fewer: bool,
        #[command(flatten)]
        moving: MoveOptions,
    },
    /// Show, follow, throttle or cancel the moves that are under way
    Moves(Moves),
    /// Move every replica off a node, and assign no new replicas to it
    Drain {
        /// The node's id
        node: u32,
        /// Let the node take replicas again, and cancel the moves that take replicas off it
        #[arg(long, conflicts_with_all = ["throttle", "dry_run", "no_wait"])]
        cancel: bool,
        #[command(flatten)]
        moving: MoveOptions,
    },
    /// Drain a node, and then remove it from the cluster permanently. The node stops by itself
    #[command(mut_arg("no_wait", |arg| arg.hide(true)))]
    Remove {
        /// The node's id
        node: u32,
        #[command(flatten)]
        moving: MoveOptions,
    },
    /// Give one node's vote in the controller quorum to another
    ReplaceVoter {
        /// The id of the voter to replace. That node may be down
        old: u32,
        /// A running node with controller in its process.roles
        new: u32,
    },
    /// Make these 1, 3 or 5 nodes the controller voters
    SetVoters {
        /// The ids of the nodes
        #[arg(required = true, value_delimiter = ',')]
        nodes: Vec<u32>,
    },
    /// Write the topics, settings, users, ACLs, quotas and group offsets as JSON
    Export(Export),
    /// Add what an exported file has and the cluster lacks
    Import(Import),
    /// Found a new quorum from a surviving voter's metadata, after most voters are lost for good
    Recover(Recover),
    /// Give leadership back to each partition's preferred replica now
    Elect {
        /// Only in this topic
        #[arg(long)]
        topic: Option<String>,
        /// Only in this partition of the topic
        #[arg(long, requires = "topic")]
        partition: Option<u32>,
        /// Instead, make the best live replica the leader of each offline partition. Records that this replica lacks
        /// are lost
        #[arg(long, requires = "topic")]
        unclean: bool,
    },
}

impl Cluster {
    pub async fn run(self) -> anyhow::Result<()> {
        let Cluster { action, connection } = self;
        match action {
            Action::Status { wait, nodes } => status::status(&connection, wait, nodes).await,
            Action::SafeToStop { node, wait } => status::safe_to_stop(&connection, NodeId(node), wait).await,
            Action::Recover(recover) => recover.run(connection.json).await,
            action => {
                connection.with_client(async |client: &Client| action.run(&client.admin(), connection.json).await).await
            }
        }
    }
}

impl Action {
    async fn run(self, admin: &Admin, json: bool) -> anyhow::Result<()> {
        match self {
            Action::Status { .. } | Action::SafeToStop { .. } | Action::Recover(_) => {
                unreachable!("these make their own connections")
            }
            Action::Export(export) => export.run(admin).await,
            Action::Import(import) => import.run(admin, json).await,
            Action::Upgrade => upgrade(admin, json).await,
            Action::Describe => describe(admin, json).await,
            Action::Elect { topic, partition, unclean } => {
                let election = if unclean { Election::Unclean } else { Election::Preferred };
                admin.elect(election, topic.as_deref(), partition).await?;
                report_election(admin, election, topic, partition, json).await
            }
            Action::Rebalance(moving) => moving.run(admin, Reassignment::rebalance(), |_| true, json).await,
            Action::Move { topic, partition, to, file, allow_fewer, moving } => {
                let single =
                    topic.zip(partition).map(|(topic, index)| (topic, index, to.into_iter().map(NodeId).collect()));
                let targets = file.map_or(Ok(Vec::from_iter(single)), |file| moves::read_reassignment_file(&file))?;
                move_partitions(admin, targets, allow_fewer, moving, json).await
            }
            Action::Moves(moves) => moves.run(admin, json).await,
            Action::Drain { node, cancel: false, moving } => drain(admin, NodeId(node), &moving, json).await,
            Action::Drain { node, .. } => {
                let left = admin.undrain(NodeId(node)).await?.len();
                ensure!(
                    left == 0,
                    "node {node} takes replicas again, but {left} of the moves off it continue, {}",
                    moves::CANNOT_CANCEL
                );
                let text = format!("Node {node} takes replicas again.");
                Ok(json_or_line(json, json!({"node": node, "draining": false}), text)?)
            }
            Action::Remove { node, moving } => remove(admin, NodeId(node), moving, json).await,
            Action::ReplaceVoter { old, new } => replace_voter(admin, NodeId(old), NodeId(new), json).await,
            Action::SetVoters { nodes } => set_voters(admin, nodes.into_iter().map(NodeId).collect(), json).await,
        }
    }
}

async fn upgrade(admin: &Admin, json: bool) -> anyhow::Result<()> {
    let Upgrade { previous_feature_level: previous, feature_level: level, .. } = admin.upgrade().await?;
    let text = if previous == level {
        format!("The feature level is already {level}, which is the highest.")
    } else {
        format!("The feature level is now {level}. It was {previous}. No node can go back to an older binary.")
    };
    Ok(json_or_line(json, json!({"previous_feature_level": previous, "feature_level": level}), text)?)
}

async fn move_partitions(
    admin: &Admin,
    targets: Vec<(String, u32, Vec<NodeId>)>,
    allow_fewer: bool,
    moving: MoveOptions,
    json: bool,
) -> anyhow::Result<()> {
    let named: BTreeSet<_> = targets.iter().map(|(topic, index, _)| (topic.clone(), *index)).collect();
    let plan = Reassignment::partitions(targets);
    if !allow_fewer
        && let Some(movement) = admin
            .reassign(plan.clone().dry_run())
            .await?
            .iter()
            .find(|movement| movement.to.len() < movement.from.len())
    {
        anyhow::bail!(
            "{}-{} is on {}, and would be left on {} alone; name every node that is to hold it, or give --allow-fewer",
            movement.topic,
            movement.partition,
            comma_list(&movement.from),
            comma_list(&movement.to)
        );
    }
    moving.run(admin, plan, |movement| named.contains(&(movement.topic.clone(), movement.partition)), json).await
}

async fn drain(admin: &Admin, node: NodeId, moving: &MoveOptions, json: bool) -> anyhow::Result<()> {
    // Also wait for every partition that the node holds now. If an earlier move was adding a replica on this node, that
    // replica may stay until the partition's move has finished.
    let held = admin.describe_topics().await?.into_iter().flat_map(|topic| {
        let held = topic.partitions.into_iter().filter(|partition| partition.replicas.contains(&node));
        held.map(move |partition| (topic.name.clone(), partition.partition))
    });
    let held: BTreeSet<_> = held.collect();
    let is_relevant = |movement: &abreast_client::Move| {
        movement.from.contains(&node) || held.contains(&(movement.topic.clone(), movement.partition))
    };
    moving.run(admin, Reassignment::drain(node), is_relevant, json).await
}

async fn remove(admin: &Admin, id: NodeId, moving: MoveOptions, json: bool) -> anyhow::Result<()> {
    ensure!(
        !moving.no_wait,
        "a node is removed only once it is drained; `abreast cluster drain {id} --no-wait` starts the drain"
    );
    let node = admin.health().await?.nodes.into_iter().find(|node| node.id == id);
    ensure!(
        node.as_ref().is_none_or(|node| node.voter.is_none()),
        "node {id} is a controller voter; first give its vote to another node, with `abreast cluster replace-voter {id} NEW`"
    );
    if node.is_some() || moving.dry_run {
        drain(admin, id, &moving, json).await?;
    }
    if !moving.dry_run {
        admin.remove_node(id).await?;
        if !json {
            output::line(format_args!("Node {id} is removed, and stops if it was running."))?;
        } else if node.is_none() {
            output::line(json!({"moves": []}))?;
        }
    }
    Ok(())
}

async fn replace_voter(admin: &Admin, old: NodeId, new: NodeId, json: bool) -> anyhow::Result<()> {
    let health = admin.health().await?;
    health.controller.context("no controller is active; a majority of the voters must be running")?;
    let mut voters: Vec<_> = health.nodes.iter().filter(|node| node.voter.is_some()).map(|node| node.id).collect();
    ensure!(
        voters.contains(&old) && !voters.contains(&new),
        "the voters are {}; name one of them, and then a node that is not a voter",
        comma_list(&voters)
    );
    voters.iter_mut().filter(|voter| **voter == old).for_each(|voter| *voter = new);
    set_voters(admin, voters, json).await
}

async fn set_voters(admin: &Admin, mut voters: Vec<NodeId>, json: bool) -> anyhow::Result<()> {
    voters.sort();
    let spinner = indicatif::ProgressBar::new_spinner().with_message("waiting for the new voters to catch up");
    spinner.enable_steady_tick(std::time::Duration::from_millis(100));
    let outcome = admin.set_voters(voters.clone()).await;
    spinner.finish_and_clear();
    outcome?;
    Ok(json_or_line(json, json!({"voters": voters}), format_args!("The voters are {}.", comma_list(&voters)))?)
}

/// Prints the result of an election. Fails if a partition has no leader or, after a preferred election, has another
/// leader than its preferred replica.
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
    let mut led = 0u32;
    let mut not_led = Vec::new();
    for topic in &topics {
        for partition in
            topic.partitions.iter().filter(|partition| index.is_none_or(|index| index == partition.partition))
        {
            match partition.leader {
                Some(leader) if election == Election::Unclean || leader == partition.replicas[0] => led += 1,
                _ => not_led.push(format!("{}-{}", topic.name, partition.partition)),
            }
        }
    }
    let wanted = if election == Election::Unclean { "a leader" } else { "the preferred leader" };
    json_or_line(json, json!({"led": led, "not_led": not_led}), format_args!("Partitions with {wanted}: {led}"))?;
    let count = output::pluralize(not_led.len() as u64, "partition");
    let first = output::comma_list(not_led.iter().take(10));
    anyhow::ensure!(not_led.is_empty(), "{wanted} is down or out of sync in {count}: {first}");
    Ok(())
}

async fn describe(admin: &Admin, json: bool) -> anyhow::Result<()> {
    let cluster = admin.describe_cluster().await?;
    if cluster.controller.is_none() {
        output::warn_no_controller();
    }
    if json {
        let node_json = |node: &NodeDescription| {
            json!({
                "id": node.id, "address": node.address, "rack": node.rack, "shards": node.shards.len(),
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
        let elections = output::pluralize(cluster.possible_losses, "election");
        output::line(format_args!("{elections} may have lost committed records; `abreast events` says where"))?;
    }
    let rows = cluster.nodes.into_iter().map(|node| {
        let state = if node.active { "active" } else { "down" };
        let rack = node.rack.unwrap_or("-".into());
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
            node.shards.len().to_string(),
            or_unknown(node.disk_engine),
            or_unknown(node.version),
        ]
    });
    Ok(output::table(["Node", "Address", "State", "Voter", "Rack", "Shards", "Disk", "Version"], rows)?)
}
