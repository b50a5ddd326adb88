//! Metadata, with the topics that it makes, and DescribeTopicPartitions.

use std::collections::{BTreeSet, HashMap};

use crate::metadata::OFFSETS_TOPIC;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::NodeId;
use futures_util::future::join_all;
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{BrokerId, DescribeTopicPartitionsResponse, MetadataResponse, TopicName};
use kafka_protocol::protocol::StrBytes;

use super::connection::Connection;
use super::convert::{self, Endpoint};
use super::requests::{DescribeTopicPartitions, Metadata, MetadataTopic};
use crate::access::ResourceRef;
use crate::metadata::{Image, PartitionState, Topic, check_topic_name};

/// How many topics one request makes. The client asks again about the rest.
const MOST_CREATED: usize = 100;
const MOST_PARTITIONS_A_PAGE: usize = 2000;
const FIRST_WITH_LOOKUP_BY_ID: i16 = 12;

fn offline(image: &Image, state: &PartitionState) -> Vec<BrokerId> {
    convert::brokers(state.replicas.iter().filter(|&&node| !image.is_active(node)))
}

fn leaderless(state: &PartitionState) -> i16 {
    state.leader.map_or(ErrorCode::LeaderNotAvailable.number(), |_| 0)
}

impl Connection {
    /// Any node passes changes on, so a client may be given any that it can reach.
    pub(super) fn controller(&self, image: &Image) -> BrokerId {
        let others = image.nodes.keys().copied();
        let mut choices = self
            .session
            .broker()
            .active_controller()
            .into_iter()
            .chain([self.session.broker().node_id()])
            .chain(others);
        convert::broker(choices.find(|&node: &NodeId| image.is_active(node)))
    }

    /// Makes those that do not exist, and returns why any could not be made.
    async fn create_missing(&self, wanted: &[MetadataTopic]) -> HashMap<StrBytes, Refusal> {
        let image = self.session.image();
        let is_missing = |name: &&StrBytes| image.topic_named(name).is_none() && check_topic_name(name).is_ok();
        let missing = wanted.iter().filter_map(|topic| topic.name.as_ref()).filter(is_missing);
        let making = missing
            .take(MOST_CREATED)
            .map(async |name| Some((name.clone(), self.session.create_automatically(name).await.err()?)));
        join_all(making).await.into_iter().flatten().collect()
    }

    pub(super) async fn metadata(&self, version: i16, request: Metadata) -> MetadataResponse {
        let wanted = request.topics.filter(|topics| version > 0 || !topics.is_empty()).map(|topics| {
            convert::once_each(topics, |topic| (topic.id, topic.name.clone()))
                .into_iter()
                .map(|(topic, _)| topic)
                .collect::<Vec<_>>()
        });
        let failures = match &wanted {
            Some(wanted) if request.auto_create => self.create_missing(wanted).await,
            _ => HashMap::new(),
        };
        let (image, cluster) = (self.session.image(), self.session.broker().cluster_id());
        let describe = |topic: &Topic| {
            let partitions = topic.all_partitions().map(|(id, state)| {
                MetadataResponsePartition::default()
                    .with_error_code(leaderless(state))
                    .with_partition_index(id.index as i32)
                    .with_leader_id(convert::broker(state.leader))
                    .with_leader_epoch(convert::signed_epoch(Some(state.leader_epoch)))
                    .with_replica_nodes(convert::brokers(&state.replicas))
                    .with_isr_nodes(convert::brokers(&state.isr))
                    .with_offline_replicas(offline(&image, state))
            });
            MetadataResponseTopic::default()
                .with_name(Some(convert::topic_name(&topic.name)))
                .with_topic_id(convert::topic_uuid(cluster, topic.id))
                .with_is_internal(&*topic.name == OFFSETS_TOPIC)
                .with_partitions(partitions.collect())
                .with_topic_authorized_operations(
                    self.operations(request.topic_operations, ResourceRef::Topic(&topic.name)),
                )
        };
        let look_up = |MetadataTopic { id, name }: MetadataTopic| {
            let by_id = version >= FIRST_WITH_LOOKUP_BY_ID;
            let found = match &name {
                Some(name) if id.is_nil() || (!name.is_empty() && by_id) => {
                    self.topic_named(&image, name).map_err(|missing| failures.get(name).cloned().unwrap_or(missing))
                }
                _ if by_id => self.topic_with_id(&image, id),
                _ => Err(convert::invalid("")),
            };
            found.map(describe).unwrap_or_else(|refusal| {
                let name = name.or((!by_id).then(StrBytes::default)).map(TopicName);
                MetadataResponseTopic::default()
                    .with_name(name)
                    .with_topic_id(id)
                    .with_error_code(convert::number(&refusal))
            })
        };
        let brokers = image.nodes.values().filter(|node| node.is_active()).map(Endpoint::of).map(|node| {
            let broker = MetadataResponseBroker::default().with_node_id(node.id).with_rack(node.rack);
            broker.with_host(node.host).with_port(node.port)
        });
        MetadataResponse::default()
            .with_brokers(brokers.collect())
            .with_cluster_id(Some(convert::text(cluster)))
            .with_controller_id(self.controller(&image))
            .with_cluster_authorized_operations(self.operations(request.cluster_operations, ResourceRef::Cluster))
            .with_topics(match wanted {
                Some(wanted) => wanted.into_iter().map(look_up).collect(),
                None => self.session.visible_topics(&image).map(describe).collect(),
            })
    }

