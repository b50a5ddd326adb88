//! Removing records from a batch, for compaction. The remaining records keep their exact bytes, and the batch keeps its
//! offsets, codec and producer.

use bytes::{Bytes, BytesMut};

use crate::record::take_record;
use crate::{BatchError, BatchHeader, BatchKind, Compression, HEADER_LEN, MAX_BATCH_LEN, Offset, Records};

/// A record that is borrowed from its batch, with the fields that compaction needs.
#[derive(Clone, Copy, Debug)]
pub struct RecordRef<'a> {
    pub offset: Offset,
    pub key: Option<&'a [u8]>,
    pub has_value: bool,
    timestamp: i64,
    encoded: &'a [u8],
}

impl Records {
    /// Iterates over all the batch's records without copying them. Items after the first error are meaningless.
    pub fn entries(&self) -> impl Iterator<Item = Result<RecordRef<'_>, BatchError>> {
        let mut rest = &self.body[..];
        (0..self.header().record_count).map(move |_| {
            let before = rest;
            let fields = take_record(&mut rest, |_, _| ())?;
            let (offset, timestamp) = fields.offset_and_timestamp(self.header())?;
            let encoded = &before[..before.len() - rest.len()];
            Ok(RecordRef { offset, key: fields.key, has_value: fields.value.is_some(), timestamp, encoded })
        })
    }

    /// Returns a new batch with only the records for which `keep` is true, or `None` if `keep` is true for all of them.
    pub fn retain(&self, mut keep: impl FnMut(&RecordRef) -> bool) -> Result<Option<(BatchHeader, Bytes)>, BatchError> {
        let mut header = BatchHeader { record_count: 0, max_timestamp: i64::MIN, ..*self.header() };
        let mut uncompressed = Vec::new();
        for record in self.entries() {
            let record = record?;
            if keep(&record) {
                uncompressed.extend_from_slice(record.encoded);
                header.record_count += 1;
                header.max_timestamp = header.max_timestamp.max(record.timestamp);
            }
        }
        if header.record_count == self.header().record_count {
            return Ok(None);
        }
        if header.record_count == 0 {
            // A batch with no records must not open a transaction, because its marker may be removed later.
            header.kind = BatchKind::Plain;
            header.compression = Compression::None;
            header.base_timestamp = -1;
            header.max_timestamp = -1;
        }
        let mut batch = BytesMut::zeroed(HEADER_LEN);
        if header.compression.compress(&uncompressed, &mut batch).is_err() || batch.len() > MAX_BATCH_LEN {
            return Err(BatchError::Malformed("its remaining records cannot be compressed into one batch"));
        }
        header.len = batch.len();
        header.write(&mut batch);
        Ok(Some((header, batch.freeze())))
    }
}
