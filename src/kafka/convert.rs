//! Conversions between Kafka's wire values and the node's own types: signed numbers with -1 for none, UUIDs, error
//! codes and addresses. The file also has two functions for working through the items of a request.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

use abreast_config::Listener;
use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{ClusterId, LeaderEpoch, NodeId, PartitionId, ProducerEpoch, ProducerId, TopicId};
use futures_util::future::join_all;
use kafka_protocol::messages::{BrokerId, TopicName};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::requests::Topic;
use crate::metadata::{self, Image, NodeInfo};
use crate::replication::IsolationLevel;

/// The timeout for a metadata change whose request has no timeout field.
pub(super) const DEFAULT_TIMEOUT_MS: i32 = 30_000;
const MAX_MESSAGE_CHARS: usize = 1000;

/// Kafka's code for an ACL operation. The codes start at 2, after `UNKNOWN` and `ANY`.
pub(super) fn operation_number(operation: Operation) -> i8 {
    Operation::EACH.iter().position(|&known| known == operation).map_or(0, |index| index as i8 + 2)
}

/// A negative broker id becomes an id that no node has.
pub(super) fn nodes(ids: &[i32]) -> Vec<NodeId> {
    ids.iter().map(|&id| NodeId(id as u32)).collect()
}

pub(super) fn text(value: impl ToString) -> StrBytes {
    value.to_string().into()
}

pub(super) fn topic_name(name: impl ToString) -> TopicName {
    TopicName(text(name))
}

/// Kafka's error code for a refusal. A code that only Abreast has becomes the nearest Kafka code.
pub(super) fn refusal_code(refusal: &Refusal) -> i16 {
    match refusal.code() {
        ErrorCode::LeadershipLost => ErrorCode::NotLeaderOrFollower,
        ErrorCode::LogTruncated => ErrorCode::OffsetOutOfRange,
        code => code,
    }
    .number()
}

/// Kafka's error code for an outcome, which is 0 for success.
pub(super) fn error_code<T>(outcome: &Result<T, Refusal>) -> i16 {
    outcome.as_ref().err().map_or(0, refusal_code)
}

pub(super) fn error_message<T>(outcome: &Result<T, Refusal>) -> Option<StrBytes> {
    outcome.as_ref().err().map(|refusal| refusal.message.chars().take(MAX_MESSAGE_CHARS).collect::<String>().into())
}

pub(super) fn invalid_request(message: impl ToString) -> Refusal {
    Refusal::new(ErrorCode::InvalidRequest, message)
}

/// A negative number counts as zero.
pub(super) fn non_negative(signed: i32) -> u32 {
    signed.try_into().unwrap_or(0)
}

/// A negative number of milliseconds counts as zero.
pub(super) fn duration(millis: i32) -> Duration {
    Duration::from_millis(non_negative(millis).into())
}

/// Rounds up, so that a client that waits this long is within its quota.
pub(super) fn throttle_time_ms(time: Duration) -> i32 {
    time.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX)
}

pub(super) fn outcome_code(outcome: Result<(), ErrorCode>) -> i16 {
    outcome.err().map_or(0, ErrorCode::number)
}

pub(super) fn epoch(signed: i32) -> Option<LeaderEpoch> {
    signed.try_into().ok().map(LeaderEpoch)
}

/// A negative id or epoch becomes one that no producer has.
pub(super) fn producer(id: i64, epoch: i16) -> ProducerEpoch {
    ProducerEpoch { id: ProducerId(id as u64), epoch: epoch as u16 }
}

pub(super) fn isolation(level: i8) -> IsolationLevel {
    if level == 1 { IsolationLevel::ReadCommitted } else { IsolationLevel::ReadUncommitted }
}

pub(super) fn signed_epoch(epoch: Option<LeaderEpoch>) -> i32 {
    epoch.map_or(-1, |epoch| epoch.0 as i32)
}

pub(super) fn broker(node: impl Into<Option<NodeId>>) -> BrokerId {
    BrokerId(node.into().map_or(-1, |node| node.0 as i32))
}

