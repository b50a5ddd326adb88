//! The changes that the Raft log holds, and how each is applied to an image.

use std::sync::Arc;

use abreast_config::Overrides;
use abreast_net::access::Acl;
use abreast_net::quotas::QuotaEntity;
use abreast_net::scram::{DecoySecret, Verifier};
use abreast_record::{NodeId, PartitionId, TopicId};
use imbl::Vector;
use serde::{Deserialize, Serialize};

use super::{Event, FeatureLevel, Image, Mirror, MirroredTopic, NodeInfo, PartitionState, Topic, Voters};

/// An image keeps this many of the latest events.
const MAX_EVENTS: usize = 10_000;
/// An image keeps this many of the events before those, for each of the two classes in [`Image::keep_older_event`].
const MAX_OLDER_EVENTS: usize = 1000;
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
    /// A node's disk has become full (`true`), or has free space again (`false`).
    DiskFull(NodeId, bool),
    /// Replaces a group's own settings.
    GroupSettings(Arc<str>, Overrides),
    /// Replaces an entity's quotas.
    Quotas(QuotaEntity, Overrides),
    /// Starts, changes or ends the mirror.
    Mirror(Option<Arc<Mirror>>),
    MirroredTopic(TopicId, Arc<MirroredTopic>),
    /// Marks an ACL as a copy of one at the mirror's source.
    MirroredAcl(Acl),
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
            Change::FileSettings(settings) => {
                self.file_settings = Arc::new(settings);
                self.resolved_settings = Default::default();
            }
            Change::Settings(settings) => {
                self.settings = Arc::new(settings);
                self.resolved_settings = Default::default();
            }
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
                    self.mirrored.remove(&id);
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
            Change::Token(token) => _ = push_bounded(&mut self.tokens, token, MAX_TOKENS),
            Change::Event(event) => {
                *Arc::make_mut(&mut self.events_by_kind)
                    .entry(event.kind)
                    .or_default()
                    .entry(event.reason)
                    .or_default() += 1;
                self.event_count += 1;
                if let Some(dropped) = push_bounded(&mut self.events, event, MAX_EVENTS) {
                    self.keep_older_event(self.event_count - MAX_EVENTS as u64 - 1, dropped);
                }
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
                self.full_disks.remove(&node);
                self.node_settings.remove(&node);
                self.removed.insert(node);
            }
            Change::GroupSettings(group, settings) if settings.is_empty() => drop(self.group_overrides.remove(&group)),
            Change::GroupSettings(group, settings) => drop(self.group_overrides.insert(group, settings)),
            Change::Quotas(entity, quotas) => self.quotas.set(entity, quotas),
            Change::Mirror(mirror) => self.mirror = mirror,
            Change::MirroredTopic(id, topic) => {
                if !topic.is_copying() {
                    self.mirrored_acls.clear();
                }
                self.mirrored.insert(id, topic);
            }
            Change::MirroredAcl(acl) => drop(self.mirrored_acls.insert(acl)),
            Change::NodeSettings(node, settings) => drop(self.node_settings.insert(node, settings)),
            Change::Throttle(rate) => self.throttle = rate,
            Change::AddAcl(acl) => self.acls.insert(acl),
            Change::RemoveAcl(acl) => {
                self.acls.remove(&acl);
                self.mirrored_acls.remove(&acl);
            }
            Change::User(name, verifiers) => self.users.set(name, verifiers),
            Change::DecoySecret(secret) => self.users.decoy_secret = Some(secret),
            Change::Level(level) => self.level = self.level.max(level),
            Change::DiskFull(node, true) => _ = self.full_disks.insert(node),
            Change::DiskFull(node, false) => _ = self.full_disks.remove(&node),
        }
    }

    /// One failure of a node causes events for each of its partitions, which can be more than [`MAX_EVENTS`]. So two
    /// classes of events are kept for longer: those that are about no single partition, and the alarming ones.
    fn keep_older_event(&mut self, number: u64, event: Arc<Event>) {
        let kept = match event.partition {
            _ if self.level < FeatureLevel(2) => return,
            None => &mut self.older_cluster_events,
            Some(_) if event.is_alarming() => &mut self.older_alarms,
            Some(_) => return,
        };
        push_bounded(kept, (number, event), MAX_OLDER_EVENTS);
    }
}

/// Returns the item that had to be dropped, if any.
fn push_bounded<T: Clone>(items: &mut Vector<T>, item: T, max_len: usize) -> Option<T> {
    items.push_back(item);
    if items.len() > max_len { items.pop_front() } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::{EventKind, Reason};

    fn after_a_flood(level: u16) -> Image {
        let mut image = Image { level: FeatureLevel(level), ..Image::default() };
        let first = [(EventKind::Node, false), (EventKind::Leader, true), (EventKind::PossibleLoss, true)];
        let flood = std::iter::repeat_n((EventKind::IsrLeave, true), 2 * MAX_EVENTS);
        for (kind, has_partition) in first.into_iter().chain([(EventKind::Voter, false)]).chain(flood) {
            let partition = has_partition.then(|| ("t".into(), 0));
            let event = Event { time: 0, partition, node: None, kind, reason: Reason::Fenced, text: String::new() };
            image.apply_change(&Change::Event(Arc::new(event)));
        }
        image
    }

    #[test]
    fn a_flood_of_partition_events_does_not_push_out_its_cause() {
        let image = after_a_flood(2);
        let kept: Vec<_> = image.numbered_events(0).map(|(number, event)| (number, event.kind)).collect();
        let oldest = [(0, EventKind::Node), (2, EventKind::PossibleLoss), (3, EventKind::Voter)];
        assert_eq!((&kept[..3], kept[3]), (&oldest[..], (10_004, EventKind::IsrLeave)));
        assert_eq!(image.numbered_events(3).count(), 1 + MAX_EVENTS);
        assert_eq!(image.numbered_events(20_003).map(|(number, _)| number).collect::<Vec<_>>(), [20_003]);
        assert!(!serde_json::to_string(&after_a_flood(1)).unwrap().contains("older"));
    }
}
