//! What every kind of coordinator needs: loading a partition of an internal topic, appending to it, waiting for the
//! commit, and resigning when the partition's leader changes.
//!
//! A coordinator is a pure [`StateMachine`] whose state is the records of one partition. A [`CoordinatorRuntime`] runs
//! one for each such partition that a shard leads. The group coordinator and the transaction coordinator are such
//! state machines.

mod runtime;

use std::time::Instant;

use abreast_config::ClusterSettings;
use abreast_net::groups::partition_for_group;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{BatchHeader, LeaderEpoch, PartitionId, Record};
use bytes::BytesMut;
pub use runtime::{CoordinatorRuntime, TaskQueue};
use tokio::sync::oneshot;

use crate::metadata::Image;
use crate::replication::TransactionContext;

/// A response that may not be ready yet. If the coordinator is dropped first, the channel closes without a response.
pub type PendingResponse<T> = oneshot::Receiver<Result<T, Refusal>>;
/// The sending end of a [`PendingResponse`].
pub type ResponseSender<T> = oneshot::Sender<Result<T, Refusal>>;

/// The partition of an internal topic whose leader coordinates `key`. `None` until the topic has been created.
pub fn partition_for(image: &Image, topic: &str, key: &str) -> Option<PartitionId> {
    let topic = image.topic_named(topic)?;
    Some(PartitionId { topic: topic.id, index: partition_for_group(key, topic.partitions.len()) })
}

/// A batch that a state machine wants appended to its partition.
pub struct CoordinatorWrite {
    /// The number by which [`StateMachine::on_written`] names the write.
    pub number: u64,
    pub batch: BytesMut,
    /// Set if the batch holds records of a transaction. Later writes may overtake it while it is verified.
    pub transaction: Option<TransactionContext>,
}

/// What a state machine is told with each input, because it reads no clock and no metadata by itself.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub now: Instant,
    /// The time in Unix milliseconds, for anything that outlasts the process.
    pub clock: i64,
    /// The coordinator epoch, which is the leader epoch of the coordinator's partition.
    pub epoch: LeaderEpoch,
    pub image: &'a Image,
    pub settings: &'a ClusterSettings,
    /// How many more bytes of memory the shard's coordinators of this kind may use.
    pub free_bytes: usize,
}

/// The coordinator of one partition of an internal topic. It does no I/O: requests and the time go in, and numbered
/// writes come out.
///
/// The runtime calls [`new`](Self::new), then [`replay`](Self::replay) for each record of the log, and then
/// [`open`](Self::open). Only after that does the coordinator get requests. It is dropped when its node stops leading
/// the partition, or when nobody can know whether one of its writes is in the log.
pub trait StateMachine: Sized + 'static {
    /// The internal topic that holds the state.
    const TOPIC: &'static str;
    /// What is coordinated, such as `group`, for messages.
    const SUBJECT: &'static str;
    /// The most memory that all the coordinators of this kind on one shard may use.
    const MAX_SHARD_BYTES: usize;
    /// The error that a client gets if its request leads to a batch that is too large for the log.
    const WRITE_TOO_LARGE: ErrorCode;

    type ReplayError: std::fmt::Display;
    /// Work for other nodes, which the runtime puts in its [`TaskQueue`].
    type Task;

    /// `seed` is for the coordinator's random numbers. No two coordinators may be given the same seed.
    fn new(now: Instant, seed: u64) -> Self;

    /// Applies one committed record of the log. After an error, the partition has no coordinator.
    fn replay(&mut self, now: Instant, batch: &BatchHeader, record: &Record) -> Result<(), Self::ReplayError>;

    /// The whole log has been replayed.
    fn open(&mut self, context: &Context);

    /// About how much memory the coordinator uses.
    fn memory_bytes(&self) -> usize;

    /// Batches to append in this order.
    fn take_writes(&mut self) -> Vec<CoordinatorWrite>;

    fn take_tasks(&mut self) -> Vec<Self::Task> {
        Vec::new()
    }

    /// A write is committed, or is certainly not in the log. Writes that succeed are reported in the log's order.
    fn on_written(&mut self, context: &Context, number: u64, outcome: Result<(), Refusal>);

    /// When [`on_timer`](Self::on_timer) next has something to do. It may also be called earlier.
    fn deadline(&self) -> Instant;

    fn on_timer(&mut self, context: &Context);
}
