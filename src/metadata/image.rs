//! The image: all of the cluster's metadata at one version. An image is cheap to clone, and never changes once it is
//! shared.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};

use abreast_config::{ClusterSettings, GroupSettings, Overrides, TopicSettings};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{ClusterId, Compression, DirectoryId, NodeEpoch, NodeId, PartitionId, ProducerId, TopicId};
use imbl::{OrdMap, OrdSet, Vector};
use serde::{Deserialize, Serialize};

use super::{
    Acls, Event, EventKind, FeatureLevel, Mirror, MirroredTopic, PartitionState, Quotas, Reason, Users, quoted,
};

/// Where a broker is in its life cycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeStatus {
    /// The node has registered, but its heartbeats do not yet show that it has read its own registration.
    Starting,
    Active,
    /// The node was silent for longer than the session timeout, or its port was found closed.
    Fenced,
    /// The node has asked to stop. It keeps this status until it registers again.
    Leaving,
}

/// A broker's latest registration, and its status.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInfo {
    pub id: NodeId,
    pub epoch: NodeEpoch,
    pub status: NodeStatus,
    pub directory: DirectoryId,
    /// How many times the node's data directory had been opened when the node registered.
    #[serde(rename = "opening")]
    pub open_count: u64,
    /// A random number that identifies the node's process.
    pub incarnation: u64,
    /// The number of the node's block of producer ids. Each registration gets a new block, so a node can give out
    /// producer ids without the controller.
    pub producer_block: u64,
    pub rack: Option<String>,
    /// Whether the node has `authentication.enable=true`.
    #[serde(rename = "is_guarded")]
    pub requires_authentication: bool,
    /// `HOST:PORT` of each shard. There is always at least one shard.
    pub shards: Vec<String>,
    /// The `HOST:PORT` of each listener besides the main one, by its name. Since level 2.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub listeners: BTreeMap<String, String>,
}

/// The brokers, by node id.
pub type Nodes = BTreeMap<NodeId, NodeInfo>;

/// One voter of the controller quorum.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VoterInfo {
    /// `HOST:PORT` of the voter's controller listener.
    pub address: String,
    /// Whether the active controller receives heartbeats from the node, under the identity that is the Raft voter.
    pub is_live: bool,
}

/// The voters, by node id.
pub type Voters = BTreeMap<NodeId, VoterInfo>;

impl NodeInfo {
    /// Only an active node can be in an ISR or lead a partition.
    pub fn is_active(&self) -> bool {
        self.status == NodeStatus::Active
    }

    /// The `HOST:PORT` of the listener with this name, or with `None`, of the main listener.
    pub fn address_of(&self, listener: Option<&str>) -> Option<&str> {
        listener.map_or(self.shards.first(), |name| self.listeners.get(name)).map(String::as_str)
    }

    /// The producer id with the number `serial` in one shard's part of the block. `None` if the shard has used up its
    /// part.
    pub fn producer_id(&self, shard: u8, serial: u32) -> Option<ProducerId> {
        (serial < 1 << 28).then(|| ProducerId(self.producer_block << 36 | u64::from(shard) << 28 | u64::from(serial)))
    }

    /// Which of a node's `count` shards holds a partition. Nodes compute this for each other, so the formula must never
    /// change.
    pub fn shard_of(partition: PartitionId, count: usize) -> usize {
        // The index is hashed because replica placement is round-robin by index too. A plain remainder could put all of
        // a node's leaders on one shard.
        let hash = (partition.topic.0.wrapping_mul(7919))
            .wrapping_add(partition.index.into())
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((u128::from(hash) * count as u128) >> 64) as usize
    }
}

/// A topic, with its own settings and its partitions in order of index.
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

/// One founding of a new quorum from a survivor's metadata, which may have lacked the latest changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    /// The id that the cluster had before.
    pub former_cluster: ClusterId,
    /// The ids that the lost changes may have given to topics. They are never given out again, and their logs are kept.
    pub unknown_topics: RangeInclusive<TopicId>,
}

