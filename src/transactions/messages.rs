//! The requests that a transaction coordinator takes, its responses, and the work that it hands to the broker.

use std::sync::Arc;

use abreast_record::{Marker, PartitionId, ProducerEpoch, TransactionOutcome};

use crate::replication::TransactionVersion;

/// A request about one transactional id. The response to each is a [`ProducerStatus`].
#[derive(Clone, Debug)]
pub enum TransactionRequest {
    /// Gives the caller a new epoch, which fences the id's earlier producers. An open transaction is aborted first.
    Init {
        timeout_ms: i32,
        /// Set by a producer that already has the id, and only needs a new epoch.
        current: Option<ProducerEpoch>,
    },
    /// Adds partitions to the producer's transaction, and begins one if none is open.
    Add { producer: ProducerEpoch, partitions: Vec<PartitionId> },
    /// Like `Add`, from the partition's leader under V2.
    AddForLeader { producer: ProducerEpoch, partition: PartitionId },
    /// Fails unless the partition is in the producer's open transaction.
    Verify { producer: ProducerEpoch, partition: PartitionId },
    /// It is answered once the decision is committed. The markers are written after that.
    End { producer: ProducerEpoch, outcome: TransactionOutcome, version: TransactionVersion },
}

/// The producer of a transactional id, after a request has been carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerStatus {
    pub producer: ProducerEpoch,
    /// The [`Marker::decided_at`] of the last decision in the producer's epoch.
    pub last_decided_at: i64,
}

/// The state of a transactional id. `Debug` gives the names that Kafka's tools show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum TransactionState {
    /// The producer has had no transaction since it got its epoch.
    Empty,
    Ongoing,
    /// The transaction is committed, and some partitions still lack their markers.
    PrepareCommit,
    /// The transaction is aborted, and some partitions still lack their markers.
    PrepareAbort,
    CompleteCommit,
    CompleteAbort,
}

impl TransactionState {
    pub const ALL: [TransactionState; 6] = {
        use TransactionState::*;
        [Empty, Ongoing, PrepareCommit, PrepareAbort, CompleteCommit, CompleteAbort]
    };

    /// The outcome whose markers are being written.
    pub(super) fn prepared(self) -> Option<TransactionOutcome> {
        match self {
            TransactionState::PrepareCommit => Some(TransactionOutcome::Commit),
            TransactionState::PrepareAbort => Some(TransactionOutcome::Abort),
            _ => None,
        }
    }

    pub(super) fn complete(outcome: TransactionOutcome) -> TransactionState {
        match outcome {
            TransactionOutcome::Commit => TransactionState::CompleteCommit,
            TransactionOutcome::Abort => TransactionState::CompleteAbort,
        }
    }

    /// Whether a transaction has begun, and not all of its markers are written.
    pub fn is_open(self) -> bool {
        self == TransactionState::Ongoing || self.prepared().is_some()
    }
}

/// A transactional id, as an operator is shown it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DescribedTransaction {
    pub id: Arc<str>,
    pub state: TransactionState,
    pub producer: ProducerEpoch,
    pub timeout_ms: u32,
    /// When the last transaction began, in Unix milliseconds.
    pub started_at: Option<i64>,
    /// The transaction's partitions that have no marker yet. A listing leaves them out.
    pub partitions: Vec<PartitionId>,
}

/// The transactional ids that one shard coordinates.
#[derive(Clone, Debug, Default)]
pub struct ListedTransactions {
    pub transactions: Vec<DescribedTransaction>,
    /// The partitions of the transaction log that the list covers.
    pub partitions: Vec<u32>,
}

/// Asks the broker to write a marker to each of these partitions, and to report each to
/// [`on_marker_written`](super::TransactionCoordinator::on_marker_written).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MarkerTask {
    pub id: Arc<str>,
    pub marker: Marker,
    pub partitions: Vec<PartitionId>,
}
