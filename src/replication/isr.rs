//! Which followers the leader proposes to add to the ISR, and which to remove.
//!
//! Only one proposal is pending at a time. The leader waits for an added follower from the moment it sends the
//! proposal. It stops waiting for a removed follower only once the controller has confirmed the removal. Only a higher
//! partition epoch ends a pending proposal.

use std::time::{Duration, Instant};

use abreast_record::{NodeEpoch, Offset};

use super::leader::{FollowerProgress, LeaderState};
use super::{Backoff, Effect, LocalReplica, Proposal, RemovalReason, ReplicaRequest};

const RESEND_INTERVAL: Duration = Duration::from_millis(200);
/// After the controller rejects an addition, the leader waits this long for metadata that shows the reason.
const REJECTION_DELAY: Duration = Duration::from_millis(100);
/// Under load a follower may never quite reach the high watermark. So when the follower is close, the leader pauses the
/// high watermark until the follower has caught up. This is called a *trial*.
///
/// The trial timeout is half the stall timeout, within these bounds. A follower is close if it was at most that long
/// behind. A trial ends as soon as the follower has caught up, so it costs no more than every record will cost once the
/// follower is in the ISR.
const MIN_TRIAL_TIMEOUT: Duration = Duration::from_millis(50);
const MAX_TRIAL_TIMEOUT: Duration = Duration::from_secs(1);
/// The bounds of the pause after a failed trial.
const MIN_TRIAL_BACKOFF: Duration = Duration::from_millis(500);
const MAX_TRIAL_BACKOFF: Duration = Duration::from_secs(8);
/// After a pause of the leader itself, every follower seems overdue. So the leader waits this long before it evicts,
/// and reads the acks that are waiting.
const RECHECK_DELAY: Duration = Duration::from_millis(20);

/// The leader's pending proposal, and the timers that delay its next one.
#[derive(Default)]
pub(super) struct IsrChanges {
    /// The proposal, and when to send it again.
    pending: Option<(Proposal, Instant)>,
    no_additions_until: Option<Instant>,
    recheck_at: Option<Instant>,
    /// The earliest time at which a follower's penalty ends.
    next_penalty_end: Option<Instant>,
}

/// Which timeout evicts a follower.
#[derive(Clone, Copy)]
enum EvictionCause {
    Lag,
    Stall,
}

/// The eviction that an ISR member faces if it makes no progress.
struct Eviction {
    due: Instant,
    /// Since when the member has been behind or silent.
    since: Instant,
    cause: EvictionCause,
}

/// The progress of a follower outside the ISR towards joining it.
#[derive(Default)]
pub(super) struct JoinProgress {
    /// A high watermark that the follower has not reached yet, and the time at which it was current.
    target: Option<(Offset, Instant)>,
    trial_until: Option<Instant>,
    next_trial_at: Option<Instant>,
    /// The pauses after failed trials. `None` until a trial has failed.
    trial_backoff: Option<Backoff>,
    /// During a penalty: a log end offset that the follower has not reached yet, and the time at which it was current.
    penalty_target: Option<(Offset, Instant)>,
    /// During a penalty: since when the follower has kept up.
    keeping_up_since: Option<Instant>,
    /// The follower's offset when it was evicted. The high watermark may still be at that offset, so being there does
    /// not show that the follower has caught up.
    offset_at_eviction: Option<Offset>,
}

impl IsrChanges {
    pub fn on_assignment<W>(&mut self, local: &LocalReplica<W>, now: Instant) {
        let state = local.state();
        if let Some((proposal, _)) =
            self.pending.take_if(|(proposal, _)| state.partition_epoch > proposal.partition_epoch)
            && proposal.joining.iter().any(|(node, _)| !state.isr.contains(node))
        {
            self.no_additions_until = Some(now + REJECTION_DELAY);
        }
    }

    fn propose<W>(&mut self, local: &mut LocalReplica<W>, now: Instant, proposal: Proposal) {
        local.effects.push(Effect::ToController(ReplicaRequest::Propose(proposal.clone())));
        self.pending = Some((proposal, now + RESEND_INTERVAL));
    }
}

impl FollowerProgress {
    /// The follower's node epoch, or `None` if the follower is silent or the controller would not add it.
    fn eligible_epoch<W>(&self, local: &LocalReplica<W>) -> Option<NodeEpoch> {
        let epoch = self.session.as_ref()?.peer.epoch;
        let node = local.assignment.nodes.get(&self.node)?;
        let is_healthy = self.silent_since.is_none() && !local.state().damaged.contains(&self.node);
        (is_healthy && node.is_active() && node.epoch == epoch).then_some(epoch)
    }
}

