//! Finding a group's coordinator, being a member, and describing and deleting groups.

use crate::groups::{HeartbeatRequest, JoinRequest, JoinResponse, LeaveRequest, MemberIdentity, Protocol, SyncRequest};
use abreast_net::{ErrorCode, Refusal};
use futures_util::future::join_all;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsResponse, DescribeGroupsResponse, FindCoordinatorResponse, GroupId, HeartbeatResponse,
    JoinGroupResponse, LeaveGroupResponse, ListGroupsResponse, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::connection::Connection;
use super::convert::{self, Endpoint};
use super::produce::NO_TRANSACTIONS;
use super::requests::{
    DeleteGroups, DescribeGroups, FindCoordinator, Header, Heartbeat, JoinGroup, LeaveGroup, ListGroups, SyncGroup,
};
use crate::access::ResourceRef;

// Kinds of coordinator.
const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const CLASSIC: &str = "classic";

pub(super) fn member(id: &StrBytes, instance: &Option<StrBytes>) -> MemberIdentity {
    MemberIdentity { id: id.to_string(), instance: instance.as_ref().map(ToString::to_string) }
}

impl Connection {
    async fn find_coordinator(&self, kind: i8, key: StrBytes) -> Coordinator {
        let found = match kind {
            GROUP => self.session.find_coordinator(&key).await,
            // Kafka's own client shows the message with any error but the second, and the others give up only at that.
            TRANSACTION if self.is_java.get() => Err(Refusal::new(ErrorCode::UnsupportedVersion, NO_TRANSACTIONS)),
            TRANSACTION => Err(Refusal::new(ErrorCode::TransactionalIdAuthorizationFailed, NO_TRANSACTIONS)),
            _ => Err(convert::invalid("only groups have coordinators")),
        };
        let answer = Coordinator::default().with_key(key).with_error_code(convert::code(&found));
        let answer = answer.with_error_message(convert::message(&found));
        match found.ok().and_then(|node| self.session.image().nodes.get(&node).map(Endpoint::of)) {
            Some(Endpoint { id, host, port, .. }) => answer.with_node_id(id).with_host(host).with_port(port),
            None => answer.with_node_id(convert::broker(None)).with_port(-1),
        }
    }

    pub(super) async fn find_coordinators(&self, version: i16, request: FindCoordinator) -> FindCoordinatorResponse {
        let mut response = FindCoordinatorResponse::default();
        if version >= 4 {
            for key in request.keys {
                response.coordinators.push(self.find_coordinator(request.kind, key).await);
            }
            return response;
        }
        let only = self.find_coordinator(request.kind, request.key).await;
        let response = response.with_error_code(only.error_code).with_error_message(only.error_message);
        response.with_node_id(only.node_id).with_host(only.host).with_port(only.port)
    }

    pub(super) async fn join_group(&self, header: &Header, request: JoinGroup) -> JoinGroupResponse {
        let protocols = request.protocols.into_iter();
        let join = JoinRequest {
            group: request.group.to_string(),
            member: member(&request.member, &request.instance),
            client_id: header.client_id.to_string(),
            session_timeout_ms: request.session_timeout,
            rebalance_timeout_ms: if header.version > 0 { request.rebalance_timeout } else { request.session_timeout },
            protocol_type: request.protocol_type.to_string(),
            protocols: protocols
                .map(|it| Protocol { name: it.name.to_string(), metadata: it.bytes.to_vec() })
                .collect(),
            requires_member_id: header.version >= 4,
            can_skip_assignment: header.version >= 9,
        };
        let response = JoinGroupResponse::default().with_protocol_name((header.version < 7).then(StrBytes::default));
        match self.session.on_group_shard(&request.group, async |session| session.join_group(join).await).await {
            Err(refusal) => response.with_error_code(convert::number(&refusal)).with_member_id(request.member),
            Ok(JoinResponse::IdRequired(id)) => {
                response.with_error_code(ErrorCode::MemberIdRequired.number()).with_member_id(id.into())
            }
            Ok(JoinResponse::Generation(formed)) => {
                let members = formed.members.into_iter().map(|(name, metadata)| {
                    let member = JoinGroupResponseMember::default().with_member_id(name.id.into());
                    member.with_group_instance_id(name.instance.map(Into::into)).with_metadata(metadata.into())
                });
                response
                    .with_generation_id(formed.generation)
                    .with_protocol_type(Some(formed.protocol_type.into()))
                    .with_protocol_name(Some(formed.protocol.into()))
                    .with_leader(formed.leader.into())
                    .with_skip_assignment(formed.skip_assignment)
                    .with_member_id(formed.member_id.into())
                    .with_members(members.collect())
            }
        }
    }

