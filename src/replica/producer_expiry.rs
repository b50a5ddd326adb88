//! Forgetting idempotent producers that have not written for `producer.id.expiration.ms`.
//!
//! A batch's own timestamp can be any time that the producer chose. So each replica notes now and then where its log
//! ends, and learns from those notes how long ago a batch was written.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use abreast_record::Offset;

use super::ReplicaManager;

/// A replica makes at most this many notes in one expiration period.
const NOTES_PER_PERIOD: u32 = 8;
/// The shortest time between two checks.
const MIN_INTERVAL: Duration = Duration::from_millis(250);

/// Where one replica's log ended at some times in the past, the oldest first. A truncation makes them invalid.
#[derive(Default)]
pub(super) struct PastLogEnds(VecDeque<(Instant, Offset)>);

impl PastLogEnds {
    /// Notes that the log ends at `end` now. Returns an offset that the log had reached at least `period` ago.
    pub fn advance(&mut self, now: Instant, end: Offset, period: Duration) -> Option<Offset> {
        if self.0.back().is_none_or(|&(time, last)| end > last && now >= time + period / NOTES_PER_PERIOD) {
            self.0.push_back((now, end));
        }
        let old = self.0.partition_point(|&(time, _)| now >= time + period);
        self.0.drain(..old.checked_sub(1)?);
        self.0.front().map(|&(_, end)| end)
    }
}

/// Runs for the life of the shard.
pub async fn run_producer_expiry(manager: Rc<ReplicaManager>) {
    let mut view = manager.controller.view.clone();
    let mut last_check = Instant::now();
    loop {
        let settings = view.borrow_and_update().image.cluster_settings();
        let interval = settings.producer_expiry_interval.min(settings.producer_expiry / NOTES_PER_PERIOD);
        match tokio::time::timeout_at((last_check + interval.max(MIN_INTERVAL)).into(), view.changed()).await {
            Ok(Ok(())) => {}
            Ok(Err(_)) => return,
            Err(_) => {
                last_check = Instant::now();
                let replicas = manager.replicas.borrow();
                replicas.values().for_each(|replica| replica.expire_producers(settings.producer_expiry));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_a_busy_log_an_offset_expires_never_early_and_not_much_late() {
        let start = Instant::now();
        let mut past = PastLogEnds::default();
        for second in 0..1000 {
            let expired = past.advance(start + Duration::from_secs(second), Offset(second), Duration::from_secs(80));
            assert_eq!(expired, second.checked_sub(80).map(|exact| Offset(exact / 10 * 10)));
            assert!(past.0.len() <= 9);
        }
    }
}
