//! Starting and cancelling moves of replicas (Kafka's partition reassignments), and removing nodes. A move finishes
//! without a request, in [`Draft::edit_partition`].

use std::collections::BTreeSet;

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{NodeId, PartitionId};

use super::admin::{MAX_REPLICAS, check_factor, check_replicas, topic_overrides};
use super::balance::{self, Targets};
use super::draft::Cause;
use super::{Draft, Move, MovePlan};
use crate::metadata::{Change, EventKind, Image, PartitionState, Reason};

impl Image {
    fn find_partition(&self, topic: &str, index: u32) -> Result<(PartitionId, &PartitionState), Refusal> {
        let id = PartitionId { topic: self.find_topic(topic)?.id, index };
        let missing = || Refusal::new(ErrorCode::UnknownTopicOrPartition, format!("{topic} has no partition {index}"));
        Ok((id, self.partition(id).ok_or_else(missing)?))
    }

    /// Describes a move to the nodes in `to`. Without `to`, describes the move that is under way.
    fn describe_move(&self, id: PartitionId, to: Option<&[NodeId]>) -> Option<Move> {
        let topic = self.topics.get(&id.topic)?;
        let state = self.partition(id)?;
        let to = to.unwrap_or(state.target_replicas());
        let nodes: BTreeSet<NodeId> = state.replicas.iter().chain(to).copied().collect();
        Some(Move {
            topic: topic.name.to_string(),
            partition: id,
            from: state.original_replicas().to_vec(),
            to: to.to_vec(),
            leader: state.leader,
            shards: nodes.into_iter().map(|node| (node, self.shard_on(node, id))).collect(),
        })
    }
}

pub fn moves_under_way(image: &Image) -> Vec<Move> {
    image.moving.iter().filter_map(|&id| image.describe_move(id, None)).collect()
}

/// Checks the replicas that an operator chose for each partition.
fn check_targets(image: &Image, requested: Vec<(String, u32, Vec<NodeId>)>) -> Result<Targets, Refusal> {
    let mut targets = Targets::new();
    for (topic, index, to) in requested {
        let (id, state) = image.find_partition(&topic, index)?;
        check_replicas(image, index, &to, &state.replicas)?;
        topic_overrides(image, &image.find_topic(&topic)?.overrides, &[], to.len())?;
        let problem = match state.replicas.iter().chain(&to).collect::<BTreeSet<_>>().len() {
            count if count > 2 * MAX_REPLICAS => "has too many replicas already; let its move finish",
            _ if targets.insert(id, to).is_some() => "is named twice",
            _ => continue,
        };
        return Err(Refusal::new(ErrorCode::InvalidReplicaAssignment, format!("{topic}-{index} {problem}")));
    }
    Ok(targets)
}

