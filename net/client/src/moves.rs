//! Moving replicas, and changing which nodes make up the cluster.

use abreast_net::admin::{self, AdminChange, GetMoves, Plan};
use abreast_record::NodeId;

use crate::{Admin, Error};

/// Which replicas to move. The controller works out the rest.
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

    /// Each with its topic, its number, and the nodes that are to hold it, the preferred leader first.
    pub fn partitions(targets: impl IntoIterator<Item = (String, u32, Vec<NodeId>)>) -> Reassignment {
        Reassignment::of(Plan::Partitions(targets.into_iter().collect()))
    }

    /// Adds or drops replicas, until each partition of the topic has this many.
    pub fn replication_factor(topic: impl Into<String>, factor: u32) -> Reassignment {
        Reassignment::of(Plan::Factor { topic: topic.into(), factor })
    }

    /// Spreads each topic's replicas and leaders evenly over the active nodes, and across racks.
    pub fn rebalance() -> Reassignment {
        Reassignment::of(Plan::Rebalance)
    }

    /// Moves every replica off a node, which takes no new ones until [`Admin::undrain`].
    pub fn drain(node: NodeId) -> Reassignment {
        Reassignment::of(Plan::Drain(node))
    }

    /// What each node may send, and take, for all moves together until none is left.
    pub fn throttle(self, bytes_per_second: u64) -> Self {
        Reassignment { throttle: Some(bytes_per_second), ..self }
    }

    /// Only finds out what would move.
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
    /// The nodes that held it before.
    pub from: Vec<NodeId>,
    /// Those that will hold it after.
    pub to: Vec<NodeId>,
    /// The size of the leader's copy, for each new replica. `None` if there is no leader, or it did not tell in time.
    pub total_bytes: Option<u64>,
    /// How much of that the new replicas have said that they hold.
    pub copied_bytes: u64,
}

impl Admin {
    /// Begins moving replicas, and returns the moves that it began. They go on without this client, and each ends once
    /// its new replicas are in sync. A partition that is already being moved takes the new target instead.
    pub async fn reassign(&self, Reassignment { plan, throttle, dry_run }: Reassignment) -> Result<Vec<Move>, Error> {
        self.measure(self.administer(AdminChange::Reassign { plan, throttle }, dry_run).await?.moves).await
    }

    /// The moves that are under way.
    pub async fn moves(&self) -> Result<Vec<Move>, Error> {
        self.measure(self.cluster.ask_current(&GetMoves, |reply| reply.version).await?.moves).await
    }

    /// Changes the throttle of the moves that are under way.
    pub async fn throttle_moves(&self, bytes_per_second: u64) -> Result<(), Error> {
        self.change(AdminChange::Reassign { plan: Plan::Partitions(Vec::new()), throttle: Some(bytes_per_second) })
            .await
    }

    /// Takes every partition that is being moved back to its old replicas. One that could lose committed records by
    /// that goes on moving, and is returned.
    pub async fn cancel_moves(&self) -> Result<Vec<Move>, Error> {
        self.change(AdminChange::Reassign { plan: Plan::Cancel(None), throttle: None }).await?;
        self.moves().await
    }

    /// Lets a node take replicas again, and cancels the moves that are taking them off it. Returns those that go on, as
    /// [`cancel_moves`](Self::cancel_moves) does.
    pub async fn undrain(&self, node: NodeId) -> Result<Vec<Move>, Error> {
        self.change(AdminChange::Reassign { plan: Plan::Undrain(node), throttle: None }).await?;
        Ok(self.moves().await?.into_iter().filter(|it| it.from.contains(&node) && !it.to.contains(&node)).collect())
    }

    /// Takes a node that holds no replicas and does not vote out of the cluster, for good. If it is running, it stops.
    pub async fn remove_node(&self, node: NodeId) -> Result<(), Error> {
        self.change(AdminChange::RemoveNode { node }).await
    }

    /// Makes these 1, 3 or 5 nodes the controller voters. A new one must be running, with the controller role.
    pub async fn set_voters(&self, voters: impl IntoIterator<Item = NodeId>) -> Result<(), Error> {
        self.change(AdminChange::SetVoters { voters: voters.into_iter().collect() }).await
    }

    async fn measure(&self, moves: Vec<admin::Move>) -> Result<Vec<Move>, Error> {
        let nodes = self.cluster.metadata(Some(Vec::new())).await?.nodes;
        let mut replicas = Vec::new();
        for it in &moves {
            let matters = |(node, _): &&(NodeId, u16)| it.leader == Some(*node) || !it.from.contains(node);
            replicas.extend(it.shards.iter().filter(matters).map(|&shard| (shard, it.partition)));
        }
        let logs = self.log_states(&nodes, replicas).await;
        let measured = moves.into_iter().map(|admin::Move { topic, partition, from, to, leader, .. }| {
            let size_on = |node| logs.get(&(node, partition)).map(|log| log.size_bytes);
            let (whole, new) = (leader.and_then(size_on), to.iter().filter(|node| !from.contains(node)));
            let copied_bytes = new.clone().map(|&node| size_on(node).min(whole).unwrap_or(0)).sum();
            let total_bytes = whole.map(|size| size * new.count() as u64);
            Move { topic, partition: partition.index, from, to, total_bytes, copied_bytes }
        });
        Ok(measured.collect())
    }
}
