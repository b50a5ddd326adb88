//! Makes `send` yield to the runtime. A caller that never has to wait would otherwise keep the sender tasks from
//! running, so `send` spends tokio's cooperative budget.
//!
//! If each record cost one unit, the task would yield before it had written twice to any partition's batch, and each
//! record would find its batch evicted from the CPU's cache. So one unit is spent for each [`BYTES_PER_UNIT`], or for
//! each millisecond.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicUsize};

const BYTES_PER_UNIT: usize = 2 << 10;

/// Counts what has been sent since the last unit of budget was spent. Threads may overwrite each other's updates, which
/// only makes a task yield a little earlier or later.
#[derive(Default)]
pub(super) struct CoopBudget {
    uncharged_bytes: AtomicUsize,
    charged_at_millis: AtomicI64,
}

impl CoopBudget {
    pub async fn charge(&self, bytes: usize, now_millis: i64) {
        let uncharged_bytes = self.uncharged_bytes.load(Relaxed) + bytes;
        self.uncharged_bytes.store(uncharged_bytes % BYTES_PER_UNIT, Relaxed);
        if uncharged_bytes >= BYTES_PER_UNIT || self.charged_at_millis.load(Relaxed) != now_millis {
            self.charged_at_millis.store(now_millis, Relaxed);
            tokio::task::coop::consume_budget().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::CoopBudget;

    /// How many records of 20 bytes are sent before another task runs.
    async fn records_before_yield(millis_each: i64) -> i64 {
        tokio::task::yield_now().await;
        let budget = CoopBudget::default();
        let other = tokio::spawn(async {});
        let mut sent = 0;
        while !other.is_finished() {
            budget.charge(20, sent * millis_each).await;
            sent += 1;
        }
        sent
    }

    #[tokio::test]
    async fn a_slow_caller_yields_after_fewer_records() {
        assert!(records_before_yield(2).await < 200);
        assert!((10_000..20_000).contains(&records_before_yield(0).await));
    }
}
