//! The native requests about consumer groups.

use std::rc::Rc;

use abreast_net::transactions::{
    CommitOffsetsInTransaction, FetchStableOffsets, FetchedStableOffsets, OffsetsInTransaction,
};
use abreast_net::{ErrorCode, Refusal, groups as wire};
use abreast_record::ProducerEpoch;

use crate::broker::ClientSession;
use crate::groups::{
    CommitRequest, DeleteOffsetsRequest, FetchOffsetsRequest, FetchedOffsets, GroupState, HeartbeatRequest,
    JoinRequest, JoinResponse, LeaveRequest, MemberIdentity, Outcome, PartitionOffset, PartitionOutcomes, Protocol,
    SyncRequest, SyncResponse, map_by_topic,
};
use crate::replication::{TransactionContext, TransactionVersion};

fn member_from_wire(wire::MemberIdentity { id, instance }: wire::MemberIdentity) -> MemberIdentity {
    MemberIdentity { id, instance }
}

fn member_to_wire(MemberIdentity { id, instance }: MemberIdentity) -> wire::MemberIdentity {
    wire::MemberIdentity { id, instance }
}

fn outcome_to_wire(outcome: Outcome) -> wire::Outcome {
    outcome.map_or_else(Into::into, |()| wire::Outcome::DONE)
}

fn outcomes_to_wire(outcomes: PartitionOutcomes) -> wire::ByTopic<(i32, wire::Outcome)> {
    map_by_topic(outcomes, |_, (index, outcome)| (index, outcome_to_wire(outcome)))
}

fn state_to_wire(state: GroupState) -> wire::GroupState {
    match state {
        GroupState::Empty => wire::GroupState::Empty,
        GroupState::PreparingRebalance | GroupState::Assigning => wire::GroupState::PreparingRebalance,
        GroupState::CompletingRebalance | GroupState::Reconciling => wire::GroupState::CompletingRebalance,
        GroupState::Stable => wire::GroupState::Stable,
        GroupState::Dead => wire::GroupState::Dead,
    }
}

pub(super) async fn find_coordinator(
    session: Rc<ClientSession>,
    request: wire::FindCoordinator,
) -> Result<wire::Coordinator, Refusal> {
    Ok(wire::Coordinator { node: session.find_coordinator(&request.group).await? })
}

/// The message's `client_host` is ignored. The member's address is that of its connection.
pub(super) async fn join(session: Rc<ClientSession>, request: wire::JoinGroup) -> Result<wire::Joined, Refusal> {
    let request = JoinRequest {
        group: request.group,
        member: member_from_wire(request.member),
        client_id: request.client_id,
        session_timeout_ms: request.session_timeout,
        rebalance_timeout_ms: request.rebalance_timeout,
        protocol_type: request.protocol_type,
        protocols: request
            .protocols
            .into_iter()
            .map(|wire::Protocol { name, metadata }| Protocol { name, metadata })
            .collect(),
        requires_member_id: request.requires_member_id,
        can_skip_assignment: request.can_skip_assignment,
    };
    Ok(match session.join_group(request).await? {
        JoinResponse::IdRequired(id) => wire::Joined::IdRequired(id),
        JoinResponse::Generation(formed) => wire::Joined::Generation(wire::Generation {
            generation: formed.generation,
            protocol_type: formed.protocol_type,
            protocol: formed.protocol,
            leader: formed.leader,
            skip_assignment: formed.skip_assignment,
            member_id: formed.member_id,
            members: formed.members.into_iter().map(|(name, metadata)| (member_to_wire(name), metadata)).collect(),
        }),
    })
}

pub(super) async fn sync(session: Rc<ClientSession>, request: wire::SyncGroup) -> Result<wire::Synced, Refusal> {
    let wire::SyncGroup { group, generation, member, protocol_type, protocol, assignments } = request;
    let request =
        SyncRequest { group, generation, member: member_from_wire(member), protocol_type, protocol, assignments };
    let SyncResponse { protocol_type, protocol, assignment } = session.sync_group(request).await?;
    Ok(wire::Synced { protocol_type, protocol, assignment })
}

pub(super) async fn heartbeat(session: Rc<ClientSession>, request: wire::Heartbeat) -> Result<wire::Heard, Refusal> {
    let wire::Heartbeat { group, generation, member } = request;
    session.heartbeat(&HeartbeatRequest { group, generation, member: member_from_wire(member) }).map(|()| wire::Heard)
}

pub(super) async fn leave(session: Rc<ClientSession>, request: wire::LeaveGroup) -> Result<wire::Left, Refusal> {
    let request =
        LeaveRequest { group: request.group, members: request.members.into_iter().map(member_from_wire).collect() };
    let outcomes = session.leave_group(request).await?.into_iter();
    Ok(wire::Left {
        members: outcomes.map(|(name, outcome)| (member_to_wire(name), outcome_to_wire(outcome))).collect(),
    })
}

