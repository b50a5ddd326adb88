//! Validating a producer's batch, so that every consumer can decode it later. Compressed records are streamed through a
//! small buffer, and are never all in memory at once.

use std::io::{BufRead, BufReader, Read};

use crate::compression::decompress_error;
use crate::record::take_record;
use crate::{BatchError, BatchHeader, Compression, HEADER_LEN, MAX_EXPANDED_LEN, varint};

/// The timestamp of a record that has none.
pub const NO_TIMESTAMP: i64 = -1;
const BUFFER_LEN: usize = 16 << 10;
/// A window of 32 MiB, which is what zstd uses at level 20.
const ZSTD_WINDOW_LOG: u32 = 25;

/// A batch that has passed validation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CheckedBatch {
    pub header: BatchHeader,
    /// Some record has no key.
    pub keyless: bool,
    /// The lowest timestamp of the records that have one, or `i64::MAX`.
    pub min_timestamp: i64,
    /// The length of the longest record before compression, or 0 if the batch arrived uncompressed.
    pub max_decompressed_record_len: usize,
}

impl CheckedBatch {
    /// For a batch that the node has made itself, to which no limit on records applies.
    pub fn trusted(header: BatchHeader) -> CheckedBatch {
        CheckedBatch { header, keyless: false, min_timestamp: i64::MAX, max_decompressed_record_len: 0 }
    }
}

/// The fields of a record that validation needs.
struct RecordSummary {
    timestamp_delta: i64,
    offset_delta: i64,
    has_key: bool,
    decompressed_len: usize,
}

/// Fully validates one batch. If the header's timestamp fields do not match the records, corrects the header in place.
pub fn check_produced(batch: &mut [u8]) -> Result<BatchHeader, BatchError> {
    check_within(batch, MAX_EXPANDED_LEN).map(|checked| checked.header)
}

/// Like [`check_produced`], but fails with [`BatchError::ExpandsTooFar`] if the records decompress to more than `limit`
/// bytes.
pub fn check_within(batch: &mut [u8], limit: usize) -> Result<CheckedBatch, BatchError> {
    let header = BatchHeader::parse_checked(batch)?;
    if header.len != batch.len() {
        return Err(BatchError::Malformed("there are extra bytes after the batch"));
    }
    if header.marker().is_some() {
        return Err(BatchError::Marker);
    }
    if header.record_count != header.span {
        return Err(BatchError::Malformed("it has fewer records than offsets"));
    }
    if header.append_time && header.max_timestamp == -1 {
        return Err(BatchError::AppendTime);
    }
    let mut body = &batch[HEADER_LEN..];
    let (checked, is_consumed) = if header.compression == Compression::None {
        let next = || {
            let fields = take_record(&mut body, |_, _| ())?;
            let timestamp_delta = fields.timestamp_delta;
            let offset_delta = fields.offset_delta;
            Ok(RecordSummary { timestamp_delta, offset_delta, has_key: fields.key.is_some(), decompressed_len: 0 })
        };
        (check_records(header, next)?, body.is_empty())
    } else {
        let decoder = header.compression.decoder(body, limit, ZSTD_WINDOW_LOG)?;
        let mut stream =
            RecordStream { reader: BufReader::with_capacity(BUFFER_LEN, decoder), remaining: 0, budget: limit };
        (check_records(header, || stream.record())?, stream.reader.fill_buf().map_err(decompress_error)?.is_empty())
    };
    if !is_consumed {
        return Err(BatchError::Malformed("there are extra bytes after its last record"));
    }
    if checked.header != header {
        checked.header.write(batch);
    }
    Ok(checked)
}

fn check_records(
    header: BatchHeader,
    mut next: impl FnMut() -> Result<RecordSummary, BatchError>,
) -> Result<CheckedBatch, BatchError> {
    let mut max_timestamp = i64::MIN;
    let mut checked = CheckedBatch::trusted(header);
    for expected in 0..header.record_count {
        let record = next()?;
        if record.offset_delta != i64::from(expected) {
            return Err(BatchError::Malformed("its records are not numbered in order"));
        }
        let timestamp = header.base_timestamp.wrapping_add(record.timestamp_delta);
        max_timestamp = max_timestamp.max(timestamp);
        if timestamp != NO_TIMESTAMP {
            checked.min_timestamp = checked.min_timestamp.min(timestamp);
        }
        checked.keyless |= !record.has_key;
        checked.max_decompressed_record_len = checked.max_decompressed_record_len.max(record.decompressed_len);
    }
    Ok(CheckedBatch { header: BatchHeader { max_timestamp, append_time: false, ..header }, ..checked })
}

/// Parses records from a decompressing reader. It accepts exactly the records that [`take_record`] accepts.
struct RecordStream<R> {
    reader: BufReader<R>,
    /// The unread bytes of the current record.
    remaining: usize,
    /// How many bytes the later records may have in total.
    budget: usize,
}

const OVERRUN: BatchError = BatchError::Malformed("a record or one of its fields is truncated");

impl<R: Read> RecordStream<R> {
    fn record(&mut self) -> Result<RecordSummary, BatchError> {
        self.remaining = varint::MAX_LEN;
        let len = usize::try_from(self.read_varint()?).map_err(|_| BatchError::Malformed("a record has no length"))?;
        let total_len = len.saturating_add(varint::MAX_LEN - self.remaining);
        self.remaining = len;
        self.budget = self.budget.checked_sub(total_len).ok_or(BatchError::ExpandsTooFar)?;
        let _attributes = self.read_byte()?;
        let summary = RecordSummary {
            timestamp_delta: self.read_varint()?,
            offset_delta: self.read_varint()?,
            has_key: self.skip_field()?,
            decompressed_len: len,
        };
        let _has_value = self.skip_field()?;
        let header_count = self.read_varint()?;
        for _ in 0..header_count {
            if !self.skip_field()? {
                return Err(BatchError::Malformed("a record header has no name"));
            }
            self.skip_field()?;
        }
        if header_count < 0 || self.remaining > 0 {
            return Err(BatchError::Malformed("a record's fields do not add up to its length"));
        }
        Ok(summary)
    }

    /// Returns the next buffered bytes of the current record, at least one, without consuming them.
    #[inline]
    fn peek(&mut self) -> Result<&[u8], BatchError> {
        match self.reader.fill_buf().map_err(decompress_error)? {
            buffered if buffered.is_empty() || self.remaining == 0 => Err(OVERRUN),
            buffered => Ok(&buffered[..buffered.len().min(self.remaining)]),
        }
    }

    #[inline]
    fn consume(&mut self, count: usize) {
        self.reader.consume(count);
        self.remaining -= count;
    }

    #[inline]
    fn read_byte(&mut self) -> Result<u8, BatchError> {
        self.peek().map(|bytes| bytes[0]).inspect(|_| self.consume(1))
    }

    fn read_varint(&mut self) -> Result<i64, BatchError> {
        let mut bytes = [0; varint::MAX_LEN];
        for slot in &mut bytes {
            *slot = self.read_byte()?;
            if *slot < 0x80 {
                break;
            }
        }
        varint::take(&mut &bytes[..])
    }

    /// Skips a field that has a length prefix. Returns false if the field is null.
    fn skip_field(&mut self) -> Result<bool, BatchError> {
        let Ok(mut len) = usize::try_from(self.read_varint()?) else { return Ok(false) };
        while len > 0 {
            let count = self.peek()?.len().min(len);
            self.consume(count);
            len -= count;
        }
        Ok(true)
    }
}
