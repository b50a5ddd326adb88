//! The types in which [`Admin`](crate::Admin) describes topics, nodes and events.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use abreast_net::api;
use abreast_record::{NodeId, Offset};

/// A topic and its partitions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicDescription {
    /// The topic's name.
    pub name: String,
    /// The settings that the topic overrides. `None` if the user may not see them.
    pub settings: Option<BTreeMap<String, String>>,
    /// The partitions, in order from 0.
    pub partitions: Vec<PartitionDescription>,
}

/// A partition's replicas and their offsets. A value is `None` if the node that has it did not answer in time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionDescription {
    /// The partition's number.
    pub partition: u32,
    /// The leader. `None` while the partition is offline.
    pub leader: Option<NodeId>,
    /// Rises each time the leader changes.
    pub leader_epoch: u32,
    /// The replicas, in assignment order. The first is the preferred leader.
    pub replicas: Vec<NodeId>,
    /// The replicas that a move is adding.
    pub adding: Vec<NodeId>,
    /// The replicas that the move will remove when it ends.
    pub removing: Vec<NodeId>,
    /// The in-sync replicas.
    pub isr: Vec<NodeId>,
    /// Replicas outside the ISR that still hold every committed record, and so may lead.
    pub eligible_leaders: Vec<NodeId>,
    /// The `min.insync.replicas` in force.
    pub min_in_sync: u32,
    /// The leader's log start offset.
    pub log_start: Option<Offset>,
    /// The leader's high watermark. Records below this offset are committed.
    pub high_watermark: Option<Offset>,
    /// The next offset that each replica will write.
    pub log_ends: BTreeMap<NodeId, Option<Offset>>,
    /// The size of the leader's log on disk.
    pub size_bytes: Option<u64>,
}

impl PartitionDescription {
    /// Whether any replica is out of sync. Replicas that a move is adding are not counted.
    pub fn is_under_replicated(&self) -> bool {
        self.replicas.iter().any(|node| !self.isr.contains(node) && !self.adding.contains(node))
    }
}

/// The cluster as a whole.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterDescription {
    /// The cluster's `cluster.id`.
    pub id: String,
    /// The active controller. `None` if the answering node cannot reach one; this description may then be out of date.
    pub controller: Option<NodeId>,
    /// The number of elections that may have lost committed records.
    pub possible_losses: u64,
    /// The nodes that hold partitions.
    pub nodes: Vec<NodeDescription>,
    /// The cluster settings that have been set. `None` if the user may not see them.
    pub settings: Option<BTreeMap<String, String>>,
}

/// A node that holds partitions. `voting`, `version` and `disk_engine` are `None` if the node did not answer in time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeDescription {
    /// The node's `node.id`.
    pub id: NodeId,
    /// The node's address for clients.
    pub address: String,
    /// The node's `broker.rack`.
    pub rack: Option<String>,
    /// The UDP address of each shard. A shard is a thread that holds some of the node's partitions.
    pub shards: Vec<String>,
    /// False while the node is starting or stopping, or does not answer.
    pub active: bool,
    /// For a controller voter, whether its vote counts. After a voter loses its disk, its vote does not count until it
    /// has caught up.
    pub voting: Option<bool>,
    /// The version of Abreast that the node runs.
    pub version: Option<String>,
    /// `io_uring`, or `blocking` on a host that forbids io_uring.
    pub disk_engine: Option<String>,
}

/// Something that the controller decided.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The event's number. The cluster numbers its events from 0.
    pub number: u64,
    /// When the event happened, by the controller's clock.
    pub time: SystemTime,
    /// The topic and partition, if the event concerns one.
    pub partition: Option<(String, u32)>,
    /// The node, if the event concerns one.
    pub node: Option<NodeId>,
    /// What changed, such as `isr_leave` or `leader`.
    pub kind: String,
    /// Why, such as `lagged` or `fenced`.
    pub reason: String,
    /// The change and its reason, as a sentence.
    pub text: String,
}

/// A page of consecutive events.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EventPage {
    /// The events, oldest first.
    pub events: Vec<Event>,
    /// The value to pass as `from` to get the next page.
    pub next: u64,
}

pub(crate) fn from_unix_millis(unix_millis: i64) -> SystemTime {
    let distance = Duration::from_millis(unix_millis.unsigned_abs());
    let time = if unix_millis < 0 {
        SystemTime::UNIX_EPOCH.checked_sub(distance)
    } else {
        SystemTime::UNIX_EPOCH.checked_add(distance)
    };
    time.unwrap_or(SystemTime::UNIX_EPOCH)
}

pub(crate) fn event_page(reply: api::Events) -> EventPage {
    let events = reply.events.into_iter().map(|api::Event { number, time, partition, node, kind, reason, text }| {
        Event { number, time: from_unix_millis(time), partition, node, kind, reason, text }
    });
    EventPage { events: events.collect(), next: reply.next }
}
