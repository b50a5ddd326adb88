//! Carrying out an operator's request. Topics, settings and elections are handled here, and the other kinds of change
//! in `moves.rs` and `accounts.rs`. A request is checked in full before it changes anything.

use std::collections::BTreeSet;
use std::sync::Arc;

use abreast_config::{ClusterSettings, GroupSettings, Overrides, Scope};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{NodeId, PartitionId, TopicId};

use super::draft::Cause;
use super::{AdminChange, AdminRequest, Controller, Draft, GroupEdits, Move, accounts, election, moves, placement};
use crate::metadata::{
    Change, FeatureLevel, Image, MAX_GROUP_NAME_LEN, PartitionState, Reason, Topic, check_topic_name, quoted,
};

pub const MAX_TOPIC_PARTITIONS: u32 = 10_000;
pub const MAX_CLUSTER_PARTITIONS: usize = 100_000;
pub(super) const MAX_REPLICAS: usize = 32;
const MAX_GROUPS_WITH_SETTINGS: usize = 10_000;

/// New values by the name of the setting. A setting without a value goes back to its default.
pub(super) type Edits = [(String, Option<String>)];

/// Carries out an operator's request, and returns the moves that it began.
///
/// The request is first decided on a copy of the draft. If any resulting change needs a higher feature level than the
/// cluster has, the request is refused and the draft stays as it was.
pub(super) fn administer(
    controller: &Controller,
    draft: &mut Draft,
    request: AdminRequest,
) -> Result<Vec<Move>, Refusal> {
    let mut trial = draft.fork();
    let outcome = decide(controller, &mut trial, request.token, request.change);
    trial.check_level()?;
    if !request.dry_run {
        // Even after an error: an election keeps the leaders that it found, and reports the partitions that have none.
        draft.merge(trial);
    }
    outcome
}

/// Makes the change, unless `token` shows that the request is a retry of one that succeeded.
fn decide(controller: &Controller, draft: &mut Draft, token: u64, change: AdminChange) -> Result<Vec<Move>, Refusal> {
    let mut started = Vec::new();
    if draft.image().tokens.contains(&token) {
        return Ok(started);
    }
    match change {
        AdminChange::CreateTopic { name, partitions, replication_factor, assignment, settings } => {
            create_topic(draft, &name, partitions, replication_factor, assignment, &settings)?;
        }
        AdminChange::AlterTopic { name, partitions, assignment, settings } => {
            super::mirror::check_alterable(draft.image(), &name, partitions.is_some() || !assignment.is_empty())?;
            alter_topic(draft, &name, partitions, assignment, &settings)?
        }
        AdminChange::DeleteTopic { .. } if !draft.image().cluster_settings().delete_topics => {
            return Err(Refusal::new(ErrorCode::TopicDeletionDisabled, "the cluster has delete.topic.enable=false"));
        }
        AdminChange::DeleteTopic { name, id } => match draft.image().find_topic(&name)?.id {
            found if id.is_none_or(|id| id == found) => draft.push(Change::DeleteTopic(found)),
            _ => return Err(Refusal::new(ErrorCode::UnknownTopicId, "the topic has been deleted and created again")),
        },
        AdminChange::AlterCluster { settings } => {
            let settings = apply_edits(Scope::Cluster, &draft.image().settings, &settings)?;
            let checked = ClusterSettings::check(&[&settings, &draft.image().file_settings]);
            checked.map_err(|error| Refusal::new(ErrorCode::InvalidConfig, error))?;
            draft.push(Change::Settings(settings));
            apply_min_isr(draft, None);
        }
        AdminChange::Elect { topic, partition, unclean } => {
            elect(controller, draft, topic.as_deref(), partition, unclean)?
        }
        AdminChange::AlterNode { node, settings } => alter_node(draft, node, &settings)?,
        AdminChange::Reassign { plan, throttle } => started = moves::reassign(draft, plan, throttle)?,
        AdminChange::RemoveNode { node } => moves::remove_node(draft, node)?,
        // The Raft membership was changed before the request reached the pipeline.
        AdminChange::SetVoters { .. } => {}
        AdminChange::AlterAcls { add, remove } => accounts::alter_acls(draft, add, remove)?,
        AdminChange::AlterUser { name, set, delete } => accounts::alter_user(draft, &name, set, &delete)?,
    }
    draft.push(Change::Token(token));
    Ok(started)
}

