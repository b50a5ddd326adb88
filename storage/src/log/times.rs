//! Finding records by their timestamps.

use abreast_record::{Compression, LeaderEpoch, Offset, Records};

use super::index::{Point, Search};
use super::reader::{conclude, next_verified};
use super::scanner::Scanner;
use super::{Batch, Log, ReadError};

const TIME_SCAN_BYTES: usize = 256 << 10;

/// A record's offset, timestamp and leader epoch.
type Found = Option<(Offset, i64, LeaderEpoch)>;
type Times<'a> = &'a mut dyn Iterator<Item = (Offset, i64)>;

impl Log {
    /// The first record below `limit` whose timestamp is at least `timestamp`.
    pub async fn find_time(&self, timestamp: i64, limit: Offset) -> Result<Found, ReadError> {
        let _held = (self.0.store.reads.acquire().await, self.0.layout.read().await);
        self.first_since(timestamp, limit).await
    }

    /// The first of the records below `limit` that have the greatest timestamp. A negative one counts as none.
    pub async fn find_max_time(&self, limit: Offset) -> Result<Found, ReadError> {
        let log = &self.0;
        let _held = (log.store.reads.acquire().await, log.layout.read().await);
        let (cuts, start) = (log.state.borrow().cuts_done, log.state.borrow().log_metadata.start);
        let (mut greatest, mut partial) = (-1, Vec::new());
        for segment in log.state.borrow().segments.iter().filter(|segment| segment.end > start && segment.base < limit)
        {
            // A batch that the log was reset into the middle of has records from before its segment's base.
            let is_inside = segment.base > start || start == Offset(0);
            if is_inside && segment.end <= limit {
                greatest = greatest.max(segment.max_timestamp);
            } else {
                let skip_to = if is_inside { limit } else { start };
                let search = Search::begin(segment, move |point: &Point| point.offset <= skip_to);
                partial.push((search, segment.files(), segment.end_point(), is_inside));
            }
        }
        for (search, files, end, is_inside) in partial.into_iter().rev() {
            let mut scanner = Scanner::new(log, files, search.finish(log).await.point, end.position, TIME_SCAN_BYTES);
            if is_inside {
                greatest = greatest.max(scanner.point.max_timestamp);
            }
            while scanner.point.offset < limit
                && greatest < end.max_timestamp
                && let Some(batch) = conclude(log, cuts, start, next_verified(log, &mut scanner).await)?
            {
                if batch.header.base_offset >= start && batch.header.end_offset() <= limit {
                    greatest = greatest.max(batch.header.max_timestamp);
                } else {
                    let latest = move |records: Times| {
                        records.filter(|(offset, _)| (start..limit).contains(offset)).map(|(_, time)| time).max()
                    };
                    greatest = greatest.max(self.look_inside(batch, latest).await.unwrap_or(-1));
                }
            }
        }
        conclude(log, cuts, start, Ok(()))?;
        if greatest < 0 { Ok(None) } else { self.first_since(greatest, limit).await }
    }

    /// A batch that may take long to walk goes to another thread, one at a time.
    async fn look_inside<T: Send + 'static>(&self, batch: Batch, look: impl FnOnce(Times) -> T + Send + 'static) -> T {
        let is_quick = batch.header.compression == Compression::None && batch.bytes.len() <= TIME_SCAN_BYTES;
        let walk = move || {
            let records = Records::open(&batch.bytes).into_iter().flatten().flatten();
            look(&mut records.map(|record| (record.offset, record.timestamp)))
        };
        if is_quick {
            return walk();
        }
        let _turn = self.0.store.expansions.acquire().await;
        tokio::task::spawn_blocking(walk).await.expect("reading records never panics")
    }

    async fn first_since(&self, timestamp: i64, limit: Offset) -> Result<Found, ReadError> {
        let log = &self.0;
        let (cuts, mut from) = (log.state.borrow().cuts_done, log.state.borrow().log_metadata.start);
        loop {
            let (search, files, len, end) = {
                let state = log.state.borrow();
                let mut later = state.segments.iter().filter(|segment| segment.end > from && segment.base < limit);
                let Some(segment) = later.find(|segment| segment.max_timestamp >= timestamp) else { return Ok(None) };
                let is_before = move |point: &Point| point.max_timestamp < timestamp || point.offset <= from;
                (Search::begin(segment, is_before), segment.files(), segment.len, segment.end)
            };
            let mut scanner = Scanner::new(log, files, search.finish(log).await.point, len, TIME_SCAN_BYTES);
            loop {
                let next = next_verified(log, &mut scanner).await;
                let Some(batch) = conclude(log, cuts, from, next)? else { break };
                if batch.header.max_timestamp < timestamp {
                    continue;
                }
                let epoch = batch.header.leader_epoch;
                let first = move |mut records: Times| {
                    (&mut records).find(|&(offset, time)| offset >= from && time >= timestamp)
                };
                if let Some((offset, time)) = self.look_inside(batch, first).await {
                    return Ok((offset < limit).then_some((offset, time, epoch)));
                }
            }
            from = end;
        }
    }
}
