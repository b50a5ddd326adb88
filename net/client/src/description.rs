//! What [`Admin`](crate::Admin) reports.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use abreast_net::api;
use abreast_record::{NodeId, Offset};

/// A topic and its partitions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicDescription {
    /// Its name.
    pub name: String,
    /// The settings that it does not take from the cluster. `None` for a user who may not see them.
    pub settings: Option<BTreeMap<String, String>>,
    /// In order, from 0.
    pub partitions: Vec<PartitionDescription>,
}

/// Where a partition lives and how far each copy has got. What a node did not tell in time is `None`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionDescription {
    /// Its number within the topic.
    pub partition: u32,
    /// `None` while the partition is offline.
    pub leader: Option<NodeId>,
    /// Rises each time the leader changes.
    pub leader_epoch: u32,
    /// In assignment order. The first is the preferred leader.
    pub replicas: Vec<NodeId>,
    /// Those of `replicas` that a move is bringing in.
    pub adding: Vec<NodeId>,
    /// Those that it will then drop.
    pub removing: Vec<NodeId>,
    /// The in-sync replicas.
    pub isr: Vec<NodeId>,
    /// Replicas outside the ISR that still hold every committed record, and so may lead.
    pub eligible_leaders: Vec<NodeId>,
    /// The `min.insync.replicas` in force.
    pub min_in_sync: u32,
    /// The leader's first offset.
    pub log_start: Option<Offset>,
    /// Records below it are committed.
    pub high_watermark: Option<Offset>,
    /// The next offset that each replica will write.
    pub log_ends: BTreeMap<NodeId, Option<Offset>>,
    /// What the leader's copy takes on disk.
    pub size_bytes: Option<u64>,
}

impl PartitionDescription {
    /// Whether fewer are in sync than it has replicas, leaving aside those that a move is adding.
    pub fn is_under_replicated(&self) -> bool {
        self.replicas.iter().any(|node| !self.isr.contains(node) && !self.adding.contains(node))
    }
}

/// The cluster as a whole.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterDescription {
    /// Its `cluster.id`.
    pub id: String,
    /// The active controller. `None` if the node that answered can reach none, and so may be out of date.
    pub controller: Option<NodeId>,
    /// How many elections there have been that may have lost committed records.
    pub possible_losses: u64,
    /// The nodes that hold partitions.
    pub nodes: Vec<NodeDescription>,
    /// The cluster settings that have been set. `None` for a user who may not see them.
    pub settings: Option<BTreeMap<String, String>>,
}

/// A node that holds partitions. What it did not tell in time is `None`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeDescription {
    /// Its `node.id`.
    pub id: NodeId,
    /// Where clients reach it.
    pub address: String,
    /// Its `broker.rack`.
    pub rack: Option<String>,
    /// The UDP address of each thread that it spreads its partitions over.
    pub shards: Vec<String>,
    /// False while it is starting, stopping or silent.
    pub active: bool,
    /// For a controller voter, whether its vote counts. It does not while it refills after losing its disk.
    pub voting: Option<bool>,
    /// The version of Abreast that it runs.
    pub version: Option<String>,
    /// `io_uring`, or `blocking` where that is forbidden.
    pub disk_engine: Option<String>,
}

/// Something that the controller decided.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Counts the cluster's events from 0.
    pub number: u64,
    /// By the controller's clock.
    pub time: SystemTime,
    /// The topic and partition, if it concerns one.
    pub partition: Option<(String, u32)>,
    /// The node that it concerns.
    pub node: Option<NodeId>,
    /// What changed, such as `isr_leave` or `leader`.
    pub kind: String,
    /// Why, such as `lagged` or `fenced`.
    pub reason: String,
    /// Both, in a sentence.
    pub text: String,
}

/// A run of events.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EventPage {
    /// Oldest first.
    pub events: Vec<Event>,
    /// The number to ask from for those that follow.
    pub next: u64,
}

pub(crate) fn time_of(unix_millis: i64) -> SystemTime {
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
        Event { number, time: time_of(time), partition, node, kind, reason, text }
    });
    EventPage { events: events.collect(), next: reply.next }
}
