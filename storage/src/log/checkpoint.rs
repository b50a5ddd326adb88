//! The two files that let a restart skip most of a log.
//!
//! The *checkpoint* has the log's start offset and the offset up to which the log is synced. A bad batch before the
//! synced offset is damage, and a bad batch after it is a torn write. The file is overwritten in place, which needs
//! no free space on most file systems, and holds two copies in separate sectors.
//!
//! The *summary* has everything that a scan of the log would find, up to an offset that is synced. If the summary is
//! lost, that scan rebuilds it.
//!
//! Either file can be rebuilt, so an I/O error on it costs a warning and does not stop the log.

use abreast_record::Offset;
use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::LogInner;
use super::compaction::CleanerCheckpoints;
use super::segment::Segment;
use crate::disk::OpenMode;
use crate::error::{IoContext, ignore_not_found};
use crate::{FIRST_FORMAT, LogMetadata, NEWEST_FORMAT, StorageError, sealed};

pub(super) const CHECKPOINT_FILE: &str = "checkpoint";
pub(super) const SUMMARY_FILE: &str = "summary";
const COPY_LEN: usize = 512;
const MAX_SUMMARY_LEN: u64 = 256 << 20;

/// The contents of a log's checkpoint file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Checkpoint {
    pub start: Offset,
    pub synced: Offset,
    pub high_watermark: Offset,
    /// A batch has been appended with a gap in the offsets before it. While this is false, a gap counts as damage.
    pub has_gaps: bool,
    /// The log's owner has acknowledged only synced records.
    pub strict: bool,
    /// The offset of damage that a read found. Recovery does not scan the part of the log that the summary covers, so
    /// it would not find the damage again.
    pub damaged_at: Option<Offset>,
    /// The offset range of a swap in progress. Compaction may or may not have replaced the segments in this range.
    pub swap_range: Option<(Offset, Offset)>,
    pub cleaner_checkpoints: CleanerCheckpoints,
}

impl Checkpoint {
    fn encode(&self) -> Bytes {
        let mut copy = Vec::with_capacity(COPY_LEN);
        copy.put_u32(FIRST_FORMAT);
        [self.start, self.synced, self.high_watermark].iter().for_each(|offset| copy.put_u64(offset.0));
        copy.extend([u8::from(self.has_gaps), u8::from(self.strict)]);
        copy.put_u64(self.damaged_at.map_or(0, |at| at.0 + 1));
        let (base, end) = self.swap_range.unwrap_or_default();
        [base, end].iter().for_each(|offset| copy.put_u64(offset.0));
        self.cleaner_checkpoints.encode(&mut copy);
        copy.resize(COPY_LEN - 4, 0);
        copy.put_u32(abreast_record::crc32c(&copy));
        copy.repeat(2).into()
    }

    fn parse(copy: &[u8]) -> Option<(u32, Checkpoint)> {
        let (mut fields, &crc) = copy.split_last_chunk()?;
        (abreast_record::crc32c(fields) == u32::from_be_bytes(crc)).then(|| {
            let version = fields.get_u32();
            let [start, synced, high_watermark] = [(); 3].map(|()| Offset(fields.get_u64()));
            let has_gaps = fields.get_u8() != 0;
            let strict = fields.get_u8() != 0;
            let damaged_at = fields.get_u64().checked_sub(1).map(Offset);
            let swap_range =
                Some((Offset(fields.get_u64()), Offset(fields.get_u64()))).filter(|(base, end)| base < end);
            let cleaner_checkpoints = CleanerCheckpoints::decode(&mut fields);
            (
                version,
                Checkpoint {
                    start,
                    synced,
                    high_watermark,
                    has_gaps,
                    strict,
                    damaged_at,
                    swap_range,
                    cleaner_checkpoints,
                },
            )
        })
    }

    /// Reads the first valid copy. The copies differ only if the last write was never synced, and nothing relies on an
    /// unsynced checkpoint, so either copy is correct.
    pub async fn read(log: &LogInner) -> Result<Option<Checkpoint>, StorageError> {
        let path = log.directory.join(CHECKPOINT_FILE);
        let Some(bytes) = read_file(log, CHECKPOINT_FILE, 2 * COPY_LEN as u64).await else { return Ok(None) };
        match bytes.chunks_exact(COPY_LEN).find_map(Checkpoint::parse) {
            Some((found, _)) if found > NEWEST_FORMAT => Err(StorageError::NewerFormat { path, found }),
            found => Ok(found.map(|(_, checkpoint)| checkpoint)),
        }
    }

