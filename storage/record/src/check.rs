//! Checking a producer's batch, so that no consumer can later choke on it. Compressed records stream through a small
//! buffer, and are never held whole.

use std::io::{BufRead, BufReader, Read};

use crate::compression::failed;
use crate::record::take_record;
use crate::{BatchError, BatchHeader, Compression, HEADER_LEN, MAX_EXPANDED_LEN, varint};

const BUFFER_LEN: usize = 16 << 10;
/// 32 MiB, which is what zstd's level 20 asks for.
const ZSTD_WINDOW_LOG: u32 = 25;

/// What is known of a batch that has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checked {
    pub header: BatchHeader,
    /// Some record has no key.
    pub keyless: bool,
}

struct Outline {
    timestamp_delta: i64,
    offset_delta: i64,
    keyed: bool,
}

/// Checks everything about one batch. Where its header misstates the records' timestamps, that is put right in place.
pub fn check_produced(batch: &mut [u8]) -> Result<BatchHeader, BatchError> {
    check_within(batch, MAX_EXPANDED_LEN).map(|checked| checked.header)
}

/// Like [`check_produced`], but gives up with [`BatchError::ExpandsTooFar`] rather than decompress over `limit` bytes.
pub fn check_within(batch: &mut [u8], limit: usize) -> Result<Checked, BatchError> {
    let header = BatchHeader::parse_checked(batch)?;
    if header.len != batch.len() {
        return Err(BatchError::Malformed("more bytes follow it"));
    }
    if header.transactional {
        return Err(BatchError::Transactional);
    }
    if header.record_count != header.span {
        return Err(BatchError::Malformed("it has fewer records than offsets"));
    }
    if header.append_time && header.max_timestamp == -1 {
        return Err(BatchError::AppendTime);
    }
    let mut body = &batch[HEADER_LEN..];
    let (checked, ended) = if header.compression == Compression::None {
        let next = || {
            let fields = take_record(&mut body, |_, _| ())?;
            let (timestamp_delta, offset_delta) = (fields.timestamp_delta, fields.offset_delta);
            Ok(Outline { timestamp_delta, offset_delta, keyed: fields.key.is_some() })
        };
        (survey(header, next)?, body.is_empty())
    } else {
        let decoder = header.compression.decoder(body, limit, ZSTD_WINDOW_LOG)?;
        let mut stream = Stream { reader: BufReader::with_capacity(BUFFER_LEN, decoder), left: 0, budget: limit };
        (survey(header, || stream.record())?, stream.reader.fill_buf().map_err(failed)?.is_empty())
    };
    if !ended {
        return Err(BatchError::Malformed("bytes follow its last record"));
    }
    if checked.header != header {
        checked.header.write(batch);
    }
    Ok(checked)
}

fn survey(header: BatchHeader, mut next: impl FnMut() -> Result<Outline, BatchError>) -> Result<Checked, BatchError> {
    let (mut max_timestamp, mut keyless) = (i64::MIN, false);
    for expected in 0..header.record_count {
        let record = next()?;
        if record.offset_delta != i64::from(expected) {
            return Err(BatchError::Malformed("its records are not numbered in order"));
        }
        max_timestamp = max_timestamp.max(header.base_timestamp.wrapping_add(record.timestamp_delta));
        keyless |= !record.keyed;
    }
    Ok(Checked { header: BatchHeader { max_timestamp, append_time: false, ..header }, keyless })
}

/// Accepts the same records as [`take_record`].
struct Stream<R> {
    reader: BufReader<R>,
    /// Bytes that the current record still has.
    left: usize,
    /// Bytes that the records after it may have.
    budget: usize,
}

const OVERRUN: BatchError = BatchError::Malformed("a length inside it runs past its end");

impl<R: Read> Stream<R> {
    fn record(&mut self) -> Result<Outline, BatchError> {
        self.left = varint::MAX_LEN;
        let len = usize::try_from(self.number()?).map_err(|_| BatchError::Malformed("a record has no length"))?;
        let whole = len.saturating_add(varint::MAX_LEN - self.left);
        (self.left, self.budget) = (len, self.budget.checked_sub(whole).ok_or(BatchError::ExpandsTooFar)?);
        let _attributes = self.byte()?;
        let outline = Outline { timestamp_delta: self.number()?, offset_delta: self.number()?, keyed: self.field()? };
        let _has_value = self.field()?;
        let header_count = self.number()?;
        for _ in 0..header_count {
            if !self.field()? {
                return Err(BatchError::Malformed("a record header has no name"));
            }
            self.field()?;
        }
        if header_count < 0 || self.left > 0 {
            return Err(BatchError::Malformed("a record's fields do not add up to its length"));
        }
        Ok(outline)
    }

    /// At least one byte of the current record.
    #[inline]
    fn ahead(&mut self) -> Result<&[u8], BatchError> {
        match self.reader.fill_buf().map_err(failed)? {
            buffered if buffered.is_empty() || self.left == 0 => Err(OVERRUN),
            buffered => Ok(&buffered[..buffered.len().min(self.left)]),
        }
    }

    #[inline]
    fn pass(&mut self, count: usize) {
        self.reader.consume(count);
        self.left -= count;
    }

    #[inline]
    fn byte(&mut self) -> Result<u8, BatchError> {
        self.ahead().map(|bytes| bytes[0]).inspect(|_| self.pass(1))
    }

    fn number(&mut self) -> Result<i64, BatchError> {
        let mut bytes = [0; varint::MAX_LEN];
        for byte in &mut bytes {
            *byte = self.byte()?;
            if *byte < 0x80 {
                break;
            }
        }
        varint::take(&mut &bytes[..])
    }

    /// Skips a length and as many bytes. False if the field is null.
    fn field(&mut self) -> Result<bool, BatchError> {
        let Ok(mut len) = usize::try_from(self.number()?) else { return Ok(false) };
        while len > 0 {
            let count = self.ahead()?.len().min(len);
            self.pass(count);
            len -= count;
        }
        Ok(true)
    }
}
