//! Leader elections that compare the replicas' logs, and elections of the preferred replica.
//!
//! When no replica is known to hold every committed record, the partition has no leader. Each replica then reports what
//! its log holds, and the controller chooses from those reports.

use std::collections::BTreeMap;

use abreast_record::{LeaderEpoch, NodeEpoch, NodeId, Offset, PartitionId};
use abreast_storage::{EpochEnd, EpochTable};

use super::Draft;
use super::draft::Cause;
use crate::metadata::{EventKind, Image, NodeStatus, PartitionState, Reason};
use crate::replication::LogReport;

/// A replica's report, and the node epoch of the process that sent it.
struct ReceivedReport {
    node_epoch: NodeEpoch,
    log: LogReport,
}

/// The latest log report from each replica of the partitions that have no leader.
///
/// Give each report to [`add`](Self::add), and call [`run_elections`](Self::run_elections) on each tick.
#[derive(Default)]
pub(super) struct LogReports(BTreeMap<PartitionId, BTreeMap<NodeId, ReceivedReport>>);

/// A replica that could be elected, and its log.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    node: NodeId,
    log: &'a LogReport,
}

impl LogReport {
    fn last_epoch(&self) -> Option<LeaderEpoch> {
        self.epochs.last().map(|&(epoch, _)| epoch)
    }

    /// Whether this log holds every record of `other`, and more.
    fn extends(&self, other: &LogReport) -> bool {
        let has_same_history = match other.last_epoch() {
            None => true,
            // Only committed records are deleted. So a log that starts after the end of `other` once held the records
            // before its start.
            Some(_) if self.start >= other.end => true,
            Some(epoch) => {
                let found = EpochTable::from_entries(self.epochs.clone()).end_of(epoch, self.end);
                found.is_some_and(|EpochEnd { epoch: known, end }| known == epoch && end >= other.end)
            }
        };
        has_same_history && self.end > other.end
    }
}

/// Whether a replica that may lack committed records can become the leader.
pub(super) enum UncleanElection {
    Forbidden,
    /// `unclean.leader.election.enable` is set for the topic.
    BySetting,
    /// An operator has requested an unclean election.
    ByOperator,
}

/// The candidate with the highest last epoch. Ties go to the longest log, then to a log that is not broken, and then to
/// the first candidate.
fn best_candidate<'a>(candidates: impl Iterator<Item = Candidate<'a>>) -> Option<Candidate<'a>> {
    candidates.min_by_key(|Candidate { log, .. }| std::cmp::Reverse((log.last_epoch(), log.end, !log.broken)))
}

impl LogReports {
    /// Stores a report, unless the replica has already sent a later one.
    pub fn add(&mut self, id: PartitionId, node: NodeId, epoch: NodeEpoch, report: LogReport) {
        let known = self.0.entry(id).or_default();
        if known.get(&node).is_none_or(|old| (old.node_epoch, old.log.leader_epoch) <= (epoch, report.leader_epoch)) {
            known.insert(node, ReceivedReport { node_epoch: epoch, log: report });
        }
    }

    /// Drops the reports of partitions that have a leader again, and tries to elect a leader for each of the others.
    pub fn run_elections(&mut self, draft: &mut Draft) {
        self.0.retain(|&id, _| draft.image().partition(id).is_some_and(|state| state.leader.is_none()));
        let mut unclean = BTreeMap::new();
        for &id in self.0.keys() {
            let image = draft.image();
            let allowed = || {
                image.topics.get(&id.topic).is_some_and(|topic| image.topic_settings(&topic.overrides).unclean_election)
            };
            let allowed = *unclean.entry(id.topic).or_insert_with(allowed);
            self.elect(draft, id, if allowed { UncleanElection::BySetting } else { UncleanElection::Forbidden });
        }
    }

