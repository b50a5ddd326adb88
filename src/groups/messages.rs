//! The requests that a group coordinator takes, and its responses. Both front ends convert to and from these.
//!
//! They follow Kafka's group protocols. Numbers are signed as they are there, because the coordinator has to
//! answer a negative number with the error that Kafka gives.

use std::collections::BTreeSet;
use std::time::Duration;

use abreast_net::ErrorCode;
use abreast_record::{PartitionId, ProducerEpoch};

use crate::replication::TransactionContext;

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

/// The one request of a member of the consumer protocol. A field that is `None` has not changed since the last one.
#[derive(Clone, Debug, Default)]
pub struct ConsumerHeartbeatRequest {
    pub group: String,
    pub member: MemberIdentity,
    /// The client chooses its member id. Otherwise it may join without one.
    pub has_own_id: bool,
    /// 0 joins, -1 leaves, and with -2 a static member pauses.
    pub epoch: i32,
    pub client_id: String,
    pub rack: Option<String>,
    pub rebalance_timeout_ms: Option<u32>,
    pub topics: Option<Vec<String>>,
    /// A regular expression for whole topic names. An empty one matches nothing.
    pub pattern: Option<String>,
    pub assignor: Option<String>,
    /// The partitions that the member has.
    pub owned: Option<BTreeSet<PartitionId>>,
}

/// The response to a [`ConsumerHeartbeatRequest`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConsumerHeartbeatResponse {
    pub member_id: String,
    pub epoch: i32,
    pub heartbeat_interval: Duration,
    /// The partitions that the member may read, sorted. `None` if the member already knows them.
    pub assignment: Option<Vec<PartitionId>>,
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
    /// The request is new enough for `generation` to be the epoch of a member of the consumer protocol.
    pub knows_member_epochs: bool,
    /// How long these offsets are kept, in place of `offsets.retention.minutes`.
    pub retention_ms: Option<i64>,
    pub topics: ByTopic<PartitionOffset>,
    /// Set if the offsets take effect only when this producer's transaction commits.
    pub transaction: Option<(ProducerEpoch, TransactionContext)>,
}

/// Asks for a group's committed offsets.
#[derive(Clone, Debug)]
pub struct FetchOffsetsRequest {
    pub group: String,
    /// The id and the epoch of the member that asks. Only a group of the consumer protocol checks them.
    pub member: Option<(String, i32)>,
    /// `None` for all the offsets that are committed.
    pub topics: Option<ByTopic<i32>>,
    /// Gives no offset for a partition in which an open transaction has one.
    pub requires_stable: bool,
}

/// The response to a [`FetchOffsetsRequest`].
#[derive(Clone, Debug)]
pub struct FetchedOffsets {
    pub topics: ByTopic<PartitionOffset>,
    /// The requested partitions that the user may not describe.
    pub denied: ByTopic<i32>,
    /// The partitions that are left out of `topics` because of `requires_stable`.
    pub unstable: ByTopic<i32>,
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
    /// In the consumer protocol, the members' targets are out of date.
    Assigning,
    /// In the consumer protocol, some member has not reached its target.
    Reconciling,
    Stable,
    /// There is no such group.
    Dead,
}

/// The protocol of a group or of a member. `Debug` gives the names that Kafka's tools show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupType {
    Classic,
    Consumer,
}

/// A group of the consumer protocol, as an operator is shown it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DescribedConsumerGroup {
    pub state: GroupState,
    pub epoch: i32,
    pub target_epoch: i32,
    pub assignor: &'static str,
    pub members: Vec<DescribedConsumer>,
}

/// One member of a [`DescribedConsumerGroup`]. Its lists are sorted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DescribedConsumer {
    pub name: MemberIdentity,
    pub protocol: GroupType,
    pub rack: Option<String>,
    pub epoch: i32,
    pub client_id: String,
    pub client_host: String,
    pub topics: Vec<String>,
    pub pattern: String,
    pub assigned: Vec<PartitionId>,
    pub target: Vec<PartitionId>,
}

/// A group and its members, in the terms of the classic protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DescribedGroup {
    pub group_type: GroupType,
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
    pub group_type: GroupType,
}
