//! Decides when a leader treats a replication link as silent.

use std::time::{Duration, Instant};

/// A follower sends a frame at least this often, even if the frame is empty. The interval is well below the default
/// stall timeout, so that a busy follower is not mistaken for a silent one.
pub const KEEP_ALIVE_INTERVAL: Duration = Duration::from_millis(100);
/// A link is silent once not even a keep-alive has arrived for this long.
const SILENCE_TIMEOUT: Duration = Duration::from_millis(600);

/// Monitors one link from a follower, on the leader's side. Call [`on_frame`](Self::on_frame) for each frame, and
/// [`on_timer`](Self::on_timer) at the [`deadline`](Self::deadline). When either returns true, notify every partition
/// on the link.
pub struct LinkMonitor {
    last_frame: Instant,
    next_check: Instant,
    is_silent: bool,
}

impl LinkMonitor {
    pub fn new(now: Instant) -> LinkMonitor {
        LinkMonitor { last_frame: now, next_check: now + SILENCE_TIMEOUT, is_silent: false }
    }

    pub fn last_frame(&self) -> Instant {
        self.last_frame
    }

    /// When to call [`on_timer`](Self::on_timer), or `None` while the link is silent. A frame does not move the
    /// deadline, so a busy link causes no timer updates.
    pub fn deadline(&self) -> Option<Instant> {
        (!self.is_silent).then_some(self.next_check)
    }

    /// Returns true if the link has just become silent.
    pub fn on_timer(&mut self, now: Instant) -> bool {
        if self.deadline().is_none_or(|due| now < due) {
            return false;
        }
        // A timer that fires late means that the leader itself was paused. The follower's frames may be waiting to be
        // read, so the link is checked again a little later.
        let was_paused = now >= self.next_check + KEEP_ALIVE_INTERVAL;
        self.is_silent = !was_paused && now >= self.last_frame + SILENCE_TIMEOUT;
        self.next_check = (self.last_frame + SILENCE_TIMEOUT).max(now + KEEP_ALIVE_INTERVAL);
        self.is_silent
    }

    /// Records that a frame has arrived. Returns true if the link was silent until now.
    pub fn on_frame(&mut self, now: Instant) -> bool {
        self.last_frame = now;
        std::mem::take(&mut self.is_silent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_silent_after_the_timeout_unless_the_leader_itself_was_paused() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut link = LinkMonitor::new(start);
        assert!(!link.on_frame(at(300)) && !link.on_timer(at(600)));
        assert_eq!(link.deadline(), Some(at(900)));
        assert!(!link.on_timer(at(5000)));
        assert!(link.on_timer(at(5100)));
        assert_eq!((link.deadline(), link.last_frame()), (None, at(300)));
        assert!(link.on_frame(at(6000)) && !link.on_timer(at(6000)));
        assert_eq!(link.deadline(), Some(at(6600)));
    }
}
