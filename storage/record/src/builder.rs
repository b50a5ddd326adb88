//! Encoding records into a batch.

use bytes::{BufMut, BytesMut};

use crate::{BatchHeader, BatchKind, Compression, HEADER_LEN, Header, LeaderEpoch, Offset, ProducerStamp, varint};

/// The maximum encoded size of a record's length, attributes, timestamp delta and offset delta.
const MAX_RECORD_OVERHEAD: usize = 5 + 1 + 10 + 5;

/// Encodes records directly into the buffer that becomes the batch. Call [`push`](Self::push) for each record, and then
/// [`finish`](Self::finish).
pub struct BatchBuilder {
    buffer: BytesMut,
    count: u32,
    base_timestamp: i64,
    max_timestamp: i64,
}

fn bytes_len(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| varint::len(bytes.len() as i64) + bytes.len())
}

fn put_bytes(out: &mut BytesMut, bytes: Option<&[u8]>) {
    varint::put(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}

fn content_len(key: Option<&[u8]>, value: Option<&[u8]>, headers: &[Header]) -> usize {
    let header_lens =
        headers.iter().map(|header| bytes_len(Some(header.name.as_bytes())) + bytes_len(header.value.as_deref()));
    bytes_len(key) + bytes_len(value) + varint::len(headers.len() as i64) + header_lens.sum::<usize>()
}

impl BatchBuilder {
    pub fn with_capacity(capacity: usize) -> BatchBuilder {
        let mut buffer = BytesMut::with_capacity(capacity.max(HEADER_LEN));
        buffer.put_bytes(0, HEADER_LEN);
        BatchBuilder { buffer, count: 0, base_timestamp: 0, max_timestamp: i64::MIN }
    }

    /// An upper bound on how much pushing this record adds to [`size`](Self::size).
    pub fn max_record_len(key: Option<&[u8]>, value: Option<&[u8]>, headers: &[Header]) -> usize {
        MAX_RECORD_OVERHEAD + content_len(key, value, headers)
    }

    /// The length of a batch with a single record, where [`max_record_len`](Self::max_record_len) returned `max_len` for that
    /// record.
    pub fn single_record_batch_len(max_len: usize) -> usize {
        let len = 3 + max_len - MAX_RECORD_OVERHEAD;
        HEADER_LEN + varint::len(len as i64) + len
    }

    pub fn push(&mut self, timestamp: i64, key: Option<&[u8]>, value: Option<&[u8]>, headers: &[Header]) {
        if self.count == 0 {
            self.base_timestamp = timestamp;
        }
        self.max_timestamp = self.max_timestamp.max(timestamp);
        let deltas = [timestamp.wrapping_sub(self.base_timestamp), self.count.into()];
        let len = 1 + varint::len(deltas[0]) + varint::len(deltas[1]) + content_len(key, value, headers);
        let out = &mut self.buffer;
        out.reserve(varint::len(len as i64) + len);
        varint::put(out, len as i64);
        out.extend_from_slice(&[0]);
        deltas.into_iter().for_each(|delta| varint::put(out, delta));
        put_bytes(out, key);
        put_bytes(out, value);
        varint::put(out, headers.len() as i64);
        for header in headers {
            put_bytes(out, Some(header.name.as_bytes()));
            put_bytes(out, header.value.as_deref());
        }
        self.count += 1;
    }

    /// The batch's length so far, before compression.
    pub fn size(&self) -> usize {
        self.buffer.len()
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    /// Finishes the batch, which must have at least one record. If compression does not make the records smaller, they
    /// stay uncompressed, so the result is never longer than [`size`](Self::size).
    pub fn finish(self, wanted: Compression, producer: Option<ProducerStamp>) -> BytesMut {
        self.finish_as(BatchKind::Plain, wanted, producer).1
    }

    /// Like [`finish`](Self::finish), for a batch of any kind. It also returns the batch's header.
    pub fn finish_as(
        self,
        kind: BatchKind,
        wanted: Compression,
        producer: Option<ProducerStamp>,
    ) -> (BatchHeader, BytesMut) {
        let mut batch = self.buffer;
        let mut compression = Compression::None;
        if wanted != Compression::None {
            let mut compressed = BytesMut::zeroed(HEADER_LEN);
            if wanted.compress(&batch[HEADER_LEN..], &mut compressed).is_ok() && compressed.len() < batch.len() {
                batch = compressed;
                compression = wanted;
            }
        }
        let header = BatchHeader {
            base_offset: Offset(0),
            len: batch.len(),
            leader_epoch: LeaderEpoch(u32::MAX),
            compression,
            append_time: false,
            kind,
            span: self.count,
            base_timestamp: self.base_timestamp,
            max_timestamp: self.max_timestamp,
            producer,
            record_count: self.count,
        };
        header.write(&mut batch);
        (header, batch)
    }
}
