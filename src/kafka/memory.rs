//! The memory that a shard's Kafka connections share, for requests that are arriving and responses that are leaving.
//!
//! While there is enough memory, a client may be as slow as it likes. Once a connection waits for memory, every
//! connection that holds memory and makes too little progress is closed. A slow client therefore harms only itself.
//!
//! Produce requests have a pool of their own. They wait for disks and followers, and must not keep consumers waiting.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep_until};

use super::fetch_session::SessionPartitionCount;

/// Each connection may use this much memory outside the pool, so that small requests never wait.
pub(super) const UNTRACKED_BYTES: usize = 16 << 10;
/// When memory is short, a transfer may take this long, plus the time that its bytes so far would need at
/// [`MIN_BYTES_PER_SECOND`].
const GRACE_PERIOD: Duration = Duration::from_millis(500);
const MIN_BYTES_PER_SECOND: f64 = 8e6;

/// One shard's part of `kafka.memory.bytes`, in two halves.
#[derive(Clone)]
pub(super) struct MemoryPools {
    pub produce: Rc<MemoryPool>,
    /// For every other request, and for all responses.
    pub general: Rc<MemoryPool>,
    /// Fetch sessions last long, so they have a limit of their own.
    pub session_partitions: SessionPartitionCount,
}

impl MemoryPools {
    pub fn new(limit: usize) -> MemoryPools {
        MemoryPools {
            produce: MemoryPool::new(limit / 2),
            general: MemoryPool::new(limit / 2),
            session_partitions: Rc::default(),
        }
    }
}

/// A limit on memory that connections share. The pool only counts bytes and allocates nothing.
///
/// A connection starts with [`MemoryPool::empty_reservation`], and grows that reservation before it allocates.
pub(super) struct MemoryPool {
    limit: usize,
    used: Cell<usize>,
    /// How many reservations are waiting to grow.
    waiters: Cell<usize>,
    /// Notified when a reservation shrinks while others are waiting.
    freed: Notify,
    /// Notified when the first reservation starts to wait.
    shortage_started: Notify,
    /// Held while a response of unknown length is collected from other tasks.
    pub(super) collect_lock: Semaphore,
}

impl MemoryPool {
    fn new(limit: usize) -> Rc<MemoryPool> {
        Rc::new(MemoryPool {
            limit,
            used: Cell::new(0),
            waiters: Cell::new(0),
            freed: Notify::new(),
            shortage_started: Notify::new(),
            collect_lock: Semaphore::new(1),
        })
    }

    pub(super) fn free(&self) -> usize {
        self.limit.saturating_sub(self.used.get())
    }

    /// Whether more than `1 / divisor` of the pool is in use.
    pub(super) fn is_used_beyond(&self, divisor: usize) -> bool {
        self.used.get() > self.limit / divisor
    }

    pub(super) fn empty_reservation(self: &Rc<Self>) -> Reservation {
        Reservation { pool: self.clone(), bytes: 0 }
    }

    /// Returns once some connection is waiting for memory.
    pub(super) async fn wait_for_shortage(&self) {
        while self.waiters.get() == 0 {
            self.shortage_started.notified().await;
        }
    }

    /// Returns once memory is short and a transfer is too slow to keep its reservation. The caller keeps `transferred`
    /// up to date with the bytes that it has read or written since `started`.
    pub(super) async fn wait_until_overdue(&self, started: Instant, transferred: &Cell<usize>) {
        loop {
            self.wait_for_shortage().await;
            let deadline =
                started + GRACE_PERIOD + Duration::from_secs_f64(transferred.get() as f64 / MIN_BYTES_PER_SECOND);
            if Instant::now() >= deadline {
                return;
            }
            sleep_until(deadline).await;
        }
    }
}

/// Bytes that are counted against a [`MemoryPool`] until this value is dropped.
pub(super) struct Reservation {
    pool: Rc<MemoryPool>,
    bytes: usize,
}

impl Reservation {
    pub fn holds_memory(&self) -> bool {
        self.bytes > 0
    }

    /// Counts memory that is already in use, even if that takes the pool past its limit.
    pub fn set(&mut self, bytes: usize) {
        self.pool.used.update(|used| used + bytes - self.bytes);
        if std::mem::replace(&mut self.bytes, bytes) > bytes && self.pool.waiters.get() > 0 {
            self.pool.freed.notify_waiters();
        }
    }

    /// Sets the reservation to `bytes` if that fits. A reservation may take the pool past its limit while all the
    /// others together hold at most half of the limit, so that a request of any allowed size can arrive.
    pub fn try_grow(&mut self, bytes: usize) -> bool {
        let MemoryPool { limit, used, .. } = &*self.pool;
        let fits = used.get() - self.bytes + bytes.min(limit / 2) <= *limit;
        if fits {
            self.set(bytes);
        }
        fits
    }

    /// Waits until `bytes` fit, and sets the reservation to that size.
    pub async fn grow(&mut self, bytes: usize) {
        /// Keeps the count of waiters right if the future is cancelled.
        struct WaiterGuard(Rc<MemoryPool>);
        impl Drop for WaiterGuard {
            fn drop(&mut self) {
                self.0.waiters.update(|count| count - 1);
            }
        }

        if self.try_grow(bytes) {
            return;
        }
        let waiter = WaiterGuard(self.pool.clone());
        if waiter.0.waiters.replace(waiter.0.waiters.get() + 1) == 0 {
            waiter.0.shortage_started.notify_waiters();
        }
        while !self.try_grow(bytes) {
            waiter.0.freed.notified().await;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.set(0);
    }
}
