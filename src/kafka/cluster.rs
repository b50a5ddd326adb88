//! ApiVersions, DescribeCluster, DescribeLogDirs and ElectLeaders.

use crate::controller::AdminChange;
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

use super::connection::{Connection, Response};
use super::convert::{self, Endpoint};
use super::requests::{
    API_VERSIONS, ApiVersions, DescribeCluster, DescribeLogDirs, ElectLeaders, Header, PRODUCE, SERVED, Topic,
};
use crate::access::ResourceRef;
use crate::metadata::{Image, PartitionState};

const MISMATCHED_ENDPOINT_TYPE: i16 = 114;
const UNSUPPORTED_ENDPOINT_TYPE: i16 = 115;

fn offered() -> impl Iterator<Item = ApiVersion> {
    SERVED.iter().map(|(key, versions)| {
        // librdkafka before 2.11.1 compresses only for a broker that offers Produce from 0. Kafka offers it too.
        let oldest = if *key == PRODUCE { 0 } else { *versions.start() };
        ApiVersion::default().with_api_key(*key).with_min_version(oldest).with_max_version(*versions.end())
    })
}

/// In the oldest form, which every client can read, with the versions to try.
pub(super) fn unknown_api_versions(correlation: i32) -> Response {
    let response = ApiVersionsResponse::default()
        .with_error_code(ErrorCode::UnsupportedVersion.number())
        .with_api_keys(offered().filter(|api| api.api_key == API_VERSIONS).collect());
    Header { correlation, ..Header::default() }.respond(&response)
}

fn every_partition(image: &Image) -> Vec<Topic<i32>> {
    let indexes = |topic: &crate::metadata::Topic| (0..topic.partitions.len() as i32).collect();
    image.topics_by_name().map(|topic| Topic { name: convert::text(&topic.name), partitions: indexes(topic) }).collect()
}

impl Connection {
    pub(super) fn api_versions(&self, version: i16, request: ApiVersions) -> ApiVersionsResponse {
        let is_word = |word: &str| {
            let is_plain = |c: char| c.is_ascii_alphanumeric();
            word.starts_with(is_plain)
                && word.ends_with(is_plain)
                && word.chars().all(|c| is_plain(c) || "-.".contains(c))
        };
        if version >= 3 && !(is_word(&request.software) && is_word(&request.software_version)) {
            return ApiVersionsResponse::default().with_error_code(ErrorCode::InvalidRequest.number());
        }
        self.is_java.set(&*request.software == "apache-kafka-java");
        ApiVersionsResponse::default().with_api_keys(offered().collect())
    }

    pub(super) fn describe_cluster(&self, request: DescribeCluster) -> DescribeClusterResponse {
        let (image, response) = (self.session.image(), DescribeClusterResponse::default());
        if request.endpoint_type != 1 {
            let code = if request.endpoint_type == 2 { MISMATCHED_ENDPOINT_TYPE } else { UNSUPPORTED_ENDPOINT_TYPE };
            return response
                .with_error_code(code)
                .with_error_message(Some("only brokers speak Kafka's protocol".into()));
        }
        let brokers = image.nodes.values().filter(|node| node.is_active() || request.include_fenced).map(|node| {
            let Endpoint { id, host, port, rack } = Endpoint::of(node);
            let broker = DescribeClusterBroker::default().with_broker_id(id).with_is_fenced(!node.is_active());
            broker.with_host(host).with_port(port).with_rack(rack)
        });
        response
            .with_cluster_id(convert::text(self.session.broker().cluster_id()))
            .with_controller_id(self.controller(&image))
            .with_brokers(brokers.collect())
            .with_cluster_authorized_operations(self.operations(request.operations, ResourceRef::Cluster))
    }

    pub(super) async fn describe_log_dirs(&self, request: DescribeLogDirs) -> DescribeLogDirsResponse {
        if let Err(refusal) = self.session.check(Operation::Describe, ResourceRef::Cluster) {
            return DescribeLogDirsResponse::default().with_error_code(convert::number(&refusal));
        }
        let image = self.session.image();
        let asked = request.topics.unwrap_or_else(|| every_partition(&image));
        let ids = asked
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|&it| convert::partition(&image, &topic.name, it)));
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
        let look_at_disk =
            move || (std::path::absolute(&path).unwrap_or(path.clone()), nix::sys::statvfs::statvfs(&path));
        let mut directory = DescribeLogDirsResult::default().with_topics(topics.collect());
        if let Ok((path, space)) = tokio::task::spawn_blocking(look_at_disk).await {
            directory.log_dir = convert::text(path.display());
            if let Ok(space) = space {
                directory.total_bytes = (space.blocks() * space.fragment_size()) as i64;
                directory.usable_bytes = (space.blocks_available() * space.fragment_size()) as i64;
            }
        }
        DescribeLogDirsResponse::default().with_results(vec![directory])
    }

    pub(super) async fn elect_leaders(&self, request: ElectLeaders) -> ElectLeadersResponse {
        let (image, unclean, is_for_all) = (self.session.image(), request.kind == 1, request.topics.is_none());
        let allowed = self.session.check(Operation::Alter, ResourceRef::Cluster);
        let asked = request.topics.or_else(|| allowed.is_ok().then(|| every_partition(&image))).unwrap_or_default();
        let kind = allowed.and(if (0..=1).contains(&request.kind) {
            Ok(())
        } else {
            Err(convert::invalid("no such kind of election"))
        });
        let is_settled =
            move |state: &PartitionState| state.leader.is_some_and(|it| unclean || it == state.replicas[0]);
        let topics = convert::for_each_partition(asked, |topic, index| {
            let (id, topic) = (kind.clone().and_then(|()| convert::partition(&image, topic, index)), topic.clone());
            async move {
                let elect = async {
                    let has_settled = |id| self.session.image().partition(id).is_some_and(|state| is_settled(state));
                    let id = id?;
                    if has_settled(id) {
                        return Err(Refusal::new(
                            ErrorCode::ElectionNotNeeded,
                            "the partition already has that leader",
                        ));
                    }
                    let change =
                        AdminChange::Elect { topic: Some(topic.to_string()), partition: Some(id.index), unclean };
                    self.change(change, request.timeout, false).await?;
                    let out_of_sync =
                        Refusal::new(ErrorCode::PreferredLeaderNotAvailable, "the first replica is not in sync");
                    if unclean || has_settled(id) { Ok(()) } else { Err(out_of_sync) }
                };
                let outcome = elect.await;
                let result =
                    PartitionResult::default().with_partition_id(index).with_error_code(convert::code(&outcome));
                result.with_error_message(convert::message(&outcome))
            }
        });
        let topics = topics.await.map(|(name, mut results)| {
            results.retain(|result| !is_for_all || result.error_code != ErrorCode::ElectionNotNeeded.number());
            ReplicaElectionResult::default().with_topic(name).with_partition_result(results)
        });
        ElectLeadersResponse::default()
            .with_error_code(convert::code(&kind))
            .with_replica_election_results(topics.collect())
    }
}
