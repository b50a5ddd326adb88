//! Choosing which replicas to move, and where.
//!
//! Racks come first. Then each topic is spread by itself, so that an idle one cannot stand in for a busy one, and only
//! then the nodes' totals. Replicas are counted and not weighed. New ones go to active nodes that are not draining.

use std::collections::BTreeMap;

use crate::metadata::{Image, Topic};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{NodeId, PartitionId};

/// Each pass moves at most one replica of a partition.
const MAX_PASSES: usize = 8;

pub(super) type Targets = BTreeMap<PartitionId, Vec<NodeId>>;

/// How many replicas, or leaders, each node has: of the topic at hand, and in all.
#[derive(Default)]
struct Tally(BTreeMap<NodeId, (i64, i64)>);

impl Tally {
    fn of(&self, node: NodeId) -> (i64, i64) {
        self.0.get(&node).copied().unwrap_or_default()
    }

    fn add(&mut self, node: NodeId, change: i64) {
        let (of_topic, in_all) = self.0.entry(node).or_default();
        (*of_topic, *in_all) = (*of_topic + change, *in_all + change);
    }

    fn shift(&mut self, from: NodeId, to: NodeId) {
        self.add(from, -1);
        self.add(to, 1);
    }

    fn begin_topic(&mut self, nodes: impl Iterator<Item = NodeId>) {
        self.0.values_mut().for_each(|(of_topic, _)| *of_topic = 0);
        nodes.for_each(|node| self.0.entry(node).or_default().0 += 1);
    }

    /// Whether shifting one would leave the two closer.
    fn gains(&self, from: NodeId, to: NodeId) -> bool {
        let (of_topic, in_all) = self.of(to);
        self.of(from) > (of_topic + 1, in_all + 1)
    }
}

struct Planner<'a> {
    image: &'a Image,
    open: Vec<NodeId>,
    replicas: Tally,
    leaders: Tally,
}

