//! The cluster's metadata, and the changes that the Raft log holds. An image is cheap to clone, and never changes
//! once shared.

use std::collections::BTreeMap;
use std::sync::Arc;

use abreast_config::{ClusterSettings, Overrides, TopicSettings};
use abreast_net::access::Acl;
use abreast_net::scram::{DecoySecret, Verifier};
use abreast_record::{DirectoryId, NodeEpoch, NodeId, PartitionId, ProducerId, TopicId};
use imbl::{OrdMap, OrdSet, Vector};
use serde::{Deserialize, Serialize};

use super::events::Kind;
use super::{Event, PartitionState, Reason};
use crate::access::{Acls, Users};

const KEPT_EVENTS: usize = 10_000;
const KEPT_TOKENS: usize = 1024;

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
    pub opening: u64,
    /// Drawn at random by the process.
    pub incarnation: u64,
    /// Each registration gets its own block of producer ids, so a node needs no controller to give one out.
    pub producer_block: u64,
    pub rack: Option<String>,
    /// It has `authentication.enable`.
    pub is_guarded: bool,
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
    pub fn each_partition(&self) -> impl Iterator<Item = (PartitionId, &Arc<PartitionState>)> {
        self.partitions.iter().zip(0..).map(|(state, index)| (PartitionId { topic: self.id, index }, state))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// How many change sets have been applied.
    pub version: u64,
    pub nodes: Arc<Nodes>,
    pub topics: OrdMap<TopicId, Topic>,
    names: OrdMap<Arc<str>, TopicId>,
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
    pub tallies: Arc<BTreeMap<Kind, BTreeMap<Reason, u64>>>,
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
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    FileSettings(Overrides),
    Settings(Overrides),
    Node(NodeInfo),
    /// Makes the topic, or replaces its settings.
    Topic {
        id: TopicId,
        name: Arc<str>,
        overrides: Overrides,
    },
    DeleteTopic(TopicId),
    /// Replaces a partition, or adds the topic's next one.
    Partition(PartitionId, Arc<PartitionState>),
    Token(u64),
    Event(Arc<Event>),
    Voters(Voters),
    Controller(NodeId),
    Draining(NodeId, bool),
    RemoveNode(NodeId),
    NodeSettings(NodeId, Overrides),
    Throttle(Option<u64>),
    AddAcl(Acl),
    RemoveAcl(Acl),
    /// With no password, the user is deleted.
    User(Arc<str>, Vec<Verifier>),
    DecoySecret(DecoySecret),
}

/// One entry of the Raft log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeSet {
    pub format: u32,
    /// The version that the changes were decided on. Applied to any other, they do nothing; so a deposed
    /// controller's decisions are harmless however late they land.
    pub based_on: u64,
    pub changes: Vec<Change>,
}

impl std::fmt::Display for ChangeSet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} changes to version {}", self.changes.len(), self.based_on)
    }
}

impl Image {
    /// Returns whether the changes took effect.
    pub fn apply(&mut self, set: &ChangeSet) -> bool {
        let current = set.based_on == self.version;
        if current {
            set.changes.iter().for_each(|change| self.change(change));
            self.version += 1;
        }
        current
    }

    pub(super) fn change(&mut self, change: &Change) {
        match change.clone() {
            Change::FileSettings(settings) => self.file_settings = Arc::new(settings),
            Change::Settings(settings) => self.settings = Arc::new(settings),
            Change::Node(node) => {
                self.last_producer_block = self.last_producer_block.max(node.producer_block);
                Arc::make_mut(&mut self.nodes).insert(node.id, node);
            }
            Change::Topic { id, name, overrides } => {
                let partitions = self.topics.get(&id).map(|topic| topic.partitions.clone()).unwrap_or_default();
                self.names.insert(name.clone(), id);
                self.topics.insert(id, Topic { id, name, overrides: Arc::new(overrides), partitions });
                self.last_topic = self.last_topic.max(id);
            }
            Change::DeleteTopic(id) => {
                if let Some(topic) = self.topics.remove(&id) {
                    self.names.remove(&topic.name);
                    topic.each_partition().for_each(|(id, _)| _ = self.moving.remove(&id));
                }
            }
            Change::Partition(id, state) => {
                let Some(topic) = self.topics.get_mut(&id.topic) else { return };
                if state.moving.is_some() {
                    self.moving.insert(id)
                } else {
                    self.moving.remove(&id)
                };
                match topic.partitions.get_mut(id.index as usize) {
                    Some(old) => *old = state,
                    None => topic.partitions.push_back(state),
                }
            }
            Change::Token(token) => push_bounded(&mut self.tokens, token, KEPT_TOKENS),
            Change::Event(event) => {
                *Arc::make_mut(&mut self.tallies).entry(event.kind).or_default().entry(event.reason).or_default() += 1;
                push_bounded(&mut self.events, event, KEPT_EVENTS);
                self.event_count += 1;
            }
            Change::Voters(voters) => {
                self.controllers.extend(voters.keys().copied());
                self.voters = Arc::new(voters);
            }
            Change::Controller(node) => _ = self.controllers.insert(node),
            Change::Draining(node, true) => _ = self.draining.insert(node),
            Change::Draining(node, false) => _ = self.draining.remove(&node),
            Change::RemoveNode(node) => {
                Arc::make_mut(&mut self.nodes).remove(&node);
                self.controllers.remove(&node);
                self.draining.remove(&node);
                self.node_settings.remove(&node);
                self.removed.insert(node);
            }
            Change::NodeSettings(node, settings) => drop(self.node_settings.insert(node, settings)),
            Change::Throttle(rate) => self.throttle = rate,
            Change::AddAcl(acl) => self.acls.insert(acl),
            Change::RemoveAcl(acl) => self.acls.remove(&acl),
            Change::User(name, verifiers) => self.users.set(name, verifiers),
            Change::DecoySecret(secret) => self.users.decoy_secret = Some(secret),
        }
    }

    pub fn topic_named(&self, name: &str) -> Option<&Topic> {
        self.topics.get(self.names.get(name)?)
    }

    pub fn topics_by_name(&self) -> impl Iterator<Item = &Topic> {
        self.names.values().filter_map(|id| self.topics.get(id))
    }

    pub fn partition(&self, id: PartitionId) -> Option<&Arc<PartitionState>> {
        self.topics.get(&id.topic)?.partitions.get(id.index as usize)
    }

    pub fn each_partition(&self) -> impl Iterator<Item = (PartitionId, &Arc<PartitionState>)> {
        self.topics.values().flat_map(Topic::each_partition)
    }

    pub fn is_active(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_some_and(NodeInfo::is_active)
    }

    /// The nodes that may be given new replicas.
    pub fn open_nodes(&self) -> impl Iterator<Item = &NodeInfo> + Clone {
        self.nodes.values().filter(|node| !self.draining.contains(&node.id))
    }

    /// Which of the node's shards holds the partition.
    pub fn shard_on(&self, node: NodeId, id: PartitionId) -> u16 {
        self.nodes.get(&node).map_or(0, |node| NodeInfo::shard_of(id, node.shards.len()) as u16)
    }

    /// How many elections may have lost committed records.
    pub fn possible_losses(&self) -> u64 {
        self.tallies.get(&Kind::PossibleLoss).map_or(0, |by_reason| by_reason.values().sum())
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

fn push_bounded<T: Clone>(items: &mut Vector<T>, item: T, most: usize) {
    items.push_back(item);
    if items.len() > most {
        items.pop_front();
    }
}
