//! Who the leader proposes to add to the ISR, and to remove.
//!
//! One proposal is out at a time. An addition binds the leader from the moment it is sent, a removal frees it only
//! once confirmed, and only a higher partition epoch ends either.

use std::time::{Duration, Instant};

use abreast_record::{NodeEpoch, Offset};

use super::leader::{Follower, Leading};
use super::{Backoff, Departure, Effect, Local, Proposal, ReplicaRequest};

const RESEND: Duration = Duration::from_millis(200);
/// After the controller turns an addition down, the leader's metadata gets this long to show why.
const HOLD_OFF: Duration = Duration::from_millis(100);
/// Under load the high watermark may always be just ahead of a follower. For one that is this close behind, it is
/// held still for at most as long: half the stall limit, within these bounds. A trial ends when the follower gets
/// there, so it costs no more than every record will once the follower is in.
const SHORTEST_TRIAL: Duration = Duration::from_millis(50);
const LONGEST_TRIAL: Duration = Duration::from_secs(1);
const FIRST_REST: Duration = Duration::from_millis(500);
const LONGEST_REST: Duration = Duration::from_secs(8);
/// A leader that was itself paused finds every follower overdue. It reads their waiting acks before it judges.
const SECOND_LOOK: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Membership {
    pending: Option<(Proposal, Instant)>,
    no_additions_until: Option<Instant>,
    second_look: Option<Instant>,
    /// When a benched follower may next return.
    bench_review: Option<Instant>,
}

#[derive(Clone, Copy)]
enum Fault {
    Lag,
    Stall,
}

/// How a follower outside the ISR is getting on.
#[derive(Default)]
pub(super) struct Joining {
    /// A high watermark that it has yet to reach, and when that was the latest.
    target: Option<(Offset, Instant)>,
    trial_until: Option<Instant>,
    resting_until: Option<Instant>,
    /// The rests after failed trials. `None` until a trial has failed.
    rests: Option<Backoff>,
    /// While it is benched: a log end that it has yet to reach and since when, and since when it has not been late.
    probe: Option<(Offset, Instant)>,
    good_since: Option<Instant>,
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
    fn track(&mut self, held: Offset, high_watermark: Offset, trial: Duration, now: Instant) {
        let reached = self.target.take_if(|&mut (target, _)| held >= target);
        let rested = self.resting_until.is_none_or(|until| now >= until);
        if reached.is_some_and(|(_, since)| now <= since + trial) && rested && self.trial_until.is_none() {
            self.trial_until = Some(now + trial);
        }
        self.target.get_or_insert((high_watermark, now));
    }

    pub fn fall_silent(&mut self) {
        self.good_since = None;
    }

    /// `held` is `None` while it is silent.
    fn keeps_up_since(&mut self, held: Option<Offset>, log_end: Offset, limit: Duration, now: Instant) -> Instant {
        if held.is_none() || self.probe.is_some_and(|(_, since)| now > since + limit) {
            self.good_since = None;
        }
        let Some(held) = held else { return now };
        self.probe = self.probe.filter(|&(end, _)| held < end).or((held < log_end).then_some((log_end, now)));
        *self.good_since.get_or_insert(now)
    }

