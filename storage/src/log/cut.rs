//! Removing a log's tail, durably.
//!
//! The summary and checkpoint are lowered first and the files cut second. A crash in between brings the old tail
//! back as unsynced records, which is safe because the cut had not been reported.

use std::rc::Rc;

use abreast_record::Offset;

use super::checkpoint::{Checkpoint, Summary};
use super::index::Search;
use super::scanner::{ScanError, Scanner};
use super::segment::{self, Segment};
use super::syncer::{self, Depth};
use super::{Report, Shared, writer};
use crate::disk::Open;
use crate::error::Context;
use crate::{LogMetadata, Producers, StorageError};

const SCAN_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Cut {
    To(Offset),
    Reset(Offset, Producers),
}

pub(super) async fn perform(log: &Rc<Shared>, cut: Cut) -> Result<(), StorageError> {
    let _upkeep = log.upkeep.lock().await;
    let asked = log.state.borrow().cuts_asked;
    match cut {
        Cut::To(end) => truncate(log, end).await?,
        Cut::Reset(start, producers) => reset(log, start, producers).await?,
    }
    let mut state = log.state.borrow_mut();
    state.cuts_done = asked;
    if state.cuts_asked == asked {
        state.pending_cut = None;
    }
    Ok(())
}

async fn truncate(log: &Rc<Shared>, wanted_end: Offset) -> Result<(), StorageError> {
    if !log.state.borrow().has_directory {
        return Ok(());
    }
    let end = shorten_segments(log, wanted_end).await?;
    let summary = {
        let state = &mut *log.state.borrow_mut();
        if end < state.log_metadata.start || state.segments.is_empty() {
            None
        } else {
            state.log_metadata.truncate(end);
            state.tail.truncate(end);
            state.marks.truncate(end);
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
    syncer::round(log, Depth::Checkpoint).await?;
    if !syncer::summarize(log, summary).await? {
        Summary::remove(log).await?;
    }
    syncer::sync_names(log).await?;
    trim_files(log).await
}

/// Forgets the batches that reach past `wanted_end`, and returns where the rest end.
async fn shorten_segments(log: &Shared, wanted_end: Offset) -> Result<Offset, StorageError> {
    let (search, files, len) = {
        let state = &mut *log.state.borrow_mut();
        let kept = state.segments.partition_point(|segment| segment.base <= wanted_end);
        for dropped in state.segments.drain(kept..) {
            dropped.close(&log.store);
            state.strays.push(dropped.base);
        }
        let Some(last) = state.segments.last() else { return Ok(wanted_end) };
        if last.end <= wanted_end {
            return Ok(last.end);
        }
        (Search::begin(last, move |point| point.offset <= wanted_end), last.files(), last.len)
    };
    let found = search.finish(log).await;
    let mut scanner = Scanner::new(log, files, found.point, len, SCAN_BYTES);
    let mut point = found.point;
    while point.offset < wanted_end {
        match scanner.next().await {
            Ok(Some(_)) if scanner.point.offset <= wanted_end => point = scanner.point,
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
        last.move_end(point);
    }
    Ok(point.offset)
}

async fn reset(log: &Rc<Shared>, start: Offset, producers: Producers) -> Result<(), StorageError> {
    writer::ensure_directory(log).await?;
    let previous = {
        let state = &mut *log.state.borrow_mut();
        state.segments.iter().for_each(|segment| segment.close(&log.store));
        state.strays.extend(state.segments.drain(..).map(|segment| segment.base));
        state.tail.truncate(Offset(0));
        state.checkpoint.unwrap_or_default()
    };
    Checkpoint { synced: Offset(0), strict: false, ..previous }.write(log, true).await?;
    Summary::remove(log).await?;
    syncer::sync_names(log).await?;
    trim_files(log).await?;
    // This summary counts only once the checkpoint has the same start.
    let log_metadata = LogMetadata::resuming_at(start, producers);
    syncer::summarize(log, Summary { log_metadata: log_metadata.clone(), segments: Vec::new() }).await?;
    syncer::sync_names(log).await?;
    {
        let state = &mut *log.state.borrow_mut();
        (state.log_metadata, state.damaged_at, state.marks) = (log_metadata, None, Default::default());
        (state.synced, state.high_watermark, state.unsummarized) = (start, start, None);
    }
    syncer::round(log, Depth::Checkpoint).await
}

/// Durably removes whatever the files hold beyond what the log knows of.
pub(super) async fn trim_files(log: &Shared) -> Result<(), StorageError> {
    let (strays, last) = {
        let state = &mut *log.state.borrow_mut();
        state.resume_points = Default::default();
        let last = state.segments.last_mut().map(|last: &mut Segment| {
            last.reserved = 0;
            (last.files(), last.len)
        });
        (std::mem::take(&mut state.strays), last)
    };
    // The strays go first, and for good: one that outlived the cut could later pass for the next segment.
    for &base in &strays {
        segment::remove(log, base).await?;
    }
    if !strays.is_empty() {
        syncer::sync_names(log).await?;
    }
    if let Some((files, len)) = last {
        let file = files.open(log, Open::OrCreate).await?;
        file.clone().set_len(len).await.doing("truncate", files.path(log))?;
        file.sync().await.doing("sync", files.path(log))?;
    }
    Ok(())
}
