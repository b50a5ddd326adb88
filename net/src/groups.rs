//! What clients ask of a group's coordinator: Kafka's classic group protocol, field for field. Times are in
//! milliseconds. An error that concerns a whole request is a [`Refusal`](crate::Refusal).

use abreast_record::NodeId;
use rkyv::{Archive, Deserialize, Serialize};

use crate::ErrorCode;
use crate::frame::Message;
use crate::rpc::Request;

/// The topic that holds groups and their offsets. The leader of a group's partition is its coordinator.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// The protocol type of groups whose members read topics.
pub const CONSUMER: &str = "consumer";
/// In a commit from outside any generation, which only a group with no members accepts.
pub const NO_GENERATION: i32 = -1;

/// Which of the `count` partitions of [`OFFSETS_TOPIC`] holds a group. It is the one that Kafka would choose.
pub fn partition_for_group(group: &str, count: usize) -> u32 {
    let hash = group.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    hash.checked_abs().unwrap_or(0) as u32 % count.max(1) as u32
}

requests! {
    since 1;
    140: FindCoordinator => Coordinator,
    142: JoinGroup => Joined,
    144: SyncGroup => Synced,
    146: Heartbeat => Heard,
    148: LeaveGroup => Left,
    150: CommitOffsets => OffsetsCommitted,
    152: FetchOffsets => FetchedOffsets,
    154: DescribeGroup => DescribedGroup,
    156: ListGroups => ListedGroups,
    158: DeleteGroup => GroupDeleted,
    160: DeleteOffsets => OffsetsDeleted,
}

/// Items by topic name.
pub type ByTopic<T> = Vec<(String, Vec<T>)>;