impl<'a> Planner<'a> {
    fn new(image: &'a Image) -> Planner<'a> {
        let open = image.assignable_nodes().filter(|node| node.is_active()).map(|node| node.id).collect();
        let mut planner = Planner { image, open, replicas: Tally::default(), leaders: Tally::default() };
        for (_, state) in image.all_partitions() {
            state.target_replicas().iter().for_each(|&node| planner.replicas.add(node, 1));
            planner.leaders.add(state.target_replicas()[0], 1);
        }
        planner
    }

    fn begin(&mut self, topic: &Topic) -> Targets {
        let targets: Targets =
            topic.all_partitions().map(|(id, state)| (id, state.target_replicas().to_vec())).collect();
        self.replicas.begin_topic(targets.values().flatten().copied());
        self.leaders.begin_topic(targets.values().map(|nodes| nodes[0]));
        targets
    }

    /// How many of `nodes` share its rack, leaving out itself and the one that it would replace.
    fn rack_mates(&self, node: NodeId, nodes: &[NodeId], replaced: NodeId) -> usize {
        let rack = |node| self.image.nodes.get(&node).map(|info| &info.rack);
        nodes.iter().filter(|&&other| other != node && other != replaced && rack(other) == rack(node)).count()
    }

    fn best_beside(&self, nodes: &[NodeId], replaced: Option<NodeId>) -> Option<NodeId> {
        let free = self.open.iter().copied().filter(|node| !nodes.contains(node));
        free.min_by_key(|&node| (self.rack_mates(node, nodes, replaced.unwrap_or(node)), self.replicas.of(node)))
    }

    fn replace(&mut self, nodes: &mut [NodeId], old: NodeId, new: NodeId) {
        self.replicas.shift(old, new);
        if nodes[0] == old {
            self.leaders.shift(old, new);
        }
        nodes.iter_mut().filter(|node| **node == old).for_each(|node| *node = new);
    }

    /// Returns whether it changed anything, as does the next. A node that is down keeps its replicas.
    fn improve_replicas(&mut self, nodes: &mut [NodeId]) -> bool {
        let is_better = |old: NodeId, new: NodeId| {
            let (before, after) = (self.rack_mates(old, nodes, old), self.rack_mates(new, nodes, old));
            self.image.draining.contains(&old)
                || self.image.is_active(old) && (after < before || after == before && self.replicas.gains(old, new))
        };
        let swaps = nodes.iter().filter_map(|&old| Some((old, self.best_beside(nodes, Some(old))?)));
        let best = swaps.filter(|&(old, new)| is_better(old, new)).max_by_key(|&(old, _)| self.replicas.of(old));
        best.inspect(|&(old, new)| self.replace(nodes, old, new)).is_some()
    }

    fn improve_leader(&mut self, nodes: &mut [NodeId]) -> bool {
        let least =
            (1..nodes.len()).filter(|&at| self.open.contains(&nodes[at])).min_by_key(|&at| self.leaders.of(nodes[at]));
        let Some(at) = least.filter(|&at| self.leaders.gains(nodes[0], nodes[at])) else { return false };
        self.leaders.shift(nodes[0], nodes[at]);
        nodes.swap(0, at);
        true
    }

    fn repeat(&mut self, targets: &mut Targets, improve: fn(&mut Self, &mut [NodeId]) -> bool) {
        for _ in 0..MAX_PASSES {
            if !targets.values_mut().fold(false, |changed, nodes| improve(self, nodes) | changed) {
                return;
            }
        }
    }
}

fn too_few(topic: &Topic, factor: usize) -> Refusal {
    let message = format!(
        "{} needs {factor} nodes, and too few are active and not being drained; add one, or lower its replication factor",
        topic.name
    );
    Refusal::new(ErrorCode::InvalidReplicationFactor, message)
}

pub(super) fn even_out(image: &Image) -> Targets {
    let (mut planner, mut all) = (Planner::new(image), Targets::new());
    for topic in image.topics.values() {
        let mut targets = planner.begin(topic);
        planner.repeat(&mut targets, Planner::improve_replicas);
        planner.repeat(&mut targets, Planner::improve_leader);
        all.extend(targets);
    }
    all
}

/// Changes only the partitions that the node holds.
pub(super) fn vacate(image: &Image, node: NodeId) -> Result<Targets, Refusal> {
    let (mut planner, mut all) = (Planner::new(image), Targets::new());
    for topic in image.topics.values() {
        let mut targets = planner.begin(topic);
        targets.retain(|_, nodes| nodes.contains(&node));
        for nodes in targets.values_mut() {
            let new = planner.best_beside(nodes, Some(node)).ok_or_else(|| too_few(topic, nodes.len()))?;
            planner.replace(nodes, node, new);
        }
        planner.repeat(&mut targets, Planner::improve_leader);
        all.extend(targets);
    }
    Ok(all)
}

/// Those that are dropped are first the draining and the out of sync, and last the preferred leader.
pub(super) fn resize(image: &Image, topic: &Topic, factor: usize) -> Result<Targets, Refusal> {
    let mut planner = Planner::new(image);
    let mut targets = planner.begin(topic);
    for (nodes, state) in targets.values_mut().zip(&topic.partitions) {
        while nodes.len() < factor {
            let new = planner.best_beside(nodes, None).ok_or_else(|| too_few(topic, factor))?;
            planner.replicas.add(new, 1);
            nodes.push(new);
        }
        while nodes.len() > factor {
            let spare = (0..nodes.len()).max_by_key(|&at| {
                let node = nodes[at];
                let is_unfit = image.draining.contains(&node) || !state.isr.contains(&node);
                (is_unfit, at > 0, planner.rack_mates(node, nodes, node), planner.replicas.of(node))
            });
            planner.replicas.add(nodes.remove(spare.unwrap_or(0)), -1);
        }
    }
    Ok(targets)
}
