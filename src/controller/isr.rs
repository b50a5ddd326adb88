//! Applying the ISR changes that leaders propose, including the early eviction of a follower that stalls.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use abreast_record::{NodeId, PartitionEpoch, PartitionId};

use super::Draft;
use super::draft::Cause;
use crate::metadata::{Reason, records_behind, with_commas};
use crate::replication::{Proposal, RemovalReason};

const MIN_PENALTY: Duration = Duration::from_secs(2);
const MAX_PENALTY: Duration = Duration::from_secs(60);
/// Each period of this length without an eviction halves the next penalty.
const PENALTY_HALF_LIFE: Duration = Duration::from_secs(60);

/// The latest early eviction of one follower by one leader.
struct Eviction {
    time: Instant,
    penalty: Duration,
}

/// The exponential backoff for followers that are evicted early, by leader and follower.
///
/// A penalty is how long an evicted follower must keep up with the leader before it may rejoin the ISR.
#[derive(Default)]
pub(super) struct EvictionBackoff(BTreeMap<(NodeId, NodeId), Eviction>);

impl EvictionBackoff {
    /// Records an eviction, and returns its penalty.
    fn next_penalty(&mut self, leader: NodeId, follower: NodeId, now: Instant) -> Duration {
        let penalty = match self.0.get(&(leader, follower)) {
            None => MIN_PENALTY,
            // The follower cannot have rejoined yet. So this is the same stall, reported by another shard.
            Some(last) if now < last.time + MIN_PENALTY => return last.penalty,
            Some(last) => {
                let halvings =
                    now.saturating_duration_since(last.time + last.penalty).as_secs() / PENALTY_HALF_LIFE.as_secs();
                (last.penalty * 2 / (1 << halvings.min(16))).clamp(MIN_PENALTY, MAX_PENALTY)
            }
        };
        self.0.insert((leader, follower), Eviction { time: now, penalty });
        penalty
    }
}

/// Applies as much of a leader's proposal as is allowed.
///
/// The partition epoch rises even if the ISR stays the same. The leader learns the outcome from the new epoch, and any
/// copy of the proposal that is still in flight becomes stale.
pub(super) fn apply_proposal(
    draft: &mut Draft,
    backoff: &mut EvictionBackoff,
    now: Instant,
    id: PartitionId,
    leader: NodeId,
    proposal: &Proposal,
) {
    let nodes = draft.image().nodes.clone();
    let departure =
        |node: NodeId| proposal.leaving.iter().find(|(leaving, _)| *leaving == node).map(|&(_, departure)| departure);
    let cause = |node| match departure(node) {
        Some(RemovalReason::Lagged { millis, records }) => Cause::new(
            Reason::Lagged,
            format!("it had not caught up for {} ms, and was {}", with_commas(millis), records_behind(records)),
        ),
        Some(RemovalReason::Silent { millis }) => {
            Cause::new(Reason::Silent, format!("it had not fetched for {} ms", with_commas(millis)))
        }
        _ => Cause::new(Reason::CaughtUp, "it caught up"),
    };
    draft.edit_partition(id, cause, |state| {
        let old = state.clone();
        let joins = |node: NodeId| {
            let registered = nodes.get(&node).filter(|info| info.is_active() && !old.damaged.contains(&node));
            registered.is_some_and(|info| proposal.joining.contains(&(node, info.epoch)))
        };
        let leaves = |node| {
            node != leader
                && matches!(departure(node), Some(RemovalReason::Lagged { .. } | RemovalReason::Silent { .. }))
        };
        state.set_isr(|node| (old.isr.contains(&node) && !leaves(node)) || joins(node));
        state.partition_epoch = PartitionEpoch(old.partition_epoch.0 + 1);
    });
    for &(node, departure) in &proposal.leaving {
        if let RemovalReason::Stalled { millis, records } = departure {
            let name = draft.partition_name(id);
            let explanation =
                format!("node {node} held back {name} for {} ms, {}", with_commas(millis), records_behind(records));
            evict_early(draft, leader, node, backoff.next_penalty(leader, node, now), &explanation);
        }
    }
}

/// Evicts the follower from every partition of this leader that allows it, in one change set. A stall is a problem of
/// the follower's node, so it would soon hold back the other partitions too.
fn evict_early(draft: &mut Draft, leader: NodeId, follower: NodeId, penalty: Duration, explanation: &str) {
    let image = draft.image().clone();
    for topic in image.topics.values().filter(|topic| image.topic_settings(&topic.overrides).stall_timeout.is_some()) {
        for (id, _) in topic
            .all_partitions()
            .filter(|(_, state)| state.leader == Some(leader) && state.can_evict_early(follower, &image.nodes))
        {
            draft.edit_partition(
                id,
                |_| Cause::new(Reason::Stalled, explanation),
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
        let mut backoff = EvictionBackoff::default();
        let start = Instant::now();
        let mut penalty_at =
            |seconds| backoff.next_penalty(NodeId(1), NodeId(2), start + Duration::from_secs(seconds)).as_secs();
        assert_eq!([0, 1, 5, 15, 30, 50, 90, 160, 345, 2000].map(&mut penalty_at), [2, 2, 4, 8, 16, 32, 60, 60, 30, 2]);
    }
}
