//! Transaction markers: the control batches that end a producer's transaction in one partition.
//!
//! A marker has Kafka's layout. It is an uncompressed batch with one record, whose key holds the outcome and whose value
//! holds the coordinator's epoch.

use bytes::{Buf, BytesMut};

use crate::record::take_record;
use crate::{BatchBuilder, BatchError, BatchHeader, BatchKind, Compression, HEADER_LEN, LeaderEpoch, ProducerEpoch};

/// The length of every marker in bytes.
pub const MARKER_LEN: usize = 78;

/// How a transaction ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionOutcome {
    Abort,
    Commit,
}

/// The end of one producer's transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub producer: ProducerEpoch,
    pub outcome: TransactionOutcome,
    /// The leader epoch of the coordinator's partition.
    pub coordinator_epoch: LeaderEpoch,
    /// When the coordinator decided the outcome, in Unix milliseconds. Within one producer epoch it rises with each
    /// decision, and a marker that is sent again keeps it. It is [`Marker::UNDECIDED`] in an operator's abort.
    pub decided_at: i64,
}

impl Marker {
    /// A time that is before that of every decision.
    pub const UNDECIDED: i64 = -1;

    /// Encodes the marker as a batch.
    pub fn encode(&self) -> (BatchHeader, BytesMut) {
        let key = [0, 0, 0, u8::from(self.outcome == TransactionOutcome::Commit)];
        let value = [&[0, 0][..], &self.coordinator_epoch.0.to_be_bytes()].concat();
        let mut builder = BatchBuilder::with_capacity(MARKER_LEN);
        builder.push(self.decided_at, Some(&key), Some(&value), &[]);
        let kind = BatchKind::Marker { outcome: self.outcome, coordinator_epoch: self.coordinator_epoch };
        builder.finish_as(kind, Compression::None, Some(self.producer.at_sequence(0)))
    }
}

impl BatchHeader {
    /// `None` unless this batch is a marker.
    pub fn marker(&self) -> Option<Marker> {
        let BatchKind::Marker { outcome, coordinator_epoch } = self.kind else { return None };
        Some(Marker { producer: self.producer?.producer(), outcome, coordinator_epoch, decided_at: self.max_timestamp })
    }
}

const NO_MARKER: BatchError = BatchError::Malformed("it is a control batch, but not a transaction marker");

/// Takes the first batch off bytes from a log of Apache Kafka, and checks its CRC.
///
/// Kafka's cleaner rewrites an old marker in two steps. First it adds a time for the deletion, which changes the length.
/// Later it may remove the record. Both forms are returned as ordinary markers. The second has lost its outcome, and none
/// of its transaction's records remain. So it becomes an abort with the time [`Marker::UNDECIDED`].
pub fn take_kafka_batch(bytes: &mut BytesMut) -> Result<(BatchHeader, BytesMut), BatchError> {
    let emptied = BatchKind::Marker { outcome: TransactionOutcome::Abort, coordinator_epoch: LeaderEpoch(0) };
    let control_kind = |bytes: &[u8], len| if len == HEADER_LEN { Ok(emptied) } else { parse_record(bytes, len) };
    let header = BatchHeader::parse_with(bytes, control_kind)?.check_crc(bytes)?;
    let batch = bytes.split_to(header.len);
    let Some(marker) = header.marker().filter(|_| header.len != MARKER_LEN) else { return Ok((header, batch)) };
    let decided_at = if header.len == HEADER_LEN { Marker::UNDECIDED } else { marker.decided_at };
    let (encoded, mut batch) = Marker { decided_at, ..marker }.encode();
    let header = BatchHeader { base_offset: header.base_offset, ..encoded };
    header.write(&mut batch);
    Ok((header, batch))
}

/// Reads the record of a control batch, which begins at the start of `bytes` and has `len` bytes.
pub(crate) fn parse_kind(bytes: &[u8], len: usize) -> Result<BatchKind, BatchError> {
    if len == MARKER_LEN { parse_record(bytes, len) } else { Err(NO_MARKER) }
}

fn parse_record(bytes: &[u8], len: usize) -> Result<BatchKind, BatchError> {
    let mut body = bytes.get(HEADER_LEN..len).ok_or(BatchError::Incomplete { needed: len, available: bytes.len() })?;
    let record = take_record(&mut body, |_, _| ())?;
    let outcome = match record.key {
        Some([0, 0, 0, 0]) => TransactionOutcome::Abort,
        Some([0, 0, 0, 1]) => TransactionOutcome::Commit,
        _ => return Err(NO_MARKER),
    };
    let epoch = record.value.and_then(|value| value.strip_prefix(&[0, 0])?.try_get_u32().ok()).ok_or(NO_MARKER)?;
    Ok(BatchKind::Marker { outcome, coordinator_epoch: LeaderEpoch(epoch) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Offset, ProducerId};

    #[test]
    fn a_marker_that_kafka_has_cleaned_becomes_an_ordinary_marker() {
        let marker = Marker {
            producer: ProducerEpoch { id: ProducerId(7), epoch: 2 },
            outcome: TransactionOutcome::Commit,
            coordinator_epoch: LeaderEpoch(3),
            decided_at: 1000,
        };
        let (header, mut ordinary) = marker.encode();
        let header = BatchHeader { base_offset: Offset(9), ..header };
        header.write(&mut ordinary);
        // The base timestamp is 65 ms later, so the record's delta takes two bytes.
        let mut longer = [&ordinary[..HEADER_LEN], &[34, 0, 0x81, 1], &ordinary[HEADER_LEN + 3..]].concat();
        BatchHeader { len: longer.len(), base_timestamp: 1065, ..header }.write(&mut longer);
        let mut emptied = vec![0; HEADER_LEN];
        BatchHeader { len: HEADER_LEN, record_count: 0, ..header }.write(&mut emptied);
        assert_eq!((BatchHeader::parse(&longer), BatchHeader::parse(&emptied)), (Err(NO_MARKER), Err(NO_MARKER)));

        let mut log = BytesMut::from(&[&longer[..], &emptied, &ordinary, &longer[..70]].concat()[..]);
        assert_eq!(take_kafka_batch(&mut log), Ok((header, ordinary.clone())));
        let abort = BatchHeader::parse_checked(&take_kafka_batch(&mut log).unwrap().1).unwrap();
        let (outcome, coordinator_epoch) = (TransactionOutcome::Abort, LeaderEpoch(0));
        let expected = Marker { outcome, coordinator_epoch, decided_at: Marker::UNDECIDED, ..marker };
        assert_eq!((abort.marker(), abort.end_offset()), (Some(expected), Offset(10)));
        assert_eq!(take_kafka_batch(&mut log), Ok((header, ordinary)));
        assert!(matches!(take_kafka_batch(&mut log), Err(BatchError::Incomplete { .. })));
        longer[30] ^= 1;
        assert!(matches!(take_kafka_batch(&mut longer[..].into()), Err(BatchError::Crc { .. })));
    }
}
