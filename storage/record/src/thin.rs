//! Taking records out of a batch. Those that stay keep their very bytes, and the batch its offsets, codec and producer.

use bytes::{Bytes, BytesMut};

use crate::record::take_record;
use crate::{BatchError, BatchHeader, Compression, HEADER_LEN, MAX_BATCH_LEN, Offset, Records};

/// What compaction needs to know of a record.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    pub offset: Offset,
    pub key: Option<&'a [u8]>,
    pub has_value: bool,
    timestamp: i64,
    encoded: &'a [u8],
}

impl Records {
    /// All the batch's records, borrowed. What follows an error means nothing.
    pub fn entries(&self) -> impl Iterator<Item = Result<Entry<'_>, BatchError>> {
        let mut rest = &self.body[..];
        (0..self.header().record_count).map(move |_| {
            let before = rest;
            let fields = take_record(&mut rest, |_, _| ())?;
            let (offset, timestamp) = fields.place_in(self.header())?;
            let encoded = &before[..before.len() - rest.len()];
            Ok(Entry { offset, key: fields.key, has_value: fields.value.is_some(), timestamp, encoded })
        })
    }

    /// The batch with only the records for which `keep` holds. `None` if that is all of them.
    pub fn retain(&self, mut keep: impl FnMut(&Entry) -> bool) -> Result<Option<(BatchHeader, Bytes)>, BatchError> {
        let mut header = BatchHeader { record_count: 0, max_timestamp: i64::MIN, ..*self.header() };
        let mut plain = Vec::new();
        for entry in self.entries() {
            let entry = entry?;
            if keep(&entry) {
                plain.extend_from_slice(entry.encoded);
                header.record_count += 1;
                header.max_timestamp = header.max_timestamp.max(entry.timestamp);
            }
        }
        if header.record_count == self.header().record_count {
            return Ok(None);
        }
        if header.record_count == 0 {
            (header.compression, header.base_timestamp, header.max_timestamp) = (Compression::None, -1, -1);
        }
        let mut batch = BytesMut::zeroed(HEADER_LEN);
        if header.compression.compress(&plain, &mut batch).is_err() || batch.len() > MAX_BATCH_LEN {
            return Err(BatchError::Malformed("what is left of it does not compress into one batch"));
        }
        header.len = batch.len();
        header.write(&mut batch);
        Ok(Some((header, batch.freeze())))
    }
}
