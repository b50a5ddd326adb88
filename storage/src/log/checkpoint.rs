//! The two files that let a restart skip most of a log.
//!
//! The *checkpoint* says where the log starts and how far it is synced: a bad batch before that point is damage, and
//! one after it is a torn tail. It is rewritten in place, which works on a full disk, as two copies in two sectors.
//! The *summary* holds all that a scan up to some synced point would find, and can be rebuilt by that scan.

use abreast_record::Offset;
use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::Shared;
use super::compaction::Marks;
use super::segment::Segment;
use crate::disk::Open;
use crate::error::{Context, optional};
use crate::{FIRST_FORMAT, LogMetadata, NEWEST_FORMAT, StorageError, sealed};

pub(super) const CHECKPOINT: &str = "checkpoint";
pub(super) const SUMMARY: &str = "summary";
const COPY_LEN: usize = 512;
const SUMMARY_MAX_LEN: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Checkpoint {
    pub start: Offset,
    pub synced: Offset,
    pub high_watermark: Offset,
    /// A batch has been appended past a gap. Until one has, a gap is damage.
    pub gaps: bool,
    /// Nothing unsynced has been acknowledged.
    pub strict: bool,
    /// Damage that a restart would not find again, because it lies before the summary's end.
    pub damaged_at: Option<Offset>,
    /// The offsets of segments that compaction may or may not have replaced.
    pub swapping: Option<(Offset, Offset)>,
    pub marks: Marks,
}

impl Checkpoint {
    fn encode(&self) -> Bytes {
        let mut copy = Vec::with_capacity(COPY_LEN);
        copy.put_u32(FIRST_FORMAT);
        [self.start, self.synced, self.high_watermark].iter().for_each(|offset| copy.put_u64(offset.0));
        copy.extend([u8::from(self.gaps), u8::from(self.strict)]);
        copy.put_u64(self.damaged_at.map_or(0, |at| at.0 + 1));
        let (base, end) = self.swapping.unwrap_or_default();
        [base, end].iter().for_each(|offset| copy.put_u64(offset.0));
        self.marks.put(&mut copy);
        copy.resize(COPY_LEN - 4, 0);
        copy.put_u32(abreast_record::crc32c(&copy));
        copy.repeat(2).into()
    }

    fn parse(copy: &[u8]) -> Option<(u32, Checkpoint)> {
        let (mut fields, &crc) = copy.split_last_chunk()?;
        (abreast_record::crc32c(fields) == u32::from_be_bytes(crc)).then(|| {
            let version = fields.get_u32();
            let [start, synced, high_watermark] = [(); 3].map(|()| Offset(fields.get_u64()));
            let (gaps, strict) = (fields.get_u8() != 0, fields.get_u8() != 0);
            let damaged_at = fields.get_u64().checked_sub(1).map(Offset);
            let swapping = Some((Offset(fields.get_u64()), Offset(fields.get_u64()))).filter(|(base, end)| base < end);
            let marks = Marks::take(&mut fields);
            (version, Checkpoint { start, synced, high_watermark, gaps, strict, damaged_at, swapping, marks })
        })
    }

    /// Either copy will do: one is older only if the newer write was never synced, and so never relied on.
    pub async fn read(log: &Shared) -> Result<Option<Checkpoint>, StorageError> {
        let path = log.directory.join(CHECKPOINT);
        let Some(bytes) = read_file(log, CHECKPOINT, 2 * COPY_LEN as u64).await? else { return Ok(None) };
        match bytes.chunks_exact(COPY_LEN).find_map(Checkpoint::parse) {
            Some((found, _)) if found > NEWEST_FORMAT => Err(StorageError::NewerFormat { path, found }),
            found => Ok(found.map(|(_, checkpoint)| checkpoint)),
        }
    }

    pub async fn write(&self, log: &Shared, durably: bool) -> Result<(), StorageError> {
        let path = log.directory.join(CHECKPOINT);
        let file = log.store.file(log.checkpoint_key, Open::OrCreate, || path.clone()).await?;
        file.clone().write(0, vec![self.encode()]).await.doing("write", &path)?;
        if durably { file.sync().await.doing("sync", &path) } else { Ok(()) }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    #[serde(rename = "ledger")]
    pub log_metadata: LogMetadata,
    pub segments: Vec<Segment>,
}

impl Summary {
    /// `None` if it is missing or damaged.
    pub async fn read(log: &Shared, len: u64) -> Result<Option<Summary>, StorageError> {
        let Some(bytes) = read_file(log, SUMMARY, len.min(SUMMARY_MAX_LEN)).await? else { return Ok(None) };
        match sealed::decode(&bytes, &log.directory.join(SUMMARY)) {
            Err(StorageError::Corrupt { .. }) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Atomic, but a power cut brings back the previous summary until the directory is synced.
    pub async fn write(&self, log: &Shared) -> Result<(), StorageError> {
        let (disk, path) = (&log.store.disk, log.directory.join(SUMMARY));
        let (draft, bytes) = (path.with_extension("new"), Bytes::from(sealed::encode(FIRST_FORMAT, self)));
        optional(disk.remove_file(draft.clone()).await.doing("remove", &draft))?;
        let file = disk.open(draft.clone(), Open::OrCreate).await.doing("create", &draft)?;
        file.clone().write(0, vec![bytes]).await.doing("write", &draft)?;
        file.sync().await.doing("sync", &draft)?;
        disk.rename(draft, path.clone()).await.doing("replace", path)
    }

    pub async fn remove(log: &Shared) -> Result<(), StorageError> {
        let path = log.directory.join(SUMMARY);
        optional(log.store.disk.remove_file(path.clone()).await.doing("remove", path)).map(drop)
    }
}

async fn read_file(log: &Shared, name: &str, len: u64) -> Result<Option<Bytes>, StorageError> {
    let path = log.directory.join(name);
    match optional(log.store.disk.open(path.clone(), Open::Existing).await.doing("open", &path))? {
        Some(file) => file.read(0, len as usize).await.doing("read", path).map(Some),
        None => Ok(None),
    }
}
