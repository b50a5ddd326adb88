//! ApiVersions, DescribeCluster, DescribeLogDirs and ElectLeaders.

use abreast_net::access::Operation;
use abreast_net::{ErrorCode, Refusal};
use abreast_record::PartitionId;
use futures_util::future::join_all;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{
    ApiVersionsResponse, DescribeClusterResponse, DescribeLogDirsResponse, ElectLeadersResponse,
};

use super::connection::{Connection, EncodedResponse};
use super::convert::{self, Endpoint};
use super::features::with_features;
use super::requests::{
    API_VERSIONS, ApiVersions, CONSUMER_GROUP_HEARTBEAT, DescribeCluster, DescribeLogDirs, ElectLeaders, Header,
    PRODUCE, SUPPORTED_APIS, Topic,
};
use crate::access::ResourceRef;
use crate::controller::AdminChange;
use crate::metadata::{Image, PartitionState};

const MISMATCHED_ENDPOINT_TYPE: i16 = 114;
const UNSUPPORTED_ENDPOINT_TYPE: i16 = 115;

fn advertised_apis() -> impl Iterator<Item = ApiVersion> {
    SUPPORTED_APIS.iter().map(|(key, versions)| {
        // librdkafka before 2.11.1 compresses only if the broker advertises Produce from version 0. Kafka also
        // advertises version 0 without supporting it.
        let oldest = if *key == PRODUCE { 0 } else { *versions.start() };
        ApiVersion::default().with_api_key(*key).with_min_version(oldest).with_max_version(*versions.end())
    })
}

/// The response to an ApiVersions request of an unsupported version. It is encoded as version 0, which every client can
/// read, and it lists the versions to try.
pub(super) fn unsupported_api_versions(correlation_id: i32) -> EncodedResponse {
    let response = ApiVersionsResponse::default()
        .with_error_code(ErrorCode::UnsupportedVersion.number())
        .with_api_keys(advertised_apis().filter(|api| api.api_key == API_VERSIONS).collect());
    Header { correlation_id, ..Header::default() }.respond(&response)
}

fn every_partition(image: &Image) -> Vec<Topic<i32>> {
    let indexes = |topic: &crate::metadata::Topic| (0..topic.partitions.len() as i32).collect();
    image.topics_by_name().map(|topic| Topic { name: convert::text(&topic.name), partitions: indexes(topic) }).collect()
}

impl Connection {
    pub(super) fn api_versions(&self, version: i16, request: ApiVersions) -> ApiVersionsResponse {
        let is_valid_name = |name: &str| {
            let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
            name.starts_with(is_alphanumeric)
                && name.ends_with(is_alphanumeric)
                && name.chars().all(|c| is_alphanumeric(c) || "-.".contains(c))
        };
        if version >= 3
            && !(is_valid_name(&request.client_software_name) && is_valid_name(&request.client_software_version))
        {
            return ApiVersionsResponse::default().with_error_code(ErrorCode::InvalidRequest.number());
        }
        self.is_java.set(&*request.client_software_name == "apache-kafka-java");
        let name = &request.client_software_name;
        self.is_librdkafka.set(name.contains("rdkafka") || name.starts_with("confluent-kafka"));
        let image = self.session.image();
        // Without this API, a client that can use either group protocol stays with the classic one.
        let apis = advertised_apis().filter(|api| api.api_key != CONSUMER_GROUP_HEARTBEAT || !image.level.is_first());
        with_features(ApiVersionsResponse::default().with_api_keys(apis.collect()), version, &image)
    }

    pub(super) fn describe_cluster(&self, request: DescribeCluster) -> DescribeClusterResponse {
        let image = self.session.image();
        let response = DescribeClusterResponse::default();
        if request.endpoint_type != 1 {
            let code = if request.endpoint_type == 2 { MISMATCHED_ENDPOINT_TYPE } else { UNSUPPORTED_ENDPOINT_TYPE };
            return response
                .with_error_code(code)
                .with_error_message(Some("only brokers speak Kafka's protocol".into()));
        }
        let brokers =
            image.nodes.values().filter(|node| node.is_active() || request.include_fenced_brokers).filter_map(|node| {
                let Endpoint { id, host, port, rack } = Endpoint::of(node, &self.listener.config)?;
                let broker = DescribeClusterBroker::default().with_broker_id(id).with_is_fenced(!node.is_active());
                Some(broker.with_host(host).with_port(port).with_rack(rack))
            });
        response
            .with_cluster_id(convert::text(self.session.broker().cluster_name()))
            .with_controller_id(self.controller_id(&image))
            .with_brokers(brokers.collect())
            .with_cluster_authorized_operations(
                self.authorized_operations(request.include_cluster_authorized_operations, ResourceRef::Cluster),
            )
    }

