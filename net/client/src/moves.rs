//! The [`Admin`] calls that move replicas, and that change which nodes are in the cluster.

use abreast_net::admin::{self, AdminChange, GetMoves, Plan};
use abreast_record::NodeId;

use crate::{Admin, Error};

/// Describes which replicas to move. The controller plans the individual moves.
#[derive(Clone, Debug)]
#[must_use]
pub struct Reassignment {
    plan: Plan,
    throttle: Option<u64>,
    dry_run: bool,
}

impl Reassignment {
    fn of(plan: Plan) -> Reassignment {
        Reassignment { plan, throttle: None, dry_run: false }
    }

    /// Moves specific partitions. Each entry is a topic, a partition number, and the nodes that should hold the
    /// partition, with the preferred leader first.
    pub fn partitions(targets: impl IntoIterator<Item = (String, u32, Vec<NodeId>)>) -> Reassignment {
        Reassignment::of(Plan::Partitions(targets.into_iter().collect()))
    }

    /// Adds or removes replicas, until each partition of the topic has `factor` replicas.
    pub fn replication_factor(topic: impl Into<String>, factor: u32) -> Reassignment {
        Reassignment::of(Plan::Factor { topic: topic.into(), factor })
    }

    /// Spreads each topic's replicas and leaders evenly over the active nodes, and across racks.
    pub fn rebalance() -> Reassignment {
        Reassignment::of(Plan::Rebalance)
    }

    /// Moves every replica off a node. The node gets no new replicas until [`Admin::undrain`] is called.
    pub fn drain(node: NodeId) -> Reassignment {
        Reassignment::of(Plan::Drain(node))
    }

    /// Limits how fast each node sends and receives data for all moves together. The limit ends with the last move.
    pub fn throttle(self, bytes_per_second: u64) -> Self {
        Reassignment { throttle: Some(bytes_per_second), ..self }
    }

    /// Returns the moves without starting them.
    pub fn dry_run(self) -> Self {
        Reassignment { dry_run: true, ..self }
    }
}

/// One partition's change of replicas.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Move {
    /// The topic's name.
    pub topic: String,
    /// The partition's number.
    pub partition: u32,
    /// The nodes that held the partition before the move.
    pub from: Vec<NodeId>,
    /// The nodes that will hold the partition after the move.
    pub to: Vec<NodeId>,
    /// The bytes to copy: the size of the leader's log, times the number of new replicas. `None` if there is no leader,
    /// or if the leader did not answer in time.
    pub total_bytes: Option<u64>,
    /// How many of `total_bytes` the new replicas report that they hold.
    pub copied_bytes: u64,
}

impl Admin {
    /// Starts moving replicas, and returns the moves that it started. The moves continue without this client, and each
    /// ends once its new replicas are in sync. A partition that is already being moved gets the new target instead.
    pub async fn reassign(&self, Reassignment { plan, throttle, dry_run }: Reassignment) -> Result<Vec<Move>, Error> {
        self.with_progress(self.administer(AdminChange::Reassign { plan, throttle }, dry_run).await?.moves).await
    }

    /// The moves that are under way.
    pub async fn moves(&self) -> Result<Vec<Move>, Error> {
        self.with_progress(self.cluster.call_fresh(&GetMoves, |reply| reply.version).await?.moves).await
    }

    /// Changes the throttle of the moves that are under way.
    pub async fn throttle_moves(&self, bytes_per_second: u64) -> Result<(), Error> {
        self.change(AdminChange::Reassign { plan: Plan::Partitions(Vec::new()), throttle: Some(bytes_per_second) })
            .await
    }

    /// Cancels every move, so that each partition returns to its old replicas. A move continues if cancelling it could
    /// lose committed records. Returns the moves that continue.
    pub async fn cancel_moves(&self) -> Result<Vec<Move>, Error> {
        self.change(AdminChange::Reassign { plan: Plan::Cancel(None), throttle: None }).await?;
        self.moves().await
    }

    /// Lets a node get replicas again, and cancels the moves that are removing replicas from it. Returns the moves off
    /// the node that continue, as [`cancel_moves`](Self::cancel_moves) does.
    pub async fn undrain(&self, node: NodeId) -> Result<Vec<Move>, Error> {
        self.change(AdminChange::Reassign { plan: Plan::Undrain(node), throttle: None }).await?;
        let leaves_node = |Move { from, to, .. }: &Move| from.contains(&node) && !to.contains(&node);
        Ok(self.moves().await?.into_iter().filter(leaves_node).collect())
    }

    /// Permanently removes a node from the cluster. The node must hold no replicas and must not be a voter. If it is
    /// running, it stops.
    pub async fn remove_node(&self, node: NodeId) -> Result<(), Error> {
        self.change(AdminChange::RemoveNode { node }).await
    }

    /// Makes these 1, 3 or 5 nodes the controller voters. A new voter must be running, with the controller role.
    pub async fn set_voters(&self, voters: impl IntoIterator<Item = NodeId>) -> Result<(), Error> {
        self.change(AdminChange::SetVoters { voters: voters.into_iter().collect() }).await
    }

    /// Adds the progress of each move, from the log sizes of its leader and its new replicas.
    async fn with_progress(&self, moves: Vec<admin::Move>) -> Result<Vec<Move>, Error> {
        let nodes = self.cluster.metadata(Some(Vec::new())).await?.nodes;
        let mut replicas = Vec::new();
        for partition_move in &moves {
            let is_leader_or_new = |(node, _): &&(NodeId, u16)| {
                partition_move.leader == Some(*node) || !partition_move.from.contains(node)
            };
            replicas.extend(
                partition_move.shards.iter().filter(is_leader_or_new).map(|&shard| (shard, partition_move.partition)),
            );
        }
        let logs = self.log_states(&nodes, replicas).await;
        let moves = moves.into_iter().map(|admin::Move { topic, partition, from, to, leader, .. }| {
            let size_on = |node| logs.get(&(node, partition)).map(|log| log.size_bytes);
            let leader_size = leader.and_then(size_on);
            let new = to.iter().filter(|node| !from.contains(node));
            let copied_bytes = new.clone().map(|&node| size_on(node).min(leader_size).unwrap_or(0)).sum();
            let total_bytes = leader_size.map(|size| size * new.count() as u64);
            Move { topic, partition: partition.index, from, to, total_bytes, copied_bytes }
        });
        Ok(moves.collect())
    }
}
