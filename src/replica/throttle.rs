//! Limits the rate at which a node sends and receives the data of partition moves. Other replication is not throttled.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

/// A long wait reads the rate again this often, so that a new rate applies quickly.
const RATE_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Unused capacity accumulates for at most this long. Without any burst, every large batch would be delayed, and a new
/// replica would never seem to keep up with its leader.
const MAX_BURST: Duration = Duration::from_secs(1);
/// After this long with no traffic, the next bytes belong to a new move. That begins with a small burst, so that it does
/// not delay live writes.
const IDLE_PERIOD: Duration = Duration::from_secs(3);
const FIRST_BURST: Duration = Duration::from_millis(100);

/// A rate limit for one direction. All the shards of a node share it.
pub struct Throttle {
    bytes_per_second: AtomicU64,
    /// The time at which the bytes that were already allowed will have been transferred, at the configured rate.
    busy_until: Mutex<Instant>,
}

impl Default for Throttle {
    fn default() -> Throttle {
        Throttle { bytes_per_second: AtomicU64::new(1), busy_until: Mutex::new(Instant::now()) }
    }
}

impl Throttle {
    pub fn set_rate(&self, bytes_per_second: u64) {
        self.bytes_per_second.store(bytes_per_second.max(1), Relaxed);
    }

    /// Waits until the rate allows `bytes` more bytes. Callers are served in the order in which they arrive.
    pub async fn acquire(&self, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let mut busy_until = self.busy_until.lock().await;
        if busy_until.elapsed() > IDLE_PERIOD {
            *busy_until = Instant::now() - FIRST_BURST;
        }
        let mut remaining = bytes as f64;
        while remaining > 0.0 {
            let rate = self.bytes_per_second.load(Relaxed) as f64;
            let now = Instant::now();
            let slice = remaining.min(rate * RATE_CHECK_INTERVAL.as_secs_f64());
            remaining -= slice;
            *busy_until =
                now.checked_sub(MAX_BURST).unwrap_or(now).max(*busy_until) + Duration::from_secs_f64(slice / rate);
            if *busy_until > now {
                sleep_until(*busy_until).await;
            }
        }
    }
}

/// A node's throttles for moves, one for each direction.
#[derive(Default)]
pub struct Throttles {
    pub sending: Throttle,
    pub receiving: Throttle,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn large_batches_below_the_rate_are_not_held_up() {
        let throttle = Throttle::default();
        throttle.set_rate(1_500_000);
        for _ in 0..10 {
            tokio::time::sleep(Duration::from_millis(500)).await;
            let began = Instant::now();
            throttle.acquire(500_000).await;
            assert_eq!(began.elapsed(), Duration::ZERO);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_move_begins_with_a_small_burst() {
        let throttle = Throttle::default();
        throttle.set_rate(1000);
        tokio::time::sleep(Duration::from_secs(60)).await;
        let began = Instant::now();
        throttle.acquire(1000).await;
        assert_eq!(began.elapsed().as_millis(), 900);
    }

    #[tokio::test(start_paused = true)]
    async fn callers_share_the_rate_and_a_new_rate_applies_at_once() {
        let throttle = Throttle::default();
        let began = Instant::now();
        throttle.set_rate(1000);
        tokio::join!(throttle.acquire(3000), throttle.acquire(2000));
        assert_eq!(began.elapsed().as_secs_f64().round(), 5.0);
        let raise = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            throttle.set_rate(1_000_000);
        };
        tokio::join!(throttle.acquire(1_000_000), raise);
        assert_eq!(began.elapsed().as_secs_f64().round(), 7.0);
    }
}
