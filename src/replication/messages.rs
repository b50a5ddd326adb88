//! The output of the replication protocol, and the requests that a replica sends to the controller.

use std::ops::Range;

use abreast_net::Refusal;
use abreast_net::peer::{Cursor, FollowerMessage, LeaderMessage};
use abreast_record::{LeaderEpoch, NodeEpoch, NodeId, Offset, PartitionEpoch};
use abreast_storage::{Batch, ProducerStates};
use serde::{Deserialize, Serialize};

use super::Verification;

/// Work that a [`Replica`](super::Replica) hands to its owner. The owner must carry out the effects in order.
#[derive(Debug)]
pub enum Effect<W> {
    Append(Batch),
    /// The log counts its finished truncations and resets, and reports the count in its `Progress`.
    Truncate(Offset),
    /// Removes all batches. The log continues at this offset, with this producer state.
    Reset(Offset, ProducerStates),
    AdvanceStart(Offset),
    /// Forgets the producers whose last batch ends at or before this offset.
    ExpireProducers(Offset),
    Sync,
    /// The truncation or reset that follows removes these records, which the replica knew to be committed. The owner
    /// must log that.
    LoseCommitted(Range<Offset>),
    /// Pass the result to `Replica::on_read`.
    Read(ReadRequest),
    ToFollower {
        peer: Peer,
        cursor: Cursor,
        message: LeaderMessage,
        batches: Vec<Batch>,
    },
    ToLeader {
        route: Route,
        cursor: Cursor,
        message: FollowerMessage,
    },
    /// The request may be lost. The replica repeats it until the metadata shows an outcome.
    ToController(ReplicaRequest),
    /// Pass the outcome to `Replica::on_verified`.
    Verify(Verification),
    /// The response to a waiting producer: the offset of the batch's first record, or the reason for the failure.
    Respond(W, Result<Offset, Refusal>),
}

/// Identifies one stream from a follower. A follower that reconnects gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkId(pub u64);

/// The follower process that sent a message, and the link on which the message arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub node: NodeId,
    pub epoch: NodeEpoch,
    pub link: LinkId,
}

/// The kind of replication traffic. Each kind has its own link, so that a replica that is catching up does not delay
/// the replicas that are in sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum TrafficClass {
    InSync,
    CatchUp,
    /// For a replica that a move is adding. This traffic is throttled.
    Move,
}

/// Selects a follower's link: the leader's process and the kind of traffic. The replicas of a shard that have the same
/// route to the same shard of the leader share one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Route {
    pub leader: NodeId,
    pub epoch: NodeEpoch,
    pub class: TrafficClass,
}

/// A read of the leader's log, for one follower's cursor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReadRequest {
    pub peer: Peer,
    pub cursor: Cursor,
    pub offsets: Range<Offset>,
    pub max_bytes: usize,
}

/// A request from a replica to the controller. It is sent as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReplicaRequest {
    Propose(Proposal),
    /// The partition has no leader, so the replica reports its log for an election.
    Report(LogReport),
    /// The log is damaged. If `broken` is true, the log has lost its tail, and the replica cannot lead even if it is
    /// the only one.
    Resign {
        broken: bool,
        detail: String,
    },
    /// The leader asks the controller to make another member of the ISR the leader.
    HandOver {
        partition_epoch: PartitionEpoch,
        why: HandOverReason,
    },
    /// A follower outside the ISR keeps falling further behind, so the leader is slowing the producers.
    LosingGround {
        node: NodeId,
        records: u64,
    },
    /// The replica has truncated its log to before the damage.
    Repaired {
        partition_epoch: PartitionEpoch,
    },
    /// The leader of this epoch lacks records that the replica knows to be committed. The replica keeps the records
    /// until the metadata shows the loss. Since level 2.
    LeaderLacks {
        leader_epoch: LeaderEpoch,
        offsets: Range<Offset>,
    },
}

/// A change to the ISR that the leader proposes. The controller responds by raising the partition epoch, whether or not
/// it accepts the change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal {
    pub partition_epoch: PartitionEpoch,
    /// The followers to add, each with the node epoch from its fetch.
    pub joining: Vec<(NodeId, NodeEpoch)>,
    pub leaving: Vec<(NodeId, RemovalReason)>,
}

/// Why the leader proposes to remove a follower from the ISR.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RemovalReason {
    /// The follower was behind for longer than `replica.lag.time.max.ms`.
    Lagged { millis: u64, records: u64 },
    /// The follower did not fetch for longer than `replica.lag.time.max.ms`.
    Silent { millis: u64 },
    /// Early eviction: the follower delayed records that enough other replicas already had.
    Stalled { millis: u64, records: u64 },
}

/// Why a leader asks to hand over its leadership.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HandOverReason {
    /// A follower has written records that the leader's own disk has not.
    DiskHangs,
    /// All the followers in the ISR are silent.
    Unreachable,
}

/// The extent of a replica's log. The controller compares these reports when no replica is known to be complete.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogReport {
    /// The current epoch. It has no leader, so the log does not change during it.
    pub leader_epoch: LeaderEpoch,
    pub start: Offset,
    pub end: Offset,
    /// The latest epochs that hold records, each with its first offset.
    pub epochs: Vec<(LeaderEpoch, Offset)>,
    pub broken: bool,
    /// The replica knows that the records below this offset are committed. Since level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub high_watermark: Option<Offset>,
}
