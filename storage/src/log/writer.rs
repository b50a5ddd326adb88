//! The task that appends. Everything queued for a segment goes out in one vectored write.

use std::rc::Rc;
use std::time::Duration;

use abreast_record::BatchHeader;
use bytes::Bytes;

use super::checkpoint::Checkpoint;
use super::segment::{Segment, now_millis};
use super::syncer::{self, Depth};
use super::{Shared, cut, direct};
use crate::StorageError;
use crate::disk::Open;
use crate::error::Context;

/// How often a write that found the disk full is tried again.
pub(super) const FULL_RETRY: Duration = Duration::from_millis(200);
/// Space is reserved in steps of the segment's size so far, within these bounds.
const RESERVE_STEP: std::ops::RangeInclusive<u64> = 64 << 10..=16 << 20;

pub(super) fn wake(log: &Rc<Shared>) {
    if !std::mem::replace(&mut log.state.borrow_mut().writer_running, true) {
        tokio::task::spawn_local(run(log.clone()));
    }
}

/// Closes the last segment if it is old enough, without waiting for a batch to begin the next.
pub(super) fn roll_if_old(log: &Rc<Shared>, now_millis: i64) {
    let is_old = {
        let state = log.state.borrow();
        state.is_sound() && state.segments.last().is_some_and(|last| last.must_roll(0, &state.config, now_millis))
    };
    if is_old {
        log.state.borrow_mut().roll_wanted = true;
        wake(log);
    }
}

async fn run(log: Rc<Shared>) {
    let mut full = false;
    loop {
        let (ended, has_unwritten, pending_cut, roll_wanted) = {
            let mut state = log.state.borrow_mut();
            let roll_wanted = std::mem::take(&mut state.roll_wanted);
            (state.ended, state.tail.unwritten().next().is_some(), state.pending_cut.clone(), roll_wanted)
        };
        let outcome = match pending_cut {
            _ if ended => break,
            _ if has_unwritten => write_queued(&log).await,
            Some(pending) => cut::perform(&log, pending).await,
            None if roll_wanted => prepare(&log, None).await,
            None => break,
        };
        let was_full = std::mem::replace(&mut full, outcome.as_ref().is_err_and(StorageError::is_disk_full));
        if full != was_full {
            log.store.count_full(if full { 1 } else { -1 });
        }
        match outcome {
            Ok(()) => {
                log.report_progress();
                syncer::wake(&log);
            }
            Err(error) if full => {
                if !was_full {
                    tracing::error!("{error}; writes are refused until the disk has room");
                }
                log.state.borrow_mut().writer_resting = true;
                tokio::time::sleep(FULL_RETRY).await;
                log.state.borrow_mut().writer_resting = false;
            }
            Err(error) => log.fail(error),
        }
    }
    if full {
        log.store.count_full(-1);
    }
    log.state.borrow_mut().writer_running = false;
    log.writer_stopped.notify_waiters();
}

async fn write_queued(log: &Rc<Shared>) -> Result<(), StorageError> {
    let _slot = log.store.writes.acquire().await;
    let Some(first) = log.state.borrow().tail.unwritten().next().map(|batch| batch.header) else { return Ok(()) };
    prepare(log, Some(&first)).await?;

    let (files, position, reserved, headers, parts) = {
        let state = log.state.borrow();
        let Some(segment) = state.segments.last() else { return Ok(()) };
        let (mut len, mut end) = (segment.len, segment.end);
        let fitting = state.tail.unwritten().take_while(|batch| {
            let leads = len == segment.len;
            len += batch.bytes.len() as u64;
            let follows = std::mem::replace(&mut end, batch.header.end_offset()) == batch.header.base_offset;
            leads || (len <= state.config.segment_bytes && (follows || state.gaps))
        });
        let (headers, parts): (Vec<BatchHeader>, Vec<Bytes>) =
            fitting.map(|batch| (batch.header, batch.bytes.clone())).unzip();
        (segment.files(), segment.len, segment.reserved.max(segment.len), headers, parts)
    };
    let end_position = position + parts.iter().map(|part| part.len() as u64).sum::<u64>();
    let file = files.open(log, Open::Existing).await?;
    let mut reserve_to = reserved;
    if end_position > reserved {
        reserve_to = end_position + position.clamp(*RESERVE_STEP.start(), *RESERVE_STEP.end());
        // Only an optimisation: some file systems cannot, and a nearly full one may still take the write.
        let _ = file.clone().reserve(reserved, reserve_to - reserved).await;
    }
    if let Err(error) = direct::append(log, (files, file), position, parts).await {
        return Err(error).doing("write", files.path(log));
    }

    let (end, (unqueued, cached)) = {
        let state = &mut *log.state.borrow_mut();
        let segment = state.segments.last_mut().expect("the last segment stays while the writer runs");
        segment.reserved = reserve_to;
        if segment.len == 0 {
            segment.created = now_millis();
        }
        for header in &headers {
            segment.record(header, &state.config);
            state.log_metadata.record(header);
        }
        state.note_unsummarized(end_position - position);
        state.unsynced_bytes += end_position - position;
        (state.log_metadata.end, state.tail.mark_written(state.log_metadata.end))
    };
    log.store.count_unwritten(-(unqueued as isize));
    if cached > 0 {
        log.store.count_cached(log, end, cached);
    }
    Ok(())
}

/// Sees that there is a segment for `batch` to go in, or with none, an empty one.
async fn prepare(log: &Rc<Shared>, batch: Option<&BatchHeader>) -> Result<(), StorageError> {
    ensure_directory(log).await?;
    let now = now_millis();
    let (end, previous, needs_segment, unrecorded) = {
        let state = &mut *log.state.borrow_mut();
        state.gaps |= batch.is_some_and(|batch| batch.base_offset > state.log_metadata.end);
        let last = state.segments.last();
        let needs_segment = match batch {
            Some(batch) => last.is_none_or(|segment| segment.must_roll(batch.len, &state.config, now)),
            None => last.is_some_and(|segment| segment.len > 0),
        };
        // Recovery must know of gaps before it meets one, and where the log starts before it meets a second segment.
        let unrecorded = match state.checkpoint {
            Some(checkpoint) => state.gaps && !checkpoint.gaps,
            None => state.gaps || (needs_segment && last.is_some()),
        };
        (state.log_metadata.end, last.map(|segment| (segment.files(), segment.len)), needs_segment, unrecorded)
    };
    if unrecorded {
        let _upkeep = log.upkeep.lock().await;
        syncer::round(log, Depth::Checkpoint).await?;
    }
    if !needs_segment {
        return Ok(());
    }
    if let Some((files, len)) = previous {
        // Gives back the space reserved past its end. Retention may have deleted the file meanwhile.
        if let Ok(file) = files.open(log, Open::Existing).await {
            file.set_len(len).await.doing("trim", files.path(log))?;
        }
    }
    let segment = Segment::new(&log.store, end, now);
    segment.files().open(log, Open::OrCreate).await?;
    let mut state = log.state.borrow_mut();
    state.segments.push(segment);
    state.unsynced_names = true;
    Ok(())
}

pub(super) async fn ensure_directory(log: &Shared) -> Result<(), StorageError> {
    if !log.state.borrow().has_directory {
        log.store.disk.create_dir(log.directory.clone()).await.doing("create", &log.directory)?;
        // Takes the checkpoint's block now, so that the disk cannot be too full for it later.
        Checkpoint::default().write(log, false).await?;
        log.state.borrow_mut().has_directory = true;
    }
    Ok(())
}