/// Checks the edits, and returns `old` with the edits applied.
pub(super) fn apply_edits(scope: Scope, old: &Overrides, edits: &Edits) -> Result<Overrides, Refusal> {
    let invalid = |error| Refusal::new(ErrorCode::InvalidConfig, error);
    let mut new = old.clone();
    for (name, value) in edits {
        match value {
            Some(value) => {
                new.extend([scope.check(name, value).map(|(name, value)| (name.to_owned(), value)).map_err(invalid)?])
            }
            None => drop(new.remove(scope.name_of(Scope::find(&[scope], name).map_err(invalid)?.1))),
        }
    }
    Ok(new)
}

/// Returns a topic's settings with the edits applied. Fails if the topic's own `min.insync.replicas` is above `factor`.
///
/// A console that copies a topic sends back every value that was described to it, also the defaults. Those are never refused.
pub(super) fn topic_overrides(
    image: &Image,
    old: &Overrides,
    edits: &Edits,
    factor: usize,
) -> Result<Overrides, Refusal> {
    let mut overrides = apply_edits(Scope::Topic, old, edits)?;
    for setting in Scope::Topic.settings().filter(|setting| FeatureLevel(setting.level) > image.level) {
        overrides.retain(|name, value| name != setting.name || Some(value.as_str()) != setting.default);
    }
    let [min_in_sync, inherited] =
        [&overrides, &Overrides::new()].map(|overrides| image.topic_settings(overrides).min_in_sync);
    if min_in_sync != inherited && min_in_sync as usize > factor {
        let message = format!("min.insync.replicas is {min_in_sync}, above the topic's replication factor of {factor}");
        return Err(Refusal::new(ErrorCode::InvalidConfig, message));
    }
    Ok(overrides)
}

fn alter_node(draft: &mut Draft, node: NodeId, edits: &Edits) -> Result<(), Refusal> {
    draft.image().find_node(node)?;
    let old = draft.image().node_settings.get(&node).cloned().unwrap_or_default();
    let settings = apply_edits(Scope::Cluster, &old, edits)?;
    if let Some(name) = settings.keys().find(|name| !ClusterSettings::PER_NODE.contains(&name.as_str())) {
        let message = format!("{name} is the same on every node; change it for the whole cluster");
        return Err(Refusal::new(ErrorCode::InvalidConfig, message));
    }
    draft.push(Change::NodeSettings(node, settings));
    Ok(())
}

pub(super) fn alter_group(
    draft: &mut Draft,
    GroupEdits { group, settings, dry_run }: GroupEdits,
) -> Result<(), Refusal> {
    let image = draft.image();
    image.require_level(FeatureLevel(2), "a group's own setting")?;
    if !(1..=MAX_GROUP_NAME_LEN).contains(&group.len()) {
        let message = format!("a group's name has from 1 to {MAX_GROUP_NAME_LEN} bytes");
        return Err(Refusal::new(ErrorCode::InvalidRequest, message));
    }
    let old = image.group_overrides.get(&*group);
    let new = apply_edits(Scope::Group, old.unwrap_or(&Overrides::new()), &settings)?;
    let checked =
        GroupSettings::resolve(&[&new, &image.settings, &image.file_settings]).check(&new, &image.cluster_settings());
    checked.map_err(|error| Refusal::new(ErrorCode::InvalidConfig, error))?;
    if old.is_none() && !new.is_empty() && image.group_overrides.len() >= MAX_GROUPS_WITH_SETTINGS {
        let message = format!("at most {MAX_GROUPS_WITH_SETTINGS} groups can have settings of their own");
        return Err(Refusal::new(ErrorCode::PolicyViolation, message));
    }
    if !dry_run {
        draft.push(Change::GroupSettings(group.into(), new));
    }
    Ok(())
}

/// Checks that a topic with `existing` partitions may grow to `requested` partitions.
fn check_partition_count(image: &Image, existing: usize, requested: usize) -> Result<(), Refusal> {
    let total =
        image.topics.values().map(|topic| topic.partitions.len()).sum::<usize>() + requested.saturating_sub(existing);
    let message = if !(1..=MAX_TOPIC_PARTITIONS as usize).contains(&requested) {
        format!("a topic has from 1 to {MAX_TOPIC_PARTITIONS} partitions, not {requested}")
    } else if requested <= existing {
        format!("the topic's number of partitions is {existing}, and can only grow")
    } else if total > MAX_CLUSTER_PARTITIONS {
        format!("the cluster would have {total} partitions, and the limit is {MAX_CLUSTER_PARTITIONS}")
    } else {
        return Ok(());
    };
    Err(Refusal::new(ErrorCode::InvalidPartitions, message))
}

