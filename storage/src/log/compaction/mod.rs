//! Compaction: rewriting closed segments without the records that are superseded by a later record with the same key.
//!
//! Each pass builds a map from key to last offset for as much of the dirty (uncompacted) part of the log as fits in
//! memory. It then filters the log from its start to the end of that map. Records are decoded only on a blocking
//! thread.

mod cleaned_segment;
mod cleaner_checkpoints;
mod filter;
mod offset_map;
pub(super) mod swap;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use abreast_record::{BatchError, Offset};
use tokio::time::Instant;

use self::cleaned_segment::CleanedSegment;
pub(super) use self::cleaner_checkpoints::CleanerCheckpoints;
use self::filter::CompactionFilter;
use self::offset_map::OffsetMap;
use super::index::IndexSearch;
use super::reader::{finish_read, next_verified};
use super::scanner::Scanner;
use super::segment::{Segment, elapsed};
use super::{Batch, Log, LogInner, LogState, ReadError, writer};
use crate::{AbortedBatches, StorageError};

const SCAN_BYTES: usize = 256 << 10;

/// The parameters of one compaction.
#[derive(Clone, Copy, Debug)]
pub struct CompactionParams {
    /// The last stable offset. Records at or after this offset are not removed, and do not supersede earlier records.
    pub committed: Offset,
    /// The offset up to which every replica is compacted. Later tombstones are kept, because a replica may still need
    /// them.
    pub all_cleaned: Offset,
    pub tombstone_retention: Duration,
    pub min_lag: Duration,
    pub max_lag: Duration,
    pub dirty_ratio: f64,
    /// Segments are merged only if their newest records fall in the same time window of this length. Otherwise merging
    /// would put old records in new segments, and retention by age would not delete them.
    pub merge_window: Option<Duration>,
    pub memory_bytes: usize,
}

/// Why a compaction stopped early. The segments that it had already replaced stay compacted.
#[derive(Debug, thiserror::Error)]
pub enum CompactError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Write(#[from] StorageError),
    #[error("the batch at offset {offset} cannot be rewritten: {cause}")]
    Batch { offset: Offset, cause: BatchError },
}

impl Log {
    /// The offset up to which the log is compacted. Below this offset, each key occurs at most once.
    pub fn cleaned(&self) -> Offset {
        self.0.state.borrow().cleaner_checkpoints.end()
    }

    /// Compacts the log if a compaction is due, and returns whether it was due. Also rolls the last segment if it is
    /// old enough, so that a later call can compact an idle log to its end.
    ///
    /// The compaction stops if a truncation is requested after this call. Calls must not overlap.
    pub fn compact(
        &self,
        params: CompactionParams,
        now_millis: i64,
    ) -> impl Future<Output = Result<bool, CompactError>> + use<> {
        let plan = plan(&self.0.state.borrow(), &params, now_millis);
        let log = self.0.clone();
        let truncations_done = self.0.state.borrow().truncations_done;
        let began = Instant::now();
        writer::roll_if_old(&log, now_millis);
        async move {
            let Some(CompactionPlan { end, delete_horizon }) = plan else { return Ok(false) };
            let aborted =
                log.state.borrow().log_metadata.producers.transactions.aborted_between(Offset(0), end).collect();
            let job = CompactionJob { log, truncations_done, params, end, delete_horizon, aborted: Arc::new(aborted) };
            // Only the first pass removes markers. A later pass cannot tell whose records the first has removed.
            let mut marker_horizon = delete_horizon;
            loop {
                let filter = job.pass(std::mem::take(&mut marker_horizon)).await?;
                let reached = filter.end();
                let first_tombstone = filter.first_tombstone;
                // Freeing a large map takes milliseconds, so do it on another thread.
                tokio::task::spawn_blocking(|| drop(filter));
                job.ensure_not_stale(end)?;
                let now = now_millis.saturating_add(began.elapsed().as_millis() as i64);
                job.log.state.borrow_mut().cleaner_checkpoints.advance(
                    reached,
                    first_tombstone,
                    now,
                    params.tombstone_retention,
                );
                job.forget_aborted(reached);
                super::syncer::wake(&job.log);
                if reached >= end {
                    return Ok(true);
                }
            }
        }
    }
}

