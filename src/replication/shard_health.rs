//! What the replicas of one shard know together. A disk, a link and the controller belong to the node, so one
//! partition by itself sees too little of them to judge.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::LinkId;

/// Writeback stalls a busy disk only now and then, so it takes a long memory to know what is normal.
const HALF_LIFE: Duration = Duration::from_secs(30);
/// Roughly how many waits the typical one is the mean of.
const SAMPLES: u32 = 32;

/// The longest of some waits, fading with time.
#[derive(Clone, Copy, Default)]
pub(super) struct Peak {
    pub longest: Duration,
    noted: Option<Instant>,
}

impl Peak {
    pub fn with(self, wait: Duration, now: Instant, half_life: Duration) -> Peak {
        let age = self.noted.map_or(Duration::ZERO, |noted| now.saturating_duration_since(noted));
        Peak { longest: wait.max(self.longest.mul_f64(0.5f64.powf(age.div_duration_f64(half_life)))), noted: Some(now) }
    }
}

#[derive(Default)]
pub struct ShardHealth {
    healthy: Cell<Peak>,
    typical: Cell<Duration>,
    heard: RefCell<FxHashMap<LinkId, Instant>>,
    controller_lost: Cell<bool>,
}

impl ShardHealth {
    /// Anything at all has come over the link.
    pub fn on_link_heard(&self, now: Instant, link: LinkId) {
        self.heard.borrow_mut().insert(link, now);
    }

    pub fn on_link_closed(&self, link: LinkId) {
        self.heard.borrow_mut().remove(&link);
    }

    /// Whether this node has lost touch with the active controller.
    pub fn set_controller_lost(&self, lost: bool) {
        self.controller_lost.set(lost);
    }

    pub(super) fn is_controller_lost(&self) -> bool {
        self.controller_lost.get()
    }

    pub(super) fn last_heard(&self, link: LinkId) -> Option<Instant> {
        self.heard.borrow().get(&link).copied()
    }

    /// A leader and its fastest followers took this long over a record.
    pub(super) fn note_healthy(&self, now: Instant, wait: Duration) {
        self.healthy.update(|peak| peak.with(wait, now, HALF_LIFE));
        self.typical.update(|mean| ((mean * (SAMPLES - 1) + wait) / SAMPLES).min(self.healthy_peak()));
    }

    pub(super) fn healthy_typical(&self) -> Duration {
        self.typical.get()
    }

    pub(super) fn healthy_peak(&self) -> Duration {
        self.healthy.get().longest
    }
}
