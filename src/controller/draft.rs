//! The metadata as it will be once the decisions made so far are committed.

use std::sync::Arc;

use abreast_net::Refusal;
use abreast_record::{LeaderEpoch, NodeId, PartitionEpoch, PartitionId};

use crate::metadata::{Change, ChangeSet, Event, EventKind, Image, PartitionState, Reason};

/// The active controller's working copy of the metadata. It owns an image with every decision already applied, and the
/// list of the changes that have not been handed to Raft yet.
///
/// Decisions add changes with [`push`](Self::push), [`edit_partition`](Self::edit_partition) and
/// [`record_event`](Self::record_event). The pipeline then collects them with
/// [`take_change_set`](Self::take_change_set).
pub(super) struct Draft {
    image: Image,
    changes: Vec<Change>,
    /// The time that new events show, in milliseconds since the Unix epoch. No decision depends on it.
    pub time: i64,
}

/// Why a partition changes. The events of the change show the cause.
pub(super) struct Cause {
    pub reason: Reason,
    /// The end of the event's text, after the colon.
    pub explanation: String,
}

impl Cause {
    pub fn new(reason: Reason, explanation: impl Into<String>) -> Cause {
        Cause { reason, explanation: explanation.into() }
    }
}

impl Draft {
    pub fn new(image: Image) -> Draft {
        Draft { image, changes: Vec::new(), time: 0 }
    }

    pub fn image(&self) -> &Image {
        &self.image
    }

    /// The version that will show every decision made so far.
    pub fn version(&self) -> u64 {
        self.image.version + u64::from(!self.changes.is_empty())
    }

    /// Returns the changes to commit next, if there are any. Later decisions are based on the version that these
    /// changes produce.
    pub fn take_change_set(&mut self) -> Option<ChangeSet> {
        if self.changes.is_empty() {
            return None;
        }
        assert_eq!(self.check_level(), Ok(()), "the controller decided on a change that older nodes cannot read");
        let based_on = self.image.version;
        self.image.version += 1;
        Some(ChangeSet { format: self.image.level.format(), based_on, changes: std::mem::take(&mut self.changes) })
    }

    /// Returns a new draft that starts from the current image. Drop the fork, or give it to [`merge`](Self::merge).
    pub fn fork(&self) -> Draft {
        Draft { image: self.image.clone(), changes: Vec::new(), time: self.time }
    }

    /// Takes over the changes of a fork. This draft must not have changed since it was forked.
    pub fn merge(&mut self, fork: Draft) {
        self.image = fork.image;
        self.changes.extend(fork.changes);
    }

    /// Fails if any change is above the cluster's feature level.
    pub fn check_level(&self) -> Result<(), Refusal> {
        self.changes.iter().try_for_each(|change| self.image.require_level(change.level(), "this change"))
    }

    pub(super) fn push(&mut self, change: Change) {
        self.image.apply_change(&change);
        self.changes.push(change);
    }

    /// The partition's name in messages, such as `orders-0`.
    pub(super) fn partition_name(&self, id: PartitionId) -> String {
        format!("{}-{}", self.image.topic_name(id), id.index)
    }

    /// Adds an event to the cluster's history.
    pub(super) fn record_event(
        &mut self,
        id: Option<PartitionId>,
        node: Option<NodeId>,
        kind: EventKind,
        reason: Reason,
        text: String,
    ) {
        let partition = id.and_then(|id| Some((self.image.topics.get(&id.topic)?.name.clone(), id.index)));
        self.push(Change::Event(Arc::new(Event { time: self.time, partition, node, kind, reason, text })));
    }

    /// Edits a partition, elects a leader if the partition needs one, and finishes its move if the move is done.
    ///
    /// The partition epoch rises if anything changed. The leader epoch rises if the leader changed. It also rises if a
    /// replica was dropped, so that the old acks of that replica do not count if the replica is added again.
    ///
    /// An event is recorded for each node whose role changed, and `cause` gives the cause for that node.
    pub(super) fn edit_partition(
        &mut self,
        id: PartitionId,
        cause: impl Fn(NodeId) -> Cause,
        edit: impl FnOnce(&mut PartitionState),
    ) {
        let Some(old) = self.image.partition(id).cloned() else { return };
        let mut new = PartitionState::clone(&old);
        edit(&mut new);
        new.elect_cleanly(|node| self.image.is_active(node));
        let has_moved = new.finish_move();
        if has_moved {
            new.elect_cleanly(|node| self.image.is_active(node));
        }
        if new == *old {
            return;
        }
        new.partition_epoch = PartitionEpoch(old.partition_epoch.0 + 1);
        if new.leader != old.leader || old.replicas.iter().any(|node| !new.replicas.contains(node)) {
            new.leader_epoch = new.leader_epoch.max(LeaderEpoch(old.leader_epoch.0 + 1));
        }
        let name = self.partition_name(id);
        let mut record = |node: NodeId, kind: EventKind, summary: String| {
            let Cause { reason, explanation } =
                match has_moved && (kind == EventKind::Leader || !new.replicas.contains(&node)) {
                    true => Cause::new(Reason::Moved, "its replicas were moved"),
                    false => cause(node),
                };
            self.record_event(Some(id), Some(node), kind, reason, format!("{summary}: {explanation}"));
        };
        for &node in old.isr.iter().filter(|node| !new.isr.contains(node)) {
            record(node, EventKind::IsrLeave, format!("node {node} left the ISR of {name}"));
        }
        for &node in new.isr.iter().filter(|&&node| !old.isr.contains(&node) && new.leader != Some(node)) {
            record(node, EventKind::IsrJoin, format!("node {node} joined the ISR of {name}"));
        }
        match (old.leader, new.leader) {
            (Some(node), None) => record(node, EventKind::Offline, format!("{name} has no leader")),
            (old, Some(node)) if old != Some(node) => {
                record(node, EventKind::Leader, format!("node {node} leads {name}"))
            }
            _ => {}
        }
        if has_moved {
            self.record_event(
                Some(id),
                None,
                EventKind::Move,
                Reason::Moved,
                format!("{name} is now on {:?}", new.replicas),
            );
        }
        self.push(Change::Partition(id, Arc::new(new)));
    }

    /// The partitions whose state matches `predicate`.
    pub(super) fn partitions_where(&self, predicate: impl Fn(&PartitionState) -> bool) -> Vec<PartitionId> {
        self.image.all_partitions().filter(|(_, state)| predicate(state)).map(|(id, _)| id).collect()
    }
}
