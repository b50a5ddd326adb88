//! The cluster's health, and whether a node can be stopped safely. Both are computed from the metadata.

use std::collections::BTreeMap;

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{NodeId, PartitionId};
use serde::Serialize;

use super::Draft;
use crate::metadata::{Change, EventKind, FeatureLevel, Image, NodeStatus, PartitionState, Reason, Voters, json_name};

/// One problem names at most this many partitions.
const MAX_NAMED_PARTITIONS: usize = 5;

/// The cluster's health, as one image of its metadata shows it.
#[derive(Clone, Debug)]
pub struct Health {
    /// The active controller, if there is one.
    pub controller: Option<NodeId>,
    /// The brokers and the voters, in order of id.
    pub nodes: Vec<NodeHealth>,
    pub partitions: PartitionCounts,
    /// How many elections may have lost committed records.
    pub possible_losses: u64,
    /// The rate of replica moves, in bytes a second for each node that has no rate of its own.
    pub throttle: u64,
    /// One sentence for each problem, the worst first.
    pub problems: Vec<String>,
    /// Why the node that the request named should not be stopped now.
    pub reasons_not_to_stop: Vec<String>,
}

/// The state of a broker or a voter, as operators see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Active,
    /// The node has registered, and does not serve yet.
    Starting,
    /// The node was asked to stop.
    Stopped,
    /// The node has stopped sending heartbeats.
    Silent,
}

/// One node's roles, state and replica counts. The dashboard reads this type as JSON.
#[derive(Clone, Debug, Serialize)]
pub struct NodeHealth {
    pub id: NodeId,
    pub address: String,
    pub state: NodeState,
    pub broker: bool,
    /// The address of the node's controller listener, if the node is a voter.
    pub voter: Option<String>,
    pub draining: bool,
    pub replicas: u32,
    pub leaders: u32,
    pub out_of_sync: u32,
}

/// How many partitions are in each condition. A replica that a move is adding does not count as out of sync.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct PartitionCounts {
    pub total: u32,
    pub offline: u32,
    pub under_minimum: u32,
    /// Partitions that are under-replicated, and would refuse writes if one more replica left the ISR.
    pub at_minimum: u32,
    pub under_replicated: u32,
    pub moving: u32,
}

/// Whether a replica is out of the ISR. A replica that a move is adding does not count.
pub fn is_under_replicated(state: &PartitionState) -> bool {
    state.original_replicas().iter().any(|node| !state.isr.contains(node))
}

/// Every voter and broker, with replica counts of zero.
fn describe_nodes(image: &Image) -> BTreeMap<NodeId, NodeHealth> {
    let describe = |id: NodeId, address: &str, state| NodeHealth {
        id,
        address: address.into(),
        state,
        broker: image.nodes.contains_key(&id),
        voter: image.voters.get(&id).map(|voter| voter.address.clone()),
        draining: image.draining.contains(&id),
        replicas: 0,
        leaders: 0,
        out_of_sync: 0,
    };
    let voters = image.voters.iter().map(|(&id, voter)| {
        describe(id, &voter.address, if voter.is_live { NodeState::Active } else { NodeState::Silent })
    });
    let brokers = image.nodes.values().map(|node| {
        let state = match node.status {
            NodeStatus::Starting => NodeState::Starting,
            NodeStatus::Active => NodeState::Active,
            NodeStatus::Fenced => NodeState::Silent,
            NodeStatus::Leaving => NodeState::Stopped,
        };
        describe(node.id, &node.shards[0], state)
    });
    voters.chain(brokers).map(|node| (node.id, node)).collect()
}

/// Describes the partitions that match `predicate`, such as `3 partitions with no leader: a-0, a-1, b-0`. Returns
/// `None` if no partition matches.
fn describe_partitions(image: &Image, condition: &str, predicate: impl Fn(&PartitionState) -> bool) -> Option<String> {
    let found: Vec<PartitionId> =
        image.all_partitions().filter(|(_, state)| predicate(state)).map(|(id, _)| id).collect();
    let names =
        found.iter().take(MAX_NAMED_PARTITIONS).map(|id| format!("{}-{}", image.topics[&id.topic].name, id.index));
    let names: Vec<_> = names.chain((found.len() > MAX_NAMED_PARTITIONS).then(|| "...".into())).collect();
    let noun = if found.len() == 1 { "partition" } else { "partitions" };
    (!found.is_empty()).then(|| format!("{} {noun} {condition}: {}", found.len(), names.join(", ")))
}

/// Copies what a node's heartbeat says about its disk into the metadata, with an event for each change.
pub(super) fn record_disk_state(draft: &mut Draft, node: NodeId, is_full: bool) {
    if draft.image().full_disks.contains(&node) == is_full || draft.image().level < FeatureLevel(2) {
        return;
    }
    let (kind, reason, text) = match is_full {
        true => (EventKind::Alert, Reason::DiskFull, describe_full_disk(node)),
        false => (EventKind::Node, Reason::DiskFreed, format!("node {node}'s disk takes writes again")),
    };
    draft.push(Change::DiskFull(node, is_full));
    draft.record_event(None, Some(node), kind, reason, text);
}

