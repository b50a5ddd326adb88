//! The requests for metadata, records, offsets and node status, and their replies. Times are in milliseconds.

use abreast_record::{ClusterId, LeaderEpoch, NodeEpoch, NodeId, Offset, PartitionId, ProducerId, TopicId};
use rkyv::{Archive, Deserialize, Serialize};

use crate::frame::Message;
use crate::rpc::Request;

/// Derives the traits that every type on the wire needs.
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
    /// The producer does not wait, and the node sends no reply (`acks=0`).
    None,
    /// The leader has written the record (`acks=1`).
    Leader,
    /// Every in-sync replica has written the record, and there are at least `min.insync.replicas` of them (`acks=all`).
    #[default]
    All,
}

wire! {
    /// Requests the cluster's metadata. Any node answers from its own copy, as soon as that copy has reached
    /// `min_version` or `max_wait` has passed.
    pub struct GetMetadata {
        /// `None` for all topics. A topic that does not exist is left out of the reply.
        pub topics: Option<Vec<String>>,
        pub min_version: u64,
        pub max_wait: u32,
    }

    /// The reply to [`GetMetadata`].
    pub struct Metadata {
        pub cluster: ClusterId,
        pub version: u64,
        /// Empty if `version` is below the requested `min_version`. `topics` and `settings` are then empty too.
        pub nodes: Vec<NodeMetadata>,
        /// The active controller. `None` if the answering node cannot reach one.
        pub controller: Option<NodeId>,
        /// The number of elections that may have lost committed records.
        pub possible_losses: u64,
        /// The cluster settings that differ from the defaults. `None` if the user may not see them.
        pub settings: Option<Vec<(String, String)>>,
        pub topics: Vec<TopicMetadata>,
        /// The requested topics that the user may not describe, whether or not they exist.
        pub denied: Vec<String>,
    }

    /// One broker in [`Metadata`].
    pub struct NodeMetadata {
        pub id: NodeId,
        pub epoch: NodeEpoch,
        pub rack: Option<String>,
        /// `HOST:PORT` of each shard. The first is the node's client address.
        pub shards: Vec<String>,
        pub fenced: bool,
    }

    /// One topic in [`Metadata`].
    pub struct TopicMetadata {
        pub id: TopicId,
        pub name: String,
        /// The settings that the topic overrides. `None` if the user may not see them.
        pub settings: Option<Vec<(String, String)>>,
        pub max_batch_bytes: u32,
        /// The topic is compacted, so every record needs a key.
        pub needs_keys: bool,
        pub partitions: Vec<PartitionMetadata>,
    }

    /// One partition in [`TopicMetadata`].
    pub struct PartitionMetadata {
        pub leader: Option<NodeId>,
        pub leader_epoch: LeaderEpoch,
        /// Each replica's node, and the shard that holds the replica on that node, in assignment order.
        pub replicas: Vec<(NodeId, u16)>,
        pub isr: Vec<NodeId>,
        /// The replicas outside the ISR that hold every committed record, and so may be elected.
        pub eligible: Vec<NodeId>,
        pub min_isr: u32,
        /// The replicas that a move is adding.
        pub adding: Vec<NodeId>,
        /// The replicas that a move will remove when it ends.
        pub removing: Vec<NodeId>,
    }

    /// Appends to a partition. The payload is one batch.
    pub struct Produce {
        pub partition: PartitionId,
        pub acks: Acks,
        pub timeout: u32,
    }

    /// The reply to [`Produce`].
    pub struct Produced {
        pub base_offset: Offset,
        pub log_start: Offset,
        /// The timestamp that every record was given, if the topic has `message.timestamp.type=LogAppendTime`.
        pub append_time: Option<i64>,
    }

    /// Reads committed records from `offset` on. If there are none yet, the node waits up to `max_wait` for some.
    pub struct Fetch {
        pub partition: PartitionId,
        pub leader_epoch: LeaderEpoch,
        pub offset: Offset,
        /// The leader epoch of the last batch that the consumer read. The node uses it to detect that the log was
        /// truncated below `offset`.
        pub last_epoch: Option<LeaderEpoch>,
        pub max_bytes: u32,
        pub max_wait: u32,
    }

    /// The reply to [`Fetch`]. The payload is whole batches, starting with the batch that holds the requested offset.
    pub struct Fetched {
        pub high_watermark: Offset,
        pub log_start: Offset,
    }

    /// Which offset [`FindOffset`] looks up.
    #[derive(Copy)]
    pub enum OffsetQuery {
        /// The log start offset.
        Earliest,
        /// The high watermark.
        Latest,
        /// The first committed record with at least this timestamp, or else the high watermark.
        Time(i64),
        /// The first committed record with the greatest timestamp, or else the high watermark.
        MaxTime,
        /// The end offset of the greatest known leader epoch that is not above this epoch.
        EndOfEpoch(LeaderEpoch),
    }

    /// Looks up an offset in a partition.
    pub struct FindOffset {
        pub partition: PartitionId,
        pub leader_epoch: LeaderEpoch,
        pub query: OffsetQuery,
    }

    /// The reply to [`FindOffset`].
    pub struct FoundOffset {
        pub offset: Offset,
        /// The record's timestamp, if a record was found by time.
        pub timestamp: Option<i64>,
        /// The leader epoch of the record at `offset`, or the epoch that ends at `offset`. `None` for an epoch that has
        /// not begun yet.
        pub epoch: Option<LeaderEpoch>,
    }

    /// Deletes a partition's records below an offset. The reply comes once no in-sync replica has those records.
    pub struct DeleteRecords {
        pub partition: PartitionId,
        /// `None` for the high watermark.
        pub before: Option<Offset>,
        pub timeout: u32,
    }

    /// The reply to [`DeleteRecords`].
    pub struct RecordsDeleted {
        pub log_start: Offset,
    }

    /// Requests the offsets and sizes of a shard's replicas. A partition that the shard does not hold is left out.
    pub struct GetLogStates {
        pub partitions: Vec<PartitionId>,
    }

    /// The reply to [`GetLogStates`].
    pub struct LogStates {
        pub logs: Vec<LogState>,
    }

    /// The offsets and size of one replica's log.
    #[derive(Copy)]
    pub struct LogState {
        pub partition: PartitionId,
        pub start: Offset,
        pub high_watermark: Offset,
        pub end: Offset,
        pub size_bytes: u64,
    }

    /// Reads part of a replica's log from its files, starting at `from`, and adds the batches to the CRC32C in `sum`.
    /// Followers answer too.
    pub struct GetChecksum {
        pub partition: PartitionId,
        pub from: Offset,
        pub until: Offset,
        pub sum: u32,
    }

    /// The reply to [`GetChecksum`]. To continue, send `next` and `sum` in another request.
    pub struct Checksum {
        pub next: Offset,
        pub bytes: u32,
        pub sum: u32,
    }

    /// Requests the controller's events numbered `from` or later. If there are none yet, the node waits up to
    /// `max_wait` for one.
    pub struct GetEvents {
        pub topic: Option<String>,
        pub from: u64,
        pub max_wait: u32,
    }

    /// The reply to [`GetEvents`].
    pub struct Events {
        pub events: Vec<Event>,
        /// The value of `from` for the next request.
        pub next: u64,
    }

    /// One decision of the controller, such as an election or a change to an ISR.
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

    /// Requests an id for an idempotent producer.
    pub struct NewProducer;

    /// The reply to [`NewProducer`].
    pub struct ProducerGranted {
        pub id: ProducerId,
    }

    /// Requests the status of the node that receives it.
    pub struct GetNodeStatus;

    /// The reply to [`GetNodeStatus`].
    pub struct NodeStatus {
        pub node: NodeId,
        pub version: String,
        /// The node's current process has registered with the controller, and is active.
        pub serving: bool,
        /// For a controller voter, whether its vote counts.
        pub voting: Option<bool>,
        /// `io_uring` or `blocking`.
        pub disk_engine: String,
    }
}