impl JoinProgress {
    /// Starts a trial if the follower reached a recent high watermark quickly.
    fn track(&mut self, stored_end: Offset, high_watermark: Offset, trial_timeout: Duration, now: Instant) {
        let reached = self.target.take_if(|&mut (target, _)| stored_end >= target);
        let may_try = self.next_trial_at.is_none_or(|until| now >= until);
        if reached.is_some_and(|(_, since)| now <= since + trial_timeout) && may_try && self.trial_until.is_none() {
            self.trial_until = Some(now + trial_timeout);
        }
        self.target.get_or_insert((high_watermark, now));
    }

    pub fn on_silence(&mut self) {
        self.keeping_up_since = None;
    }

    /// Returns since when the follower has stored every record within `timeout`. `stored_end` is `None` while the
    /// follower is silent.
    fn keeps_up_since(
        &mut self,
        stored_end: Option<Offset>,
        log_end: Offset,
        timeout: Duration,
        now: Instant,
    ) -> Instant {
        if stored_end.is_none() || self.penalty_target.is_some_and(|(_, since)| now > since + timeout) {
            self.keeping_up_since = None;
        }
        let Some(stored_end) = stored_end else { return now };
        self.penalty_target = self
            .penalty_target
            .filter(|&(end, _)| stored_end < end)
            .or((stored_end < log_end).then_some((log_end, now)));
        *self.keeping_up_since.get_or_insert(now)
    }

    fn end_overdue_trial(&mut self, now: Instant) {
        if self.trial_until.take_if(|until| now >= *until).is_some() {
            let trial_backoff =
                self.trial_backoff.get_or_insert_with(|| Backoff::new(MIN_TRIAL_BACKOFF, MAX_TRIAL_BACKOFF));
            self.next_trial_at = Some(now + trial_backoff.next_delay());
        }
    }
}

impl<W> LeaderState<W> {
    /// Whether the high watermark waits for the follower: it is in the ISR, is proposed for the ISR, or is in a trial.
    pub fn is_waited_for(&self, local: &LocalReplica<W>, follower: &FollowerProgress) -> bool {
        let proposed =
            |(proposal, _): &(Proposal, Instant)| proposal.joining.iter().any(|&(node, _)| node == follower.node);
        local.state().isr.contains(&follower.node)
            || self.isr_changes.pending.as_ref().is_some_and(proposed)
            || follower.joining.trial_until.is_some()
    }

    pub fn propose_additions(&mut self, local: &mut LocalReplica<W>, now: Instant) {
        self.isr_changes.no_additions_until.take_if(|until| now >= *until);
        self.isr_changes.next_penalty_end = None;
        let may_propose = self.isr_changes.pending.is_none() && self.isr_changes.no_additions_until.is_none();
        let mut joining = Vec::new();
        let stall_timeout = self.stall_timeout(local);
        let trial_timeout = (stall_timeout.unwrap_or_default() / 2).clamp(MIN_TRIAL_TIMEOUT, MAX_TRIAL_TIMEOUT);
        for index in 0..self.followers.len() {
            self.followers[index].joining.end_overdue_trial(now);
            if local.state().isr.contains(&self.followers[index].node) {
                continue;
            }
            let penalty_end = stall_timeout.and_then(|timeout| self.penalty_end(local, index, timeout, now));
            let follower = &mut self.followers[index];
            // A new leader's high watermark may be stale, but all that earlier leaders committed is before the start of
            // its epoch.
            let stored_end = follower.stored_end(local).filter(|&stored_end| {
                stored_end >= self.epoch_start && Some(stored_end) != follower.joining.offset_at_eviction
            });
            let (Some(epoch), Some(stored_end), true) = (follower.eligible_epoch(local), stored_end, may_propose)
            else {
                continue;
            };
            if let Some(until) = penalty_end.filter(|&until| now < until) {
                self.isr_changes.next_penalty_end =
                    Some(self.isr_changes.next_penalty_end.map_or(until, |other| other.min(until)));
            } else if stored_end >= local.high_watermark {
                follower.joining = JoinProgress::default();
                follower.lag_measured_from = now;
                joining.push((follower.node, epoch));
            } else {
                follower.joining.track(stored_end, local.high_watermark, trial_timeout, now);
            }
        }
        if !joining.is_empty() {
            let proposal = Proposal { partition_epoch: local.state().partition_epoch, joining, leaving: Vec::new() };
            self.isr_changes.propose(local, now, proposal);
        }
    }

