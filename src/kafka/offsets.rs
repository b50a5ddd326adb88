//! ListOffsets, OffsetForLeaderEpoch and DeleteRecords.

use std::collections::HashSet;

use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, Offset};
use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use kafka_protocol::messages::{DeleteRecordsResponse, ListOffsetsResponse, OffsetForLeaderEpochResponse};

use super::connection::Connection;
use super::convert::{self, for_each_partition};
use super::requests::{DeleteRecords, ListOffsets, OffsetForLeaderEpoch};
use crate::replica::{FoundOffset, OffsetQuery};
use crate::replication::IsolationLevel;

const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;

/// Kafka uses negative timestamps for the queries that are not searches by time.
fn query(version: i16, timestamp: i64) -> Result<OffsetQuery, Refusal> {
    match timestamp {
        0.. => Ok(OffsetQuery::Time(timestamp)),
        -1 => Ok(OffsetQuery::Latest),
        -2 => Ok(OffsetQuery::Earliest),
        -3 if version >= 7 => Ok(OffsetQuery::MaxTime),
        // All records are local. For the last offset in tiered storage, the query only checks that this node leads.
        EARLIEST_LOCAL if version >= 8 => Ok(OffsetQuery::Earliest),
        LATEST_TIERED if version >= 9 => Ok(OffsetQuery::Earliest),
        _ => Err(Refusal::new(ErrorCode::UnsupportedVersion, "")),
    }
}

impl Connection {
    pub(super) async fn list_offsets(&self, version: i16, request: ListOffsets) -> ListOffsetsResponse {
        let image = self.session.image();
        let mut seen = HashSet::new();
        let ids = request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().flat_map(|requested| self.partition(&image, &topic.name, requested.index))
        });
        let repeated: HashSet<_> = ids.filter(|&id| !seen.insert(id)).collect();
        let topics = for_each_partition(request.topics, |topic, requested| {
            let find = || {
                let query = query(version, requested.timestamp)?;
                let id = self.partition(&image, topic, requested.index)?;
                if repeated.contains(&id) {
                    return Err(convert::invalid_request(""));
                }
                let epoch = convert::epoch(requested.current_leader_epoch);
                Ok((query, self.session.find_offset(id, epoch, query, convert::isolation(request.isolation_level))))
            };
            let lookup = find();
            async move {
                let response = ListOffsetsPartitionResponse::default().with_partition_index(requested.index);
                let found = async { Ok::<_, Refusal>((lookup.as_ref().map_err(Clone::clone)?.0, lookup?.1.await?)) };
                match found.await {
                    Ok((OffsetQuery::Time(_) | OffsetQuery::MaxTime, found)) if found.timestamp.is_none() => response,
                    Ok(_) if requested.timestamp == LATEST_TIERED => response,
                    Ok((_, found)) => response
                        .with_offset(found.offset.0 as i64)
                        .with_timestamp(found.timestamp.unwrap_or(-1))
                        .with_leader_epoch(convert::signed_epoch(found.epoch.filter(|_| version >= 4))),
                    Err(refusal) if refusal.code() == ErrorCode::OffsetNotAvailable && version < 5 => {
                        response.with_error_code(ErrorCode::LeaderNotAvailable.number())
                    }
                    Err(refusal) => response.with_error_code(convert::refusal_code(&refusal)),
                }
            }
        });
        let topic = |(name, responses)| ListOffsetsTopicResponse::default().with_name(name).with_partitions(responses);
        ListOffsetsResponse::default().with_topics(topics.await.map(topic).collect())
    }

    pub(super) async fn offset_for_leader_epoch(&self, request: OffsetForLeaderEpoch) -> OffsetForLeaderEpochResponse {
        let image = self.session.image();
        let topics = for_each_partition(request.topics, |topic, requested| {
            // A negative epoch is treated like an epoch in the future: the log knows neither.
            let query =
                OffsetQuery::EndOfEpoch(convert::epoch(requested.leader_epoch).unwrap_or(LeaderEpoch(u32::MAX)));
            let epoch = convert::epoch(requested.current_leader_epoch);
            let find = |id| self.session.find_offset(id, epoch, query, IsolationLevel::ReadUncommitted);
            let lookup = self.partition(&image, topic, requested.index).map(find);
            async move {
                let found = async { lookup?.await }.await;
                let response = EpochEndOffset::default()
                    .with_partition(requested.index)
                    .with_error_code(convert::error_code(&found));
                match found {
                    Ok(FoundOffset { offset, epoch: epoch @ Some(_), .. }) => {
                        response.with_leader_epoch(convert::signed_epoch(epoch)).with_end_offset(offset.0 as i64)
                    }
                    _ => response,
                }
            }
        });
        let topic =
            |(name, responses)| OffsetForLeaderTopicResult::default().with_topic(name).with_partitions(responses);
        OffsetForLeaderEpochResponse::default().with_topics(topics.await.map(topic).collect())
    }

    pub(super) async fn delete_records(&self, request: DeleteRecords) -> DeleteRecordsResponse {
        let image = self.session.image();
        let timeout = convert::duration(request.timeout_ms);
        let topics = for_each_partition(request.topics, |topic, requested| {
            // -1 means the high watermark. Any other negative offset becomes a huge one, which is also out of range.
            let before = (requested.offset != -1).then_some(Offset(requested.offset as u64));
            let delete = |partition| self.session.delete_records(partition, before, timeout);
            let deleting = self.partition(&image, topic, requested.index).map(delete);
            async move {
                let outcome = async { deleting?.await }.await;
                DeleteRecordsPartitionResult::default()
                    .with_partition_index(requested.index)
                    .with_error_code(convert::error_code(&outcome))
                    .with_low_watermark(outcome.map_or(-1, |log_start| log_start.0 as i64))
            }
        });
        let topic = |(name, responses)| DeleteRecordsTopicResult::default().with_name(name).with_partitions(responses);
        DeleteRecordsResponse::default().with_topics(topics.await.map(topic).collect())
    }
}
