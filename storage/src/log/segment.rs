//! One segment: a file of batches laid end to end, and its index.
//!
//! A segment is named for the offset at which the one before it ended. So a missing segment, or one that lost its
//! tail, shows as a break in the names even where there are gaps between batches.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use abreast_record::{BatchHeader, Offset};
use serde::{Deserialize, Serialize};

use super::index::{Index, Point};
use super::{LogConfig, Shared};
use crate::disk::{DiskFile, Open};
use crate::error::{Context, optional};
use crate::store::FileKey;
use crate::{StorageError, Store};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Segment {
    pub base: Offset,
    pub end: Offset,
    pub len: u64,
    pub max_timestamp: i64,
    pub created: i64,
    pub index: Index,
    #[serde(skip)]
    pub key: FileKey,
    #[serde(skip)]
    pub reserved: u64,
    #[serde(skip)]
    pub dirty: bool,
}

/// What it takes to open a segment's files, without borrowing the log's state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct SegmentFiles {
    pub base: Offset,
    key: FileKey,
    index_key: FileKey,
}

impl Segment {
    pub fn new(store: &Store, base: Offset, created: i64) -> Segment {
        let (index, key) = (Index::default(), FileKey::default());
        Segment { base, end: base, len: 0, max_timestamp: -1, created, index, key, reserved: 0, dirty: true }
            .keyed(store)
    }

    pub fn keyed(mut self, store: &Store) -> Segment {
        (self.key, self.index.key) = (store.new_key(), store.new_key());
        self
    }

    pub fn files(&self) -> SegmentFiles {
        SegmentFiles { base: self.base, key: self.key, index_key: self.index.key }
    }

    pub fn start_point(&self) -> Point {
        Point { offset: self.base, position: 0, max_timestamp: -1 }
    }

    pub fn end_point(&self) -> Point {
        Point { offset: self.end, position: self.len, max_timestamp: self.max_timestamp }
    }

    pub fn record(&mut self, batch: &BatchHeader, config: &LogConfig) {
        self.index.offer(self.end_point(), config.index_interval_bytes);
        self.move_end(self.end_point().after(batch));
    }

    pub fn move_end(&mut self, point: Point) {
        (self.end, self.len, self.max_timestamp) = (point.offset, point.position, point.max_timestamp);
        self.dirty = true;
    }

    /// The time of its newest record, or of the segment itself if no record has a timestamp.
    pub fn newest(&self) -> i64 {
        if self.max_timestamp < 0 { self.created } else { self.max_timestamp }
    }

    pub fn age(&self, now_millis: i64) -> Duration {
        elapsed(self.newest(), now_millis)
    }

    /// Whether a batch of `len` bytes belongs in a new segment.
    pub fn must_roll(&self, len: usize, config: &LogConfig, now_millis: i64) -> bool {
        self.len > 0
            && (self.len + len as u64 > config.segment_bytes || elapsed(self.created, now_millis) > config.segment_age)
    }

    pub fn close(&self, store: &Store) {
        store.close_file(self.key);
        store.close_file(self.key.twin());
        store.close_file(self.index.key);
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

pub(super) fn base_of(name: &str) -> Option<Offset> {
    let digits = name.strip_suffix(".log").filter(|digits| digits.len() == 20 && !digits.starts_with('+'))?;
    digits.parse().ok().map(Offset)
}

/// The removal is durable only once the directory is synced.
pub(super) async fn remove(log: &Shared, base: Offset) -> Result<(), StorageError> {
    for path in [log.directory.join(index_name(base)), log_path(&log.directory, base)] {
        optional(log.store.disk.remove_file(path.clone()).await.doing("remove", path))?;
    }
    Ok(())
}

impl SegmentFiles {
    pub fn path(self, log: &Shared) -> PathBuf {
        log_path(&log.directory, self.base)
    }

    pub async fn open(self, log: &Shared, how: Open) -> Result<Rc<dyn DiskFile>, StorageError> {
        log.store.file(self.key, how, || self.path(log)).await
    }

    pub async fn open_direct(self, log: &Shared) -> Result<Rc<dyn DiskFile>, StorageError> {
        log.store.file(self.key.twin(), Open::Direct, || self.path(log)).await
    }

    pub fn index_path(self, log: &Shared) -> PathBuf {
        log.directory.join(index_name(self.base))
    }

    pub async fn open_index(self, log: &Shared, how: Open) -> Result<Rc<dyn DiskFile>, StorageError> {
        log.store.file(self.index_key, how, || self.index_path(log)).await
    }
}
