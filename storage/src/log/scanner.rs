//! Reads a segment's batches in order and checks each one. Every byte that leaves a segment file passes here.

use std::rc::Rc;

use abreast_record::{BatchError, BatchHeader, LeaderEpoch, Offset};
use bytes::Bytes;

use super::index::Point;
use super::segment::SegmentFiles;
use super::{Batch, Shared};
use crate::disk::{DiskFile, Open};
use crate::error::Context;
use crate::{Damage, StorageError};

#[derive(Debug)]
pub(super) enum ScanError {
    Damaged(Damage),
    Disk(StorageError),
}

pub(super) struct Scanner<'a> {
    log: &'a Shared,
    files: SegmentFiles,
    file: Option<Rc<dyn DiskFile>>,
    /// The boundary after the last batch returned.
    pub point: Point,
    end_position: u64,
    read_len: usize,
    buffer: Bytes,
    last_epoch: Option<LeaderEpoch>,
    gaps: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(log: &'a Shared, files: SegmentFiles, from: Point, end_position: u64, read_len: usize) -> Scanner<'a> {
        let gaps = log.state.borrow().gaps;
        Scanner {
            log,
            files,
            file: None,
            point: from,
            end_position,
            read_len,
            buffer: Bytes::new(),
            last_epoch: None,
            gaps,
        }
    }

    pub fn not_before_epoch(mut self, epoch: Option<LeaderEpoch>) -> Scanner<'a> {
        self.last_epoch = epoch;
        self
    }

    /// Whether the next batch can be had without another read.
    pub fn has_buffered(&self) -> bool {
        BatchHeader::parse(&self.buffer).is_ok_and(|header| header.len <= self.buffer.len())
    }

    pub async fn next(&mut self) -> Result<Option<Batch>, ScanError> {
        if self.point.position >= self.end_position {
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
            return Err(self.damaged(format!("the next batch claims offset {}", header.base_offset)));
        }
        if Some(header.leader_epoch) < self.last_epoch {
            return Err(self.damaged(format!("the leader epoch falls to {}", header.leader_epoch)));
        }
        self.last_epoch = Some(header.leader_epoch);
        self.point = self.point.after(&header);
        Ok(Some(Batch { header, bytes: self.buffer.split_to(header.len) }))
    }

    fn follows(&self, batch: &BatchHeader) -> bool {
        const LARGEST: Offset = Offset(i64::MAX as u64);
        let expected = self.point.offset;
        // A log that was reset into the middle of a batch starts with the whole of that batch.
        let straddles = self.point.position == 0 && batch.base_offset < expected && batch.end_offset() > expected;
        batch.base_offset == expected || straddles || (self.gaps && (expected..LARGEST).contains(&batch.base_offset))
    }

    async fn fill(&mut self, needed: usize) -> Result<(), ScanError> {
        let file = match &self.file {
            Some(file) => file.clone(),
            None => match self.files.open(self.log, Open::Existing).await {
                Ok(file) => self.file.insert(file).clone(),
                Err(error) if error.is_not_found() => return Err(self.damaged("the file is gone")),
                Err(error) => return Err(ScanError::Disk(error)),
            },
        };
        let len = (needed.max(self.read_len) as u64).min(self.end_position - self.point.position);
        self.buffer = match file.read(self.point.position, len as usize).await {
            // What the kernel says of an unreadable sector.
            Err(error) if error.raw_os_error() == Some(libc::EIO) => return Err(self.damaged(error)),
            other => other.doing("read", self.files.path(self.log)).map_err(ScanError::Disk)?,
        };
        Ok(())
    }

    fn damaged(&self, problem: impl std::fmt::Display) -> ScanError {
        let detail = format!("{:?} at byte {}: {problem}", self.files.path(self.log), self.point.position);
        ScanError::Damaged(Damage { offset: self.point.offset, detail })
    }
}
