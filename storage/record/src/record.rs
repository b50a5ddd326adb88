//! Reading the records inside a batch.

use bytes::Bytes;

use crate::{BatchError, BatchHeader, Compression, HEADER_LEN, Offset, varint};

/// A name and value attached to a record. Names may repeat, and their order is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    pub name: String,
    pub value: Option<Bytes>,
}

impl Header {
    pub fn new(name: impl Into<String>, value: Option<Bytes>) -> Header {
        Header { name: name.into(), value }
    }
}

/// One decoded record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub offset: Offset,
    pub timestamp: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<Header>,
}

/// The fields of one encoded record, borrowed from its batch.
pub(crate) struct RecordFields<'a> {
    pub timestamp_delta: i64,
    pub offset_delta: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
}

impl RecordFields<'_> {
    /// The record's absolute offset and timestamp.
    #[inline]
    pub fn offset_and_timestamp(&self, batch: &BatchHeader) -> Result<(Offset, i64), BatchError> {
        let delta = u64::try_from(self.offset_delta).ok().filter(|&delta| delta < batch.span.into());
        let offset =
            batch.base_offset.plus(delta.ok_or(BatchError::Malformed("a record's offset is outside the batch"))?);
        let create_time = batch.base_timestamp.wrapping_add(self.timestamp_delta);
        Ok((offset, if batch.append_time { batch.max_timestamp } else { create_time }))
    }
}

#[inline]
fn take_bytes<'a>(input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, BatchError> {
    let Ok(len) = usize::try_from(varint::take(input)?) else { return Ok(None) };
    input.split_off(..len).map(Some).ok_or(BatchError::Malformed("a record or one of its fields is truncated"))
}

#[inline]
pub(crate) fn take_record<'a>(
    input: &mut &'a [u8],
    mut on_header: impl FnMut(&'a [u8], Option<&'a [u8]>),
) -> Result<RecordFields<'a>, BatchError> {
    let record = take_bytes(input)?.and_then(<[u8]>::split_first);
    let (_attributes, mut body) = record.ok_or(BatchError::Malformed("a record has no length"))?;
    let fields = RecordFields {
        timestamp_delta: varint::take(&mut body)?,
        offset_delta: varint::take(&mut body)?,
        key: take_bytes(&mut body)?,
        value: take_bytes(&mut body)?,
    };
    let header_count = varint::take(&mut body)?;
    for _ in 0..header_count {
        let name = take_bytes(&mut body)?.ok_or(BatchError::Malformed("a record header has no name"))?;
        on_header(name, take_bytes(&mut body)?);
    }
    if header_count < 0 || !body.is_empty() {
        return Err(BatchError::Malformed("a record's fields do not add up to its length"));
    }
    Ok(fields)
}

/// An iterator over the records of one batch. Keys and values share the batch's memory. The iterator ends after the
/// first error.
pub struct Records {
    header: BatchHeader,
    pub(crate) body: Bytes,
    position: usize,
    remaining: u32,
}

impl Records {
    /// Checks the CRC of the batch at the front of `bytes`, and decompresses it.
    pub fn open(bytes: &Bytes) -> Result<Records, BatchError> {
        let header = BatchHeader::parse_checked(bytes)?;
        let body = match header.compression {
            Compression::None => bytes.slice(HEADER_LEN..header.len),
            codec => codec.decompress(&bytes[HEADER_LEN..header.len])?,
        };
        Ok(Records { header, body, position: 0, remaining: header.record_count })
    }

    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    fn take(&mut self) -> Result<Record, BatchError> {
        let share = |part: &[u8]| self.body.slice_ref(part);
        let mut rest = &self.body[self.position..];
        let mut headers = Vec::new();
        let fields = take_record(&mut rest, |name, value| {
            headers.push(Header::new(String::from_utf8_lossy(name), value.map(share)));
        })?;
        let (offset, timestamp) = fields.offset_and_timestamp(&self.header)?;
        let record = Record { offset, timestamp, key: fields.key.map(share), value: fields.value.map(share), headers };
        self.position = self.body.len() - rest.len();
        Ok(record)
    }
}

impl Iterator for Records {
    type Item = Result<Record, BatchError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.remaining = self.remaining.checked_sub(1)?;
        Some(self.take().inspect_err(|_| self.remaining = 0))
    }
}
