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

/// Reads the record of a control batch, which begins at the start of `bytes` and has `len` bytes.
pub(crate) fn parse_kind(bytes: &[u8], len: usize) -> Result<BatchKind, BatchError> {
    const NO_MARKER: BatchError = BatchError::Malformed("it is a control batch, but not a transaction marker");
    if len != MARKER_LEN {
        return Err(NO_MARKER);
    }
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
