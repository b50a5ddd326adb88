//! The requests of transactional producers, of consumers that read only committed transactions, and of operators. They
//! follow version 2 of Kafka's transaction protocol. Times are in milliseconds.

use abreast_record::{LeaderEpoch, NodeId, Offset, PartitionId, ProducerEpoch};
use rkyv::{Archive, Deserialize, Serialize};

use crate::api::{Fetch, FindOffset, FoundOffset, Produced};
use crate::frame::Message;
use crate::groups::{CommitOffsets, FetchOffsets, FetchedOffsets, OffsetsCommitted};
use crate::rpc::Request;

/// The topic that holds the state of transactional ids. The leader of an id's partition is its coordinator.
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

/// Whether the topic holds the state of coordinators, which alone may write to it.
pub fn is_internal_topic(name: &str) -> bool {
    name == crate::groups::OFFSETS_TOPIC || name == TRANSACTIONS_TOPIC
}

requests! {
    since 2;
    170: FindTransactionCoordinator => TransactionCoordinator,
    172: InitTransactions => TransactionsInitialized,
    174: EndTransaction => TransactionEnded,
    176: ProduceInTransaction => ProducedInTransaction,
    178: CommitOffsetsInTransaction => OffsetsInTransaction,
    180: FetchCommitted => FetchedCommitted,
    182: FindStableOffset => FoundStableOffset,
    184: FetchStableOffsets => FetchedStableOffsets,
    186: ListTransactions => ListedTransactions,
    188: DescribeTransaction => DescribedTransaction,
    190: DescribeProducers => DescribedProducers,
    192: AbortInPartition => AbortedInPartition,
}

wire! {
    /// Finds an id's coordinator. Any node answers, and first creates [`TRANSACTIONS_TOPIC`] if that does not exist.
    pub struct FindTransactionCoordinator {
        pub id: String,
    }

    /// The reply to [`FindTransactionCoordinator`].
    pub struct TransactionCoordinator {
        pub node: NodeId,
    }

    /// Fences the id's earlier producers, and aborts their open transaction.
    pub struct InitTransactions {
        pub id: String,
        pub timeout: u32,
        /// Set by a producer that already has the id, and only needs a new epoch.
        pub current: Option<ProducerEpoch>,
    }

    /// The reply to [`InitTransactions`].
    pub struct TransactionsInitialized {
        pub producer: ProducerEpoch,
    }

    /// Commits or aborts the producer's transaction. It is safe to repeat.
    pub struct EndTransaction {
        pub id: String,
        pub producer: ProducerEpoch,
        pub commits: bool,
    }

    /// The reply to [`EndTransaction`], with the epoch of the next transaction.
    pub struct TransactionEnded {
        pub producer: ProducerEpoch,
    }

    /// Appends to a partition with `acks=all`, and adds the partition to the transaction. The payload is one batch.
    pub struct ProduceInTransaction {
        pub id: String,
        pub partition: PartitionId,
        pub timeout: u32,
    }

    /// The reply to [`ProduceInTransaction`].
    pub struct ProducedInTransaction(pub Produced);

    /// Writes a group's offsets, which take effect when the transaction commits. It goes to the group's coordinator.
    pub struct CommitOffsetsInTransaction {
        pub id: String,
        pub producer: ProducerEpoch,
        pub offsets: CommitOffsets,
    }

    /// The reply to [`CommitOffsetsInTransaction`].
    pub struct OffsetsInTransaction(pub OffsetsCommitted);

    /// Like [`Fetch`], but only below the last stable offset.
    pub struct FetchCommitted(pub Fetch);

    /// The reply to [`FetchCommitted`]. In the payload, the batches of aborted transactions have no records.
    pub struct FetchedCommitted {
        pub stable_end: Offset,
    }

    /// Like [`FindOffset`], with the last stable offset in place of the high watermark.
    pub struct FindStableOffset(pub FindOffset);

    /// The reply to [`FindStableOffset`].
    pub struct FoundStableOffset(pub FoundOffset);

    /// Like [`FetchOffsets`], but it fails with `UnstableOffsetCommit` while an open transaction has one of the offsets.
    pub struct FetchStableOffsets(pub FetchOffsets);

    /// The reply to [`FetchStableOffsets`].
    pub struct FetchedStableOffsets(pub FetchedOffsets);

    /// Lists the transactional ids that one shard coordinates.
    pub struct ListTransactions {
        /// Leaves out the ids that have no open transaction.
        pub only_open: bool,
    }

    /// The reply to [`ListTransactions`].
    pub struct ListedTransactions {
        /// Their lists of partitions are empty.
        pub transactions: Vec<DescribedTransaction>,
        /// The partitions of [`TRANSACTIONS_TOPIC`] that the answer covers.
        pub partitions: Vec<u32>,
    }

    /// Asks an id's coordinator about it.
    pub struct DescribeTransaction {
        pub id: String,
    }

    /// The reply to [`DescribeTransaction`].
    pub struct DescribedTransaction {
        pub id: String,
        /// Kafka's name of the state, such as `Ongoing`.
        pub state: String,
        pub producer: ProducerEpoch,
        pub timeout: u32,
        /// When the last transaction began, since the Unix epoch.
        pub started_at: Option<i64>,
        /// The transaction's partitions that have no marker yet, each as a topic's name and an index.
        pub partitions: Vec<(String, u32)>,
    }

    /// Asks a replica which producers it knows.
    pub struct DescribeProducers {
        pub partition: PartitionId,
    }

    /// The reply to [`DescribeProducers`].
    pub struct DescribedProducers {
        pub producers: Vec<DescribedProducer>,
    }

    /// What a replica knows of one producer.
    pub struct DescribedProducer {
        pub producer: ProducerEpoch,
        /// The coordinator epoch of the producer's last marker.
        pub coordinator_epoch: Option<LeaderEpoch>,
        /// The first offset of the producer's open transaction.
        pub transaction_start: Option<Offset>,
    }

    /// Asks a partition's leader to write an abort marker, without the transaction's coordinator.
    pub struct AbortInPartition {
        pub partition: PartitionId,
        pub producer: ProducerEpoch,
        pub coordinator_epoch: LeaderEpoch,
    }

    /// The reply to [`AbortInPartition`].
    pub struct AbortedInPartition;
}
