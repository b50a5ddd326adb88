//! Choosing a leader when no replica is known to be complete, from what each says that it holds.

use std::collections::BTreeMap;

use abreast_record::{LeaderEpoch, NodeEpoch, NodeId, Offset, PartitionId};
use abreast_storage::{EpochEnd, EpochTable};

use super::Draft;
use super::draft::Cause;
use crate::metadata::{EventKind, Image, NodeStatus, PartitionState, Reason};
use crate::replication::LogReport;

/// The logs of partitions that have no leader.
#[derive(Default)]
pub(super) struct Reports(BTreeMap<PartitionId, BTreeMap<NodeId, (NodeEpoch, LogReport)>>);

type Candidate<'a> = (NodeId, &'a LogReport);

impl LogReport {
    fn last_epoch(&self) -> Option<LeaderEpoch> {
        self.epochs.last().map(|&(epoch, _)| epoch)
    }

    /// Whether this log holds all of `other` and more.
    fn extends(&self, other: &LogReport) -> bool {
        let agrees = match other.last_epoch() {
            None => true,
            // Only committed records are deleted, so a log that starts past the other's end once held them.
            Some(_) if self.start >= other.end => true,
            Some(epoch) => {
                let found = EpochTable::from_entries(self.epochs.clone()).end_of(epoch, self.end);
                found.is_some_and(|EpochEnd { epoch: known, end }| known == epoch && end >= other.end)
            }
        };
        agrees && self.end > other.end
    }
}

/// Whether a replica that may lack committed records can lead.
pub(super) enum Unclean {
    Forbidden,
    BySetting,
    ByOperator,
}

/// The highest last epoch, then the longest, then sound before broken, then the earliest replica.
fn best<'a>(candidates: impl Iterator<Item = Candidate<'a>>) -> Option<Candidate<'a>> {
    candidates.min_by_key(|(_, log)| std::cmp::Reverse((log.last_epoch(), log.end, !log.broken)))
}

impl Reports {
    pub fn add(&mut self, id: PartitionId, node: NodeId, epoch: NodeEpoch, report: LogReport) {
        let known = self.0.entry(id).or_default();
        if known
            .get(&node)
            .is_none_or(|(old_epoch, old)| (*old_epoch, old.leader_epoch) <= (epoch, report.leader_epoch))
        {
            known.insert(node, (epoch, report));
        }
    }

    pub fn conclude(&mut self, draft: &mut Draft) {
        self.0.retain(|&id, _| draft.image().partition(id).is_some_and(|state| state.leader.is_none()));
        let mut unclean = BTreeMap::new();
        for &id in self.0.keys() {
            let image = draft.image();
            let allowed = || {
                image.topics.get(&id.topic).is_some_and(|topic| image.topic_settings(&topic.overrides).unclean_election)
            };
            let allowed = *unclean.entry(id.topic).or_insert_with(allowed);
            self.elect(draft, id, if allowed { Unclean::BySetting } else { Unclean::Forbidden });
        }
    }

    /// Reports that still hold, from active nodes, in replica order. `None` while a live replica has yet to report.
    fn candidates<'a>(&'a self, image: &Image, id: PartitionId, state: &PartitionState) -> Option<Vec<Candidate<'a>>> {
        let nodes = state.replicas.iter().filter_map(|node| image.nodes.get(node));
        let live = nodes.filter(|node| matches!(node.status, NodeStatus::Active | NodeStatus::Starting));
        live.map(|node| {
            let (epoch, report) = self.0.get(&id)?.get(&node.id)?;
            (node.is_active() && *epoch == node.epoch && report.leader_epoch == state.leader_epoch)
                .then_some((node.id, report))
        })
        .collect()
    }

    /// Returns whether the partition has a leader afterwards.
    pub fn elect(&self, draft: &mut Draft, id: PartitionId, unclean: Unclean) -> bool {
        let Some(state) = draft.image().partition(id).filter(|state| state.leader.is_none()).cloned() else {
            return true;
        };
        let Some(candidates) = self.candidates(draft.image(), id, &state) else { return false };
        // A replica that is still being filled must not cause a loss that there would not be without the move.
        let is_settled = |&(node, _): &Candidate| !state.is_being_added(node) || state.is_election_candidate(node);
        let unclean_allowed = match unclean {
            Unclean::Forbidden => false,
            Unclean::BySetting => candidates.iter().any(is_settled),
            Unclean::ByOperator => true,
        };
        let ((winner, log), reason, words) = match (compare(&state, &candidates), best(candidates.iter().copied())) {
            (Some(winner), _) => {
                let words = "every complete replica had restarted after a crash, and this one has the best log";
                (winner, Reason::LogsCompared, words)
            }
            (None, Some(winner)) if unclean_allowed => {
                (winner, Reason::UncleanElection, "no complete replica is alive, and an unclean election was allowed")
            }
            _ => return false,
        };
        draft.edit(
            id,
            |_| Cause::new(reason, words),
            |state| {
                if reason == Reason::UncleanElection {
                    state.elr.clear();
                    state.last_complete.clear();
                }
                if log.broken && !state.damaged.contains(&winner) {
                    state.damaged.push(winner);
                }
                state.set_isr(|node| node == winner);
            },
        );
        let text = format!("{} may have lost committed records from offset {} on: {words}", draft.name_of(id), log.end);
        draft.note(Some(id), Some(winner), EventKind::PossibleLoss, reason, text);
        true
    }
}

/// The best log of the last complete set, once all of that set have reported.
///
/// An outsider cannot be ranked with them: it may hold uncommitted records of a later epoch than any committed one.
/// It wins only by holding all that the best of them does, and more.
fn compare<'a>(state: &PartitionState, candidates: &[Candidate<'a>]) -> Option<Candidate<'a>> {
    let members: Vec<Candidate> =
        candidates.iter().copied().filter(|(node, _)| state.last_complete.contains(node)).collect();
    if !state.elr.is_empty() || members.len() < state.last_complete.len() {
        return None;
    }
    // A broken log is a loss of its own, so within the promise a sound member is complete. If there is none, the
    // broken one's files may hold more than it can report, and only an operator may give that up.
    let is_sound = |(_, log): &Candidate| !log.broken;
    let member = best(members.into_iter().filter(is_sound))?;
    let winner =
        best(candidates.iter().copied().filter(is_sound).filter(|(_, log)| log.extends(member.1))).unwrap_or(member);
    // A blank log may be hiding an absent replica's data.
    (winner.1.end > Offset(0) || candidates.len() == state.replicas.len()).then_some(winner)
}

/// Gives leadership to the first replica, if it is in sync.
pub(super) fn prefer(draft: &mut Draft, id: PartitionId) {
    let preferred =
        draft.image().partition(id).and_then(|state| state.replicas.first().filter(|node| state.isr.contains(node)));
    if let Some(&node) = preferred {
        draft.edit(
            id,
            |_| Cause::new(Reason::Preferred, "it is the preferred replica"),
            |state| state.leader = Some(node),
        );
    }
}
