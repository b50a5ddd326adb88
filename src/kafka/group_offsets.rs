//! OffsetCommit, OffsetFetch and OffsetDelete.

use abreast_net::{ErrorCode, Refusal};
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{GroupId, OffsetCommitResponse, OffsetDeleteResponse, OffsetFetchResponse, TopicName};
use kafka_protocol::protocol::{Encodable, StrBytes};

use super::connection::Connection;
use super::convert;
use super::groups::member_identity;
use super::requests::{OffsetCommit, OffsetCommitPartition, OffsetDelete, OffsetFetch, OffsetFetchGroup, Topic};
use crate::groups::{ByTopic, CommitRequest, DeleteOffsetsRequest, FetchOffsetsRequest, PartitionOffset, map_by_topic};

/// Once an OffsetFetch response is this long, the remaining groups of the request are refused.
const MAX_OFFSET_FETCH_BYTES: usize = 32 << 20;

fn by_topic<P, T>(topics: &[Topic<P>], convert: impl Fn(&P) -> T) -> ByTopic<T> {
    topics.iter().map(|topic| (topic.name.to_string(), topic.partitions.iter().map(&convert).collect())).collect()
}

/// Builds a response's list of topics, with one constructor for a partition and one for a topic.
fn response_topics<P, A, T>(
    topics: ByTopic<P>,
    partition: impl Fn(P) -> A,
    topic: impl Fn(TopicName, Vec<A>) -> T,
) -> Vec<T> {
    let convert =
        |(name, items): (String, Vec<P>)| topic(TopicName(name.into()), items.into_iter().map(&partition).collect());
    topics.into_iter().map(convert).collect()
}

/// A partition for which the client gets an error code and no offset.
fn no_offset(partition: i32, code: i16) -> (PartitionOffset, i16) {
    (PartitionOffset { partition, offset: -1, leader_epoch: -1, metadata: String::new() }, code)
}

impl Connection {
    pub(super) async fn commit_offsets(&self, request: OffsetCommit) -> OffsetCommitResponse {
        let commit = CommitRequest {
            group: request.group_id.to_string(),
            generation: request.generation_id,
            member: member_identity(&request.member_id, &request.group_instance_id),
            retention_ms: Some(request.retention_time_ms).filter(|&millis| millis != -1),
            topics: by_topic(
                &request.topics,
                |&OffsetCommitPartition { index, offset, leader_epoch, ref metadata }| {
                    let metadata = metadata.as_deref().unwrap_or_default().to_owned();
                    PartitionOffset { partition: index, offset, leader_epoch, metadata }
                },
            ),
        };
        let outcomes = match self
            .session
            .on_group_shard(&request.group_id, async |session| session.commit_offsets(commit).await)
            .await
        {
            Ok(outcomes) => map_by_topic(outcomes, |_, (index, outcome)| (index, convert::outcome_code(outcome))),
            Err(refusal) => by_topic(&request.topics, |commit| (commit.index, convert::refusal_code(&refusal))),
        };
        OffsetCommitResponse::default().with_topics(response_topics(
            outcomes,
            |(index, code)| OffsetCommitResponsePartition::default().with_partition_index(index).with_error_code(code),
            |name, partitions| OffsetCommitResponseTopic::default().with_name(name).with_partitions(partitions),
        ))
    }

    /// A group's committed offsets, each with its error code. Without `topics`, all of the group's offsets are
    /// returned.
    async fn committed_offsets(
        &self,
        group: &StrBytes,
        topics: Option<&[Topic<i32>]>,
    ) -> Result<ByTopic<(PartitionOffset, i16)>, Refusal> {
        let fetch = FetchOffsetsRequest {
            group: group.to_string(),
            topics: topics.map(|topics| by_topic(topics, |&index| index)),
        };
        let fetched = self.session.on_group_shard(group, async |session| session.fetch_offsets(fetch)).await?;
        let denied =
            map_by_topic(fetched.denied, |_, index| no_offset(index, ErrorCode::TopicAuthorizationFailed.number()));
        Ok(map_by_topic(fetched.topics, |_, offset| (offset, 0)).into_iter().chain(denied).collect())
    }

    /// One group's part of an OffsetFetch response, from version 8 on. The group is refused unless it `fits`.
    async fn fetch_group_offsets(&self, requested: OffsetFetchGroup, fits: bool) -> OffsetFetchResponseGroup {
        let found = if fits {
            self.committed_offsets(&requested.group_id, requested.topics.as_deref()).await
        } else {
            Err(convert::invalid_request(""))
        };
        let response = OffsetFetchResponseGroup::default().with_group_id(GroupId(requested.group_id));
        response.with_error_code(convert::error_code(&found)).with_topics(response_topics(
            found.unwrap_or_default(),
            |(PartitionOffset { partition, offset, leader_epoch, metadata }, code)| {
                let response =
                    OffsetFetchResponsePartitions::default().with_partition_index(partition).with_error_code(code);
                response
                    .with_committed_offset(offset)
                    .with_committed_leader_epoch(leader_epoch)
                    .with_metadata(Some(metadata.into()))
            },
            |name, partitions| OffsetFetchResponseTopics::default().with_name(name).with_partitions(partitions),
        ))
    }

    pub(super) async fn fetch_offsets(&self, version: i16, request: OffsetFetch) -> OffsetFetchResponse {
        if version >= 8 {
            let mut response = OffsetFetchResponse::default();
            let mut len = 0;
            for (requested, _) in convert::deduplicate(request.groups, |requested| requested.group_id.clone()) {
                let group = self.fetch_group_offsets(requested, len < MAX_OFFSET_FETCH_BYTES).await;
                len += group.compute_size(version).unwrap_or(0);
                response.groups.push(group);
            }
            return response;
        }
        let found = self.committed_offsets(&request.group_id, request.topics.as_deref()).await;
        let code = convert::error_code(&found);
        // Version 1 has no top-level error code, so the error is repeated for each partition.
        let in_error = request.topics.filter(|_| version < 2).unwrap_or_default();
        OffsetFetchResponse::default().with_error_code(code).with_topics(response_topics(
            found.unwrap_or_else(|_| by_topic(&in_error, |&index| no_offset(index, code))),
            |(PartitionOffset { partition, offset, leader_epoch, metadata }, code)| {
                let response =
                    OffsetFetchResponsePartition::default().with_partition_index(partition).with_error_code(code);
                response
                    .with_committed_offset(offset)
                    .with_committed_leader_epoch(leader_epoch)
                    .with_metadata(Some(metadata.into()))
            },
            |name, partitions| OffsetFetchResponseTopic::default().with_name(name).with_partitions(partitions),
        ))
    }

    pub(super) async fn delete_offsets(&self, request: OffsetDelete) -> OffsetDeleteResponse {
        let delete = DeleteOffsetsRequest {
            group: request.group_id.to_string(),
            topics: by_topic(&request.topics, |&index| index),
        };
        let outcome =
            self.session.on_group_shard(&request.group_id, async |session| session.delete_offsets(delete).await).await;
        OffsetDeleteResponse::default().with_error_code(convert::error_code(&outcome)).with_topics(response_topics(
            outcome.unwrap_or_default(),
            |(index, outcome)| {
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(index)
                    .with_error_code(convert::outcome_code(outcome))
            },
            |name, partitions| OffsetDeleteResponseTopic::default().with_name(name).with_partitions(partitions),
        ))
    }
}
