//! Direct I/O for large appends that no consumer is expected to read. Bypassing the page cache takes less than half the
//! CPU time.
//!
//! Direct I/O needs whole blocks, so the partial blocks at both ends of an append go through the page cache. The file
//! has the same contents as with buffered I/O, and is synced in the same way. A direct write waits for the device, so
//! after a slow direct write all appends use the page cache for a while.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

use abreast_record::PartitionId;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use bytes::{Buf, Bytes, BytesMut};
use nix::unistd::{SysconfVar, sysconf};
use tokio::time::Instant;

use super::LogInner;
use super::segment::SegmentFiles;
use crate::StorageError;
use crate::disk::DiskFile;
use crate::error::IoContext;

/// Direct writes cover whole pages of memory, which have up to 64 KiB on ARM and POWER. Otherwise a direct write could
/// share a page with the buffered write before it, and the kernel would have to write that page out first.
static BLOCK_BYTES: LazyLock<usize> =
    LazyLock::new(|| sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(0, |bytes| bytes as usize).max(4096));
/// A direct append takes three writes. For a smaller append, they cost more than bypassing the page cache saves.
const MIN_DIRECT_WRITE_BYTES: usize = 128 << 10;
/// One fifth of the default of `replica.stall.time.max.ms`.
const SLOW_WRITE_THRESHOLD: Duration = Duration::from_millis(50);
const MIN_PAUSE: Duration = Duration::from_secs(5);
const MAX_PAUSE: Duration = Duration::from_secs(640);
const PAUSE_BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_factor(2.0).with_min_delay(MIN_PAUSE).with_max_delay(MAX_PAUSE).without_max_times();

/// A circuit breaker for the direct writes of one shard. It pauses them after a slow or failed write, and turns them
/// off if the file system does not support them.
pub(crate) struct DirectIoBreaker {
    allowed: Cell<bool>,
    last_pause: Cell<Option<Pause>>,
    /// Yields the length of the next pause.
    backoff: RefCell<ExponentialBackoff>,
}

/// A period without direct writes.
#[derive(Clone, Copy)]
struct Pause {
    until: Instant,
    length: Duration,
}

impl DirectIoBreaker {
    pub fn new(allowed: bool) -> DirectIoBreaker {
        DirectIoBreaker {
            allowed: allowed.into(),
            last_pause: Cell::new(None),
            backoff: RefCell::new(PAUSE_BACKOFF.build()),
        }
    }

    fn is_paused(&self, now: Instant) -> bool {
        self.last_pause.get().is_some_and(|pause| now < pause.until)
    }

    /// Starts a pause, unless one is in progress. If less time has passed since the last pause than that pause lasted,
    /// the new pause is twice as long. Otherwise the back-off starts again from its minimum.
    fn on_slow_write(&self, now: Instant) {
        let mut backoff = self.backoff.borrow_mut();
        match self.last_pause.get() {
            Some(pause) if now < pause.until => return,
            Some(pause) if now < pause.until + pause.length => {}
            _ => *backoff = PAUSE_BACKOFF.build(),
        }
        let length = backoff.next().unwrap_or(MAX_PAUSE);
        self.last_pause.set(Some(Pause { until: now + length, length }));
    }

    fn on_failure(&self, id: PartitionId, error: &StorageError) {
        let is_unsupported =
            matches!(error, StorageError::Io { cause, .. } if cause.kind() == io::ErrorKind::InvalidInput);
        if is_unsupported && self.allowed.replace(false) {
            tracing::info!(
                topic_id = id.topic.0,
                partition = id.index,
                "{error}; this file system does not support direct I/O, so all writes go through the page cache"
            );
        } else if !is_unsupported && !error.is_disk_full() {
            tracing::warn!(
                topic_id = id.topic.0,
                partition = id.index,
                "{error}; retrying the direct write through the page cache"
            );
            self.on_slow_write(Instant::now());
        }
    }
}

