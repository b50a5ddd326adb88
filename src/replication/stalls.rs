//! Detects which replica is slow: a follower, by comparison with the other replicas, or the leader itself.
//!
//! A follower's stall begins when it lacks a record that enough other replicas have stored to commit it without that
//! follower. If all followers lag, or the leader's own disk does, no follower is stalling.
//!
//! A silent follower is evicted after the stall timeout. A follower whose frames still arrive may only have a delay
//! that healthy replicas also have at times, such as a disk that is busy with writeback. Its timeout is based on the
//! peak latency of the healthy replicas.

use std::time::{Duration, Instant};

use abreast_record::Offset;

use super::leader::{FollowerProgress, LeaderState};
use super::shard_health::Peak;
use super::timeline::Timeline;
use super::{Effect, HandOverReason, LocalReplica, ReplicaRequest};

/// A follower may take this multiple of the recent peak latency of the healthy replicas, up to
/// [`MAX_ADAPTIVE_TIMEOUT`].
const PEAK_FACTOR: u32 = 3;
const MAX_ADAPTIVE_TIMEOUT: Duration = Duration::from_secs(2);
/// When all links are equally slow and saturated, the whole backlog of writes shifts from one follower to another. So a
/// follower whose frames still arrive may take this multiple of the typical latency of the healthy replicas, with no
/// upper bound.
const TYPICAL_FACTOR: u32 = 16;
const HALF_LIFE: Duration = Duration::from_secs(2);
/// A leader whose disk hangs, or that no follower can reach, hands over after this long, or after eight stall timeouts
/// if that is longer.
const MIN_HAND_OVER_TIMEOUT: Duration = Duration::from_secs(3);
const HAND_OVER_RESEND_INTERVAL: Duration = Duration::from_millis(500);

/// Measures the progress of a partition's fastest replicas, which is the baseline for detecting a stalled follower.
pub(super) struct StallDetector {
    /// When each offset was reached by as many replicas as the eviction floor, including the leader.
    floor_progress: Timeline,
    floor_end: Offset,
    /// How far the fastest follower in the ISR has stored the log.
    fastest_end: Offset,
    /// The recent peak of the time from an append until that many replicas had stored the record.
    peak_latency: Peak,
    /// Since when the ISR has been above the eviction floor. While the ISR is at its floor, commit latency includes the
    /// slow follower's own delay, so that time is left out of the baseline.
    above_floor_since: Instant,
    /// No stall is measured from before this time.
    pub since: Instant,
    last_hand_over: Option<Instant>,
}

impl StallDetector {
    pub fn new(high_watermark: Offset, now: Instant) -> StallDetector {
        StallDetector {
            floor_progress: Timeline::default(),
            floor_end: high_watermark,
            fastest_end: high_watermark,
            peak_latency: Peak::default(),
            above_floor_since: now,
            since: now,
            last_hand_over: None,
        }
    }
}

fn adaptive_timeout(peak_latency: Duration) -> Duration {
    (peak_latency * PEAK_FACTOR).min(MAX_ADAPTIVE_TIMEOUT)
}

