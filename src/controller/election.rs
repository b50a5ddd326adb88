//! Leader elections that compare the replicas' logs, and elections of the preferred replica.
//!
//! When no replica is known to hold every committed record, the partition has no leader. Each replica then reports what
//! its log holds, and the controller chooses from those reports.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use abreast_record::{LeaderEpoch, NodeEpoch, NodeId, Offset, PartitionId};
use abreast_storage::{EpochEnd, EpochTable};

use super::Draft;
use super::draft::Cause;
use crate::metadata::{EventKind, FeatureLevel, Image, NodeStatus, PartitionState, Reason};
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

    /// The epoch of the record just before `end`, if the report shows it.
    fn epoch_before(&self, end: Offset) -> Option<LeaderEpoch> {
        let epochs = self.epochs.iter().filter(|_| self.start < end && end <= self.end);
        epochs.rev().find(|&&(_, first)| first < end).map(|&(epoch, _)| epoch)
    }

    /// Whether this log is known to differ from `other` in the record just before `end`.
    fn differs_before(&self, other: &LogReport, end: Offset) -> bool {
        self.epoch_before(end).zip(other.epoch_before(end)).is_some_and(|(own, others)| own != others)
    }

    /// Whether this log lacks a record that `other` knows to be committed. What `other` knows about epochs before
    /// `since` does not count.
    fn lacks_committed(&self, other: &LogReport, since: Option<LeaderEpoch>) -> bool {
        let committed = other.high_watermark.filter(|&end| other.epoch_before(end) >= since);
        committed.is_some_and(|end| self.end < end || self.differs_before(other, end))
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
        let comparison = compare_logs(&state, &candidates);
        let (Candidate { node: winner, log }, reason, explanation) =
            match (&comparison, best_candidate(candidates.iter().copied())) {
                (Some(comparison), _) => {
                    let explanation =
                        "every complete replica had restarted after a crash, and this one has the best log";
                    (comparison.winner, Reason::LogsCompared, explanation)
                }
                (None, Some(winner)) if unclean_allowed => (
                    winner,
                    Reason::UncleanElection,
                    "no complete replica is alive, and an unclean election was allowed",
                ),
                _ => return false,
            };
        let may_have_lost = comparison.is_none_or(|comparison| !comparison.is_complete);
        // A log can have a later epoch than the metadata, if a voter's disk was restored from an older copy.
        let last_epochs = candidates.iter().filter_map(|candidate| candidate.log.last_epoch());
        let leader_epoch = LeaderEpoch(last_epochs.fold(state.leader_epoch, Ord::max).0.saturating_add(1));
        let can_mark_loss = draft.image().level >= FeatureLevel(2);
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
                if may_have_lost && can_mark_loss {
                    state.possible_loss_epoch = Some(leader_epoch);
                }
                state.leader_epoch = leader_epoch;
                state.set_isr(|node| node == winner);
            },
        );
        if may_have_lost {
            let name = draft.partition_name(id);
            let text = format!("{name} may have lost committed records from offset {} on: {explanation}", log.end);
            draft.record_event(Some(id), Some(winner), EventKind::PossibleLoss, reason, text);
        }
        true
    }
}

/// The result of comparing the logs of a partition.
struct Comparison<'a> {
    winner: Candidate<'a>,
    /// The winner holds all of an intact log, and no report gives a reason to doubt that log.
    is_complete: bool,
}

/// Holds an election that is not unclean. There is a winner only when the ELR is empty and every replica in
/// `last_complete` has reported.
///
/// The best log in `last_complete` normally wins. Another replica cannot be ranked against those logs, because it may
/// hold uncommitted records of a later epoch than any committed record. So that replica wins only if it holds every
/// record of the best log, and more.
fn compare_logs<'a>(state: &PartitionState, candidates: &[Candidate<'a>]) -> Option<Comparison<'a>> {
    let mut members: Vec<Candidate> =
        candidates.iter().copied().filter(|candidate| state.last_complete.contains(&candidate.node)).collect();
    if !state.elr.is_empty() || members.len() < state.last_complete.len() {
        return None;
    }
    // A broken log counts as one of the failures that `min.insync.replicas` protects against. So within that guarantee,
    // the best member that is not broken is complete. If every member is broken, their files may hold more than they
    // can report, and only an unclean election may give up those records.
    members.retain(|member| !member.log.broken);
    // A restored disk can bring back records that were truncated, and their epoch can be later than that of any
    // committed record. So a log that lacks committed records is ranked only if all the members' logs do.
    let holds_committed = |member: &Candidate| {
        !candidates.iter().any(|other| member.log.lacks_committed(other.log, state.possible_loss_epoch))
    };
    let trusted: Vec<Candidate> = members.iter().copied().filter(holds_committed).collect();
    let member = best_candidate(trusted.iter().copied()).or_else(|| best_candidate(members.into_iter()))?;
    let extending = candidates.iter().copied().filter(|other| !other.log.broken && other.log.extends(member.log));
    let winner = best_candidate(extending).unwrap_or(member);
    let agrees = |other: &Candidate| !other.log.differs_before(member.log, other.log.end.min(member.log.end));
    let is_complete = trusted.iter().any(|other| state.intact.contains(&other.node)) && trusted.iter().all(agrees);
    // An empty log wins only if every replica has reported, because an absent replica may still hold the data.
    (winner.log.end > Offset(0) || candidates.len() == state.replicas.len())
        .then_some(Comparison { winner, is_complete })
}

/// Records that a follower is about to truncate committed records, because the leader of `leader_epoch` lacks them.
pub(super) fn record_truncation(
    draft: &mut Draft,
    id: PartitionId,
    follower: NodeId,
    leader_epoch: LeaderEpoch,
    offsets: Range<Offset>,
) {
    let is_news = |state: &&Arc<PartitionState>| {
        state.leader_epoch == leader_epoch && state.possible_loss_epoch != Some(leader_epoch)
    };
    let Some(leader) = draft.image().partition(id).filter(is_news).and_then(|state| state.leader) else { return };
    let text = format!(
        "{} has lost the committed records from offset {} up to at least {}: node {follower} must truncate them, \
         because the leader, node {leader}, lacks them; check whether that node's disk was restored from a copy",
        draft.partition_name(id),
        offsets.start,
        offsets.end
    );
    let cause = |_| Cause::new(Reason::Truncated, &text);
    draft.edit_partition(id, cause, |state| state.possible_loss_epoch = Some(leader_epoch));
    draft.record_event(Some(id), Some(follower), EventKind::PossibleLoss, Reason::Truncated, text);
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
