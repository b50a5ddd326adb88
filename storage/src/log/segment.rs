//! One segment: a file of consecutive batches, and its index.
//!
//! A segment's file is named after the end offset of the previous segment. So recovery can detect a missing or
//! shortened segment by comparing offsets with file names, even in a log that has gaps between batches.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use abreast_record::{BatchHeader, Offset};
use serde::{Deserialize, Serialize};

use super::index::{Boundary, Index};
use super::{LogConfig, LogInner};
use crate::disk::{DiskFile, OpenMode};
use crate::error::{IoContext, ignore_not_found};
use crate::store::FileKey;
use crate::{StorageError, Store};

/// The metadata of one segment. The summary stores it as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Segment {
    pub base: Offset,
    pub end: Offset,
    pub len: u64,
    pub max_timestamp: i64,
    /// When the segment was created or its first batch was written, in milliseconds since the Unix epoch.
    pub created: i64,
    pub index: Index,
    /// When a batch was last written to the segment, in milliseconds since the Unix epoch. Recovery takes it from the
    /// file's modification time, and only for a segment without timestamps.
    #[serde(skip)]
    pub last_written: i64,
    #[serde(skip)]
    pub key: FileKey,
    /// The file position up to which disk space is preallocated.
    #[serde(skip)]
    pub preallocated: u64,
    /// The file has changed since its last sync.
    #[serde(skip)]
    pub dirty: bool,
}

/// A handle that opens a segment's log file and index file without borrowing the log's state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct SegmentFiles {
    pub base: Offset,
    key: FileKey,
    index_key: FileKey,
}

impl Segment {
    pub fn new(store: &Store, base: Offset, created: i64) -> Segment {
        let index = Index::default();
        let key = FileKey::default();
        Segment {
            base,
            end: base,
            len: 0,
            max_timestamp: -1,
            created,
            last_written: created,
            index,
            key,
            preallocated: 0,
            dirty: true,
        }
        .with_file_keys(store)
    }

    pub fn with_file_keys(mut self, store: &Store) -> Segment {
        self.key = store.new_key();
        self.index.key = store.new_key();
        self
    }

    pub fn files(&self) -> SegmentFiles {
        SegmentFiles { base: self.base, key: self.key, index_key: self.index.key }
    }

    pub fn start_boundary(&self) -> Boundary {
        Boundary { offset: self.base, position: 0, max_timestamp: -1 }
    }

    pub fn end_boundary(&self) -> Boundary {
        Boundary { offset: self.end, position: self.len, max_timestamp: self.max_timestamp }
    }

    pub fn record(&mut self, batch: &BatchHeader, config: &LogConfig) {
        self.index.maybe_append(self.end_boundary(), config.index_interval_bytes);
        self.move_end(self.end_boundary().after(batch));
    }

    pub fn move_end(&mut self, boundary: Boundary) {
        self.end = boundary.offset;
        self.len = boundary.position;
        self.max_timestamp = boundary.max_timestamp;
        self.dirty = true;
    }

    /// The greatest timestamp in the segment, or the time of the last write if no record has a timestamp.
    pub fn newest_timestamp(&self) -> i64 {
        if self.max_timestamp < 0 { self.last_written } else { self.max_timestamp }
    }

    pub fn age(&self, now_millis: i64) -> Duration {
        elapsed(self.newest_timestamp(), now_millis)
    }

    /// Whether a batch of `len` bytes belongs in a new segment.
    pub fn must_roll(&self, len: usize, config: &LogConfig, now_millis: i64) -> bool {
        let is_too_old = || elapsed(self.created, now_millis) > jittered_age(config, (self.created, self.key));
        self.len > 0 && (self.len + len as u64 > config.segment_bytes || is_too_old())
    }

    pub fn close(&self, store: &Store) {
        store.close_file(self.key);
        store.close_file(self.key.for_direct_io());
        store.close_file(self.index.key);
    }
}

/// The greatest age of a segment. Its jitter comes from a hash of what identifies the segment, so it need not be stored.
fn jittered_age(config: &LogConfig, segment: impl Hash) -> Duration {
    match config.segment_jitter.min(config.segment_age).as_millis() as u64 {
        0 => config.segment_age,
        max => {
            let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(segment);
            config.segment_age - Duration::from_millis(hash % max)
        }
    }
}

pub(super) fn elapsed(from_millis: i64, to_millis: i64) -> Duration {
    Duration::from_millis(to_millis.saturating_sub(from_millis).max(0) as u64)
}

pub(super) fn now_millis() -> i64 {
    abreast_record::unix_millis(std::time::SystemTime::now())
}

pub(super) fn log_path(directory: &Path, base: Offset) -> PathBuf {
    directory.join(format!("{:020}.log", base.0))
}

pub(super) fn index_name(base: Offset) -> String {
    format!("{:020}.index", base.0)
}

pub(super) fn parse_base_offset(name: &str) -> Option<Offset> {
    let digits = name.strip_suffix(".log").filter(|digits| digits.len() == 20 && !digits.starts_with('+'))?;
    digits.parse().ok().map(Offset)
}

/// Removes a segment's files. The removal is durable only after the directory is synced.
pub(super) async fn remove(log: &LogInner, base: Offset) -> Result<(), StorageError> {
    for path in [log.directory.join(index_name(base)), log_path(&log.directory, base)] {
        ignore_not_found(log.store.disk.remove_file(path.clone()).await.context("remove", path))?;
    }
    Ok(())
}

impl SegmentFiles {
    pub fn path(self, log: &LogInner) -> PathBuf {
        log_path(&log.directory, self.base)
    }

    pub async fn open(self, log: &LogInner, mode: OpenMode) -> Result<Rc<dyn DiskFile>, StorageError> {
        log.store.file(self.key, mode, || self.path(log)).await
    }

    pub async fn open_direct(self, log: &LogInner) -> Result<Rc<dyn DiskFile>, StorageError> {
        log.store.file(self.key.for_direct_io(), OpenMode::Direct, || self.path(log)).await
    }

    pub fn index_path(self, log: &LogInner) -> PathBuf {
        log.directory.join(index_name(self.base))
    }

    pub async fn open_index(self, log: &LogInner, mode: OpenMode) -> Result<Rc<dyn DiskFile>, StorageError> {
        log.store.file(self.index_key, mode, || self.index_path(log)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jitter_spreads_the_ages_of_segments_below_the_limit() {
        let ages = |jitter| {
            let segment_age = Duration::from_millis(100);
            let config =
                LogConfig { segment_age, segment_jitter: Duration::from_millis(jitter), ..LogConfig::default() };
            let ages: Vec<_> = (0..2000).map(|segment| jittered_age(&config, segment).as_millis()).collect();
            (*ages.iter().min().unwrap(), *ages.iter().max().unwrap())
        };
        assert_eq!([ages(0), ages(30), ages(u64::MAX)], [(100, 100), (71, 100), (1, 100)]);
    }
}
