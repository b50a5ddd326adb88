//! Telling who is slow: a follower, by comparing it with the others, or the leader itself.
//!
//! A follower's clock starts when enough replicas to do without it hold a record that it lacks. If every follower
//! lags, or the leader's own disk does, no clock starts.
//!
//! A follower that has fallen silent gets the stall limit. One that is still heard may only be meeting what the
//! healthy replicas have met too, such as a disk busy with writeback, and is judged by the worst that they have shown.

use std::time::{Duration, Instant};

use abreast_record::Offset;

use super::leader::{Follower, Leading};
use super::shard_health::Peak;
use super::timeline::Timeline;
use super::{Effect, Local, ReplicaRequest, Unfit};

/// A follower is allowed this multiple of what the healthy replicas have lately taken, up to `LONGEST_LIMIT`.
const HEADROOM: u32 = 3;
const LONGEST_LIMIT: Duration = Duration::from_secs(2);
/// Where links are equally slow and all full, the whole queue of writes wanders from one follower to another. One that
/// is heard is allowed this multiple of what the healthy replicas typically take, however long that is.
const QUEUEING: u32 = 16;
const HALF_LIFE: Duration = Duration::from_secs(2);
/// A leader gives up after this long, or after eight stall limits if that is longer.
const UNFIT_AFTER: Duration = Duration::from_secs(3);
const UNFIT_REPEAT: Duration = Duration::from_millis(500);

pub(super) struct Stalls {
    /// When the leader and enough followers to make up the floor had reached each offset.
    shared: Timeline,
    shared_end: Offset,
    /// The longest that this has lately taken.
    usual: Peak,
    /// Time with nobody to spare teaches nothing: it could be that of the very follower that is in trouble.
    spare_since: Instant,
    /// No clock runs from before this.
    pub since: Instant,
    last_hand_over: Option<Instant>,
}

impl Stalls {
    pub fn new(high_watermark: Offset, now: Instant) -> Stalls {
        Stalls {
            shared: Timeline::default(),
            shared_end: high_watermark,
            usual: Peak::default(),
            spare_since: now,
            since: now,
            last_hand_over: None,
        }
    }
}

fn with_headroom(healthy: Duration) -> Duration {
    (healthy * HEADROOM).min(LONGEST_LIMIT)
}

impl<W> Leading<W> {
    pub fn members<'a>(&'a self, local: &'a Local<W>) -> impl Iterator<Item = &'a Follower> + Clone {
        self.followers.iter().filter(|follower| local.state().isr.contains(&follower.node))
    }

    /// How long a follower may hold the others back. `None` if early eviction is off.
    pub fn stall_timeout(&self, local: &Local<W>) -> Option<Duration> {
        Some(local.assignment.policy.stall_timeout?.max(with_headroom(self.stalls.usual.longest)))
    }

    /// The same for a follower that is heard all the while.
    pub fn patient_limit(&self, local: &Local<W>) -> Option<Duration> {
        let (peak, typical) = (local.shard_health.healthy_peak(), local.shard_health.healthy_typical());
        Some(self.stall_timeout(local)?.max(with_headroom(peak)).max(typical * QUEUEING))
    }

    /// Notes how far the fastest replicas have got. To be called before the high watermark moves.
    pub fn watch_progress(&mut self, local: &Local<W>, now: Instant) {
        let (floor, ends) =
            (local.state().eviction_floor(), self.members(local).filter_map(|follower| follower.held(local)));
        let widely_held =
            ends.clone().filter(move |&end| 1 + ends.clone().filter(|&other| other >= end).count() >= floor).max();
        let shared_end = widely_held.unwrap_or_default().min(local.held());
        let stalls = &mut self.stalls;
        if local.state().isr.len() <= floor {
            stalls.spare_since = now;
        }
        if shared_end > stalls.shared_end {
            if let Some(arrived) = self.appended.arrival(stalls.shared_end) {
                let wait = now.saturating_duration_since(arrived.max(stalls.since).max(stalls.spare_since));
                stalls.usual = stalls.usual.with(wait, now, HALF_LIFE);
                local.shard_health.note_healthy(now, wait);
            }
            stalls.shared_end = shared_end;
            stalls.shared.extend_to(shared_end, now);
        }
        stalls.shared.forget_before(local.high_watermark);
    }

    /// When it will have held back the others for too long, and since when it has.
    pub fn stall(&self, local: &Local<W>, follower: &Follower) -> Option<(Instant, Instant)> {
        let since = self.stalling_since(local, follower)?;
        let heard = follower.session.as_ref().and_then(|session| local.shard_health.last_heard(session.peer.link));
        let if_silent = heard.map_or(since, |heard| heard.max(since)) + self.stall_timeout(local)?;
        Some((if_silent.min(since + self.patient_limit(local)?), since))
    }

    /// Since when it has held back replicas that could do without it.
    fn stalling_since(&self, local: &Local<W>, follower: &Follower) -> Option<Instant> {
        let since = self.stalls.shared.arrival(follower.held(local).unwrap_or_default())?;
        let is_at_fault =
            !follower.waits_for_our_disk() && local.state().can_evict_early(follower.node, &local.assignment.nodes);
        is_at_fault.then_some(since.max(follower.excused_until).max(self.stalls.since))
    }

    /// With neither the controller nor a follower in reach, it has very likely been replaced.
    pub fn is_cut_off(&self, local: &Local<W>) -> bool {
        let mut members = self.members(local).peekable();
        local.shard_health.is_controller_lost()
            && members.peek().is_some()
            && members.all(|follower| follower.silent_since.is_some())
    }

    /// Why another replica had better lead, and when that will have gone on for long enough.
    fn unfit(&self, local: &Local<W>) -> Option<(Instant, Unfit)> {
        let patience = UNFIT_AFTER.max(local.assignment.policy.stall_timeout?.saturating_mul(8));
        let mut members = self.members(local);
        let silences = members.clone().map(|follower| follower.silent_since);
        // One silent follower says nothing about which of the two is at fault.
        let unreachable =
            silences.clone().min().flatten().and(silences.max().flatten()).filter(|_| local.state().isr.len() > 2);
        let is_overtaken = members.any(|follower| follower.held(local) > Some(local.held()));
        let hung = self.appended.arrival(local.held()).filter(|_| is_overtaken);
        let (since, why) =
            hung.map(|since| (since, Unfit::DiskHangs)).or(unreachable.map(|since| (since, Unfit::Unreachable)))?;
        let due = since.max(self.stalls.since) + patience;
        Some((self.stalls.last_hand_over.map_or(due, |last| due.max(last + UNFIT_REPEAT)), why))
    }

    pub fn hand_over_deadline(&self, local: &Local<W>) -> Option<Instant> {
        self.unfit(local).map(|(due, _)| due)
    }

    pub fn hand_over_if_unfit(&mut self, local: &mut Local<W>, now: Instant) {
        if let Some((_, why)) = self.unfit(local).filter(|&(due, _)| now >= due) {
            self.stalls.last_hand_over = Some(now);
            let request = ReplicaRequest::HandOver { partition_epoch: local.state().partition_epoch, why };
            local.effects.push(Effect::ToController(request));
        }
    }
}
