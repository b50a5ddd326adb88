//! The changes that the Raft log holds, and how each is applied to an image.

use std::sync::Arc;

use abreast_config::Overrides;
use abreast_net::access::Acl;
use abreast_net::scram::{DecoySecret, Verifier};
use abreast_record::{NodeId, PartitionId, TopicId};
use imbl::Vector;
use serde::{Deserialize, Serialize};

use super::{Event, FeatureLevel, Image, NodeInfo, PartitionState, Topic, Voters};

/// An image keeps this many of the latest events.
const MAX_EVENTS: usize = 10_000;
/// An image keeps the tokens of this many of the latest admin requests.
const MAX_TOKENS: usize = 1024;

/// One edit of the metadata. A new variant must be given its feature level in [`Change::level`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// Replaces the cluster settings that come from the active controller's file.
    FileSettings(Overrides),
    /// Replaces the cluster settings that operators have set.
    Settings(Overrides),
    /// Adds a broker, or replaces its entry.
    Node(NodeInfo),
    /// Creates the topic, or replaces its settings.
    Topic {
        id: TopicId,
        name: Arc<str>,
        overrides: Overrides,
    },
    DeleteTopic(TopicId),
    /// Replaces a partition's state, or adds the next partition of the topic.
    Partition(PartitionId, Arc<PartitionState>),
    /// Records that the admin request with this token has succeeded.
    Token(u64),
    Event(Arc<Event>),
    Voters(Voters),
    /// Records that a node has the controller role.
    Controller(NodeId),
    /// Starts (`true`) or stops (`false`) draining a node.
    Draining(NodeId, bool),
    RemoveNode(NodeId),
    NodeSettings(NodeId, Overrides),
    /// Sets or removes the rate of replica moves, in bytes a second.
    Throttle(Option<u64>),
    AddAcl(Acl),
    RemoveAcl(Acl),
    /// Replaces a user's passwords. An empty list deletes the user.
    User(Arc<str>, Vec<Verifier>),
    DecoySecret(DecoySecret),
    /// Raises the feature level. The level never goes down.
    Level(FeatureLevel),
}

/// One entry of the Raft log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeSet {
    /// The data format of the feature level that the changes were decided at.
    pub format: u32,
    /// The version of the image that the changes were decided on. On an image of any other version they have no effect.
    /// So the decisions of a deposed controller do no harm, however late they reach the Raft log.
    pub based_on: u64,
    pub changes: Vec<Change>,
}

impl std::fmt::Display for ChangeSet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} changes to version {}", self.changes.len(), self.based_on)
    }
}

impl Image {
    /// Applies the change set if it is based on this image's version. Returns whether the changes took effect.
    pub fn apply(&mut self, set: &ChangeSet) -> bool {
        let is_current = set.based_on == self.version;
        if is_current {
            set.changes.iter().for_each(|change| self.apply_change(change));
            self.version += 1;
        }
        is_current
    }

    /// Applies one change, and leaves the version as it is.
    pub(crate) fn apply_change(&mut self, change: &Change) {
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
                    topic.all_partitions().for_each(|(id, _)| _ = self.moving.remove(&id));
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
            Change::Token(token) => push_bounded(&mut self.tokens, token, MAX_TOKENS),
            Change::Event(event) => {
                *Arc::make_mut(&mut self.events_by_kind)
                    .entry(event.kind)
                    .or_default()
                    .entry(event.reason)
                    .or_default() += 1;
                push_bounded(&mut self.events, event, MAX_EVENTS);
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
            Change::Level(level) => self.level = self.level.max(level),
        }
    }
}

fn push_bounded<T: Clone>(items: &mut Vector<T>, item: T, max_len: usize) {
    items.push_back(item);
    if items.len() > max_len {
        items.pop_front();
    }
}
