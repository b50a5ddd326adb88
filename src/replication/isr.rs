//! Who the leader proposes to add to the ISR, and to remove.
//!
//! One proposal is out at a time. An addition binds the leader from the moment it is sent, a removal frees it only
//! once confirmed, and only a higher partition epoch ends either.

use std::time::{Duration, Instant};

use abreast_record::{NodeEpoch, Offset};

use super::leader::{Follower, Leading};
use super::{Departure, Effect, Local, Proposal, ReplicaRequest};

const RESEND: Duration = Duration::from_millis(200);
/// After the controller turns an addition down, the leader's metadata gets this long to show why.
const HOLD_OFF: Duration = Duration::from_millis(100);
/// Under load the high watermark may always be just ahead of a follower. For one that is this close behind, it is
/// held still for this long.
const TRIAL: Duration = Duration::from_millis(50);
const FIRST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(8);
/// A leader that was itself paused finds every follower overdue. It reads their waiting acks before it judges.
const SECOND_LOOK: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Membership {
    pending: Option<(Proposal, Instant)>,
    no_additions_until: Option<Instant>,
    second_look: Option<Instant>,
}

/// How a follower outside the ISR is getting on.
#[derive(Default)]
pub(super) struct Joining {
    /// A high watermark that it has yet to reach, and when that was the latest.
    target: Option<(Offset, Instant)>,
    trial_until: Option<Instant>,
    resting_until: Option<Instant>,
    failed_trials: u32,
    /// Where it stood when it was evicted for lag. The high watermark may be there too, so that alone is no catching up.
    stuck_at: Option<Offset>,
}

impl Membership {
    pub fn on_assignment<W>(&mut self, local: &Local<W>, now: Instant) {
        let state = local.state();
        if let Some((proposal, _)) =
            self.pending.take_if(|(proposal, _)| state.partition_epoch > proposal.partition_epoch)
            && proposal.joining.iter().any(|(node, _)| !state.isr.contains(node))
        {
            self.no_additions_until = Some(now + HOLD_OFF);
        }
    }

    fn propose<W>(&mut self, local: &mut Local<W>, now: Instant, proposal: Proposal) {
        local.effects.push(Effect::ToController(ReplicaRequest::Propose(proposal.clone())));
        self.pending = Some((proposal, now + RESEND));
    }
}

impl Follower {
    /// The epoch of its node, if the controller would let it in.
    fn eligible<W>(&self, local: &Local<W>) -> Option<NodeEpoch> {
        let epoch = self.session.as_ref()?.peer.epoch;
        let node = local.assignment.nodes.get(&self.node)?;
        let sound = self.silent_since.is_none() && !local.state().damaged.contains(&self.node);
        (sound && node.is_active() && node.epoch == epoch).then_some(epoch)
    }
}

impl Joining {
    /// Starts a trial if the follower reached a recent high watermark quickly.
    fn track(&mut self, held: Offset, high_watermark: Offset, now: Instant) {
        let reached = self.target.take_if(|&mut (target, _)| held >= target);
        let rested = self.resting_until.is_none_or(|until| now >= until);
        if reached.is_some_and(|(_, since)| now <= since + TRIAL) && rested && self.trial_until.is_none() {
            self.trial_until = Some(now + TRIAL);
        }
        self.target.get_or_insert((high_watermark, now));
    }

    fn end_overdue_trial(&mut self, now: Instant) {
        if self.trial_until.take_if(|until| now >= *until).is_some() {
            self.resting_until = Some(now + (FIRST_REST * (1 << self.failed_trials.min(8))).min(LONGEST_REST));
            self.failed_trials += 1;
        }
    }
}

impl<W> Leading<W> {
    /// Whether it is in the maximal ISR, or on trial.
    pub fn is_waited_for(&self, local: &Local<W>, follower: &Follower) -> bool {
        let proposed =
            |(proposal, _): &(Proposal, Instant)| proposal.joining.iter().any(|&(node, _)| node == follower.node);
        local.state().isr.contains(&follower.node)
            || self.membership.pending.as_ref().is_some_and(proposed)
            || follower.joining.trial_until.is_some()
    }

