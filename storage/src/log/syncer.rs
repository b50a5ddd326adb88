//! The task that syncs a log, writes its checkpoint and summary, and deletes the segments below its start offset.
//!
//! Appends continue during a sync, and the next sync covers all of them. For a strict log, this is group commit.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::checkpoint::{Checkpoint, Summary};
use super::index::ENTRY_LEN;
use super::segment::{self, Segment, SegmentFiles};
use super::writer::DISK_FULL_RETRY_INTERVAL;
use super::{LogInner, LogState, Unsummarized};
use crate::StorageError;
use crate::disk::OpenMode;
use crate::error::IoContext;

/// A summary is written after this many bytes, or after [`SUMMARY_INTERVAL`]. This limits how much a restart must scan.
const MAX_UNSUMMARIZED_BYTES: u64 = 64 << 20;
const SUMMARY_INTERVAL: Duration = Duration::from_secs(30);
/// When this many bytes are unsynced, the log is synced without waiting for the interval. Otherwise the disk would
/// receive large bursts, and other writes would queue behind them.
const MAX_UNSYNCED_BYTES: u64 = 8 << 20;
/// Fewer bytes than this are left in the page cache. Dropping them costs a thread's wake-up.
const MIN_DROPPED_BYTES: u64 = 512 << 10;
/// A log's first sync is early by a random time of up to this.
const MAX_HEAD_START: Duration = Duration::from_millis(900);
/// The largest size of a page.
const KEPT_TAIL_BYTES: u64 = 64 << 10;

/// How much one call of [`sync`] does. Each level includes the levels before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SyncLevel {
    /// Sync the batches. Write the checkpoint only if a field that recovery depends on has changed.
    Data,
    /// Write the checkpoint if it has changed, but let the kernel write it back later.
    WriteCheckpoint,
    /// Sync the checkpoint.
    SyncCheckpoint,
    /// Write the summary if it is out of date.
    Summary,
}

impl LogState {
    fn current_checkpoint(&self) -> Checkpoint {
        let start = self.log_metadata.start;
        let high_watermark = self.high_watermark;
        let has_gaps = self.has_gaps;
        Checkpoint {
            start,
            synced: self.log_metadata.end,
            high_watermark,
            has_gaps,
            damaged_at: self.damaged_at.filter(|&at| at >= start),
            strict: self.config.sync_records == 1,
            swap_range: self.swap_range,
            cleaner_checkpoints: self.cleaner_checkpoints,
        }
    }

    pub(super) fn is_checkpoint_outdated(&self) -> bool {
        self.checkpoint.or(self.recovered_checkpoint) != Some(self.current_checkpoint())
    }

    /// Whether the syncer may change the log's files. A log that recovery found damaged stays unchanged until it is
    /// truncated.
    fn allows_maintenance(&self) -> bool {
        self.has_directory && !self.stopped && self.pending_truncation.is_none() && self.synced <= self.log_metadata.end
    }

    fn has_expired_segment(&self) -> bool {
        self.segments.first().is_some_and(|first| first.len > 0 && first.end <= self.log_metadata.start)
    }

    fn is_urgent(&self) -> bool {
        self.sync_requested
            || self.log_metadata.end.past(self.synced) >= self.config.sync_records
            || self.strict != (self.config.sync_records == 1)
    }

    fn has_burst(&self) -> bool {
        self.unsynced_bytes >= MAX_UNSYNCED_BYTES
    }

    fn summary_due(&self) -> Option<Instant> {
        self.unsummarized.map(
            |Unsummarized { bytes, since }| {
                if bytes >= MAX_UNSUMMARIZED_BYTES { since } else { since + SUMMARY_INTERVAL }
            },
        )
    }
}

pub(super) fn wake(log: &Rc<LogInner>) {
    let mut state = log.state.borrow_mut();
    if !state.allows_maintenance() {
        return;
    }
    if !std::mem::replace(&mut state.syncer_running, true) {
        tokio::task::spawn_local(run(log.clone()));
    } else if state.is_urgent() || state.has_burst() {
        log.wake_syncer.notify_one();
    }
}

