//! Keeps background work out of the way of live writes.
//!
//! Background work is whatever goes through old records: a consumer of a backlog, a follower that catches up, the scrub,
//! compaction and the deletion of logs. On a shard with no live writes it runs freely. Beside live writes it runs in
//! bounded slices, with rests between them.
//!
//! Most of the cost of a transfer comes after its read, in the network, and so cannot be timed. Transfers are therefore
//! paced by their bytes. The pace slows down whenever the shard is late for a timer, because live writes then wait too.
//!
//! A reader that is behind must still gain on the writers, however busy they keep the shard. So each live byte earns
//! credit for a few background bytes, and work that has credit does not wait.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

const MIB: f64 = (1 << 20) as f64;
/// The shard counts as having live writes for this long after the last one.
const LIVE_PERIOD: Duration = Duration::from_millis(250);
const CREDIT_PER_LIVE_BYTE: usize = 4;
/// Credit is not saved up beyond this, or beyond what the latest write has earned.
const MAX_SAVED_CREDIT: usize = 1 << 20;
/// Timers are no finer than this. Shorter rests are added up.
const MIN_REST: Duration = Duration::from_millis(1);

/// The rest after a slice of local work, as a share of the time that the slice took.
const REST_SHARE: f64 = 0.5;
/// A slice that took long has mostly waited for the disk, and a rest as long would gain nothing.
const MAX_REST: Duration = Duration::from_millis(20);

/// The time that one MiB of transfers is given: at first, at least and at most.
const FIRST_PACE: Duration = Duration::from_millis(7);
const FASTEST_PACE: Duration = Duration::from_micros(500);
const SLOWEST_PACE: Duration = Duration::from_millis(14);
/// A timer that is later than this shows that the shard has too much to do.
const MAX_TIMER_DELAY: Duration = Duration::from_micros(2500);
/// What the pace is multiplied by after a late timer, and after each MiB without one.
const SLOW_DOWN: f64 = 1.4;
const SPEED_UP: f64 = 0.985;

/// Schedules the background work of one shard. The shard's [`Store`](crate::Store) owns it.
///
/// Call [`on_live_write`](Self::on_live_write) for each live write, and [`pace`](Self::pace) before each slice that is
/// sent or received. Pass each slice of local work to [`run`](Self::run).
#[derive(Default)]
pub struct BackgroundScheduler {
    last_live_write: Cell<Option<Instant>>,
    credit: Cell<usize>,
    /// The rest that is owed before the next slice of local work. Each slice holds the lock while it runs.
    rest_owed: Mutex<Duration>,
    /// When the next transfer may begin.
    next_transfer: Cell<Option<Instant>>,
    pace: Cell<Duration>,
}

impl BackgroundScheduler {
    /// A live write is one from a producer, or from the leader of a replica that is in sync.
    pub fn on_live_write(&self, bytes: usize) {
        self.last_live_write.set(Some(Instant::now()));
        let earned = bytes * CREDIT_PER_LIVE_BYTE;
        self.credit.update(|credit| credit.max((credit + earned).min(MAX_SAVED_CREDIT)).max(earned));
    }

    pub fn has_live_writes(&self) -> bool {
        self.last_live_write.get().is_some_and(|last| last.elapsed() < LIVE_PERIOD)
    }

    /// Whether background work on this many bytes may go ahead at once. It then uses up that much credit.
    pub(crate) fn admit(&self, bytes: usize) -> bool {
        let left = self.credit.get().checked_sub(bytes.min(MAX_SAVED_CREDIT));
        left.inspect(|&left| self.credit.set(left)).is_some() || !self.has_live_writes()
    }

    /// Waits for the turn of a transfer of this many bytes.
    pub async fn pace(&self, bytes: usize) {
        self.pace_weighted(bytes, 1.0).await;
    }

