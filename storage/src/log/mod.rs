//! One partition's log. Its owner queues changes without waiting, and a callback reports their progress.
//!
//! Two tasks do the work, and each runs only while it has work to do: `writer` appends and truncates, and `syncer`
//! makes written batches durable. While the log is open, only a truncation drops a queued batch. On a full disk the
//! batch stays queued until there is space.

mod checkpoint;
mod compaction;
mod direct;
mod index;
mod reader;
mod recovery;
mod scanner;
mod segment;
mod syncer;
mod tail;
mod timestamps;
mod truncation;
mod writer;

use std::cell::RefCell;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use abreast_record::{
    BatchHeader, BatchKind, Compression, HEADER_LEN, LeaderEpoch, Offset, PartitionId, ProducerStamp,
};
use bytes::Bytes;
pub use compaction::{CompactError, CompactionParams};
pub(crate) use direct::DirectIoBreaker;
pub use reader::ReadError;
pub use recovery::RecoveredLog;
use tokio::sync::{Mutex, Notify, RwLock};
use tokio::time::Instant;

use self::checkpoint::Checkpoint;
use self::compaction::CleanerCheckpoints;
use self::segment::Segment;
use self::tail::Tail;
use self::truncation::Truncation;
use crate::error::{IoContext, ignore_disk_full, ignore_not_found};
use crate::store::{FileKey, REMOVED_EXTENSION};
use crate::{Damage, LogMetadata, ProducerStates, StorageError, Store};

/// Removing a log counts as background work on this many bytes.
const REMOVAL_COST_BYTES: usize = 128 << 10;

/// One whole batch, with its header parsed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub header: BatchHeader,
    pub bytes: Bytes,
}

impl Batch {
    /// Returns a batch that covers `span` offsets and holds no records.
    pub fn empty(base_offset: Offset, span: u32, leader_epoch: LeaderEpoch, producer: Option<ProducerStamp>) -> Batch {
        let header = BatchHeader {
            base_offset,
            len: HEADER_LEN,
            leader_epoch,
            compression: Compression::None,
            append_time: false,
            kind: BatchKind::Plain,
            span,
            base_timestamp: -1,
            max_timestamp: -1,
            producer,
            record_count: 0,
        };
        Batch::with_header(header, &[0; HEADER_LEN])
    }

    /// Returns a copy of the batch in `bytes` that has another header.
    pub(crate) fn with_header(header: BatchHeader, bytes: &[u8]) -> Batch {
        let mut bytes = bytes.to_vec();
        header.write(&mut bytes);
        Batch { header, bytes: bytes.into() }
    }

    /// Returns a batch that covers the same offsets, and has no records and no producer.
    pub fn emptied(&self) -> Batch {
        Batch::empty(self.header.base_offset, self.header.span, self.header.leader_epoch, None)
    }

    /// If this batch is a filler, returns the part of it that is within `offsets`. Other batches are returned
    /// unchanged.
    ///
    /// A filler is the empty batch with which compaction replaces a series of batches. So a read may start or end
    /// inside a filler, at the boundary of one of the original batches.
    fn clipped(self, offsets: &Range<Offset>) -> Batch {
        let header = &self.header;
        if header.record_count > 0 || header.producer.is_some() {
            return self;
        }
        let base = header.base_offset.max(offsets.start);
        match header.end_offset().min(offsets.end).past(base) as u32 {
            span if span == 0 || span == header.span => self,
            span => Batch::empty(base, span, header.leader_epoch, None),
        }
    }
}

/// The topic settings that control a log's segments and syncs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogConfig {
    pub segment_bytes: u64,
    pub segment_age: Duration,
    /// Each segment's greatest age is less than `segment_age` by a random time of up to this long.
    pub segment_jitter: Duration,
    pub index_interval_bytes: u64,
    /// How long written records wait for the background sync.
    pub sync_interval: Duration,
    /// The log syncs at once when this many records are unsynced. A value of 1 makes the log *strict*: see
    /// [`Progress::strict`].
    pub sync_records: u64,
}

impl Default for LogConfig {
    fn default() -> LogConfig {
        LogConfig {
            segment_bytes: 1 << 30,
            segment_age: Duration::from_secs(7 * 24 * 3600),
            segment_jitter: Duration::ZERO,
            index_interval_bytes: 4096,
            sync_interval: Duration::from_secs(1),
            sync_records: u64::MAX,
        }
    }
}

