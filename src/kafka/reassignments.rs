//! AlterPartitionReassignments and ListPartitionReassignments.

use std::collections::HashSet;

use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{AlterPartitionReassignmentsResponse, ListPartitionReassignmentsResponse};

use super::connection::Connection;
use super::convert;
use super::requests::{AlterPartitionReassignments, ListPartitionReassignments, ReassignablePartition};
use crate::access::ResourceRef;
use crate::controller::{AdminChange, Move, MovePlan, moves_under_way};

fn describe(Move { partition, from, to, shards, .. }: &Move) -> OngoingPartitionReassignment {
    let all = shards.iter().map(|(node, _)| node);
    let removing = all.clone().filter(|node| !to.contains(node));
    OngoingPartitionReassignment::default()
        .with_partition_index(partition.index as i32)
        .with_replicas(convert::brokers(to.iter().chain(removing.clone())))
        .with_adding_replicas(convert::brokers(all.filter(|node| !from.contains(node))))
        .with_removing_replicas(convert::brokers(removing))
}

impl Connection {
    pub(super) async fn alter_reassignments(
        &self,
        request: AlterPartitionReassignments,
    ) -> AlterPartitionReassignmentsResponse {
        let image = self.session.image();
        let allowed = self.session.check(Operation::Alter, ResourceRef::Cluster);
        let response = AlterPartitionReassignmentsResponse::default()
            .with_allow_replication_factor_change(request.allow_replication_factor_change)
            .with_error_code(convert::error_code(&allowed))
            .with_error_message(convert::error_message(&allowed));
        if allowed.is_err() {
            return response;
        }
        let topics = convert::for_each_partition(request.topics, |topic, ReassignablePartition { index, replicas }| {
            let plan = convert::partition(&image, topic, index).and_then(|id| match replicas {
                None => Ok(MovePlan::Cancel(Some((topic.to_string(), id.index)))),
                Some(replicas)
                    if request.allow_replication_factor_change
                        || image.partition(id).is_some_and(|state| state.target_replicas().len() == replicas.len()) =>
                {
                    Ok(MovePlan::Partitions(vec![(topic.to_string(), id.index, convert::nodes(&replicas))]))
                }
                Some(_) => {
                    Err(Refusal::new(ErrorCode::InvalidReplicationFactor, "this would change the replication factor"))
                }
            });
            async move {
                let moving = async {
                    self.apply_change(AdminChange::Reassign { plan: plan?, throttle: None }, request.timeout_ms, false)
                        .await
                };
                let outcome = moving.await;
                let result = ReassignablePartitionResponse::default().with_partition_index(index);
                result
                    .with_error_code(convert::error_code(&outcome))
                    .with_error_message(convert::error_message(&outcome))
            }
        });
        let topic = |(name, results)| ReassignableTopicResponse::default().with_name(name).with_partitions(results);
        response.with_responses(topics.await.map(topic).collect())
    }

    pub(super) fn list_reassignments(&self, request: ListPartitionReassignments) -> ListPartitionReassignmentsResponse {
        let listed = self.session.describe_cluster().map(|image| moves_under_way(&image));
        let requested: Option<HashSet<(&str, i32)>> = request.topics.as_ref().map(|topics| {
            topics.iter().flat_map(|topic| topic.partitions.iter().map(|&index| (&*topic.name, index))).collect()
        });
        let is_requested = |ongoing: &&Move| {
            requested
                .as_ref()
                .is_none_or(|requested| requested.contains(&(&*ongoing.topic, ongoing.partition.index as i32)))
        };
        let moves: Vec<&Move> = listed.iter().flatten().filter(is_requested).collect();
        let topics = moves.chunk_by(|one, next| one.topic == next.topic).map(|moves| {
            let topic = OngoingTopicReassignment::default().with_name(convert::topic_name(&moves[0].topic));
            topic.with_partitions(moves.iter().copied().map(describe).collect())
        });
        ListPartitionReassignmentsResponse::default()
            .with_error_code(convert::error_code(&listed))
            .with_error_message(convert::error_message(&listed))
            .with_topics(topics.collect())
    }
}
