//! Timing how long each produced batch waits for its replica, for the leader's disk, and for the followers.

use std::collections::VecDeque;
use std::time::Instant;

use abreast_record::Offset;

use crate::metrics::ShardMetrics;

/// While this many of a partition's batches are unfinished, further batches are not timed.
const MAX_TIMED: usize = 4096;

/// One batch that is being timed.
struct TimedBatch {
    end: Offset,
    arrived: Instant,
    stage_began: Instant,
    awaits_commit: bool,
}

/// Follows the batches that one leader has appended through their stages. Each queue is in offset order.
#[derive(Default)]
pub(super) struct ProduceLatency {
    unwritten: VecDeque<TimedBatch>,
    uncommitted: VecDeque<TimedBatch>,
}

impl ProduceLatency {
    /// A batch that ends at `end` has just been appended.
    pub fn start(&mut self, metrics: &ShardMetrics, end: Offset, arrived: Instant, now: Instant, awaits_commit: bool) {
        metrics.queue.observe((now - arrived).as_secs_f64());
        if self.unwritten.len() + self.uncommitted.len() < MAX_TIMED {
            self.unwritten.push_back(TimedBatch { end, arrived, stage_began: now, awaits_commit });
        }
    }

    pub fn advance(&mut self, metrics: &ShardMetrics, now: Instant, written: Offset, committed: Offset) {
        let seconds_since = |time: Instant| (now - time).as_secs_f64();
        while let Some(batch) = self.unwritten.pop_front_if(|batch| batch.end <= written) {
            metrics.disk.observe(seconds_since(batch.stage_began));
            if batch.awaits_commit {
                self.uncommitted.push_back(TimedBatch { stage_began: now, ..batch });
            } else {
                metrics.whole.observe(seconds_since(batch.arrived));
            }
        }
        while let Some(batch) = self.uncommitted.pop_front_if(|batch| batch.end <= committed) {
            metrics.followers.observe(seconds_since(batch.stage_began));
            metrics.whole.observe(seconds_since(batch.arrived));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::metrics::{Metrics, MetricsSnapshot};

    #[test]
    fn each_stage_is_charged_its_own_time() {
        let metrics = Metrics::default();
        let mut latency = ProduceLatency::default();
        let origin = Instant::now();
        let shard = metrics.for_shard();
        let at = |millis| origin + Duration::from_millis(millis);
        latency.start(&shard, Offset(5), at(0), at(1), true);
        latency.start(&shard, Offset(6), at(1), at(1), false);
        latency.advance(&shard, at(11), Offset(6), Offset(4));
        latency.advance(&shard, at(111), Offset(6), Offset(6));
        shard.flush();
        let MetricsSnapshot { queue, disk, followers, whole, .. } = metrics.snapshot();
        assert_eq!([&queue, &disk, &followers, &whole].map(|it| it.total_micros), [1000, 20_000, 100_000, 121_000]);
        assert_eq!((disk.buckets[8], followers.buckets[11], followers.buckets.iter().sum()), (2, 1, 1));
    }
}
