//! Durably truncating or resetting a log.
//!
//! The checkpoint and the summary are updated first, and the segment files are truncated afterwards. After a crash
//! between these steps, the removed batches reappear as unsynced records. That is safe, because the truncation had not
//! been reported as done.

use std::rc::Rc;

use abreast_record::Offset;

use super::checkpoint::{Checkpoint, Summary};
use super::index::IndexSearch;
use super::scanner::{ScanError, Scanner};
use super::segment::{self, Segment};
use super::syncer::{self, SyncLevel};
use super::{LogInner, Report, writer};
use crate::disk::OpenMode;
use crate::error::IoContext;
use crate::{LogMetadata, ProducerStates, StorageError};

const SCAN_BYTES: usize = 256 << 10;

/// A request to remove batches from the end of a log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Truncation {
    /// Remove every batch that ends after this offset.
    To(Offset),
    /// Remove all batches, and continue from this offset with this producer state.
    Reset(Offset, ProducerStates),
}

pub(super) async fn perform(log: &Rc<LogInner>, truncation: Truncation) -> Result<(), StorageError> {
    let _maintenance_guard = log.maintenance_lock.lock().await;
    let requested = log.state.borrow().truncations_requested;
    match truncation {
        Truncation::To(end) => truncate(log, end).await?,
        Truncation::Reset(start, producers) => reset(log, start, producers).await?,
    }
    let mut state = log.state.borrow_mut();
    state.truncations_done = requested;
    if state.truncations_requested == requested {
        state.pending_truncation = None;
    }
    Ok(())
}

async fn truncate(log: &Rc<LogInner>, target_end: Offset) -> Result<(), StorageError> {
    if !log.state.borrow().has_directory {
        return Ok(());
    }
    let end = shorten_segments(log, target_end).await?;
    let summary = {
        let state = &mut *log.state.borrow_mut();
        if end < state.log_metadata.start || state.segments.is_empty() {
            None
        } else {
            state.log_metadata.truncate(end);
            state.tail.truncate(end);
            state.cleaner_checkpoints.truncate(end);
            state.damaged_at.take_if(|at| *at >= end);
            state.synced = state.synced.min(end);
            state.high_watermark = state.high_watermark.min(end);
            Some(Summary { log_metadata: state.log_metadata.clone(), segments: state.segments.clone() })
        }
    };
    let Some(summary) = summary else {
        let start = log.state.borrow().log_metadata.start;
        let producers = log.state.borrow().log_metadata.producers.before(start);
        return reset(log, start, producers).await;
    };
    syncer::sync(log, SyncLevel::SyncCheckpoint).await?;
    if !syncer::write_summary(log, summary).await? {
        Summary::remove(log).await?;
    }
    syncer::sync_directory(log).await?;
    truncate_files(log).await
}

/// Removes the batches that end after `target_end` from the in-memory segments, and returns the new end offset.
async fn shorten_segments(log: &LogInner, target_end: Offset) -> Result<Offset, StorageError> {
    let (search, files, len) = {
        let state = &mut *log.state.borrow_mut();
        let kept = state.segments.partition_point(|segment| segment.base <= target_end);
        for dropped in state.segments.drain(kept..) {
            dropped.close(&log.store);
            state.orphan_segments.push(dropped.base);
        }
        let Some(last) = state.segments.last() else { return Ok(target_end) };
        if last.end <= target_end {
            return Ok(last.end);
        }
        (IndexSearch::begin(last, move |boundary| boundary.offset <= target_end), last.files(), last.len)
    };
    let found = search.finish(log).await;
    let mut scanner = Scanner::new(log, files, found.boundary, len, SCAN_BYTES);
    let mut boundary = found.boundary;
    while boundary.offset < target_end {
        match scanner.next().await {
            Ok(Some(_)) if scanner.boundary.offset <= target_end => boundary = scanner.boundary,
            Ok(_) => break,
            Err(ScanError::Damaged(damage)) => {
                (log.report)(Report::Damaged(damage));
                break;
            }
            Err(ScanError::Disk(error)) => return Err(error),
        }
    }
    if let Some(last) = log.state.borrow_mut().segments.last_mut() {
        last.index.truncate(found);
        last.move_end(boundary);
    }
    Ok(boundary.offset)
}

async fn reset(log: &Rc<LogInner>, start: Offset, producers: ProducerStates) -> Result<(), StorageError> {
    writer::ensure_directory(log).await?;
    let previous = {
        let state = &mut *log.state.borrow_mut();
        state.segments.iter().for_each(|segment| segment.close(&log.store));
        state.orphan_segments.extend(state.segments.drain(..).map(|segment| segment.base));
        state.tail.truncate(Offset(0));
        state.checkpoint.or(state.recovered_checkpoint).unwrap_or_default()
    };
    Checkpoint { synced: Offset(0), strict: false, ..previous }.write(log, true).await?;
    Summary::remove(log).await?;
    syncer::sync_directory(log).await?;
    truncate_files(log).await?;
    // Recovery ignores this summary until the checkpoint has the same start offset.
    let log_metadata = LogMetadata::resuming_at(start, producers);
    syncer::write_summary(log, Summary { log_metadata: log_metadata.clone(), segments: Vec::new() }).await?;
    syncer::sync_directory(log).await?;
    {
        let state = &mut *log.state.borrow_mut();
        state.log_metadata = log_metadata;
        state.damaged_at = None;
        state.cleaner_checkpoints = Default::default();
        state.synced = start;
        state.high_watermark = start;
        state.unsummarized = None;
    }
    syncer::sync(log, SyncLevel::SyncCheckpoint).await
}

/// Makes the files match the in-memory segments: durably deletes orphan segments, and truncates the last segment's
/// file.
pub(super) async fn truncate_files(log: &LogInner) -> Result<(), StorageError> {
    let (orphan_segments, last) = {
        let state = &mut *log.state.borrow_mut();
        state.resume_points = Default::default();
        let last = state.segments.last_mut().map(|last: &mut Segment| {
            last.preallocated = 0;
            (last.files(), last.len)
        });
        (std::mem::take(&mut state.orphan_segments), last)
    };
    // Durably delete the orphan segments first. If an orphan survived the truncation, recovery could later mistake it
    // for the next segment.
    for &base in &orphan_segments {
        segment::remove(log, base).await?;
    }
    if !orphan_segments.is_empty() {
        syncer::sync_directory(log).await?;
    }
    if let Some((files, len)) = last {
        let file = files.open(log, OpenMode::OrCreate).await?;
        file.clone().set_len(len).await.context("truncate", files.path(log))?;
        file.sync().await.context("sync", files.path(log))?;
    }
    Ok(())
}