pub(super) async fn commit_offsets(
    session: Rc<ClientSession>,
    request: wire::CommitOffsets,
) -> Result<wire::OffsetsCommitted, Refusal> {
    commit(&session, request, None).await
}

pub(super) async fn commit_offsets_in_transaction(
    session: Rc<ClientSession>,
    request: CommitOffsetsInTransaction,
) -> Result<OffsetsInTransaction, Refusal> {
    let transaction = session.transaction_context(&request.id, TransactionVersion::V2)?;
    commit(&session, request.offsets, Some((request.producer, transaction))).await.map(OffsetsInTransaction)
}

async fn commit(
    session: &ClientSession,
    request: wire::CommitOffsets,
    transaction: Option<(ProducerEpoch, TransactionContext)>,
) -> Result<wire::OffsetsCommitted, Refusal> {
    let request = CommitRequest {
        transaction,
        group: request.group,
        generation: request.generation,
        member: member_from_wire(request.member),
        knows_member_epochs: false,
        retention_ms: request.retention,
        topics: map_by_topic(
            request.topics,
            |_, wire::PartitionOffset { partition, offset, leader_epoch, metadata }| PartitionOffset {
                partition,
                offset,
                leader_epoch,
                metadata,
            },
        ),
    };
    Ok(wire::OffsetsCommitted { topics: outcomes_to_wire(session.commit_offsets(request).await?) })
}

pub(super) async fn fetch_offsets(
    session: Rc<ClientSession>,
    request: wire::FetchOffsets,
) -> Result<wire::FetchedOffsets, Refusal> {
    fetch(&session, request, false)
}

pub(super) async fn fetch_stable_offsets(
    session: Rc<ClientSession>,
    FetchStableOffsets(request): FetchStableOffsets,
) -> Result<FetchedStableOffsets, Refusal> {
    fetch(&session, request, true).map(FetchedStableOffsets)
}

fn fetch(
    session: &ClientSession,
    wire::FetchOffsets { group, topics }: wire::FetchOffsets,
    requires_stable: bool,
) -> Result<wire::FetchedOffsets, Refusal> {
    let FetchedOffsets { topics, denied, unstable } =
        session.fetch_offsets(FetchOffsetsRequest { group, member: None, topics, requires_stable })?;
    if let Some((topic, _)) = unstable.first() {
        let message = format!("an open transaction has an offset in topic {topic:?}");
        return Err(Refusal::new(ErrorCode::UnstableOffsetCommit, message));
    }
    let topics = map_by_topic(topics, |_, PartitionOffset { partition, offset, leader_epoch, metadata }| {
        wire::PartitionOffset { partition, offset, leader_epoch, metadata }
    });
    Ok(wire::FetchedOffsets { topics, denied })
}

pub(super) async fn describe(
    session: Rc<ClientSession>,
    request: wire::DescribeGroup,
) -> Result<wire::DescribedGroup, Refusal> {
    let group = session.describe_group(&request.group)?;
    let members = group.members.into_iter().map(|member| wire::DescribedMember {
        name: member_to_wire(member.name),
        client_id: member.client_id,
        client_host: member.client_host,
        metadata: member.metadata,
        assignment: member.assignment,
    });
    Ok(wire::DescribedGroup {
        state: state_to_wire(group.state),
        generation: group.generation,
        protocol_type: group.protocol_type,
        protocol: group.protocol,
        members: members.collect(),
    })
}

pub(super) async fn list(session: Rc<ClientSession>, request: wire::ListGroups) -> Result<wire::ListedGroups, Refusal> {
    let listed = session.list_groups(&request.states)?;
    let groups = listed.groups.into_iter().map(|listed| wire::ListedGroup {
        group: listed.group,
        protocol_type: listed.protocol_type,
        state: state_to_wire(listed.state),
    });
    Ok(wire::ListedGroups { groups: groups.collect(), partitions: listed.partitions })
}

pub(super) async fn delete(
    session: Rc<ClientSession>,
    request: wire::DeleteGroup,
) -> Result<wire::GroupDeleted, Refusal> {
    session.delete_group(&request.group).await.map(|()| wire::GroupDeleted)
}

pub(super) async fn delete_offsets(
    session: Rc<ClientSession>,
    request: wire::DeleteOffsets,
) -> Result<wire::OffsetsDeleted, Refusal> {
    let request = DeleteOffsetsRequest { group: request.group, topics: request.topics };
    Ok(wire::OffsetsDeleted { topics: outcomes_to_wire(session.delete_offsets(request).await?) })
}
