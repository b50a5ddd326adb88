//! What clients ask of a node. Times on the wire are in milliseconds.

use abreast_record::{ClusterId, LeaderEpoch, NodeEpoch, NodeId, Offset, PartitionId, ProducerId, TopicId};
use rkyv::{Archive, Deserialize, Serialize};

use crate::frame::Message;
use crate::rpc::Request;

macro_rules! wire {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
        $item
    )*};
}

/// Gives each request its kind, and its reply the next kind. `since` is the first protocol version that has them.
macro_rules! requests {
    (since $since:literal; $($kind:literal: $request:ty => $reply:ty,)*) => {$(
        impl Message for $request {
            const KIND: u16 = $kind;
            const SINCE: u16 = $since;
        }

        impl Message for $reply {
            const KIND: u16 = $kind + 1;
            const SINCE: u16 = $since;
        }

        impl Request for $request {
            type Reply = $reply;
        }
    )*};
}

requests! {
    since 1;
    100: GetMetadata => Metadata,
    102: Produce => Produced,
    104: Fetch => Fetched,
    106: FindOffset => FoundOffset,
    108: GetLogStates => LogStates,
    112: GetEvents => Events,
    114: NewProducer => ProducerGranted,
    116: GetNodeStatus => NodeStatus,
    118: GetChecksum => Checksum,
    120: DeleteRecords => RecordsDeleted,
}

/// How much must have happened to a record before its write is acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Acks {
    /// Nothing: the node sends no reply (`acks=0`).
    None,
    /// The leader has written it (`acks=1`).
    Leader,
    /// Every in-sync replica has written it, and they are at least `min.insync.replicas` (`acks=all`).
    #[default]
    All,
}

wire! {
    /// Any node answers, from its own copy, as soon as that is of `min_version` or the wait is over.
    pub struct GetMetadata {
        /// `None` for all. A name that no topic has is left out of the reply.
        pub topics: Option<Vec<String>>,
        pub min_version: u64,
        pub max_wait: u32,
    }

    pub struct Metadata {
        pub cluster: ClusterId,
        pub version: u64,
        /// Empty, like `topics` and `settings`, if `version` is below the one asked for.
        pub nodes: Vec<NodeMetadata>,
        /// `None` if the node that answers can reach no active one.
        pub controller: Option<NodeId>,
        pub possible_losses: u64,
        /// Those that differ from the defaults. `None` for a user who may not see them.
        pub settings: Option<Vec<(String, String)>>,
        pub topics: Vec<TopicMetadata>,
        /// The names asked for that the user may not describe, whether or not they exist.
        pub denied: Vec<String>,
    }

    pub struct NodeMetadata {
        pub id: NodeId,
        pub epoch: NodeEpoch,
        pub rack: Option<String>,
        /// `HOST:PORT` of each shard. The first is the node's client address.
        pub shards: Vec<String>,
        pub fenced: bool,
    }

    pub struct TopicMetadata {
        pub id: TopicId,
        pub name: String,
        /// The topic's own. `None` for a user who may not see them.
        pub settings: Option<Vec<(String, String)>>,
        pub max_batch_bytes: u32,
        /// It is compacted.
        pub needs_keys: bool,
        pub partitions: Vec<PartitionMetadata>,
    }

    pub struct PartitionMetadata {
        pub leader: Option<NodeId>,
        pub leader_epoch: LeaderEpoch,
        /// In assignment order, each with the shard that holds it.
        pub replicas: Vec<(NodeId, u16)>,
        pub isr: Vec<NodeId>,
        pub eligible: Vec<NodeId>,
        pub min_isr: u32,
        /// Those of `replicas` that a move is bringing in, and those that it will drop.
        pub adding: Vec<NodeId>,
        pub removing: Vec<NodeId>,
    }

    /// The payload is one batch.
    pub struct Produce {
        pub partition: PartitionId,
        pub acks: Acks,
        pub timeout: u32,
    }

    pub struct Produced {
        pub base_offset: Offset,
        pub log_start: Offset,
        /// The timestamp that every record was given, if the topic has `message.timestamp.type=LogAppendTime`.
        pub append_time: Option<i64>,
    }

    /// Waits until a committed record follows `offset`, or the wait is over.
    pub struct Fetch {
        pub partition: PartitionId,
        pub leader_epoch: LeaderEpoch,
        pub offset: Offset,
        /// Of the last batch that the consumer read, so that a log cut beneath it is noticed.
        pub last_epoch: Option<LeaderEpoch>,
        pub max_bytes: u32,
        pub max_wait: u32,
    }

    /// The payload is whole batches, from the one that holds the offset.
    pub struct Fetched {
        pub high_watermark: Offset,
        pub log_start: Offset,
    }

    #[derive(Copy)]
    pub enum OffsetQuery {
        Earliest,
        /// The high watermark.
        Latest,
        /// The first committed record with at least this timestamp, or else the high watermark.
        Time(i64),
        /// The first committed record with the greatest timestamp, or else the high watermark.
        MaxTime,
        /// Where the greatest known leader epoch that is not above this one ends.
        EndOfEpoch(LeaderEpoch),
    }

    pub struct FindOffset {
        pub partition: PartitionId,
        pub leader_epoch: LeaderEpoch,
        pub query: OffsetQuery,
    }

    pub struct FoundOffset {
        pub offset: Offset,
        /// If a record was found by its time.
        pub timestamp: Option<i64>,
        /// Of the record there, or the epoch that ends there. `None` for an epoch that has yet to begin.
        pub epoch: Option<LeaderEpoch>,
    }

    /// Answered once no in-sync replica has the records.
    pub struct DeleteRecords {
        pub partition: PartitionId,
        /// `None` for the high watermark.
        pub before: Option<Offset>,
        pub timeout: u32,
    }

    pub struct RecordsDeleted {
        pub log_start: Offset,
    }

    /// Asks a shard how far its replicas have got. Those that it does not hold are left out.
    pub struct GetLogStates {
        pub partitions: Vec<PartitionId>,
    }

    pub struct LogStates {
        pub logs: Vec<LogState>,
    }

    #[derive(Copy)]
    pub struct LogState {
        pub partition: PartitionId,
        pub start: Offset,
        pub high_watermark: Offset,
        pub end: Offset,
        pub size_bytes: u64,
    }

    /// Reads the next stretch of any replica from its files, and adds its batches to a CRC32C.
    pub struct GetChecksum {
        pub partition: PartitionId,
        pub from: Offset,
        pub until: Offset,
        pub sum: u32,
    }

    pub struct Checksum {
        pub next: Offset,
        pub bytes: u32,
        pub sum: u32,
    }

    /// Waits until there is an event numbered `from` or later, or the wait is over.
    pub struct GetEvents {
        pub topic: Option<String>,
        pub from: u64,
        pub max_wait: u32,
    }

    pub struct Events {
        pub events: Vec<Event>,
        /// What to ask for next.
        pub next: u64,
    }

    pub struct Event {
        pub number: u64,
        pub time: i64,
        /// Topic name and partition.
        pub partition: Option<(String, u32)>,
        pub node: Option<NodeId>,
        pub kind: String,
        pub reason: String,
        pub text: String,
    }

    pub struct NewProducer;

    pub struct ProducerGranted {
        pub id: ProducerId,
    }

    pub struct GetNodeStatus;

    pub struct NodeStatus {
        pub node: NodeId,
        pub version: String,
        /// This very process has registered, and is active.
        pub serving: bool,
        /// For a controller voter, whether its vote counts.
        pub voting: Option<bool>,
        /// `io_uring` or `blocking`.
        pub disk_engine: String,
    }
}
