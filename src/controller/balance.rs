//! Choosing which replicas to move, and to which nodes.
//!
//! The first goal is to spread each partition over racks. The second is to balance each topic on its own, so that the
//! replicas of an idle topic do not make up for those of a busy topic. The last is to balance the nodes' totals.
//!
//! Every replica counts the same, whatever its size. New replicas go only to active nodes that are not draining.

use std::collections::BTreeMap;

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{NodeId, PartitionId};

use crate::metadata::{Image, Topic};

/// Each pass moves at most one replica of a partition.
const MAX_PASSES: usize = 8;

/// The replicas that each partition is to have, with the preferred leader first.
pub(super) type Targets = BTreeMap<PartitionId, Vec<NodeId>>;

/// How many replicas, or preferred leaders, one node has. Loads are compared by `in_topic` first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Load {
    /// The count for the topic that is being planned.
    in_topic: i64,
    /// The count for all topics.
    total: i64,
}

impl Load {
    fn plus(self, count: i64) -> Load {
        Load { in_topic: self.in_topic + count, total: self.total + count }
    }
}

/// The load of each node.
#[derive(Default)]
struct NodeLoads(BTreeMap<NodeId, Load>);

impl NodeLoads {
    fn of(&self, node: NodeId) -> Load {
        self.0.get(&node).copied().unwrap_or_default()
    }

    fn add(&mut self, node: NodeId, count: i64) {
        self.0.insert(node, self.of(node).plus(count));
    }

    fn transfer(&mut self, from: NodeId, to: NodeId) {
        self.add(from, -1);
        self.add(to, 1);
    }

    /// Counts `in_topic` again for the next topic. `nodes` yields a node once for each replica or leader that it has.
    fn begin_topic(&mut self, nodes: impl Iterator<Item = NodeId>) {
        self.0.values_mut().for_each(|load| load.in_topic = 0);
        nodes.for_each(|node| self.0.entry(node).or_default().in_topic += 1);
    }

    /// Whether a [`transfer`](Self::transfer) would bring the loads of the two nodes closer together.
    fn is_transfer_useful(&self, from: NodeId, to: NodeId) -> bool {
        self.of(from) > self.of(to).plus(1)
    }
}

/// Plans moves one topic at a time. It owns the loads that the nodes will have once all planned moves are done.
///
/// For each topic, call [`begin_topic`](Self::begin_topic), and then edit the targets that it returns.
struct Planner<'a> {
    image: &'a Image,
    /// The nodes that may be given replicas or leaderships: those that are active and not draining.
    eligible: Vec<NodeId>,
    replicas: NodeLoads,
    leaders: NodeLoads,
}

