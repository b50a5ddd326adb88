//! Consumer groups and their committed offsets: Kafka's classic group protocol.
//!
//! A [`Coordinator`] holds the groups of one partition of `__consumer_offsets`. It is synchronous: requests and the
//! time go in, and numbered writes and answers come out. `driver` runs one for each such partition that a shard leads.

mod coordinator;
mod driver;
mod group;
mod joining;
mod offsets;
mod records;
#[cfg(test)]
mod tests;

use std::time::Instant;

use abreast_config::ClusterSettings;
use abreast_net::groups::{OFFSETS_TOPIC, partition_for_group};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::PartitionId;
pub use coordinator::Coordinator;
pub use driver::Coordinators;
pub use offsets::{Progress, each, locate};
use tokio::sync::oneshot;

use crate::controller::Image;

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

/// What a request is judged by.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub now: Instant,
    /// In Unix milliseconds, for what outlasts the process.
    pub clock: i64,
    pub image: &'a Image,
    pub settings: &'a ClusterSettings,
    /// How many more bytes the shard's groups may hold.
    pub room: usize,
}

impl Context<'_> {
    fn check_room(&self, growth: usize) -> Result<(), Refusal> {
        if growth <= self.room {
            return Ok(());
        }
        let message = format!("the coordinator's groups hold {MAX_SHARD_BYTES} bytes; delete those that are unused");
        Err(Refusal::new(ErrorCode::PolicyViolation, message))
    }
}

/// An answer that may have to wait. It never comes if the coordinator is dropped first.
pub type Later<T> = oneshot::Receiver<Result<T, Refusal>>;
type Waiter<T> = oneshot::Sender<Result<T, Refusal>>;

fn at_once<T>(answer: T) -> Later<T> {
    let (waiter, later) = oneshot::channel();
    let _ = waiter.send(Ok(answer));
    later
}

fn answer<T>(waiter: Option<Waiter<T>>, outcome: impl FnOnce() -> Result<T, Refusal>) {
    if let Some(waiter) = waiter {
        let _ = waiter.send(outcome());
    }
}

/// As Kafka's tools show a member's address.
pub fn host_name(address: std::net::IpAddr) -> String {
    format!("/{}", address.to_canonical())
}

/// The partition whose leader coordinates a group. `None` until the topic has been made.
pub fn partition_of(image: &Image, group: &str) -> Option<PartitionId> {
    let topic = image.topic_named(OFFSETS_TOPIC)?;
    Some(PartitionId { topic: topic.id, index: partition_for_group(group, topic.partitions.len()) })
}
