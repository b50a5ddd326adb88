//! Consumer groups and their committed offsets: Kafka's classic group protocol.
//!
//! A [`GroupCoordinator`] is a pure state machine for the groups of one partition of `__consumer_offsets`. The
//! coordinator runtime runs one for each such partition that a shard leads.

mod coordinator;
mod group;
mod joining;
mod messages;
mod offsets;
mod records;
mod shard;
#[cfg(test)]
mod tests;

use abreast_net::groups::partition_for_group;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::PartitionId;
pub use coordinator::GroupCoordinator;
pub use messages::*;
pub use offsets::{GroupProgress, locate, map_by_topic};
pub use shard::GroupCoordinators;
use tokio::sync::oneshot;

use crate::coordinator::Context;
use crate::metadata::{Image, OFFSETS_TOPIC};

/// Of a group, an instance, a protocol or its type.
const MAX_NAME_LEN: usize = 4096;
/// Those that have only been given an id count too.
const MAX_MEMBERS: usize = 10_000;
const MAX_PROTOCOLS: usize = 32;
/// For what a group's members tell each other, and again for its offsets. Either then fits in one batch.
const MAX_GROUP_BYTES: usize = 16 << 20;
const MAX_ASSIGNMENT_BYTES: usize = 8 << 20;
/// For all the groups of a shard.
const MAX_SHARD_BYTES: usize = 256 << 20;

impl Context<'_> {
    fn check_memory(&self, growth: usize) -> Result<(), Refusal> {
        if growth <= self.free_bytes {
            return Ok(());
        }
        let message = format!("the coordinator's groups hold {MAX_SHARD_BYTES} bytes; delete those that are unused");
        Err(Refusal::new(ErrorCode::PolicyViolation, message))
    }
}

/// An answer that may have to wait. It never comes if the coordinator is dropped first.
pub type PendingResponse<T> = oneshot::Receiver<Result<T, Refusal>>;
type Waiter<T> = oneshot::Sender<Result<T, Refusal>>;

fn at_once<T>(answer: T) -> PendingResponse<T> {
    let (waiter, later) = oneshot::channel();
    let _ = waiter.send(Ok(answer));
    later
}

fn answer<T>(waiter: Option<Waiter<T>>, outcome: impl FnOnce() -> Result<T, Refusal>) {
    if let Some(waiter) = waiter {
        let _ = waiter.send(outcome());
    }
}

/// The partition whose leader coordinates a group. `None` until the topic has been made.
pub fn partition_of(image: &Image, group: &str) -> Option<PartitionId> {
    let topic = image.topic_named(OFFSETS_TOPIC)?;
    Some(PartitionId { topic: topic.id, index: partition_for_group(group, topic.partitions.len()) })
}
