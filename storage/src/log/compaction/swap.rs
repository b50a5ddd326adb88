//! Putting a synced draft in the place of a run of segments.
//!
//! The one step that decides is the draft's rename over the first of them. Before it, the checkpoint names the run, and
//! only once the others are gone and the summary is right again does it cease to. A restart that finds a run named
//! reads that first file to see how far it reaches, and makes the rest agree.

use std::collections::BTreeMap;

use abreast_record::Offset;

use super::CompactError;
use super::draft::{DRAFT, Draft};
use crate::error::{Context, optional};
use crate::log::checkpoint::{Checkpoint, SUMMARY, Summary};
use crate::log::scanner::{ScanError, Scanner};
use crate::log::segment::{self, Segment};
use crate::log::syncer::{self, Depth};
use crate::log::{LogConfig, Shared};
use crate::{ReadError, StorageError};

pub(super) async fn perform(log: &Shared, cuts: u64, old: &[Segment], new: Segment) -> Result<(), CompactError> {
    let _upkeep = log.upkeep.lock().await;
    if !log.state.borrow().is_sound() || log.state.borrow().cuts_asked != cuts {
        return Err(ReadError::Moved.into());
    }
    log.state.borrow_mut().swapping = Some((new.base, new.end));
    let attempt = async {
        summarize(log).await?;
        let outcome = rename(log, old, new).await;
        if outcome.is_ok() {
            syncer::sync_names(log).await?;
            let index = old[0].files().index_path(log);
            optional(log.store.disk.remove_file(index.clone()).await.doing("remove", index))?;
            for merged in &old[1..] {
                segment::remove(log, merged.base).await?;
            }
            summarize(log).await?;
        }
        log.state.borrow_mut().swapping = None;
        syncer::round(log, Depth::Checkpoint).await.map(|()| outcome)
    };
    attempt.await.unwrap_or_else(|error| {
        log.fail(error);
        Err(ReadError::Moved.into())
    })
}

/// Durably records the log as it is now.
async fn summarize(log: &Shared) -> Result<(), StorageError> {
    log.state.borrow_mut().note_unsummarized(0);
    syncer::round(log, Depth::Summary).await?;
    syncer::sync_names(log).await
}

async fn rename(log: &Shared, old: &[Segment], new: Segment) -> Result<(), CompactError> {
    let _layout = log.layout.write().await;
    // Retention may have taken the first of them.
    let at = log.state.borrow().segments.iter().position(|live| live.files() == old[0].files());
    let at = at.ok_or(ReadError::Moved)?;
    // If a file were still open, freeing its blocks would fall to this thread.
    old.iter().for_each(|segment| segment.close(&log.store));
    let path = new.files().path(log);
    log.store.disk.rename(log.directory.join(DRAFT), path.clone()).await.doing("replace", path)?;
    let state = &mut *log.state.borrow_mut();
    state.tail.evict(new.end);
    state.segments.splice(at..at + old.len(), [new]);
    Ok(())
}

/// Clears up after a compaction that the last process did not finish. Returns whether segment files may have changed.
pub(in crate::log) async fn resume(
    log: &Shared,
    checkpoint: Checkpoint,
    files: &BTreeMap<String, u64>,
) -> Result<bool, StorageError> {
    if files.contains_key(DRAFT) {
        Draft::discard(log).await?;
    }
    let Some((base, end)) = checkpoint.swapping else { return Ok(false) };
    // After a kill, the rename may be in the page cache alone.
    syncer::sync_names(log).await?;
    let stored = || files.iter().filter_map(|(name, &len)| Some((segment::base_of(name)?, len)));
    if let Some((_, len)) = stored().find(|&(found, _)| found == base) {
        match survey(log, base, len).await {
            Ok(first) => {
                for (merged, _) in stored().filter(|&(found, _)| base < found && found < first.end.min(end)) {
                    segment::remove(log, merged).await?;
                }
                amend_summary(log, first, files.get(SUMMARY).copied().unwrap_or(0)).await?;
            }
            // Without a summary, recovery meets the damage itself.
            Err(ScanError::Damaged(_)) => Summary::remove(log).await?,
            Err(ScanError::Disk(error)) => return Err(error),
        }
        syncer::sync_names(log).await?;
    }
    Checkpoint { swapping: None, ..checkpoint }.write(log, true).await.map(|()| true)
}

async fn survey(log: &Shared, base: Offset, len: u64) -> Result<Segment, ScanError> {
    let mut segment = Segment::new(&log.store, base, 0);
    let mut scanner = Scanner::new(log, segment.files(), segment.start_point(), len, super::STEP_BYTES);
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

/// A summary that does not cover all of `found` dates from before the swap began, and so is right as it is.
async fn amend_summary(log: &Shared, mut found: Segment, len: u64) -> Result<(), StorageError> {
    let Some(mut summary) = Summary::read(log, len).await? else { return Ok(()) };
    let first = summary.segments.iter().position(|known| known.base == found.base);
    let last = summary.segments.iter().position(|known| known.end == found.end);
    let (Some(first), Some(last)) = (first, last) else { return Ok(()) };
    found.created = summary.segments[last].created;
    summary.segments.splice(first..=last.max(first), [found.clone()]);
    let written = syncer::summarize(log, summary).await?;
    found.close(&log.store);
    if written { Ok(()) } else { Summary::remove(log).await }
}
