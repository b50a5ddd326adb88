//! The requests to a group's coordinator, and their replies. They follow Kafka's classic group protocol field for
//! field. Times are in milliseconds. An error that concerns a whole request is a [`Refusal`](crate::Refusal).

use abreast_record::NodeId;
use rkyv::{Archive, Deserialize, Serialize};

use crate::ErrorCode;
use crate::frame::Message;
use crate::rpc::Request;

/// The topic that holds groups and their offsets. The leader of a group's partition is its coordinator.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// The protocol type of groups whose members read topics.
pub const CONSUMER: &str = "consumer";
/// The generation in a commit by a client that is not a member. Only a group with no members accepts such a commit.
pub const NO_GENERATION: i32 = -1;

/// Which of the `count` partitions of [`OFFSETS_TOPIC`] holds a group. Kafka would choose the same partition.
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
    /// The result of one part of a request: 0 for success, or the number of an [`ErrorCode`].
    #[derive(Copy)]
    pub struct Outcome(pub i16);

    /// Finds a group's coordinator. Any node answers, and first creates [`OFFSETS_TOPIC`] if that does not exist.
    pub struct FindCoordinator {
        pub group: String,
    }

    /// The reply to [`FindCoordinator`].
    pub struct Coordinator {
        pub node: NodeId,
    }

    /// Identifies a member of a group.
    pub struct MemberIdentity {
        /// Kafka's member id. It is empty until the coordinator has assigned one.
        pub id: String,
        /// A static member's `group.instance.id`, which stays the same when the member restarts.
        pub instance: Option<String>,
    }

    /// An assignor that a member supports, with the member's metadata for the group's leader.
    pub struct Protocol {
        pub name: String,
        pub metadata: Vec<u8>,
    }

    /// Joins a group. The reply comes when the next generation has formed.
    pub struct JoinGroup {
        pub group: String,
        pub member: MemberIdentity,
        pub client_id: String,
        /// The receiving node fills this in from the connection's address.
        pub client_host: String,
        pub session_timeout: i32,
        pub rebalance_timeout: i32,
        pub protocol_type: String,
        /// In order of preference.
        pub protocols: Vec<Protocol>,
        /// A new member that is not static first gets only its id, and must then join again (Kafka's v4 and later).
        pub requires_member_id: bool,
        /// The member understands `skip_assignment` (Kafka's v9 and later).
        pub can_skip_assignment: bool,
    }

    /// The reply to [`JoinGroup`].
    pub enum Joined {
        /// Kafka's `MEMBER_ID_REQUIRED`, with the id to join under.
        IdRequired(String),
        Generation(Generation),
    }

    /// A newly formed generation of a group, as one member is told of it.
    pub struct Generation {
        pub generation: i32,
        pub protocol_type: String,
        pub protocol: String,
        pub leader: String,
        /// The leader is a static member that has rejoined, and the current assignment stays in force.
        pub skip_assignment: bool,
        pub member_id: String,
        /// Each member, with its metadata for `protocol`. Only the group's leader gets this list.
        pub members: Vec<(MemberIdentity, Vec<u8>)>,
    }

    /// Gets the member's assignment. The reply comes once the leader's assignments are committed.
    pub struct SyncGroup {
        pub group: String,
        pub generation: i32,
        pub member: MemberIdentity,
        pub protocol_type: Option<String>,
        pub protocol: Option<String>,
        /// Each member's id and assignment. Only the group's leader sends this list.
        pub assignments: Vec<(String, Vec<u8>)>,
    }

    /// The reply to [`SyncGroup`].
    pub struct Synced {
        pub protocol_type: String,
        pub protocol: String,
        pub assignment: Vec<u8>,
    }

    /// Keeps a member's session alive. The coordinator refuses it when the member must join again.
    pub struct Heartbeat {
        pub group: String,
        pub generation: i32,
        pub member: MemberIdentity,
    }

    /// The reply to [`Heartbeat`].
    pub struct Heard;

    /// Removes members from a group. A static member may be identified by its instance id alone.
    pub struct LeaveGroup {
        pub group: String,
        pub members: Vec<MemberIdentity>,
    }

    /// The reply to [`LeaveGroup`].
    pub struct Left {
        /// In the order of the request.
        pub members: Vec<(MemberIdentity, Outcome)>,
    }

    /// A group's committed offset in one partition.
    pub struct PartitionOffset {
        pub partition: i32,
        /// The offset of the next record to read. In a reply, -1 if nothing is committed.
        pub offset: i64,
        /// The leader epoch of the last record read, or -1.
        pub leader_epoch: i32,
        pub metadata: String,
    }

    /// Commits a group's offsets. The reply comes once every in-sync replica has stored them.
    pub struct CommitOffsets {
        pub group: String,
        pub generation: i32,
        pub member: MemberIdentity,
        /// Overrides `offsets.retention.minutes`. Kafka's v2 to v4 set it, unless they send -1.
        pub retention: Option<i64>,
        pub topics: ByTopic<PartitionOffset>,
    }

    /// The reply to [`CommitOffsets`].
    pub struct OffsetsCommitted {
        /// In the order of the request, except that the topics that the user may not read come last.
        pub topics: ByTopic<(i32, Outcome)>,
    }

    /// Requests a group's committed offsets.
    pub struct FetchOffsets {
        pub group: String,
        /// `None` for every partition that has a committed offset.
        pub topics: Option<ByTopic<i32>>,
    }

    /// The reply to [`FetchOffsets`].
    pub struct FetchedOffsets {
        pub topics: ByTopic<PartitionOffset>,
        /// The requested partitions of topics that the user may not describe.
        pub denied: ByTopic<i32>,
    }

    /// The state of a group. `Debug` prints Kafka's name for the state.
    #[derive(Copy)]
    pub enum GroupState {
        Empty,
        PreparingRebalance,
        CompletingRebalance,
        Stable,
        /// There is no such group.
        Dead,
    }

    /// Requests a group's state and members.
    pub struct DescribeGroup {
        pub group: String,
    }

    /// The reply to [`DescribeGroup`].
    pub struct DescribedGroup {
        pub state: GroupState,
        pub generation: i32,
        pub protocol_type: String,
        /// Empty unless the group is stable. The same is true of each member's `metadata` and `assignment`.
        pub protocol: String,
        pub members: Vec<DescribedMember>,
    }

    /// One member in [`DescribedGroup`].
    pub struct DescribedMember {
        pub name: MemberIdentity,
        pub client_id: String,
        pub client_host: String,
        pub metadata: Vec<u8>,
        pub assignment: Vec<u8>,
    }

    /// Requests the groups that the receiving shard coordinates.
    pub struct ListGroups {
        /// Lists only groups in these states. The names are not case sensitive. An empty list means all states.
        pub states: Vec<String>,
    }

    /// The reply to [`ListGroups`].
    pub struct ListedGroups {
        pub groups: Vec<ListedGroup>,
        /// The partitions of [`OFFSETS_TOPIC`] that the answer covers.
        pub partitions: Vec<u32>,
    }

    /// One group in [`ListedGroups`].
    pub struct ListedGroup {
        pub group: String,
        pub protocol_type: String,
        pub state: GroupState,
    }

    /// Deletes a group that has no members, and its offsets.
    pub struct DeleteGroup {
        pub group: String,
    }

    /// The reply to [`DeleteGroup`].
    pub struct GroupDeleted;

    /// Deletes a group's committed offsets in some partitions.
    pub struct DeleteOffsets {
        pub group: String,
        pub topics: ByTopic<i32>,
    }

    /// The reply to [`DeleteOffsets`].
    pub struct OffsetsDeleted {
        /// In the order of the request, except that the topics that the user may not read come last.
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

impl MemberIdentity {
    /// The name in a commit by a client that is not a member of the group.
    pub const NON_MEMBER: MemberIdentity = MemberIdentity { id: String::new(), instance: None };
}

#[cfg(test)]
mod tests {
    use super::partition_for_group;

    #[test]
    fn groups_fall_where_javas_string_hash_puts_them() {
        assert_eq!(partition_for_group("hello", 50), 99_162_322 % 50);
        assert_eq!(partition_for_group("Hello World", 50), 862_545_276 % 50);
        assert_eq!(partition_for_group("\u{1f600}", 50), 1_772_899 % 50);
        // This name hashes to `i32::MIN`, which has no absolute value.
        assert_eq!(partition_for_group("polygenelubricants", 50), 0);
    }
}
