//! DescribeQuorum and UnregisterBroker.

use abreast_config::Address;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::NodeId;
use kafka_protocol::messages::describe_quorum_response::{Listener, Node, PartitionData, ReplicaState, TopicData};
use kafka_protocol::messages::{DescribeQuorumResponse, UnregisterBrokerResponse};

use super::connection::Connection;
use super::convert::{self, DEFAULT_TIMEOUT_MS};
use super::requests::{DescribeQuorum, UnregisterBroker};
use crate::controller::AdminChange;
use crate::controller::protocol::QuorumDescription;
use crate::metadata::Image;

/// Kafka keeps its metadata in partition 0 of this topic.
const METADATA_TOPIC: &str = "__cluster_metadata";
const FIRST_VERSION_WITH_NODES: i16 = 2;

/// A version of the metadata stands for an offset in Kafka's metadata log, and a heartbeat for a fetch.
fn metadata_partition(image: &Image, quorum: &QuorumDescription) -> PartitionData {
    let state = |node: &NodeId| {
        let state = ReplicaState::default().with_replica_id(convert::broker(*node)).with_log_end_offset(-1);
        let Some(progress) = quorum.nodes.get(node) else { return state };
        state
            .with_log_end_offset(progress.version as i64)
            .with_last_fetch_timestamp(progress.time)
            .with_last_caught_up_timestamp(if progress.version >= quorum.version { progress.time } else { -1 })
    };
    let is_observer = |node: &&NodeId| !image.voters.contains_key(node) && !image.removed.contains(node);
    PartitionData::default()
        .with_leader_id(convert::broker(quorum.leader))
        .with_leader_epoch(quorum.term.try_into().unwrap_or(i32::MAX))
        .with_high_watermark(quorum.version as i64)
        .with_current_voters(image.voters.keys().map(state).collect())
        .with_observers(quorum.nodes.keys().filter(is_observer).map(state).collect())
}

fn voter_nodes(image: &Image) -> Vec<Node> {
    let nodes = image.voters.iter().map(|(&node, voter)| {
        let listener = voter.address.parse().map(|Address { host, port }| {
            Listener::default().with_name("CONTROLLER".into()).with_host(host.into()).with_port(port)
        });
        Node::default().with_node_id(convert::broker(node)).with_listeners(listener.into_iter().collect())
    });
    nodes.collect()
}

impl Connection {
    pub(super) async fn describe_quorum(&self, version: i16, request: DescribeQuorum) -> DescribeQuorumResponse {
        let quorum = self.session.describe_quorum(convert::duration(DEFAULT_TIMEOUT_MS)).await;
        let response = DescribeQuorumResponse::default()
            .with_error_code(convert::error_code(&quorum))
            .with_error_message(convert::error_message(&quorum));
        let Ok(quorum) = quorum else { return response };
        let image = self.session.image();
        if let [topic] = &request.topics[..]
            && &*topic.name == METADATA_TOPIC
            && topic.partitions.iter().map(|partition| partition.index).eq([0])
        {
            let topic = TopicData::default().with_topic_name(convert::topic_name(METADATA_TOPIC));
            let nodes = if version >= FIRST_VERSION_WITH_NODES { voter_nodes(&image) } else { Vec::new() };
            return response
                .with_topics(vec![topic.with_partitions(vec![metadata_partition(&image, &quorum)])])
                .with_nodes(nodes);
        }
        let topics = request.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|partition| {
                let data = PartitionData::default().with_partition_index(partition.index);
                data.with_error_code(ErrorCode::UnknownTopicOrPartition.number())
            });
            TopicData::default().with_partitions(partitions.collect()).with_topic_name(topic.name.into())
        });
        response.with_topics(topics.collect())
    }

    /// Removes the node as `abreast cluster remove` does.
    pub(super) async fn unregister_broker(&self, request: UnregisterBroker) -> UnregisterBrokerResponse {
        let change = AdminChange::RemoveNode { node: NodeId(request.broker_id as u32) };
        let outcome =
            self.apply_change(change, DEFAULT_TIMEOUT_MS, false).await.map_err(|refusal| match refusal.code() {
                ErrorCode::ResourceNotFound => Refusal::new(ErrorCode::BrokerIdNotRegistered, refusal.message),
                _ => refusal,
            });
        UnregisterBrokerResponse::default()
            .with_error_code(convert::error_code(&outcome))
            .with_error_message(convert::error_message(&outcome))
    }
}