pub(super) fn check_factor(image: &Image, factor: usize) -> Result<(), Refusal> {
    let message = match image.assignable_nodes().count() {
        nodes if factor > nodes => {
            format!("the replication factor is {factor}, and the number of nodes that hold partitions is {nodes}")
        }
        _ if !(1..=MAX_REPLICAS).contains(&factor) => {
            format!("the replication factor is from 1 to {MAX_REPLICAS}, not {factor}")
        }
        _ => return Ok(()),
    };
    Err(Refusal::new(ErrorCode::InvalidReplicationFactor, message))
}

/// Checks an operator's assignment of `count` partitions. The first `existing` partitions are not new, so their
/// replicas are not checked.
fn check_assignment(
    image: &Image,
    assignment: &[Vec<NodeId>],
    existing: usize,
    count: usize,
    factor: usize,
) -> Result<(), Refusal> {
    let invalid = |message: String| Err(Refusal::new(ErrorCode::InvalidReplicaAssignment, message));
    if assignment.len() != count {
        return invalid(format!("the number of partitions is {count}, and the assignment lists {}", assignment.len()));
    }
    for (index, replicas) in assignment.iter().enumerate().skip(existing) {
        if replicas.len() != factor || factor == 0 {
            return invalid(format!(
                "each partition needs {1} replicas, and partition {index} has {0}",
                replicas.len(),
                factor.max(1)
            ));
        }
        check_replicas(image, index as u32, replicas, &[])?;
    }
    Ok(())
}

/// Checks the replicas of one partition. A draining node is allowed only if it is in `current`, the nodes that already
/// hold the partition.
pub(super) fn check_replicas(
    image: &Image,
    index: u32,
    replicas: &[NodeId],
    current: &[NodeId],
) -> Result<(), Refusal> {
    let is_draining = |node: &&NodeId| image.draining.contains(node) && !current.contains(node);
    let problem = if let Some(node) = replicas.iter().find(|node| !image.nodes.contains_key(node)) {
        format!("names node {node}, and the nodes are {:?}", image.nodes.keys())
    } else if let Some(node) = replicas.iter().find(is_draining) {
        format!("names node {node}, which is being drained")
    } else if replicas.iter().collect::<BTreeSet<_>>().len() != replicas.len() {
        "names a node twice".into()
    } else if !(1..=MAX_REPLICAS).contains(&replicas.len()) {
        format!("has {} replicas, and may have from 1 to {MAX_REPLICAS}", replicas.len())
    } else {
        return Ok(());
    };
    Err(Refusal::new(ErrorCode::InvalidReplicaAssignment, format!("partition {index} {problem}")))
}

pub(super) fn create_topic(
    draft: &mut Draft,
    name: &str,
    partitions: Option<u32>,
    factor: Option<u32>,
    mut assignment: Vec<Vec<NodeId>>,
    settings: &Edits,
) -> Result<(), Refusal> {
    let image = draft.image();
    check_topic_name(name)?;
    if image.topic_named(name).is_some() {
        return Err(Refusal::new(ErrorCode::TopicAlreadyExists, format!("there is already a topic {}", quoted(name))));
    }
    let defaults = image.cluster_settings();
    let (implied_count, implied_factor) = match assignment.first() {
        Some(replicas) => (assignment.len(), replicas.len()),
        None => (defaults.partitions as usize, defaults.replication_factor as usize),
    };
    let count = partitions.map_or(implied_count, |count| count as usize);
    let factor = factor.map_or(implied_factor, |factor| factor as usize);
    check_partition_count(image, 0, count)?;
    if !assignment.is_empty() {
        check_assignment(image, &assignment, 0, count, factor)?;
    }
    check_factor(image, factor)?;
    let overrides = topic_overrides(image, &Overrides::new(), settings, factor)?;
    if assignment.is_empty() {
        assignment = placement::assign_replicas(image, 0..count as u32, factor, None);
    }
    let id = TopicId(image.last_topic.0 + 1);
    draft.push(Change::Topic { id, name: name.into(), overrides });
    add_partitions(draft, id, assignment);
    Ok(())
}

