//! What a follower and a leader say to each other on a replication link.
//!
//! A fetch opens a cursor on the leader and grants it bytes. The leader sends from the cursor as records arrive, as
//! far as the grant allows, and each ack grants more. So several replies are in flight, and an idle partition says
//! nothing at all. One frame carries many partitions.

use abreast_record::{LeaderEpoch, Offset, PartitionId};
use rkyv::{Archive, Deserialize, Serialize};

use crate::frame::Message;

/// Names one cursor. The follower starts a new generation whenever what is in flight can no longer be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize)]
pub struct Cursor {
    pub leader_epoch: LeaderEpoch,
    pub generation: u64,
}

/// Where a follower's log ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Position {
    pub offset: Offset,
    /// Of its last batch, unless it is empty.
    pub last_epoch: Option<LeaderEpoch>,
    /// It is empty because this leader told it to restart, and so has been told of the producers.
    pub restarted: bool,
}

/// The only thing that counts for the high watermark, for lag and for joining.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Ack {
    /// The end of what the follower has contiguously written.
    pub written: Offset,
    pub synced: Offset,
    /// Where its log starts.
    pub start: Offset,
    /// The leader may begin a reply while it has sent fewer bytes than this on the cursor.
    pub grant: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum FollowerSays {
    Fetch {
        position: Position,
        ack: Ack,
    },
    Ack(Ack),
    /// Its log is compacted up to here. Said only of a compacted topic.
    Cleaned(Offset),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum LeaderSays {
    /// The batches that follow `from`, if any.
    Records { from: Offset, high_watermark: Offset, log_start: Offset },
    /// In the leader's log, `epoch` is the last one not above the follower's, and it ends at `end`.
    Diverged { epoch: LeaderEpoch, end: Offset },
    /// Nothing that the follower holds is of use. It should begin again at this offset. The batches are
    /// empty ones that stand for each producer's last before there.
    Restart { log_start: Offset },
    /// The node is not the leader of this epoch, or does not know it yet.
    NotNow,
    /// Every replica's log is compacted up to here. Said only of a compacted topic.
    AllCleaned(Offset),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct FollowerEntry {
    pub partition: PartitionId,
    pub cursor: Cursor,
    pub says: FollowerSays,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct LeaderEntry {
    pub partition: PartitionId,
    pub cursor: Cursor,
    pub says: LeaderSays,
    /// How many of the frame's next payload bytes are this entry's batches.
    pub len: u32,
}

/// With no entries it is a keep-alive, and counts as a fetch for every caught-up partition on the link.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct FromFollower(pub Vec<FollowerEntry>);

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct FromLeader(pub Vec<LeaderEntry>);

impl Message for FromFollower {
    const KIND: u16 = 10;
}

impl Message for FromLeader {
    const KIND: u16 = 11;
}
