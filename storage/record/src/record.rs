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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub offset: Offset,
    pub timestamp: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<Header>,
}

/// One record, borrowed from its batch.
struct Fields<'a> {
    timestamp_delta: i64,
    offset_delta: i64,
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
}

#[inline]
fn take_bytes<'a>(input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, BatchError> {
    let Ok(len) = usize::try_from(varint::take(input)?) else { return Ok(None) };
    input.split_off(..len).map(Some).ok_or(BatchError::Malformed("a length inside it runs past its end"))
}

#[inline]
fn take_record<'a>(
    input: &mut &'a [u8],
    mut each_header: impl FnMut(&'a [u8], Option<&'a [u8]>),
) -> Result<Fields<'a>, BatchError> {
    let record = take_bytes(input)?.and_then(<[u8]>::split_first);
    let (_attributes, mut body) = record.ok_or(BatchError::Malformed("a record has no length"))?;
    let fields = Fields {
        timestamp_delta: varint::take(&mut body)?,
        offset_delta: varint::take(&mut body)?,
        key: take_bytes(&mut body)?,
        value: take_bytes(&mut body)?,
    };
    let header_count = varint::take(&mut body)?;
    for _ in 0..header_count {
        let name = take_bytes(&mut body)?.ok_or(BatchError::Malformed("a record header has no name"))?;
        each_header(name, take_bytes(&mut body)?);
    }
    if header_count < 0 || !body.is_empty() {
        return Err(BatchError::Malformed("a record's fields do not add up to its length"));
    }
    Ok(fields)
}

/// Checks everything about one batch from a producer, so that no consumer can later choke on it.
pub fn check_produced(batch: &[u8]) -> Result<BatchHeader, BatchError> {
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
    let expanded;
    let mut body = &batch[HEADER_LEN..];
    if header.compression != Compression::None {
        expanded = header.compression.expand(body)?;
        body = &expanded;
    }
    for expected in 0..header.record_count {
        if take_record(&mut body, |_, _| ())?.offset_delta != i64::from(expected) {
            return Err(BatchError::Malformed("its records are not numbered in order"));
        }
    }
    if body.is_empty() { Ok(header) } else { Err(BatchError::Malformed("bytes follow its last record")) }
}

/// The records of one batch. Keys and values share the batch's memory. It stops after the first error.
pub struct Records {
    header: BatchHeader,
    body: Bytes,
    position: usize,
    left: u32,
}

impl Records {
    /// Checks the CRC of the batch at the front of `bytes`, and decompresses it.
    pub fn open(bytes: &Bytes) -> Result<Records, BatchError> {
        let header = BatchHeader::parse_checked(bytes)?;
        let body = match header.compression {
            Compression::None => bytes.slice(HEADER_LEN..header.len),
            codec => codec.expand(&bytes[HEADER_LEN..header.len])?,
        };
        Ok(Records { header, body, position: 0, left: header.record_count })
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
        let delta = u64::try_from(fields.offset_delta).ok().filter(|&delta| delta < self.header.span.into());
        let record = Record {
            offset: self.header.base_offset.plus(delta.ok_or(BatchError::Malformed("a record lies outside it"))?),
            timestamp: match self.header.append_time {
                true => self.header.max_timestamp,
                false => self.header.base_timestamp.wrapping_add(fields.timestamp_delta),
            },
            key: fields.key.map(share),
            value: fields.value.map(share),
            headers,
        };
        self.position = self.body.len() - rest.len();
        Ok(record)
    }
}

impl Iterator for Records {
    type Item = Result<Record, BatchError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        Some(self.take().inspect_err(|_| self.left = 0))
    }
}
