//! The measurements that the replicas of one shard share. The disk, the links and the connection to the controller
//! belong to the node, and a single partition sees too little of them to know what is normal.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::LinkId;

/// Writeback stalls a busy disk only now and then, so the peak latency must decay slowly to include those stalls.
const HALF_LIFE: Duration = Duration::from_secs(30);
/// The followers' peak latency must be forgotten soon, because it delays the handover by a leader whose disk hangs.
const FOLLOWER_HALF_LIFE: Duration = Duration::from_secs(5);
/// The typical latency is a moving average over about this many samples.
const SAMPLES: u32 = 32;
/// A timer that fires this late shows that the shard did not run.
const MIN_PAUSE: Duration = Duration::from_millis(30);
/// For how long after a pause the shard counts as short of CPU time, as under a container's quota. The longer period
/// applies when the pauses repeat.
const FIRST_STARVED_PERIOD: Duration = Duration::from_millis(500);
const STARVED_PERIOD: Duration = Duration::from_secs(3);

/// The maximum of a series of latencies. It decays with time.
#[derive(Clone, Copy, Default)]
pub(super) struct Peak {
    pub max: Duration,
    updated: Option<Instant>,
}

impl Peak {
    pub fn with(self, latency: Duration, now: Instant, half_life: Duration) -> Peak {
        let age = self.updated.map_or(Duration::ZERO, |updated| now.saturating_duration_since(updated));
        Peak { max: latency.max(self.max.mul_f64(0.5f64.powf(age.div_duration_f64(half_life)))), updated: Some(now) }
    }
}

/// The latency of healthy replicas, the time of the last frame on each link, the shard's own pauses, and whether the
/// controller is reachable. A shard has one, which all its replicas share.
#[derive(Default)]
pub struct ShardHealth {
    peak: Cell<Peak>,
    typical: Cell<Duration>,
    follower_peak: Cell<Peak>,
    last_frames: RefCell<FxHashMap<LinkId, Instant>>,
    controller_lost: Cell<bool>,
    starved_until: Cell<Option<Instant>>,
}

impl ShardHealth {
    /// Records that a frame has arrived on the link. A keep-alive counts too.
    pub fn on_link_frame(&self, now: Instant, link: LinkId) {
        self.last_frames.borrow_mut().insert(link, now);
    }

    pub fn on_link_closed(&self, link: LinkId) {
        self.last_frames.borrow_mut().remove(&link);
    }

    /// Records whether this node has lost contact with the active controller.
    pub fn set_controller_lost(&self, lost: bool) {
        self.controller_lost.set(lost);
    }

    /// Records how late a short timer has fired. Call it again and again while the shard takes writes, and for as long as
    /// it [is starved](Self::is_starved).
    pub fn on_timer_delay(&self, now: Instant, delay: Duration) {
        if delay >= MIN_PAUSE {
            let period = if self.is_starved() { STARVED_PERIOD } else { FIRST_STARVED_PERIOD };
            self.starved_until.set(Some(now + period));
        }
        self.starved_until.update(|until| until.filter(|&until| now < until));
    }

    /// Whether the shard has been paused lately. Its followers may then run under the same limits.
    pub fn is_starved(&self) -> bool {
        self.starved_until.get().is_some()
    }

    pub(super) fn is_controller_lost(&self) -> bool {
        self.controller_lost.get()
    }

    pub(super) fn last_frame(&self, link: LinkId) -> Option<Instant> {
        self.last_frames.borrow().get(&link).copied()
    }

    /// Records how long a leader and its fastest followers took to store a record.
    pub(super) fn record_latency(&self, now: Instant, latency: Duration) {
        self.peak.update(|peak| peak.with(latency, now, HALF_LIFE));
        self.typical.update(|mean| ((mean * (SAMPLES - 1) + latency) / SAMPLES).min(self.peak_latency()));
    }

    /// Records how long a partition's fastest follower took to store a record, whatever the leader's disk did.
    pub(super) fn record_follower_latency(&self, now: Instant, latency: Duration) {
        self.follower_peak.update(|peak| peak.with(latency, now, FOLLOWER_HALF_LIFE));
    }

    pub(super) fn peak_follower_latency(&self) -> Duration {
        self.follower_peak.get().max
    }

    pub(super) fn typical_latency(&self) -> Duration {
        self.typical.get()
    }

    pub(super) fn peak_latency(&self) -> Duration {
        self.peak.get().max
    }
}
