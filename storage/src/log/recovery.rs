//! Opening a log: load the summary, scan the batches after it, and truncate a torn write at the end.
//!
//! A log whose good batches end before its synced offset is damaged. Such a log is opened up to the damage, and its
//! files are not changed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use abreast_record::{Offset, PartitionId};
use tokio::sync::{Mutex, Notify, RwLock};

use super::checkpoint::{CHECKPOINT_FILE, Checkpoint, SUMMARY_FILE, Summary};
use super::compaction::swap;
use super::index::ENTRY_LEN;
use super::scanner::{ScanError, Scanner};
use super::segment::{self, Segment, now_millis};
use super::syncer::{self, SyncLevel};
use super::{LogConfig, LogInner, LogState, Report, truncation};
use crate::disk::OpenMode;
use crate::error::{IoContext, ignore_disk_full, ignore_not_found};
use crate::{Damage, LogMetadata, StorageError, Store};

const SCAN_BYTES: usize = 1 << 20;

/// What [`Log::open`](super::Log::open) found on disk.
#[derive(Clone, Debug, Default)]
pub struct RecoveredLog {
    /// The metadata of the recovered batches, all of which are synced.
    pub log_metadata: LogMetadata,
    pub high_watermark: Offset,
    /// The checkpoint says that the log's owner acknowledged only synced records.
    pub strict: bool,
    /// The log ended in a torn write, which recovery removed.
    pub torn: bool,
    /// If set, the log must be truncated or reset before anything is appended.
    pub damage: Option<Damage>,
    /// Damage that a read found before the restart. The rest of the log is usable.
    pub known_damage: Option<Damage>,
}

pub(super) async fn open(
    store: &Rc<Store>,
    id: PartitionId,
    report: Box<dyn Fn(Report)>,
) -> Result<(Rc<LogInner>, RecoveredLog), StorageError> {
    let directory = store.root.join(id.to_string());
    let listing = ignore_not_found(store.disk.list(directory.clone()).await.context("list", &directory))?;
    // A full disk can leave a directory with no data in it. Treat such a directory as missing.
    let listing =
        listing.filter(|files| files.iter().any(|(name, len)| *len > 0 || segment::parse_base_offset(name).is_some()));
    let state = LogState {
        config: LogConfig::default(),
        log_metadata: LogMetadata::default(),
        segments: Vec::new(),
        orphan_segments: Vec::new(),
        tail: Default::default(),
        synced: Offset(0),
        high_watermark: Offset(0),
        has_gaps: false,
        cleaner_checkpoints: Default::default(),
        swap_range: None,
        damaged_at: None,
        strict: false,
        checkpoint: None,
        recovered_checkpoint: None,
        has_directory: listing.is_some(),
        directory_dirty: false,
        unsynced_bytes: 0,
        page_cache_bytes: 0,
        unsummarized: None,
        pending_truncation: None,
        truncations_requested: 0,
        truncations_done: 0,
        resume_points: Default::default(),
        sync_requested: false,
        roll_requested: false,
        writer_running: false,
        writer_waiting_for_space: false,
        syncer_running: false,
        stopped: false,
        failed: false,
    };
    let log = Rc::new(LogInner {
        store: store.clone(),
        id,
        directory,
        checkpoint_key: store.new_key(),
        state: RefCell::new(state),
        report,
        maintenance_lock: Mutex::new(()),
        rename_lock: RwLock::new(()),
        wake_syncer: Notify::new(),
        writer_stopped: Notify::new(),
    });
    let recovered = match listing {
        Some(listing) => {
            let _permit = store.read_permits.acquire().await;
            recover(&log, listing.into_iter().collect()).await?
        }
        None => RecoveredLog::default(),
    };
    Ok((log, recovered))
}

