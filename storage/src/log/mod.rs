//! One partition's log. Its owner queues changes without waiting and hears of their progress through a callback.
//!
//! Two tasks do the work, and each lives only while it has some: `writer` appends and cuts, and `syncer` makes what
//! is written durable. An accepted batch is never dropped except by a cut; on a full disk it waits.

mod checkpoint;
mod compaction;
mod cut;
mod direct;
mod index;
mod reader;
mod recovery;
mod scanner;
mod segment;
mod syncer;
mod tail;
mod times;
mod writer;

use std::cell::RefCell;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use abreast_record::{BatchHeader, Compression, HEADER_LEN, LeaderEpoch, Offset, PartitionId, ProducerStamp};
use bytes::Bytes;
pub use compaction::{CompactError, Compaction};
pub(crate) use direct::Fitness;
pub use reader::ReadError;
pub use recovery::Recovered;
use tokio::sync::{Mutex, Notify, RwLock};

use self::checkpoint::Checkpoint;
use self::compaction::Marks;
use self::cut::Cut;
use self::segment::Segment;
use self::tail::Tail;
use crate::error::{Context, optional};
use crate::store::{FileKey, REMOVED};
use crate::{Damage, LogMetadata, Producers, StorageError, Store};

/// One whole batch, with its header parsed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub header: BatchHeader,
    pub bytes: Bytes,
}

impl Batch {
    /// One that takes up `span` offsets and holds no record.
    pub fn empty(base_offset: Offset, span: u32, leader_epoch: LeaderEpoch, producer: Option<ProducerStamp>) -> Batch {
        let header = BatchHeader {
            base_offset,
            len: HEADER_LEN,
            leader_epoch,
            compression: Compression::None,
            append_time: false,
            transactional: false,
            span,
            base_timestamp: -1,
            max_timestamp: -1,
            producer,
            record_count: 0,
        };
        let mut bytes = vec![0; HEADER_LEN];
        header.write(&mut bytes);
        Batch { header, bytes: bytes.into() }
    }

    /// One filler stands for many batches, so a reader may start or stop inside it, and is given just its own part.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogConfig {
    pub segment_bytes: u64,
    pub segment_age: Duration,
    pub index_interval_bytes: u64,
    /// How long written records wait for the background sync.
    pub sync_interval: Duration,
    /// Sync at once when this many records are unsynced. With 1 the log is *strict*: see [`Progress::strict`].
    pub sync_records: u64,
}

