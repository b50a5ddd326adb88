//! The newest batches of a log, in memory.

use std::collections::VecDeque;

use abreast_record::Offset;

use super::Batch;

/// The estimated memory that a cached batch uses in addition to its bytes.
const BATCH_OVERHEAD: usize = 256;

/// A log's write queue and tail cache in one deque. The written batches that are cached for readers come first, and the
/// batches that wait to be written follow them.
#[derive(Default)]
pub(super) struct Tail {
    batches: VecDeque<Batch>,
    /// How many batches at the front are written.
    written: usize,
    caching: bool,
}

/// How a finished write changes the store's memory budgets.
pub(super) struct WrittenBytes {
    /// The bytes that left the write queue.
    pub dequeued: usize,
    /// The bytes that entered the tail cache, including their overhead.
    pub cached: usize,
}

impl Tail {
    pub fn set_caching(&mut self, on: bool) {
        self.caching = on;
        if !on {
            self.evict(Offset(u64::MAX));
        }
    }

    pub fn is_caching(&self) -> bool {
        self.caching
    }

    pub fn push(&mut self, batch: Batch) {
        self.batches.push_back(batch);
    }

    pub fn unwritten(&self) -> impl Iterator<Item = &Batch> {
        self.batches.range(self.written..)
    }

    /// Records that the log is written up to `end`.
    pub fn mark_written(&mut self, end: Offset) -> WrittenBytes {
        let done = self.unwritten().take_while(|batch| batch.header.end_offset() <= end);
        let (count, bytes) = done.fold((0, 0), |(count, bytes), batch| (count + 1, bytes + batch.bytes.len()));
        self.written += count;
        if self.caching {
            return WrittenBytes { dequeued: bytes, cached: bytes + count * BATCH_OVERHEAD };
        }
        self.evict(end);
        WrittenBytes { dequeued: bytes, cached: 0 }
    }

    pub fn evict(&mut self, end: Offset) {
        let count = self.count_below(end).min(self.written);
        self.batches.drain(..count);
        self.written -= count;
        if self.batches.capacity() > 64 && self.batches.len() < self.batches.capacity() / 8 {
            self.batches.shrink_to(self.batches.capacity() / 2);
        }
    }

    /// Drops the batches that end after `end`, and returns how many of their bytes were unwritten.
    pub fn truncate(&mut self, end: Offset) -> usize {
        let kept = self.count_below(end);
        let unwritten = self.batches.range(kept.max(self.written)..).map(|batch| batch.bytes.len()).sum();
        self.batches.truncate(kept);
        self.written = self.written.min(kept);
        unwritten
    }

    /// The batches that end after `from`. Returns `None` if the first such batch may be on disk only.
    pub fn starting_at(&self, from: Offset, written_end: Offset) -> Option<impl Iterator<Item = &Batch>> {
        let covered = from >= written_end || self.batches.front().is_some_and(|first| first.header.base_offset <= from);
        covered.then(|| self.batches.range(self.count_below(from)..))
    }

    fn count_below(&self, end: Offset) -> usize {
        self.batches.partition_point(|batch| batch.header.end_offset() <= end)
    }
}
