//! What can be asked of a replica, and what it answers.

use std::time::{Duration, Instant};

use abreast_net::Refusal;
use abreast_record::{BatchHeader, CheckedBatch, LeaderEpoch, NodeId, Offset, PartitionId, ProducerEpoch, ProducerId};
use abreast_storage::{AbortedBatches, Batch, ProducerDescription};
use bytes::BytesMut;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{Reply, SendBudget};
use crate::replication::{Acks, IsolationLevel, TransactionContext};

/// One batch to append, which has passed [`check_batch`](super::check_batch).
pub struct Append {
    pub checked: CheckedBatch,
    pub bytes: BytesMut,
    pub acks: Acks,
    /// See [`Write::follows_refused_batch`](crate::replication::Write::follows_refused_batch).
    pub follows_refused_batch: bool,
    /// Set if the batch holds records of a transaction.
    pub transaction: Option<TransactionContext>,
    /// When the batch reached this node, for the latency metrics.
    pub arrived: Instant,
    pub deadline: Instant,
}

impl Append {
    /// A batch that this node has made itself. It is answered once it is committed.
    pub fn internal(header: BatchHeader, bytes: BytesMut, timeout: Duration) -> Append {
        let arrived = Instant::now();
        Append {
            checked: CheckedBatch::trusted(header),
            bytes,
            acks: Acks::All,
            follows_refused_batch: false,
            transaction: None,
            arrived,
            deadline: arrived + timeout,
        }
    }
}

/// Where a batch is in the log.
pub struct Appended {
    pub base_offset: Offset,
    pub log_start: Offset,
    /// The timestamp that every record was given, if the topic has `message.timestamp.type=LogAppendTime`.
    pub append_time: Option<i64>,
}

/// Why a batch was not acked, with the details that Kafka's clients use.
pub struct AppendError {
    pub refusal: Refusal,
    /// Set if the batch reached a replica.
    pub log_start: Option<Offset>,
    /// The records for which the batch was refused, if the other records would have been accepted.
    pub bad_records: Vec<BadRecord>,
}

impl From<Refusal> for AppendError {
    fn from(refusal: Refusal) -> AppendError {
        AppendError { refusal, log_start: None, bad_records: Vec::new() }
    }
}

/// The callback that receives the outcome of an [`Append`].
pub type AppendReply = Reply<Appended, AppendError>;

/// A record that its topic does not accept.
pub struct BadRecord {
    /// The record's position in its batch, counted from 0.
    pub index: u32,
    pub fault: RecordFault,
}

/// What is wrong with a [`BadRecord`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordFault {
    #[error("the topic is compacted, and this record has no key")]
    NoKey,
    #[error("this record's timestamp is further in the future than message.timestamp.after.max.ms allows")]
    FutureTimestamp,
    #[error("this record's timestamp is further in the past than message.timestamp.before.max.ms allows")]
    PastTimestamp,
}

/// Where a consumer wants to go on reading.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FetchPosition {
    /// The leader epoch in the consumer's metadata. Without it, the replica does not check the epoch.
    pub current_leader_epoch: Option<LeaderEpoch>,
    pub offset: Offset,
    /// The epoch of the last batch that the consumer read. It shows whether the log has been truncated since.
    pub last_epoch: Option<LeaderEpoch>,
    pub isolation: IsolationLevel,
}

/// A read of committed batches. If there are none yet, it waits for some until the deadline.
pub struct FetchRequest {
    pub position: FetchPosition,
    pub max_bytes: usize,
    pub deadline: Instant,
    /// The batches are read only once they fit into this budget.
    pub budget: SendBudget,
    /// Whether clients wait for the node's own use of the batches. Such a read of a backlog does not give way to writes.
    pub is_urgent: bool,
}

/// The batches that a fetch found.
pub struct Fetched {
    pub high_watermark: Offset,
    /// The last stable offset.
    pub stable_end: Offset,
    pub log_start: Offset,
    pub batches: Vec<Batch>,
    /// Under `ReadCommitted`, this covers every batch that belongs to an aborted transaction.
    pub aborted: AbortedBatches,
    /// The batches' share of the send budget. Hold it until they have been sent.
    pub permit: Option<OwnedSemaphorePermit>,
}

/// What a fetch would find. A consumer that waits on many partitions at once probes them all, and reads only some.
pub struct Probe {
    pub high_watermark: Offset,
    /// The last stable offset.
    pub stable_end: Offset,
    pub log_start: Offset,
    pub has_records: bool,
    pub is_leader: bool,
    pub max_batch_bytes: usize,
    /// On a leader, the followers that have already deleted the record at the consumer's offset.
    pub followers_starting_later: Vec<NodeId>,
    /// Closes when this probe may be out of date.
    pub changed: oneshot::Receiver<()>,
}

/// Which offset of a partition to look up. Under `ReadCommitted`, the last stable offset takes the place of the high
/// watermark.
#[derive(Clone, Copy)]
pub enum OffsetQuery {
    Earliest,
    /// The high watermark.
    Latest,
    /// The first committed record with at least this timestamp, or else the high watermark.
    Time(i64),
    /// The first committed record with the greatest timestamp, or else the high watermark.
    MaxTime,
    /// The end of the greatest known leader epoch that is not above this one.
    EndOfEpoch(LeaderEpoch),
}

/// The answer to an [`OffsetQuery`].
pub struct FoundOffset {
    pub offset: Offset,
    /// The record's timestamp, if a record was found by time.
    pub timestamp: Option<i64>,
    /// The epoch of the record there, or the epoch that ends there. `None` for an epoch that has not begun.
    pub epoch: Option<LeaderEpoch>,
}

/// Asks a replica to read the next part of `from..until` from its files, and to add those batches to a CRC32C.
#[derive(Clone, Copy)]
pub struct ChecksumRequest {
    pub from: Offset,
    pub until: Offset,
    /// The CRC32C so far.
    pub sum: u32,
}

/// The answer to a [`ChecksumRequest`].
pub struct Checksum {
    /// Where the next request should begin.
    pub next: Offset,
    /// How many bytes were read.
    pub bytes: u32,
    pub sum: u32,
}

/// A producer that a replica knows.
pub struct ActiveProducer {
    pub state: ProducerDescription,
    /// The greatest timestamp in the producer's last batch or marker, unless that has been deleted.
    pub last_timestamp: Option<i64>,
}

/// How far one replica has got.
pub struct ReplicaStatus {
    pub partition: PartitionId,
    pub start: Offset,
    pub high_watermark: Offset,
    pub end: Offset,
    pub size_bytes: u64,
    /// On a leader, how many records each follower is behind.
    pub follower_lags: Vec<(NodeId, u64)>,
    /// The open transaction that holds back the last stable offset.
    pub blocker: Option<BlockingTransaction>,
    /// On a mirrored partition, the producers that have a transaction open.
    pub open_transactions: Vec<ProducerEpoch>,
}

/// The open transaction at which a partition's `ReadCommitted` consumers wait.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct BlockingTransaction {
    pub producer: ProducerId,
    pub first_offset: Offset,
    /// The time since a status first showed this transaction. Its records' timestamps would not do, because the producer
    /// chooses them.
    pub seen_for_ms: u64,
}
