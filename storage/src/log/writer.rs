//! The task that appends and truncates. It writes all the batches that are queued for a segment in one vectored write.

use std::rc::Rc;
use std::time::Duration;

use abreast_record::BatchHeader;
use bytes::Bytes;

use super::checkpoint::Checkpoint;
use super::segment::{Segment, now_millis};
use super::syncer::{self, SyncLevel};
use super::{LogInner, direct, truncation};
use crate::StorageError;
use crate::disk::OpenMode;
use crate::error::IoContext;

/// How often a write is retried while the disk is full.
pub(super) const DISK_FULL_RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// Each preallocation is as large as the segment already is, within these bounds.
const PREALLOCATION_STEP: std::ops::RangeInclusive<u64> = 64 << 10..=16 << 20;

pub(super) fn wake(log: &Rc<LogInner>) {
    if !std::mem::replace(&mut log.state.borrow_mut().writer_running, true) {
        tokio::task::spawn_local(run(log.clone()));
    }
}

/// Rolls the last segment if it is old enough, even if there is no batch to append.
pub(super) fn roll_if_old(log: &Rc<LogInner>, now_millis: i64) {
    let is_old = {
        let state = log.state.borrow();
        state.is_healthy() && state.segments.last().is_some_and(|last| last.must_roll(0, &state.config, now_millis))
    };
    if is_old {
        log.state.borrow_mut().roll_requested = true;
        wake(log);
    }
}

async fn run(log: Rc<LogInner>) {
    let mut disk_full = false;
    loop {
        let (stopped, has_unwritten, pending_truncation, roll_requested) = {
            let mut state = log.state.borrow_mut();
            let roll_requested = std::mem::take(&mut state.roll_requested);
            (state.stopped, state.tail.unwritten().next().is_some(), state.pending_truncation.clone(), roll_requested)
        };
        let outcome = match pending_truncation {
            _ if stopped => break,
            _ if has_unwritten => write_queued(&log).await,
            Some(pending) => truncation::perform(&log, pending).await,
            None if roll_requested => prepare_segment(&log, None).await,
            None => break,
        };
        let was_full = std::mem::replace(&mut disk_full, outcome.as_ref().is_err_and(StorageError::is_disk_full));
        if disk_full != was_full {
            log.store.adjust_full_logs(if disk_full { 1 } else { -1 });
        }
        match outcome {
            Ok(()) => {
                log.report_progress();
                syncer::wake(&log);
            }
            Err(error) if disk_full => {
                if !was_full {
                    tracing::error!(
                        topic_id = log.id.topic.0,
                        partition = log.id.index,
                        "{error}; writes are refused until the disk has free space"
                    );
                }
                log.state.borrow_mut().writer_waiting_for_space = true;
                tokio::time::sleep(DISK_FULL_RETRY_INTERVAL).await;
                log.state.borrow_mut().writer_waiting_for_space = false;
            }
            Err(error) => log.fail(error),
        }
    }
    if disk_full {
        log.store.adjust_full_logs(-1);
    }
    log.state.borrow_mut().writer_running = false;
    log.writer_stopped.notify_waiters();
}

