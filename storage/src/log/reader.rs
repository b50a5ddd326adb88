//! Reading batches from the tail cache or from a segment.

use std::ops::Range;
use std::rc::Rc;

use abreast_record::Offset;

use super::index::{Boundary, IndexSearch};
use super::scanner::{ScanError, Scanner};
use super::segment::SegmentFiles;
use super::{Batch, Log, LogInner, Report};
use crate::{Damage, StorageError};

/// A reader that is no further than this behind the end of the log is part of the live traffic.
const MAX_TAIL_BYTES: usize = 2 << 20;

/// Why a read failed.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the records were deleted or truncated during the read")]
    Moved,
    /// The damage is also reported to the log's owner.
    #[error(transparent)]
    Damaged(Damage),
    #[error(transparent)]
    Disk(StorageError),
}

/// The boundaries at which the last few reads ended. A sequential reader continues from one of them, and so needs no
/// index search.
#[derive(Default)]
pub(super) struct ResumePoints(Vec<(SegmentFiles, Boundary)>);

const MAX_RESUME_POINTS: usize = 8;

impl ResumePoints {
    fn take(&mut self, files: SegmentFiles, from: Offset) -> Option<Boundary> {
        let found = self.0.iter().position(|&(known, boundary)| known == files && boundary.offset == from)?;
        Some(self.0.remove(found).1)
    }

    fn put(&mut self, files: SegmentFiles, boundary: Boundary) {
        if self.0.len() >= MAX_RESUME_POINTS {
            self.0.remove(0);
        }
        self.0.push((files, boundary));
    }
}

impl Log {
    /// Like [`read`](Self::read), but only from memory. Returns `None` if the read needs the disk.
    pub fn read_cached(&self, offsets: Range<Offset>, max_bytes: usize) -> Option<Vec<Batch>> {
        let state = self.0.state.borrow();
        let mut total = 0;
        let batches = state.tail.starting_at(offsets.start, state.log_metadata.end)?;
        let batches = batches.map(|batch| batch.clone().clipped(&offsets)).take_while(|batch| {
            let first = total == 0;
            total += batch.bytes.len();
            batch.header.end_offset() <= offsets.end && (first || total <= max_bytes)
        });
        Some(batches.collect())
    }

    /// Reads whole batches, starting with the batch that contains `offsets.start`. No returned batch ends after
    /// `offsets.end`. Their total size is at most `max_bytes`, except that the first batch is returned whatever its
    /// size. Queued batches count as part of the log.
    ///
    /// The read fails if a truncation is requested between this call and the end of the read.
    pub fn read(
        &self,
        offsets: Range<Offset>,
        max_bytes: usize,
    ) -> impl Future<Output = Result<Vec<Batch>, ReadError>> + use<> {
        let log = self.clone();
        let truncations_done = self.0.state.borrow().truncations_done;
        async move {
            let _permit = log.0.store.read_permits.acquire().await;
            finish_read(&log.0, truncations_done, offsets.start, Ok(()))?;
            match log.read_cached(offsets.clone(), max_bytes) {
                Some(batches) => Ok(batches),
                None => log.scan(offsets, max_bytes).await,
            }
        }
    }

    /// Like [`read`](Self::read), but a read far behind the end of the log gives way to live writes. It then returns at
    /// most `slice_bytes`, unless its first batch is larger.
    pub fn read_in_background(
        &self,
        offsets: Range<Offset>,
        mut max_bytes: usize,
        slice_bytes: usize,
    ) -> impl Future<Output = Result<Vec<Batch>, ReadError>> + use<> {
        let log = self.clone();
        let truncations_done = self.0.state.borrow().truncations_done;
        async move {
            let background = &log.0.store.background;
            if background.has_live_writes() && log.bytes_after(offsets.start) > MAX_TAIL_BYTES {
                max_bytes = max_bytes.min(slice_bytes);
                background.pace(max_bytes).await;
                finish_read(&log.0, truncations_done, offsets.start, Ok(()))?;
            }
            log.read(offsets, max_bytes).await
        }
    }

    /// Roughly how many stored bytes follow the offset. The count stops soon after [`MAX_TAIL_BYTES`].
    fn bytes_after(&self, offset: Offset) -> usize {
        let mut bytes = 0;
        for segment in self.0.state.borrow().segments.iter().rev().take_while(|segment| segment.end > offset) {
            let share = segment.end.past(offset) as f64 / segment.end.past(segment.base).max(1) as f64;
            bytes += (segment.len as f64 * share.min(1.0)) as usize;
            if bytes > MAX_TAIL_BYTES {
                break;
            }
        }
        bytes
    }

