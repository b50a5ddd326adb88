//! Granting what leaders propose, and evicting early.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use abreast_record::{NodeId, PartitionEpoch, PartitionId};

use super::Draft;
use super::draft::Cause;
use crate::metadata::{Reason, behind, with_commas};
use crate::replication::{Departure, Proposal};

const FIRST_PENALTY: Duration = Duration::from_secs(2);
const LONGEST_PENALTY: Duration = Duration::from_secs(60);
/// Each such stretch without an eviction halves the next penalty.
const FORGIVEN_AFTER: Duration = Duration::from_secs(60);

/// How long each follower was last benched by each leader, and when.
#[derive(Default)]
pub(super) struct Penalties(BTreeMap<(NodeId, NodeId), (Duration, Instant)>);

impl Penalties {
    fn next(&mut self, leader: NodeId, follower: NodeId, now: Instant) -> Duration {
        let penalty = match self.0.get(&(leader, follower)) {
            None => FIRST_PENALTY,
            // Too soon for it to have come back: another shard has seen the same stall.
            Some(&(last, at)) if now < at + FIRST_PENALTY => return last,
            Some(&(last, at)) => {
                let halvings = now.saturating_duration_since(at + last).as_secs() / FORGIVEN_AFTER.as_secs();
                (last * 2 / (1 << halvings.min(16))).clamp(FIRST_PENALTY, LONGEST_PENALTY)
            }
        };
        self.0.insert((leader, follower), (penalty, now));
        penalty
    }
}

/// The partition epoch rises even if nothing is granted. That tells the leader the outcome, and voids any copy of
/// the proposal that is still on its way.
pub(super) fn grant(
    draft: &mut Draft,
    penalties: &mut Penalties,
    now: Instant,
    id: PartitionId,
    leader: NodeId,
    proposal: &Proposal,
) {
    let nodes = draft.image().nodes.clone();
    let departure = |node: NodeId| proposal.leaving.iter().find(|(leaving, _)| *leaving == node).map(|&(_, why)| why);
    let cause = |node| match departure(node) {
        Some(Departure::Lagged { millis, records }) => Cause::new(
            Reason::Lagged,
            format!("it had not caught up for {} ms, and was {}", with_commas(millis), behind(records)),
        ),
        Some(Departure::Silent { millis }) => {
            Cause::new(Reason::Silent, format!("it had not fetched for {} ms", with_commas(millis)))
        }
        _ => Cause::new(Reason::CaughtUp, "it caught up"),
    };
    draft.edit(id, cause, |state| {
        let old = state.clone();
        let joins = |node: NodeId| {
            let registered = nodes.get(&node).filter(|info| info.is_active() && !old.damaged.contains(&node));
            registered.is_some_and(|info| proposal.joining.contains(&(node, info.epoch)))
        };
        let leaves = |node| {
            node != leader && matches!(departure(node), Some(Departure::Lagged { .. } | Departure::Silent { .. }))
        };
        state.set_isr(|node| (old.isr.contains(&node) && !leaves(node)) || joins(node));
        state.partition_epoch = PartitionEpoch(old.partition_epoch.0 + 1);
    });
    for &(node, why) in &proposal.leaving {
        if let Departure::Stalled { millis, records } = why {
            let name = draft.name_of(id);
            let words = format!("node {node} held back {name} for {} ms, {}", with_commas(millis), behind(records));
            evict_early(draft, leader, node, penalties.next(leader, node, now), &words);
        }
    }
}

/// A stall is the node's and not the partition's, so it leaves all that this leader leads in the one change.
fn evict_early(draft: &mut Draft, leader: NodeId, follower: NodeId, penalty: Duration, words: &str) {
    let image = draft.image().clone();
    for topic in image.topics.values().filter(|topic| image.topic_settings(&topic.overrides).stall_timeout.is_some()) {
        for (id, _) in topic
            .all_partitions()
            .filter(|(_, state)| state.leader == Some(leader) && state.can_evict_early(follower, &image.nodes))
        {
            draft.edit(
                id,
                |_| Cause::new(Reason::Stalled, words),
                |state| {
                    state.leave_isr(follower);
                    state.penalized.push((follower, penalty.as_millis() as u32));
                },
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_penalty_doubles_with_each_repeat_and_fades_with_time() {
        let (mut penalties, start) = (Penalties::default(), Instant::now());
        let mut at = |seconds| penalties.next(NodeId(1), NodeId(2), start + Duration::from_secs(seconds)).as_secs();
        assert_eq!([0, 1, 5, 15, 30, 50, 90, 160, 345, 2000].map(&mut at), [2, 2, 4, 8, 16, 32, 60, 60, 30, 2]);
    }
}
