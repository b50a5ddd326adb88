//! The writes that reach the leaders of mirrored partitions. The mirror refuses them, or forwards them to its source.

use std::cell::RefCell;

use abreast_net::{ErrorCode, Refusal};
use abreast_record::PartitionId;
use tokio::sync::Notify;

use super::{Append, AppendReply};

/// The most writes that wait on one shard. One that is larger than the limit on bytes may wait alone.
const MAX_WRITES: usize = 16_384;
const MAX_BYTES: usize = 64 << 20;

/// A producer's batch for a mirrored partition.
pub struct MirroredWrite {
    pub partition: PartitionId,
    pub request: Append,
    pub reply: AppendReply,
}

/// One shard's queue of such writes, in the order of their arrival.
#[derive(Default)]
pub struct MirroredWrites {
    /// The writes, and the sum of their lengths.
    queue: RefCell<(Vec<MirroredWrite>, usize)>,
    arrival: Notify,
}

impl MirroredWrites {
    pub(super) fn push(&self, write: MirroredWrite) {
        let (writes, bytes) = &mut *self.queue.borrow_mut();
        if writes.len() >= MAX_WRITES || *bytes >= MAX_BYTES {
            let refusal =
                Refusal::new(ErrorCode::NotEnoughReplicas, "too many writes are waiting for the mirror's source");
            return (write.reply)(Err(refusal.into()));
        }
        *bytes += write.request.bytes.len();
        writes.push(write);
        self.arrival.notify_one();
    }

    /// Waits for a write, and takes all that are queued.
    pub async fn take(&self) -> Vec<MirroredWrite> {
        self.arrival.notified().await;
        self.queue.take().0
    }
}
