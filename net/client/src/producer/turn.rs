//! A caller that never has to wait must still let the senders run, so `send` spends its task's budget.
//!
//! Were that a unit for each record, a turn would end before it met any partition's batch twice, and each record would
//! find its batch out of the CPU's cache. So it is a unit for some bytes, or for a millisecond.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicUsize};

const BYTES_PER_UNIT: usize = 2 << 10;

/// An update that is lost to another thread does no harm.
#[derive(Default)]
pub(super) struct Turn {
    unpaid: AtomicUsize,
    paid_at: AtomicI64,
}

impl Turn {
    pub async fn take(&self, bytes: usize, now_millis: i64) {
        let unpaid = self.unpaid.load(Relaxed) + bytes;
        self.unpaid.store(unpaid % BYTES_PER_UNIT, Relaxed);
        if unpaid >= BYTES_PER_UNIT || self.paid_at.load(Relaxed) != now_millis {
            self.paid_at.store(now_millis, Relaxed);
            tokio::task::coop::consume_budget().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Turn;

    /// How many records of 20 bytes are sent before another task runs.
    async fn records_in_a_turn(millis_each: i64) -> i64 {
        tokio::task::yield_now().await;
        let (turn, other, mut sent) = (Turn::default(), tokio::spawn(async {}), 0);
        while !other.is_finished() {
            turn.take(20, sent * millis_each).await;
            sent += 1;
        }
        sent
    }

    #[tokio::test]
    async fn a_slow_caller_yields_after_fewer_records() {
        assert!(records_in_a_turn(2).await < 200);
        assert!((10_000..20_000).contains(&records_in_a_turn(0).await));
    }
}
