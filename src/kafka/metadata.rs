//! Metadata, which can also create topics automatically, and DescribeTopicPartitions.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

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
use crate::metadata::{Image, NodeInfo, PartitionState, Topic, check_topic_name, is_internal_topic};

/// How many topics one request may create. The client's next Metadata request creates more.
const MAX_AUTO_CREATED_TOPICS: usize = 100;
/// If one response both moves a partition and drops its old leader from the brokers, librdkafka often leaves the partition
/// without a broker for a second. So for that client, a broker stays in the list for this long after it has failed. Other
/// clients might choose such a broker for their next request.
const LISTED_AFTER_FAILURE: Duration = Duration::from_secs(3);
const MAX_PARTITIONS_PER_PAGE: usize = 2000;
const LISTENER_NOT_FOUND: i16 = 72;
const FIRST_VERSION_WITH_LISTENER_NOT_FOUND: i16 = 6;
const FIRST_VERSION_WITH_LOOKUP_BY_ID: i16 = 12;

fn offline_replicas(image: &Image, state: &PartitionState) -> Vec<BrokerId> {
    convert::brokers(state.replicas.iter().filter(|&&node| !image.is_active(node)))
}

impl Connection {
    /// Whether the node has the listener that this client came by.
    fn can_reach(&self, image: &Image, node: NodeId) -> bool {
        self.listener
            .config
            .extra_name()
            .is_none_or(|name| image.nodes.get(&node).is_some_and(|node| node.listeners.contains_key(name)))
    }

    /// The broker that clients are given as the controller. Every node forwards changes to the real controller, so any
    /// active broker will do.
    pub(super) fn controller_id(&self, image: &Image) -> BrokerId {
        let others = image.nodes.keys().copied();
        let mut choices = self
            .session
            .broker()
            .active_controller()
            .into_iter()
            .chain([self.session.broker().node_id()])
            .chain(others);
        convert::broker(choices.find(|&node: &NodeId| image.is_active(node) && self.can_reach(image, node)))
    }

    /// Creates the requested topics that do not exist, and returns the refusal for each topic that could not be
    /// created.
    async fn create_missing(&self, requested: &[MetadataTopic]) -> HashMap<StrBytes, Refusal> {
        let image = self.session.image();
        let is_missing = |name: &&StrBytes| image.topic_named(name).is_none() && check_topic_name(name).is_ok();
        let missing = requested.iter().filter_map(|topic| topic.name.as_ref()).filter(is_missing);
        let creations = missing
            .take(MAX_AUTO_CREATED_TOPICS)
            .map(async |name| Some((name.clone(), self.session.create_automatically(name).await.err()?)));
        join_all(creations).await.into_iter().flatten().collect()
    }

    /// The nodes that lead a partition of the requested topics. `None` stands for all topics.
    fn leaders_of(&self, requested: Option<&[MetadataTopic]>) -> BTreeSet<NodeId> {
        let image = self.session.image();
        let Some(requested) = requested else {
            return image
                .topics
                .values()
                .flat_map(Topic::all_partitions)
                .filter_map(|(_, state)| state.leader)
                .collect();
        };
        let find = |topic: &MetadataTopic| match &topic.name {
            Some(name) if !name.is_empty() => image.topic_named(name),
            _ => self.topic_with_id(&image, topic.id).ok(),
        };
        requested
            .iter()
            .filter_map(find)
            .flat_map(Topic::all_partitions)
            .filter_map(|(_, state)| state.leader)
            .collect()
    }

