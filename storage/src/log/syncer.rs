//! The task that makes a log durable, records how far, and deletes segments that lie before its start.
//!
//! Appends go on during a sync, and the next sync covers all of them: that is the group commit of a strict log.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::checkpoint::{Checkpoint, Summary};
use super::index::POINT_LEN;
use super::segment::{self, Segment, SegmentFiles};
use super::{Shared, State};
use crate::StorageError;
use crate::disk::Open;
use crate::error::Context;

/// A summary is written after this many bytes or this long, which bounds what a restart scans.
const SUMMARY_BYTES: u64 = 64 << 20;
const SUMMARY_INTERVAL: Duration = Duration::from_secs(30);
/// This much is synced without waiting for the interval, so that the disk gets no bursts to queue other writes behind.
const BURST_BYTES: u64 = 8 << 20;

/// How much a round does. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Depth {
    /// Sync the batches, and write the checkpoint only if something depends on it.
    Data,
    /// Write the checkpoint, and leave it to the kernel to sync.
    Hint,
    /// Sync the checkpoint.
    Checkpoint,
    Summary,
}

impl State {
    fn wanted_checkpoint(&self) -> Checkpoint {
        let (start, high_watermark, gaps) = (self.log_metadata.start, self.high_watermark, self.gaps);
        Checkpoint {
            start,
            synced: self.log_metadata.end,
            high_watermark,
            gaps,
            damaged_at: self.damaged_at.filter(|&at| at >= start),
            strict: self.config.sync_records == 1,
            swapping: self.swapping,
            marks: self.marks,
        }
    }

    /// A damaged log is left exactly as it was found, until it is cut.
    fn has_upkeep(&self) -> bool {
        self.has_directory && !self.ended && self.pending_cut.is_none() && self.synced <= self.log_metadata.end
    }

    fn has_expired(&self) -> bool {
        self.segments.first().is_some_and(|first| first.len > 0 && first.end <= self.log_metadata.start)
    }

    fn is_urgent(&self) -> bool {
        self.sync_wanted
            || self.log_metadata.end.past(self.synced) >= self.config.sync_records
            || self.strict != (self.config.sync_records == 1)
    }

    fn has_burst(&self) -> bool {
        self.unsynced_bytes >= BURST_BYTES
    }

    fn summary_due(&self) -> Option<Instant> {
        self.unsummarized.map(|(bytes, since)| if bytes >= SUMMARY_BYTES { since } else { since + SUMMARY_INTERVAL })
    }
}

pub(super) fn wake(log: &Rc<Shared>) {
    let mut state = log.state.borrow_mut();
    if !state.has_upkeep() {
        return;
    }
    if !std::mem::replace(&mut state.syncer_running, true) {
        tokio::task::spawn_local(run(log.clone()));
    } else if state.is_urgent() || state.has_burst() {
        log.wake_syncer.notify_one();
    }
}

async fn run(log: Rc<Shared>) {
    let mut last_background = Instant::now();
    loop {
        let (urgent, burst, changed, due, summary_due) = {
            let state = log.state.borrow();
            let changed = state.has_expired() || state.checkpoint != Some(state.wanted_checkpoint());
            if !state.has_upkeep() || !(changed || state.is_urgent() || state.unsummarized.is_some()) {
                break;
            }
            let due = last_background + state.config.sync_interval;
            (state.is_urgent(), state.has_burst(), changed, due, state.summary_due())
        };
        let now = Instant::now();
        let mut depth = Depth::Data;
        if now >= due {
            last_background = now;
            depth = if summary_due.is_some_and(|at| now >= at) { Depth::Summary } else { Depth::Hint };
            if !(urgent || changed || depth == Depth::Summary) {
                continue;
            }
        } else if burst && !urgent {
            depth = Depth::Hint;
        } else if !urgent {
            let _ = tokio::time::timeout_at(due, log.wake_syncer.notified()).await;
            continue;
        }
        let _turn = tokio::select! {
            biased;
            () = until_urgent(&log) => None,
            turn = log.store.background_syncs.acquire() => Some(turn),
        };
        let _upkeep = log.upkeep.lock().await;
        if !log.state.borrow().has_upkeep() {
            break;
        }
        if let Err(error) = round(&log, depth).await {
            log.fail(error);
        }
    }
    log.state.borrow_mut().syncer_running = false;
}

async fn until_urgent(log: &Shared) {
    while !log.state.borrow().is_urgent() {
        log.wake_syncer.notified().await;
    }
}

