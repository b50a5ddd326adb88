//! The messages between a follower and a leader on a replication link.
//!
//! A fetch opens a cursor on the leader, and grants the leader a number of bytes to send. The leader sends from the
//! cursor as records arrive, up to the grant, and each ack raises the grant. So several replies can be in flight, and
//! an idle partition causes no traffic. One frame carries entries for many partitions.

use abreast_record::{LeaderEpoch, Offset, PartitionId};
use rkyv::{Archive, Deserialize, Serialize};

use crate::frame::Message;

/// Identifies one cursor. The follower starts a new generation whenever it must ignore the replies that are still in
/// flight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize)]
pub struct Cursor {
    pub leader_epoch: LeaderEpoch,
    pub generation: u64,
}

/// Where a follower's log ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Position {
    pub offset: Offset,
    /// The leader epoch of the log's last batch. `None` if the log is empty.
    pub last_epoch: Option<LeaderEpoch>,
    /// The log is empty because this leader sent [`LeaderMessage::Restart`], so the follower already has the producer
    /// state from that message.
    pub restarted: bool,
}

/// A follower's progress. The leader uses only acks to advance the high watermark, to measure lag, and to decide when a
/// follower joins the ISR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Ack {
    /// The offset up to which the follower has written its log with no gaps.
    pub written: Offset,
    /// The offset up to which the follower has synced its log to disk.
    pub synced: Offset,
    /// The follower's log start offset.
    pub start: Offset,
    /// The leader may begin a reply while it has sent fewer bytes than this on the cursor.
    pub grant: u64,
}

/// A follower's message about one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum FollowerMessage {
    /// Opens a cursor at the end of the follower's log.
    Fetch { position: Position, ack: Ack },
    /// Reports progress, and raises the grant.
    Ack(Ack),
    /// The follower's log is compacted up to this offset. Sent only for a compacted topic.
    Cleaned(Offset),
}

/// A leader's message about one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum LeaderMessage {
    /// The payload holds the batches that start at `from`. There may be none.
    Records { from: Offset, high_watermark: Offset, log_start: Offset },
    /// The follower's log has diverged. `epoch` is the greatest epoch in the leader's log that is not above the
    /// follower's last epoch, and `end` is the offset at which it ends.
    Diverged { epoch: LeaderEpoch, end: Offset },
    /// The follower must discard its log, and start again at `log_start`. The payload holds empty batches that carry
    /// the producer state: each represents a producer's last batch before that offset.
    Restart { log_start: Offset },
    /// The node is not the leader in the cursor's epoch, or has not yet learned that it is.
    NotLeader,
    /// Every replica's log is compacted up to this offset. Sent only for a compacted topic.
    AllCleaned(Offset),
}

/// One partition's part of a [`FromFollower`] frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct FollowerEntry {
    pub partition: PartitionId,
    pub cursor: Cursor,
    pub message: FollowerMessage,
}

/// One partition's part of a [`FromLeader`] frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct LeaderEntry {
    pub partition: PartitionId,
    pub cursor: Cursor,
    pub message: LeaderMessage,
    /// The length of this entry's batches in the frame's payload. The batches are in the same order as the entries.
    pub len: u32,
}

/// A frame from a follower. A frame with no entries is a keep-alive, which counts as a fetch for every caught-up
/// partition on the link.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct FromFollower(pub Vec<FollowerEntry>);

/// A frame from a leader. Its payload holds the batches of all its entries.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct FromLeader(pub Vec<LeaderEntry>);

impl Message for FromFollower {
    const KIND: u16 = 10;
}

impl Message for FromLeader {
    const KIND: u16 = 11;
}