impl<'a> Planner<'a> {
    fn new(image: &'a Image) -> Planner<'a> {
        let eligible = image.assignable_nodes().filter(|node| node.is_active()).map(|node| node.id).collect();
        let mut planner = Planner { image, eligible, replicas: NodeLoads::default(), leaders: NodeLoads::default() };
        for (_, state) in image.all_partitions() {
            state.target_replicas().iter().for_each(|&node| planner.replicas.add(node, 1));
            planner.leaders.add(state.target_replicas()[0], 1);
        }
        planner
    }

    /// Starts to plan a topic, and returns the current targets of its partitions.
    fn begin_topic(&mut self, topic: &Topic) -> Targets {
        let targets: Targets =
            topic.all_partitions().map(|(id, state)| (id, state.target_replicas().to_vec())).collect();
        self.replicas.begin_topic(targets.values().flatten().copied());
        self.leaders.begin_topic(targets.values().map(|nodes| nodes[0]));
        targets
    }

    /// How many of `nodes` are in the same rack as `node`. Neither `node` itself nor `replaced` is counted.
    fn same_rack_count(&self, node: NodeId, nodes: &[NodeId], replaced: NodeId) -> usize {
        let rack = |node| self.image.nodes.get(&node).map(|info| &info.rack);
        nodes.iter().filter(|&&other| other != node && other != replaced && rack(other) == rack(node)).count()
    }

    /// The best node for a new replica of a partition that is on `nodes`. The new replica may take over from
    /// `replaced`.
    fn best_new_node(&self, nodes: &[NodeId], replaced: Option<NodeId>) -> Option<NodeId> {
        let candidates = self.eligible.iter().copied().filter(|node| !nodes.contains(node));
        candidates
            .min_by_key(|&node| (self.same_rack_count(node, nodes, replaced.unwrap_or(node)), self.replicas.of(node)))
    }

    fn replace(&mut self, nodes: &mut [NodeId], old: NodeId, new: NodeId) {
        self.replicas.transfer(old, new);
        if nodes[0] == old {
            self.leaders.transfer(old, new);
        }
        nodes.iter_mut().filter(|node| **node == old).for_each(|node| *node = new);
    }

    /// Replaces one of a partition's replicas, if its node is draining or another node is better. A node that is down
    /// and not draining keeps its replicas. Returns whether anything changed.
    fn improve_replicas(&mut self, nodes: &mut [NodeId]) -> bool {
        let is_better = |old: NodeId, new: NodeId| {
            let before = self.same_rack_count(old, nodes, old);
            let after = self.same_rack_count(new, nodes, old);
            self.image.draining.contains(&old)
                || self.image.is_active(old)
                    && (after < before || after == before && self.replicas.is_transfer_useful(old, new))
        };
        let swaps = nodes.iter().filter_map(|&old| Some((old, self.best_new_node(nodes, Some(old))?)));
        let best = swaps.filter(|&(old, new)| is_better(old, new)).max_by_key(|&(old, _)| self.replicas.of(old));
        best.inspect(|&(old, new)| self.replace(nodes, old, new)).is_some()
    }

    /// Makes another replica the preferred leader, if that improves the balance. Returns whether anything changed.
    fn improve_leader(&mut self, nodes: &mut [NodeId]) -> bool {
        let least_loaded = (1..nodes.len())
            .filter(|&index| self.eligible.contains(&nodes[index]))
            .min_by_key(|&index| self.leaders.of(nodes[index]));
        let Some(index) = least_loaded.filter(|&index| self.leaders.is_transfer_useful(nodes[0], nodes[index])) else {
            return false;
        };
        self.leaders.transfer(nodes[0], nodes[index]);
        nodes.swap(0, index);
        true
    }

    /// Applies `improve` to every partition, until a pass changes nothing or [`MAX_PASSES`] are done.
    fn repeat(&mut self, targets: &mut Targets, improve: fn(&mut Self, &mut [NodeId]) -> bool) {
        for _ in 0..MAX_PASSES {
            if !targets.values_mut().fold(false, |changed, nodes| improve(self, nodes) | changed) {
                return;
            }
        }
    }
}

fn too_few_nodes(topic: &Topic, factor: usize) -> Refusal {
    let message = format!(
        "{} needs {factor} nodes, and too few are active and not being drained; add one, or lower its replication factor",
        topic.name
    );
    Refusal::new(ErrorCode::InvalidReplicationFactor, message)
}

/// Plans moves that balance replicas and preferred leaders over the cluster.
pub(super) fn rebalance(image: &Image) -> Targets {
    let mut planner = Planner::new(image);
    let mut all = Targets::new();
    for topic in image.topics.values() {
        let mut targets = planner.begin_topic(topic);
        planner.repeat(&mut targets, Planner::improve_replicas);
        planner.repeat(&mut targets, Planner::improve_leader);
        all.extend(targets);
    }
    all
}

/// Plans moves that take every replica off the node. Only the partitions that the node holds are changed.
pub(super) fn drain(image: &Image, node: NodeId) -> Result<Targets, Refusal> {
    let mut planner = Planner::new(image);
    let mut all = Targets::new();
    for topic in image.topics.values() {
        let mut targets = planner.begin_topic(topic);
        targets.retain(|_, nodes| nodes.contains(&node));
        for nodes in targets.values_mut() {
            let new = planner.best_new_node(nodes, Some(node)).ok_or_else(|| too_few_nodes(topic, nodes.len()))?;
            planner.replace(nodes, node, new);
        }
        planner.repeat(&mut targets, Planner::improve_leader);
        all.extend(targets);
    }
    Ok(all)
}

/// Plans moves that give a topic a new replication factor. Replicas that are draining or out of sync are dropped first.
/// Of the others, the preferred leader is dropped last.
pub(super) fn change_factor(image: &Image, topic: &Topic, factor: usize) -> Result<Targets, Refusal> {
    let mut planner = Planner::new(image);
    let mut targets = planner.begin_topic(topic);
    for (nodes, state) in targets.values_mut().zip(&topic.partitions) {
        while nodes.len() < factor {
            let new = planner.best_new_node(nodes, None).ok_or_else(|| too_few_nodes(topic, factor))?;
            planner.replicas.add(new, 1);
            nodes.push(new);
        }
        while nodes.len() > factor {
            let dropped = (0..nodes.len()).max_by_key(|&index| {
                let node = nodes[index];
                let drop_first = image.draining.contains(&node) || !state.isr.contains(&node);
                (drop_first, index > 0, planner.same_rack_count(node, nodes, node), planner.replicas.of(node))
            });
            planner.replicas.add(nodes.remove(dropped.unwrap_or(0)), -1);
        }
    }
    Ok(targets)
}
