//! Finding a group's coordinator, being a member, and describing and deleting groups.

use std::rc::Rc;

use abreast_net::groups::{self as api, Joined, MemberName};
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
use super::produce::NO_TRANSACTIONS;
use super::requests::{
    DeleteGroups, DescribeGroups, FindCoordinator, Header, Heartbeat, JoinGroup, LeaveGroup, ListGroups, SyncGroup,
};
use super::terms::{self, Endpoint};
use crate::access::On;
use crate::node::Visit;

// Kinds of coordinator.
const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const CLASSIC: &str = "classic";

pub(super) fn member(id: &StrBytes, instance: &Option<StrBytes>) -> MemberName {
    MemberName { id: id.to_string(), instance: instance.as_ref().map(ToString::to_string) }
}

impl Connection {
    /// Runs `ask` on the shard that would coordinate the group on this node.
    pub(super) async fn at_coordinator<T: Send + 'static>(
        &self,
        group: &str,
        ask: impl AsyncFnOnce(Rc<Visit>) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let partition = crate::groups::partition_of(&self.visit.image(), group);
        self.visit.ask_shard(partition.map_or(0, |id| self.visit.shard_of(id)), ask).await
    }

    async fn find_coordinator(&self, kind: i8, key: StrBytes) -> Coordinator {
        let found = match kind {
            GROUP => self.visit.find_coordinator(api::FindCoordinator { group: key.to_string() }).await,
            // Kafka's own client shows the message with any error but the second, and the others give up only at that.
            TRANSACTION if self.is_java.get() => Err(Refusal::new(ErrorCode::UnsupportedVersion, NO_TRANSACTIONS)),
            TRANSACTION => Err(Refusal::new(ErrorCode::TransactionalIdAuthorizationFailed, NO_TRANSACTIONS)),
            _ => Err(terms::invalid("only groups have coordinators")),
        };
        let answer = Coordinator::default().with_key(key).with_error_code(terms::code(&found));
        let answer = answer.with_error_message(terms::message(&found));
        match found.ok().and_then(|found| self.visit.image().nodes.get(&found.node).map(Endpoint::of)) {
            Some(Endpoint { id, host, port, .. }) => answer.with_node_id(id).with_host(host).with_port(port),
            None => answer.with_node_id(terms::broker(None)).with_port(-1),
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
        let join = api::JoinGroup {
            group: request.group.to_string(),
            member: member(&request.member, &request.instance),
            client_id: header.client_id.to_string(),
            client_host: String::new(),
            session_timeout: request.session_timeout,
            rebalance_timeout: if header.version > 0 { request.rebalance_timeout } else { request.session_timeout },
            protocol_type: request.protocol_type.to_string(),
            protocols: protocols
                .map(|it| api::Protocol { name: it.name.to_string(), metadata: it.bytes.to_vec() })
                .collect(),
            id_first: header.version >= 4,
            can_skip_assignment: header.version >= 9,
        };
        let response = JoinGroupResponse::default().with_protocol_name((header.version < 7).then(StrBytes::default));
        match self.at_coordinator(&request.group, async |visit| visit.join_group(join).await).await {
            Err(refusal) => response.with_error_code(terms::number(&refusal)).with_member_id(request.member),
            Ok(Joined::IdRequired(id)) => {
                response.with_error_code(ErrorCode::MemberIdRequired.number()).with_member_id(id.into())
            }
            Ok(Joined::Generation(formed)) => {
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
        let sync = api::SyncGroup {
            group: request.group.to_string(),
            generation: request.generation,
            member: member(&request.member, &request.instance),
            protocol_type: request.protocol_type.map(|name| name.to_string()),
            protocol: request.protocol.map(|name| name.to_string()),
            assignments: request.assignments.into_iter().map(|it| (it.name.to_string(), it.bytes.to_vec())).collect(),
        };
        match self.at_coordinator(&request.group, async |visit| visit.sync_group(sync).await).await {
            Err(refusal) => SyncGroupResponse::default().with_error_code(terms::number(&refusal)),
            Ok(synced) => SyncGroupResponse::default()
                .with_protocol_type(Some(synced.protocol_type.into()))
                .with_protocol_name(Some(synced.protocol.into()))
                .with_assignment(synced.assignment.into()),
        }
    }

    pub(super) async fn heartbeat(&self, request: Heartbeat) -> HeartbeatResponse {
        let (group, member) = (request.group.to_string(), member(&request.member, &request.instance));
        let beat = api::Heartbeat { group, generation: request.generation, member };
        let outcome = self.at_coordinator(&request.group, async |visit| visit.heartbeat(beat).await).await;
        HeartbeatResponse::default().with_error_code(terms::code(&outcome))
    }

    pub(super) async fn leave_group(&self, version: i16, request: LeaveGroup) -> LeaveGroupResponse {
        let members = match version {
            ..3 => vec![member(&request.member, &None)],
            _ => request.members.iter().map(|leaver| member(&leaver.member, &leaver.instance)).collect(),
        };
        let leave = api::LeaveGroup { group: request.group.to_string(), members };
        let response = LeaveGroupResponse::default();
        match self.at_coordinator(&request.group, async |visit| visit.leave_group(leave).await).await {
            Err(refusal) => response.with_error_code(terms::number(&refusal)),
            Ok(left) if version < 3 => {
                response.with_error_code(left.members.first().map_or(0, |(_, outcome)| outcome.0))
            }
            Ok(left) => {
                let members = left.members.into_iter().map(|(name, outcome)| {
                    let member = MemberResponse::default().with_member_id(name.id.into()).with_error_code(outcome.0);
                    member.with_group_instance_id(name.instance.map(Into::into))
                });
                response.with_members(members.collect())
            }
        }
    }

    pub(super) async fn describe_groups(&self, request: DescribeGroups) -> DescribeGroupsResponse {
        let describe = async |(name, _): (StrBytes, _)| {
            let ask = api::DescribeGroup { group: name.to_string() };
            let found = self.at_coordinator(&name, async |visit| visit.describe_group(ask).await).await;
            let operations = self.operations(request.operations, On::Group(&name));
            let answer = DescribedGroup::default().with_group_id(GroupId(name)).with_error_code(terms::code(&found));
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
        let groups = terms::once_each(request.groups, Clone::clone);
        DescribeGroupsResponse::default().with_groups(join_all(groups.into_iter().map(describe)).await)
    }

    pub(super) async fn list_groups(&self, request: ListGroups) -> ListGroupsResponse {
        if !request.types.is_empty() && !request.types.iter().any(|kind| kind.eq_ignore_ascii_case(CLASSIC)) {
            return ListGroupsResponse::default();
        }
        let on_each_shard = (0..self.visit.shard_count()).map(|shard| {
            let list = api::ListGroups { states: request.states.iter().map(ToString::to_string).collect() };
            self.visit.ask_shard(shard, async |visit| visit.list_groups(list).await)
        });
        let lists: Result<Vec<_>, _> = join_all(on_each_shard).await.into_iter().collect();
        let response = ListGroupsResponse::default().with_error_code(terms::code(&lists));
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
            let delete = api::DeleteGroup { group: name.to_string() };
            let outcome = self.at_coordinator(&name, async |visit| visit.delete_group(delete).await).await;
            DeletableGroupResult::default().with_group_id(GroupId(name)).with_error_code(terms::code(&outcome))
        };
        let groups = terms::once_each(request.groups, Clone::clone);
        DeleteGroupsResponse::default().with_results(join_all(groups.into_iter().map(delete)).await)
    }
}