async fn run(log: Rc<LogInner>) {
    // Logs that are first written together must not be synced together ever after, or live writes would wait each time.
    let head_start = log.state.borrow().config.sync_interval.min(MAX_HEAD_START).mul_f64(fastrand::f64());
    let mut last_background = Instant::now().checked_sub(head_start).unwrap_or_else(Instant::now);
    loop {
        let (urgent, burst, changed, due, summary_due) = {
            let state = log.state.borrow();
            let changed = state.has_expired_segment() || state.is_checkpoint_outdated();
            if !state.allows_maintenance() || !(changed || state.is_urgent() || state.unsummarized.is_some()) {
                break;
            }
            let due = last_background + state.config.sync_interval;
            (state.is_urgent(), state.has_burst(), changed, due, state.summary_due())
        };
        let now = Instant::now();
        let mut level = SyncLevel::Data;
        if now >= due {
            last_background = now;
            level =
                if summary_due.is_some_and(|at| now >= at) { SyncLevel::Summary } else { SyncLevel::WriteCheckpoint };
            if !(urgent || changed || level == SyncLevel::Summary) {
                continue;
            }
        } else if burst && !urgent {
            level = SyncLevel::WriteCheckpoint;
        } else if !urgent {
            let _ = tokio::time::timeout_at(due, log.wake_syncer.notified()).await;
            continue;
        }
        let permit = tokio::select! {
            biased;
            () = until_urgent(&log) => None,
            permit = log.store.background_sync_permits.acquire() => Some(permit),
        };
        let maintenance_guard = log.maintenance_lock.lock().await;
        if !log.state.borrow().allows_maintenance() {
            break;
        }
        match sync(&log, level).await {
            Ok(()) => {}
            // The batches are synced, and only the checkpoint has to wait for space.
            Err(error) if error.is_disk_full() => {
                drop((maintenance_guard, permit));
                tokio::time::sleep(DISK_FULL_RETRY_INTERVAL).await;
            }
            Err(error) => log.fail(error),
        }
    }
    log.state.borrow_mut().syncer_running = false;
}

async fn until_urgent(log: &LogInner) {
    while !log.state.borrow().is_urgent() {
        log.wake_syncer.notified().await;
    }
}

/// Syncs everything that has been written so far. The caller must hold `maintenance_lock`.
pub(super) async fn sync(log: &LogInner, level: SyncLevel) -> Result<(), StorageError> {
    let _permit = log.store.sync_permits.acquire().await;
    let (checkpoint, previous, dirty, directory_dirty, summary) = {
        let state = &mut *log.state.borrow_mut();
        if !state.has_directory || state.synced > state.log_metadata.end {
            return Ok(());
        }
        state.sync_requested = false;
        state.unsynced_bytes = 0;
        let checkpoint = state.current_checkpoint();
        state.strict |= checkpoint.strict;
        let dirty =
            state.segments.iter_mut().filter_map(|segment| std::mem::take(&mut segment.dirty).then(|| segment.files()));
        let dirty: Vec<SegmentFiles> = dirty.collect();
        // The summary must have the producer state from a segment before that segment is deleted.
        let summary = ((level == SyncLevel::Summary || state.has_expired_segment())
            && state.unsummarized.take().is_some())
        .then(|| Summary { log_metadata: state.log_metadata.clone(), segments: state.segments.clone() });
        (checkpoint, state.checkpoint, dirty, std::mem::take(&mut state.directory_dirty), summary)
    };
    if checkpoint.strict && previous.is_none_or(|previous| !previous.strict) {
        log.report_progress();
    }

    for &files in &dirty {
        files.open(log, OpenMode::Existing).await?.sync().await.context("sync", files.path(log))?;
    }
    if directory_dirty || previous.is_none() {
        sync_directory(log).await?;
    }
    if previous.is_none() {
        log.store.disk.sync_dir(log.store.root.clone()).await.context("sync", &log.store.root)?;
    }
    log.state.borrow_mut().synced = checkpoint.synced;
    log.report_progress();

    let critical_fields =
        |checkpoint: Checkpoint| (checkpoint.start, checkpoint.has_gaps, checkpoint.strict, checkpoint.damaged_at);
    let durably =
        level >= SyncLevel::SyncCheckpoint || previous.map(critical_fields) != Some(critical_fields(checkpoint));
    if durably || (level >= SyncLevel::WriteCheckpoint && previous != Some(checkpoint)) {
        let keep_summary_due =
            |_: &StorageError| summary.iter().for_each(|_| log.state.borrow_mut().add_unsummarized(0));
        checkpoint.write(log, durably).await.inspect_err(keep_summary_due)?;
        let was_strict = {
            let mut state = log.state.borrow_mut();
            state.checkpoint = Some(checkpoint);
            std::mem::replace(&mut state.strict, checkpoint.strict)
        };
        if was_strict != checkpoint.strict {
            log.report_progress();
        }
    }
    if let Some(summary) = summary {
        if !write_summary(log, summary).await? && checkpoint.swap_range.is_some() {
            // The old summary may describe files that compaction has replaced.
            Summary::remove(log).await?;
        }
        if log.state.borrow().has_expired_segment() {
            sync_directory(log).await?;
        }
    }
    let has_much_cached = log.state.borrow().page_cache_bytes >= MIN_DROPPED_BYTES || dirty.len() > 1;
    if level >= SyncLevel::WriteCheckpoint && has_much_cached && !log.state.borrow().tail.is_caching() {
        log.state.borrow_mut().page_cache_bytes = 0;
        // No consumer reads this log. Free its pages in the page cache for the logs that are read, and for later
        // writes. The page with the end of the log stays, or the next append would wait for the disk to read it back.
        for files in dirty {
            let file = files.open(log, OpenMode::Existing).await?;
            let end = log.state.borrow().segments.last().filter(|last| last.files() == files).map(|last| last.len);
            let _ = file.drop_page_cache(end.map(|end| end.saturating_sub(KEPT_TAIL_BYTES))).await;
        }
    }
    delete_expired(log).await
}

