//! One partition's metadata, including which replicas are known to hold every committed record. Such a replica is
//! called complete.

use abreast_record::{LeaderEpoch, NodeId, PartitionEpoch};
use serde::{Deserialize, Serialize};

use super::Nodes;

/// A partition's replicas, leader and ISR. Only the controller edits this state, and it raises the epochs when it does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionState {
    /// The nodes that hold the partition. The first is the preferred leader.
    pub replicas: Vec<NodeId>,
    pub leader: Option<NodeId>,
    /// The in-sync replicas, in the order of `replicas`. All are on active nodes, and the leader is one of them.
    pub isr: Vec<NodeId>,
    /// The eligible leader replicas. Since each of them left the ISR, the ISR has been below `min_isr`, so the high
    /// watermark has not moved. They are therefore complete too.
    pub elr: Vec<NodeId>,
    /// The replicas that would be in `elr`, but may have lost records, for example in a crash.
    pub last_complete: Vec<NodeId>,
    /// The replicas that have reported damage, and have not yet reported a repair.
    pub damaged: Vec<NodeId>,
    /// The followers that were evicted early. Each has its penalty: how many milliseconds it must keep up with the
    /// leader before it may rejoin the ISR.
    #[serde(rename = "benched")]
    pub penalized: Vec<(NodeId, u32)>,
    /// `min.insync.replicas`, capped at the number of replicas. It is stored here so that the leader and the controller
    /// always compare an ISR with the same value.
    pub min_isr: u32,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    /// The move that is under way. During a move, `replicas` has both the old and the new replicas.
    pub moving: Option<Box<Moving>>,
    /// The members of `last_complete` that had acked only synced records, so that their crash lost none of those. Their
    /// logs are still compared, because a disk that is restored from an older copy makes the same claim. Since level 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub intact: Vec<NodeId>,
    /// The latest leader epoch for which a possible loss of committed records was reported. Since level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub possible_loss_epoch: Option<LeaderEpoch>,
}

/// A change of replicas that is under way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moving {
    pub from: Vec<NodeId>,
    pub to: Vec<NodeId>,
    /// The partition's `min_isr` after the move. Until then the partition keeps the value for its old replicas, so that
    /// adding replicas does not make writes fail.
    pub min_isr: u32,
    /// The partition epoch when the move began. It distinguishes this move from other moves of the partition.
    pub since: PartitionEpoch,
}

impl PartitionState {
    /// The state of a new partition. Nothing has been written yet, so every replica is complete.
    pub(crate) fn new(replicas: Vec<NodeId>, min_in_sync: u32, is_active: impl Fn(NodeId) -> bool) -> PartitionState {
        let mut state = PartitionState {
            leader: replicas.iter().copied().find(|&node| is_active(node)),
            isr: replicas.clone(),
            elr: Vec::new(),
            last_complete: Vec::new(),
            damaged: Vec::new(),
            penalized: Vec::new(),
            min_isr: min_in_sync.min(replicas.len() as u32),
            leader_epoch: LeaderEpoch(0),
            partition_epoch: PartitionEpoch(0),
            moving: None,
            intact: Vec::new(),
            possible_loss_epoch: None,
            replicas,
        };
        state.set_isr(is_active);
        state
    }

    /// The replicas from before the current move. Without a move, these are the current replicas.
    pub fn original_replicas(&self) -> &[NodeId] {
        self.moving.as_ref().map_or(&self.replicas, |moving| &moving.from)
    }

    /// The replicas after the current move. Without a move, these are the current replicas.
    pub fn target_replicas(&self) -> &[NodeId] {
        self.moving.as_ref().map_or(&self.replicas, |moving| &moving.to)
    }

    pub fn adding(&self) -> Vec<NodeId> {
        self.replicas.iter().copied().filter(|node| !self.original_replicas().contains(node)).collect()
    }

    pub fn removing(&self) -> Vec<NodeId> {
        self.replicas.iter().copied().filter(|node| !self.target_replicas().contains(node)).collect()
    }