/// The limits on a log's age and size. `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    pub age: Option<Duration>,
    pub bytes: Option<u64>,
}

/// How far the log has got with the changes that its owner queued.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// How many of the requested truncations and resets are finished and durable.
    pub truncations: u64,
    /// The end offset of the batches that are written to the files.
    pub written: Offset,
    /// The end offset of the batches that are synced to disk.
    pub synced: Offset,
    /// While this is true, the owner must acknowledge only synced records, because the checkpoint on disk may promise
    /// that it does.
    pub strict: bool,
}

/// An event that the log passes to its owner's callback.
#[derive(Debug)]
pub enum Report {
    Progress(Progress),
    /// A read or a truncation found damage.
    Damaged(Damage),
    /// The disk failed, and the log does nothing more.
    Failed(StorageError),
}

/// The mutable state of a log. It is never borrowed across an `await`.
struct LogState {
    config: LogConfig,
    /// The metadata of the written batches. Queued batches are only in `tail`.
    log_metadata: LogMetadata,
    segments: Vec<Segment>,
    /// The base offsets of segment files that are no longer part of the log, such as those after a damaged batch. The
    /// files stay until a truncation removes them.
    orphan_segments: Vec<Offset>,
    tail: Tail,
    synced: Offset,
    high_watermark: Offset,
    /// See [`Checkpoint::has_gaps`].
    has_gaps: bool,
    cleaner_checkpoints: CleanerCheckpoints,
    /// The offset range of the segments that compaction is replacing.
    swap_range: Option<(Offset, Offset)>,
    /// The offset at which a read found damage, until a truncation removes the damage.
    damaged_at: Option<Offset>,
    strict: bool,
    /// The checkpoint that was last written. `None` until this process has made a checkpoint durable.
    checkpoint: Option<Checkpoint>,
    /// The checkpoint that recovery read. It may have been only in the page cache.
    recovered_checkpoint: Option<Checkpoint>,
    has_directory: bool,
    /// A segment file has been created since the directory was last synced.
    directory_dirty: bool,
    unsynced_bytes: u64,
    /// The bytes that have been written since the log's pages were last dropped from the page cache.
    page_cache_bytes: u64,
    /// `None` while the summary is up to date.
    unsummarized: Option<Unsummarized>,
    pending_truncation: Option<Truncation>,
    truncations_requested: u64,
    truncations_done: u64,
    resume_points: reader::ResumePoints,
    sync_requested: bool,
    roll_requested: bool,
    writer_running: bool,
    /// The disk is full and the writer is waiting to retry. It is not using any segment, so even the last one may be
    /// deleted.
    writer_waiting_for_space: bool,
    syncer_running: bool,
    /// The log has been closed or removed, or has failed.
    stopped: bool,
    failed: bool,
}

/// The changes that are not in the summary yet, which a restart would have to scan.
#[derive(Clone, Copy)]
struct Unsummarized {
    bytes: u64,
    /// The time of the first change.
    since: Instant,
}

impl LogState {
    /// Whether the log is open, and has no known damage and no pending truncation.
    fn is_healthy(&self) -> bool {
        let damaged =
            self.synced > self.log_metadata.end || self.damaged_at.is_some_and(|at| at >= self.log_metadata.start);
        !self.stopped && !damaged && self.pending_truncation.is_none()
    }

    fn add_unsummarized(&mut self, bytes: u64) {
        self.unsummarized.get_or_insert_with(|| Unsummarized { bytes: 0, since: Instant::now() }).bytes += bytes;
    }
}

/// The part of a log that its [`Log`] handles, its writer task and its syncer task share.
pub(crate) struct LogInner {
    store: Rc<Store>,
    id: PartitionId,
    directory: PathBuf,
    checkpoint_key: FileKey,
    state: RefCell<LogState>,
    report: Box<dyn Fn(Report)>,
    /// Held during a sync, a truncation or a swap of segments, so that these never overlap. Appends and reads do not
    /// take it.
    maintenance_lock: Mutex<()>,
    /// Reads from segment files hold this shared. Compaction holds it exclusively while it renames a new file over a
    /// segment.
    rename_lock: RwLock<()>,
    wake_syncer: Notify,
    writer_stopped: Notify,
}