    /// Like [`read`](Self::read), but always from the files. So it does not return queued batches. It gives way to live
    /// writes.
    pub async fn read_stored(&self, offsets: Range<Offset>, max_bytes: usize) -> Result<Vec<Batch>, ReadError> {
        let bytes = max_bytes.min(self.bytes_after(offsets.start));
        let scan = async {
            let _permit = self.0.store.read_permits.acquire().await;
            self.scan(offsets, max_bytes).await
        };
        self.0.store.background.run(bytes, scan).await
    }

    async fn scan(&self, offsets: Range<Offset>, max_bytes: usize) -> Result<Vec<Batch>, ReadError> {
        let log = &self.0;
        let from = offsets.start;
        let truncations_done = log.state.borrow().truncations_done;
        let _rename_guard = log.rename_lock.read().await;
        finish_read(log, truncations_done, from, Ok(()))?;
        let (files, len, extra_bytes, start) = {
            let state = &mut *log.state.borrow_mut();
            let Some(segment) = state.segments.get(state.segments.partition_point(|segment| segment.end <= from))
            else {
                return Ok(Vec::new());
            };
            let resumed = state.resume_points.take(segment.files(), from);
            let start = resumed.ok_or_else(|| IndexSearch::begin(segment, move |boundary| boundary.offset <= from));
            let extra_bytes = if resumed.is_some() { 0 } else { state.config.index_interval_bytes as usize };
            (segment.files(), segment.len, extra_bytes, start)
        };
        let mut boundary = match start {
            Ok(boundary) => boundary,
            Err(search) => search.finish(log).await.boundary,
        };
        let mut scanner = Scanner::new(log, files, boundary, len, max_bytes + extra_bytes);
        let mut batches = Vec::new();
        let mut total = 0;
        let mut outcome = Ok(());
        while batches.is_empty() || scanner.has_buffered() {
            let batch = match next_verified(log, &mut scanner).await {
                Ok(Some(batch)) => batch.clipped(&offsets),
                Ok(None) => break,
                // Return the good batches before the error. The next read reports the error.
                Err(_) if !batches.is_empty() => break,
                Err(error) => {
                    outcome = Err(error);
                    break;
                }
            };
            if batch.header.end_offset() > from {
                total += batch.bytes.len();
                if batch.header.end_offset() > offsets.end || (total > max_bytes && !batches.is_empty()) {
                    break;
                }
                batches.push(batch);
            }
            boundary = scanner.boundary;
        }
        finish_read(log, truncations_done, from, outcome)?;
        log.state.borrow_mut().resume_points.put(files, boundary);
        Ok(batches)
    }
}

/// Returns the scanner's next batch, after checking its leader epoch against the epoch table. The batch's CRC does not
/// cover the epoch.
pub(super) async fn next_verified(log: &LogInner, scanner: &mut Scanner<'_>) -> Result<Option<Batch>, ScanError> {
    let offset = scanner.boundary.offset;
    let Some(batch) = scanner.next().await? else { return Ok(None) };
    let state = log.state.borrow();
    let header = &batch.header;
    let last = Offset(header.end_offset().0 - 1);
    if last >= state.log_metadata.start && state.log_metadata.epochs.at(last) != Some(header.leader_epoch) {
        let detail = format!("in {:?}, a batch has the unexpected leader epoch {}", log.directory, header.leader_epoch);
        return Err(ScanError::Damaged(Damage { offset, detail }));
    }
    Ok(Some(batch))
}

/// Turns the outcome of a scan into the result of a read, and records and reports any damage.
///
/// A read that overlapped a truncation or a deletion may have seen arbitrary bytes. So its batches and its errors are
/// both discarded, and the result is [`ReadError::Moved`].
pub(super) fn finish_read<T>(
    log: &Rc<LogInner>,
    truncations_done: u64,
    from: Offset,
    outcome: Result<T, ScanError>,
) -> Result<T, ReadError> {
    let is_stale = {
        let state = log.state.borrow();
        state.truncations_requested != truncations_done || from < state.log_metadata.start || state.stopped
    };
    match outcome {
        _ if is_stale => Err(ReadError::Moved),
        Ok(value) => Ok(value),
        Err(ScanError::Disk(error)) => Err(ReadError::Disk(error)),
        Err(ScanError::Damaged(damage)) => {
            {
                let state = &mut *log.state.borrow_mut();
                let earliest = state
                    .damaged_at
                    .filter(|&at| at >= state.log_metadata.start)
                    .map_or(damage.offset, |at| at.min(damage.offset));
                let damaged_at = Some(earliest.max(state.log_metadata.start));
                state.sync_requested |= std::mem::replace(&mut state.damaged_at, damaged_at) != damaged_at;
            }
            super::syncer::wake(log);
            (log.report)(Report::Damaged(damage.clone()));
            Err(ReadError::Damaged(damage))
        }
    }
}
