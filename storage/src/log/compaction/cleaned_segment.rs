//! The temporary file to which a compacted segment is written. The file is not part of the log until it is renamed.

use std::io::ErrorKind;
use std::rc::Rc;

use crate::disk::{DiskFile, OpenMode};
use crate::error::{IoContext, ignore_not_found};
use crate::log::LogInner;
use crate::log::segment::Segment;
use crate::{Batch, StorageError};

pub(super) const CLEANED_SEGMENT_FILE: &str = "compacting";
/// The file is synced each time it grows by this much, so that other syncs never wait behind one very large sync.
const SYNC_STEP_BYTES: u64 = 16 << 20;

/// A compacted segment that is being written. Call [`begin`](Self::begin), [`append`](Self::append) the batches to
/// keep, and then either [`finish`](Self::finish) it for the swap or [`discard`](Self::discard) it.
pub(super) struct CleanedSegment<'a> {
    log: &'a LogInner,
    file: Rc<dyn DiskFile>,
    segment: Segment,
}

impl<'a> CleanedSegment<'a> {
    pub async fn begin(log: &'a LogInner, first: &Segment) -> Result<CleanedSegment<'a>, StorageError> {
        CleanedSegment::discard(log).await?;
        let path = log.directory.join(CLEANED_SEGMENT_FILE);
        let file = log.store.disk.open(path.clone(), OpenMode::OrCreate).await.context("create", path)?;
        Ok(CleanedSegment { log, file, segment: Segment::new(&log.store, first.base, first.created) })
    }

    pub async fn discard(log: &LogInner) -> Result<(), StorageError> {
        let path = log.directory.join(CLEANED_SEGMENT_FILE);
        ignore_not_found(log.store.disk.remove_file(path.clone()).await.context("remove", path)).map(drop)
    }

    pub fn len(&self) -> u64 {
        self.segment.len
    }

    /// Whether `segment` may be merged into this one. While this one is small, even a full segment may, because
    /// compaction is likely to shrink that segment too.
    pub fn can_merge(&self, segment: &Segment) -> bool {
        let max_bytes = self.log.state.borrow().config.segment_bytes;
        self.len() + segment.len <= max_bytes || self.len() <= max_bytes / 4
    }

    pub async fn append(&mut self, batches: Vec<Batch>) -> Result<(), StorageError> {
        let position = self.len();
        let config = self.log.state.borrow().config;
        batches.iter().for_each(|batch| self.segment.record(&batch.header, &config));
        let written = match u32::try_from(self.len()) {
            _ if batches.is_empty() => return Ok(()),
            Ok(_) => self.file.clone().write(position, batches.into_iter().map(|batch| batch.bytes).collect()).await,
            // Recompressed records can be larger than the producer's original batch, and an index entry has only 32
            // bits for a file position.
            Err(_) => Err(ErrorKind::QuotaExceeded.into()),
        };
        written.context("write", self.log.directory.join(CLEANED_SEGMENT_FILE))?;
        if self.len() / SYNC_STEP_BYTES > position / SYNC_STEP_BYTES { self.sync().await } else { Ok(()) }
    }

    /// `last` is the last of the segments that this one replaces.
    pub async fn finish(self, last: &Segment) -> Result<Segment, StorageError> {
        self.sync().await?;
        // Compaction can remove every record that has a timestamp, and the remaining records then age from this time.
        let last_written = last.last_written.max(last.max_timestamp);
        Ok(Segment { created: last.created, last_written, dirty: false, ..self.segment })
    }

    async fn sync(&self) -> Result<(), StorageError> {
        self.file.clone().sync().await.context("sync", self.log.directory.join(CLEANED_SEGMENT_FILE))
    }
}
