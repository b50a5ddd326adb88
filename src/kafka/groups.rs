//! FindCoordinator, the requests of a group's members, and DescribeGroups, ListGroups and DeleteGroups.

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
use super::requests::{
    DeleteGroups, DescribeGroups, FindCoordinator, Header, Heartbeat, JoinGroup, LeaveGroup, ListGroups, SyncGroup,
};
use crate::access::ResourceRef;
use crate::coordinator::partition_for;
use crate::groups::{
    GroupType, HeartbeatRequest, JoinRequest, JoinResponse, LeaveRequest, MemberIdentity, Protocol, SyncRequest,
};
use crate::metadata::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};

// The key types of FindCoordinator.
const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;

pub(super) fn member_identity(id: &StrBytes, instance: &Option<StrBytes>) -> MemberIdentity {
    MemberIdentity { id: id.to_string(), instance: instance.as_ref().map(ToString::to_string) }
}

impl Connection {
    async fn find_coordinator(&self, key_type: i8, key: StrBytes) -> Coordinator {
        let found = match key_type {
            GROUP => self.session.find_coordinator(&key).await,
            TRANSACTION => match self.session.find_transaction_coordinator(&key).await {
                // The feature level is too low. Kafka's Java client shows the message with any error except
                // TRANSACTIONAL_ID_AUTHORIZATION_FAILED. Other clients stop retrying only at that error.
                Err(refusal) if refusal.code() == ErrorCode::UnsupportedVersion && !self.is_java.get() => {
                    Err(Refusal::new(ErrorCode::TransactionalIdAuthorizationFailed, refusal.message))
                }
                found => found,
            },
            _ => Err(convert::invalid_request("only groups and transactional ids have coordinators")),
        };
        let found = found.and_then(|node| {
            let endpoint =
                self.session.image().nodes.get(&node).and_then(|node| Endpoint::of(node, &self.listener.config));
            let message = "the coordinator's node has no listener with the name of this one";
            endpoint.ok_or_else(|| Refusal::new(ErrorCode::CoordinatorNotAvailable, message))
        });
        let response = Coordinator::default().with_key(key).with_error_code(convert::error_code(&found));
        let response = response.with_error_message(convert::error_message(&found));
        match found {
            Ok(Endpoint { id, host, port, .. }) => response.with_node_id(id).with_host(host).with_port(port),
            Err(_) => response.with_node_id(convert::broker(None)).with_port(-1),
        }
    }

    pub(super) async fn find_coordinators(&self, version: i16, request: FindCoordinator) -> FindCoordinatorResponse {
        let topic = if request.key_type == GROUP { OFFSETS_TOPIC } else { TRANSACTIONS_TOPIC };
        let keys = request.coordinator_keys.iter().chain((version < 4).then_some(&request.key));
        let image = self.session.image();
        let leaders = keys.filter_map(|key| image.partition(partition_for(&image, topic, key)?)?.leader);
        self.session.broker().check_leaders(leaders.collect()).await;
        let mut response = FindCoordinatorResponse::default();
        if version >= 4 {
            for key in request.coordinator_keys {
                response.coordinators.push(self.find_coordinator(request.key_type, key).await);
            }
            return response;
        }
        let coordinator = self.find_coordinator(request.key_type, request.key).await;
        let response = response.with_error_code(coordinator.error_code).with_error_message(coordinator.error_message);
        response.with_node_id(coordinator.node_id).with_host(coordinator.host).with_port(coordinator.port)
    }

    pub(super) async fn join_group(&self, header: &Header, request: JoinGroup) -> JoinGroupResponse {
        let protocols = request.protocols.into_iter();
        let join = JoinRequest {
            group: request.group_id.to_string(),
            member: member_identity(&request.member_id, &request.group_instance_id),
            client_id: header.client_id.to_string(),
            session_timeout_ms: request.session_timeout_ms,
            rebalance_timeout_ms: if header.version > 0 {
                request.rebalance_timeout_ms
            } else {
                request.session_timeout_ms
            },
            protocol_type: request.protocol_type.to_string(),
            protocols: protocols
                .map(|protocol| Protocol { name: protocol.name.to_string(), metadata: protocol.bytes.to_vec() })
                .collect(),
            requires_member_id: header.version >= 4,
            can_skip_assignment: header.version >= 9,
        };
        let response = JoinGroupResponse::default().with_protocol_name((header.version < 7).then(StrBytes::default));
        match self.session.on_group_shard(&request.group_id, async |session| session.join_group(join).await).await {
            Err(refusal) => response.with_error_code(convert::refusal_code(&refusal)).with_member_id(request.member_id),
            Ok(JoinResponse::IdRequired(id)) => {
                response.with_error_code(ErrorCode::MemberIdRequired.number()).with_member_id(id.into())
            }
            Ok(JoinResponse::Generation(joined)) => {
                let members = joined.members.into_iter().map(|(name, metadata)| {
                    let member = JoinGroupResponseMember::default().with_member_id(name.id.into());
                    member.with_group_instance_id(name.instance.map(Into::into)).with_metadata(metadata.into())
                });
                response
                    .with_generation_id(joined.generation)
                    .with_protocol_type(Some(joined.protocol_type.into()))
                    .with_protocol_name(Some(joined.protocol.into()))
                    .with_leader(joined.leader.into())
                    .with_skip_assignment(joined.skip_assignment)
                    .with_member_id(joined.member_id.into())
                    .with_members(members.collect())
            }
        }
    }

