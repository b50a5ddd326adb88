//! How well the cluster is.

use abreast_net::admin::{self, GetHealth, NodeState};
use abreast_record::NodeId;

use crate::cluster::Fanout;
use crate::{Admin, Error};

/// The cluster at a glance.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// What is wrong, in sentences, the worst first. Empty if all is well.
    pub problems: Vec<String>,
    /// The active controller. With `None`, the rest may be out of date.
    pub controller: Option<NodeId>,
    /// Those that hold partitions or vote, in order of id.
    pub nodes: Vec<NodeHealth>,
    /// How many partitions there are.
    pub partitions: u32,
    /// Those with no leader.
    pub offline: u32,
    /// Those with fewer in sync than `min.insync.replicas`, which refuse `acks=all`.
    pub under_minimum: u32,
    /// Those with a replica out of sync, leaving aside any that a move is adding.
    pub under_replicated: u32,
    /// Those that are being moved.
    pub moving: u32,
    /// Bytes a second that a node may send or take for moves. Without a throttle, a node may have rates of its own.
    pub throttle: u64,
    /// How many elections there have been that may have lost committed records.
    pub possible_losses: u64,
}

/// One node's part in the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeHealth {
    /// Its `node.id`.
    pub id: NodeId,
    /// Where clients reach it, or for a node that only votes, where other nodes do.
    pub address: String,
    /// Whether it serves.
    pub state: NodeState,
    /// It can hold partitions.
    pub broker: bool,
    /// If it is a controller voter, where other nodes reach it as that.
    pub voter: Option<String>,
    /// It takes no new replicas.
    pub draining: bool,
    /// How many replicas it holds.
    pub replicas: u32,
    /// How many of those lead.
    pub leaders: u32,
    /// How many should be in sync and are not.
    pub out_of_sync: u32,
}

impl Admin {
    /// As the active controller sees it, or without one, the first node that answers.
    pub async fn health(&self) -> Result<Health, Error> {
        let health = self.cluster.ask(&GetHealth { stopping: None }, Fanout::PATIENT, |_| Ok(())).await?;
        let node =
            |admin::NodeHealth { id, address, state, broker, voter, draining, replicas, leaders, out_of_sync }| {
                NodeHealth { id, address, state, broker, voter, draining, replicas, leaders, out_of_sync }
            };
        Ok(Health {
            problems: health.problems,
            controller: health.controller,
            nodes: health.nodes.into_iter().map(node).collect(),
            partitions: health.partitions.total,
            offline: health.partitions.offline,
            under_minimum: health.partitions.under_minimum,
            under_replicated: health.partitions.under_replicated,
            moving: health.partitions.moving,
            throttle: health.throttle,
            possible_losses: health.possible_losses,
        })
    }

    /// Why a node should not be stopped now. With no reason, every partition keeps `min.insync.replicas` in sync
    /// without it, and the controller a majority.
    pub async fn reasons_not_to_stop(&self, node: NodeId) -> Result<Vec<String>, Error> {
        Ok(self.cluster.ask(&GetHealth { stopping: Some(node) }, Fanout::PATIENT, |_| Ok(())).await?.objections)
    }
}