/// Returns `None` unless a compaction is due.
fn plan(state: &LogState, params: &CompactionParams, now: i64) -> Option<CompactionPlan> {
    let (_, closed) = state.segments.split_last().filter(|_| state.is_healthy())?;
    let limit = params.committed.min(state.synced);
    let cleanable = closed.iter().take_while(|segment| segment.end <= limit && segment.age(now) >= params.min_lag);
    let cleanable = &closed[..cleanable.count()];
    let end = cleanable.last()?.end;
    let dirty = &cleanable[cleanable.partition_point(|segment| segment.end <= state.cleaner_checkpoints.end())..];
    let bytes = |segments: &[Segment]| segments.iter().map(|segment| segment.len).sum::<u64>() as f64;
    let is_dirty = dirty.first().is_some_and(|oldest| {
        bytes(dirty) >= bytes(cleanable) * params.dirty_ratio || elapsed(oldest.created, now) >= params.max_lag
    });
    let delete_horizon =
        state.cleaner_checkpoints.older_than(params.tombstone_retention, now).min(params.all_cleaned).min(end);
    (is_dirty || state.cleaner_checkpoints.first_tombstone < delete_horizon)
        .then_some(CompactionPlan { end, delete_horizon })
}

/// The extent of a compaction that is due.
struct CompactionPlan {
    /// The log is compacted up to this offset.
    end: Offset,
    /// Tombstones below this offset are removed.
    delete_horizon: Offset,
}

/// One compaction in progress. It makes passes over the log until the log is compacted up to `end`.
struct CompactionJob {
    log: Rc<LogInner>,
    truncations_done: u64,
    params: CompactionParams,
    end: Offset,
    delete_horizon: Offset,
    aborted: Arc<AbortedBatches>,
}

impl CompactionJob {
    /// The records of the aborted transactions below `reached` have been removed.
    fn forget_aborted(&self, reached: Offset) {
        let mut state = self.log.state.borrow_mut();
        if state.log_metadata.producers.transactions.forget_aborted(reached) {
            state.add_unsummarized(0);
        }
    }

    /// Fails if the log has been truncated or closed, or if retention has deleted everything before `end`.
    fn ensure_not_stale(&self, end: Offset) -> Result<(), ReadError> {
        finish_read(&self.log, self.truncations_done, Offset(end.0 - 1), Ok(()))
    }

    async fn pass(&self, marker_horizon: Offset) -> Result<CompactionFilter, CompactError> {
        let (segments, from) = {
            let state = self.log.state.borrow();
            let wanted = |segment: &&Segment| segment.end > state.log_metadata.start && segment.base < self.end;
            (state.segments.iter().filter(wanted).cloned().collect::<Vec<_>>(), state.cleaner_checkpoints.end())
        };
        let offset_map = self.build_offset_map(&segments, from).await?;
        let mut filter = CompactionFilter::new(
            offset_map,
            self.delete_horizon,
            marker_horizon,
            self.log.state.borrow().log_metadata.producers.offsets(),
        );
        let mut remaining = &segments[..segments.partition_point(|segment| segment.base < filter.end())];
        while !remaining.is_empty() {
            let outcome = self.rewrite(&mut remaining, filter).await;
            if outcome.is_err() {
                // If the log was removed, any step can fail. In that case, report `Moved` and not the step's own error.
                let _ = CleanedSegment::discard(&self.log).await;
                self.ensure_not_stale(self.end)?;
            }
            filter = outcome?;
        }
        Ok(filter)
    }

