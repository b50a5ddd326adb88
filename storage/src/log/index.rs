//! A segment's sparse index, by offset and by time at once.
//!
//! Recent points are in memory, and older ones are searched in the file. Each carries a CRC, and a search steps
//! below one that fails it, so a damaged index costs a longer scan and never a wrong answer.

use abreast_record::{BatchHeader, Offset};
use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::Shared;
use super::segment::{Segment, SegmentFiles};
use crate::disk::Open;
use crate::store::FileKey;

pub(super) const POINT_LEN: u64 = 24;
/// A search reads this many points at once when it has narrowed that far.
const POINTS_PER_READ: u64 = 256;

/// A boundary between batches. All three fields only rise through a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Point {
    /// Where the batch before ended.
    pub offset: Offset,
    pub position: u64,
    /// Of all the segment's batches before.
    pub max_timestamp: i64,
}

impl Point {
    pub fn after(self, batch: &BatchHeader) -> Point {
        let max_timestamp = self.max_timestamp.max(batch.max_timestamp);
        Point { offset: batch.end_offset(), position: self.position + batch.len as u64, max_timestamp }
    }

    fn put(self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_u64(self.offset.0);
        out.put_i64(self.max_timestamp);
        out.put_u32(self.position as u32);
        out.put_u32(abreast_record::crc32c(&out[start..]));
    }

    fn parse(bytes: &[u8]) -> Option<Point> {
        let mut bytes = bytes.get(..POINT_LEN as usize)?;
        let crc = abreast_record::crc32c(&bytes[..POINT_LEN as usize - 4]);
        let point =
            Point { offset: Offset(bytes.get_u64()), max_timestamp: bytes.get_i64(), position: bytes.get_u32().into() };
        (bytes.get_u32() == crc).then_some(point)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Index {
    /// How many points at the front of the file are in use.
    pub stored: u64,
    #[serde(skip)]
    recent: Vec<Point>,
    #[serde(skip)]
    last_position: u64,
    #[serde(skip)]
    pub key: FileKey,
}

impl Index {
    pub fn offer(&mut self, point: Point, interval_bytes: u64) {
        if point.position >= self.last_position + interval_bytes.max(1) {
            self.last_position = point.position;
            self.recent.push(point);
        }
    }

    /// The points that are not in the file yet, as they go there.
    pub fn encode_recent(&self) -> Bytes {
        let mut out = Vec::with_capacity(self.recent.len() * POINT_LEN as usize);
        self.recent.iter().for_each(|point| point.put(&mut out));
        out.into()
    }

    /// Notes that the file now holds `stored` points.
    pub fn mark_stored(&mut self, stored: u64) {
        self.recent = self.recent.split_off((stored - self.stored) as usize);
        self.stored = stored;
    }

    /// Keeps the points up to the one found.
    pub fn truncate(&mut self, found: Found) {
        self.recent.truncate(found.count.saturating_sub(self.stored) as usize);
        self.stored = self.stored.min(found.count);
        self.last_position = found.point.position;
    }
}

#[derive(Clone, Copy)]
pub(super) struct Found {
    pub point: Point,
    /// How many of the index's points lie at or before it.
    count: u64,
}

/// A search for the last point that is still before something.
pub(super) struct Search<F> {
    files: SegmentFiles,
    is_before: F,
    best: Found,
    /// Points from `best.count` up to here are still to be looked at, in the file.
    limit: u64,
}

impl<F: Fn(&Point) -> bool> Search<F> {
    pub fn begin(segment: &Segment, is_before: F) -> Search<F> {
        let index = &segment.index;
        let count = index.recent.partition_point(&is_before);
        let best = match index.recent[..count].last() {
            Some(&point) => Found { point, count: index.stored + count as u64 },
            None => Found { point: segment.start_point(), count: 0 },
        };
        Search { files: segment.files(), is_before, best, limit: index.stored }
    }

    pub async fn finish(mut self, log: &Shared) -> Found {
        while self.best.count < self.limit {
            let left = self.limit - self.best.count;
            let (first, count) =
                if left > POINTS_PER_READ { (self.best.count + left / 2, 1) } else { (self.best.count, left) };
            let Ok(file) = self.files.open_index(log, Open::Existing).await else { break };
            let Ok(bytes) = file.read(first * POINT_LEN, (count * POINT_LEN) as usize).await else { break };
            let points = bytes.chunks(POINT_LEN as usize).map_while(Point::parse).take_while(&self.is_before);
            let before = points.zip(first + 1..).last();
            if let Some((point, count)) = before {
                self.best = Found { point, count };
            }
            if self.best.count < first + count {
                self.limit = self.best.count.max(first);
            }
        }
        self.best
    }
}
