//! The requests that a group coordinator takes, and its responses. Both front ends convert to and from these.
//!
//! They follow Kafka's classic group protocol. Numbers are signed as they are there, because the coordinator has to
//! answer a negative number with the error that Kafka gives.

use abreast_net::ErrorCode;

/// Items by topic name.
pub type ByTopic<T> = Vec<(String, Vec<T>)>;
/// What became of one part of a request.
pub type Outcome = Result<(), ErrorCode>;
/// The outcome for each partition, by its index. Partitions that the user may not read come last.
pub type PartitionOutcomes = ByTopic<(i32, Outcome)>;

/// How a member names itself. The default is for a commit from outside the group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberIdentity {
    /// The id that the coordinator gave the member. It is empty until then.
    pub id: String,
    /// A static member's own name, which outlasts its process.
    pub instance: Option<String>,
}

/// An assignment strategy that a member supports, and what the member tells the group's leader about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Protocol {
    pub name: String,
    pub metadata: Vec<u8>,
}

/// Asks to be a member of the group's next generation. It is answered when that generation forms.
#[derive(Clone, Debug)]
pub struct JoinRequest {
    pub group: String,
    pub member: MemberIdentity,
    pub client_id: String,
    pub session_timeout_ms: i32,
    /// If it is negative, the session timeout is used.
    pub rebalance_timeout_ms: i32,
    pub protocol_type: String,
    /// In order of preference.
    pub protocols: Vec<Protocol>,
    /// A new member that is not static is first only given its id, and then joins again with that id.
    pub requires_member_id: bool,
    /// The member understands [`Generation::skip_assignment`].
    pub can_skip_assignment: bool,
}

/// The response to a [`JoinRequest`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JoinResponse {
    /// The member must join again with this id.
    IdRequired(String),
    Generation(Generation),
}

/// A generation that has formed, as one of its members is told of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Generation {
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    /// The leader is a static member that has returned, and the current assignment stays.
    pub skip_assignment: bool,
    pub member_id: String,
    /// Only for the leader: each member, with its metadata for `protocol`.
    pub members: Vec<(MemberIdentity, Vec<u8>)>,
}

/// Asks for a member's assignment. It is answered once the leader's assignment is committed.
#[derive(Clone, Debug)]
pub struct SyncRequest {
    pub group: String,
    pub generation: i32,
    pub member: MemberIdentity,
    pub protocol_type: Option<String>,
    pub protocol: Option<String>,
    /// Only from the leader: the assignment of each member, by member id.
    pub assignments: Vec<(String, Vec<u8>)>,
}

/// The response to a [`SyncRequest`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SyncResponse {
    pub protocol_type: String,
    pub protocol: String,
    pub assignment: Vec<u8>,
}

/// Shows that a member is alive.
#[derive(Clone, Debug)]
pub struct HeartbeatRequest {
    pub group: String,
    pub generation: i32,
    pub member: MemberIdentity,
}

/// Takes members out of a group. A static member may be named by its instance alone.
#[derive(Clone, Debug)]
pub struct LeaveRequest {
    pub group: String,
    pub members: Vec<MemberIdentity>,
}

/// A group's position in one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionOffset {
    pub partition: i32,
    /// The offset of the next record to read. In a response it is -1 if nothing is committed.
    pub offset: i64,
    /// The leader epoch of the last record that was read, or -1.
    pub leader_epoch: i32,
    pub metadata: String,
}

/// Commits offsets. It is answered once every in-sync replica has them.
#[derive(Clone, Debug)]
pub struct CommitRequest {
    pub group: String,
    /// Negative for a commit from outside the group, which only a group without members accepts.
    pub generation: i32,
    pub member: MemberIdentity,
    /// How long these offsets are kept, in place of `offsets.retention.minutes`.
    pub retention_ms: Option<i64>,
    pub topics: ByTopic<PartitionOffset>,
}

/// Asks for a group's committed offsets.
#[derive(Clone, Debug)]
pub struct FetchOffsetsRequest {
    pub group: String,
    /// `None` for all the offsets that are committed.
    pub topics: Option<ByTopic<i32>>,
}

/// The response to a [`FetchOffsetsRequest`].
#[derive(Clone, Debug)]
pub struct FetchedOffsets {
    pub topics: ByTopic<PartitionOffset>,
    /// The requested partitions that the user may not describe.
    pub denied: ByTopic<i32>,
}

/// Deletes a group's offsets in partitions that none of its members reads.
#[derive(Clone, Debug)]
pub struct DeleteOffsetsRequest {
    pub group: String,
    pub topics: ByTopic<i32>,
}

/// The state of a group. `Debug` gives the names that Kafka's tools show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupState {
    Empty,
    PreparingRebalance,
    CompletingRebalance,
    Stable,
    /// There is no such group.
    Dead,
}

/// A group and its members, as an operator is shown them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DescribedGroup {
    pub state: GroupState,
    pub generation: i32,
    pub protocol_type: String,
    /// Empty unless the group is stable.
    pub protocol: String,
    pub members: Vec<DescribedMember>,
}

/// One member of a [`DescribedGroup`]. Its `metadata` and `assignment` are empty unless the group is stable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DescribedMember {
    pub name: MemberIdentity,
    pub client_id: String,
    pub client_host: String,
    pub metadata: Vec<u8>,
    pub assignment: Vec<u8>,
}

/// The groups that one shard coordinates.
#[derive(Clone, Debug, Default)]
pub struct ListedGroups {
    pub groups: Vec<ListedGroup>,
    /// The partitions of the offsets topic that the list covers.
    pub partitions: Vec<u32>,
}

/// One entry of [`ListedGroups`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedGroup {
    pub group: String,
    pub protocol_type: String,
    pub state: GroupState,
}
