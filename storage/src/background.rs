//! Keeps background work out of the way of live writes.
//!
//! Background work is whatever goes through old records: a consumer of a backlog, a follower that catches up, the scrub,
//! compaction and the deletion of logs. On a shard with no live writes it runs freely. Beside live writes, it runs one
//! bounded slice at a time, and rests after each slice.
//!
//! A reader that is behind must still gain on the writers, however busy they keep the shard. So each live byte earns
//! credit for a few background bytes, and work that has credit does not wait.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

/// The shard counts as having live writes for this long after the last one.
const LIVE_PERIOD: Duration = Duration::from_millis(250);
/// Beside live writes, one read of old records has at most this size, unless its first batch is larger.
const SLICE_BYTES: usize = 512 << 10;
/// The rest after a slice, as a share of the time that the slice took.
const REST_SHARE: f64 = 0.5;
/// Timers are no finer than this. Shorter rests are added up.
const MIN_REST: Duration = Duration::from_millis(1);
/// A slice that took long has mostly waited for the disk, and a rest as long would gain nothing.
const MAX_REST: Duration = Duration::from_millis(20);
const CREDIT_PER_LIVE_BYTE: usize = 4;
const MAX_CREDIT: usize = 4 << 20;

/// Schedules the background work of one shard. The shard's [`Store`](crate::Store) owns it.
///
/// Call [`on_live_write`](Self::on_live_write) for each live write, and pass each slice of background work to
/// [`run`](Self::run).
#[derive(Default)]
pub struct BackgroundScheduler {
    last_live_write: Cell<Option<Instant>>,
    credit: Cell<usize>,
    /// The rest that is owed before the next slice. Each slice holds the lock while it runs.
    rest_owed: Mutex<Duration>,
}

impl BackgroundScheduler {
    /// A live write is one from a producer, or from the leader of a replica that is in sync.
    pub fn on_live_write(&self, bytes: usize) {
        self.last_live_write.set(Some(Instant::now()));
        self.credit.update(|credit| (credit + bytes * CREDIT_PER_LIVE_BYTE).min(MAX_CREDIT));
    }

    pub fn has_live_writes(&self) -> bool {
        self.last_live_write.get().is_some_and(|last| last.elapsed() < LIVE_PERIOD)
    }

    /// Whether background work on this many bytes may go ahead at once. It then uses up that much credit.
    pub(crate) fn admit(&self, bytes: usize) -> bool {
        let left = self.credit.get().checked_sub(bytes.min(MAX_CREDIT));
        left.inspect(|&left| self.credit.set(left)).is_some() || !self.has_live_writes()
    }

    /// Runs one slice of work on at most `wanted_bytes`. `work` is told how many bytes it may take. It must not call
    /// this method itself.
    pub(crate) async fn run<T>(&self, wanted_bytes: usize, work: impl AsyncFnOnce(usize) -> T) -> T {
        let bytes = if self.has_live_writes() { wanted_bytes.min(SLICE_BYTES) } else { wanted_bytes };
        if self.admit(bytes) {
            return work(bytes).await;
        }
        let mut rest_owed = self.rest_owed.lock().await;
        if *rest_owed >= MIN_REST {
            let began = Instant::now();
            sleep_until(began + (*rest_owed).min(MAX_REST) - MIN_REST).await;
            *rest_owed = Duration::ZERO;
        }
        let began = Instant::now();
        let outcome = work(bytes).await;
        *rest_owed += began.elapsed().mul_f64(REST_SHARE);
        outcome
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    const SLICE_TIME: Duration = Duration::from_millis(10);

    /// Starts slices that all want 8 MiB. Returns when each began, in milliseconds, and how many KiB it was allowed.
    async fn slices(scheduler: &BackgroundScheduler, count: usize) -> Vec<(u128, usize)> {
        let start = Instant::now();
        let slice = async |bytes: usize| {
            let began = start.elapsed().as_millis();
            tokio::time::sleep(SLICE_TIME).await;
            (began, bytes >> 10)
        };
        join_all((0..count).map(|_| scheduler.run(8 << 20, slice))).await
    }

    #[tokio::test(start_paused = true)]
    async fn work_runs_freely_without_live_writes() {
        let scheduler = BackgroundScheduler::default();
        assert_eq!(slices(&scheduler, 2).await, [(0, 8192), (0, 8192)]);
        scheduler.on_live_write(1);
        tokio::time::sleep(LIVE_PERIOD).await;
        assert_eq!(slices(&scheduler, 2).await, [(0, 8192), (0, 8192)]);
    }

    #[tokio::test(start_paused = true)]
    async fn beside_live_writes_small_slices_take_turns_and_rest() {
        let scheduler = BackgroundScheduler::default();
        scheduler.on_live_write(1);
        assert_eq!(slices(&scheduler, 3).await, [(0, 512), (14, 512), (28, 512)]);
    }

    #[tokio::test(start_paused = true)]
    async fn heavy_live_writes_let_more_work_through() {
        let scheduler = BackgroundScheduler::default();
        scheduler.on_live_write(256 << 10);
        assert_eq!(slices(&scheduler, 4).await, [(0, 512), (0, 512), (0, 512), (14, 512)]);
    }
}