    pub(super) fn describe_partitions(&self, request: DescribeTopicPartitions) -> DescribeTopicPartitionsResponse {
        let (image, mut response) = (self.session.image(), DescribeTopicPartitionsResponse::default());
        let names: BTreeSet<&str> = match request.topics.is_empty() {
            true => self.session.visible_topics(&image).map(|topic| &*topic.name).collect(),
            false => request.topics.iter().map(|topic| &*topic.name).collect(),
        };
        let cursor =
            request.cursor.0.as_ref().map(|cursor| (&*cursor.topic, convert::non_negative(cursor.partition) as usize));
        let (first_topic, first_partition) = cursor.unwrap_or_default();
        let mut room = (convert::non_negative(request.limit) as usize).clamp(1, MOST_PARTITIONS_A_PAGE);
        for &name in names.range(first_topic..) {
            let resume_at = |index: usize| {
                Cursor::default().with_topic_name(convert::topic_name(name)).with_partition_index(index as i32)
            };
            if room == 0 {
                return response.with_next_cursor(Some(resume_at(0)));
            }
            let found = self.topic_named(&image, name);
            let described = DescribeTopicPartitionsResponseTopic::default()
                .with_name(Some(convert::topic_name(name)))
                .with_error_code(convert::code(&found))
                .with_topic_authorized_operations(self.operations(true, ResourceRef::Topic(name)));
            let Ok(topic) = found else {
                response.topics.push(described);
                continue;
            };
            let from = if name == first_topic { first_partition } else { 0 };
            let partitions = topic.all_partitions().skip(from).take(room).map(|(id, state)| {
                DescribeTopicPartitionsResponsePartition::default()
                    .with_partition_index(id.index as i32)
                    .with_leader_id(convert::broker(state.leader))
                    .with_leader_epoch(convert::signed_epoch(Some(state.leader_epoch)))
                    .with_replica_nodes(convert::brokers(&state.replicas))
                    .with_isr_nodes(convert::brokers(&state.isr))
                    .with_eligible_leader_replicas(Some(convert::brokers(&state.elr)))
                    .with_last_known_elr(Some(convert::brokers(&state.last_complete)))
                    .with_offline_replicas(offline(&image, state))
            });
            let described = described
                .with_topic_id(convert::topic_uuid(self.session.broker().cluster_id(), topic.id))
                .with_is_internal(name == OFFSETS_TOPIC)
                .with_partitions(partitions.collect());
            let until = from + described.partitions.len();
            room -= described.partitions.len();
            response.topics.push(described);
            if until < topic.partitions.len() {
                return response.with_next_cursor(Some(resume_at(until)));
            }
        }
        response
    }
}
