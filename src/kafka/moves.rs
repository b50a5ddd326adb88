//! AlterPartitionReassignments and ListPartitionReassignments.

use std::collections::HashSet;

use abreast_net::access::Operation;
use abreast_net::admin::{AdminChange, Move, Plan};
use abreast_net::{ErrorCode, Refusal};
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{AlterPartitionReassignmentsResponse, ListPartitionReassignmentsResponse};

use super::connection::Connection;
use super::requests::{AlterPartitionReassignments, ListPartitionReassignments, Reassigned};
use super::terms;
use crate::access::On;

fn describe(Move { partition, from, to, shards, .. }: &Move) -> OngoingPartitionReassignment {
    let all = shards.iter().map(|(node, _)| node);
    let removing = all.clone().filter(|node| !to.contains(node));
    OngoingPartitionReassignment::default()
        .with_partition_index(partition.index as i32)
        .with_replicas(terms::brokers(to.iter().chain(removing.clone())))
        .with_adding_replicas(terms::brokers(all.filter(|node| !from.contains(node))))
        .with_removing_replicas(terms::brokers(removing))
}

impl Connection {
    pub(super) async fn reassign(&self, request: AlterPartitionReassignments) -> AlterPartitionReassignmentsResponse {
        let (image, allowed) = (self.visit.image(), self.visit.check(Operation::Alter, On::Cluster));
        let response = AlterPartitionReassignmentsResponse::default()
            .with_allow_replication_factor_change(request.may_resize)
            .with_error_code(terms::code(&allowed))
            .with_error_message(terms::message(&allowed));
        if allowed.is_err() {
            return response;
        }
        let topics = terms::for_each_partition(request.topics, |topic, Reassigned { index, nodes }| {
            let plan = terms::partition(&image, topic, index).and_then(|id| match nodes {
                None => Ok(Plan::Cancel(Some((topic.to_string(), id.index)))),
                Some(nodes)
                    if request.may_resize || image.partition(id).is_some_and(|it| it.wanted().len() == nodes.len()) =>
                {
                    Ok(Plan::Partitions(vec![(topic.to_string(), id.index, terms::nodes(&nodes))]))
                }
                Some(_) => {
                    Err(Refusal::new(ErrorCode::InvalidReplicationFactor, "this would change the replication factor"))
                }
            });
            async move {
                let moving = async {
                    self.change(AdminChange::Reassign { plan: plan?, throttle: None }, request.timeout, false).await
                };
                let outcome = moving.await;
                let result = ReassignablePartitionResponse::default().with_partition_index(index);
                result.with_error_code(terms::code(&outcome)).with_error_message(terms::message(&outcome))
            }
        });
        let topic = |(name, results)| ReassignableTopicResponse::default().with_name(name).with_partitions(results);
        response.with_responses(topics.await.map(topic).collect())
    }

    pub(super) fn list_moves(&self, request: ListPartitionReassignments) -> ListPartitionReassignmentsResponse {
        let listed = self.visit.moves();
        let wanted: Option<HashSet<(&str, i32)>> = request.topics.as_ref().map(|topics| {
            topics.iter().flat_map(|topic| topic.partitions.iter().map(|&index| (&*topic.name, index))).collect()
        });
        let is_wanted =
            |it: &&Move| wanted.as_ref().is_none_or(|wanted| wanted.contains(&(&*it.topic, it.partition.index as i32)));
        let moves: Vec<&Move> = listed.iter().flat_map(|listed| &listed.moves).filter(is_wanted).collect();
        let topics = moves.chunk_by(|one, next| one.topic == next.topic).map(|moves| {
            let topic = OngoingTopicReassignment::default().with_name(terms::topic_name(&moves[0].topic));
            topic.with_partitions(moves.iter().copied().map(describe).collect())
        });
        ListPartitionReassignmentsResponse::default()
            .with_error_code(terms::code(&listed))
            .with_error_message(terms::message(&listed))
            .with_topics(topics.collect())
    }
}