    pub(super) async fn metadata(&self, version: i16, request: Metadata) -> MetadataResponse {
        let requested = request.topics.filter(|topics| version > 0 || !topics.is_empty()).map(|topics| {
            convert::deduplicate(topics, |topic| (topic.id, topic.name.clone()))
                .into_iter()
                .map(|(topic, _)| topic)
                .collect::<Vec<_>>()
        });
        let failures = match &requested {
            Some(requested) if request.allow_auto_topic_creation => self.create_missing(requested).await,
            _ => HashMap::new(),
        };
        self.session.broker().check_leaders(self.leaders_of(requested.as_deref())).await;
        let image = self.session.image();
        let cluster = self.session.broker().cluster_id();
        let describe = |topic: &Topic| {
            let partitions = topic.all_partitions().map(|(id, state)| {
                let leader = state.leader.filter(|&leader| self.can_reach(&image, leader));
                let error_code = match (state.leader, leader) {
                    (_, Some(_)) => 0,
                    (Some(_), None) if version >= FIRST_VERSION_WITH_LISTENER_NOT_FOUND => LISTENER_NOT_FOUND,
                    _ => ErrorCode::LeaderNotAvailable.number(),
                };
                MetadataResponsePartition::default()
                    .with_error_code(error_code)
                    .with_partition_index(id.index as i32)
                    .with_leader_id(convert::broker(leader))
                    .with_leader_epoch(convert::signed_epoch(Some(state.leader_epoch)))
                    .with_replica_nodes(convert::brokers(&state.replicas))
                    .with_isr_nodes(convert::brokers(&state.isr))
                    .with_offline_replicas(offline_replicas(&image, state))
            });
            MetadataResponseTopic::default()
                .with_name(Some(convert::topic_name(&topic.name)))
                .with_topic_id(convert::topic_uuid(cluster, topic.id))
                .with_is_internal(is_internal_topic(&topic.name))
                .with_partitions(partitions.collect())
                .with_topic_authorized_operations(self.authorized_operations(
                    request.include_topic_authorized_operations,
                    ResourceRef::Topic(&topic.name),
                ))
        };
        let look_up = |MetadataTopic { id, name }: MetadataTopic| {
            let by_id = version >= FIRST_VERSION_WITH_LOOKUP_BY_ID;
            let found = match &name {
                Some(name) if id.is_nil() || (!name.is_empty() && by_id) => self
                    .topic_checking_name(&image, name)
                    .map_err(|missing| failures.get(name).cloned().unwrap_or(missing)),
                _ if by_id => self.topic_with_id(&image, id),
                _ => Err(convert::invalid_request("")),
            };
            found.map(describe).unwrap_or_else(|refusal| {
                let name = name.or((!by_id).then(StrBytes::default)).map(TopicName);
                MetadataResponseTopic::default()
                    .with_name(name)
                    .with_topic_id(id)
                    .with_error_code(convert::refusal_code(&refusal))
            })
        };
        let is_listed = |node: &&NodeInfo| {
            node.is_active()
                || (self.is_librdkafka.get() && self.session.broker().was_active_within(node.id, LISTED_AFTER_FAILURE))
        };
        let brokers =
            image.nodes.values().filter(is_listed).filter_map(|node| Endpoint::of(node, &self.listener.config)).map(
                |node| {
                    let broker = MetadataResponseBroker::default().with_node_id(node.id).with_rack(node.rack);
                    broker.with_host(node.host).with_port(node.port)
                },
            );
        MetadataResponse::default()
            .with_brokers(brokers.collect())
            .with_cluster_id(Some(convert::text(self.session.broker().cluster_name())))
            .with_controller_id(self.controller_id(&image))
            .with_cluster_authorized_operations(
                self.authorized_operations(request.include_cluster_authorized_operations, ResourceRef::Cluster),
            )
            .with_topics(match requested {
                Some(requested) => requested.into_iter().map(look_up).collect(),
                None => self.session.visible_topics(&image).map(describe).collect(),
            })
    }

    pub(super) fn describe_topic_partitions(
        &self,
        request: DescribeTopicPartitions,
    ) -> DescribeTopicPartitionsResponse {
        let image = self.session.image();
        let mut response = DescribeTopicPartitionsResponse::default();
        let names: BTreeSet<&str> = match request.topics.is_empty() {
            true => self.session.visible_topics(&image).map(|topic| &*topic.name).collect(),
            false => request.topics.iter().map(|topic| &*topic.name).collect(),
        };
        let cursor =
            request.cursor.0.as_ref().map(|cursor| (&*cursor.topic, convert::non_negative(cursor.partition) as usize));
        let (first_topic, first_partition) = cursor.unwrap_or_default();
        let mut remaining =
            (convert::non_negative(request.response_partition_limit) as usize).clamp(1, MAX_PARTITIONS_PER_PAGE);
        for &name in names.range(first_topic..) {
            let resume_at = |index: usize| {
                Cursor::default().with_topic_name(convert::topic_name(name)).with_partition_index(index as i32)
            };
            if remaining == 0 {
                return response.with_next_cursor(Some(resume_at(0)));
            }
            let found = self.topic_checking_name(&image, name);
            let described = DescribeTopicPartitionsResponseTopic::default()
                .with_name(Some(convert::topic_name(name)))
                .with_error_code(convert::error_code(&found))
                .with_topic_authorized_operations(self.authorized_operations(true, ResourceRef::Topic(name)));
            let Ok(topic) = found else {
                response.topics.push(described);
                continue;
            };
            let from = if name == first_topic { first_partition } else { 0 };
            let partitions = topic.all_partitions().skip(from).take(remaining).map(|(id, state)| {
                DescribeTopicPartitionsResponsePartition::default()
                    .with_partition_index(id.index as i32)
                    .with_leader_id(convert::broker(state.leader))
                    .with_leader_epoch(convert::signed_epoch(Some(state.leader_epoch)))
                    .with_replica_nodes(convert::brokers(&state.replicas))
                    .with_isr_nodes(convert::brokers(&state.isr))
                    .with_eligible_leader_replicas(Some(convert::brokers(&state.elr)))
                    .with_last_known_elr(Some(convert::brokers(&state.last_complete)))
                    .with_offline_replicas(offline_replicas(&image, state))
            });
            let described = described
                .with_topic_id(convert::topic_uuid(self.session.broker().cluster_id(), topic.id))
                .with_is_internal(is_internal_topic(name))
                .with_partitions(partitions.collect());
            let until = from + described.partitions.len();
            remaining -= described.partitions.len();
            response.topics.push(described);
            if until < topic.partitions.len() {
                return response.with_next_cursor(Some(resume_at(until)));
            }
        }
        response
    }
}
