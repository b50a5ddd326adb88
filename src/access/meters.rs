//! Measures what clients use of their quotas.
//!
//! A meter holds one time: that until which the quota has been used up. Each charge moves it forward by the time that the
//! quota needs to pay for the charge. While it is in the future, the client has to wait.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use lru::LruCache;

use super::lock;
use crate::metadata::{Allowance, QuotaKind};

/// A client that has been idle may use this much of its quota at once. Kafka's window of samples allows the same.
const MAX_SAVINGS: Duration = Duration::from_secs(10);
/// No client waits longer for a quota on bytes, however small the quota and however large its last request.
const MAX_DELAY: Duration = Duration::from_secs(300);
/// As in Kafka. A longer wait for request time would make a group's member miss its heartbeats.
const MAX_REQUEST_TIME_DELAY: Duration = Duration::from_secs(1);
/// Beyond this many, the meter that was looked up longest ago is forgotten.
const MAX_METERS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// The use of one allowance. All the connections that share the allowance share the meter, on any thread and with no lock.
pub struct Meter {
    pub per_second: f64,
    max_delay: Duration,
    created: Instant,
    /// In nanoseconds since [`MAX_SAVINGS`] before `created`.
    used_until: AtomicU64,
}

impl Meter {
    fn new(now: Instant, allowance: &Allowance) -> Meter {
        let max_delay = if allowance.kind == QuotaKind::RequestTime { MAX_REQUEST_TIME_DELAY } else { MAX_DELAY };
        Meter { per_second: allowance.per_second, max_delay, created: now, used_until: AtomicU64::new(0) }
    }

    /// The value of `used_until` that stands for `offset` after the oldest saving at `now`.
    fn nanos(&self, now: Instant, offset: Duration) -> u64 {
        (now.saturating_duration_since(self.created) + offset).as_nanos() as u64
    }

    pub fn charge(&self, now: Instant, amount: f64) {
        let cost = (amount / self.per_second * 1e9) as u64;
        let earliest = self.nanos(now, Duration::ZERO);
        let latest = self.nanos(now, MAX_SAVINGS + self.max_delay);
        self.used_until.update(Relaxed, Relaxed, |used| used.max(earliest).saturating_add(cost).min(latest));
    }

    /// How long the client has to wait until it is within its quota.
    pub fn delay(&self, now: Instant) -> Duration {
        Duration::from_nanos(self.used_until.load(Relaxed).saturating_sub(self.nanos(now, MAX_SAVINGS)))
    }
}

/// The meters of the whole node, by a hash of their allowance. So a quota whose rate changes starts afresh.
pub struct Meters {
    by_allowance: Mutex<LruCache<u64, Arc<Meter>>>,
    hasher: RandomState,
}

impl Default for Meters {
    fn default() -> Meters {
        Meters { by_allowance: Mutex::new(LruCache::sparse(MAX_METERS)), hasher: RandomState::new() }
    }
}

impl Meters {
    pub fn get(&self, allowance: &Allowance) -> Arc<Meter> {
        let key = self.hasher.hash_one((allowance.kind, &allowance.shared_by, allowance.per_second.to_bits()));
        lock(&self.by_allowance).get_or_insert(key, || Arc::new(Meter::new(Instant::now(), allowance))).clone()
    }
}

#[cfg(test)]
mod tests {
    use abreast_net::quotas::QuotaEntity;

    use super::*;

    fn allowance(kind: QuotaKind, user: &str, per_second: f64) -> Allowance {
        Allowance { kind, shared_by: QuotaEntity::user(user), per_second }
    }

    #[test]
    fn a_client_that_waits_as_told_gets_its_rate_and_ten_seconds_of_savings() {
        let start = Instant::now();
        let meter = Meter::new(start, &allowance(QuotaKind::ProducedBytes, "ann", 1000.0));
        let mut now = start;
        for idle_seconds in [0, 10, 3600] {
            now += Duration::from_secs(idle_seconds);
            let began = now;
            for _ in 0..60 {
                meter.charge(now, 500.0);
                now += meter.delay(now);
            }
            assert_eq!(now - began, Duration::from_secs(20));
        }
    }

    #[test]
    fn no_delay_is_above_its_limit() {
        let now = Instant::now();
        for (kind, limit) in [(QuotaKind::FetchedBytes, MAX_DELAY), (QuotaKind::RequestTime, MAX_REQUEST_TIME_DELAY)] {
            let meter = Meter::new(now, &allowance(kind, "ann", f64::MIN_POSITIVE));
            meter.charge(now, 1e18);
            assert_eq!(meter.delay(now), limit);
        }
    }

    #[test]
    fn only_the_same_allowance_has_the_same_meter() {
        let meters = Meters::default();
        let first = meters.get(&allowance(QuotaKind::ProducedBytes, "ann", 1.0));
        let is_same = |kind, user, rate| Arc::ptr_eq(&first, &meters.get(&allowance(kind, user, rate)));
        assert!(is_same(QuotaKind::ProducedBytes, "ann", 1.0) && !is_same(QuotaKind::ProducedBytes, "bo", 1.0));
        assert!(!is_same(QuotaKind::FetchedBytes, "ann", 1.0) && !is_same(QuotaKind::ProducedBytes, "ann", 2.0));
    }
}
