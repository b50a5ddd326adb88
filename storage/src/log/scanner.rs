//! Reads a segment's batches in order and checks each one. Every read of a segment file goes through this module.

use std::rc::Rc;

use abreast_record::{BatchError, BatchHeader, LeaderEpoch, Offset};
use bytes::Bytes;

use super::index::Boundary;
use super::segment::SegmentFiles;
use super::{Batch, LogInner};
use crate::disk::{DiskFile, OpenMode};
use crate::error::IoContext;
use crate::{Damage, StorageError};

/// Why a scan stopped: the segment is damaged, or the disk returned an error.
#[derive(Debug)]
pub(super) enum ScanError {
    Damaged(Damage),
    Disk(StorageError),
}

/// A cursor over the batches of one segment file. It checks each batch's CRC and base offset, and that the leader epoch
/// never decreases.
pub(super) struct Scanner<'a> {
    log: &'a LogInner,
    files: SegmentFiles,
    file: Option<Rc<dyn DiskFile>>,
    /// The boundary after the last batch returned.
    pub boundary: Boundary,
    end_position: u64,
    read_len: usize,
    buffer: Bytes,
    last_epoch: Option<LeaderEpoch>,
    has_gaps: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(
        log: &'a LogInner,
        files: SegmentFiles,
        from: Boundary,
        end_position: u64,
        read_len: usize,
    ) -> Scanner<'a> {
        let has_gaps = log.state.borrow().has_gaps;
        Scanner {
            log,
            files,
            file: None,
            boundary: from,
            end_position,
            read_len,
            buffer: Bytes::new(),
            last_epoch: None,
            has_gaps,
        }
    }

    pub fn with_min_epoch(mut self, epoch: Option<LeaderEpoch>) -> Scanner<'a> {
        self.last_epoch = epoch;
        self
    }

    /// Whether the next batch is already in the buffer.
    pub fn has_buffered(&self) -> bool {
        BatchHeader::parse(&self.buffer).is_ok_and(|header| header.len <= self.buffer.len())
    }

    pub async fn next(&mut self) -> Result<Option<Batch>, ScanError> {
        if self.boundary.position >= self.end_position {
            return Ok(None);
        }
        let header = loop {
            match BatchHeader::parse_checked(&self.buffer) {
                Ok(header) => break header,
                Err(error @ BatchError::Incomplete { needed, .. }) => {
                    self.fill(needed).await?;
                    if self.buffer.len() < needed {
                        return Err(self.damaged(error));
                    }
                }
                Err(error) => return Err(self.damaged(error)),
            }
        };
        if !self.follows(&header) {
            return Err(self.damaged(format!("the next batch has the unexpected base offset {}", header.base_offset)));
        }
        if Some(header.leader_epoch) < self.last_epoch {
            return Err(self.damaged(format!("the leader epoch decreases to {}", header.leader_epoch)));
        }
        self.last_epoch = Some(header.leader_epoch);
        self.boundary = self.boundary.after(&header);
        Ok(Some(Batch { header, bytes: self.buffer.split_to(header.len) }))
    }

    fn follows(&self, batch: &BatchHeader) -> bool {
        const MAX_OFFSET: Offset = Offset(i64::MAX as u64);
        let expected = self.boundary.offset;
        // If a log was reset to an offset inside a batch, its first segment starts with the whole of that batch.
        let straddles = self.boundary.position == 0 && batch.base_offset < expected && batch.end_offset() > expected;
        batch.base_offset == expected
            || straddles
            || (self.has_gaps && (expected..MAX_OFFSET).contains(&batch.base_offset))
    }

    async fn fill(&mut self, needed: usize) -> Result<(), ScanError> {
        let file = match &self.file {
            Some(file) => file.clone(),
            None => match self.files.open(self.log, OpenMode::Existing).await {
                Ok(file) => self.file.insert(file).clone(),
                Err(error) if error.is_not_found() => return Err(self.damaged("the file is missing")),
                Err(error) => return Err(ScanError::Disk(error)),
            },
        };
        let len = (needed.max(self.read_len) as u64).min(self.end_position - self.boundary.position);
        self.buffer = match file.read(self.boundary.position, len as usize).await {
            // The kernel returns EIO for an unreadable sector.
            Err(error) if error.raw_os_error() == Some(libc::EIO) => return Err(self.damaged(error)),
            other => other.context("read", self.files.path(self.log)).map_err(ScanError::Disk)?,
        };
        Ok(())
    }

    fn damaged(&self, problem: impl std::fmt::Display) -> ScanError {
        let detail = format!("{:?} at byte {}: {problem}", self.files.path(self.log), self.boundary.position);
        ScanError::Damaged(Damage { offset: self.boundary.offset, detail })
    }
}