pub(super) fn alter_topic(
    draft: &mut Draft,
    name: &str,
    partitions: Option<u32>,
    mut assignment: Vec<Vec<NodeId>>,
    settings: &Edits,
) -> Result<(), Refusal> {
    let image = draft.image();
    let topic = image.find_topic(name)?.clone();
    let existing = topic.partitions.len();
    let first = topic.partitions[0].target_replicas();
    let fewest_replicas = topic.partitions.iter().map(|state| state.target_replicas().len()).min().unwrap_or(0);
    let overrides = topic_overrides(image, &topic.overrides, settings, fewest_replicas)?;
    if let Some(count) = partitions.map(|count| count as usize).or((!assignment.is_empty()).then_some(assignment.len()))
    {
        check_partition_count(image, existing, count)?;
        if assignment.is_empty() {
            check_factor(image, first.len())?;
            assignment = placement::assign_replicas(image, existing as u32..count as u32, first.len(), Some(first[0]));
        } else {
            check_assignment(image, &assignment, existing, count, first.len())?;
            if !assignment.drain(..existing).eq(topic.partitions.iter().map(|state| state.replicas.clone())) {
                let message = "the assignment must begin with the topic's partitions as they are";
                return Err(Refusal::new(ErrorCode::InvalidReplicaAssignment, message));
            }
        }
    }
    draft.push(Change::Topic { id: topic.id, name: topic.name.clone(), overrides });
    apply_min_isr(draft, Some(topic.id));
    add_partitions(draft, topic.id, assignment);
    Ok(())
}

fn add_partitions(draft: &mut Draft, topic: TopicId, assignment: Vec<Vec<NodeId>>) {
    let Some(existing) = draft.image().topics.get(&topic) else { return };
    let min_in_sync = draft.image().topic_settings(&existing.overrides).min_in_sync;
    let leader_epoch = super::recovery::first_leader_epoch(draft.image(), topic);
    for (replicas, index) in assignment.into_iter().zip(existing.partitions.len() as u32..) {
        let state = PartitionState {
            leader_epoch,
            ..PartitionState::new(replicas, min_in_sync, |node| draft.image().is_active(node))
        };
        draft.push(Change::Partition(PartitionId { topic, index }, Arc::new(state)));
    }
}

/// Copies `min.insync.replicas` into the partitions of the topic `only`, or of all topics.
pub(super) fn apply_min_isr(draft: &mut Draft, only: Option<TopicId>) {
    let image = draft.image().clone();
    for topic in image.topics.values().filter(|topic| only.is_none_or(|id| id == topic.id)) {
        let min_in_sync = image.topic_settings(&topic.overrides).min_in_sync;
        for (id, _) in topic.all_partitions() {
            draft.edit_partition(
                id,
                |_| Cause::new(Reason::Settings, "min.insync.replicas changed"),
                |state| state.set_min_isr(min_in_sync),
            );
        }
    }
}

/// Runs a preferred or an unclean election for each partition that matches `topic` and `index`.
fn elect(
    controller: &Controller,
    draft: &mut Draft,
    topic: Option<&str>,
    index: Option<u32>,
    unclean: bool,
) -> Result<(), Refusal> {
    let topics = match topic {
        Some(name) => vec![draft.image().find_topic(name)?],
        None => draft.image().topics.values().collect(),
    };
    let partitions_of = |topic: &Topic| {
        let id = topic.id;
        let count = topic.partitions.len() as u32;
        let indexes = index.map_or(0..count, |index| index..count.min(index.saturating_add(1)));
        indexes.map(move |index| PartitionId { topic: id, index })
    };
    let mut chosen: Vec<_> = topics.into_iter().flat_map(partitions_of).collect();
    if let (Some(index), true) = (index, chosen.is_empty()) {
        return Err(Refusal::new(ErrorCode::UnknownTopicOrPartition, format!("there is no partition {index}")));
    }
    if !unclean {
        chosen.into_iter().for_each(|id| election::elect_preferred(draft, id));
        return Ok(());
    }
    chosen.retain(|&id| !controller.log_reports.elect(draft, id, election::UncleanElection::ByOperator));
    match chosen.first() {
        None => Ok(()),
        Some(&id) => {
            let message = format!(
                "{} still has no leader: no replica is alive, or a replica's node is still starting",
                draft.partition_name(id)
            );
            Err(Refusal::new(ErrorCode::EligibleLeadersNotAvailable, message))
        }
    }
}
