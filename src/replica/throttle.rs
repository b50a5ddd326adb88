//! A node's limit on the bytes of moves in one direction, which all its shards share. Only moves come here.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

/// How often a long wait looks at the rate again.
const STEP: Duration = Duration::from_millis(100);
/// Time unused for longer than this is not made up for. Were each large batch held up, a new replica would never be
/// seen to keep up.
const BURST: Duration = Duration::from_secs(1);

pub struct Throttle {
    bytes_per_second: AtomicU64,
    /// When all that has been let through is paid for.
    paid_until: Mutex<Instant>,
}

impl Default for Throttle {
    fn default() -> Throttle {
        Throttle { bytes_per_second: AtomicU64::new(1), paid_until: Mutex::new(Instant::now()) }
    }
}

impl Throttle {
    pub fn set_rate(&self, bytes_per_second: u64) {
        self.bytes_per_second.store(bytes_per_second.max(1), Relaxed);
    }

    /// Waits for as long as these bytes take, after those who came earlier.
    pub async fn pass(&self, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let (mut paid_until, mut owed) = (self.paid_until.lock().await, bytes as f64);
        while owed > 0.0 {
            let (rate, now) = (self.bytes_per_second.load(Relaxed) as f64, Instant::now());
            let slice = owed.min(rate * STEP.as_secs_f64());
            owed -= slice;
            *paid_until =
                now.checked_sub(BURST).unwrap_or(now).max(*paid_until) + Duration::from_secs_f64(slice / rate);
            if *paid_until > now {
                sleep_until(*paid_until).await;
            }
        }
    }
}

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
            throttle.pass(500_000).await;
            assert_eq!(began.elapsed(), Duration::ZERO);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn callers_share_the_rate_and_a_new_one_holds_at_once() {
        let (throttle, began) = (Throttle::default(), Instant::now());
        throttle.set_rate(1000);
        tokio::join!(throttle.pass(3000), throttle.pass(2000));
        assert_eq!(began.elapsed().as_secs_f64().round(), 5.0);
        let raise = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            throttle.set_rate(1_000_000);
        };
        tokio::join!(throttle.pass(1_000_000), raise);
        assert_eq!(began.elapsed().as_secs_f64().round(), 7.0);
    }
}
