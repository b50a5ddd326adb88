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
    pub benched: Vec<(NodeId, u32)>,
    /// `min.insync.replicas`, capped at the number of replicas. It is kept here so that the leader and the
    /// controller always judge an ISR by the same value.
    pub min_isr: u32,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
}

impl PartitionState {
    /// With nothing written yet, every replica is complete.
    pub(super) fn new(replicas: Vec<NodeId>, min_in_sync: u32, is_active: impl Fn(NodeId) -> bool) -> PartitionState {
        let mut state = PartitionState {
            leader: replicas.iter().copied().find(|&node| is_active(node)),
            isr: replicas.clone(),
            elr: Vec::new(),
            last_complete: Vec::new(),
            damaged: Vec::new(),
            benched: Vec::new(),
            min_isr: min_in_sync.min(replicas.len() as u32),
            leader_epoch: LeaderEpoch(0),
            partition_epoch: PartitionEpoch(0),
            replicas,
        };
        state.set_isr(is_active);
        state
    }

    pub fn has_min_isr(&self) -> bool {
        self.isr.len() >= self.min_isr as usize
    }

    /// Early eviction leaves at least this many in sync.
    pub fn eviction_floor(&self) -> usize {
        (self.min_isr as usize).max(2)
    }

    /// Whether a follower may be evicted early: the floor stands without it, and so does a spread over racks.
    pub fn can_spare(&self, follower: NodeId, nodes: &Nodes) -> bool {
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

    pub(super) fn set_isr(&mut self, is_member: impl Fn(NodeId) -> bool) {
        let (isr, others): (Vec<NodeId>, Vec<NodeId>) = self.replicas.iter().partition(|&&node| is_member(node));
        self.elr = others.into_iter().filter(|&node| self.is_electable(node)).collect();
        self.last_complete.retain(|node| !isr.contains(node));
        self.benched.retain(|(node, _)| !isr.contains(node));
        self.isr = isr;
        if self.has_min_isr() {
            self.elr.clear();
            self.last_complete.clear();
        }
    }

    pub(super) fn leave_isr(&mut self, node: NodeId) {
        let isr = self.isr.clone();
        self.set_isr(|member| member != node && isr.contains(&member));
    }

    /// For a replica that may have lost data.
    pub(super) fn distrust(&mut self, node: NodeId) {
        self.leave_isr(node);
        if self.elr.contains(&node) {
            self.elr.retain(|&other| other != node);
            self.last_complete.push(node);
        }
    }

    pub(super) fn set_min_isr(&mut self, min_in_sync: u32) {
        self.min_isr = min_in_sync.min(self.replicas.len() as u32);
        let isr = self.isr.clone();
        self.set_isr(|member| isr.contains(&member));
    }

    /// Sees that the leader is a complete replica on an active node, or that there is none.
    pub(super) fn elect_cleanly(&mut self, is_active: impl Fn(NodeId) -> bool) {
        // A damaged replica is a candidate only while no sound one can take its place.
        for node in self.damaged.clone() {
            let was_complete = |other| self.is_electable(other) || self.last_complete.contains(&other);
            let is_sound = |&other: &NodeId| was_complete(other) && is_active(other) && !self.damaged.contains(&other);
            if self.is_electable(node) && self.replicas.iter().any(is_sound) {
                self.distrust(node);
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