    pub(super) async fn sync_group(&self, version: i16, request: SyncGroup) -> SyncGroupResponse {
        if version >= 5 && (request.protocol_type.is_none() || request.protocol.is_none()) {
            return SyncGroupResponse::default().with_error_code(ErrorCode::InconsistentGroupProtocol.number());
        }
        let sync = SyncRequest {
            group: request.group.to_string(),
            generation: request.generation,
            member: member(&request.member, &request.instance),
            protocol_type: request.protocol_type.map(|name| name.to_string()),
            protocol: request.protocol.map(|name| name.to_string()),
            assignments: request.assignments.into_iter().map(|it| (it.name.to_string(), it.bytes.to_vec())).collect(),
        };
        match self.session.on_group_shard(&request.group, async |session| session.sync_group(sync).await).await {
            Err(refusal) => SyncGroupResponse::default().with_error_code(convert::number(&refusal)),
            Ok(synced) => SyncGroupResponse::default()
                .with_protocol_type(Some(synced.protocol_type.into()))
                .with_protocol_name(Some(synced.protocol.into()))
                .with_assignment(synced.assignment.into()),
        }
    }

    pub(super) async fn heartbeat(&self, request: Heartbeat) -> HeartbeatResponse {
        let (group, member) = (request.group.to_string(), member(&request.member, &request.instance));
        let beat = HeartbeatRequest { group, generation: request.generation, member };
        let outcome = self.session.on_group_shard(&request.group, async move |session| session.heartbeat(&beat)).await;
        HeartbeatResponse::default().with_error_code(convert::code(&outcome))
    }

    pub(super) async fn leave_group(&self, version: i16, request: LeaveGroup) -> LeaveGroupResponse {
        let members = match version {
            ..3 => vec![member(&request.member, &None)],
            _ => request.members.iter().map(|leaver| member(&leaver.member, &leaver.instance)).collect(),
        };
        let leave = LeaveRequest { group: request.group.to_string(), members };
        let response = LeaveGroupResponse::default();
        match self.session.on_group_shard(&request.group, async |session| session.leave_group(leave).await).await {
            Err(refusal) => response.with_error_code(convert::number(&refusal)),
            Ok(left) if version < 3 => {
                response.with_error_code(left.first().map_or(0, |&(_, outcome)| convert::outcome_code(outcome)))
            }
            Ok(left) => {
                let members = left.into_iter().map(|(name, outcome)| {
                    let member = MemberResponse::default()
                        .with_member_id(name.id.into())
                        .with_error_code(convert::outcome_code(outcome));
                    member.with_group_instance_id(name.instance.map(Into::into))
                });
                response.with_members(members.collect())
            }
        }
    }

    pub(super) async fn describe_groups(&self, request: DescribeGroups) -> DescribeGroupsResponse {
        let describe = async |(name, _): (StrBytes, _)| {
            let group = name.to_string();
            let found = self.session.on_group_shard(&name, async move |session| session.describe_group(&group)).await;
            let operations = self.operations(request.operations, ResourceRef::Group(&name));
            let answer = DescribedGroup::default().with_group_id(GroupId(name)).with_error_code(convert::code(&found));
            let Ok(group) = found else { return answer };
            let members = group.members.into_iter().map(|member| {
                DescribedGroupMember::default()
                    .with_member_id(member.name.id.into())
                    .with_group_instance_id(member.name.instance.map(Into::into))
                    .with_client_id(member.client_id.into())
                    .with_client_host(member.client_host.into())
                    .with_member_metadata(member.metadata.into())
                    .with_member_assignment(member.assignment.into())
            });
            answer
                .with_group_state(format!("{:?}", group.state).into())
                .with_protocol_type(group.protocol_type.into())
                .with_protocol_data(group.protocol.into())
                .with_members(members.collect())
                .with_authorized_operations(operations)
        };
        let groups = convert::once_each(request.groups, Clone::clone);
        DescribeGroupsResponse::default().with_groups(join_all(groups.into_iter().map(describe)).await)
    }

    pub(super) async fn list_groups(&self, request: ListGroups) -> ListGroupsResponse {
        if !request.types.is_empty() && !request.types.iter().any(|kind| kind.eq_ignore_ascii_case(CLASSIC)) {
            return ListGroupsResponse::default();
        }
        let on_each_shard = (0..self.session.broker().shard_count()).map(|shard| {
            let states: Vec<_> = request.states.iter().map(ToString::to_string).collect();
            self.session.on_shard(shard, async move |session| session.list_groups(&states))
        });
        let lists: Result<Vec<_>, _> = join_all(on_each_shard).await.into_iter().collect();
        let response = ListGroupsResponse::default().with_error_code(convert::code(&lists));
        let groups = lists.into_iter().flatten().flat_map(|list| list.groups).map(|group| {
            ListedGroup::default()
                .with_group_id(GroupId(group.group.into()))
                .with_protocol_type(group.protocol_type.into())
                .with_group_state(format!("{:?}", group.state).into())
                .with_group_type(CLASSIC.into())
        });
        response.with_groups(groups.collect())
    }

    pub(super) async fn delete_groups(&self, request: DeleteGroups) -> DeleteGroupsResponse {
        let delete = async |(name, _): (StrBytes, _)| {
            let group = name.to_string();
            let outcome =
                self.session.on_group_shard(&name, async move |session| session.delete_group(&group).await).await;
            DeletableGroupResult::default().with_group_id(GroupId(name)).with_error_code(convert::code(&outcome))
        };
        let groups = convert::once_each(request.groups, Clone::clone);
        DeleteGroupsResponse::default().with_results(join_all(groups.into_iter().map(delete)).await)
    }
}