/// Writes `parts` to a segment, with direct I/O if that is allowed and useful. `file` is the segment, opened for
/// buffered I/O.
pub(super) async fn append(
    log: &LogInner,
    files: SegmentFiles,
    file: Rc<dyn DiskFile>,
    position: u64,
    parts: Vec<Bytes>,
) -> io::Result<()> {
    let len = parts.iter().map(Bytes::len).sum::<usize>();
    let breaker = &log.store.direct_io;
    let is_wanted = {
        let state = log.state.borrow();
        // A strict log waits for the device on every sync anyway, so it ignores the pause.
        !state.tail.is_caching() && (state.strict || !breaker.is_paused(Instant::now()))
    };
    if len < MIN_DIRECT_WRITE_BYTES.max(2 * *BLOCK_BYTES) || !breaker.allowed.get() || !is_wanted {
        return file.write(position, parts).await;
    }
    let [head, blocks, tail] = split_at_blocks(position, &parts, len, *BLOCK_BYTES);
    drop(parts);
    let blocks_at = position + head.len() as u64;
    let tail_at = blocks_at + blocks.len() as u64;
    file.clone().write(position, vec![head]).await?;
    let began = Instant::now();
    let written = match files.open_direct(log).await {
        Ok(direct) => direct.write(blocks_at, vec![blocks.clone()]).await.context("write", files.path(log)),
        Err(error) => Err(error),
    };
    if began.elapsed() > SLOW_WRITE_THRESHOLD {
        breaker.on_slow_write(Instant::now());
    }
    match written.inspect_err(|error| breaker.on_failure(log.id, error)) {
        Ok(()) => file.write(tail_at, vec![tail]).await,
        // Retry through the page cache. If the disk is faulty, this write or the next sync reports the error.
        Err(_) => file.write(blocks_at, vec![blocks, tail]).await,
    }
}

/// Copies the parts into memory that has the same block alignment as `position`. Returns the bytes before the first
/// block boundary, the whole blocks, and the bytes after the last block boundary.
fn split_at_blocks(position: u64, parts: &[Bytes], len: usize, block_bytes: usize) -> [Bytes; 3] {
    let head_len = (position.next_multiple_of(block_bytes as u64) - position) as usize;
    let mut copy = BytesMut::with_capacity(len + block_bytes);
    let padding = (copy.as_ptr().addr() + head_len).wrapping_neg() % block_bytes;
    copy.resize(padding, 0);
    parts.iter().for_each(|part| copy.extend_from_slice(part));
    let mut rest = copy.freeze();
    rest.advance(padding);
    let head = rest.split_to(head_len);
    let blocks = rest.split_to(rest.len() / block_bytes * block_bytes);
    [head, blocks, rest]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_while_the_disk_stays_slow() {
        let breaker = DirectIoBreaker::new(true);
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        for (slow, paused_until) in [(0, 5), (1, 5), (6, 16), (16, 36), (100, 105)] {
            breaker.on_slow_write(at(slow));
            assert!(breaker.is_paused(at(paused_until - 1)) && !breaker.is_paused(at(paused_until)), "{slow}");
        }
    }

    #[test]
    fn the_pause_stops_doubling_at_its_maximum() {
        let breaker = DirectIoBreaker::new(true);
        let mut now = Instant::now();
        for seconds in [5, 10, 20, 40, 80, 160, 320, 640, 640, 640] {
            breaker.on_slow_write(now);
            let until = breaker.last_pause.get().unwrap().until;
            assert_eq!(until - now, Duration::from_secs(seconds));
            now = until;
        }
    }

    #[test]
    fn the_middle_is_whole_blocks_in_the_file_and_in_memory() {
        for block in [4 << 10, 16 << 10, 64 << 10] {
            let bytes: Bytes = std::iter::repeat_with(|| fastrand::u8(..)).take(5 * block).collect();
            for (position, lens) in
                [(0, [0, 5 * block, 0]), (1, [block - 1, 4 * block, 1]), (3 * block - 1, [1, 4 * block, block - 1])]
            {
                let pieces =
                    split_at_blocks(position as u64, &[bytes.slice(..7), bytes.slice(7..)], bytes.len(), block);
                assert_eq!(pieces.each_ref().map(Bytes::len), lens);
                assert_eq!(pieces[1].as_ptr().addr() % block, 0);
                assert_eq!(pieces.concat(), bytes);
            }
        }
    }
}