    pub fn admit_joiners(&mut self, local: &mut Local<W>, now: Instant) {
        self.membership.no_additions_until.take_if(|until| now >= *until);
        let may_propose = self.membership.pending.is_none() && self.membership.no_additions_until.is_none();
        let mut joining = Vec::new();
        for follower in &mut self.followers {
            follower.joining.end_overdue_trial(now);
            if !may_propose || local.state().isr.contains(&follower.node) {
                continue;
            }
            // A new leader's high watermark may be stale, but everything committed lies before its epoch's start.
            let held = follower
                .held(local)
                .filter(|&held| held >= self.epoch_start && Some(held) != follower.joining.stuck_at);
            let (Some(epoch), Some(held)) = (follower.eligible(local), held) else { continue };
            if held >= local.high_watermark {
                (follower.joining, follower.excused_until) = (Joining::default(), now);
                joining.push((follower.node, epoch));
            } else {
                follower.joining.track(held, local.high_watermark, now);
            }
        }
        if !joining.is_empty() {
            let proposal = Proposal { partition_epoch: local.state().partition_epoch, joining, leaving: Vec::new() };
            self.membership.propose(local, now, proposal);
        }
    }

    /// Since when an ISR member has been silent or has lacked a record.
    fn behind_since(&self, local: &Local<W>, follower: &Follower) -> Option<Instant> {
        let lacking = follower.held(local).and_then(|held| self.appended.arrival(held));
        let since = lacking.into_iter().chain(follower.silent_since).min()?;
        local.state().isr.contains(&follower.node).then_some(since.max(follower.excused_until))
    }

    pub fn membership_deadline(&self, local: &Local<W>) -> Option<Instant> {
        let membership = &self.membership;
        let earliest_lag = || self.followers.iter().filter_map(|follower| self.behind_since(local, follower)).min();
        let next_proposal = match &membership.pending {
            Some((_, resend)) => Some(*resend),
            None => membership.second_look.or_else(|| Some(earliest_lag()? + local.assignment.policy.lag_limit)),
        };
        let trials = self.followers.iter().filter_map(|follower| follower.joining.trial_until);
        trials.chain(next_proposal).chain(membership.no_additions_until).min()
    }

    pub fn evict_laggards(&mut self, local: &mut Local<W>, now: Instant) {
        if let Some((proposal, resend)) = &self.membership.pending {
            if now >= *resend {
                self.membership.propose(local, now, proposal.clone());
            }
            return;
        }
        let overdue = |follower: &Follower| {
            let behind = now.saturating_duration_since(self.behind_since(local, follower)?);
            let (millis, records) =
                (behind.as_millis() as u64, local.ledger.end.past(follower.held(local).unwrap_or_default()));
            let lagged = follower.session.is_some() && records > 0;
            let departure = if lagged { Departure::Lagged { millis, records } } else { Departure::Silent { millis } };
            (behind >= local.assignment.policy.lag_limit).then_some((follower.node, departure))
        };
        let leaving: Vec<_> = self.followers.iter().filter_map(overdue).collect();
        if leaving.is_empty() {
            self.membership.second_look = None;
        } else if now >= *self.membership.second_look.get_or_insert(now + SECOND_LOOK) {
            self.membership.second_look = None;
            for follower in
                self.followers.iter_mut().filter(|follower| leaving.iter().any(|&(node, _)| node == follower.node))
            {
                follower.joining.stuck_at = follower.held(local).filter(|&held| held < local.ledger.end);
            }
            let proposal = Proposal { partition_epoch: local.state().partition_epoch, joining: Vec::new(), leaving };
            self.membership.propose(local, now, proposal);
        }
    }
}