    fn end_overdue_trial(&mut self, now: Instant) {
        if self.trial_until.take_if(|until| now >= *until).is_some() {
            let rests = self.rests.get_or_insert_with(|| Backoff::new(FIRST_REST, LONGEST_REST));
            self.resting_until = Some(now + rests.next_delay());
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
        self.membership.bench_review = None;
        let may_propose = self.membership.pending.is_none() && self.membership.no_additions_until.is_none();
        let (mut joining, stall_timeout) = (Vec::new(), self.stall_timeout(local));
        let trial = (stall_timeout.unwrap_or_default() / 2).clamp(SHORTEST_TRIAL, LONGEST_TRIAL);
        for at in 0..self.followers.len() {
            self.followers[at].joining.end_overdue_trial(now);
            if local.state().isr.contains(&self.followers[at].node) {
                continue;
            }
            let benched_until = stall_timeout.and_then(|limit| self.benched_until(local, at, limit, now));
            let follower = &mut self.followers[at];
            // A new leader's high watermark may be stale, but everything committed lies before its epoch's start.
            let held = follower
                .held(local)
                .filter(|&held| held >= self.epoch_start && Some(held) != follower.joining.stuck_at);
            let (Some(epoch), Some(held), true) = (follower.eligible(local), held, may_propose) else { continue };
            if let Some(until) = benched_until.filter(|&until| now < until) {
                self.membership.bench_review =
                    Some(self.membership.bench_review.map_or(until, |other| other.min(until)));
            } else if held >= local.high_watermark {
                (follower.joining, follower.excused_until) = (Joining::default(), now);
                joining.push((follower.node, epoch));
            } else {
                follower.joining.track(held, local.high_watermark, trial, now);
            }
        }
        if !joining.is_empty() {
            let proposal = Proposal { partition_epoch: local.state().partition_epoch, joining, leaving: Vec::new() };
            self.membership.propose(local, now, proposal);
        }
    }

    /// A follower that was evicted early stays out until it has kept up for the length of its penalty. That is waived
    /// when it is needed: to make up the floor, or to replace a member that is stalling in turn.
    fn benched_until(&mut self, local: &Local<W>, at: usize, limit: Duration, now: Instant) -> Option<Instant> {
        let (state, follower) = (local.state(), &self.followers[at]);
        let &(_, millis) = state
            .penalized
            .iter()
            .find(|&&(node, _)| node == follower.node && state.isr.len() >= state.eviction_floor())?;
        let held = follower.held(local).filter(|_| follower.silent_since.is_none());
        let overtaken =
            self.members(local).filter(|member| member.held(local) < held && state.isr.len() == state.eviction_floor());
        let needed_at =
            overtaken.filter_map(|member| self.behind_since(local, member)).min().map(|since| since + limit);
        let good_since = self.followers[at].joining.keeps_up_since(held, local.log.end, limit, now);
        needed_at.into_iter().chain([good_since + Duration::from_millis(millis.into())]).min()
    }

    /// Since when an ISR member has been silent or has lacked a record.
    fn behind_since(&self, local: &Local<W>, member: &Follower) -> Option<Instant> {
        let lacking = member.held(local).and_then(|held| self.appended.arrival(held));
        Some(lacking.into_iter().chain(member.silent_since).min()?.max(member.excused_until))
    }

    /// When an ISR member will have to go if nothing changes, and since when it has been at fault.
    fn verdict(&self, local: &Local<W>, member: &Follower) -> Option<(Instant, Instant, Fault)> {
        let lag = self
            .behind_since(local, member)
            .map(|since| (since + local.assignment.policy.lag_timeout, since, Fault::Lag));
        let stall = self.stall(local, member).map(|(due, since)| (due, since, Fault::Stall));
        lag.into_iter().chain(stall).min_by_key(|&(due, ..)| due)
    }

    pub fn membership_deadline(&self, local: &Local<W>) -> Option<Instant> {
        let membership = &self.membership;
        let next_eviction =
            || self.members(local).filter_map(|member| self.verdict(local, member)).map(|(due, ..)| due).min();
        let next_proposal = match &membership.pending {
            Some((_, resend)) => Some(*resend),
            None => membership.second_look.or_else(next_eviction),
        };
        let trials = self.followers.iter().filter_map(|follower| follower.joining.trial_until);
        trials.chain(next_proposal).chain(membership.no_additions_until).chain(membership.bench_review).min()
    }

    pub fn evict_laggards(&mut self, local: &mut Local<W>, now: Instant) {
        if let Some((proposal, resend)) = &self.membership.pending {
            if now >= *resend {
                self.membership.propose(local, now, proposal.clone());
            }
            return;
        }
        let overdue = |member: &Follower| {
            let (_, since, fault) = self.verdict(local, member).filter(|&(due, ..)| now >= due)?;
            let millis = now.saturating_duration_since(since).as_millis() as u64;
            let records = local.log.end.past(member.held(local).unwrap_or(local.high_watermark));
            let departure = match fault {
                Fault::Stall => Departure::Stalled { millis, records },
                Fault::Lag if member.session.is_some() && records > 0 => Departure::Lagged { millis, records },
                Fault::Lag => Departure::Silent { millis },
            };
            Some((member.node, departure))
        };
        let leaving: Vec<_> = self.members(local).filter_map(overdue).collect();
        if leaving.is_empty() {
            self.membership.second_look = None;
        } else if now >= *self.membership.second_look.get_or_insert(now + SECOND_LOOK) {
            self.membership.second_look = None;
            for follower in
                self.followers.iter_mut().filter(|follower| leaving.iter().any(|&(node, _)| node == follower.node))
            {
                follower.joining.stuck_at = follower.held(local).filter(|&held| held < local.log.end);
            }
            let proposal = Proposal { partition_epoch: local.state().partition_epoch, joining: Vec::new(), leaving };
            self.membership.propose(local, now, proposal);
        }
    }
}
