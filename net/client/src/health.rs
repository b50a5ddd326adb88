//! The [`Admin`] calls that report the cluster's health.

use abreast_net::admin::{self, GetHealth, NodeState};
use abreast_record::NodeId;

use crate::cluster::Fanout;
use crate::{Admin, Error};

/// A summary of the cluster's health.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// What is wrong, in sentences, the worst first. Empty if all is well.
    pub problems: Vec<String>,
    /// The active controller. If this is `None`, the other fields may be out of date.
    pub controller: Option<NodeId>,
    /// The brokers and the controller voters, in order of id.
    pub nodes: Vec<NodeHealth>,
    /// The number of partitions.
    pub partitions: u32,
    /// The number of partitions with no leader.
    pub offline: u32,
    /// The number of partitions with fewer in-sync replicas than `min.insync.replicas`. They refuse `acks=all`.
    pub under_minimum: u32,
    /// The number of partitions with a replica out of sync. Replicas that a move is adding are not counted.
    pub under_replicated: u32,
    /// The number of partitions that are being moved.
    pub moving: u32,
    /// The bytes a second that a node may send or receive for moves. If no throttle is set, a node's own settings may
    /// give it other rates.
    pub throttle: u64,
    /// The number of elections that may have lost committed records.
    pub possible_losses: u64,
}

/// One node's roles, state and replica counts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeHealth {
    /// The node's `node.id`.
    pub id: NodeId,
    /// The address for clients. For a node that only votes, this is the address for other nodes.
    pub address: String,
    /// Whether the node serves requests.
    pub state: NodeState,
    /// Whether the node has the broker role, and so can hold partitions.
    pub broker: bool,
    /// The address of the node's controller listener, if the node is a voter.
    pub voter: Option<String>,
    /// Whether the node is being drained, and so gets no new replicas.
    pub draining: bool,
    /// The number of replicas on the node.
    pub replicas: u32,
    /// The number of partitions that the node leads.
    pub leaders: u32,
    /// The number of the node's replicas that should be in sync but are not.
    pub out_of_sync: u32,
}

impl Admin {
    /// The cluster's health as the active controller sees it. If there is no active controller, the first node that
    /// answers reports it.
    pub async fn health(&self) -> Result<Health, Error> {
        let health = self.cluster.call(&GetHealth { stopping: None }, Fanout::FORWARDED, |_| Ok(())).await?;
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

    /// The reasons why a node should not be stopped now. If the list is empty, then without the node every partition
    /// still has `min.insync.replicas` in sync, and the controller still has a majority.
    pub async fn reasons_not_to_stop(&self, node: NodeId) -> Result<Vec<String>, Error> {
        Ok(self
            .cluster
            .call(&GetHealth { stopping: Some(node) }, Fanout::FORWARDED, |_| Ok(()))
            .await?
            .reasons_not_to_stop)
    }
}