impl LogInner {
    pub(crate) fn evict(&self, end: Offset) {
        self.state.borrow_mut().tail.evict(end);
    }

    fn warn(&self, error: &StorageError, consequence: &str) {
        tracing::warn!(topic_id = self.id.topic.0, partition = self.id.index, "{error}; {consequence}");
    }

    fn report_progress(&self) {
        let progress = {
            let state = self.state.borrow();
            Progress {
                truncations: state.truncations_done,
                written: state.log_metadata.end,
                synced: state.synced,
                strict: state.strict,
            }
        };
        (self.report)(Report::Progress(progress));
    }

    fn fail(&self, error: StorageError) {
        {
            let mut state = self.state.borrow_mut();
            state.stopped = true;
            state.failed = true;
        }
        (self.report)(Report::Failed(error));
    }

    async fn writer_idle(&self) {
        while self.state.borrow().writer_running {
            self.writer_stopped.notified().await;
        }
    }

    /// Stops the writer and the syncer, drops the unwritten batches, and closes the files.
    async fn stop(&self) {
        self.state.borrow_mut().stopped = true;
        self.wake_syncer.notify_one();
        self.writer_idle().await;
        let _maintenance_guard = self.maintenance_lock.lock().await;
        let mut state = self.state.borrow_mut();
        self.store.adjust_unwritten_bytes(-(state.tail.truncate(Offset(0)) as isize));
        state.segments.iter().for_each(|segment| segment.close(&self.store));
        self.store.close_file(self.checkpoint_key);
    }
}

/// A handle to one partition's log, which owns the partition's directory and segment files. Clones refer to the same
/// log.
///
/// Call [`open`](Self::open), then [`configure`](Self::configure). If [`RecoveredLog::damage`] is set, truncate or reset
/// the log before appending. [`append`](Self::append), [`truncate`](Self::truncate) and [`reset`](Self::reset) only
/// queue their work, and the callback receives a [`Progress`] when it is done. Finish with [`close`](Self::close) or
/// [`remove`](Self::remove).
#[derive(Clone)]
pub struct Log(Rc<LogInner>);

impl Log {
    /// Opens a partition's log, and truncates a torn write at its end. Nothing is created on disk until the log is
    /// first written to.
    pub async fn open(
        store: &Rc<Store>,
        id: PartitionId,
        report: impl Fn(Report) + 'static,
    ) -> Result<(Log, RecoveredLog), StorageError> {
        let (shared, recovered) = recovery::open(store, id, Box::new(report)).await?;
        Ok((Log(shared), recovered))
    }

    pub fn configure(&self, config: LogConfig) {
        if std::mem::replace(&mut self.0.state.borrow_mut().config, config) != config {
            syncer::wake(&self.0);
        }
    }

    /// Sets whether written batches stay in memory for readers. Queued batches are always in memory.
    pub fn cache_tail(&self, on: bool) {
        self.0.state.borrow_mut().tail.set_caching(on);
    }

    /// Drops the cached batches that end at or before `end`. Freeing them early lets their memory be reused while it is
    /// still in the CPU's cache.
    pub fn evict_before(&self, end: Offset) {
        self.0.evict(end);
    }

    /// Queues a batch, which must follow the last queued batch. Must not be called while a truncation or reset is
    /// pending.
    pub fn append(&self, batch: Batch) {
        self.0.store.adjust_unwritten_bytes(batch.bytes.len() as isize);
        self.0.state.borrow_mut().tail.push(batch);
        writer::wake(&self.0);
    }

    /// Durably removes every batch that ends after `end`. If `end` is below the start offset, this does a
    /// [`reset`](Self::reset).
    pub fn truncate(&self, end: Offset) {
        let below_start = end < self.0.state.borrow().log_metadata.start;
        if below_start {
            self.reset(end, ProducerStates::default())
        } else {
            self.request_truncation(Truncation::To(end), end)
        }
    }

    /// Durably empties the log and moves its start offset to `start`. `producers` is the producer state from the
    /// batches before `start`.
    pub fn reset(&self, start: Offset, producers: ProducerStates) {
        self.request_truncation(Truncation::Reset(start, producers), Offset(0));
    }

    fn request_truncation(&self, truncation: Truncation, keep_below: Offset) {
        {
            let mut state = self.0.state.borrow_mut();
            self.0.store.adjust_unwritten_bytes(-(state.tail.truncate(keep_below) as isize));
            state.pending_truncation = Some(truncation);
            state.truncations_requested += 1;
        }
        writer::wake(&self.0);
    }