async fn recover(log: &LogInner, mut files: BTreeMap<String, u64>) -> Result<RecoveredLog, StorageError> {
    let found = Checkpoint::read(log).await?;
    // A checkpoint that is there but unreadable is rebuilt. One that is missing may have been lost along with the first
    // segments, so the log must then still begin at offset 0.
    let first_base = files.keys().find_map(|name| segment::parse_base_offset(name));
    let start = first_base.filter(|_| files.contains_key(CHECKPOINT_FILE)).unwrap_or_default();
    let mut checkpoint = found.unwrap_or(Checkpoint { start, ..Checkpoint::default() });
    log.state.borrow_mut().has_gaps = checkpoint.has_gaps;
    if swap::resume(log, checkpoint, &files).await? {
        files = log.store.disk.list(log.directory.clone()).await.context("list", &log.directory)?.into_iter().collect();
    }
    let summary = Summary::read(log, files.get(SUMMARY_FILE).copied().unwrap_or(0)).await?;
    if let (None, Some(summary)) = (found, &summary) {
        checkpoint.start = checkpoint.start.max(summary.log_metadata.start);
    }
    let summary =
        summary.filter(|summary| !summary.segments.is_empty() || summary.log_metadata.end == checkpoint.start);
    let synced = checkpoint.synced.max(summary.as_ref().map_or(Offset(0), |summary| summary.log_metadata.end));
    let mut segments: Vec<(Offset, u64)> =
        files.iter().filter_map(|(name, &len)| Some((segment::parse_base_offset(name)?, len))).collect();
    let expired = segments.partition_point(|&(base, _)| base <= checkpoint.start).saturating_sub(1);
    let expired: Vec<Offset> = segments.drain(..expired).map(|(base, _)| base).collect();
    {
        let state = &mut *log.state.borrow_mut();
        state.cleaner_checkpoints = checkpoint.cleaner_checkpoints;
        state.strict = checkpoint.strict;
        state.config.sync_records = if checkpoint.strict { 1 } else { u64::MAX };
        state.log_metadata =
            LogMetadata::empty_at(segments.first().map_or(checkpoint.start, |&(base, _)| base.min(checkpoint.start)));
        if let Some(summary) =
            summary.and_then(|summary| validate_summary(summary, checkpoint.start, &segments, &files))
        {
            state.log_metadata = summary.log_metadata;
            state.segments = summary.segments.into_iter().map(|segment| segment.with_file_keys(&log.store)).collect();
        }
    }

    let scan_error = scan(log, &segments, synced).await?;
    restore_write_times(log).await?;
    let recovered = {
        let state = &mut *log.state.borrow_mut();
        if state.log_metadata.end < checkpoint.start {
            state.segments.drain(..).for_each(|segment| segment.close(&log.store));
            state.log_metadata = LogMetadata::empty_at(checkpoint.start);
        }
        state.log_metadata.advance_start(checkpoint.start);
        state.orphan_segments = segments[state.segments.len()..].iter().map(|&(base, _)| base).collect();
        let end = state.log_metadata.end;
        state.cleaner_checkpoints.truncate(end);
        // The checkpoint is made durable before a second segment is created or the start offset moves. So orphan
        // segments without a checkpoint mean that the checkpoint was lost.
        let lost_checkpoint = found.is_none() && !state.orphan_segments.is_empty();
        let damage = (end < synced || lost_checkpoint).then(|| {
            let missing = || format!("{:?} ends at this offset, but was synced up to a later one", log.directory);
            Damage {
                offset: end,
                detail: scan_error.as_ref().map_or_else(missing, |scan_error| scan_error.detail.clone()),
            }
        });
        state.synced = if damage.is_some() { synced.max(end.plus(1)) } else { synced };
        state.high_watermark = checkpoint.high_watermark.clamp(state.log_metadata.start, end);
        let log_metadata = state.log_metadata.clone();
        let high_watermark = state.high_watermark;
        state.damaged_at = checkpoint.damaged_at.filter(|&at| at < end);
        let known_damage = state.damaged_at.map(|offset| Damage {
            offset,
            detail: format!("in {:?}, as a read found before the restart", log.directory),
        });
        let torn = damage.is_none() && scan_error.is_some();
        RecoveredLog { log_metadata, high_watermark, strict: checkpoint.strict, torn, damage, known_damage }
    };
    if recovered.damage.is_some() {
        return Ok(recovered);
    }
    let is_as_checkpointed = {
        let state = &mut *log.state.borrow_mut();
        state.recovered_checkpoint = found;
        let file_lens = segments.iter().map(|&(_, len)| len);
        !state.is_checkpoint_outdated() && state.segments.iter().map(|segment| segment.len).eq(file_lens)
    };
    // Most logs of a large node are idle. They are opened without a single write or sync.
    if is_as_checkpointed && expired.is_empty() {
        return Ok(recovered);
    }
    // If the last process was killed, the batches that were just scanned may be only in the page cache, so sync them.
    truncation::truncate_files(log).await?;
    if ignore_disk_full(syncer::sync(log, SyncLevel::SyncCheckpoint).await)?.is_some() {
        for base in expired {
            segment::remove(log, base).await?;
        }
    }
    Ok(recovered)
}

