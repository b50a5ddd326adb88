//! Checks a producer's batch without blocking the shard. A batch that takes long to decompress is checked on another
//! thread.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use abreast_config::{TimestampType, TopicSettings};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{
    BatchError, BatchHeader, CheckedBatch, Compression, MAX_EXPANDED_LEN, Offset, Records, check_within,
};
use bytes::{Bytes, BytesMut};
use tokio::sync::Semaphore;

use super::{AppendError, AppendReply, Appended, BadRecord, RecordFault};
use crate::replication::Write;

/// The shard's own thread decompresses a batch only up to these sizes, compressed and decompressed.
const MAX_INLINE_COMPRESSED_BYTES: usize = 128 << 10;
const MAX_INLINE_DECOMPRESSED_BYTES: usize = 1 << 20;
/// After a check that took this long, the task yields to the shard's other tasks.
const YIELD_THRESHOLD: Duration = Duration::from_micros(500);

/// A refusal names at most this many records of a batch.
const MAX_BAD_RECORDS: usize = 10_000;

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

/// Calls `inspect` with the records of a batch. A compressed batch is decoded on another thread.
pub async fn inspect_records<T: Send + 'static>(
    batch: Bytes,
    inspect: impl FnOnce(Records) -> T + Send + 'static,
) -> Result<T, BatchError> {
    if BatchHeader::parse(&batch)?.compression == Compression::None {
        return Records::open(&batch).map(inspect);
    }
    let permit = THREAD_PERMITS.with(Arc::clone).acquire_owned().await;
    let inspecting = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        Records::open(&batch).map(inspect)
    });
    inspecting.await.expect("reading records never panics")
}

/// Applies the topic's settings that concern single records. With `LogAppendTime`, the batch gets the current time.
/// Otherwise a batch whose timestamp is too far in the future is refused, and the result is `None`.
pub(super) fn apply_record_settings(
    settings: &TopicSettings,
    log_start: Offset,
    mut write: Write<AppendReply>,
) -> Option<Write<AppendReply>> {
    // A marker's timestamp identifies the coordinator's decision.
    if write.header.marker().is_some() {
        return Some(write);
    }
    let now = abreast_record::unix_millis(SystemTime::now());
    let allowed = settings.max_timestamp_ahead.as_millis();
    let mut latest = now.saturating_add(allowed.try_into().unwrap_or(i64::MAX));
    if settings.timestamp_type == TimestampType::LogAppendTime {
        write.header.append_time = true;
        write.header.max_timestamp = now;
        write.header.write(&mut write.bytes);
        latest = now;
        let reply = write.waiter;
        let with_append_time = move |appended| Appended { append_time: Some(now), ..appended };
        write.waiter = Box::new(move |outcome| reply(outcome.map(with_append_time)));
    }
    let needs_keys = settings.cleanup.compact;
    let is_too_late = write.header.max_timestamp > latest;
    if is_too_late || (write.keyless && needs_keys) {
        write.waiter = naming_bad_records(write.waiter, Bytes::copy_from_slice(&write.bytes), needs_keys, latest);
    }
    if !is_too_late {
        return Some(write);
    }
    let ahead = write.header.max_timestamp.saturating_sub(now);
    let message = format!("a timestamp is {ahead} ms in the future, and message.timestamp.after.max.ms is {allowed}");
    let refusal = Refusal::new(ErrorCode::InvalidTimestamp, message);
    (write.waiter)(Err(AppendError { log_start: Some(log_start), ..refusal.into() }));
    None
}

/// Wraps the reply of a batch that is expected to be refused, so that the refusal names the records at fault. The reply
/// must be called on the shard's thread.
fn naming_bad_records(reply: AppendReply, batch: Bytes, needs_keys: bool, latest: i64) -> AppendReply {
    let find = move |records: Records| {
        let faults = records.flatten().zip(0..).filter_map(|(record, index)| match () {
            () if needs_keys && record.key.is_none() => Some(BadRecord { index, fault: RecordFault::NoKey }),
            () if record.timestamp > latest => Some(BadRecord { index, fault: RecordFault::FutureTimestamp }),
            () => None,
        });
        faults.take(MAX_BAD_RECORDS).collect()
    };
    Box::new(move |outcome| match outcome {
        Err(error) if matches!(error.refusal.code(), ErrorCode::InvalidRecord | ErrorCode::InvalidTimestamp) => {
            tokio::task::spawn_local(async move {
                let bad_records = inspect_records(batch, find).await.unwrap_or_default();
                reply(Err(AppendError { bad_records, ..error }));
            });
        }
        outcome => reply(outcome),
    })
}
