//! ConsumerGroupHeartbeat and ConsumerGroupDescribe, the requests of the consumer protocol (KIP-848).

use abreast_record::{PartitionId, TopicId};
use futures_util::future::join_all;
use kafka_protocol::messages::{
    ConsumerGroupDescribeResponse, ConsumerGroupHeartbeatResponse, GroupId,
    consumer_group_describe_response as describe, consumer_group_heartbeat_response as heartbeat,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::connection::Connection;
use super::convert;
use super::groups::member_identity;
use super::requests::{ConsumerGroupDescribe, ConsumerGroupHeartbeat, Header, OwnedPartitions};
use crate::access::ResourceRef;
use crate::groups::{ConsumerHeartbeatRequest, DescribedConsumer, GroupType};

impl Connection {
    /// Groups sorted partitions by topic. Each topic comes with its UUID.
    fn by_topic_id(&self, partitions: &[PartitionId]) -> impl Iterator<Item = (TopicId, Uuid, Vec<i32>)> {
        let cluster = self.session.broker().cluster_id();
        partitions.chunk_by(|one, next| one.topic == next.topic).map(move |ids| {
            let topic = ids[0].topic;
            (topic, convert::topic_uuid(cluster, topic), ids.iter().map(|id| id.index as i32).collect())
        })
    }

    pub(super) async fn consumer_heartbeat(
        &self,
        header: &Header,
        request: ConsumerGroupHeartbeat,
    ) -> ConsumerGroupHeartbeatResponse {
        let text = |text: Option<StrBytes>| text.map(|text| text.to_string());
        // A member may still have partitions of a deleted topic, so the ids are not looked up.
        let partition_ids = |OwnedPartitions { topic_id, partitions }| {
            let topic = TopicId(topic_id.as_u64_pair().1);
            partitions.into_iter().map(move |index| PartitionId { topic, index: index.cast_unsigned() })
        };
        let heartbeat = ConsumerHeartbeatRequest {
            group: request.group_id.to_string(),
            member: member_identity(&request.member_id, &request.instance_id),
            has_own_id: header.version >= 1,
            epoch: request.member_epoch,
            client_id: header.client_id.to_string(),
            rack: text(request.rack_id),
            rebalance_timeout_ms: request.rebalance_timeout_ms.try_into().ok(),
            topics: request.subscribed_topic_names.map(|names| names.iter().map(ToString::to_string).collect()),
            pattern: text(request.subscribed_topic_regex),
            assignor: text(request.server_assignor),
            owned: request.topic_partitions.map(|topics| topics.into_iter().flat_map(partition_ids).collect()),
        };
        let outcome = self
            .session
            .on_group_shard(&request.group_id, async |session| session.consumer_heartbeat(heartbeat).await)
            .await;
        let response = ConsumerGroupHeartbeatResponse::default()
            .with_error_code(convert::error_code(&outcome))
            .with_error_message(convert::error_message(&outcome));
        let Ok(outcome) = outcome else { return response };
        let assignment = outcome.assignment.map(|partitions| {
            let topics = self.by_topic_id(&partitions).map(|(_, id, indexes)| {
                heartbeat::TopicPartitions::default().with_topic_id(id).with_partitions(indexes)
            });
            heartbeat::Assignment::default().with_topic_partitions(topics.collect())
        });
        response
            .with_member_id(Some(outcome.member_id.into()))
            .with_member_epoch(outcome.epoch)
            .with_heartbeat_interval_ms(outcome.heartbeat_interval.as_millis() as i32)
            .with_assignment(assignment)
    }

    fn describe_consumer(&self, member: DescribedConsumer) -> describe::Member {
        let image = self.session.image();
        let assignment = |partitions: &[PartitionId]| {
            let topics = self.by_topic_id(partitions).filter_map(|(topic, id, indexes)| {
                let name = convert::topic_name(&image.topics.get(&topic)?.name);
                Some(
                    describe::TopicPartitions::default()
                        .with_topic_id(id)
                        .with_topic_name(name)
                        .with_partitions(indexes),
                )
            });
            describe::Assignment::default().with_topic_partitions(topics.collect())
        };
        describe::Member::default()
            .with_member_id(member.name.id.into())
            .with_instance_id(member.name.instance.map(Into::into))
            .with_rack_id(member.rack.map(Into::into))
            .with_member_epoch(member.epoch)
            .with_client_id(member.client_id.into())
            .with_client_host(member.client_host.into())
            .with_subscribed_topic_names(member.topics.iter().map(convert::topic_name).collect())
            .with_subscribed_topic_regex(Some(member.pattern.into()))
            .with_assignment(assignment(&member.assigned))
            .with_target_assignment(assignment(&member.target))
            .with_member_type((member.protocol == GroupType::Consumer).into())
    }

    pub(super) async fn describe_consumer_groups(
        &self,
        request: ConsumerGroupDescribe,
    ) -> ConsumerGroupDescribeResponse {
        let describe = async |(name, _): (StrBytes, _)| {
            let group = name.to_string();
            let found =
                self.session.on_group_shard(&name, async move |session| session.describe_consumer_group(&group)).await;
            let operations =
                self.authorized_operations(request.include_authorized_operations, ResourceRef::Group(&name));
            let response = describe::DescribedGroup::default()
                .with_group_id(GroupId(name))
                .with_error_code(convert::error_code(&found))
                .with_error_message(convert::error_message(&found));
            let Ok(group) = found else { return response };
            response
                .with_group_state(format!("{:?}", group.state).into())
                .with_group_epoch(group.epoch)
                .with_assignment_epoch(group.target_epoch)
                .with_assignor_name(group.assignor.into())
                .with_members(group.members.into_iter().map(|member| self.describe_consumer(member)).collect())
                .with_authorized_operations(operations)
        };
        let groups = convert::deduplicate(request.group_ids, Clone::clone);
        ConsumerGroupDescribeResponse::default().with_groups(join_all(groups.into_iter().map(describe)).await)
    }
}
