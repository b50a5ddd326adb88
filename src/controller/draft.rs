//! The metadata as it will be once the decisions made so far are committed.

use std::sync::Arc;

use crate::metadata::{Change, ChangeSet, Event, EventKind, Image, PartitionState, Reason};
use abreast_net::Refusal;
use abreast_record::{LeaderEpoch, NodeId, PartitionEpoch, PartitionId};

/// An image with the active controller's decisions already applied, and the list of the changes among them that have
/// not been handed to Raft yet.
pub(super) struct Draft {
    image: Image,
    changes: Vec<Change>,
    /// Milliseconds since the Unix epoch, for the history alone.
    pub time: i64,
}

/// Why a partition changes, for the history.
pub(super) struct Cause {
    pub reason: Reason,
    pub words: String,
}

impl Cause {
    pub fn new(reason: Reason, words: impl Into<String>) -> Cause {
        Cause { reason, words: words.into() }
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

    /// The changes to commit next. Later decisions build on them.
    pub fn take(&mut self) -> Option<ChangeSet> {
        if self.changes.is_empty() {
            return None;
        }
        assert_eq!(self.check_level(), Ok(()), "the controller decided on a change that older nodes cannot read");
        let based_on = self.image.version;
        self.image.version += 1;
        Some(ChangeSet { format: self.image.level.format(), based_on, changes: std::mem::take(&mut self.changes) })
    }

    /// A draft that starts from this one's image. It can be dropped, or given to [`merge`](Self::merge).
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
        self.image.change(&change);
        self.changes.push(change);
    }

    pub(super) fn name_of(&self, id: PartitionId) -> String {
        format!("{}-{}", self.image.topic_name(id), id.index)
    }

    pub(super) fn note(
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

    /// Edits a partition, and then elects a leader if it needs one and ends its move if that is done. The partition
    /// epoch rises if anything changed. The leader epoch rises if the leader did, or a replica was dropped: should that
    /// one be added again, nothing that it had acked may count. `cause` is asked about each node whose part changed.
    pub(super) fn edit(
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
            new.leader_epoch = LeaderEpoch(old.leader_epoch.0 + 1);
        }
        let name = self.name_of(id);
        let mut note = |node: NodeId, kind: EventKind, what: String| {
            let Cause { reason, words } =
                match has_moved && (kind == EventKind::Leader || !new.replicas.contains(&node)) {
                    true => Cause::new(Reason::Moved, "its replicas were moved"),
                    false => cause(node),
                };
            self.note(Some(id), Some(node), kind, reason, format!("{what}: {words}"));
        };
        for &node in old.isr.iter().filter(|node| !new.isr.contains(node)) {
            note(node, EventKind::IsrLeave, format!("node {node} left the ISR of {name}"));
        }
        for &node in new.isr.iter().filter(|&&node| !old.isr.contains(&node) && new.leader != Some(node)) {
            note(node, EventKind::IsrJoin, format!("node {node} joined the ISR of {name}"));
        }
        match (old.leader, new.leader) {
            (Some(node), None) => note(node, EventKind::Offline, format!("{name} has no leader")),
            (old, Some(node)) if old != Some(node) => {
                note(node, EventKind::Leader, format!("node {node} leads {name}"))
            }
            _ => {}
        }
        if has_moved {
            self.note(Some(id), None, EventKind::Move, Reason::Moved, format!("{name} is now on {:?}", new.replicas));
        }
        self.push(Change::Partition(id, Arc::new(new)));
    }

    /// The partitions for which `wanted` holds.
    pub(super) fn partitions(&self, wanted: impl Fn(&PartitionState) -> bool) -> Vec<PartitionId> {
        self.image.all_partitions().filter(|(_, state)| wanted(state)).map(|(id, _)| id).collect()
    }
}