/// Carries out a plan, and returns the moves that it started.
pub(super) fn reassign(draft: &mut Draft, plan: MovePlan, throttle: Option<u64>) -> Result<Vec<Move>, Refusal> {
    if throttle.is_some_and(|rate| !(1..=i64::MAX as u64).contains(&rate)) {
        return Err(Refusal::new(
            ErrorCode::InvalidRequest,
            "the throttle must be at least 1 byte a second, and below 2^63",
        ));
    }
    let image = &draft.image().clone();
    let mut targets = Targets::new();
    match plan {
        MovePlan::Partitions(requested) => targets = check_targets(image, requested)?,
        MovePlan::Factor { topic, factor } => {
            let topic = image.find_topic(&topic)?;
            check_factor(image, factor as usize)?;
            topic_overrides(image, &topic.overrides, &[], factor as usize)?;
            targets = balance::change_factor(image, topic, factor as usize)?;
        }
        MovePlan::Rebalance => targets = balance::rebalance(image),
        MovePlan::Drain(node) => {
            image.find_node(node)?;
            targets = balance::drain(image, node)?;
            set_draining(draft, node, true);
        }
        MovePlan::Undrain(node) => {
            image.find_node(node)?;
            set_draining(draft, node, false);
            let removes_node =
                |id: &&PartitionId| image.partition(**id).is_some_and(|state| state.removing().contains(&node));
            image.moving.iter().filter(removes_node).for_each(|&id| drop(cancel_move(draft, id)));
        }
        // A move that cannot be cancelled stays under way. The caller finds it in the list of moves.
        MovePlan::Cancel(None) => image.moving.iter().for_each(|&id| drop(cancel_move(draft, id))),
        MovePlan::Cancel(Some((topic, index))) => cancel_move(draft, image.find_partition(&topic, index)?.0)?,
    }
    targets.retain(|&id, to| image.partition(id).is_some_and(|state| state.target_replicas() != to));
    let started = targets.iter().filter_map(|(&id, to)| image.describe_move(id, Some(to))).collect();
    let targets: Vec<_> = targets.into_iter().collect();
    for topic_targets in targets.chunk_by(|(previous, _), (next, _)| previous.topic == next.topic) {
        let min_in_sync = image.topic_settings(&image.topics[&topic_targets[0].0.topic].overrides).min_in_sync;
        for (id, to) in topic_targets {
            let text = format!("{} is to move to {to:?}", draft.partition_name(*id));
            draft.record_event(Some(*id), None, EventKind::Move, Reason::Requested, text);
            let cause = |_| Cause::new(Reason::Requested, "a move was asked for");
            draft.edit_partition(*id, cause, |state| state.begin_move(to.clone(), min_in_sync));
        }
    }
    if throttle.is_some() {
        draft.push(Change::Throttle(throttle));
    }
    Ok(started)
}

fn set_draining(draft: &mut Draft, node: NodeId, is_draining: bool) {
    if draft.image().draining.contains(&node) != is_draining {
        let (reason, verb) = if is_draining { (Reason::Requested, "is") } else { (Reason::Cancelled, "is no longer") };
        draft.push(Change::Draining(node, is_draining));
        draft.record_event(None, Some(node), EventKind::Node, reason, format!("node {node} {verb} being drained"));
    }
}

/// Cancels a partition's move. Fails if that could lose committed records, unless the topic allows unclean elections.
fn cancel_move(draft: &mut Draft, id: PartitionId) -> Result<(), Refusal> {
    let image = draft.image();
    let name = draft.partition_name(id);
    let Some(state) = image.partition(id).filter(|state| state.moving.is_some()) else {
        return Err(Refusal::new(ErrorCode::NoReassignmentInProgress, format!("{name} is not being moved")));
    };
    if !state.can_cancel_move() && !image.topic_settings(&image.topics[&id.topic].overrides).unclean_election {
        let message =
            format!("the move of {name} cannot be cancelled, because too few of its old replicas are in sync");
        return Err(Refusal::new(ErrorCode::InvalidReplicaAssignment, message));
    }
    let text = format!("{name} stays on {:?}", state.original_replicas());
    draft.edit_partition(id, |_| Cause::new(Reason::Cancelled, "its move was cancelled"), PartitionState::cancel_move);
    draft.record_event(Some(id), None, EventKind::Move, Reason::Cancelled, text);
    Ok(())
}

/// Removes a node from the cluster permanently. The node must not be a voter, and must hold no replicas.
pub(super) fn remove_node(draft: &mut Draft, node: NodeId) -> Result<(), Refusal> {
    let image = draft.image();
    if image.removed.contains(&node) {
        return Ok(());
    }
    if !image.controllers.contains(&node) {
        image.find_node(node)?;
    }
    if image.voters.contains_key(&node) {
        let message = format!("node {node} is a controller voter; replace it in that role first");
        return Err(Refusal::new(ErrorCode::PolicyViolation, message));
    }
    if let Some(&partition) = draft.partitions_where(|state| state.replicas.contains(&node)).first() {
        let message = format!(
            "node {node} still holds replicas, such as one of {}; drain it first",
            draft.partition_name(partition)
        );
        return Err(Refusal::new(ErrorCode::ReassignmentInProgress, message));
    }
    draft.push(Change::RemoveNode(node));
    draft.record_event(
        None,
        Some(node),
        EventKind::Node,
        Reason::Removed,
        format!("node {node} was removed from the cluster"),
    );
    Ok(())
}