/// Finds the time of the last write for each segment whose records have no timestamps.
async fn restore_write_times(log: &LogInner) -> Result<(), StorageError> {
    let count = log.state.borrow().segments.len();
    for position in 0..count {
        let path = {
            let segment = &mut log.state.borrow_mut().segments[position];
            segment.last_written = segment.created;
            if segment.max_timestamp >= 0 {
                continue;
            }
            segment.files().path(log)
        };
        let modified = log.store.disk.modified(path.clone()).await.context("inspect", path)?;
        log.state.borrow_mut().segments[position].last_written = abreast_record::unix_millis(modified);
    }
    Ok(())
}

/// Removes from the summary the segments that retention has deleted. Returns `None` if the rest does not match the
/// files.
fn validate_summary(
    mut summary: Summary,
    start: Offset,
    segments: &[(Offset, u64)],
    files: &BTreeMap<String, u64>,
) -> Option<Summary> {
    let first = Some(segments.first().map_or(start, |&(first, _)| first)).filter(|&first| first <= start)?;
    summary.segments.retain(|segment| segment.base >= first);
    let matches_files = summary.segments.iter().zip(segments).all(|(known, &(base, len))| {
        let index_len = files.get(&segment::index_name(base)).copied().unwrap_or(0);
        known.base == base && known.len <= len && known.index.stored.saturating_mul(ENTRY_LEN) <= index_len
    });
    let is_contiguous = !summary.segments.is_empty() || summary.log_metadata.end == first;
    (matches_files && is_contiguous && summary.segments.len() <= segments.len()).then_some(summary)
}

/// Scans the batches that the summary does not cover, and adds them to the log's state. Returns the damage that stopped
/// the scan early, if any.
async fn scan(log: &LogInner, files: &[(Offset, u64)], synced: Offset) -> Result<Option<Damage>, StorageError> {
    let known = log.state.borrow().segments.len();
    for (position, &(base, len)) in files.iter().enumerate().skip(known.saturating_sub(1)) {
        let (files, from, last_epoch) = {
            let state = &mut *log.state.borrow_mut();
            if position >= known {
                if base != state.log_metadata.end {
                    let detail = format!("in {:?}, the next segment starts at offset {base}", log.directory);
                    return Ok(Some(Damage { offset: state.log_metadata.end, detail }));
                }
                state.segments.push(Segment::new(&log.store, base, now_millis()));
                state.add_unsummarized(0);
            }
            (
                state.segments[position].files(),
                state.segments[position].end_boundary(),
                state.log_metadata.epochs.latest(),
            )
        };
        let mut scanner = Scanner::new(log, files, from, len, SCAN_BYTES).with_min_epoch(last_epoch);
        let mut reads_from_disk = false;
        loop {
            let boundary = scanner.boundary;
            match scanner.next().await {
                // After a failed sync, Linux keeps the pages that it could not write and treats them as written. A batch
                // that is not known to be synced therefore counts only if it can be read back from the disk itself.
                Ok(Some(batch)) if batch.header.end_offset() > synced && !reads_from_disk => {
                    let file = files.open(log, OpenMode::Existing).await?;
                    file.clone().sync().await.context("sync", files.path(log))?;
                    file.drop_page_cache(None).await.context("drop the cached pages of", files.path(log))?;
                    reads_from_disk = true;
                    let last_epoch = log.state.borrow().log_metadata.epochs.latest();
                    scanner = Scanner::new(log, files, boundary, len, SCAN_BYTES).with_min_epoch(last_epoch);
                }
                Ok(Some(batch)) => {
                    let state = &mut *log.state.borrow_mut();
                    state.segments[position].record(&batch.header, &state.config);
                    state.log_metadata.record(&batch.header);
                    state.add_unsummarized(0);
                }
                Ok(None) => break,
                Err(ScanError::Damaged(damage)) => return Ok(Some(damage)),
                Err(ScanError::Disk(error)) => return Err(error),
            }
        }
    }
    Ok(None)
}
