//! Reading batches back, from the tail cache or from a segment.

use std::ops::Range;
use std::rc::Rc;

use abreast_record::Offset;

use super::index::{Point, Search};
use super::scanner::{ScanError, Scanner};
use super::segment::SegmentFiles;
use super::{Batch, Log, Report, Shared};
use crate::{Damage, StorageError};

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("the records were deleted or cut during the read")]
    Moved,
    /// The log's owner is told as well.
    #[error(transparent)]
    Damaged(Damage),
    #[error(transparent)]
    Disk(StorageError),
}

/// Where the last few reads ended, which spares a reader that goes straight on the search of the index.
#[derive(Default)]
pub(super) struct ResumePoints(Vec<(SegmentFiles, Point)>);

impl ResumePoints {
    fn take(&mut self, files: SegmentFiles, from: Offset) -> Option<Point> {
        let found = self.0.iter().position(|&(known, point)| known == files && point.offset == from)?;
        Some(self.0.remove(found).1)
    }

    fn put(&mut self, files: SegmentFiles, point: Point) {
        if self.0.len() >= 8 {
            self.0.remove(0);
        }
        self.0.push((files, point));
    }
}

impl Log {
    /// Like [`read`](Self::read), if memory holds the answer.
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

    /// Whole batches from the one that holds `offsets.start`, none reaching past `offsets.end`. They come to at most
    /// `max_bytes`, except that the first is returned whatever its size. Queued batches count as part of the log.
    /// A cut that is asked for after this call fails the read.
    pub fn read(
        &self,
        offsets: Range<Offset>,
        max_bytes: usize,
    ) -> impl Future<Output = Result<Vec<Batch>, ReadError>> + use<> {
        let (log, cuts) = (self.clone(), self.0.state.borrow().cuts_done);
        async move {
            let _slot = log.0.store.reads.acquire().await;
            conclude(&log.0, cuts, offsets.start, Ok(()))?;
            match log.read_cached(offsets.clone(), max_bytes) {
                Some(batches) => Ok(batches),
                None => log.scan(offsets, max_bytes).await,
            }
        }
    }

    /// Like [`read`](Self::read), but always from the files, and so only of what is written.
    pub async fn read_stored(&self, offsets: Range<Offset>, max_bytes: usize) -> Result<Vec<Batch>, ReadError> {
        let _slot = self.0.store.reads.acquire().await;
        self.scan(offsets, max_bytes).await
    }

    async fn scan(&self, offsets: Range<Offset>, max_bytes: usize) -> Result<Vec<Batch>, ReadError> {
        let (log, from) = (&self.0, offsets.start);
        let cuts = log.state.borrow().cuts_done;
        let _layout = log.layout.read().await;
        conclude(log, cuts, from, Ok(()))?;
        let (files, len, slack, start) = {
            let state = &mut *log.state.borrow_mut();
            let Some(segment) = state.segments.get(state.segments.partition_point(|segment| segment.end <= from))
            else {
                return Ok(Vec::new());
            };
            let resumed = state.resume_points.take(segment.files(), from);
            let start = resumed.ok_or_else(|| Search::begin(segment, move |point| point.offset <= from));
            let slack = if resumed.is_some() { 0 } else { state.config.index_interval_bytes as usize };
            (segment.files(), segment.len, slack, start)
        };
        let mut point = match start {
            Ok(point) => point,
            Err(search) => search.finish(log).await.point,
        };
        let mut scanner = Scanner::new(log, files, point, len, max_bytes + slack);
        let (mut batches, mut total) = (Vec::new(), 0);
        let mut outcome = Ok(());
        while batches.is_empty() || scanner.has_buffered() {
            let batch = match next_verified(log, &mut scanner).await {
                Ok(Some(batch)) => batch.clipped(&offsets),
                Ok(None) => break,
                // What came before the damage is good. The next read reports it.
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
            point = scanner.point;
        }
        conclude(log, cuts, from, outcome)?;
        log.state.borrow_mut().resume_points.put(files, point);
        Ok(batches)
    }
}

/// Also checks the batch's leader epoch, which its CRC does not cover, against the epoch table.
pub(super) async fn next_verified(log: &Shared, scanner: &mut Scanner<'_>) -> Result<Option<Batch>, ScanError> {
    let offset = scanner.point.offset;
    let Some(batch) = scanner.next().await? else { return Ok(None) };
    let (state, header) = (log.state.borrow(), &batch.header);
    let last = Offset(header.end_offset().0 - 1);
    if last >= state.log_metadata.start && state.log_metadata.epochs.at(last) != Some(header.leader_epoch) {
        let detail = format!("in {:?}, a batch claims leader epoch {}", log.directory, header.leader_epoch);
        return Err(ScanError::Damaged(Damage { offset, detail }));
    }
    Ok(Some(batch))
}

/// A read that overlapped a cut or a deletion may have seen anything, so neither its bytes nor its errors count.
pub(super) fn conclude<T>(
    log: &Rc<Shared>,
    cuts_done: u64,
    from: Offset,
    outcome: Result<T, ScanError>,
) -> Result<T, ReadError> {
    let moved = {
        let state = log.state.borrow();
        state.cuts_asked != cuts_done || from < state.log_metadata.start || state.ended
    };
    match outcome {
        _ if moved => Err(ReadError::Moved),
        Ok(value) => Ok(value),
        Err(ScanError::Disk(error)) => Err(ReadError::Disk(error)),
        Err(ScanError::Damaged(damage)) => {
            {
                let state = &mut *log.state.borrow_mut();
                let earliest = state
                    .damaged_at
                    .filter(|&at| at >= state.log_metadata.start)
                    .map_or(damage.offset, |at| at.min(damage.offset));
                let noted = Some(earliest.max(state.log_metadata.start));
                state.sync_wanted |= std::mem::replace(&mut state.damaged_at, noted) != noted;
            }
            super::syncer::wake(log);
            (log.report)(Report::Damaged(damage.clone()));
            Err(ReadError::Damaged(damage))
        }
    }
}
