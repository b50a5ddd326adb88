//! One partition's metadata, and the bookkeeping of who is known to hold every committed record.

use abreast_record::{LeaderEpoch, NodeId, PartitionEpoch};
use serde::{Deserialize, Serialize};

use super::Nodes;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionState {
    /// The first is the preferred leader.
    pub replicas: Vec<NodeId>,
    pub leader: Option<NodeId>,
    /// In-sync replicas, in the order of `replicas`. All are on active nodes, and the leader is one of them.
    pub isr: Vec<NodeId>,
    /// Eligible leader replicas. They left the ISR while it was below `min_isr`, and so while the high watermark
    /// stood still: they hold every committed record too.
    pub elr: Vec<NodeId>,
    /// Those that would be in `elr`, had they not restarted in a way that may have lost data.
    pub last_complete: Vec<NodeId>,
    /// Those that have reported damage and no repair.
    pub damaged: Vec<NodeId>,
    /// Those that were evicted early, each with how many milliseconds it must keep up before it returns.
    #[serde(rename = "benched")]
    pub penalized: Vec<(NodeId, u32)>,
    /// `min.insync.replicas`, capped at the number of replicas. It is kept here so that the leader and the
    /// controller always judge an ISR by the same value.
    pub min_isr: u32,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    /// While it is set, `replicas` has the old and the new.
    pub moving: Option<Box<Moving>>,
}

/// A change of replicas that is under way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moving {
    pub from: Vec<NodeId>,
    pub to: Vec<NodeId>,
    /// What `min_isr` will be. Until then it is that of the old replicas, so that adding some refuses no write.
    pub min_isr: u32,
    /// Tells one move of the partition from another.
    pub since: PartitionEpoch,
}

impl PartitionState {
    /// With nothing written yet, every replica is complete.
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
            replicas,
        };
        state.set_isr(is_active);
        state
    }

    /// The replicas that it had before any move that is under way.
    pub fn original_replicas(&self) -> &[NodeId] {
        self.moving.as_ref().map_or(&self.replicas, |moving| &moving.from)
    }

    /// The replicas that it will have after it.
    pub fn target_replicas(&self) -> &[NodeId] {
        self.moving.as_ref().map_or(&self.replicas, |moving| &moving.to)
    }

    pub fn adding(&self) -> Vec<NodeId> {
        self.replicas.iter().copied().filter(|node| !self.original_replicas().contains(node)).collect()
    }

    pub fn removing(&self) -> Vec<NodeId> {
        self.replicas.iter().copied().filter(|node| !self.target_replicas().contains(node)).collect()
    }

    /// Whether a move is adding this replica, and it is not in sync.
    pub fn is_being_added(&self, node: NodeId) -> bool {
        self.moving.as_ref().is_some_and(|moving| !moving.from.contains(&node)) && !self.isr.contains(&node)
    }

    /// Whether an election may rest on what it holds.
    pub fn is_election_candidate(&self, node: NodeId) -> bool {
        self.is_electable(node) || self.last_complete.contains(&node)
    }

    pub fn has_min_isr(&self) -> bool {
        self.isr.len() >= self.min_isr as usize
    }

    /// Early eviction leaves at least this many in sync.
    pub fn eviction_floor(&self) -> usize {
        (self.min_isr as usize).max(2)
    }

    /// Whether a follower may be evicted early: the floor stands without it, and so does a spread over racks.
    pub fn can_evict_early(&self, follower: NodeId, nodes: &Nodes) -> bool {
        let rack = |node: &NodeId| nodes.get(node).and_then(|info| info.rack.as_deref());
        let leaders_rack = self.leader.as_ref().and_then(rack);
        let mut elsewhere = self.isr.iter().filter(|node| rack(node) != leaders_rack);
        let spread_rests_on_it = (elsewhere.next(), elsewhere.next()) == (Some(&follower), None);
        self.isr.len() > self.eviction_floor()
            && self.isr.contains(&follower)
            && self.leader != Some(follower)
            && !spread_rests_on_it
    }

    /// Whether the controller takes it to hold every committed record.
    pub fn is_electable(&self, node: NodeId) -> bool {
        self.isr.contains(&node) || self.elr.contains(&node)
    }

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
    }

    pub(crate) fn leave_isr(&mut self, node: NodeId) {
        let isr = self.isr.clone();
        self.set_isr(|member| member != node && isr.contains(&member));
    }

    /// For a replica that may have lost data.
    pub(crate) fn mark_possibly_incomplete(&mut self, node: NodeId) {
        self.leave_isr(node);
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

    fn set_replicas(&mut self, replicas: Vec<NodeId>) {
        self.last_complete.retain(|node| replicas.contains(node));
        self.damaged.retain(|node| replicas.contains(node));
        self.penalized.retain(|(node, _)| replicas.contains(node));
        self.replicas = replicas;
        let isr = self.isr.clone();
        self.set_isr(|member| isr.contains(&member));
    }

    /// Adds the new replicas, and leaves the ISR alone. It takes the place of any move that is under way.
    pub(crate) fn begin_move(&mut self, to: Vec<NodeId>, min_in_sync: u32) {
        let (from, since) =
            (self.original_replicas().to_vec(), self.moving.as_ref().map_or(self.partition_epoch, |old| old.since));
        let stays = |node: &NodeId| from.contains(node) || to.contains(node) || self.is_election_candidate(*node);
        let added = to.iter().copied().filter(|node| !self.replicas.contains(node));
        self.set_replicas(self.replicas.iter().copied().filter(stays).chain(added).collect());
        self.moving = Some(Box::new(Moving { min_isr: min_in_sync.min(to.len() as u32), from, to, since }));
    }

    /// Drops the old replicas, once those that stay are enough. Returns whether it did.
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
        (self.moving, self.min_isr) = (None, min_isr);
        self.leader = to.first().copied().filter(|first| self.isr.contains(first)).or(self.leader);
        self.set_replicas(to);
        true
    }

    /// Whether going back to the old replicas keeps the promise: it drops no complete copy, or leaves enough in sync.
    pub(crate) fn can_cancel_move(&self) -> bool {
        let staying = self.isr.iter().filter(|node| self.original_replicas().contains(node)).count();
        staying >= self.min_isr as usize || !self.adding().into_iter().any(|node| self.is_election_candidate(node))
    }

    pub(crate) fn cancel_move(&mut self) {
        if let Some(moving) = self.moving.take() {
            self.set_replicas(moving.from);
        }
    }

    /// Sees that the leader is a complete replica on an active node, or that there is none.
    pub(crate) fn elect_cleanly(&mut self, is_active: impl Fn(NodeId) -> bool) {
        // A damaged replica is a candidate only while no sound one can take its place.
        for node in self.damaged.clone() {
            let is_sound = |&other: &NodeId| {
                self.is_election_candidate(other) && is_active(other) && !self.damaged.contains(&other)
            };
            if self.is_electable(node) && self.replicas.iter().any(is_sound) {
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
