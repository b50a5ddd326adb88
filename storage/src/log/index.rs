//! A segment's sparse index, which serves searches both by offset and by timestamp.
//!
//! Recent entries are in memory, and older entries are searched in the index file. Each entry in the file has a CRC. If
//! an entry fails its CRC, the search uses an earlier entry, so a damaged index causes a longer scan but never a wrong
//! result.

use abreast_record::{BatchHeader, Offset};
use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::LogInner;
use super::segment::{Segment, SegmentFiles};
use crate::disk::OpenMode;
use crate::store::FileKey;

pub(super) const ENTRY_LEN: u64 = 24;
/// Once a binary search has this many entries or fewer left, it reads them all at once.
const ENTRIES_PER_READ: u64 = 256;

/// A boundary between two batches of a segment. Each index entry is one boundary. None of the three fields ever
/// decreases from one boundary to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Boundary {
    /// The end offset of the previous batch.
    pub offset: Offset,
    pub position: u64,
    /// The greatest timestamp in the segment before this boundary.
    pub max_timestamp: i64,
}

impl Boundary {
    pub fn after(self, batch: &BatchHeader) -> Boundary {
        let max_timestamp = self.max_timestamp.max(batch.max_timestamp);
        Boundary { offset: batch.end_offset(), position: self.position + batch.len as u64, max_timestamp }
    }

    fn encode(self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_u64(self.offset.0);
        out.put_i64(self.max_timestamp);
        out.put_u32(self.position as u32);
        out.put_u32(abreast_record::crc32c(&out[start..]));
    }

    fn parse(bytes: &[u8]) -> Option<Boundary> {
        let mut bytes = bytes.get(..ENTRY_LEN as usize)?;
        let crc = abreast_record::crc32c(&bytes[..ENTRY_LEN as usize - 4]);
        let boundary = Boundary {
            offset: Offset(bytes.get_u64()),
            max_timestamp: bytes.get_i64(),
            position: bytes.get_u32().into(),
        };
        (bytes.get_u32() == crc).then_some(boundary)
    }
}

/// The in-memory part of a segment's index.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Index {
    /// How many entries at the start of the index file are valid.
    pub stored: u64,
    /// The entries that are not in the file yet.
    #[serde(skip)]
    recent: Vec<Boundary>,
    #[serde(skip)]
    last_position: u64,
    #[serde(skip)]
    pub key: FileKey,
}

impl Index {
    /// Adds an entry for `boundary` if it is at least `interval_bytes` after the last entry.
    pub fn maybe_append(&mut self, boundary: Boundary, interval_bytes: u64) {
        if boundary.position >= self.last_position + interval_bytes.max(1) {
            self.last_position = boundary.position;
            self.recent.push(boundary);
        }
    }

    /// Encodes the entries that are not in the file yet.
    pub fn encode_recent(&self) -> Bytes {
        let mut out = Vec::with_capacity(self.recent.len() * ENTRY_LEN as usize);
        self.recent.iter().for_each(|boundary| boundary.encode(&mut out));
        out.into()
    }

    /// Records that the file now holds `stored` entries.
    pub fn mark_stored(&mut self, stored: u64) {
        self.recent = self.recent.split_off((stored - self.stored) as usize);
        self.stored = stored;
    }

    /// Removes the entries after `found`.
    pub fn truncate(&mut self, found: SearchResult) {
        self.recent.truncate(found.count.saturating_sub(self.stored) as usize);
        self.stored = self.stored.min(found.count);
        self.last_position = found.boundary.position;
    }
}

/// The boundary that an [`IndexSearch`] found.
#[derive(Clone, Copy)]
pub(super) struct SearchResult {
    pub boundary: Boundary,
    /// How many index entries are at or before the boundary.
    count: u64,
}

/// A search for the last index entry for which `is_before` is true.
///
/// [`begin`](Self::begin) searches the entries in memory, while the caller has the log's state borrowed.
/// [`finish`](Self::finish) then searches the index file if necessary, and needs no borrow.
pub(super) struct IndexSearch<F> {
    files: SegmentFiles,
    is_before: F,
    best: SearchResult,
    /// The entries from `best.count` up to this number remain to be searched in the file.
    limit: u64,
}

impl<F: Fn(&Boundary) -> bool> IndexSearch<F> {
    pub fn begin(segment: &Segment, is_before: F) -> IndexSearch<F> {
        let index = &segment.index;
        let count = index.recent.partition_point(&is_before);
        let best = match index.recent[..count].last() {
            Some(&boundary) => SearchResult { boundary, count: index.stored + count as u64 },
            None => SearchResult { boundary: segment.start_boundary(), count: 0 },
        };
        IndexSearch { files: segment.files(), is_before, best, limit: index.stored }
    }

    pub async fn finish(mut self, log: &LogInner) -> SearchResult {
        while self.best.count < self.limit {
            let remaining = self.limit - self.best.count;
            let (first, count) = if remaining > ENTRIES_PER_READ {
                (self.best.count + remaining / 2, 1)
            } else {
                (self.best.count, remaining)
            };
            let Ok(file) = self.files.open_index(log, OpenMode::Existing).await else { break };
            let Ok(bytes) = file.read(first * ENTRY_LEN, (count * ENTRY_LEN) as usize).await else { break };
            let entries = bytes.chunks(ENTRY_LEN as usize).map_while(Boundary::parse).take_while(&self.is_before);
            let before = entries.zip(first + 1..).last();
            if let Some((boundary, count)) = before {
                self.best = SearchResult { boundary, count };
            }
            if self.best.count < first + count {
                self.limit = self.best.count.max(first);
            }
        }
        self.best
    }
}
