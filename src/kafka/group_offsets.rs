//! OffsetCommit, OffsetFetch and OffsetDelete.

use crate::groups::{ByTopic, CommitRequest, DeleteOffsetsRequest, FetchOffsetsRequest, PartitionOffset, map_by_topic};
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
use super::groups::member;
use super::requests::{Commit, OffsetCommit, OffsetDelete, OffsetFetch, OffsetFetchGroup, Topic};

/// Once a response is this long, the remaining groups are refused.
const MOST_FETCHED_BYTES: usize = 32 << 20;

fn by_topic<P, T>(topics: &[Topic<P>], convert: impl Fn(&P) -> T) -> ByTopic<T> {
    topics.iter().map(|topic| (topic.name.to_string(), topic.partitions.iter().map(&convert).collect())).collect()
}

fn each<P, A, T>(topics: ByTopic<P>, partition: impl Fn(P) -> A, topic: impl Fn(TopicName, Vec<A>) -> T) -> Vec<T> {
    let convert =
        |(name, items): (String, Vec<P>)| topic(TopicName(name.into()), items.into_iter().map(&partition).collect());
    topics.into_iter().map(convert).collect()
}

fn withheld(partition: i32, code: i16) -> (PartitionOffset, i16) {
    (PartitionOffset { partition, offset: -1, leader_epoch: -1, metadata: String::new() }, code)
}

impl Connection {
    pub(super) async fn commit_offsets(&self, request: OffsetCommit) -> OffsetCommitResponse {
        let commit = CommitRequest {
            group: request.group.to_string(),
            generation: request.generation,
            member: member(&request.member, &request.instance),
            retention_ms: Some(request.retention).filter(|&millis| millis != -1),
            topics: by_topic(&request.topics, |&Commit { index, offset, leader_epoch, ref metadata }| {
                let metadata = metadata.as_deref().unwrap_or_default().to_owned();
                PartitionOffset { partition: index, offset, leader_epoch, metadata }
            }),
        };
        let outcomes = match self
            .session
            .on_group_shard(&request.group, async |session| session.commit_offsets(commit).await)
            .await
        {
            Ok(outcomes) => map_by_topic(outcomes, |_, (index, outcome)| (index, convert::outcome_code(outcome))),
            Err(refusal) => by_topic(&request.topics, |commit| (commit.index, convert::number(&refusal))),
        };
        OffsetCommitResponse::default().with_topics(each(
            outcomes,
            |(index, code)| OffsetCommitResponsePartition::default().with_partition_index(index).with_error_code(code),
            |name, partitions| OffsetCommitResponseTopic::default().with_name(name).with_partitions(partitions),
        ))
    }

    async fn committed(
        &self,
        group: &StrBytes,
        topics: Option<&[Topic<i32>]>,
    ) -> Result<ByTopic<(PartitionOffset, i16)>, Refusal> {
        let fetch =
            FetchOffsetsRequest { group: group.to_string(), topics: topics.map(|it| by_topic(it, |&index| index)) };
        let fetched = self.session.on_group_shard(group, async |session| session.fetch_offsets(fetch)).await?;
        let denied =
            map_by_topic(fetched.denied, |_, index| withheld(index, ErrorCode::TopicAuthorizationFailed.number()));
        Ok(map_by_topic(fetched.topics, |_, offset| (offset, 0)).into_iter().chain(denied).collect())
    }

    async fn fetch_one_of_several(&self, asked: OffsetFetchGroup, has_room: bool) -> OffsetFetchResponseGroup {
        let found = if has_room {
            self.committed(&asked.group, asked.topics.as_deref()).await
        } else {
            Err(convert::invalid(""))
        };
        let answer = OffsetFetchResponseGroup::default().with_group_id(GroupId(asked.group));
        answer.with_error_code(convert::code(&found)).with_topics(each(
            found.unwrap_or_default(),
            |(PartitionOffset { partition, offset, leader_epoch, metadata }, code)| {
                let answer =
                    OffsetFetchResponsePartitions::default().with_partition_index(partition).with_error_code(code);
                answer
                    .with_committed_offset(offset)
                    .with_committed_leader_epoch(leader_epoch)
                    .with_metadata(Some(metadata.into()))
            },
            |name, partitions| OffsetFetchResponseTopics::default().with_name(name).with_partitions(partitions),
        ))
    }

    pub(super) async fn fetch_offsets(&self, version: i16, request: OffsetFetch) -> OffsetFetchResponse {
        if version >= 8 {
            let (mut response, mut len) = (OffsetFetchResponse::default(), 0);
            for (asked, _) in convert::once_each(request.groups, |asked| asked.group.clone()) {
                let group = self.fetch_one_of_several(asked, len < MOST_FETCHED_BYTES).await;
                len += group.compute_size(version).unwrap_or(0);
                response.groups.push(group);
            }
            return response;
        }
        let found = self.committed(&request.group, request.topics.as_deref()).await;
        let code = convert::code(&found);
        // The oldest version can give an error only partition by partition.
        let in_error = request.topics.filter(|_| version < 2).unwrap_or_default();
        OffsetFetchResponse::default().with_error_code(code).with_topics(each(
            found.unwrap_or_else(|_| by_topic(&in_error, |&index| withheld(index, code))),
            |(PartitionOffset { partition, offset, leader_epoch, metadata }, code)| {
                let answer =
                    OffsetFetchResponsePartition::default().with_partition_index(partition).with_error_code(code);
                answer
                    .with_committed_offset(offset)
                    .with_committed_leader_epoch(leader_epoch)
                    .with_metadata(Some(metadata.into()))
            },
            |name, partitions| OffsetFetchResponseTopic::default().with_name(name).with_partitions(partitions),
        ))
    }

    pub(super) async fn delete_offsets(&self, request: OffsetDelete) -> OffsetDeleteResponse {
        let delete =
            DeleteOffsetsRequest { group: request.group.to_string(), topics: by_topic(&request.topics, |&it| it) };
        let outcome =
            self.session.on_group_shard(&request.group, async |session| session.delete_offsets(delete).await).await;
        OffsetDeleteResponse::default().with_error_code(convert::code(&outcome)).with_topics(each(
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