pub(super) fn brokers<'a>(nodes: impl IntoIterator<Item = &'a NodeId>) -> Vec<BrokerId> {
    nodes.into_iter().map(|&node| broker(node)).collect()
}

/// Where the clients of one listener reach a node.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub id: BrokerId,
    pub host: StrBytes,
    pub port: i32,
    pub rack: Option<StrBytes>,
}

impl Endpoint {
    /// `None` if the node has no listener with the name of this one.
    pub fn of(node: &NodeInfo, listener: &Listener) -> Option<Endpoint> {
        let (host, port) = node.address_of(listener.extra_name())?.rsplit_once(':')?;
        let host = text(host.trim_matches(['[', ']']));
        Some(Endpoint { id: broker(node.id), host, port: port.parse().ok()?, rack: node.rack.as_ref().map(text) })
    }
}

/// The partition's leader and leader epoch, if `refusal` means that the client has the wrong leader or an old epoch.
pub(super) fn leader_hint(
    image: &Image,
    listener: &Listener,
    id: PartitionId,
    refusal: &Refusal,
) -> Option<(Endpoint, LeaderEpoch)> {
    use ErrorCode::{FencedLeaderEpoch, LeadershipLost, NotLeaderOrFollower};
    let state = image.partition(id)?;
    let leader = Endpoint::of(image.nodes.get(&state.leader?)?, listener)?;
    matches!(refusal.code(), NotLeaderOrFollower | LeadershipLost | FencedLeaderEpoch)
        .then_some((leader, state.leader_epoch))
}

/// A topic's UUID is the cluster's id followed by the topic's id. This makes the UUID unique and never zero.
pub(super) fn topic_uuid(cluster: ClusterId, topic: TopicId) -> Uuid {
    Uuid::from_u64_pair(cluster.0, topic.0)
}

pub(super) fn topic_with_uuid(image: &Image, cluster: ClusterId, id: Uuid) -> Result<&metadata::Topic, Refusal> {
    let (high, low) = id.as_u64_pair();
    let topic = image.topics.get(&TopicId(low)).filter(|_| high == cluster.0);
    topic.ok_or_else(|| Refusal::new(ErrorCode::UnknownTopicId, "no topic has this id"))
}

pub(super) fn partition_in(topic: &metadata::Topic, index: i32) -> Result<PartitionId, Refusal> {
    let missing = || Refusal::new(ErrorCode::UnknownTopicOrPartition, format!("the topic has no partition {index}"));
    let index = u32::try_from(index).ok().filter(|&index| (index as usize) < topic.partitions.len());
    Ok(PartitionId { topic: topic.id, index: index.ok_or_else(missing)? })
}

pub(super) fn partition(image: &Image, topic: &str, index: i32) -> Result<PartitionId, Refusal> {
    partition_in(image.find_topic(topic)?, index)
}

/// Starts the work for every partition before it waits for any. The results have the same topics and order as the
/// request.
pub(super) async fn for_each_partition<P, F: Future>(
    topics: Vec<Topic<P>>,
    mut work: impl FnMut(&StrBytes, P) -> F,
) -> impl Iterator<Item = (TopicName, Vec<F::Output>)> {
    let started = topics.into_iter().map(|Topic { name, partitions }| {
        let outcomes = join_all(partitions.into_iter().map(|partition| work(&name, partition)));
        async { (TopicName(name), outcomes.await) }
    });
    join_all(started).await.into_iter()
}

/// Keeps the first item for each key, in order. An item is paired with a refusal if its key occurred more than once.
pub(super) fn deduplicate<T, K: Eq + Hash>(items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<(T, Result<(), Refusal>)> {
    let mut seen = HashMap::new();
    let mut distinct = Vec::new();
    for item in items {
        let next = distinct.len();
        match *seen.entry(key(&item)).or_insert(next) {
            index if index == next => distinct.push((item, Ok(()))),
            index => distinct[index].1 = Err(invalid_request("the request names this resource more than once")),
        }
    }
    distinct
}