    /// Whether a move is adding this replica, and the replica is not in the ISR yet.
    pub fn is_being_added(&self, node: NodeId) -> bool {
        self.moving.as_ref().is_some_and(|moving| !moving.from.contains(&node)) && !self.isr.contains(&node)
    }

    /// Whether an election may depend on this replica's log: the replica is in the ISR, the ELR or `last_complete`.
    pub fn is_election_candidate(&self, node: NodeId) -> bool {
        self.is_electable(node) || self.last_complete.contains(&node)
    }

    pub fn has_min_isr(&self) -> bool {
        self.isr.len() >= self.min_isr as usize
    }

    /// Early eviction never makes the ISR smaller than this.
    pub fn eviction_floor(&self) -> usize {
        (self.min_isr as usize).max(2)
    }

    /// Whether a follower may be evicted early. Without the follower, the ISR must still reach the eviction floor. The
    /// follower must also not be the only member of the ISR outside the leader's rack.
    pub fn can_evict_early(&self, follower: NodeId, nodes: &Nodes) -> bool {
        let rack = |node: &NodeId| nodes.get(node).and_then(|info| info.rack.as_deref());
        let leader_rack = self.leader.as_ref().and_then(rack);
        let mut in_other_racks = self.isr.iter().filter(|node| rack(node) != leader_rack);
        let is_last_in_other_racks = (in_other_racks.next(), in_other_racks.next()) == (Some(&follower), None);
        self.isr.len() > self.eviction_floor()
            && self.isr.contains(&follower)
            && self.leader != Some(follower)
            && !is_last_in_other_racks
    }

    /// Whether the replica is known to be complete: it is in the ISR or the ELR.
    pub fn is_electable(&self, node: NodeId) -> bool {
        self.isr.contains(&node) || self.elr.contains(&node)
    }

    /// Replaces the ISR. If the new ISR is below `min_isr`, the replicas that leave it go to the ELR. Otherwise the
    /// high watermark can move again, so the ELR and `last_complete` are cleared.
    pub(crate) fn set_isr(&mut self, is_member: impl Fn(NodeId) -> bool) {
        let (isr, others): (Vec<NodeId>, Vec<NodeId>) = self.replicas.iter().partition(|&&node| is_member(node));
        self.elr = others.into_iter().filter(|&node| self.is_electable(node)).collect();
        self.last_complete.retain(|node| !isr.contains(node));
        self.penalized.retain(|(node, _)| !isr.contains(node));
        self.isr = isr;
        if self.has_min_isr() {
            self.elr.clear();
            self.last_complete.clear();
        }
        self.intact.retain(|node| self.last_complete.contains(node));
    }

    pub(crate) fn leave_isr(&mut self, node: NodeId) {
        let isr = self.isr.clone();
        self.set_isr(|member| member != node && isr.contains(&member));
    }

    /// Handles a replica that has restarted after a crash, with a log that claims to hold every record that it acked. An
    /// earlier loss by the same replica still counts.
    pub(crate) fn mark_intact(&mut self, node: NodeId) {
        let had_no_loss = self.is_electable(node) || self.intact.contains(&node);
        self.mark_possibly_incomplete(node);
        if had_no_loss && self.last_complete.contains(&node) {
            self.intact.push(node);
            self.intact.sort();
        }
    }

    /// Takes a replica that may have lost records out of the ISR and the ELR. If it would have been in the ELR, it goes
    /// to `last_complete`.
    pub(crate) fn mark_possibly_incomplete(&mut self, node: NodeId) {
        self.leave_isr(node);
        self.intact.retain(|&other| other != node);
        if self.elr.contains(&node) {
            self.elr.retain(|&other| other != node);
            self.last_complete.push(node);
        }
    }

    pub(crate) fn set_min_isr(&mut self, min_in_sync: u32) {
        self.min_isr = min_in_sync.min(self.original_replicas().len() as u32);
        if let Some(moving) = &mut self.moving {
            moving.min_isr = min_in_sync.min(moving.to.len() as u32);
        }
        let isr = self.isr.clone();
        self.set_isr(|member| isr.contains(&member));
    }

