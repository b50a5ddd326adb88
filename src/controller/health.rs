//! How well the cluster is, and whether it can spare a node, from the metadata alone.

use std::collections::BTreeMap;

use crate::metadata::{Image, NodeStatus, PartitionState, Voters, json_name};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{NodeId, PartitionId};
use serde::Serialize;

const MOST_NAMED: usize = 5;

/// How well the cluster is, as one image of its metadata shows it.
#[derive(Clone, Debug)]
pub struct Health {
    /// The active controller, if there is one.
    pub controller: Option<NodeId>,
    /// The brokers and the voters, in order of id.
    pub nodes: Vec<NodeHealth>,
    pub partitions: PartitionCounts,
    /// How many elections may have lost committed records.
    pub possible_losses: u64,
    /// Bytes a second that a node may move, unless that node has a rate of its own.
    pub throttle: u64,
    /// What is wrong, in sentences, the worst first.
    pub problems: Vec<String>,
    /// Why the node that the request named should not be stopped now.
    pub reasons_not_to_stop: Vec<String>,
}

/// Whether a broker or a voter serves, as an operator is shown it.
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

/// One node's part in the cluster. The dashboard reads it as JSON.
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

/// A replica that a move is adding is not missed.
pub fn is_under_replicated(state: &PartitionState) -> bool {
    state.original_replicas().iter().any(|node| !state.isr.contains(node))
}

fn nodes(image: &Image) -> BTreeMap<NodeId, NodeHealth> {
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

/// Such as `3 partitions are offline: a-0, a-1, b-0`. `None` if there are none.
fn listed(image: &Image, what: &str, holds: impl Fn(&PartitionState) -> bool) -> Option<String> {
    let found: Vec<PartitionId> = image.all_partitions().filter(|(_, state)| holds(state)).map(|(id, _)| id).collect();
    let names = found.iter().take(MOST_NAMED).map(|id| format!("{}-{}", image.topics[&id.topic].name, id.index));
    let names: Vec<_> = names.chain((found.len() > MOST_NAMED).then(|| "...".into())).collect();
    let noun = if found.len() == 1 { "partition" } else { "partitions" };
    (!found.is_empty()).then(|| format!("{} {noun} {what}: {}", found.len(), names.join(", ")))
}

/// `controller` is the active one, if that is known.
pub fn health(image: &Image, controller: Option<NodeId>) -> Health {
    let (mut nodes, mut partitions) = (nodes(image), PartitionCounts::default());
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
    let of_partitions = [
        listed(image, "with no leader", |state| state.leader.is_none()),
        listed(image, "below min.insync.replicas", |state| state.leader.is_some() && !state.has_min_isr()),
        listed(image, "with a damaged replica", |state| !state.damaged.is_empty()),
        listed(image, "short of a replica", |state| state.has_min_isr() && is_under_replicated(state)),
    ];
    let of_nodes = nodes.values().filter_map(|node| match image.voters.get(&node.id) {
        _ if node.state != NodeState::Active => Some(format!("node {} is {}", node.id, json_name(node.state))),
        Some(voter) if !voter.is_live => Some(format!("node {} is not voting", node.id)),
        _ => None,
    });
    let requires_authentication = image.nodes.values().any(|node| node.requires_authentication);
    let open = image.nodes.values().filter(|node| requires_authentication && !node.requires_authentication);
    let open = open.map(|node| format!("node {} lets anyone in, since it lacks authentication.enable=true", node.id));
    let problems =
        controller.is_none().then(|| no_controller.to_owned()).into_iter().chain(of_partitions.into_iter().flatten());
    Health {
        controller,
        problems: problems.chain(open).chain(of_nodes).collect(),
        nodes: nodes.into_values().collect(),
        partitions,
        possible_losses: image.possible_losses(),
        throttle: image.move_rates(None).into_iter().min().unwrap_or(0),
        reasons_not_to_stop: Vec::new(),
    }
}

/// Why the node should not stop now. A node counts as there only if `is_heard`, which is sooner than its fencing.
pub(super) fn reasons_not_to_stop(
    image: &Image,
    voters: &Voters,
    node: NodeId,
    is_heard: impl Fn(NodeId) -> bool,
) -> Result<Vec<String>, Refusal> {
    if !image.nodes.contains_key(&node) && !image.controllers.contains(&node) && !image.removed.contains(&node) {
        return Err(Refusal::new(ErrorCode::ResourceNotFound, format!("there is no node {node}")));
    }
    let left = |state: &PartitionState| state.isr.iter().filter(|&&other| other != node && is_heard(other)).count();
    let is_needed = |state: &PartitionState, least: u32| {
        (image.is_active(node) && state.replicas.contains(&node) || state.is_election_candidate(node))
            && left(state) < least as usize
    };
    let voting = voters.iter().filter(|&(&other, voter)| other != node && voter.is_live).count();
    let has_vote = voters.get(&node).is_some_and(|voter| voter.is_live);
    let reasons_not_to_stop = [
        listed(image, "would have no leader", |state| is_needed(state, 1)),
        listed(image, "would be below min.insync.replicas", |state| left(state) > 0 && is_needed(state, state.min_isr)),
        (has_vote && 2 * voting <= voters.len())
            .then(|| format!("only {voting} of the {} controller voters would be left", voters.len())),
    ];
    Ok(reasons_not_to_stop.into_iter().flatten().collect())
}