    /// Writes the checkpoint. Retention needs a durable checkpoint before it can free any space, so such a write may use
    /// the node's reserve. That is necessary on a copy-on-write file system, where overwriting takes new blocks.
    pub async fn write(&self, log: &LogInner, durably: bool) -> Result<(), StorageError> {
        match (self.write_without_reserve(log, durably).await, log.store.reserve.get().cloned()) {
            (Err(error), Some(reserve)) if error.is_disk_full() && durably => {
                let path = log.directory.join(CHECKPOINT_FILE);
                let bytes = self.encode();
                log.store.close_file(log.checkpoint_key);
                let writing = move || reserve.retry_if_disk_full(|| sealed::replace(&path, &bytes));
                tokio::task::spawn_blocking(writing).await.expect("writing a file never panics")
            }
            (outcome, _) => outcome,
        }
    }

    /// Overwrites the file. After an I/O error it writes a new file instead, which gets other blocks.
    pub async fn write_without_reserve(&self, log: &LogInner, durably: bool) -> Result<(), StorageError> {
        let path = log.directory.join(CHECKPOINT_FILE);
        let overwrite = async {
            let file = log.store.file(log.checkpoint_key, OpenMode::OrCreate, || path.clone()).await?;
            log.store.demote_file(log.checkpoint_key);
            file.clone().write(0, vec![self.encode()]).await.context("write", &path)?;
            if durably { file.sync().await.context("sync", &path) } else { Ok(()) }
        };
        match overwrite.await {
            Err(error) if !error.is_disk_full() => log.warn(&error, "the checkpoint is written to a new file"),
            outcome => return outcome,
        }
        log.store.close_file(log.checkpoint_key);
        replace_file(log, CHECKPOINT_FILE, self.encode()).await?;
        super::syncer::sync_directory(log).await
    }
}

/// The contents of a log's summary file: a snapshot of the log's metadata and segments.
#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    #[serde(rename = "ledger")]
    pub log_metadata: LogMetadata,
    pub segments: Vec<Segment>,
}

impl Summary {
    /// Returns `None` if the summary is missing, unreadable or damaged.
    pub async fn read(log: &LogInner, len: u64) -> Result<Option<Summary>, StorageError> {
        let Some(bytes) = read_file(log, SUMMARY_FILE, len.min(MAX_SUMMARY_LEN)).await else { return Ok(None) };
        match sealed::decode(&bytes, &log.directory.join(SUMMARY_FILE)) {
            Err(StorageError::Corrupt { .. }) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Replaces the summary atomically. Until the directory is synced, a power cut can bring back the previous summary.
    pub async fn write(&self, log: &LogInner) -> Result<(), StorageError> {
        replace_file(log, SUMMARY_FILE, sealed::encode(self.log_metadata.format(), self).into()).await
    }

    pub async fn remove(log: &LogInner) -> Result<(), StorageError> {
        let path = log.directory.join(SUMMARY_FILE);
        ignore_not_found(log.store.disk.remove_file(path.clone()).await.context("remove", path)).map(drop)
    }
}

/// Replaces one of the log's files atomically. The caller must sync the directory to make that durable.
async fn replace_file(log: &LogInner, name: &str, bytes: Bytes) -> Result<(), StorageError> {
    let disk = &log.store.disk;
    let path = log.directory.join(name);
    let temporary = path.with_extension("new");
    ignore_not_found(disk.remove_file(temporary.clone()).await.context("remove", &temporary))?;
    let file = disk.open(temporary.clone(), OpenMode::OrCreate).await.context("create", &temporary)?;
    file.clone().write(0, vec![bytes]).await.context("write", &temporary)?;
    file.sync().await.context("sync", &temporary)?;
    disk.rename(temporary, path.clone()).await.context("replace", path)
}

/// Returns `None` if the file is missing or cannot be read.
async fn read_file(log: &LogInner, name: &str, len: u64) -> Option<Bytes> {
    let path = log.directory.join(name);
    let reading = async { log.store.disk.open(path.clone(), OpenMode::Existing).await?.read(0, len as usize).await };
    let outcome = ignore_not_found(reading.await.context("read", &path));
    outcome.inspect_err(|error| log.warn(error, "the file is rebuilt from the segments")).ok()?
}