/// All of the cluster's metadata at one version: brokers, topics, settings, users, ACLs and recent events.
///
/// Every node has a copy, and gets the next version by giving each committed change set to [`apply`](Self::apply), in
/// order. Clones share their contents, so cloning is cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// How many change sets have been applied.
    pub version: u64,
    pub nodes: Arc<Nodes>,
    pub topics: OrdMap<TopicId, Topic>,
    pub(super) names: OrdMap<Arc<str>, TopicId>,
    /// Cluster settings from the active controller's file. `settings` overrides them.
    pub file_settings: Arc<Overrides>,
    /// Cluster settings that operators have set.
    pub settings: Arc<Overrides>,
    /// The highest topic id that has been given out. An id is never used again.
    pub last_topic: TopicId,
    pub last_producer_block: u64,
    /// The tokens of the latest admin requests that succeeded. They let the controller recognize a retry.
    pub tokens: Vector<u64>,
    /// The latest events, the oldest first.
    pub events: Vector<Arc<Event>>,
    /// How many events there have ever been.
    pub event_count: u64,
    /// How many events there have ever been, by kind and reason.
    #[serde(rename = "tallies")]
    pub events_by_kind: Arc<BTreeMap<EventKind, BTreeMap<Reason, u64>>>,
    /// A copy of the Raft membership, for all nodes to see.
    pub voters: Arc<Voters>,
    /// Every node that is known to have the controller role, and has not been removed.
    pub controllers: OrdSet<NodeId>,
    /// Nodes that take no new replicas.
    pub draining: OrdSet<NodeId>,
    /// Nodes that have been removed. Their ids are never used again, and their certificates give no rights.
    pub removed: OrdSet<NodeId>,
    /// Each node's own values, which override the cluster settings.
    pub node_settings: OrdMap<NodeId, Overrides>,
    /// The partitions with a move under way.
    pub moving: OrdSet<PartitionId>,
    /// The rate of the current moves, in bytes a second. It overrides the rates in the settings.
    pub throttle: Option<u64>,
    pub acls: Acls,
    pub users: Users,
    /// The cluster's feature level. An image at level 1 has no such field in its JSON, as in the first release.
    #[serde(default, skip_serializing_if = "FeatureLevel::is_first")]
    pub level: FeatureLevel,
    /// The nodes that refuse writes because their disks are full. Since level 2.
    #[serde(default, skip_serializing_if = "OrdSet::is_empty")]
    pub full_disks: OrdSet<NodeId>,
    /// Events from before `events` that are about no single partition, each with its number. Since level 2.
    #[serde(default, skip_serializing_if = "Vector::is_empty")]
    pub(super) older_cluster_events: Vector<(u64, Arc<Event>)>,
    /// Alarming events of partitions from before `events`, each with its number. Since level 2.
    #[serde(default, skip_serializing_if = "Vector::is_empty")]
    pub(super) older_alarms: Vector<(u64, Arc<Event>)>,
    /// The groups that have settings of their own. The settings outlast the group, as in Kafka. Since level 2.
    #[serde(default, skip_serializing_if = "OrdMap::is_empty")]
    pub group_overrides: OrdMap<Arc<str>, Overrides>,
    /// Since level 2.
    #[serde(default, skip_serializing_if = "Quotas::is_empty")]
    pub quotas: Quotas,
    /// Each time that the quorum was lost and recovered. Since level 2.
    #[serde(default, skip_serializing_if = "Vector::is_empty")]
    pub recoveries: Vector<Recovery>,
    /// Since level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mirror: Option<Arc<Mirror>>,
    /// The topics that a mirror has created. They outlast the mirror. Since level 2.
    #[serde(default, skip_serializing_if = "OrdMap::is_empty")]
    pub mirrored: OrdMap<TopicId, Arc<MirroredTopic>>,
    /// The ACLs that a mirror has added, and so may remove again. A promotion empties this. Since level 2.
    #[serde(default, skip_serializing_if = "OrdSet::is_empty")]
    pub mirrored_acls: OrdSet<abreast_net::access::Acl>,
    #[serde(skip)]
    pub(super) resolved_settings: ResolvedSettings,
}

