//! Replacing consecutive segments with their compacted and synced replacement, safely across a crash.
//!
//! The commit point is the rename of the new file over the first old segment. Before the rename, the checkpoint records
//! the offset range of the swap. The range is cleared only after the other old segments are deleted and the summary is
//! rewritten. If a restart finds a range in the checkpoint, it scans the first file of the range to learn where that
//! file ends. It then deletes the segments that the file covers, and corrects the summary.

use std::collections::BTreeMap;

use abreast_record::Offset;

use super::CompactError;
use super::cleaned_segment::{CLEANED_SEGMENT_FILE, CleanedSegment};
use crate::error::{IoContext, ignore_disk_full, ignore_not_found};
use crate::log::checkpoint::{Checkpoint, SUMMARY_FILE, Summary};
use crate::log::scanner::{ScanError, Scanner};
use crate::log::segment::{self, Segment};
use crate::log::syncer::{self, SyncLevel};
use crate::log::{LogConfig, LogInner};
use crate::{ReadError, StorageError};

pub(super) async fn perform(
    log: &LogInner,
    truncations_done: u64,
    old: &[Segment],
    new: Segment,
) -> Result<(), CompactError> {
    let _maintenance_guard = log.maintenance_lock.lock().await;
    if !log.state.borrow().is_healthy() || log.state.borrow().truncations_requested != truncations_done {
        return Err(ReadError::Moved.into());
    }
    log.state.borrow_mut().swap_range = Some((new.base, new.end));
    let attempt = async {
        let outcome = match sync_with_summary(log).await {
            Ok(()) => rename(log, old, new).await,
            Err(error) if error.is_disk_full() => Err(error.into()),
            Err(error) => return Err(error),
        };
        if outcome.is_ok() {
            syncer::sync_directory(log).await?;
            let index = old[0].files().index_path(log);
            ignore_not_found(log.store.disk.remove_file(index.clone()).await.context("remove", index))?;
            for merged in &old[1..] {
                segment::remove(log, merged.base).await?;
            }
            if ignore_disk_full(sync_with_summary(log).await)?.is_none() {
                Summary::remove(log).await?;
                syncer::sync_directory(log).await?;
            }
        }
        log.state.borrow_mut().swap_range = None;
        // A finished swap that is still in the checkpoint only costs the next start a scan.
        ignore_disk_full(syncer::sync(log, SyncLevel::SyncCheckpoint).await).map(|_| outcome)
    };
    attempt.await.unwrap_or_else(|error| {
        log.fail(error);
        Err(ReadError::Moved.into())
    })
}

/// Syncs the log, and durably writes its current checkpoint and summary.
async fn sync_with_summary(log: &LogInner) -> Result<(), StorageError> {
    log.state.borrow_mut().add_unsummarized(0);
    syncer::sync(log, SyncLevel::Summary).await?;
    syncer::sync_directory(log).await
}

async fn rename(log: &LogInner, old: &[Segment], new: Segment) -> Result<(), CompactError> {
    let _rename_guard = log.rename_lock.write().await;
    // Retention may have deleted the first old segment.
    let at = log.state.borrow().segments.iter().position(|live| live.files() == old[0].files());
    let at = at.ok_or(ReadError::Moved)?;
    // Close the old files first. Otherwise their blocks would be freed when this thread closes them, which would block
    // the thread.
    old.iter().for_each(|segment| segment.close(&log.store));
    let path = new.files().path(log);
    log.store.disk.rename(log.directory.join(CLEANED_SEGMENT_FILE), path.clone()).await.context("replace", path)?;
    let state = &mut *log.state.borrow_mut();
    state.tail.evict(new.end);
    state.segments.splice(at..at + old.len(), [new]);
    Ok(())
}

/// Cleans up after a compaction that the last process did not finish. Returns whether segment files may have changed.
pub(in crate::log) async fn resume(
    log: &LogInner,
    checkpoint: Checkpoint,
    files: &BTreeMap<String, u64>,
) -> Result<bool, StorageError> {
    if files.contains_key(CLEANED_SEGMENT_FILE) {
        CleanedSegment::discard(log).await?;
    }
    let Some((base, end)) = checkpoint.swap_range else { return Ok(false) };
    // If the last process was killed, the rename may be only in the page cache.
    syncer::sync_directory(log).await?;
    let stored = || files.iter().filter_map(|(name, &len)| Some((segment::parse_base_offset(name)?, len)));
    if let Some((_, len)) = stored().find(|&(found, _)| found == base) {
        match scan_segment(log, base, len).await {
            Ok(first) => {
                for (merged, _) in stored().filter(|&(found, _)| base < found && found < first.end.min(end)) {
                    segment::remove(log, merged).await?;
                }
                update_summary(log, first, files.get(SUMMARY_FILE).copied().unwrap_or(0)).await?;
            }
            // Without a summary, recovery scans the whole log and finds the damage itself.
            Err(ScanError::Damaged(_)) => Summary::remove(log).await?,
            Err(ScanError::Disk(error)) => return Err(error),
        }
        syncer::sync_directory(log).await?;
    }
    ignore_disk_full(Checkpoint { swap_range: None, ..checkpoint }.write(log, true).await).map(|_| true)
}

async fn scan_segment(log: &LogInner, base: Offset, len: u64) -> Result<Segment, ScanError> {
    let mut segment = Segment::new(&log.store, base, 0);
    let mut scanner = Scanner::new(log, segment.files(), segment.start_boundary(), len, super::SCAN_BYTES);
    let scanning = async {
        while let Some(batch) = scanner.next().await? {
            segment.record(&batch.header, &LogConfig::default());
        }
        Ok(())
    };
    let outcome = scanning.await;
    segment.close(&log.store);
    outcome.map(|()| segment)
}

/// Puts `found` in the summary in place of the segments that it covers. A summary that does not cover all of `found`
/// was written before the swap began, so it is already correct.
async fn update_summary(log: &LogInner, mut found: Segment, len: u64) -> Result<(), StorageError> {
    let Some(mut summary) = Summary::read(log, len).await? else { return Ok(()) };
    let first = summary.segments.iter().position(|known| known.base == found.base);
    let last = summary.segments.iter().position(|known| known.end == found.end);
    let (Some(first), Some(last)) = (first, last) else { return Ok(()) };
    found.created = summary.segments[last].created;
    summary.segments.splice(first..=last.max(first), [found.clone()]);
    let written = syncer::write_summary(log, summary).await?;
    found.close(&log.store);
    if written { Ok(()) } else { Summary::remove(log).await }
}