    pub(super) async fn sync_group(&self, version: i16, request: SyncGroup) -> SyncGroupResponse {
        if version >= 5 && (request.protocol_type.is_none() || request.protocol_name.is_none()) {
            return SyncGroupResponse::default().with_error_code(ErrorCode::InconsistentGroupProtocol.number());
        }
        let sync = SyncRequest {
            group: request.group_id.to_string(),
            generation: request.generation_id,
            member: member_identity(&request.member_id, &request.group_instance_id),
            protocol_type: request.protocol_type.map(|name| name.to_string()),
            protocol: request.protocol_name.map(|name| name.to_string()),
            assignments: request
                .assignments
                .into_iter()
                .map(|entry| (entry.name.to_string(), entry.bytes.to_vec()))
                .collect(),
        };
        match self.session.on_group_shard(&request.group_id, async |session| session.sync_group(sync).await).await {
            Err(refusal) => SyncGroupResponse::default().with_error_code(convert::refusal_code(&refusal)),
            Ok(synced) => SyncGroupResponse::default()
                .with_protocol_type(Some(synced.protocol_type.into()))
                .with_protocol_name(Some(synced.protocol.into()))
                .with_assignment(synced.assignment.into()),
        }
    }

    pub(super) async fn heartbeat(&self, request: Heartbeat) -> HeartbeatResponse {
        let group = request.group_id.to_string();
        let member = member_identity(&request.member_id, &request.group_instance_id);
        let heartbeat = HeartbeatRequest { group, generation: request.generation_id, member };
        let outcome =
            self.session.on_group_shard(&request.group_id, async move |session| session.heartbeat(&heartbeat)).await;
        HeartbeatResponse::default().with_error_code(convert::error_code(&outcome))
    }

    pub(super) async fn leave_group(&self, version: i16, request: LeaveGroup) -> LeaveGroupResponse {
        let members = match version {
            ..3 => vec![member_identity(&request.member_id, &None)],
            _ => request
                .members
                .iter()
                .map(|leaving| member_identity(&leaving.member_id, &leaving.group_instance_id))
                .collect(),
        };
        let leave = LeaveRequest { group: request.group_id.to_string(), members };
        let response = LeaveGroupResponse::default();
        match self.session.on_group_shard(&request.group_id, async |session| session.leave_group(leave).await).await {
            Err(refusal) => response.with_error_code(convert::refusal_code(&refusal)),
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
            let operations =
                self.authorized_operations(request.include_authorized_operations, ResourceRef::Group(&name));
            let response =
                DescribedGroup::default().with_group_id(GroupId(name)).with_error_code(convert::error_code(&found));
            let Ok(group) = found else { return response };
            // Kafka's clients ask ConsumerGroupDescribe about such a group.
            if group.group_type == GroupType::Consumer {
                return response.with_group_state("Dead".into()).with_authorized_operations(operations);
            }
            let members = group.members.into_iter().map(|member| {
                DescribedGroupMember::default()
                    .with_member_id(member.name.id.into())
                    .with_group_instance_id(member.name.instance.map(Into::into))
                    .with_client_id(member.client_id.into())
                    .with_client_host(member.client_host.into())
                    .with_member_metadata(member.metadata.into())
                    .with_member_assignment(member.assignment.into())
            });
            response
                .with_group_state(format!("{:?}", group.state).into())
                .with_protocol_type(group.protocol_type.into())
                .with_protocol_data(group.protocol.into())
                .with_members(members.collect())
                .with_authorized_operations(operations)
        };
        let groups = convert::deduplicate(request.groups, Clone::clone);
        DescribeGroupsResponse::default().with_groups(join_all(groups.into_iter().map(describe)).await)
    }

    pub(super) async fn list_groups(&self, request: ListGroups) -> ListGroupsResponse {
        let type_name = |group_type: GroupType| format!("{group_type:?}").to_lowercase();
        let has_wanted_type = |group: &crate::groups::ListedGroup| {
            let name = type_name(group.group_type);
            request.types_filter.is_empty()
                || request.types_filter.iter().any(|wanted| wanted.eq_ignore_ascii_case(&name))
        };
        let on_each_shard = (0..self.session.broker().shard_count()).map(|shard| {
            let states: Vec<_> = request.states_filter.iter().map(ToString::to_string).collect();
            self.session.on_shard(shard, async move |session| session.list_groups(&states))
        });
        let lists: Result<Vec<_>, _> = join_all(on_each_shard).await.into_iter().collect();
        let response = ListGroupsResponse::default().with_error_code(convert::error_code(&lists));
        let groups = lists.into_iter().flatten().flat_map(|list| list.groups).filter(has_wanted_type).map(|group| {
            ListedGroup::default()
                .with_group_id(GroupId(group.group.into()))
                .with_protocol_type(group.protocol_type.into())
                .with_group_state(format!("{:?}", group.state).into())
                .with_group_type(type_name(group.group_type).into())
        });
        response.with_groups(groups.collect())
    }

    pub(super) async fn delete_groups(&self, request: DeleteGroups) -> DeleteGroupsResponse {
        let delete = async |(name, _): (StrBytes, _)| {
            let group = name.to_string();
            let outcome =
                self.session.on_group_shard(&name, async move |session| session.delete_group(&group).await).await;
            DeletableGroupResult::default().with_group_id(GroupId(name)).with_error_code(convert::error_code(&outcome))
        };
        let groups = convert::deduplicate(request.groups, Clone::clone);
        DeleteGroupsResponse::default().with_results(join_all(groups.into_iter().map(delete)).await)
    }
}