/// Syncs all that is written now. The caller holds `upkeep`.
pub(super) async fn round(log: &Shared, depth: Depth) -> Result<(), StorageError> {
    let _slot = log.store.syncs.acquire().await;
    let (checkpoint, previous, dirty, names, summary) = {
        let state = &mut *log.state.borrow_mut();
        if !state.has_directory || state.synced > state.log_metadata.end {
            return Ok(());
        }
        (state.sync_wanted, state.unsynced_bytes) = (false, 0);
        let checkpoint = state.wanted_checkpoint();
        state.strict |= checkpoint.strict;
        let dirty =
            state.segments.iter_mut().filter_map(|segment| std::mem::take(&mut segment.dirty).then(|| segment.files()));
        let dirty: Vec<SegmentFiles> = dirty.collect();
        // Before segments are deleted, what they say of their producers has to be in the summary.
        let summary = ((depth == Depth::Summary || state.has_expired()) && state.unsummarized.take().is_some())
            .then(|| Summary { log_metadata: state.log_metadata.clone(), segments: state.segments.clone() });
        (checkpoint, state.checkpoint, dirty, std::mem::take(&mut state.unsynced_names), summary)
    };
    if checkpoint.strict && previous.is_none_or(|previous| !previous.strict) {
        log.report_progress();
    }

    for &files in &dirty {
        files.open(log, Open::Existing).await?.sync().await.doing("sync", files.path(log))?;
    }
    if names || previous.is_none() {
        sync_names(log).await?;
    }
    if previous.is_none() {
        log.store.disk.sync_dir(log.store.root.clone()).await.doing("sync", &log.store.root)?;
    }
    log.state.borrow_mut().synced = checkpoint.synced;
    log.report_progress();

    let binding =
        |checkpoint: Checkpoint| (checkpoint.start, checkpoint.gaps, checkpoint.strict, checkpoint.damaged_at);
    let durably = depth >= Depth::Checkpoint || previous.map(binding) != Some(binding(checkpoint));
    if durably || (depth >= Depth::Hint && previous != Some(checkpoint)) {
        checkpoint.write(log, durably).await?;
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
        if !summarize(log, summary).await? && checkpoint.swapping.is_some() {
            // The one that is there may tell of files that have been replaced.
            Summary::remove(log).await?;
        }
        if log.state.borrow().has_expired() {
            sync_names(log).await?;
        }
    }
    if depth >= Depth::Hint && !log.state.borrow().tail.is_caching() {
        // Nobody reads this log. Its pages are better spent on those that are read, and on the next writes.
        for files in dirty {
            let _ = files.open(log, Open::Existing).await?.uncache().await;
        }
    }
    delete_expired(log).await
}

pub(super) async fn sync_names(log: &Shared) -> Result<(), StorageError> {
    log.store.disk.sync_dir(log.directory.clone()).await.doing("sync", &log.directory)
}

/// Stores the indexes, then the summary that counts on them. Returns false if the disk is too full for that.
pub(super) async fn summarize(log: &Shared, mut summary: Summary) -> Result<bool, StorageError> {
    let attempt = async {
        for segment in &mut summary.segments {
            store_index(log, segment).await?;
        }
        summary.write(log).await
    };
    match attempt.await {
        Err(error) if error.is_disk_full() => Ok(false),
        other => other.map(|()| true),
    }
}

async fn store_index(log: &Shared, copy: &mut Segment) -> Result<(), StorageError> {
    let (points, files) = (copy.index.encode_recent(), copy.files());
    if points.is_empty() {
        return Ok(());
    }
    let position = copy.index.stored * POINT_LEN;
    let stored = copy.index.stored + points.len() as u64 / POINT_LEN;
    let file = files.open_index(log, Open::OrCreate).await?;
    file.clone().write(position, vec![points]).await.doing("write", files.index_path(log))?;
    file.sync().await.doing("sync", files.index_path(log))?;
    if position == 0 {
        sync_names(log).await?;
    }
    copy.index.mark_stored(stored);
    if let Some(live) = log.state.borrow_mut().segments.iter_mut().rfind(|live| live.files() == files) {
        live.index.mark_stored(stored);
    }
    Ok(())
}

async fn delete_expired(log: &Shared) -> Result<(), StorageError> {
    let expired: Vec<Segment> = {
        let state = &mut *log.state.borrow_mut();
        let start = state.checkpoint.unwrap_or_default().start;
        let deletable = state.segments.len().saturating_sub((state.writer_running && !state.writer_resting).into());
        let count = state.segments[..deletable].iter().take_while(|old| old.len > 0 && old.end <= start).count();
        state.segments.drain(..count).collect()
    };
    for old in expired {
        old.close(&log.store);
        segment::remove(log, old.base).await?;
    }
    Ok(())
}
