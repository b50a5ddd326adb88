//! ListOffsets, OffsetForLeaderEpoch and DeleteRecords.

use std::collections::HashSet;

use crate::replica::{FoundOffset, OffsetQuery};
use abreast_net::{ErrorCode, Refusal};
use abreast_record::{LeaderEpoch, Offset};
use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use kafka_protocol::messages::{DeleteRecordsResponse, ListOffsetsResponse, OffsetForLeaderEpochResponse};

use super::connection::Connection;
use super::convert::{self, for_each_partition};
use super::requests::{DeleteRecords, ListOffsets, OffsetForLeaderEpoch};

fn query(version: i16, timestamp: i64) -> Result<OffsetQuery, Refusal> {
    match timestamp {
        0.. => Ok(OffsetQuery::Time(timestamp)),
        -1 => Ok(OffsetQuery::Latest),
        -2 => Ok(OffsetQuery::Earliest),
        -3 if version >= 7 => Ok(OffsetQuery::MaxTime),
        _ => Err(Refusal::new(ErrorCode::UnsupportedVersion, "")),
    }
}

impl Connection {
    pub(super) async fn list_offsets(&self, version: i16, request: ListOffsets) -> ListOffsetsResponse {
        let (image, mut seen) = (self.session.image(), HashSet::new());
        let named = request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().flat_map(|asked| self.partition(&image, &topic.name, asked.index))
        });
        let repeated: HashSet<_> = named.filter(|&id| !seen.insert(id)).collect();
        let topics = for_each_partition(request.topics, |topic, asked| {
            let find = || {
                let (query, id) = (query(version, asked.timestamp)?, self.partition(&image, topic, asked.index)?);
                if repeated.contains(&id) {
                    return Err(convert::invalid(""));
                }
                Ok((query, self.session.find_offset(id, convert::epoch(asked.leader_epoch), query)))
            };
            let finding = find();
            async move {
                let answer = ListOffsetsPartitionResponse::default().with_partition_index(asked.index);
                let found = async { Ok::<_, Refusal>((finding.as_ref().map_err(Clone::clone)?.0, finding?.1.await?)) };
                match found.await {
                    Ok((OffsetQuery::Time(_) | OffsetQuery::MaxTime, found)) if found.timestamp.is_none() => answer,
                    Ok((_, found)) => answer
                        .with_offset(found.offset.0 as i64)
                        .with_timestamp(found.timestamp.unwrap_or(-1))
                        .with_leader_epoch(convert::signed_epoch(found.epoch.filter(|_| version >= 4))),
                    Err(refusal) if refusal.code() == ErrorCode::OffsetNotAvailable && version < 5 => {
                        answer.with_error_code(ErrorCode::LeaderNotAvailable.number())
                    }
                    Err(refusal) => answer.with_error_code(convert::number(&refusal)),
                }
            }
        });
        let topic = |(name, answers)| ListOffsetsTopicResponse::default().with_name(name).with_partitions(answers);
        ListOffsetsResponse::default().with_topics(topics.await.map(topic).collect())
    }

    pub(super) async fn epoch_ends(&self, request: OffsetForLeaderEpoch) -> OffsetForLeaderEpochResponse {
        let image = self.session.image();
        let topics = for_each_partition(request.topics, |topic, asked| {
            // No epoch at all is as unknown as one that has yet to come.
            let query = OffsetQuery::EndOfEpoch(convert::epoch(asked.epoch).unwrap_or(LeaderEpoch(u32::MAX)));
            let find = |id| self.session.find_offset(id, convert::epoch(asked.leader_epoch), query);
            let finding = self.partition(&image, topic, asked.index).map(find);
            async move {
                let found = async { finding?.await }.await;
                let answer =
                    EpochEndOffset::default().with_partition(asked.index).with_error_code(convert::code(&found));
                match found {
                    Ok(FoundOffset { offset, epoch: epoch @ Some(_), .. }) => {
                        answer.with_leader_epoch(convert::signed_epoch(epoch)).with_end_offset(offset.0 as i64)
                    }
                    _ => answer,
                }
            }
        });
        let topic = |(name, answers)| OffsetForLeaderTopicResult::default().with_topic(name).with_partitions(answers);
        OffsetForLeaderEpochResponse::default().with_topics(topics.await.map(topic).collect())
    }

    pub(super) async fn delete_records(&self, request: DeleteRecords) -> DeleteRecordsResponse {
        let (image, timeout) = (self.session.image(), convert::duration(request.timeout));
        let topics = for_each_partition(request.topics, |topic, asked| {
            // Any negative offset but -1 is as far outside the log as this makes it.
            let before = (asked.offset != -1).then_some(Offset(asked.offset as u64));
            let delete = |partition| self.session.delete_records(partition, before, timeout);
            let deleting = self.partition(&image, topic, asked.index).map(delete);
            async move {
                let outcome = async { deleting?.await }.await;
                DeleteRecordsPartitionResult::default()
                    .with_partition_index(asked.index)
                    .with_error_code(convert::code(&outcome))
                    .with_low_watermark(outcome.map_or(-1, |log_start| log_start.0 as i64))
            }
        });
        let topic = |(name, answers)| DeleteRecordsTopicResult::default().with_name(name).with_partitions(answers);
        DeleteRecordsResponse::default().with_topics(topics.await.map(topic).collect())
    }
}
