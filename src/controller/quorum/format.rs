//! Raft's messages and stored records, in types of our own.
//!
//! openraft does not promise to keep the JSON of its types from one version to the next. Ours is a released format, so
//! nothing of openraft's is ever serialized. Moving to a new version of openraft changes only the conversions here.

use std::collections::{BTreeMap, BTreeSet};

use openraft::raft as library;
use openraft::type_config::alias::{EntryOf, LeaderIdOf, LogIdOf, SnapshotMetaOf, VoteOf};
use openraft::{BasicNode, EntryPayload};
use serde::{Deserialize, Serialize};

use super::{Types, VoterId};
use crate::metadata::ChangeSet;

/// A term, and the voter that leads or wants to lead in it.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct LeaderId {
    term: u64,
    node_id: VoterId,
}

impl From<LeaderIdOf<Types>> for LeaderId {
    fn from(id: LeaderIdOf<Types>) -> LeaderId {
        LeaderId { term: id.term, node_id: id.node_id }
    }
}

impl From<LeaderId> for LeaderIdOf<Types> {
    fn from(LeaderId { term, node_id }: LeaderId) -> Self {
        Self { term, node_id }
    }
}

/// Whom a voter supports. It is `committed` once a majority has granted it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Vote {
    leader_id: LeaderId,
    committed: bool,
}

impl From<VoteOf<Types>> for Vote {
    fn from(vote: VoteOf<Types>) -> Vote {
        Vote { leader_id: vote.leader_id.into(), committed: vote.committed }
    }
}

impl From<Vote> for VoteOf<Types> {
    fn from(vote: Vote) -> Self {
        Self { leader_id: vote.leader_id.into(), committed: vote.committed }
    }
}

/// A position in the Raft log, with the leader that wrote the entry there.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct LogId {
    leader_id: LeaderId,
    pub index: u64,
}

impl From<LogIdOf<Types>> for LogId {
    fn from(id: LogIdOf<Types>) -> LogId {
        LogId { leader_id: id.leader_id.into(), index: id.index }
    }
}

impl From<LogId> for LogIdOf<Types> {
    fn from(id: LogId) -> Self {
        Self { leader_id: id.leader_id.into(), index: id.index }
    }
}

/// The voters and learners as they are written. During a change of voters, `configs` has both the old and the new set.
#[derive(Serialize, Deserialize)]
struct MembershipFields {
    configs: Vec<BTreeSet<VoterId>>,
    nodes: BTreeMap<VoterId, Member>,
}

/// A voter or a learner.
#[derive(Serialize, Deserialize)]
struct Member {
    /// The address of the member's controller listener.
    addr: String,
}

/// A membership that has been checked: no set of voters is empty, and every voter has an address.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "MembershipFields", into = "MembershipFields")]
struct Membership(openraft::Membership<VoterId, BasicNode>);

impl From<Membership> for MembershipFields {
    fn from(Membership(membership): Membership) -> MembershipFields {
        let nodes = membership.nodes().map(|(&id, node)| (id, Member { addr: node.addr.clone() }));
        MembershipFields { configs: membership.get_joint_config().clone(), nodes: nodes.collect() }
    }
}

impl TryFrom<MembershipFields> for Membership {
    type Error = String;

    fn try_from(MembershipFields { configs, nodes }: MembershipFields) -> Result<Membership, String> {
        let nodes: BTreeMap<_, _> = nodes.into_iter().map(|(id, member)| (id, BasicNode::new(member.addr))).collect();
        openraft::Membership::new(configs, nodes).map(Membership).map_err(|error| error.to_string())
    }
}

/// One entry of the Raft log.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub log_id: LogId,
    payload: Payload,
}

/// What an [`Entry`] holds.
#[derive(Clone, Serialize, Deserialize)]
enum Payload {
    /// What a new leader writes first.
    Blank,
    Normal(ChangeSet),
    Membership(Membership),
}

impl Entry {
    /// The version of the metadata that the entry changes. `None` if it has no changes.
    pub fn based_on(&self) -> Option<u64> {
        match &self.payload {
            Payload::Normal(set) if !set.changes.is_empty() => Some(set.based_on),
            _ => None,
        }
    }

    /// The oldest data format that has everything in this entry.
    pub fn format(&self) -> u32 {
        match &self.payload {
            Payload::Normal(set) => set.format,
            Payload::Blank | Payload::Membership(_) => abreast_storage::FIRST_FORMAT,
        }
    }
}

