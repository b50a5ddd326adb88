//! Requests about consumer groups.
//!
//! A request about one group must be made on the shard that leads the group's partition of the offsets topic. A native
//! client connects to that shard. For a Kafka client, the front end goes through [`ClientSession::on_group_shard`].

use std::collections::BTreeSet;
use std::rc::Rc;

use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::NodeId;

use super::ClientSession;
use crate::access::ResourceRef;
use crate::access::grant::{Delete, Describe, GroupGrant, Read, Right};
use crate::coordinator::PendingResponse;
use crate::groups::{
    ByTopic, CommitRequest, ConsumerHeartbeatRequest, ConsumerHeartbeatResponse, DeleteOffsetsRequest,
    DescribedConsumerGroup, DescribedGroup, FetchOffsetsRequest, FetchedOffsets, HeartbeatRequest, JoinRequest,
    JoinResponse, LeaveRequest, ListedGroups, MemberIdentity, Outcome, PartitionOffset, PartitionOutcomes, SyncRequest,
    SyncResponse, find_partition_id, map_by_topic, partition_of,
};
use crate::metadata::OFFSETS_TOPIC;
use crate::replica::ReplyFuture;

impl ClientSession {
    /// Runs `request` on the shard that would coordinate the group, if this node coordinated it.
    pub fn on_group_shard<T: Send + 'static>(
        &self,
        group: &str,
        request: impl AsyncFnOnce(Rc<ClientSession>) -> Result<T, Refusal> + Send + 'static,
    ) -> ReplyFuture<T> {
        let partition = partition_of(&self.image(), group);
        self.on_shard(partition.map_or(0, |id| self.broker.shard_of(id)), request)
    }

    /// Kafka allows an empty group name for offsets that are committed from outside a group, but not for members.
    fn authorize_named_group<R: Right>(&self, group: &str) -> Result<GroupGrant<R>, Refusal> {
        let grant = self.authorize_group(group)?;
        if group.is_empty() {
            return Err(Refusal::new(ErrorCode::InvalidGroupId, "the group's name is empty"));
        }
        Ok(grant)
    }

    /// Takes the topics on which the client lacks the right out of `topics`, and returns them.
    fn remove_denied<T>(&self, operation: Operation, topics: &mut ByTopic<T>) -> ByTopic<T> {
        topics.extract_if(.., |(topic, _)| self.check(operation, ResourceRef::Topic(topic)).is_err()).collect()
    }

    /// A coordinator that resigns drops the responses that it has not sent.
    async fn await_response<T>(&self, response: PendingResponse<T>) -> Result<T, Refusal> {
        response.await.unwrap_or_else(|_| Err(self.broker.router.not_coordinator()))
    }

    /// The node that coordinates the group. Any shard answers, and first creates the offsets topic if there is none.
    pub async fn find_coordinator(&self, group: &str) -> Result<NodeId, Refusal> {
        self.check(Operation::Describe, ResourceRef::Group(group))?;
        self.find_coordinator_in(OFFSETS_TOPIC, group).await
    }

    pub async fn join_group(&self, request: JoinRequest) -> Result<JoinResponse, Refusal> {
        let grant = self.authorize_named_group::<Read>(&request.group)?;
        let client = self.principal().address;
        let response = self
            .broker
            .router
            .with_coordinator(grant, |coordinator, context| coordinator.join(context, request, client))?;
        self.await_response(response).await
    }

    pub async fn sync_group(&self, request: SyncRequest) -> Result<SyncResponse, Refusal> {
        let grant = self.authorize_named_group::<Read>(&request.group)?;
        match self.broker.router.with_coordinator(grant, |coordinator, context| coordinator.sync(context, request)) {
            // The rebalance was lost with the previous coordinator. Kafka's clients expect this error for that, and no other.
            Err(refusal) if refusal.code() == ErrorCode::CoordinatorLoadInProgress => {
                Err(Refusal::new(ErrorCode::RebalanceInProgress, refusal.message))
            }
            response => self.await_response(response?).await,
        }
    }

    pub fn heartbeat(&self, request: &HeartbeatRequest) -> Result<(), Refusal> {
        let grant = self.authorize_named_group::<Read>(&request.group)?;
        match self.broker.router.with_coordinator(grant, |coordinator, context| coordinator.heartbeat(context, request))
        {
            // No member's session times out while the coordinator is loading, so the member need not do anything.
            Err(refusal) if refusal.code() == ErrorCode::CoordinatorLoadInProgress => Ok(()),
            outcome => outcome,
        }
    }

    pub async fn consumer_heartbeat(
        &self,
        request: ConsumerHeartbeatRequest,
    ) -> Result<ConsumerHeartbeatResponse, Refusal> {
        let grant = self.authorize_group::<Read>(&request.group)?;
        request
            .topics
            .iter()
            .flatten()
            .try_for_each(|topic| self.check(Operation::Describe, ResourceRef::Topic(topic)))?;
        request.check()?;
        let client = self.principal().address;
        let may_describe = |topic: &str| self.may(Operation::Describe, ResourceRef::Topic(topic));
        let response = self.broker.router.with_coordinator(grant, |coordinator, context| {
            coordinator.consumer_heartbeat(context, request, client, &may_describe)
        })?;
        self.await_response(response).await
    }

    /// Returns the outcome for each member, in the order of the request.
    pub async fn leave_group(&self, request: LeaveRequest) -> Result<Vec<(MemberIdentity, Outcome)>, Refusal> {
        let grant = self.authorize_named_group::<Read>(&request.group)?;
        let (outcomes, stored) = self
            .broker
            .router
            .with_coordinator(grant, |coordinator, context| Ok(coordinator.leave(context, request)))?;
        self.await_response(stored).await.map(|()| outcomes)
    }

    /// As in Kafka, a partition that does not exist is always reported as unknown. So if the request names such a
    /// partition, a refusal of the whole request becomes the outcome of each of the other partitions.
    pub async fn commit_offsets(&self, mut request: CommitRequest) -> Result<PartitionOutcomes, Refusal> {
        let grant = self.authorize_group::<Read>(&request.group)?;
        let denied = self.remove_denied(Operation::Read, &mut request.topics);
        let image = self.image();
        let exists =
            |topic: &str, offset: &PartitionOffset| find_partition_id(&image, topic, offset.partition).is_some();
        let all_exist =
            request.topics.iter().all(|(topic, offsets)| offsets.iter().all(|offset| exists(topic, offset)));
        let requested = (!all_exist).then(|| request.topics.clone());
        let committing = async {
            let (outcomes, stored) = self
                .broker
                .router
                .with_coordinator(grant, |coordinator, context| coordinator.commit(context, request))?;
            self.await_response(stored).await.map(|()| outcomes)
        };
        let mut outcomes = match (committing.await, requested) {
            (Err(refusal), Some(requested)) => map_by_topic(requested, |topic, offset| {
                let code = if exists(topic, &offset) { refusal.code() } else { ErrorCode::UnknownTopicOrPartition };
                (offset.partition, Err(code))
            }),
            (outcome, _) => outcome?,
        };
        outcomes.extend(map_by_topic(denied, |_, offset| (offset.partition, Err(ErrorCode::TopicAuthorizationFailed))));
        Ok(outcomes)
    }

    pub fn fetch_offsets(&self, mut request: FetchOffsetsRequest) -> Result<FetchedOffsets, Refusal> {
        let grant = self.authorize_group::<Describe>(&request.group)?;
        let denied =
            request.topics.as_mut().map(|topics| self.remove_denied(Operation::Describe, topics)).unwrap_or_default();
        let FetchedOffsets { mut topics, mut unstable, .. } = self
            .broker
            .router
            .with_coordinator(grant, |coordinator, context| coordinator.fetch_offsets(context, request))?;
        unstable.retain(|(topic, _)| self.may(Operation::Describe, ResourceRef::Topic(topic)));
        topics.retain(|(topic, _)| self.may(Operation::Describe, ResourceRef::Topic(topic)));
        Ok(FetchedOffsets { topics, denied, unstable })
    }

    pub fn describe_group(&self, group: &str) -> Result<DescribedGroup, Refusal> {
        let grant = self.authorize_group::<Describe>(group)?;
        self.broker
            .router
            .with_coordinator(grant, |coordinator, context| Ok(coordinator.describe(context.image, group)))
    }

    /// The client must be allowed to describe every topic that is assigned in the group.
    pub fn describe_consumer_group(&self, group: &str) -> Result<DescribedConsumerGroup, Refusal> {
        let grant = self.authorize_named_group::<Describe>(group)?;
        let described =
            self.broker.router.with_coordinator(grant, |coordinator, _| coordinator.describe_consumer_group(group))?;
        let partitions = described.members.iter().flat_map(|member| member.assigned.iter().chain(&member.target));
        let topics: BTreeSet<_> = partitions.map(|partition| partition.topic).collect();
        let image = self.image();
        let mut names = topics.iter().filter_map(|id| image.topics.get(id)).map(|topic| &topic.name);
        if names.any(|name| !self.may(Operation::Describe, ResourceRef::Topic(name))) {
            let message = "the group reads topics that this user is not allowed to describe";
            return Err(Refusal::new(ErrorCode::TopicAuthorizationFailed, message));
        }
        Ok(described)
    }

    /// The groups of this very shard that are in one of `states`. With no states, all are listed.
    pub fn list_groups(&self, states: &[String]) -> Result<ListedGroups, Refusal> {
        self.check_authenticated()?;
        let sees_all = self.may(Operation::Describe, ResourceRef::Cluster);
        self.broker
            .router
            .list_groups(states, |group| sees_all || self.may(Operation::Describe, ResourceRef::Group(group)))
    }

    /// Deletes a group that has no members, and its offsets.
    pub async fn delete_group(&self, group: &str) -> Result<(), Refusal> {
        let grant = self.authorize_group::<Delete>(group)?;
        let stored =
            self.broker.router.with_coordinator(grant, |coordinator, context| coordinator.delete(context, group))?;
        self.await_response(stored).await
    }

    pub async fn delete_offsets(&self, mut request: DeleteOffsetsRequest) -> Result<PartitionOutcomes, Refusal> {
        let grant = self.authorize_named_group::<Delete>(&request.group)?;
        let denied = self.remove_denied(Operation::Read, &mut request.topics);
        let (mut outcomes, stored) = self
            .broker
            .router
            .with_coordinator(grant, |coordinator, context| coordinator.delete_offsets(context, request))?;
        outcomes.extend(map_by_topic(denied, |_, index| (index, Err(ErrorCode::TopicAuthorizationFailed))));
        self.await_response(stored).await.map(|()| outcomes)
    }
}