    pub(crate) fn set_replicas(&mut self, replicas: Vec<NodeId>) {
        self.last_complete.retain(|node| replicas.contains(node));
        self.damaged.retain(|node| replicas.contains(node));
        self.penalized.retain(|(node, _)| replicas.contains(node));
        self.replicas = replicas;
        let isr = self.isr.clone();
        self.set_isr(|member| isr.contains(&member));
    }

    /// Adds the new replicas, and leaves the ISR unchanged. The new move replaces any move that is under way.
    pub(crate) fn begin_move(&mut self, to: Vec<NodeId>, min_in_sync: u32) {
        let from = self.original_replicas().to_vec();
        let since = self.moving.as_ref().map_or(self.partition_epoch, |old| old.since);
        let stays = |node: &NodeId| from.contains(node) || to.contains(node) || self.is_election_candidate(*node);
        let added = to.iter().copied().filter(|node| !self.replicas.contains(node));
        self.set_replicas(self.replicas.iter().copied().filter(stays).chain(added).collect());
        self.moving = Some(Box::new(Moving { min_isr: min_in_sync.min(to.len() as u32), from, to, since }));
    }

    /// Drops the old replicas if the move is done, and returns whether it was done.
    ///
    /// A move that only reorders the replicas is done at once. Any other move is done when every added replica, and at
    /// least the new `min_isr` of the target replicas, are in the ISR. If the replication factor falls, all the target
    /// replicas must be in the ISR.
    pub(crate) fn finish_move(&mut self) -> bool {
        let is_done = |moving: &Moving| {
            let is_reordering = moving.from.len() == self.replicas.len() && moving.to.len() == self.replicas.len();
            let may_lag = |node| moving.from.contains(node) && moving.to.len() >= moving.from.len();
            is_reordering
                || (moving.to.iter().all(|node| self.isr.contains(node) || may_lag(node))
                    && moving.to.iter().filter(|node| self.isr.contains(node)).count() >= moving.min_isr as usize)
        };
        let Some(Moving { to, min_isr, .. }) = self.moving.as_deref().filter(|moving| is_done(moving)).cloned() else {
            return false;
        };
        self.moving = None;
        self.min_isr = min_isr;
        self.leader = to.first().copied().filter(|first| self.isr.contains(first)).or(self.leader);
        self.set_replicas(to);
        true
    }

    /// Whether going back to the old replicas is safe for committed records. It is safe if at least `min_isr` of the
    /// old replicas are in the ISR, or if no added replica is an election candidate.
    pub(crate) fn can_cancel_move(&self) -> bool {
        let staying = self.isr.iter().filter(|node| self.original_replicas().contains(node)).count();
        staying >= self.min_isr as usize || !self.adding().into_iter().any(|node| self.is_election_candidate(node))
    }

    pub(crate) fn cancel_move(&mut self) {
        if let Some(moving) = self.moving.take() {
            self.set_replicas(moving.from);
        }
    }

    /// Makes sure that the leader is a complete replica on an active node. If there is no such replica, the partition
    /// gets no leader.
    pub(crate) fn elect_cleanly(&mut self, is_active: impl Fn(NodeId) -> bool) {
        // A damaged replica stays electable only while no undamaged replica on an active node could replace it.
        for node in self.damaged.clone() {
            let is_replacement = |&other: &NodeId| {
                self.is_election_candidate(other) && is_active(other) && !self.damaged.contains(&other)
            };
            if self.is_electable(node) && self.replicas.iter().any(is_replacement) {
                self.mark_possibly_incomplete(node);
            }
        }
        if self.isr.is_empty()
            && let Some(eligible) = self.elr.iter().copied().find(|&node| is_active(node))
        {
            self.set_isr(|node| node == eligible);
        }
        self.leader = self.leader.filter(|leader| self.isr.contains(leader)).or(self.isr.first().copied());
    }
}
