//! The records of `__transaction_state`. Each holds the whole state of one transactional id, so the log can be compacted.
//!
//! A key holds the kind of record and then the id. A value holds a version number and an rkyv archive, so the fields of a
//! released struct here must never change. A record without a value is a tombstone, which deletes its id.

use std::sync::Arc;

use abreast_record::{BatchBuilder, Compression, Offset, PartitionId, ProducerEpoch, Record};
use bytes::BytesMut;
use rkyv::rancor::BoxedError;
use rkyv::{Archive, Deserialize, Serialize};

use super::TransactionState;

/// Far from the numbers that Kafka uses, so that Kafka's tools do not mistake these records for their own.
const KEY_KIND: [u8; 2] = [0x42, 0];
const VALUE_VERSION: [u8; 2] = [0, 1];

/// All that is stored about one transactional id. Times are in Unix milliseconds.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(super) struct TransactionMetadata {
    pub producer: ProducerEpoch,
    /// The epoch that the same producer had before. A request that names it is a retry, whose response was lost.
    pub previous: Option<ProducerEpoch>,
    pub timeout_ms: u32,
    pub state: TransactionState,
    /// Sorted. Once the outcome is decided, a partition is removed from the copy in memory when it has its marker.
    pub partitions: Vec<PartitionId>,
    pub started_at: Option<i64>,
    pub updated_at: i64,
    /// The `decided_at` of the last marker in the producer's epoch.
    pub decided_at: i64,
}

/// A record of the transaction log cannot be decoded. A newer release may have written it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the record at offset {0} is not in a format that this version of Abreast can read")]
pub struct UnreadableRecord(Offset);

pub(super) fn encode(id: &str, metadata: Option<&TransactionMetadata>, clock: i64) -> BytesMut {
    let value = metadata.map(|metadata| {
        rkyv::api::high::to_bytes_in::<_, BoxedError>(metadata, VALUE_VERSION.to_vec()).expect("a Vec takes any value")
    });
    let mut batch = BatchBuilder::with_capacity(0);
    batch.push(clock, Some(&[&KEY_KIND, id.as_bytes()].concat()), value.as_deref(), &[]);
    batch.finish(Compression::None, None)
}

/// Returns the transactional id, and its state unless the record is a tombstone.
pub(super) fn decode(record: &Record) -> Result<(Arc<str>, Option<TransactionMetadata>), UnreadableRecord> {
    let read = || {
        let id = str::from_utf8(record.key.as_deref()?.strip_prefix(&KEY_KIND)?).ok()?;
        let metadata = match record.value.as_deref() {
            Some(value) => Some(rkyv::from_bytes::<_, BoxedError>(value.strip_prefix(&VALUE_VERSION)?).ok()?),
            None => None,
        };
        Some((id.into(), metadata))
    };
    read().ok_or(UnreadableRecord(record.offset))
}
