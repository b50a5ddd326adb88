//! What the rules ask of the world around them.

use std::ops::Range;

use abreast_net::Refusal;
use abreast_net::peer::{Cursor, FollowerMessage, LeaderMessage};
use abreast_record::{LeaderEpoch, NodeEpoch, NodeId, Offset, PartitionEpoch};
use abreast_storage::{Batch, ProducerStates};
use serde::{Deserialize, Serialize};

/// To be carried out in order.
#[derive(Debug)]
pub enum Effect<W> {
    Append(Batch),
    /// Like `Reset`, this is numbered by its place among the cuts, and reported back in the disk's progress.
    Truncate(Offset),
    Reset(Offset, ProducerStates),
    AdvanceStart(Offset),
    Sync,
    /// Answered by `Replica::on_read`.
    Read(ReadOrder),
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
    /// May be lost. It is repeated until the metadata shows an outcome.
    ToController(ReplicaRequest),
    /// The offset of the batch's first record, or why there is none.
    Answer(W, Result<Offset, Refusal>),
}

/// One stream from a follower, for as long as it lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkId(pub u64);

/// A follower, as the leader meets it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub node: NodeId,
    pub epoch: NodeEpoch,
    pub link: LinkId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Lane {
    InSync,
    CatchUp,
    /// For a replica that a move is adding. It is throttled.
    Move,
}

/// The way to a leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Route {
    pub leader: NodeId,
    pub epoch: NodeEpoch,
    pub lane: Lane,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReadOrder {
    pub peer: Peer,
    pub cursor: Cursor,
    pub offsets: Range<Offset>,
    pub max_bytes: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReplicaRequest {
    Propose(Proposal),
    /// The partition has no leader, and this is what the replica holds.
    Report(LogReport),
    /// The log is damaged. If it is `broken` it has lost its end, and cannot lead even as the only copy.
    Resign {
        broken: bool,
        detail: String,
    },
    /// Another member of the ISR had better lead.
    HandOver {
        partition_epoch: PartitionEpoch,
        why: Unfit,
    },
    /// A follower outside the ISR keeps falling behind, and producers are being paced for it.
    LosingGround {
        node: NodeId,
        records: u64,
    },
    /// The damage has been cut away.
    Repaired {
        partition_epoch: PartitionEpoch,
    },
}

/// A new ISR. The controller answers by raising the partition epoch, whether it agrees or not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal {
    pub partition_epoch: PartitionEpoch,
    /// Each with the node epoch that its fetch bore.
    pub joining: Vec<(NodeId, NodeEpoch)>,
    pub leaving: Vec<(NodeId, Departure)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Departure {
    Lagged {
        millis: u64,
        records: u64,
    },
    Silent {
        millis: u64,
    },
    /// It alone held back the high watermark.
    Stalled {
        millis: u64,
        records: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unfit {
    DiskHangs,
    Unreachable,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogReport {
    /// The leaderless epoch in which the log stands still.
    pub leader_epoch: LeaderEpoch,
    pub start: Offset,
    pub end: Offset,
    /// The latest epochs that hold records, each with its first offset.
    pub epochs: Vec<(LeaderEpoch, Offset)>,
    pub broken: bool,
}