impl<W> LeaderState<W> {
    /// The followers that are in the ISR.
    pub fn isr_followers<'a>(
        &'a self,
        local: &'a LocalReplica<W>,
    ) -> impl Iterator<Item = &'a FollowerProgress> + Clone {
        self.followers.iter().filter(|follower| local.state().isr.contains(&follower.node))
    }

    /// How long a silent follower may delay the high watermark. `None` if early eviction is off.
    pub fn stall_timeout(&self, local: &LocalReplica<W>) -> Option<Duration> {
        let is_starved = local.shard_health.is_starved();
        let adaptive = if is_starved { MAX_ADAPTIVE_TIMEOUT } else { adaptive_timeout(self.stalls.peak_latency.max) };
        Some(local.assignment.policy.stall_timeout?.max(adaptive))
    }

    /// How long a follower whose frames still arrive may delay the high watermark.
    pub fn active_stall_timeout(&self, local: &LocalReplica<W>) -> Option<Duration> {
        let peak = local.shard_health.peak_latency();
        let typical = local.shard_health.typical_latency();
        Some(self.stall_timeout(local)?.max(adaptive_timeout(peak)).max(typical * TYPICAL_FACTOR))
    }

    /// Records the progress of the fastest replicas. Call it before the high watermark advances.
    pub fn record_progress(&mut self, local: &LocalReplica<W>, now: Instant) {
        let floor = local.state().eviction_floor();
        let ends = self.isr_followers(local).filter_map(|follower| follower.stored_end(local));
        let fastest_end = ends.clone().max().unwrap_or_default();
        let stored_by_floor =
            ends.clone().filter(move |&end| 1 + ends.clone().filter(|&other| other >= end).count() >= floor).max();
        let floor_end = stored_by_floor.unwrap_or_default().min(local.stored_end());
        let stalls = &mut self.stalls;
        if local.state().isr.len() <= floor {
            stalls.above_floor_since = now;
        }
        if fastest_end > stalls.fastest_end {
            if let Some(arrived) = self.appended.arrival(stalls.fastest_end.max(local.high_watermark)) {
                local
                    .shard_health
                    .record_follower_latency(now, now.saturating_duration_since(arrived.max(stalls.since)));
            }
            stalls.fastest_end = fastest_end;
        }
        if floor_end > stalls.floor_end {
            if let Some(arrived) = self.appended.arrival(stalls.floor_end) {
                let latency = now.saturating_duration_since(arrived.max(stalls.since).max(stalls.above_floor_since));
                stalls.peak_latency = stalls.peak_latency.with(latency, now, HALF_LIFE);
                local.shard_health.record_latency(now, latency);
            }
            stalls.floor_end = floor_end;
            stalls.floor_progress.extend_to(floor_end, now);
        }
        stalls.floor_progress.forget_before(local.high_watermark);
    }

    /// For a follower that is stalling: when its timeout ends, and when its stall began.
    pub fn stall(&self, local: &LocalReplica<W>, follower: &FollowerProgress) -> Option<(Instant, Instant)> {
        let since = self.stalling_since(local, follower)?;
        let last_frame = follower.session.as_ref().and_then(|session| local.shard_health.last_frame(session.peer.link));
        let if_silent = last_frame.map_or(since, |last_frame| last_frame.max(since)) + self.stall_timeout(local)?;
        Some((if_silent.min(since + self.active_stall_timeout(local)?), since))
    }

    /// Since when the follower has delayed replicas that could commit without it.
    fn stalling_since(&self, local: &LocalReplica<W>, follower: &FollowerProgress) -> Option<Instant> {
        let since = self.stalls.floor_progress.arrival(follower.stored_end(local).unwrap_or_default())?;
        let is_at_fault =
            !follower.waits_for_leader_disk() && local.state().can_evict_early(follower.node, &local.assignment.nodes);
        is_at_fault.then_some(since.max(follower.lag_measured_from).max(self.stalls.since))
    }

    /// Whether the leader has lost contact with the controller and with all followers in the ISR. It has then very
    /// likely been replaced.
    pub fn is_isolated(&self, local: &LocalReplica<W>) -> bool {
        let mut isr_followers = self.isr_followers(local).peekable();
        local.shard_health.is_controller_lost()
            && isr_followers.peek().is_some()
            && isr_followers.all(|follower| follower.silent_since.is_some())
    }

    /// If another replica should lead: when to request the handover, and the reason.
    fn pending_hand_over(&self, local: &LocalReplica<W>) -> Option<(Instant, HandOverReason)> {
        let timeout = MIN_HAND_OVER_TIMEOUT.max(local.assignment.policy.stall_timeout?.saturating_mul(8));
        let mut isr_followers = self.isr_followers(local);
        let silences = isr_followers.clone().map(|follower| follower.silent_since);
        // With only one follower, silence does not show whether the fault is the follower's or the leader's.
        let unreachable =
            silences.clone().min().flatten().and(silences.max().flatten()).filter(|_| local.state().isr.len() > 2);
        let is_overtaken = isr_followers.any(|follower| follower.stored_end(local) > Some(local.stored_end()));
        let hung = self.appended.arrival(local.stored_end()).filter(|_| is_overtaken);
        // When every node's disk has a long queue, some partitions are written first on a follower by chance. A handover
        // would only move them to the end of another queue.
        let disk_timeout = timeout.max(local.shard_health.peak_follower_latency() * PEAK_FACTOR);
        let (since, timeout, why) = hung
            .map(|since| (since, disk_timeout, HandOverReason::DiskHangs))
            .or(unreachable.map(|since| (since, timeout, HandOverReason::Unreachable)))?;
        let due = since.max(self.stalls.since) + timeout;
        Some((self.stalls.last_hand_over.map_or(due, |last| due.max(last + HAND_OVER_RESEND_INTERVAL)), why))
    }

    pub fn hand_over_deadline(&self, local: &LocalReplica<W>) -> Option<Instant> {
        self.pending_hand_over(local).map(|(due, _)| due)
    }

    pub fn hand_over_if_unfit(&mut self, local: &mut LocalReplica<W>, now: Instant) {
        if let Some((_, why)) = self.pending_hand_over(local).filter(|&(due, _)| now >= due) {
            self.stalls.last_hand_over = Some(now);
            let request = ReplicaRequest::HandOver { partition_epoch: local.state().partition_epoch, why };
            local.effects.push(Effect::ToController(request));
        }
    }
}