/// The cluster settings of an image, parsed when they are first needed. Whatever changes the settings must reset this.
#[derive(Clone, Debug, Default)]
pub(super) struct ResolvedSettings(Arc<OnceLock<ClusterSettings>>);

/// It follows from the image's other fields, so it takes no part in comparing images.
impl PartialEq for ResolvedSettings {
    fn eq(&self, _: &ResolvedSettings) -> bool {
        true
    }
}

impl Eq for ResolvedSettings {}

impl Image {
    /// The kept events whose number is at least `from`, the oldest first. The numbers of the older events have gaps.
    pub fn numbered_events(&self, from: u64) -> impl Iterator<Item = (u64, &Event)> {
        let older = self.older_cluster_events.iter().chain(&self.older_alarms);
        let mut older: Vec<_> = older.map(|(number, event)| (*number, event)).collect();
        older.sort_by_key(|&(number, _)| number);
        let latest = (self.event_count - self.events.len() as u64..).zip(&self.events);
        older.into_iter().chain(latest).filter(move |&(number, _)| number >= from).map(|(number, it)| (number, &**it))
    }

    pub fn topic_named(&self, name: &str) -> Option<&Topic> {
        self.topics.get(self.names.get(name)?)
    }

    /// Like [`topic_named`](Self::topic_named), but an unknown name gives the refusal to send to the client.
    pub fn find_topic(&self, name: &str) -> Result<&Topic, Refusal> {
        let missing =
            || Refusal::new(ErrorCode::UnknownTopicOrPartition, format!("there is no topic {}", quoted(name)));
        self.topic_named(name).ok_or_else(missing)
    }

    pub fn find_node(&self, id: NodeId) -> Result<&NodeInfo, Refusal> {
        let missing =
            || format!("there is no node {id} that holds partitions; the brokers are {:?}", self.nodes.keys());
        self.nodes.get(&id).ok_or_else(|| Refusal::new(ErrorCode::ResourceNotFound, missing()))
    }

    /// Whether a topic had this id and has been deleted. An id that has not been given out yet does not count.
    pub fn is_deleted(&self, topic: TopicId) -> bool {
        let is_unknown = || self.recoveries.iter().any(|recovery| recovery.unknown_topics.contains(&topic));
        topic <= self.last_topic && !self.topics.contains_key(&topic) && !is_unknown()
    }

    /// Whether a recovery may have lost changes to this topic, such as a move of its replicas.
    pub fn may_lack_changes_to(&self, topic: TopicId) -> bool {
        self.recoveries.last().is_some_and(|recovery| topic < *recovery.unknown_topics.start())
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

    /// How many times committed records may have been lost.
    pub fn possible_losses(&self) -> u64 {
        self.events_by_kind.get(&EventKind::PossibleLoss).map_or(0, |by_reason| by_reason.values().sum())
    }

    /// The rates at which a node may send and receive records for moves, in that order, in bytes a second.
    pub fn move_send_and_receive_rates(&self, node: Option<NodeId>) -> [u64; 2] {
        let throttled =
            self.throttle.iter().flat_map(|rate| ClusterSettings::PER_NODE.map(|name| (name.into(), rate.to_string())));
        let throttled = throttled.collect();
        let no_overrides = Overrides::new();
        let own = node.and_then(|node| self.node_settings.get(&node)).unwrap_or(&no_overrides);
        let settings = ClusterSettings::resolve(&[&throttled, own, &self.settings, &self.file_settings]);
        [settings.move_send_rate, settings.move_receive_rate]
    }

    pub fn cluster_settings(&self) -> ClusterSettings {
        self.resolved_settings
            .0
            .get_or_init(|| ClusterSettings::resolve(&[&self.settings, &self.file_settings]))
            .clone()
    }

    pub fn group_settings(&self, group: &str) -> GroupSettings {
        let own = self.group_overrides.get(group);
        GroupSettings::resolve(&[own.unwrap_or(&Overrides::new()), &self.settings, &self.file_settings])
    }

    /// See [`TopicSettings::forced_codec`].
    pub fn forced_codec(&self, topic: &Topic) -> Option<Compression> {
        TopicSettings::forced_codec(&[&topic.overrides, &self.settings, &self.file_settings])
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
