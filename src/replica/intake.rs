//! Checks a producer's batch without blocking the shard. A batch that takes long to decompress is checked on another
//! thread.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use abreast_config::{TimestampType, TopicSettings};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{
    BatchError, BatchHeader, CheckedBatch, Compression, MAX_EXPANDED_LEN, NO_TIMESTAMP, Recompression, Records,
    check_within,
};
use abreast_storage::{LogMetadata, SequenceCheck};
use bytes::{Bytes, BytesMut};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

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
    /// Limits the blocking threads that decode batches for one shard, and so the memory that their decoders use.
    static DECODING_PERMITS: Arc<Semaphore> = Arc::new(Semaphore::new(2));
    /// The same for recompression. A high level can take seconds, so it must not hold up the batches of other topics.
    static RECOMPRESSION_PERMITS: Arc<Semaphore> = Arc::new(Semaphore::new(2));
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
    on_blocking_thread(move || check_within(&mut bytes, MAX_EXPANDED_LEN).map(|checked| (checked, bytes))).await
}

/// Calls `inspect` with the records of a batch. A compressed batch is decoded on another thread.
pub async fn inspect_records<T: Send + 'static>(
    batch: Bytes,
    inspect: impl FnOnce(Records) -> T + Send + 'static,
) -> Result<T, BatchError> {
    if BatchHeader::parse(&batch)?.compression == Compression::None {
        return Records::open(&batch).map(inspect);
    }
    on_blocking_thread(move || Records::open(&batch).map(inspect)).await
}

/// Gives the batch the topic's codec, on another thread. Returns `None` if the batch is then longer than the topic allows.
///
/// The batch may grow far beyond the memory that its connection has reserved. So `write_capacity` is awaited when it is
/// this batch's turn.
pub async fn recompress(
    batch: BytesMut,
    codec: Compression,
    settings: &TopicSettings,
    write_capacity: impl Future<Output = ()>,
) -> Result<Option<(BatchHeader, BytesMut)>, BatchError> {
    let TopicSettings { gzip_level, lz4_level, zstd_level, max_batch_bytes, .. } = *settings;
    let recompression = Recompression { codec, gzip_level, lz4_level, zstd_level };
    let permit = RECOMPRESSION_PERMITS.with(Arc::clone).acquire_owned().await;
    write_capacity.await;
    run_with_permit(permit.ok(), move || recompression.apply(&batch, max_batch_bytes)).await
}

async fn on_blocking_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    run_with_permit(DECODING_PERMITS.with(Arc::clone).acquire_owned().await.ok(), work).await
}

async fn run_with_permit<T: Send + 'static>(
    permit: Option<OwnedSemaphorePermit>,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let working = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        work()
    });
    working.await.expect("no batch makes a codec panic")
}

/// Applies the topic's settings that concern single records. With `LogAppendTime`, the batch gets the current time. If the
/// batch is refused for a timestamp or for the size of a record, the result is `None`.
pub(super) fn apply_record_settings(
    settings: &TopicSettings,
    log: &LogMetadata,
    checked: &CheckedBatch,
    mut write: Write<AppendReply>,
) -> Option<Write<AppendReply>> {
    // A marker's timestamp identifies the coordinator's decision.
    if write.header.marker().is_some() {
        return Some(write);
    }
    let now = abreast_record::unix_millis(SystemTime::now());
    let [behind, ahead] = [settings.max_timestamp_behind, settings.max_timestamp_ahead]
        .map(|limit| i64::try_from(limit.as_millis()).unwrap_or(i64::MAX));
    // At its default, the limit on the past is off, even for the lowest timestamps.
    let earliest = if behind == i64::MAX { i64::MIN } else { now.saturating_sub(behind) };
    let mut allowed = earliest..=now.saturating_add(ahead);
    if settings.timestamp_type == TimestampType::LogAppendTime {
        write.header.append_time = true;
        write.header.max_timestamp = now;
        write.header.write(&mut write.bytes);
        allowed = i64::MIN..=i64::MAX;
        let reply = write.waiter;
        let with_append_time = move |appended| Appended { append_time: Some(now), ..appended };
        write.waiter = Box::new(move |outcome| reply(outcome.map(with_append_time)));
    }
    // A retry of a stored batch succeeds, although its timestamps have aged or the settings have changed.
    let refusal = if matches!(log.producers.check(&write.header), SequenceCheck::Duplicate(_)) {
        None
    } else if write.header.max_timestamp > *allowed.end() {
        let distance = write.header.max_timestamp.saturating_sub(now);
        let message =
            format!("a timestamp is {distance} ms in the future, and message.timestamp.after.max.ms is {ahead}");
        Some(Refusal::new(ErrorCode::InvalidTimestamp, message))
    } else if checked.min_timestamp < *allowed.start() {
        let distance = now.saturating_sub(checked.min_timestamp);
        let message =
            format!("a timestamp is {distance} ms in the past, and message.timestamp.before.max.ms is {behind}");
        Some(Refusal::new(ErrorCode::InvalidTimestamp, message))
    } else if checked.max_decompressed_record_len > settings.max_decompressed_record_bytes {
        let message = format!(
            "a record has {} bytes before compression, and max.decompressed.message.bytes is {}",
            checked.max_decompressed_record_len, settings.max_decompressed_record_bytes
        );
        Some(Refusal::new(ErrorCode::InvalidRecord, message))
    } else {
        None
    };
    let needs_keys = settings.cleanup.compact;
    if refusal.is_some() || (write.keyless && needs_keys) {
        write.waiter = naming_bad_records(write.waiter, Bytes::copy_from_slice(&write.bytes), needs_keys, allowed);
    }
    let Some(refusal) = refusal else { return Some(write) };
    (write.waiter)(Err(AppendError { log_start: Some(log.start), ..refusal.into() }));
    None
}

/// Wraps the reply of a batch that is expected to be refused, so that the refusal names the records at fault. The reply
/// must be called on the shard's thread.
fn naming_bad_records(reply: AppendReply, batch: Bytes, needs_keys: bool, allowed: RangeInclusive<i64>) -> AppendReply {
    let find = move |records: Records| {
        let faults = records.flatten().zip(0..).filter_map(|(record, index)| {
            let fault = match record.timestamp {
                _ if needs_keys && record.key.is_none() => RecordFault::NoKey,
                time if time > *allowed.end() => RecordFault::FutureTimestamp,
                time if time < *allowed.start() && time != NO_TIMESTAMP => RecordFault::PastTimestamp,
                _ => return None,
            };
            Some(BadRecord { index, fault })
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
