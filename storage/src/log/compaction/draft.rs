//! The file in which a compacted segment takes shape. Until it is renamed it counts for nothing.

use std::io::ErrorKind;
use std::rc::Rc;

use crate::disk::{DiskFile, Open};
use crate::error::{Context, optional};
use crate::log::Shared;
use crate::log::segment::Segment;
use crate::{Batch, StorageError};

pub(super) const DRAFT: &str = "compacting";
/// It is synced in steps of this size, so that no other sync queues behind the whole of it.
const SYNC_BYTES: u64 = 16 << 20;

pub(super) struct Draft<'a> {
    log: &'a Shared,
    file: Rc<dyn DiskFile>,
    segment: Segment,
}

impl<'a> Draft<'a> {
    pub async fn begin(log: &'a Shared, first: &Segment) -> Result<Draft<'a>, StorageError> {
        Draft::discard(log).await?;
        let path = log.directory.join(DRAFT);
        let file = log.store.disk.open(path.clone(), Open::OrCreate).await.doing("create", path)?;
        Ok(Draft { log, file, segment: Segment::new(&log.store, first.base, first.created) })
    }

    pub async fn discard(log: &Shared) -> Result<(), StorageError> {
        let path = log.directory.join(DRAFT);
        optional(log.store.disk.remove_file(path.clone()).await.doing("remove", path)).map(drop)
    }

    pub fn len(&self) -> u64 {
        self.segment.len
    }

    /// A small draft takes even a full segment, which is likely to shrink as well.
    pub fn has_room_for(&self, segment: &Segment) -> bool {
        let room = self.log.state.borrow().config.segment_bytes;
        self.len() + segment.len <= room || self.len() <= room / 4
    }

    pub async fn append(&mut self, batches: Vec<Batch>) -> Result<(), StorageError> {
        let (position, config) = (self.len(), self.log.state.borrow().config);
        batches.iter().for_each(|batch| self.segment.record(&batch.header, &config));
        let written = match u32::try_from(self.len()) {
            _ if batches.is_empty() => return Ok(()),
            Ok(_) => self.file.clone().write(position, batches.into_iter().map(|batch| batch.bytes).collect()).await,
            // Records can compress worse than their producer had them, and an index has 32 bits for a position.
            Err(_) => Err(ErrorKind::QuotaExceeded.into()),
        };
        written.doing("write", self.log.directory.join(DRAFT))?;
        if self.len() / SYNC_BYTES > position / SYNC_BYTES { self.sync().await } else { Ok(()) }
    }

    pub async fn finish(self, created: i64) -> Result<Segment, StorageError> {
        self.sync().await?;
        Ok(Segment { created, dirty: false, ..self.segment })
    }

    async fn sync(&self) -> Result<(), StorageError> {
        self.file.clone().sync().await.doing("sync", self.log.directory.join(DRAFT))
    }
}
