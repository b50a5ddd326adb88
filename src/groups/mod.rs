//! Consumer groups and their committed offsets. A group uses Kafka's classic protocol, or the newer
//! protocol of the module `consumer`.
//!
//! A [`GroupCoordinator`] is a pure state machine for the groups of one partition of `__consumer_offsets`. The
//! coordinator runtime runs one for each such partition that a shard leads.

mod consumer;
mod coordinator;
mod group;
mod member_requests;
mod messages;
mod offset_store;
mod offsets;
mod records;
mod shard;
#[cfg(test)]
mod tests;
mod transactions;

use abreast_net::{ErrorCode, Refusal};
use abreast_record::PartitionId;
use tokio::sync::oneshot;

pub use self::coordinator::GroupCoordinator;
pub use self::messages::*;
pub use self::offsets::{GroupProgress, find_partition_id, map_by_topic};
pub use self::shard::{GroupCoordinators, ShardProgress};
use crate::coordinator::{Context, PendingResponse, ResponseSender, partition_for};
use crate::metadata::{Image, OFFSETS_TOPIC};

/// The longest group name, instance id, protocol name or protocol type, in bytes.
const MAX_NAME_LEN: usize = crate::metadata::MAX_GROUP_NAME_LEN;
/// The limit for one group. Pending members, which have only been given an id, count too.
const MAX_MEMBERS: usize = 10_000;
const MAX_PROTOCOLS: usize = 32;
/// The limit for the metadata of one group's members, and separately for the group's offsets. With this limit, each of
/// the two fits in one record batch.
const MAX_GROUP_BYTES: usize = 16 << 20;
const MAX_ASSIGNMENT_BYTES: usize = 8 << 20;
/// The memory limit for all the groups of a shard.
const MAX_SHARD_BYTES: usize = 256 << 20;

impl Context<'_> {
    /// Fails unless the shard's groups may use `growth` more bytes.
    fn check_memory(&self, growth: usize) -> Result<(), Refusal> {
        if growth <= self.free_bytes {
            return Ok(());
        }
        let message =
            format!("the coordinator's groups have reached the limit of {MAX_SHARD_BYTES} bytes; delete unused groups");
        Err(Refusal::new(ErrorCode::PolicyViolation, message))
    }
}

/// A response that is ready immediately.
fn ready_response<T>(response: T) -> PendingResponse<T> {
    let (sender, receiver) = oneshot::channel();
    let _ = sender.send(Ok(response));
    receiver
}

/// Sends the outcome to a waiting request, if there is one.
fn respond<T>(sender: Option<ResponseSender<T>>, outcome: impl FnOnce() -> Result<T, Refusal>) {
    if let Some(sender) = sender {
        let _ = sender.send(outcome());
    }
}

/// The partition whose leader coordinates a group. `None` until the topic has been created.
pub fn partition_of(image: &Image, group: &str) -> Option<PartitionId> {
    partition_for(image, OFFSETS_TOPIC, group)
}
