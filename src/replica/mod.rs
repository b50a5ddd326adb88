//! Partition replicas at work: the actor that runs the replication protocol over one log, the manager of a shard's
//! replicas, and the links between replicas on different nodes.
//!
//! Everything outside this module reaches a replica through its [`ReplicaHandle`].

mod actor;
mod cleaner;
mod consumers;
mod follower_link;
mod handle;
mod intake;
mod latency;
mod leader_link;
mod lifecycle;
mod link_frames;
mod manager;
mod mirrored_writes;
mod producer_expiry;
mod reply;
mod requests;
mod scrub;
mod send_budget;
mod throttle;
mod verification;

pub use cleaner::run_cleaner;
pub use handle::ReplicaHandle;
pub use intake::{check_batch, inspect_records, recompress};
pub use lifecycle::{FoundLog, LogEnds, RecoveryProgress, ReplicaLifecycle};
pub use manager::ReplicaManager;
pub use mirrored_writes::{MirroredWrite, MirroredWrites};
pub use producer_expiry::run_producer_expiry;
pub use reply::{Reply, ReplyFuture};
pub use requests::{
    ActiveProducer, Append, AppendError, AppendReply, Appended, BadRecord, BlockingTransaction, Checksum,
    ChecksumRequest, FetchPosition, FetchRequest, Fetched, FoundOffset, OffsetQuery, Probe, RecordFault, ReplicaStatus,
};
pub use scrub::run_scrubber;
pub use send_budget::SendBudget;
pub use throttle::Throttles;
pub use verification::{PendingVerification, VerificationQueue};