impl Default for LogConfig {
    fn default() -> LogConfig {
        LogConfig {
            segment_bytes: 1 << 30,
            segment_age: Duration::from_secs(7 * 24 * 3600),
            index_interval_bytes: 4096,
            sync_interval: Duration::from_secs(1),
            sync_records: u64::MAX,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    pub age: Option<Duration>,
    pub bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// How many of the truncations and resets asked for are done and durable.
    pub cuts: u64,
    pub written: Offset,
    pub synced: Offset,
    /// The log may say on disk that its owner acknowledges only synced records. While this is set, it must.
    pub strict: bool,
}

#[derive(Debug)]
pub enum Report {
    Progress(Progress),
    /// A read or a cut met damage.
    Damaged(Damage),
    /// The disk failed, and the log does nothing more.
    Failed(StorageError),
}

struct State {
    config: LogConfig,
    /// Of what is written. Queued batches are only in `tail`.
    log_metadata: LogMetadata,
    segments: Vec<Segment>,
    /// Segment files past a damaged batch. They stay until a cut removes them.
    strays: Vec<Offset>,
    tail: Tail,
    synced: Offset,
    high_watermark: Offset,
    gaps: bool,
    marks: Marks,
    /// The offsets of the segments that compaction is replacing.
    swapping: Option<(Offset, Offset)>,
    /// Where a read has met damage that no cut has yet removed.
    damaged_at: Option<Offset>,
    strict: bool,
    /// As last written. `None` until the first one is durable.
    checkpoint: Option<Checkpoint>,
    has_directory: bool,
    unsynced_names: bool,
    unsynced_bytes: u64,
    /// Bytes that a restart would have to scan, and when the first of them was written.
    unsummarized: Option<(u64, tokio::time::Instant)>,
    pending_cut: Option<Cut>,
    cuts_asked: u64,
    cuts_done: u64,
    resume_points: reader::ResumePoints,
    sync_wanted: bool,
    roll_wanted: bool,
    writer_running: bool,
    /// The writer is between tries on a full disk, and holds on to no segment.
    writer_resting: bool,
    syncer_running: bool,
    /// Closed, removed or failed.
    ended: bool,
    failed: bool,
}

impl State {
    /// Whether it is open, with no known damage and no cut outstanding.
    fn is_sound(&self) -> bool {
        let damaged =
            self.synced > self.log_metadata.end || self.damaged_at.is_some_and(|at| at >= self.log_metadata.start);
        !self.ended && !damaged && self.pending_cut.is_none()
    }

    fn note_unsummarized(&mut self, bytes: u64) {
        self.unsummarized.get_or_insert_with(|| (0, tokio::time::Instant::now())).0 += bytes;
    }
}

pub(crate) struct Shared {
    store: Rc<Store>,
    directory: PathBuf,
    checkpoint_key: FileKey,
    state: RefCell<State>,
    report: Box<dyn Fn(Report)>,
    /// Held through a sync, a cut or a swap of segments. Appends and reads do not take it.
    upkeep: Mutex<()>,
    /// Shared by reads from the files, and held alone for the rename that gives a segment's name to another file.
    layout: RwLock<()>,
    wake_syncer: Notify,
    writer_stopped: Notify,
}

impl Shared {
    pub(crate) fn evict(&self, end: Offset) {
        self.state.borrow_mut().tail.evict(end);
    }

    fn report_progress(&self) {
        let progress = {
            let state = self.state.borrow();
            Progress {
                cuts: state.cuts_done,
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
            (state.ended, state.failed) = (true, true);
        }
        (self.report)(Report::Failed(error));
    }

    async fn writer_idle(&self) {
        while self.state.borrow().writer_running {
            self.writer_stopped.notified().await;
        }
    }

    /// Stops both tasks, dropping what is unwritten, and lets go of the files.
    async fn end(&self) {
        self.state.borrow_mut().ended = true;
        self.wake_syncer.notify_one();
        self.writer_idle().await;
        let _upkeep = self.upkeep.lock().await;
        let mut state = self.state.borrow_mut();
        self.store.count_unwritten(-(state.tail.truncate(Offset(0)) as isize));
        state.segments.iter().for_each(|segment| segment.close(&self.store));
        self.store.close_file(self.checkpoint_key);
    }
}

#[derive(Clone)]
pub struct Log(Rc<Shared>);

impl Log {
    /// Opens a partition's log and cuts a torn tail. One that was never written to has nothing on disk.
    pub async fn open(
        store: &Rc<Store>,
        id: PartitionId,
        report: impl Fn(Report) + 'static,
    ) -> Result<(Log, Recovered), StorageError> {
        let (shared, recovered) = recovery::open(store, store.root.join(id.to_string()), Box::new(report)).await?;
        Ok((Log(shared), recovered))
    }

    pub fn configure(&self, config: LogConfig) {
        if std::mem::replace(&mut self.0.state.borrow_mut().config, config) != config {
            syncer::wake(&self.0);
        }
    }

    /// Whether written batches stay in memory for readers. Queued ones always do.
    pub fn cache_tail(&self, on: bool) {
        self.0.state.borrow_mut().tail.set_caching(on);
    }

    /// Drops the cached batches that end at or before `end`. Memory that is reused soon is still in the CPU's cache.
    pub fn uncache_before(&self, end: Offset) {
        self.0.evict(end);
    }

    /// Queues a batch that follows the last one queued. No cut may be outstanding.
    pub fn append(&self, batch: Batch) {
        self.0.store.count_unwritten(batch.bytes.len() as isize);
        self.0.state.borrow_mut().tail.push(batch);
        writer::wake(&self.0);
    }

    /// Durably removes every batch that reaches past `end`. Below the start, that is a [`reset`](Self::reset).
    pub fn truncate(&self, end: Offset) {
        let below_start = end < self.0.state.borrow().log_metadata.start;
        if below_start { self.reset(end, Producers::default()) } else { self.ask_cut(Cut::To(end), end) }
    }

    /// Durably empties the log, which then starts at `start`, after what `producers` wrote.
    pub fn reset(&self, start: Offset, producers: Producers) {
        self.ask_cut(Cut::Reset(start, producers), Offset(0));
    }

    fn ask_cut(&self, cut: Cut, keep_below: Offset) {
        {
            let mut state = self.0.state.borrow_mut();
            self.0.store.count_unwritten(-(state.tail.truncate(keep_below) as isize));
            state.pending_cut = Some(cut);
            state.cuts_asked += 1;
        }
        writer::wake(&self.0);
    }

    /// Makes records below `start` unreadable now, and soon deletes the segments that hold nothing else.
    pub fn advance_start(&self, start: Offset) {
        self.0.state.borrow_mut().log_metadata.advance_start(start);
        self.sync();
    }

    /// Remembers a high watermark for the next start. It is a hint, and never a place to cut.
    pub fn note_high_watermark(&self, high_watermark: Offset) {
        self.0.state.borrow_mut().high_watermark = high_watermark;
        syncer::wake(&self.0);
    }

    /// Syncs what is written without waiting for the interval.
    pub fn sync(&self) {
        self.0.state.borrow_mut().sync_wanted = true;
        syncer::wake(&self.0);
    }

    /// Where the log could start if `retention` were applied now, deleting no segment that reaches past `limit`.
    pub fn retention_point(&self, retention: Retention, now_millis: i64, limit: Offset) -> Offset {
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

    /// Writes and syncs what is queued, as far as the disk has room, and returns where the log then ends.
    pub async fn close(&self) -> Result<Offset, StorageError> {
        while self.0.state.borrow().writer_running && !self.0.store.is_full() {
            let _ = tokio::time::timeout(writer::FULL_RETRY, self.0.writer_stopped.notified()).await;
        }
        self.0.end().await;
        let _upkeep = self.0.upkeep.lock().await;
        if self.0.state.borrow().failed {
            // A second sync could succeed over the very pages that the first one lost.
            return Err(std::io::Error::other("an earlier write or sync failed")).doing("close", &self.0.directory);
        }
        syncer::round(&self.0, syncer::Depth::Summary).await?;
        Ok(self.0.state.borrow().synced)
    }

    /// Deletes the log's files.
    pub async fn remove(&self) -> Result<(), StorageError> {
        self.0.end().await;
        let (store, removed) = (&self.0.store, self.0.directory.with_extension(REMOVED));
        optional(store.disk.remove_dir(removed.clone()).await.doing("remove", &removed))?;
        let renamed =
            store.disk.rename(self.0.directory.clone(), removed.clone()).await.doing("rename", &self.0.directory);
        if optional(renamed)?.is_some() {
            store.disk.sync_dir(store.root.clone()).await.doing("sync", &store.root)?;
            store.disk.remove_dir(removed.clone()).await.doing("remove", &removed)?;
        }
        Ok(())
    }
}