    /// Makes the records below `start` unreadable at once. Segments that hold only such records are deleted soon after.
    pub fn advance_start(&self, start: Offset) {
        {
            let mut state = self.0.state.borrow_mut();
            state.log_metadata.advance_start(start);
            // If the checkpoint becomes unreadable, the start offset is taken from the summary.
            state.add_unsummarized(0);
        }
        self.sync();
    }

    /// Stores a high watermark for the next start. The stored value is only a hint, and the log must never be truncated
    /// to it.
    pub fn store_high_watermark(&self, high_watermark: Offset) {
        self.0.state.borrow_mut().high_watermark = high_watermark;
        syncer::wake(&self.0);
    }

    /// Forgets the idempotent producers whose last batch ends at or before `offset`.
    pub fn expire_producers(&self, offset: Offset) {
        {
            let mut state = self.0.state.borrow_mut();
            if state.log_metadata.producers.expire(offset) {
                state.add_unsummarized(0);
            }
        }
        syncer::wake(&self.0);
    }

    /// Syncs what is written without waiting for the interval.
    pub fn sync(&self) {
        self.0.state.borrow_mut().sync_requested = true;
        syncer::wake(&self.0);
    }

    /// The start offset that the log would have if `retention` were applied now. No segment that ends after `limit`
    /// counts as expired.
    pub fn retention_start_offset(&self, retention: Retention, now_millis: i64, limit: Offset) -> Offset {
        let state = self.0.state.borrow();
        let mut size = state.segments.iter().map(|segment| segment.len).sum::<u64>();
        let expired = state.segments.iter().take_while(|segment| {
            size -= segment.len;
            let too_old = retention.age.is_some_and(|age| segment.age(now_millis) > age);
            let too_large = retention.bytes.is_some_and(|bytes| size >= bytes);
            segment.end <= limit && (too_old || too_large)
        });
        expired.last().map_or(Offset(0), |segment| segment.end).max(state.log_metadata.start)
    }

    pub fn size_bytes(&self) -> u64 {
        self.0.state.borrow().segments.iter().map(|segment| segment.len).sum()
    }

    /// Writes and syncs the queued batches, as far as disk space allows, and returns the log's end offset.
    pub async fn close(&self) -> Result<Offset, StorageError> {
        while self.0.state.borrow().writer_running && !self.0.store.is_full() {
            let _ = tokio::time::timeout(writer::DISK_FULL_RETRY_INTERVAL, self.0.writer_stopped.notified()).await;
        }
        self.0.stop().await;
        let _maintenance_guard = self.0.maintenance_lock.lock().await;
        if self.0.state.borrow().failed {
            // Do not sync again. The kernel may have dropped the pages that it failed to write, and a second sync would
            // then succeed without them.
            return Err(std::io::Error::other("an earlier write or sync failed")).context("close", &self.0.directory);
        }
        let has_changed = {
            let state = self.0.state.borrow();
            state.is_checkpoint_outdated() || state.unsummarized.is_some() || state.checkpoint.is_some()
        };
        if has_changed {
            // The batches are synced first, and they are all that the next start needs.
            ignore_disk_full(syncer::sync(&self.0, syncer::SyncLevel::Summary).await)?;
        }
        Ok(self.0.state.borrow().synced)
    }

    /// Deletes the log's files.
    pub async fn remove(&self) -> Result<(), StorageError> {
        self.0.stop().await;
        self.0.store.background.run(REMOVAL_COST_BYTES, self.remove_files()).await
    }

    async fn remove_files(&self) -> Result<(), StorageError> {
        let store = &self.0.store;
        let removed = self.0.directory.with_extension(REMOVED_EXTENSION);
        ignore_not_found(store.disk.remove_dir(removed.clone()).await.context("remove", &removed))?;
        let renamed =
            store.disk.rename(self.0.directory.clone(), removed.clone()).await.context("rename", &self.0.directory);
        if ignore_not_found(renamed)?.is_some() {
            store.disk.sync_dir(store.root.clone()).await.context("sync", &store.root)?;
            store.disk.remove_dir(removed.clone()).await.context("remove", &removed)?;
        }
        Ok(())
    }
}