    async fn build_offset_map(&self, segments: &[Segment], from: Offset) -> Result<OffsetMap, CompactError> {
        let mut offset_map = OffsetMap::new(from..self.end, self.params.memory_bytes, self.aborted.clone());
        for segment in segments.iter().filter(|segment| segment.end > from) {
            let boundary =
                IndexSearch::begin(segment, move |boundary| boundary.offset <= from).finish(&self.log).await.boundary;
            let mut scanner = Scanner::new(&self.log, segment.files(), boundary, segment.len, SCAN_BYTES);
            let mut has_more = true;
            while has_more && scanner.boundary.offset < offset_map.end() {
                let slice = async {
                    let Some(batches) = self.read(&mut scanner, segment).await? else { return Ok((offset_map, false)) };
                    let insert = move |offset_map: &mut OffsetMap| {
                        batches.iter().try_for_each(|batch| offset_map.insert_batch(batch)).map(|()| true)
                    };
                    run_blocking(offset_map, insert).await
                };
                (offset_map, has_more) = self.log.store.background.run(SCAN_BYTES, slice).await?;
            }
        }
        Ok(offset_map)
    }

    /// Compacts as many segments from the front of `remaining` as fit in one new segment, and removes them from
    /// `remaining`.
    async fn rewrite(
        &self,
        remaining: &mut &[Segment],
        mut filter: CompactionFilter,
    ) -> Result<CompactionFilter, CompactError> {
        let all = *remaining;
        let removed_before = filter.removed;
        let mut cleaned = CleanedSegment::begin(&self.log, &all[0]).await?;
        let window = |segment: &Segment| {
            self.params.merge_window.map(|window| segment.newest_timestamp().max(0) as u128 / window.as_millis().max(1))
        };
        while let [segment, later @ ..] = *remaining
            && (segment.base == all[0].base || (cleaned.can_merge(segment) && window(segment) == window(&all[0])))
        {
            let mut scanner =
                Scanner::new(&self.log, segment.files(), segment.start_boundary(), segment.len, SCAN_BYTES);
            loop {
                let slice = async {
                    match self.read(&mut scanner, segment).await? {
                        Some(batches) => run_blocking(filter, |filter| filter.filter_batches(batches).map(Some)).await,
                        None => Ok((filter, None)),
                    }
                };
                let kept;
                (filter, kept) = self.log.store.background.run(SCAN_BYTES, slice).await?;
                let Some(kept) = kept else { break };
                cleaned.append(kept).await?;
            }
            *remaining = later;
        }
        cleaned.append(filter.take_filler().into_iter().collect()).await?;
        let old = &all[..all.len() - remaining.len()];
        if matches!(old, [only] if only.len == cleaned.len() && filter.removed == removed_before) {
            drop(cleaned);
            CleanedSegment::discard(&self.log).await?;
        } else {
            swap::perform(&self.log, self.truncations_done, old, cleaned.finish(&old[old.len() - 1]).await?).await?;
        }
        Ok(filter)
    }

    /// Returns the batches from one read of the file, or `None` at the end of the segment.
    async fn read(&self, scanner: &mut Scanner<'_>, segment: &Segment) -> Result<Option<Vec<Batch>>, ReadError> {
        let reading = async {
            let mut batches = Vec::new();
            while (batches.is_empty() || scanner.has_buffered())
                && let Some(batch) = next_verified(&self.log, scanner).await?
            {
                batches.push(batch);
            }
            Ok(Some(batches).filter(|batches| !batches.is_empty()))
        };
        finish_read(&self.log, self.truncations_done, Offset(segment.end.0 - 1), reading.await)
    }
}

/// Runs `work` on a blocking thread, and returns `state` together with the result.
async fn run_blocking<S: Send + 'static, T: Send + 'static>(
    mut state: S,
    work: impl FnOnce(&mut S) -> Result<T, CompactError> + Send + 'static,
) -> Result<(S, T), CompactError> {
    let working = tokio::task::spawn_blocking(move || work(&mut state).map(|outcome| (state, outcome)));
    working.await.expect("decoding records never panics")
}

fn batch_error(batch: &Batch) -> impl Fn(BatchError) -> CompactError {
    let offset = batch.header.base_offset;
    move |cause| CompactError::Batch { offset, cause }
}
