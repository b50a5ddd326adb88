//! The image: all of the cluster's metadata at one version. An image is cheap to clone, and never changes once it is
//! shared.

use std::collections::BTreeMap;
use std::sync::Arc;

use abreast_config::{ClusterSettings, Overrides, TopicSettings};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{DirectoryId, NodeEpoch, NodeId, PartitionId, ProducerId, TopicId};
use imbl::{OrdMap, OrdSet, Vector};
use serde::{Deserialize, Serialize};

use super::{Acls, Event, EventKind, FeatureLevel, PartitionState, Reason, Users, quoted};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeStatus {
    /// Registered, and yet to show that it has read its own registration.
    Starting,
    Active,
    /// Silent for longer than the session timeout.
    Fenced,
    /// Stopping on request. It stays so until it registers again.
    Leaving,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInfo {
    pub id: NodeId,
    pub epoch: NodeEpoch,
    pub status: NodeStatus,
    pub directory: DirectoryId,
    /// How many times its data directory had been opened.
    #[serde(rename = "opening")]
    pub open_count: u64,
    /// Drawn at random by the process.
    pub incarnation: u64,
    /// Each registration gets its own block of producer ids, so a node needs no controller to give one out.
    pub producer_block: u64,
    pub rack: Option<String>,
    /// It has `authentication.enable`.
    #[serde(rename = "is_guarded")]
    pub requires_authentication: bool,
    /// `HOST:PORT` of each shard, and never none.
    pub shards: Vec<String>,
}

pub type Nodes = BTreeMap<NodeId, NodeInfo>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VoterInfo {
    /// `HOST:PORT` of its controller listener.
    pub address: String,
    /// The active controller hears it, under the identity that has the vote.
    pub is_live: bool,
}

pub type Voters = BTreeMap<NodeId, VoterInfo>;

impl NodeInfo {
    /// Only an active node is in an ISR, or leads.
    pub fn is_active(&self) -> bool {
        self.status == NodeStatus::Active
    }

    /// The producer id numbered `serial` by one shard, unless the shard has used up its share of the block.
    pub fn producer_id(&self, shard: u8, serial: u32) -> Option<ProducerId> {
        (serial < 1 << 28).then(|| ProducerId(self.producer_block << 36 | u64::from(shard) << 28 | u64::from(serial)))
    }

    /// Which of a node's `count` shards holds a partition. Nodes work this out for each other, so it never changes.
    pub fn shard_of(partition: PartitionId, count: usize) -> usize {
        // Scrambled, because placement also goes round by index, and would leave all of a node's leaders on one shard.
        let mixed = (partition.topic.0.wrapping_mul(7919))
            .wrapping_add(partition.index.into())
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((u128::from(mixed) * count as u128) >> 64) as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    pub overrides: Arc<Overrides>,
    pub partitions: Vector<Arc<PartitionState>>,
}

impl Topic {
    pub fn all_partitions(&self) -> impl Iterator<Item = (PartitionId, &Arc<PartitionState>)> {
        self.partitions.iter().zip(0..).map(|(state, index)| (PartitionId { topic: self.id, index }, state))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// How many change sets have been applied.
    pub version: u64,
    pub nodes: Arc<Nodes>,
    pub topics: OrdMap<TopicId, Topic>,
    pub(super) names: OrdMap<Arc<str>, TopicId>,
    /// Cluster settings from the active controller's file. `settings` overrides them.
    pub file_settings: Arc<Overrides>,
    pub settings: Arc<Overrides>,
    pub last_topic: TopicId,
    pub last_producer_block: u64,
    /// Of the latest administrative requests that succeeded.
    pub tokens: Vector<u64>,
    pub events: Vector<Arc<Event>>,
    /// How many events there have ever been.
    pub event_count: u64,
    /// The same, by kind and reason.
    #[serde(rename = "tallies")]
    pub events_by_kind: Arc<BTreeMap<EventKind, BTreeMap<Reason, u64>>>,
    /// A copy of the Raft membership, for all nodes to see.
    pub voters: Arc<Voters>,
    /// Every node that has been heard with the controller role, until it is removed.
    pub controllers: OrdSet<NodeId>,
    /// Nodes that take no new replicas.
    pub draining: OrdSet<NodeId>,
    /// Their ids are never used again, and their certificates give no rights.
    pub removed: OrdSet<NodeId>,
    /// What one node has in place of the cluster's settings.
    pub node_settings: OrdMap<NodeId, Overrides>,
    /// The partitions with a move under way.
    pub moving: OrdSet<PartitionId>,
    /// Bytes a second for those, in place of the cluster's rates.
    pub throttle: Option<u64>,
    pub acls: Acls,
    pub users: Users,
    /// The cluster's feature level. An image at level 1 has no such field in its JSON, as in the first release.
    #[serde(default, skip_serializing_if = "FeatureLevel::is_first")]
    pub level: FeatureLevel,
}

impl Image {
    pub fn topic_named(&self, name: &str) -> Option<&Topic> {
        self.topics.get(self.names.get(name)?)
    }

    pub fn find(&self, name: &str) -> Result<&Topic, Refusal> {
        let missing =
            || Refusal::new(ErrorCode::UnknownTopicOrPartition, format!("there is no topic {}", quoted(name)));
        self.topic_named(name).ok_or_else(missing)
    }

    pub fn find_node(&self, id: NodeId) -> Result<&NodeInfo, Refusal> {
        let missing =
            || format!("there is no node {id} that holds partitions; those that do are {:?}", self.nodes.keys());
        self.nodes.get(&id).ok_or_else(|| Refusal::new(ErrorCode::ResourceNotFound, missing()))
    }

    /// Whether a topic had this id and has been deleted. An id that has not been given out yet does not count.
    pub fn is_deleted(&self, topic: TopicId) -> bool {
        topic <= self.last_topic && !self.topics.contains_key(&topic)
    }

    /// The name of a partition's topic, for messages and logs. Empty if there is no such topic.
    pub fn topic_name(&self, id: PartitionId) -> &str {
        self.topics.get(&id.topic).map_or("", |topic| &topic.name)
    }

    pub fn topics_by_name(&self) -> impl Iterator<Item = &Topic> {
        self.names.values().filter_map(|id| self.topics.get(id))
    }

    pub fn partition(&self, id: PartitionId) -> Option<&Arc<PartitionState>> {
        self.topics.get(&id.topic)?.partitions.get(id.index as usize)
    }

    pub fn all_partitions(&self) -> impl Iterator<Item = (PartitionId, &Arc<PartitionState>)> {
        self.topics.values().flat_map(Topic::all_partitions)
    }

    pub fn is_active(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(NodeInfo::is_active)
    }

    /// The nodes that may be given new replicas.
    pub fn assignable_nodes(&self) -> impl Iterator<Item = &NodeInfo> + Clone {
        self.nodes.values().filter(|node| !self.draining.contains(&node.id))
    }

    /// Which of the node's shards holds the partition.
    pub fn shard_on(&self, node: NodeId, id: PartitionId) -> u16 {
        self.nodes.get(&node).map_or(0, |node| NodeInfo::shard_of(id, node.shards.len()) as u16)
    }

    /// How many elections may have lost committed records.
    pub fn possible_losses(&self) -> u64 {
        self.events_by_kind.get(&EventKind::PossibleLoss).map_or(0, |by_reason| by_reason.values().sum())
    }

    /// Bytes a second that a node may send for moves, and that it may take.
    pub fn move_rates(&self, node: Option<NodeId>) -> [u64; 2] {
        let asked =
            self.throttle.iter().flat_map(|rate| ClusterSettings::PER_NODE.map(|name| (name.into(), rate.to_string())));
        let (asked, none) = (asked.collect(), Overrides::new());
        let own = node.and_then(|node| self.node_settings.get(&node)).unwrap_or(&none);
        let settings = ClusterSettings::resolve(&[&asked, own, &self.settings, &self.file_settings]);
        [settings.move_send_rate, settings.move_receive_rate]
    }

    pub fn cluster_settings(&self) -> ClusterSettings {
        ClusterSettings::resolve(&[&self.settings, &self.file_settings])
    }

    pub fn topic_settings(&self, overrides: &Overrides) -> TopicSettings {
        TopicSettings::resolve(&[overrides, &self.settings, &self.file_settings])
    }
}

/// The refusal for any request from a node that has been removed.
pub fn node_removed(id: NodeId) -> Refusal {
    let message = format!("node {id} has been removed from the cluster, and its id is never used again");
    Refusal::new(ErrorCode::BrokerIdNotRegistered, message)
}