    /// The replicas on active nodes, in replica order. Returns `None` while any replica's node is starting, or is
    /// active and has sent no report for its current node epoch and the current leader epoch.
    fn candidates<'a>(&'a self, image: &Image, id: PartitionId, state: &PartitionState) -> Option<Vec<Candidate<'a>>> {
        let nodes = state.replicas.iter().filter_map(|node| image.nodes.get(node));
        let live = nodes.filter(|node| matches!(node.status, NodeStatus::Active | NodeStatus::Starting));
        live.map(|node| {
            let ReceivedReport { node_epoch, log } = self.0.get(&id)?.get(&node.id)?;
            (node.is_active() && *node_epoch == node.epoch && log.leader_epoch == state.leader_epoch)
                .then_some(Candidate { node: node.id, log })
        })
        .collect()
    }

    /// Tries to elect a leader from the reports. Returns whether the partition has a leader afterwards.
    pub fn elect(&self, draft: &mut Draft, id: PartitionId, unclean: UncleanElection) -> bool {
        let Some(state) = draft.image().partition(id).filter(|state| state.leader.is_none()).cloned() else {
            return true;
        };
        let Some(candidates) = self.candidates(draft.image(), id, &state) else { return false };
        // The setting alone never elects a leader while the only candidates are replicas that a move is still filling.
        // That would lose records which would not be lost without the move.
        let is_established =
            |&Candidate { node, .. }: &Candidate| !state.is_being_added(node) || state.is_election_candidate(node);
        let unclean_allowed = match unclean {
            UncleanElection::Forbidden => false,
            UncleanElection::BySetting => candidates.iter().any(is_established),
            UncleanElection::ByOperator => true,
        };
        let (Candidate { node: winner, log }, reason, explanation) =
            match (compare_logs(&state, &candidates), best_candidate(candidates.iter().copied())) {
                (Some(winner), _) => {
                    let explanation =
                        "every complete replica had restarted after a crash, and this one has the best log";
                    (winner, Reason::LogsCompared, explanation)
                }
                (None, Some(winner)) if unclean_allowed => (
                    winner,
                    Reason::UncleanElection,
                    "no complete replica is alive, and an unclean election was allowed",
                ),
                _ => return false,
            };
        draft.edit_partition(
            id,
            |_| Cause::new(reason, explanation),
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
        let text = format!(
            "{} may have lost committed records from offset {} on: {explanation}",
            draft.partition_name(id),
            log.end
        );
        draft.record_event(Some(id), Some(winner), EventKind::PossibleLoss, reason, text);
        true
    }
}

/// The winner of an election that is not unclean. There is a winner only when the ELR is empty and every replica in
/// `last_complete` has reported.
///
/// The best log in `last_complete` normally wins. Another replica cannot be ranked against those logs, because it may
/// hold uncommitted records of a later epoch than any committed record. So that replica wins only if it holds every
/// record of the best log, and more.
fn compare_logs<'a>(state: &PartitionState, candidates: &[Candidate<'a>]) -> Option<Candidate<'a>> {
    let members: Vec<Candidate> =
        candidates.iter().copied().filter(|candidate| state.last_complete.contains(&candidate.node)).collect();
    if !state.elr.is_empty() || members.len() < state.last_complete.len() {
        return None;
    }
    // A broken log counts as one of the failures that `min.insync.replicas` protects against. So within that guarantee,
    // the best member that is not broken is complete. If every member is broken, their files may hold more than they
    // can report, and only an unclean election may give up those records.
    let is_unbroken = |candidate: &Candidate| !candidate.log.broken;
    let member = best_candidate(members.into_iter().filter(is_unbroken))?;
    let winner =
        best_candidate(candidates.iter().copied().filter(is_unbroken).filter(|other| other.log.extends(member.log)))
            .unwrap_or(member);
    // An empty log wins only if every replica has reported, because an absent replica may still hold the data.
    (winner.log.end > Offset(0) || candidates.len() == state.replicas.len()).then_some(winner)
}

/// Gives leadership to the preferred replica, if that replica is in the ISR.
pub(super) fn elect_preferred(draft: &mut Draft, id: PartitionId) {
    let preferred =
        draft.image().partition(id).and_then(|state| state.replicas.first().filter(|node| state.isr.contains(node)));
    if let Some(&node) = preferred {
        draft.edit_partition(
            id,
            |_| Cause::new(Reason::Preferred, "it is the preferred replica"),
            |state| state.leader = Some(node),
        );
    }
}
