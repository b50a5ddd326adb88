//! OffsetCommit, TxnOffsetCommit, OffsetFetch and OffsetDelete.

use std::collections::BTreeMap;

use abreast_net::{ErrorCode, Refusal};
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{
    GroupId, OffsetCommitResponse, OffsetDeleteResponse, OffsetFetchResponse, TopicName, TxnOffsetCommitResponse,
};
use kafka_protocol::protocol::{Encodable, StrBytes};

use super::connection::Connection;
use super::convert;
use super::groups::member_identity;
use super::requests::{
    OffsetCommit, OffsetCommitPartition, OffsetDelete, OffsetFetch, OffsetFetchGroup, Topic, TxnOffsetCommit,
    TxnOffsetCommitPartition,
};
use crate::groups::{ByTopic, CommitRequest, DeleteOffsetsRequest, FetchOffsetsRequest, PartitionOffset, map_by_topic};
use crate::replication::TransactionVersion;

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
    pub(super) async fn commit_offsets(&self, version: i16, request: OffsetCommit) -> OffsetCommitResponse {
        let commit = CommitRequest {
            group: request.group_id.to_string(),
            generation: request.generation_id,
            member: member_identity(&request.member_id, &request.group_instance_id),
            knows_member_epochs: version >= 9,
            transaction: None,
            retention_ms: Some(request.retention_time_ms).filter(|&millis| millis != -1),
            topics: by_topic(
                &request.topics,
                |&OffsetCommitPartition { index, offset, leader_epoch, ref metadata }| {
                    let metadata = metadata.as_deref().unwrap_or_default().to_owned();
                    PartitionOffset { partition: index, offset, leader_epoch, metadata }
                },
            ),
        };
        let outcomes = self.commit(Ok(commit), &request.topics, |commit| commit.index).await;
        OffsetCommitResponse::default().with_topics(response_topics(
            outcomes,
            |(index, code)| OffsetCommitResponsePartition::default().with_partition_index(index).with_error_code(code),
            |name, partitions| OffsetCommitResponseTopic::default().with_name(name).with_partitions(partitions),
        ))
    }

    pub(super) async fn commit_offsets_in_txn(
        &self,
        version: i16,
        request: TxnOffsetCommit,
    ) -> TxnOffsetCommitResponse {
        let protocol = if version >= 5 { TransactionVersion::V2 } else { TransactionVersion::V1 };
        let commit =
            self.session.transaction_context(&request.transactional_id, protocol).map(|transaction| CommitRequest {
                group: request.group_id.to_string(),
                generation: request.generation_id,
                member: member_identity(&request.member_id, &request.group_instance_id),
                transaction: Some((convert::producer(request.producer_id, request.producer_epoch), transaction)),
                knows_member_epochs: false,
                retention_ms: None,
                topics: by_topic(
                    &request.topics,
                    |&TxnOffsetCommitPartition { index, offset, leader_epoch, ref metadata }| {
                        let metadata = metadata.as_deref().unwrap_or_default().to_owned();
                        PartitionOffset { partition: index, offset, leader_epoch, metadata }
                    },
                ),
            });
        let for_version = |code| match ErrorCode::from_number(code) {
            ErrorCode::TransactionAbortable if version < 4 => ErrorCode::InvalidTxnState.number(),
            // Old Java clients do not retry after this error.
            ErrorCode::CoordinatorLoadInProgress if version < 2 => ErrorCode::CoordinatorNotAvailable.number(),
            _ => code,
        };
        TxnOffsetCommitResponse::default().with_topics(response_topics(
            self.commit(commit, &request.topics, |commit| commit.index).await,
            |(index, code)| {
                TxnOffsetCommitResponsePartition::default()
                    .with_partition_index(index)
                    .with_error_code(for_version(code))
            },
            |name, partitions| TxnOffsetCommitResponseTopic::default().with_name(name).with_partitions(partitions),
        ))
    }

    /// Returns the error code for each partition. A refusal of the whole request is repeated for each that was `requested`.
    async fn commit<P>(
        &self,
        commit: Result<CommitRequest, Refusal>,
        requested: &[Topic<P>],
        index_of: fn(&P) -> i32,
    ) -> ByTopic<(i32, i16)> {
        let committing = async {
            let commit = commit?;
            let group = commit.group.clone();
            self.session.on_group_shard(&group, async |session| session.commit_offsets(commit).await).await
        };
        match committing.await {
            Ok(outcomes) => map_by_topic(outcomes, |_, (index, outcome)| (index, convert::outcome_code(outcome))),
            Err(refusal) => by_topic(requested, |partition| (index_of(partition), convert::refusal_code(&refusal))),
        }
    }

    /// A group's committed offsets, each with its error code. Without `topics`, all of the group's offsets are
    /// returned.
    async fn committed_offsets(
        &self,
        group: &StrBytes,
        member: Option<(String, i32)>,
        topics: Option<&[Topic<i32>]>,
        requires_stable: bool,
    ) -> Result<ByTopic<(PartitionOffset, i16)>, Refusal> {
        let fetch = FetchOffsetsRequest {
            group: group.to_string(),
            member,
            requires_stable,
            topics: topics.map(|topics| by_topic(topics, |&index| index)),
        };
        let fetched = self.session.on_group_shard(group, async |session| session.fetch_offsets(fetch)).await?;
        let denied =
            map_by_topic(fetched.denied, |_, index| no_offset(index, ErrorCode::TopicAuthorizationFailed.number()));
        let mut topics = map_by_topic(fetched.topics, |_, offset| (offset, 0));
        let unstable =
            map_by_topic(fetched.unstable, |_, index| no_offset(index, ErrorCode::UnstableOffsetCommit.number()));
        let mut unstable: BTreeMap<_, _> = unstable.into_iter().collect();
        topics.iter_mut().for_each(|(topic, offsets)| offsets.extend(unstable.remove(topic).unwrap_or_default()));
        Ok(topics.into_iter().chain(unstable).chain(denied).collect())
    }

    /// One group's part of an OffsetFetch response, from version 8 on. The group is refused unless it `fits`.
    async fn fetch_group_offsets(
        &self,
        requested: OffsetFetchGroup,
        requires_stable: bool,
        fits: bool,
    ) -> OffsetFetchResponseGroup {
        let found = if fits {
            let names_member = requested.member_id.is_some() || requested.member_epoch >= 0;
            let member = names_member
                .then(|| (requested.member_id.as_deref().unwrap_or_default().to_owned(), requested.member_epoch));
            self.committed_offsets(&requested.group_id, member, requested.topics.as_deref(), requires_stable).await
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
                let group =
                    self.fetch_group_offsets(requested, request.require_stable, len < MAX_OFFSET_FETCH_BYTES).await;
                len += group.compute_size(version).unwrap_or(0);
                response.groups.push(group);
            }
            return response;
        }
        let found =
            self.committed_offsets(&request.group_id, None, request.topics.as_deref(), request.require_stable).await;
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