wire! {
    /// What became of one part of a request: 0, or the number of an [`ErrorCode`].
    #[derive(Copy)]
    pub struct Outcome(pub i16);

    /// Any node answers, and first makes [`OFFSETS_TOPIC`] if there is none.
    pub struct FindCoordinator {
        pub group: String,
    }

    pub struct Coordinator {
        pub node: NodeId,
    }

    pub struct MemberName {
        /// Given by the coordinator, and empty until then.
        pub id: String,
        /// A static member's own name, which outlasts its process.
        pub instance: Option<String>,
    }

    /// A way of assigning that a member can take part in, and what it tells the leader.
    pub struct Protocol {
        pub name: String,
        pub metadata: Vec<u8>,
    }

    /// Answered when the next generation forms.
    pub struct JoinGroup {
        pub group: String,
        pub member: MemberName,
        pub client_id: String,
        /// Set by the node that takes the request, from its connection.
        pub client_host: String,
        pub session_timeout: i32,
        pub rebalance_timeout: i32,
        pub protocol_type: String,
        /// In order of preference.
        pub protocols: Vec<Protocol>,
        /// A new member that is not static is to be given its id first, and then ask again (Kafka's v4 and later).
        pub id_first: bool,
        /// The member understands `skip_assignment` (Kafka's v9 and later).
        pub can_skip_assignment: bool,
    }

    pub enum Joined {
        /// Kafka's `MEMBER_ID_REQUIRED`, with the id to join under.
        IdRequired(String),
        Generation(Generation),
    }

    pub struct Generation {
        pub generation: i32,
        pub protocol_type: String,
        pub protocol: String,
        pub leader: String,
        /// The leader is a static member that has returned, and the assignment stands.
        pub skip_assignment: bool,
        pub member_id: String,
        /// For the leader alone: each member, with its metadata for `protocol`.
        pub members: Vec<(MemberName, Vec<u8>)>,
    }

    /// Answered once the leader's assignment is committed.
    pub struct SyncGroup {
        pub group: String,
        pub generation: i32,
        pub member: MemberName,
        pub protocol_type: Option<String>,
        pub protocol: Option<String>,
        /// From the leader alone, by member id.
        pub assignments: Vec<(String, Vec<u8>)>,
    }

    pub struct Synced {
        pub protocol_type: String,
        pub protocol: String,
        pub assignment: Vec<u8>,
    }

    pub struct Heartbeat {
        pub group: String,
        pub generation: i32,
        pub member: MemberName,
    }

    pub struct Heard;

    /// A static member may be named by its instance alone.
    pub struct LeaveGroup {
        pub group: String,
        pub members: Vec<MemberName>,
    }

    pub struct Left {
        /// In the order asked.
        pub members: Vec<(MemberName, Outcome)>,
    }

    pub struct PartitionOffset {
        pub partition: i32,
        /// Of the next record to read. In a reply, -1 if nothing is committed.
        pub offset: i64,
        /// Of the last record read, or -1.
        pub leader_epoch: i32,
        pub metadata: String,
    }

    /// Answered once every in-sync replica has the offsets.
    pub struct CommitOffsets {
        pub group: String,
        pub generation: i32,
        pub member: MemberName,
        /// In place of `offsets.retention.minutes` (Kafka's v2 to v4, unless it is -1).
        pub retention: Option<i64>,
        pub topics: ByTopic<PartitionOffset>,
    }

    pub struct OffsetsCommitted {
        /// In the order asked, but that those which the user may not read come last.
        pub topics: ByTopic<(i32, Outcome)>,
    }

    pub struct FetchOffsets {
        pub group: String,
        /// `None` for all that are committed.
        pub topics: Option<ByTopic<i32>>,
    }

    pub struct FetchedOffsets {
        pub topics: ByTopic<PartitionOffset>,
        /// Those asked for that the user may not describe.
        pub denied: ByTopic<i32>,
    }

    /// `Debug` gives Kafka's names.
    #[derive(Copy)]
    pub enum GroupState {
        Empty,
        PreparingRebalance,
        CompletingRebalance,
        Stable,
        /// There is no such group.
        Dead,
    }

    pub struct DescribeGroup {
        pub group: String,
    }

    pub struct DescribedGroup {
        pub state: GroupState,
        pub generation: i32,
        pub protocol_type: String,
        /// Empty, like each member's `metadata` and `assignment`, unless the group is stable.
        pub protocol: String,
        pub members: Vec<DescribedMember>,
    }

    pub struct DescribedMember {
        pub name: MemberName,
        pub client_id: String,
        pub client_host: String,
        pub metadata: Vec<u8>,
        pub assignment: Vec<u8>,
    }

    /// Asks one shard for the groups that it coordinates.
    pub struct ListGroups {
        /// Names of states, in any case. None stands for all.
        pub states: Vec<String>,
    }

    pub struct ListedGroups {
        pub groups: Vec<ListedGroup>,
        /// The partitions of [`OFFSETS_TOPIC`] that the answer covers.
        pub partitions: Vec<u32>,
    }

    pub struct ListedGroup {
        pub group: String,
        pub protocol_type: String,
        pub state: GroupState,
    }

    /// Forgets a group that has no members, and its offsets.
    pub struct DeleteGroup {
        pub group: String,
    }

    pub struct GroupDeleted;

    pub struct DeleteOffsets {
        pub group: String,
        pub topics: ByTopic<i32>,
    }

    pub struct OffsetsDeleted {
        /// In the order asked, but that those which the user may not read come last.
        pub topics: ByTopic<(i32, Outcome)>,
    }
}

impl Outcome {
    pub const DONE: Outcome = Outcome(0);

    pub fn error(self) -> Option<ErrorCode> {
        (self != Outcome::DONE).then(|| ErrorCode::from_number(self.0))
    }
}

impl From<ErrorCode> for Outcome {
    fn from(code: ErrorCode) -> Outcome {
        Outcome(code.number())
    }
}

impl MemberName {
    /// For a commit from outside the group.
    pub const NOBODY: MemberName = MemberName { id: String::new(), instance: None };
}

#[cfg(test)]
mod tests {
    use super::partition_for_group;

    #[test]
    fn groups_fall_where_javas_string_hash_puts_them() {
        assert_eq!(partition_for_group("hello", 50), 99_162_322 % 50);
        assert_eq!(partition_for_group("Hello World", 50), 862_545_276 % 50);
        assert_eq!(partition_for_group("\u{1f600}", 50), 1_772_899 % 50);
        // Its hash is the one negative number that has no opposite.
        assert_eq!(partition_for_group("polygenelubricants", 50), 0);
    }
}
