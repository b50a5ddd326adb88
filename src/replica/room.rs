//! A bound on the bytes that wait to go out on one stream. Room is taken before a read, so a slow reader makes the
//! node wait and not buffer.

use std::sync::Arc;

use abreast_storage::Batch;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Room(Arc<Semaphore>);

impl Default for Room {
    fn default() -> Room {
        Room(Arc::new(Semaphore::new(BYTES)))
    }
}

impl Room {
    pub fn try_take(&self, batches: &[Batch]) -> Option<OwnedSemaphorePermit> {
        let bytes: usize = batches.iter().map(|batch| batch.bytes.len()).sum();
        self.0.clone().try_acquire_many_owned(bytes.min(BYTES) as u32).ok()
    }

    /// Waits its turn. `None` if the stream has ended.
    pub async fn take(self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.0.acquire_many_owned(bytes.min(BYTES) as u32).await.ok()
    }

    pub fn close(&self) {
        self.0.close();
    }
}