async fn write_queued(log: &Rc<LogInner>) -> Result<(), StorageError> {
    let _permit = log.store.write_permits.acquire().await;
    let Some(first) = log.state.borrow().tail.unwritten().next().map(|batch| batch.header) else { return Ok(()) };
    prepare_segment(log, Some(&first)).await?;

    let (files, position, preallocated, headers, parts) = {
        let state = log.state.borrow();
        let Some(segment) = state.segments.last() else { return Ok(()) };
        let mut len = segment.len;
        let mut end = segment.end;
        let fitting = state.tail.unwritten().take_while(|batch| {
            let is_first = len == segment.len;
            len += batch.bytes.len() as u64;
            let follows = std::mem::replace(&mut end, batch.header.end_offset()) == batch.header.base_offset;
            is_first || (len <= state.config.segment_bytes && (follows || state.has_gaps))
        });
        let (headers, parts): (Vec<BatchHeader>, Vec<Bytes>) =
            fitting.map(|batch| (batch.header, batch.bytes.clone())).unzip();
        (segment.files(), segment.len, segment.preallocated.max(segment.len), headers, parts)
    };
    let end_position = position + parts.iter().map(|part| part.len() as u64).sum::<u64>();
    let file = files.open(log, OpenMode::Existing).await?;
    let mut preallocate_to = preallocated;
    if end_position > preallocated {
        preallocate_to = end_position + position.clamp(*PREALLOCATION_STEP.start(), *PREALLOCATION_STEP.end());
        // Preallocation is only an optimisation, so errors are ignored. Some file systems do not support it, and a
        // nearly full disk may still have space for the write itself.
        let _ = file.clone().preallocate(preallocated, preallocate_to - preallocated).await;
    }
    if let Err(error) = direct::append(log, files, file, position, parts).await {
        return Err(error).context("write", files.path(log));
    }

    let (end, written) = {
        let state = &mut *log.state.borrow_mut();
        let segment = state.segments.last_mut().expect("the last segment stays while the writer runs");
        segment.preallocated = preallocate_to;
        segment.last_written = now_millis();
        if segment.len == 0 {
            segment.created = segment.last_written;
        }
        for header in &headers {
            segment.record(header, &state.config);
            state.log_metadata.record(header);
        }
        state.add_unsummarized(end_position - position);
        state.unsynced_bytes += end_position - position;
        state.page_cache_bytes += end_position - position;
        (state.log_metadata.end, state.tail.mark_written(state.log_metadata.end))
    };
    log.store.adjust_unwritten_bytes(-(written.dequeued as isize));
    if written.cached > 0 {
        log.store.add_cached_bytes(log, end, written.cached);
    }
    Ok(())
}

/// Makes sure that the last segment can take `batch`, and starts a new segment if necessary. Without a batch, rolls the
/// last segment unless it is empty.
async fn prepare_segment(log: &Rc<LogInner>, batch: Option<&BatchHeader>) -> Result<(), StorageError> {
    ensure_directory(log).await?;
    let now = now_millis();
    let (end, previous, needs_segment, needs_checkpoint) = {
        let state = &mut *log.state.borrow_mut();
        state.has_gaps |= batch.is_some_and(|batch| batch.base_offset > state.log_metadata.end);
        let last = state.segments.last();
        let needs_segment = match batch {
            Some(batch) => last.is_none_or(|segment| segment.must_roll(batch.len, &state.config, now)),
            None => last.is_some_and(|segment| segment.len > 0),
        };
        // The checkpoint must record that gaps are allowed before the first gap is written. It must also record the
        // log's start offset before a second segment exists. Recovery depends on both.
        let needs_checkpoint = match state.checkpoint {
            Some(checkpoint) => state.has_gaps && !checkpoint.has_gaps,
            None => state.has_gaps || (needs_segment && last.is_some()),
        };
        (state.log_metadata.end, last.map(|segment| (segment.files(), segment.len)), needs_segment, needs_checkpoint)
    };
    if needs_checkpoint {
        let _maintenance_guard = log.maintenance_lock.lock().await;
        syncer::sync(log, SyncLevel::SyncCheckpoint).await?;
    }
    if !needs_segment {
        return Ok(());
    }
    if let Some((files, len)) = previous {
        // Free the space that is preallocated after the previous segment's end. Retention may already have deleted the
        // file.
        if let Ok(file) = files.open(log, OpenMode::Existing).await {
            file.set_len(len).await.context("trim", files.path(log))?;
        }
    }
    let segment = Segment::new(&log.store, end, now);
    segment.files().open(log, OpenMode::OrCreate).await?;
    let mut state = log.state.borrow_mut();
    state.segments.push(segment);
    state.directory_dirty = true;
    Ok(())
}

pub(super) async fn ensure_directory(log: &LogInner) -> Result<(), StorageError> {
    if !log.state.borrow().has_directory {
        log.store.disk.create_dir(log.directory.clone()).await.context("create", &log.directory)?;
        // Allocate the checkpoint's block now, so that later checkpoints can be written even on a full disk.
        Checkpoint::default().write_without_reserve(log, false).await?;
        log.state.borrow_mut().has_directory = true;
    }
    Ok(())
}
