//! A limit on the bytes that wait to be sent on one stream.

use std::sync::Arc;

use abreast_storage::Batch;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const BUDGET_BYTES: usize = 4 << 20;

/// The bytes that may be queued for one stream. A permit is acquired before the bytes are read from the log, so a slow
/// reader makes the node wait instead of filling its memory. Clones share the budget.
#[derive(Clone)]
pub struct SendBudget(Arc<Semaphore>);

impl Default for SendBudget {
    fn default() -> SendBudget {
        SendBudget(Arc::new(Semaphore::new(BUDGET_BYTES)))
    }
}

impl SendBudget {
    /// `None` if the batches do not fit now.
    pub fn try_acquire(&self, batches: &[Batch]) -> Option<OwnedSemaphorePermit> {
        let bytes: usize = batches.iter().map(|batch| batch.bytes.len()).sum();
        self.0.clone().try_acquire_many_owned(bytes.min(BUDGET_BYTES) as u32).ok()
    }

    /// Waits behind earlier callers until the bytes fit. `None` if the stream has ended.
    pub async fn acquire(self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.0.acquire_many_owned(bytes.min(BUDGET_BYTES) as u32).await.ok()
    }

    /// To be called when the stream ends.
    pub fn close(&self) {
        self.0.close();
    }
}