    /// Like [`pace`](Self::pace), but the transfer is given `weight` times as much time. That time is never longer
    /// than the period for which one live write counts.
    pub async fn pace_weighted(&self, bytes: usize, weight: f64) {
        if self.admit(bytes) {
            return;
        }
        let now = Instant::now();
        let recent = self.next_transfer.get().filter(|&next| now < next + LIVE_PERIOD);
        if recent.is_none() {
            self.pace.set(FIRST_PACE);
        }
        let turn = recent.map_or(now, |next| next.max(now));
        let size = bytes as f64 / MIB;
        self.next_transfer.set(Some(turn + self.pace.get().mul_f64(size * weight).min(LIVE_PERIOD)));
        let mut factor = SPEED_UP.powf(size);
        if turn >= now + MIN_REST {
            sleep_until(turn).await;
            if turn.elapsed() > MAX_TIMER_DELAY {
                factor = SLOW_DOWN.powf(size.min(1.0));
            }
        }
        self.pace.update(|pace| pace.mul_f64(factor).clamp(FASTEST_PACE, SLOWEST_PACE));
    }

    /// Runs one slice of local work on about this many bytes. `work` must not call this method itself.
    pub(crate) async fn run<T>(&self, bytes: usize, work: impl Future<Output = T>) -> T {
        if self.admit(bytes) {
            return work.await;
        }
        let mut rest_owed = self.rest_owed.lock().await;
        if *rest_owed >= MIN_REST {
            sleep((*rest_owed).min(MAX_REST) - MIN_REST).await;
            *rest_owed = Duration::ZERO;
        }
        let began = Instant::now();
        let outcome = work.await;
        *rest_owed += began.elapsed().mul_f64(REST_SHARE);
        outcome
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    /// Starts slices of local work that each take 10 ms. Returns when each began, in milliseconds.
    async fn slices(scheduler: &BackgroundScheduler, count: usize) -> Vec<u128> {
        let start = Instant::now();
        let slice = async || {
            let began = start.elapsed().as_millis();
            sleep(Duration::from_millis(10)).await;
            began
        };
        join_all((0..count).map(|_| scheduler.run(1 << 20, slice()))).await
    }

    /// Transfers this many MiB beside live writes, and returns the pace that results. After each wait has
    /// begun, the shard is busy for `busy_millis`.
    async fn transfer(scheduler: &BackgroundScheduler, count: usize, busy_millis: u64) -> Duration {
        for _ in 0..count {
            scheduler.on_live_write(0);
            tokio::join!(scheduler.pace(1 << 20), tokio::time::advance(Duration::from_millis(busy_millis)));
        }
        scheduler.pace.get()
    }

    #[tokio::test(start_paused = true)]
    async fn work_runs_freely_without_live_writes() {
        let scheduler = BackgroundScheduler::default();
        scheduler.on_live_write(1);
        sleep(LIVE_PERIOD).await;
        let start = Instant::now();
        join_all((0..10).map(|_| scheduler.pace(8 << 20))).await;
        assert_eq!((start.elapsed(), slices(&scheduler, 2).await), (Duration::ZERO, vec![0, 0]));
    }

    #[tokio::test(start_paused = true)]
    async fn beside_live_writes_slices_take_turns_and_rest() {
        let scheduler = BackgroundScheduler::default();
        scheduler.on_live_write(1);
        assert_eq!(slices(&scheduler, 3).await, [0, 14, 28]);
        let start = Instant::now();
        join_all((0..3).map(|_| scheduler.pace(1 << 20))).await;
        assert_eq!(start.elapsed().as_millis(), 14);
    }

    #[tokio::test(start_paused = true)]
    async fn one_live_write_holds_up_even_a_heavy_transfer_only_briefly() {
        let scheduler = BackgroundScheduler::default();
        scheduler.on_live_write(0);
        let start = Instant::now();
        join_all((0..2).map(|_| scheduler.pace_weighted(8 << 20, 24.0))).await;
        assert_eq!(start.elapsed(), LIVE_PERIOD);
    }

    #[tokio::test(start_paused = true)]
    async fn heavy_live_writes_let_more_work_through() {
        let scheduler = BackgroundScheduler::default();
        scheduler.on_live_write(512 << 10);
        assert_eq!(slices(&scheduler, 4).await, [0, 0, 0, 14]);
    }

    #[tokio::test(start_paused = true)]
    async fn transfers_speed_up_until_a_timer_is_late() {
        let scheduler = BackgroundScheduler::default();
        let early = transfer(&scheduler, 2, 0).await;
        assert!(transfer(&scheduler, 1, 20).await > early);
        assert_eq!(transfer(&scheduler, 300, 0).await, FASTEST_PACE);
    }
}