    /// When a follower that was evicted early may rejoin, or `None` if it has no penalty. It must first keep up for the
    /// length of its penalty. The penalty is waived when the follower is needed: to bring the ISR up to the eviction
    /// floor, or to replace another member that is stalling.
    fn penalty_end(
        &mut self,
        local: &LocalReplica<W>,
        index: usize,
        timeout: Duration,
        now: Instant,
    ) -> Option<Instant> {
        let state = local.state();
        let follower = &self.followers[index];
        let &(_, millis) = state
            .penalized
            .iter()
            .find(|&&(node, _)| node == follower.node && state.isr.len() >= state.eviction_floor())?;
        let stored_end = follower.stored_end(local).filter(|_| follower.silent_since.is_none());
        let overtaken = self
            .isr_followers(local)
            .filter(|member| member.stored_end(local) < stored_end && state.isr.len() == state.eviction_floor());
        let needed_at =
            overtaken.filter_map(|member| self.behind_since(local, member)).min().map(|since| since + timeout);
        let keeping_up_since = self.followers[index].joining.keeps_up_since(stored_end, local.log.end, timeout, now);
        needed_at.into_iter().chain([keeping_up_since + Duration::from_millis(millis.into())]).min()
    }

    /// Since when an ISR member has been silent or has lacked a record.
    fn behind_since(&self, local: &LocalReplica<W>, member: &FollowerProgress) -> Option<Instant> {
        let lacking = member.stored_end(local).and_then(|stored_end| self.appended.arrival(stored_end));
        Some(lacking.into_iter().chain(member.silent_since).min()?.max(member.lag_measured_from))
    }

    /// The member's earliest eviction, or `None` if the member is neither behind nor silent.
    fn pending_eviction(&self, local: &LocalReplica<W>, member: &FollowerProgress) -> Option<Eviction> {
        let lag = self.behind_since(local, member).map(|since| Eviction {
            due: since + local.assignment.policy.lag_timeout,
            since,
            cause: EvictionCause::Lag,
        });
        let stall = self.stall(local, member).map(|(due, since)| Eviction { due, since, cause: EvictionCause::Stall });
        lag.into_iter().chain(stall).min_by_key(|eviction| eviction.due)
    }

    pub fn isr_deadline(&self, local: &LocalReplica<W>) -> Option<Instant> {
        let isr_changes = &self.isr_changes;
        let earliest_eviction = || {
            self.isr_followers(local)
                .filter_map(|member| self.pending_eviction(local, member))
                .map(|eviction| eviction.due)
                .min()
        };
        let next_proposal = match &isr_changes.pending {
            Some((_, resend)) => Some(*resend),
            None => isr_changes.recheck_at.or_else(earliest_eviction),
        };
        let trials = self.followers.iter().filter_map(|follower| follower.joining.trial_until);
        trials.chain(next_proposal).chain(isr_changes.no_additions_until).chain(isr_changes.next_penalty_end).min()
    }

    pub fn propose_removals(&mut self, local: &mut LocalReplica<W>, now: Instant) {
        if let Some((proposal, resend)) = &self.isr_changes.pending {
            if now >= *resend {
                self.isr_changes.propose(local, now, proposal.clone());
            }
            return;
        }
        let overdue = |member: &FollowerProgress| {
            let Eviction { since, cause, .. } =
                self.pending_eviction(local, member).filter(|eviction| now >= eviction.due)?;
            let millis = now.saturating_duration_since(since).as_millis() as u64;
            let records = local.log.end.past(member.stored_end(local).unwrap_or(local.high_watermark));
            let departure = match cause {
                EvictionCause::Stall => RemovalReason::Stalled { millis, records },
                EvictionCause::Lag if member.session.is_some() && records > 0 => {
                    RemovalReason::Lagged { millis, records }
                }
                EvictionCause::Lag => RemovalReason::Silent { millis },
            };
            Some((member.node, departure))
        };
        let leaving: Vec<_> = self.isr_followers(local).filter_map(overdue).collect();
        if leaving.is_empty() {
            self.isr_changes.recheck_at = None;
        } else if now >= *self.isr_changes.recheck_at.get_or_insert(now + RECHECK_DELAY) {
            self.isr_changes.recheck_at = None;
            for follower in
                self.followers.iter_mut().filter(|follower| leaving.iter().any(|&(node, _)| node == follower.node))
            {
                follower.joining.offset_at_eviction =
                    follower.stored_end(local).filter(|&stored_end| stored_end < local.log.end);
            }
            let proposal = Proposal { partition_epoch: local.state().partition_epoch, joining: Vec::new(), leaving };
            self.isr_changes.propose(local, now, proposal);
        }
    }
}
