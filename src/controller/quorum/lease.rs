//! A follower's promise not to help depose a leader that it has heard lately.
//!
//! Raft has such a lease too, but once that one is ended early, it stays ended for the whole term. This one comes back
//! with the leader's next message.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::VoterId;

/// What a follower has last heard from the Raft leader. While the lease holds, the follower refuses pre-votes.
pub struct LeaderLease {
    duration: Duration,
    last_append: Cell<Option<(VoterId, Instant)>>,
    is_ended: Cell<bool>,
}

impl LeaderLease {
    pub(super) fn new(duration: Duration) -> LeaderLease {
        LeaderLease { duration, last_append: Cell::default(), is_ended: Cell::default() }
    }

    /// The leader has sent entries or a heartbeat.
    pub(super) fn renew(&self, leader: VoterId) {
        self.last_append.set(Some((leader, Instant::now())));
        self.is_ended.set(false);
    }

    pub fn end(&self) {
        self.is_ended.set(true);
    }

    pub(super) fn holds(&self) -> bool {
        !self.is_ended.get() && self.last_append.get().is_some_and(|(_, time)| time.elapsed() < self.duration)
    }

    /// When that voter last renewed the lease.
    pub fn renewed_by(&self, leader: VoterId) -> Option<Instant> {
        self.last_append.get().filter(|&(from, _)| from == leader).map(|(_, time)| time)
    }
}