impl From<EntryOf<Types>> for Entry {
    fn from(entry: EntryOf<Types>) -> Entry {
        let payload = match entry.payload {
            EntryPayload::Blank => Payload::Blank,
            EntryPayload::Normal(set) => Payload::Normal(set),
            EntryPayload::Membership(membership) => Payload::Membership(Membership(membership)),
        };
        Entry { log_id: entry.log_id.into(), payload }
    }
}

impl From<Entry> for EntryOf<Types> {
    fn from(entry: Entry) -> Self {
        let payload = match entry.payload {
            Payload::Blank => EntryPayload::Blank,
            Payload::Normal(set) => EntryPayload::Normal(set),
            Payload::Membership(Membership(membership)) => EntryPayload::Membership(membership),
        };
        Self { log_id: entry.log_id.into(), payload }
    }
}

/// Which part of the Raft log a snapshot stands for.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SnapshotMeta {
    last_log_id: Option<LogId>,
    last_membership: StoredMembership,
    /// Always empty. The first release wrote this field.
    snapshot_id: String,
}

/// A membership, and the entry that it came from.
#[derive(Clone, Serialize, Deserialize)]
struct StoredMembership {
    log_id: Option<LogId>,
    membership: Membership,
}

impl From<SnapshotMetaOf<Types>> for SnapshotMeta {
    fn from(meta: SnapshotMetaOf<Types>) -> SnapshotMeta {
        let last_membership = StoredMembership {
            log_id: meta.last_membership.log_id().map(Into::into),
            membership: Membership(meta.last_membership.membership().clone()),
        };
        SnapshotMeta { last_log_id: meta.last_log_id.map(Into::into), last_membership, snapshot_id: String::new() }
    }
}

impl From<SnapshotMeta> for SnapshotMetaOf<Types> {
    fn from(meta: SnapshotMeta) -> Self {
        let StoredMembership { log_id, membership: Membership(membership) } = meta.last_membership;
        let last_membership = openraft::StoredMembership::new(log_id.map(Into::into), membership);
        Self { last_log_id: meta.last_log_id.map(Into::into), last_membership }
    }
}

/// Raft's AppendEntries. With no entries, it is the leader's heartbeat.
#[derive(Serialize, Deserialize)]
pub(crate) struct AppendRequest {
    vote: Vote,
    prev_log_id: Option<LogId>,
    pub entries: Vec<Entry>,
    leader_commit: Option<LogId>,
}

impl From<library::AppendEntriesRequest<Types>> for AppendRequest {
    fn from(request: library::AppendEntriesRequest<Types>) -> AppendRequest {
        AppendRequest {
            vote: request.vote.into(),
            prev_log_id: request.prev_log_id.map(Into::into),
            entries: request.entries.into_iter().map(Into::into).collect(),
            leader_commit: request.leader_commit.map(Into::into),
        }
    }
}

impl From<AppendRequest> for library::AppendEntriesRequest<Types> {
    fn from(request: AppendRequest) -> Self {
        Self {
            vote: request.vote.into(),
            prev_log_id: request.prev_log_id.map(Into::into),
            entries: request.entries.into_iter().map(Into::into).collect(),
            leader_commit: request.leader_commit.map(Into::into),
        }
    }
}

/// The response to an [`AppendRequest`].
#[derive(Serialize, Deserialize)]
pub(crate) enum AppendResponse {
    Success,
    /// Only the entries up to this one were appended.
    PartialSuccess(Option<LogId>),
    /// The follower's log does not have `prev_log_id`.
    Conflict,
    HigherVote(Vote),
}

impl From<library::AppendEntriesResponse<Types>> for AppendResponse {
    fn from(response: library::AppendEntriesResponse<Types>) -> AppendResponse {
        match response {
            library::AppendEntriesResponse::Success => Self::Success,
            library::AppendEntriesResponse::PartialSuccess(last) => Self::PartialSuccess(last.map(Into::into)),
            library::AppendEntriesResponse::Conflict => Self::Conflict,
            library::AppendEntriesResponse::HigherVote(vote) => Self::HigherVote(vote.into()),
        }
    }
}

