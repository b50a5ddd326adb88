//! Checking a producer's batch without holding up the shard. One that takes long to decompress goes to another thread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use abreast_record::{BatchError, BatchHeader, Checked, Compression, MAX_EXPANDED_LEN, check_within};
use bytes::BytesMut;
use tokio::sync::Semaphore;

/// The most that the shard itself decompresses of one batch, going in and coming out.
const INLINE_PACKED: usize = 128 << 10;
const INLINE_EXPANDED: usize = 1 << 20;
/// After a check that took this long, other tasks get their turn.
const SLOW: Duration = Duration::from_micros(500);

thread_local! {
    /// Bounds the threads that work for one shard, and so the memory that their decoders take.
    static THREADS: Arc<Semaphore> = Arc::new(Semaphore::new(2));
}

/// A stream must wait for this before it takes its next write, so that its writes keep their order.
pub async fn check_batch(mut bytes: BytesMut) -> Result<(Checked, BytesMut), BatchError> {
    if BatchHeader::parse(&bytes)?.compression == Compression::None {
        return check_within(&mut bytes, MAX_EXPANDED_LEN).map(|checked| (checked, bytes));
    }
    if bytes.len() <= INLINE_PACKED {
        let began = Instant::now();
        let outcome = check_within(&mut bytes, INLINE_EXPANDED);
        if began.elapsed() > SLOW {
            tokio::task::yield_now().await;
        }
        if outcome != Err(BatchError::ExpandsTooFar) {
            return outcome.map(|checked| (checked, bytes));
        }
    }
    let thread = THREADS.with(Arc::clone).acquire_owned().await;
    let checking = tokio::task::spawn_blocking(move || {
        let _thread = thread;
        check_within(&mut bytes, MAX_EXPANDED_LEN).map(|checked| (checked, bytes))
    });
    checking.await.expect("checking a batch never panics")
}
