//! Checking a producer's batch without holding up the shard. One that takes long to decompress goes to another thread.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use abreast_config::{TimestampType, TopicSettings};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchError, BatchHeader, CheckedBatch, Compression, MAX_EXPANDED_LEN, check_within};
use bytes::BytesMut;
use tokio::sync::Semaphore;

use super::{Appended, Reply};
use crate::replication::Write;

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
pub async fn check_batch(mut bytes: BytesMut) -> Result<(CheckedBatch, BytesMut), BatchError> {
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

/// Gives the batch the time of its append if the topic asks for that, or refuses one from too far in the future.
pub(super) fn apply_time_rules(
    settings: &TopicSettings,
    mut write: Write<Reply<Appended>>,
) -> Option<Write<Reply<Appended>>> {
    let now = abreast_record::unix_millis(SystemTime::now());
    if settings.timestamp_type == TimestampType::LogAppendTime {
        (write.header.append_time, write.header.max_timestamp) = (true, now);
        write.header.write(&mut write.bytes);
        let (reply, stamped) = (write.waiter, move |produced| Appended { append_time: Some(now), ..produced });
        return Some(Write {
            waiter: Box::new(move |outcome: Result<_, _>| reply(outcome.map(stamped))) as Reply<_>,
            ..write
        });
    }
    let (ahead, allowed) = (write.header.max_timestamp.saturating_sub(now), settings.max_timestamp_ahead.as_millis());
    if i128::from(ahead) <= allowed as i128 {
        return Some(write);
    }
    let message = format!("a timestamp is {ahead} ms in the future, and message.timestamp.after.max.ms is {allowed}");
    (write.waiter)(Err(Refusal::new(ErrorCode::InvalidTimestamp, message)));
    None
}