pub(super) async fn sync_directory(log: &LogInner) -> Result<(), StorageError> {
    log.store.disk.sync_dir(log.directory.clone()).await.context("sync", &log.directory)
}

/// Writes the indexes, and then the summary, which refers to them. Returns false if they cannot be written, in which
/// case the previous summary stays.
pub(super) async fn write_summary(log: &LogInner, mut summary: Summary) -> Result<bool, StorageError> {
    let attempt = async {
        for segment in &mut summary.segments {
            store_index(log, segment).await?;
        }
        summary.write(log).await
    };
    match attempt.await {
        Ok(()) => Ok(true),
        // A failed sync of the directory may have lost the name of a new segment too.
        Err(error) if matches!(&error, StorageError::Io { path, .. } if *path == log.directory) => Err(error),
        Err(error) if error.is_disk_full() => Ok(false),
        Err(error) => {
            log.warn(&error, "the next start scans more of this log");
            Ok(false)
        }
    }
}

async fn store_index(log: &LogInner, copy: &mut Segment) -> Result<(), StorageError> {
    let entries = copy.index.encode_recent();
    let files = copy.files();
    if entries.is_empty() {
        return Ok(());
    }
    let position = copy.index.stored * ENTRY_LEN;
    let stored = copy.index.stored + entries.len() as u64 / ENTRY_LEN;
    let file = files.open_index(log, OpenMode::OrCreate).await?;
    log.store.demote_file(copy.index.key);
    file.clone().write(position, vec![entries]).await.context("write", files.index_path(log))?;
    file.sync().await.context("sync", files.index_path(log))?;
    if position == 0 {
        sync_directory(log).await?;
    }
    copy.index.mark_stored(stored);
    if let Some(live) = log.state.borrow_mut().segments.iter_mut().rfind(|live| live.files() == files) {
        live.index.mark_stored(stored);
    }
    Ok(())
}

async fn delete_expired(log: &LogInner) -> Result<(), StorageError> {
    let expired: Vec<Segment> = {
        let state = &mut *log.state.borrow_mut();
        let start = state.checkpoint.unwrap_or_default().start;
        let deletable =
            state.segments.len().saturating_sub((state.writer_running && !state.writer_waiting_for_space).into());
        let count = state.segments[..deletable].iter().take_while(|old| old.len > 0 && old.end <= start).count();
        state.segments.drain(..count).collect()
    };
    for old in expired {
        old.close(&log.store);
        segment::remove(log, old.base).await?;
    }
    Ok(())
}
