//! Checks a producer's batch without blocking the shard. A batch that takes long to decompress is checked on another
//! thread.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use abreast_config::{TimestampType, TopicSettings};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchError, BatchHeader, CheckedBatch, Compression, MAX_EXPANDED_LEN, check_within};
use bytes::BytesMut;
use tokio::sync::Semaphore;

use super::{Appended, Reply};
use crate::replication::Write;

/// The shard's own thread decompresses a batch only up to these sizes, compressed and decompressed.
const MAX_INLINE_COMPRESSED_BYTES: usize = 128 << 10;
const MAX_INLINE_DECOMPRESSED_BYTES: usize = 1 << 20;
/// After a check that took this long, the task yields to the shard's other tasks.
const YIELD_THRESHOLD: Duration = Duration::from_micros(500);

thread_local! {
    /// Limits the blocking threads that check batches for one shard, and so the memory that their decoders use.
    static THREAD_PERMITS: Arc<Semaphore> = Arc::new(Semaphore::new(2));
}

/// Checks the batch's format, CRC and records. A connection must await the result before it takes its next write, so
/// that its writes stay in order.
pub async fn check_batch(mut bytes: BytesMut) -> Result<(CheckedBatch, BytesMut), BatchError> {
    if BatchHeader::parse(&bytes)?.compression == Compression::None {
        return check_within(&mut bytes, MAX_EXPANDED_LEN).map(|checked| (checked, bytes));
    }
    if bytes.len() <= MAX_INLINE_COMPRESSED_BYTES {
        let began = Instant::now();
        let outcome = check_within(&mut bytes, MAX_INLINE_DECOMPRESSED_BYTES);
        if began.elapsed() > YIELD_THRESHOLD {
            tokio::task::yield_now().await;
        }
        if outcome != Err(BatchError::ExpandsTooFar) {
            return outcome.map(|checked| (checked, bytes));
        }
    }
    let permit = THREAD_PERMITS.with(Arc::clone).acquire_owned().await;
    let checking = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        check_within(&mut bytes, MAX_EXPANDED_LEN).map(|checked| (checked, bytes))
    });
    checking.await.expect("checking a batch never panics")
}

/// Applies the topic's timestamp settings. With `LogAppendTime`, the batch gets the current time. Otherwise a batch
/// whose timestamp is too far in the future is refused, and the result is `None`.
pub(super) fn apply_timestamp_settings(
    settings: &TopicSettings,
    mut write: Write<Reply<Appended>>,
) -> Option<Write<Reply<Appended>>> {
    let now = abreast_record::unix_millis(SystemTime::now());
    if settings.timestamp_type == TimestampType::LogAppendTime {
        write.header.append_time = true;
        write.header.max_timestamp = now;
        write.header.write(&mut write.bytes);
        let reply = write.waiter;
        let with_append_time = move |appended| Appended { append_time: Some(now), ..appended };
        return Some(Write {
            waiter: Box::new(move |outcome: Result<_, _>| reply(outcome.map(with_append_time))) as Reply<_>,
            ..write
        });
    }
    let ahead = write.header.max_timestamp.saturating_sub(now);
    let allowed = settings.max_timestamp_ahead.as_millis();
    if i128::from(ahead) <= allowed as i128 {
        return Some(write);
    }
    let message = format!("a timestamp is {ahead} ms in the future, and message.timestamp.after.max.ms is {allowed}");
    (write.waiter)(Err(Refusal::new(ErrorCode::InvalidTimestamp, message)));
    None
}