fn describe_full_disk(node: NodeId) -> String {
    format!("node {node}'s disk is full, so the node refuses writes")
}

/// Computes the cluster's health. `controller` is the active controller, if one is known. `silent` are the brokers that
/// the metadata still shows as active, although they are known not to answer.
pub fn health(image: &Image, controller: Option<NodeId>, silent: &[NodeId]) -> Health {
    let mut nodes = describe_nodes(image);
    nodes.values_mut().filter(|node| silent.contains(&node.id)).for_each(|node| node.state = NodeState::Silent);
    let mut partitions = PartitionCounts::default();
    for (_, state) in image.all_partitions() {
        partitions.total += 1;
        partitions.offline += u32::from(state.leader.is_none());
        partitions.under_minimum += u32::from(!state.has_min_isr());
        partitions.at_minimum += u32::from(is_under_replicated(state) && state.isr.len() == state.min_isr as usize);
        partitions.under_replicated += u32::from(is_under_replicated(state));
        partitions.moving += u32::from(state.moving.is_some());
        for id in &state.replicas {
            let Some(node) = nodes.get_mut(id) else { continue };
            node.replicas += 1;
            node.leaders += u32::from(state.leader == Some(*id));
            node.out_of_sync += u32::from(!state.isr.contains(id) && !state.is_being_added(*id));
        }
    }
    let no_controller = "no controller is active, so this may be out of date; a majority of the voters must be running";
    let partition_problems = [
        describe_partitions(image, "with no leader", |state| state.leader.is_none()),
        describe_partitions(image, "below min.insync.replicas", |state| state.leader.is_some() && !state.has_min_isr()),
        describe_partitions(image, "with a damaged replica", |state| !state.damaged.is_empty()),
        describe_partitions(image, "short of a replica", |state| state.has_min_isr() && is_under_replicated(state)),
    ];
    let node_problems = nodes.values().filter_map(|node| match image.voters.get(&node.id) {
        _ if node.state != NodeState::Active => Some(format!("node {} is {}", node.id, json_name(node.state))),
        Some(voter) if !voter.is_live => Some(format!("node {} is not voting", node.id)),
        _ => None,
    });
    let requires_authentication = image.nodes.values().any(|node| node.requires_authentication);
    let unauthenticated = image.nodes.values().filter(|node| requires_authentication && !node.requires_authentication);
    let unauthenticated = unauthenticated
        .map(|node| format!("node {} lets anyone in, since it lacks authentication.enable=true", node.id));
    let problems = controller
        .is_none()
        .then(|| no_controller.to_owned())
        .into_iter()
        .chain(image.full_disks.iter().copied().map(describe_full_disk))
        .chain(partition_problems.into_iter().flatten());
    Health {
        controller,
        problems: problems.chain(unauthenticated).chain(node_problems).collect(),
        nodes: nodes.into_values().collect(),
        partitions,
        possible_losses: image.possible_losses(),
        throttle: image.move_send_and_receive_rates(None).into_iter().min().unwrap_or(0),
        reasons_not_to_stop: Vec::new(),
    }
}

/// Why `node` should not be stopped now. Another replica counts only if `is_available` holds for its node, because a
/// silent node stays in the ISR until it is fenced.
pub(super) fn reasons_not_to_stop(
    image: &Image,
    voters: &Voters,
    node: NodeId,
    is_available: impl Fn(NodeId) -> bool,
) -> Result<Vec<String>, Refusal> {
    if !image.nodes.contains_key(&node) && !image.controllers.contains(&node) && !image.removed.contains(&node) {
        return Err(Refusal::new(ErrorCode::ResourceNotFound, format!("there is no node {node}")));
    }
    let remaining_in_sync =
        |state: &PartitionState| state.isr.iter().filter(|&&other| other != node && is_available(other)).count();
    let is_needed = |state: &PartitionState, minimum: u32| {
        (image.is_active(node) && state.replicas.contains(&node) || state.is_election_candidate(node))
            && remaining_in_sync(state) < minimum as usize
    };
    let remaining_voters = voters.iter().filter(|&(&other, voter)| other != node && voter.is_live).count();
    let has_vote = voters.get(&node).is_some_and(|voter| voter.is_live);
    let reasons_not_to_stop = [
        describe_partitions(image, "would have no leader", |state| is_needed(state, 1)),
        describe_partitions(image, "would be below min.insync.replicas", |state| {
            remaining_in_sync(state) > 0 && is_needed(state, state.min_isr)
        }),
        (has_vote && 2 * remaining_voters <= voters.len())
            .then(|| format!("only {remaining_voters} of the {} controller voters would be left", voters.len())),
    ];
    Ok(reasons_not_to_stop.into_iter().flatten().collect())
}
