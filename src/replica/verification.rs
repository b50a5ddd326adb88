//! How a replica asks the coordinator of a transaction. Replicas cannot reach a coordinator themselves, so their requests
//! go into a queue, which the shard's broker serves.

use abreast_record::PartitionId;
use tokio::sync::mpsc;

use super::Reply;
use crate::replication::{Verification, Verified};

/// A request of one replica. `reply` must be called.
pub struct PendingVerification {
    pub partition: PartitionId,
    pub request: Verification,
    pub reply: Reply<Verified>,
}

/// The receiving end of a shard's queue. The queue has no limit of its own, because each replica limits its requests.
pub type VerificationQueue = mpsc::UnboundedReceiver<PendingVerification>;
