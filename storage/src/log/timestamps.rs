//! Finding records by their timestamps.

use abreast_record::{Compression, LeaderEpoch, Offset, Records};

use super::index::{Boundary, IndexSearch};
use super::reader::{finish_read, next_verified};
use super::scanner::Scanner;
use super::{Batch, Log, ReadError};

const SCAN_BYTES: usize = 256 << 10;

/// The offset, timestamp and leader epoch of the record that a search found, if any.
type TimestampMatch = Option<(Offset, i64, LeaderEpoch)>;
/// The offset and timestamp of each record in a batch.
type RecordTimestamps<'a> = &'a mut dyn Iterator<Item = (Offset, i64)>;

impl Log {
    /// The first record below `limit` whose timestamp is at least `timestamp`.
    pub async fn find_timestamp(&self, timestamp: i64, limit: Offset) -> Result<TimestampMatch, ReadError> {
        let _permit = self.0.store.read_permits.acquire().await;
        let _rename_guard = self.0.rename_lock.read().await;
        self.first_at_or_after(timestamp, limit).await
    }

    /// Among the records below `limit`, finds the first that has the greatest timestamp. Negative timestamps are
    /// ignored.
    pub async fn find_max_timestamp(&self, limit: Offset) -> Result<TimestampMatch, ReadError> {
        let log = &self.0;
        let _permit = log.store.read_permits.acquire().await;
        let _rename_guard = log.rename_lock.read().await;
        let truncations_done = log.state.borrow().truncations_done;
        let start = log.state.borrow().log_metadata.start;
        let mut greatest = -1;
        let mut partial = Vec::new();
        for segment in log.state.borrow().segments.iter().filter(|segment| segment.end > start && segment.base < limit)
        {
            // If the log was reset to an offset inside a batch, the first segment has records from before its base
            // offset. So the `max_timestamp` of a segment that begins at the log's start cannot be trusted.
            let is_after_start = segment.base > start || start == Offset(0);
            if is_after_start && segment.end <= limit {
                greatest = greatest.max(segment.max_timestamp);
            } else {
                let skip_to = if is_after_start { limit } else { start };
                let search = IndexSearch::begin(segment, move |boundary: &Boundary| boundary.offset <= skip_to);
                partial.push((search, segment.files(), segment.end_boundary(), is_after_start));
            }
        }
        for (search, files, end, is_after_start) in partial.into_iter().rev() {
            let mut scanner = Scanner::new(log, files, search.finish(log).await.boundary, end.position, SCAN_BYTES);
            if is_after_start {
                greatest = greatest.max(scanner.boundary.max_timestamp);
            }
            while scanner.boundary.offset < limit
                && greatest < end.max_timestamp
                && let Some(batch) = finish_read(log, truncations_done, start, next_verified(log, &mut scanner).await)?
            {
                if batch.header.base_offset >= start && batch.header.end_offset() <= limit {
                    greatest = greatest.max(batch.header.max_timestamp);
                } else {
                    let latest = move |records: RecordTimestamps| {
                        records.filter(|(offset, _)| (start..limit).contains(offset)).map(|(_, time)| time).max()
                    };
                    greatest = greatest.max(self.with_timestamps(batch, latest).await.unwrap_or(-1));
                }
            }
        }
        finish_read(log, truncations_done, start, Ok(()))?;
        if greatest < 0 { Ok(None) } else { self.first_at_or_after(greatest, limit).await }
    }

    /// Calls `inspect` with the offsets and timestamps of the batch's records. A compressed or large batch is decoded
    /// on a blocking thread, and the store allows one such batch at a time.
    async fn with_timestamps<T: Send + 'static>(
        &self,
        batch: Batch,
        inspect: impl FnOnce(RecordTimestamps) -> T + Send + 'static,
    ) -> T {
        let is_cheap = batch.header.compression == Compression::None && batch.bytes.len() <= SCAN_BYTES;
        let decode = move || {
            let records = Records::open(&batch.bytes).into_iter().flatten().flatten();
            inspect(&mut records.map(|record| (record.offset, record.timestamp)))
        };
        if is_cheap {
            return decode();
        }
        let _permit = self.0.store.decode_permits.acquire().await;
        tokio::task::spawn_blocking(decode).await.expect("reading records never panics")
    }

    async fn first_at_or_after(&self, timestamp: i64, limit: Offset) -> Result<TimestampMatch, ReadError> {
        let log = &self.0;
        let truncations_done = log.state.borrow().truncations_done;
        let mut from = log.state.borrow().log_metadata.start;
        loop {
            let (search, files, len, end) = {
                let state = log.state.borrow();
                let mut later = state.segments.iter().filter(|segment| segment.end > from && segment.base < limit);
                let Some(segment) = later.find(|segment| segment.max_timestamp >= timestamp) else { return Ok(None) };
                let is_before =
                    move |boundary: &Boundary| boundary.max_timestamp < timestamp || boundary.offset <= from;
                (IndexSearch::begin(segment, is_before), segment.files(), segment.len, segment.end)
            };
            let mut scanner = Scanner::new(log, files, search.finish(log).await.boundary, len, SCAN_BYTES);
            loop {
                let next = next_verified(log, &mut scanner).await;
                let Some(batch) = finish_read(log, truncations_done, from, next)? else { break };
                if batch.header.max_timestamp < timestamp {
                    continue;
                }
                let epoch = batch.header.leader_epoch;
                let first = move |mut records: RecordTimestamps| {
                    (&mut records).find(|&(offset, time)| offset >= from && time >= timestamp)
                };
                if let Some((offset, time)) = self.with_timestamps(batch, first).await {
                    return Ok((offset < limit).then_some((offset, time, epoch)));
                }
            }
            from = end;
        }
    }
}
