//! Turns a surviving voter's metadata into the first metadata of a new quorum. This is pure.
//!
//! The survivor may lack the latest changes. So no replica counts as complete, and every number that those changes may have
//! given out is skipped.

use std::collections::BTreeSet;
use std::sync::Arc;

use abreast_record::{ClusterId, LeaderEpoch, NodeId, PartitionId, TopicId};

use crate::metadata::{
    Change, Event, EventKind, FeatureLevel, Image, NodeInfo, NodeStatus, PartitionState, Reason, Recovery, VoterInfo,
};

/// How many topic ids, leader epochs and blocks of producer ids are skipped.
const SKIPPED: u32 = 100_000;

/// What the operator has said about the failure.
pub struct Loss {
    pub former_cluster: ClusterId,
    pub survivor: NodeId,
    /// The address of the survivor's controller listener.
    pub address: String,
    pub lost: BTreeSet<NodeId>,
    /// The lost nodes will return with blank disks, and are to get their replicas back.
    pub keeps_replicas: bool,
    /// In Unix milliseconds.
    pub time: i64,
}

/// What a partition's surviving replicas may lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outlook {
    /// A survivor was in sync, as far as the metadata shows. The survivor with the best log will lead.
    InSync,
    /// Only replicas that were out of sync have survived. The partition stays offline until an unclean election.
    Behind,
    /// No replica has survived.
    Gone,
}

fn recover_partition(old: &PartitionState, loss: &Loss) -> (PartitionState, Outlook) {
    let survivors: Vec<_> = old.replicas.iter().copied().filter(|node| !loss.lost.contains(node)).collect();
    let mut state = old.clone();
    state.last_complete = survivors.iter().copied().filter(|&node| old.is_election_candidate(node)).collect();
    let outlook = match () {
        () if survivors.is_empty() => Outlook::Gone,
        () if state.last_complete.is_empty() => Outlook::Behind,
        () => Outlook::InSync,
    };
    state.leader = None;
    state.leader_epoch = LeaderEpoch(old.leader_epoch.0.saturating_add(SKIPPED));
    [&mut state.isr, &mut state.elr, &mut state.intact].into_iter().for_each(Vec::clear);
    if !loss.keeps_replicas && !survivors.is_empty() && survivors != old.replicas {
        state.moving = None;
        state.set_replicas(survivors);
        state.set_min_isr(old.min_isr);
    }
    (state, outlook)
}

/// The leader epoch of a partition that is added to a topic. Lost changes may have added it before, and a node may still have
/// that log. Its records must not have the same epochs as new ones, or replicas could differ unnoticed.
pub(super) fn first_leader_epoch(image: &Image, topic: TopicId) -> LeaderEpoch {
    LeaderEpoch(if image.may_lack_changes_to(topic) {
        SKIPPED.saturating_mul(image.recoveries.len() as u32)
    } else {
        0
    })
}

/// Returns the new metadata, and the outlook of each partition.
pub fn recover(old: &Image, loss: &Loss) -> (Image, Vec<(PartitionId, Outlook)>) {
    let mut image = old.clone();
    let mut outlooks = Vec::new();
    image.apply_change(&Change::Level(FeatureLevel(2)));
    for node in old.nodes.values() {
        image.apply_change(&Change::Node(NodeInfo { status: NodeStatus::Fenced, ..node.clone() }));
    }
    for (id, state) in old.all_partitions() {
        let (state, outlook) = recover_partition(state, loss);
        image.apply_change(&Change::Partition(id, Arc::new(state)));
        outlooks.push((id, outlook));
    }
    image.apply_change(&Change::Voters(
        [(loss.survivor, VoterInfo { address: loss.address.clone(), is_live: true })].into(),
    ));
    image.last_producer_block += u64::from(SKIPPED);
    image.last_topic = TopicId(old.last_topic.0 + u64::from(SKIPPED));
    let unknown_topics = TopicId(old.last_topic.0 + 1)..=image.last_topic;
    image.recoveries.push_back(Recovery { former_cluster: loss.former_cluster, unknown_topics });
    let lost: Vec<_> = loss.lost.iter().map(NodeId::to_string).collect();
    let text = format!(
        "the quorum was recovered from node {}'s metadata, without the nodes {}",
        loss.survivor,
        lost.join(", ")
    );
    let node = Some(loss.survivor);
    let event =
        Event { time: loss.time, partition: None, node, kind: EventKind::Voter, reason: Reason::Requested, text };
    image.apply_change(&Change::Event(Arc::new(event)));
    image.version += 1;
    (image, outlooks)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loss(keeps_replicas: bool) -> Loss {
        let lost = [NodeId(2), NodeId(3)].into();
        Loss {
            former_cluster: ClusterId(1),
            survivor: NodeId(1),
            address: String::new(),
            lost,
            keeps_replicas,
            time: 0,
        }
    }

    fn recovered(replicas: &[u32], active: &[u32], keeps_replicas: bool) -> (Vec<u32>, Vec<u32>, u32, Outlook) {
        let old =
            PartitionState::new(replicas.iter().copied().map(NodeId).collect(), 2, |node| active.contains(&node.0));
        let (state, outlook) = recover_partition(&old, &loss(keeps_replicas));
        assert!(state.leader.is_none() && state.isr.is_empty() && state.elr.is_empty());
        let numbers = |nodes: &[NodeId]| nodes.iter().map(|node| node.0).collect();
        (numbers(&state.replicas), numbers(&state.last_complete), state.min_isr, outlook)
    }

    #[test]
    fn only_a_survivor_that_was_in_sync_can_be_elected() {
        assert_eq!(recovered(&[2, 1, 3], &[1, 2, 3], false), (vec![1], vec![1], 1, Outlook::InSync));
        assert_eq!(recovered(&[2, 1, 3], &[1, 2, 3], true), (vec![2, 1, 3], vec![1], 2, Outlook::InSync));
        assert_eq!(recovered(&[2, 1, 3], &[2, 3], false), (vec![1], vec![], 1, Outlook::Behind));
        assert_eq!(recovered(&[2, 3], &[2, 3], false), (vec![2, 3], vec![], 2, Outlook::Gone));
    }

    #[test]
    fn a_topic_that_the_survivor_never_heard_of_is_neither_deleted_nor_inherited() {
        let mut old = Image::default();
        old.last_topic = TopicId(5);
        let (image, _) = recover(&old, &loss(false));
        assert!(image.is_deleted(TopicId(5)) && !image.is_deleted(TopicId(6)) && image.last_topic > TopicId(6));
        let first_epochs = [5, image.last_topic.0 + 1].map(|topic| first_leader_epoch(&image, TopicId(topic)).0);
        assert_eq!(first_epochs, [SKIPPED, 0]);
    }
}
