//! Internal to Abreast, apart from what `abreast-client` re-exports: the record batch format and the id types.
//!
//! Batches have Kafka's v2 layout, and are stored and sent exactly as the producer encoded them. No function in this
//! crate panics, whatever bytes it is given.

mod batch;
mod builder;
mod check;
mod compression;
mod crc;
mod error;
mod filter;
mod ids;
mod marker;
#[cfg(feature = "recompress")]
mod recompress;
mod record;
mod varint;

pub use batch::{BatchHeader, BatchKind, HEADER_LEN, MAX_BATCH_LEN, ProducerStamp, batches, stamp};
pub use builder::BatchBuilder;
pub use check::{CheckedBatch, NO_TIMESTAMP, check_produced, check_within};
pub use compression::{Compression, MAX_EXPANDED_LEN};
pub use crc::{crc32c, crc32c_append};
pub use error::BatchError;
pub use filter::RecordRef;
pub use ids::{
    ClusterId, DirectoryId, LeaderEpoch, NodeEpoch, NodeId, Offset, PartitionEpoch, PartitionId, ProducerEpoch,
    ProducerId, TopicId,
};
pub use marker::{MARKER_LEN, Marker, TransactionOutcome, take_kafka_batch};
#[cfg(feature = "recompress")]
pub use recompress::Recompression;
pub use record::{Header, Record, Records};

/// Milliseconds since the Unix epoch, the unit of record timestamps.
pub fn unix_millis(time: std::time::SystemTime) -> i64 {
    let since = time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    i64::try_from(since.as_millis()).unwrap_or(i64::MAX)
}
