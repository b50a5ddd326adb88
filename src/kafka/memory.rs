//! The memory that a shard's connections share, for requests that are arriving and responses that are leaving.
//!
//! While there is enough, a client may be as slow as it likes. Once somebody waits for memory, whoever holds some and
//! is not getting on is disconnected, so that it costs nobody but itself.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep_until};

/// Each connection may hold this much uncounted, so small requests never wait.
pub(super) const UNCOUNTED: usize = 16 << 10;
/// When memory is short, its holder gets this long, and as long again as its bytes so far would take at this rate.
const GRACE: Duration = Duration::from_millis(500);
const SLOWEST_BYTES_PER_SECOND: f64 = 8e6;

pub(super) struct Memory {
    limit: usize,
    used: Cell<usize>,
    waiting: Cell<usize>,
    freed: Notify,
    wanted: Notify,
    /// Held while a response of unknown length is gathered.
    pub(super) gathering: Semaphore,
}

impl Memory {
    pub fn new(limit: usize) -> Rc<Memory> {
        let (used, waiting, freed, wanted) = Default::default();
        Rc::new(Memory { limit, used, waiting, freed, wanted, gathering: Semaphore::new(1) })
    }

    pub(super) fn free(&self) -> usize {
        self.limit.saturating_sub(self.used.get())
    }

    pub(super) fn nothing(self: &Rc<Self>) -> Held {
        Held { memory: self.clone(), bytes: 0 }
    }

    /// Ends when somebody is waiting for memory.
    pub(super) async fn shortage(&self) {
        while self.waiting.get() == 0 {
            self.wanted.notified().await;
        }
    }

    /// Ends when a transfer that began at `began`, and has `moved` so many bytes, is too slow to keep its memory.
    pub(super) async fn overdue(&self, began: Instant, moved: &Cell<usize>) {
        loop {
            self.shortage().await;
            let due = began + GRACE + Duration::from_secs_f64(moved.get() as f64 / SLOWEST_BYTES_PER_SECOND);
            if Instant::now() >= due {
                return;
            }
            sleep_until(due).await;
        }
    }
}

pub(super) struct Held {
    memory: Rc<Memory>,
    bytes: usize,
}

impl Held {
    pub fn is_something(&self) -> bool {
        self.bytes > 0
    }

    /// Counts memory that is in use already, whether or not there was room for it.
    pub fn set(&mut self, bytes: usize) {
        self.memory.used.update(|used| used + bytes - self.bytes);
        if std::mem::replace(&mut self.bytes, bytes) > bytes && self.memory.waiting.get() > 0 {
            self.memory.freed.notify_waiters();
        }
    }

    /// One holder may go past the limit while the others have less than half, so that any allowed request can arrive.
    pub fn try_grow(&mut self, bytes: usize) -> bool {
        let Memory { limit, used, .. } = &*self.memory;
        let fits = used.get() - self.bytes + bytes.min(limit / 2) <= *limit;
        if fits {
            self.set(bytes);
        }
        fits
    }

    pub async fn grow(&mut self, bytes: usize) {
        struct Waiting(Rc<Memory>);
        impl Drop for Waiting {
            fn drop(&mut self) {
                self.0.waiting.update(|count| count - 1);
            }
        }

        if self.try_grow(bytes) {
            return;
        }
        let waiting = Waiting(self.memory.clone());
        if waiting.0.waiting.replace(waiting.0.waiting.get() + 1) == 0 {
            waiting.0.wanted.notify_waiters();
        }
        while !self.try_grow(bytes) {
            waiting.0.freed.notified().await;
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.set(0);
    }
}