impl From<AppendResponse> for library::AppendEntriesResponse<Types> {
    fn from(response: AppendResponse) -> Self {
        match response {
            AppendResponse::Success => Self::Success,
            AppendResponse::PartialSuccess(last) => Self::PartialSuccess(last.map(Into::into)),
            AppendResponse::Conflict => Self::Conflict,
            AppendResponse::HigherVote(vote) => Self::HigherVote(vote.into()),
        }
    }
}

/// Raft's RequestVote, and also its pre-vote.
#[derive(Serialize, Deserialize)]
pub(crate) struct VoteRequest {
    vote: Vote,
    last_log_id: Option<LogId>,
    /// The leader has asked for this election, so voters need not wait for its lease to end.
    leadership_transfer: bool,
}

impl From<library::VoteRequest<Types>> for VoteRequest {
    fn from(request: library::VoteRequest<Types>) -> VoteRequest {
        VoteRequest {
            vote: request.vote.into(),
            last_log_id: request.last_log_id.map(Into::into),
            leadership_transfer: request.leadership_transfer,
        }
    }
}

impl From<VoteRequest> for library::VoteRequest<Types> {
    fn from(request: VoteRequest) -> Self {
        Self {
            vote: request.vote.into(),
            last_log_id: request.last_log_id.map(Into::into),
            leadership_transfer: request.leadership_transfer,
        }
    }
}

/// The response to a [`VoteRequest`].
#[derive(Serialize, Deserialize)]
pub(crate) struct VoteResponse {
    vote: Vote,
    vote_granted: bool,
    last_log_id: Option<LogId>,
}

impl From<library::VoteResponse<Types>> for VoteResponse {
    fn from(library::VoteResponse { vote, vote_granted, last_log_id }: library::VoteResponse<Types>) -> VoteResponse {
        VoteResponse { vote: vote.into(), vote_granted, last_log_id: last_log_id.map(Into::into) }
    }
}

impl From<VoteResponse> for library::VoteResponse<Types> {
    fn from(VoteResponse { vote, vote_granted, last_log_id }: VoteResponse) -> Self {
        Self { vote: vote.into(), vote_granted, last_log_id: last_log_id.map(Into::into) }
    }
}

/// The response of a voter that was sent a snapshot.
#[derive(Serialize, Deserialize)]
pub(crate) struct SnapshotResponse {
    pub vote: Vote,
}

/// A leader that is about to stop asks `to_node_id` to start an election at once.
#[derive(Serialize, Deserialize)]
pub(crate) struct TransferRequest {
    from_leader: Vote,
    to_node_id: VoterId,
    last_log_id: Option<LogId>,
}

impl From<library::TransferLeaderRequest<Types>> for TransferRequest {
    fn from(request: library::TransferLeaderRequest<Types>) -> TransferRequest {
        TransferRequest {
            from_leader: (*request.from_leader()).into(),
            to_node_id: *request.to_node_id(),
            last_log_id: request.last_log_id().copied().map(Into::into),
        }
    }
}

impl From<TransferRequest> for library::TransferLeaderRequest<Types> {
    fn from(request: TransferRequest) -> Self {
        Self::new(request.from_leader.into(), request.to_node_id, request.last_log_id.map(Into::into))
    }
}

/// The response to a [`TransferRequest`].
pub(crate) type TransferResponse = Result<(), TransferError>;

/// Why a voter does not take part in a transfer of leadership.
#[derive(Serialize, Deserialize)]
pub(crate) enum TransferError {
    VoteChanged { expected: Vote, actual: Vote },
    LogNotFlushed { expected: Option<LogId>, actual: Option<LogId> },
}

impl From<library::TransferLeaderError<Types>> for TransferError {
    fn from(error: library::TransferLeaderError<Types>) -> TransferError {
        match error {
            library::TransferLeaderError::VoteChanged { expected, actual } => {
                Self::VoteChanged { expected: expected.into(), actual: actual.into() }
            }
            library::TransferLeaderError::LogNotFlushed { expected, actual } => {
                Self::LogNotFlushed { expected: expected.map(Into::into), actual: actual.map(Into::into) }
            }
        }
    }
}

impl From<TransferError> for library::TransferLeaderError<Types> {
    fn from(error: TransferError) -> Self {
        match error {
            TransferError::VoteChanged { expected, actual } => {
                Self::VoteChanged { expected: expected.into(), actual: actual.into() }
            }
            TransferError::LogNotFlushed { expected, actual } => {
                Self::LogNotFlushed { expected: expected.map(Into::into), actual: actual.map(Into::into) }
            }
        }
    }
}
