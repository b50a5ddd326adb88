//! What a shard counts. Only its own thread adds to these, as a rule, so that counting costs next to nothing.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use abreast_record::Offset;
use serde::{Deserialize, Serialize};

/// The upper bound of each bucket but the last.
pub const BOUNDS_MICROS: [u64; 18] = [
    25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000,
    2_500_000, 10_000_000, 30_000_000,
];
/// With more of a partition's writes unfinished, further ones go untimed.
const MOST_TIMED: usize = 4096;

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
struct Histogram {
    buckets: [Counter; BOUNDS_MICROS.len() + 1],
    total_micros: Counter,
}

impl Histogram {
    fn observe(&self, wait: Duration) {
        let micros = wait.as_micros() as u64;
        self.buckets[BOUNDS_MICROS.partition_point(|&bound| bound < micros)].add(1);
        self.total_micros.add(micros as usize);
    }
}

#[derive(Default)]
pub struct Meters {
    pub records_produced: Counter,
    pub bytes_produced: Counter,
    pub bytes_consumed: Counter,
    pub replication_sent: Counter,
    pub replication_received: Counter,
    queue: Histogram,
    disk: Histogram,
    followers: Histogram,
    whole: Histogram,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Spread {
    pub buckets: [u64; BOUNDS_MICROS.len() + 1],
    pub total_micros: u64,
}

/// The sum of some shards' meters.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Readings {
    pub records_produced: u64,
    pub bytes_produced: u64,
    pub bytes_consumed: u64,
    pub replication_sent: u64,
    pub replication_received: u64,
    /// From a write's arrival until its replica took it.
    pub queue: Spread,
    /// From then until the leader's disk had it.
    pub disk: Spread,
    /// From then until it was committed, for `acks=all`.
    pub followers: Spread,
    pub whole: Spread,
}

impl Readings {
    pub fn of<'a>(shards: impl Iterator<Item = &'a Meters> + Clone) -> Readings {
        let sum = |counter: &dyn Fn(&Meters) -> &Counter| shards.clone().map(|meters| counter(meters).get()).sum();
        let spread = |of: fn(&Meters) -> &Histogram| Spread {
            buckets: std::array::from_fn(|at| sum(&|meters| &of(meters).buckets[at])),
            total_micros: sum(&|meters| &of(meters).total_micros),
        };
        Readings {
            records_produced: sum(&|meters| &meters.records_produced),
            bytes_produced: sum(&|meters| &meters.bytes_produced),
            bytes_consumed: sum(&|meters| &meters.bytes_consumed),
            replication_sent: sum(&|meters| &meters.replication_sent),
            replication_received: sum(&|meters| &meters.replication_received),
            queue: spread(|meters| &meters.queue),
            disk: spread(|meters| &meters.disk),
            followers: spread(|meters| &meters.followers),
            whole: spread(|meters| &meters.whole),
        }
    }
}

struct Lap {
    end: Offset,
    arrived: Instant,
    /// When its present stage began.
    since: Instant,
    awaits_commit: bool,
}

/// Times the stages of the writes that one leader takes.
#[derive(Default)]
pub(super) struct Stopwatch {
    unwritten: VecDeque<Lap>,
    uncommitted: VecDeque<Lap>,
}

impl Stopwatch {
    pub fn start(&mut self, meters: &Meters, end: Offset, arrived: Instant, now: Instant, awaits_commit: bool) {
        meters.queue.observe(now.saturating_duration_since(arrived));
        if self.unwritten.len() + self.uncommitted.len() < MOST_TIMED {
            self.unwritten.push_back(Lap { end, arrived, since: now, awaits_commit });
        }
    }

    pub fn advance(&mut self, meters: &Meters, now: Instant, held: Offset, committed: Offset) {
        while let Some(lap) = self.unwritten.pop_front_if(|lap| lap.end <= held) {
            meters.disk.observe(now - lap.since);
            if lap.awaits_commit {
                self.uncommitted.push_back(Lap { since: now, ..lap });
            } else {
                meters.whole.observe(now - lap.arrived);
            }
        }
        while let Some(lap) = self.uncommitted.pop_front_if(|lap| lap.end <= committed) {
            meters.followers.observe(now - lap.since);
            meters.whole.observe(now - lap.arrived);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stage_is_charged_its_own_time() {
        let (meters, mut stopwatch, origin) = (Meters::default(), Stopwatch::default(), Instant::now());
        let at = |millis| origin + Duration::from_millis(millis);
        stopwatch.start(&meters, Offset(5), at(0), at(1), true);
        stopwatch.start(&meters, Offset(6), at(1), at(1), false);
        stopwatch.advance(&meters, at(11), Offset(6), Offset(4));
        stopwatch.advance(&meters, at(111), Offset(6), Offset(6));
        let Readings { queue, disk, followers, whole, .. } = Readings::of([&meters].into_iter());
        assert_eq!([&queue, &disk, &followers, &whole].map(|it| it.total_micros), [1000, 20_000, 100_000, 121_000]);
        assert_eq!((disk.buckets[8], followers.buckets[11], followers.buckets.iter().sum()), (2, 1, 1));
    }
}