    pub(super) async fn describe_log_dirs(&self, request: DescribeLogDirs) -> DescribeLogDirsResponse {
        if let Err(refusal) = self.session.check(Operation::Describe, ResourceRef::Cluster) {
            return DescribeLogDirsResponse::default().with_error_code(convert::refusal_code(&refusal));
        }
        let image = self.session.image();
        let requested = request.topics.unwrap_or_else(|| every_partition(&image));
        let ids = requested
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|&index| convert::partition(&image, &topic.name, index)));
        let mut partitions: Vec<PartitionId> = ids.flatten().collect();
        partitions.sort();
        partitions.dedup();
        let on_each_shard = (0..self.session.broker().shard_count()).map(|shard| {
            let partitions =
                partitions.iter().copied().filter(|&id| self.session.broker().shard_of(id) == shard).collect();
            self.session.on_shard(shard, async |session| session.replica_statuses(partitions).await)
        });
        let mut logs: Vec<_> = join_all(on_each_shard).await.into_iter().flatten().flatten().collect();
        logs.sort_by_key(|log| log.partition);
        let topics = logs.chunk_by(|one, next| one.partition.topic == next.partition.topic).filter_map(|logs| {
            let partitions = logs.iter().map(|log| {
                let partition = DescribeLogDirsPartition::default().with_partition_index(log.partition.index as i32);
                partition.with_partition_size(log.size_bytes as i64)
            });
            let name = convert::topic_name(&image.topics.get(&logs[0].partition.topic)?.name);
            Some(DescribeLogDirsTopic::default().with_name(name).with_partitions(partitions.collect()))
        });

        let path = self.session.broker().shared.config.node.data_directory.clone();
        let stat_disk = move || (std::path::absolute(&path).unwrap_or(path.clone()), nix::sys::statvfs::statvfs(&path));
        let mut directory = DescribeLogDirsResult::default().with_topics(topics.collect());
        if let Ok((path, space)) = tokio::task::spawn_blocking(stat_disk).await {
            directory.log_dir = convert::text(path.display());
            if let Ok(space) = space {
                directory.total_bytes = (space.blocks() * space.fragment_size()) as i64;
                directory.usable_bytes = (space.blocks_available() * space.fragment_size()) as i64;
            }
        }
        DescribeLogDirsResponse::default().with_results(vec![directory])
    }

    pub(super) async fn elect_leaders(&self, request: ElectLeaders) -> ElectLeadersResponse {
        let image = self.session.image();
        let unclean = request.election_type == 1;
        let is_for_all = request.topics.is_none();
        let allowed = self.session.check(Operation::Alter, ResourceRef::Cluster);
        let requested = request.topics.or_else(|| allowed.is_ok().then(|| every_partition(&image))).unwrap_or_default();
        let checked = allowed.and(if (0..=1).contains(&request.election_type) {
            Ok(())
        } else {
            Err(convert::invalid_request("there is no such election type"))
        });
        let has_wanted_leader =
            move |state: &PartitionState| state.leader.is_some_and(|leader| unclean || leader == state.replicas[0]);
        let topics = convert::for_each_partition(requested, |topic, index| {
            let id = checked.clone().and_then(|()| convert::partition(&image, topic, index));
            let topic = topic.clone();
            async move {
                let elect = async {
                    let is_elected =
                        |id| self.session.image().partition(id).is_some_and(|state| has_wanted_leader(state));
                    let id = id?;
                    if is_elected(id) {
                        return Err(Refusal::new(
                            ErrorCode::ElectionNotNeeded,
                            "the partition already has the leader that this election would choose",
                        ));
                    }
                    let change =
                        AdminChange::Elect { topic: Some(topic.to_string()), partition: Some(id.index), unclean };
                    // A request may name 100,000 partitions, and most need no election. So this large future is boxed.
                    Box::pin(self.apply_change(change, request.timeout_ms, false)).await?;
                    let out_of_sync =
                        Refusal::new(ErrorCode::PreferredLeaderNotAvailable, "the first replica is not in sync");
                    if unclean || is_elected(id) { Ok(()) } else { Err(out_of_sync) }
                };
                let outcome = elect.await;
                let result =
                    PartitionResult::default().with_partition_id(index).with_error_code(convert::error_code(&outcome));
                result.with_error_message(convert::error_message(&outcome))
            }
        });
        let topics = topics.await.map(|(name, mut results)| {
            results.retain(|result| !is_for_all || result.error_code != ErrorCode::ElectionNotNeeded.number());
            ReplicaElectionResult::default().with_topic(name).with_partition_result(results)
        });
        ElectLeadersResponse::default()
            .with_error_code(convert::error_code(&checked))
            .with_replica_election_results(topics.collect())
    }
}
