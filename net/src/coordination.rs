//! The requests between a transaction's coordinator and the leaders of its partitions. Only a node may send them.

use abreast_record::{LeaderEpoch, PartitionId, ProducerEpoch};
use rkyv::{Archive, Deserialize, Serialize};

use crate::frame::Message;
use crate::rpc::Request;

requests! {
    since 2;
    194: WriteMarker => MarkerWritten,
    196: VerifyTransaction => TransactionVerified,
}

wire! {
    /// From a coordinator to a partition's leader. The reply comes once the marker is committed.
    pub struct WriteMarker {
        pub partition: PartitionId,
        pub producer: ProducerEpoch,
        pub commits: bool,
        pub coordinator_epoch: LeaderEpoch,
        /// The marker's timestamp, which identifies the decision within the producer's epoch.
        pub decided_at: i64,
    }

    /// The reply to [`WriteMarker`].
    pub struct MarkerWritten;

    /// From a partition's leader to a coordinator. It fails unless the partition is in the producer's open transaction.
    pub struct VerifyTransaction {
        pub id: String,
        pub producer: ProducerEpoch,
        pub partition: PartitionId,
        /// The coordinator adds the partition to the transaction, and begins one if none is open.
        pub adds: bool,
    }

    /// The reply to [`VerifyTransaction`].
    pub struct TransactionVerified {
        /// The `decided_at` of the last decision in the producer's epoch, or -1.
        pub last_decided_at: i64,
    }
}
